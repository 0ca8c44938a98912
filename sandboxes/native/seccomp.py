"""The system-call filter: a list of ordinary calls, then refusals by argument.

A call that is not listed fails with ENOSYS, so that programs fall back as on an older kernel. That
leaves out mounts, namespaces, keyrings, BPF, io_uring, userfaultfd, perf and kernel modules, and
also clone3 and openat2, whose arguments a filter cannot read.

Renames, and attempts to make a namespace, go to the listener in PID 1. It never lets such an
attempt proceed, and if it is gone the kernel answers ENOSYS.
"""

import errno
import functools
import os
import socket
import stat
import termios
from collections.abc import Sequence
from contextlib import suppress

import pyseccomp
from pyseccomp import ALLOW, EQ, ERRNO, GT, LE, MASKED_EQ, NE, NOTIFY, Arg, Attr, SyscallFilter

from tightbox.sandboxes.init.folder_modes import MODE_CALLS
from tightbox.sandboxes.init.listener import OWN_THREADS
from tightbox.sandboxes.init.measured_disk import UNWATCHED_ALLOCATION
from tightbox.sandboxes.init.renames import RENAME_CALLS
from tightbox.system.syscalls import CLONE_NEWCGROUP, load_seccomp_filter, memfd_create

ORDINARY_CALLS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile splice
    tee vmsplice copy_file_range open openat creat close close_range dup dup2 dup3 fcntl flock ioctl
    pipe pipe2 fsync fdatasync sync syncfs sync_file_range truncate ftruncate fallocate fadvise64
    readahead cachestat memfd_create

    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir rename renameat renameat2 link linkat unlink unlinkat
    symlink symlinkat readlink readlinkat mknod mknodat chmod fchmod fchmodat fchmodat2 chown fchown
    lchown fchownat umask utime utimes futimesat utimensat getxattr lgetxattr fgetxattr setxattr
    lsetxattr fsetxattr listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch

    brk mmap munmap mremap mprotect msync mincore madvise mlock mlock2 munlock mlockall munlockall
    membarrier pkey_alloc pkey_free pkey_mprotect get_mempolicy set_mempolicy mbind mseal
    map_shadow_stack

    fork vfork clone execve execveat exit exit_group wait4 waitid kill tkill tgkill getpid getppid
    gettid getpgid setpgid getpgrp getsid setsid pidfd_open pidfd_send_signal ptrace
    process_vm_readv process_vm_writev prctl arch_prctl personality set_tid_address set_robust_list
    get_robust_list rseq futex futex_waitv restart_syscall seccomp landlock_create_ruleset
    landlock_add_rule landlock_restrict_self riscv_hwprobe riscv_flush_icache

    getuid geteuid getgid getegid getgroups getresuid getresgid setuid setgid setreuid setregid
    setresuid setresgid setfsuid setfsgid setgroups capget capset

    getrlimit setrlimit prlimit64 getrusage getpriority setpriority ioprio_get ioprio_set getcpu
    sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam sched_getscheduler
    sched_setscheduler sched_getattr sched_setattr sched_get_priority_max sched_get_priority_min
    sched_rr_get_interval uname sysinfo times getrandom

    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend
    rt_sigqueueinfo rt_tgsigqueueinfo sigaltstack signalfd signalfd4 pause alarm

    time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete timerfd_create
    timerfd_settime timerfd_gettime

    select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    epoll_pwait2 eventfd eventfd2 io_setup io_destroy io_submit io_cancel io_getevents

    bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
    sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg

    shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open
    mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr
"""

# The last line is for taking its own mounts down.
_WATCHERS_CALLS = """
    read lseek close dup fcntl fstat stat lstat newfstatat statx fstatfs getdents64
    poll ppoll recvmsg sendmsg kcmp pidfd_open pidfd_send_signal prlimit64 setresuid setresgid
    brk mmap munmap mremap madvise futex clock_gettime setitimer getpid gettid
    rt_sigaction rt_sigprocmask rt_sigreturn restart_syscall exit exit_group
    umount2 rmdir unlink unlinkat
"""

UNWATCHED = 0x74626F78
"""In the spare argument of the listener's own `fchownat`, which would otherwise wait for itself."""

_NAMESPACE_CALLS = ("clone", "unshare", "setns")
_NAMESPACES = (
    os.CLONE_NEWUSER,
    os.CLONE_NEWNS,
    os.CLONE_NEWNET,
    os.CLONE_NEWPID,
    os.CLONE_NEWIPC,
    os.CLONE_NEWUTS,
    CLONE_NEWCGROUP,
)

