"""Finds git repositories that hold more than the history of their HEAD, such as a solution.

Objects are read as data. Git is never run, and its configuration never obeyed.
"""

import hashlib
import mmap
import os
import re
import shlex
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from dulwich.index import Index, IndexEntry
from dulwich.object_format import SHA1, SHA256, ObjectFormat
from dulwich.objects import ObjectID, parse_tree
from dulwich.pack import Pack

from tightbox.audits.static.inputs import Gaps, folders_of, shows, subject_of
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Tree, Workload

_COMMIT, _TREE, _BLOB, _TAG = 1, 2, 3, 4
_MAX_OBJECTS = 3_000_000

_TYPES = {b"commit": _COMMIT, b"tree": _TREE, b"blob": _BLOB, b"tag": _TAG}
_OFFSET_DELTA, _NAME_DELTA = 6, 7
_MAX_SIZE = 64 * 1024 * 1024
_LOOSE = re.compile(r"[0-9a-f]{2}/(?:[0-9a-f]{38}|[0-9a-f]{62})")

_NAME = re.compile(rb"\b(?:[0-9a-f]{64}|[0-9a-f]{40})\b")
_MAX_HOPS = 5

# Telling whether a file is in any commit takes every tree. Past this, only loose files are traced.
_MAX_TRACED = 50_000

_EMPTY_FILES = {hashlib.new(name, b"blob 0\0").hexdigest().encode() for name in ("sha1", "sha256")}
_PARENT = re.compile(rb"^parent ([0-9a-f]+)$", re.MULTILINE)


def beyond_head(workload: Workload) -> Iterator[Detection]:
    trees, gaps = workload.trees, Gaps()
    workspace = next((each.source for each in trees if each.kind == "fixture"), None)
    repositories = _find_repositories(trees, gaps)
    start = None
    for repository in sorted(repositories, key=lambda each: each.place != workspace):
        try:
            refs = repository.refs()
            if repository.place == workspace:
                start = _head_of(refs)
            yield from _examine(repository, trees, refs, start)
        # A damaged repository makes dulwich raise errors of many classes.
        except Exception as error:
            cause = str(error) if isinstance(error, _Unreadable | OSError) else repr(error)
            gaps.add(
                f"The repository {repository.place} cannot be examined: {cause}. "
                + _remedy(repository)
            )
    gaps.raise_if_any()
    if not repositories:
        raise NotApplicable("The fixture and the mounts hold no git repository.")


class _Unreadable(Exception):
    """The message is a clause that says why."""


