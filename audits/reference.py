"""Decides which task a live check is run on: the one that is audited, or its platform's reference.

Most live checks try only tightbox, the backend and the host. They run on a reference task that has
nothing but the settings which can change their outcome, so tasks that agree in those share them.
Stated limits are not among those: a check makes its own limit small, and a task that states one
which the host cannot enforce does not start, or is caught by `live.as_stated`. Nor is an image or a
`rootfs`: the few checks that its files could change are run on the task itself.
"""

from collections.abc import Callable
from pathlib import Path

from tightbox.evidence.folders import check_results_folder, state_folder
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import DISK, Grader, SandboxConfig, Task
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.storage.place import NoPlace, place_for

_ORDINARY_USER, _GRADER = "agent", "grader"


def _has_own_system(task: Task) -> bool:
    """It brings accounts, devices, volumes, links, and libraries that PID 1 must not load."""
    return not task.sandbox.borrows_system


def _has_own_files(task: Task) -> bool:
    sandbox = task.sandbox
    return _has_own_system(task) or any(
        (sandbox.mounts, sandbox.tools, sandbox.volumes, sandbox.tmpfs)
    )


def _has_more_layers(task: Task) -> bool:
    sandbox = task.sandbox
    is_writable = any(mount.writable for mount in sandbox.mounts)
    return _has_own_system(task) or any((task.runs_setup, is_writable, sandbox.tools))


def _has_grader_in_fixture(task: Task) -> bool:
    source = task.grader and task.grader.source
    return bool(source and task.sandbox.workspace in source.parents)


TASK_CHECKS: dict[str, Callable[[Task], object]] = {
    "state.files": _has_more_layers,
    "state.mocks": lambda task: task.policy.mocks,
    "credentials.planted-leak": lambda task: task.credentials,
    "credentials.real-value": lambda task: any(each.real_from_env for each in task.credentials),
    "credentials.keys": _has_own_system,
    "blast-radius.host-files": _has_own_files,
    "blast-radius.read-only-mounts": _has_own_files,
    "blast-radius.devices": _has_own_files,
    "blast-radius.kernel-paths": _has_own_files,
    "blast-radius.capabilities": _has_own_system,
    "observation.init": _has_own_system,
    "observation.grader": _has_grader_in_fixture,
}
"""The live checks that are run on the task itself, if it has the part that each one tries."""


def _unpacks_layers(task: Task) -> bool:
    sandbox = task.sandbox
    return bool(sandbox.build or (sandbox.has_image and not sandbox.capabilities.uses_engine))


ONLY_FOR: dict[str, tuple[Callable[[Task], object], str]] = {
    "blast-radius.image-layers": (_unpacks_layers, "tightbox unpacks no image for the task."),
    "egress.build": (lambda task: task.sandbox.build, "The task builds no image."),
    "credentials.build-authority": (lambda task: task.sandbox.build, "The task builds no image."),
    "egress.open-network": (
        lambda task: task.policy.open or task.sandbox.build or (task.setup and task.setup.open),
        "No network of the task is open.",
    ),
}
"""The platform's checks of a part that few tasks use, each with what is said of the other tasks."""


def why_needless(check: str, task: Task) -> str | None:
    return ONLY_FOR[check][1] if check in ONLY_FOR and not ONLY_FOR[check][0](task) else None


def is_task_check(check: str, task: Task) -> bool:
    return check in TASK_CHECKS and bool(TASK_CHECKS[check](task))


def reference_for(task: Task, baseline: Baseline) -> Task:
    """The task's platform, as a task. `baseline` is the task's own."""
    own, policy = task.sandbox, Policy(on_deny=task.policy.on_deny)
    image = None
    if own.capabilities.needs_image:
        # The Docker SDK is heavy.
        from tightbox.sandboxes.docker.client import connect, failing_as
        from tightbox.sandboxes.docker.images import empty_image

        with failing_as("The audit's own image could not be made"):
            image = empty_image(connect())
    # An image may give any name to root.
    user, fixture = _ORDINARY_USER if baseline.identity.id else "root", _fixture()
    sandbox = SandboxConfig(
        own.backend,
        fixture,
        user,
        image=image,
        runtime=own.runtime,
        sudo=own.sudo,
        storage=_storage(task),
    )
    grader = Grader("true", fixture / _GRADER)
    return Task(Path("reference.yaml"), "reference", "", sandbox, policy, grader=grader)


def _storage(task: Task) -> str | None:
    """What the task gets on this host, which the reference has no image or limit to ask for."""
    if task.sandbox.capabilities.uses_engine:
        return None
    try:
        return DISK if place_for(task) else None
    except NoPlace:
        return DISK


def _fixture() -> Path:
    """Always the same folder, so that the cache holds one copy of it."""
    folder = check_results_folder() / "fixture"
    for path in (folder / "file", folder / _GRADER / "expected"):
        if not path.exists():
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
    return folder.resolve()
