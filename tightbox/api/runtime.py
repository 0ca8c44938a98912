"""One event loop, in a thread of its own, and one supervisor serve all of a program's sandboxes.

All work on a sandbox happens on that loop, whichever thread or loop asks for it. The caller's
`on_alarm` and `on_ask` are called off it, so that neither can stall it.
"""

from __future__ import annotations

import asyncio
import atexit
import functools
import inspect
import os
import queue
import resource
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Concatenate

from tightbox.evidence.log import Event
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import MAX_LAYERS
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.oversight import Question

DEFAULT_MAX_SANDBOXES = 256

# Each layer of its image is locked through one.
_FDS_PER_SANDBOX = 64 + MAX_LAYERS
_SECONDS_TO_CLOSE_AT_EXIT = 30

_lock = threading.Lock()
_runtime: Runtime | None = None
_max_sandboxes = DEFAULT_MAX_SANDBOXES

_SECONDS_FOR_CALLBACKS = 5
_POLL_SECONDS = 0.1

# It follows a callback's own calls from thread to thread, as asyncio copies the context.
_in_callback = ContextVar("in_callback", default=False)


def configure(*, max_sandboxes: int) -> None:
    """Set how many of this program's sandboxes may be open at once. The others wait their turn."""
    global _max_sandboxes
    if isinstance(max_sandboxes, bool) or not isinstance(max_sandboxes, int) or max_sandboxes < 1:
        raise ValueError(f"max_sandboxes is {max_sandboxes!r}. Give a whole number from 1.")
    _max_sandboxes = max_sandboxes
    if _runtime:
        _runtime.loop.call_soon_threadsafe(_runtime.admit)


class Runtime:
    """The loop, the supervisor, and the slots that bound how many sandboxes are open."""

    def __init__(self) -> None:
        self.supervisor = Supervisor()
        self.loop = asyncio.new_event_loop()
        self.closers: set[Callable[[], Awaitable[object]]] = set()
        """One for each sandbox that is open, or opening."""
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self.callbacks: queue.Queue[Callable[[], object]] = queue.Queue()
        """Called in order, and off the loop: the caller's code may be slow, or use a sandbox."""
        for work in (self.loop.run_forever, self._call_back):
            threading.Thread(target=work, name="tightbox", daemon=True).start()

    async def take_slot(self) -> None:
        self._waiting.append(turn := self.loop.create_future())
        self.admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.free_slot()
            raise

    def free_slot(self) -> None:
        self._taken -= 1
        self.admit()

    def admit(self) -> None:
        """Give the free slots to those who have waited longest."""
        while self._waiting and self._taken < _max_sandboxes:
            if not (turn := self._waiting.popleft()).cancelled():
                self._taken += 1
                _make_room_for(self._taken)
                turn.set_result(None)

    def shut_down(self) -> None:
        """Seal the evidence of sandboxes that were left open, or opening."""

        async def close_all() -> None:
            await asyncio.gather(*(close() for close in list(self.closers)), return_exceptions=True)

        try:
            closing = asyncio.run_coroutine_threadsafe(close_all(), self.loop)
            closing.result(_SECONDS_TO_CLOSE_AT_EXIT)
        finally:
            self.supervisor.close()

    def _call_back(self) -> None:
        while True:
            try:
                self.callbacks.get()()
            except BaseException:
                # Even sys.exit() must not end the thread that every sandbox's alarms need.
                traceback.print_exc()


def get_runtime() -> Runtime:
    """This program's runtime, which is started on first use."""
    global _runtime
    with _lock:
        if _runtime is None:
            _runtime = Runtime()
        return _runtime


def wait_for[T](work: Coroutine[Any, Any, T], undo: Callable[[T], object] | None = None) -> T:
    """Block until the runtime has done `work`. Ctrl-C cancels it or, if too late, calls `undo`."""
    with _submitted(work, undo) as future:
        return future.result()


async def hand_over[T](
    work: Coroutine[Any, Any, T], undo: Callable[[T], object] | None = None
) -> T:
    """As `wait_for`, from any event loop."""
    if asyncio.get_running_loop() is get_runtime().loop:
        return await work
    with _submitted(work, undo) as future:
        return await asyncio.wrap_future(future)


