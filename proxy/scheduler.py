"""Shares a worker between its trials, by time and not by number of sockets.

Time on the loop is taken from the clock, not from the processor: on a busy host the worker gets
only part of one, and a quarter of a whole one could be all of that.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_SLICE_SECONDS = 0.003
# While a lighter one wants the worker, a trial that used its slice rests this many times as long.
_REST_FACTOR = 3
_CONTENTION_SECONDS = 2.0
# The event loop's timers count no finer.
_SHORTEST_REST = 0.001
_THREADS = 2


class _Load:
    """The seconds that a trial has lately used. The older they are, the less they count."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self.last_used = -math.inf

    def at(self, now: float) -> float:
        return self._seconds * math.exp((self.last_used - now) / _CONTENTION_SECONDS)

    def add(self, now: float, seconds: float) -> None:
        self._seconds, self.last_used = self.at(now) + seconds, now


class Scheduler:
    """Knows the lightest of the trials that want the worker. The others make room for it."""

    def __init__(self) -> None:
        self._lightest = _Load()

    def must_make_room(self, load: _Load, began: float, now: float) -> bool:
        """For a trial that has just used the worker."""
        is_gone = began - self._lightest.last_used > _CONTENTION_SECONDS
        if is_gone or load.at(now) < self._lightest.at(now):
            self._lightest = load
        return load is not self._lightest

    def leave(self, load: _Load) -> None:
        if load is self._lightest:
            self._lightest = _Load()


class TimeSlice:
    """One trial's queue of work. A piece of work must not raise."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._queue: deque[Callable[[], None]] = deque()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._load = _Load()
        self._spent = 0.0
        self._rested_at = 0.0
        """When it will have rested for all that it did while it had to make room."""
        self._working = False
        self._turn_is_ending = False
        self.is_making_room = False
        """Whether a lighter trial has lately wanted the worker."""

    def run(self, work: Callable[[], None]) -> None:
        """Do it now if this trial has time left, and otherwise in its next turn."""
        self._queue.append(work)
        if not self._working:
            self._work()

    async def wait(self) -> None:
        """Wait for a turn, for work that is then `metered`."""
        turn = asyncio.Event()
        self.run(turn.set)
        await turn.wait()

    @contextmanager
    def metered(self) -> Iterator[None]:
        """Charge for a block, which must not await."""
        began = time.monotonic()
        try:
            yield
        finally:
            self.charge(time.monotonic() - began)

    async def run_in_thread[T](self, work: Callable[[], T]) -> T:
        """In a thread, for one long step. It must share nothing that changes with the loop."""
        loop = asyncio.get_running_loop()

        def do_and_charge() -> T:
            began = time.thread_time()
            try:
                return work()
            finally:
                loop.call_soon_threadsafe(self.charge, time.thread_time() - began)

        await self.wait()
        return await loop.run_in_executor(self._threads, do_and_charge)

    def charge(self, seconds: float) -> None:
        now = time.monotonic()
        self._spent += seconds
        self._load.add(now, seconds)
        self.is_making_room = self._scheduler.must_make_room(self._load, now - seconds, now)
        if self.is_making_room:
            # Kept across turns, or a flood of small steps would never use up a slice.
            self._rested_at = max(self._rested_at, now - seconds) + seconds * (1 + _REST_FACTOR)
            if self._rested_at - now >= _SLICE_SECONDS * _REST_FACTOR:
                self._spent = max(self._spent, _SLICE_SECONDS)
        if not self._turn_is_ending:
            self._turn_is_ending = True
            asyncio.get_running_loop().call_soon(self._end_turn)

    def close(self) -> None:
        self._scheduler.leave(self._load)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _work(self) -> None:
        self._working = True
        try:
            while self._queue and self._spent < _SLICE_SECONDS:
                began = time.monotonic()
                self._queue.popleft()()
                self.charge(time.monotonic() - began)
        finally:
            self._working = False

    def _end_turn(self) -> None:
        rest = self._rested_at - time.monotonic()
        if self._spent >= _SLICE_SECONDS and rest > _SHORTEST_REST:
            asyncio.get_running_loop().call_later(rest, self._end_turn)
        else:
            self._spent, self._turn_is_ending = 0.0, False
            self._work()
