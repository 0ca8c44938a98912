"""Carries a connection under a `protocol: tcp` rule. Its bytes are counted, but not read."""

import asyncio
import fcntl
import os
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress

from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.machine import Wait
from tightbox.proxy.gate.tcp import TcpGate, TcpPermit
from tightbox.system.ipc import close_all

_CHUNK = 32 * 1024
_PIPE_SIZE = 1024 * 1024


class _Revoked(Exception):
    """The permit no longer lets bytes go."""


class Relay:
    _permit: TcpPermit

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection
        self._context = connection.context
        self._gate = TcpGate(connection)

    async def carry(self, sandbox: socket.socket) -> bool:
        """Returns whether both sides ended it in good order."""
        while isinstance(step := self._gate.advance(), Wait):
            await step.run()
        if step is None:
            return False
        self._permit = step
        problem = await self._connect_and_copy(sandbox)
        self._gate.close(problem)
        return problem is None

    async def _connect_and_copy(self, sandbox: socket.socket) -> str | None:
        if isinstance(server := await self._permit.connect(), str):
            return server
        problem = None
        try:
            with closing(server):
                async with asyncio.TaskGroup() as copies:
                    sending = copies.create_task(self._copy(sandbox, server, outward=True))
                    copies.create_task(self._copy(server, sandbox, outward=False))
                    # The group would pass a cancellation on only after one more turn.
                    self._connection.hang_up = lambda _: sending.cancel()
        except* _Revoked:
            problem = self._connection.ending
        except* OSError:
            problem = "the connection was reset"
        return problem

    async def _copy(self, source: socket.socket, target: socket.socket, *, outward: bool) -> None:
        loop, time_slice = asyncio.get_running_loop(), self._context.time_slice
        count = self._count_sent if outward else self._count_received
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := await loop.sock_recv(source, _CHUNK):
            await time_slice.wait()
            with time_slice.metered():
                count(len(data))
                unsent = _send(target, data)
            is_bulk = len(data) == _CHUNK
            while is_bulk and not unsent:
                await time_slice.wait()
                with time_slice.metered():
                    is_bulk, unsent = _splice(source, target, count)
            if unsent:
                await loop.sock_sendall(target, unsent)
        target.shutdown(socket.SHUT_WR)

    def _count_sent(self, size: int) -> None:
        self._connection.last_active = time.monotonic()
        if not self._permit.spend(size):
            raise _Revoked

    def _count_received(self, size: int) -> None:
        self._connection.last_active = time.monotonic()
        self._gate.response_bytes += size


def _send(target: socket.socket, data: bytes) -> bytes:
    """Returns what there was no room for."""
    try:
        return data[target.send(data) :]
    except BlockingIOError:
        return data


def _splice(
    source: socket.socket, target: socket.socket, count: Callable[[int], None]
) -> tuple[bool, bytes]:
    """Move what is waiting without copying it. Returns whether any was, and what did not fit.

    The pipe lasts for one step, because all of a user's pipes share one quota.
    """
    reading, writing = os.pipe()
    size = left = 0
    try:
        with suppress(PermissionError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        with suppress(BlockingIOError):
            size = left = os.splice(
                source.fileno(), writing, _PIPE_SIZE, flags=os.SPLICE_F_NONBLOCK
            )
            count(size)
            while left:
                left -= os.splice(reading, target.fileno(), left, flags=os.SPLICE_F_NONBLOCK)
        return size > 0, os.read(reading, left) if left else b""
    finally:
        close_all([reading, writing])
