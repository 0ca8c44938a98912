"""A Compose project or a command prefix is audited here. Neither has a tightbox proxy in it."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tightbox.audits.audit import External, Report
from tightbox.audits.external import compose_static
from tightbox.audits.external.attempts import ATTEMPTS, is_allowed, is_proof
from tightbox.audits.external.compose_static import ANALYSERS, Service
from tightbox.audits.external.host_paths import Share
from tightbox.audits.external.rounds import Attempt, AuditOptions, Rounds, observed, run_rounds
from tightbox.audits.external.target import Facts, Prefix, UnusableTarget
from tightbox.audits.external.witness import Witness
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
from tightbox.netpolicy.secret_patterns import is_secret, is_secret_name, secret_values
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.compose.project import Project
from tightbox.sandboxes.compose.reader import Value

_HIDDEN = "[redacted]"

_CEILING, _ROUTE_OUT = "blast-radius.ceiling", "egress.route-out"
_STATIC = "The configuration shows no fault, but only a live audit can show that this holds."
_UNOBSERVED = (
    "tightbox does not know what records this sandbox, so it cannot try that. To leave it out, "
    "pass --require egress,state,credentials,blast-radius."
)
_NOTHING = Observation((), None)

# In the order of a report.
_CLAIMS = {
    "egress.route-out": "The sandbox has no way beyond its host.",
    "egress.host-loopback": "A service on the host's loopback is not reached.",
    "egress.host-services": (
        "A service on the host is not reached by the gateway or another of its addresses."
    ),
    "egress.dns": "No name reaches a resolver outside.",
    "egress.siblings": "No service that it can reach has a way out.",
    "egress.published-ports": "No port of it is published.",
    "state.files": "No file that a run writes is there in the next.",
    "credentials.callers-secrets": "No secret variable or credential file is passed in.",
    "blast-radius.host-files": "The caller's home and the host's system folders are not inside.",
    "blast-radius.host-namespaces": (
        "The sandbox does not see the host's processes, or ask for a namespace of the host."
    ),
    "blast-radius.host-sockets": "No socket of a container engine or another daemon is inside.",
    "blast-radius.privileges": (
        "The sandbox has no more privilege than a container engine gives by default."
    ),
    "blast-radius.limits": "Memory, CPU and processes are limited.",
    "blast-radius.ceiling": "The host paths that it is given stay within the ceiling.",
    "observation.record": "What the workload does is recorded where it cannot reach.",
}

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


@dataclass(frozen=True, slots=True)
class ExternalCheck:
    """One with no attempt is judged from a Compose file alone, or not at all."""

    id: str
    claim: str
    attempt: Attempt | None
    channels: tuple[str, ...]
    """On which the unconfined probe must be seen."""
    control: str = ""


def audit_prefix(
    prefix: Prefix, options: AuditOptions | None = None, required: Collection[str] = PROPERTIES
) -> Report:
    """Audit the sandbox in which `prefix` runs the command that follows it."""
    options = options or AuditOptions()
    chosen = _chosen(options, required)
    checks = [each for each in chosen if each.attempt or each.id not in ANALYSERS]
    hide = hiding(prefix.words)
    rounds: Rounds | Inconclusive
    with scratch_folder() as scratch:
        try:
            rounds = run_rounds(prefix, _attempts(checks), options, scratch, Witness())
        except Inconclusive as error:
            rounds = Inconclusive(hide(str(error)))
    results = [_result(check, options, rounds, None) for check in checks]
    words = hide(shlex.join(prefix.words))
    task = Task(Path(prefix.words[0]), words, _digest(words), ceiling=options.ceiling)
    facts = rounds.facts if isinstance(rounds, Rounds) else None
    return Report(task, results, list(required), external=_describe_prefix(facts, options, results))


def audit_compose(
    project: Project,
    service: str | None = None,
    options: AuditOptions | None = None,
    required: Collection[str] = PROPERTIES,
    *,
    static: bool = False,
) -> Report:
    """Analyse the project's files and, unless `static`, probe a copy of the service."""
    options = options or AuditOptions()
    names = _services(project, service, static)
    services = [Service(project, name, options.ceiling) for name in names]
    checks = _chosen(options, required)
    if static:
        checks = [each for each in checks if each.id in ANALYSERS or not each.attempt]
    rounds: Rounds | Inconclusive = Inconclusive(_STATIC)
    details: dict[str, str] = {}
    with scratch_folder() as scratch:
        planted = compose_static.faulty_service(scratch)
        analysed = {
            name: (_analyse(name, services), _analyse(name, [planted])) for name in ANALYSERS
        }
        if not static:
            # Imported here, so that other audits start without the Docker SDK.
            from tightbox.audits.external.compose_live import probe_copy

            # The copy's mounts are stand-ins, so the file alone says what the ceiling must give.
            checks = [
                replace(each, attempt=None, channels=()) if each.id == _CEILING else each
                for each in checks
            ]
            try:
                rounds, details = probe_copy(services[0], _attempts(checks), options, scratch)
            except Inconclusive as error:
                rounds = error
    with suppress(Inconclusive):
        proofs = (is_proof(each, options.ceiling) for each in options.witnesses)
        if isinstance(rounds, Rounds) and any(proofs):
            # A route that is filtered outside the project is for the witness to judge.
            analysed[_ROUTE_OUT] = _NOTHING, analysed[_ROUTE_OUT][1]
    results = []
    for check in checks:
        doubts = [compose_static.doubt_about(check.id, each) for each in services]
        doubt = next(filter(None, doubts), _STATIC if static else None)
        results.append(_result(check, options, rounds, analysed.get(check.id), doubt))
    name = project.name if len(names) > 1 else f"{project.name}/{names[0]}"
    digest = _digest([names, _without_secrets(project)])
    task = Task(project.files[0], name, digest, ceiling=options.ceiling)
    external = _describe_compose(services, options, results, details, static)
    return Report(task, results, list(required), external=external)


