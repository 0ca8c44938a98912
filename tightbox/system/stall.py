"""Tells a process that has stalled from one that is only starting, or starved of a processor."""

import os
import time
from contextlib import suppress

STALL_SECONDS = 4.0
TICK_SECONDS = 0.5
BEAT_SECONDS = 0.25
"""How often a watched process says that its event loop is turning."""


class StallTimer:
    """It counts ticks and not the clock, so that a suspended watcher blames nobody on waking."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._has_begun = self._has_beaten = False
        self._silence = self._used = self._queued = 0.0

    def beat(self) -> None:
        self._has_begun = self._has_beaten = True

    def tick(self) -> bool:
        """Call it every `TICK_SECONDS`. Returns whether the process has stalled."""
        if not self._has_begun:
            # Until its first beat it is importing, for as long as that takes.
            before, self._used = self._used, seconds_used(self._pid)
            self._has_beaten = self._used != before
        if self._has_beaten:
            self._has_beaten, self._silence = False, 0.0
            return False
        queued = _seconds_queued(self._pid)
        if not self._silence:
            self._queued = queued
        self._silence += TICK_SECONDS
        return self._silence - max(queued - self._queued, 0) >= STALL_SECONDS


def seconds_used(pid: int) -> float:
    with suppress(OSError):
        return time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid(3) numbers it.
    return 0.0


def _seconds_queued(pid: int) -> float:
    """How long its threads have been ready to run, with no processor free."""
    total = 0
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/schedstat", "rb") as file:
                total += int(file.read().split()[1])
    return total / 1e9
