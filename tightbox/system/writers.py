"""Finds the two ways to change a file that inotify's watch on its folder does not report.

One is a hard link that is made elsewhere. The other is a shared memory mapping.
"""

import errno
import fcntl
import os
import re
import signal
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from tightbox.system import syscalls
from tightbox.system.syscalls import closing_fd, suppress_errno

# FAN_CLOEXEC, FAN_NONBLOCK and FAN_REPORT_FID; then FAN_MARK_ADD, with FAN_MARK_FILESYSTEM or
# FAN_MARK_DONT_FOLLOW.
_INIT_FLAGS, _MARK_FILE_SYSTEM, _MARK_FILE = 0x203, 0x101, 0x5
_MODIFY, _ATTRIB, _OVERFLOW = 0x2, 0x4, 0x4000
_EVENT = struct.Struct("=I4xQ")
# After an event's metadata, the header of its record, and the file system's id.
_HANDLE_OFFSET = 36

_SHARED_MAPPING = re.compile(rb"s \w+ \w+:\w+ (\d+)")
_INODE = re.compile(rb"^ino:\s*(\d+)", re.MULTILINE)

_MAX_HANDLES = 4096
_inodes: dict[tuple[int, bytes], int] = {}


def watch_links(folder: bytes) -> int | None:
    """Reports each new link on the folder's whole file system. It takes the host's root."""
    with suppress(OSError), closing_fd(syscalls.fanotify_init(_INIT_FLAGS)) as watch:
        syscalls.fanotify_mark(watch, _MARK_FILE_SYSTEM, _ATTRIB, folder)
        return os.dup(watch)
    return None


def mark_files(folders: Iterable[bytes], count: int) -> int | None:
    """Becomes readable once a file in these folders is written, or gets another link.

    It takes no privilege since Linux 5.13, and marks have a limit apart from inotify's watches.
    None if `count` is over that limit.
    """
    mask = _MODIFY | _ATTRIB
    with suppress(OSError), closing_fd(syscalls.fanotify_init(_INIT_FLAGS)) as watch:
        with open("/proc/sys/fs/fanotify/max_user_marks", "rb") as limit:
            if count > int(limit.read()):
                return None
        for path in folders:
            with closing_fd(os.open(path, os.O_PATH)) as folder, os.scandir(path) as entries:
                for each in entries:
                    if not each.is_dir(follow_symlinks=False):
                        syscalls.fanotify_mark(watch, _MARK_FILE, mask, each.name, folder)
        return os.dup(watch)
    return None


def relinked_inodes(watch: int, folder: bytes) -> set[int]:
    """Those whose links or attributes changed since the last call. Raises if it lost count."""
    handles = set()
    with suppress(BlockingIOError):
        while events := os.read(watch, 65536):
            place = 0
            while place < len(events):
                length, mask = _EVENT.unpack_from(events, place)
                if mask & _OVERFLOW:
                    raise OSError(errno.EOVERFLOW, "the queue overflowed")
                handles.add(events[place + _HANDLE_OFFSET : place + length])
                place += length
    if not handles:
        return set()
    if len(_inodes) > _MAX_HANDLES:
        _inodes.clear()
    with closing_fd(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as mount:
        device = os.fstat(mount).st_dev
        return {_inode_of(mount, device, handle) for handle in handles} - {0}


def _inode_of(mount: int, device: int, handle: bytes) -> int:
    """Zero for a file that has gone. The watch of each tree on a file system asks the same."""
    if (inode := _inodes.get((device, handle))) is None:
        inode = 0
        with (
            suppress_errno(errno.ESTALE),
            closing_fd(syscalls.open_by_handle_at(mount, handle, os.O_PATH)) as file,
        ):
            inode = os.fstat(file).st_ino
        _inodes[device, handle] = inode
    return inode


def writable_inodes() -> set[int]:
    """Those that a process which the caller can see has open for writing, or shares in memory."""
    inodes: set[int] = set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            # Descriptors first: one may be mapped and then closed meanwhile.
            for fd in os.listdir(f"/proc/{process}/fd"):
                with suppress(FileNotFoundError):
                    inodes.update(_written_through(f"/proc/{process}", fd))
            with open(f"/proc/{process}/maps", "rb") as maps:
                inodes.update(map(int, _SHARED_MAPPING.findall(maps.read())))
    return inodes


def _written_through(process: str, fd: str) -> list[int]:
    link = f"{process}/fd/{fd}"
    if not (os.lstat(link).st_mode & stat.S_IWUSR and os.readlink(link).startswith("/")):
        return []
    # A stat would hang on a lost network mount, but before Linux 5.14 there is no other way.
    with open(f"{process}/fdinfo/{fd}", "rb") as info:
        return [*map(int, _INODE.findall(info.read()))] or [os.stat(link).st_ino]


def date_next_write(file: int) -> None:
    """Have the next write through any mapping of this read-only file move its change time.

    The kernel notices only the first write to a page since it was saved.
    """
    with suppress(OSError):
        # A lease is refused if there is a writer. One that is broken must not kill the caller.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            os.fdatasync(file)
        else:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
