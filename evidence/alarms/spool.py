"""One sink's saved state: how far each log has been read, and the messages that wait.

A line holds new messages together with the positions that they bring the logs to. So after a crash
each alarm is either in a saved message, which keeps its id, or still ahead of its log's position.
"""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tightbox.evidence.alarms.message import Message
from tightbox.evidence.alarms.pending import VERSION
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import write_atomically

_REWRITE_AT = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one trial's log has been turned into messages."""

    offset: int = 0
    """Every alarm before this byte of the log is in a message."""
    taken: Sequence[int] = ()
    """So are the alarms beyond it that have these numbers."""
    severities: Mapping[str, str] = field(default_factory=dict)
    """Of the alarms so far, by what the proxy's `repeats` event will say of them."""
    critical_kinds: Sequence[str] = ()
    is_final: bool = False


class Spool:
    """For use from any thread. `on_settled` gets each trial that this sink is done with."""

    def __init__(
        self, path: Path, is_listed: Callable[[str], bool], on_settled: Callable[[str], None]
    ) -> None:
        self._path = path
        self._is_listed = is_listed
        self._on_settled = on_settled
        self._lock = threading.Lock()
        self._positions: dict[str, Progress] = {}
        self._waiting: dict[bool, dict[str, Message]] = {True: {}, False: {}}
        """By whether they are critical, then by id."""
        self._mentions: Counter[str] = Counter()
        self._size = 0
        self._is_writable = True
        self._is_closed = False
        if path.exists():
            self._replay()

    def progress(self, trial: str) -> Progress:
        with self._lock:
            self._report([trial])
            return self._positions.get(trial, Progress())

    def record(self, messages: Sequence[Message], positions: Mapping[str, Progress]) -> None:
        line = _line_for(messages, positions)
        with self._lock:
            self._append(line)
            self._report(self._apply(line))

    def mark_sent(self, message: Message) -> None:
        line = {"sent": message["id"]}
        with self._lock:
            self._append(line)
            self._report(self._apply(line))

    def next_message(self, passed_over: Container[str]) -> Message | None:
        """The oldest critical one, or else the oldest."""
        with self._lock:
            waiting = (each for queue in self._waiting.values() for each in queue.values())
            return next((each for each in waiting if each["id"] not in passed_over), None)

    def alarms_left(self) -> int:
        with self._lock:
            return sum(each["count"] for queue in self._waiting.values() for each in queue.values())

    def close(self) -> None:
        """The pending index may have another owner from here on, whatever a late thread does."""
        with self._lock:
            self._is_closed, self._is_writable = True, False

    def _apply(self, line: dict[str, Any]) -> list[str]:
        """Returns the trials that this could have settled."""
        if "sent" in line:
            found = [queue.pop(line["sent"], None) for queue in self._waiting.values()]
            trials = [trial for message in found if message for trial in _trials_of(message)]
            self._mentions.subtract(trials)
            return trials
        for message in line["messages"]:
            queue = self._waiting[message["severity"] == "critical"]
            if message["id"] not in queue:
                queue[message["id"]] = message
                self._mentions.update(_trials_of(message))
        self._positions |= {trial: Progress(**each) for trial, each in line["positions"].items()}
        return list(line["positions"])

    def _report(self, trials: Iterable[str]) -> None:
        for trial in () if self._is_closed else trials:
            if self._positions.get(trial, Progress()).is_final and not self._mentions[trial]:
                self._on_settled(trial)

    def _append(self, line: dict[str, Any]) -> None:
        if not self._is_writable:
            return
        try:
            if self._size > _REWRITE_AT and not any(self._waiting.values()):
                self._rewrite()
            with self._path.open("ab") as file:
                self._size += file.write(_encoded(line))
        except OSError:
            # A full disk must not silence the sink. With no later line, no position passes a
            # message that was not saved, so a flush would repeat alarms and lose none.
            self._is_writable = False

    def _rewrite(self) -> None:
        self._positions = {t: each for t, each in self._positions.items() if self._is_listed(t)}
        self._mentions = Counter()
        write_atomically(self._path, _encoded(_line_for((), self._positions)))
        self._size = 0

    def _replay(self) -> None:
        try:
            whole, newline, _torn = self._path.read_bytes().rpartition(b"\n")
            for line in map(json.loads, whole.splitlines()):
                if line["v"] != VERSION:
                    raise ValueError(line["v"])
                self._apply(line)
            os.truncate(self._path, len(whole + newline))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise EvidenceError(
                f"{self._path} is damaged, or from a newer tightbox. Remove it to send its "
                "trials' alarms again from their logs."
            ) from error


def _line_for(messages: Sequence[Message], positions: Mapping[str, Progress]) -> dict[str, Any]:
    return {"messages": messages, "positions": {t: asdict(each) for t, each in positions.items()}}


def _encoded(line: dict[str, Any]) -> bytes:
    return json.dumps({"v": VERSION, **line}, separators=(",", ":")).encode() + b"\n"


def _trials_of(message: Message) -> list[str]:
    return [each["trial"] for each in message["trials"]]
