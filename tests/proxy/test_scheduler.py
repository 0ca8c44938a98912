"""How trials share a worker, on a clock that moves only when a test says so."""

import asyncio
import heapq
import itertools
import threading
from types import SimpleNamespace

import pytest

from tightbox.proxy import scheduler
from tightbox.proxy.scheduler import Scheduler, TimeSlice


class Clock:
    """Stands for both the time and the event loop."""

    def __init__(self):
        self.now = self.used = 0.0
        self._timers = []
        self._order = itertools.count()

    def compute(self, seconds):
        self.now += seconds
        self.used += seconds

    def call_later(self, delay, callback):
        heapq.heappush(self._timers, (self.now + delay, next(self._order), callback))

    def call_soon(self, callback):
        self.call_later(0, callback)

    def run(self):
        while self._timers:
            due, _, callback = heapq.heappop(self._timers)
            self.now = max(self.now, due)
            callback()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time = SimpleNamespace(monotonic=lambda: clock.now)
    monkeypatch.setattr(scheduler, "time", time)
    monkeypatch.setattr(scheduler, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


def share_of_the_worker(clock, trial, steps):
    """Each step comes in a pass of the loop of its own, as reads from one connection do."""
    left = list(steps)

    def step():
        clock.compute(left.pop(0))
        if left:
            clock.call_later(1e-6, lambda: trial.run(step))

    trial.run(step)
    clock.run()
    assert not left
    return clock.used / clock.now


@pytest.mark.parametrize("steps", [[0.001] * 300, [0.1] * 3, [5.0]], ids=["small", "large", "huge"])
def test_a_busy_trial_gets_a_quarter_of_a_worker_that_another_wants(clock, steps):
    shared = Scheduler()
    TimeSlice(shared).run(lambda: None)
    assert share_of_the_worker(clock, TimeSlice(shared), steps) == pytest.approx(0.25, abs=0.01)


def test_a_trial_that_is_alone_never_rests(clock):
    shared = Scheduler()
    ended = TimeSlice(shared)
    ended.run(lambda: None)
    ended.close()
    assert share_of_the_worker(clock, TimeSlice(shared), [0.1] * 30) > 0.99


def test_the_lightest_trial_never_rests(clock):
    shared = Scheduler()
    TimeSlice(shared).run(lambda: clock.compute(10))
    assert share_of_the_worker(clock, TimeSlice(shared), [0.1] * 10) > 0.99


def test_what_is_charged_during_a_rest_lengthens_it(clock):
    shared, ran = Scheduler(), []
    TimeSlice(shared).run(lambda: None)
    busy = TimeSlice(shared)

    def shake_hands():
        with busy.metered():
            clock.compute(0.1)

    shake_hands()
    clock.call_later(0.1, shake_hands)
    busy.run(lambda: ran.append(clock.now))
    clock.run()
    assert ran == [pytest.approx(0.8)]


def test_work_aside_leaves_the_loop_free_and_is_charged():
    trial, charges, release = TimeSlice(Scheduler()), [], threading.Event()

    async def wait_aside():
        waiting = asyncio.create_task(trial.run_in_thread(lambda: release.wait(10)))
        await asyncio.sleep(0)
        trial.charge = charges.append
        release.set()
        return await waiting

    assert asyncio.run(wait_aside())
    assert len(charges) == 1
    trial.close()
