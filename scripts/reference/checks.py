"""The tables of the audit's live checks and analysers, from their declarations."""

from collections.abc import Iterable

from scripts.reference import table
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.checks import CHECKS
from tightbox.audits.verdict import PROPERTIES, Claim


def checks() -> str:
    return _table((each, "★" * each.is_quick) for each in CHECKS)


def analysers() -> str:
    ordered = sorted(ANALYSERS, key=lambda each: PROPERTIES.index(each.property))
    return _table((each, "") for each in ordered)


def _table(marked: Iterable[tuple[Claim, str]]) -> str:
    rows, last = [], None
    for check, mark in marked:
        sabotage = "likewise" if check.control == last else check.control
        rows.append((f"`{check.id}`{mark}", check.claim, sabotage))
        last = check.control
    return table(("Check", "Claim", "Sabotage"), rows)


TABLES = {"checks": checks, "analysers": analysers}
