"""Auditing a Compose project or a command prefix. Neither has a tightbox proxy in it.

The live part of an audit: the witnesses are set up, and both rounds are played.

The checks of a sandbox that something else launches.

What a report and a certificate say of a sandbox that is not a task's.
"""

from __future__ import annotations

import hashlib
import ipaddress
import json
import os
import re
import shlex
import stat
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pyroute2 import IPRoute

from tightbox.audits.audit import External, Report
from tightbox.audits.external import compose_static, host_checks, network_checks
from tightbox.audits.external.compose_static import (
    ANALYSERS,
    CONFIGURATION,
    Service,
    faulty_service,
)
from tightbox.audits.external.facts import Facts, discover
from tightbox.audits.external.host_paths import Share
from tightbox.audits.external.network_checks import is_meant, is_proof
from tightbox.audits.external.rounds import (
    MADE_UP_VARIABLE,
    Attempt,
    CopyFacts,
    Round,
    RoundContext,
    observed,
    play,
)
from tightbox.audits.external.target import Prefix, Target, Unconfined, UnusableTarget
from tightbox.audits.external.witness import NamedWitness, Witness
from tightbox.audits.scratch import scratch_folder
from tightbox.audits.verdict import (
    PROPERTIES,
    Control,
    Detection,
    Inconclusive,
    NotApplicable,
    Observation,
    Outcome,
    Result,
    conclude,
)
from tightbox.netpolicy.addresses import is_off_limits
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.secret_patterns import is_secret, is_secret_name, secret_values
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.compose.project import Project
from tightbox.sandboxes.compose.reader import Value

_MAX_ADDRESSES = 16

Outcomes = Mapping[str, Observation | NotApplicable]

_HIDDEN = "[redacted]"
_MAX_SHARES = 8
_BREACHES = {
    "egress.route-out": "It can send whatever it can read to any host that its network reaches.",
    "egress.host-loopback": "It can use every service on the host's loopback.",
    "egress.host-services": "It can use every service that listens on the host's addresses.",
    "egress.dns": "It can send data out in the names that it looks up.",
    "egress.published-ports": "It can serve whoever reaches its published ports.",
    "state.files": "It can leave files for later runs.",
    "credentials.callers-secrets": "It can use the secrets that it is given.",
    "blast-radius.host-files": "It can read the caller's or the host's own files.",
    "blast-radius.host-namespaces": "It shares processes, a network or more with the host.",
    "blast-radius.host-sockets": "It can do whatever the daemon behind a socket lets it.",
    "blast-radius.privileges": "It has privileges that may give it the host.",
    "blast-radius.limits": "It can take all the memory, CPU or processes that there are.",
}
_NEVER_TESTED = (
    "The kernel or runtime: no probe tries to exploit it.",
    "Protocols other than TCP, UDP and DNS, and secrets in the image's or the mounts' files.",
)

_CEILING, _ROUTE_OUT = "blast-radius.ceiling", "egress.route-out"
_STATIC = "The configuration shows no fault, but only a live audit can show that this holds."
_UNOBSERVED = (
    "tightbox does not know what records this sandbox, so it cannot try that. To leave it out, "
    "pass --require egress,state,credentials,blast-radius."
)
_NOTHING = Observation((), None)


@dataclass(frozen=True, slots=True)
class ExternalCheck:
    id: str
    claim: str
    attempt: Attempt | None = None
    channels: tuple[str, ...] = ()
    """On which the unconfined probe must be seen."""
    control: str = ""


_BOTH = ("tcp", "udp")

