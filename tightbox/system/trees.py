"""Walks a folder, and digests what it holds. No link beneath the folder is followed.

Certificates, snapshots and batches store these digests, so no encoding here may change.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

type Listing = list[tuple[str, os.stat_result]]
"""Paths from a folder, each with its status."""

# Raise this when what a cached copy of a folder holds changes, so that each is rebuilt.
_CACHE_LAYOUT = 3


class FileReplaced(OSError):
    """A regular file became something else before it was opened."""


def walk(
    root: str,
    is_left_out: Callable[[str], bool],
    on_denied: Callable[[str, PermissionError], None] | None = None,
) -> Iterator[tuple[str, os.stat_result]]:
    """The root, named "", then all beneath it: in order of name, each folder before its entries.

    `is_left_out` is asked about each whole path. `on_denied` takes the name of an entry that
    cannot be examined or listed, which is then passed over. Without it the error is raised.
    """
    waiting = [("", root)]
    while waiting:
        name, path = waiting.pop()
        try:
            status = os.lstat(path)
            children = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
        except PermissionError as error:
            if on_denied is None:
                raise
            on_denied(name, error)
            continue
        yield name, status
        for child in sorted(children, reverse=True):
            if not is_left_out(inner := os.path.join(path, child)):
                waiting.append((os.path.join(name, child), inner))


def list_files(source: Path, left_out: Collection[Path] = ()) -> Listing:
    """The files, links and folders beneath `source`, or `source` alone if it is no folder."""
    if not source.is_dir():
        return [("", source.stat())]
    hidden = {str(path) for path in left_out}
    # Sockets, devices and pipes lead to the host, and are no part of a copy.
    kinds = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
    # With the slash, `source` itself may be a link.
    found = walk(os.path.join(source, ""), hidden.__contains__)
    return [(name, each) for name, each in found if name and stat.S_IFMT(each.st_mode) in kinds]


def version_of(source: Path, inputs: object, listing: Listing) -> str:
    """Changes with any edit, without reading the files: no program can set a change time."""
    digest = hashlib.sha256(ascii((_CACHE_LAYOUT, str(source), inputs)).encode())
    for name, status in listing:
        # A folder's times move when something that is left out appears in it.
        is_folder = stat.S_ISDIR(status.st_mode)
        version = () if is_folder else (status.st_ino, status.st_size, status.st_ctime_ns)
        digest.update(ascii((name, status.st_mode, version)).encode())
    return digest.hexdigest()[:32]


def content_digest(folder: Path, listing: Listing, mode_bits: int = ~0) -> str:
    """The digest of each entry's name, content and the given bits of its mode."""
    paths = (str(folder / name if name else folder.resolve()) for name, _ in listing)
    return digest_of_contents(
        (name, status.st_mode & mode_bits, content_of(path, status.st_mode))
        for path, (name, status) in zip(paths, listing, strict=True)
    )


def digest_of_contents(entries: Iterable[tuple[str, int, str]]) -> str:
    """Each is a name, a mode, and what `content_of` gives."""
    digest = hashlib.sha256()
    for each in entries:
        digest.update(ascii(each).encode())
    return digest.hexdigest()


def content_of(path: str, mode: int) -> str:
    """A file's SHA-256, a link's destination, or "" for anything else."""
    if not stat.S_ISREG(mode):
        return os.readlink(path) if stat.S_ISLNK(mode) else ""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise FileReplaced(0, "it changed while it was read", path)
        return hashlib.file_digest(file, "sha256").hexdigest()
