"""Caches folders that are built once, named by their inputs, and never changed after.

An entry is checked each time that it is asked for, and a damaged one is built again. It keeps its
place until the new one is whole, and is removed only once no trial stands on it.
"""

import fcntl
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.stamps import STAMP, is_whole, write_stamp
from tightbox.system.progress import showing
from tightbox.system.syscalls import closing_fd

_KEPT_IDLE_ENTRIES = 4
_RECENT_SECONDS = 600
# A suite has many images, each of many parts, so these kinds are kept by age and not by number.
_IMAGE_KINDS = ("layer", "image-", "build")
KEPT_IMAGE_SECONDS = 30 * 24 * 3600
# What a user is told while an entry of this kind is built, here or by another process.
_WORK = {
    "systems": "preparing the host's system",
    "own-systems": "copying the rootfs",
    "owned-systems": "copying the system for its owners",
    "images": "reading the image",
    "layer-lists": "checking a layer of the image",
    "layers": "unpacking a layer of the image",
    "furnishings": "adding the workspace to the image",
    "setups": "running setup",
    "snapshots": "unpacking the snapshot",
}

FILES = "files"
"""The folder of an entry that holds a layer or a workspace."""
SERIES = "series"
"""A file in an entry that was costly to build. Only entries of its own series displace it."""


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
    """None if it is missing or damaged."""
    path = _entry_path(kind, key)
    lock = _lock(path, fcntl.LOCK_SH)
    if is_whole(path):
        os.utime(lock)
        return Entry(path, lock)
    os.close(lock)
    return None


def find_leading(kind: str, keys: Iterable[str]) -> list[Entry]:
    """Those before the first that is missing, damaged or out of reach."""
    found = []
    with suppress(OSError):
        for key in keys:
            if not (entry := find(kind, key)):
                break
            found.append(entry)
    return found


def release_all(entries: Iterable[Entry]) -> None:
    for entry in entries:
        entry.release()


def cached(kind: str, key: str, fill: Callable[[Path], None]) -> Entry:
    """Find the entry, or have `fill` build it in an empty folder."""
    while not (entry := find(kind, key)):
        path = _entry_path(kind, key)
        try:
            with _showing(kind), _building(path, _lock_for_building(path)) as unfinished:
                if unfinished:
                    fill(unfinished)
                    write_stamp(unfinished)
        finally:
            for folder in _retire(path):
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

    while not (entry := await in_thread(partial(find, kind, key), undo=_release)):
        path = _entry_path(kind, key)
        try:
            with _showing(kind):
                lock = await in_thread(partial(_lock_for_building, path), undo=os.close)
                with _building(path, lock) as unfinished:
                    if unfinished:
                        await fill(unfinished)
                        await in_thread(partial(write_stamp, unfinished))
        finally:
            if retired := _retire(path):
                await remove(retired)
    return entry


def _showing(kind: str) -> AbstractContextManager[object]:
    return showing(_WORK[kind]) if kind in _WORK else nullcontext()


def _release(entry: Entry | None) -> None:
    if entry:
        entry.release()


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
        if is_whole(path):
            yield None
        else:
            unfinished.mkdir()
            yield unfinished
            with suppress(FileNotFoundError):
                path.rename(path.with_name(f"{path.name}.{os.urandom(8).hex()}.damaged"))
            unfinished.rename(path)
    finally:
        _set_aside(unfinished)
        _lock_file(unfinished).unlink(missing_ok=True)
        os.close(lock)


def _last_used(parent: Path, prefix: str = "") -> dict[Path, float]:
    last_used = {}
    for lock_file in parent.glob(f"{prefix}*.lock"):
        with suppress(FileNotFoundError):
            last_used[lock_file.with_suffix("")] = lock_file.stat().st_mtime
    return last_used


def _retire(built: Path) -> list[Path]:
    """Set aside the entries that have long been idle, and return all that is due for removal."""
    last_used = _last_used(parent := built.parent)
    is_of_image, disk = parent.name.startswith(_IMAGE_KINDS), shutil.disk_usage(parent)
    has_series = not is_of_image and disk.free > disk.total // 10
    newer = Counter[bytes]()
    for path in sorted(last_used, key=last_used.__getitem__, reverse=True):
        series = _series_of(path) if has_series else b""
        newer[series] += 1
        # One with a suffix was never finished.
        if path.suffix or (newer[series] > _KEPT_IDLE_ENTRIES and not is_of_image):
            kept = _RECENT_SECONDS
        elif is_of_image or series:
            kept = KEPT_IMAGE_SECONDS
        else:
            continue
        # The one just built was last asked for before its build, which may have been long.
        if path != built and last_used[path] < time.time() - kept:
            discard(path)
    for damaged in parent.glob("*.damaged"):
        with _if_idle(damaged.with_suffix("").with_suffix("")) as is_idle:
            if is_idle:
                _set_aside(damaged)
    return list(parent.glob("*.removed"))


def _series_of(entry: Path) -> bytes:
    with suppress(OSError):
        return (entry / SERIES).read_bytes()
    return b""


@contextmanager
def _if_idle(path: Path) -> Iterator[bool]:
    """Whether nobody uses an entry. If so, nobody starts to while the block runs."""
    try:
        lock = _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        yield False
    else:
        with closing_fd(lock):
            yield True


def entries_like(kind: str, prefix: str) -> list[Path]:
    """Those whose keys start so, unchecked. The one that was used last comes first."""
    last_used = _last_used(cache_folder() / kind, prefix)
    newest_first = sorted(last_used, key=last_used.__getitem__, reverse=True)
    return [path for path in newest_first if not path.suffix and path.exists()]


def all_entries() -> dict[Path, float]:
    """Of every kind, whole or not, and when each was last used."""
    return {
        path: used
        for kind in cache_folder().glob("*/")
        for path, used in _last_used(kind).items()
        if path.is_dir() and (path.suffix == ".unfinished" or os.path.exists(path / STAMP))
    }


def is_needed(path: Path) -> bool:
    """Whether an entry is in use or pinned."""
    with _if_idle(path) as is_idle:
        return not is_idle or _is_pinned(path)


def _is_pinned(path: Path) -> bool:
    return any(pin.exists() for pin in path.with_suffix(".pins").glob("*"))


def take(path: Path, destination: Path) -> bool:
    """Move a whole entry out of the cache, to be built on, unless it is in use or pinned."""
    discard(path, destination)
    return destination.exists()


def discard(path: Path, destination: Path | None = None) -> bool:
    """Take an entry out of the cache, unless it is in use or pinned."""
    with _if_idle(path) as is_idle:
        if is_idle and not _is_pinned(path):
            if destination and is_whole(path):
                path.rename(destination)
            _set_aside(path)
            _set_aside(path.with_suffix(".pins"))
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
