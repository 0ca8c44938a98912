"""Auditing a task, from outside the lab.

Starting an audit's labs, and sharing its checks among them.
"""

import os
import selectors
import subprocess
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from tightbox.audits.merge import merged_results, said_of_all
from tightbox.audits.scratch import scratch_folder
from tightbox.audits.statement import by_topic
from tightbox.audits.static.reach import advisories, blind_spots, worst_case
from tightbox.audits.verdict import PROPERTIES, Control, Finding, Outcome, Result, property_verdict
from tightbox.netpolicy.task import Task, parts_of
from tightbox.sandboxes.cgroups.delegation import delegate
from tightbox.sandboxes.native.backend import missing_library
from tightbox.sandboxes.spawn import AUDITOR, Child
from tightbox.system.ipc import Channel, ChannelClosed, Message, close_all, pack_pickle, unpack_json

_MAX_LABS = 4
_SECONDS_TO_LEAVE = 5
_SECONDS_FOR_A_CHECK = 600

Progress = Callable[[str, int, int], None]
"""Told of a check's id, its number and the number of checks, as it starts."""

FORMAT_VERSION = 1
# Under a ceiling these count whatever properties are required, or a flag could lift it.
CEILING_CHECKS = ("blast-radius.ceiling", "blast-radius.production")


def run_in_labs(task: Task, choice: Message, progress: Progress) -> list[Result]:
    """`choice` has the `properties`, whether only the `quick` checks, and which ones `also`."""
    is_small = choice["quick"] or len(choice["properties"]) == 1
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        labs = []
        for _ in range(1 if is_small else _lab_count()):
            auditor = Child[Any, Any](AUDITOR)
            stack.callback(_dismiss, auditor)
            # From inside its lab it could no longer ask for cgroups.
            delegate(auditor.process.pid)
            parcels = [pack_pickle((scratch, dict(os.environ))), pack_pickle(task)]
            with suppress(ChannelClosed):
                auditor.channel.send(choice, parcels)
            close_all(parcels)
            labs.append(auditor.channel)
        return _Dispatch(choice["properties"], progress).follow(labs)


def _dismiss(auditor: Child[Any, Any]) -> None:
    """It ends after its present check. Killed, its lab could not remove its cgroups."""
    auditor.channel.close()
    with suppress(subprocess.TimeoutExpired):
        auditor.process.wait(_SECONDS_TO_LEAVE)
    auditor.stop()


def _lab_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_LABS)


class _Dispatch:
    """Gives each lab its next check as it finishes one."""

    def __init__(self, properties: Sequence[str], progress: Progress) -> None:
        self._progress = progress
        self._planned = [f"{name}.all" for name in properties]
        self._waiting: deque[str] | None = None
        self._results: dict[str, Result] = {}
        self._problem = missing_library() or "The audit's process ended before this check did."

    def follow(self, labs: list[Channel[Any, Any]]) -> list[Result]:
        with selectors.DefaultSelector() as selector:
            for lab in labs:
                selector.register(lab, selectors.EVENT_READ, lab)
            while selector.get_map():
                if not (ready := selector.select(_SECONDS_FOR_A_CHECK)):
                    self._problem = f"A check took over {_SECONDS_FOR_A_CHECK} s."
                    break
                for key, _ in ready:
                    try:
                        self._hear(key.data, *key.data.receive())
                    except ChannelClosed:
                        selector.unregister(key.data)
        return [
            self._results.get(check)
            or Result(check, Outcome.INCONCLUSIVE, Control.NOT_RUN, self._problem)
            for check in self._planned
        ]

    def _hear(self, lab: Channel[Any, Any], message: Message, fds: list[int]) -> None:
        match message["is"]:
            case "plan" if self._waiting is None:
                self._planned = message["checks"]
                self._waiting = deque(message["turns"])
            case "failed":
                self._problem = message["problem"]
            case "result":
                result = _revive(**unpack_json(fds[0]))
                self._results[result.id] = result
            case "free":
                waiting, total = self._waiting or deque(), len(self._planned)
                lab.send({"check": (check := waiting.popleft() if waiting else None)})
                if check:
                    self._progress(check, total - len(waiting), total)


