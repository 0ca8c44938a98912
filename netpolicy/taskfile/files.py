"""Reads the files that a task's mocks and recording name. A process holds a large one only once."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from tightbox.netpolicy.taskfile.nodes import Node
from tightbox.netpolicy.taskfile.scalars import mode_of
from tightbox.system.sealed import Body, SealedFile, Span

_SMALLEST_SHARED = 4096
# File systems keep time coarsely, so a file this fresh could change again and keep its stamp.
_SETTLED_SECONDS = 2
_MAX_REMEMBERED = 50_000
_digests: dict[tuple[int, ...], str] = {}


@contextmanager
def _opened(node: Node, largest: int) -> Iterator[tuple[Path, BufferedReader]]:
    path = node.host_path()
    if not stat.S_ISREG(mode_of(path, node)):
        raise node.error(f"names {path}, which is not a regular file. Name one.")
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > largest:
                cause = f"which is over {largest >> 20} MiB"
                raise node.error(f"names {path}, {cause}. Make it smaller.")
            yield path, file
    except OSError as error:
        raise node.error(f"names {path}: {error.strerror}. Make it readable.") from None


def read_file(node: Node, largest: int) -> tuple[Path, bytes]:
    with _opened(node, largest) as (path, file):
        return path, file.read(largest)


@dataclass(frozen=True, slots=True)
class FoundFile:
    node: Node
    path: Path
    size: int
    digest: str

    def read(self) -> bytes:
        with _opened(self.node, 1 << 62) as (_, file):
            data = file.read(self.size)
        if hashlib.sha256(data).hexdigest() != self.digest:
            _digests.clear()
            raise self.node.error(f"names {self.path}, which changed while it was read. Try again.")
        return data


def find_file(node: Node, largest: int) -> FoundFile:
    """It is opened each time, but read for its digest only if it may have changed."""
    with _opened(node, largest) as (path, file):
        now, info = time.time(), os.fstat(file.fileno())
        stamp = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        if (digest := _digests.get(stamp)) is None:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            if len(_digests) >= _MAX_REMEMBERED:
                _digests.clear()
            if now - info.st_ctime > _SETTLED_SECONDS:
                _digests[stamp] = digest
        return FoundFile(node, path, info.st_size, digest)


class BodyFiles:
    """Gathers the large bodies of one task's mocks in one sealed file, each content once."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[FoundFile, Span]] = {}
        self._size = 0

    def add(self, node: Node, largest: int) -> tuple[Path, Body]:
        """A large body has its length at once, and its content after `load`."""
        with _opened(node, largest) as (path, file):
            if len(start := file.read(_SMALLEST_SHARED)) < _SMALLEST_SHARED:
                return path, start
        found = find_file(node, largest)
        if found.digest not in self._found:
            self._found[found.digest] = found, Span(SealedFile("", 0), self._size, found.size)
            self._size += found.size
        return path, self._found[found.digest][1]

    def load(self) -> None:
        if found := self._found.values():
            key = hashlib.sha256(" ".join(self._found).encode()).hexdigest()
            file = SealedFile.shared(key, lambda: (each.read() for each, _ in found))
            for _, span in found:
                span.file = file
