"""Holds a sandbox to its limit on disk where the kernel cannot: on a plain folder of the host.

The sandbox cannot have grown by more than the host's disk has, which is cheap to ask. Only when
that growth could have taken half of the room that was left does PID 1 count the files, and it
stops the workload meanwhile. Past the limit, the commands that wrote are killed.

Some files have no size that PID 1 can read, and some processes will not stay stopped. While there
are such, the sandbox is also charged for what the disk has grown by and the count does not explain.
"""

import errno
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tightbox.sandboxes.init import monitor
from tightbox.sandboxes.init.disk import Disk
from tightbox.sandboxes.init.listener import Call, Handler
from tightbox.sandboxes.init.memory import cpu_clocks, state_of
from tightbox.sandboxes.init.nameless import Nameless
from tightbox.sandboxes.spec import MIB, ResolvedLimits, spare_room
from tightbox.system import syscalls
from tightbox.system.descent import sizes_beneath

UNWATCHED_ALLOCATION = 64 * 1024
"""Up to this size, `fallocate` takes room no faster than writing does."""

# Those that punch a hole or collapse a range.
_FREEING_MODES = 0x2 | 0x8
_SECONDS_TO_STOP = (0.02, 0.5)
_NAMES_BETWEEN_LOOKS = 512
# Another program may free room as fast as the sandbox takes it, so the files are also counted by
# the clock: no sooner than this, nor than so many times as long as the last count took.
_MIN_REST_SECONDS, _REST = 5.0, 200


class Amount(NamedTuple):
    size: int
    files: int

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.size + other.size, self.files + other.files)

    def minus(self, other: "Amount") -> "Amount":
        return Amount(self.size - other.size, self.files - other.files)

    def exceeds(self, other: "Amount") -> bool:
        return self.size > other.size or self.files > other.files

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(*map(max, self, other))


_NOTHING = Amount(0, 0)
_LEAST_STEP = Amount(MIB, 256)
# Once a sandbox has grown by this much since it passed its limit, all its processes are killed.
_PATIENCE = Amount(64 * MIB, 2048)


