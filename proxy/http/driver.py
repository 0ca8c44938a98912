"""Does the I/O under the endpoints and streams of one `ClientConnection`.

Whatever a transport reports is queued, and handled in order during the trial's turns. A turn can
end only between steps, so what the sandbox sent is handled in slices. All that a step gives an
endpoint goes out in one write at its end. Any error closes every connection.
"""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.scanner.bounds import SMALLEST_SHARE
from tightbox.proxy.capacity import MAX_BUFFERED, Usage
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.http.backpressure import Backpressure
from tightbox.proxy.http.events import Broken, Event, Rejected, Request
from tightbox.proxy.http.http1 import SandboxHttp1
from tightbox.proxy.http.http2 import SandboxHttp2
from tightbox.proxy.http.pool import Pool
from tightbox.proxy.http.stream import Stream
from tightbox.proxy.http.transport import Transport
from tightbox.proxy.http_types import Reply
from tightbox.proxy.tls import Session

MAX_SLICE = 64 * 1024

_FIRST_SLICE, _SMALLEST_SLICE = 2048, 256
# The work that the scanner may spend on one slice falls with its size, as far as this.
_CAUTIOUS_SLICE = SMALLEST_SHARE
_STEP_SECONDS, _SHORT_STEP_SECONDS = 0.005, 0.001
_LONG_STEP_SECONDS = 0.1
_SMALL_READ = 4096


class Slices:
    """One slice can hold thousands of frames, each scanned by itself, or megabytes of pixels."""

    def __init__(self, first: int = _FIRST_SLICE) -> None:
        self.size = first

    def took(self, size: int, seconds: float, aim: float = _STEP_SECONDS) -> None:
        """Fit the next slice to the cost of this one. It grows only as far as has been tried."""
        fitting = int(size * aim / seconds) if seconds else MAX_SLICE
        if seconds > aim:
            self.size = max(fitting, _SMALLEST_SLICE)
        else:
            self.size = max(self.size, min(fitting, 2 * size, MAX_SLICE))


