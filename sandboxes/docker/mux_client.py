"""The supervisor's end of the tunnel, in the shape of a native sandbox's channel."""

from __future__ import annotations

import asyncio
import json
import os
import struct
from collections.abc import Callable, Sequence
from copy import copy

from tightbox.sandboxes.docker.guest_init import GuestConfig
from tightbox.sandboxes.docker.mux import MESSAGE, PARCEL, Mux
from tightbox.system.ipc import ChannelClosed, Message, close_all

_ENGINE_HEADER = struct.Struct("!B3xI")
_STDOUT = 1
_KEPT_ERRORS = 2000


class MuxClient:
    def __init__(self, attached: int, opening: GuestConfig) -> None:
        """Takes over the engine's socket for a container's standard streams."""
        self._tunnel = Mux(
            attached, os.dup(attached), copy(opening.reports), copy(opening.orders), self._unwrap
        )
        self._wrapped = bytearray()
        self.errors = b""
        """The end of PID 1's standard error."""
        self._streams: dict[int, list[int]] = {}
        self._ready: asyncio.Queue[Message | None] = asyncio.Queue()
        self._held: list[tuple[Message, list[Callable[[], bool]]]] = []
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._tunnel.fileno(), self._turn)

    async def put(self, message: Message, fds: Sequence[int] = ()) -> None:
        if not self._tunnel.is_open:
            raise ChannelClosed
        for parcel in fds:
            self._tunnel.send(PARCEL, os.pread(parcel, os.fstat(parcel).st_size, 0))
        if message["do"] == "start":
            self._open_streams(message["key"])
        self._tunnel.send(MESSAGE, json.dumps(message).encode())

    async def get(self) -> tuple[Message, list[int]]:
        if (message := await self._ready.get()) is None:
            raise ChannelClosed
        if message["is"] == "started":
            return message, self._streams.pop(message["key"])
        if message["is"] == "refused":
            close_all(self._streams.pop(message["key"]))
        return message, []

    def hang_up(self) -> None:
        self._tunnel.hang_up()
        self._sort_arrivals()

    def close(self) -> None:
        self.hang_up()
        self._loop.remove_reader(self._tunnel.fileno())
        self._tunnel.close()
        while self._streams:
            close_all(self._streams.popitem()[1])

    def _open_streams(self, key: int) -> None:
        (source, stdin), (stdout, out), (stderr, err) = os.pipe(), os.pipe(), os.pipe()
        self._streams[key] = [stdin, stdout, stderr]
        self._tunnel.add_source(3 * key, source)
        self._tunnel.add_sink(3 * key + 1, out)
        self._tunnel.add_sink(3 * key + 2, err)

    def _turn(self) -> None:
        self._tunnel.turn()
        self._sort_arrivals()

    def _sort_arrivals(self) -> None:
        tunnel = self._tunnel
        while tunnel.arrivals:
            try:
                message = json.loads(tunnel.arrivals.popleft()[1])
                # A command's exit must not overtake what it printed.
                outputs = (1, 2) if message["is"] == "exited" else ()
                marks = [tunnel.mark(3 * message["key"] + number) for number in outputs]
            except (ValueError, KeyError, TypeError, RecursionError):
                tunnel.arrivals.clear()
                tunnel.hang_up()
            else:
                self._held.append((message, marks))
        held, self._held = self._held, []
        for message, marks in held:
            if not tunnel.is_open or all(is_passed() for is_passed in marks):
                self._ready.put_nowait(message)
            else:
                self._held.append((message, marks))
        if not tunnel.is_open:
            self._ready.put_nowait(None)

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
