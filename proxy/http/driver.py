"""Does the I/O under mitmproxy's layers, for one `ClientConnection` and its upstreams.

Whatever a transport reports is queued, and handled in order during the trial's turns. A turn can
end only between steps, so what the sandbox sent is handled in slices. Any error closes every
connection.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse, groupby
from types import SimpleNamespace
from typing import Any, cast

from mitmproxy.connection import Client, Connection, ConnectionState
from mitmproxy.http import MessageData
from mitmproxy.options import Options
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.scanner.bounds import SMALLEST_SHARE
from tightbox.proxy.capacity import MAX_BUFFERED, POLL_SECONDS, Buffers, Usage, Wake
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.http.http1 import ConnectionBroken
from tightbox.proxy.http.http2 import SandboxHttp2, UpstreamHttp2
from tightbox.proxy.http.router import Dial, Router
from tightbox.proxy.http.stream import Await, Awaited, AwaitRoom, Halt, Reset, RoomMade
from tightbox.proxy.http.transport import Transport
from tightbox.proxy.http_types import Reply
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.tls import Session

MAX_SLICE = 64 * 1024

_HIGH_WATER, _HIGH_WATER_IF_CROWDED = 512 * 1024, 32 * 1024
_FIRST_SLICE, _SMALLEST_SLICE = 2048, 256
# The work that the scanner may spend on one slice falls with its size, as far as this.
_CAUTIOUS_SLICE = SMALLEST_SHARE
_STEP_SECONDS = 0.005

# All that the layers in use read. No option of mitmproxy's can be set from outside.
_OPTIONS = cast(
    Options,
    SimpleNamespace(
        validate_inbound_headers=True, normalize_outbound_headers=True, http2_ping_keepalive=0
    ),
)

# Assertions on the Python types of its own fields, as slow as parsing. `-O` drops them too.
MessageData.__post_init__ = lambda _: None  # type: ignore[method-assign]


class _Side(Transport):
    """A transport, with the connection that mitmproxy knows it as."""

    def __init__(
        self, driver: Driver, time_slice: TimeSlice, connection: Connection, opening: events.Event
    ) -> None:
        super().__init__(driver, time_slice)
        self.connection, self.opening = connection, opening


def _connection_of(transport: Transport) -> Connection:
    return cast(_Side, transport).connection


@dataclass
class _Backpressure:
    """A side is read, or its HTTP/2 window reopened, only as the other side takes."""

    _router: Router
    _transports: Mapping[Connection, Transport]
    _sandbox: Transport
    _buffers: Buffers
    _wake: Wake
    _server: tuple[str, int]
    held_back: set[int] = field(default_factory=set)
    """The streams whose bodies wait for their turn in the trial's memory."""

    def regulate(self) -> None:
        """An HTTP/2 side is read while it has a backlog, which drains only on its peer's frames."""
        endpoint, streams = self._router.endpoint, self._router.exchange_streams
        if isinstance(endpoint, SandboxHttp2):
            self._sandbox.write(endpoint.h2_conn.reopen_windows(self._request_is_backed_up))
            self._sandbox.read(not self.held_back or self._has_more_to_do(endpoint))
        else:
            # A client that does not read the proxy's own replies gets no more of them.
            is_forwarding = any(stream.server for stream in streams.values())
            is_not_reading = self._sandbox.congested and not is_forwarding
            must_wait = is_not_reading or any(map(self._request_is_backed_up, streams))
            self._sandbox.read(not must_wait)
        blocked = {each.server for key, each in streams.items() if self._response_is_backed_up(key)}
        for server, transport in self._transports.items():
            if isinstance(peer := self._router.peer_of(server), UpstreamHttp2):
                transport.write(self._reopen_upstream_windows(peer))
                is_stuck = self._buffers.is_crowded and self._only_adds_to_backlog(server, peer)
                transport.read(not is_stuck)
            elif transport is not self._sandbox:
                transport.read(server not in blocked)

    def usage(self) -> Usage:
        arriving, other = {}, self._sandbox.unsent + self.awaiting_window
        leaving = sum(
            each.unsent for each in self._transports.values() if each is not self._sandbox
        )
        for key, stream in self._router.exchange_streams.items():
            other += stream.head_size + stream.made_size
            if stream.is_arriving:
                arriving[key] = stream.body_size
            else:
                peer = self._router.peer_of(stream.server)
                leaving += stream.body_size
                leaving += peer.unsent(key) if isinstance(peer, UpstreamHttp2) else 0
        return Usage(arriving, leaving, other, self._server)

    @property
    def awaiting_window(self) -> int:
        endpoint = self._router.endpoint
        return endpoint.h2_conn.all_unsent() if isinstance(endpoint, SandboxHttp2) else 0

    def first_with_room(self, waiting: Iterable[AwaitRoom]) -> int | None:
        """The oldest, so that one reply ends before the next is made."""
        streams = self._router.exchange_streams.values()
        has_enough = self._buffers.is_crowded and any(each.made_size for each in streams)
        keys = (each.stream_id for each in waiting if not (has_enough and each.makes_reply))
        return min(filterfalse(self._response_is_backed_up, keys), default=None)

    def _has_more_to_do(self, endpoint: SandboxHttp2) -> bool:
        """Whether it must be read though bodies are held back, at the cost of a window for each."""
        streams = self._router.exchange_streams
        if endpoint.h2_conn.stream_buffers or self._buffers.is_in_the_way(self._wake):
            return True
        return any(
            each.is_streaming or self._buffers.has_turn(self._wake, key)
            for key, each in streams.items()
        )

    def _only_adds_to_backlog(self, server: Connection, peer: UpstreamHttp2) -> bool:
        keys = [key for key, each in self._router.exchange_streams.items() if each.server is server]
        is_sending = bool(peer.h2_conn.stream_buffers)
        return bool(keys) and not is_sending and all(map(self._response_is_backed_up, keys))

    def _reopen_upstream_windows(self, peer: UpstreamHttp2) -> bytes:
        theirs = peer.their_stream_id
        return peer.h2_conn.reopen_windows(lambda ours: self._response_is_backed_up(theirs[ours]))

    def _request_is_backed_up(self, stream_id: int) -> bool:
        if not (stream := self._router.exchange_streams.get(stream_id)):
            return False
        if stream.server is None:
            return stream.is_waiting_for_upstream or stream_id in self.held_back
        transport, peer = self._transports.get(stream.server), self._router.peer_of(stream.server)
        awaits_window = isinstance(peer, UpstreamHttp2) and peer.unsent(stream_id) > _HIGH_WATER
        return transport is not None and (transport.congested or awaits_window)

    def _response_is_backed_up(self, stream_id: int) -> bool:
        endpoint = self._router.endpoint
        unsent = endpoint.h2_conn.unsent(stream_id) if isinstance(endpoint, SandboxHttp2) else 0
        most = _HIGH_WATER_IF_CROWDED if self._buffers.is_crowded else _HIGH_WATER
        return self._sandbox.congested or unsent > most


