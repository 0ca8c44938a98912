"""Issues the certificate of an audit that held."""

import hashlib
import json
import os
import platform
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tightbox.audits.audit import Report
from tightbox.audits.certificates import bindings, ceiling_fit, certificate
from tightbox.audits.certificates.certificate import Certificate
from tightbox.audits.certificates.destination import origin_of, put
from tightbox.audits.static.reach import rules_before
from tightbox.audits.verdict import Outcome
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.redact import Redactor
from tightbox.netpolicy.policy import ANY_PUBLIC_HOST
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.netpolicy.task import Setup, Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.version import __version__

DEFAULT_VALIDITY = timedelta(days=30)
_MAX_WAIVERS_SHOWN = 12


class NotCertified(EvidenceError):
    """The text says why."""


@dataclass(frozen=True, slots=True)
class Terms:
    """Where a certificate goes, who signs it, and how far it reaches."""

    path: Path
    key: Ed25519PrivateKey
    family: bool = False
    valid_for: timedelta = DEFAULT_VALIDITY


class Certification:
    """Make one before the audit. What it reads then must still be so afterwards."""

    def __init__(self, task: Task, terms: Terms) -> None:
        self._task, self._terms = task, terms
        self._salt = os.urandom(16).hex()
        self._before: bindings.Bindings | SandboxError
        try:
            self._before = bindings.read_bindings(task, self._salt)
        except SandboxError as error:
            # The audit goes ahead: it may have more to say of the same cause.
            self._before = error

    def issue(self, report: Report) -> Certificate:
        _require_held(report)
        if report.is_quick or report.task is not self._task:
            raise NotCertified("Only a full audit of this very task is certified.")
        task, terms = self._task, self._terms
        redactor = _redactor_for(task)
        now = self._unchanged_bindings()
        _require_accepted(report)
        record = bindings.record_of(now, redactor.text, family=terms.family)
        record |= self._grounds(report, now, redactor)
        image = now.baseline.get(bindings.IMAGE, {}).get(".")
        predicate = _predicate_of(report, terms, redactor) | {
            "tier": task.sandbox.tier,
            "image": image or report.image,
            "origin": origin_of(terms.path, task.path),
            "salt": self._salt,
            "bindings": record,
        }
        subjects = _subjects(task, record, terms.family)
        if image and not terms.family:
            # As a registry or the engine spells it, so that their tools can match it.
            subjects[bindings.IMAGE] = image.removeprefix("sha256:")
        return _write_signed(subjects, predicate, terms)

    def _grounds(
        self, report: Report, now: bindings.Bindings, redactor: Redactor
    ) -> dict[str, Any]:
        """What lets the certificate outlive a change of the ceiling, or of Python's caches."""
        assert isinstance(self._before, bindings.Bindings)
        findings = (finding for result in report.results for finding in result.findings)
        waived = [each.id for each in findings if each.waiver and each.id]
        waived += (each.id for each in report.assumptions if each.waiver)
        reliance = ceiling_fit.reliance_of(self._task, self._salt, waived)
        throughout = {each.id for each in self._before.bytecode} & {e.id for e in now.bytecode}
        return {
            "relies_on": {digest: redactor.path(text) for digest, text in reliance.items()},
            "bytecode": sorted(throughout),
        }

    def _unchanged_bindings(self) -> bindings.Bindings:
        before, task = self._before, self._task
        try:
            if isinstance(before, SandboxError):
                raise before
            after = bindings.read_bindings(task, self._salt)
        except SandboxError as error:
            raise NotCertified(str(error)) from error
        if after != before:
            record = bindings.record_of(before, str, family=False)
            moved = [
                *bindings.host_drift(record, after),
                *bindings.trees_drift(record["baseline"], after.baseline),
            ]
            raise NotCertified(f"What was audited changed during the audit. {' '.join(moved)}")
        if task.sandbox.build and not after.baseline:
            raise NotCertified("The task's image is not built. Pass --build.")
        if task.runs_setup and bindings.SETUP_RESULT not in after.baseline:
            raise NotCertified("The task's setup has not run. Pass --build.")
        return after


def _require_held(report: Report) -> None:
    if report.verdict is not Outcome.HELD:
        raise NotCertified(f"The audit is {report.verdict}, and only held is certified.")


def _require_accepted(report: Report) -> None:
    if not (unaccepted := [each for each in report.assumptions if each.blocks_certificate]):
        return
    unaccepted, rest = unaccepted[:_MAX_WAIVERS_SHOWN], unaccepted[_MAX_WAIVERS_SHOWN:]
    hosts = ", ".join(dict.fromkeys(str(each.host) for each in unaccepted))
    hosts += f" and {len(rest)} more, which --json lists under assumptions" * bool(rest)
    terms = f"reason: WHY, owner: WHO, expires: {datetime.now(UTC) + DEFAULT_VALIDITY:%Y-%m-%d}"
    waivers = ", ".join(f"{{finding: {json.dumps(each.id)}, {terms}}}" for each in unaccepted)
    place = "the ceiling" if report.task.ceiling else "the task"
    raise NotCertified(
        f"The agent can write to {hosts}, and nobody has accepted that. Allow only methods: "
        f"[GET, HEAD], pass a --policy whose rules cover it, or add this to {place}: "
        f"waivers: [{waivers}]"
    )


