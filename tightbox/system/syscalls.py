"""Thin wrappers over the system calls that Python lacks. Names are the kernel's.

Some are missing only where Python was built for an old Linux, as conda's and some of uv's are.
"""

import ctypes
import functools
import os
import re
import select
import signal
import struct
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

LIBSECCOMP = "libseccomp.so.2"

CLONE_NEWCGROUP = 0x2000000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000

MOUNT_ATTR_RDONLY = 0x1
MOUNT_ATTR_NOSUID = 0x2
MOUNT_ATTR_NODEV = 0x4
MOUNT_ATTR_IDMAP = 0x100000

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

OVERLAYFS_SUPER_MAGIC = 0x794C7630

RENAME_NOREPLACE = 0x1
RENAME_EXCHANGE = 0x2

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = _FSOPEN_CLOEXEC = _FSMOUNT_CLOEXEC = 0x1
_FSCONFIG_SET_FLAG, _FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 0, 1, 6
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_SYMLINKS = 0x10
_MNT_DETACH = 0x2
_RESOLVE_NO_SYMLINKS = 0x4
_RESOLVE_BENEATH = 0x8
_SECCOMP_SET_MODE_FILTER = 1
_SCHED_KEEP_POLICY = 0x8
_SHORTEST_SLICE = 100_000
_UTIME_OMIT = 2**30 - 2
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_MAX_FDS = 2**31 - 1
_IDLE_STACK = 64 * 1024
# Only if its parent is killed does an idle child live this long. newuidmap may wait on LDAP.
_IDLE_SECONDS = 60

_WRAPPED = """
    mount umount2 pivot_root open_tree mount_setattr move_mount openat2 prctl capget capset seccomp
    rename renameat renameat2 clone unshare setns fstatfs utimensat setfsuid setfsgid tgkill
    sched_setattr
"""

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_PROT_READ, _MAP_PRIVATE, _MAP_POPULATE = 0x1, 0x2, 0x8000
# Numbers from 424 on are alike on every architecture that tightbox runs on.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434

_libc = ctypes.CDLL(None, use_errno=True)
_syscall, _memfd_create = _libc.syscall, _libc.memfd_create
_mmap, _munmap = _libc.mmap, _libc.munmap
_mmap.restype = ctypes.c_long


def _call(name: str, subject: object, *arguments: int | str | bytes | None) -> int:
    result = _syscall(*map(_as_argument, (syscall_number(name), *arguments)))
    return _checked(result, f"{name}: ", subject)


def _checked(result: int, prefix: str = "", subject: object = None) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), prefix + os.strerror(code), subject)
    return result


def syscall(name: str, *arguments: int | str | bytes | None) -> int:
    return _call(name, None, *arguments)


@functools.cache
def syscall_number(name: str) -> int:
    # libseccomp knows each architecture's numbers, and older C libraries lack the newer calls.
    # Not through pyseccomp, whose import runs ldconfig twice.
    return int(ctypes.CDLL(LIBSECCOMP).seccomp_syscall_resolve_name(name.encode()))


def look_up_calls() -> None:
    """In the fork server, to spare its children, and before a workload could replace libraries."""
    for name in _WRAPPED.split():
        syscall_number(name)
    _has_close_range()


def _as_argument(value: int | str | bytes | None) -> object:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value


def mount(source: str, target: str, kind: str | None, flags: int, data: str | None = None) -> None:
    _call("mount", target, source, target, kind, flags, data)


def detach_mount(target: str) -> None:
    _call("umount2", target, target, _MNT_DETACH)


def pivot_root(new_root: str, put_old: str) -> None:
    _call("pivot_root", new_root, new_root, put_old)


