"""A parser's end of one trial's link to the broker, which logs, resolves and dials for it."""

import asyncio
import errno
import itertools
import os
import socket
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.messages import BrokerCall, FromParser, SessionRequest, ToParser
from tightbox.system.ipc import close_all
from tightbox.system.link import Link

# By about so much is an event's line in the log longer than its message.
_ENVELOPE_SIZE = 140

type HandlerKind = Literal["handle", "render"]


class BrokerClient:
    """Its calls raise `UpstreamError`."""

    def __init__(
        self,
        fd: int,
        log_size: int,
        on_request: Callable[[SessionRequest, list[int]], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.size = log_size
        """Of the log, roughly."""
        self._count = 0
        self._link = Link[FromParser, ToParser](fd, self._on_message, on_lost)
        self._on_request = on_request
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Future[tuple[Any, list[int]]]] = {}
        self._syncing: deque[list[Callable[[], None]]] = deque()
        """For each unanswered `sync`, those who wait for it."""
        self._waiting: list[Callable[[], None]] | None = None
        """Those who wait for the `sync` that will end this pass of the loop."""

    def send(self, message: FromParser) -> None:
        self._link.send(message)

    def append(
        self, type: str, severity: Severity, fields: dict[str, Any], more_follow: bool = False
    ) -> int:
        """Have an event logged. Returns the number by which later ones can refer to it."""
        # Ahead of the link's own flush, so that a `sync` travels in the same packet.
        self._plan_sync()
        size = self._link.send(
            {"type": "event", "of": type, "severity": severity, "fields": fields}
        )
        self.size += size + _ENVELOPE_SIZE
        self._count += 1
        if severity is not Severity.INFO and not more_follow:
            # Before the client has its refusal, so that the log has what follows in its order.
            self._link.flush()
        return self._count

    def when_written(self, then: Callable[[], None]) -> None:
        """Call it once all events so far are in the log. If they cannot be, the session ends."""
        self._plan_sync().append(then)

    async def written(self) -> None:
        self.when_written((done := asyncio.Event()).set)
        await done.wait()

    async def resolve(self, host: str, port: int) -> dict[str, str]:
        """The host's addresses, each with the ticket that `dial` needs."""
        id = next(self._ids)
        tickets, _ = await self._call({"type": "resolve", "id": id, "host": host, "port": port})
        return dict(tickets)

    async def dial(
        self, host: str, port: int, tickets: Mapping[str, str], *, tunnel: bool
    ) -> tuple[socket.socket, str | None]:
        address, fds = await self._call(
            {
                "type": "dial",
                "id": next(self._ids),
                "host": host,
                "port": port,
                "tickets": dict(tickets),
                "tunnel": tunnel,
            }
        )
        return _socket_of(fds), address

    async def forward(self, host: str, address: str, port: int) -> socket.socket:
        id = next(self._ids)
        _, fds = await self._call(
            {"type": "forward", "id": id, "host": host, "address": address, "port": port}
        )
        return _socket_of(fds)

    async def start_handler(self, kind: HandlerKind) -> socket.socket:
        _, fds = await self._call({"type": "start_handler", "id": next(self._ids), "kind": kind})
        return _socket_of(fds)

    def close(self) -> None:
        self._link.end()

    def _plan_sync(self) -> list[Callable[[], None]]:
        if self._waiting is None:
            self._waiting = []
            self._loop.call_soon(self._sync)
        return self._waiting

    def _sync(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            self._syncing.append(waiting)
            self._link.send({"type": "sync"})

    async def _call(self, call: BrokerCall) -> tuple[Any, list[int]]:
        future: asyncio.Future[tuple[Any, list[int]]] = self._loop.create_future()
        self._calls[call["id"]] = future
        self._link.send(call)
        try:
            return await future
        except asyncio.CancelledError:
            if future.cancelled():
                self._link.send({"type": "cancel", "id": call["id"]})
            elif not future.exception():
                close_all(future.result()[1])
            raise
        finally:
            del self._calls[call["id"]]

    def _on_message(self, message: ToParser, fds: list[int]) -> None:
        if message["type"] == "synced":
            for then in self._syncing.popleft():
                then()
        elif message["type"] != "result":
            self._on_request(message, fds)
        elif (future := self._calls.get(message["id"])) is None or future.done():
            close_all(fds)
        elif message["problem"]:
            future.set_exception(UpstreamError(message["problem"]))
        else:
            future.set_result((message["value"], fds))


def _socket_of(fds: list[int]) -> socket.socket:
    if not fds:
        # The kernel drops a descriptor for which the process has no room.
        raise UpstreamError(os.strerror(errno.EMFILE))
    sock = socket.socket(fileno=fds[0])
    sock.setblocking(False)
    return sock