# Calls that set a file's mode, and which argument holds it.
_MODE_ARGUMENT = {
    "chmod": 1,
    "fchmod": 1,
    "fchmodat": 2,
    "fchmodat2": 2,
    "creat": 1,
    "mknod": 1,
    "mknodat": 2,
}
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
_LOW_32_BITS = 0xFFFFFFFF
_AS_A_TREE = 2
_PUNCH_HOLE = 0x2
# FS_IOC_RESVSP, FS_IOC_RESVSP64, FS_IOC_ZERO_RANGE, and XFS's ALLOCSP and ALLOCSP64.
_RESERVING_IOCTLS = (0x40305828, 0x4030582A, 0x40305839, 0x4030580A, 0x40305824)
_CLONE_NEWTIME = 0x80
_NEW_LISTENER, _WAIT_KILLABLE_RECV = 0x8, 0x20


@functools.cache
def filter_programs(
    *,
    sole_user: bool,
    host_writable: bool,
    also_watched: tuple[str, ...] = (),
    measured: bool = False,
) -> tuple[bytes, ...]:
    """Compiled, for `load_filters`: the list with less and less for a listener, then refusals."""
    always = (*_NAMESPACE_CALLS, *also_watched)
    watched = (*always, *RENAME_CALLS), always, ()
    lists = (_ordinary_calls(each, host_writable, measured) for each in watched)
    refusals = _refusals(sole_user, host_writable)
    if measured:
        _refuse_reserving(refusals)
    return *lists, _compile(refusals)


def load_filters(programs: Sequence[bytes], *, renames: bool = True) -> int | None:
    """Returns the listener, if there can be one. The strictest answer among the filters wins."""
    if not programs:
        return None
    with_renames, with_namespaces, without, *refusals = programs
    with_listener = with_renames if renames else with_namespaces
    try:
        listener = load_seccomp_filter(with_listener, _NEW_LISTENER | _WAIT_KILLABLE_RECV)
    except OSError:
        # Linux before 5.19, gVisor, or a container whose own filter has the chain's one listener.
        listener = None
        load_seccomp_filter(without)
    for program in refusals:
        load_seccomp_filter(program)
    return listener


@functools.lru_cache(maxsize=16)
def reserving_at_most(size: int, *, landlock: bool) -> bytes:
    """One more refusal, for a disk that is only watched: `fallocate` takes any size at once."""
    calls = SyscallFilter(ALLOW)
    if not landlock:
        # A rule keeps a deleted file on disk, and nothing in /proc shows it.
        _add(calls, ERRNO(errno.ENOSYS), "landlock_create_ruleset")
    is_no_hole = Arg(1, MASKED_EQ, _PUNCH_HOLE, 0)
    _add(calls, ERRNO(errno.ENOSPC), "fallocate", is_no_hole, Arg(3, GT, size))
    _refuse_reserving(calls)
    return _compile(calls)


@functools.cache
def watchers_filter() -> bytes:
    """For a container's holder, which is root on the host. It can write no file and run nothing."""
    calls = SyscallFilter(ERRNO(errno.ENOSYS))
    for name in _WATCHERS_CALLS.split():
        _add(calls, ALLOW, name)
    changing = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
    for name, flags in _FLAGS_ARGUMENT.items():
        _add(calls, ALLOW, name, Arg(flags, MASKED_EQ, changing, 0))
    return _compile(calls)


@functools.cache
def _ordinary_calls(watched: tuple[str, ...], host_writable: bool, measured: bool) -> bytes:
    calls = SyscallFilter(ERRNO(errno.ENOSYS))
    # The kernel loads a search tree three times as fast as a list. libseccomp 2.4 makes none.
    with suppress(OSError):
        calls.set_attr(Attr.CTL_OPTIMIZE, _AS_A_TREE)
    for name in ORDINARY_CALLS.split():
        if host_writable and name in MODE_CALLS:
            mode = _MODE_ARGUMENT[name]
            _add(calls, ALLOW, name, Arg(mode, MASKED_EQ, stat.S_ISGID, 0))
            _add(calls, NOTIFY if watched else ERRNO(errno.EPERM), name, _has(mode, stat.S_ISGID))
        elif name == "fchownat" and name in watched:
            _add(calls, ALLOW, name, Arg(5, EQ, UNWATCHED))
            _add(calls, NOTIFY, name, Arg(5, NE, UNWATCHED))
        elif measured and name == "fallocate":
            _add(calls, ALLOW, name, Arg(3, LE, UNWATCHED_ALLOCATION))
            large = Arg(3, GT, UNWATCHED_ALLOCATION)
            _add(calls, NOTIFY if watched else ERRNO(errno.EOPNOTSUPP), name, large)
        elif name != "clone":
            _add(calls, NOTIFY if name in watched else ALLOW, name)
    _add(calls, ALLOW, "clone", Arg(0, MASKED_EQ, sum(_NAMESPACES), 0))
    for flag in _NAMESPACES:
        _add(calls, NOTIFY if watched else ERRNO(errno.EPERM), "clone", _has(0, flag))
    if watched:
        _add(calls, NOTIFY, "setns")
        for flag in (*_NAMESPACES, _CLONE_NEWTIME):
            _add(calls, NOTIFY, "unshare", _has(0, flag))
    # Other families are not all confined by a network namespace: vsock reaches the hypervisor.
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        _add(calls, ALLOW, "socket", Arg(0, EQ, family))
    _add(calls, ALLOW, "socketpair", Arg(0, EQ, socket.AF_UNIX))
    # Routes and interfaces, the socket table (ss), and device events (udev clients).
    for protocol in (socket.NETLINK_ROUTE, 4, 15):
        _add(calls, ALLOW, "socket", Arg(0, EQ, socket.AF_NETLINK), Arg(2, EQ, protocol))
    return _compile(calls)


