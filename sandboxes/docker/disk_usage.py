"""Measures what a container has written, from the engine's host. It runs in the holder.

The workload chooses every name here, and may change any of them meanwhile.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.spec import MIB, spare_room
from tightbox.system.syscalls import closing_fd, file_system_type, syscall, unescape_mount_path

SMALL_FILE = MIB

# An empty file takes an inode, which can run out too.
_LEAST_COST = 4096
_XFS_MAGIC = 0x58465342
# XFS sets aside up to twice a growing file's size beyond its end, and takes that back later.
_XFS_EXCESS = 3
_GONE = (FileNotFoundError, NotADirectoryError, ProcessLookupError)
_KCMP_FILES = 2
# Its start and end, then its file's device and inode.
_DELETED_AREA = re.compile(rb"^(\w+)-(\w+) \S+ \w+ (\S+ \d+) .* \(deleted\)$")
_IN_FLIGHT = re.compile(rb"^scm_fds:\s*[1-9]", re.MULTILINE)


class Usage(NamedTuple):
    total: int
    small: int
    """The part of it in small files and folders."""
    unseen: int
    """What it may hold beside `total`. Others' writes to the disk could explain that too."""


def root_overlay(mountinfo: str, names: Sequence[str]) -> tuple[str, str]:
    """The mount point and the upper folder of the overlay whose point has one of these parts."""
    for line in mountinfo.split("\n"):
        upper = re.search(r" - overlay .*,upperdir=([^,]+)", line)
        if upper and set(names) & set((point := line.split(" ")[4]).split("/")):
            point = unescape_mount_path(point)
            # With some 70 layers the engine shortens the paths, to start in its driver's folder.
            return point, os.path.normpath(
                os.path.join(point, "../..", unescape_mount_path(upper[1]))
            )
    raise SandboxError("the engine's host does not show the container's overlay")


class Members:
    """The host's processes in a container's cgroup. Under gVisor they are its kernel's."""

    def __init__(self, container: str) -> None:
        self._container = container.encode()
        self._known: dict[tuple[str, int], bool] = {}

    def __call__(self) -> list[int]:
        # A process that takes an earlier one's id has another inode.
        with os.scandir("/proc") as entries:
            keys = [(each.name, each.inode()) for each in entries if each.name.isdigit()]
        known = self._known
        self._known = {key: known[key] if key in known else self._has(key[0]) for key in keys}
        return [int(pid) for (pid, _), is_member in self._known.items() if is_member]

    def _has(self, pid: str) -> bool:
        with suppress(*_GONE), open(f"/proc/{pid}/cgroup", "rb") as file:
            return self._container in file.read()
        return False


