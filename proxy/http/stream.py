"""Carries one `Exchange` between the sandbox's endpoint and a server's, or a mock.

A request is held until it ends, or is too large or too slow to hold, so that most requests are
scanned whole before a server gets any of them. The gate then decides. A server gets only what the
gate's permit hands out, and from then on the request streams, behind the scanner.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Protocol

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.exchange import Exchange, RequestPermit
from tightbox.proxy.gate.machine import LogWait, Wait, WaitsFor
from tightbox.proxy.http import messages
from tightbox.proxy.http.events import (
    HTTP_2,
    Broken,
    Cause,
    Data,
    End,
    Request,
    Response,
    StreamEvent,
)
from tightbox.proxy.http.framing import has_body
from tightbox.proxy.http.http1 import SandboxHttp1, UpstreamHttp1
from tightbox.proxy.http.http2 import SandboxHttp2
from tightbox.proxy.http.pool import Pool, Server
from tightbox.proxy.http_types import Headers, Reply
from tightbox.proxy.response_ids import IdReader
from tightbox.proxy.secret_injection import RedactionError, ResponseRedactor
from tightbox.proxy.websocket import FrameScanner

MAX_HELD = 1024 * 1024
# A refused body is still read, to see what it carries, but not for ever.
_MAX_DISCARDED = 256 * 1024 * 1024
# A body of unstated length may be waiting for the response before it goes on.
_HOLD_SECONDS = 0.5
_PAUSE_SECONDS = 0.1
# One read can hold hundreds of compressed messages, each with a search of its own.
_FRAMES_SECONDS = 0.02
_PIECE, _MAX_SENT_AT_ONCE = 256 * 1024, 16 * 1024
_SIZE_OF_OBJECTS = 16 * 1024
_BROKEN_OFF = "the server broke off the response"
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_WATCHED = (WaitsFor.PERSON, WaitsFor.LOG)


class StreamDriver(Protocol):
    connection: ClientConnection
    sandbox: SandboxHttp1 | SandboxHttp2
    pool: Pool

    def wait_for[T](
        self, work: Callable[[], Awaitable[T]], then: Callable[[T], None], *, halts: bool = False
    ) -> asyncio.Task[None] | None:
        """`halts` holds the whole connection, so that the client cannot get past by leaving."""

    def later(self, work: Callable[[], None]) -> None: ...

    def after(self, seconds: float, work: Callable[[], None]) -> asyncio.TimerHandle: ...

    def put_back(self, event: StreamEvent) -> None:
        """Have it handled before whatever else the sandbox has sent, perhaps in a later turn."""

    def drop(self, stream_id: int) -> None: ...

    def reset(self) -> None:
        """End the sandbox's connection with a TCP reset."""


class _Phase(Enum):
    HOLDING = auto()
    DECIDING = auto()
    """It waits for the gate, or for a connection."""
    REPLYING = auto()
    """The proxy gives the response itself."""
    FORWARDING = auto()
    WEBSOCKET = auto()
    ANSWERED = auto()
    """The sandbox has its response. The rest of the request is scanned, and goes nowhere."""
    OVER = auto()


