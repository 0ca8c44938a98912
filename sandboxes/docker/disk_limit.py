"""Holds a container to its limit on disk. The engine has a quota only on some file systems.

The holder watches from outside. Past the limit it lowers each process's limit on a file's size, so
that writes fail while files can still be read and removed. A process can raise that again, so a
container that goes on growing is killed.
"""

import os
import resource
import select
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypedDict

from tightbox.sandboxes.docker.disk_usage import (
    SMALL_FILE,
    DiskMeter,
    Members,
    Usage,
    root_overlay,
)
from tightbox.sandboxes.spec import GIB, MIB
from tightbox.system.ipc import Channel, ChannelClosed
from tightbox.system.syscalls import has_exited, pidfd_open, pidfd_send_signal

GRACE = 256 * MIB
"""What a container may add once its writes should fail, before it is killed."""

_SMALL_GRACE = 4 * MIB
_LEAST_ROOM = 16 * MIB
# Over twice the limit. It catches one that hides its files from most counts.
_MAX_EXCESS = 4 * GIB
# Bytes a second.
_MAX_FILL_RATE = 8 * GIB
_MIN_PAUSE, _MAX_PAUSE = 0.004, 0.025
_SECONDS_BETWEEN_COUNTS, _REST = 1.0, 20
# In seconds of processor time. It takes some hundred thousand files.
_SLOW_COUNT = 2.0


class DiskCheck(TypedDict):
    type: Literal["check"]


class DiskState(TypedDict):
    """Sent when it changes, and in answer to each `DiskCheck`."""

    type: Literal["changed", "checked"]
    max_file_size: int | None
    """None while the container is within its limit."""


def limit_file_size(pids: Iterable[int], size: int | None, *, as_owner: bool = False) -> None:
    """None lifts it. Without CAP_SYS_RESOURCE the kernel wants the process's own real ids."""
    for pid in pids:
        with suppress(OSError):
            try:
                if as_owner:
                    _take_real_ids(pid)
                soft, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
                if size is not None and not 0 <= hard < size:
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, hard))
                elif soft in (0, SMALL_FILE):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))
            finally:
                if as_owner:
                    os.setresuid(0, -1, -1)
                    os.setresgid(0, -1, -1)


def _take_real_ids(pid: int) -> None:
    with open(f"/proc/{pid}/status", "rb") as file:
        for line in file:
            if setter := {b"Uid:": os.setresuid, b"Gid:": os.setresgid}.get(line[:4]):
                setter(int(line.split()[1]), -1, -1)


def guarded_count(meter: DiskMeter, most: int, kill: Callable[[], None]) -> Usage:
    """A workload can make a count last as long as it likes, and must not fill the disk meanwhile.

    Others write there too, so this waits until the disk has lost `most`, or the last of its room.
    """
    free = meter.free()

    def look(*_: object) -> None:
        if (lost := free - meter.free()) > most or (lost > GRACE and meter.spare() <= 0):
            kill()

    signal.signal(signal.SIGPROF, look)
    signal.setitimer(signal.ITIMER_PROF, _SLOW_COUNT, _MAX_PAUSE)
    try:
        return meter.count()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@dataclass(frozen=True)
class Watched:
    """A running container, as the engine describes it."""

    id: str
    pid: int
    layer: str
    """The name of its overlay, where that is not its id."""
    places: Sequence[str]
    """What else it can write to on the engine's disk."""
    limit: int
    is_gvisor: bool


