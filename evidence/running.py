"""The registry of this user's running trials, whichever process started them, and their follower.

Each trial has an entry file, which its process keeps locked, and beside it a socket for requests.
An entry stays for a minute after its trial, so that a watcher misses no short one.
"""

import fcntl
import hashlib
import json
import os
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import LOG_NAME, state_folder
from tightbox.evidence.log import Event, is_alarm, parse_event

FORMAT_VERSION = 1

_SECONDS_KEPT = 60
_swept_at = 0.0

# For each trial in one round, so that a flood in one hides no other. It holds the longest line.
_MAX_READ = 2 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class RegistryEntry:
    trial: str
    task: str
    labels: Mapping[str, str]
    folder: Path
    began: float

    @property
    def short_id(self) -> str:
        return short_id(self.trial)

    @property
    def is_running(self) -> bool:
        return _is_held(_entry_path(self.trial))

    def as_dict(self) -> dict[str, object]:
        labels, folder = dict(self.labels), str(self.folder)
        return {"trial": self.trial, "task": self.task, "labels": labels, "folder": folder}


def short_id(trial: str) -> str:
    return trial.rpartition("-")[2]


@contextmanager
def registered(entry: RegistryEntry) -> Iterator[None]:
    """Lists a trial as running while the block lasts."""
    path = _entry_path(entry.trial)
    draft = path.with_suffix(".new")
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _sweep()
    with draft.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            json.dump({"v": FORMAT_VERSION, **entry.as_dict(), "began": entry.began}, file)
            file.flush()
            draft.rename(path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        try:
            yield
        finally:
            with suppress(OSError):
                os.utime(path)
                path.with_suffix(".sock").unlink()
            # A forked copy of the caller shares the lock, so closing is not enough.
            fcntl.flock(file, fcntl.LOCK_UN)


def listed_trials() -> list[str]:
    """Those that run, or ended lately, oldest first."""
    return sorted(path.stem for path in _folder().glob("*.json"))


def read_entry(trial: str) -> RegistryEntry | None:
    try:
        fields = json.loads(_entry_path(trial).read_bytes())
        return RegistryEntry(
            trial, fields["task"], fields["labels"], Path(fields["folder"]), fields["began"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def running_trials() -> list[RegistryEntry]:
    return [entry for entry in map(read_entry, listed_trials()) if entry and entry.is_running]


@contextmanager
def socket_address(trial: str) -> Iterator[str]:
    """By way of a descriptor, since a socket's path may have only 107 bytes."""
    folder = os.open(_folder(), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{trial}.sock"
    finally:
        os.close(folder)


def _folder() -> Path:
    # Machines may share a home folder, but not sockets.
    return state_folder() / "running" / hashlib.sha256(platform.node().encode()).hexdigest()[:12]


def _entry_path(trial: str) -> Path:
    return _folder() / f"{trial}.json"


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _sweep() -> None:
    global _swept_at
    now = time.time()
    if now - _swept_at < _SECONDS_KEPT:
        return
    _swept_at = now
    for path in _folder().iterdir():
        with suppress(OSError):
            is_old = now - path.lstat().st_mtime > _SECONDS_KEPT
            if is_old and not _is_held(path.with_suffix(".json")):
                path.unlink()


@dataclass
class FollowedTrial:
    """A trial's state, as far as its log has been read."""

    entry: RegistryEntry
    counts: Counter[str] = field(default_factory=Counter)
    """Requests by verdict, and alarms by severity."""
    held: set[int] = field(default_factory=set)
    """The numbers of the events whose requests wait for approval."""
    is_behind: bool = False
    over_at: float | None = None
    _offset: int = 0
    _is_paused: bool = False
    _is_cut: bool = False
    _has_ended: bool = False

    @property
    def state(self) -> str:
        if self._has_ended or self.over_at:
            return "ended" if self._has_ended else "lost"
        if self._is_paused or self._is_cut:
            return "paused" if self._is_paused else "cut"
        return "waiting" if self.held else "running"

    def as_dict(self) -> dict[str, Any]:
        return self.entry.as_dict() | {"state": self.state, "counts": dict(self.counts)}

    def catch_up(self) -> Iterator[Event]:
        # Asked first: whatever a trial wrote before it ended is then in what is read.
        is_running = self.entry.is_running
        for event in self._read():
            self._apply(event)
            yield event
        if not (is_running or self.is_behind):
            self.over_at = time.time()
            self.held.clear()

    def _read(self) -> Iterator[Event]:
        try:
            with open_regular(self.entry.folder / LOG_NAME) as file:
                file.seek(self._offset)
                data = file.read(_MAX_READ)
        except (EvidenceError, OSError):
            data = b""
        whole = data[: data.rfind(b"\n") + 1]
        self.is_behind = len(data) == _MAX_READ and bool(whole)
        self._offset += len(whole)
        events = filter(None, map(parse_event, whole.splitlines()))
        # The folder may have been removed, and given to another trial.
        return (event for event in events if event["trial"] == self.entry.trial)

    def _apply(self, event: Event) -> None:
        if is_alarm(event):
            self.counts[event["severity"]] += 1
        match event["type"], event.get("state"):
            case "http", _:
                self.counts[str(event.get("verdict"))] += 1
            case "approval", "asked":
                self.held.add(event["seq"])
            case "approval", _:
                self.held = {number for number in self.held if number != event.get("question")}
            case "containment", _:
                self._is_cut = event.get("action") != "resume"
            case "lifecycle", "paused" | "resumed" as state:
                self._is_paused = state == "paused"
            case "lifecycle", "ended":
                self._has_ended = True


class LogFollower:
    """Follows the logs of running trials. It only reads, so it cannot slow one."""

    def __init__(self, is_wanted: Callable[[RegistryEntry], bool]) -> None:
        self._is_wanted = is_wanted
        self._known: set[str] | None = None
        self.trials: dict[str, FollowedTrial] = {}

    @property
    def is_behind(self) -> bool:
        return any(trial.is_behind for trial in self.trials.values())

    def poll(self) -> Iterator[tuple[FollowedTrial, Event | None]]:
        """New events. None stands for a trial that was found, or that is over."""
        listed = listed_trials()
        for id in listed:
            entry = None if id in (self._known or ()) else read_entry(id)
            # What ended before the watch began is left out.
            if entry and self._is_wanted(entry) and (self._known is not None or entry.is_running):
                self.trials[id] = FollowedTrial(entry)
                yield self.trials[id], None
        self._known = set(listed)
        for trial in list(self.trials.values()):
            if trial.over_at is None:
                yield from ((trial, event) for event in trial.catch_up())
                if trial.over_at:
                    yield trial, None

    def forget_ended(self, seconds: float) -> None:
        since = time.time() - seconds
        self.trials = {
            id: trial for id, trial in self.trials.items() if (trial.over_at or since) >= since
        }
