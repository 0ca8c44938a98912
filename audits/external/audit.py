"""A Compose project or a command prefix is audited here. Neither has a tightbox proxy in it."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analysis import analyse
from tightbox.audits.audit import Report
from tightbox.audits.external.attempts import LIVE_CHECKS, is_proof
from tightbox.audits.external.description import Audited, describe_compose, describe_prefix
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
from tightbox.audits.workload import FOR_A_BUILD, Given, Workload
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
    external = describe_prefix(Audited([workload], options, rounds, required, results, details))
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
                workloads = [_left_to_witnesses(_as_built(workloads[0]), options)]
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
    audited = Audited(workloads, options, rounds, required, results, details)
    unproven = [each.id for each in results if each.detail == _STATIC]
    external = replace(describe_compose(project, audited), needs_live_audit=unproven)
    return Report(task, results, list(required), external=external)


def _under(workload: Workload, options: AuditOptions, waivers: Sequence[Waiver]) -> Workload:
    workload = replace(searchable(workload), waivers=tuple(waivers))
    if ceiling := options.ceiling:
        return replace(workload, ceiling=ceiling, production=ceiling.production)
    return workload


def _as_built(workload: Workload) -> Workload:
    """The image itself is searched, and not what it would be made from."""
    trees = tuple(each for each in workload.trees if each.kind != FOR_A_BUILD)
    texts = tuple(each for each in workload.texts if each.kind != FOR_A_BUILD)
    return replace(workload, trees=trees, texts=texts)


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
