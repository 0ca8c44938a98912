"""Reads the objects of a git repository or bundle: its commits, and every version of its files.

Objects are read as data. Git is never run, and its configuration never obeyed.
"""

import hashlib
import io
import mmap
import re
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from dulwich.object_format import SHA1, SHA256, ObjectFormat
from dulwich.objects import ObjectID, parse_tree
from dulwich.pack import Pack, PackData, UnresolvedDeltas

from tightbox.audits.static.search.archives import Charge
from tightbox.audits.static.search.git_files import LOOSE, NAME
from tightbox.audits.static.search.notes import Entry, TooLarge
from tightbox.evidence.folders import cache_folder

MAX_OBJECTS = 3_000_000
_MAX_SIZE = 512 * 1024 * 1024

_COMMIT, _TREE, _BLOB, _TAG = 1, 2, 3, 4
_TYPES = {b"commit": _COMMIT, b"tree": _TREE, b"blob": _BLOB, b"tag": _TAG}
_OFFSET_DELTA, _NAME_DELTA = 6, 7
_EMPTY_FILES = {hashlib.new(name, b"blob 0\0").hexdigest().encode() for name in ("sha1", "sha256")}
_PARENT = re.compile(rb"^parent ([0-9a-f]+)$", re.MULTILINE)
_OVERSIZED = f"it has an object of over {_MAX_SIZE >> 20} MiB"


class Damaged(Exception):
    """The message is a clause that says how."""


class Objects(ExitStack):
    """Use with `with`. Names are in hexadecimal."""

    def __init__(self, charge: Charge) -> None:
        super().__init__()
        self.facts: defaultdict[str, dict[str, Any]] = defaultdict(
            lambda: {"commits": {}, "tags": {}, "stray": []}
        )
        """By the file that holds the objects. `versions` fills it in."""
        self._charge = charge
        self._types: dict[bytes, int] = {}
        self._sources: dict[bytes, tuple[Entry, Pack | None]] = {}

    def add_loose(self, entry: Entry) -> None:
        loose = LOOSE.fullmatch(entry.path)
        assert loose
        name = (loose[2] + loose[3]).encode()
        head = entry.read(4096)
        if _old_header(head):
            kind = head[0] >> 4 & 7
        else:
            kind = _TYPES[zlib.decompressobj().decompress(head, 16).partition(b" ")[0]]
        self._types[name], self._sources[name] = kind, (entry, None)

    def add_pack(self, entry: Entry, index: Entry | None) -> None:
        is_sha256 = re.search(r"[0-9a-f]{64}\.pack$", entry.path)
        self._add_pack(entry, 0, index, SHA256 if is_sha256 else SHA1)

    def add_bundle(self, entry: Entry) -> None:
        header = entry.read(16 * 1024 * 1024).partition(b"\n\n")[0]
        lines = [line.partition(" ") for line in header.decode(errors="replace").splitlines()]
        refs = {ref: name for name, _, ref in lines if NAME.fullmatch(name)}
        needed = [name[1:] for name, _, _ in lines if name.startswith("-")]
        self.facts[entry.path]["refs"] = refs
        object_format = SHA256 if b"\n@object-format=sha256" in header else SHA1
        try:
            self._add_pack(entry, len(header) + 2, None, object_format)
        except UnresolvedDeltas as error:
            self.facts[entry.path]["commits"] = dict.fromkeys(refs.values(), needed)
            raise Damaged("it holds changes to files that only another repository has") from error

    def _add_pack(
        self, entry: Entry, start: int, index: Entry | None, object_format: ObjectFormat
    ) -> None:
        parent = cache_folder() if cache_folder().is_dir() else None
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        path, index_path = folder / "objects.pack", folder / "objects.idx"
        _put(entry, start, path)
        with path.open("rb") as file:
            count = int.from_bytes(file.read(12)[8:])
        if len(self._types) + count > MAX_OBJECTS:
            raise TooLarge(f"it has over {MAX_OBJECTS:,} objects")
        if index:
            _put(index, 0, index_path)
        else:
            with PackData(path, object_format) as data:
                data.create_index(str(index_path))
        pack = Pack(str(folder / "objects"), object_format=object_format)
        self.callback(pack.close)
        offsets = {bytes(name): offset for name, offset, _ in pack.index.iterentries()}
        if len(offsets) != count:
            raise Damaged("the index of a pack does not list all that it holds")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            types = _packed_types(mapped, offsets, object_format.oid_length)
        for raw, offset in offsets.items():
            name = raw.hex().encode()
            self._types[name], self._sources[name] = types[offset], (entry, pack)

    def versions(self) -> Iterator[tuple[str, bytes]]:
        """Each path and blob that any commit has, then a made-up path for each other blob."""
        tops, unnamed = [], set()
        for name, kind in self._types.items():
            facts = self.facts[self.file_of(name)]
            if kind == _BLOB:
                unnamed.add(name)
            elif kind != _TREE:
                header = self.content(name).partition(b"\n\n")[0]
                first = header.partition(b"\n")[0].partition(b" ")[2]
                if kind == _TAG:
                    facts["tags"][name.decode()] = first.decode()
                else:
                    facts["commits"][name.decode()] = [*map(bytes.decode, _PARENT.findall(header))]
                    tops.append(first)
        seen: defaultdict[str, set[tuple[bytes, int, bytes]]] = defaultdict(set)
        waiting = [("", top) for top in dict.fromkeys(tops) if self._types.get(top) == _TREE]
        while waiting:
            folder, tree = waiting.pop()
            entries = set(parse_tree(self.content(tree), 32 if len(tree) == 64 else 20))
            entries -= seen[folder]
            seen[folder] |= entries
            for part, _, name in entries:
                path = folder + part.decode(errors="surrogateescape")
                self._charge(1024 + len(path))
                if self._types.get(name) == _TREE:
                    waiting.append((f"{path}/", name))
                elif self._types.get(name) == _BLOB:
                    unnamed.discard(name)
                    yield path, name
        for name in sorted(unnamed - _EMPTY_FILES):
            self.facts[self.file_of(name)]["stray"].append(name.decode())
            yield name.decode(), name

    def messages(self) -> Iterator[tuple[str, bytes]]:
        """Each commit and tag, under a made-up path."""
        kinds = (_COMMIT, _TAG)
        return ((name.decode(), name) for name, kind in self._types.items() if kind in kinds)

    def file_of(self, name: bytes) -> str:
        return self._sources[name][0].path

    def content(self, name: bytes) -> bytes:
        entry, pack = self._sources[name]
        if pack is not None:
            content = pack.get_raw(ObjectID(name))[1]
        else:
            inflater, stored = zlib.decompressobj(), entry.read(entry.size)
            start = _old_header(stored)
            content = inflater.decompress(stored[start:], _MAX_SIZE)
            content = content if start else content.partition(b"\0")[2]
            if not inflater.eof:
                raise Damaged(f"the object {name.decode()} is cut short, or too large")
        self._charge(len(content))
        return content


