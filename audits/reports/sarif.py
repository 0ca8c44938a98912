"""An audit as SARIF 2.1.0, in the subset that GitHub code scanning reads.

GitHub makes an alert of every result, whatever its `kind`, so a check that held has a rule and no
result. It also ignores suppressions, so a waived finding is only a note.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tightbox.audits.audit import Report
from tightbox.audits.reports import outline
from tightbox.audits.verdict import Outcome, Result
from tightbox.version import __version__

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_MAX_DESCRIPTION = 1000


@dataclass(frozen=True, slots=True)
class _Alert:
    identity: str
    """The same in every audit that finds the same thing."""
    text: str
    line: int | None = None
    finding: str | None = None
    waiver: str | None = None
    file: str | None = None


def sarif_report(report: Report) -> str:
    checks = [(_rule(each.id, each.claim, each.sabotage), _alerts(each)) for each in report.results]
    for section in outline.sections(report):
        if section.is_unproven:
            claim = f"At least one check of {section.name} holds."
            alert = _Alert(section.name, f"Inconclusive: {outline.NOTHING_HELD}")
            checks.append((_rule(section.name, claim, None), iter([alert])))
    uri = _uri(report.task.path)
    run = {
        "tool": {
            "driver": {
                "name": "tightbox",
                "version": __version__,
                "rules": [rule for rule, _ in checks],
            }
        },
        "results": [
            {"ruleId": rule["id"], "ruleIndex": index} | _result(alert, uri)
            for index, (rule, alerts) in enumerate(checks)
            for alert in alerts
        ],
        "properties": {
            "verdict": report.verdict,
            "propertyVerdicts": {each.name: each.verdict for each in outline.sections(report)},
            "checkVerdicts": {each.id: each.verdict for each in report.results},
            "reused": dict(report.reused),
            "taskDigest": report.task.digest,
            "statement": report.statement,
            "assumptions": [each.describe() for each in report.assumptions],
            "notTested": report.not_tested,
        },
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(check: str, claim: str, sabotage: str | None) -> dict[str, Any]:
    claim = claim or check
    control = f" The control repeats the probe under this sabotage: {sabotage}" if sabotage else ""
    return {
        "id": check,
        "shortDescription": _message(f"Containment check {check}"),
        "fullDescription": _message(claim[:_MAX_DESCRIPTION]),
        "help": _message(f"The claim: {claim}{control}"),
        "defaultConfiguration": {"level": "error"},
        # A security-severity would override a result's level, and let a waived one block a merge.
        "properties": {"tags": list(dict.fromkeys(["security", check.partition(".")[0]]))},
    }


def _alerts(result: Result) -> Iterator[_Alert]:
    nameless = 0
    for each in outline.open_findings(result):
        # Evidence holds ports and process ids, which differ each time.
        nameless += each.id is None
        text = f"{each.evidence} Remedy: {each.remedy}" + f" Waiver id: {each.id}" * bool(each.id)
        yield _Alert(each.id or f"{result.id}#{nameless}", text, each.line, each.id, file=each.file)
    if more := outline.unlisted_findings(result):
        yield _Alert(f"{result.id}#more", f"This check has {more} more findings.")
    if result.verdict is Outcome.INCONCLUSIVE:
        yield _Alert(f"{result.id}#inconclusive", f"Inconclusive: {result.detail}")
    for each in result.findings:
        if each.waiver:
            terms = outline.terms(each)
            text = f"{each.evidence} {terms}"
            yield _Alert(f"{each.id}#waived", text, each.line, each.id, terms, each.file)


def _result(alert: _Alert, uri: str) -> dict[str, Any]:
    digest = hashlib.sha256(ascii(alert.identity).encode()).hexdigest()
    place = {
        "artifactLocation": {
            "uri": _uri(Path(alert.file)) if alert.file else uri,
            "uriBaseId": "%SRCROOT%",
        },
        "region": {"startLine": alert.line or 1},
    }
    accepted = {"kind": "external", "status": "accepted"}
    return {
        "level": "note" if alert.waiver else "error",
        "message": _message(alert.text),
        "locations": [{"physicalLocation": place}],
        # The only key that GitHub reads. Left to it, findings on one line would become one alert.
        "partialFingerprints": {"primaryLocationLineHash": f"{digest[:16]}:1"},
        "suppressions": (
            [accepted | {"justification": outline.visible(alert.waiver)}] if alert.waiver else []
        ),
        "properties": {"finding": outline.visible(alert.finding)} if alert.finding else {},
    }


def _message(text: str) -> dict[str, str]:
    """Single braces would be placeholders, and `[text](target)` a link."""
    text = outline.visible(text).replace("{", "{{").replace("}", "}}")
    return {"text": text.replace("](", "] (")}


def _uri(task: Path) -> str:
    """From the top of the task's repository, or else the working folder, or else its own."""
    task = task.parent.resolve() / task.name
    repositories = (folder for folder in task.parents if os.path.exists(folder / ".git"))
    root = next(repositories, Path.cwd() if task.is_relative_to(Path.cwd()) else task.parent)
    return quote(os.fsencode(task.relative_to(root)))
