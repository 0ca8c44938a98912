"""Holds a sandbox to its limit on disk where the kernel cannot: on a plain folder of the host.

The sandbox cannot have grown by more than the host's disk has, which is cheap to ask. When that
growth could have taken half of the room that was left, PID 1 counts the files. Programs can tell
when they are stopped, so the workload runs on meanwhile. Only a count that would have it killed is
made again with the workload standing still.

The host's growth is never charged, since it may be a neighbour's. A deleted file that is only
mapped, or waits in a socket, has no size that PID 1 can read, so this bounds an honest workload and
not a hostile one.
"""

import errno
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tightbox.sandboxes.init import monitor
from tightbox.sandboxes.init.disk import Disk
from tightbox.sandboxes.init.listener import Call, Handler
from tightbox.sandboxes.init.memory import cpu_clocks, live_folder, state_of
from tightbox.sandboxes.spec import MIB, ResolvedLimits, spare_room
from tightbox.system import syscalls
from tightbox.system.descent import sizes_beneath

UNWATCHED_ALLOCATION = 64 * 1024
"""Up to this size, `fallocate` takes room no faster than writing does."""

# Those that punch a hole or collapse a range.
_FREEING_MODES = 0x2 | 0x8
_SECONDS_TO_STOP, _SECONDS_TO_ALLOCATE = 0.02, 0.25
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
        self._granted: deque[Callable[[], int]] = deque(maxlen=256)
        # As of the last count.
        self._used = self._own_files = _NOTHING
        self._activity: object = None
        self._due = 0.0
        # Since then. What is freed is not taken off, since that may be another program's doing.
        self._growth = self._host = _NOTHING
        self._spare = 0
        # What was in use when the limit was passed, and when it was last enforced.
        self._passed_at: Amount | None = None
        self._enforced_at = _NOTHING
        # By each command's tree, when the sandbox was last within its limit.
        self._written: Counter[int] = Counter()

    def start(self) -> None:
        self._own_files = self._walk(lambda: False)[0]
        self._look_at_host()
        self._restart(0)

    def handlers(self, wake: Callable[[], None]) -> dict[str, Handler]:
        def allocate(call: Call) -> None:
            self._requests.append(call)
            wake()

        return {"fallocate": allocate}

    def in_memory(self) -> int:
        return 0

    def check(self, on_hit: Callable[[], None]) -> int:
        self._look_at_host()
        if self._growth.exceeds(self._step()) or time.monotonic() > self._due:
            self._count(on_hit)
        for _ in range(len(self._requests)):
            self._answer(self._requests.popleft(), on_hit)
        return max(self._room().size - self._growth.size, 0)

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
        self._growth = _NOTHING
        self._due = time.monotonic() + max(_MIN_REST_SECONDS, _REST * seconds_taken)

    def _answer(self, call: Call, on_hit: Callable[[], None]) -> None:
        """One `fallocate` could fill the host's disk between two checks."""
        fd, mode, offset, size = call.arguments[:4]
        if mode & _FREEING_MODES or max(offset, size) >= 2**63:
            call.proceed()
            return
        needed = size
        lacking = partial(
            _needed_on_stage, f"/proc/{call.thread}/fd/{fd & 0xFFFFFFFF}", offset, size
        )
        with suppress(OSError):
            needed = lacking()
        if needed and needed > self._room().size - self._growth.size:
            self._count(on_hit)
        # Whichever file it seems to be for: another thread may yet swap the descriptor.
        if size > self._spare or (needed and needed > self._room().size):
            on_hit()
            call.fail(errno.ENOSPC)
        else:
            self._growth = self._growth.plus(Amount(needed, 0))
            self._granted.append(lacking)
            call.proceed()

    def _await_granted(self) -> None:
        """A count would miss the room that a call has been granted, and has yet to take."""
        deadline = time.monotonic() + _SECONDS_TO_ALLOCATE
        while self._granted:
            lacking = self._granted.pop()
            with suppress(OSError):
                while lacking() and time.monotonic() < deadline:
                    time.sleep(0.001)

    def _count(self, on_hit: Callable[[], None]) -> None:
        self._await_granted()
        if (activity := _activity()) == self._activity:
            self._restart(0)
            return
        began, before, growth = time.monotonic(), self._used, self._growth
        # A walk loses its way in a folder that is moved, and can see a moved file twice.
        used = self._measure(self._is_outrun) or self._measure(self._is_outrun)
        if used is None or self._is_due(used, before):
            with _stopped():
                self._used = self._measure(lambda: False) or before
                if self._is_due(self._used, before):
                    self._enforce(self._used.minus(before), on_hit)
        else:
            self._used = used
            # Whatever their files are, and even if they are hidden, the host must keep some room.
            if self._spare < 0 and growth.size > MIB:
                self._kill_writers(growth.size, on_hit)
        if not self._is_over(self._used):
            self._passed_at, self._written = None, _written_by_tree()
        self._activity = activity
        # What was written during the walk may have been missed.
        missed = self._growth.minus(growth)
        self._restart(time.monotonic() - began)
        self._growth = missed

    def _is_outrun(self) -> bool:
        """Whether the workload's own writes may be taking it far past its limit."""
        self._look_at_host()
        most = self._limit.minus(self._used).at_least(_NOTHING).size + _PATIENCE.size
        most = min(most, max(self._spare + self._growth.size, 0) + _PATIENCE.size)
        return self._growth.size > most and (_written_by_tree() - self._written).total() > most

    def _measure(self, should_end: Callable[[], bool]) -> Amount | None:
        """None unless it saw everything."""
        deleted = _open_and_deleted()
        named, is_whole = self._walk(should_end)
        self._look_at_host()
        found = named.plus(Amount(sum(deleted.values()), len(deleted)))
        return found.minus(self._own_files) if is_whole else None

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

    def _is_over(self, used: Amount) -> bool:
        return used.exceeds(self._limit) or self._spare < 0

    def _is_due(self, used: Amount, before: Amount) -> bool:
        """A sandbox that is over its limit can still run commands, such as one that makes room."""
        last = before if self._passed_at is None else self._enforced_at.plus(_LEAST_STEP)
        return self._is_over(used) and used.exceeds(last)

    def _enforce(self, grown: Amount, on_hit: Callable[[], None]) -> None:
        self._passed_at, self._enforced_at = self._passed_at or self._used, self._used
        on_hit()
        if self._used.exceeds(self._passed_at.plus(_PATIENCE)):
            monitor.signal_everything(signal.SIGKILL)
        self._kill_writers(grown.size, on_hit)

    def _kill_writers(self, grown: int, on_hit: Callable[[], None]) -> None:
        written = _written_by_tree() - self._written
        for pid, key in monitor.marks():
            # A service that only keeps a log is spared.
            if written[key] > max(grown, MIB) // 4:
                on_hit()
                _signal(pid, signal.SIGKILL)


