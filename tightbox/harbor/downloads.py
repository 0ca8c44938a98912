"""Writes what comes out of a sandbox into Harbor's folders. All of it is hostile."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import combinations, dropwhile
from typing import BinaryIO

from tightbox.sandboxes.init import tree_copy
from tightbox.sandboxes.init.tree_copy import FILE, FOLDER, LINK, Entry
from tightbox.sandboxes.spec import size_text

_BYTES_FOR_EACH_ENTRY = 4096

type Filter = Callable[[Entry], bool]


@dataclass
class Download:
    """One file or folder. Nothing is written beyond `target`, and no link leads out of it."""

    target: str
    kind: str
    max_bytes: int
    keeps: Filter = lambda _: True
    on_chunk: Callable[[bytes], None] = lambda _: None
    skipped_links: list[str] = field(default_factory=list)
    size: int = 0

    def receive(self, stream: BinaryIO) -> None:
        """Raises `OSError`, or `ValueError` if the stream is not a whole copy."""
        for entry, content in tree_copy.entries(stream):
            if (FOLDER if entry.parts else entry.kind) != self.kind:
                code = errno.EISDIR if self.kind == FILE else errno.ENOTDIR
                raise OSError(code, os.strerror(code))
            if entry.parts and not self.keeps(entry):
                continue
            self._charge(_BYTES_FOR_EACH_ENTRY * max(len(entry.parts) // 8, 1))
            if entry.kind == LINK and not _stays_inside(entry):
                self.skipped_links.append("/".join(entry.parts))
                continue
            # The caller must be able to read and remove it, and no program gains the caller's id.
            safe = replace(entry, mode=entry.mode & 0o755 | 0o600)
            tree_copy.place(self.target, safe, self._charged(content))

    def _charged(self, content: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in content:
            self._charge(len(chunk))
            self.on_chunk(chunk)
            yield chunk

    def _charge(self, size: int) -> None:
        self.size += size
        if self.size > self.max_bytes:
            limit = f"the limit on artifacts ({size_text(self.max_bytes)})"
            raise OSError(errno.EFBIG, f"It is over {limit}")


def _stays_inside(link: Entry) -> bool:
    """After a name, which may be another link, nobody can tell where `..` leads."""
    steps = [each for each in link.target.split("/") if each not in ("", ".")]
    down = list(dropwhile(lambda each: each == "..", steps))
    climbs = len(steps) - len(down)
    return not link.target.startswith("/") and ".." not in down and climbs < len(link.parts)


def excluding(patterns: Sequence[str]) -> Filter:
    """As tar's --exclude: a pattern may match any run of whole names in a path."""

    def keeps(entry: Entry) -> bool:
        parts = (".", *entry.parts)
        runs = ("/".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2))
        return not any(fnmatchcase(run, each) for run in runs if run != "." for each in patterns)

    return keeps
