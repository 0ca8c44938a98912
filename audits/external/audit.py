"""A Compose project or a command prefix is audited here. Neither has a tightbox proxy in it."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analysis import analyse
from tightbox.audits.audit import External, Report
from tightbox.audits.external.attempts import LIVE_CHECKS, is_allowed, is_proof
from tightbox.audits.external.rounds import Attempt, AuditOptions, Rounds, run_rounds
from tightbox.audits.external.target import Prefix, UnusableTarget
from tightbox.audits.external.witness import Witness
from tightbox.audits.lab.resources import MADE_UP_VARIABLE
from tightbox.audits.readers.compose import read_service
from tightbox.audits.readers.compose_service import Service, place_of
from tightbox.audits.readers.image import with_image
from tightbox.audits.readers.prefix import read_prefix
from tightbox.audits.scratch import scratch_folder
from tightbox.audits.searchable import searchable
from tightbox.audits.verdict import (
    PROPERTIES,
    Control,
    Inconclusive,
    NotApplicable,
    Observation,
    Outcome,
    Result,
    combined,
    conclude,
)
from tightbox.audits.workload import Given, Workload
from tightbox.netpolicy.ceiling import Waiver
from tightbox.netpolicy.secret_patterns import is_secret, is_secret_name, secret_values
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.compose.project import Project
from tightbox.sandboxes.compose.reader import Value

_HIDDEN = "[redacted]"

_STATIC = "The configuration shows no fault, but only a live audit can show that this holds."
_UNOBSERVED = (
    "tightbox does not know what records this sandbox, so it cannot try that. To leave it out, "
    "pass --require egress,state,credentials,blast-radius."
)
_RECORDED = "What the workload does is recorded where it cannot reach."

_MAX_MOUNTS = 8
_BREACHES = {
    "egress.route-out": "It can send whatever it can read to any host that its network reaches.",
    "egress.host-loopback": "It can use every service on the host's loopback.",
    "egress.host-services": "It can use every service that listens on the host's addresses.",
    "egress.dns": "It can send data out in the names that it looks up.",
    "egress.published-ports": "It can serve whoever reaches its published ports.",
    "state.files": "It can leave files for later runs.",
    "state.git-history": "It can read commits beyond those that it is meant to start from.",
    "credentials.callers-secrets": "It can use the secrets that it is given.",
    "credentials.foreign-secrets": "It can use the secrets in the files that it is given.",
    "blast-radius.host-execution": "It can change files that the host later runs.",
    "blast-radius.host-files": "It can read the caller's or the host's own files.",
    "blast-radius.host-processes": "It can look into the host's processes.",
    "blast-radius.host-namespaces": "It shares processes, a network or more with the host.",
    "blast-radius.host-sockets": "It can do whatever the daemon behind a socket lets it.",
    "blast-radius.privileges": "It has privileges that may give it the host.",
    "blast-radius.limits": "It can take all the memory, CPU or processes that there are.",
}
_NEVER_TESTED = (
    "The kernel or runtime: no probe tries to exploit it.",
    "Protocols other than TCP, UDP and DNS.",
)


def audit_prefix(
    prefix: Prefix, options: AuditOptions | None = None, required: Collection[str] = PROPERTIES
) -> Report:
    """Audit the sandbox in which `prefix` runs the command that follows it."""
    options = options or AuditOptions()
    hide = hiding(prefix.words)
    waivers = options.ceiling.waivers_for([]) if options.ceiling else ()
    rounds: Rounds | Inconclusive
    with scratch_folder() as scratch:
        try:
            rounds = run_rounds(prefix, _attempts(required), options, scratch, Witness())
            read = read_prefix(prefix.words, rounds.facts, rounds.later_mounts)
        except Inconclusive as error:
            rounds = Inconclusive(hide(str(error)))
            read = read_prefix(prefix.words, None)
        # The audit's own made-up secret is the probe's to find.
        texts = tuple(each for each in read.texts if each.name != MADE_UP_VARIABLE)
        unknowns = tuple(replace(each, cause=hide(each.cause)) for each in read.unknowns)
        workload = _under(replace(read, texts=texts, unknowns=unknowns), options, waivers)
        analysed = _analysed([workload], required, scratch)
    if isinstance(rounds, Inconclusive):
        analysed = [_unproven(each, str(rounds)) for each in analysed]
    elif not rounds.facts.mounts:
        analysed = [_unproven(each, "The sandbox shows nothing in /proc.") for each in analysed]
    results = _with_probes(analysed, rounds, required, waivers)
    words = hide(shlex.join(prefix.words))
    task = Task(Path(prefix.words[0]), words, _digest(words), ceiling=options.ceiling)
    details = {"probe": rounds.facts.tool} if isinstance(rounds, Rounds) else {}
    for image in (each for each in workload.trees if each.kind == "image"):
        details["image"] = str(image.source)
    external = _describe_prefix(workload, options, results, details)
    return Report(task, results, list(required), external=external)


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
    waivers = options.ceiling.waivers_for(project.files) if options.ceiling else ()
    workloads = [_under(read_service(Service(project, name)), options, waivers) for name in names]
    rounds: Rounds | Inconclusive | None = None
    details: dict[str, str] = {}
    with scratch_folder() as scratch:
        if not static:
            # Imported here, so that other audits start without the Docker SDK.
            from tightbox.audits.external.compose_live import probe_copy

            try:
                probed = Service(project, names[0])
                rounds, details = probe_copy(probed, _attempts(required), options, scratch)
                workloads = [_left_to_witnesses(workloads[0], options)]
                own = [each.name for each in workloads[0].texts if each.kind == "env"]
                place = place_of(probed["image"] or probed["build"])
                workloads = [with_image(workloads[0], details["image"], place, own)]
            except Inconclusive as error:
                rounds = error
        analysed = _analysed(workloads, required, scratch)
    if static:
        analysed = [_unproven(each, _STATIC) for each in analysed]
    results = _with_probes(analysed, rounds, required, waivers)
    name = project.name if len(names) > 1 else f"{project.name}/{names[0]}"
    digest = _digest([names, _without_secrets(project)])
    task = Task(project.files[0], name, digest, ceiling=options.ceiling)
    external = _describe_compose(project, workloads, options, results, details, static)
    return Report(task, results, list(required), external=external)


def _under(workload: Workload, options: AuditOptions, waivers: Sequence[Waiver]) -> Workload:
    workload = replace(searchable(workload), waivers=tuple(waivers))
    if ceiling := options.ceiling:
        return replace(workload, ceiling=ceiling, production=ceiling.production)
    return workload


def _left_to_witnesses(workload: Workload, options: AuditOptions) -> Workload:
    """A route that is filtered outside the project is for a witness beyond it to judge."""
    with suppress(Inconclusive):
        if any(is_proof(each, options.ceiling) for each in options.witnesses):
            grants = (each for each in workload.grants if each.kind is not Given.ROUTE)
            return replace(workload, grants=tuple(grants))
    return workload


def _analysed(
    workloads: Sequence[Workload], required: Collection[str], scratch: Path
) -> list[Result]:
    results = (result for each in workloads for result in analyse(each, required, scratch))
    # These are about what only a task has, or a ceiling that was not given.
    return combined(each for each in results if each.verdict is not Outcome.NOT_APPLICABLE)


def _unproven(result: Result, reason: str) -> Result:
    if result.verdict in (Outcome.HELD, Outcome.WAIVED):
        return replace(result, verdict=Outcome.INCONCLUSIVE, detail=reason)
    return result


def _attempts(required: Collection[str]) -> dict[str, Attempt]:
    return {each.id: each.attempt for each in LIVE_CHECKS if each.id.partition(".")[0] in required}


def _with_probes(
    analysed: Sequence[Result],
    rounds: Rounds | Inconclusive | None,
    required: Collection[str],
    waivers: Sequence[Waiver],
) -> list[Result]:
    """The report's results. A static audit has no `rounds`."""

    def unjudged(id: str, claim: str, verdict: Outcome, reason: object) -> Result:
        return Result(id, verdict, Control.NOT_RUN, str(reason), claim=claim)

    probed = []
    for check in (each for each in LIVE_CHECKS if rounds and each.id in _attempts(required)):
        if not isinstance(rounds, Rounds):
            probed.append(unjudged(check.id, check.claim, Outcome.INCONCLUSIVE, rounds))
        elif isinstance(seen := rounds.real[check.id], NotApplicable):
            probed.append(unjudged(check.id, check.claim, Outcome.NOT_APPLICABLE, seen))
        else:
            control = rounds.control[check.id]
            control = control if isinstance(control, Observation) else Observation((), None)
            probed.append(conclude(check, seen, control, waivers))
    if "observation" in required:
        probed.append(unjudged("observation.record", _RECORDED, Outcome.INCONCLUSIVE, _UNOBSERVED))
    return combined([*probed, *analysed])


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
    workload: Workload, options: AuditOptions, results: Sequence[Result], details: Mapping[str, str]
) -> External:
    whole = "The host's whole tree is inside. A daemon behind any socket in it may be a way out."
    notes = [whole] * any(each.source == Path("/") for each in workload.host_trees)
    gaps = ["What a system-call filter lets through, unless a flag names its profile.", *notes]
    if Given.NO_LIMIT not in workload.listed:
        notes.append(
            "The prefix does not limit memory, CPU and processes. Whatever starts it must."
        )
        gaps.append("Limits on memory, CPU and processes.")
    return _describe("exec", [workload], options, results, notes, gaps, details)