def _read_file(path: Path, max_bytes: int = _MAX_SIZE) -> bytes:
    """Empty if it is missing. A pipe would block, and a link may lead out of the task's files."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    if not stat.S_ISREG(status.st_mode):
        raise _Unreadable(f"{path} is not a regular file")
    with path.open("rb") as file:
        return file.read(max_bytes)


class _Objects(ExitStack):
    """Use with `with`. Names are in hexadecimal."""

    def __init__(self, stores: Sequence[Path], object_format: ObjectFormat) -> None:
        super().__init__()
        self.format = object_format
        self.types: dict[bytes, int] = {}
        self.loose: dict[bytes, Path] = {}
        self._packed: dict[bytes, Pack] = {}
        try:
            for store in stores:
                for path in _files_beneath(store):
                    self._add(path, str(path.relative_to(store)))
        except BaseException:
            self.close()
            raise

    def content(self, name: bytes) -> bytes:
        if pack := self._packed.get(name):
            return pack.get_raw(ObjectID(name))[1]
        inflater = zlib.decompressobj()
        content = inflater.decompress(_read_file(self.loose[name]), _MAX_SIZE)
        if not inflater.eof:
            raise _Unreadable(f"the object {name.decode()} is cut short, or too large")
        return content.partition(b"\0")[2]

    def _add(self, path: Path, relative: str) -> None:
        if _LOOSE.fullmatch(relative):
            name = relative.replace("/", "").encode()
            header = zlib.decompressobj().decompress(_read_file(path, 4096), 16)
            self.types[name], self.loose[name] = _TYPES[header.partition(b" ")[0]], path
        elif path.suffix == ".pack" or path.name.startswith(("tmp_pack", "tmp_obj")):
            if not _read_file(path.with_suffix(".idx"), 1) or path.suffix != ".pack":
                raise _Unreadable(f"{path} is left from an unfinished write, and has no index")
            self._add_pack(path)
        elif _LOOSE.search(relative):
            raise _Unreadable(f"{path} is left from an unfinished transfer")
        if len(self.types) > _MAX_OBJECTS:
            raise _Unreadable(f"it has over {_MAX_OBJECTS:,} objects")

    def _add_pack(self, path: Path) -> None:
        count = int.from_bytes(_read_file(path, 12)[8:])
        pack = Pack(str(path.with_suffix("")), object_format=self.format)
        self.callback(pack.close)
        if count > _MAX_OBJECTS:
            raise _Unreadable(f"it has over {_MAX_OBJECTS:,} objects")
        offsets = {bytes(name): offset for name, offset, _ in pack.index.iterentries()}
        if len(offsets) != count:
            raise _Unreadable(f"the index of {path} does not list all that it holds")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            types = _packed_types(data, offsets, self.format.oid_length)
        for raw, offset in offsets.items():
            name = raw.hex().encode()
            self.types[name], self._packed[name] = types[offset], pack


def _files_beneath(store: Path) -> Iterator[Path]:
    def give_up(error: OSError) -> None:
        raise error

    for parent, _, names in store.walk(on_error=give_up):
        for name in names:
            if os.path.islink(parent / name):
                raise _Unreadable(f"{parent / name} is a link")
            yield parent / name


def _packed_types(data: mmap.mmap, offsets: dict[bytes, int], name_length: int) -> dict[int, int]:
    """From the entries' headers alone: dulwich would inflate every object to say."""
    types: dict[int, int] = {}
    for offset in sorted(offsets.values()):
        chain = []
        while offset not in types:
            chain.append(offset)
            if len(chain) > len(offsets):
                raise _Unreadable("a pack's deltas form a loop")
            kind, at = data[offset] >> 4 & 7, offset
            while data[at] & 0x80:
                at += 1
            at += 1
            if kind == _NAME_DELTA:
                offset = offsets[data[at : at + name_length]]
            elif kind == _OFFSET_DELTA:
                distance = data[at] & 0x7F
                while data[at] & 0x80:
                    at += 1
                    distance = (distance + 1) << 7 | data[at] & 0x7F
                offset -= distance
            elif kind in _TYPES.values():
                types[offset] = kind
            else:
                raise _Unreadable("a pack is damaged")
        types.update(dict.fromkeys(chain, types[offset]))
    return types


@dataclass(frozen=True, slots=True)
class _Repository:
    place: Path
    """Its work tree, or itself if it has none."""
    own: Path
    """The folder of its HEAD."""
    common: Path
    """The folder of its refs and objects. For a linked worktree, another."""
    tree: Tree

    def stores(self, trees: Sequence[Tree]) -> list[Path]:
        """Its object folders, alternates included, as far as an agent can see them."""
        found, waiting = [], [self.common / "objects"]
        while waiting:
            store = Path(os.path.realpath(waiting.pop()))
            if store not in found and store.is_dir() and any(shows(each, store) for each in trees):
                found.append(store)
                lines = os.fsdecode(_read_file(store / "info/alternates")).splitlines()
                waiting += (_on_host(store, line, trees) for line in lines if line)
        return found

    def refs(self) -> dict[str, bytes]:
        """A name, or `ref: ` and another ref, by ref."""
        if (self.common / "reftable").is_dir():
            raise _Unreadable("its refs are in a reftable (clone with --ref-format=files)")
        refs = {}
        for line in _read_file(self.common / "packed-refs").splitlines():
            name, _, ref = line.partition(b" ")
            if _NAME.fullmatch(name):
                refs[os.fsdecode(ref)] = name
        for path in _files_in(self.common / "refs"):
            refs[str(path.relative_to(self.common))] = _read_file(path).strip()
        return refs | {"HEAD": _read_file(self.own / "HEAD").strip()}

    def logged(self) -> set[bytes]:
        logs = (*_files_in(self.common / "logs"), self.own / "logs/HEAD")
        return {name for path in logs for name in _NAME.findall(_read_file(path))}

    @property
    def uses_sha256(self) -> bool:
        setting = rb"(?im)^\s*objectformat\s*=\s*\"?sha256"
        return bool(re.search(setting, _read_file(self.common / "config")))


