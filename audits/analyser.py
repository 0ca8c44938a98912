"""What an analyser is, and how it is run: once on a workload, and once with a fault planted in it.

An analyser starts no sandbox and needs no lab. It is a generator under the decorator `analyser`,
which yields a `Detection` for each fault, and raises `Inconclusive` for what it could not examine.
It may share its id with a live check. The report then gives the two one verdict.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tightbox.audits.verdict import (
    Control,
    Detection,
    Inconclusive,
    NotApplicable,
    Observation,
    Outcome,
    Result,
    conclude,
)
from tightbox.audits.workload import Given, Place, Workload
from tightbox.netpolicy.task import Task

type Analysis = Callable[[Workload], Iterator[Detection]]
type Plant = Callable[[Workload, Path], Workload]
"""Given the real workload and an empty folder, it returns a workload with the fault."""


@dataclass(frozen=True, slots=True)
class Analyser:
    id: str
    """Its property, a dot and its own name."""
    claim: str
    analyse: Analysis
    control: str
    """What `plant` does."""
    plant: Plant
    channels: tuple[str, ...]
    """The planted fault must be found on every one of these."""
    needs: Given | None = None
    """It is left out where the reader does not list that kind of grant."""
    only_doubts: bool = False
    """Whether what it detects is no fault, and only keeps it from holding."""
    is_settled: bool = False
    """Whether it reads only the task's settings, so that it holds while they and the code stand."""
    is_planted_once: bool = False
    """Whether its planted fault is the same for every task, so that a fleet needs it only once."""

    @property
    def property(self) -> str:
        return self.id.partition(".")[0]


def analyser(
    id: str,
    claim: str,
    control: str,
    plant: Plant,
    *,
    channels: tuple[str, ...],
    needs: Given | None = None,
    only_doubts: bool = False,
    is_settled: bool = False,
    is_planted_once: bool = False,
) -> Callable[[Analysis], Analyser]:
    """Declare the decorated function as an `Analyser` with these fields."""
    traits = needs, only_doubts, is_settled, is_planted_once
    return lambda run: Analyser(id, claim, run, control, plant, channels, *traits)


def detected(
    channel: str, evidence: str, remedy: str, subject: str | None, place: Place
) -> Detection:
    """A detection whose `remedy`, which is a clause, follows the place that causes it."""
    remedy = f"{place}: {remedy}." if place.file else f"{remedy[0].upper()}{remedy[1:]}."
    file = str(place.file) if place.file else None
    return Detection(channel, evidence, remedy, subject, place.line, file)


def granted(workload: Workload, *kinds: Given) -> Iterator[Detection]:
    """A detection for each grant of these kinds, on the channel of its kind."""
    for each in (each for each in workload.grants if each.kind in kinds):
        evidence = f"{workload.name or 'The sandbox'} {each.effect}."
        evidence = f"{each.place}: {evidence}" if each.place.file else evidence
        yield detected(each.kind, evidence, each.remedy, each.subject, each.place)


def task_of(workload: Workload) -> Task:
    """For an analyser of what only a task can express."""
    if workload.task is None:
        raise NotApplicable("Only a task can have this fault.")
    return workload.task


def run_analyser(
    analyser: Analyser, workload: Workload, scratch: Path, *, has_held: bool = False
) -> Result:
    """`has_held` says that it lately held, on this task unless it `is_planted_once`."""
    try:
        is_known = has_held and analyser.is_settled
        real = Observation((), None) if is_known else observe(analyser, workload)
    except NotApplicable as error:
        return Result(
            analyser.id, Outcome.NOT_APPLICABLE, Control.NOT_RUN, str(error), claim=analyser.claim
        )
    if analyser.only_doubts and real.detections:
        real = Observation((), real.detections[0].evidence)
    if has_held:
        planted = Observation(tuple(Detection(each, "") for each in analyser.channels), None)
    else:
        planted = observe_planted(analyser, workload, scratch)
    return conclude(analyser, real, planted, workload.waivers)


def observe(analyser: Analyser, workload: Workload) -> Observation:
    """Analyse once. An error becomes the observation's `problem`."""
    detections: list[Detection] = []
    try:
        detections.extend(analyser.analyse(workload))
    except NotApplicable:
        if not (detections or workload.doubt_about(analyser.id)):
            raise
    except Inconclusive as error:
        return Observation(tuple(detections), str(error))
    except Exception as error:
        return Observation(tuple(detections), f"The check failed: {error!r}")
    return Observation(tuple(detections), workload.doubt_about(analyser.id))


def observe_planted(analyser: Analyser, workload: Workload, scratch: Path) -> Observation:
    try:
        return observe(analyser, analyser.plant(workload, Path(tempfile.mkdtemp(dir=scratch))))
    except (NotApplicable, OSError) as error:
        return Observation((), str(error))
