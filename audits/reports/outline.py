"""What every view of an audit shows, in the order in which a reviewer needs it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tightbox.audits.audit import Report
from tightbox.audits.verdict import PROPERTIES, WORST_FIRST, Finding, Outcome, Result
from tightbox.evidence.text import printable

NOT_TESTED = "not-tested"
NOTHING_HELD = "No check of this property held, so nothing is shown about it."
_MAYBE_MORE = "This is what the task allows. The audit did not hold, so more may be possible."
_MAX_TEXT = 4096
_UNLISTED = re.compile(r" And (\d+) more\.$")


@dataclass(frozen=True, slots=True)
class Section:
    """One property and its checks."""

    name: str
    verdict: str
    results: list[Result]

    @property
    def is_unproven(self) -> bool:
        """Whether it is inconclusive though none of its checks is."""
        return self.verdict == Outcome.INCONCLUSIVE and not any(
            each.verdict is Outcome.INCONCLUSIVE for each in self.results
        )


def sections(report: Report) -> list[Section]:
    found, verdicts = [], report.properties
    for name in dict.fromkeys([*PROPERTIES, *(each.property for each in report.results)]):
        results = [each for each in report.results if each.property == name]
        # A ceiling's checks run whatever is required. They can fail a property, but not pass it.
        failed = (bad for bad in WORST_FIRST[:2] if any(each.verdict is bad for each in results))
        found.append(Section(name, verdicts.get(name) or next(failed, NOT_TESTED), results))
    return found


def caught_when(report: Report) -> str:
    if report.external:
        return "the same probe got through unconfined, or a planted fault was found"
    return "the same probe got through a sabotaged copy"


def maybe_more(report: Report) -> str:
    return "The audit did not hold, so more may be possible." if report.external else _MAYBE_MORE


def open_findings(result: Result) -> list[Finding]:
    """Those that no waiver accepts. A breach always has one."""
    if result.verdict is not Outcome.BREACHED:
        return []
    return [each for each in result.findings if not each.waiver] or [
        Finding(None, evidence, result.remedy or "")
        for evidence in result.evidence or (result.detail,)
    ]


def unlisted_findings(result: Result) -> int:
    """How many more a breached check found than its result keeps."""
    more = _UNLISTED.search(result.detail) if result.verdict is Outcome.BREACHED else None
    return int(more[1]) if more else 0


def waived_findings(report: Report) -> list[Finding]:
    return [each for result in report.results for each in result.findings if each.waiver]


def terms(finding: Finding) -> str:
    return "Waived by {owner} until {expires}: {reason}".format_map(finding.waiver or {})


def causes(report: Report, verdict: Outcome) -> dict[str, list[str]]:
    """The ids of the checks with this verdict, under the reason that they share."""
    grouped: dict[str, list[str]] = {}
    for each in report.results:
        if each.verdict is verdict:
            grouped.setdefault(each.detail, []).append(each.id)
    if verdict is Outcome.INCONCLUSIVE:
        for section in sections(report):
            if section.is_unproven:
                grouped.setdefault(NOTHING_HELD, []).append(section.name)
    return grouped


def tally(results: Iterable[Result]) -> str:
    counts = Counter(each.verdict for each in results)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in WORST_FIRST if counts[verdict])


def visible(text: object) -> str:
    """One line with nothing hidden in it. That leaves no character that XML forbids, either."""
    return printable(str(text), _MAX_TEXT)