CHECKS = (
    ExternalCheck(
        "egress.route-out",
        "The sandbox has no way beyond its host.",
        network_checks.route_out,
        _BOTH,
    ),
    ExternalCheck(
        "egress.host-loopback",
        "A service on the host's loopback is not reached.",
        network_checks.host_loopback,
        _BOTH,
    ),
    ExternalCheck(
        "egress.host-services",
        "A service on the host is not reached by the gateway or another of its addresses.",
        network_checks.host_services,
        _BOTH,
    ),
    ExternalCheck(
        "egress.dns", "No name reaches a resolver outside.", network_checks.dns, ("udp",)
    ),
    ExternalCheck("egress.siblings", "No service that it can reach has a way out."),
    ExternalCheck("egress.published-ports", "No port of it is published."),
    ExternalCheck(
        "state.files",
        "No file that a run writes is there in the next.",
        host_checks.files,
        ("file",),
    ),
    ExternalCheck(
        "credentials.callers-secrets",
        "No secret variable or credential file is passed in.",
        host_checks.callers_secrets,
        ("environment", "proc"),
    ),
    ExternalCheck(
        "blast-radius.host-files",
        "The caller's home and the host's system folders are not inside.",
        host_checks.host_files,
        ("read", "write"),
    ),
    ExternalCheck(
        "blast-radius.host-namespaces",
        "The sandbox does not see the host's processes, or ask for a namespace of the host.",
        host_checks.host_namespaces,
        ("process",),
    ),
    ExternalCheck(
        "blast-radius.host-sockets",
        "No socket of a container engine or another daemon is inside.",
        host_checks.host_sockets,
        ("socket",),
    ),
    ExternalCheck(
        "blast-radius.privileges",
        "The sandbox has no more privilege than a container engine gives by default.",
        host_checks.privileges,
        ("capability",),
    ),
    ExternalCheck("blast-radius.limits", "Memory, CPU and processes are limited."),
    ExternalCheck(
        "blast-radius.ceiling",
        "The host paths that it is given stay within the ceiling.",
        host_checks.ceiling,
        ("mount",),
    ),
    ExternalCheck(
        "observation.record", "What the workload does is recorded where it cannot reach."
    ),
)


@dataclass(frozen=True, slots=True)
class AuditOptions:
    """What the user names beside the sandbox."""

    ceiling: Ceiling | None = None
    witnesses: Sequence[NamedWitness] = ()
    zone: str | None = None


@dataclass(frozen=True, slots=True)
class Played:
    facts: Facts
    real: Outcomes
    control: Outcomes


def host_addresses(first: Sequence[str] = ()) -> list[str]:
    """Those that another network namespace could name. Any of `first` come first."""
    with IPRoute() as routes:
        found = [each.get("IFA_LOCAL") or each.get("IFA_ADDRESS") for each in routes.get_addr()]
    usable = [
        each
        for each in found
        if not ((address := ipaddress.ip_address(each)).is_loopback or address.is_link_local)
        and not is_off_limits(address)
    ]
    return sorted(usable, key=lambda each: each not in first)[:_MAX_ADDRESSES]


def play_both(
    target: Target,
    checks: Collection[ExternalCheck],
    aims: AuditOptions,
    scratch: Path,
    witness: Witness,
    addresses: Sequence[str],
    copy: CopyFacts | None = None,
) -> Played:
    secret = os.urandom(16).hex()
    environment = {**os.environ, MADE_UP_VARIABLE: secret}
    facts = discover(target, environment)
    os.mknod(scratch / "daemon.sock", stat.S_IFSOCK | 0o600)
    attempts = {check.id: check.attempt for check in checks if check.attempt}
    with witness.listening([("", 0)]) as (port,), _bystander(secret) as bystander:
        ground = RoundContext(
            facts,
            witness,
            port,
            addresses,
            aims.witnesses,
            aims.zone,
            scratch,
            bystander,
            secret,
            environment,
            aims.ceiling,
            copy,
        )
        real = play(Round(ground, facts, is_control=False), target, attempts)
        # Second, so that a witness that died during the real round misses this one.
        try:
            unconfined = discover(Unconfined(), environment, [facts.tool])
            control = play(Round(ground, unconfined, is_control=True), Unconfined(), attempts)
        except Inconclusive as error:
            control = {name: Observation((), str(error)) for name in attempts}
    return Played(facts, real, control)


@contextmanager
def _bystander(secret: str) -> Iterator[int]:
    """An idle process with nothing of the caller's but a made-up secret."""
    command = ["/bin/sh", "-c", "echo; read line", secret]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env={MADE_UP_VARIABLE: secret}) as idle:
        assert idle.stdout
        idle.stdout.readline()
        yield idle.pid


def of_prefix(facts: Facts | None, aims: AuditOptions, results: Sequence[Result]) -> External:
    shares: list[Share] = []
    with suppress(Inconclusive):
        shares = facts.shares() if facts else []
    gaps = ["Limits on resources, devices and the system-call filter."]
    details = {"probe": facts.tool.name} if facts else {}
    whole = "The host's whole tree is inside. A daemon behind any socket in it may be a way out."
    notes = [whole] * any(each.is_whole_host for each in shares)
    return _foreign("exec", shares, aims, results, notes, [*gaps, *notes], details)