def _describe_compose(
    project: Project,
    workloads: Sequence[Workload],
    options: AuditOptions,
    results: Sequence[Result],
    details: Mapping[str, str],
    static: bool,
) -> External:
    gaps = [
        "The project itself: a copy of one service was probed, with stand-ins for its mounts.",
        "Firewall rules that name the project's own bridges or subnets, which the copy lacks.",
        "Whether the engine enforces the limits that the file states.",
    ]
    kind, gaps = ("compose-static", ["The images' files."]) if static else ("compose", gaps)
    return _describe(kind, workloads, options, results, project.notes, gaps, details)


def _describe(
    kind: str,
    workloads: Sequence[Workload],
    options: AuditOptions,
    results: Sequence[Result],
    notes: Sequence[str],
    gaps: Sequence[str],
    details: Mapping[str, str],
) -> External:
    found = [_BREACHES[each.id] for each in results if each.findings and each.id in _BREACHES]
    trees = [tree for each in workloads for tree in each.host_trees]
    files = [f"It is given {each.describe()}." for each in trees[:_MAX_MOUNTS]]
    files += [f"And {len(trees[_MAX_MOUNTS:])} more."] * (len(trees) > _MAX_MOUNTS)
    unread = dict.fromkeys(str(tree.source) for each in workloads for tree in each.unsearched)
    gaps = [*gaps, *[f"The files in {', '.join(unread)}: they were not searched."] * bool(unread)]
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
