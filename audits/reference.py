"""Decides which task a live check is run on: the one that is audited, or its platform's reference.

Most live checks try only tightbox, the backend and the host. They run on a reference task that has
nothing but the settings which can change their outcome, so tasks that agree in those share them.
Stated limits are not among those: a check makes its own limit small, and a task that states one
which the host cannot enforce does not start.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tightbox.evidence.folders import check_results_folder, state_folder
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Grader, SandboxConfig, Task
from tightbox.sandboxes.baseline.baseline import Baseline

_ORDINARY_USER, _GRADER = "agent", "grader"


def _has_mounts(task: Task) -> bool:
    sandbox = task.sandbox
    return bool(sandbox.mounts or sandbox.tools or sandbox.volumes or sandbox.tmpfs)


def _has_more_layers(task: Task) -> bool:
    sandbox = task.sandbox
    is_writable = any(mount.writable for mount in sandbox.mounts)
    return bool(task.setup or is_writable or sandbox.tools or sandbox.volumes or sandbox.tmpfs)


TASK_CHECKS: dict[str, Callable[[Task], object]] = {
    "state.files": _has_more_layers,
    "state.mocks": lambda task: task.policy.mocks,
    "credentials.planted-leak": lambda task: task.credentials,
    "credentials.real-value": lambda task: any(each.real_from_env for each in task.credentials),
    "blast-radius.host-files": _has_mounts,
    "blast-radius.read-only-mounts": _has_mounts,
    "blast-radius.devices": _has_mounts,
    "blast-radius.kernel-paths": _has_mounts,
}
"""The live checks that are run on the task itself, if it has the part that each one tries."""


def is_task_check(check: str, task: Task) -> bool:
    return check in TASK_CHECKS and bool(TASK_CHECKS[check](task))


def reference_for(task: Task, baseline: Baseline) -> Task:
    """The task's platform, as a task. `baseline` is the task's own."""
    own = task.sandbox
    bare = Task(Path("reference.yaml"), "reference", "", policy=Policy(on_deny=task.policy.on_deny))
    if own.rootfs and (task.setup or own.tools):
        # The probe's Python may be a tool, or one that `setup` installed from any of its inputs.
        return replace(task, policy=bare.policy, credentials=(), ceiling=None)
    user = _ORDINARY_USER if own.borrows_system and own.user != "root" else own.user
    # An image has accounts, devices and volumes of its own, and may leave no room for a fixture.
    image = baseline.image.id if baseline.image else None
    fixture = _fixture() if own.borrows_system or own.workspace else None
    sandbox = SandboxConfig(
        own.backend, fixture, user, rootfs=own.rootfs, image=image, runtime=own.runtime
    )
    grader = Grader("true", fixture / _GRADER) if fixture else None
    return replace(bare, sandbox=sandbox, grader=grader)


def _fixture() -> Path:
    """Always the same folder, so that the cache holds one copy of it."""
    folder = check_results_folder() / "fixture"
    for path in (folder / "file", folder / _GRADER / "expected"):
        if not path.exists():
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
    return folder.resolve()