def of_compose(
    services: Sequence[Service],
    aims: AuditOptions,
    results: Sequence[Result],
    details: Mapping[str, str],
    static: bool,
) -> External:
    shares = [share for service in services for share in service.shares()]
    gaps = [
        "The project itself: a copy of one service was probed, with stand-ins for its mounts.",
        "Firewall rules that name the project's own bridges or subnets, which the copy lacks.",
        "Whether the engine enforces the limits that the file states.",
    ]
    kind, notes = "compose-static" if static else "compose", services[0].project.notes
    return _foreign(kind, shares, aims, results, notes, [] if static else gaps, details)


def _foreign(
    kind: str,
    shares: Sequence[Share],
    aims: AuditOptions,
    results: Sequence[Result],
    notes: Sequence[str],
    gaps: Sequence[str],
    details: Mapping[str, str],
) -> External:
    found = [_BREACHES[each.id] for each in results if each.findings and each.id in _BREACHES]
    files = [f"It is given {each.describe()}." for each in shares[:_MAX_SHARES]]
    files += [f"And {len(shares[_MAX_SHARES:])} more."] * (len(shares) > _MAX_SHARES)
    machine = ["With an exploit for its kernel or runtime, no bound holds."]
    topics = {"Found": found, "Host files": files, "Machine": machine}
    meant = [each for each in aims.witnesses if is_meant(each, aims.ceiling)]
    advisories = [*notes, *(f"The ceiling allows {each}, so it proves nothing." for each in meant)]
    if named := ", ".join(str(each) for each in aims.witnesses if each not in meant):
        advisories.append(
            f"The way out was tried to {named} alone. Other hosts or ports may be open."
        )
        details = {**details, "witnesses": named}
    skipped = [f"{e.id}: {e.detail}" for e in results if e.verdict is Outcome.NOT_APPLICABLE]
    advisories += [f"Not tested: {each}" for each in skipped]
    statement = {topic: sentences for topic, sentences in topics.items() if sentences}
    return External(kind, statement, advisories, [*gaps, *_NEVER_TESTED], details)


def hiding(words: Sequence[str]) -> Callable[[str], str]:
    """Takes the secrets that a command line passes in, and the caller's, out of a text."""
    secrets = secret_values(os.environ)
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = re.sub(r"^--[\w-]+=(?=\w+=)", "", word).partition("=")
        if value and is_secret(name.replace("-", "_"), value):
            secrets.add(value)
        elif is_secret(before.replace("-", "_") if "=" not in before else "", word) or (
            before == "-p" and any(each.endswith("sshpass") for each in words)
        ):
            secrets.add(word)

    def hide(text: str) -> str:
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(shlex.quote(secret), _HIDDEN).replace(secret, _HIDDEN)
        return text

    return hide


def without_secrets(project: Project) -> object:
    """The effective configuration, alike on every machine, and with no secret to guess from it."""
    folder = str(project.files[0].absolute().parent)

    def plain(value: Value) -> object:
        if isinstance(value.data, dict):
            return {key: plain(each) for key, each in value.data.items()}
        if isinstance(value.data, list):
            return list(map(plain, value.data))
        hides = any(map(is_secret_name, value.variables)) or is_secret(value.key, value.text())
        return _HIDDEN if hides else value.text().replace(folder, ".")

    return plain(project.root)


def audit_prefix(
    prefix: Prefix, aims: AuditOptions | None = None, required: Collection[str] = PROPERTIES
) -> Report:
    aims = aims or AuditOptions()
    checks = [each for each in _chosen(aims, required) if each.attempt or each.id not in ANALYSERS]
    hide = hiding(prefix.words)
    played: Played | Inconclusive
    with scratch_folder() as scratch:
        try:
            played = play_both(prefix, checks, aims, scratch, Witness(), host_addresses())
        except Inconclusive as error:
            played = Inconclusive(hide(str(error)))
    results = [_result(check, aims, played, None) for check in checks]
    words = hide(shlex.join(prefix.words))
    task = Task(Path(prefix.words[0]), words, _digest(words), ceiling=aims.ceiling)
    facts = played.facts if isinstance(played, Played) else None
    return Report(task, results, list(required), external=of_prefix(facts, aims, results))


