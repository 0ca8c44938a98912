"""Turns a file that ADD is given into a layer, if it is a tar file."""

import bz2
import gzip
import io
import lzma
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from tightbox.sandboxes.dockerfile.records import Layers, layers_of
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.images import store
from tightbox.sandboxes.images.archive import zstd  # type: ignore[attr-defined]
from tightbox.sandboxes.layers.layer import CHUNK
from tightbox.sandboxes.spec import GIB, size_text

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zlib.error, zstd.ZstdError)
_FREE_GROWTH, _MAX_RATIO = 2 * GIB, 200


def opener_for(start: bytes) -> Callable[[IO[bytes]], Any] | None:
    """What decompresses a file that starts so."""
    return next((each for magic, each in _OPENERS.items() if start.startswith(magic)), None)


def as_layer(name: str, content: Iterator[bytes]) -> Layers | None:
    """None for any other file. Like Docker, it goes by the content and not by the name."""
    start = next(content, b"")
    opener = opener_for(start)
    if opener is None and not _is_tar(io.BytesIO(start)):
        return None
    with tempfile.TemporaryFile(dir=store.folder()) as file:
        file.write(start)
        file.writelines(content)
        room = _FREE_GROWTH + _MAX_RATIO * file.tell()
        file.seek(0)
        plain = opener(file) if opener else file
        if not _is_tar(plain):
            return None
        plain.seek(0)
        return layers_of(*store.add_blob(_chunks(name, plain, room)))


def _is_tar(file: IO[bytes]) -> bool:
    try:
        tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
    except (tarfile.HeaderError, *_DAMAGE):
        return False
    return True


def _chunks(name: str, file: IO[bytes], room: int) -> Iterator[bytes]:
    try:
        while chunk := file.read(CHUNK):
            if file.tell() > room:
                raise Refused(f"{name} expands to over {size_text(room)}.")
            yield chunk
    except _DAMAGE as error:
        raise Refused(f"{name} is a damaged archive: {error}") from error
