"""The scheduler keeps a runner busy until every trial has its line of results."""

import asyncio
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from tightbox.batches.layout import attempts_of, next_attempt
from tightbox.batches.plan import LoadedTask, PlannedTrial
from tightbox.batches.results import SPOILED, BatchSummary, NodeReport, TrialResult, result_of
from tightbox.batches.spec import BatchError, NodeLost
from tightbox.batches.store import ResultStore
from tightbox.evidence.log import Event
from tightbox.sandboxes.aio import in_thread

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
        """Leave evidence in `folder`. Returns the sandbox's problem, if it knows of one."""

    async def close(self) -> None: ...


class Scheduler:
    """One run of a batch. It retries a trial whose sandbox failed, or whose node was lost."""

    def __init__(
        self,
        plan: Sequence[PlannedTrial],
        folder: Path,
        runner: Runner,
        *,
        jobs: int | None,
        retries: int,
        on_result: Callable[[TrialResult], object],
        on_alarm: Callable[[str, Event], object],
    ) -> None:
        self._plan = plan
        self._store = ResultStore(folder)
        self._runner = runner
        self._jobs = jobs
        self._retries = retries
        self._on_result = on_result
        self._on_alarm = on_alarm
        self._began = time.monotonic()
        self._resumed = 0
        self._failures_in_a_row: Counter[LoadedTask] = Counter()
        self._failing: set[LoadedTask] = set()
        """Those that have failed since any trial last ran soundly."""
        self._problem: str | None = None

    @property
    def summary(self) -> BatchSummary:
        """So far."""
        found = self._store.results
        results = [found[each.request.id] for each in self._plan if each.request.id in found]
        seconds = time.monotonic() - self._began
        return BatchSummary(
            self._store.folder,
            len(self._plan),
            results,
            self._resumed,
            seconds,
            self._runner.nodes,
            self._problem,
        )

    async def run(self, on_start: Callable[[], object]) -> BatchSummary:
        """Raises `BatchError` only before the first trial. Cancelling it seals those that run."""
        store = self._store
        opening = asyncio.ensure_future(in_thread(lambda: store.open(self._plan)))
        try:
            await asyncio.shield(opening)
            self._resumed = len(store.results)
            if left := [each for each in self._plan if each.request.id not in store.results]:
                await self._runner.prepare(left)
            # Otherwise the trials that stopped the last run would stop every later one.
            await in_thread(lambda: left.sort(key=self._times_retried))
            store.begin(self._plan)
            on_start()
            try:
                await self._run_all(deque(left))
            except BatchError as error:
                self._problem = str(error)
            return self.summary
        finally:
            try:
                await asyncio.gather(opening, return_exceptions=True)
                await self._runner.close()
            finally:
                store.close()

    def _times_retried(self, planned: PlannedTrial) -> int:
        return max(len(attempts_of(self._store.folder, planned.request.id)) - 1, 0)

    async def _run_all(self, waiting: deque[PlannedTrial]) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            while waiting or running:
                while waiting and len(running) < (self._jobs or self._runner.capacity):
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
                if waiting and len(self._failing) >= MAX_FAILURES_IN_A_ROW:
                    raise BatchError(_too_many())
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _run_trial(self, planned: PlannedTrial) -> None:
        id, batch = planned.request.id, self._store.folder
        failures = losses = 0

        def notify(event: Event) -> None:
            try:
                self._on_alarm(id, event)
            except Exception:
                # Raised into a runner, it would fail the attempt and earn its agent a retry.
                traceback.print_exc()

        while True:
            is_lost = False
            try:
                problem = await self._runner.attempt(planned, next_attempt(batch, id), notify)
            except NodeLost as error:
                problem, is_lost = str(error), True
            result = await in_thread(partial(result_of, batch, planned, problem))
            losses, failures = losses + is_lost, failures + (not is_lost)
            is_over = result.is_final or result.reason == SPOILED
            if is_over or failures > self._retries or losses > MAX_LOSSES:
                break
        if is_lost and not is_over:
            result = replace(result, reason="node-lost")
        if result.is_final:
            del self._failures_in_a_row[planned.loaded]
            self._failing.clear()
        else:
            self._failures_in_a_row[planned.loaded] += 1
            self._failing.add(planned.loaded)
        self._store.add(result)
        self._on_result(result)


def _too_many(whose: str = "") -> str:
    return (
        f"The sandbox failed in {MAX_FAILURES_IN_A_ROW} trials{whose} in a row. "
        "Remove the cause, and run the batch again."
    )
