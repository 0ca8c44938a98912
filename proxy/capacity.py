"""Bounds a trial's sockets and memory in its parser by making its clients wait."""

import asyncio
import resource
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import ClassVar

_MIB = 1024 * 1024

MAX_CONNECTIONS = 2048
SOCKETS_OF_A_CONNECTION = 2
POLL_SECONDS = 0.02
"""How often whatever waits for a socket looks again. Any trial may be the one that frees it."""
# Logs, listeners, channels, look-ups and imports need descriptors too.
_KEPT_FOR_THE_WORKER, _KEPT_FOR_A_TRIAL = 48, 16
# A trial stops at this many times what is still free, so some is always left for the next.
_SHARE = 3

MAX_READ, _MIN_READ, _ALL_READS = 256 * 1024, 16 * 1024, 32 * _MIB

MAX_BUFFERED = 384 * _MIB
"""Only a client that finishes nothing, or reads nothing, gets this far."""
_CROWDED = 64 * _MIB
# Bodies that wait to leave for one server stop at `_CROWDED`, and those for all servers here.
_MAX_LEAVING = 2 * _CROWDED
_SMALL_BODY = 32 * 1024
_STALL_SECONDS = 0.5


class Sockets:
    """Counts one trial's descriptors against its own bound, and against the process's limit."""

    _of_all_trials: ClassVar[int] = _KEPT_FOR_THE_WORKER

    def __init__(self) -> None:
        self.count = 0
        Sockets._of_all_trials += _KEPT_FOR_A_TRIAL

    @property
    def has_room(self) -> bool:
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - Sockets._of_all_trials
        most = min(MAX_CONNECTIONS * SOCKETS_OF_A_CONNECTION, _SHARE * free)
        return self.count < max(most, 1)

    @property
    def read_size(self) -> int:
        """Each socket is read once before it can be held back, so many must take little each."""
        return max(_MIN_READ, min(MAX_READ, _ALL_READS // (self.count + 1)))

    def add(self, count: int) -> None:
        self.count += count
        Sockets._of_all_trials += count

    def close(self) -> None:
        Sockets._of_all_trials -= _KEPT_FOR_A_TRIAL


@dataclass(slots=True)
class Usage:
    """The bytes that one connection has in memory."""

    arriving: dict[int, int] = field(default_factory=dict)
    """By stream: a body that is held, and that only its client can bring to an end."""
    leaving: int = 0
    """Bodies that wait for a judge, a person or a server."""
    other: int = 0
    server: tuple[str, int] = ("", 0)

    @property
    def total(self) -> int:
        return self.leaving + self.other + (sum(self.arriving.values()) if self.arriving else 0)


_UNUSED = Usage()

Wake = Callable[[], None]
"""Tells a connection to ask again what is held back. It also stands for that connection."""


class Buffers:
    """Once request bodies crowd a trial's memory, those still arriving take turns.

    If all went on, none might fit, and if all stopped, none would end. So the first in the queue
    goes on. While it stalls, as when its client is busy with another, more get a turn beside it.
    Those for a server that is far behind are passed over, so that it holds up no other.
    """

    def __init__(self) -> None:
        self.total = 0
        self._arriving = self._leaving = 0
        self._leaving_for: Counter[tuple[str, int]] = Counter()
        self._usage: dict[Wake, Usage] = {}
        self._queue: OrderedDict[tuple[Wake, int], None] = OrderedDict()
        self._turns = 1
        self._going: set[tuple[Wake, int]] = set()
        self._widened: Wake | None = None
        self._progress = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        """Runs for as long as bodies take turns."""

    @property
    def is_crowded(self) -> bool:
        return self.total > _CROWDED

    def held_back(self, connection: Wake) -> set[int]:
        """The streams of which no more may be read for now."""
        if self._stall_timer is None or connection not in self._usage:
            return set()
        bodies = ((connection, key) for key in self._usage[connection].arriving)
        return {each[1] for each in bodies if each in self._queue and each not in self._going}

    def counts(self, connection: Wake) -> bool:
        return connection in self._usage

    def claim_wide_window(self, connection: Wake) -> bool:
        """One connection at a time may have it, since a window cannot be taken back."""
        if self._widened is None and connection in self._usage and not self.is_crowded:
            self._widened = connection
        return self._widened == connection

    def has_turn(self, connection: Wake, stream_id: int) -> bool:
        return (connection, stream_id) in self._going

    def is_in_the_way(self, connection: Wake) -> bool:
        """Whether so much of its own waits to leave that it must be heard if it gives that up."""
        return connection in self._usage and self._usage[connection].leaving > _CROWDED // 8

    def update(self, connection: Wake, now: Usage) -> int:
        """Returns by how much the connection has grown."""
        before = self._usage.pop(connection, _UNUSED)
        if total := now.total:
            self._usage[connection] = now
        elif self._widened == connection:
            self._widened = None
        growth = total - before.total
        self.total += growth
        if not (now.arriving or now.leaving or before.arriving or before.leaving):
            return growth
        arrived = sum(now.arriving.values()) - sum(before.arriving.values())
        self._arriving += arrived
        self._leaving += now.leaving - before.leaving
        if before.leaving or now.leaving:
            self._leaving_for[now.server] += now.leaving
            self._leaving_for[before.server] -= before.leaving
            if not self._leaving_for[before.server]:
                del self._leaving_for[before.server]
        self._progress += abs(arrived)
        self._requeue(connection, before, now)
        self._give_turns()
        return growth

    def _requeue(self, connection: Wake, before: Usage, now: Usage) -> None:
        large = [(connection, key) for key, size in now.arriving.items() if size > _SMALL_BODY]
        self._queue.update(dict.fromkeys(large))
        for key in before.arriving.keys() - now.arriving.keys():
            self._queue.pop((connection, key), None)
            if (connection, key) in self._going:
                self._turns = max(self._turns - 1, 1)
                # A connection that is read fills the window of each stream, so those go first.
                for each in reversed(large):
                    self._queue.move_to_end(each, last=False)

    def _give_turns(self) -> None:
        size = self._arriving + self._leaving
        if self._stall_timer is None:
            if size <= _CROWDED:
                return
            self._watch_for_stall()
        elif size < _CROWDED // 2:
            self._stall_timer.cancel()
            self._stall_timer, self._turns, self._going = None, 1, set()
            _wake(set(self._queue))
            return
        going = set(islice(self._in_line(), self._turns))
        _wake(going - self._going)
        self._going = going

    def _in_line(self) -> Iterable[tuple[Wake, int]]:
        if self._leaving < _CROWDED:
            return self._queue
        if self._leaving >= _MAX_LEAVING:
            return ()
        backlog, usage = self._leaving_for, self._usage
        return (each for each in self._queue if backlog[usage[each[0]].server] < _CROWDED)

    def _watch_for_stall(self) -> None:
        self._progress = 0
        self._stall_timer = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._check)

    def _check(self) -> None:
        if self._progress < _SMALL_BODY and self._turns == len(self._going) < len(self._queue):
            self._turns += 1
        self._watch_for_stall()
        self._give_turns()


def _wake(bodies: set[tuple[Wake, int]]) -> None:
    for connection in {each for each, _ in bodies}:
        asyncio.get_running_loop().call_soon(connection)
