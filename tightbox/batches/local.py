"""Running a batch's trials on this machine.

One attempt at a trial, under the supervisor that all of this program's sandboxes share.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tightbox.api.runtime import get_runtime, hand_over
from tightbox.batches.plan import Contents, Order, Planned, Setting
from tightbox.batches.results import NodeReport
from tightbox.batches.scheduler import Background
from tightbox.batches.spec import OUTPUT_NAMES, refuse
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.log import Event
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.exec.job import Job, command_for
from tightbox.sandboxes.snapshots import find_snapshot
from tightbox.sandboxes.trial.agent import Gate, Options, Trial
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.sandboxes.trial.plan import real_values, route
from tightbox.sandboxes.trial.summary import Delivery

KEPT_CHARACTERS = 32 * 1024
# More than is kept, so that a secret which the cut would split is still recognised.
_EXAMINED_BYTES = 256 * 1024


class Attempt:
    """`on_alarm` is called on the engine's loop. Without a folder it gets the usual one."""

    def __init__(
        self,
        task: Task,
        gate: Gate | None,
        order: Order,
        folder: Path | None,
        on_alarm: Callable[[Event], None],
        *,
        delivers: bool = True,
        contents: Contents | None = None,
    ) -> None:
        self.folder = folder
        self._contents = contents
        self.running = Background(
            self._run(task, gate, order, on_alarm, delivers), get_runtime().loop
        )
        """Its outcome is the sandbox's problem, if one was raised."""

    async def _run(
        self,
        task: Task,
        gate: Gate | None,
        order: Order,
        on_alarm: Callable[[Event], None],
        delivers: bool,
    ) -> str | None:
        host = get_runtime()
        await host.take_slot()
        try:
            snapshot = None if order.snapshot is None else find_snapshot(order.snapshot)
            options = Options(snapshot, order.labels, order.seed, gate=gate)
            trial = _OneCommand(task, host.supervisor, self.folder, on_alarm, options)
            trial.delivery.is_wanted, self.folder = delivers, trial.folder
            trial.contents = self._contents
            async with trial:
                await trial.carry_out(order)
        except (SandboxError, EvidenceError, OSError) as error:
            return str(error)
        finally:
            host.free_slot()
        return None


class _OneCommand(Trial):
    contents: Contents | None = None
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
        if self.contents:
            await in_thread(self.contents.check)

    async def _conclude(self) -> None:
        self._is_concluding = True
        await super()._conclude()

    async def carry_out(self, order: Order) -> None:
        command = command_for(self, order.command, env=order.env)
        job = await Job.start(self, command, "exec", stdin=order.input, keeps_all=False)
        job.outputs.most_kept = _EXAMINED_BYTES
        result = await job.wait()
        if not self.stopped.is_set():
            self._ending.exit_code = result.exit_code
            self.stop(f"{result.limit}-limit" if result.exit_code and result.limit else "exit")
        # Before the seal, so that a trial which is sealed has its output.
        for name, text in zip(OUTPUT_NAMES, (result.stdout, result.stderr), strict=True):
            kept = self.telemetry.redactor.tail(text, KEPT_CHARACTERS)
            try:
                (self.folder / name).write_bytes(kept.encode(errors="replace"))
            except OSError as error:
                raise EvidenceError(f"{name} cannot be written: {error.strerror}.") from None


class LocalRunner:
    @property
    def room(self) -> int:
        return len(os.sched_getaffinity(0))

    @property
    def nodes(self) -> list[NodeReport]:
        return []

    async def prepare(self, plan: Sequence[Planned]) -> None:
        problems, seen = [], set()
        for setting in dict.fromkeys(each.setting for each in plan):
            try:
                await _check(setting)
                if setting.task.path not in seen:
                    seen.add(setting.task.path)
                    await hand_over(_check_backend(setting.task))
            except (SandboxError, EvidenceError) as error:
                problems.append(str(error))
        refuse(problems)

    async def attempt(
        self, planned: Planned, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        setting, loop = planned.setting, asyncio.get_running_loop()

        def tell(event: Event) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(on_alarm, event)

        attempt = Attempt(
            setting.task, setting.gate, planned.order, folder, tell, contents=setting.contents
        )
        return await attempt.running.wait()

    async def close(self) -> None:
        pass


async def _check(setting: Setting) -> None:
    """What would fail every trial of it alike."""
    task, supervisor = setting.task, get_runtime().supervisor
    real_values(task)
    route(task)
    await Delivery(task, supervisor).prepare()
    if gate := setting.gate:
        await in_thread(lambda: gate.admit(supervisor))


async def _check_backend(task: Task) -> None:
    """That its limits can be enforced, and that its engine, image and tools are there."""
    await Trial(task, get_runtime().supervisor).backend.resolve_limits()
    await in_thread(lambda: gather_baseline(task).release())
