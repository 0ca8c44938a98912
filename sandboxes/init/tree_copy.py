"""Copies a file or a folder through a pipe. The same code runs inside a sandbox and outside.

The stream has a line of JSON for each entry: its kind, its name, and its mode or a link's target.
The top's name is empty. A file's content follows in chunks, each after its length, up to an empty
one. No link beneath the top is followed on either side, so a workload that changes the tree
meanwhile cannot aim the copy elsewhere.
"""

import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

FILE, FOLDER, LINK = "file", "folder", "link"

_CHUNK = 1024 * 1024
_MAX_DEPTH, _MAX_NAME, _MAX_LINE = 64, 2048, 64 * 1024
_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


@dataclass(frozen=True, slots=True)
class Entry:
    kind: str
    parts: tuple[str, ...]
    mode: int = 0
    target: str = ""


def pack(path: str, stream: BinaryIO, check: Callable[[os.stat_result], None]) -> None:
    """Pipes, sockets and devices are left out. `check` raises for what may not be read."""

    def add(fd: int, parts: tuple[str, ...]) -> None:
        check(status := os.fstat(fd))
        if len(parts) > _MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
        if stat.S_ISREG(status.st_mode):
            announce(FILE, parts, stat.S_IMODE(status.st_mode))
            while chunk := os.read(fd, _CHUNK):
                stream.write(len(chunk).to_bytes(4) + chunk)
            stream.write(bytes(4))
        elif stat.S_ISDIR(status.st_mode):
            announce(FOLDER, parts, stat.S_IMODE(status.st_mode))
            for name in sorted(os.listdir(fd)):
                with suppress(FileNotFoundError):
                    add_child(fd, (*parts, name))

    def add_child(folder: int, parts: tuple[str, ...]) -> None:
        mode = os.lstat(parts[-1], dir_fd=folder).st_mode
        if stat.S_ISLNK(mode):
            announce(LINK, parts, os.readlink(parts[-1], dir_fd=folder))
        elif stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            with _opened(parts[-1], _READING | os.O_NOFOLLOW, folder) as fd:
                add(fd, parts)

    def announce(kind: str, parts: tuple[str, ...], more: int | str) -> None:
        stream.write(json.dumps([kind, "/".join(parts), more]).encode() + b"\n")

    with _opened(path, _READING, None) as top:
        add(top, ())


def entries(stream: BinaryIO) -> Iterator[tuple[Entry, Iterator[bytes]]]:
    """Each with its content. Raises `ValueError` for what `pack` would not have written."""
    while line := stream.readline(_MAX_LINE):
        match json.loads(line):
            case ["file" | "folder" as kind, str(name), int(mode)]:
                entry = Entry(kind, _parts_of(name), mode=mode & 0o7777)
            case ["link", str(name), str(target)] if name:
                entry = Entry(LINK, _parts_of(name), target=target)
            case _:
                raise ValueError("it holds an entry of no known kind")
        content = _chunks(stream) if entry.kind == FILE else iter(())
        yield entry, content
        for _ in content:
            pass


def place(path: str, entry: Entry, content: Iterator[bytes]) -> None:
    """Put an entry beneath `path`, in place of what is there. A folder that exists is kept."""
    if entry.kind == FOLDER and not entry.parts:
        os.makedirs(path, exist_ok=True)
        return
    top, parts = (path, entry.parts) if entry.parts else _split(path)
    with _folder(top, parts[:-1]) as folder:
        if entry.kind == FOLDER:
            _make_folder(parts[-1], entry.mode, folder)
            return
        remove(parts[-1], folder)
        if entry.kind == LINK:
            os.symlink(entry.target, parts[-1], dir_fd=folder)
            return
        fd = os.open(parts[-1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with open(fd, "wb") as file:
            file.writelines(content)
            os.fchmod(fd, entry.mode)


def remove(path: str, folder: int | None = None) -> None:
    try:
        os.unlink(path, dir_fd=folder)
    except IsADirectoryError:
        shutil.rmtree(path, dir_fd=folder)
    except (FileNotFoundError, NotADirectoryError):
        pass


def _parts_of(name: str) -> tuple[str, ...]:
    parts = tuple(name.split("/")) if name else ()
    if {"", ".", ".."} & set(parts) or len(parts) > _MAX_DEPTH:
        raise ValueError("it holds a name that leads elsewhere")
    if len(os.fsencode(name)) > _MAX_NAME:
        raise ValueError(f"it holds a path of over {_MAX_NAME} bytes")
    return parts


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    while (head := stream.read(4)) != bytes(4):
        size = int.from_bytes(head)
        if len(head) < 4 or size > _CHUNK or len(chunk := stream.read(size)) < size:
            raise ValueError("it ends in the middle of a file")
        yield chunk


def _split(path: str) -> tuple[str, tuple[str, ...]]:
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    return folder, (name,)


def _make_folder(name: str, mode: int, parent: int) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            return
    remove(name, parent)
    os.mkdir(name, 0o700, dir_fd=parent)
    with _opened(name, os.O_DIRECTORY | os.O_NOFOLLOW, parent) as fd:
        # Its content is still to come.
        os.fchmod(fd, mode | stat.S_IRWXU)


@contextmanager
def _folder(top: str, parts: tuple[str, ...]) -> Iterator[int]:
    fd = os.open(top, os.O_DIRECTORY)
    try:
        for name in parts:
            _make_folder(name, 0o755, fd)
            above, fd = fd, os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)


@contextmanager
def _opened(name: str, flags: int, folder: int | None) -> Iterator[int]:
    fd = os.open(name, flags, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)
