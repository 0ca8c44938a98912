"""Finds where a sandbox's workspace is, and refuses a place that cannot be one."""

import errno
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.copies import BASE
from tightbox.sandboxes.baseline.host_system import borrowed_folders
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FOLDER, LINK, Item, item_of, with_parents
from tightbox.system.layout import GRADERS_OWN, KERNEL_FOLDERS, WORKSPACE
from tightbox.system.paths import is_within, resolution_steps
from tightbox.system.syscalls import suppress_errno

PLACE = "workspace.json"
"""In an image's entry in the cache, which is therefore for one `known_workdir`."""


class Place(NamedTuple):
    """What an operating system has where the workspace is to be."""

    path: str
    """Reached through no link."""
    is_blocked: bool
    """Whether a file, or a loop of links, is in the way."""
    has_files: bool


def find_place(
    stated: str | None,
    of_image: str,
    item_at: Callable[[str], Item | None],
    has_files: Callable[[str], bool],
) -> Place:
    """The two functions describe the system, by real paths."""
    if not (path := real_path(stated or of_image, item_at)):
        return Place(stated or of_image, True, False)
    if path == "/" and not stated:
        return find_place(WORKSPACE, "", item_at, has_files)
    is_blocked = any(item.kind != FOLDER for item in map(item_at, with_parents([path])) if item)
    return Place(path, is_blocked, not is_blocked and has_files(path))


def real_path(path: str, item_at: Callable[[str], Item | None]) -> str | None:
    """None if its links form a loop."""

    def destination(place: str) -> str | None:
        return item.content if (item := item_at(place)) and item.kind == LINK else None

    with suppress_errno(errno.ELOOP):
        return [*resolution_steps(path, destination)][-1]
    return None


def write_place(entry: Path, place: Place) -> None:
    (entry / PLACE).write_text(json.dumps(place))


def workspace_of(task: Task, system: Path) -> str:
    """`system` is the operating system's entry in the cache."""
    config = task.sandbox
    if config.has_image:
        place = Place(*json.loads((system / PLACE).read_text()))
    elif config.workdir in (None, WORKSPACE):
        return WORKSPACE
    else:
        place = _in_own_files(task, system / BASE)
    if problem := _problem_with(task, place):
        raise SandboxError(f"{task.path}: the workspace cannot be {place.path}: {problem}")
    return place.path


def _in_own_files(task: Task, base: Path) -> Place:
    borrowed = borrowed_folders() if task.sandbox.borrows_system else ()

    def on_host(path: str) -> str:
        return path if is_within(path, *borrowed) else f"{base}{path}"

    def item_at(path: str) -> Item | None:
        with suppress_errno(errno.ENOENT, errno.ENOTDIR, errno.EACCES):
            return item_of(-1, on_host(path), 0)
        return None

    def has_files(path: str) -> bool:
        """Only the host's matter: the workspace would hide them."""
        is_filled = is_within(path, *borrowed) and any(next(os.walk(path), ())[1:])
        return is_filled or any(is_within(each, path) for each in borrowed)

    return find_place(task.sandbox.workdir, "", item_at, has_files)


def _problem_with(task: Task, place: Place) -> str | None:
    config, path, remedy = task.sandbox, place.path, "Name another folder in sandbox.workdir."
    if path == "/" or is_within(path, *KERNEL_FOLDERS):
        return f"/, /proc, /sys and /dev belong to the sandbox itself. {remedy}"
    if place.is_blocked:
        return f"it is not a folder in the sandbox's system. {remedy}"
    if task.grader and is_within(path, *GRADERS_OWN):
        return f"the grader needs that folder for itself. {remedy}"
    if place.has_files and config.borrows_system:
        return f"the sandbox borrows the host's files there. {remedy}"
    if place.has_files and config.workspace and not config.workdir:
        return (
            f"the image has files in {path}, and so has sandbox.workspace. Keep only one, or set "
            f"sandbox.workdir: {path} to lay the fixture over the image's files."
        )
    for mount in config.mounts if config.workspace else ():
        if is_within(path, mount.target):
            return f"the mount at {mount.target} would hide sandbox.workspace. Move one."
    return None
