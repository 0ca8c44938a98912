"""Repeats the pre-flight's checks while a batch, an eval or any other program starts trials."""

import threading
import time
from collections.abc import Collection
from datetime import timedelta

from tightbox.audits.audit import audit_task
from tightbox.audits.preflight import failures
from tightbox.audits.verdict import Outcome
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import NotAdmitted

INTERVAL = timedelta(hours=1)
# So that many tasks share one run of the platform's checks, and many refused trials one failure.
FRESH = timedelta(minutes=5)

_due: dict[tuple[object, ...], tuple[float, str | None]] = {}
"""For each task, when it is next checked, and why it is refused until then."""
_one_at_a_time = threading.Lock()


def recheck(task: Task, required: Collection[str]) -> None:
    """Call it before each trial. The first call for a task only starts its clock."""
    key = _key(task, required)
    with _one_at_a_time:
        due, refusal = _due.setdefault(key, (now() + INTERVAL.total_seconds(), None))
        if now() >= due:
            refusal = _refusal(task, required)
            _due[key] = now() + (FRESH if refusal else INTERVAL).total_seconds(), refusal
    if refusal:
        raise NotAdmitted(refusal)


def passed(task: Task, required: Collection[str]) -> None:
    """Starts the clock of a task whose pre-flight has just held, and that may wait for a trial."""
    _due[_key(task, required)] = now() + INTERVAL.total_seconds(), None


def _key(task: Task, required: Collection[str]) -> tuple[object, ...]:
    return task.path, task.digest, task.ceiling and task.ceiling.digest, *required


def now() -> float:
    """Seconds that also count while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _refusal(task: Task, required: Collection[str]) -> str | None:
    report = audit_task(task, required=required, quick=True, max_age=FRESH)
    if report.verdict is Outcome.INCONCLUSIVE:
        # The program's own trials may have starved a check.
        report = audit_task(task, required=required, quick=True, max_age=FRESH)
    if report.verdict is Outcome.HELD:
        return None
    heading = f"The repeated pre-flight of {task.path} is {report.verdict}, so no trial starts:"
    return "\n  ".join([heading, *failures(report)])
