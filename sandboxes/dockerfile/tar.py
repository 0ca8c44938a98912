"""Writes a step's layer as a plain tar file."""

import tarfile
from collections.abc import Iterable, Iterator

from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.images.archive import Member
from tightbox.sandboxes.images.tree import WHITEOUT
from tightbox.sandboxes.layers.layer import CHUNK, FOLDER, GONE, LINK, PIPE, Item

_TYPES = {FOLDER: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE, PIPE: tarfile.FIFOTYPE}
END = bytes(2 * tarfile.BLOCKSIZE)
"""All that a layer with no change holds."""


def member(
    path: str, item: Item, content: Iterable[bytes] = (), original: str | None = None
) -> Member:
    return Member(path, item, original, {}, iter(content))


def packed(members: Iterable[Member]) -> Iterator[bytes]:
    """A member that is `GONE` becomes a whiteout."""
    waiting = bytearray()
    for each in members:
        info, size = _header(each), 0
        waiting += info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        for chunk in each.content:
            size += len(chunk)
            waiting += chunk
            if len(waiting) >= CHUNK:
                yield bytes(waiting)
                waiting.clear()
        if size != info.size:
            raise Refused(f"{each.path!r} changed while it was read. Build again.")
        waiting += bytes(-size % tarfile.BLOCKSIZE)
    yield bytes(waiting) + END


def _header(each: Member) -> tarfile.TarInfo:
    item, (parent, _, name) = each.item, each.path.rpartition("/")
    if name.startswith(WHITEOUT) and item.kind != GONE:
        raise Refused(f"An image cannot hold {each.path!r}: that name marks a removed file.")
    info = tarfile.TarInfo(f"{parent}/{WHITEOUT * (item.kind == GONE)}{name}"[1:])
    info.mode, info.uid, info.gid = item.mode, item.user, item.group
    info.mtime = max(item.time // 10**9, 0)
    if each.original:
        info.type, info.linkname = tarfile.LNKTYPE, each.original[1:]
    else:
        info.type, info.size = _TYPES.get(item.kind, tarfile.REGTYPE), item.size
        info.linkname = item.content if item.kind == LINK else ""
    info.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
        for key, value in each.attributes.items()
    }
    return info
