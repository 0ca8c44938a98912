"""Watches a sandbox's limits from its PID 1, and kills process trees.

A tree is all that a command started, however it has detached itself. A command is marked by its
limit on real-time CPU, which binds nothing in a sandbox. Every child inherits the mark, and none
can raise it. Marks fall from one command to the next, so a process that lowers its own has one that
was never issued, and is killed with any tree.
"""

import os
import resource
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from tightbox.sandboxes.cgroups.fs import Gauges
from tightbox.sandboxes.cgroups.view import ShownUsage
from tightbox.sandboxes.init.disk import Disk, shared_memory_used
from tightbox.sandboxes.init.memory import MemorySampler
from tightbox.sandboxes.spec import GIB, SAMPLING, ResolvedLimits
from tightbox.system.syscalls import closing_fd, has_exited, pidfd_open

_MARK_LINE = b"Max realtime timeout"
_DYING_MILLISECONDS = 2000
_QUIET_ROUNDS = 8

# Bytes a second: more than one process can touch.
_MAX_FILL_RATE = 8 * GIB
_MIN_PAUSE, MIN_IDLE_PAUSE, _MAX_PAUSE = 0.002, 0.02, 0.25
_REST = 4
_AT_LIMIT_SECONDS = 2.0
_AT_LIMIT_SHARE = 0.9
try:
    resource.setrlimit(_MARK := resource.RLIMIT_RTTIME, resource.getrlimit(resource.RLIMIT_RTTIME))
except (OSError, ValueError):
    # gVisor lets nobody set that limit. It keeps this one, and does not enforce it.
    _MARK = resource.RLIMIT_RSS
_, _HIGHEST = resource.getrlimit(_MARK)
_FIRST_MARK = 2**62 if _HIGHEST < 0 else _HIGHEST


def mark_tree(key: int) -> None:
    """Mark this process, and all that it will start, as belonging to a command."""
    mark = max(_FIRST_MARK - key, 0)
    resource.setrlimit(_MARK, (mark, mark))


def signal_everything(number: int) -> None:
    if has_own_processes():
        with suppress(ProcessLookupError):
            os.kill(-1, number)


def kill_tree(key: int, last_key: int, *, keep_stopped: bool) -> None:
    killed: set[int] = set()

    def kill_members() -> bool:
        members = {pid for pid, mark in marks() if mark == key or not 0 <= mark <= last_key}
        for pid in (new := members - killed):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed.update(new)
        return bool(new)

    for _ in range(_QUIET_ROUNDS):
        newest = newest_process()
        if not kill_members() and newest == newest_process():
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
    """The key of the command whose tree has the most threads."""
    sizes: Counter[int] = Counter()
    for pid, key in marks():
        with suppress(OSError):
            sizes[key] += os.stat(f"/proc/{pid}/task").st_nlink - 2
    return max(sizes, key=sizes.__getitem__, default=None)


def has_own_processes() -> bool:
    # Without a PID namespace, as under one sabotage, the other processes are the host's.
    return os.getpid() == 1


def processes() -> list[int]:
    names = os.listdir("/proc") if has_own_processes() else []
    return [int(name) for name in names if name.isdigit() and name != "1"]


def marks() -> Iterator[tuple[int, int]]:
    """Each process, and the key of the command that it came from."""
    for pid in processes():
        if _MARK != resource.RLIMIT_RTTIME:
            with suppress(OSError):
                if (most := resource.prlimit(pid, _MARK)[1]) != _HIGHEST:
                    yield pid, _FIRST_MARK - most
            continue
        _, found, rest = _read(f"/proc/{pid}/limits").partition(_MARK_LINE)
        # A child of PID 1 that has not marked itself yet has no limit.
        if found and (mark := rest.split()[1]).isdigit():
            yield pid, _FIRST_MARK - int(mark)


def newest_process() -> bytes:
    return _read("/proc/loadavg").rpartition(b" ")[2]


def _wait_for(pid: int) -> None:
    with suppress(OSError), closing_fd(pidfd_open(pid)) as process:
        has_exited(process, _DYING_MILLISECONDS)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


class LimitMonitor:
    """Notices that a limit was hit, and keeps memory and disk apart.

    A cgroup can bound only the sum of memory and a tmpfs, or of memory and page cache. PID 1, which
    stands outside the cgroup, holds memory to its own share, and checks more often as less of it is
    left. With no cgroup, those checks are all that holds it.
    """

    def __init__(
        self,
        limits: ResolvedLimits,
        gauges: Gauges,
        on_hit: Callable[[str], None],
        on_process_limit: Callable[[], None],
        shown: ShownUsage | None,
        disk: Disk,
    ) -> None:
        """`on_process_limit` is told when the sandbox has stayed at its limit of processes."""
        self._limits = limits
        self._gauges = gauges
        self._on_hit = on_hit
        self._on_process_limit = on_process_limit
        self._shown = shown
        self._sampler = MemorySampler(limits.memory)
        self._is_sampled = limits.mechanisms.get("memory") == SAMPLING
        self._counts = gauges.hits()
        self._disk = disk
        self._at_limit_since: float | None = None
        self._room = 0
        self._max_seen = 0

    def check(self) -> float:
        """Returns the seconds until the next check is due."""
        began = time.process_time()
        counts, self._counts = self._counts, self._gauges.hits()
        for name, count in self._counts.items():
            if count > counts[name]:
                self._on_hit(name)
                if name == "processes" and self._at_limit_since is None:
                    self._at_limit_since = time.monotonic()
        self._check_processes()
        room, self._room = self._room, min(self._check_memory(), self._disk.check(self._hit_disk))
        shortest = _MIN_PAUSE if self._room < room else MIN_IDLE_PAUSE
        # Sampling costs more with every process, and must leave PID 1 time for its other work.
        shortest = max(shortest, _REST * (time.process_time() - began))
        return min(max(self._room / _MAX_FILL_RATE, shortest), _MAX_PAUSE)

    def peak(self, largest_process: int) -> int:
        """A short burst can fall between two checks. Then the lower of two bounds stands for it."""
        return max(self._max_seen, min(largest_process, self._gauges.peak() or largest_process))

    def _check_processes(self) -> None:
        if self._at_limit_since and time.monotonic() > self._at_limit_since + _AT_LIMIT_SECONDS:
            self._at_limit_since = None
            if (self._gauges.tasks() or 0) >= _AT_LIMIT_SHARE * self._limits.processes:
                self._on_process_limit()

    def _check_memory(self) -> int:
        """Returns the room that is left."""
        used, most = self._memory(), self._limits.memory
        if used is None:
            return most
        if used > most:
            # The gauges are not read at one instant, so an excess must be seen twice.
            used = min(used, self._memory() or 0)
        self._max_seen = max(self._max_seen, used)
        if self._shown:
            self._shown.show(min(used, most))
        if used > most:
            self._on_hit("memory")
            self._kill_largest_process()
        return most - used

    def _kill_largest_process(self) -> None:
        """As the kernel would, when memory runs out."""
        if victim := self._sampler.largest(processes()):
            with suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
                _wait_for(victim)

    def _memory(self) -> int | None:
        if self._is_sampled:
            files = shared_memory_used() if self._limits.is_on_disk else 0
            return self._sampler.used(processes()) + files
        before = self._disk.in_memory()
        if (reading := self._gauges.memory()) is None:
            return None
        private, shared = reading
        return private + max(shared - max(before, self._disk.in_memory()), 0)

    def _hit_disk(self) -> None:
        self._on_hit("disk")
