"""The tables of the audit's live checks and analysers, from their declarations."""

import textwrap
from collections.abc import Iterable

from scripts.reference import table
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.checks import CHECKS
from tightbox.audits.readers.run_flags import UNDERSTOOD
from tightbox.audits.static.ports import CONTROL_PLANES, DATA_SERVICES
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


def ports() -> str:
    by_name = {"Data services, which a `tcp` rule may reach": sorted(DATA_SERVICES)}
    for port, name in CONTROL_PLANES.items():
        by_name.setdefault(name[0].upper() + name[1:] if " " in name else name, []).append(port)
    rows = [(name, ", ".join(map(str, numbers))) for name, numbers in by_name.items()]
    return table(("Service", "Ports"), rows)


def run_flags() -> str:
    return textwrap.fill(
        ", ".join(f"`{e}`" for e in sorted(UNDERSTOOD)), 110, break_on_hyphens=False
    )


TABLES = {"checks": checks, "analysers": analysers, "ports": ports, "run-flags": run_flags}