@contextmanager
def _submitted[T](
    work: Coroutine[Any, Any, T], undo: Callable[[T], object] | None
) -> Iterator[Future[T]]:
    loop = get_runtime().loop
    given_up: Future[None] = Future()
    begun: Future[asyncio.Task[Any] | None] = Future()

    async def do() -> T:
        begun.set_result(asyncio.current_task())
        result = await work
        # The caller may give up while the result is on its way between the threads.
        if undo:
            given_up.add_done_callback(lambda _: loop.call_soon_threadsafe(undo, result))
        return result

    def cancel(_: object) -> None:
        if task := begun.result():
            loop.call_soon_threadsafe(task.cancel)

    future = None
    try:
        future = asyncio.run_coroutine_threadsafe(do(), loop)
        yield future
    except BaseException:
        if future:
            future.cancel()
        else:
            # Ctrl-C came while the work was being handed over, so it may begin all the same.
            begun.add_done_callback(cancel)
        given_up.set_result(None)
        raise


class RuntimeBound:
    """An object with `on_runtime` methods. Once `_runtime` is set, a fork cannot use them."""

    _runtime: Runtime | None = None


def on_runtime[S: RuntimeBound, **P, T](
    method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Make an async method run on the runtime's loop, and be awaitable from any other."""

    @functools.wraps(method)
    async def hop(self: S, /, *arguments: P.args, **options: P.kwargs) -> T:
        if self._runtime not in (None, get_runtime()):
            raise SandboxError("This sandbox belongs to the process that opened it, not to a fork.")
        return await hand_over(method(self, *arguments, **options))

    return hop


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

        self._runtime.callbacks.put(call)

    async def drain(self) -> None:
        """Wait for the callbacks so far, but not for ever. A callback would wait for itself."""
        if self._last and not _in_callback.get():
            await asyncio.wait([self._last], timeout=_SECONDS_FOR_CALLBACKS)

    def _await(self, result: Awaitable[object]) -> None:
        if not _is_callers(loop := self._callers_loop):
            asyncio.run(_awaited(result))
            return
        finishing = asyncio.run_coroutine_threadsafe(_awaited(result), loop)
        # A loop that stops would hold up every later alarm.
        while loop.is_running() and not finishing.done():
            futures.wait([finishing], _POLL_SECONDS)
        if finishing.done() and not finishing.cancelled():
            finishing.result()


type OnAsk = Callable[[Question], bool | Awaitable[bool | None] | None]


def ask_in_threads(
    callback: OnAsk, answer: Callable[..., Coroutine[Any, Any, None]]
) -> Callable[[Question], None]:
    """Wrap `on_ask`, so that each held request gets a thread. Call this on the opener's loop."""
    loop = asyncio.get_running_loop()

    def decide(question: Question) -> None:
        note = None
        try:
            verdict = callback(question)
            if inspect.isawaitable(verdict):
                if _is_callers(loop):
                    verdict = asyncio.run_coroutine_threadsafe(_awaited(verdict), loop).result()
                else:
                    verdict = asyncio.run(_awaited(verdict))
            if verdict is not None and not isinstance(verdict, bool):
                raise TypeError(f"on_ask returned {verdict!r}. Return True, False or None.")
        except Exception:
            traceback.print_exc()
            verdict, note = False, "on_ask failed"
        if verdict is not None:
            # Someone else may have answered first.
            with suppress(SandboxError):
                wait_for(answer(question, verdict, note=note))

    return lambda question: threading.Thread(target=decide, args=[question], daemon=True).start()


def _is_callers(loop: asyncio.AbstractEventLoop) -> bool:
    """If so, an async callback runs on it, since the objects that it uses belong there."""
    return loop is not get_runtime().loop and loop.is_running()


async def _awaited[T](work: Awaitable[T]) -> T:
    return await work


def _make_room_for(sandboxes: int) -> None:
    """The usual soft limit of 1,024 fds would run out at a few dozen sandboxes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 512 + sandboxes * _FDS_PER_SANDBOX)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _forget_in_fork() -> None:
    global _runtime, _lock
    if _runtime:
        _runtime.supervisor.disown()
        _inherited.append(_runtime)
    _runtime, _lock = None, threading.Lock()


def _shut_down() -> None:
    if _runtime:
        _runtime.shut_down()


# Never collected in a fork: closing its loop would unregister the parent's fds.
_inherited: list[Runtime] = []
os.register_at_fork(after_in_child=_forget_in_fork)
atexit.register(_shut_down)
