"""Reads a packed layer from start to end, as a stream of members. All of it is hostile."""

import gzip
import hashlib
import io
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, NamedTuple, cast

from tightbox.sandboxes.images.image import ImageError, PackedLayer
from tightbox.sandboxes.layers.layer import CHUNK, FILE, FOLDER, GONE, LINK, PIPE, Item, inside_path
from tightbox.sandboxes.spec import GIB, MIB, size_text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BYTES = 64 * GIB
MAX_MEMBERS = 2_000_000

NOBODY = 65534
_LATEST = 2**33
# Headers are slow to parse. The second figure also bounds all that they take beyond the first.
_USUAL_HEADER, _MAX_HEADER = 8192, 16 * MIB
# tarfile applies a global header to every member again. Real ones hold one comment.
_MAX_GLOBAL_HEADER = 512
_MAX_LINK = 4095
_ATTRIBUTE = "SCHILY.xattr."
_USERS_ATTRIBUTE = re.compile(rf"{re.escape(_ATTRIBUTE)}user\.(?!overlay\.)[^\0]+")
_KINDS = {tarfile.DIRTYPE: FOLDER, tarfile.SYMTYPE: LINK, tarfile.FIFOTYPE: PIPE}
MALFORMED = (
    *(tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError),
    *(ArithmeticError, EOFError, IndexError, RecursionError, ValueError),
)


class Member(NamedTuple):
    path: str
    """Absolute and without `..`, but perhaps through links. The root is the empty text."""
    item: Item
    """A device is `GONE`: it replaces what was there with nothing."""
    original: str | None
    """For a hard link, the path of another name."""
    attributes: dict[str, bytes]
    """Those in `user.*`. The others grant privileges, or speak to the overlay."""
    content: Iterator[bytes]
    """Readable until the next member is taken."""


def members_of(blob: io.BufferedReader, layer: PackedLayer) -> Iterator[Member]:
    """Whoever reads to the end has also checked the layer's digest."""
    with _as_image_error(layer):
        stream = _Forward(decompressed(blob))
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:", encoding="utf-8") as archive:
            size = headers = start = 0
            for number, info in enumerate(iter(archive.next, None)):
                # Otherwise it remembers every header.
                archive.members.clear()  # type: ignore[attr-defined]
                if number >= MAX_MEMBERS:
                    raise ImageError(f"it has over {MAX_MEMBERS:,} files")
                if info.size < 0 or (size := size + info.size) > MAX_BYTES:
                    raise ImageError(f"its files come to over {size_text(MAX_BYTES)}")
                headers, start = headers + stream.tell() - start - _USUAL_HEADER, archive.offset
                if headers > _MAX_HEADER or len(str(archive.pax_headers)) > _MAX_GLOBAL_HEADER:
                    raise MemoryError
                yield _member(archive, info, layer)
        # tarfile takes a damaged header for the end.
        if any(stream.last):
            raise tarfile.ReadError("a header is damaged")
        if (found := stream.finish()) != layer.diff_id:
            raise ImageError(f"its content has the digest {found}, and not {layer.diff_id}")


@contextmanager
def _as_image_error(layer: PackedLayer) -> Iterator[None]:
    refused = f"Its layer {layer.digest} is refused"
    try:
        yield
    except ImageError as error:
        raise ImageError(f"{refused}: {error}.") from None
    except MemoryError:
        raise ImageError(f"{refused}: its headers are too large.") from None
    except MALFORMED as error:
        raise ImageError(
            f"{refused}: it is not a whole tar file, plain or compressed with gzip or zstd."
        ) from error


def decompressed(blob: io.BufferedReader) -> io.BufferedIOBase:
    """By its first bytes, as engines do: `docker save` states no type, and registries err."""
    start = blob.peek(4)[:4]
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=blob)
    # The second is a skippable frame.
    if start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":
        return zstd.ZstdFile(blob)
    return blob


def _member(archive: tarfile.TarFile, info: tarfile.TarInfo, layer: PackedLayer) -> Member:
    def content() -> Iterator[bytes]:
        with _as_image_error(layer):
            if info.isfile() and (file := archive.extractfile(info)):
                yield from iter(partial(file.read, CHUNK), b"")

    if "\0" in info.name + info.linkname or (info.issym() and not info.linkname):
        raise ImageError("a name in it is empty or holds a zero byte")
    if info.issym() and len(info.linkname.encode(errors="surrogateescape")) > _MAX_LINK:
        raise ImageError(f"a link in it is over {_MAX_LINK} bytes long")
    # tarfile's time for a read grows with the square of the pieces in it.
    pieces = cast(list[tuple[int, int]], info.sparse or [])
    if any(start % tarfile.BLOCKSIZE for start, size in pieces if size):
        raise ImageError("a sparse file in it has holes that are not whole blocks")
    kind = FILE if info.isfile() else _KINDS.get(info.type, GONE)
    user, group = (each if 0 <= each < 2**32 - 1 else NOBODY for each in (info.uid, info.gid))
    item = Item(
        kind,
        0o777 if kind == LINK else info.mode & 0o7777,
        user,
        group,
        info.size if kind == FILE else 0,
        info.linkname if kind == LINK else "",
        round(min(max(info.mtime, 0), _LATEST) * 10**6) * 1000,
    )
    attributes = {
        key.removeprefix(_ATTRIBUTE): value.encode(errors="surrogateescape")
        for key, value in info.pax_headers.items()
        if _USERS_ATTRIBUTE.fullmatch(key)
    }
    original = inside_path(info.linkname) if info.islnk() else None
    return Member(inside_path(info.name), item, original, attributes, content())


class _Forward:
    """A stream that can seek ahead, and hashes all that it passes.

    tarfile's own stream mode copies its buffer at every read.
    """

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self._hash = hashlib.sha256()
        self._place = 0
        self.last = b""

    def tell(self) -> int:
        return self._place

    def seekable(self) -> bool:
        return True

    def seek(self, place: int) -> int:
        if place < self._place:
            raise tarfile.ReadError("its members overlap")
        while self._place < place and self.read(min(place - self._place, CHUNK)):
            pass
        return self._place

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER:
            raise MemoryError
        data = self._source.read(size)
        self._hash.update(data)
        if (end := self._place + len(data)) > MAX_BYTES + 4 * GIB:
            raise ImageError(f"it expands to over {size_text(MAX_BYTES)}")
        if len(data) < size:
            # Some tools leave out the last block's padding, and an empty layer may have no bytes.
            data += bytes(min(size - len(data), -end % tarfile.BLOCKSIZE if end else size))
        self._place += len(data)
        self.last = data
        return data

    def finish(self) -> str:
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"
