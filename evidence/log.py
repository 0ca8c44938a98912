"""The chained log: one event on each line, each carrying the hash of the line before.

A log has one writer at a time. It passes between processes as a descriptor and a `Position`.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Self

from tightbox.evidence.errors import EvidenceError, LogError
from tightbox.evidence.events import ENVELOPE, FORMAT_VERSION
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import LOG_NAME
from tightbox.netpolicy.severity import Severity

Event = dict[str, Any]

# It ends the task's name in the first event of a trial that ran `setup`.
SETUP_MARK = " (setup)"
GRADER_MARK = " (grader)"

MAX_LINE = 1024 * 1024
# A sandbox chooses names and paths. Clipping them keeps it from making an event too long to log.
_MAX_TEXT = 8192

_ALARM_SEVERITIES = tuple(severity for severity in Severity if severity.is_alarm)
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def timestamp() -> str:
    """The time now, as events spell it."""
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def is_alarm(event: Event) -> bool:
    return event.get("severity") in _ALARM_SEVERITIES


def count_of(event: Event) -> int:
    """How many attempts it stands for. Only the envelope is checked when a log is read."""
    count = event.get("count")
    return count if type(count) is int and count >= 0 else 1


def parse_event(line: bytes) -> Event | None:
    """The event on a line of a log, or None if the line holds anything else."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict):
        return None
    return event if all(type(event.get(key)) is kind for key, kind in ENVELOPE.items()) else None


@dataclass(frozen=True, slots=True)
class Position:
    """The end of a log: its number of lines, the last line's hash, and its size in bytes."""

    count: int
    digest: str
    size: int

    def after(self, line: bytes) -> Self:
        digest = hashlib.sha256(line.removesuffix(b"\n")).hexdigest()
        return type(self)(self.count + 1, digest, self.size + len(line))


START = Position(0, "0" * 64, 0)


class LogWriter:
    """Appends to a descriptor that it does not own. After one failure it refuses all work."""

    def __init__(self, fd: int, trial: str, position: Position = START) -> None:
        self._fd = fd
        self._trial = trial
        self.position = position
        self._failure: str | None = None

    @classmethod
    def recover(cls, fd: int, trial: str) -> Self:
        """Continue a log whose writer died. A torn last line is kept, ended and reported."""
        position, torn = START, False
        try:
            with open(fd, "rb", closefd=False) as file:
                file.seek(0)
                for line in read_lines(file):
                    position, torn = position.after(line), not line.endswith(b"\n")
        except (OSError, EvidenceError) as error:
            raise LogError(f"The log cannot be recovered: {error}") from error
        if not torn:
            return cls(fd, trial, position)

        writer = cls(fd, trial, Position(position.count, position.digest, position.size + 1))
        writer._write(b"\n")
        writer.append(
            "lifecycle",
            Severity.HIGH,
            detail=f"line {position.count} of the log was torn when its writer failed",
            torn_line=position.count,
        )
        return writer

    def append(self, type: str, severity: Severity, **fields: Any) -> Event:
        if self._failure is not None:
            raise LogError(self._failure)
        if reserved := ENVELOPE.keys() & fields.keys():
            raise ValueError(f"only the log may set {', '.join(sorted(reserved))}")
        event: Event = {
            "v": FORMAT_VERSION,
            "seq": self.position.count + 1,
            "time": timestamp(),
            "trial": self._trial,
            "type": type,
            "severity": str(severity),
            "prev": self.position.digest,
            **fields,
        }
        if len(text := _encode(event)) > _MAX_TEXT:
            event |= {name: _clipped(value) for name, value in fields.items()}
            text = _encode(event)
        line = f"{text}\n".encode()
        self._write(line)
        self.position = self.position.after(line)
        return event

    def _write(self, data: bytes) -> None:
        if len(data) > MAX_LINE:
            raise self._fail(f"an event is longer than {MAX_LINE} bytes")
        try:
            written = os.write(self._fd, data)
        except OSError as error:
            raise self._fail(str(error.strerror)) from error
        if written != len(data):
            raise self._fail("only part of an event fitted, so the disk may be full")

    def _fail(self, cause: str) -> LogError:
        self._failure = f"The log cannot be written: {cause}."
        return LogError(self._failure)


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Each line with its newline, if it has one. Memory is bounded whatever the file holds."""
    number = 0
    while line := file.readline(MAX_LINE + 1):
        number += 1
        if len(line) > MAX_LINE:
            raise EvidenceError(f"{LOG_NAME}:{number}: the line is longer than any event.")
        yield line


def read_events(folder: Path) -> Iterator[Event]:
    """A log's events, unverified. The log may still be growing.

    A torn line is passed over only at the very end, or where the next event reports it.
    """
    unreadable: int | None = None
    with open_regular(folder / LOG_NAME) as file:
        for number, line in enumerate(read_lines(file), 1):
            if not line.endswith(b"\n"):
                break
            event = parse_event(line)
            if unreadable and (event is None or event.get("torn_line") != unreadable):
                break
            unreadable = number if event is None else None
            if event is not None:
                yield event
    if unreadable:
        raise EvidenceError(f"{LOG_NAME}:{unreadable}: the line is not an event.")


def _clipped(value: Any) -> Any:
    if isinstance(value, str) and len(value) > _MAX_TEXT:
        return f"{value[:_MAX_TEXT]}[{len(value) - _MAX_TEXT} more characters]"
    return value
