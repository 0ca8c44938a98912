"""Tells git's files by their names and first bytes, and reads those that only hold names."""

import hashlib
import io
import os
import re
import zlib
from contextlib import suppress
from typing import Any

from tightbox.audits.static.search.notes import Entry

NAME = re.compile(r"\b(?:[0-9a-f]{64}|[0-9a-f]{40})\b")
LOOSE = re.compile(r"(.*)/([0-9a-f]{2})/([0-9a-f]{38}|[0-9a-f]{62}|tmp_obj_\w+)", re.DOTALL)
BUNDLES = (b"# v2 git bundle\n", b"# v3 git bundle\n")

_PACK = re.compile(r"(.*?)(?:/pack)?/(?:[^/]+\.pack|tmp_pack_\w+)", re.DOTALL)
_PART = re.compile(
    r"/(?:HEAD|packed-refs|commondir|\.git|index|info/alternates|reftable/tables\.list)$"
    r"|/refs/|/logs/HEAD$"
)
_REF = re.compile(rf"ref: ?refs/[^\s]+|{NAME.pattern}")
_MAX_SIZE = 256 * 1024 * 1024


def store_of(entry: Entry) -> str | None:
    """The folder of objects that this file is part of, if any."""
    if loose := LOOSE.fullmatch(entry.path):
        header = b""
        with suppress(zlib.error):
            header = zlib.decompressobj().decompress(entry.read(4096), 16)
        is_object = re.match(rb"(?:commit|tree|blob|tag) \d", header)
        return loose[1] if is_object or loose[1].endswith(".git/objects") else None
    if entry.path.endswith(".pack") or "/tmp_pack_" in entry.path:
        pack = _PACK.fullmatch(entry.path)
        return pack[1] if pack and entry.read(7) == b"PACK\0\0\0" else None
    return None


def names_in(entry: Entry, head: bytes) -> Any:
    """What a part of a repository says, or None if the file is no such part."""
    if not _PART.search(entry.path):
        return None
    name, start = entry.path.rpartition("/")[2], os.fsdecode(head).strip()
    if head.startswith(b"DIRC"):
        return _staged(entry.read(_MAX_SIZE))
    if name == "packed-refs":
        lines = (each.partition(" ") for each in os.fsdecode(entry.read(_MAX_SIZE)).splitlines())
        return {ref: value for value, _, ref in lines if NAME.fullmatch(value)}
    if _REF.fullmatch(start):
        return start
    if "/logs/" in entry.path and NAME.match(start):
        lines_of_log = os.fsdecode(entry.read(_MAX_SIZE)).splitlines()
        return sorted({each for line in lines_of_log for each in NAME.findall(line[:130])})
    if name == ".git" and start.startswith("gitdir:"):
        return start.removeprefix("gitdir:").strip()
    return start if name in ("commondir", "alternates", "tables.list") else None


def _staged(data: bytes) -> list[str]:
    from dulwich.index import read_index
    from dulwich.object_format import SHA1, SHA256

    is_sha256 = hashlib.sha256(data[:-32]).digest() == data[-32:]
    names: list[str] = []
    # With fewer names, more files count as stray. So no damage here can hide one.
    with suppress(Exception):
        entries = read_index(io.BytesIO(data), SHA256 if is_sha256 else SHA1)
        names.extend(each.sha.decode() for each in entries)
    return names
