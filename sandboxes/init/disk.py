"""What PID 1 knows of a sandbox's disk, where the kernel enforces the limit."""

import os
from collections.abc import Callable
from contextlib import suppress

from tightbox.sandboxes.init.listener import Handler
from tightbox.sandboxes.spec import MIB, ResolvedLimits, spare_room


class Disk:
    """The file system of the sandbox's root, which an overlay takes from its upper layer."""

    fds: tuple[int, ...] = ()
    """Those that PID 1 must keep open."""
    is_full = False
    """Whether a command that has just failed may have done so for want of room."""
    _own = 0
    _is_spent = False
    # The room at which the disk is spent, and at which a large write can be refused.
    _spent_at = _full_at = 0

    def start(self) -> None:
        """All that has been written so far is tightbox's own."""
        self._own = _used(os.statvfs("/"))

    def handlers(self, wake: Callable[[], None]) -> dict[str, Handler]:
        """For the listener. After `wake`, a check is made soon."""
        return {}

    def in_memory(self) -> int:
        """The bytes of the workload's files that its cgroup counts as shared memory."""
        # The workload may have removed some of a copied workspace.
        return max(_used(os.statvfs("/")) - self._own, 0)

    def check(self, on_hit: Callable[[], None]) -> int:
        """Returns the bytes that may be written before the next check."""
        disk = os.statvfs("/")
        room = disk.f_bavail * disk.f_frsize
        self.is_full = room <= self._full_at or not disk.f_ffree
        was_spent, self._is_spent = self._is_spent, room <= self._spent_at or not disk.f_ffree
        if self._is_spent and not was_spent:
            on_hit()
        return room


class VolumeDisk(Disk):
    """A volume is made too large, and a file that takes no room on the host fills the excess.

    That ballast grows when the host's disk runs low. Writes then fail in good order, where
    otherwise the volume would accept them and lose them later.
    """

    def __init__(self, limits: ResolvedLimits, ballast: int, image: int) -> None:
        self._limit = limits.disk
        self.fds = self._ballast, self._image = ballast, image
        self._excess = 0
        # ext4 takes room for up to 2 MiB at once.
        self._spent_at, self._full_at = MIB // 16, min(2 * MIB, limits.disk // 2)

    def start(self) -> None:
        disk = os.statvfs("/")
        self._resize(disk.f_bavail * disk.f_frsize - self._limit)
        self._excess = os.fstat(self._ballast).st_size
        self._own = _used(os.statvfs("/"))
        self._follow_host()

    def in_memory(self) -> int:
        return 0

    def check(self, on_hit: Callable[[], None]) -> int:
        self._follow_host()
        return super().check(on_hit)

    def _follow_host(self) -> None:
        disk, added = os.statvfs("/"), os.fstat(self._ballast).st_size - self._excess
        unwritten = _used(disk) - self._own - added - os.fstat(self._image).st_blocks * 512
        spare = spare_room(os.fstatvfs(self._image)) - max(unwritten, 0)
        wanted = max(disk.f_bavail * disk.f_frsize + added - max(spare, 0), 0)
        if wanted != added:
            self._resize(self._excess + wanted)

    def _resize(self, size: int) -> None:
        # The workload may have taken the room meanwhile.
        with suppress(OSError):
            if (now := os.fstat(self._ballast).st_size) < size:
                os.posix_fallocate(self._ballast, now, size - now)
            else:
                os.ftruncate(self._ballast, size)


def shared_memory_used() -> int:
    return _used(os.statvfs("/dev/shm"))


def _used(disk: os.statvfs_result) -> int:
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize
