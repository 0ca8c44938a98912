"""Gets the results of a task's live checks, and runs only those that it must.

A task's own sandbox is started first. Then each check is taken from an earlier task of the same
command, from a record, or from a lab. `reference.py` says which task it is run on.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Self

from tightbox.audits.conditions import platform_digest, task_digest
from tightbox.audits.dispatch import START, Labs, Progress
from tightbox.audits.records import Planned, Records
from tightbox.audits.reference import is_task_check, reference_for, why_needless
from tightbox.audits.static.ceiling import barring_findings
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.gather import gather_baseline

_BARRED = "The task may not start, so its image was not prepared and no probe was run."
# Even with no reuse, the tasks of one command share their platform's results for this long.
_SHARED_FOR = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class LiveResults:
    results: Sequence[Result]
    reused: Mapping[str, str] = field(default_factory=dict)
    """For each check whose result is an earlier audit's, when it ran."""
    conditions: str | None = None
    """The digest of the task's own sandbox, if it started."""
    image: str | None = None


@dataclass(slots=True)
class _Subject:
    """A task that checks are run on, and the results that there are for it."""

    task: Task
    conditions: str | None = None
    """None if they could not be read, and then nothing is recorded."""
    ran: dict[str, Result] = field(default_factory=dict)
    recorded: Mapping[str, tuple[float, Result]] = field(default_factory=dict)
    image: str | None = None

    def result_of(self, check: str) -> Result | None:
        return self.ran.get(check) or self.recorded.get(check, (0, None))[1]


class LiveChecks:
    """Use with `with`, in one thread. All the tasks that it is given share its labs."""

    def __init__(self, max_age: timedelta) -> None:
        self._max_age = max_age
        self._labs, self._records = Labs(), Records()
        self._plan: Sequence[Planned] = ()
        self._ran_by_platform: dict[str, dict[str, Result]] = {}
        self._sharing_since = time.time()
        self.caught_controls: set[str] = set()
        """The analysers whose planted fault is the same for every task, and was found."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._labs.close()

    def run(
        self, task: Task, properties: Collection[str], quick: bool, progress: Progress
    ) -> LiveResults:
        """Every check of these properties gets a result: all, or with `quick` the pre-flight's."""
        if task.sandbox.has_image and barring_findings(task):
            # Fetching or building it could use the very thing that is forbidden.
            return _not_run([f"{name}.all" for name in properties], _BARRED)
        own, platform, problem = self._subjects(task)
        if not own.result_of(START):
            self._run([(own, START)], lambda *_: None)
        chosen = [
            check
            for check in self._plan
            if check.id.partition(".")[0] in properties and (check.is_quick or not quick)
        ]
        if (start := own.result_of(START)) and start.verdict is not Outcome.HELD:
            problem = start.detail
        if problem:
            names = [check.id for check in chosen] or [f"{name}.all" for name in properties]
            return _not_run(names, problem)

        subjects = {each.id: own if is_task_check(each.id, task) else platform for each in chosen}
        for check in subjects:
            if reason := why_needless(check, task):
                skipped = Result(check, Outcome.NOT_APPLICABLE, Control.NOT_RUN, reason)
                subjects[check] = _Subject(task, ran={check: skipped})
        # A slow check at the end would idle a lab.
        queue = (each.id for each in sorted(chosen, key=lambda each: not each.is_slow))
        self._run([(subjects[id], id) for id in queue if not subjects[id].result_of(id)], progress)
        results, reused = [], {}
        for check, subject in subjects.items():
            if check in subject.ran:
                results.append(subject.ran[check])
            else:
                ran, result = subject.recorded[check]
                results.append(result)
                reused[check] = _timestamp(ran)
        return LiveResults([as_stated(e, task) for e in results], reused, own.conditions, own.image)

    def analysers_that_held(self, conditions: str) -> dict[str, str]:
        """Those that lately did under these conditions, and when."""
        recorded = self._records.read(conditions).reusable(self._max_age)
        return {analyser: _timestamp(ran) for analyser, (ran, _) in recorded.items()}

    def keep_analysed(self, conditions: str, analysed: Iterable[Result], began: float) -> None:
        if held := [each for each in analysed if each.verdict is Outcome.HELD]:
            self._records.add(conditions, (), held, began)

    def _subjects(self, task: Task) -> tuple[_Subject, _Subject, str | None]:
        """The task and its reference, or why the task has none."""
        try:
            (baseline := gather_baseline(task)).release()
            shared = platform_digest(reference := reference_for(task, baseline))
            own = _Subject(task, task_digest(task, baseline, shared))
            own.image = baseline.image.digest if baseline.image else None
        except (SandboxError, OSError) as error:
            return _Subject(task), _Subject(task), str(error)
        if time.time() - self._sharing_since > max(self._max_age, _SHARED_FOR).total_seconds():
            self._ran_by_platform, self._sharing_since = {}, time.time()
        platform = _Subject(reference, shared, self._ran_by_platform.setdefault(shared, {}))
        for subject in (own, platform):
            record = self._records.read(subject.conditions or "")
            subject.recorded = record.reusable(self._max_age)
            self._plan = self._plan or record.plan
        return own, platform, None

    def _run(self, jobs: Sequence[tuple[_Subject, str]], progress: Progress) -> None:
        began, subjects = time.time(), {check: subject for subject, check in jobs}
        finished: list[Result] = []
        try:
            for result in self._labs.run([(each.task, check) for each, check in jobs], progress):
                finished.append(result)
                subjects[result.id].ran[result.id] = result
        finally:
            # An audit that is interrupted keeps what it has done, too.
            self._plan = self._plan or self._labs.plan
            for conditions in {subjects[each.id].conditions for each in finished}:
                its = [each for each in finished if subjects[each.id].conditions == conditions]
                if conditions:
                    self._records.add(conditions, self._plan, its, began)


def as_stated(result: Result, task: Task) -> Result:
    """A host that only watches a stated limit runs the task, but cannot vouch for the limit."""
    is_stated = any(
        result.id == f"blast-radius.{name}-limit" and getattr(task.sandbox.limits, name) is not None
        for name in ("memory", "disk")
    )
    if is_stated and result.verdict is Outcome.NOT_APPLICABLE:
        return replace(result, verdict=Outcome.INCONCLUSIVE)
    is_watched = result.id == "blast-radius.disk-limit" and task.sandbox.capabilities.uses_engine
    if is_watched and not is_stated and result.verdict is Outcome.HELD:
        detail = (
            "A container's default limit on disk stops a runaway program, but a hostile one can "
            "hide files from it. State sandbox.limits.disk."
        )
        return replace(result, verdict=Outcome.NOT_APPLICABLE, detail=detail)
    return result


def _not_run(checks: Iterable[str], why: str) -> LiveResults:
    return LiveResults([Result(id, Outcome.INCONCLUSIVE, Control.NOT_RUN, why) for id in checks])


def _timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