def open_tree(path: str, *, follow: bool = True, recursive: bool = True) -> int:
    """A detached copy of the mounts at and beneath `path`."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE * recursive | (0 if follow else _AT_SYMLINK_NOFOLLOW)
    return _call("open_tree", path, _AT_FDCWD, path, flags | os.O_CLOEXEC)


def fsopen(kind: str) -> int:
    return _call("fsopen", kind, kind, _FSOPEN_CLOEXEC)


def new_mount(kind: str, source: str, flags: Iterable[str]) -> int:
    """A detached mount of a device. `flags` are the file system's options that take no value."""
    with closing_fd(fsopen(kind)) as context:
        _call("fsconfig", source, context, _FSCONFIG_SET_STRING, "source", source, 0)
        for flag in flags:
            # An older kernel may not know it.
            with suppress(OSError):
                _call("fsconfig", flag, context, _FSCONFIG_SET_FLAG, flag, None, 0)
        _call("fsconfig", source, context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return _call("fsmount", source, context, _FSMOUNT_CLOEXEC, MOUNT_ATTR_NODEV)


def mount_setattr(
    tree: int, path: str, attributes: int, user_namespace: int = 0, *, cleared: int = 0
) -> None:
    """Set attributes on a detached tree, and cut it off from the host's mount events."""
    request = struct.pack("=4Q", attributes, cleared, MS_PRIVATE, user_namespace)
    _call("mount_setattr", path, tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, request, len(request))


def move_mount(tree: int, target: str, *, follow: bool = True) -> None:
    flags = _MOVE_MOUNT_F_EMPTY_PATH | (_MOVE_MOUNT_T_SYMLINKS if follow else 0)
    _call("move_mount", target, tree, "", _AT_FDCWD, target, flags)


def open_beneath(folder: int, path: str, flags: int) -> int:
    """Open `path` from `folder`, through no link and no `..` that leaves it."""
    how = struct.pack("=3Q", flags | os.O_CLOEXEC, 0, _RESOLVE_BENEATH | _RESOLVE_NO_SYMLINKS)
    return _call("openat2", path, folder, path or ".", how, len(how))


def open_folder(top: int, path: str, flags: int = os.O_PATH) -> AbstractContextManager[int]:
    """`open_beneath`, for a `with` block. Only with O_RDONLY can the folder be listed."""
    return closing_fd(open_beneath(top, path, flags | os.O_DIRECTORY))


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def suppress_errno(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def prctl(option: int, value: int | bytes) -> None:
    _call("prctl", None, option, value, 0, 0, 0)


def capset(capabilities: Iterable[int]) -> None:
    """Make exactly these effective and permitted, and none inheritable."""
    mask = sum(1 << capability for capability in capabilities)
    low, high = mask & 0xFFFFFFFF, mask >> 32
    header = struct.pack("=Ii", _LINUX_CAPABILITY_VERSION_3, 0)
    _call("capset", None, header, struct.pack("=6I", low, low, 0, high, high, 0))


def set_file_ids(user: int, group: int) -> None:
    """For this thread alone, which keeps its capabilities."""
    header, sets = struct.pack("=Ii", _LINUX_CAPABILITY_VERSION_3, 0), bytearray(24)
    _call("capget", None, header, _address(sets))
    syscall("setfsgid", group)
    syscall("setfsuid", user)
    _call("capset", None, header, bytes(sets))


def ask_for_short_slices() -> None:
    """For this thread. From Linux 6.12 it then runs sooner after waking, and gets no more time."""
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    attributes = struct.pack("=IIQiI3Q", 48, 0, _SCHED_KEEP_POLICY, nice, 0, _SHORTEST_SLICE, 0, 0)
    syscall("sched_setattr", 0, attributes, 0)


def file_system_type(fd: int) -> int:
    """Its magic number."""
    syscall("fstatfs", fd, _address(found := bytearray(256)))
    return int(struct.unpack_from("@L", found)[0])


def _address(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def rename_noreplace(old_folder: int, old: str, new_folder: int, new: str) -> None:
    _call("renameat2", old, old_folder, old, new_folder, new, RENAME_NOREPLACE)


def set_access_time(folder: int, name: str, nanoseconds: int) -> None:
    """It follows no link, and unlike `os.utime` leaves the other time alone."""
    times = struct.pack("@4l", *divmod(nanoseconds, 10**9), 0, _UTIME_OMIT)
    _call("utimensat", name, folder, name, times, _AT_SYMLINK_NOFOLLOW)


def load_seccomp_filter(program: bytes, flags: int = 0) -> int:
    """Returns the listener, if the flags ask for one."""
    code = ctypes.create_string_buffer(program, len(program))
    description = struct.pack("@HP", len(program) // 8, ctypes.addressof(code))
    return _call("seccomp", None, _SECCOMP_SET_MODE_FILTER, flags, description)


@contextmanager
def idle_child(namespaces: int) -> Iterator[int]:
    """The id of a child in new namespaces, which runs nothing but the C library's `sleep`.

    It shares this process's memory, since copying and freeing a Python's takes milliseconds.
    """
    stack = ctypes.create_string_buffer(_IDLE_STACK)
    top = ctypes.c_void_p((ctypes.addressof(stack) + _IDLE_STACK) & ~0xF)
    flags = namespaces | os.CLONE_VM | signal.SIGCHLD
    child = _libc.clone(_libc.sleep, top, flags, ctypes.c_void_p(_IDLE_SECONDS))
    _checked(child, "clone: ")
    try:
        yield child
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def wipe_command_line() -> None:
    """Blank this process's arguments and environment, which /proc shows from its memory."""
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    arguments_start, _, _, environment_end = map(int, fields[45:49])
    ctypes.memset(arguments_start, 0, environment_end - arguments_start)


def close_all_but(kept: Iterable[int]) -> None:
    """The standard streams stay open too."""
    if not _has_close_range():
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
            with suppress(OSError):
                os.close(fd)
        return
    # Not `os.closerange`: in a Python built for an old Linux it tries every number in turn.
    first = 3
    for fd in (*sorted(kept), _MAX_FDS):
        if first < fd:
            syscall("close_range", first, fd - 1, 0)
        first = max(first, fd + 1)


@functools.cache
def _has_close_range() -> bool:
    """Older gVisor lacks it."""
    with suppress(OSError):
        return syscall("close_range", _MAX_FDS, _MAX_FDS, 0) == 0
    return False


def write_proc(path: str, value: str) -> None:
    with open(f"/proc/{path}", "wb", buffering=0) as file:
        file.write(value.encode())


def memfd_create(name: str, *, may_seal: bool = False) -> int:
    return _checked(_memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING * may_seal))


def mmap_read_only(fd: int, size: int, *, populate: bool = False) -> int:
    """Returns the address. Python's `mmap` would also stat and duplicate `fd`."""
    # Before Linux 6.7, a file that is sealed against writing refuses MAP_SHARED.
    flags = _MAP_PRIVATE | _MAP_POPULATE * populate
    return _checked(_mmap(None, ctypes.c_size_t(size), _PROT_READ, flags, fd, ctypes.c_long(0)))


def malloc_trim() -> None:
    """Return freed memory to the system. Only glibc keeps it, and only glibc has this."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def munmap(address: int, size: int) -> None:
    _checked(_munmap(ctypes.c_void_p(address), ctypes.c_size_t(size)))


def inotify_init(flags: int) -> int:
    return _checked(_libc.inotify_init1(flags))


def inotify_add_watch(inotify: int, path: bytes, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(inotify, path, mask))


def fanotify_init(flags: int) -> int:
    return _checked(_libc.fanotify_init(flags, os.O_RDONLY))


def fanotify_mark(fanotify: int, flags: int, mask: int, path: bytes, at: int = _AT_FDCWD) -> None:
    _checked(_libc.fanotify_mark(fanotify, flags, ctypes.c_uint64(mask), at, path))


def open_by_handle_at(mount: int, handle: bytes, flags: int) -> int:
    return _checked(_libc.open_by_handle_at(mount, handle, flags | os.O_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(process: int, number: int) -> None:
    _checked(_syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, process, number, 0, 0))))


def has_exited(process: int, milliseconds: int | None) -> bool:
    """Wait so long, or with None for ever, for the process of this pidfd to exit."""
    ending = select.poll()
    ending.register(process)
    return bool(ending.poll(milliseconds))


def mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as file:
        return [unescape_mount_path(os.fsdecode(line.split(b" ")[4])) for line in file]


def has_mount_beneath(folder: str) -> bool:
    """`folder` ends in a slash."""
    with open("/proc/self/mountinfo", "rb") as file:
        table = file.read()
    # Most of the time its name is nowhere in the table, which then need not be parsed.
    if re.sub(rb"[ \t\n\\].*", b"", os.fsencode(folder), flags=re.DOTALL) not in table:
        return False
    return any(each.startswith(folder) for each in mount_points())


def unescape_mount_path(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
