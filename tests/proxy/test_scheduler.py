"""How trials share a parser, on a clock that moves only when a test says so."""

import asyncio
import heapq
import itertools
import statistics
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from tightbox.proxy import scheduler
from tightbox.proxy.scheduler import Scheduler, TimeSlice

SECONDS = 4
# It is read, logged, sent, answered and relayed.
REQUEST = [(0.0002, 0), (0.0001, 0.0003), (0.0001, 0.001), (0.0001, 0), (0.0001, 0)]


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


class Flood:
    """Always has another step. Each comes in a pass of its own, as reads from a connection do."""

    def __init__(self, clock, shared, step, connections=1, start=0.0):
        self.trial, self.used, self.making_room = TimeSlice(shared), 0.0, 0.0
        self._clock, self._step = clock, step
        for _ in range(connections):
            clock.call_later(start, self._ask)

    def _ask(self):
        self.trial.run(self._work)

    def _work(self):
        if self._clock.now < SECONDS:
            self._clock.compute(self._step)
            self.used += self._step
            self.making_room += self._step * self.trial.is_making_room
            self._clock.call_soon(self._ask)


def requests(clock, shared, every, steps):
    """Returns the list that will hold their latencies. A step is its work and the wait after it."""
    trial, latencies = TimeSlice(shared), []

    def step(began, left):
        (work, wait), *rest = left
        clock.compute(work)
        if rest:
            clock.call_later(wait, lambda: trial.run(lambda: step(began, rest)))
        else:
            latencies.append(clock.now - began)

    for number in range(1, int(SECONDS / every)):
        due = number * every
        clock.call_later(due, partial(trial.run, partial(step, due, steps)))
    return latencies


@pytest.mark.parametrize("step", [0.0005, 0.005])
@pytest.mark.parametrize(
    ("every", "steps", "least"),
    [(SECONDS, [], 0.999), (1, REQUEST, 0.99), (0.02, [(0.00005, 0)], 0.97)],
    ids=["alone", "a request a second", "a stream of tokens"],
)
def test_a_busy_trial_gets_the_time_that_others_leave(clock, step, every, steps, least):
    shared = Scheduler()
    busy = Flood(clock, shared, step)
    requests(clock, shared, every, steps)
    clock.run()
    assert busy.used / clock.now > least


@pytest.mark.parametrize("step", [0.05, 0.3])
def test_long_steps_pause_only_while_a_light_trial_keeps_coming(clock, step):
    shared = Scheduler()
    busy = Flood(clock, shared, step)
    requests(clock, shared, 1, REQUEST)
    clock.run()
    assert busy.used / clock.now > 0.9


@pytest.mark.parametrize("step", [0.05, 0.3])
def test_most_requests_do_not_wait_for_a_flood_of_long_steps(clock, step):
    shared = Scheduler()
    flood = Flood(clock, shared, step, connections=2)
    latencies = requests(clock, shared, 0.025, REQUEST)
    clock.run()
    assert statistics.median(latencies) == pytest.approx(sum(map(sum, REQUEST)))
    assert flood.used / clock.now > 0.3


def test_steps_are_short_only_just_after_a_light_trial_has_worked(clock):
    shared = Scheduler()
    busy = Flood(clock, shared, 0.001)
    requests(clock, shared, 1, REQUEST)
    clock.run()
    assert 0 < busy.making_room / busy.used < 0.06


def test_many_light_trials_cannot_keep_the_loop_idle(clock):
    shared = Scheduler()
    Flood(clock, shared, 0.001)
    for number in range(10):
        requests(clock, shared, 0.02 + number / 1000, [(0.0003, 0)])
    clock.run()
    assert clock.used / clock.now > 0.8


@pytest.mark.parametrize("floods", [1, 3])
@pytest.mark.parametrize("step", [0.0005, 0.01])
def test_a_request_waits_for_a_flood_once_and_not_at_each_step(clock, floods, step):
    shared = Scheduler()
    for _ in range(floods):
        Flood(clock, shared, step, connections=16)
    latencies = requests(clock, shared, 0.025, REQUEST)
    clock.run()
    assert statistics.median(latencies) < sum(map(sum, REQUEST)) + step


def test_heavy_trials_share_equally_whatever_their_steps_and_connections(clock):
    shared = Scheduler()
    kinds = (0.0005, 1), (0.0005, 50), (0.003, 4), (0.02, 1)
    floods = [Flood(clock, shared, *kind) for kind in kinds]
    clock.run()
    assert [flood.used / clock.now for flood in floods] == pytest.approx([0.25] * 4, abs=0.02)


def test_a_long_past_is_not_held_against_a_trial(clock):
    shared = Scheduler()
    Flood(clock, shared, 0.001)
    late = Flood(clock, shared, 0.001, start=SECONDS / 2)
    clock.run()
    assert late.used / clock.now == pytest.approx(0.25, abs=0.05)


def test_those_who_wait_go_on_in_order_and_one_in_each_pass():
    trial, order = TimeSlice(Scheduler()), []

    async def shake_hands(number):
        await trial.wait()
        order.append(number)
        asyncio.get_running_loop().call_soon(order.append, "pass")

    async def all_at_once():
        trial.charge(1)
        await asyncio.gather(*map(shake_hands, range(3)))

    asyncio.run(all_at_once())
    assert order == [0, "pass", 1, "pass", 2, "pass"]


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
