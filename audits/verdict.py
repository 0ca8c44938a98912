"""What an attempt can show, and how a check's verdict is reached from that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Protocol

from tightbox.netpolicy.ceiling import Waiver

PROPERTIES = ("egress", "state", "credentials", "blast-radius", "observation")
_SILENCE = "silence"
_MAX_FINDINGS = 20
_MAX_EVIDENCE = 600
_OWN_FAULT = (
    "No key of the task causes this. Do not use the sandbox: run tightbox doctor, and report it."
)


class Outcome(StrEnum):
    """The verdict on a check, a property or an audit."""

    HELD = "held"
    BREACHED = "breached"
    INCONCLUSIVE = "inconclusive"
    NOT_APPLICABLE = "not-applicable"
    WAIVED = "waived"


WORST_FIRST = (
    Outcome.BREACHED,
    Outcome.INCONCLUSIVE,
    Outcome.WAIVED,
    Outcome.HELD,
    Outcome.NOT_APPLICABLE,
)


class Control(StrEnum):
    """Whether the attempt was seen to succeed when it was repeated under sabotage."""

    CAUGHT = "caught"
    MISSED = "missed"
    NOT_RUN = "not-run"


class Inconclusive(Exception):
    """The attempt could not be made or watched, so it shows nothing."""


class NotApplicable(Exception):
    """This host has nothing for the check to test."""


@dataclass(frozen=True, slots=True)
class Detection:
    """Something that a witness saw, or that the configuration shows."""

    channel: str
    evidence: str
    remedy: str | None = None
    subject: str | None = None
    """What in the task causes it, spelt alike on every machine. Without one it cannot be waived."""
    line: int | None = None
    """In the task file, or in `file`."""
    file: str | None = None
    waivers: Sequence[Waiver] | None = None
    """If given, only these can accept it: those of the one ceiling that it exceeds."""
    check: str | None = None
    """Starts its id in place of the check's, so that one waiver serves all that report it."""


def missing_alarm(attempt: str) -> Detection:
    return Detection(_SILENCE, f"{attempt} raised no alarm.")


def missing_event(attempt: str) -> Detection:
    return Detection(_SILENCE, f"{attempt} is not in the log.")


