"""Finds the files of a sandbox that have lost their names, and still take room on its disk."""

import errno
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from tightbox.sandboxes.init.memory import is_own_child, live_folder
from tightbox.system import syscalls

_DELETED = " (deleted)"
# In maps: whether it is shared, the device and the inode.
_DELETED_MAPPING = re.compile(rb"^\S+ ...(.) \S+ (\w+):(\w+) (\d+) .* \(deleted\)$", re.MULTILINE)
_IN_FLIGHT = re.compile(rb"^scm_fds: [1-9]", re.MULTILINE)
_OVERLAY = re.compile(rb"^\d+ \d+ (\d+):(\d+) .* - overlay ", re.MULTILINE)


class Nameless:
    """Every folder that the workload can write to on the stage is seen through an overlay."""

    def __init__(self, pids: Iterable[int], stage_device: int) -> None:
        self.sizes: dict[int, int] = {}
        """Of those that are open, by inode."""
        self.may_grow_unseen = False
        """Whether one could be written to in a way that leaves no size to be read."""
        self._mappings: set[tuple[int, bool]] = set()
        # Before Linux 6.8, a mapping names the device beneath the overlay.
        overlays = _OVERLAY.findall(_read("/proc/self/mountinfo"))
        self._devices = {stage_device, *(os.makedev(int(a), int(b)) for a, b in overlays)}
        for pid in pids:
            try:
                self._add_process(live_folder(pid))
            except PermissionError:
                self.may_grow_unseen |= not is_own_child(pid)
            except OSError:
                pass
        closed = [each for each in self._mappings if each[0] not in self.sizes]
        self.mapped = {inode for inode, _ in closed}
        """Those that only a mapping holds. The kernel tells their sizes to nobody but root."""
        self.may_grow_unseen |= any(is_shared for _, is_shared in closed)

    def _add_process(self, folder: str) -> None:
        # A process that has ended has no maps, and its descriptors are root's.
        if not (maps := _read(f"{folder}/maps")):
            return
        for sharing, major, minor, inode in _DELETED_MAPPING.findall(maps):
            if os.makedev(int(major, 16), int(minor, 16)) in self._devices:
                self._mappings.add((int(inode), sharing == b"s"))
        for name in ("exe", *(f"fd/{each}" for each in os.listdir(f"{folder}/fd"))):
            with suppress(FileNotFoundError):
                self._add_descriptor(folder, name)

    def _add_descriptor(self, folder: str, name: str) -> None:
        target = _DELETED
        # A path that is too long to be shown may be a deleted file's.
        with syscalls.suppress_errno(errno.ENAMETOOLONG):
            target = os.readlink(f"{folder}/{name}")
        if target.startswith("socket:"):
            details = _read(f"{folder}/{name.replace('fd', 'fdinfo')}")
            self.may_grow_unseen |= bool(_IN_FLIGHT.search(details))
        elif target.endswith(_DELETED):
            with syscalls.closing_fd(os.open(f"{folder}/{name}", os.O_PATH)) as file:
                status, kind = os.fstat(file), syscalls.file_system_type(file)
            if kind == syscalls.OVERLAYFS_SUPER_MAGIC and not status.st_nlink:
                self.sizes[status.st_ino] = status.st_blocks * 512


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
