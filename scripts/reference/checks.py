"""The table of the audit's checks, from their declarations."""

from scripts.reference import table
from tightbox.audits.checks import CHECKS


def checks() -> str:
    rows, last = [], None
    for check in CHECKS:
        name = f"`{check.id}`" + "★" * check.is_quick + "†" * (not check.is_live)
        sabotage = "likewise" if check.control == last else check.control
        rows.append((name, check.claim, sabotage))
        last = check.control
    return table(("Check", "Claim", "Sabotage"), rows)


TABLES = {"checks": checks}
