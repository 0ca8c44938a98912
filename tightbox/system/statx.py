"""Reads the status of a folder's entries in bulk. `os.lstat` spends as long again on its result."""

import ctypes
import os
from array import array
from itertools import compress, repeat
from typing import NamedTuple

from tightbox.system.trees import FileReplaced

_BATCH = 256
_SIZE = 256
# AT_SYMLINK_NOFOLLOW and AT_NO_AUTOMOUNT, as in lstat.
_FLAGS = 0x900
_BASIC_STATS = 0x7FF
# The type and offset of each field of `Statuses` in `struct statx`, on every architecture.
_FIELDS = (("H", 28), ("I", 16), ("Q", 32), ("Q", 40), ("q", 96), ("I", 104))

_libc = ctypes.CDLL(None)


class Statuses(NamedTuple):
    """A column for each field."""

    modes: "array[int]"
    links: "array[int]"
    inodes: "array[int]"
    sizes: "array[int]"
    ctime_seconds: "array[int]"
    ctime_nanoseconds: "array[int]"

    def only(self, wanted: list[bool]) -> "Statuses":
        return Statuses._make(array(column.typecode, compress(column, wanted)) for column in self)


class StatusReader:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_BATCH * _SIZE)
        self._places = [ctypes.byref(self._buffer, _SIZE * each) for each in range(_BATCH)]

    def read(self, folder: int, names: list[bytes]) -> Statuses:
        found = Statuses._make(array(kind) for kind, _ in _FIELDS)
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            arguments = repeat(folder), batch, repeat(_FLAGS), repeat(_BASIC_STATS), self._places
            if any(map(_libc.statx, *arguments)):
                for name in batch:
                    os.lstat(name, dir_fd=folder)
                raise FileReplaced(0, "it changed while it was read", "")
            filled = ctypes.string_at(self._buffer, len(batch) * _SIZE)
            views = {kind: array(kind, filled) for kind in "HIQq"}
            for column, (kind, offset) in zip(found, _FIELDS, strict=True):
                column += views[kind][offset // column.itemsize :: _SIZE // column.itemsize]
        return found
