"""Feeds a command's input, and scans and keeps its output, without blocking the event loop."""

import asyncio
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.sandboxes.init_client import Process
from tightbox.system.ipc import readable, writable

MAX_OUTPUT = 16 * 1024 * 1024

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")

_CHUNK = 64 * 1024
_OVERLAP = 128


class OutputScan:
    """Looks for planted credentials in one stream, in its scanner's thread. It changes nothing."""

    def __init__(
        self,
        scanner: Scanner,
        on_leaks: Callable[[list[Finding]], None],
        on_gap: Callable[[str], None],
        on_chunk: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self._on_chunk = on_chunk
        self._tail = b""
        self._scanner = scanner
        self._stream = self._scanner.stream()
        self._on_leaks = on_leaks
        self._on_gap = on_gap
        self._had_gap = False
        self._reported: set[str] = set()

    def see(self, chunk: bytes) -> None:
        """An empty chunk ends the stream."""
        # With what came just before, since a program may write one line in parts.
        self._on_chunk(recent := self._tail + chunk)
        self._tail = recent[-_OVERLAP:]
        self._stream.feed(chunk)
        if chunk:
            self._stream.flush()
        else:
            self._stream.finish()
        new = []
        for finding in self._stream.findings:
            if finding.credential not in self._reported:
                self._reported.add(finding.credential)
                new.append(finding)
        if new:
            self._on_leaks(new)
        if self._stream.unreadable:
            if not self._had_gap:
                self._had_gap = True
                self._on_gap(self._stream.unreadable)
            # One archive that is past the limits must not blind the rest of the output.
            self._stream = self._scanner.stream()


@dataclass(frozen=True, slots=True)
class Output:
    """All that a finished command printed."""

    exit_code: int | None
    """None if the trial was stopped first."""
    stdout: bytes
    stderr: bytes


async def feed(pipe: int, data: bytes) -> None:
    """Write all of `data`, unless the reader leaves, and close the pipe."""
    try:
        await write_all(pipe, data)
    finally:
        os.close(pipe)


async def write_all(pipe: int, data: bytes) -> None:
    os.set_blocking(pipe, False)
    rest = memoryview(data)
    with suppress(BrokenPipeError):
        while rest:
            await writable(pipe)
            with suppress(BlockingIOError):
                rest = rest[os.write(pipe, rest) :]


async def collect(pipe: int, scan: OutputScan, max_bytes: int = MAX_OUTPUT) -> bytes:
    """Read a pipe to its end, and close it. Output past `max_bytes` is dropped."""
    os.set_blocking(pipe, False)
    collected = bytearray()
    try:
        while True:
            await readable(pipe)
            with suppress(BlockingIOError):
                scan.see(chunk := os.read(pipe, _CHUNK))
                if not chunk:
                    return bytes(collected)
                collected += chunk[: max_bytes - len(collected)]
    finally:
        os.close(pipe)


class Outputs:
    """Reads a command's two outputs as they come: scanned, counted, and kept or passed on."""

    def __init__(
        self,
        process: Process,
        new_scan: Callable[[], OutputScan],
        room: int,
        on_excess: Callable[[], None],
    ) -> None:
        self.kept: dict[Stream, bytearray] = {name: bytearray() for name in STREAMS}
        self.room = room
        """Bytes that may still come, on the two together."""
        self.max_kept: int | None = None
        """If set, only so much of the end of each is kept."""
        self.listener: Callable[[bytes], None] | None = None
        self.closed = asyncio.Event()
        self._on_excess = on_excess
        self._loop = asyncio.get_running_loop()
        self.changed: asyncio.Future[None] = self._loop.create_future()
        """Done once there is more to read, or an output has closed."""
        self._pipes: dict[Stream, int] = {"stdout": process.stdout, "stderr": process.stderr}
        self._scans = {name: new_scan() for name in STREAMS}
        for name, pipe in self._pipes.items():
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self._read, name)

    def catch_up(self) -> None:
        """Read what the pipes hold now, and no more: something may write to them for ever."""
        for name, pipe in list(self._pipes.items()):
            for _ in range(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // _CHUNK + 2):
                if name not in self._pipes or not self._read(name):
                    break

    def _read(self, name: Stream) -> bool:
        try:
            chunk = os.read(self._pipes[name], _CHUNK)
        except BlockingIOError:
            return False
        self._scans[name].see(chunk)
        if chunk:
            self._keep(name, chunk)
        else:
            self._loop.remove_reader(pipe := self._pipes.pop(name))
            os.close(pipe)
            if not self._pipes:
                self.closed.set()
                self._on_excess = lambda: None  # It leads back to the job, which owns this.
        self.changed.set_result(None)
        self.changed = self._loop.create_future()
        return bool(chunk)

    def _keep(self, name: Stream, chunk: bytes) -> None:
        if self.room < 0:
            return
        allowed = chunk[: self.room]
        self.room -= len(chunk)
        self.kept[name] += allowed
        if self.max_kept is not None:
            del self.kept[name][: max(len(self.kept[name]) - self.max_kept, 0)]
        if self.listener:
            self.listener(allowed)
        if self.room < 0:
            self._on_excess()