class Driver:
    # These exist once the sandbox's transport has opened.
    sandbox: SandboxHttp1 | SandboxHttp2
    pool: Pool
    _backpressure: Backpressure

    def __init__(self, connection: ClientConnection, *, multiplexed: bool) -> None:
        """`multiplexed` is for HTTP/2 without TLS. With it, the handshake decides."""
        self.connection = connection
        self._context = connection.context
        self._multiplexed = multiplexed
        self._transport = Transport(self, self._context.time_slice)
        """The sandbox's."""
        self._streams: dict[int, Stream] = {}
        self._unclosed: set[Transport] = set()
        self._queue: deque[Callable[[], None]] = deque()
        self._unhandled: deque[Event] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._framed, self._unframed = Slices(), Slices(_CAUTIOUS_SLICE)
        self._halts = 0
        self._awaits_turn = False
        self._has_opened = self._half_closed = self._has_closed = self._stopped = False
        self._finished = asyncio.Event()
        connection.hang_up = self.stop
        connection.is_delayed, connection.has_unsent = self._is_delayed, self._has_unsent

    @property
    def read_size(self) -> int:
        return self._context.sockets.read_size

    async def attach(self, sock: socket.socket, tls: Session | None) -> None:
        """Raises `OSError` if the TLS handshake fails."""
        await self._transport.attach(sock, tls)

    async def wait(self) -> None:
        await self._finished.wait()

    def stop(self, final_reply: Reply | None = None) -> None:
        """Drop every connection, with whatever was still to be sent on it."""
        if self._stopped:
            return
        self._stopped = True
        if self._has_opened:
            self.pool.close()
        if self._has_opened and not self._has_closed:
            if final_reply and self.sandbox.can_take_final_reply:
                self._transport.write(final_reply.as_last_http1_response())
            if self.sandbox.is_mid_unframed_body:
                self._transport.reset()
        for task in self._tasks:
            task.cancel()
        for transport in list(self._unclosed):
            transport.abort()
        self._queue.clear()
        self._streams.clear()
        self._context.buffers.update(self._look_again, Usage())
        self._finished.set()

    def take_unread(self) -> bytes:
        return self.sandbox.take_unread() if self._has_opened else b""

    def opened(self, transport: Transport) -> None:
        if self._stopped:
            transport.abort()
            return
        self._unclosed.add(transport)
        if transport is not self._transport:
            self.later(partial(self.pool.opened, transport))
            return
        connection = self.connection
        connection.head_began = None
        multiplexed = transport.alpn == b"h2" if connection.tls else self._multiplexed
        self.sandbox = SandboxHttp2() if multiplexed else SandboxHttp1()
        self.pool = Pool(self, connection, multiplexed=multiplexed)
        self._backpressure = Backpressure(
            self.sandbox,
            transport,
            self._streams,
            self.pool.servers,
            self._context.buffers,
            self._look_again,
            (connection.host, connection.port),
        )
        self._has_opened = True
        if multiplexed:
            self._look_again()

    def received(self, transport: Transport, data: bytes) -> None:
        self.connection.last_active = time.monotonic()
        self.connection.has_spoken = True
        if transport is self._transport:
            self.later(partial(self._take_slice, data, 0))
        else:
            self.later(partial(self._take_response, transport, data))
        # To pause and resume costs system calls, so one small message may wait without that.
        if len(self._queue) > (len(data) <= _SMALL_READ):
            transport.read(False)

    def got_no_data(self, transport: Transport) -> None:
        """TLS records that carry nothing still cost time, so they too wait for a turn."""
        self._look_again()
        if self._queue:
            transport.read(False)

    def ended(self, transport: Transport) -> None:
        self.later(partial(self._end, transport, is_broken=False))

    def lost(self, transport: Transport) -> None:
        if self._stopped:
            return
        self._unclosed.discard(transport)
        self.pool.lost(transport)
        self.later(partial(self._end, transport, is_broken=True))
        if transport is self._transport:
            self.later(self.stop)

    def drained(self) -> None:
        self.connection.last_active = time.monotonic()
        self._look_again()

    def later(self, work: Callable[[], None]) -> None:
        if not self._stopped:
            self._queue.append(work)
            self._ask_for_turn()

    def after(self, seconds: float, work: Callable[[], None]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self.later, work)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
        if self._stopped:
            work.close()
            return None
        task = asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)
        if task.done():
            self._reap(task)
            return None
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def wait_for[T](
        self, work: Callable[[], Awaitable[T]], then: Callable[[T], None], *, halts: bool = False
    ) -> asyncio.Task[None] | None:
        self._halts += halts
        return self.spawn(self._wait_for(work, then, halts))

    def put_back(self, event: Event) -> None:
        self._unhandled.appendleft(event)

    def drop(self, stream_id: int) -> None:
        self._streams.pop(stream_id, None)

    def reset(self) -> None:
        self._transport.reset()

    async def _wait_for[T](
        self, work: Callable[[], Awaitable[T]], then: Callable[[T], None], halts: bool
    ) -> None:
        go_on = partial(then, await work())
        self.connection.last_active = time.monotonic()
        if halts:
            self._halts -= 1
            self._queue.appendleft(go_on)
            self._ask_for_turn()
        else:
            self.later(go_on)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.stop()
        self._context.trial.fail(error)

    def _look_again(self) -> None:
        self.later(lambda: None)

    def _is_delayed(self) -> bool:
        return self._has_opened and bool(
            self._backpressure.held_back or self._halts or self.pool.awaits_socket
        )

    def _has_unsent(self) -> bool:
        is_flushed = all(each.is_flushed for each in self._unclosed) and not self._queue
        return not is_flushed or (self._has_opened and self._backpressure.awaiting_window > 0)

    def _ask_for_turn(self) -> None:
        if self._queue and not (self._awaits_turn or self._halts or self._stopped):
            self._awaits_turn = True
            self._context.time_slice.run(self._take_turn)

    def _take_turn(self) -> None:
        try:
            if self._queue:
                self._queue.popleft()()
            if self._has_opened and not self._stopped:
                self._end_step()
        except Exception as error:
            self._fail(error)
        self._awaits_turn = False
        if self._queue:
            self._ask_for_turn()

    def _end_step(self) -> None:
        if not (self._queue or self._halts):
            self._serve_waiting()
        self._flush()
        if self.sandbox.has_next and not self._transport.congested:
            self._queue.appendleft(partial(self._take, b""))
        elif self._halts:
            self._account()
        elif not self._queue and self._backpressure.is_needed():
            self._settle()

    def _take_slice(self, data: bytes, start: int) -> None:
        if len(data) <= _SMALLEST_SLICE:
            self._take(data)
            return
        slices = self._framed if self.sandbox.carries_frames else self._unframed
        most, aim = MAX_SLICE, _STEP_SECONDS
        if self._context.time_slice.is_making_room:
            most, aim = _CAUTIOUS_SLICE, _SHORT_STEP_SECONDS
        end = min(start + min(slices.size, most), len(data))
        if end < len(data):
            self._queue.appendleft(partial(self._take_slice, data, end))
        began = time.thread_time()
        self._take(data[start:end])
        slices.took(end - start, time.thread_time() - began, aim)

    def _take(self, data: bytes) -> None:
        events, connection = self.sandbox.receive(data), self.connection
        is_mid_head = self.sandbox.is_mid_head
        connection.head_began = (connection.head_began or time.monotonic()) if is_mid_head else None
        self._from_sandbox(events)

    def _from_sandbox(self, events: list[Event]) -> None:
        self._unhandled += events
        # A few bytes for each of many streams can each set off a long search.
        deadline = time.monotonic() + _LONG_STEP_SECONDS
        while self._unhandled and not self._stopped:
            if self._halts or time.monotonic() > deadline:
                self._queue.appendleft(partial(self._from_sandbox, []))
                return
            if isinstance(event := self._unhandled.popleft(), Request):
                self._streams[event.stream_id] = Stream(self, event)
                self._streams[event.stream_id].begin()
            elif isinstance(event, Rejected):
                reply = self.connection.refuse(event.reason, event.data, event.detail)
                if reply and self.sandbox.can_take_final_reply:
                    self._transport.write(reply.as_last_http1_response())
            elif stream := self._streams.get(event.stream_id):
                stream.from_sandbox(event)

    def _take_response(self, transport: Transport, data: bytes) -> None:
        if server := self.pool.servers.get(transport):
            self._from_server(server.endpoint.receive(data))

    def _from_server(self, events: list[Event]) -> None:
        for event in events:
            assert not isinstance(event, Rejected)
            if (stream := self._streams.get(event.stream_id)) and stream.server:
                stream.from_server(event)

    def _end(self, transport: Transport, *, is_broken: bool) -> None:
        if server := self.pool.servers.get(transport):
            self._from_server(server.endpoint.receive_end(is_broken=is_broken))
        elif transport is not self._transport:
            return
        elif self.sandbox.owes_a_response and not (is_broken or self.connection.tls):
            # A client such as netcat ends its half of the connection, and then reads the response.
            self._half_closed = True
        else:
            self._from_sandbox(self.sandbox.receive_end(is_broken=is_broken))

    def _serve_waiting(self) -> None:
        # A client that gave up looks the same, and its request must not be sent later.
        if self._half_closed and (
            not self.sandbox.owes_a_response or any(each.is_held for each in self._streams.values())
        ):
            self._from_sandbox(self.sandbox.receive_end(is_broken=False))
        if not self.sandbox.is_closed:
            self.pool.serve()

    def _settle(self) -> None:
        self._account()
        if self._stopped:
            return
        self._backpressure.regulate()
        if isinstance(self.sandbox, SandboxHttp2):
            self._flush()
        # One at a time, so that what each adds is counted before the next goes on.
        if stream := self._backpressure.first_with_room():
            self.later(stream.use_room)

    def _flush(self) -> None:
        closed = []
        for transport, server in self.pool.servers.items():
            if data := server.endpoint.take_output():
                transport.write(data)
            if server.endpoint.is_closed:
                closed.append(transport)
        for transport in closed:
            del self.pool.servers[transport]
            # What a server has not taken by now is of no use, and would stay in memory uncounted.
            (transport.close if transport.is_flushed else transport.abort)()
        if self._has_closed:
            return
        if data := self.sandbox.take_output():
            self._transport.write(data)
        if self.sandbox.is_closed:
            self._has_closed = True
            (
                self._transport.reset
                if self.sandbox.is_mid_unframed_body
                else self._transport.close
            )()
            self._queue.appendleft(self._abandon_streams)

    def _abandon_streams(self) -> None:
        self._from_sandbox([Broken(key) for key in self._streams])

    def _account(self) -> None:
        buffers, backpressure = self._context.buffers, self._backpressure
        growth = buffers.update(self._look_again, backpressure.usage())
        if backpressure.held_back:
            # The silence was the proxy's doing.
            self.connection.last_active = time.monotonic()
        backpressure.held_back = buffers.held_back(self._look_again)
        if growth > 0 and buffers.total > MAX_BUFFERED:
            detail = f"the trial has over {MAX_BUFFERED} bytes waiting in the proxy"
            self.connection.cut(detail, self.connection.refuse(Reason.OVER_LIMIT, b"", detail))