def _open_and_deleted() -> dict[int, int]:
    """Their sizes, by inode. The workload sees every folder of the stage through an overlay."""
    sizes = {}
    for folder in map(live_folder, monitor.processes()):
        with suppress(OSError):
            for name in ("exe", *(f"fd/{each}" for each in os.listdir(f"{folder}/fd"))):
                with (
                    suppress(OSError),
                    syscalls.closing_fd(os.open(f"{folder}/{name}", os.O_PATH)) as file,
                ):
                    is_own = syscalls.file_system_type(file) == syscalls.OVERLAYFS_SUPER_MAGIC
                    if is_own and not (status := os.fstat(file)).st_nlink:
                        sizes[status.st_ino] = status.st_blocks * 512
    return sizes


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
def _stopped() -> Iterator[None]:
    """Parents stop first and go on last, so that a shell does not see its job stopped."""
    stopped: dict[int, None] = {}
    deadline, is_still = time.monotonic() + _SECONDS_TO_STOP, False
    try:
        while not is_still and time.monotonic() < deadline:
            is_still = True
            for pid in sorted(monitor.processes()):
                if (state := state_of(pid)) not in (b"T", b"t"):
                    stopped[pid] = None
                    _signal(pid, signal.SIGSTOP)
                    # One that waits in the kernel stops when that ends.
                    is_still &= state in (b"D", b"Z", b"")
            time.sleep(0.0005)
        yield
    finally:
        for pid in reversed(stopped):
            _signal(pid, signal.SIGCONT)


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
