"""Before an eval's first sample its config gives a task, whose image is built and audited once.

That work runs off the event loop, and can be cancelled.
"""

import hashlib
import json
import logging
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inspect_ai.util import display_type, is_dockerfile

from tightbox.api.async_sandbox import AsyncSandbox, AsyncService
from tightbox.api.providers import (
    IMPLIED_TIME,
    build_and_preflight,
    keep_as_file,
    run_in_thread,
    within_ceiling,
)
from tightbox.audits import recheck
from tightbox.audits.preflight import required_properties
from tightbox.audits.static.callers_secrets import MAX_SEARCHED, SECRET_PLACES, secret_variables
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.evidence.text import printable
from tightbox.inspect.config import Settings
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.task import Recipe, SandboxConfig, Task, parts_of
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FILE, LISTING, read_listing
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.system.layout import WORKSPACE
from tightbox.system.trees import list_files

_HOUR = 3600

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ExecContext:
    """Where a sample's commands run, and as whom, unless a call says otherwise."""

    box: AsyncSandbox | AsyncService
    folder: str = WORKSPACE
    user: str | None = None


@dataclass(frozen=True, slots=True)
class Layout:
    """What each sample gets: one trial of `task`."""

    task: Task
    folder: str = WORKSPACE
    user: str | None = None

    def contexts(self, box: AsyncSandbox) -> dict[str, ExecContext]:
        """By name, the default first."""
        if not self.task.compose:
            return {"default": ExecContext(box, self.folder, self.user)}
        services = (AsyncService(box, name) for name in parts_of(self.task))
        return {each.name: ExecContext(each, each.folder, each.user) for each in services}


def task_of(settings: Settings) -> Task:
    """For all but Compose files. It reads files, and starts nothing."""
    source = settings.source
    if source is None:
        return _implied_task("inspect", {}, settings)
    if not isinstance(source, Path):
        raise SandboxError(
            f"A {type(source).__name__} is no config for tightbox. Give a path or a TightboxConfig."
        )
    if not is_dockerfile(str(source)):
        return load_under(source, settings.policy)
    if not source.is_file():
        raise SandboxError(f"{source} does not exist.")
    # No task file can say this, so the one that is kept has a stand-in for the image.
    task = _implied_task("dockerfile", {"backend": "docker", "image": "unbuilt"}, settings)
    folder, recipe = source.parent.resolve(), Recipe(source.name)
    spec = replace(task.sandbox, image=None, build=folder, recipe=recipe)
    return replace(task, path=source, sandbox=spec)


def build_layout(settings: Settings, cancelled: Future[None] | None = None) -> Layout:
    """As `task_of`, but it builds the image, and so may block."""
    task = task_of(settings)
    if is_dockerfile(str(settings.source)):
        # The image is named by its digest from here on. Inspect often writes its logs into the
        # folder, which would otherwise be built again for each sample.
        image, config = image_of(task, cancelled)
        if config.get("Entrypoint"):
            _logger.warning("tightbox does not run the ENTRYPOINT of %s.", settings.source)
        task = _implied_task("dockerfile", {"backend": "docker", "image": image}, settings)
        task = replace(task, sandbox=as_built(task.sandbox, task.ceiling))
        return Layout(task, config.get("WorkingDir") or "/", config.get("User") or None)
    spec = task.sandbox
    if not spec.has_image or spec.workspace:
        return Layout(task)
    # A task that goes beyond its ceiling has nothing made for it. The pre-flight says why.
    if task.ceiling and unwaived_findings(task):
        return Layout(task)
    return Layout(task, image_of(task, cancelled)[1].get("WorkingDir") or WORKSPACE)


def as_built(spec: SandboxConfig, ceiling: Ceiling | None) -> SandboxConfig:
    """For an image that was just built. A recipe keeps a ceiling from looking for its name."""
    lists_images = ceiling and any(each.images is not None for each in ceiling.layers)
    recipe = (spec.recipe or Recipe("Dockerfile")) if lists_images else None
    return replace(spec, build=None, recipe=recipe)


def implied_time_limit(settings: Settings) -> float:
    """For a config that states none: as long as the ceilings allow."""
    return float(within_ceiling(ceiling_in_force(settings.policy), "time", IMPLIED_TIME))


def _implied_task(name: str, sandbox: dict[str, Any], settings: Settings) -> Task:
    """A task with no network. It is kept as a file, which `tightbox audit` and `run` can take."""
    time = implied_time_limit(settings)
    limits = {"time": f"{time:.15g}s" if time % _HOUR else f"{time / _HOUR:g}h"}
    sandbox = sandbox | ({"sudo": True} if settings.sudo else {})
    content = {"version": 1, "name": name, "sandbox": {"limits": limits} | sandbox}
    text = json.dumps(content, indent=2)
    return load_under(keep_as_file("inspect", "task.yaml", text, end="\n"), settings.policy)


def image_of(task: Task, cancelled: Future[None] | None = None) -> tuple[str, dict[str, Any]]:
    """Its digest and its settings. Blocks. A build is broken off once `cancelled` is done."""
    # Imported here so that native evals start without the engine's client.
    from tightbox.sandboxes.docker.images import image_for

    spec = task.sandbox
    found = image_for(task, list(hidden_from_agent(task, None).values()), cancelled)
    baseline = gather_baseline(replace(task, sandbox=replace(spec, image=found["Id"], build=None)))
    try:
        if spec.build and spec.recipe:
            _refuse_copied_secrets(task, spec.build, baseline.entries["system"].path / LISTING)
    finally:
        baseline.release()
    return found["Id"], found.get("Config") or {}


def _refuse_copied_secrets(task: Task, folder: Path, listing: Path) -> None:
    """The pre-flight gets only the image, whose files it does not search.

    Nor can it be given the folder: Inspect's `.env` lies there, whether or not it is copied.
    """
    if not (secret := dict(_secret_files(folder, secret_variables(os.environ, task)))):
        return
    copies = [
        f"{path} in the image is a copy of {secret[item.content]}."
        for path, item in read_listing(listing).items()
        if item.kind == FILE and item.content in secret
    ]
    if copies:
        heading = f"The image built from {folder} has a secret of yours, so no sample was run:"
        remedy = "List the file in .dockerignore, and plant a credential in its place."
        raise SandboxError("\n  ".join([heading, *copies, remedy]))


def _secret_files(folder: Path, variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The digest of each, and what it is."""
    places = [os.path.realpath(Path.home() / each) for each in SECRET_PLACES]
    for name, status in list_files(folder):
        if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_SEARCHED):
            continue
        # What the caller cannot read was not sent to the engine.
        with suppress(OSError):
            content = (path := folder / name).read_bytes()
            held = [each for each, value in variables.items() if os.fsencode(value) in content]
            if held or any(f"{path}/".startswith(f"{place}/") for place in places):
                what = f"{path}, which holds your {', '.join(held)}" if held else str(path)
                yield hashlib.sha256(content).hexdigest(), what


async def require_preflight(task: Task, settings: Settings) -> None:
    """Raises unless it holds. It runs the task's `setup`, as the first sample would."""
    if display_type() != "none":
        print(f"tightbox: pre-flight of {printable(str(task.path), 4096)}", file=sys.stderr)
    required = required_properties(settings.require)
    result = await run_in_thread(
        lambda stop: build_and_preflight(task, required, stop, settings.certificate, settings.key)
    )
    if not result:
        heading = f"The pre-flight of {task.path} is {result.verdict}, so no sample was run:"
        raise SandboxError("\n  ".join([heading, *result.problems]))
    recheck.passed(task, required)