def _refusals(sole_user: bool, host_writable: bool) -> SyscallFilter:
    calls = SyscallFilter(ALLOW)
    refuse = ERRNO(errno.EPERM)
    # A later listener would be asked in place of PID 1's, had that ever been closed.
    _add(
        calls,
        ERRNO(errno.EBUSY),
        "seccomp",
        Arg(0, MASKED_EQ, _LOW_32_BITS, 1),
        _has(1, _NEW_LISTENER),
    )
    # Whoever shares PID 1's user could otherwise starve it of descriptors or memory.
    for thread in OWN_THREADS:
        _add(calls, refuse, "prlimit64", Arg(0, MASKED_EQ, _LOW_32_BITS, thread), Arg(2, NE, 0))
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        _add(calls, refuse, "ioctl", Arg(1, MASKED_EQ, _LOW_32_BITS, request))
    # The audit protocol is refused the way that login tools (su, useradd) expect.
    audit = Arg(0, EQ, socket.AF_NETLINK), Arg(2, EQ, 9)
    _add(calls, ERRNO(errno.EPROTONOSUPPORT), "socket", *audit)
    if sole_user:
        # There is no second owner to give a file to, and tar and dpkg stop when chown fails.
        for name in ("chown", "fchown", "lchown", "fchownat"):
            _add(calls, ERRNO(0), name)
    if host_writable:
        # A set-id file in a writable mount would be a way to the folder's owner on the host.
        for bit in (stat.S_ISUID, stat.S_ISGID):
            for name, mode in _MODE_ARGUMENT.items():
                # The list of ordinary calls never allows these either.
                if not (bit == stat.S_ISGID and name in MODE_CALLS):
                    _add(calls, refuse, name, _has(mode, bit))
            for name, flags in _FLAGS_ARGUMENT.items():
                for creating in (os.O_CREAT, os.O_TMPFILE):
                    _add(calls, refuse, name, _has(flags, creating), _has(flags + 1, bit))
    return calls


@functools.cache
def posing_as_root() -> bytes:
    """For a sandbox whose only user is not root. A command seems to be, and gains nothing."""
    calls = SyscallFilter(ALLOW)
    for kind in ("uid", "gid"):
        for name in ("get", "gete", "set", "setre", "setres"):
            _add(calls, ERRNO(0), name + kind)
    return _compile(calls)


@functools.cache
def pretending_filter() -> bytes:
    """For a build with one user: a change of user succeeds, and changes nothing."""
    calls = SyscallFilter(ALLOW)
    for kind in ("uid", "gid", "reuid", "regid", "resuid", "resgid", "groups"):
        _add(calls, ERRNO(0), f"set{kind}")
    return _compile(calls)


def _refuse_reserving(calls: SyscallFilter) -> None:
    """These take room as `fallocate` does, with a size that a filter cannot read."""
    for request in _RESERVING_IOCTLS:
        _add(calls, ERRNO(errno.ENOTTY), "ioctl", Arg(1, MASKED_EQ, _LOW_32_BITS, request))


def _has(argument: int, bits: int) -> Arg:
    return Arg(argument, MASKED_EQ, bits, bits)


def _add(calls: SyscallFilter, action: int, name: str, *arguments: Arg) -> None:
    # A name that this architecture or libseccomp lacks is left out of both filters alike.
    if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:
        calls.add_rule(action, name, *arguments)


def _compile(calls: SyscallFilter) -> bytes:
    calls.set_attr(Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    with open(memfd_create("filter"), "w+b", buffering=0) as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.readall()
