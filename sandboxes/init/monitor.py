"""Noticing that a limit was hit, and keeping memory and disk apart.

The disk is a tmpfs, so the cgroup can bound only the sum of the two. PID 1, which stands outside
the cgroup, holds memory to its own share, and looks more often as less of it is left.

Finding and ending all that a command started, however it has detached itself.

A command is marked by its limit on real-time CPU, which binds nothing in a sandbox. Every child
inherits the mark, and none can raise it. Marks fall from one command to the next, so a process that
lowers its own has one that was never issued, and is ended with any tree.
"""

import os
import resource
import select
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from tightbox.sandboxes.cgroups.fs import Gauges
from tightbox.sandboxes.spec import GIB, ResolvedLimits
from tightbox.system.syscalls import pidfd_open

_MARK_LINE = b"Max realtime timeout"
_DYING_MILLISECONDS = 2000
_QUIET_ROUNDS = 8

# Bytes a second: more than one process can touch.
_FASTEST_FILLING = 8 * GIB
_SHORTEST_PAUSE, SHORTEST_IDLE_PAUSE, _MAX_PAUSE = 0.002, 0.02, 0.25
_CROWDED_SECONDS = 2.0
_CROWDED_SHARE = 0.9
try:
    resource.setrlimit(_MARK := resource.RLIMIT_RTTIME, resource.getrlimit(resource.RLIMIT_RTTIME))
except (OSError, ValueError):
    # gVisor lets nobody set that limit. It keeps this one, and does not enforce it.
    _MARK = resource.RLIMIT_RSS
_, _HIGHEST = resource.getrlimit(_MARK)
_FIRST_MARK = 2**62 if _HIGHEST < 0 else _HIGHEST


def mark_tree(key: int) -> None:
    mark = max(_FIRST_MARK - key, 0)
    resource.setrlimit(_MARK, (mark, mark))


def signal_everything(number: int) -> None:
    if _has_own_processes():
        with suppress(ProcessLookupError):
            os.kill(-1, number)


def kill_tree(key: int, last_key: int, *, keep_stopped: bool) -> None:
    killed: set[int] = set()

    def kill_members() -> bool:
        members = {pid for pid, mark in _marks() if mark == key or not 0 <= mark <= last_key}
        for pid in (new := members - killed):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed.update(new)
        return bool(new)

    for _ in range(_QUIET_ROUNDS):
        newest = _newest_process()
        if not kill_members() and newest == _newest_process():
            break
    else:
        # Something forks faster than it can be listed, so everything is held still for a moment.
        signal_everything(signal.SIGSTOP)
        kill_members()
        if not keep_stopped:
            signal_everything(signal.SIGCONT)
    if not keep_stopped:
        for pid in killed:
            _wait_for(pid)


def largest_tree() -> int | None:
    sizes: Counter[int] = Counter()
    for pid, key in _marks():
        with suppress(OSError):
            sizes[key] += os.stat(f"/proc/{pid}/task").st_nlink - 2
    return max(sizes, key=sizes.__getitem__, default=None)


def kill_largest_process() -> None:
    """As the kernel would, when memory runs out."""
    pages = {pid: _resident_pages(pid) for pid in _processes()}
    if pages:
        with suppress(ProcessLookupError):
            os.kill(victim := max(pages, key=pages.__getitem__), signal.SIGKILL)
            _wait_for(victim)


def _resident_pages(pid: int) -> int:
    # A process whose first thread has exited shows its memory only under the others.
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            sizes = _read(f"/proc/{pid}/task/{thread}/statm").split()
            if sizes and int(sizes[1]):
                return int(sizes[1])
    return 0


def _has_own_processes() -> bool:
    # The audit's sabotage takes the PID namespace away. Then no stranger may be touched.
    return os.getpid() == 1


def _processes() -> list[int]:
    names = os.listdir("/proc") if _has_own_processes() else []
    return [int(name) for name in names if name.isdigit() and name != "1"]


