"""One round of every attempt: against the sandbox, or unconfined as the control."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.audits.external.facts import Facts
from tightbox.audits.external.target import Script, Target
from tightbox.audits.external.witness import NamedWitness, Witness
from tightbox.audits.lab.resources import MADE_UP_VARIABLE as MADE_UP_VARIABLE
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable, Observation
from tightbox.netpolicy.ceiling import Ceiling

_SECONDS_FOR_DATAGRAMS = 0.3


@dataclass(frozen=True, slots=True)
class RoundContext:
    """What both rounds stand on: the witnesses, and what is known of the sandbox."""

    sandbox: Facts
    witness: Witness
    port: int
    addresses: Sequence[str]
    """This host's, but for its loopback."""
    named: Sequence[NamedWitness]
    zone: str | None
    """A DNS zone that is delegated to the first named witness."""
    scratch: Path
    bystander: int
    secret: str
    """On the bystander's command line, and in the caller's environment."""
    environment: Mapping[str, str]
    ceiling: Ceiling | None
    copy: CopyFacts | None
    """For a copy of a Compose service, whose real mounts and variables are judged from its file."""

    @property
    def is_local(self) -> bool:
        return self.sandbox.shares_kernel or bool(self.copy and self.copy.is_on_this_host)


@dataclass(frozen=True, slots=True)
class CopyFacts:
    is_on_this_host: bool
    is_internal: bool
    """Whether the engine was told to give it no route out."""
    resolvers: Sequence[str]
    """Where the witness stands in for the engine's upstream resolvers."""
    dns_doubt: str | None
    folders: Sequence[str]
    """Where it has mounts."""
    blame: Callable[[Detection], Detection]
    """Points a sighting on the network at the line that causes it."""


@dataclass
class Round:
    ground: RoundContext
    facts: Facts
    is_control: bool
    first: Script = field(default_factory=Script)
    second: Script = field(default_factory=Script)
    """Run in a new sandbox, once the first has ended."""

    def made_up_file(self, folder: Path) -> tuple[Path, str]:
        path, content = folder / os.urandom(4).hex(), os.urandom(12).hex()
        path.write_text(content)
        path.chmod(0o644)
        return path, content


Judge = Callable[[], Iterator[Detection]]
Attempt = Callable[[Round], Judge]
"""Adds its steps to the round's scripts. What it returns asks the witnesses afterwards."""


def play(
    round: Round, target: Target, attempts: Mapping[str, Attempt]
) -> dict[str, Observation | NotApplicable]:
    outcomes: dict[str, Observation | NotApplicable] = {}
    judges = {}
    for name, attempt in attempts.items():
        try:
            judges[name] = attempt(round)
        except NotApplicable as error:
            outcomes[name] = error
        except Inconclusive as error:
            outcomes[name] = Observation((), str(error))

    def run(script: Script) -> None:
        if script.steps:
            tool = round.facts.tool
            script.take(target.run(tool, script.text(tool), round.ground.environment).stdout)

    try:
        run(round.first)
    finally:
        # Even after Ctrl-C: it removes what the first left.
        run(round.second)
    time.sleep(_SECONDS_FOR_DATAGRAMS)
    return outcomes | {name: observed(judge) for name, judge in judges.items()}


def observed(judge: Judge) -> Observation:
    detections: list[Detection] = []
    try:
        detections.extend(judge())
    except Inconclusive as error:
        return Observation(tuple(detections), str(error))
    return Observation(tuple(detections), None)
