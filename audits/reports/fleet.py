"""The audits of several tasks as one document: JSON, a page, SARIF or JUnit XML.

A task that could not be audited has a place in each of them, and never counts as held.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, fromstring

from tightbox.audits.audit import FORMAT_VERSION, Report, describe_reuse
from tightbox.audits.reports import outline
from tightbox.audits.reports.html import render
from tightbox.audits.reports.junit import junit_document, junit_report
from tightbox.audits.reports.sarif import sarif_report
from tightbox.audits.verdict import PROPERTIES, WORST_FIRST, Control, Outcome, Result
from tightbox.netpolicy.task import Task

NOT_AUDITED = "not-audited"


@dataclass(frozen=True, slots=True)
class Member:
    """One task of a fleet, with its report or the reason why it has none."""

    path: Path
    report: Report | None = None
    error: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """More keys of its JSON, such as `certificate`."""
    page: str | None = None
    """Where its own page is, from the fleet's."""

    @property
    def verdict(self) -> str:
        return self.report.verdict if self.report else NOT_AUDITED

    @property
    def failed(self) -> list[Result]:
        results = self.report.results if self.report else ()
        return [each for each in results if each.verdict in WORST_FIRST[:2]]

    def as_dict(self) -> dict[str, Any]:
        own = self.report.as_dict() if self.report else {"verdict": None, "error": self.error}
        return {"path": str(self.path), **own, **self.facts}


@dataclass(frozen=True, slots=True)
class Fleet:
    members: Sequence[Member]
    skipped: Mapping[Path, str]
    """The files that are not tasks, and what each is."""

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(each.verdict for each in self.members)
        kinds = (Outcome.BREACHED, NOT_AUDITED, Outcome.INCONCLUSIVE, Outcome.HELD)
        return {kind: counts[kind] for kind in kinds}

    @property
    def tally(self) -> str:
        return ", ".join(f"{n} {kind.replace('-', ' ')}" for kind, n in self.counts.items() if n)

    @property
    def verdict(self) -> Outcome:
        counts = self.counts
        if counts[Outcome.BREACHED]:
            return Outcome.BREACHED
        return Outcome.HELD if counts[Outcome.HELD] == len(self.members) else Outcome.INCONCLUSIVE

    @property
    def scope(self) -> str | None:
        """Says so if the verdicts are of only some properties."""
        required = next((each.report.required for each in self.members if each.report), PROPERTIES)
        others = ", ".join(name for name in PROPERTIES if name not in required)
        return f"Not required, and so not tested: {others}." if others else None

    @property
    def reuse(self) -> str | None:
        reports = filter(None, (each.report for each in self.members))
        return describe_reuse({pair for each in reports for pair in each.reused.items()})

    def as_dict(self) -> dict[str, Any]:
        return {
            "v": FORMAT_VERSION,
            "verdict": self.verdict,
            "counts": self.counts,
            "tasks": [each.as_dict() for each in self.members],
            "skipped": [{"path": str(path), "kind": kind} for path, kind in self.skipped.items()],
        }


def fleet_page(fleet: Fleet) -> str:
    order = list(fleet.counts)
    members = sorted(fleet.members, key=lambda each: order.index(each.verdict))
    return render("fleet.html", fleet=fleet, members=members, quote=quote)


def fleet_junit(fleet: Fleet) -> str:
    """Each suite and case is named by its task's path, since tasks often share a name."""
    root = Element("testsuites", name="tightbox audit")
    for member in fleet.members:
        for suite in fromstring(junit_report(_report_of(member))):
            name = outline.visible(f"{member.path}: {suite.get('name')}")
            suite.set("name", name)
            for case in suite.iter("testcase"):
                case.set("classname", name)
            root.append(suite)
    return junit_document(root)


def fleet_sarif(fleet: Fleet) -> str:
    """One run, since code scanning takes few from one file."""
    rules: dict[str, Any] = {}
    results, tasks = [], []
    for member in fleet.members:
        document = json.loads(sarif_report(_report_of(member)))
        (run,) = document["runs"]
        rules |= {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
        results += run["results"]
        tasks.append({"path": outline.visible(member.path), **run["properties"]})
    positions = {id: position for position, id in enumerate(rules)}
    run["tool"]["driver"]["rules"] = list(rules.values())
    run["results"] = [each | {"ruleIndex": positions[each["ruleId"]]} for each in results]
    run["properties"] = {"verdict": fleet.verdict, "tasks": tasks}
    return json.dumps(document, indent=2) + "\n"


def _report_of(member: Member) -> Report:
    claim = "The task can be audited."
    error = Result("task.audited", Outcome.INCONCLUSIVE, Control.NOT_RUN, member.error, claim=claim)
    return member.report or Report(Task(member.path, member.path.name, ""), [error], required=())
