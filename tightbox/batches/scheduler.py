"""Keep a runner busy until every trial has its line.

Work on another thread's event loop, whose end can be waited for even once it is cancelled.

The future of `run_coroutine_threadsafe` is done as soon as it is cancelled, while a trial still
has its evidence to seal.
"""

from __future__ import annotations

import asyncio
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tightbox.batches.plan import Planned, Setting
from tightbox.batches.results import SPOILED, BatchSummary, NodeReport, TrialResult, judge
from tightbox.batches.spec import BatchError, NodeLost, attempts_of, next_attempt
from tightbox.batches.store import ResultStore
from tightbox.evidence.log import Event
from tightbox.sandboxes.aio import in_thread

MAX_LOSSES = 5
MAX_FAILURES_IN_A_ROW = 20

_SECONDS_BETWEEN_LOOKS = 1


class Runner(Protocol):
    @property
    def room(self) -> int:
        """How many trials to hand it at once, unless the caller says."""

    @property
    def nodes(self) -> list[NodeReport]: ...

    async def prepare(self, plan: Sequence[Planned]) -> None:
        """Raises `BatchError` if some trial could not run."""

    async def attempt(
        self, planned: Planned, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        """Leave evidence in `folder`. Returns the sandbox's problem, if it knows of one."""

    async def close(self) -> None: ...


class Dispatch:
    def __init__(
        self,
        plan: Sequence[Planned],
        folder: Path,
        runner: Runner,
        *,
        jobs: int | None,
        retries: int,
        on_result: Callable[[TrialResult], object],
        on_alarm: Callable[[str, Event], object],
    ) -> None:
        self._plan = plan
        self._ledger = ResultStore(folder)
        self._runner = runner
        self._jobs = jobs
        self._retries = retries
        self._on_result = on_result
        self._on_alarm = on_alarm
        self._began = time.monotonic()
        self._resumed = 0
        self._failures_in_a_row: Counter[Setting] = Counter()
        self._failing: set[Setting] = set()
        """Those that have failed since any trial last ran soundly."""
        self._problem: str | None = None

    @property
    def summary(self) -> BatchSummary:
        """So far."""
        found = self._ledger.results
        results = [found[each.order.id] for each in self._plan if each.order.id in found]
        seconds = time.monotonic() - self._began
        return BatchSummary(
            self._ledger.folder,
            len(self._plan),
            results,
            self._resumed,
            seconds,
            self._runner.nodes,
            self._problem,
        )

    async def run(self, on_start: Callable[[], object] = lambda: None) -> BatchSummary:
        """Raises `BatchError` only before the first trial. Cancelling it seals those that run."""
        ledger = self._ledger
        opening = asyncio.ensure_future(in_thread(lambda: ledger.open(self._plan)))
        try:
            await asyncio.shield(opening)
            self._resumed = len(ledger.results)
            if left := [each for each in self._plan if each.order.id not in ledger.results]:
                await self._runner.prepare(left)
            # Otherwise the trials that stopped the last run would stop every later one.
            await in_thread(lambda: left.sort(key=self._times_retried))
            ledger.begin(self._plan)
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
                ledger.close()

    def _times_retried(self, planned: Planned) -> int:
        return max(len(attempts_of(self._ledger.folder, planned.order.id)) - 1, 0)

    async def _run_all(self, waiting: deque[Planned]) -> None:
        running: set[asyncio.Task[None]] = set()
        try:
            while waiting or running:
                while waiting and len(running) < (self._jobs or self._runner.room):
                    planned = waiting.popleft()
                    if self._failures_in_a_row[planned.setting] < MAX_FAILURES_IN_A_ROW:
                        running.add(asyncio.create_task(self._settle(planned)))
                    else:
                        self._problem = _too_many(f" of {planned.setting.task.path}")
                if not running:
                    break
                # The room grows when a node joins.
                done, _ = await asyncio.wait(
                    running, timeout=_SECONDS_BETWEEN_LOOKS, return_when=asyncio.FIRST_COMPLETED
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

    async def _settle(self, planned: Planned) -> None:
        id, batch = planned.order.id, self._ledger.folder
        failures = losses = 0

        def tell(event: Event) -> None:
            try:
                self._on_alarm(id, event)
            except Exception:
                # Raised into a runner, it would fail the attempt and earn its agent a retry.
                traceback.print_exc()

        while True:
            is_lost = False
            try:
                problem = await self._runner.attempt(planned, next_attempt(batch, id), tell)
            except NodeLost as error:
                problem, is_lost = str(error), True
            result = await in_thread(partial(judge, batch, planned, problem))
            losses, failures = losses + is_lost, failures + (not is_lost)
            is_over = result.is_final or result.reason == SPOILED
            if is_over or failures > self._retries or losses > MAX_LOSSES:
                break
        if is_lost and not is_over:
            result = replace(result, reason="node-lost")
        if result.is_final:
            del self._failures_in_a_row[planned.setting]
            self._failing.clear()
        else:
            self._failures_in_a_row[planned.setting] += 1
            self._failing.add(planned.setting)
        self._ledger.add(result)
        self._on_result(result)


def _too_many(whose: str = "") -> str:
    return (
        f"The sandbox failed in {MAX_FAILURES_IN_A_ROW} trials{whose} in a row. "
        "Remove the cause, and run the batch again."
    )


class Background[T]:
    _task: asyncio.Task[T]

    def __init__(self, work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> None:
        self.outcome: Future[T] = Future()
        self._loop = loop
        self._is_cancelled = False
        loop.call_soon_threadsafe(self._start, work)

    def cancel(self) -> None:
        """Only once: a second time would cut the sealing short."""
        if not self._is_cancelled:
            self._is_cancelled = True
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    async def wait(self) -> T:
        outcome = asyncio.wrap_future(self.outcome)
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            self.cancel()
            with suppress(Exception):
                await asyncio.shield(outcome)
            raise

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[T]) -> None:
        if task.cancelled():
            self.outcome.cancel()
            self.outcome.set_running_or_notify_cancel()
        elif error := task.exception():
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())
