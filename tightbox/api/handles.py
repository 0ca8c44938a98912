"""A command that runs in the background.

Values that the API returns.
"""

from __future__ import annotations

import asyncio
import codecs
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

from tightbox.api.options import patience_of
from tightbox.api.runtime import get_runtime, on_runtime
from tightbox.sandboxes.exec.job import ExecResult, Job
from tightbox.sandboxes.exec.output import STREAMS


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    """Absolute, inside the sandbox."""
    kind: Literal["added", "changed", "removed"]
    type: Literal["file", "folder", "link", "pipe"]
    size: int

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Change:
        return cls(fields["path"], fields["kind"], fields["type"], fields["size"])


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a command's output, as it came."""

    stream: Literal["stdout", "stderr"]
    text: str


class AsyncJob:
    def __init__(self, job: Job) -> None:
        self._runtime = get_runtime()
        self._job = job

    @property
    def done(self) -> bool:
        return self._job.finished.done()

    @on_runtime
    async def wait(self, timeout: float | None = None) -> ExecResult:
        """Raises `TimeoutError` if it is still running then, and leaves it running."""
        seconds = patience_of(timeout)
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

    def reader(self) -> Reader:
        return Reader(self._job)

    def _abandon(self) -> None:
        self._job.abandon()


class Reader:
    """One place in a job's output."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._places = dict.fromkeys(STREAMS, 0)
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
            either: list[asyncio.Future[Any]] = [job.finished, job.outputs.news]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        result = await job.wait()
        return self._decode(result.stdout_bytes, result.stderr_bytes, is_last=True)

    def _decode(self, *outputs: bytes | bytearray, is_last: bool) -> list[Chunk]:
        chunks = []
        for name, output in zip(STREAMS, outputs, strict=True):
            new, self._places[name] = output[self._places[name] :], len(output)
            if text := self._decoders[name].decode(bytes(new), is_last):
                chunks.append(Chunk(name, text))
        return chunks