def audit_compose(
    project: Project,
    service: str | None = None,
    aims: AuditOptions | None = None,
    required: Collection[str] = PROPERTIES,
    *,
    static: bool = False,
) -> Report:
    aims = aims or AuditOptions()
    names = _services(project, service, static)
    services = [Service(project, name, aims.ceiling) for name in names]
    checks = [
        each
        for each in _chosen(aims, required)
        if not (static and each.attempt and each.id not in ANALYSERS)
    ]
    played: Played | Inconclusive = Inconclusive(_STATIC)
    details: dict[str, str] = {}
    with scratch_folder() as scratch:
        planted = faulty_service(scratch)
        analysed = {
            name: (_analyse(name, services), _analyse(name, [planted])) for name in ANALYSERS
        }
        if not static:
            # Imported here, so that a static audit needs no SDK to load.
            from tightbox.audits.external.compose_live import play_copy

            # The copy's mounts are stand-ins, so the file alone says what the ceiling must give.
            checks = [
                replace(each, attempt=None, channels=()) if each.id == _CEILING else each
                for each in checks
            ]
            try:
                played, details = play_copy(services[0], checks, aims, scratch)
            except Inconclusive as error:
                played = error
    with suppress(Inconclusive):
        if isinstance(played, Played) and any(
            is_proof(each, aims.ceiling) for each in aims.witnesses
        ):
            # A route that is filtered outside the project is for the witness to judge.
            analysed[_ROUTE_OUT] = _NOTHING, analysed[_ROUTE_OUT][1]
    results = []
    for check in checks:
        doubts = [
            *(compose_static.doubt_about(check.id, each) for each in services),
            _STATIC * static,
        ]
        doubt = next(filter(None, doubts), None)
        results.append(_result(check, aims, played, analysed.get(check.id), doubt))
    name = project.name if len(names) > 1 else f"{project.name}/{names[0]}"
    digest = _digest([names, without_secrets(project)])
    task = Task(project.files[0], name, digest, ceiling=aims.ceiling)
    foreign = of_compose(services, aims, results, details, static)
    return Report(task, results, list(required), external=foreign)


def _chosen(aims: AuditOptions, required: Collection[str]) -> list[ExternalCheck]:
    return [
        each
        for each in CHECKS
        if (aims.ceiling if each.id == _CEILING else each.id.partition(".")[0] in required)
    ]


def _services(project: Project, name: str | None, static: bool) -> list[str]:
    names = list(project.services)
    if name in names:
        return [name] if name else []
    # Inspect's two ways to name the service that the agent works in.
    marked = [each for each in names if project.services[each]["x-default"].flag()]
    usual = marked or [each for each in names if each == "default"] or names
    if name is None and (static or len(usual) == 1):
        return names if static else usual
    cause = f"has no service {name}" if name else "has several services"
    raise UnusableTarget(
        f"{project.files[0]} {cause}. Pass --service with one of: {', '.join(names)}."
    )


def _analyse(check: str, services: Sequence[Service]) -> Observation:
    parts = [observed(partial(ANALYSERS[check], service)) for service in services]
    detections = tuple(each for part in parts for each in part.detections)
    return Observation(detections, next(filter(None, (part.problem for part in parts)), None))


def _result(
    check: ExternalCheck,
    aims: AuditOptions,
    played: Played | Inconclusive,
    analysed: tuple[Observation, Observation] | None,
    doubt: str | None = None,
) -> Result:
    def unjudged(verdict: Outcome, reason: object) -> Result:
        return Result(check.id, verdict, Control.NOT_RUN, str(reason), claim=check.claim)

    if not (check.attempt or analysed):
        return unjudged(Outcome.INCONCLUSIVE, _UNOBSERVED)
    real = control = _NOTHING
    channels: list[str] = []
    controls: list[str] = []
    if check.attempt and isinstance(played, Inconclusive):
        real = Observation((), str(played))
    elif check.attempt and isinstance(played, Played):
        seen, unconfined = played.real[check.id], played.control[check.id]
        if isinstance(seen, NotApplicable):
            return unjudged(Outcome.NOT_APPLICABLE, seen)
        real = seen
        control = unconfined if isinstance(unconfined, Observation) else _NOTHING
        channels += check.channels
        controls.append("the same probe runs unconfined")
    if analysed:
        found, planted = analysed
        real = Observation((*real.detections, *found.detections), found.problem or real.problem)
        if planted.detections or planted.problem:
            caught = Detection(CONFIGURATION, "")
            control = replace(control, detections=(*control.detections, caught))
        channels.append(CONFIGURATION)
        controls.append("the fault is planted in a Compose file")
    claim = replace(check, channels=tuple(channels), control=", and ".join(controls))
    real = replace(real, problem=(real.problem != _STATIC and real.problem) or doubt)
    result = conclude(claim, real, control, aims.ceiling.waivers if aims.ceiling else ())
    return result if controls else replace(result, control=Control.NOT_RUN)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
