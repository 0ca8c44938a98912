"""Runs work that cannot be stopped half way, and undoes it if its caller is cancelled.

Blocking work gets a thread of its own. Work that waits for a lock could fill asyncio's pool, which
also refuses work once a program's main thread has ended, when sandboxes may still be open.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any


async def in_task[T](work: Coroutine[Any, Any, T], undo: Callable[[T], object]) -> T:
    """If the wait is cancelled, the work goes on, and `undo` is given its result."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(
            lambda _: task.cancelled() or task.exception() or undo(task.result())
        )
        raise


def start_thread[T](work: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:
        # The interpreter is shutting down.
        run()
    return outcome


async def in_thread[T](work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """If the wait is cancelled, the work goes on, and `undo` is given its result."""
    outcome = start_thread(work)
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        if undo:
            outcome.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise
