"""`Batch` does for Python what `tightbox batch` does at a terminal.

Its scheduler keeps a runner busy until every trial has its line of results.
"""

import asyncio
import os
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from tightbox.api.options import PathText, check_callback
from tightbox.batches.layout import attempts_of, next_attempt
from tightbox.batches.local import BackgroundTask, LocalRunner
from tightbox.batches.plan import LoadedTask, PlannedTrial, Requirements, plan
from tightbox.batches.results import (
    SPOILED,
    BatchSummary,
    NodeReport,
    ResultStore,
    TrialResult,
    result_of,
)
from tightbox.batches.spec import BatchError, BatchTrial, NodeLost, read_list
from tightbox.evidence.folders import new_trial_id, state_folder
from tightbox.evidence.keys import KeyPaths
from tightbox.evidence.log import Event
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import NotAdmitted

MAX_LOSSES = 5
MAX_FAILURES_IN_A_ROW = 20

_POLL_SECONDS = 1


class Runner(Protocol):
    """Runs attempts, on this machine or on Ray."""

    @property
    def capacity(self) -> int:
        """How many trials to hand it at once, unless the caller says."""

    @property
    def nodes(self) -> list[NodeReport]: ...

    async def prepare(self, plan: Sequence[PlannedTrial]) -> None:
        """Raises `BatchError` if some trial could not run."""

    async def attempt(
        self, planned: PlannedTrial, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        """Leave evidence in `folder`. Returns the sandbox's problem, if it knows of one.

        Raises `NotAdmitted` if the task may no longer run.
        """

    async def close(self) -> None: ...


@dataclass
class Scheduler:
    """One run of a batch. It retries a trial whose sandbox failed, or whose node was lost."""

    plan: Sequence[PlannedTrial]
    store: ResultStore
    runner: Runner
    jobs: int | None
    retries: int
    on_result: Callable[[TrialResult], object]
    on_alarm: Callable[[str, Event], object]

    def __post_init__(self) -> None:
        self._began = time.monotonic()
        self._resumed = 0
        self._failures_in_a_row: Counter[LoadedTask] = Counter()
        self._failing: set[LoadedTask] = set()
        """Those that have failed since any trial last ran soundly."""
        self._problem: str | None = None
        self._refusal: str | None = None

    @property
    def summary(self) -> BatchSummary:
        """So far."""
        folder, found = self.store.folder, self.store.results
        results = [found[each.request.id] for each in self.plan if each.request.id in found]
        seconds, nodes = time.monotonic() - self._began, self.runner.nodes
        return BatchSummary(
            folder, len(self.plan), results, self._resumed, seconds, nodes, self._problem
        )

    async def run(self, on_start: Callable[[], object]) -> BatchSummary:
        """Raises `BatchError` only before the first trial. Cancelling it seals those that run."""
        store = self.store
        opening = asyncio.ensure_future(in_thread(lambda: store.open(self.plan)))
        try:
            await asyncio.shield(opening)
            self._resumed = len(store.results)
            if left := [each for each in self.plan if each.request.id not in store.results]:
                await self.runner.prepare(left)
            # Otherwise the trials that stopped the last run would stop every later one.
            await in_thread(lambda: left.sort(key=self._times_retried))
            store.begin(self.plan)
            on_start()
            try:
                await self._run_all(deque(left))
            except BatchError as error:
                self._problem = str(error)
            return self.summary
        finally:
            try:
                await asyncio.gather(opening, return_exceptions=True)
                await self.runner.close()
            finally:
                store.close()

    def _times_retried(self, planned: PlannedTrial) -> int:
        return max(len(attempts_of(self.store.folder, planned.request.id)) - 1, 0)

    async def _run_all(self, waiting: deque[PlannedTrial]) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            while waiting or running:
                while waiting and len(running) < (self.jobs or self.runner.capacity):
                    planned = waiting.popleft()
                    if self._failures_in_a_row[planned.loaded] < MAX_FAILURES_IN_A_ROW:
                        running.add(asyncio.create_task(self._run_trial(planned)))
                    else:
                        self._problem = _too_many(f" of {planned.loaded.task.path}")
                if not running:
                    break
                # The capacity grows when a node joins.
                done, _ = await asyncio.wait(
                    running, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    running.remove(task)
                    task.result()
                if self._refusal:
                    # Those that run may finish. The rest have no result, so a later run has them.
                    waiting.clear()
                    self._problem = f"{self._refusal}\nRemove the cause, and run the batch again."
                if waiting and len(self._failing) >= MAX_FAILURES_IN_A_ROW:
                    raise BatchError(_too_many())
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _run_trial(self, planned: PlannedTrial) -> None:
        id, batch = planned.request.id, self.store.folder
        failures = losses = 0

        def notify(event: Event) -> None:
            try:
                self.on_alarm(id, event)
            except Exception:
                # Raised into a runner, it would fail the attempt and earn its agent a retry.
                traceback.print_exc()

        while True:
            is_lost = False
            try:
                problem = await self.runner.attempt(planned, next_attempt(batch, id), notify)
            except NotAdmitted as error:
                self._refusal = self._refusal or str(error)
                return
            except NodeLost as error:
                problem, is_lost = str(error), True
            result = await in_thread(partial(result_of, batch, planned, problem))
            losses, failures = losses + is_lost, failures + (not is_lost)
            is_over = result.is_final or result.reason == SPOILED
            if is_over or failures > self.retries or losses > MAX_LOSSES:
                break
        if is_lost and not is_over:
            result = replace(result, reason="node-lost")
        if result.is_final:
            del self._failures_in_a_row[planned.loaded]
            self._failing.clear()
        else:
            self._failures_in_a_row[planned.loaded] += 1
            self._failing.add(planned.loaded)
        self.store.add(result)
        self.on_result(result)


def _too_many(whose: str = "") -> str:
    return (
        f"The sandbox failed in {MAX_FAILURES_IN_A_ROW} trials{whose} in a row. "
        "Remove the cause, and run the batch again."
    )


class Batch:
    """Many trials. Running it again, or another with the same folder, resumes it."""

    def __init__(
        self,
        trials: PathText | Iterable[BatchTrial],
        out: PathText | None = None,
        *,
        jobs: int | None = None,
        retries: int = 2,
        ray: str | None = None,
        policy: PathText | Ceiling | None = None,
        certificate: PathText | None = None,
        key: KeyPaths | None = None,
        require: str | Collection[str] | None = None,
        on_result: Callable[[TrialResult], object] | None = None,
        on_alarm: Callable[[str, Event], object] | None = None,
    ) -> None:
        """`trials` may be the path of a list. Nothing is read until the batch is run."""
        if jobs is not None:
            _check_count(jobs, "jobs", 1)
        _check_count(retries, "retries", 0)
        if not isinstance(ray, str | None):
            raise ValueError(f'ray is {ray!r}. Give the head\'s address, as "HOST:PORT" or "auto".')
        check_callback(on_result, "on_result")
        check_callback(on_alarm, "on_alarm")
        default = state_folder() / "batches" / new_trial_id()
        self.folder = default if out is None else Path(out).expanduser().absolute()
        self._trials = Path(trials) if isinstance(trials, str | os.PathLike) else list(trials)
        self._jobs = jobs
        self._retries = retries
        self._address = ray
        self._requirements = Requirements(policy, certificate, key, require)
        self._on_result = on_result or (lambda _: None)
        self._on_alarm = on_alarm or (lambda *_: None)
        self._scheduler: Scheduler | None = None

    @property
    def summary(self) -> BatchSummary | None:
        """So far, as after an interruption. None until the trials have been checked."""
        return self._scheduler.summary if self._scheduler else None

    def run(self) -> BatchSummary:
        """Blocks, inside an event loop too. On Ctrl-C it seals the running trials, then raises."""
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="tightbox", daemon=True)
        thread.start()
        running = BackgroundTask(self.run_async(), loop)
        try:
            return running.outcome.result()
        finally:
            running.cancel()
            futures.wait([running.outcome])
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def run_async(self, *, on_start: Callable[[], object] = lambda: None) -> BatchSummary:
        """Raises `BatchError` if it cannot start. `on_start` is called once it can."""
        planned, runner = await in_thread(self._plan), await in_thread(self._runner)
        store = ResultStore(self.folder)
        self._scheduler = Scheduler(
            planned, store, runner, self._jobs, self._retries, self._on_result, self._on_alarm
        )
        return await self._scheduler.run(on_start)

    def _plan(self) -> list[PlannedTrial]:
        trials = read_list(self._trials) if isinstance(self._trials, Path) else self._trials
        return plan(trials, self._requirements, self.folder)

    def _runner(self) -> Runner:
        if self._address is None:
            return LocalRunner()
        if find_spec("ray") is None:
            raise BatchError("Ray is not installed. In tightbox's folder: pip install '.[ray]'")
        # Imported here, because Ray is an extra.
        from tightbox.batches.ray.driver import RayRunner

        return RayRunner(self._address, self.folder, self._requirements)


def _check_count(value: int, what: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{what} is {value!r}. Give a whole number from {least}.")