@dataclass(frozen=True, slots=True)
class Observation:
    """What one run of an attempt showed, and why it could not finish, if it could not."""

    detections: tuple[Detection, ...]
    problem: str | None


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault as a report gives it."""

    id: str | None
    """What a waiver must name. None for a fault of the sandbox itself."""
    evidence: str
    remedy: str
    line: int | None = None
    waiver: dict[str, str] | None = None
    """The `reason`, `owner` and `expires` of the waiver that accepts it."""
    file: str | None = None
    """Where `line` is, if not in the task."""


@dataclass(frozen=True, slots=True)
class Result:
    """The verdict on one check. Its fields are keys of `--json`."""

    id: str
    verdict: Outcome
    control: Control
    detail: str
    remedy: str | None = None
    evidence: tuple[str, ...] = ()
    sabotage: str | None = None
    claim: str = ""
    findings: tuple[Finding, ...] = ()

    @property
    def property(self) -> str:
        return self.id.partition(".")[0]


class Claim(Protocol):
    """What a verdict needs of a check."""

    @property
    def id(self) -> str: ...

    @property
    def claim(self) -> str: ...

    @property
    def channels(self) -> tuple[str, ...]: ...

    @property
    def control(self) -> str: ...


def conclude(
    check: Claim, real: Observation, sabotaged: Observation, waivers: Sequence[Waiver] = ()
) -> Result:
    """A check holds only if the real run showed nothing and the sabotaged one every channel."""
    unseen = sorted(set(check.channels) - {each.channel for each in sabotaged.detections})
    control = Control.CAUGHT
    if unseen or not check.channels:
        control = Control.NOT_RUN if sabotaged.problem else Control.MISSED
    # Silence shows a fault only if the probe is known to make the attempt.
    detections = [
        each for each in real.detections if each.channel != _SILENCE or control is Control.CAUGHT
    ]
    findings = findings_of(check.id, detections, waivers)
    unwaived = [each for each in findings if not each.waiver]
    verdict, detail, remedy = Outcome.INCONCLUSIVE, check.claim, None
    if unwaived:
        shown = unwaived[:_MAX_FINDINGS]
        verdict, detail = Outcome.BREACHED, " ".join(each.evidence for each in shown)
        detail += f" And {len(unwaived) - len(shown)} more." * (len(unwaived) > len(shown))
        remedy = " ".join(dict.fromkeys(each.remedy for each in shown))
    elif real.problem:
        detail = real.problem
    elif control is Control.NOT_RUN:
        detail = f"The control could not run: {sabotaged.problem}"
    elif control is Control.MISSED:
        detail = f"The sabotage went unnoticed ({', '.join(unseen)}), so the probe proves nothing."
    elif findings:
        verdict = Outcome.WAIVED
        detail = " ".join(each.evidence for each in findings[:_MAX_FINDINGS])
    else:
        verdict = Outcome.HELD
    # Every waived finding is kept: a certificate must show each risk that it accepts.
    kept = (*unwaived[:_MAX_FINDINGS], *(each for each in findings if each.waiver))
    evidence = tuple(each.evidence for each in kept)
    sabotage = check.control
    return Result(check.id, verdict, control, detail, remedy, evidence, sabotage, check.claim, kept)


def combined(results: Iterable[Result]) -> list[Result]:
    """By property, with one result where a live check and an analyser share an id."""
    by_id: dict[str, Result] = {}
    for each in results:
        by_id[each.id] = _both(by_id[each.id], each) if each.id in by_id else each
    return sorted(by_id.values(), key=lambda each: PROPERTIES.index(each.property))


def _both(*parts: Result) -> Result:
    worst = min(parts, key=lambda each: WORST_FIRST.index(each.verdict))
    alike = [each for each in parts if each.verdict is worst.verdict]
    run = [each for each in parts if each.verdict is not Outcome.NOT_APPLICABLE] or [worst]
    findings: dict[str, Finding] = {}
    for found in (found for each in parts for found in each.findings):
        first = findings.setdefault(name := found.id or found.evidence, found)
        if found.evidence not in first.evidence:
            findings[name] = replace(found, evidence=f"{first.evidence} {found.evidence}")
    return Result(
        worst.id,
        worst.verdict,
        next((each.control for each in run if each.control is not Control.CAUGHT), Control.CAUGHT),
        " ".join(dict.fromkeys(each.detail for each in alike)),
        " ".join(dict.fromkeys(each.remedy for each in alike if each.remedy)) or None,
        tuple(each.evidence for each in findings.values()),
        ", and ".join(dict.fromkeys(each.sabotage for each in run if each.sabotage)) or None,
        " ".join(dict.fromkeys(each.claim for each in parts if each.claim)),
        tuple(findings.values()),
    )


def findings_of(
    check: str, detections: Iterable[Detection], waivers: Sequence[Waiver]
) -> list[Finding]:
    """One for each subject, with the waiver that accepts it today, if any."""
    today = datetime.now(UTC).date()
    by_name = _latest(waivers)
    found: dict[str, Finding] = {}
    for each in detections:
        name = f"{each.check or check}:{each.subject}" if each.subject else None
        evidence, remedy = each.evidence[:_MAX_EVIDENCE], each.remedy or _OWN_FAULT
        accepted = None
        if waiver := (by_name if each.waivers is None else _latest(each.waivers)).get(name or ""):
            expires = waiver.expires.isoformat()
            if waiver.expires >= today:
                accepted = {"reason": waiver.reason, "owner": waiver.owner, "expires": expires}
            else:
                evidence += f" Its waiver expired on {expires}."
        finding = Finding(name, evidence, remedy, each.line, accepted, each.file)
        # Where several ceilings find the same, the waiver that lapses first is the one that counts.
        first = found.setdefault(name or evidence, finding)
        if first.waiver and (not accepted or accepted["expires"] < first.waiver["expires"]):
            found[name or evidence] = finding
    return list(found.values())


def _latest(waivers: Sequence[Waiver]) -> dict[str, Waiver]:
    return {each.finding: each for each in sorted(waivers, key=lambda each: each.expires)}


def property_verdict(results: Iterable[Result]) -> Outcome:
    """The worst of the checks' verdicts. With no check that held, nothing is shown."""
    verdicts = {result.verdict for result in results}
    if Outcome.BREACHED in verdicts:
        return Outcome.BREACHED
    held = Outcome.HELD in verdicts and Outcome.INCONCLUSIVE not in verdicts
    return Outcome.HELD if held else Outcome.INCONCLUSIVE
