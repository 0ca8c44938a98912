"""The file helper's jobs that copy artifacts, or the edits for a patch, out of a workspace.

They copy into the memory file that is the handle `bundle`, so that nothing reaches a disk before
the caller has scanned it. Each file there is named by its offset and size.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Required, TypedDict

from tightbox.netpolicy.artifacts import ArtifactPatterns
from tightbox.sandboxes.layers import layer, overlay
from tightbox.sandboxes.layers.diff import Inventory, LayerContext
from tightbox.sandboxes.layers.helper import FileJob
from tightbox.sandboxes.layers.layer import FILE, FOLDER, LINK, Item, chunks_of
from tightbox.sandboxes.layers.overlay import MAX_PATH, Underlay, is_out_of_reach
from tightbox.system.syscalls import open_beneath

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

TOO_LARGE = "over-limit"
_MAX_ARTIFACTS = 10_000

# Of git's index, and its ignore files.
_MAX_SIZE = 128 * 1024 * 1024
_HEADER, _STATUS = 12, 40
# SHA-1 and SHA-256. The file does not say which, so both are tried.
_DIGEST_SIZES = (20, 32)
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF

_MAX_RULES = 1024 * 1024
_MAX_INDEX = 512 * 1024 * 1024
# Later versions compress their paths.
_PLAIN_INDEXES = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")


class _Version(TypedDict):
    mode: int
    at: Sequence[int]


class Exported(TypedDict, total=False):
    """A file, or the `reason` why it is left out. `at` is an offset and a size in the bundle."""

    path: Required[str]
    reason: str
    at: Sequence[int]
    before: _Version | None
    after: _Version | None


class _Bundle:
    def __init__(self, fd: int, room: int) -> None:
        self._file = open(fd, "wb", buffering=0)  # noqa: SIM115  (ends with the helper)
        self.room = room

    def add(self, chunks: Iterator[bytes] | list[bytes]) -> tuple[int, int]:
        start = self._file.tell()
        self._file.writelines(chunks)
        self.room -= (size := self._file.tell() - start)
        return start, size


@dataclass(frozen=True)
class Export(FileJob[list[Exported]]):
    workspace: str
    own_files: frozenset[str]
    """tightbox's, which never leave. They lie in a workspace that holds the home folder, say."""
    max_bytes: int

    def open_workspace(self, handles: Mapping[str, int]) -> int | None:
        """None if the workload has removed it, or put something else in its place."""
        with overlay.unless_vanished():
            return open_beneath(handles["root"], self.workspace[1:], os.O_PATH | os.O_DIRECTORY)
        return None


@dataclass(frozen=True)
class ExportArtifacts(Export):
    """Each workspace file that the task's `artifacts` name, or why it is left out."""

    patterns: tuple[str, ...]

    def run(self, handles: Mapping[str, int]) -> list[Exported]:
        if (workspace := self.open_workspace(handles)) is None:
            return []
        bundle = _Bundle(handles["bundle"], self.max_bytes)
        matches = _listed(workspace, ArtifactPatterns(self.patterns))
        listed = (each for each in matches if f"{self.workspace}/{each[0]}" not in self.own_files)
        # Smallest first, so that one huge file does not keep the others in.
        by_size = sorted(listed, key=lambda found: (found[1].size, found[0]))
        exported: list[Exported] = []
        for number, (path, item) in enumerate(by_size):
            if is_out_of_reach(path):
                exported.append({"path": path, "reason": "path-too-long"})
            elif item.kind != FILE:
                exported.append({"path": path, "reason": "not-a-file"})
            elif item.size > bundle.room or number >= _MAX_ARTIFACTS:
                exported.append({"path": path, "reason": TOO_LARGE})
            else:
                with overlay.open_file(workspace, path) as file:
                    exported.append({"path": path, "at": bundle.add(chunks_of(file, item.size))})
        return sorted(exported, key=lambda each: each["path"])


def _listed(workspace: int, patterns: ArtifactPatterns) -> Iterator[tuple[str, Item]]:
    waiting = [""]
    while waiting:
        parent = waiting.pop()
        folder = open_beneath(workspace, parent, os.O_RDONLY | os.O_DIRECTORY)
        for name in os.listdir(folder):
            path, item = parent + name, layer.item_of(folder, name, 0)
            if item.kind != FOLDER:
                if patterns.matches(path):
                    yield path, item
            elif patterns.may_hold(path):
                if is_out_of_reach(path):
                    yield path, item
                else:
                    waiting.append(f"{path}/")
        os.close(folder)


