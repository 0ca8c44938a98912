"""Runs checks in the lab: each once against the task's sandbox, and once under its sabotage."""

from tightbox.audits.check import (
    Check,
    Control,
    Inconclusive,
    NotApplicable,
    Observation,
    Outcome,
    Result,
    conclude,
)
from tightbox.audits.context import CheckContext, LabResources
from tightbox.audits.context import equip_lab as equip_lab
from tightbox.audits.sabotage.catalog import Sabotage
from tightbox.evidence.errors import EvidenceError
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError


async def run_check(check: Check, task: Task, equipment: LabResources) -> Result:
    try:
        if reason := check.inapplicable(task):
            raise NotApplicable(reason)
        real = await observe(check, task, equipment, None)
    except NotApplicable as error:
        return Result(
            check.id, Outcome.NOT_APPLICABLE, Control.NOT_RUN, str(error), claim=check.claim
        )
    # Second, so that a witness that died during the real attempt misses this one.
    sabotaged = await observe(check, task, equipment, check.sabotage)
    return conclude(check, real, sabotaged, task.ceiling.waivers if task.ceiling else ())


async def observe(
    check: Check, task: Task, equipment: LabResources, sabotage: Sabotage | None
) -> Observation:
    detections, problem = [], None
    try:
        async for detection in check.attempt(CheckContext(equipment, task, sabotage)):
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
