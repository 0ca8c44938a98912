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
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import new_trial_id, state_folder

VERSION = 1

_LOCK = "lock"
_ENTRY = ".trial.json"


@dataclass(frozen=True, slots=True)
class Entry:
    """What a trial's messages say about it, and where they are to go."""

    trial: str
    folder: str
    task: str
    machine: str
    labels: dict[str, str]
    sinks: dict[str, dict[str, Any]]
    """By the sink's name, as `store_sink` writes them."""


class PendingIndex:
    """One program's locked folder."""

    def __init__(self, folder: Path, lock: int) -> None:
        self.folder = folder
        self._lock: int | None = lock

    @classmethod
    def create(cls) -> Self:
        _root().mkdir(mode=0o700, parents=True, exist_ok=True)
        # It is locked before it has a name under which a flush would look for it.
        draft = Path(tempfile.mkdtemp(dir=_root(), prefix="."))
        lock = _take_lock(draft)
        return cls(draft.rename(_root() / new_trial_id()), lock)

    @classmethod
    def take_over(cls, folder: Path) -> Self:
        """Raises BlockingIOError if it has an owner, and FileNotFoundError if it is gone."""
        return cls(folder, _take_lock(folder))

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
                texts = (str(stored[name]) for name in ("trial", "folder", "task", "machine"))
                trial, folder, task, machine = texts
                return Entry(
                    trial, folder, task, machine, {**stored["labels"]}, {**stored["sinks"]}
                )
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


def _take_lock(folder: Path) -> int:
    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock
