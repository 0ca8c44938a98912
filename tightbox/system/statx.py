"""Reads the status of a folder's entries in bulk. `os.lstat` spends as long again on its result."""

import ctypes
import os
from array import array
from itertools import compress, repeat
from typing import NamedTuple

from tightbox.system.trees import FileReplaced

_BATCH = 256
_WORDS = 64
"""The size of `struct statx`, in words of 32 bits."""
# AT_SYMLINK_NOFOLLOW and AT_NO_AUTOMOUNT, as in lstat.
_FLAGS = 0x900
_BASIC_STATS = 0x7FF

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
        self._words = array("I", [0]) * (_BATCH * _WORDS)
        first = ctypes.c_char.from_buffer(self._words)
        self._places = [ctypes.byref(first, 4 * _WORDS * each) for each in range(_BATCH)]

    def read(self, folder: int, names: list[bytes]) -> Statuses:
        found = self._read(folder, names[:_BATCH])
        for start in range(_BATCH, len(names), _BATCH):
            more = self._read(folder, names[start : start + _BATCH])
            for column, rest in zip(found, more, strict=True):
                column.extend(rest)
        return found

    def _read(self, folder: int, names: list[bytes]) -> Statuses:
        arguments = repeat(folder), names, repeat(_FLAGS), repeat(_BASIC_STATS), self._places
        if any(map(_libc.statx, *arguments)):
            for name in names:
                os.lstat(name, dir_fd=folder)
            raise FileReplaced(0, "it changed while it was read", "")
        words = self._words[: len(names) * _WORDS]
        filled = words.tobytes()
        halves, longs = array("H", filled), array("Q", filled)
        # The layout is the same on every architecture.
        return Statuses(
            halves[14::128], words[4::64], longs[4::32], longs[5::32], longs[12::32], words[26::64]
        )
