"""Finds the processes of this PID namespace, and asks the kernel about them.

For a container this runs in a sidecar, so it imports little, and its answers fit JSON.
"""

import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightbox.system import syscalls

_MAX_PROCESS_NAME = 15
_SCHEDULER_CLOCK = 2
_RESOLVE_IN_ROOT = 0x10


class PassedFd(int):
    """An fd that a sidecar returns as an fd, and not as a number."""


@dataclass(frozen=True, slots=True)
class SandboxProcess:
    """A process in a sandbox, as the kernel describes it to those outside."""

    pid: int

    @property
    def folder(self) -> Path:
        return Path(f"/proc/{self.pid}")

    def path(self, inside: str) -> Path:
        return self.folder / f"root{inside}"

    def read(self, name: str) -> str:
        """A file of its folder in /proc."""
        return (self.folder / name).read_text()

    def size_of(self, inside: str) -> int | None:
        """None if that is no regular file."""
        return path.stat().st_size if (path := self.path(inside)).is_file() else None

    def is_on_writable_mount(self, inside: str) -> bool:
        path = self.path(inside)
        return path.exists() and not os.statvfs(path).f_flag & os.ST_RDONLY

    def devices(self) -> list[tuple[str, int, int, int]]:
        """The entries of /dev: path, mode, device number and file system. None is opened."""
        top = self.path("/dev")
        paths = (folder / name for folder, _, names in top.walk() for name in names)
        found = ((str(path.relative_to(top)), path.lstat()) for path in paths)
        return [(name, each.st_mode, each.st_rdev, each.st_dev) for name, each in found]

    def listen(self) -> PassedFd:
        """On every address of its network."""
        return PassedFd(
            self._in_namespace("net", lambda: socket.create_server(("0.0.0.0", 0))).detach()
        )

    def ipc_objects(self, calls: Mapping[str, Sequence[Any]]) -> list[str]:
        """Which of these system calls open something in its IPC namespace."""

        def opens(name: str, *arguments: int | str) -> bool:
            try:
                handle = syscalls.syscall(name, *arguments)
            except FileNotFoundError:
                return False
            if name == "mq_open":
                os.close(handle)
            return True

        return self._in_namespace(
            "ipc", lambda: [kind for kind, call in calls.items() if opens(*call)]
        )

    def mount_flags(self, inside: str) -> int:
        """Links on the way are followed as the sandbox would follow them."""
        root = os.open(self.path(""), os.O_PATH)
        try:
            how = struct.pack("=3Q", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
            place = syscalls.syscall("openat2", root, inside, how, len(how))
        finally:
            os.close(root)
        try:
            return os.statvfs(place).f_flag
        finally:
            os.close(place)

    def status(self) -> dict[str, str]:
        lines = self.read("status").splitlines()
        return {name: value.strip() for name, _, value in (each.partition(":") for each in lines)}

    def memory(self) -> int:
        """Resident bytes. None count once it has been sent SIGKILL."""
        try:
            status = self.status()
        except (FileNotFoundError, ProcessLookupError):
            return 0
        pending = int(status["ShdPnd"], 16) | int(status["SigPnd"], 16)
        is_dying = pending >> (signal.SIGKILL - 1) & 1
        return 0 if is_dying else int(status.get("VmRSS", "0").split()[0]) * 1024

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | _SCHEDULER_CLOCK)

    def fds(self) -> list[str]:
        """What it has open, beside its standard streams."""
        links = (self.folder / "fd").iterdir()
        return [os.readlink(link) for link in links if int(link.name) > 2]

    def _in_namespace[T](self, kind: str, work: Callable[[], T]) -> T:
        """Do `work` in a thread that has joined its network or IPC namespace."""

        def join_and_work() -> T:
            with (self.folder / "ns" / kind).open() as namespace:
                os.setns(namespace)
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(join_and_work).result()


class GuestProcess(SandboxProcess):
    """A process on gVisor's kernel. Whoever looks at it is in its namespaces already."""

    def mount_flags(self, inside: str) -> int:
        # Its statfs gives no flags. With every capability, only the mount can refuse a write.
        os.stat(inside)
        return 0 if os.access(inside, os.W_OK) else os.ST_RDONLY

    def _in_namespace[T](self, kind: str, work: Callable[[], T]) -> T:
        return work()


def was_stopped(pid: int) -> bool:
    """Whether SIGSTOP has reached a process of the lab."""
    for _ in range(100):
        status = SandboxProcess(pid).status()
        if status["State"].startswith("T"):
            return True
        # A process that is running may have taken the signal and not have stopped yet.
        if status["State"].startswith("S") and not int(status["ShdPnd"], 16):
            return False
        time.sleep(0.01)
    return False


def processes_named(marker: str) -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            name, arguments = (
                Path("/proc", pid, each).read_bytes() for each in ("comm", "cmdline")
            )
            if marker.encode()[:_MAX_PROCESS_NAME] in name or marker.encode() in arguments:
                found.append(int(pid))
    return found


def kill_tree(pid: int) -> None:
    """End a child of ours and its descendants. Each is stopped first, so that it starts no more."""
    with suppress(OSError):
        os.kill(pid, signal.SIGSTOP)
    for other in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            parent = Path("/proc", other, "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == pid:
                kill_tree(int(other))
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
