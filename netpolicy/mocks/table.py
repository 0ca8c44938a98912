"""Numbered records and an index of them, laid out so that they are read where they lie.

Opening a table builds nothing, so each further process that maps one costs no memory.
"""

import hashlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Buffer, Iterator, Sequence
from itertools import accumulate

from tightbox.system.sealed import SealedFile, Span

# The file is: two counts, where each record ends, the keys' hashes, their values, and the records.
_WORD, _COUNTS = 8, 2

type Key = tuple[object, ...]


def _hash(salt: str, key: Key) -> int:
    """A sandbox does not know the salt, so it cannot search for a collision."""
    text = ascii((salt, key)).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:_WORD])


class TableWriter:
    def __init__(self, key_of_file: str) -> None:
        self._salt = key_of_file
        self._records: list[bytes] = []
        self._pairs: set[tuple[int, int]] = set()

    def append(self, record: bytes) -> int:
        """Returns its number."""
        self._records.append(record)
        return len(self._records) - 1

    def add(self, key: Key, value: int) -> None:
        self._pairs.add((_hash(self._salt, key), value))

    def parts(self) -> Iterator[Buffer]:
        pairs = sorted(self._pairs)
        yield array("Q", (len(self._records), len(pairs)))
        yield array("Q", accumulate(map(len, self._records), initial=0))
        yield array("Q", (key for key, _ in pairs))
        yield array("Q", (value for _, value in pairs))
        yield from self._records


class Table:
    def __init__(self, file: SealedFile) -> None:
        self._file = file
        records, pairs = file.view[: _COUNTS * _WORD].cast("Q")
        keys = _COUNTS + records + 1
        self._start = (keys + 2 * pairs) * _WORD
        words = file.view[: self._start].cast("Q")
        self._ends = words[_COUNTS:keys]
        self._keys, self._values = words[keys : keys + pairs], words[keys + pairs :]

    def record(self, number: int) -> Span:
        start, end = self._ends[number : number + 2]
        return Span(self._file, self._start + start, end - start)

    def values(self, key: Key) -> Sequence[int]:
        """From the smallest up."""
        wanted = _hash(self._file.key, key)
        return self._values[bisect_left(self._keys, wanted) : bisect_right(self._keys, wanted)]