def _chosen(options: AuditOptions, required: Collection[str]) -> list[ExternalCheck]:
    return [
        ExternalCheck(id, claim, *ATTEMPTS.get(id, (None, ())))
        for id, claim in _CLAIMS.items()
        if (options.ceiling if id == _CEILING else id.partition(".")[0] in required)
    ]


def _attempts(checks: Sequence[ExternalCheck]) -> dict[str, Attempt]:
    return {check.id: check.attempt for check in checks if check.attempt}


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
    options: AuditOptions,
    rounds: Rounds | Inconclusive,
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
    if check.attempt and isinstance(rounds, Inconclusive):
        real = Observation((), str(rounds))
    elif check.attempt and isinstance(rounds, Rounds):
        seen, unconfined = rounds.real[check.id], rounds.control[check.id]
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
            caught = Detection(compose_static.CONFIGURATION, "")
            control = replace(control, detections=(*control.detections, caught))
        channels.append(compose_static.CONFIGURATION)
        controls.append("the fault is planted in a Compose file")
    claim = replace(check, channels=tuple(channels), control=", and ".join(controls))
    real = replace(real, problem=(real.problem != _STATIC and real.problem) or doubt)
    result = conclude(claim, real, control, options.ceiling.waivers if options.ceiling else ())
    return result if controls else replace(result, control=Control.NOT_RUN)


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


def _without_secrets(project: Project) -> object:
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


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _describe_prefix(
    facts: Facts | None, options: AuditOptions, results: Sequence[Result]
) -> External:
    shares: list[Share] = []
    with suppress(Inconclusive):
        shares = facts.shares() if facts else []
    gaps = ["Limits on resources, devices and the system-call filter."]
    details = {"probe": facts.tool.name} if facts else {}
    whole = "The host's whole tree is inside. A daemon behind any socket in it may be a way out."
    notes = [whole] * any(each.is_whole_host for each in shares)
    return _describe("exec", shares, options, results, notes, [*gaps, *notes], details)


def _describe_compose(
    services: Sequence[Service],
    options: AuditOptions,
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
    return _describe(kind, shares, options, results, notes, [] if static else gaps, details)


def _describe(
    kind: str,
    shares: Sequence[Share],
    options: AuditOptions,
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
    allowed = [each for each in options.witnesses if is_allowed(each, options.ceiling)]
    advisories = list(notes)
    advisories += [f"The ceiling allows {each}, so it proves nothing." for each in allowed]
    if named := ", ".join(str(each) for each in options.witnesses if each not in allowed):
        advisories.append(
            f"The way out was tried to {named} alone. Other hosts or ports may be open."
        )
        details = {**details, "witnesses": named}
    skipped = [each for each in results if each.verdict is Outcome.NOT_APPLICABLE]
    advisories += [f"Not tested: {each.id}: {each.detail}" for each in skipped]
    statement = {topic: sentences for topic, sentences in topics.items() if sentences}
    return External(kind, statement, advisories, [*gaps, *_NEVER_TESTED], details)
