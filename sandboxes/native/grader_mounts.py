"""Gives a grader a throw-away, writable view of each place that the agent could write to.

The place itself stays a read-only mount, so nothing that the grader does can reach it. The view is
an overlay on that mount or, where no overlay will do, a copy. Both keep their writes on the
grader's own stage, which is the working folder while this runs.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tightbox.sandboxes.init.files import clear
from tightbox.sandboxes.layers.overlay import copy_attributes, copy_tree, is_small, subfolders
from tightbox.system import syscalls
from tightbox.system.syscalls import MS_NODEV, MS_NOSUID, MS_REMOUNT

ANY_SIZE = 2**42
"""For what the agent's own limits have bounded already."""

# Files and bytes. More than an agent's start affords, since a score must not hang on a signal.
_SMALL = 5000, 64 * 2**20
_UNMAPPED_ID = 65534
_BYTES_FOR_EACH_FILE = 4096


def writable_view(
    tree: int,
    folder: str,
    most_copied: int,
    *,
    has_attributes: bool,
    copies_small: bool = False,
    honours_set_id: bool = False,
) -> int:
    """Takes and returns a detached mount. It stays read-only if it can have neither kind of view.

    `folder` is new. Without attributes on the stage, an overlay cannot remove a folder.
    """
    top, lower = os.fstat(tree), f"{folder}/lower"
    os.mkdir(folder)
    (os.mkdir if stat.S_ISDIR(top.st_mode) else os.mknod)(lower)
    syscalls.move_mount(tree, lower)
    # An overlay would hide the mounts within, and cannot copy up a file whose group is unmapped.
    inside = f"{os.path.abspath(lower)}/"
    can_overlay = stat.S_ISDIR(top.st_mode) and not any(
        point.startswith(inside) for point in syscalls.mount_points()
    )
    prefers_overlay = has_attributes and top.st_gid != _UNMAPPED_ID
    if copies_small and subfolders(lower) and is_small(lower, *_SMALL):
        prefers_overlay = False
    view = (
        (can_overlay and prefers_overlay and _overlay(folder, top))
        or _copy(folder, most_copied)
        or (can_overlay and not prefers_overlay and _overlay(folder, top))
    )
    opened = syscalls.open_tree(view or lower)
    if view and honours_set_id:
        syscalls.mount_setattr(opened, view, 0, cleared=syscalls.MOUNT_ATTR_NOSUID)
    return opened


def _overlay(folder: str, top: os.stat_result) -> str | None:
    lower, upper, work, view = (f"{folder}/{name}" for name in ("lower", "upper", "work", "view"))
    for each in (upper, work, view):
        os.mkdir(each)
    # An overlay's top folder takes nothing from the layers beneath.
    copy_attributes(upper, top)
    options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
    try:
        syscalls.mount("overlay", view, "overlay", MS_NOSUID | MS_NODEV, options)
    except OSError:
        # The kernel stacks only two, and in a container the cache may lie on one.
        return None
    return view


def _copy(folder: str, most: int) -> str | None:
    copy = f"{folder}/copy"
    with _beside_the_limit(most):
        try:
            copy_tree(f"{folder}/lower", copy)
        except OSError:
            with suppress(OSError):
                clear(copy)
            return None
    return copy


@contextmanager
def _beside_the_limit(most: int) -> Iterator[None]:
    """Up to `most` bytes that are written meanwhile take none of the grader's own disk."""
    before = os.statvfs(".")
    size, files = before.f_blocks * before.f_frsize, before.f_files
    _resize(size - before.f_bfree * before.f_frsize + most, files + most // _BYTES_FOR_EACH_FILE)
    try:
        yield
    finally:
        now = os.statvfs(".")
        blocks = now.f_blocks - now.f_bfree + before.f_bfree
        _resize(blocks * now.f_frsize, now.f_files - now.f_ffree + before.f_ffree)


def _resize(size: int, files: int) -> None:
    flags = MS_REMOUNT | MS_NOSUID | MS_NODEV
    syscalls.mount("tmpfs", ".", None, flags, f"size={size},nr_inodes={files}")
