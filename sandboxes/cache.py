"""Caches folders that are built once, named by their inputs, and never changed after.

An entry's manifest says what it held when it was built, so that a later change can be found. Owners
are left out of it, since each user namespace numbers them differently. A file that the reader may
not open is judged by its change time instead of its digest: no program can set that time.
"""

import fcntl
import json
import os
import shutil
import stat
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tightbox.evidence.folders import cache_folder
from tightbox.system.syscalls import closing_fd
from tightbox.system.trees import content_of

_KEPT_IDLE_ENTRIES = 4
_RECENT_SECONDS = 600

FILES = "files"
"""The folder of an entry that holds a layer or a workspace."""
MANIFEST = "manifest"

# Second names for the files beneath a folder that only a subordinate id may enter.
_CLOSED = "closed"
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH


@dataclass(frozen=True, slots=True)
class Entry:
    """A built folder, which no other process removes until it is released."""

    path: Path
    _lock: int

    def release(self) -> None:
        os.close(self._lock)

    def pin(self, holder: Path) -> None:
        """Keep the entry for as long as `holder` exists."""
        (pins := self.path.with_suffix(".pins")).mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (pins / holder.name).symlink_to(holder)


def find(kind: str, key: str) -> Entry | None:
    path = _entry_path(kind, key)
    lock = _lock(path, fcntl.LOCK_SH)
    if path.is_dir():
        os.utime(lock)
        return Entry(path, lock)
    os.close(lock)
    return None


def cached(kind: str, key: str, fill: Callable[[Path], None]) -> Entry:
    """Find the entry, or have `fill` build it in an empty folder."""
    while not (entry := find(kind, key)):
        path = _entry_path(kind, key)
        try:
            with _building(path, _lock_for_building(path)) as unfinished:
                if unfinished:
                    fill(unfinished)
        finally:
            for folder in _retire(path.parent):
                with suppress(OSError):
                    remove_tree(folder)
    return entry


async def cached_async(
    kind: str,
    key: str,
    fill: Callable[[Path], Awaitable[None]],
    remove: Callable[[list[Path]], Awaitable[None]],
) -> Entry:
    """For entries that hold other users' files, which only `remove` can take away."""
    # The fork server uses this module, and does without asyncio.
    from tightbox.sandboxes.aio import in_thread

    while not (entry := find(kind, key)):
        path = _entry_path(kind, key)
        try:
            lock = await in_thread(partial(_lock_for_building, path), undo=os.close)
            with _building(path, lock) as unfinished:
                if unfinished:
                    await fill(unfinished)
        finally:
            if retired := _retire(path.parent):
                await remove(retired)
    return entry


def _entry_path(kind: str, key: str) -> Path:
    parent = cache_folder() / kind
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return parent / key


def _lock_for_building(path: Path) -> int:
    # Builders wait for each other under a lock of their own: a user holds the other for long.
    return _lock(path.with_suffix(".unfinished"), fcntl.LOCK_EX)


@contextmanager
def _building(path: Path, lock: int) -> Iterator[Path | None]:
    """The folder to fill, or None if another builder came first. Only a whole one gets its name."""
    unfinished = path.with_suffix(".unfinished")
    try:
        _set_aside(unfinished)
        if path.is_dir():
            yield None
        else:
            unfinished.mkdir()
            yield unfinished
            unfinished.rename(path)
    finally:
        _set_aside(unfinished)
        _lock_file(unfinished).unlink(missing_ok=True)
        os.close(lock)


def _retire(parent: Path) -> list[Path]:
    """Set aside the entries that have long been idle, and return all that is due for removal."""
    last_used = {}
    for lock_file in parent.glob("*.lock"):
        with suppress(FileNotFoundError):
            last_used[lock_file.with_suffix("")] = lock_file.stat().st_mtime
    oldest_first = sorted(last_used, key=last_used.__getitem__)
    for path in oldest_first[:-_KEPT_IDLE_ENTRIES]:
        if last_used[path] < time.time() - _RECENT_SECONDS:
            discard(path)
    return list(parent.glob("*.removed"))


def discard(path: Path) -> bool:
    """Take an entry out of the cache, unless it is in use or pinned."""
    with suppress(BlockingIOError), open(_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB), "rb"):
        pins = path.with_suffix(".pins")
        if not any(pin.exists() for pin in pins.glob("*")):
            _set_aside(path)
            _set_aside(pins)
            _lock_file(path).unlink()
    return not path.exists()


def _set_aside(path: Path) -> None:
    # Renamed first, so that a half-removed folder is never taken for a whole one.
    with suppress(FileNotFoundError):
        path.rename(path.with_name(f"{os.urandom(8).hex()}.removed"))


def _lock_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def open_locked(path: Path, access: int, mode: int) -> int:
    """A descriptor that holds a `flock` on this file, which is made if need be."""
    with closing_fd(os.open(path, access | os.O_CREAT, 0o600)) as lock:
        fcntl.flock(lock, mode)
        return os.dup(lock)


