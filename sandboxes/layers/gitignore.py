"""Works out which files `git add --all` would pass over, without running git.

The workspace's rules and its git index are hostile.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from tightbox.sandboxes.layers.layer import chunks_of
from tightbox.sandboxes.layers.overlay import MAX_PATH, Underlay, open_file, unless_vanished
from tightbox.system.layout import WORKSPACE

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


_MAX_SIZE = 128 * 1024 * 1024
_HEADER, _STATUS = 12, 40
# SHA-1 and SHA-256. The file does not say which, so both are tried.
_DIGEST_SIZES = (20, 32)
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF

_MAX_RULES = 1024 * 1024
_MAX_INDEX = 512 * 1024 * 1024
# Later versions compress their paths.
_PLAIN_INDEXES = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")


class IgnoreRules:
    """Says which of a workspace's paths stay out of its patch."""

    def __init__(self, workspace: int, fixture: Underlay, paths: Collection[str]) -> None:
        """`paths` are all that it will be asked about."""
        self._workspace = workspace
        self._rules: dict[str, GitIgnoreSpec] = {}
        self._folders: dict[str, bool] = {"": False}
        self._environments: dict[str, bool] = {"": False}
        self._staged = _tracked_among(paths, workspace)
        self._index = _read(fixture.open(f"{WORKSPACE}/.git/index"), _MAX_INDEX)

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
            for line in "\n".join(map(self._text, files)).replace("\r\n", "\n").split("\n"):
                # git passes over a pattern that it cannot read.
                with suppress(Exception):
                    patterns += GitIgnoreSpec.from_lines([line]).patterns
            self._rules[folder] = GitIgnoreSpec(patterns)
        return self._rules[folder]

    def _text(self, path: str) -> str:
        data = _read(open_file(self._workspace, path), _MAX_RULES)
        return data.decode("utf-8-sig", "surrogateescape")


def _tracked_among(paths: Collection[str], workspace: int) -> set[str]:
    wanted = {os.fsencode(path): path for path in paths}
    found: set[str] = set()
    for index in _indexes(workspace):
        for digest_size in _DIGEST_SIZES:
            with suppress(ValueError, struct.error):
                found |= {wanted[name] for name in _names(index, digest_size) if name in wanted}
    return found


def _indexes(workspace: int) -> Iterator[bytes]:
    """The index and, if it is split, the shared part that it names."""
    yield (index := _read(open_file(workspace, ".git/index"), _MAX_SIZE))
    start = index.rfind(b"link\0") + len(b"linkSIZE")
    for size in _DIGEST_SIZES:
        shared = f".git/sharedindex.{index[start : start + size].hex()}"
        yield _read(open_file(workspace, shared), _MAX_SIZE)


def _read(opening: AbstractContextManager[int], max_bytes: int) -> bytes:
    with unless_vanished(), opening as file:
        return b"".join(chunks_of(file, max_bytes))
    return b""


def _names(index: bytes, digest_size: int) -> Iterator[bytes]:
    signature, version, count = struct.unpack_from(">4sII", index)
    place, name = _HEADER, b""
    for _ in range(count if signature == b"DIRC" else 0):
        start = place + _STATUS + digest_size
        (flags,) = struct.unpack_from(">H", index, start)
        start += 4 if flags & _EXTENDED else 2
        kept = b""
        if version == 4:
            dropped, start = _number(index, start)
            kept = name[: len(name) - dropped]
        end = index.index(b"\0", start)
        name = kept + index[start:end]
        if min(len(name), _NAME_LENGTH) != flags & _NAME_LENGTH or len(name) > 2 * MAX_PATH:
            raise ValueError("not an entry")
        place = end + 1 if version == 4 else place + (end - place + 8) // 8 * 8
        yield name


def _number(index: bytes, place: int) -> tuple[int, int]:
    """Git's variable-length offset, and where it ends. No path needs a third byte."""
    first, second = index[place : place + 2]
    if first < 0x80:
        return first, place + 1
    return ((first & 0x7F) + 1) << 7 | second, place + 2
