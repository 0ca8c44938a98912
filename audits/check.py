"""Runs checks in the lab: each once against the task's sandbox, and once under its sabotage."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from tightbox.audits.context import CheckContext
from tightbox.audits.lab.resources import LabResources
from tightbox.audits.sabotage.catalog import Sabotage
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


@dataclass(frozen=True, slots=True)
class Check:
    id: str
    claim: str
    attempt: Callable[[CheckContext], AsyncIterator[Detection]]
    """Runs the probe and asks the witnesses."""
    sabotage: Sabotage
    channels: tuple[str, ...]
    """Under sabotage the attempt must be seen on every one of these."""
    inapplicable: Callable[[Task], str | None] = lambda _: None
    is_live: bool = True
    """If not, the attempt analyses the configuration, and the sabotage plants a fault there."""
    is_quick: bool = False
    """Whether the pre-flight runs it."""
    is_slow: bool = False
    """Whether it takes several times as long as most, and so should start early."""

    @property
    def control(self) -> str:
        return self.sabotage.description

    @property
    def property(self) -> str:
        return self.id.partition(".")[0]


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
    return conclude(check, real, sabotaged, task.ceiling.waivers if task.ceiling else ())


async def observe(
    check: Check, task: Task, lab: LabResources, sabotage: Sabotage | None
) -> Observation:
    detections, problem = [], None
    try:
        async for detection in check.attempt(CheckContext(lab, task, sabotage)):
            detections.append(detection)
    except NotApplicable as error:
        if sabotage is None and not detections:
            raise
        problem = str(error)
    except (Inconclusive, SandboxError, EvidenceError) as error:
        problem = str(error)
    except Exception as error:
        problem = f"The check failed: {error!r}"
    return Observation(tuple(detections), problem)
