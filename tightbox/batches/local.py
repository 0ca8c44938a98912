"""A batch's trials run on this machine under the supervisor that the whole program shares."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightbox.api.runtime import get_runtime, hand_over
from tightbox.batches.layout import OUTPUT_NAMES
from tightbox.batches.plan import InputFolders, LoadedTask, PlannedTrial, TrialRequest
from tightbox.batches.results import NodeReport
from tightbox.batches.spec import raise_problems
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.log import Event
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import NotAdmitted, SandboxError
from tightbox.sandboxes.snapshots import find_snapshot
from tightbox.sandboxes.trial.agent import Options, Trial
from tightbox.sandboxes.trial.gate import Gate
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.sandboxes.trial.job import Job, command_for
from tightbox.sandboxes.trial.lifecycle import Delivery
from tightbox.sandboxes.trial.plan import real_values, route

_KEPT_CHARACTERS = 32 * 1024
# More than is kept, so that a secret which the cut would split is still recognised.
_EXAMINED_BYTES = 256 * 1024


class BackgroundTask[T]:
    """A task on another thread's event loop, which can be waited for even once it is cancelled.

    The future of `run_coroutine_threadsafe` is done as soon as it is cancelled, while a trial still
    has its evidence to seal.
    """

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


@dataclass
class Attempt:
    """One attempt at a trial. Ray's workers use it too."""

    task: Task
    gate: Gate | None
    request: TrialRequest
    folder: Path | None
    """If None, it becomes the usual one."""
    on_alarm: Callable[[Event], None]
    """It is called on the runtime's loop."""
    delivers: bool = True
    inputs: InputFolders | None = None
    is_refused: bool = False
    """Whether its problem is one that every trial of the task would have."""

    def start(self) -> BackgroundTask[str | None]:
        """Its outcome is the sandbox's problem, if one was raised."""
        return BackgroundTask(self._run(), get_runtime().loop)

    async def _run(self) -> str | None:
        runtime, request = get_runtime(), self.request
        await runtime.take_slot()
        try:
            if gate := self.gate:
                # A node has secrets that the driver does not know.
                await in_thread(lambda: gate.admit_inputs(request.inputs))
            snapshot = None if request.snapshot is None else find_snapshot(request.snapshot)
            options = Options(snapshot, request.labels, request.seed, gate=self.gate)
            trial = _OneCommandTrial(
                self.task, runtime.supervisor, self.folder, self.on_alarm, options
            )
            trial.delivery.is_wanted, self.folder = self.delivers, trial.folder
            trial.inputs = self.inputs
            async with trial:
                await trial.run_command(request)
        except (SandboxError, EvidenceError, OSError) as error:
            self.is_refused = isinstance(error, NotAdmitted)
            return str(error)
        finally:
            runtime.free_slot()
        return None


class _OneCommandTrial(Trial):
    inputs: InputFolders | None = None
    _is_concluding = False

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        """Cancelling skips the grader. Anywhere else it would leave the log without a seal."""
        closing = asyncio.create_task(super().__aexit__(kind, error))
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            if self.task.grader and not closing.done():
                self._ending.ended_by = "interrupt"
                if self._is_concluding:
                    closing.cancel()
            await asyncio.gather(closing, return_exceptions=True)
            raise

    async def _prepare(self) -> None:
        await super()._prepare()
        if self.inputs:
            await in_thread(self.inputs.check)

    async def _after_build(self) -> None:
        if self.task.policy.allow or self.task.policy.mocks or self.task.policy.open:
            # Or the wait for a new parser would count against the agent's own time-outs.
            await self.start_parser()
        await super()._after_build()

    async def _conclude(self) -> None:
        self._is_concluding = True
        await super()._conclude()

    async def run_command(self, request: TrialRequest) -> None:
        command = command_for(self, request.command, env=request.env)
        job = await Job.start(self, command, "exec", stdin=request.input, keeps_all=False)
        job.outputs.max_kept = _EXAMINED_BYTES
        result = await job.wait()
        if not self.stopped.is_set():
            self._ending.exit_code = result.exit_code
            self.stop(f"{result.limit}-limit" if result.exit_code and result.limit else "exit")
        # Before the seal, so that a trial which is sealed has its output.
        for name, text in zip(OUTPUT_NAMES, (result.stdout, result.stderr), strict=True):
            kept = self.telemetry.redactor.tail(text, _KEPT_CHARACTERS)
            try:
                (self.folder / name).write_bytes(kept.encode(errors="replace"))
            except OSError as error:
                raise EvidenceError(f"{name} cannot be written: {error.strerror}.") from None


class LocalRunner:
    """The `Runner` for this machine."""

    @property
    def capacity(self) -> int:
        return len(os.sched_getaffinity(0))

    @property
    def nodes(self) -> list[NodeReport]:
        return []

    async def prepare(self, plan: Sequence[PlannedTrial]) -> None:
        problems, seen = [], set()
        for loaded in dict.fromkeys(each.loaded for each in plan):
            try:
                await _check(loaded)
                if loaded.task.path not in seen:
                    seen.add(loaded.task.path)
                    await hand_over(_check_backend(loaded.task))
            except (SandboxError, EvidenceError) as error:
                problems.append(str(error))
        raise_problems(problems)

    async def attempt(
        self, planned: PlannedTrial, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        loaded, loop = planned.loaded, asyncio.get_running_loop()

        def notify(event: Event) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(on_alarm, event)

        attempt = Attempt(
            loaded.task, loaded.gate, planned.request, folder, notify, inputs=loaded.inputs
        )
        problem = await attempt.start().wait()
        if attempt.is_refused:
            raise NotAdmitted(problem)
        return problem

    async def close(self) -> None:
        pass


async def _check(loaded: LoadedTask) -> None:
    """What would fail every trial of it alike."""
    task, supervisor = loaded.task, get_runtime().supervisor
    real_values(task)
    route(task)
    await Delivery(task, supervisor).prepare()
    if gate := loaded.gate:
        await in_thread(lambda: gate.admit(supervisor))


async def _check_backend(task: Task) -> None:
    """That its limits can be enforced, and that its engine, image and tools are there."""
    await Trial(task, get_runtime().supervisor).backend.resolve_limits()
    await in_thread(lambda: gather_baseline(task).release())
