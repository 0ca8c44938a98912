"""Starts an audit's labs, each an `auditor` process, and shares the checks among them."""

import os
import selectors
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, TypedDict

from tightbox.audits.scratch import scratch_folder
from tightbox.audits.verdict import Control, Finding, Outcome, Result
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.cgroups.root import delegate
from tightbox.sandboxes.native.backend import missing_library
from tightbox.sandboxes.spawn import AUDITOR, Child
from tightbox.system.ipc import Channel, ChannelClosed, pack_pickle, unpack_json

_MAX_LABS = 4
_SECONDS_TO_EXIT = 5
_SECONDS_FOR_A_CHECK = 600

Progress = Callable[[str, int, int], None]
"""Called with a check's id, its number and the number of checks, as it starts."""


class Start(TypedDict):
    """Comes with a pickle of the scratch folder, the caller's environment and the task."""

    type: Literal["start"]
    properties: list[str]
    quick: bool


class RunCheck(TypedDict):
    type: Literal["run"]
    check: str | None
    """None once every check has been given out."""


class Planned(TypedDict):
    type: Literal["plan"]
    report_order: list[str]
    run_order: list[str]


class Failed(TypedDict):
    type: Literal["failed"]
    problem: str


class Progressed(TypedDict):
    """An idle lab waits for a `RunCheck`. A result comes with a `Result` as JSON."""

    type: Literal["idle", "result"]


type AuditorRequest = Start | RunCheck
type AuditorEvent = Planned | Failed | Progressed
type _Lab = Channel[AuditorRequest, AuditorEvent]


def run_in_labs(task: Task, properties: list[str], quick: bool, progress: Progress) -> list[Result]:
    """Every planned check gets a result. One that no lab finished is inconclusive."""
    is_small = quick or len(properties) == 1
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        labs = []
        for _ in range(1 if is_small else min(len(os.sched_getaffinity(0)), _MAX_LABS)):
            auditor = Child[AuditorRequest, AuditorEvent](AUDITOR)
            stack.callback(_stop, auditor)
            # From inside its lab it could no longer ask for cgroups.
            delegate(auditor.process.pid)
            job = pack_pickle((scratch, dict(os.environ), task))
            with suppress(ChannelClosed):
                auditor.channel.send(Start(type="start", properties=properties, quick=quick), [job])
            os.close(job)
            labs.append(auditor.channel)
        return _Dispatcher(properties, progress).run(labs)


def _stop(auditor: Child[AuditorRequest, AuditorEvent]) -> None:
    """It ends after its present check. Killed, its lab could not remove its cgroups."""
    auditor.channel.close()
    with suppress(subprocess.TimeoutExpired):
        auditor.process.wait(_SECONDS_TO_EXIT)
    auditor.stop()


class _Dispatcher:
    """Gives each lab its next check as it finishes one."""

    def __init__(self, properties: Sequence[str], progress: Progress) -> None:
        self._progress = progress
        self._planned = [f"{name}.all" for name in properties]
        self._waiting: deque[str] | None = None
        self._results: dict[str, Result] = {}
        self._problem = missing_library() or "The audit's process ended before this check did."

    def run(self, labs: list[_Lab]) -> list[Result]:
        with selectors.DefaultSelector() as selector:
            for lab in labs:
                selector.register(lab, selectors.EVENT_READ, lab)
            while selector.get_map():
                if not (ready := selector.select(_SECONDS_FOR_A_CHECK)):
                    self._problem = f"A check took over {_SECONDS_FOR_A_CHECK} s."
                    break
                for key, _ in ready:
                    try:
                        self._on_event(key.data, *key.data.receive())
                    except ChannelClosed:
                        selector.unregister(key.data)
        return [
            self._results.get(check)
            or Result(check, Outcome.INCONCLUSIVE, Control.NOT_RUN, self._problem)
            for check in self._planned
        ]

    def _on_event(self, lab: _Lab, event: AuditorEvent, fds: list[int]) -> None:
        match event["type"]:
            case "plan" if self._waiting is None:
                self._planned = event["report_order"]
                self._waiting = deque(event["run_order"])
            case "failed":
                self._problem = event["problem"]
            case "result":
                result = _result_from_json(**unpack_json(fds[0]))
                self._results[result.id] = result
            case "idle":
                waiting, total = self._waiting or deque(), len(self._planned)
                check = waiting.popleft() if waiting else None
                lab.send({"type": "run", "check": check})
                if check:
                    self._progress(check, total - len(waiting), total)


def _result_from_json(
    verdict: str, control: str, evidence: list[str], findings: list[dict[str, Any]], **fields: Any
) -> Result:
    return Result(
        verdict=Outcome(verdict),
        control=Control(control),
        evidence=tuple(evidence),
        findings=tuple(Finding(**each) for each in findings),
        **fields,
    )