def _lock(path: Path, mode: int) -> int:
    while True:
        lock = open_locked(_lock_file(path), os.O_RDWR, mode)
        # Whoever held it before us may have removed the file.
        if os.fstat(lock).st_nlink:
            return lock
        os.close(lock)


def remove_tree(path: Path) -> None:
    """Remove a folder of ours, if it exists, even where it holds read-only folders."""
    if not path.exists():
        return
    path.chmod(stat.S_IRWXU)
    for parent, folders, _ in path.walk():
        for name in folders:
            (parent / name).chmod(stat.S_IRWXU)
    shutil.rmtree(path)


def chown_tree(path: Path, owner: tuple[int, int]) -> None:
    """Change the owner of a folder and of all that is in it."""
    if owner == (os.geteuid(), os.getegid()):
        return
    os.lchown(path, *owner)
    for parent, folders, files in os.walk(path):
        for name in folders + files:
            os.lchown(os.path.join(parent, name), *owner)


class Record(NamedTuple):
    """One path in a manifest."""

    mode: int
    size: int
    content: str
    """A file's SHA-256, or a link's destination."""
    changed: int
    second_name: str = ""


def write_manifest(entry: Path, *folders: str, has_subordinates: bool = False) -> None:
    """The last step in filling an entry, which nobody else uses yet."""
    records: dict[str, Record] = {}

    def add(name: str, is_closed: bool) -> None:
        path, second_name = f"{entry}/{name}", ""
        status = os.lstat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        with _opened_to_owner(path, status):
            content = content_of(path, status.st_mode)
            is_anothers = has_subordinates and status.st_uid != os.geteuid()
            closes = is_anothers and status.st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL
            for child in os.listdir(path) if is_folder else ():
                add(f"{name}/{child}", is_closed or closes)
        if is_closed and not is_folder and not stat.S_ISCHR(status.st_mode):
            (entry / _CLOSED).mkdir(exist_ok=True)
            second_name = f"{_CLOSED}/{len(records)}"
            os.link(path, entry / second_name, follow_symlinks=False)
        inodes[name], status = status.st_ino, os.lstat(path)
        times[status.st_ino] = status.st_ctime_ns
        records[name] = Record(status.st_mode, _size(status), content, 0, second_name)

    # By inode, since reading a file through one of its names may move the time of all.
    inodes: dict[str, int] = {}
    times: dict[int, int] = {}
    for folder in folders:
        add(folder, False)
    timed = {name: each._replace(changed=times[inodes[name]]) for name, each in records.items()}
    (entry / MANIFEST).write_text(json.dumps(timed))


def read_manifest(entry: Path) -> dict[str, Record]:
    """Raises OSError or ValueError if the entry has none that is whole."""
    try:
        listed = json.loads((entry / MANIFEST).read_bytes())
        records = {name: Record(*fields) for name, fields in listed.items()}
    except (AttributeError, TypeError) as error:
        raise ValueError("it is not a manifest") from error
    if not records:
        raise ValueError("it is empty")
    return records


def differences(entry: Path) -> Iterator[tuple[str, str]]:
    """Each path in an entry that has changed since its manifest was written, and how."""
    records = read_manifest(entry)
    # Neither listed nor followed: a folder that has become a link leads anywhere.
    replaced: set[str] = set()
    for name, record in sorted(records.items()):
        if os.path.dirname(name) in replaced:
            replaced.add(name)
            continue
        kind, children = _compare(entry, name, record)
        if kind:
            yield name, kind
        if children is None:
            replaced.add(name)
        for child in children or ():
            if f"{name}/{child}" not in records:
                yield f"{name}/{child}", "added"


def _compare(entry: Path, name: str, record: Record) -> tuple[str | None, list[str] | None]:
    """How it differs, and the names in it. None for those if it is gone or of another type."""
    path = f"{entry}/{name}"
    try:
        try:
            status = os.lstat(path)
        except PermissionError:
            if not record.second_name:
                return None, []
            status = os.lstat(path := f"{entry}/{record.second_name}")
    except FileNotFoundError:
        return "removed", None
    if stat.S_IFMT(status.st_mode) != stat.S_IFMT(record.mode):
        return "changed", None
    if (status.st_mode, _size(status)) != (record.mode, record.size):
        return "changed", []
    with suppress(PermissionError):
        if stat.S_ISDIR(status.st_mode):
            return None, sorted(os.listdir(path))
        if path.endswith(name):
            return (None if content_of(path, status.st_mode) == record.content else "changed"), []
    return (None if status.st_ctime_ns == record.changed else "changed"), []


def _size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


@contextmanager
def _opened_to_owner(path: str, status: os.stat_result) -> Iterator[None]:
    """An ordinary user must grant itself its own mode-000 file."""
    needed = {stat.S_IFREG: 0o400, stat.S_IFDIR: 0o500}.get(stat.S_IFMT(status.st_mode), 0)
    if status.st_mode & needed == needed:
        yield
        return
    os.chmod(path, stat.S_IMODE(status.st_mode) | needed)
    try:
        yield
    finally:
        os.chmod(path, stat.S_IMODE(status.st_mode))
