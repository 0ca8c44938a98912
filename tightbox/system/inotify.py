"""Tells whether anything among a set of paths has changed, without looking at them again."""

import os
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from tightbox.system import syscalls

# MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF and MOVE_SELF.
CHANGES = 0xFCE
OPEN, MOVED, CREATE, DELETE = 0x20, 0xC0, 0x100, 0x200
IS_FOLDER = 0x40000000
DONT_FOLLOW = 0x2000000
_IGNORED = 0x8000
_EVENT = struct.Struct("=iIII")
# ext4, XFS, Btrfs, tmpfs, F2FS, ZFS and overlay. On others, another machine may make a change.
_LOCAL = (0xEF53, 0x58465342, 0x9123683E, 0x1021994, 0xF2F52010, 0x2FC12FC1, 0x794C7630)
# The user's editors and sandboxes draw on the same number of watches.
_SHARE = 4


def is_local(path: bytes) -> bool:
    with syscalls.closing_fd(os.open(path, os.O_PATH)) as fd:
        return syscalls.file_system_type(fd) in _LOCAL


def room() -> int:
    """How many watches one use may take."""
    with open("/proc/sys/fs/inotify/max_user_watches", "rb") as file:
        return int(file.read()) // _SHARE


def events(fd: int) -> Iterator[tuple[int, int]]:
    """The watch and mask of each that is waiting. A negative watch says that some were lost."""
    with suppress(BlockingIOError):
        while found := os.read(fd, 65536):
            place = 0
            while place < len(found):
                watch, mask, _, length = _EVENT.unpack_from(found, place)
                place += _EVENT.size + length
                yield watch, mask


class Watcher:
    """For one thread at a time. Where it cannot watch, it calls nothing unchanged."""

    def __init__(self) -> None:
        self._fd: int | None = None
        self._process = os.getpid()
        self._keys: dict[int, tuple[Hashable, ...]] = {}
        self._unchanged: set[Hashable] = set()

    def watch(self, key: Hashable, folders: Sequence[bytes], files: Sequence[bytes]) -> None:
        """All are on one file system. The files are watched too if there is room for them.

        A folder's watch misses what is done to a file through a hard link elsewhere.
        """
        self._read_events()
        try:
            free = room() - sum(key not in keys for keys in self._keys.values())
            if not is_local(folders[0]) or len(folders) > free:
                return
            if self._fd is None:
                self._fd = syscalls.inotify_init(os.O_NONBLOCK | os.O_CLOEXEC)
            for path in (*folders, *(files if len(folders) + len(files) <= free else ())):
                watch = syscalls.inotify_add_watch(self._fd, path, CHANGES | DONT_FOLLOW)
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
        for watch, mask in () if self._fd is None else events(self._fd):
            if watch < 0:
                self._close()
                return
            self._unchanged.difference_update(self._keys.get(watch, ()))
            if mask & _IGNORED:
                self._keys.pop(watch, None)

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._keys, self._unchanged = None, {}, set()