@dataclass(frozen=True)
class ExportEdits(Export):
    """Each workspace file that the agent changed: as the task gave it, and as it is now."""

    layers: LayerContext
    excluded: tuple[str, ...] = ()  # Patterns, as in git's core.excludesFile.

    def run(self, handles: Mapping[str, int]) -> list[Exported]:
        inventory = self.layers.inventory(handles, top := self.workspace)
        fixture = inventory.underlay(*self.layers.lowers.keys() - {"setup", "snapshot"})
        bundle = _Bundle(handles["bundle"], self.max_bytes)
        changed = {change["path"] for change in inventory.changes()} - self.own_files
        paths = {path for path in changed if path.startswith(f"{top}/")}
        asked = [path.removeprefix(f"{top}/") for path in paths]
        index = _read(fixture.open(f"{top}/.git/index"), _MAX_INDEX)
        rules = _IgnoreRules(self.open_workspace(handles), index, asked, self.excluded)
        exported: list[Exported] = []
        for path in sorted(paths | set(inventory.skipped)):
            relative = path.removeprefix(f"{top}/")
            before, after = map(_if_git_holds, (fixture.item(path), inventory.layer.get(path)))
            if rules.leave_out(relative, is_in_fixture=before is not None):
                continue
            if is_out_of_reach(path):
                exported.append({"path": relative, "reason": "path-too-long"})
            elif sum(item.size for item in (before, after) if item) > bundle.room:
                exported.append({"path": relative, "reason": TOO_LARGE})
            elif before or after:
                with overlay.unless_vanished():
                    old = _version(bundle, fixture, path, before) if before else None
                    new = _version(bundle, inventory, path, after) if after else None
                    exported.append({"path": relative, "before": old, "after": new})
        return exported


@dataclass(frozen=True)
class ExportChanges(Export):
    """The files that the agent changed anywhere, smallest first, as far as there is room."""

    layers: LayerContext

    def run(self, handles: Mapping[str, int]) -> list[Exported]:
        inventory, bundle = (
            self.layers.inventory(handles),
            _Bundle(handles["bundle"], self.max_bytes),
        )
        exported: list[Exported] = []
        for path, item in sorted(inventory.layer.items(), key=lambda each: each[1].size):
            is_changed = item.change and path not in self.own_files and _if_git_holds(item)
            if is_changed and item.size <= bundle.room:
                exported.append({"path": path, "after": _version(bundle, inventory, path, item)})
        return exported


def _if_git_holds(item: Item | None) -> Item | None:
    return item if item and item.kind in (FILE, LINK) else None


def _version(bundle: _Bundle, source: Underlay | Inventory, path: str, item: Item) -> _Version:
    if item.kind == LINK:
        return {"mode": 0o120000, "at": bundle.add([os.fsencode(item.content)])}
    with source.open(path) as file:
        mode = 0o100755 if item.mode & 0o100 else 0o100644
        return {"mode": mode, "at": bundle.add(chunks_of(file, item.size))}


