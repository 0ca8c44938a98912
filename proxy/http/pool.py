"""One `ClientConnection`'s connections to its servers: which is reused, and when one is dialled."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from tightbox.proxy.capacity import POLL_SECONDS
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.exchange import RequestPermit
from tightbox.proxy.http.http1 import UpstreamHttp1
from tightbox.proxy.http.http2 import UpstreamHttp2
from tightbox.proxy.http.transport import Transport, TransportDriver

# For the HTTP/1 connections that an HTTP/2 client's streams leave behind, which may be many.
_LONGEST_IDLE = 1.0

Place = tuple[str, int]
"""Besides the connection's own host, mocks may forward some paths to local servers."""


@dataclass(eq=False, slots=True)
class Server:
    place: Place
    transport: Transport
    endpoint: UpstreamHttp1 | UpstreamHttp2
    stream_ids: set[int] = field(default_factory=set)
    last_used: float = field(default_factory=time.monotonic)


class Requester(Protocol):
    """A stream that has a permit, and needs a server."""

    id: int
    permit: RequestPermit

    @property
    def may_be_resent(self) -> bool: ...

    def connected(self, server: Server | None) -> None:
        """None if its permit has lapsed."""

    def unreachable(self, problem: str) -> None: ...


class PoolDriver(TransportDriver, Protocol):
    def later(self, work: Callable[[], None]) -> None: ...

    def after(self, seconds: float, work: Callable[[], None]) -> asyncio.TimerHandle: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> object: ...


class Pool:
    def __init__(
        self, driver: PoolDriver, connection: ClientConnection, *, multiplexed: bool
    ) -> None:
        self.servers: dict[Transport, Server] = {}
        self.awaits_socket = False
        self._driver = driver
        self._connection = connection
        self._multiplexed = multiplexed
        self._waiting: dict[int, Requester] = {}
        self._dials: dict[Transport, Requester] = {}
        self._sockets: set[Transport] = set()
        self._speak_http1: set[Place] = set()
        self._timers: dict[float, asyncio.TimerHandle] = {}

    def connect(self, requester: Requester) -> None:
        if not self._waiting and (server := self._find(requester)):
            requester.connected(server)
        else:
            self._waiting[requester.id] = requester

    def release(self, stream_id: int, server: Server | None) -> None:
        self._waiting.pop(stream_id, None)
        if server:
            server.stream_ids.discard(stream_id)
            server.endpoint.release(stream_id)
            server.last_used = time.monotonic()

    def serve(self) -> None:
        """Give each stream that waits a connection or a dial, in the order in which they came."""
        self.awaits_socket = False
        if self._multiplexed:
            self._close_idle()
        if not self._waiting:
            return
        blocked: set[Place] = set()
        for requester in list(self._waiting.values()):
            place = requester.permit.place
            if requester.id not in self._waiting:
                continue
            if not requester.permit.is_valid:
                self._waiting.pop(requester.id).connected(None)
            elif place in blocked:
                continue
            elif server := self._find(requester):
                self._waiting.pop(requester.id).connected(server)
            elif self._may_dial(place):
                self._dial(self._waiting.pop(requester.id))
            else:
                blocked.add(place)

    def opened(self, transport: Transport) -> None:
        requester, is_secure = self._dials.pop(transport), self._connection.tls
        place = requester.permit.place
        endpoint: UpstreamHttp1 | UpstreamHttp2
        # A server is offered no more than the client speaks, which leaves one translation: 2 to 1.
        if transport.alpn == b"h2" if is_secure else self._multiplexed:
            endpoint = UpstreamHttp2(is_secure=is_secure)
            self._speak_http1.discard(place)
        else:
            endpoint = UpstreamHttp1()
            self._speak_http1.add(place)
        server = self.servers[transport] = Server(place, transport, endpoint)
        requester.connected(server)

    def lost(self, transport: Transport) -> None:
        self._count_sockets(self._sockets - {transport})

    def close(self) -> None:
        self._waiting.clear()
        self._count_sockets(set())
        # A timer would keep the whole trial in memory, with its keys, after it has ended.
        for timer in self._timers.values():
            timer.cancel()

    def _find(self, requester: Requester) -> Server | None:
        """An HTTP/1 server may close an idle connection just as a request sets out on it.

        An HTTP/1 client expects that, but an HTTP/2 client does not. So the latter's request
        reuses such a connection only if the proxy could send it again, and otherwise replaces it.
        """
        for server in self.servers.values():
            endpoint = server.endpoint
            if server.place == requester.permit.place and endpoint.has_room:
                is_at_risk = self._multiplexed and isinstance(endpoint, UpstreamHttp1)
                if not is_at_risk or requester.may_be_resent:
                    return server
                endpoint.is_closed = True
                break
        return None

    def _may_dial(self, place: Place) -> bool:
        if not self._multiplexed:
            return True
        if place not in self._speak_http1:
            # One connection may do for all. If it is full, its streams may be ones that never end.
            is_dialling = any(each.permit.place == place for each in self._dials.values())
            endpoints = (each.endpoint for each in self.servers.values() if each.place == place)
            shared = (each for each in endpoints if isinstance(each, UpstreamHttp2))
            if is_dialling or any(each.awaits_settings for each in shared):
                return False
        if self._sockets and not self._connection.context.sockets.has_room:
            self.awaits_socket = True
            self._look_again(POLL_SECONDS)
            return False
        return True

    def _close_idle(self) -> None:
        now = time.monotonic()
        for server in self.servers.values():
            if isinstance(server.endpoint, UpstreamHttp1) and not server.stream_ids:
                server.endpoint.is_closed |= now - server.last_used > _LONGEST_IDLE
                self._look_again(_LONGEST_IDLE)

    def _look_again(self, seconds: float) -> None:
        if seconds not in self._timers:
            self._timers[seconds] = self._driver.after(seconds, partial(self._forget, seconds))

    def _forget(self, seconds: float) -> None:
        del self._timers[seconds]

    def _dial(self, requester: Requester) -> None:
        transport = Transport(self._driver, self._connection.context.time_slice)
        self._dials[transport] = requester
        self._count_sockets(self._sockets | {transport})

        async def dial() -> None:
            problem = await requester.permit.dial(transport.attach, multiplexed=self._multiplexed)
            if problem:
                self._driver.later(partial(self._fail, transport, problem))

        self._driver.spawn(dial())

    def _fail(self, transport: Transport, problem: str) -> None:
        if not (requester := self._dials.pop(transport, None)):
            return
        self.lost(transport)
        permit, failed = requester.permit, [requester]
        if permit.is_valid and permit.place not in self._speak_http1:
            failed += (each for each in self._waiting.values() if each.permit.place == permit.place)
        for each in failed:
            self._waiting.pop(each.id, None)
            each.unreachable(problem)

    def _count_sockets(self, sockets: set[Transport]) -> None:
        """The first was counted when the connection was accepted, so it never has to wait."""
        self._connection.context.sockets.add(max(len(sockets), 1) - max(len(self._sockets), 1))
        self._sockets = sockets
