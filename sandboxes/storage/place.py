"""Chooses the folder of the host that takes stages, and what will enforce the limit there."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.overlay import holds_attributes
from tightbox.sandboxes.spec import MEASURING, VOLUME, shared_storage, spare_room, wants_disk
from tightbox.sandboxes.storage.volume import can_make_volumes
from tightbox.system import syscalls

if TYPE_CHECKING:
    # The supervisor starts its children before the policy is loaded.
    from tightbox.netpolicy.task import Task

VARIABLE = "TIGHTBOX_STORAGE"

# ext4, XFS, Btrfs, F2FS, bcachefs and ZFS.
_UPPER_LAYERS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0xCA451A4E, 0x2FC12FC1}


class NoPlace(SandboxError):
    """The folder for stages cannot take one."""


@dataclass(frozen=True, slots=True)
class Place:
    folder: Path
    """Closed to other users, since a workload can make set-id files."""
    mechanism: str

    def check_room(self) -> None:
        if spare_room(os.statvfs(self.folder)) <= 0:
            raise SandboxError(
                f"The disk that holds {self.folder} is nearly full, so the sandbox could write "
                f"nothing. Free some space, or set {VARIABLE} to a folder on another disk."
            )


def stages_folder() -> Path:
    """It may not exist yet. The cache has it, unless that is in memory or on a network."""
    own = f"tightbox-{os.geteuid()}"
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen, own).absolute()
    cache = cache_folder()
    nearest = next(filter(os.path.exists, (cache, *cache.parents)))
    return cache / "stages" if _kind_of(nearest) in _UPPER_LAYERS else Path("/var/tmp", own)


def find_place() -> Place:
    try:
        return Place(folder := stages_folder(), _mechanism_in(folder))
    except OSError as error:
        raise NoPlace(
            f"A sandbox's files cannot be kept in {stages_folder()}: {error.strerror}. Set "
            f"{VARIABLE} to a folder on a local disk, such as ext4, XFS or Btrfs, or give the task "
            '"storage: memory".'
        ) from error


def place_for(task: "Task") -> Place | None:
    """None if its files are kept in memory."""
    try:
        place = find_place() if wants_disk(task.sandbox) else None
    except NoPlace:
        # An image alone does not insist on a disk.
        if shared_storage(task.sandbox):
            raise
        return None
    # A ceiling's bound must hold against a hostile workload, as a tmpfs does.
    layers = task.ceiling.layers if task.ceiling else ()
    is_bounded = any(each.name == "disk" for layer in layers for each in layer.maxima)
    return None if place and place.mechanism == MEASURING and is_bounded else place


def _kind_of(folder: Path) -> int:
    with syscalls.closing_fd(os.open(folder, os.O_PATH)) as opened:
        return syscalls.file_system_type(opened) & 0xFFFFFFFF


def is_private(folder: Path) -> bool:
    """In a folder that all users share, another could have made it first."""
    with suppress(OSError):
        status = folder.lstat()
        is_closed = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
        return is_closed and status.st_uid == os.geteuid()
    return False


def _mechanism_in(folder: Path) -> str:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(folder):
        raise OSError(0, "it is not a folder of yours alone")
    kind = _kind_of(folder)
    if kind in (*_UPPER_LAYERS, syscalls.OVERLAYFS_SUPER_MAGIC) and can_make_volumes():
        return VOLUME
    if kind not in _UPPER_LAYERS:
        raise OSError(0, "it is in memory, on a network or on an overlay")
    if not holds_attributes(str(folder)):
        raise OSError(0, "its file system has no user attributes")
    return MEASURING
