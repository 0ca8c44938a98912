"""What holds a trial to a ceiling or a certificate, and what the trial tells it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import Baseline

if TYPE_CHECKING:
    from tightbox.sandboxes.supervisor import Supervisor


class Giver(Enum):
    """Who wrote a command, its input or a file. Variables and users are always the harness's."""

    HARNESS = auto()
    EITHER = auto()
    AGENT = auto()


@dataclass(frozen=True, slots=True, repr=False)
class Inputs:
    """What a caller puts into a sandbox beside its task."""

    command: bytes = b""
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: bytes = b""
    files: Mapping[str, bytes] = field(default_factory=dict)
    user: str | None = None
    giver: Giver = Giver.HARNESS


def command_text(program: str | Sequence[str]) -> bytes:
    return os.fsencode(program if isinstance(program, str) else " ".join(program))


class Gate(Protocol):
    """A method may block, and refuses by raising."""

    @property
    def certificate_digest(self) -> str | None: ...

    def check_standing(self) -> None:
        """The part of `admit` that reads none of the task's folders."""

    def admit(self, supervisor: Supervisor) -> Task:
        """Before anything is made, or `setup` is run. Returns the task with its `left_out`."""

    def admit_baseline(self, baseline: Baseline, supervisor: Supervisor) -> None:
        """Before the trial first stands on one."""

    def admit_inputs(self, inputs: Inputs) -> None:
        """For those that are known before the trial starts."""

    def examine(self, inputs: Inputs, planted: Collection[Credential]) -> str | None:
        """For those of a running trial. Returns why it can no longer be certified, if so."""

    def check_policy(self, policy: Policy) -> None: ...

    def check_lapse(self, cause: str) -> None:
        """Before a trial does what would end its certification."""
