"""What a build may reach, and which images and files it may start from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import overreaches
from tightbox.netpolicy.task import Setup, Task, readable_under
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.errors import SandboxError


def build_setup(task: Task) -> Setup:
    """The rules and limits of each RUN. With no rules, a build of Docker's formats is open."""
    setup, recipe = replace(task.setup or Setup(()), run=(), user=None), task.sandbox.recipe
    if task.ceiling and not task.setup:
        setup = _bounded(setup, task.ceiling)
    if recipe and recipe.is_offline:
        return replace(setup, allow=(), open=False)
    if not recipe or setup.allow or setup.open:
        return setup
    return _granted(setup, task.ceiling) if task.ceiling else replace(setup, open=True)


def _bounded(setup: Setup, ceiling: Ceiling) -> Setup:
    maxima = [each for layer in ceiling.layers for each in layer.maxima_of("setup").items()]
    least: dict[str, Any] = {
        name: most if name in ("cpus", "time") else int(most)
        for name, most in sorted(maxima, reverse=True)
    }
    seconds = min(least.pop("time", setup.time_limit), setup.time_limit)
    return replace(setup, time_limit=seconds, limits=replace(setup.limits, **least))


def _granted(setup: Setup, ceiling: Ceiling) -> Setup:
    """What every layer grants to `setup`."""
    layers = ceiling.layers
    grants = [each.allow if each.setup_allow is None else each.setup_allow for each in layers]
    offered = dict.fromkeys(rule for rules in grants for rule in rules)
    allow = tuple(
        rule
        for rule in offered
        if not rule.ask and not any(any(overreaches(Policy([rule]), each, ())) for each in grants)
    )
    # In an open network, a rule narrows its host. So none may be left out.
    is_open = len(allow) == len(offered) and all(
        each.open_except(in_setup=True) is not None for each in layers
    )
    deny = (rule for each in layers for rule in (*each.deny, *each.setup_deny))
    return replace(setup, allow=allow, deny=(*setup.deny, *deny), open=is_open)


def check_may_build(task: Task) -> None:
    if task.ceiling and not task.ceiling.allows_build([task.path]):
        raise SandboxError(
            f"{task.path}: under a ceiling sandbox.build is refused. Build the image, and name it "
            f"in sandbox.image, or have {task.ceiling.describe()} say sandbox.build: true."
        )


def check_base(task: Task, name: str) -> None:
    for layer in task.ceiling.layers if task.ceiling else ():
        if layer.images is not None and not any(each.matches(name) for each in layer.images):
            listed = " ".join(map(str, layer.images)) or "none"
            raise Refused(f"The image {name} is not among those of {layer.describe()}: {listed}.")


def check_outside(task: Task, path: Path) -> None:
    """Of a real path outside the build's folder, to which a link or a base's name leads."""
    for each in map(Path.resolve, task.production.paths):
        if path.is_relative_to(each) or each.is_relative_to(path):
            raise Refused(f"{path} meets {each}, which is listed under production.")
    for layer in task.ceiling.layers if task.ceiling else ():
        if not any(map(path.is_relative_to, (*readable_under(task, layer), *layer.rootfs))):
            raise Refused(
                f"{path} is outside the task's folder and the sandbox.rootfs of {layer.describe()}."
            )