def _old_header(stored: bytes) -> int:
    """Its length, or 0. Git once wrote loose objects with the header of a pack's entry."""
    is_zlib = stored[0] & 0x8F == 8 and int.from_bytes(stored[:2]) % 31 == 0
    if is_zlib or stored[0] >> 4 & 7 not in _TYPES.values():
        return 0
    return next((at + 1 for at, byte in enumerate(stored[:10]) if byte < 0x80), 0)


def _put(entry: Entry, start: int, path: Path) -> None:
    """Dulwich wants a pack and its index under one name."""
    with entry.open() as source:
        if isinstance(source, io.BufferedReader) and not start:
            path.symlink_to(Path(source.name).absolute())
            return
        source.read(start)
        with path.open("wb") as target:
            shutil.copyfileobj(source, target)


def _packed_types(data: mmap.mmap, offsets: Mapping[bytes, int], length: int) -> dict[int, int]:
    """From the entries' headers alone: dulwich would inflate every object, whatever its size."""
    types: dict[int, int] = {}
    for offset in sorted(offsets.values()):
        chain = []
        while offset not in types:
            chain.append(offset)
            if len(chain) > len(offsets):
                raise Damaged("a pack's deltas form a loop")
            header = io.BytesIO(data[offset : offset + 512])
            first = header.read(1)[0]
            kind, size = first >> 4 & 7, _number(header) << 4 if first & 0x80 else 0
            if kind == _NAME_DELTA:
                offset = offsets[header.read(length)]
            elif kind == _OFFSET_DELTA:
                distance = (byte := header.read(1)[0]) & 0x7F
                while byte & 0x80:
                    distance = (distance + 1) << 7 | (byte := header.read(1)[0]) & 0x7F
                offset -= distance
            elif kind in _TYPES.values():
                types[offset] = kind
            else:
                raise Damaged("a pack is damaged")
            if kind in (_NAME_DELTA, _OFFSET_DELTA):
                # A delta starts with the sizes of its base and of its result.
                sizes = io.BytesIO(zlib.decompressobj().decompress(header.read(), 20))
                size = max(size, _number(sizes), _number(sizes))
            if size > _MAX_SIZE:
                raise TooLarge(_OVERSIZED)
        types.update(dict.fromkeys(chain, types[offset]))
    return types


def _number(file: IO[bytes]) -> int:
    """Seven bits to a byte, lowest first."""
    number = 0
    for place, byte in enumerate(iter(partial(file.read, 1), b"")):
        number |= (byte[0] & 0x7F) << 7 * place
        if not byte[0] & 0x80:
            break
    return number
