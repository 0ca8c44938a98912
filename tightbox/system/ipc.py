"""Messages, with file descriptors, between tightbox's own processes.

A message is one JSON object in one packet, so it arrives whole or not at all. Larger values travel
as a pickle in an anonymous memory file. Pickles only ever go from the supervisor to its
children; whatever comes back is JSON.

asyncio is imported only where it is awaited: the fork server does without it, since every sandbox
and every command would pay for its memory.
"""

from __future__ import annotations

import json
import os
import pickle
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from tightbox.system.syscalls import memfd_create

if TYPE_CHECKING:
    import asyncio

_MAX_MESSAGE = 64 * 1024
_MAX_FDS = 32


class ChannelClosed(Exception):
    """The process at the other end has gone."""


class MessageLost(ChannelClosed):
    """This process had no room for a message or its descriptors. Later ones may still arrive."""


class Channel[Sent: Mapping[str, object], Received: Mapping[str, object]]:
    """One end of a socket pair. The types are for mypy: nothing checks what arrives."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)

    @classmethod
    def pair(cls) -> tuple[Self, int]:
        """Our end, and the descriptor to hand to the other process."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(ours.detach()), theirs.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Sent, fds: Sequence[int] = (), flags: int = 0) -> None:
        rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
        try:
            self._socket.sendmsg(
                [json.dumps(message).encode()], control, flags | socket.MSG_NOSIGNAL
            )
        except ConnectionError as error:
            raise ChannelClosed from error

    def receive(self, flags: int = 0) -> tuple[Received, list[int]]:
        """The caller owns the descriptors that are returned."""
        room = socket.CMSG_SPACE(4 * _MAX_FDS)
        try:
            data, control, cut, _ = self._socket.recvmsg(
                _MAX_MESSAGE, room, flags | socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionResetError:
            # The peer left our message unread. What it said before it went is still queued.
            return self.receive(flags)
        fds = [fd for _, _, rights in control for fd in memoryview(rights).cast("i")]
        if not data or cut & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
            close_all(fds)
            raise MessageLost if data else ChannelClosed
        return json.loads(data), fds

    def pending(self) -> Iterator[tuple[Received, list[int]]]:
        """The messages that can be had without waiting, once `fileno` is readable."""
        yield self.receive()

    async def put(self, message: Sent, fds: Sequence[int] = ()) -> None:
        """`send`, for an event loop."""
        async with self._sending:
            while True:
                try:
                    return self.send(message, fds, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    await writable(self.fileno())

    async def get(self) -> tuple[Received, list[int]]:
        """`receive`, for an event loop."""
        while True:
            try:
                return self.receive(socket.MSG_DONTWAIT)
            except BlockingIOError:
                await readable(self.fileno())

    @cached_property
    def _sending(self) -> asyncio.Lock:
        import asyncio

        return asyncio.Lock()


async def readable(fd: int) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def writable(fd: int) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_writer(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_writer(fd)


def pack_pickle(value: object) -> int:
    fd = memfd_create("pickle")
    with open(fd, "wb", closefd=False) as file:
        pickle.dump(value, file)
    return fd


def unpack_pickle(fd: int) -> Any:
    with open(fd, "rb") as file:
        file.seek(0)
        return pickle.load(file)


def pack_json(value: object) -> int:
    """For an answer that is too long for a message."""
    fd = memfd_create("document")
    with open(fd, "wb", closefd=False) as file:
        file.write(json.dumps(value).encode())
    return fd


def unpack_json(fd: int) -> Any:
    with open(fd, "rb") as file:
        file.seek(0)
        return json.load(file)


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