class Slices:
    """One slice can hold thousands of frames, each scanned by itself, or megabytes of pixels."""

    def __init__(self, first: int = _FIRST_SLICE) -> None:
        self.size = first

    def took(self, size: int, seconds: float) -> None:
        """Fit the next slice to the cost of this one. It grows only as far as has been tried."""
        fitting = int(size * _STEP_SECONDS / seconds) if seconds else MAX_SLICE
        if seconds > _STEP_SECONDS:
            self.size = max(fitting, _SMALLEST_SLICE)
        else:
            self.size = max(self.size, min(fitting, 2 * size, MAX_SLICE))


class Driver:
    _router: Router
    _backpressure: _Backpressure

    def __init__(self, connection: ClientConnection, *, multiplexed: bool) -> None:
        """`multiplexed` is for HTTP/2 without TLS. With it, the handshake decides."""
        self._connection = connection
        self._context = connection.context
        self._client = Client(peername=("", 0), sockname=("", 0), timestamp_start=time.time())
        self._client.alpn = b"h2" if multiplexed else None
        self._transports: dict[Connection, Transport] = {}
        self._unclosed: set[Transport] = set()
        self._queue: deque[Callable[[], None]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._without_room: dict[int, AwaitRoom] = {}
        self._upstream_sockets: set[Transport] = set()
        self._socket_queue = asyncio.Lock()
        self._framed, self._unframed = Slices(), Slices(_CAUTIOUS_SLICE)
        self._halts = 0
        self._awaits_turn = False
        self._has_opened = False
        self._half_closed = False
        self._stopped = False
        self._finished = asyncio.Event()
        connection.hang_up = self.stop
        connection.is_delayed, connection.has_unsent = self._is_delayed, self._has_unsent

    @property
    def read_size(self) -> int:
        return self._context.sockets.read_size

    async def attach(self, sock: socket.socket, tls: Session | None) -> None:
        """Raises `OSError` if the TLS handshake fails."""
        transport = _Side(self, self._context.time_slice, self._client, events.Start())
        await transport.attach(sock, tls)

    async def wait(self) -> None:
        await self._finished.wait()

    def stop(self, final_reply: Reply | None = None) -> None:
        """Drop every connection, with whatever was still to be sent on it."""
        if self._stopped:
            return
        self._stopped = True
        sandbox = self._transports.get(self._client)
        if sandbox and final_reply and self._router.can_take_final_reply:
            sandbox.write(final_reply.as_last_http1_response())
        if sandbox and self._router.is_mid_unframed_body:
            sandbox.reset()
        for task in self._tasks:
            task.cancel()
        for transport in list(self._unclosed):
            transport.abort()
        self._queue.clear()
        self._context.buffers.update(self._look_again, Usage())
        self._count_sockets(set())
        self._finished.set()

    def take_unread(self) -> bytes:
        return self._router.take_unread() if self._has_opened else b""

    def opened(self, transport: Transport) -> None:
        _connection_of(transport).state = ConnectionState.OPEN
        if transport.alpn:
            _connection_of(transport).alpn = transport.alpn
        if self._stopped:
            transport.abort()
            return
        self._transports[_connection_of(transport)] = transport
        self._unclosed.add(transport)
        if _connection_of(transport) is self._client:
            self._connection.head_began = None
            self._router = Router(Context(self._client, _OPTIONS), self._connection)
            self._has_opened = True
            self._backpressure = _Backpressure(
                self._router,
                self._transports,
                transport,
                self._context.buffers,
                self._look_again,
                (self._connection.host, self._connection.port),
            )
        elif not self._connection.tls:
            _connection_of(transport).alpn = self._client.alpn
        self._dispatch(cast(_Side, transport).opening)

    def received(self, transport: Transport, data: bytes) -> None:
        self._connection.last_active = time.monotonic()
        self._connection.has_spoken = True
        if _connection_of(transport) is self._client:
            self._later(partial(self._take_slice, data, 0))
        else:
            self._dispatch(events.DataReceived(_connection_of(transport), data))
        if self._queue:
            transport.read(False)

    def got_no_data(self, transport: Transport) -> None:
        """TLS records that carry nothing still cost time, so they too wait for a turn."""
        self._look_again()
        if self._queue:
            transport.read(False)

    def ended(self, transport: Transport) -> None:
        self._later(partial(self._end, _connection_of(transport)))

    def lost(self, transport: Transport) -> None:
        self._unclosed.discard(transport)
        self._count_sockets(self._upstream_sockets - {transport})
        self._later(partial(self._close, _connection_of(transport), is_broken=True))
        if _connection_of(transport) is self._client:
            self._later(self.stop)

    def drained(self) -> None:
        self._connection.last_active = time.monotonic()
        self._look_again()

    def _look_again(self) -> None:
        self._later(lambda: None)

    def _is_delayed(self) -> bool:
        is_held_back = self._has_opened and bool(self._backpressure.held_back)
        return is_held_back or bool(self._halts) or self._socket_queue.locked()

    def _has_unsent(self) -> bool:
        is_flushed = all(each.is_flushed for each in self._unclosed) and not self._queue
        return not is_flushed or (self._has_opened and self._backpressure.awaiting_window > 0)

    def _dispatch(self, event: events.Event) -> None:
        self._later(partial(self._handle, event))

    def _later(self, work: Callable[[], None]) -> None:
        if not self._stopped:
            self._queue.append(work)
            self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        if self._queue and not (self._awaits_turn or self._halts):
            self._awaits_turn = True
            self._context.time_slice.run(self._take_turn)

    def _take_turn(self) -> None:
        try:
            if self._queue:
                self._queue.popleft()()
            if not self._queue and not self._stopped:
                self._settle()
            elif self._halts and not self._stopped:
                self._account()
        except Exception as error:
            self._fail(error)
        self._awaits_turn = False
        self._ask_for_turn()

    def _take_slice(self, data: bytes, start: int) -> None:
        slices = self._framed if self._router.carries_frames else self._unframed
        most = _CAUTIOUS_SLICE if self._context.time_slice.is_making_room else MAX_SLICE
        end = min(start + min(slices.size, most), len(data))
        if end < len(data):
            self._queue.appendleft(partial(self._take_slice, data, end))
        began = time.thread_time()
        self._handle(events.DataReceived(self._client, data[start:end]))
        slices.took(end - start, time.thread_time() - began)

    def _settle(self) -> None:
        # A client that gave up looks the same, and its request must not be sent later.
        if self._half_closed and (
            not self._router.owes_a_response
            or any(stream.is_held for stream in self._router.exchange_streams.values())
        ):
            self._close(self._client)
        self._account()
        if self._stopped:
            return
        self._backpressure.regulate()
        # One at a time, so that what each adds is counted before the next goes on.
        if (waiting := self._without_room) and (
            key := self._backpressure.first_with_room(waiting.values())
        ):
            self._dispatch(RoomMade(waiting.pop(key)))

    def _account(self) -> None:
        buffers, backpressure = self._context.buffers, self._backpressure
        growth = buffers.update(self._look_again, backpressure.usage())
        if backpressure.held_back:
            # The silence was the proxy's doing.
            self._connection.last_active = time.monotonic()
        backpressure.held_back = buffers.held_back(self._look_again)
        if growth > 0 and buffers.total > MAX_BUFFERED:
            detail = f"the trial has over {MAX_BUFFERED} bytes waiting in the proxy"
            self._connection.cut(detail, self._connection.refuse(Reason.OVER_LIMIT, b"", detail))

    def _count_sockets(self, upstreams: set[Transport]) -> None:
        """The first was counted when the connection was accepted, so it never has to wait."""
        self._context.sockets.add(max(len(upstreams), 1) - max(len(self._upstream_sockets), 1))
        self._upstream_sockets = upstreams

    def _end(self, conn: Connection) -> None:
        # A client such as netcat ends its half of the connection, and then reads the response.
        if conn is self._client and not self._connection.tls and self._router.owes_a_response:
            self._half_closed = True
        else:
            self._close(conn)

    def _close(self, conn: Connection, *, is_broken: bool = False) -> None:
        if transport := self._transports.pop(conn, None):
            conn.state = ConnectionState.CLOSED
            if conn is self._client and self._router.is_mid_unframed_body:
                transport.reset()
            else:
                transport.close()
            self._dispatch((ConnectionBroken if is_broken else events.ConnectionClosed)(conn))

    def _handle(self, event: events.Event) -> None:
        known = self._router.connections
        if isinstance(event, events.ConnectionEvent) and event.connection not in known:
            return
        for command in _joined(self._router.handle_event(event)):
            match command:
                case commands.SendData():
                    if transport := self._transports.get(command.connection):
                        transport.write(command.data)
                case commands.CloseConnection():
                    self._close(command.connection)
                case Dial():
                    self._spawn(self._dial(command))
                case Reset():
                    if transport := self._transports.get(self._client):
                        transport.reset()
                case Halt():
                    self._halts += 1
                    self._spawn(self._resume_after(command))
                case Await():
                    self._spawn(self._await(command))
                case AwaitRoom():
                    self._without_room[command.stream_id] = command
                case commands.RequestWakeup():
                    self._spawn(self._wake(command))
                case commands.Log():
                    # These quote what a peer sent. What matters is recorded where it happens.
                    pass
                case _:
                    raise RuntimeError(f"unexpected {type(command).__name__}")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._stopped:
            work.close()
            return
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.stop()
        self._context.trial.fail(error)

    async def _await(self, command: Await) -> None:
        result = await command.work()
        self._connection.last_active = time.monotonic()
        self._dispatch(Awaited(command, result))

    async def _resume_after(self, command: Halt) -> None:
        result = await command.work()
        self._halts -= 1
        self._queue.appendleft(partial(self._handle, Awaited(command, result)))
        self._ask_for_turn()

    async def _dial(self, command: Dial) -> None:
        multiplexed = self._client.alpn == b"h2"
        opening = events.OpenConnectionCompleted(command, None)
        transport = _Side(self, self._context.time_slice, command.connection, opening)
        async with self._socket_queue:
            # To an HTTP/1 server, each stream needs a connection of its own.
            while multiplexed and self._upstream_sockets and not self._context.sockets.has_room:
                await asyncio.sleep(POLL_SECONDS)
            self._count_sockets(self._upstream_sockets | {transport})
        if problem := await command.permit.dial(transport.attach, multiplexed):
            self._count_sockets(self._upstream_sockets - {transport})
            self._dispatch(events.OpenConnectionCompleted(command, problem))

    async def _wake(self, command: commands.RequestWakeup) -> None:
        await asyncio.sleep(command.delay)
        self._dispatch(events.Wakeup(command))


def _joined(given: Iterable[commands.Command]) -> Iterator[commands.Command]:
    """A head and its body in one write, which saves a system call and wakes the peer once."""
    for conn, run in groupby(given, _destination):
        if conn is None:
            yield from run
        else:
            sends = cast(Iterator[commands.SendData], run)
            yield commands.SendData(conn, b"".join(each.data for each in sends))


def _destination(command: commands.Command) -> Connection | None:
    return command.connection if isinstance(command, commands.SendData) else None
