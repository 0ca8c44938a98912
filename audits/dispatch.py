"""Starts an audit's labs, each an `auditor` process, and shares the checks among them."""

import os
import selectors
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, TypedDict

from tightbox.audits.records import Planned, result_from_json
from tightbox.audits.scratch import scratch_folder
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.cgroups.root import delegate
from tightbox.sandboxes.spawn import AUDITOR, Child
from tightbox.system.ipc import ChannelClosed, unpack_json
from tightbox.system.sealed import SealedFile, pack_without

START = "start"
"""In place of a check's id: only start the task's sandbox, and run a probe in it."""

_MAX_LABS = 4
# A lab takes as long to make as several checks do to run.
_CHECKS_FOR_A_LAB = 20
_SECONDS_TO_EXIT = 5
_SECONDS_FOR_A_CHECK = 600

Progress = Callable[[str, int, int], None]
"""Called with a check's id, its number and the number of checks, as it starts."""


class Open(TypedDict):
    """Comes with a pickle of the scratch folder and the caller's environment."""

    type: Literal["open"]


class RunCheck(TypedDict):
    """Comes with a pickle of the task, and a descriptor for each of its policy's `lent_files`."""

    type: Literal["run"]
    check: str


class Plan(TypedDict):
    """Every live check, in the order of the report."""

    type: Literal["plan"]
    checks: list[Planned]


class Failed(TypedDict):
    type: Literal["failed"]
    problem: str


class Progressed(TypedDict):
    """After either, the lab waits for a `RunCheck`. A result comes with a `Result` as JSON."""

    type: Literal["ready", "result"]


type AuditorRequest = Open | RunCheck
type AuditorEvent = Plan | Failed | Progressed
type _Lab = Child[AuditorRequest, AuditorEvent]


class Labs:
    """None is made until a check needs it. They then last until `close`, or until they fail."""

    def __init__(self) -> None:
        self.plan: Sequence[Planned] = ()
        """Known once a lab has started."""
        self._held = ExitStack()
        self._labs: list[_Lab] = []
        self._idle: list[_Lab] = []
        self._problem: str | None = None

    def close(self) -> None:
        with self._held:
            self._stop(*self._labs)

    def run(self, jobs: Sequence[tuple[Task, str]], progress: Progress) -> Iterator[Result]:
        """A result for each, as they come. One that no lab finished is inconclusive."""
        if not jobs:
            return
        wanted = min(1 + len(jobs) // _CHECKS_FOR_A_LAB, len(os.sched_getaffinity(0)), _MAX_LABS)
        while len(self._labs) < wanted:
            self._add_lab()
        waiting, unfinished = deque(jobs), [check for _, check in jobs]
        while unfinished and self._labs:
            while waiting and self._idle:
                task, check = waiting.popleft()
                _send(
                    self._idle.pop(), {"type": "run", "check": check}, task, task.policy.lent_files
                )
                progress(check, len(jobs) - len(waiting), len(jobs))
            if not waiting and len(self._idle) == len(self._labs):
                break
            for result in self._receive():
                unfinished.remove(result.id)
                yield result
        for check in unfinished:
            yield Result(check, Outcome.INCONCLUSIVE, Control.NOT_RUN, self._problem or _why_lost())
        self._problem = None

    @cached_property
    def _scratch(self) -> Path:
        return self._held.enter_context(scratch_folder())

    def _add_lab(self) -> None:
        surroundings = self._scratch, dict(os.environ)
        self._labs.append(lab := Child[AuditorRequest, AuditorEvent](AUDITOR))
        # From inside its lab it could no longer ask for cgroups.
        delegate(lab.process.pid)
        _send(lab, {"type": "open"}, surroundings)

    def _receive(self) -> Iterator[Result]:
        with selectors.DefaultSelector() as selector:
            for lab in self._labs:
                selector.register(lab.channel, selectors.EVENT_READ, lab)
            ready = [key.data for key, _ in selector.select(_SECONDS_FOR_A_CHECK)]
        if not ready:
            self._problem = f"A check took over {_SECONDS_FOR_A_CHECK} s."
            self._stop(*self._labs)
        for lab in ready:
            try:
                event, fds = lab.channel.receive()
            except ChannelClosed:
                self._stop(lab)
                continue
            match event["type"]:
                case "plan":
                    self.plan = [Planned(*each) for each in event["checks"]]
                case "failed":
                    self._problem = event["problem"]
                case "ready":
                    self._idle.append(lab)
                case "result":
                    self._idle.append(lab)
                    yield result_from_json(unpack_json(fds[0]))

    def _stop(self, *labs: _Lab) -> None:
        """Each ends after its present check. Killed, it could not remove its cgroups."""
        self._labs = [each for each in self._labs if each not in labs]
        self._idle = [each for each in self._idle if each not in labs]
        with ExitStack() as stack:
            for lab in labs:
                stack.callback(lab.stop)
                lab.channel.close()
            for lab in labs:
                with suppress(subprocess.TimeoutExpired):
                    lab.process.wait(_SECONDS_TO_EXIT)


def _why_lost() -> str:
    from tightbox.sandboxes.native.backend import missing_library  # Slow to load.

    return missing_library() or "The audit's process ended before this check did."


def _send(
    lab: _Lab, request: AuditorRequest, payload: object, lent: Sequence[SealedFile] = ()
) -> None:
    """A lab that has ended is noticed when it is next listened to."""
    packed = pack_without(payload, lent)
    with suppress(ChannelClosed):
        lab.channel.send(request, [packed, *(each.fileno() for each in lent)])
    os.close(packed)