def _revive(
    verdict: str, control: str, evidence: list[str], findings: list[dict[str, Any]], **fields: Any
) -> Result:
    return Result(
        verdict=Outcome(verdict),
        control=Control(control),
        evidence=tuple(evidence),
        findings=tuple(Finding(**each) for each in findings),
        **fields,
    )


@dataclass(frozen=True, slots=True)
class External:
    """Describes a sandbox that something else launches. Its report's task holds only a name."""

    kind: str
    statement: Mapping[str, list[str]]
    advisories: list[str]
    not_tested: list[str]
    details: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Report:
    task: Task
    results: Sequence[Result]
    required: Sequence[str] = PROPERTIES
    is_quick: bool = False
    """Whether only the pre-flight's checks were run."""
    external: External | None = None

    @property
    def statement_by_topic(self) -> Mapping[str, list[str]]:
        return self.external.statement if self.external else by_topic(self.task)

    @property
    def statement(self) -> list[str]:
        if self.task.compose:
            return said_of_all(self.task, lambda part: replace(self, task=part).statement)
        return [each for sentences in self.statement_by_topic.values() for each in sentences]

    @property
    def advisories(self) -> list[str]:
        return (
            list(self.external.advisories) if self.external else said_of_all(self.task, advisories)
        )

    @property
    def not_tested(self) -> list[str]:
        gaps = [f"{name}: it was not required." for name in PROPERTIES if name not in self.required]
        skipped = (each for each in self.results if each.verdict is Outcome.NOT_APPLICABLE)
        return [*gaps, *(f"{each.id}: {each.detail}" for each in skipped), *self.blind_spots]

    @property
    def blind_spots(self) -> list[str]:
        return list(self.external.not_tested if self.external else blind_spots(self.task))

    @property
    def properties(self) -> dict[str, Outcome]:
        return {
            name: property_verdict(each for each in self.results if each.property == name)
            for name in self.required
        }

    @property
    def verdict(self) -> Outcome:
        worst_first = [Outcome.BREACHED, Outcome.INCONCLUSIVE, Outcome.HELD]
        of_checks = [each.verdict for each in self.results if each.verdict in worst_first]
        return min([*self.properties.values(), *of_checks], key=worst_first.index)

    def as_dict(self) -> dict[str, Any]:
        ceiling = self.task.ceiling
        return {
            "v": FORMAT_VERSION,
            "task": self.task.name,
            "task_digest": self.task.digest,
            "ceiling_digest": ceiling.digest if ceiling else None,
            "verdict": self.verdict,
            "properties": self.properties,
            "checks": [
                {"id": each.id, "property": each.property} | asdict(each) for each in self.results
            ],
            "statement": self.statement,
            "worst_case": None if self.external else worst_case(self.task),
            "advisories": self.advisories,
            "not_tested": self.not_tested,
            "foreign": self.external and {"kind": self.external.kind, **self.external.details},
        }


def audit_task(
    task: Task,
    progress: Progress = lambda *_: None,
    *,
    required: Collection[str] = PROPERTIES,
    quick: bool = False,
) -> Report:
    """Runs the checks of the `required` properties: all, or with `quick` the pre-flight's."""
    if not required or set(required) - set(PROPERTIES):
        raise ValueError(f"Require one or more of: {', '.join(PROPERTIES)}.")
    properties = [name for name in PROPERTIES if name in required]
    if task.compose:
        results = {
            name: audit_task(part, progress, required=required, quick=quick).results
            for name, part in parts_of(task).items()
        }
        return Report(task, merged_results(results), properties, quick)
    choice = {"properties": properties, "quick": quick, "also": CEILING_CHECKS * bool(task.ceiling)}
    return Report(task, run_in_labs(task, choice, progress), properties, quick)
