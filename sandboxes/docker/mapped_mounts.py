"""Gives a container no more rights in a mount than the caller has. It runs in the holder.

Root inside is the host's root, so a plain bind would show an ordinary caller every file. The
engine is given an idmapped copy of the mount instead. It maps only the caller's ids and a range
that belongs to nobody, and the kernel grants no capability over a file whose owner is not mapped.
That holds for every file beneath the source, whenever it appears. The one exception, CAP_CHOWN, is
seen to in `owners.py`.
"""

import errno
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from tightbox.sandboxes.docker.owners import NOBODY
from tightbox.sandboxes.errors import SandboxError
from tightbox.system import syscalls
from tightbox.system.paths import is_within

# In the engine's mount namespace, since the engine binds nothing from another.
_STAGE = "/run/tightbox-mounts"
# Below the native backend's range, and as it belongs to no account.
_SPARE_BASE = 0x7E000000
# The kernel takes a map of one page.
_MAX_GROUPS = 64
_SO_PEERGROUPS = 59
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.EPERM)


@dataclass(frozen=True, slots=True)
class Caller:
    user: int
    groups: tuple[int, ...]
    """The primary one first."""

    @classmethod
    def at(cls, connection: int) -> "Caller":
        """As the host knows it. The audit's lab is root in a user namespace."""
        with socket.socket(fileno=os.dup(connection)) as peer:
            own = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            others = b""
            with suppress(OSError):
                others = peer.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
        _, user, group = struct.unpack("3I", own)
        return cls(user, tuple(dict.fromkeys((group, *memoryview(others).cast("I")))))


@dataclass(frozen=True, slots=True)
class Source:
    path: str
    inode: tuple[int, int]
    """The device and number of what the caller finds there."""
    workload: tuple[int, int]
    """The user and group that the workload runs as."""
    is_workloads: bool
    """Whether the caller's files are to be the workload's, or to keep their owner."""
    is_readable_file: bool
    """A file that the caller can read and the workload cannot write needs no mapping."""


def id_map(shown: Mapping[int, int], hidden: Iterable[int] = ()) -> str:
    """From ids on disk to those inside. Any other user inside stores its files under a spare id.

    `hidden` ids keep their numbers where those are free.
    """
    pairs = dict(shown)
    for number, each in enumerate(hidden):
        if each not in pairs:
            pairs[each] = each if each not in pairs.values() else _SPARE_BASE + number
    lines = [f"{stored} {inside} 1" for stored, inside in pairs.items()]
    first = 0
    # gVisor would let `nobody` take over the files that seem to be its own.
    for taken in sorted({min(each, NOBODY) for each in (*pairs.values(), NOBODY)}):
        if taken > first:
            lines.append(f"{_SPARE_BASE + first} {first} {taken - first}")
        first = taken + 1
    return "\n".join(lines)


def stage(sources: Sequence[Source], caller: Caller, held: ExitStack) -> dict[str, str]:
    """For each source, the path that the engine is to bind. They last as long as `held`."""
    if caller.user == 0 or not sources:
        return {}
    folder, staged = held.enter_context(_own_folder()), {}
    for number, source in enumerate(sources):
        with syscalls.closing_fd(syscalls.open_tree(source.path, recursive=False)) as tree:
            status = os.fstat(tree)
            if (status.st_dev, status.st_ino) != source.inode:
                raise SandboxError(f"the engine finds another file at {source.path} than you do")
            _refuse_covered_files(source.path, tree)
            if not _map(tree, source, caller):
                continue
            place = staged[source.path] = f"{folder}/{number}"
            os.mkdir(place) if stat.S_ISDIR(status.st_mode) else os.mknod(place)
            syscalls.move_mount(tree, place)
    return staged


def _map(tree: int, source: Source, caller: Caller) -> bool:
    groups, group = caller.groups[:_MAX_GROUPS], os.fstat(tree).st_gid
    users = id_map({caller.user: source.workload[0] if source.is_workloads else caller.user})
    # A command has one group, which stands for the one by which the caller reaches the source.
    group = group if group in caller.groups else groups[0]
    with syscalls.idle_child(os.CLONE_NEWUSER) as child:
        syscalls.write_proc(f"{child}/uid_map", users)
        syscalls.write_proc(f"{child}/gid_map", id_map({group: source.workload[1]}, groups))
        namespace = os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    try:
        syscalls.mount_setattr(tree, source.path, syscalls.MOUNT_ATTR_IDMAP, namespace)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if source.is_readable_file:
            return False
        raise SandboxError(
            f"the file system of {source.path} cannot map owners, so root in the container could "
            "reach files there that you cannot. Move it to ext4, XFS or Btrfs, on Linux 5.12 or "
            "newer, or use the native backend"
        ) from None
    finally:
        os.close(namespace)
    return True


def _refuse_covered_files(source: str, tree: int) -> None:
    """Without the mounts beneath it, a source shows what they cover."""
    for point in syscalls.mount_points():
        if point != source and is_within(point, source):
            with syscalls.suppress_errno(errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                inner = os.path.relpath(point, source)
                with syscalls.closing_fd(syscalls.open_beneath(tree, inner, os.O_PATH)) as found:
                    path = f"/proc/self/fd/{found}"
                    if os.listdir(path) if os.path.isdir(path) else os.path.getsize(path):
                        raise SandboxError(
                            f"the mount at {point} covers files that you cannot see, and the "
                            "container would. Mount a folder that does not hold it"
                        )


@contextmanager
def _own_folder() -> Iterator[str]:
    """It is locked while in use. Those of holders that were killed are cleared first."""
    os.makedirs(_STAGE, 0o700, exist_ok=True)
    with ExitStack() as held:
        with syscalls.closing_fd(_locked(_STAGE, 0)):
            for name in os.listdir(_STAGE):
                left = f"{_STAGE}/{name}"
                with suppress(OSError), syscalls.closing_fd(_locked(left, fcntl.LOCK_NB)):
                    _clear(left)
            os.mkdir(folder := f"{_STAGE}/{os.urandom(8).hex()}")
            held.callback(os.close, _locked(folder, 0))
        held.callback(_clear, folder)
        yield folder


def _locked(folder: str, flags: int) -> int:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | flags)
    except OSError:
        os.close(handle)
        raise
    return handle


def _clear(folder: str) -> None:
    """Never recursively: what is mounted here is the caller's."""
    for name in os.listdir(folder):
        place = f"{folder}/{name}"
        with suppress(OSError):
            syscalls.detach_mount(place)
        os.rmdir(place) if os.path.isdir(place) else os.unlink(place)
    os.rmdir(folder)
