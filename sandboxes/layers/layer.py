"""Defines a layer, and writes one into a folder of ours.

A layer is what differs from the baseline, by absolute path inside, parents before children. Its
names are hostile: no link is followed, and nothing is written set-id.
"""

import errno
import hashlib
import json
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from tightbox.system.syscalls import closing_fd, open_folder, suppress_errno

FILE, FOLDER, LINK, PIPE, GONE = "file", "folder", "link", "pipe", "gone"
LISTING = "files.jsonl"

_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK, stat.S_IFIFO: PIPE}
CHUNK = 1024 * 1024
_OVERFLOW_ID = 65534
_SET_ID = stat.S_ISUID | stat.S_ISGID
ZEROS = bytes(CHUNK)


class Item(NamedTuple):
    """One path of a layer."""

    kind: str
    mode: int = 0
    user: int = 0
    group: int = 0
    size: int = 0
    content: str = ""
    """A file's SHA-256, or empty if it was not read; a link's destination."""
    time: int = 0
    is_shared: bool = False
    """Whether the file has other names."""
    change: str = ""
    """Empty for a file that was only touched, or a folder that only holds changes."""

    @property
    def essence(self) -> tuple[object, ...]:
        """What must differ for a path to count as changed."""
        return self[:6]


Layer = dict[str, Item]


def item_of(folder: int, name: str, id_offset: int) -> Item:
    """Without a file's digest. A whiteout, like a socket, is nothing that can be kept."""
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return Item(GONE)
    user, group = (
        number - id_offset if number >= id_offset else _OVERFLOW_ID
        for number in (status.st_uid, status.st_gid)
    )
    return Item(
        kind,
        stat.S_IMODE(status.st_mode),
        user,
        group,
        status.st_size if kind == FILE else 0,
        os.readlink(name, dir_fd=folder) if kind == LINK else "",
        status.st_mtime_ns,
        kind == FILE and status.st_nlink > 1,
    )


def parent_of(path: str) -> str:
    """The root is the empty text."""
    return path.rpartition("/")[0]


def inside_path(name: str) -> str:
    """An archive's name as a layer's path. `..` stops at the root, as it would inside."""
    return posixpath.normpath("/" + name.lstrip("/")).rstrip("/")


def with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = parent_of(path)
    return found


def chunks_of(file: int, size: int) -> Iterator[bytes]:
    """No more than `size` bytes, however the file grows."""
    place = 0
    while place < size and (chunk := os.pread(file, min(CHUNK, size - place), place)):
        place += len(chunk)
        yield chunk


def digest_of(file: int, size: int) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(file, size):
        digest.update(chunk)
    return digest.hexdigest()


def write_listing(path: Path, layer: Layer) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps([name, *item]) + "\n" for name, item in layer.items())


def read_listing(path: Path) -> Layer:
    with path.open() as file:
        return {name: Item(*fields) for name, *fields in map(json.loads, file)}


type Opener = Callable[[str], AbstractContextManager[int]]


class TreeWriter:
    """Use with `with`. Folders get their modes at the end, since a read-only one takes no files."""

    def __init__(self, top: Path, id_offset: int | None) -> None:
        """With no `id_offset`, everything stays the writer's own."""
        top.mkdir()
        self._top = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
        self._id_offset = id_offset
        self._folders: Layer = {"": Item(FOLDER, 0o755)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with closing_fd(self._top):
            for path in sorted(self._folders, reverse=True) if failure is None else ():
                with self._place(path) as (folder, name):
                    self._set_attributes(folder, name, self._folders[path])

    def add(self, path: str, item: Item, content: Iterable[bytes] = ()) -> str:
        """Returns a file's digest, as it was written."""
        digest = ""
        with self._place(path) as (folder, name):
            if item.kind == FOLDER:
                if path not in self._folders:
                    os.mkdir(name, 0o700, dir_fd=folder)
                self._folders[path] = item
            elif item.kind == GONE:
                os.mknod(name, stat.S_IFCHR, 0, dir_fd=folder)
            elif item.kind == LINK:
                os.symlink(item.content, name, dir_fd=folder)
            elif item.kind == PIPE:
                os.mkfifo(name, dir_fd=folder)
            else:
                digest = write_file(folder, name, content)
            if item.kind not in (FOLDER, GONE):
                self._set_attributes(folder, name, item)
        return digest

    def add_name(self, path: str, original: str) -> None:
        with self._place(original) as (source, old), self._place(path) as (folder, name):
            os.link(old, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)

    def remove(self, path: str) -> None:
        with self._place(path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    @contextmanager
    def _place(self, path: str) -> Iterator[tuple[int, str]]:
        parent, _, name = path.rpartition("/")
        if parent not in self._folders:
            self.add(parent, Item(FOLDER, 0o755))
        with open_folder(self._top, parent.lstrip("/")) as folder:
            yield folder, name or "."

    def _set_attributes(self, folder: int, name: str, item: Item) -> None:
        if self._id_offset is not None:
            owner = item.user + self._id_offset, item.group + self._id_offset
            # The host may no longer grant that id.
            with suppress_errno(errno.EINVAL):
                os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
        if item.kind != LINK:
            mode = item.mode if item.kind == FOLDER else item.mode & ~_SET_ID
            os.chmod(name, mode, dir_fd=folder)
        os.utime(name, ns=(item.time, item.time), dir_fd=folder, follow_symlinks=False)


def write_file(folder: int | None, name: str, content: Iterable[bytes]) -> str:
    """Make a new file, with holes for long runs of zeros. Returns its digest."""
    digest = hashlib.sha256()
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with open(fd, "wb") as file:
        for chunk in content:
            digest.update(chunk)
            if chunk == ZEROS:
                file.seek(len(chunk), os.SEEK_CUR)
            else:
                file.write(chunk)
        file.truncate()
    return digest.hexdigest()


def open_to_owner(layer: Layer) -> Layer:
    """For a copy that an ordinary user must read back. The true modes stay in its listing."""
    return {
        path: item._replace(mode=item.mode | (0o700 if item.kind == FOLDER else 0o400))
        for path, item in layer.items()
    }


def write_layer(top: Path, layer: Layer, id_offset: int | None, open_file: Opener) -> None:
    first_names: dict[Item, str] = {}
    with TreeWriter(top, id_offset) as writer:
        for path, item in layer.items():
            if item.kind != FILE:
                writer.add(path, item)
            elif item.is_shared and first_names.setdefault(item._replace(change=""), path) != path:
                writer.add_name(path, first_names[item._replace(change="")])
            else:
                with open_file(path) as file:
                    if writer.add(path, item, chunks_of(file, item.size)) != item.content:
                        raise OSError(errno.EIO, "the content is not what was recorded", path)
