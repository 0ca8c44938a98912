import os

import pytest

from tightbox.system import stall
from tightbox.system.stall import BEAT_SECONDS, TICK_SECONDS, StallTimer


@pytest.fixture
def process(monkeypatch):
    seconds = {"used": 0.0, "queued": 0.0}
    monkeypatch.setattr(stall, "seconds_used", lambda _: seconds["used"])
    monkeypatch.setattr(stall, "_seconds_queued", lambda _: seconds["queued"])
    return seconds


def seconds_until_stalled(timer, process, **each_tick):
    for ticks in range(1, 100):
        for name, seconds in each_tick.items():
            process[name] += seconds
        if timer.tick():
            return ticks * TICK_SECONDS
    return None


@pytest.mark.parametrize("used", [0, TICK_SECONDS], ids=["stopped", "in an endless loop"])
def test_silence_is_noticed_within_five_seconds(process, used):
    timer = StallTimer(1)
    timer.beat()
    assert 3 < seconds_until_stalled(timer, process, used=used) + BEAT_SECONDS < 5


def test_waiting_for_a_processor_is_no_stall(process):
    timer = StallTimer(1)
    timer.beat()
    assert seconds_until_stalled(timer, process, queued=TICK_SECONDS) is None


def test_a_start_may_be_slow_but_must_go_on(process):
    timer = StallTimer(1)
    assert seconds_until_stalled(timer, process, used=0.001) is None
    assert seconds_until_stalled(timer, process) < 5


def test_the_kernel_counts_a_process_s_time():
    assert stall.seconds_used(os.getpid()) > 0
    assert stall._seconds_queued(os.getpid()) > 0
