"""Reads and writes cgroup files. It is all that the fork server and PID 1 need of cgroups.

The kernel's control files are never created, and take each value in one write.
"""

import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tightbox.system.syscalls import CLONE_NEWCGROUP, closing_fd, pidfd_open, pidfd_send_signal

JOIN, LEAVE = "join-", "leave-"
_KERNEL_PARTS = ("kernel_stack", "pagetables", "percpu", "vmalloc")

HOME_NAME = re.compile(r"tightbox-[0-9a-f]{16}")


def read(folder: str, name: str) -> str:
    return Path(folder, name).read_bytes().decode()


def write(folder: str, name: str, value: object) -> None:
    path = os.path.join(folder, name)
    try:
        with closing_fd(os.open(path, os.O_WRONLY)) as fd:
            os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def has(folder: str, name: str) -> bool:
    return os.path.exists(os.path.join(folder, name))


def counters(text: str) -> dict[str, int]:
    """Parse lines of a name and a number."""
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def members(folder: str) -> list[int]:
    """The processes of one cgroup. On v2, each that this PID namespace cannot see is a 0."""
    return [int(pid) for pid in read(folder, "cgroup.procs").split()]


def enter_namespace(handles: dict[str, int]) -> None:
    """Enter a cgroup namespace whose root is the sandbox's cgroup, and stay outside that cgroup.

    A namespace starts where its maker is, so this steps in and out. It then closes the way out.
    """
    Gauges(handles).join()
    os.unshare(CLONE_NEWCGROUP)
    for name in [each for each in handles if each.startswith(LEAVE)]:
        with closing_fd(handles.pop(name)) as way_out:
            os.write(way_out, b"0")


class Gauges:
    """A sandbox's cgroup as its PID 1 sees it: through descriptors that the supervisor opened.

    PID 1 stays outside the cgroup and can open and import nothing, so this only reads and writes.
    The kernel judges a write by the rights and namespaces of whoever opened the file.
    """

    def __init__(self, handles: Mapping[str, int]) -> None:
        self._handles = dict(handles)

    def join(self) -> None:
        """Move the calling process, which must have one thread, into the cgroup."""
        for name, fd in self._handles.items():
            if name.startswith(JOIN):
                os.write(fd, b"0")

    def memory(self) -> tuple[int, int] | None:
        """Private bytes, and shared bytes (which include files in a tmpfs). No page cache."""
        stat = counters(self._read("memory"))
        if "rss" in stat:
            # v1 gives kernel memory only as one sum with the slab.
            return stat["rss"], stat.get("shmem", 0)
        if "anon" not in stat:
            return None
        # The slab is left out: it holds the inodes of a tmpfs, which count as disk. The kernel's
        # total, which also has pipe buffers, came with Linux 5.18.
        kernel = max(
            stat.get("kernel", 0) - stat.get("slab", 0),
            sum(stat.get(part, 0) for part in _KERNEL_PARTS),
        )
        return stat["anon"] + stat.get("sock", 0) + kernel, stat.get("shmem", 0)

    def peak(self) -> int | None:
        """The most that was ever charged, with page cache and files in a tmpfs."""
        text = self._read("peak")
        return int(text) if text else None

    def hits(self) -> dict[str, int]:
        """For each limit, how often the kernel has killed, refused a fork, or throttled."""
        return {
            "memory": counters(self._read("oom")).get("oom_kill", 0),
            "processes": counters(self._read("forks")).get("max", 0),
            "cpus": counters(self._read("cpu")).get("nr_throttled", 0),
        }

    def tasks(self) -> int | None:
        """Processes and threads."""
        text = self._read("tasks")
        return int(text) if text else None

    def _read(self, name: str) -> str:
        try:
            return os.pread(self._handles[name], 16384, 0).decode()
        except (KeyError, OSError):
            return ""


def sweep(paths: Sequence[str], seconds: float = 5) -> None:
    """Empty and remove supervisors' homes. Never raises, and ignores any other path."""
    homes = [each for each in paths if HOME_NAME.fullmatch(os.path.basename(each))]
    deadline = time.monotonic() + seconds
    while folders := [each for home in homes for each, _, _ in os.walk(home, topdown=False)]:
        # On v1 a frozen process dies only once thawed. Killed first, it runs no further.
        for step in (_kill, _thaw, os.rmdir):
            for folder in folders:
                with suppress(OSError):
                    step(folder)
        if time.monotonic() > deadline or not any(map(os.path.exists, homes)):
            return
        time.sleep(0.005)


def _kill(folder: str) -> None:
    if has(folder, "cgroup.kill"):
        write(folder, "cgroup.kill", 1)
        return
    home = os.fsencode(f"/{HOME_NAME.findall(folder)[-1]}")
    for pid in filter(None, members(folder)):
        with suppress(OSError), closing_fd(pidfd_open(pid)) as process:
            # The number may have gone to another process since it was listed.
            if home in Path(f"/proc/{pid}/cgroup").read_bytes():
                pidfd_send_signal(process, signal.SIGKILL)


def _thaw(folder: str) -> None:
    write(folder, "freezer.state", "THAWED")
