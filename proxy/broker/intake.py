"""Checks the events that a parser sends, and appends them to the trial's log."""

from array import array
from typing import Any

from tightbox.evidence.events import EVENT_TYPES, field_types
from tightbox.evidence.log import Event, LogWriter
from tightbox.netpolicy.severity import Severity

_MAX_NUMBER = 2**63
# What a trial did, and where it connected, are not a parser's to say.
_TYPES = EVENT_TYPES.keys() - {"connection", "exec", "lifecycle", "namespace", "resolve"}
_FIELDS = field_types(_TYPES)
_REFERENCES = frozenset(("request", "supersedes", "question", "follows"))
_SEVERITIES = {each.value: each for each in Severity}


class Intake:
    """A parser numbers its own events from 1, since it cannot know what else is in the log."""

    def __init__(self, log: LogWriter) -> None:
        self._log = log
        self._places = array("I")

    @property
    def count(self) -> int:
        return len(self._places)

    def seq_of(self, number: int) -> int:
        if not 0 < number <= len(self._places):
            raise ValueError("no such event")
        return self._places[number - 1]

    def append(self, kind: str, severity: str, fields: dict[str, Any]) -> Event:
        """Raises `ValueError` for what no parser sends."""
        if kind not in _TYPES or severity not in _SEVERITIES:
            raise ValueError("not an event of a parser's")
        for name, value in fields.items():
            if type(value) not in _FIELDS.get(name, ()):
                raise ValueError("not a field of a parser's")
            if type(value) is list and not all(type(each) is str for each in value):
                raise ValueError("not a list of names")
            if type(value) is int and not -_MAX_NUMBER < value < _MAX_NUMBER:
                raise ValueError("too large to be summed and printed")
        for name in _REFERENCES.intersection(fields):
            fields[name] = self.seq_of(fields[name])
        event = self._log.append(kind, _SEVERITIES[severity], **fields)
        self._places.append(event["seq"])
        return event
