"""The pre-flight before an eval's first sample, off the event loop and open to interruption."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress

import anyio
from inspect_ai.util import display_type

from tightbox.api.runtime import get_runtime
from tightbox.audits.preflight import prepare, required_properties, run_preflight
from tightbox.evidence.text import printable
from tightbox.inspect.config import Settings
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.setup import Preparation


async def require_preflight(task: Task, settings: Settings) -> None:
    """Raises unless it holds. It runs the task's `setup`, as the first sample would."""
    if display_type() != "none":
        print(f"tightbox: pre-flight of {printable(str(task.path), 4096)}", file=sys.stderr)
    given_up: Future[None] = Future()

    def stop_if_given_up(*_: object) -> None:
        if given_up.done():
            raise CancelledError

    def build(task: Task) -> None:
        building = asyncio.run_coroutine_threadsafe(_build(task), get_runtime().loop)
        given_up.add_done_callback(lambda _: building.cancel())
        building.result()

    result = await to_its_end(
        lambda: run_preflight(
            task,
            settings.certificate,
            settings.key,
            required_properties(settings.require),
            lambda: prepare(task, True, build),
            stop_if_given_up,
        ),
        hurry=lambda: given_up.set_result(None),
    )
    if not result:
        heading = f"The pre-flight of {task.path} is {result.verdict}, so no sample was run:"
        raise SandboxError("\n  ".join([heading, *result.problems]))


async def until_given_up[T](work: Callable[[Future[None]], T]) -> T:
    """As `to_its_end`. The future that `work` is given is done once the caller is cancelled."""
    given_up: Future[None] = Future()
    return await to_its_end(lambda: work(given_up), hurry=lambda: given_up.set_result(None))


async def to_its_end[T](work: Callable[[], T], hurry: Callable[[], None] = lambda: None) -> T:
    """In a thread. A caller that is cancelled waits for it to clear away what it started."""
    running = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        hurry()
        with anyio.CancelScope(shield=True), suppress(Exception, asyncio.CancelledError):
            await running
        raise


async def _build(task: Task) -> None:
    (await Preparation(task, get_runtime().supervisor).baseline()).release()
