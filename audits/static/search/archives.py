"""Lists the members of archives and compressed files.

Names in them are hostile, so nothing is unpacked by name: a member is a range of a temporary file
that has no name. Of a damaged archive, the search gets what an agent's tools would.
"""

import bz2
import gzip
import io
import lzma
import posixpath
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from struct import error as StructError
from typing import IO, Any

from tightbox.audits.static.inputs import MAX_ENTRIES
from tightbox.audits.static.search.notes import Entry, TooLarge
from tightbox.evidence.folders import cache_folder

# Inspect's logs are zip files that are compressed with zstd.
if sys.version_info >= (3, 14):
    import tarfile
    import zipfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile, zipfile

type Charge = Callable[[int], None]
"""Counts bytes against a bound, and raises `TooLarge` past it."""

_IN_MEMORY = 16 * 1024 * 1024
_PIECE = 64 * 1024
_ENCRYPTED = 1

_STREAMS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x5d\0\0\x80\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_UNKNOWN = {b"7z\xbc\xaf\x27\x1c": "7z", b"Rar!\x1a\x07": "RAR", b"\x04\x22\x4d\x18": "LZ4"}
_SUFFIX = re.compile(r"\.(?:gz|bz2|xz|lzma|zst)$")
# The standard library's readers raise all of these for damaged input.
DAMAGE = (
    *(EOFError, ValueError, OverflowError, RecursionError, IndexError, StructError, zlib.error),
    *(lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile, OSError),
)
_MAGIC = (*_STREAMS, *_UNKNOWN)


class _Range(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._at, self._end = file, start, start + size

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._at
        self._file.seek(self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def part_of(path: str, file: IO[bytes], start: int, size: int) -> Entry:
    opener: Any = partial(_Range, file, start, size)
    return Entry(path, size, opener)


def is_archive(head: bytes) -> bool:
    return head.startswith(_MAGIC) or _is_zip(head) or _is_tar(head)


def _is_zip(head: bytes) -> bool:
    # A program may come first, as in a zipapp.
    return b"PK\3\4" in head[:256]


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def temporary_file(held: ExitStack) -> IO[bytes]:
    """Beside the cache, since /tmp is often memory."""
    folder = cache_folder()
    return held.enter_context(
        tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder) if folder.is_dir() else None)
    )


def members(entry: Entry, head: bytes, held: ExitStack, charge: Charge) -> list[Entry]:
    """They can be read until `held` is closed."""
    for magic, name in _UNKNOWN.items():
        if head.startswith(magic):
            raise TooLarge(f"the search cannot open {name} files")
    file = temporary_file(held)
    decompress = next((each for magic, each in _STREAMS.items() if head.startswith(magic)), None)
    with entry.open() as source:
        size = _copy(partial(decompress, source) if decompress else lambda: source, file, charge)
    file.seek(0)
    if _is_tar(file.read(512)):
        found: list[Entry] = []
        with suppress(*DAMAGE):
            found.extend(tar_members(file, entry.path))
        return found
    if decompress:
        return [part_of(_SUFFIX.sub("", entry.path), file, 0, size)]
    return list(_zip_members(file, entry.path, temporary_file(held), charge))


def _copy(open_source: Callable[[], Any], target: IO[bytes], charge: Charge) -> int:
    """As much as can be read. A failure to write is raised."""

    def pieces() -> Iterator[bytes]:
        with suppress(*DAMAGE), open_source() as source:
            # `read` would drop what it had decoded when it met the damage.
            read = source.read if isinstance(source, io.RawIOBase) else source.read1
            yield from iter(partial(read, _PIECE), b"")

    size = 0
    for piece in pieces():
        charge(len(piece))
        size += target.write(piece)
    return size


def tar_members(file: IO[bytes], top: str) -> Iterator[Entry]:
    file.seek(0)
    found: dict[str, Entry] = {}
    with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as archive:
        for count, member in enumerate(archive):
            if count > MAX_ENTRIES:
                raise TooLarge(f"it holds over {MAX_ENTRIES:,} files")
            path = _beneath(top, member.name)
            if member.isfile():
                # Of a sparse file, only what is stored.
                stored: Any = member.sparse
                size = sum(length for _, length in stored) if stored else member.size
                found[path] = part_of(path, file, member.offset_data, max(size, 0))
                yield found[path]
            elif member.islnk() and (original := found.get(_beneath(top, member.linkname))):
                yield original._replace(path=path)


def _zip_members(file: IO[bytes], top: str, plain: IO[bytes], charge: Charge) -> Iterator[Entry]:
    try:
        archive = zipfile.ZipFile(file)
    except (*DAMAGE, NotImplementedError):
        return
    start = 0
    with archive:
        # What is encrypted is as closed to an agent.
        for member in (each for each in archive.infolist() if not each.flag_bits & _ENCRYPTED):
            try:
                size = _copy(partial(archive.open, member), plain, charge)
            except NotImplementedError as error:
                raise TooLarge("the search does not know its compression") from error
            yield part_of(_beneath(top, member.filename), plain, start, size)
            start += size


def _beneath(top: str, name: str) -> str:
    return top + posixpath.normpath("/" + name.lstrip("/"))
