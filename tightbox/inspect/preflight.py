"""The pre-flight runs before an eval's first sample, off the event loop, and can be cancelled."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial

import anyio
from inspect_ai.util import display_type

from tightbox.api.runtime import get_runtime
from tightbox.audits.preflight import Preflight, prepare, required_properties, run_preflight
from tightbox.evidence.text import printable
from tightbox.inspect.config import Settings
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.setup import Preparation


async def require_preflight(task: Task, settings: Settings) -> None:
    """Raises unless it holds. It runs the task's `setup`, as the first sample would."""
    if display_type() != "none":
        print(f"tightbox: pre-flight of {printable(str(task.path), 4096)}", file=sys.stderr)
    result = await run_in_thread(lambda cancelled: _preflight(task, settings, cancelled))
    if not result:
        heading = f"The pre-flight of {task.path} is {result.verdict}, so no sample was run:"
        raise SandboxError("\n  ".join([heading, *result.problems]))


def _preflight(task: Task, settings: Settings, cancelled: Future[None]) -> Preflight:
    def stop_if_cancelled(*_: object) -> None:
        if cancelled.done():
            raise CancelledError

    def build(task: Task) -> None:
        building = asyncio.run_coroutine_threadsafe(_build(task), get_runtime().loop)
        cancelled.add_done_callback(lambda _: building.cancel())
        building.result()

    required, run_setup = required_properties(settings.require), partial(prepare, task, True, build)
    return run_preflight(
        task, settings.certificate, settings.key, required, run_setup, stop_if_cancelled
    )


async def run_in_thread[T](work: Callable[[Future[None]], T]) -> T:
    """A caller that is cancelled waits for `work` to clear away what it started.

    The future that `work` is given is done once the caller is cancelled.
    """
    cancelled: Future[None] = Future()
    running = asyncio.get_running_loop().run_in_executor(None, work, cancelled)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set_result(None)
        with anyio.CancelScope(shield=True), suppress(Exception, asyncio.CancelledError):
            await running
        raise


async def _build(task: Task) -> None:
    (await Preparation(task, get_runtime().supervisor).baseline()).release()
