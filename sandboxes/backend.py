"""A backend makes a trial's sandboxes, one after another, and keeps their limits and their time.

What each backend can do is declared in `netpolicy/backends.py`.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.init_client import ExecTarget, InitClient
from tightbox.sandboxes.layers.diff import LayerContext
from tightbox.sandboxes.layers.helper import FileJob
from tightbox.sandboxes.messages import SandboxEvent, Usage
from tightbox.sandboxes.spec import ResolvedLimits, SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor

SIGNALS = "signals"
SECONDS_TO_COME_UP = 1800  # For all the services of a Compose file.


class Clock:
    """A trial's time, which stands still while the trial is paused."""

    def __init__(self) -> None:
        self._counted = 0.0
        self._since: float | None = None
        self._running = asyncio.Event()

    @property
    def seconds(self) -> float:
        return self._counted + (0 if self._since is None else time.monotonic() - self._since)

    def start(self) -> None:
        if self._since is None:
            self._since = time.monotonic()
            self._running.set()

    def stop(self) -> None:
        self._counted, self._since = self.seconds, None
        self._running.clear()

    async def outlasts(self, work: asyncio.Future[Any], seconds: float | None) -> bool:
        """Wait for `work`, and say whether the time ran out first. It is never cancelled."""
        deadline = None if seconds is None else self.seconds + seconds
        while not work.done():
            if deadline is None:
                await asyncio.wait([work])
            elif deadline <= self.seconds:
                return True
            elif self._running.is_set():
                await asyncio.wait([work], timeout=deadline - self.seconds)
            else:
                await first_of(work, self._running)
        return False


