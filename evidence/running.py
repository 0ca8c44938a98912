"""The registry of this user's running trials, whichever process started them.

Each trial has an entry file, which its process keeps locked, and beside it a socket for requests.
An entry stays for a minute after its trial, so that a watcher misses no short one.
"""

import fcntl
import hashlib
import json
import os
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tightbox.evidence.folders import state_folder

FORMAT_VERSION = 1

_SECONDS_KEPT = 60
_swept_at = 0.0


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
