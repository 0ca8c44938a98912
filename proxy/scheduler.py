"""Shares a parser between its trials, by time and not by number of sockets.

A trial works at once until it has used up its turn. Each pass of the event loop then gives one new
turn, to the trial that has lately used the least time.

A request takes several steps, with short waits for the log and the server between them. So that
it does not queue behind a flood at each step, heavy trials pause for a moment after a light one's
step, within a ration. One whose step was long pauses for longer, but only while light trials keep
coming. The loop idles with work in hand at no other time.

Time on the loop is taken from the clock, not from the processor: on a busy host the parser gets
only part of one.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_TURN_SECONDS = 0.002
# For this long after a light trial's step, heavy ones take short turns.
_SHORT_TURN_SECONDS, _MAKING_ROOM_SECONDS = 0.00025, 0.05
_MEMORY_SECONDS = 0.5
# A light trial has under this part of the greatest load. A heavy one has more, and this part of
# the whole loop.
_LIGHT_PART, _HEAVY_PART = 0.3, 0.05
# A pause is this many times the step that it follows, so a streamed token costs next to nothing.
_PAUSE_FACTOR, _LONGEST_PAUSE = 8, 0.002
# Pauses may take this part of the time, of which only so much can be saved up.
_PAUSE_RATION, _MOST_SAVED = 0.18, 0.01
# What a step takes beyond this held others up, and is owed to them this many times over.
_LONG_STEP_SECONDS, _OWED_FACTOR = 0.01, 2
# The event loop's timers count no finer.
_TICK_SECONDS = 0.001
_THREADS = 2


class _Load:
    """The part of the loop's time lately used. The older the work, the less it counts."""

    def __init__(self) -> None:
        self._part = self._since = 0.0

    def at(self, now: float) -> float:
        return self._part * math.exp((self._since - now) / _MEMORY_SECONDS)

    def set(self, now: float, part: float) -> None:
        self._part, self._since = part, now


class Scheduler:
    """Decides whose turn is next."""

    def __init__(self) -> None:
        self._contenders: set[TimeSlice] = set()
        """Those with work waiting, and those that have worked since the last pass."""
        self._greatest = _Load()
        self._light_step_at = self._pause_ends_at = -math.inf
        self._saved = self._saved_at = 0.0
        self._turn_is_due = self._is_ticking = False

    def weigh(self, trial: "TimeSlice", seconds: float) -> None:
        """Account for a step that has just ended."""
        now = time.monotonic()
        load, greatest = trial.load.at(now) + seconds / _MEMORY_SECONDS, self._greatest.at(now)
        trial.load.set(now, load)
        if load > greatest:
            self._greatest.set(now, load)
        if is_light := load < greatest * _LIGHT_PART:
            ends_at = max(self._pause_ends_at, now) + seconds * _PAUSE_FACTOR
            self._light_step_at, self._pause_ends_at = now, min(ends_at, now + _LONGEST_PAUSE)
        elif seconds > _LONG_STEP_SECONDS:
            trial.owes_until = now + (seconds - _LONG_STEP_SECONDS) * _OWED_FACTOR
            # One that was active when this step began has had no chance to show that it still is.
            if now - seconds - self._light_step_at < _MAKING_ROOM_SECONDS:
                self._light_step_at = now
        trial.is_heavy = not is_light and load > _HEAVY_PART
        trial.is_making_room = trial.is_heavy and now - self._light_step_at < _MAKING_ROOM_SECONDS
        self._saved = min(self._saved + (now - self._saved_at) * _PAUSE_RATION, _MOST_SAVED)
        self._saved_at = now
        self._contenders.add(trial)

    def pauses(self, trial: "TimeSlice") -> bool:
        now = time.monotonic()
        if not trial.is_heavy or now - self._light_step_at > _MAKING_ROOM_SECONDS:
            return False
        is_expected = self._saved > 0 and self._pause_ends_at - now > _TICK_SECONDS / 2
        return is_expected or now < trial.owes_until

    def ask_for_turn(self, trial: "TimeSlice") -> None:
        self._contenders.add(trial)
        self._plan_turn()

    def _plan_turn(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            asyncio.get_running_loop().call_soon(self._give_turn)

    def _give_turn(self) -> None:
        self._turn_is_due = False
        now, contenders = time.monotonic(), self._contenders
        self._contenders = {trial for trial in contenders if trial.has_work}
        if not self._contenders:
            return
        ready = [trial for trial in contenders if not self.pauses(trial)]
        if ready:
            # If it has no work just now the pass is still its own, for what its last step set off.
            min(ready, key=lambda trial: trial.load.at(now)).take_turn()
            if any(trial.has_work for trial in self._contenders):
                self._plan_turn()
        elif not self._is_ticking:
            self._is_ticking = True
            self._saved = max(self._saved - _TICK_SECONDS, -_TICK_SECONDS)
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._end_tick)

    def _end_tick(self) -> None:
        self._is_ticking = False
        self._plan_turn()


class TimeSlice:
    """One trial's queue of work. A piece of work must not raise."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._queue: deque[Callable[[], None]] = deque()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._spent = 0.0
        self._working = False
        self.load = _Load()
        self.owes_until = -math.inf
        self.is_heavy = False
        self.is_making_room = False
        """Whether its steps should be short, since a light trial has just wanted the loop."""

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    @property
    def has_turn(self) -> bool:
        """Whether work that is then `metered` may be done at once."""
        return not (self._queue or self.is_making_room) and self._may_work()

    def run(self, work: Callable[[], None]) -> None:
        """Do it now if this trial has time left, and otherwise in its next turn."""
        self._queue.append(work)
        if len(self._queue) == 1 and not self._working:
            self._work()

    async def wait(self) -> None:
        """Wait for a turn, for work that is then `metered`."""
        if self.has_turn:
            return
        turn = asyncio.Event()

        def hand_over() -> None:
            # Its cost is not known yet, and all who wait would otherwise be let go at once.
            self._spent = math.inf
            turn.set()

        self.run(hand_over)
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
        """What is done within a piece of work is charged with that piece."""
        if not self._working:
            self._spent += seconds
            self._scheduler.weigh(self, seconds)

    def take_turn(self) -> None:
        """For the scheduler to call."""
        self._spent = 0.0
        self._work()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _may_work(self) -> bool:
        return self._spent < self._turn and not self._scheduler.pauses(self)

    @property
    def _turn(self) -> float:
        return _SHORT_TURN_SECONDS if self.is_making_room else _TURN_SECONDS

    def _work(self) -> None:
        if self._queue and self._may_work():
            self._working, turn = True, self._turn
            now = began = time.monotonic()
            try:
                while self._queue and now - began < turn - self._spent:
                    self._queue.popleft()()
                    now = time.monotonic()
            finally:
                self._working = False
                self.charge(now - began)
        if self._queue:
            self._scheduler.ask_for_turn(self)
