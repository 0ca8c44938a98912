"""Walks a hostile tree of any depth, with one descriptor and through no link."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def descend(
    top: int, before_entering: Callable[[int, str], None] = lambda *_: None
) -> Iterator[tuple[int, str, os.stat_result]]:
    """All beneath `top`, each folder after its entries: the parent, the name and the status.

    The parent's descriptor lasts until the next is asked for. The way back up is `..`, so this
    raises if a folder is moved while the walk is inside it.
    """
    folder = os.open(".", _FOLDER, dir_fd=top)
    try:
        way = [("", os.fstat(folder), os.listdir(folder))]
        while way[-1][2] or len(way) > 1:
            if not way[-1][2]:
                name, status, _ = way.pop()
                folder = _step(folder, "..")
                if not os.path.samestat(os.fstat(folder), way[-1][1]):
                    raise OSError(errno.ESTALE, "a folder was moved", name)
                yield folder, name, status
                continue
            name = way[-1][2].pop()
            with suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=folder)
                if stat.S_ISDIR(status.st_mode):
                    before_entering(folder, name)
                    folder = _step(folder, name)
                    way.append((name, status, []))
                    way[-1][2].extend(os.listdir(folder))
                else:
                    yield folder, name, status
    finally:
        os.close(folder)


def _step(folder: int, name: str) -> int:
    following = os.open(name, _FOLDER, dir_fd=folder)
    os.close(folder)
    return following


def sizes_beneath(top: int) -> Iterator[int]:
    """The bytes on disk for each name. Holes take none, nor does a file's second name."""
    linked: set[int] = set()
    for _, _, status in descend(top):
        yield 0 if status.st_ino in linked else status.st_blocks * 512
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            linked.add(status.st_ino)


def remove_beneath(top: int) -> None:
    """Empty a folder that nobody else is changing, whatever the modes in it."""

    def open_up(parent: int, name: str) -> None:
        if not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent, effective_ids=True):
            os.chmod(name, stat.S_IRWXU, dir_fd=parent)

    for parent, name, status in descend(top, open_up):
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=parent)