class _IgnoreRules:
    """Says which paths `git add --all` would pass over, without running git.

    The workspace's rules and its git index are hostile.
    """

    def __init__(
        self, workspace: int | None, index: bytes, paths: Collection[str], excluded: Collection[str]
    ) -> None:
        """`index` is the one that the task gave. `paths` are all that it will be asked about."""
        self._workspace, self._excluded = workspace, excluded
        self._rules: dict[str, GitIgnoreSpec] = {}
        self._folders: dict[str, bool] = {"": False}
        self._environments: dict[str, bool] = {"": False}
        self._staged = set() if workspace is None else _tracked_among(paths, workspace)
        self._index = index

    def leave_out(self, path: str, *, is_in_fixture: bool) -> bool:
        if ".git" in path.split("/"):
            return True
        if is_in_fixture and self._may_be_tracked(path):
            return False
        # Staged or not: before Python 3.13 a virtual environment does not ignore itself.
        if self._is_in_environment(path):
            return True
        return path not in self._staged and self._is_ignored(path, path)

    def _is_in_environment(self, path: str) -> bool:
        folder = path.rpartition("/")[0]
        if folder not in self._environments:
            is_one = bool(self._text(f"{folder}/pyvenv.cfg"))
            self._environments[folder] = is_one or self._is_in_environment(folder)
        return self._environments[folder]

    def _may_be_tracked(self, path: str) -> bool:
        return (
            not self._index.startswith(_PLAIN_INDEXES) or os.fsencode(path) + b"\0" in self._index
        )

    def _is_ignored(self, path: str, spelt: str) -> bool:
        folder = path.rpartition("/")[0]
        if folder not in self._folders:
            self._folders[folder] = self._is_ignored(folder, f"{folder}/")
        if self._folders[folder]:
            return True
        while True:
            relative = spelt.removeprefix(f"{folder}/") if folder else spelt
            verdict = self._rules_in(folder).check_file(relative).include
            if verdict is not None or not folder:
                return bool(verdict)
            folder = folder.rpartition("/")[0]

    def _rules_in(self, folder: str) -> GitIgnoreSpec:
        # Here, so that the fork server, and with it every PID 1, does without.
        from pathspec import GitIgnoreSpec

        if folder not in self._rules:
            files = [f"{folder}/.gitignore"] if folder else [".git/info/exclude", ".gitignore"]
            patterns: list[Any] = []
            texts = [*(() if folder else self._excluded), *map(self._text, files)]
            for line in "\n".join(texts).replace("\r\n", "\n").split("\n"):
                # git passes over a pattern that it cannot read.
                with suppress(Exception):
                    patterns += GitIgnoreSpec.from_lines([line]).patterns
            self._rules[folder] = GitIgnoreSpec(patterns)
        return self._rules[folder]

    def _text(self, path: str) -> str:
        if self._workspace is None:
            return ""
        data = _read(overlay.open_file(self._workspace, path), _MAX_RULES)
        return data.decode("utf-8-sig", "surrogateescape")


def _tracked_among(paths: Collection[str], workspace: int) -> set[str]:
    wanted = {os.fsencode(path): path for path in paths}
    found: set[str] = set()
    for index in _indexes(workspace):
        for digest_size in _DIGEST_SIZES:
            with suppress(ValueError, struct.error):
                found |= {wanted[name] for name in _paths_in(index, digest_size) if name in wanted}
    return found


def _indexes(workspace: int) -> Iterator[bytes]:
    """The index and, if it is split, the shared part that it names."""
    yield (index := _read(overlay.open_file(workspace, ".git/index"), _MAX_SIZE))
    start = index.rfind(b"link\0") + len(b"linkSIZE")
    for size in _DIGEST_SIZES:
        shared = f".git/sharedindex.{index[start : start + size].hex()}"
        yield _read(overlay.open_file(workspace, shared), _MAX_SIZE)


def _read(opening: AbstractContextManager[int], max_bytes: int) -> bytes:
    with overlay.unless_vanished(), opening as file:
        return b"".join(chunks_of(file, max_bytes))
    return b""


def _paths_in(index: bytes, digest_size: int) -> Iterator[bytes]:
    signature, version, count = struct.unpack_from(">4sII", index)
    place, name = _HEADER, b""
    for _ in range(count if signature == b"DIRC" else 0):
        start = place + _STATUS + digest_size
        (flags,) = struct.unpack_from(">H", index, start)
        start += 4 if flags & _EXTENDED else 2
        kept = b""
        if version == 4:
            dropped, start = _index_number(index, start)
            kept = name[: len(name) - dropped]
        end = index.index(b"\0", start)
        name = kept + index[start:end]
        if min(len(name), _NAME_LENGTH) != flags & _NAME_LENGTH or len(name) > 2 * MAX_PATH:
            raise ValueError("not an entry")
        place = end + 1 if version == 4 else place + (end - place + 8) // 8 * 8
        yield name


def _index_number(index: bytes, place: int) -> tuple[int, int]:
    """Git's variable-length offset, and where it ends. No path needs a third byte."""
    first, second = index[place : place + 2]
    if first < 0x80:
        return first, place + 1
    return ((first & 0x7F) + 1) << 7 | second, place + 2
