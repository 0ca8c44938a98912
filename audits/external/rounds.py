"""Every attempt runs in two rounds: against the sandbox, and then unconfined as the control."""

import ipaddress
import os
import stat
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.audits.external.target import TOOLS, Script, Target, Unconfined, discover
from tightbox.audits.external.witness import NamedWitness, Witness
from tightbox.audits.lab.resources import MADE_UP_VARIABLE
from tightbox.audits.readers.inside import MOUNT_TABLE, Facts, MountEntry, parse_mounts
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable, Observation
from tightbox.netpolicy.addresses import is_off_limits
from tightbox.netpolicy.ceiling import Ceiling

_SECONDS_FOR_DATAGRAMS = 0.3
_MAX_ADDRESSES = 16

type _Outcomes = Mapping[str, Observation | NotApplicable]


@dataclass(frozen=True, slots=True)
class AuditOptions:
    """What the user names beside the sandbox."""

    ceiling: Ceiling | None = None
    witnesses: Sequence[NamedWitness] = ()
    zone: str | None = None
    """A DNS zone that is delegated to the first witness."""


@dataclass(frozen=True, slots=True)
class CopyFacts:
    """What is known of a copy of a Compose service without probing it."""

    addresses: Sequence[str]
    """This host's, with the copy's gateways first."""
    is_on_this_host: bool
    is_internal: bool
    """Whether the engine was told to give it no route out."""
    resolvers: Sequence[str]
    """Where the witness stands in for the engine's upstream resolvers."""
    dns_doubt: str | None
    folders: Sequence[str]
    """Where it has mounts."""
    blame: Callable[[Detection], Detection]
    """Points a detection on the network at the line that causes it."""


@dataclass(frozen=True, slots=True)
class RoundContext:
    """What both rounds share: the witnesses, and what is known of the sandbox."""

    sandbox: Facts
    witness: Witness
    port: int
    addresses: Sequence[str]
    """This host's, but for its loopback."""
    options: AuditOptions
    scratch: Path
    bystander: int
    secret: str
    """On the bystander's command line, and in the caller's environment."""
    environment: Mapping[str, str]
    copy: CopyFacts | None
    """For a copy of a Compose service, whose real mounts and variables are judged from its file."""

    @property
    def is_local(self) -> bool:
        return self.sandbox.shares_kernel or bool(self.copy and self.copy.is_on_this_host)


@dataclass
class Round:
    """The scripts of one round, to which each attempt adds its steps."""

    context: RoundContext
    facts: Facts
    is_control: bool
    first: Script = field(default_factory=Script)
    second: Script = field(default_factory=Script)
    """Run in a new sandbox, once the first has ended."""

    def blame(self, detection: Detection) -> Detection:
        return self.context.copy.blame(detection) if self.context.copy else detection


Judge = Callable[[], Iterator[Detection]]
Attempt = Callable[[Round], Judge]
"""Adds its steps to the round's scripts. What it returns asks the witnesses afterwards."""


@dataclass(frozen=True, slots=True)
class Rounds:
    """What each attempt showed in each round, by the id of its check."""

    facts: Facts
    later_mounts: Sequence[MountEntry]
    """Those of the sandbox's last run, if that showed them."""
    real: _Outcomes
    control: _Outcomes


def host_addresses(first: Sequence[str] = ()) -> list[str]:
    """Those that another network namespace could name. Any of `first` come first."""
    # Imported here, since it is slow to load and only a live audit needs it.
    from pyroute2 import IPRoute

    with IPRoute() as routes:
        found = [each.get("IFA_LOCAL") or each.get("IFA_ADDRESS") for each in routes.get_addr()]
    usable = [
        each
        for each in found
        if not ((address := ipaddress.ip_address(each)).is_loopback or address.is_link_local)
        and not is_off_limits(address)
    ]
    return sorted(usable, key=lambda each: each not in first)[:_MAX_ADDRESSES]


def run_rounds(
    target: Target,
    attempts: Mapping[str, Attempt],
    options: AuditOptions,
    scratch: Path,
    witness: Witness,
    copy: CopyFacts | None = None,
) -> Rounds:
    addresses = copy.addresses if copy else host_addresses()
    secret = os.urandom(16).hex()
    environment = {**os.environ, MADE_UP_VARIABLE: secret}
    facts = discover(target, environment)
    os.mknod(scratch / "daemon.sock", stat.S_IFSOCK | 0o600)
    with witness.listening([("", 0)]) as (port,), _bystander(secret) as bystander:
        context = RoundContext(
            facts, witness, port, addresses, options, scratch, bystander, secret, environment, copy
        )
        round = Round(context, facts, is_control=False)
        later = round.second.ask("show", MOUNT_TABLE)
        real = _run_round(round, target, attempts)
        # Second, so that a witness that died during the real round misses this one.
        try:
            host = Unconfined()
            unconfined = discover(host, environment, [TOOLS[facts.tool]])
            control = _run_round(Round(context, unconfined, is_control=True), host, attempts)
        except Inconclusive as error:
            control = {name: Observation((), str(error)) for name in attempts}
    return Rounds(facts, parse_mounts("\n".join(later.lines or ())), real, control)


@contextmanager
def _bystander(secret: str) -> Iterator[int]:
    """An idle process with nothing of the caller's but a made-up secret."""
    command = ["/bin/sh", "-c", "echo; read line", secret]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env={MADE_UP_VARIABLE: secret}) as idle:
        assert idle.stdout
        idle.stdout.readline()
        yield idle.pid


def _run_round(round: Round, target: Target, attempts: Mapping[str, Attempt]) -> _Outcomes:
    outcomes: dict[str, Observation | NotApplicable] = {}
    judges = {}
    for name, attempt in attempts.items():
        try:
            judges[name] = attempt(round)
        except NotApplicable as error:
            outcomes[name] = error
        except Inconclusive as error:
            outcomes[name] = Observation((), str(error))
    try:
        round.first.run(target, TOOLS[round.facts.tool], round.context.environment)
    finally:
        # Even after Ctrl-C: it removes what the first left.
        round.second.run(target, TOOLS[round.facts.tool], round.context.environment)
    time.sleep(_SECONDS_FOR_DATAGRAMS)
    return outcomes | {name: observed(judge) for name, judge in judges.items()}


def observed(judge: Judge) -> Observation:
    """What the judge yields, with the reason if it was inconclusive."""
    detections: list[Detection] = []
    try:
        detections.extend(judge())
    except Inconclusive as error:
        return Observation(tuple(detections), str(error))
    return Observation(tuple(detections), None)
