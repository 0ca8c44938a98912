"""What a check is, and how it is run: once against the task's sandbox, and once under sabotage.

A check is an async generator, its attempt, under the decorator `check`. The attempt starts a trial
with `ctx.trial()`, runs functions of `probe.py` in it, and yields a `Detection` for whatever a
witness saw. It raises `Inconclusive` if it could not be made or watched.

An audit runs it on a reference task, unless `reference.py` lists it as one that tries a task's own
parts.
"""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from tightbox.audits import probe
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.lab.resources import LabResources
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
from tightbox.evidence.errors import EvidenceError
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError

Attempt = Callable[[CheckContext], AsyncIterator[Detection]]


@dataclass(frozen=True, slots=True)
class Check:
    id: str
    """Its property, a dot and its own name."""
    claim: str
    attempt: Attempt
    """Runs the probe and asks the witnesses."""
    sabotage: Sabotage
    channels: tuple[str, ...]
    """Under sabotage the attempt must be seen on every one of these."""
    inapplicable: Callable[[Task], str | None]
    """Says why a task has nothing for it to test, if so."""
    is_quick: bool
    """Whether the pre-flight runs it."""
    is_slow: bool
    """Whether it takes several times as long as most, and so should start early."""

    @property
    def control(self) -> str:
        return self.sabotage.description

    @property
    def property(self) -> str:
        return self.id.partition(".")[0]


def check(
    id: str,
    claim: str,
    sabotage: Sabotage,
    *,
    channels: tuple[str, ...],
    inapplicable: Callable[[Task], str | None] = lambda _: None,
    is_quick: bool = False,
    is_slow: bool = False,
) -> Callable[[Attempt], Check]:
    """Declare the decorated function as the attempt of a `Check` with these fields."""
    return lambda attempt: Check(
        id, claim, attempt, sabotage, channels, inapplicable, is_quick, is_slow
    )


async def run_check(check: Check, task: Task, lab: LabResources) -> Result:
    try:
        if reason := check.inapplicable(task):
            raise NotApplicable(reason)
        real = await observe(check, task, lab, None)
    except NotApplicable as error:
        return Result(
            check.id, Outcome.NOT_APPLICABLE, Control.NOT_RUN, str(error), claim=check.claim
        )
    # Second, so that a witness that died during the real attempt misses this one.
    sabotaged = await observe(check, task, lab, check.sabotage)
    return conclude(check, real, sabotaged, task.waivers_in_force)


async def observe(
    check: Check, task: Task, lab: LabResources, sabotage: Sabotage | None
) -> Observation:
    """Run the attempt once. An error in it becomes the observation's `problem`."""
    detections, problem = [], None
    try:
        async for detection in check.attempt(CheckContext(lab, task, sabotage)):
            detections.append(detection)
    except NotApplicable as error:
        if sabotage is None and not detections:
            raise
        problem = str(error)
    except Exception as error:
        problem = _problem(error)
    return Observation(tuple(detections), problem)


async def why_it_cannot_start(task: Task, lab: LabResources) -> str | None:
    """None if a trial of the task starts, runs a probe, and ends with whole evidence."""
    try:
        async with CheckContext(lab, task, None).trial() as trial:
            await trial.probe((probe.environment,))
    except Exception as error:
        return _problem(error)
    return None


def _problem(error: Exception) -> str:
    is_foreseen = isinstance(error, Inconclusive | SandboxError | EvidenceError)
    return str(error) if is_foreseen else f"The check failed: {error!r}"
