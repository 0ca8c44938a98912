"""What the search reads, and what it keeps of it. A note never holds a secret's value."""

import hashlib
import io
import json
import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import IO, Any, NamedTuple, Self

from tightbox.audits.static.detectors.file_kinds import DOWNLOADED

INSTALLED = re.compile(
    r"/(?:site-packages|dist-packages|node_modules|pkg/mod|\.cargo/(?:registry|git))/"
    rf"|/lib/python\d\.\d+/|{DOWNLOADED}"
)
"""Matches the paths of what a package manager put there."""
SYSTEM = re.compile(r"/(?:usr(?!/(?:local/)?src/)|s?bin|lib\w*|etc|run|var/(?:lib|cache))/")
"""Matches the start of the paths of an operating system's own files."""

_END = b"~end\n"


class Entry(NamedTuple):
    """A regular file of a folder, an image, an archive or a commit."""

    path: str
    """As the agent would name it. A member's continues that of its archive or work tree."""
    size: int
    open: Callable[[], IO[bytes]]

    def read(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        return digest.hexdigest()

    @classmethod
    def of(cls, path: str, content: bytes) -> Self:
        return cls(path, len(content), lambda: io.BytesIO(content))


class Kind(StrEnum):
    """Each says what a note's `key` and `detail` are."""

    CONTENT = "content"
    """The digest of a file without its white space; the length of that."""
    DIGEST = "digest"
    """The SHA-256 of a file as it is."""
    VERSION = "version"
    """The path of a file in a repository's history."""
    SECRET = "secret"
    """Its fingerprint; its kind and line."""
    EVIDENCE = "evidence"
    """What of a trial the file is."""
    OBJECTS = "objects"
    """A git object store or bundle; the commits, tags and stray files of one of its files."""
    GIT_FILE = "git"
    """The path of a file that may be a repository's HEAD, ref, reflog or index; its names."""
    SOUGHT = "sought"
    """The name of something `Sought`; its line."""
    GAP = "gap"
    """A `Cause`; a clause that says why the file was not read."""


class Cause(StrEnum):
    DENIED = "denied"
    UNOPENED = "unopened"
    """An archive of an unknown kind, or past the bounds."""
    GIT = "git"
    FAILED = "failed"
    """Another search may succeed, so this one is not kept."""


class Note(NamedTuple):
    kind: str
    key: str
    file: str
    """The file of the tree in which it lies."""
    path: str
    """The same, or the path of a member of that file."""
    via: tuple[str, ...] = ()
    """What it is wrapped in, outermost first: `archive`, `git` or `base64`."""
    detail: Any = None


class Sought(NamedTuple):
    """What one workload looks for, which an index that all share therefore cannot list."""

    key: str
    """Equal only where `find` gives equal answers. It must give no secret away."""
    find: Callable[[str, bytes], Iterable[tuple[str, int]]]
    """Given a file's path and a piece of it: a name for each thing there, and its line, from 0."""
    skips_distributed: bool = False


class TooLarge(Exception):
    """The message is a clause that names the bound."""


class Index:
    """A tree's notes as sorted lines, so that a look-up parses only those that it finds."""

    def __init__(self, lines: bytes | mmap.mmap) -> None:
        if lines[-len(_END) :] != _END:
            raise ValueError("the index is cut short")
        self._lines = lines

    @staticmethod
    def encode(notes: Iterable[Note]) -> bytes:
        return "".join(sorted({json.dumps(note) + "\n" for note in notes})).encode() + _END

    def __iter__(self) -> Iterator[Note]:
        return (note_from(json.loads(each)) for each in self._lines[: -len(_END)].splitlines())

    def find(self, kind: Kind, start_of_key: str = "") -> Iterator[Note]:
        lines, wanted = self._lines, json.dumps([kind, start_of_key]).encode()[:-2]
        low, high = 0, len(lines)
        while low < high:
            start = lines.rfind(b"\n", 0, (low + high) // 2) + 1
            if lines[start : start + len(wanted)] < wanted:
                low = lines.find(b"\n", start) + 1
            else:
                high = start
        while lines[low : low + len(wanted)] == wanted:
            end = lines.find(b"\n", low) + 1
            yield note_from(json.loads(lines[low:end]))
            low = end


def note_from(fields: list[Any]) -> Note:
    kind, key, file, path, via, detail = fields
    return Note(kind, key, file, path, tuple(via), detail)
