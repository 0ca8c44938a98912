"""The table of events."""

from scripts.reference import table
from tightbox.evidence.events import ENVELOPE, EVENT_TYPES, FORMAT_VERSION, SHARED_FIELDS
from tightbox.netpolicy.decision import Verdict

NOTES = {
    "v": str(FORMAT_VERSION),
    "seq": "from 1",
    "time": "RFC 3339, UTC",
    "verdict": ", ".join(f"`{verdict}`" for verdict in Verdict),
}


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" + (f" ({NOTES[name]})" if name in NOTES else "") for name in names)


def events() -> str:
    rows = [("All", "", listed(list(ENVELOPE))), ("Any", "", listed(SHARED_FIELDS.split()))]
    rows += [(f"`{name}`", text, listed(own.split())) for name, (text, own) in EVENT_TYPES.items()]
    return table(("Type", "Meaning", "Fields"), rows)


TABLES = {"events": events}