class Stream:
    permit: RequestPermit
    _frames: FrameScanner

    def __init__(self, driver: StreamDriver, request: Request) -> None:
        self.id = request.stream_id
        self.server: Server | None = None
        self.other_size = request.head.size + _SIZE_OF_OBJECTS
        """Bytes in memory besides the request's body."""
        self.has_made_reply = self.makes_reply = False
        self.on_room: Callable[[], None] | None = None
        """What it will do once the sandbox has taken what was sent on it."""
        self._driver = driver
        self._sandbox = driver.sandbox
        self._request = request
        self._exchange = Exchange(driver.connection, request.head)
        self._phase = _Phase.HOLDING
        self._request_ended = self._is_between_parts = self._is_computing = False
        self._pending: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._awaits_pause = self._was_resent = False
        self._redactor: ResponseRedactor | None = None
        self._id_reader: IdReader | None = None
        self._still_due: int | None = None
        """What is left of the length that the server stated, if it did."""

    @property
    def body_size(self) -> int:
        return self._exchange.held_size

    @property
    def is_arriving(self) -> bool:
        """Whether its body is held, and waits only for more from the client."""
        return self._phase is _Phase.HOLDING

    @property
    def is_streaming(self) -> bool:
        return not (self._request_ended or self._phase in (_Phase.HOLDING, _Phase.DECIDING))

    @property
    def is_waiting(self) -> bool:
        """Whether more of its request would only pile up."""
        if self._phase not in (_Phase.DECIDING, _Phase.REPLYING):
            return False
        # During these the client is still read, to notice that it has left.
        is_watched = self._is_between_parts or self._exchange.waits_for in _WATCHED
        return not (self._request_ended and is_watched)

    @property
    def is_slight(self) -> bool:
        """Whether it is small, has no body, and waits only for the log or a server's response."""
        if self._request.head.has_body or self.other_size > 2 * _SIZE_OF_OBJECTS:
            return False
        return self._phase is _Phase.FORWARDING or self._exchange.waits_for is WaitsFor.LOG

    @property
    def is_held(self) -> bool:
        return self._exchange.waits_for is WaitsFor.PERSON

    @property
    def may_be_resent(self) -> bool:
        """Whether its head is all of it, and a server that got it twice would come to no harm."""
        head = self._request.head
        is_safe = head.method in _SAFE_METHODS and not (head.has_body or head.overriding_methods)
        return is_safe and self._request.version == HTTP_2 and not self._was_resent

    def begin(self) -> None:
        head, exchange = self._request.head, self._exchange
        if self._cannot_be_framed:
            self._decide()
        elif head.has_body:
            if messages.expects_continue(head.headers):
                self._sandbox.send_continue(self.id)
            if self._request.length is None and not exchange.needs_whole_body:
                is_call = exchange.allowed and messages.is_grpc(head.headers)
                self._hold(0 if is_call else _HOLD_SECONDS, 0)

    def from_sandbox(self, event: StreamEvent) -> None:
        if self._phase is _Phase.WEBSOCKET:
            self._carry_frames(event)
        elif isinstance(event, Data):
            self._take_body(event.data)
        elif isinstance(event, End):
            self._end_request(event.trailers)
        elif isinstance(event, Broken):
            self._abandon(event.cause)

    def from_server(self, event: StreamEvent) -> None:
        try:
            if isinstance(event, Response):
                self._begin_response(event)
            elif isinstance(event, Data):
                self._relay_body(event.data)
            elif self._phase is _Phase.WEBSOCKET:
                self._cut()
            elif isinstance(event, End):
                self._end_of_response(event.trailers)
            elif isinstance(event, Broken):
                self._lose_server(event.cause)
        except RedactionError as error:
            self._exchange.record_redaction_failure(str(error))
            self._break_off(str(error))

    def connected(self, server: Server | None) -> None:
        if self._phase is _Phase.OVER:
            return
        permit, request, connection = self.permit, self._request, self._driver.connection
        if server is None or (permitted := permit.head()) is None:
            self._answer()
            return
        self.server, self._phase = server, _Phase.FORWARDING
        server.stream_ids.add(self.id)
        multiplexed, to_http1 = (
            request.version == HTTP_2,
            isinstance(server.endpoint, UpstreamHttp1),
        )
        head = messages.outbound_request(
            request,
            permitted,
            (connection.host, connection.port),
            permit.proxy_headers(multiplexed),
        )
        body = permit.take()
        head.is_whole = self._request_ended and not body and (to_http1 or not permit.trailers())
        server.endpoint.send_head(messages.as_http1(head) if multiplexed and to_http1 else head)
        self._forward(body)

    def unreachable(self, problem: str) -> None:
        if self._phase is not _Phase.OVER:
            self._release_server()
            exchange = self._exchange
            self._reply(
                exchange.unreachable(problem) if exchange.allowed else exchange.local_reply()
            )

    def use_room(self) -> None:
        work, self.on_room = self.on_room, None
        if work:
            work()

    @property
    def _cannot_be_framed(self) -> bool:
        head = self._request.head
        return not head.well_framed or head.method.upper() == "CONNECT"

    def _take_body(self, chunk: bytes) -> None:
        exchange, phase = self._exchange, self._phase
        is_under_way = phase is _Phase.FORWARDING or phase is _Phase.DECIDING
        promptly = is_under_way and self._request.length is None
        if (
            promptly
            and exchange.request_bytes > MAX_HELD
            and messages.is_json(exchange.head.headers)
        ):
            # A scan that is flushed at each chunk can pass over nothing that it knows.
            promptly = False
            if not self._awaits_pause:
                self._flush_at_pause()
        exchange.feed(chunk, promptly=promptly)
        if phase is _Phase.FORWARDING:
            self._forward(self.permit.take())
        elif exchange.decision.denied:
            if exchange.request_bytes > _MAX_DISCARDED:
                if phase is _Phase.HOLDING:
                    self._decide()
                self._cut()
        elif phase is _Phase.HOLDING and exchange.request_bytes > MAX_HELD:
            is_wanted = exchange.allowed or exchange.decision.asks
            if is_wanted and not exchange.needs_whole_body:
                self._decide()

    def _flush_at_pause(self) -> None:
        def look() -> None:
            self._awaits_pause = False
            if self._request_ended or self._phase not in (_Phase.FORWARDING, _Phase.DECIDING):
                return
            if self._exchange.request_bytes > size_before:
                self._flush_at_pause()
                return
            self._exchange.feed(b"", promptly=True)
            if self._phase is _Phase.FORWARDING:
                self._forward(self.permit.take())

        self._awaits_pause, size_before = True, self._exchange.request_bytes
        self._driver.after(_PAUSE_SECONDS, look)

    def _end_request(self, trailers: Headers) -> None:
        self._request_ended = True
        self._exchange.finish(trailers)
        if self._phase is _Phase.HOLDING:
            self._decide()
        elif self._phase is _Phase.FORWARDING:
            self._forward(self.permit.take())
        elif self._phase is _Phase.ANSWERED:
            self._finish()

    def _abandon(self, cause: Cause) -> None:
        if self._is_computing:
            # To cancel that would cost a new process, each time that the client chose.
            return
        if not self._request_ended:
            self._exchange.abandon()
        if cause is Cause.MALFORMED:
            self._exchange.refuse(Reason.BAD_REQUEST)
        self._finish("the client went away")

    def _hold(self, seconds: float, size_before: int) -> None:
        def look() -> None:
            exchange = self._exchange
            if self._phase is not _Phase.HOLDING:
                return
            if not exchange.allowed and exchange.request_bytes > size_before:
                self._hold(_HOLD_SECONDS, exchange.request_bytes)
            else:
                exchange.feed(b"", promptly=True)
                self._decide()

        self._pending = self._driver.after(seconds, look)

    def _decide(self, _: object = None) -> None:
        self._phase = _Phase.DECIDING
        step = self._exchange.advance()
        if isinstance(step, LogWait):
            step.call_at_end(partial(self._driver.later, self._go_on_deciding))
        elif isinstance(step, Wait):
            self._wait(step.run, self._decide, halts=step.waits_for is WaitsFor.BODY)
        elif step is None:
            self._answer()
        else:
            self.permit = step
            self._driver.pool.connect(self)

    def _go_on_deciding(self) -> None:
        if self._phase is not _Phase.OVER:
            self._decide()

    def _wait[T](
        self, work: Callable[[], Awaitable[T]], then: Callable[[T], None], *, halts: bool = False
    ) -> None:
        def go_on(result: T) -> None:
            self._pending = None
            if self._phase is not _Phase.OVER:
                then(result)

        if self._pending:
            self._pending.cancel()
        self._pending = self._driver.wait_for(work, go_on, halts=halts)

    def _forward(self, clean: bytes) -> None:
        assert self.server is not None
        if not self.permit.is_valid:
            self._release_server()
            self._reply(self._exchange.local_reply() if self._exchange.status is None else None)
            return
        if clean:
            self.server.endpoint.send_data(self.id, clean)
        if self._request_ended:
            self.server.endpoint.send_end(self.id, self.permit.trailers())

    def _carry_frames(self, event: StreamEvent) -> None:
        assert self.server is not None
        if isinstance(event, Data):
            if frames := self._frames.feed(event.data, _FRAMES_SECONDS):
                self.server.endpoint.send_data(self.id, frames)
            if self.permit.is_valid:
                if self._frames.is_behind:
                    self._driver.put_back(Data(self.id, b""))
                return
        self._cut()

    def _begin_response(self, response: Response) -> None:
        exchange, status = self._exchange, response.status
        self.permit.note_answer(status)
        if status == 101 and not (
            exchange.head.is_websocket and messages.is_plain_websocket(response)
        ):
            self._break_off("the server switched to a protocol that was not offered")
            return
        length = None if status == 101 else self._length_of_body(response)
        if length and response.is_whole:
            self._break_off(_BROKEN_OFF)
            return
        if exchange.injection and exchange.injection.has_real_values:
            self._redactor = messages.redact_response(response, self._request, exchange.injection)
        exchange.status = status
        self._id_reader = exchange.id_reader(status, response.headers)
        if self._send_head(response):
            self._still_due = length
            if length == 0:
                self._relay_body(b"")

    def _length_of_body(self, response: Response) -> int | None:
        return response.length if has_body(self._request.head.method, response.status) else 0

    def _relay_body(self, data: bytes) -> None:
        """A response is whole at its stated length: a client need not wait for its stream's end."""
        if self._still_due is not None:
            self._still_due -= len(data)
            if self._still_due < 0:
                self._exchange.has_whole_response = False
                self._break_off("the response is longer than its stated length")
                return
        if data:
            self._relay_data(data)
        if self._still_due == 0 and not self._exchange.simulation.will_cut:
            self._flush_filters()
            self._exchange.has_whole_response = True

    def _relay_data(self, data: bytes, *, last: bool = False) -> None:
        self._exchange.response_bytes += len(data)
        if self._id_reader:
            self._id_reader.feed(data, last=last)
        if self._redactor and self._exchange.response_bytes:
            data = self._redactor.finish() if last else self._redactor.feed(data)
            if self._redactor.gap:
                self._exchange.report_gap(f"response: {self._redactor.gap}")
            self._redactor = None if last else self._redactor
        self._send_data(data)

    def _flush_filters(self) -> None:
        if self._id_reader or self._redactor:
            self._relay_data(b"", last=True)

    def _end_of_response(self, trailers: Headers = ()) -> None:
        exchange = self._exchange
        if exchange.simulation.will_cut:
            self._cut_for_fault()
        elif self._still_due:
            self._break_off(_BROKEN_OFF)
        elif exchange.status == 101:
            self._phase, self._frames = _Phase.WEBSOCKET, FrameScanner(self.permit)
            self._sandbox.send_end(self.id)
        else:
            self._flush_filters()
            if trailers and exchange.injection:
                trailers = exchange.injection.redact_headers(trailers)
            self._release_server()
            exchange.close()
            self._end_response(trailers)

    def _lose_server(self, cause: Cause) -> None:
        exchange = self._exchange
        is_unanswered = exchange.status is None and cause in (Cause.NOT_PROCESSED, Cause.STALE)
        if exchange.has_whole_response:
            self._end_of_response()
        elif problem := self.permit.missing_certificate():
            self.unreachable(problem)
        elif is_unanswered and self.may_be_resent:
            self._release_server()
            self._phase, self._was_resent = _Phase.DECIDING, True
            # Not at once, or what the old connection has yet to report would pass for the new's.
            self._driver.after(0, partial(self._driver.pool.connect, self))
        elif is_unanswered and cause is Cause.NOT_PROCESSED:
            self._break_off("the server did not take the request", cause)
        elif cause is Cause.MALFORMED:
            self._break_off("the response is not well-formed")
        else:
            # No error page: clients retry a dropped connection, and would not retry a 502.
            is_passed_on = cause in (Cause.CANCELLED, Cause.NEEDS_HTTP1)
            self._break_off(_BROKEN_OFF, cause if is_passed_on else Cause.FAILED)

    def _answer(self) -> None:
        self._phase, simulation = _Phase.REPLYING, self._exchange.simulation
        if simulation.is_computed:
            self._is_computing = self._request_ended
            self._wait(simulation.compute, self._reply_with_made)
        elif not simulation.is_large:
            self._reply(self._exchange.local_reply())
        elif self._request.version == HTTP_2:
            # One write can open many streams, and each reply may be as large as the collection.
            self.makes_reply = True
            self.on_room = lambda: self._reply_with_made(self._exchange.local_reply())
        else:
            self._reply_with_made(self._exchange.local_reply())

    def _reply_with_made(self, answer: Reply | None) -> None:
        self.makes_reply = self._is_computing = False
        if answer and answer.body:
            self.has_made_reply = True
            self.other_size += len(answer.body)
        self._reply(answer or self._exchange.local_reply())

    def _reply(self, answer: Reply | None) -> None:
        self._phase = _Phase.REPLYING
        if answer is None:
            if self._exchange.simulation.resets and self._request.version != HTTP_2:
                self._driver.reset()
            self._cut()
        elif self._send_head(messages.local_response(answer, self._request)):
            self._go_on_with(self._reply_body(answer))

    def _reply_body(self, answer: Reply) -> Iterator[float | None]:
        """Yields the seconds to wait, or None to wait for room."""
        if has_body(self._request.head.method, answer.status):
            for delay, part in answer.parts or ((0, answer.body),):
                if delay:
                    self._is_between_parts = True
                    yield delay
                for start in range(0, len(part), _PIECE):
                    if len(part) > _MAX_SENT_AT_ONCE:
                        yield None
                    self._send_data(part[start : start + _PIECE])
                    if self._phase is _Phase.OVER:
                        return
        if answer.is_cut_off:
            self._break_off("it was recorded as cut off")
        elif self._cannot_be_framed and self._request.version != HTTP_2:
            self._cut()
        elif self._exchange.simulation.will_cut:
            self._cut_for_fault()
        else:
            self._end_response()

    def _go_on_with(self, steps: Iterator[float | None], _: object = None) -> None:
        for seconds in steps:
            go_on = partial(self._go_on_with, steps)
            if seconds is None:
                self.on_room = go_on
            else:
                self._wait(partial(asyncio.sleep, seconds), go_on)
            return

    def _send_head(self, response: Response) -> bool:
        length, version = self._length_of_body(response), self._request.version
        if self._exchange.simulation.pass_head(version, response.status, response.headers, length):
            self._sandbox.send_head(response)
            return True
        self._cut_for_fault()
        return False

    def _send_data(self, data: bytes) -> None:
        if data and self._phase is not _Phase.OVER:
            simulation = self._exchange.simulation
            if data := simulation.pass_data(data):
                self._sandbox.send_data(self.id, data)
            if simulation.is_cut_due:
                self._cut_for_fault()

    def _end_response(self, trailers: Headers = ()) -> None:
        self._phase = _Phase.ANSWERED
        if self._request_ended:
            self._finish()
        self._sandbox.send_end(self.id, trailers)

    def _cut_for_fault(self) -> None:
        self._break_off(self._exchange.simulation.cut())

    def _break_off(self, problem: str, cause: Cause = Cause.FAILED) -> None:
        self._finish(problem)
        self._sandbox.cut(self.id, cause)

    def _cut(self) -> None:
        self._finish()
        self._sandbox.cut(self.id, Cause.FAILED)

    def _release_server(self) -> None:
        self._driver.pool.release(self.id, self.server)
        self.server = None

    def _finish(self, problem: str | None = None) -> None:
        self._phase, self.on_room = _Phase.OVER, None
        if self._pending:
            self._pending.cancel()
        self._release_server()
        self._exchange.close(problem)
        self._driver.drop(self.id)
