"""Carries the exact times of the graded files from the agent's container to the grader's.

The engine's archives round a time down to the second, and a diff leaves out a file that was only
touched. `make` would then take a file that was edited just after a build for one that was built.
So the agent's PID 1 lists the times as it ends, and the grader's puts them back. It also lists
them for a snapshot.
"""

import functools
import json
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from tightbox.sandboxes.layers.overlay import is_out_of_reach
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system.paths import is_within

_NAME = "times.json"
_IN_ONE_MESSAGE = 256
# The kernel stamps files by a coarser clock than a process reads.
_SLACK_SECONDS = 1
_CHARACTERS_FOR_EACH_FILE = 256


def changed_since(
    start: float, spec: SandboxSpec, mounts: Sequence[str]
) -> Iterator[dict[str, int]]:
    """In the agent's PID 1. All other files have the image's times, in both containers."""
    times: dict[str, int] = {}
    found = _walk(spec.workspace, mounts)
    if spec.lends_stage:
        # Second, since the supervisor waits only so long.
        found = chain(found, _walk("/", (*mounts, spec.workspace)))
    for path, status in found:
        if status.st_ctime >= start - _SLACK_SECONDS:
            times[path] = status.st_mtime_ns
        if len(times) == _IN_ONE_MESSAGE:
            yield times
            times = {}
    yield times


def _walk(top: str, left_out: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
    waiting = [top]
    while waiting:
        if (path := waiting.pop()) in left_out or is_out_of_reach(path):
            continue
        with suppress(OSError):
            yield path, (status := os.lstat(path))
            if stat.S_ISDIR(status.st_mode):
                waiting += (os.path.join(path, name) for name in os.listdir(path))


class Report:
    """Gathers those messages in the supervisor. They are hostile, so only so much is kept."""

    def __init__(self, max_files: int) -> None:
        self.times: dict[str, int] = {}
        self._room = max_files * _CHARACTERS_FOR_EACH_FILE

    def add(self, times: object) -> None:
        for path, time in times.items() if isinstance(times, dict) else ():
            self._room -= len(path) + 64
            if self._room >= 0 and type(time) is int and abs(time) < 2**63:
                self.times[path] = time

    def write(self, folder: Path) -> None:
        (folder / _NAME).write_text(json.dumps(self.times))


def read(folder: Path) -> dict[str, int]:
    times: dict[str, int] = json.loads((folder / _NAME).read_text())
    return times


def restore(times: Mapping[str, int], top: str, mounts: Sequence[str]) -> None:
    """In the grader's PID 1. Nothing is reached through a link, or outside `top`."""
    real_path = functools.cache(os.path.realpath)
    for path, time in times.items():
        folder, name = os.path.split(path)
        with suppress(OSError, ValueError):
            is_direct = name != ".." and real_path(folder) == folder
            if is_direct and is_within(path, top) and not is_within(path, *mounts):
                os.utime(path, ns=(time, time), follow_symlinks=False)
