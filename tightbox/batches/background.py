"""A task on another thread's event loop can be waited for here, even once it is cancelled.

The future of `run_coroutine_threadsafe` is done as soon as it is cancelled, while a trial still
has its evidence to seal.
"""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class BackgroundTask[T]:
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
