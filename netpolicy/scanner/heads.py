"""Finds what is new in a request's headers, where an earlier request had the same ones.

An id or a length changes on each request, while a login, which is costly to search, stays.
"""

import re

from tightbox.netpolicy.scanner.memo import Memo
from tightbox.netpolicy.scanner.needles import MAX_PIECE, fold

_MAX_HEADS = 32
_CONTEXT_LETTERS = 2 * MAX_PIECE
_NAME = re.compile(rb"^[\w-]++: ", re.MULTILINE)
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONG_WORD = re.compile(rb"[\w+/%\\-]{20}")


class KnownHeads:
    """Holds only heads that proved clean, and in which there was nothing to decode."""

    def __init__(self) -> None:
        self._lines = Memo[bytes, list[bytes]](_MAX_HEADS)

    def add(self, head: bytes) -> None:
        names, lines = _NAME.findall(head), head.split(b"\n")
        if len(names) == len(lines) > 1:
            self._lines.put(b"".join(names), lines)

    def excerpt(self, head: bytes) -> bytes | None:
        """The lines that changed, amid their neighbours. None if the whole must be searched."""
        if b"\n" not in head or not (known := self._lines.get(b"".join(_NAME.findall(head)))):
            return None
        if len(lines := head.split(b"\n")) != len(known):
            return None
        wanted: set[int] = set()
        for changed in [at for at, line in enumerate(lines) if line != known[at]]:
            # Long words are decoded together, however far apart they are.
            if _LONG_WORD.search(_UUID.sub(b" ", lines[changed].partition(b": ")[2])):
                return None
            wanted.add(changed)
            for step in (-1, 1):
                at, letters = changed + step, 0
                while 0 <= at < len(lines) and letters < _CONTEXT_LETTERS:
                    wanted.add(at)
                    at, letters = at + step, letters + len(fold(lines[at]))
        return (
            b"\n".join([lines[at] for at in sorted(wanted)]) if len(wanted) < len(lines) else None
        )
