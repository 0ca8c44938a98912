"""Does the I/O under mitmproxy's layers, for one `ClientConnection` and its upstreams.

Whatever a transport reports is queued, and handled in order during the trial's turns. A turn can
end only between steps, so what the sandbox sent is handled in slices. Any error closes every
connection.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, cast

from mitmproxy.connection import Client, Connection, ConnectionState
from mitmproxy.http import MessageData
from mitmproxy.options import Options
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.connection import ClientConnection
from tightbox.proxy.http.backpressure import Backpressure
from tightbox.proxy.http.http1 import ConnectionBroken
from tightbox.proxy.http.messages import uses_proxy_without_tunnel
from tightbox.proxy.http.router import Router
from tightbox.proxy.http.stream import Await, Awaited, AwaitRoom, Halt, Reset, RoomMade
from tightbox.proxy.http.transport import Transport
from tightbox.proxy.reply import Reply
from tightbox.proxy.tls import HTTP1, HTTP2, Session
from tightbox.proxy.upstream import upstream_error_of

MAX_SLICE = 64 * 1024

_FIRST_SLICE, _SMALLEST_SLICE = 2048, 256
_STEP_SECONDS = 0.005

# All that the layers in use read. No option of mitmproxy's can be set from outside.
_OPTIONS = cast(
    Options,
    SimpleNamespace(
        validate_inbound_headers=True, normalize_outbound_headers=True, http2_ping_keepalive=0
    ),
)
_MAX_BUFFERED = 128 * 1024 * 1024

# Assertions on the Python types of its own fields, as slow as parsing. `-O` drops them too.
MessageData.__post_init__ = lambda _: None  # type: ignore[method-assign]


class FrameSlices:
    """Each HTTP/2 or WebSocket frame is scanned by itself, and one slice can hold thousands."""

    def __init__(self) -> None:
        self.size = _FIRST_SLICE

    def took(self, size: int, seconds: float) -> None:
        """Fit the next slice to the cost of this one. It grows only as far as has been tried."""
        fitting = int(size * _STEP_SECONDS / seconds) if seconds else MAX_SLICE
        if seconds > _STEP_SECONDS:
            self.size = max(fitting, _SMALLEST_SLICE)
        else:
            self.size = max(self.size, min(fitting, 2 * size, MAX_SLICE))


class Driver:
    _router: Router
    _backpressure: Backpressure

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
        self._buffered = 0
        self._slices = FrameSlices()
        self._halts = 0
        self._awaits_turn = False
        self._half_closed = False
        self._stopped = False
        self.has_received = False
        self._finished = asyncio.Event()
        connection.hang_up = self.stop

    async def serve(self, sock: socket.socket, tls: Session | None) -> None:
        """Raises `OSError` if the TLS handshake fails."""
        transport = Transport(self, self._context.time_slice, self._client, events.Start())
        await transport.attach(sock, tls)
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
        self._account(0)
        self._finished.set()

    def take_unread(self) -> bytes:
        return self._router.take_unread() if hasattr(self, "_router") else b""

    def opened(self, transport: Transport, opening: events.Event) -> None:
        if self._stopped:
            transport.abort()
            return
        self._transports[transport.connection] = transport
        self._unclosed.add(transport)
        if transport.connection is self._client:
            self._connection.head_began = None
            self._router = Router(Context(self._client, _OPTIONS), self._connection)
            self._backpressure = Backpressure(self._router, self._transports, transport)
        elif not self._connection.tls:
            transport.connection.alpn = self._client.alpn
        self._dispatch(opening)

    def received(self, transport: Transport, data: bytes) -> None:
        self._connection.last_active = time.monotonic()
        self.has_received = True
        if transport.connection is self._client:
            self._later(partial(self._take_slice, data, 0))
        else:
            self._dispatch(events.DataReceived(transport.connection, data))
        if self._queue:
            transport.read(False)

    def got_no_data(self, transport: Transport) -> None:
        """TLS records that carry nothing still cost time, so they too wait for a turn."""
        self._later(lambda: None)
        if self._queue:
            transport.read(False)

    def ended(self, transport: Transport) -> None:
        self._later(partial(self._end, transport.connection))

    def lost(self, transport: Transport) -> None:
        self._unclosed.discard(transport)
        self._later(partial(self._close, transport.connection, is_broken=True))
        if transport.connection is self._client:
            self._later(self.stop)

    def drained(self) -> None:
        self._connection.last_active = time.monotonic()
        self._later(lambda: None)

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
        except Exception as error:
            self._fail(error)
        self._awaits_turn = False
        self._ask_for_turn()

    def _take_slice(self, data: bytes, start: int) -> None:
        is_framed = self._router.carries_frames
        end = min(start + (self._slices.size if is_framed else MAX_SLICE), len(data))
        if end < len(data):
            self._queue.appendleft(partial(self._take_slice, data, end))
        began = time.thread_time()
        self._handle(events.DataReceived(self._client, data[start:end]))
        if is_framed:
            self._slices.took(end - start, time.thread_time() - began)

    def _settle(self) -> None:
        # A client that gave up looks the same, and its request must not be sent later.
        if self._half_closed and (
            not self._router.owes_a_response
            or any(stream.is_held for stream in self._router.exchange_streams.values())
        ):
            self._close(self._client)
        self._backpressure.regulate()
        before = self._buffered
        self._account(self._backpressure.buffered())
        if self._context.buffered > _MAX_BUFFERED and self._buffered > before:
            detail = f"the trial has over {_MAX_BUFFERED} bytes waiting in the proxy"
            self._connection.cut(detail, self._connection.refuse(Reason.OVER_LIMIT, b"", detail))
        # One at a time, so that what each adds is counted before the next goes on.
        elif self._without_room and (key := self._backpressure.first_with_room(self._without_room)):
            self._dispatch(RoomMade(self._without_room.pop(key)))

    def _account(self, buffered: int) -> None:
        self._context.buffered += buffered - self._buffered
        self._buffered = buffered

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
                case commands.OpenConnection():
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
        self._context.recorder.failure(error)

    async def _await(self, command: Await) -> None:
        result = await command.work()
        self._connection.last_active = time.monotonic()
        self._dispatch(Awaited(command, result))

    async def _resume_after(self, command: Halt) -> None:
        result = await command.work()
        self._halts -= 1
        self._queue.appendleft(partial(self._handle, Awaited(command, result)))
        self._ask_for_turn()

    async def _dial(self, command: commands.OpenConnection) -> None:
        # Offering no more than the sandbox's client speaks leaves one translation: 2 to 1.
        multiplexed = self._client.alpn == b"h2"
        protocols = (HTTP2, HTTP1) if multiplexed else (HTTP1,)
        opening = events.OpenConnectionCompleted(command, None)
        transport = Transport(self, self._context.time_slice, command.connection, opening)
        connection, address = self._connection, command.connection.address
        if address and address != (connection.host, connection.port):
            dialling = connection.upstream.dial_local(transport.attach, *address)
        else:
            dialling = connection.upstream.dial(
                transport.attach,
                protocols if connection.tls else None,
                tunnel=not uses_proxy_without_tunnel(connection, multiplexed=multiplexed),
            )
        if problem := await upstream_error_of(dialling):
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