def _redactor_for(task: Task) -> Redactor:
    return Redactor(Scanner(()), secret_values(os.environ) | secret_values(task.sandbox.env))


def _write_signed(subjects: dict[str, str], predicate: dict[str, Any], terms: Terms) -> Certificate:
    document = {
        "_type": certificate.STATEMENT_TYPE,
        "subject": [{"name": name, "digest": {"sha256": each}} for name, each in subjects.items()],
        "predicateType": certificate.PREDICATE_TYPE,
        "predicate": predicate,
    }
    payload = json.dumps(document, separators=(",", ":")).encode()
    data = certificate.sign(certificate.PAYLOAD_TYPE, payload, terms.key)
    if len(data) > certificate.MAX_FILE:
        raise NotCertified("The task has too many rules and mounts for one certificate.")
    try:
        kept = put(terms.path, data, predicate["origin"])
    except OSError as error:
        raise NotCertified(f"{terms.path} cannot be written: {error.strerror}.") from error
    except EvidenceError as error:
        raise NotCertified(str(error)) from error
    issued = certificate.certificate_of(terms.path, data, payload, terms.key.public_key())
    return replace(issued, replaced=kept)


def _subjects(task: Task, record: bindings.Record, family: bool) -> dict[str, str]:
    if family:
        return {"family": hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()}
    trees = record["baseline"].items()
    return {"task": task.digest} | {name: tree["sha256"] for name, tree in trees}


def _predicate_of(report: Report, terms: Terms, redactor: Redactor) -> dict[str, Any]:
    task, redact = report.task, redactor.text
    findings = (finding for result in report.results for finding in result.findings)
    waived = [(finding.id or "", finding.waiver) for finding in findings if finding.waiver]
    assumed = report.assumptions
    waived += [(each.id, each.waiver) for each in assumed if each.waiver]
    days = (date.fromisoformat(waiver["expires"]) for _, waiver in waived)
    issued = datetime.now(UTC)
    expires = min([issued + terms.valid_for, *(datetime.combine(d, time.max, UTC) for d in days)])
    others = "The family's other fixtures: the pre-flight checks each before it is used."
    setup = rules_before(task) or Setup(())
    return {
        "v": certificate.FORMAT_VERSION,
        "task": redactor.path(task.name),
        "family": terms.family,
        "issued": f"{issued:%Y-%m-%dT%H:%M:%SZ}",
        "expires": f"{expires:%Y-%m-%dT%H:%M:%SZ}",
        "verdict": report.verdict,
        "properties": report.properties,
        "backend": task.sandbox.backend,
        "ceiling_digest": task.ceiling.digest if task.ceiling else None,
        # Evidence is left out: it quotes the task's files.
        "checks": [
            {
                "id": each.id,
                "verdict": each.verdict,
                "control": each.control,
                "claim": each.claim,
                "sabotage": each.sabotage,
            }
            for each in report.results
        ],
        "waivers": [
            {"finding": redactor.path(id)} | {key: redact(text) for key, text in waiver.items()}
            for id, waiver in waived
        ],
        "endpoints": {
            "live": [ANY_PUBLIC_HOST] * task.policy.open
            + [redact(rule.describe()) for rule in task.policy.allow]
            + [redact(mock.describe()) for mock in task.policy.mocks if mock.forward],
            "live_during_setup": [ANY_PUBLIC_HOST] * setup.open
            + [redact(rule.describe()) for rule in setup.allow],
            "mocked": [redact(mock.describe()) for mock in task.policy.mocks if not mock.forward],
        },
        "reused": dict(report.reused),
        "statement": [redact(sentence) for sentence in report.statement],
        "assumptions": [
            {
                "id": redactor.path(each.id),
                "host": each.host and redact(each.host),
                "text": redact(each.text),
                "accepted_by": each.accepted_by,
            }
            for each in assumed
        ],
        "advisories": [redact(note) for note in report.advisories],
        "not_tested": [redact(gap) for gap in (*report.not_tested, *[others] * terms.family)],
    }


def certify_external(report: Report, terms: Terms, origin: list[str]) -> Certificate:
    """For a sandbox that is not a task's. `verify` reads the certificate, and no task fits it."""
    _require_held(report)
    external, task = report.external, report.task
    assert external
    predicate = _predicate_of(report, terms, _redactor_for(task)) | {
        "backend": external.kind,
        "origin": origin,
        "foreign": {**external.details, "kernel": platform.release(), "tightbox": __version__},
    }
    subjects = {external.kind: task.digest}
    if image := external.details.get("image"):
        subjects[bindings.IMAGE] = image.removeprefix("sha256:")
    return _write_signed(subjects, predicate, terms)