class DiskMeter:
    """Adds up some files and folders, and what a container's processes hold of deleted ones."""

    def __init__(self, root: str, places: Sequence[str], members: Members) -> None:
        """`root` is the container's overlay, which has a device number of its own."""
        self._places = [os.open(each, os.O_PATH) for each in places]
        self._members = members
        self._systems = {os.fstat(each).st_dev: each for each in self._places}
        self._devices = {os.stat(root).st_dev, *self._systems}
        self._is_xfs = _XFS_MAGIC in map(file_system_type, self._systems.values())
        self._before: tuple[int, int] | None = None
        """What was seen and what was free at the last count, if descriptors were in flight."""
        self._unseen = 0

    def free(self) -> int:
        """Cheap. It falls by at least what the container adds, unless others free as much."""
        systems = map(os.fstatvfs, self._systems.values())
        return sum(each.f_bfree * each.f_frsize + each.f_ffree * _LEAST_COST for each in systems)

    def spare(self) -> int:
        return min(spare_room(os.fstatvfs(each)) for each in self._systems.values())

    def count(self) -> Usage:
        self._has_in_flight = False
        seen, total, small = set(), 0, 0
        # By inode, since a file can have several names, or be moved or deleted meanwhile.
        for number, status in self._files():
            if (number, status.st_ino) not in seen:
                seen.add((number, status.st_ino))
                size = max(status.st_blocks * 512, _LEAST_COST)
                if self._is_xfs:
                    size = min(size, max(status.st_size, size // _XFS_EXCESS, _LEAST_COST))
                total += size
                small += size * (status.st_size <= SMALL_FILE)
        return Usage(total, small, self._in_flight(total))

    def _in_flight(self, seen: int) -> int:
        """A deleted file that waits in a socket shows nowhere.

        So for as long as any descriptor does, whatever else the disk loses may be in it.
        """
        before, self._before = self._before, (seen, self.free()) if self._has_in_flight else None
        if not (before and self._before):
            self._unseen = 0
        else:
            lost = before[1] - self._before[1]
            self._unseen = max(self._unseen + lost - (seen - before[0]), 0)
        return self._unseen

    def _files(self) -> Iterator[tuple[int, os.stat_result]]:
        """Each with its file system. The first place is the overlay's upper folder."""
        for place in self._places:
            yield from ((each.st_dev, each) for each in _beneath(place))
        upper = next(iter(self._systems))
        for pid in self._members():
            for status in self._held_by(pid):
                is_deleted = stat.S_ISREG(status.st_mode) and not status.st_nlink
                if is_deleted and status.st_dev in self._devices:
                    yield status.st_dev if status.st_dev in self._systems else upper, status

    def _held_by(self, pid: int) -> Iterator[os.stat_result]:
        # A thread can have descriptors of its own, and outlive the first.
        last, areas = 0, dict[bytes, str]()
        for thread in map(int, _names(f"/proc/{pid}/task")):
            if last and _share_descriptors(last, thread):
                continue
            last, folder = thread, f"/proc/{thread}"
            for fd in _names(f"{folder}/fd"):
                with suppress(OSError):
                    yield (status := os.stat(f"{folder}/fd/{fd}"))
                    if stat.S_ISSOCK(status.st_mode) and not self._has_in_flight:
                        with open(f"{folder}/fdinfo/{fd}", "rb") as file:
                            self._has_in_flight = bool(_IN_FLIGHT.search(file.read()))
            areas = areas or dict(_deleted_areas(folder))
            for path in (f"{folder}/exe", *areas.values()):
                with suppress(OSError):
                    yield os.stat(path)


def _share_descriptors(first: int, second: int) -> bool:
    with suppress(OSError):
        return syscall("kcmp", first, second, _KCMP_FILES, 0, 0) == 0
    return False


def _deleted_areas(folder: str) -> Iterator[tuple[bytes, str]]:
    """Each mapped file, and a way to it. By line, since long paths can add up to gigabytes."""
    with suppress(OSError), open(f"{folder}/maps", "rb") as file:
        for found in filter(None, map(_DELETED_AREA.match, file)):
            yield found[3], f"{folder}/map_files/{int(found[1], 16):x}-{int(found[2], 16):x}"


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (*_GONE, PermissionError):
        # The last is how a process that has ended answers.
        return []


def _beneath(place: int) -> Iterator[os.stat_result]:
    """By descriptor, since a path can be too long, and never through a link."""
    yield (top := os.fstat(place))
    waiting = [(os.dup(place), ["."])] if stat.S_ISDIR(top.st_mode) else []
    while waiting:
        parent, names = waiting[-1]
        if not names:
            os.close(waiting.pop()[0])
            continue
        with suppress(*_GONE):
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            with closing_fd(os.open(names.pop(), flags, dir_fd=parent)) as folder:
                inner = []
                for name in os.listdir(folder):
                    with suppress(*_GONE):
                        yield (status := os.stat(name, dir_fd=folder, follow_symlinks=False))
                        inner += [name] * stat.S_ISDIR(status.st_mode)
                waiting.append((os.dup(folder), inner))