class DiskWatch:
    """What the container holds when this is made is its baseline, and is not counted."""

    def __init__(self, container: Watched, supervisor: Channel[DiskState, DiskCheck]) -> None:
        self._container, self._supervisor = container, supervisor
        self._process = pidfd_open(container.pid)
        self._members = Members(container.id)
        # One for each level of folders.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with open("/proc/self/mountinfo", "rb") as file:
            root, upper = root_overlay(os.fsdecode(file.read()), (container.id, container.layer))
        self._meter = DiskMeter(root, (upper, *container.places), self._members)
        self._baseline = self._meter.count().total
        self._free, self._room = self._meter.free(), self._limit(self._baseline) - self._baseline
        self._due, self._has_moved = 0.0, False
        self._at_limit: Usage | None = None
        self._max_file_size: int | None = None
        self._was_full = False

    def run(self) -> None:
        """Until the container or the supervisor ends. No container goes on unwatched."""
        events = select.poll()
        for fd in (self._process, self._supervisor.fileno()):
            events.register(fd, select.POLLIN)
        try:
            with suppress(ChannelClosed):
                while not has_exited(self._process, 0):
                    pause = min(max(self._room / _MAX_FILL_RATE, _MIN_PAUSE), _MAX_PAUSE)
                    is_asked = self._supervisor.fileno() in dict(events.poll(pause * 1000))
                    self._check()
                    if is_asked:
                        self._supervisor.receive()
                        if self._was_full:
                            self._apply()
                        self._report("checked")
        finally:
            self._kill()

    def _check(self) -> None:
        """Counting is dear, so it waits until the whole disk has lost what room there was."""
        free, self._free = self._free, self._meter.free()
        self._room -= max(free - self._free, 0)
        self._has_moved |= free != self._free
        if self._room < 0 or (self._has_moved and time.monotonic() > self._due):
            began = time.process_time()
            self._judge(self._count())
            cost = time.process_time() - began
            rest = cost if self._at_limit else max(_REST * cost, _SECONDS_BETWEEN_COUNTS)
            self._due, self._has_moved = time.monotonic() + rest, False
        elif self._at_limit and self._free > free:
            # Room that was made must be there for the next command.
            self._judge(self._count())

    def _count(self) -> Usage:
        return guarded_count(self._meter, self._container.limit + _MAX_EXCESS, self._kill)

    def _limit(self, used: int) -> int:
        """It is lower while the engine's disk is nearly full, but a small writer is spared."""
        on_this_disk = max(used + self._meter.spare(), self._baseline + _LEAST_ROOM)
        return min(self._baseline + self._container.limit, on_this_disk)

    def _judge(self, usage: Usage) -> None:
        limit = self._limit(usage.total)
        if usage.unseen > max(limit - usage.total, _LEAST_ROOM):
            # Failed writes would be scored as the agent's, and a killed trial is not scored.
            self._kill()
        if usage.total > limit and not self._at_limit:
            self._set(SMALL_FILE)
            # It went on writing during the count.
            self._at_limit = usage = self._count()
        if usage.total <= limit or not self._at_limit:
            self._at_limit, self._room = None, max(limit - usage.total - usage.unseen, 0)
            self._set(None)
            return
        first = self._at_limit = Usage(*map(min, self._at_limit, usage))
        self._room = _SMALL_GRACE
        # Small files are spared at first: a shell dies of a failed write, even just after `rm`.
        self._set(0 if usage.small > first.small + _SMALL_GRACE else SMALL_FILE)
        most = min(first.total + GRACE, self._baseline + 2 * self._container.limit + _MAX_EXCESS)
        if usage.total > most:
            self._kill()

    def _set(self, size: int | None) -> None:
        if size != self._max_file_size:
            self._max_file_size, self._was_full = size, True
            self._apply()
            self._report("changed")

    def _apply(self) -> None:
        """PID 1 gives it to new commands and, under gVisor, to those that run."""
        done = {self._container.pid}
        # A second round finds what was forked during the first.
        for _ in range(0 if self._container.is_gvisor else 2):
            done |= (new := set(self._members()) - done)
            limit_file_size(new, self._max_file_size, as_owner=True)

    def _report(self, kind: Literal["changed", "checked"]) -> None:
        self._supervisor.send({"type": kind, "max_file_size": self._max_file_size})

    def _kill(self) -> None:
        """The kernel ends the rest with it."""
        with suppress(ProcessLookupError):
            pidfd_send_signal(self._process, signal.SIGKILL)
