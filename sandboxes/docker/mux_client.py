"""The supervisor's end of the mux, in the shape of a native sandbox's channel."""

import asyncio
import json
import os
import struct
from collections.abc import Callable, Sequence
from copy import copy

from tightbox.sandboxes.docker.guest_init import GuestConfig
from tightbox.sandboxes.docker.mux import MESSAGE, PICKLE, Mux
from tightbox.sandboxes.messages import ContainerReady, InitEvent, InitRequest
from tightbox.system.ipc import ChannelClosed, close_all

_ENGINE_HEADER = struct.Struct("!B3xI")
_STDOUT = 1
_KEPT_ERRORS = 2000


class MuxClient:
    def __init__(self, attached: int, config: GuestConfig) -> None:
        """Takes over the engine's socket for a container's standard streams."""
        self._mux = Mux(
            attached, os.dup(attached), copy(config.reports), copy(config.requests), self._unwrap
        )
        self._wrapped = bytearray()
        self.errors = b""
        """The end of PID 1's standard error."""
        self._streams: dict[int, list[int]] = {}
        self._events: asyncio.Queue[InitEvent | None] = asyncio.Queue()
        self._held: list[tuple[InitEvent, list[Callable[[], bool]]]] = []
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._mux.fileno(), self._poll)

    async def put(self, message: InitRequest, fds: Sequence[int] = ()) -> None:
        if not self._mux.is_open:
            raise ChannelClosed
        for pickled in fds:
            self._mux.send(PICKLE, os.pread(pickled, os.fstat(pickled).st_size, 0))
        if message["type"] == "start":
            self._open_streams(message["key"])
        self._mux.send(MESSAGE, json.dumps(message).encode())

    async def get(self) -> tuple[InitEvent, list[int]]:
        if (message := await self._events.get()) is None:
            raise ChannelClosed
        if message["type"] == "started":
            return message, self._streams.pop(message["key"])
        if message["type"] == "refused":
            close_all(self._streams.pop(message["key"]))
        return message, []

    async def ready(self) -> ContainerReady:
        """Wait for the first event."""
        event, _ = await self.get()
        if event["type"] != "ready":
            raise ChannelClosed
        return event

    def hang_up(self) -> None:
        self._mux.hang_up()
        self._queue_arrivals()

    def close(self) -> None:
        self.hang_up()
        self._loop.remove_reader(self._mux.fileno())
        self._mux.close()
        while self._streams:
            close_all(self._streams.popitem()[1])

    def _open_streams(self, key: int) -> None:
        (source, stdin), (stdout, out), (stderr, err) = os.pipe(), os.pipe(), os.pipe()
        self._streams[key] = [stdin, stdout, stderr]
        self._mux.add_source(3 * key, source)
        self._mux.add_sink(3 * key + 1, out)
        self._mux.add_sink(3 * key + 2, err)

    def _poll(self) -> None:
        self._mux.poll()
        self._queue_arrivals()

    def _queue_arrivals(self) -> None:
        mux = self._mux
        while mux.arrivals:
            try:
                message = json.loads(mux.arrivals.popleft()[1])
                # A command's exit must not overtake what it printed.
                outputs = (1, 2) if message["type"] == "exited" else ()
                marks = [mux.mark(3 * message["key"] + number) for number in outputs]
            except (ValueError, KeyError, TypeError, RecursionError):
                mux.arrivals.clear()
                mux.hang_up()
            else:
                self._held.append((message, marks))
        held, self._held = self._held, []
        for message, marks in held:
            if not mux.is_open or all(is_passed() for is_passed in marks):
                self._events.put_nowait(message)
            else:
                self._held.append((message, marks))
        if not mux.is_open:
            self._events.put_nowait(None)

    def _unwrap(self, chunk: bytes) -> bytes:
        """The engine puts a header before each piece of output or error."""
        self._wrapped += chunk
        output = bytearray()
        while len(self._wrapped) >= _ENGINE_HEADER.size:
            stream, size = _ENGINE_HEADER.unpack_from(self._wrapped)
            if len(self._wrapped) < (end := _ENGINE_HEADER.size + size):
                break
            piece = self._wrapped[_ENGINE_HEADER.size : end]
            del self._wrapped[:end]
            if stream == _STDOUT:
                output += piece
            else:
                self.errors = (self.errors + piece)[-_KEPT_ERRORS:]
        return bytes(output)
