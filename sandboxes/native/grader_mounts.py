"""Gives a grader a throw-away, writable view of each place that the agent could write to.

The place itself stays a read-only mount, so nothing that the grader does can reach it. The view is
an overlay on that mount or, where no overlay will do, a copy. Both keep their writes on the
grader's own stage, which is the working folder while this runs.
"""

import os
import stat

from tightbox.sandboxes.init.files import clear
from tightbox.sandboxes.layers.overlay import copy_attributes, copy_tree, is_small, subfolders
from tightbox.sandboxes.native import stage
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system import syscalls
from tightbox.system.syscalls import MS_NODEV, MS_NOSUID

ANY_SIZE = 2**42
"""For what the agent's own limits have bounded already."""

# Files and bytes. More than an agent's start affords, since a score must not hang on a signal.
_SMALL = 5000, 64 * 2**20
_UNMAPPED_ID = 65534
_INERT = MS_NOSUID | MS_NODEV


def writable_view(
    spec: SandboxSpec,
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
        (can_overlay and prefers_overlay and _overlay(spec, folder, top))
        or _copy(spec, folder, most_copied)
        or (can_overlay and not prefers_overlay and _overlay(spec, folder, top))
    )
    opened = syscalls.open_tree(view or lower)
    if view and honours_set_id:
        syscalls.mount_setattr(opened, view, 0, cleared=syscalls.MOUNT_ATTR_NOSUID)
    return opened


def _overlay(spec: SandboxSpec, folder: str, top: os.stat_result) -> str | None:
    lower, upper, work, view = (f"{folder}/{name}" for name in ("lower", "upper", "work", "view"))
    for each in (upper, work, view):
        os.mkdir(each)
    # An overlay's top folder takes nothing from the layers beneath.
    copy_attributes(upper, top)
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    try:
        stage.mount_overlay(spec, view, options, _INERT)
    except OSError:
        # The kernel stacks only two, and in a container the cache may lie on one.
        return None
    return view


def _copy(spec: SandboxSpec, folder: str, most: int) -> str | None:
    os.mkdir(holder := f"{folder}/copy")
    try:
        with stage.beside_the_limit(spec, f"{folder}/lower", most):
            try:
                copy_tree(f"{folder}/lower", f"{holder}/top")
            except OSError:
                clear(holder)
                raise
    except OSError:
        return None
    return f"{stage.plain_view(spec, holder, _INERT)}/top"