async def first_of(work: asyncio.Future[Any], event: asyncio.Event) -> None:
    """Wait until the work is done or the event is set."""
    waiting = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([work, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()


@dataclass(frozen=True, slots=True)
class Build:
    """What a backend makes one sandbox from."""

    spec: SandboxSpec
    baseline: Baseline
    lent: Mapping[str, int]
    """Fds for the process that builds it, by name. They stay the caller's."""
    on_network: Callable[[list[int]], None]
    """Is lent the gateway's sockets."""
    on_event: Callable[[SandboxEvent], None]


class Backend(ABC):
    """One trial's. It has at most one sandbox at a time."""

    sandbox: InitClient
    layers: LayerContext
    reads_while_paused = True

    def __init__(self, supervisor: Supervisor, clock: Clock, task: Task) -> None:
        self._task = task
        self._supervisor = supervisor
        self._clock = clock
        self._time_limit = self._deadline = task.sandbox.time_limit
        self._timer: asyncio.Task[None] | None = None
        self._closed: asyncio.Future[None] | None = None
        self.is_closed = False
        self._used: list[Usage | None] = []
        self.is_built = False
        self.is_paused = False
        self.pause_mechanism = SIGNALS

    @abstractmethod
    async def resolve_limits(self) -> ResolvedLimits:
        """Raises if the task states a limit that cannot be enforced here."""

    @abstractmethod
    async def run_file_job[T](self, job: FileJob[T], **more: int) -> T:
        """Have the file helper work on the sandbox's files."""

    @abstractmethod
    async def lend_files(self) -> Mapping[str, int]:
        """For a grader's `build`, once the processes have ended. The handles stay ours."""

    @abstractmethod
    def cut_links(self) -> Any:
        """The report of a grader's PID 1. Ask before any command could change it."""

    def exec_target(self, service: str | None) -> ExecTarget:
        """Where a command for this Compose service runs or, with None, any other."""
        if service is not None:
            raise ValueError(f"There is no service {service!r}: the task is not a Compose file.")
        return ExecTarget(self.sandbox, self._workspace)

    def prefork(self, *, is_grader: bool) -> None:  # noqa: B027
        """Start on whatever `build` will need that can be made before the spec is known."""

    async def keep_system(self, entry: Path) -> None:  # noqa: B027
        """Add to the cached result of `setup` whatever this backend needs beside its layer."""

    async def build(self, build: Build) -> None:
        """Any earlier sandbox goes first, with its processes and files."""
        if self.is_built:
            self.sandbox.begin_discarding()
            self._thaw()
            await self.emptied()
            await self.sandbox.release()
            self._used.append(self.sandbox.usage)
            self.is_built = False
        self._workspace = build.spec.workspace
        await self._make(build)
        self.is_built = True
        if self.is_closed:
            self.sandbox.begin_discarding()
        elif self._timer:
            await self._run_clock()
        else:
            self._clock.start()

    async def start_clock(self, on_expiry: Callable[[], None]) -> None:
        """The time limit counts from now.

        It never waits: a trial that was cancelled here would be open, with nobody to close it.
        """

        async def keep_time(closed: asyncio.Future[None]) -> None:
            if await self._clock.outlasts(closed, self._time_limit):
                on_expiry()

        if not self.is_closed:
            self._closed = asyncio.get_running_loop().create_future()
            self._deadline = self._clock.seconds + self._time_limit
            self._timer = asyncio.create_task(keep_time(self._closed))
            self.sandbox.send({"type": "clock", "seconds": self._time_limit})

    async def pause(self) -> None:
        if self.is_paused:
            return
        # A process cannot be frozen while it waits for PID 1.
        await self.sandbox.request({"type": "settle"})
        await self._freeze()
        self.is_paused = True
        self._clock.stop()
        await self.sandbox.request({"type": "clock", "seconds": None})
        if self.is_closed:
            self._thaw()

    async def resume(self) -> None:
        if self.is_paused:
            await self._run_clock()
            await self._wake()

    @asynccontextmanager
    async def held_still(self) -> AsyncIterator[None]:
        """No process runs meanwhile, so the files do not change."""
        if self.is_closed:
            await self.emptied()
        is_moving = not (self.is_paused or self.sandbox.is_gone)
        if is_moving:
            await self.pause()
        try:
            yield
        finally:
            if is_moving:
                await self.resume()

    async def end_processes(self) -> None:
        """The sandbox and its files stay."""
        clearing = asyncio.ensure_future(self.sandbox.request({"type": "clear"}))
        await asyncio.sleep(0)
        # On cgroup v1 a frozen process cannot die.
        self._thaw()
        await clearing
        await self._run_clock()

    def close(self) -> None:
        """Begin to end every process, in this sandbox and in any that is being built."""
        if self._closed and not self.is_closed:
            self._closed.set_result(None)
        self.is_closed = True
        if self.is_built:
            self.sandbox.begin_discarding()
            self._thaw()

    async def emptied(self) -> None:
        """Wait until the last process has gone."""
        if self.is_built:
            await self.sandbox.discard()

    async def release(self) -> None:
        """Discard the files too."""
        if self.is_built:
            await self.sandbox.release()

    def usage(self) -> dict[str, Any]:
        """The summary's CPU seconds and peak memory, over all its sandboxes."""
        reports = [each for each in self._used if each]
        reports += [self.sandbox.usage] if self.is_built and self.sandbox.usage else []
        seconds = self._cpu_seconds()
        if seconds is None and reports:
            seconds = sum(report["cpu_seconds"] for report in reports)
        return {
            "cpu_seconds": None if seconds is None else round(seconds, 3),
            "peak_memory": max((report["peak_memory"] for report in reports), default=None),
        }

    async def _run_clock(self) -> None:
        self._clock.start()
        await self._set_clock_of(self.sandbox)

    async def _set_clock_of(self, sandbox: InitClient) -> None:
        await sandbox.request({"type": "clock", "seconds": self._deadline - self._clock.seconds})

    @abstractmethod
    async def _make(self, build: Build) -> None:
        """Set `sandbox` and `layers`."""

    @abstractmethod
    async def _freeze(self) -> None: ...

    @abstractmethod
    async def _wake(self) -> None:
        """End a pause, and wait until the processes run."""

    def _thaw(self) -> None:
        """Begin to end a pause, if there is one."""
        self.is_paused = False

    def _cpu_seconds(self) -> float | None:
        return None
