"""The index of trials whose alarms are not all delivered.

Each program has one: a folder under the state folder, which it keeps locked. It holds an entry for
each trial and a spool for each sink. Whoever gets the lock owns all of it, so an index that can be
locked was left behind. No file in it holds a secret, or a URL that could be one.
"""

import fcntl
import json
import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from tightbox.evidence.alarms.message import Entry, Message
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import write_atomically
from tightbox.evidence.folders import new_trial_id, state_folder

VERSION = 1

_LOCK = "lock"
_ENTRY = ".trial.json"

_REWRITE_AT = 1024 * 1024


class PendingIndex:
    """One program's locked folder."""

    def __init__(self, folder: Path) -> None:
        """Raises BlockingIOError if it has an owner, and FileNotFoundError if it is gone."""
        self.folder = folder
        self._lock: int | None = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release_lock()
            raise

    @classmethod
    def create(cls) -> Self:
        _root().mkdir(mode=0o700, parents=True, exist_ok=True)
        # It is locked before it has a name under which a flush would look for it.
        index = cls(Path(tempfile.mkdtemp(dir=_root(), prefix=".")))
        index.folder = index.folder.rename(_root() / new_trial_id())
        return index

    def add(self, entry: Entry) -> None:
        # Not synced, since the trial is waiting. Nor is the log that it points to.
        draft = self.folder / f".{entry.trial}"
        draft.write_text(json.dumps({"v": VERSION, **asdict(entry)}))
        draft.rename(self._path(entry.trial))

    def has(self, trial: str) -> bool:
        return self._path(trial).exists()

    def remove(self, trial: str) -> None:
        with suppress(OSError):
            self._path(trial).unlink()

    def entry(self, trial: str) -> Entry:
        path = self._path(trial)
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["v"] == VERSION:
                texts = {name: str(stored[name]) for name in ("trial", "folder", "task", "machine")}
                texts |= {n: str(stored[n]) for n in ("user", "task_path") if stored.get(n)}
                return Entry(**texts, labels={**stored["labels"]}, sinks={**stored["sinks"]})
        raise EvidenceError(f"{path} is damaged, or from a newer tightbox.")

    def spool_path(self, sink: str) -> Path:
        return self.folder / f"{sink}.journal.jsonl"

    def close(self, *, discard: bool = False) -> None:
        if self._lock is not None and (discard or not trials_in(self.folder)):
            shutil.rmtree(self.folder, ignore_errors=True)
        self.release_lock()

    def release_lock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def _path(self, trial: str) -> Path:
        return self.folder / f"{trial}{_ENTRY}"


def index_folders() -> list[Path]:
    try:
        return sorted(path for path in _root().iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise EvidenceError(f"{_root()} cannot be read: {error.strerror}.") from error


def trials_in(index: Path) -> set[str]:
    """By name alone, so that a damaged entry still counts."""
    return {path.name.removesuffix(_ENTRY) for path in index.glob(f"*{_ENTRY}")}


def undelivered_trials() -> set[str]:
    return {trial for folder in index_folders() for trial in trials_in(folder)}


def _root() -> Path:
    return state_folder() / "alarms"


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
    """One sink's saved state: how far each log has been read, and the messages that wait.

    A line holds new messages together with the positions that they bring the logs to. So after a
    crash each alarm is either in a saved message, which keeps its id, or still ahead of its log's
    position. Any thread may use it. `on_settled` gets each trial that this sink is done with.
    """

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
        self._commit(_line_for(messages, positions))

    def mark_sent(self, message: Message) -> None:
        self._commit({"sent": message["id"]})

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

    def _commit(self, line: dict[str, Any]) -> None:
        with self._lock:
            self._append(line)
            self._report(self._apply(line))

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
