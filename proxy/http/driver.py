"""The I/O under mitmproxy's layers for one visit. Any error in it closes every connection.

Whatever a transport reports is queued, and dealt with in order during the trial's turns.

How much of what a sandbox sent is dealt with in one step. A turn can end only between steps.
"""

from __future__ import annotations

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
from mitmproxy.options import Options
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.connection import ClientConnection
from tightbox.proxy.http.backpressure import Backpressure
from tightbox.proxy.http.http1 import ConnectionBroken
from tightbox.proxy.http.messages import speaks_to_proxy
from tightbox.proxy.http.router import Router
from tightbox.proxy.http.stream import Await, Awaited, AwaitRoom, Halt, Reset, RoomMade
from tightbox.proxy.http.transport import Transport
from tightbox.proxy.reply import Reply
from tightbox.proxy.tls import HTTP1, HTTP2, Session
from tightbox.proxy.upstream import problem_with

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
    _flow: Backpressure

    def __init__(self, visit: ClientConnection, *, multiplexed: bool) -> None:
        """`multiplexed` is for HTTP/2 without TLS. With it, the handshake decides."""
        self._visit = visit
        self._warden = visit.warden
        self._client = Client(peername=("", 0), sockname=("", 0), timestamp_start=time.time())
        self._client.alpn = b"h2" if multiplexed else None
        self._links: dict[Connection, Transport] = {}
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
        visit.hang_up = self.stop

    async def serve(self, connection: socket.socket, tls: Session | None) -> None:
        """Raises `OSError` if the TLS handshake fails."""
        await Transport(self, self._warden.turns, self._client, events.Start()).take(
            connection, tls
        )
        await self._finished.wait()

    def stop(self, last_word: Reply | None = None) -> None:
        """Drop every connection, with whatever was still to be sent on it."""
        if self._stopped:
            return
        self._stopped = True
        sandbox = self._links.get(self._client)
        if sandbox and last_word and self._router.can_take_last_word:
            sandbox.write(last_word.as_last_http1_response())
        if sandbox and self._router.is_mid_unframed_body:
            sandbox.reset()
        for task in self._tasks:
            task.cancel()
        for link in list(self._unclosed):
            link.abort()
        self._queue.clear()
        self._account(0)
        self._finished.set()

    def take_unread(self) -> bytes:
        return self._router.take_unread() if hasattr(self, "_router") else b""

    def opened(self, link: Transport, opening: events.Event) -> None:
        if self._stopped:
            link.abort()
            return
        self._links[link.connection] = link
        self._unclosed.add(link)
        if link.connection is self._client:
            self._visit.head_began = None
            self._router = Router(Context(self._client, _OPTIONS), self._visit)
            self._flow = Backpressure(self._router, self._links, link)
        elif not self._visit.tls:
            link.connection.alpn = self._client.alpn
        self._dispatch(opening)

    def received(self, link: Transport, data: bytes) -> None:
        self._visit.last_active = time.monotonic()
        self.has_received = True
        if link.connection is self._client:
            self._later(partial(self._take_slice, data, 0))
        else:
            self._dispatch(events.DataReceived(link.connection, data))
        if self._queue:
            link.read(False)

    def got_no_data(self, link: Transport) -> None:
        """TLS records that carry nothing still cost time, so they too wait for a turn."""
        self._later(lambda: None)
        if self._queue:
            link.read(False)

    def ended(self, link: Transport) -> None:
        self._later(partial(self._end, link.connection))

    def lost(self, link: Transport) -> None:
        self._unclosed.discard(link)
        self._later(partial(self._close, link.connection, is_broken=True))
        if link.connection is self._client:
            self._later(self.stop)

    def drained(self) -> None:
        self._visit.last_active = time.monotonic()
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
            self._warden.turns.run(self._take_turn)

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
            or any(stream.is_held for stream in self._router.policed.values())
        ):
            self._close(self._client)
        self._flow.regulate()
        before = self._buffered
        self._account(self._flow.buffered())
        if self._warden.buffered > _MAX_BUFFERED and self._buffered > before:
            detail = f"the trial has over {_MAX_BUFFERED} bytes waiting in the proxy"
            self._visit.cut(detail, self._visit.refuse(Reason.OVER_LIMIT, b"", detail))
        # One at a time, so that what each adds is counted before the next goes on.
        elif self._without_room and (key := self._flow.first_with_room(self._without_room)):
            self._dispatch(RoomMade(self._without_room.pop(key)))

    def _account(self, buffered: int) -> None:
        self._warden.buffered += buffered - self._buffered
        self._buffered = buffered

    def _end(self, connection: Connection) -> None:
        # A client such as netcat ends its half of the connection, and then reads the response.
        if connection is self._client and not self._visit.tls and self._router.owes_a_response:
            self._half_closed = True
        else:
            self._close(connection)

    def _close(self, connection: Connection, *, is_broken: bool = False) -> None:
        if link := self._links.pop(connection, None):
            connection.state = ConnectionState.CLOSED
            if connection is self._client and self._router.is_mid_unframed_body:
                link.reset()
            else:
                link.close()
            self._dispatch((ConnectionBroken if is_broken else events.ConnectionClosed)(connection))

    def _handle(self, event: events.Event) -> None:
        known = self._router.connections
        if isinstance(event, events.ConnectionEvent) and event.connection not in known:
            return
        for command in _joined(self._router.handle_event(event)):
            match command:
                case commands.SendData():
                    if link := self._links.get(command.connection):
                        link.write(command.data)
                case commands.CloseConnection():
                    self._close(command.connection)
                case commands.OpenConnection():
                    self._spawn(self._dial(command))
                case Reset():
                    if link := self._links.get(self._client):
                        link.reset()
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
        self._warden.recorder.failure(error)

    async def _await(self, command: Await) -> None:
        result = await command.work()
        self._visit.last_active = time.monotonic()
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
        link = Transport(self, self._warden.turns, command.connection, opening)
        visit, address = self._visit, command.connection.address
        if address and address != (visit.host, visit.port):
            dialling = visit.upstream.dial_local(link.take, *address)
        else:
            dialling = visit.upstream.dial(
                link.take,
                protocols if visit.tls else None,
                tunnel=not speaks_to_proxy(visit, multiplexed=multiplexed),
            )
        if problem := await problem_with(dialling):
            self._dispatch(events.OpenConnectionCompleted(command, problem))

    async def _wake(self, command: commands.RequestWakeup) -> None:
        await asyncio.sleep(command.delay)
        self._dispatch(events.Wakeup(command))


def _joined(given: Iterable[commands.Command]) -> Iterator[commands.Command]:
    """A head and its body in one write, which saves a system call and wakes the peer once."""
    for connection, run in groupby(given, _destination):
        if connection is None:
            yield from run
        else:
            sends = cast(Iterator[commands.SendData], run)
            yield commands.SendData(connection, b"".join(each.data for each in sends))


def _destination(command: commands.Command) -> Connection | None:
    return command.connection if isinstance(command, commands.SendData) else None
