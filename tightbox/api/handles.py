"""The API returns these: a handle on a background command, its output, and a file's change."""

from __future__ import annotations

import asyncio
import codecs
import inspect
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Literal

from tightbox.api.options import wait_seconds_of
from tightbox.api.runtime import RuntimeBound, get_runtime, on_runtime
from tightbox.sandboxes.trial.job import ExecResult, Job
from tightbox.sandboxes.trial.output import STREAMS


@dataclass(frozen=True, slots=True)
class Change:
    """A path that differs from the baseline."""

    path: str
    """Absolute, inside the sandbox."""
    kind: Literal["added", "changed", "removed"]
    type: Literal["file", "folder", "link", "pipe"]
    size: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a command's output, as it came."""

    stream: Literal["stdout", "stderr"]
    text: str


class AsyncJob(RuntimeBound):
    """A command that runs in the background."""

    def __init__(self, job: Job) -> None:
        self._runtime = get_runtime()
        self._job = job

    @property
    def done(self) -> bool:
        return self._job.finished.done()

    @on_runtime
    async def wait(self, timeout: float | None = None) -> ExecResult:
        """Raises `TimeoutError` if it is still running then, and leaves it running."""
        seconds = wait_seconds_of(timeout)
        return await asyncio.wait_for(self._job.wait(), seconds)

    @on_runtime
    async def signal(self, number: int) -> None:
        """Send a signal to the command's process group."""
        await self._job.signal(signal.Signals(number))

    @on_runtime
    async def kill(self) -> None:
        """End the command, and all that it started."""
        await self._job.kill()

    async def output(self) -> AsyncIterator[Chunk]:
        """All of its output from the start, as it comes, until the command ends."""
        reader = self.reader()
        while chunks := await reader.read():
            for chunk in chunks:
                yield chunk

    def reader(self) -> OutputReader:
        return OutputReader(self._job)

    async def _run_to_end(self, on_output: Callable[[Chunk], object] | None = None) -> ExecResult:
        """If the wait fails or is cancelled, the command is killed."""
        try:
            if on_output:
                async for chunk in self.output():
                    if inspect.isawaitable(shown := on_output(chunk)):
                        await shown
            return await self.wait()
        except BaseException:
            await self.kill()
            raise

    def _abandon(self) -> None:
        self._job.abandon()


class OutputReader(RuntimeBound):
    """Reads a job's output from the start, and remembers how far it has got."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._offsets = dict.fromkeys(STREAMS, 0)
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS
        }

    @on_runtime
    async def read(self) -> list[Chunk]:
        """Empty at the end."""
        job = self._job
        while not job.finished.done():
            if chunks := self._decode(*job.outputs.kept.values(), is_last=False):
                return chunks
            either: list[asyncio.Future[Any]] = [job.finished, job.outputs.changed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        result = await job.wait()
        return self._decode(result.stdout_bytes, result.stderr_bytes, is_last=True)

    def _decode(self, *outputs: bytes | bytearray, is_last: bool) -> list[Chunk]:
        chunks = []
        for name, output in zip(STREAMS, outputs, strict=True):
            new, self._offsets[name] = output[self._offsets[name] :], len(output)
            if text := self._decoders[name].decode(bytes(new), is_last):
                chunks.append(Chunk(name, text))
        return chunks
