"""Confines a parser, before it is given anything.

The seccomp filter is enough alone: it allows no call that takes a path, makes a socket,
connects, signals or starts a program. Namespaces stand behind it wherever the host grants them,
which is wherever the native backend works.
"""

import errno
import fcntl
import importlib
import os
import signal
import socket
import sys
import termios
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import BuiltinImporter, FrozenImporter

from tightbox.system import syscalls

# Just below the ids of root's sandboxes, so that it belongs to no account. Failing that, nobody.
_USERS = (0x7EFFFFFF, 65534)
_NAMESPACES = os.CLONE_NEWNS | os.CLONE_NEWNET | os.CLONE_NEWIPC | os.CLONE_NEWUTS
_MSG_FASTOPEN = 0x20000000

# No `sendmsg`: a socket that was passed to the broker could linger there, and hold it up.
_CALLS = """
    read write readv writev pread64 lseek close fstat splice pipe2
    accept accept4 recvfrom recvmsg shutdown getsockname getpeername getsockopt
    epoll_ctl epoll_wait epoll_pwait poll ppoll
    brk mmap munmap mremap mprotect madvise
    futex set_robust_list rseq sched_yield exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack
    getpid gettid getuid geteuid getgid getegid getrandom getrlimit
    clock_gettime clock_getres clock_nanosleep gettimeofday time
"""
_CALLS_TO_START = "epoll_create1 eventfd2 socketpair newfstatat seccomp"
_FCNTLS = (
    fcntl.F_GETFD,
    fcntl.F_SETFD,
    fcntl.F_GETFL,
    fcntl.F_SETFL,
    fcntl.F_DUPFD_CLOEXEC,
    fcntl.F_SETPIPE_SZ,
)
# Others would describe the host's network, through a socket that the broker dialled.
_IOCTLS = (termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.TIOCOUTQ)
_SOCKET_OPTIONS = ((socket.SOL_SOCKET, socket.SO_LINGER), (socket.IPPROTO_TCP, socket.TCP_NODELAY))


class NotConfined(Exception):
    pass


@dataclass(frozen=True)
class Confinement:
    """A parser serves only trials whose confinements are equal."""

    modules: tuple[str, ...] = ()
    """What a trial's configuration needs imported, beyond the proxy's own code."""

    def apply(self) -> bool:
        """In a process with one thread. It may still make its event loop, and then `complete`.

        Returns whether the host granted the namespaces.
        """
        for name in self.modules:
            importlib.import_module(name)
        # So that a later import fails as one, and not with an `OSError` that passes for a peer's.
        sys.meta_path[:] = [BuiltinImporter, FrozenImporter]
        users = _users_for_root()
        # Standard error may be the user's terminal.
        with open(os.devnull, "r+b", buffering=0) as null:
            for fd in range(3):
                os.dup2(null.fileno(), fd)
        has_namespaces = False
        with suppress(OSError):
            self.enter_namespaces()
            has_namespaces = True
        self.drop_privileges(users)
        # A change of user clears this, so it comes after.
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
        # Already, or the loop would get an io_uring, whose operations no filter sees.
        self.load_filter(filter_program(is_starting=True))
        return has_namespaces

    def complete(self) -> None:
        self.load_filter(filter_program(is_starting=False))

    def enter_namespaces(self) -> None:
        if os.geteuid() != 0:
            os.unshare(os.CLONE_NEWUSER)
        os.unshare(_NAMESPACES)
        syscalls.mount("none", "/", None, syscalls.MS_REC | syscalls.MS_PRIVATE)
        # Any folder will do as the mount point, and this one is sure to exist.
        syscalls.mount("tmpfs", "/proc", "tmpfs", syscalls.MS_RDONLY)
        os.chdir("/proc")
        syscalls.pivot_root(".", ".")
        syscalls.detach_mount(".")
        os.chdir("/")

    def drop_privileges(self, users: tuple[int, ...]) -> None:
        """`users` are the ids to try. There are none if the caller is not the host's root."""
        with suppress(OSError):
            for capability in range(64):
                syscalls.prctl(syscalls.PR_CAPBSET_DROP, capability)
        for user in users:
            with suppress(OSError):
                os.setgroups([])
                os.setresgid(user, user, user)
                os.setresuid(user, user, user)
                break
        if users and os.geteuid() == 0:
            raise NotConfined("it could not stop being root. Run tightbox as an ordinary user")
        syscalls.capset(())

    def load_filter(self, program: bytes) -> None:
        syscalls.load_seccomp_filter(program)


def _users_for_root() -> tuple[int, ...]:
    if os.geteuid() != 0:
        return ()
    with open("/proc/self/uid_map") as file:
        is_host_root = any(line.split()[:2] == ["0", "0"] for line in file)
    return _USERS if is_host_root else ()


@cache
def filter_program(*, is_starting: bool) -> bytes:
    """Any other call fails with ENOSYS, so that libraries do without it as on an older kernel."""
    # Imported here, since its import runs ldconfig, and only the parser server needs it.
    import pyseccomp
    from pyseccomp import EQ, MASKED_EQ, Arg

    calls = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    calls.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)

    def allow(name: str, *arguments: Arg) -> None:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:
            calls.add_rule(pyseccomp.ALLOW, name, *arguments)

    for name in (_CALLS + _CALLS_TO_START * is_starting).split():
        allow(name)
    for command in _FCNTLS:
        allow("fcntl", Arg(1, EQ, command))
    for request in _IOCTLS:
        allow("ioctl", Arg(1, EQ, request))
    for level, option in _SOCKET_OPTIONS:
        allow("setsockopt", Arg(1, EQ, level), Arg(2, EQ, option))
    # A dialled socket lives in the host's network, and with this flag it could connect anew.
    allow("sendto", Arg(3, MASKED_EQ, _MSG_FASTOPEN, 0))
    allow("clone", Arg(0, MASKED_EQ, os.CLONE_THREAD | _NAMESPACES, os.CLONE_THREAD))
    allow("prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))
    with open(syscalls.memfd_create("filter"), "w+b", buffering=0) as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.readall()