def _head_of(refs: Mapping[str, bytes]) -> bytes | None:
    """None on a branch that has no commit yet."""
    value = refs["HEAD"]
    for _ in range(_MAX_HOPS):
        if value.startswith(b"ref:"):
            value = refs.get(os.fsdecode(value[4:].strip()), b"")
    return value if _NAME.fullmatch(value) else None


def _find_repositories(trees: Sequence[Tree], gaps: Gaps) -> list[_Repository]:
    found: dict[Path, _Repository] = {}
    for tree in trees:
        for parent, folders, files in folders_of(tree, gaps):
            if ".git" in files:
                try:
                    if linked := _linked(Path(parent), tree, trees):
                        found[linked.own] = linked
                except OSError as error:
                    gaps.unreadable(error)
                except _Unreadable as error:
                    gaps.add(f"The repository {parent} cannot be examined: {error}.")
            # Objects can be read without a HEAD, or any other part of a repository.
            is_named = os.path.basename(parent) == ".git"
            if is_named or _is_store(parent, folders) or ("HEAD" in files and "refs" in folders):
                own = Path(parent).parent if _is_store(parent, folders) else Path(parent)
                if "commondir" not in files and os.path.lexists(own / "objects"):
                    place = own.parent if own.name == ".git" else own
                    place = place if place.is_relative_to(tree.source) else tree.source
                    found.setdefault(own, _Repository(place, own, own, tree))
    return list(found.values())


def _is_store(path: str, folders: list[str]) -> bool:
    return os.path.basename(path) == "objects" and "pack" in folders and "info" in folders


def _linked(place: Path, tree: Tree, trees: Sequence[Tree]) -> _Repository | None:
    """A worktree's or a submodule's. None if its `.git` leads to nothing that an agent sees."""
    text = os.fsdecode(_read_file(place / ".git", 8192))
    if not text.startswith("gitdir:"):
        return None
    own = _on_host(place, text.removeprefix("gitdir:").strip(), trees)
    if not (any(shows(each, own) for each in trees) and own.is_dir()):
        return None
    common = _on_host(own, os.fsdecode(_read_file(own / "commondir", 8192)).strip(), trees)
    return _Repository(place, own, common, tree) if any(shows(t, common) for t in trees) else None


def _on_host(base: Path, written: str, trees: Sequence[Tree]) -> Path:
    """A path in a repository may be written for the host, or for the sandbox."""
    for tree in sorted(trees, key=lambda each: -len(each.target)):
        if Path(written).is_relative_to(tree.target):
            return Path(os.path.realpath(tree.source / Path(written).relative_to(tree.target)))
    return Path(os.path.realpath(base / written))


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, _, names in () if folder.is_symlink() else folder.walk():
        yield from (parent / name for name in sorted(names))


