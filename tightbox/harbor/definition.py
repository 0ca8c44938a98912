"""Makes one tightbox task of what Harbor asks for and what the operator's file adds."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tightbox.api.providers import IMPLIED_TIME, within_ceiling
from tightbox.harbor.compose import load_services
from tightbox.harbor.operator_file import OperatorFile
from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import ENGINE_FIRST, GVISOR, Limits, Mount, Recipe, SandboxConfig, Task
from tightbox.sandboxes.spec import ResolvedLimits

ARTIFACTS = "/logs/artifacts"


@dataclass(frozen=True, slots=True)
class Definition:
    """One of Harbor's environments, in tightbox's terms."""

    name: str
    task_folder: Path
    folder: Path
    """The environment's, in the task's."""
    image: str | None
    """None if the folder is to be built."""
    compose_files: Sequence[Path]
    compose_variables: Mapping[str, str]
    env: Mapping[str, str]
    workdir: str | None
    limits: Limits
    mounts: Sequence[Mount]


def task_for(wanted: Definition, operator: OperatorFile) -> Task:
    """It still has the operator's rules and the image's user. Nothing is started."""
    task = replace(operator.task, name=wanted.name)
    if wanted.compose_files:
        task = _with_services(task, wanted, operator)
    else:
        # A task may rely on an image that was built in the engine, if this host has one.
        source = replace(task.sandbox, image=wanted.image, lookup=ENGINE_FIRST)
        if not wanted.image:
            source = replace(source, build=wanted.folder, recipe=Recipe())
        task = replace(task, sandbox=source)
    task = _with_each_recipe(task, task_folder=wanted.task_folder)
    setup = task.setup
    if (
        setup
        and operator.stated & {"setup.allow", "setup.open"}
        and not (setup.allow or setup.open)
    ):
        # Empty rules are rules too.
        task = _with_each_recipe(task, is_offline=True)
    own = task.sandbox
    sandbox = replace(
        own,
        env={**operator.task.sandbox.env, **own.env, **wanted.env},
        workdir=_workspace(task, wanted),
        mounts=(*own.mounts, *wanted.mounts),
        limits=_limits(task, wanted.limits, operator.task.sandbox.limits),
        time_limit=operator.task.sandbox.time_limit,
    )
    if "sandbox.limits.time" not in operator.stated:
        sandbox = replace(sandbox, time_limit=within_ceiling(task.ceiling, "time", IMPLIED_TIME))
    return replace(task, sandbox=sandbox)


def under_rules(task: Task, policy: Policy) -> Task:
    """The last step, which also gives it a digest of its own."""
    content = {
        "operator": task.digest,
        "extra_ca": task.extra_ca,
        "sandbox": task.sandbox,
        "services": task.compose,
        "network": {"allow": tuple(policy.allow), "open": policy.open},
        "waivers": [each.finding for each in task.waivers],
    }
    return replace(task, policy=policy, digest=digest_of(content, task.path.parent))


def _with_services(task: Task, wanted: Definition, operator: OperatorFile) -> Task:
    if task.setup and task.runs_setup:
        cause = f"setup.run cannot apply to {wanted.name}, a Compose task. Put it in the image."
        raise TaskError(task.path, [Problem(task.setup.line, cause)])
    read = load_services(
        wanted.folder, wanted.compose_files, wanted.image, wanted.compose_variables
    )
    asked = task.sandbox

    def adjusted(own: SandboxConfig) -> SandboxConfig:
        if asked.capabilities.uses_engine:
            runtime = GVISOR if GVISOR in (own.runtime, asked.runtime) else asked.runtime
            own = replace(own, backend=asked.backend, runtime=runtime)
        return replace(own, storage=asked.storage)

    primary = replace(
        read.sandbox,
        mounts=(*read.sandbox.mounts, *asked.mounts),
        services=(*read.sandbox.services, *asked.services),
        sudo=asked.sudo,
    )
    return _with_each_sandbox(replace(task, sandbox=primary, compose=read.compose), adjusted)


def _with_each_sandbox(task: Task, change: Callable[[SandboxConfig], SandboxConfig]) -> Task:
    services = (
        replace(each, sandbox=each.sandbox and change(each.sandbox)) for each in task.compose
    )
    return replace(task, sandbox=change(task.sandbox), compose=tuple(services))


def _with_each_recipe(task: Task, **changes: Any) -> Task:
    return _with_each_sandbox(
        task, lambda own: replace(own, recipe=own.recipe and replace(own.recipe, **changes))
    )


def _workspace(task: Task, wanted: Definition) -> str | None:
    """Harbor needs none, and an image with no WORKDIR would gain a folder.

    So it is out of the way, unless something in the operator's file starts or lies there.
    """
    files = (each.file for each in task.credentials if each.file)
    has_files = any(not each.startswith(("/", "~")) for each in files)
    has_commands = task.compose or task.sandbox.services or task.runs_setup
    if not (has_files or has_commands or task.agent):
        return ARTIFACTS
    return wanted.workdir if wanted.workdir not in (None, "/") else task.sandbox.workdir


def _limits(task: Task, harbors: Limits, operators: Limits) -> Limits:
    """A Compose service's own replace Harbor's. Against the operator's, the lower one holds."""

    def chosen(name: str) -> float | None:
        own = getattr(task.sandbox.limits, name) if task.compose else None
        stated = (own or getattr(harbors, name), getattr(operators, name))
        return min(filter(None, stated), default=None)

    sizes = {name: int(e) for name in ("memory", "disk", "processes") if (e := chosen(name))}
    # A separate verifier gets the agent's work as artifacts, so whatever fits the disk may leave.
    most = within_ceiling(task.ceiling, "artifacts", sizes.get("disk", ResolvedLimits().disk))
    return replace(
        operators, cpus=chosen("cpus"), artifacts=operators.artifacts or int(most), **sizes
    )


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
