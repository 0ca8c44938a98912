"""Resolves a path as the kernel would, one name at a time, to show all that it passes."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from tightbox.system.syscalls import open_folder, suppress_errno

# A hostile chain of links can be 40 long, with 2,000 names in each.
_MAX_STEPS = 1024


def resolution_steps(
    path: str, read_link: Callable[[str], str | None] | None = None
) -> Iterator[str]:
    """Each place on the way, links included, by its real path. The last is where `path` leads.

    A place is looked at only after it is yielded, so the caller may change it. One that is missing
    is taken for a folder, which it may yet become. `read_link` stands in for the file system.
    """
    names, here = path.split("/")[::-1], ""
    for _ in range(_MAX_STEPS):
        if not names:
            yield here or "/"
            return
        name = names.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            yield (place := f"{here}/{name}")
            destination = (read_link or link_destination)(place)
            if destination is None:
                here = place
            else:
                here = "" if destination.startswith("/") else here
                names += destination.split("/")[::-1]
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)


def link_destination(path: str) -> str | None:
    """None if it is no link."""
    with suppress_errno(errno.EINVAL, errno.ENOENT, errno.ENOTDIR):
        return os.readlink(path)
    return None


def link_destination_in(layer: int, path: str) -> str | None:
    """None if the layer has no link at that very path."""
    parent, _, name = path.lstrip("/").rpartition("/")
    with suppress(OSError), open_folder(layer, parent) as folder:
        return os.readlink(name, dir_fd=folder)
    return None


def enclosing_mount(path: str, mounts: Iterable[str]) -> str | None:
    """The innermost of these that `path` lies beneath."""
    return max((each for each in mounts if path.startswith(f"{each}/")), key=len, default=None)


def is_within(path: str, *folders: str) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)
