"""Measures a sandbox's memory from /proc, where it has no cgroup to count it.

It counts private pages, page tables, shared mappings, memfds and System V's objects, each once. As
with a cgroup, page cache and the sandbox's files are left out. /proc does not show the buffers of
pipes and sockets, nor shared pages that nothing maps or holds open, so this bounds an honest
workload and not a hostile one.

Work is done only as it is needed: none if no process has run, a sum of the kernel's counters if one
has, and a walk of the page tables only if that sum, which counts a fork's pages again, is too high.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

_KIB = 1024
_FIELD = re.compile(rb"^(\w+):\s+(\d+) kB$", re.MULTILINE)
# In smaps: the inode and the proportional size of a mapping that no file system holds.
_SHARED_MAPPING = re.compile(
    rb"^\S+ ...s \S+ \S+ (\d+) +(?:/dev/zero|/memfd:|\[anon_shmem:).*\n(?:.*\n)*?Pss: +(\d+)",
    re.MULTILINE,
)
_MAX_DESCRIPTORS = 16384
_HAS_NOT_EXECUTED = 0x40  # PF_FORKNOEXEC
_TICKS = os.sysconf("SC_CLK_TCK")
_SECONDS_TO_EXECUTE = 2
# How many times as long as a walk took to wait for the next: if the limit is at stake, and if only
# the peak is.
_REST, _LONG_REST = 4, 100
_MAX_REST_SECONDS = 1.0


class _Process(NamedTuple):
    folder: str
    """In /proc."""
    private: int
    """With pages that it shares with its forks."""
    shared: int
    tables: int
    memfds: dict[int, int]
    """The size of each, by inode."""

    @property
    def size(self) -> int:
        return self.private + self.tables + max(self.shared, sum(self.memfds.values()))


class MemorySampler:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._clocks: dict[int, int] = {}
        self._processes: dict[int, _Process] = {}
        self._objects = 0
        self._used = 0
        self._is_stale = False
        self._walked_at = self._walk_seconds = 0.0

    def used(self, pids: Sequence[int]) -> int:
        """Bytes. A figure over the limit comes only from a walk made by this very call."""
        if (clocks := dict(cpu_clocks(pids))) != self._clocks or self._used > self._limit:
            self._refresh(clocks)
        if not self._is_stale:
            return self._used
        sizes = [each.private + each.shared + each.tables for each in self._processes.values()]
        most = self._objects + sum(sizes)
        least = self._objects + max((each.private for each in self._processes.values()), default=0)
        rest = _LONG_REST * self._walk_seconds
        if most > self._limit:
            rest = min(_REST * self._walk_seconds, _MAX_REST_SECONDS)
        if max(least, self._used) > self._limit or time.monotonic() > self._walked_at + rest:
            self._walk()
        else:
            self._used = min(max(self._used, least), most)
        return self._used

    def largest(self, pids: Sequence[int]) -> int | None:
        self._refresh(dict(cpu_clocks(pids)))
        return max(self._processes, key=lambda pid: self._processes[pid].size, default=None)

    def _refresh(self, clocks: dict[int, int]) -> None:
        known, self._processes = self._processes, {}
        sizes: dict[int, int] = {}
        for pid, clock in clocks.items():
            folder, status = _status(pid)
            if pid in known and clock == self._clocks[pid]:
                memfds = known[pid].memfds
            else:
                # Only a process that has run can have opened one, or changed its size.
                sizes |= (memfds := dict(_memfds(folder)))
            private, tables = _private(status), status.get(b"VmPTE", 0)
            shared = status.get(b"RssShmem", 0)
            self._processes[pid] = _Process(folder, private, shared, tables, memfds)
        held: dict[int, int] = {}
        for process in self._processes.values():
            process.memfds.update({inode: sizes[inode] for inode in process.memfds.keys() & sizes})
            held |= process.memfds
        self._objects = sum(held.values()) + _system_v()
        self._clocks, self._is_stale = clocks, True

    def _walk(self) -> None:
        began = time.process_time()
        held = {inode for each in self._processes.values() for inode in each.memfds}
        shares = {pid: _share(each, held) for pid, each in self._processes.items()}
        self._used = self._objects
        for pid, (private, shared) in shares.items():
            # The share of a process that has ended or executed since then has passed to others.
            _, now = _status(pid)
            self._used += min(private, _private(now) + now.get(b"VmPTE", 0))
            self._used += min(shared, now.get(b"RssShmem", 0))
        self._walked_at, self._walk_seconds = time.monotonic(), time.process_time() - began
        self._is_stale = False


def cpu_clocks(pids: Sequence[int]) -> Iterator[tuple[int, int]]:
    for pid in pids:
        with suppress(OSError):
            # The clock that clock_getcpuclockid(3) would name.
            yield pid, time.clock_gettime_ns(~pid << 3 | 2)


def live_folder(pid: int) -> str:
    """In /proc: its own, or that of another thread if its first has exited."""
    return _status(pid)[0]


def state_of(pid: int) -> bytes:
    """Empty if it has gone."""
    return b"".join(_stat(f"/proc/{pid}")[:1])


def _status(pid: int) -> tuple[str, dict[bytes, int]]:
    """A process whose first thread has exited shows its memory only under the others."""
    if status := _sizes(f"/proc/{pid}/status"):
        return f"/proc/{pid}", status
    for thread in _threads(pid):
        if status := _sizes(f"{thread}/status"):
            return thread, status
    return f"/proc/{pid}", {}


def _private(status: dict[bytes, int]) -> int:
    return status.get(b"RssAnon", 0) + status.get(b"VmSwap", 0)


def _share(process: _Process, counted: set[int]) -> tuple[int, int]:
    """Its part of the private pages, and of the shared ones that are not `counted` by inode."""
    if _borrows_memory(process.folder):
        return 0, 0
    sizes = _sizes(f"{process.folder}/smaps_rollup")
    if b"Pss_Anon" not in sizes:
        # It runs a program that nobody in the sandbox may read.
        return process.private + process.tables, process.shared
    mappings = _SHARED_MAPPING.findall(_read(f"{process.folder}/smaps")) if process.shared else ()
    shared = sum(int(size) * _KIB for inode, size in mappings if int(inode) not in counted)
    return sizes[b"Pss_Anon"] + sizes.get(b"SwapPss", 0) + process.tables, shared


def _borrows_memory(folder: str) -> bool:
    """Between vfork and exec a child shows all its parent's memory, while the parent waits."""
    if not (fields := _stat(folder)) or not int(fields[6]) & _HAS_NOT_EXECUTED:
        return False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / _TICKS
    states = (_stat(thread)[:1] for thread in _threads(int(fields[1])))
    return age < _SECONDS_TO_EXECUTE and [b"D"] in states


def _memfds(folder: str) -> Iterator[tuple[int, int]]:
    with suppress(OSError), os.scandir(f"{folder}/fd") as entries:
        for entry in islice(entries, _MAX_DESCRIPTORS):
            with suppress(OSError):
                if os.readlink(entry.path).startswith("/memfd:"):
                    status = os.stat(entry.path)
                    yield status.st_ino, status.st_blocks * 512


def _system_v() -> int:
    total = 0
    for table, columns in (("shm", (b"rss", b"swap")), ("msg", (b"cbytes",))):
        names, *rows = (line.split() for line in _read(f"/proc/sysvipc/{table}").split(b"\n"))
        total += sum(int(row[names.index(name)]) for row in rows if row for name in columns)
    return total


def _threads(pid: int) -> list[str]:
    with suppress(OSError):
        return [f"/proc/{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task")]
    return []


def _stat(folder: str) -> list[bytes]:
    """The fields from the state onwards."""
    return _read(f"{folder}/stat").rpartition(b")")[2].split()


def _sizes(path: str) -> dict[bytes, int]:
    return {name: int(size) * _KIB for name, size in _FIELD.findall(_read(path))}


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