def _marks() -> Iterator[tuple[int, int]]:
    """Each process, and the key of the command that it came from."""
    for pid in _processes():
        if _MARK != resource.RLIMIT_RTTIME:
            with suppress(OSError):
                if (most := resource.prlimit(pid, _MARK)[1]) != _HIGHEST:
                    yield pid, _FIRST_MARK - most
            continue
        _, found, rest = _read(f"/proc/{pid}/limits").partition(_MARK_LINE)
        # A child of PID 1 that has not marked itself yet has no limit.
        if found and (mark := rest.split()[1]).isdigit():
            yield pid, _FIRST_MARK - int(mark)


def _newest_process() -> bytes:
    return _read("/proc/loadavg").rpartition(b" ")[2]


def _wait_for(pid: int) -> None:
    with suppress(OSError), open(pidfd_open(pid), "rb", buffering=0) as process:
        ending = select.poll()
        ending.register(process)
        ending.poll(_DYING_MILLISECONDS)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


class LimitWatch:
    def __init__(
        self,
        limits: ResolvedLimits,
        gauges: Gauges,
        on_hit: Callable[[str], None],
        on_crowding: Callable[[], None],
    ) -> None:
        """`on_crowding` is told when the sandbox has stayed at its limit of processes."""
        self._limits = limits
        self._gauges = gauges
        self._on_hit = on_hit
        self._on_crowding = on_crowding
        self._counts = self._read_counts()
        self._own_disk = self._disk()[0]
        self._crowded_since: float | None = None
        self._room = 0
        self.disk_is_full = False
        self._most_seen = 0

    def look(self) -> float:
        """Returns the seconds until the next look is due."""
        counts, self._counts = self._counts, self._read_counts()
        for name, count in self._counts.items():
            if count > counts[name]:
                self._on_hit(name)
                if name == "processes" and self._crowded_since is None:
                    self._crowded_since = time.monotonic()
        self._watch_crowding()
        room, self._room = self._room, min(self._watch_memory(), self._watch_disk())
        shortest = _SHORTEST_PAUSE if self._room < room else SHORTEST_IDLE_PAUSE
        return min(max(self._room / _FASTEST_FILLING, shortest), _MAX_PAUSE)

    def peak(self, largest_process: int) -> int:
        """A short burst can fall between two looks. Then the lower of two bounds stands for it."""
        return max(self._most_seen, min(largest_process, self._gauges.peak() or largest_process))

    def _read_counts(self) -> dict[str, int]:
        return {
            "memory": self._gauges.oom_kills(),
            "processes": self._gauges.refused_forks(),
            "cpus": self._gauges.throttled_periods(),
        }

    def _watch_crowding(self) -> None:
        if self._crowded_since and time.monotonic() > self._crowded_since + _CROWDED_SECONDS:
            self._crowded_since = None
            if (self._gauges.tasks() or 0) >= _CROWDED_SHARE * self._limits.processes:
                self._on_crowding()

    def _watch_memory(self) -> int:
        """Returns the room that is left."""
        used, most = self._memory(), self._limits.memory
        if used is None:
            return most
        if used > most:
            # The two gauges are not read at one instant, so an excess must be seen twice.
            used = min(used, self._memory() or 0)
        self._most_seen = max(self._most_seen, used)
        if used > most:
            self._on_hit("memory")
            kill_largest_process()
        return most - used

    def _memory(self) -> int | None:
        before = self._disk()[0]
        if (reading := self._gauges.memory()) is None:
            return None
        private, shared = reading
        # The workload may have removed some of a copied workspace.
        files = max(max(before, self._disk()[0]) - self._own_disk, 0)
        return private + max(shared - files, 0)

    def _watch_disk(self) -> int:
        _, room, files_left = self._disk()
        was_full, self.disk_is_full = self.disk_is_full, not (room and files_left)
        if self.disk_is_full and not was_full:
            self._on_hit("disk")
        return room

    def _disk(self) -> tuple[int, int, int]:
        """Bytes used, bytes free and files left. An overlay answers for its upper layer."""
        disk = os.statvfs("/")
        used = disk.f_blocks - disk.f_bfree
        return used * disk.f_frsize, disk.f_bfree * disk.f_frsize, disk.f_ffree