class MeasuredDisk(Disk):
    def __init__(self, limits: ResolvedLimits, stage: int) -> None:
        self._limit, self._stage = Amount(limits.disk, limits.files), stage
        self.fds = (stage,)
        self._requests: deque[Call] = deque()
        self._uses_landlock = False
        # As of the last count.
        self._seen = self._own_files = _NOTHING
        self._unseen = 0
        self._mapped: set[int] = set()
        self._written: Counter[int] = Counter()
        self._activity: object = None
        self._due = 0.0
        self._host_then = _NOTHING
        # Since then. What is freed is not taken off, since that may be another program's doing.
        self._growth = self._host = _NOTHING
        self._spare = 0
        # What was in use when the limit was passed, and when it was last enforced.
        self._passed_at: Amount | None = None
        self._enforced_at = _NOTHING

    def start(self) -> None:
        self._seen = self._own_files = self._walk(lambda: False)[0]
        self._look_at_host()
        self._restart(0)

    def handlers(self, wake: Callable[[], None]) -> dict[str, Handler]:
        def allocate(call: Call) -> None:
            self._requests.append(call)
            wake()

        def add_rule(call: Call) -> None:
            # A rule keeps a deleted file on disk, and nothing in /proc shows it.
            self._uses_landlock = True
            call.proceed()

        return {"fallocate": allocate, "landlock_add_rule": add_rule}

    def in_memory(self) -> int:
        return 0

    def check(self, on_hit: Callable[[], None]) -> int:
        self._look_at_host()
        if self._growth.exceeds(self._step()) or self._has_grown_quietly():
            self._count(on_hit)
        for _ in range(len(self._requests)):
            self._answer(self._requests.popleft(), on_hit)
        return max(self._room().size - self._growth.size, 0)

    @property
    def _used(self) -> Amount:
        return self._seen.minus(self._own_files).plus(Amount(self._unseen, 0))

    def _room(self) -> Amount:
        """As of the last count."""
        room = self._limit.minus(self._used)
        return Amount(min(room.size, self._spare + self._growth.size), room.files)

    def _step(self) -> Amount:
        return Amount(*(each // 2 for each in self._room())).at_least(_LEAST_STEP)

    def _look_at_host(self) -> None:
        disk = os.fstatvfs(self._stage)
        now = Amount((disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree)
        self._growth = self._growth.plus(now.minus(self._host).at_least(_NOTHING))
        self._host, self._spare = now, spare_room(disk)

    def _restart(self, seconds_taken: float) -> None:
        self._growth, self._host_then = _NOTHING, self._host
        self._due = time.monotonic() + max(_MIN_REST_SECONDS, _REST * seconds_taken)

    def _has_grown_quietly(self) -> bool:
        """This count stops nobody, so a workload could dodge it. It only calls for a true one."""
        if (began := time.monotonic()) < self._due:
            return False
        found = self._seen if _activity() == self._activity else self._walk(self._is_urgent)[0]
        self._due = time.monotonic() + max(_MIN_REST_SECONDS, _REST * (time.monotonic() - began))
        return found.minus(self._seen).exceeds(self._step())

    def _is_urgent(self) -> bool:
        self._look_at_host()
        return self._growth.exceeds(self._step())

    def _answer(self, call: Call, on_hit: Callable[[], None]) -> None:
        """One `fallocate` could fill the host's disk between two checks."""
        fd, mode, offset, size = call.arguments[:4]
        if mode & _FREEING_MODES or max(offset, size) >= 2**63:
            call.proceed()
            return
        needed = size
        with suppress(OSError):
            needed = _needed_on_stage(f"/proc/{call.thread}/fd/{fd & 0xFFFFFFFF}", offset, size)
        if needed and needed > self._room().size - self._growth.size:
            self._count(on_hit)
        # Whichever file it seems to be for: another thread may yet swap the descriptor.
        if size > self._spare or (needed and needed > self._room().size):
            on_hit()
            call.fail(errno.ENOSPC)
        else:
            self._growth = self._growth.plus(Amount(needed, 0))
            call.proceed()

    def _count(self, on_hit: Callable[[], None]) -> None:
        if _activity() == self._activity:
            self._restart(0)
            return
        began, before = time.monotonic(), self._used
        with _held() as hold:
            for seconds in _SECONDS_TO_STOP:
                is_whole = self._measure(hold, seconds)
                # No command is killed on a guess before it has had time to finish a long write.
                if is_whole or self._seen.minus(self._own_files).exceeds(self._limit):
                    break
                if not _NOTHING.exceeds(self._room()):
                    break
            written = _written_by_tree()
            self._enforce(self._used.minus(before), written - self._written, on_hit)
            self._written, self._activity = written, _activity()
        self._restart(time.monotonic() - began)

    def _measure(self, hold: Callable[[], bool], seconds: float) -> bool:
        """Returns whether the workload stood still for it."""

        def is_running_away() -> bool:
            self._look_at_host()
            is_far_over = self._growth.exceeds(self._room().at_least(_NOTHING).plus(_PATIENCE))
            return is_far_over and not hold()

        deadline = time.monotonic() + seconds
        while not hold() and time.monotonic() < deadline:
            time.sleep(0.0005)
        activity = _activity()
        nameless = Nameless(monitor.processes(), os.fstat(self._stage).st_dev)
        seen, is_whole = self._walk(is_running_away)
        seen = seen.plus(Amount(sum(nameless.sizes.values()), len(nameless.sizes)))
        is_whole &= activity == _activity()
        self._look_at_host()

        unexplained = self._host.minus(self._host_then).size - seen.minus(self._seen).size
        may_have_grown = nameless.may_grow_unseen or self._uses_landlock or not is_whole
        if may_have_grown or nameless.mapped - self._mapped:
            self._unseen = max(self._unseen + unexplained, 0)
        else:
            self._unseen = max(self._unseen + min(unexplained, 0), 0) if nameless.mapped else 0
        self._seen, self._mapped = seen, nameless.mapped
        self._restart(0)
        return is_whole

    def _walk(self, should_end: Callable[[], bool]) -> tuple[Amount, bool]:
        """What was found, and whether that is all."""
        size = files = 0
        with suppress(OSError):
            for files, each in enumerate(sizes_beneath(self._stage), 1):
                size += each
                if not files % _NAMES_BETWEEN_LOOKS and should_end():
                    break
            else:
                return Amount(size, files), True
        return Amount(size, files), False

    def _enforce(self, grown: Amount, written: Counter[int], on_hit: Callable[[], None]) -> None:
        """A sandbox that is over its limit can still run commands, such as one that makes room."""
        used = self._used
        if not _NOTHING.exceeds(self._room()):
            self._passed_at = None
            return
        if self._passed_at is None and grown.exceeds(_NOTHING):
            self._passed_at = used
        elif self._passed_at is None or not used.exceeds(self._enforced_at.plus(_LEAST_STEP)):
            return
        self._enforced_at = used
        on_hit()
        if used.exceeds(self._passed_at.plus(_PATIENCE)):
            monitor.signal_everything(signal.SIGKILL)
        for pid, key in monitor.marks():
            # A service that only keeps a log is spared.
            if written[key] > max(grown.size, MIB) // 4:
                _signal(pid, signal.SIGKILL)


def _needed_on_stage(path: str, offset: int, size: int) -> int:
    with syscalls.closing_fd(os.open(path, os.O_PATH)) as file:
        if syscalls.file_system_type(file) != syscalls.OVERLAYFS_SUPER_MAGIC:
            return 0
        status = os.fstat(file)
    return size - max(min(min(status.st_size, status.st_blocks * 512) - offset, size), 0)


def _activity() -> object:
    """It changes whenever a process has run."""
    return monitor.newest_process(), dict(cpu_clocks(monitor.processes()))


def _written_by_tree() -> Counter[int]:
    """A process's figure includes the children that it has waited for."""
    written: Counter[int] = Counter()
    for pid, key in monitor.marks():
        try:
            with open(f"/proc/{pid}/io", "rb") as file:
                written[key] += int(file.read().partition(b"\nwrite_bytes:")[2].split()[0])
        except PermissionError:
            # Such as a copy into the sandbox. It is taken to write a byte in each nanosecond.
            written[key] += sum(clock for _, clock in cpu_clocks([pid])) * (state_of(pid) != b"Z")
        except (OSError, IndexError):
            pass
    return written


@contextmanager
def _held() -> Iterator[Callable[[], bool]]:
    """Gives a function that stops whatever runs, and says whether nothing did.

    Parents stop first and go on last, so that no shell sees its job stopped.
    """
    stopped: dict[int, None] = {}

    def hold() -> bool:
        is_still = True
        for pid in sorted(monitor.processes()):
            if (state := state_of(pid)) not in (b"T", b"t"):
                stopped[pid] = None
                _signal(pid, signal.SIGSTOP)
                # One that waits in the kernel stops when that ends.
                is_still &= state in (b"D", b"Z", b"")
        return is_still

    try:
        yield hold
    finally:
        for pid in reversed(stopped):
            _signal(pid, signal.SIGCONT)


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
