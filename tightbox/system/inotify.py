"""Tells whether anything among a set of paths has changed, without looking at them again."""

import errno
import fcntl
import os
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from tightbox.system import syscalls
from tightbox.system.xdg import xdg_folder

# MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF and MOVE_SELF.
CHANGES = 0xFCE
OPEN, MOVED, CREATE, DELETE = 0x20, 0xC0, 0x100, 0x200
IS_FOLDER = 0x40000000
_DONT_FOLLOW = 0x2000000
_IGNORED = 0x8000
_EVENT = struct.Struct("=iIII")
# ext4, XFS, Btrfs, tmpfs, F2FS, ZFS and overlay. On others, another machine may make a change.
_LOCAL = (0xEF53, 0x58465342, 0x9123683E, 0x1021994, 0xF2F52010, 0x2FC12FC1, 0x794C7630)
# The user's editors and sandboxes draw on the same watches, and on 128 instances by default.
_FRACTION, _SHARES = 4, 64
_FLOCK = struct.Struct("hhqqi4x")


def is_local(path: bytes) -> bool:
    with syscalls.closing_fd(os.open(path, os.O_PATH)) as fd:
        return syscalls.file_system_type(fd) in _LOCAL


def room() -> int:
    """How many watches all of the user's programs may take together."""
    with open("/proc/sys/fs/inotify/max_user_watches", "rb") as file:
        return int(file.read()) // _FRACTION


class Instance:
    """Holds at least one share of `room`. A share is a lock on one byte of a file in the cache."""

    def __init__(self) -> None:
        self._room, self._shares = max(room(), 1), set[int]()
        (cache := xdg_folder("XDG_CACHE_HOME", ".cache")).mkdir(parents=True, exist_ok=True)
        self._ledger = os.open(cache / "watches", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not self.reserve(1):
                raise OSError(errno.ENOSPC, "other programs hold every share")
            self._fd = syscalls.inotify_init(os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            os.close(self._ledger)
            raise

    def reserve(self, watches: int) -> bool:
        """Whether it may have so many in all. If not, it holds no more than before."""
        if (missing := -(-watches * _SHARES // self._room) - len(self._shares)) <= 0:
            return True
        taken: set[int] = set()
        for share in range(_SHARES) if missing <= _SHARES else ():
            if len(taken) < missing and share not in self._shares:
                with suppress(BlockingIOError):
                    self._lock(share, fcntl.F_WRLCK)
                    taken.add(share)
        if len(taken) < missing:
            for share in taken:
                self._lock(share, fcntl.F_UNLCK)
            return False
        self._shares |= taken
        return True

    def _lock(self, share: int, kind: int) -> None:
        fcntl.fcntl(self._ledger, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, share, 1, 0))

    def add(self, path: bytes, mask: int) -> int:
        return syscalls.inotify_add_watch(self._fd, path, mask | _DONT_FOLLOW)

    def events(self) -> Iterator[tuple[int, int]]:
        """The watch and mask of each that is waiting. A negative watch says that some were lost."""
        with suppress(BlockingIOError):
            while found := os.read(self._fd, 65536):
                place = 0
                while place < len(found):
                    watch, mask, _, length = _EVENT.unpack_from(found, place)
                    place += _EVENT.size + length
                    yield watch, mask

    def close(self) -> None:
        os.close(self._fd)
        os.close(self._ledger)


class Watcher:
    """For one thread at a time. Where it cannot watch, it calls nothing unchanged."""

    def __init__(self) -> None:
        self._instance: Instance | None = None
        self._process = os.getpid()
        self._keys: dict[int, tuple[Hashable, ...]] = {}
        self._unchanged: set[Hashable] = set()

    def watch(self, key: Hashable, folders: Sequence[bytes], files: Sequence[bytes]) -> None:
        """All are on one file system. The files are watched too if there is room for them.

        A folder's watch misses what is done to a file through a hard link elsewhere.
        """
        self._read_events()
        try:
            if not is_local(folders[0]):
                return
            instance = self._instance = self._instance or Instance()
            needed = sum(key not in keys for keys in self._keys.values()) + len(folders)
            if not instance.reserve(needed):
                return
            for path in (*folders, *(files if instance.reserve(needed + len(files)) else ())):
                watch = instance.add(path, CHANGES)
                if key not in (keys := self._keys.get(watch, ())):
                    self._keys[watch] = (*keys, key)
            self._unchanged.add(key)
        except OSError:
            # Perhaps the user has run out of watches.
            self._close()

    def is_unchanged(self, key: Hashable) -> bool:
        """Since `watch` was last called with this key."""
        self._read_events()
        return key in self._unchanged

    def _read_events(self) -> None:
        if self._process != os.getpid():
            # The events are the parent's to read.
            self._process = os.getpid()
            self._close()
        for watch, mask in self._instance.events() if self._instance else ():
            if watch < 0:
                self._close()
                return
            self._unchanged.difference_update(self._keys.get(watch, ()))
            if mask & _IGNORED:
                self._keys.pop(watch, None)

    def _close(self) -> None:
        if self._instance:
            self._instance.close()
        self._instance, self._keys, self._unchanged = None, {}, set()
