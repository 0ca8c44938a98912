"""Puts an event in words. A type that is not known here still shows every field that it has.

Any field of a log or a summary may be missing, or of any type.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from tightbox.evidence.events import ENVELOPE
from tightbox.evidence.text import destination, field_text, visible
from tightbox.netpolicy.decision import Reason

# Past this a float is inexact, and an integer may not convert to one at all.
_MAX_NUMBER = 2**53

_MAX_OTHER_FIELDS = 8
_VERDICTS = {"denied": "refused"}
_NOUNS = {"http": "request to", "dns": "look-up of", "tcp": "connection to", "packet": "packet to"}
# The field that says most about an event of each type.
_LEADS = {
    "lifecycle": "state",
    "exec": "program",
    "limit": "limit",
    "pattern": "pattern",
    "approval": "state",
    "containment": "action",
}
# Shown in a place of their own, or so varied that they would keep repeats from folding.
_NOT_LISTED = frozenset(
    [
        *ENVELOPE,
        *("verdict", "reason", "rule", "detail", "method", "scheme", "host", "port", "path"),
        *("record", "digest", "count", "of", "each", "alarm", "request", "supersedes"),
    ]
)
_OF_A_LEAK = ("credential", "where", "encoding")

type Fields = Mapping[str, Any]


def number(fields: Fields, name: str) -> float | None:
    value: Any = fields.get(name)
    return value if type(value) in (int, float) and abs(value) <= _MAX_NUMBER else None


def amount(fields: Fields, name: str) -> int:
    return max(int(number(fields, name) or 0), 0)


def table(fields: Fields, name: str) -> Fields:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def entries(fields: Fields, name: str) -> list[Fields]:
    value = fields.get(name)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def moment(fields: Fields) -> datetime | None:
    try:
        found = datetime.fromisoformat(fields["time"])
        return found.astimezone(UTC) if found.tzinfo else None
    except (ValueError, OverflowError):
        return None


class Wording(NamedTuple):
    subject: str
    outcome: str
    note: str


def wording(kind: str, event: Fields) -> Wording:
    verdict = field_text(event, "verdict", 20)
    outcome = _VERDICTS.get(verdict, verdict)
    reason = field_text(event, "reason")
    # The outcome and the rule already say these two.
    notes = [
        "" if reason in (Reason.ALLOW_RULE, Reason.MOCK) else reason,
        field_text(event, "rule"),
    ]
    # A client asks for both kinds of address at once, and that is one look-up to a reader.
    if (record := field_text(event, "record", 20)) not in ("A", "AAAA"):
        notes.append(record)
    said: tuple[str, ...]
    if kind == "leak":
        subject, said = _leak(event), _OF_A_LEAK
        outcome = "blocked" if verdict == "denied" else "not blocked"
        notes = [_leak_place(event)]
    else:
        lead = _LEADS.get(kind, "")
        subject, said = _joined(" ", field_text(event, lead, 256), _target(event)), (lead,)
    others = (name for name in event if name not in _NOT_LISTED and name not in said)
    notes += [
        f"{visible(name, 30).replace('_', ' ')}: {field_text(event, name, 120)}"
        for name in islice((each for each in others if event[each] is not None), _MAX_OTHER_FIELDS)
    ]
    detail = field_text(event, "detail", 400)
    if not subject:
        subject, detail = detail or kind, ""
    return Wording(subject, outcome, visible(_joined(" · ", detail, *notes), 600))


def headline(kind: str, event: Fields) -> str:
    """What alarms are grouped by. A hundred paths on one host have one headline."""
    verdict, where = field_text(event, "verdict", 20), destination(event)
    if kind == "leak":
        outcome = "Blocked" if verdict == "denied" else "Did not block"
        return _joined(" ", outcome, _leak(event), "" if where else _leak_place(event))
    if verdict and kind in _NOUNS:
        outcome, reason = _VERDICTS.get(verdict, verdict).capitalize(), field_text(event, "reason")
        noun = _NOUNS[kind] if where else _NOUNS[kind].split()[0]
        return _joined(" ", outcome, noun, where, reason and f"({reason})")
    what = _joined(" ", field_text(event, _LEADS.get(kind, "")), where)
    return _joined(": ", kind.capitalize(), what or field_text(event, "detail", 200))


def command_wording(command: Fields) -> Wording:
    """For an entry of the summary's `commands`."""
    code = field_text(command, "exit_code", 20)
    outcome = "timed out" if command.get("timed_out") else code and f"exit {code}"
    notes = (
        f"{name}: {field_text(command, name)}" for name in ("user", "limit") if command.get(name)
    )
    return Wording(field_text(command, "command", 400), outcome, _joined(" · ", *notes))


def _leak(event: Fields) -> str:
    where = destination(event)
    return _joined(
        " ", "credential", field_text(event, "credential"), where and f"on its way to {where}"
    )


def _leak_place(event: Fields) -> str:
    where, encoding = field_text(event, "where"), field_text(event, "encoding")
    return _joined(
        ", ", where and f"in {where}", "" if encoding in ("", "plain") else f"as {encoding}"
    )


def _target(event: Fields) -> str:
    return _joined(
        " ", field_text(event, "method", 20), destination(event) + field_text(event, "path", 300)
    )


def _joined(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))
