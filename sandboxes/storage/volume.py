"""Makes a volume: a file system of a sandbox's own, whose size is the limit. It takes root.

It lies in a sparse file with no name, on a loop device that clears itself, and is mounted nowhere
on the host. So the kernel frees all three with the last descriptor, however the caller ends.
"""

import errno
import fcntl
import functools
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tightbox.sandboxes.spec import GIB, MIB
from tightbox.sandboxes.userns import parse_id_map
from tightbox.system import syscalls
from tightbox.system.syscalls import closing_fd, suppress_errno

_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LO_FLAGS_AUTOCLEAR, _LO_FLAGS_DIRECT_IO = 4, 16
_LOOP_CONFIG = struct.Struct("=II52xI240x")
_ATTEMPTS = 64
_NODES = Path("/dev")

_BLOCK, _INODE = 4096, 256
_MAX_SIZE = 8192 * GIB
# No journal, backups or checksums: nothing here outlives a crash, and each would slow the start.
_FEATURES = (
    "none,extent,huge_file,large_file,dir_index,dir_nlink,filetype,ext_attr,extra_isize,flex_bg,"
    "sparse_super,sparse_super2,uninit_bg"
)
_OPTIONS = ("nobarrier", "noinit_itable", "no_prefetch_block_bitmaps")


@functools.cache
def can_make_volumes() -> bool:
    """Only the host's own root may mount one, and a container seldom has loop devices."""
    if os.geteuid() != 0 or not _mkfs():
        return False
    if parse_id_map(Path("/proc/self/uid_map").read_text())[0].count < 2**32 - 1:
        return False
    with suppress(OSError):
        os.close(_free_device())
        os.close(syscalls.fsopen("ext4"))
        return True
    return False


def make_volume(folder: Path, size: int, files: int) -> tuple[int, int]:
    """A detached mount with at least this room, and a handle on the file that it lies in."""
    host = os.statvfs(folder)
    most = min(host.f_blocks * host.f_frsize, _MAX_SIZE)
    files = min(files, most // _BLOCK)
    # ext4 keeps back up to a fiftieth, and has tables of its own.
    size = min(size + size // 45, most) + files * _INODE + 8 * MIB
    size = -(-max(size, files * _BLOCK) // MIB) * MIB
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.truncate(size)
        for place, data in _empty_file_system(size, files):
            os.pwrite(file.fileno(), data, place)
        with closing_fd(_attach(file.fileno())) as device:
            mount = syscalls.new_mount("ext4", os.readlink(f"/proc/self/fd/{device}"), _OPTIONS)
        return mount, os.open(f"/proc/self/fd/{file.fileno()}", os.O_PATH)


def _mkfs() -> str | None:
    return shutil.which("mke2fs", path="/usr/sbin:/sbin:/usr/bin:/run/current-system/sw/bin")


@functools.lru_cache(maxsize=8)
def _empty_file_system(size: int, files: int) -> list[tuple[int, bytes]]:
    """Its few blocks that are not holes. It is made in memory, since mke2fs waits for a disk."""
    with closing_fd(syscalls.memfd_create("volume")) as image:
        os.ftruncate(image, size)
        shape = f"-qF -m0 -b{_BLOCK} -I{_INODE} -N{files} -O{_FEATURES}"
        lazily = "-Elazy_itable_init=1,nodiscard,num_backup_sb=0"
        done = subprocess.run(
            [_mkfs() or "mke2fs", *shape.split(), lazily, f"/proc/self/fd/{image}"],
            pass_fds=[image],
            env={"MKE2FS_CONFIG": os.devnull},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise OSError(errno.EINVAL, done.stderr.decode(errors="replace").strip())
        parts, end = [], 0
        with suppress_errno(errno.ENXIO):
            while True:
                start = os.lseek(image, end, os.SEEK_DATA)
                end = os.lseek(image, start, os.SEEK_HOLE)
                parts.append((start, os.pread(image, end - start, start)))
        return parts


def _free_device() -> int:
    with closing_fd(os.open("/dev/loop-control", os.O_RDWR)) as control:
        node = _NODES / f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
    # A container has nodes only for the devices that there were when it started.
    if not node.exists():
        major, minor = map(int, Path("/sys/block", node.name, "dev").read_text().split(":"))
        with suppress(FileExistsError):
            os.mknod(node, stat.S_IFBLK | 0o600, os.makedev(major, minor))
    return os.open(node, os.O_RDWR)


def _attach(file: int) -> int:
    # Direct, where the host's disk allows it, or every page would be cached twice.
    config = _LOOP_CONFIG.pack(file, _BLOCK, _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO)
    for _ in range(_ATTEMPTS):
        # Another program may take the device first.
        with suppress_errno(errno.EBUSY, errno.ENXIO), closing_fd(_free_device()) as device:
            fcntl.ioctl(device, _LOOP_CONFIGURE, config)
            return os.dup(device)
    raise OSError(errno.EBUSY, "no loop device stayed free")