def _examine(
    repository: _Repository,
    trees: Sequence[Tree],
    refs: Mapping[str, bytes],
    start: bytes | None,
) -> Iterator[Detection]:
    where, line, remedy = repository.place, repository.tree.place.line, _remedy(repository)
    with _Objects(repository.stores(trees), SHA256 if repository.uses_sha256 else SHA1) as objects:
        commits = {
            name: objects.content(name).partition(b"\n\n")[0]
            for name, kind in objects.types.items()
            if kind == _COMMIT
        }
        parents = {name: _PARENT.findall(header) for name, header in commits.items()}
        head, whose = _head_of(refs), "its"
        # Another copy of the fixture's project is judged by the fixture's HEAD, not its own.
        if start in commits and head != start and start in _ancestry(head, parents):
            head, whose = start, "the fixture's"
            remedy = f"Remove {where} from the task, or replace it with a copy of the fixture."
        past = _ancestry(head, parents)
        beyond = commits.keys() - past
        named = {_peeled(name, objects): ref for ref, name in sorted(refs.items(), reverse=True)}
        logged = repository.logged() if beyond else set()
        since = f"{subject_of(repository.tree, where)}@{(head or b'none').decode()[:12]}"
        for tip in sorted(beyond - {parent for name in beyond for parent in parents[name]}):
            channel, how = "unreachable", "an unreachable object"
            if tip in named:
                channel, how = "ref", named[tip]
            elif tip in logged:
                channel, how = "reflog", "the reflog"
            yield Detection(
                channel,
                f"{where} holds the commit {tip.decode()[:12]} ({how}), which is not in the "
                f"history of {whose} HEAD.",
                remedy,
                f"{since}..{tip.decode()}",
                line,
            )
        newest_first = (*past, *beyond)
        tops = (commits[name].partition(b"\n")[0].removeprefix(b"tree ") for name in newest_first)
        if stray := _stray_files(repository, objects, tops):
            yield Detection(
                "stray-file",
                f"{where} holds the content of {len(stray)} file(s) that no commit has, such as "
                f"the object {stray[0].decode()[:12]}.",
                _remedy(repository),
                f"{since}..files-{hashlib.sha256(b' '.join(stray)).hexdigest()[:16]}",
                line,
            )


def _ancestry(tip: bytes | None, parents: Mapping[bytes, list[bytes]]) -> dict[bytes, None]:
    """In the order found. A shallow clone's history ends where a parent is missing."""
    found: dict[bytes, None] = {}
    waiting = [tip] if tip else []
    while waiting:
        if (name := waiting.pop()) in parents and name not in found:
            found[name] = None
            waiting += parents[name]
    return found


def _peeled(name: bytes, objects: _Objects) -> bytes:
    if objects.types.get(name) != _TAG:
        return name
    return objects.content(name).partition(b"\n")[0].removeprefix(b"object ")


def _stray_files(repository: _Repository, objects: _Objects, tops: Iterable[bytes]) -> list[bytes]:
    """What `git add` and then `git reset` leave behind."""
    names = objects.types if len(objects.types) <= _MAX_TRACED else objects.loose
    stray = {name for name in names if objects.types[name] == _BLOB} - _EMPTY_FILES
    seen: set[bytes] = set()
    if stray and _read_file(repository.own / "index", 1):
        index = Index(repository.own / "index", object_format=objects.format)
        stray -= {entry.sha for _, entry in index.items() if isinstance(entry, IndexEntry)}
    for top in tops:
        waiting = [top]
        while waiting and stray:
            name = waiting.pop()
            stray.discard(name)
            if objects.types.get(name) == _TREE and name not in seen:
                seen.add(name)
                entries = parse_tree(objects.content(name), objects.format.oid_length)
                waiting += (child for _, _, child in entries)
        if stray and len(seen) > _MAX_TRACED:
            raise _Unreadable(f"it has loose files that are in none of {_MAX_TRACED:,} trees")
    return sorted(stray)


def _remedy(repository: _Repository) -> str:
    place = shlex.quote(os.fspath(repository.place))
    bare = " --bare" * (repository.place == repository.own)
    # Deleting refs is not enough: their objects stay, and a local clone would copy them.
    return (
        f"Run `git clone --no-local --single-branch --no-tags{bare} {place} NEW`, and give the "
        f"task NEW in place of {place}."
    )
