"""Digests a folder for a certificate, with enough of a listing to name what changed.

Names, kinds, bytes and the bits that make a file run count. Times, owners and the caller's umask do
not, so two checkouts agree.
"""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from os.path import basename
from pathlib import Path
from typing import TypedDict

from tightbox.sandboxes.errors import SandboxError
from tightbox.system.trees import FileReplaced, content_of, walk

MAX_LISTED = 2000

_MAX_ENTRIES = 1_000_000
_MAX_GROUPING_DEPTH = 8
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_HARMLESS = Path("/dev/shm")
_RUNNING_BITS = stat.S_IXUSR | stat.S_ISUID


class Tree(TypedDict):
    """A folder as a certificate records it."""

    sha256: str
    depth: int | None
    """If set, each name in `files` stands for everything beneath it too."""
    files: dict[str, str]


def read_tree(root: Path, left_out: Collection[str] = ()) -> dict[str, str]:
    """A digest for each entry, by its path from `root`. No link is followed."""
    for folder in _KERNEL_FOLDERS if not root.is_relative_to(_HARMLESS) else ():
        # Reading some of these files blocks, or takes what another reader waits for.
        if root.is_relative_to(folder) or folder.is_relative_to(root):
            raise SandboxError(f"{root} shows the host's {folder}, which has no fixed content.")
    top, entries = os.path.normpath(root), {}

    def add(name: str, essence: object) -> None:
        entries[name or "."] = hashlib.sha256(ascii(essence).encode()).hexdigest()
        if len(entries) > _MAX_ENTRIES:
            raise SandboxError(f"{root} holds over {_MAX_ENTRIES} files, too many to certify.")

    def add_unreadable(name: str, error: PermissionError) -> None:
        # A folder that can be entered but not listed still serves names that are known.
        if os.path.isdir(path := Path(top, name)) and os.access(path, os.X_OK):
            raise error
        add(name, "unreadable")

    try:
        for name, status in walk(top, lambda path: basename(path) in left_out, add_unreadable):
            try:
                add(name, _essence(os.path.normpath(f"{top}/{name}"), status))
            except PermissionError as error:
                add_unreadable(name, error)
    except FileReplaced as error:
        raise SandboxError(f"{error.filename} changed while it was read.") from None
    except OSError as error:
        raise SandboxError(f"{error.filename or root} cannot be read: {error.strerror}.") from error
    return entries


def summarise(entries: Mapping[str, str]) -> Tree:
    """Lists the entries as deeply as `MAX_LISTED` names allow."""
    for depth in (None, *range(_MAX_GROUPING_DEPTH, -1, -1)):
        if len(files := grouped(entries, depth)) <= MAX_LISTED:
            break
    return {"sha256": digest_of_tree(entries), "depth": depth, "files": files}


def digest_of_tree(entries: Mapping[str, str]) -> str:
    return hashlib.sha256(ascii(sorted(entries.items())).encode()).hexdigest()


def grouped(entries: Mapping[str, str], depth: int | None) -> dict[str, str]:
    """Short digests. They only name a change that the whole digest has shown."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, digest in entries.items():
        groups["/".join(name.split("/")[:depth]) or "."][name] = digest
    return {name: digest_of_tree(group)[:16] for name, group in sorted(groups.items())}


def _essence(path: str, status: os.stat_result) -> object:
    kind = stat.S_IFMT(status.st_mode)
    if kind == stat.S_IFLNK:
        return kind, os.readlink(path)
    if kind != stat.S_IFREG:
        return kind
    version = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    return kind, status.st_mode & _RUNNING_BITS, _content(path, version)


@lru_cache(maxsize=65536)
def _content(path: str, version: object) -> str:
    """Read once for all of a program's trials. No edit leaves a file's change time as it was."""
    return content_of(path, stat.S_IFREG)
