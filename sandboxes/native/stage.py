"""Mounts and sizes the stage, which takes all of a native sandbox's writes.

It is a tmpfs, a volume, or a folder of the host whose use PID 1 measures. Once `mount_stage` has
run, it is the working folder.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tightbox.sandboxes.init.disk import Disk, VolumeDisk
from tightbox.sandboxes.init.measured_disk import MeasuredDisk
from tightbox.sandboxes.spec import MEASURING, VOLUME, SandboxSpec, spare_room
from tightbox.system import syscalls
from tightbox.system.descent import sizes_beneath
from tightbox.system.syscalls import MS_NODEV, MS_NOSUID, MS_REMOUNT

# Any folder that every host has will do: the mount over it is private.
_STAGE = "/tmp"
_PAGE = 4096


def is_measured(spec: SandboxSpec) -> bool:
    return spec.limits.mechanisms.get("disk") == MEASURING


def mount_flags(spec: SandboxSpec) -> int:
    """The kernel honours a set-id bit only within the mount's own namespace, never on the host."""
    return MS_NODEV if spec.identity.sudo else MS_NOSUID | MS_NODEV


def open_room(spec: SandboxSpec, volume: int | None) -> int | None:
    """A detached mount for a stage on disk."""
    tree = syscalls.open_tree(spec.stage_folder) if spec.stage_folder else volume
    if tree is not None:
        flags = syscalls.MOUNT_ATTR_NODEV | syscalls.MOUNT_ATTR_NOSUID * (not spec.identity.sudo)
        syscalls.mount_setattr(tree, "the stage", flags)
    return tree


def mount_stage(spec: SandboxSpec, tree: int | None) -> None:
    """`tree` comes from `open_room`."""
    syscalls.mount("none", "/", None, syscalls.MS_REC | syscalls.MS_PRIVATE)
    if tree is None:
        syscalls.mount("tmpfs", _STAGE, "tmpfs", mount_flags(spec), "mode=755")
    else:
        syscalls.move_mount(tree, _STAGE)
    # Relative paths keep the host's out of the mount options, which the workload can read.
    os.chdir(_STAGE)
    if spec.limits.mechanisms.get("disk") == VOLUME:
        # ext4 spreads the folders at its top over the disk, and must read a table for each.
        os.mkdir("stage")
        os.chdir("stage")


def mount_overlay(spec: SandboxSpec, target: str, layers: str, flags: int | None = None) -> None:
    # Unless it is volatile, an overlay's end waits until all of the host's disk is written out.
    options = f"{layers},userxattr" + ",volatile" * spec.limits.is_on_disk
    syscalls.mount("overlay", target, "overlay", flags or mount_flags(spec), options)


def plain_view(spec: SandboxSpec, folder: str, flags: int | None = None) -> str:
    """What to bind in place of a folder of the stage, which is not to be changed directly after.

    A bind of the host's own folder would show its path in the mount table.
    """
    if not is_measured(spec):
        return folder
    os.makedirs("views", exist_ok=True)
    own = f"views/{len(os.listdir('views'))}"
    for each in (own, work := f"{own}/work", view := f"{own}/view"):
        os.mkdir(each)
    mount_overlay(spec, view, f"lowerdir=empty,upperdir={folder},workdir={work}", flags)
    return view


def shared_memory_options(spec: SandboxSpec) -> str:
    """Of a /dev/shm that counts as memory. When it is full, a command can still empty it."""
    size = spec.limits.memory * 3 // 4
    return f"mode=1777,size={size},nr_inodes={size // (4 * _PAGE)}"


def limit_stage(spec: SandboxSpec, before: os.statvfs_result) -> None:
    """Of one in memory. The copies made since `before`, and tightbox's files, are not counted."""
    if not spec.limits.is_on_disk:
        now = os.statvfs(".")
        own = sum(-(-len(file.content) // _PAGE) * _PAGE for file in spec.files)
        size = spec.limits.disk + own + (before.f_bfree - now.f_bfree) * now.f_frsize
        _resize(size, spec.limits.files + 256 + before.f_ffree - now.f_ffree, mount_flags(spec))


@contextmanager
def beside_the_limit(spec: SandboxSpec, source: str, most: int) -> Iterator[None]:
    """For a copy of `source`, which takes none of the workload's disk. It fails beyond `most`."""
    if spec.limits.is_on_disk:
        # There the limit is set last of all.
        _check_size(source, most)
        yield
        return
    before, flags = os.statvfs("."), MS_NOSUID | MS_NODEV
    used = (before.f_blocks - before.f_bfree) * before.f_frsize
    _resize(used + most, before.f_files + most // _PAGE, flags)
    try:
        yield
    finally:
        now = os.statvfs(".")
        blocks = now.f_blocks - now.f_bfree + before.f_bfree
        _resize(blocks * now.f_frsize, now.f_files - now.f_ffree + before.f_ffree, flags)


def _check_size(source: str, most: int) -> None:
    most = min(most, spare_room(os.statvfs("."))) - os.lstat(source).st_blocks * 512
    if os.path.isdir(source):
        with syscalls.closing_fd(os.open(source, os.O_PATH)) as top:
            for size in sizes_beneath(top):
                if (most := most - size) < 0:
                    break
    if most < 0:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _resize(size: int, files: int, flags: int) -> None:
    syscalls.mount("tmpfs", ".", None, MS_REMOUNT | flags, f"size={size},nr_inodes={files}")


def open_disk(spec: SandboxSpec, image: int | None) -> Disk:
    """`image` is the file that a volume lies in."""
    if image is not None:
        return VolumeDisk(spec.limits, os.open("ballast", os.O_WRONLY | os.O_CREAT, 0o600), image)
    if is_measured(spec):
        # With none of the mounts on it, and no way up to the rest of the host.
        return MeasuredDisk(spec.limits, syscalls.open_tree(".", recursive=False))
    return Disk()
