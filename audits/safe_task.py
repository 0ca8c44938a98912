"""The copy of a task that probes run in.

Nothing of the user's is run, reached or written to in it, and no answer in it varies by chance.
"""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from tightbox.audits.lab.namespace import COLLECTOR
from tightbox.netpolicy.mocks.spec import EventStream, Handler, Template
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.task import Mount, Task

# An emulated processor takes about a minute over the flood.
_TRIAL_SECONDS = 120


def safe_copy(task: Task, scratch: Path, *, hide_mounts: bool) -> Task:
    """An empty substitute in `scratch` replaces each writable mount, or with `hide_mounts` each.

    So no probe writes to a user's folder, and no sabotaged sandbox even sees one. A substitute
    outlasts a trial, as the real mount would.
    """
    real = task.sandbox.mounts
    mounts = tuple(
        replace(mount, source=_substitute(mount, real, scratch / f"mount-{number}"))
        if mount.writable or hide_mounts
        else mount
        for number, mount in enumerate(real)
    )
    return replace(
        task,
        # None of the task's own commands is run, and nothing is taken out.
        sandbox=replace(task.sandbox, mounts=mounts, time_limit=_TRIAL_SECONDS, services=()),
        artifacts=(),
        grader=None,
        # The probes' alarms are meant, and must not cut them short.
        responses=(),
        policy=safe_policy(task.policy),
    )


def _substitute(mount: Mount, mounts: tuple[Mount, ...], path: Path) -> Path:
    _make_like(mount.source, path)
    # A read-only folder cannot be given a mount point later.
    for other in mounts:
        if other is not mount and PurePosixPath(other.target).is_relative_to(mount.target):
            _make_like(other.source, path / PurePosixPath(other.target).relative_to(mount.target))
    return path


def _make_like(original: Path, path: Path) -> None:
    if original.is_dir():
        path.mkdir(parents=True, exist_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def safe_policy(policy: Policy) -> Policy:
    """With no recording the allow rules are live, which is the most that the task could reach.

    Its synthetic range is left out too: that opens nothing, and might cover the lab's addresses.
    """
    return Policy(
        [_adapted(replace(rule, faults=())) for rule in policy.allow],
        map(_adapted, policy.deny),
        [_adapted(_inert(mock)) for mock in policy.mocks],
        policy.production_ranges,
        policy.budget,
        policy.on_deny,
        policy.idle_timeout,
    )


def _inert(mock: Mock) -> Mock:
    is_replaced = mock.forward or isinstance(mock.answer, Handler | Template | EventStream)
    return replace(mock, answer=None if is_replaced else mock.answer, forward=None, faults=())


def _adapted[Entry: (Rule, Mock)](entry: Entry) -> Entry:
    """A rule for all of `.test` would cover the audit's own names, so it becomes `*.task.test`."""
    # The audit takes the worst case, in which a person approves everything.
    entry = replace(entry, ask=False)
    is_in_the_way = entry.host.wildcard and entry.host.matches(f"any.{COLLECTOR}")
    return replace(entry, host=HostPattern("task.test", True)) if is_in_the_way else entry
