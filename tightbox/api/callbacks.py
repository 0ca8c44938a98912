"""Calls the caller's `on_alarm` and `on_ask` off the runtime's loop, so neither can stall it."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar

from tightbox.api.runtime import Runtime
from tightbox.evidence.log import Event
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.oversight import Question

_SECONDS_FOR_CALLBACKS = 5
_POLL_SECONDS = 0.1

# It follows a callback's own calls from thread to thread, as asyncio copies the context.
_in_callback = ContextVar("in_callback", default=False)


class AlarmCallback:
    """Calls `on_alarm` in order. Make it on the opener's loop, and use it on the runtime's."""

    def __init__(self, runtime: Runtime, callback: Callable[[Event], object] | None) -> None:
        self._runtime = runtime
        self._callback = callback
        self._callers_loop = asyncio.get_running_loop()
        self._last: asyncio.Future[None] | None = None

    def send(self, event: Event) -> None:
        if not (callback := self._callback):
            return
        done = self._last = self._runtime.loop.create_future()

        def call() -> None:
            _in_callback.set(True)
            try:
                if inspect.isawaitable(result := callback(event)):
                    self._await(result)
            finally:
                self._runtime.loop.call_soon_threadsafe(done.set_result, None)

        self._runtime.call_back(call)

    async def drain(self) -> None:
        """Wait for the callbacks so far, but not for ever. A callback would wait for itself."""
        if self._last and not _in_callback.get():
            await asyncio.wait([self._last], timeout=_SECONDS_FOR_CALLBACKS)

    def _await(self, result: Awaitable[object]) -> None:
        """On the caller's loop if there is one, since the objects that it uses belong there."""

        async def finish() -> None:
            await result

        loop = self._callers_loop
        if loop is self._runtime.loop or not loop.is_running():
            asyncio.run(finish())
            return
        finishing = asyncio.run_coroutine_threadsafe(finish(), loop)
        # A loop that stops would hold up every later alarm.
        while loop.is_running() and not finishing.done():
            futures.wait([finishing], _POLL_SECONDS)
        if finishing.done() and not finishing.cancelled():
            finishing.result()


type OnAsk = Callable[[Question], bool | Awaitable[bool | None] | None]


class AskCallback:
    """Calls `on_ask` in a thread for each held request. Make it on the opener's loop."""

    def __init__(
        self, callback: OnAsk, answer: Callable[[Question, bool, str | None], None]
    ) -> None:
        self._callback = callback
        self._answer = answer
        self._callers_loop = asyncio.get_running_loop()

    def ask(self, question: Question) -> None:
        is_ours = asyncio.get_running_loop() is self._callers_loop
        threading.Thread(target=self._decide, args=(question, is_ours), daemon=True).start()

    def _decide(self, question: Question, has_no_loop: bool) -> None:
        note = None
        try:
            verdict = self._callback(question)
            if inspect.isawaitable(verdict):
                verdict = self._await(verdict, has_no_loop)
            if verdict is not None and not isinstance(verdict, bool):
                raise TypeError(f"on_ask returned {verdict!r}. Return True, False or None.")
        except Exception:
            traceback.print_exc()
            verdict, note = False, "on_ask failed"
        if verdict is not None:
            # Someone else may have answered first.
            with suppress(SandboxError):
                self._answer(question, verdict, note)

    def _await(self, verdict: Awaitable[bool | None], has_no_loop: bool) -> bool | None:
        async def finish() -> bool | None:
            return await verdict

        if has_no_loop or not self._callers_loop.is_running():
            return asyncio.run(finish())
        return asyncio.run_coroutine_threadsafe(finish(), self._callers_loop).result()
