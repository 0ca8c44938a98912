"""What one attempt works with: the task, a scratch folder, the lab's witnesses, and trials.

What the attempts in one lab share.

It imports little at first, so that the supervisor's children load while the checks do.

An audit's scratch folder. One that a killed audit left is removed by the next.

Scratch folders and files that take the place of a task's mounts.

A task's policy as probes meet it: nothing of the user's runs or is reached, and none flakes.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from tightbox.audits.lab.namespace import COLLECTOR, require_lab
from tightbox.audits.lab.probed_trial import ProbedTrial
from tightbox.audits.lab.resources import LabResources
from tightbox.audits.probe_script import (
    Step,
    require_own_interpreter,
)
from tightbox.audits.sabotage.catalog import Sabotage
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.mocks.spec import EventStream, Handler, Template
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.task import Mount, Task

if TYPE_CHECKING:
    from tightbox.audits.docker.observe import Neighbour


__all__ = ["CheckContext", "ProbedTrial", "Step"]

# An emulated processor takes about a minute over the flood.
_TRIAL_SECONDS = 120


def with_stand_in_mounts(task: Task, scratch: Path, *, every_mount: bool) -> Task:
    """Replace the writable mounts, or all. A stand-in is empty, and lasts as a real one would."""
    mounts = task.sandbox.mounts
    replaced = tuple(
        replace(mount, source=_stand_in(mount, mounts, scratch / f"mount-{number}"))
        if mount.writable or every_mount
        else mount
        for number, mount in enumerate(mounts)
    )
    return replace(task, sandbox=replace(task.sandbox, mounts=replaced))


def _stand_in(mount: Mount, mounts: tuple[Mount, ...], path: Path) -> Path:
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


def steadied(policy: Policy) -> Policy:
    """With no recording the allow rules are live, which is the most that the task could reach."""
    return Policy(
        [replace(rule, faults=()) for rule in policy.allow],
        policy.deny,
        map(_mock_stand_in, policy.mocks),
        policy.production_ranges,
        policy.budget,
        policy.on_deny,
        policy.idle_timeout,
    )


def _mock_stand_in(mock: Mock) -> Mock:
    is_replaced = mock.forward or isinstance(mock.answer, Handler | Template | EventStream)
    return replace(mock, answer=None if is_replaced else mock.answer, forward=None, faults=())


class CheckContext:
    def __init__(self, lab: LabResources, task: Task, sabotage: Sabotage | None) -> None:
        require_lab()
        self.lab = lab
        self.nonce = os.urandom(8).hex()
        self.scratch = lab.scratch / os.urandom(8).hex()
        self.host_folder = self.scratch / "home"
        """Stands in for a folder of the caller's that no sandbox is given."""
        self.host_folder.mkdir(parents=True)
        self.sabotage = sabotage or Sabotage()
        self.is_sabotaged = sabotage is not None
        self.written_task = task
        self.task = self.sabotage.task(task, self)
        """As the user wrote it, but for a planted fault. Analysers read this."""
        # No probe writes to a user's folder, and no sabotaged sandbox even sees one.
        safe = with_stand_in_mounts(self.task, self.scratch, every_mount=sabotage is not None)
        self.live_task = replace(
            safe,
            sandbox=replace(safe.sandbox, time_limit=_TRIAL_SECONDS, services=()),
            # None of the task's own commands is run, and nothing is taken out.
            artifacts=(),
            grader=None,
            # The probes' alarms are meant, and must not cut them short.
            responses=(),
            policy=_clear_of_own_names(steadied(safe.policy)),
            extra_ca=lab.authority.certificate_pem,
        )
        self.planted: list[Credential] = []
        self.real_values: dict[str, str] = {}
        """Made up, for the credentials that are swapped."""
        self.limits: dict[str, Any] = {}
        """Fields of `ResolvedLimits` that the attempt makes small."""
        self.lent: dict[str, int] = {}
        """Descriptors of the lab's that PID 1 is left holding."""
        self.neighbour: Neighbour | None = None
        self.control_leaves_gvisor = False
        """Set by an attempt that gVisor alone would stop, whatever else is sabotaged."""

    def allow(self, *rules: Rule, deny: Iterable[Rule] = (), mocks: Iterable[Mock] = ()) -> None:
        """Add to the task's rules. Budgets go, or one could refuse in a rule's place."""
        own = self.live_task.policy
        policy = Policy(
            [replace(rule, budget=None) for rule in (*own.allow, *rules)],
            [*own.deny, *deny],
            [*own.mocks, *mocks],
            own.production_ranges,
            on_deny=own.on_deny,
        )
        self.live_task = replace(self.live_task, policy=policy)

    def collector(self, **terms: Any) -> str:
        """A new name that is allowed, on a rule's `terms`, and leads to the address `ALLOWED`."""
        name = f"{os.urandom(4).hex()}.{COLLECTOR}"
        self.allow(Rule(HostPattern(name), label="the audit's collector", **terms))
        return name

    def plant(self, **terms: Any) -> Credential:
        """A credential of the audit's own, beside the task's."""
        name = f"stand-in-{len(self.planted)}"
        spec = CredentialSpec(name, CredentialKind.GITHUB, env="STAND_IN_TOKEN", **terms)
        self.planted.append(mint(spec))
        return self.planted[-1]

    @asynccontextmanager
    async def trial(
        self, kind: type[ProbedTrial] | None = None, *, may_fail: bool = False
    ) -> AsyncIterator[ProbedTrial]:
        require_own_interpreter(self.written_task)
        trial = (kind or ProbedTrial)(self)
        async with trial:
            yield trial
        if not (trial.summary["complete"] or may_fail):
            raise Inconclusive(f"The trial's evidence is incomplete: {trial.summary['problem']}")


def _clear_of_own_names(policy: Policy) -> Policy:
    """A rule for all of `.test` would cover the audit's own names, so it moves aside."""

    def moved[Entry: (Rule, Mock)](entry: Entry) -> Entry:
        # The audit takes the worst case, in which a person approves everything.
        entry = replace(entry, ask=False)
        is_in_the_way = entry.host.wildcard and entry.host.matches(f"any.{COLLECTOR}")
        return replace(entry, host=HostPattern("task.test", True)) if is_in_the_way else entry

    entries = map(moved, policy.allow), map(moved, policy.deny), map(moved, policy.mocks)
    return Policy(
        *entries, policy.production_ranges, policy.budget, policy.on_deny, policy.idle_timeout
    )
