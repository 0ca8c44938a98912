"""The task's workspace, copied into the cache.

A sandbox never stands on the user's own folder: edits there would show through mid-trial, and files
of another owner could not be changed.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from tightbox.sandboxes.cache import Entry, cached, give_tree, write_manifest
from tightbox.sandboxes.errors import SandboxError

FILES = "files"
DIGEST = "digest"
ORIGIN = "origin"
"""A file in a cache's entry, which names the host's folder that it is a copy of."""

# Raise this when what an entry holds changes, so that cached ones are rebuilt.
_LAYOUT = 3

_Listing = list[tuple[str, os.stat_result]]


def cached_fixture(source: Path, owner: tuple[int, int], left_out: Collection[Path]) -> Entry:
    """The copy is in the entry's `FILES` folder, and the digest of its content in `DIGEST`."""
    try:
        listing = list_files(source, left_out)
        key = version_of(source, owner, listing)
        return cached("fixtures", key, lambda entry: copy_fixture(source, listing, entry, owner))
    except OSError as error:
        raise SandboxError(
            f"The folder {source} could not be copied: {error.strerror}: {error.filename}"
        ) from error


def list_files(source: Path, left_out: Collection[Path] = ()) -> _Listing:
    if not source.is_dir():
        return [("", source.stat())]
    return list(_list(str(source), "", {str(path) for path in left_out}))


def _list(root: str, folder: str, left_out: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in sorted(os.listdir(os.path.join(root, folder))):
        relative = os.path.join(folder, name)
        if (path := os.path.join(root, relative)) in left_out:
            continue
        status = os.lstat(path)
        # Sockets, devices and pipes lead to the host, and are no part of a fixture.
        if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            yield relative, status
        if stat.S_ISDIR(status.st_mode):
            yield from _list(root, relative, left_out)


def version_of(source: Path, owner: object, listing: _Listing) -> str:
    """Changes with any edit, without reading the files: no program can set a change time."""
    digest = hashlib.sha256(ascii((_LAYOUT, str(source), owner)).encode())
    for relative, status in listing:
        # A folder's times move when something that is left out appears in it.
        is_folder = stat.S_ISDIR(status.st_mode)
        version = () if is_folder else (status.st_ino, status.st_size, status.st_ctime_ns)
        digest.update(ascii((relative, status.st_mode, version)).encode())
    return digest.hexdigest()[:32]


def copy_fixture(source: Path, listing: _Listing, entry: Path, owner: tuple[int, int]) -> None:
    (copy := entry / FILES).mkdir()
    (entry / ORIGIN).write_bytes(os.fsencode(source))
    for relative, status in listing:
        if stat.S_ISDIR(status.st_mode):
            (copy / relative).mkdir()
        else:
            shutil.copyfile(source / relative, copy / relative, follow_symlinks=False)
    (entry / DIGEST).write_text(_content_digest(copy, listing))
    # Deepest first: filling a folder would move its time, and a read-only one takes no files.
    for relative, status in reversed(listing):
        times = status.st_atime_ns, status.st_mtime_ns
        os.utime(copy / relative, ns=times, follow_symlinks=False)
        if not stat.S_ISLNK(status.st_mode):
            (copy / relative).chmod(status.st_mode & 0o777)
    give_tree(copy, owner)
    write_manifest(entry, FILES)


def _content_digest(copy: Path, listing: _Listing) -> str:
    digest = hashlib.sha256()
    for relative, status in listing:
        content = os.readlink(copy / relative) if stat.S_ISLNK(status.st_mode) else ""
        if stat.S_ISREG(status.st_mode):
            with open(copy / relative, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(ascii((relative, status.st_mode, content)).encode())
    return digest.hexdigest()
