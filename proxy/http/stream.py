"""Carries one `Exchange` between the sandbox's HTTP endpoint and an upstream's, or a mock.

A request is held until it ends, or is too large or too slow to hold, so that most requests are
scanned whole before a server gets any of them. `_decide` then refuses, mocks or forwards it. After
that it streams, behind the scanner.
"""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from mitmproxy import http
from mitmproxy.connection import Connection
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator, Layer
from mitmproxy.proxy.layers.http import DropStream, GetHttpConnection, SendHttp
from mitmproxy.proxy.layers.http._events import (
    ErrorCode,
    HttpEvent,
    RequestData,
    RequestEndOfMessage,
    RequestHeaders,
    RequestProtocolError,
    RequestTrailers,
    ResponseData,
    ResponseEndOfMessage,
    ResponseHeaders,
    ResponseProtocolError,
    ResponseTrailers,
)

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.exchange import Exchange, RequestPermit
from tightbox.proxy.gate.machine import Wait, WaitsFor
from tightbox.proxy.http import messages
from tightbox.proxy.http.http2 import NotProcessed
from tightbox.proxy.http_types import Reply
from tightbox.proxy.response_ids import IdReader
from tightbox.proxy.secret_injection import RedactionError, ResponseRedactor
from tightbox.proxy.websocket import FrameScanner
from tightbox.system.sealed import Body

_PIECE = 256 * 1024
_MAX_SENT_AT_ONCE = 16 * 1024
# An HTTP/1 endpoint numbers its streams in steps of two.
_PIPELINED_IN_ONE_TURN = 2 * 8

MAX_HELD = 1024 * 1024
# A refused body is still read, to see what it carries, but not for ever.
_MAX_DISCARDED = 256 * 1024 * 1024
# A body of unstated length may be waiting for the response before it goes on.
_HOLD_SECONDS = 0.5
_SIZE_OF_OBJECTS = 16 * 1024
_BROKEN_OFF = "the server broke off the response"


class Reset(commands.Command):
    """End the sandbox's connection with a TCP reset."""


class GetPermitted(GetHttpConnection):
    """A connection to the place that a permit names, which only that permit can dial."""

    def __init__(self, permit: RequestPermit) -> None:
        super().__init__(permit.place, False, None)
        self.permit = permit


class Await(commands.Command):
    """Hold this stream until some work is done. Its result is the value of the `yield`."""

    blocking = True

    def __init__(self, work: Callable[[], Awaitable[object]]) -> None:
        self.work = work


class Halt(Await):
    """Hold the whole connection, so that the client cannot get past the work by leaving."""


@dataclass(repr=False)
class Awaited(events.CommandCompleted):  # type: ignore[no-untyped-call]
    command: Await
    reply: object


class AwaitRoom(commands.Command):
    """Hold this stream for a turn, and until the sandbox has taken what was sent on it."""

    blocking = True

    def __init__(self, stream_id: int, *, makes_reply: bool = False) -> None:
        self.stream_id, self.makes_reply = stream_id, makes_reply


@dataclass(repr=False)
class RoomMade(events.CommandCompleted):  # type: ignore[no-untyped-call]
    command: AwaitRoom
    reply: None = None


class _Phase(Enum):
    HOLDING = auto()
    FORWARDING = auto()
    WEBSOCKET = auto()
    ANSWERED = auto()
    """The sandbox has its response. The rest of the request is scanned, and goes nowhere."""
    OVER = auto()


class ExchangeStream(Layer):
    _request: http.Request
    _exchange: Exchange
    _permit: RequestPermit
    _frames: FrameScanner

    def __init__(
        self,
        context: Context,
        stream_id: int,
        connection: ClientConnection,
        dropped_trailers: Callable[[], bytes],
    ) -> None:
        super().__init__(context)
        self._id = stream_id
        self._phase = _Phase.HOLDING
        self._request_ended = False
        self._is_between_parts = False
        self._queued_size = self.head_size = self.made_size = 0
        self.server: Connection | None = None
        self._connection = connection
        self._dropped_trailers = dropped_trailers
        self._trailers: http.Headers | None = None
        self._is_open_ended = False
        self._asking: asyncio.Task[None] | None = None
        self._has_left = False
        self._bytes_at_last_wakeup = 0
        self._redactor: ResponseRedactor | None = None
        self._id_reader: IdReader | None = None
        self._still_due: int | None = None
        """What is left of the length that the server stated, if it did."""

    @property
    def body_size(self) -> int:
        """Bytes of the request's body in memory. One that a mock judged stays until the end."""
        return (self._exchange.held_size if self.head_size else 0) + self._queued_size

    @property
    def is_arriving(self) -> bool:
        """Whether its body is held, and waits only for more from the client."""
        return self._phase is _Phase.HOLDING and self._paused is None

    @property
    def is_streaming(self) -> bool:
        return self._phase is not _Phase.HOLDING and not self._request_ended

    @property
    def is_waiting_for_upstream(self) -> bool:
        # Between a mock's events the client is still read, to notice that it has left.
        is_asking = self.is_held and self._request_ended
        return self._paused is not None and not (self._is_between_parts or is_asking)

    @property
    def is_held(self) -> bool:
        """Whether it waits for a person."""
        return self._paused is not None and self._exchange.waits_for is WaitsFor.PERSON

    def handle_event(self, event: events.Event) -> CommandGenerator[None]:
        # A waiting stream queues its events, so it would see this only after it was sent.
        if isinstance(event, RequestProtocolError) and self.is_held:
            self._has_left = True
            if self._asking:
                self._asking.cancel()
        elif isinstance(event, RequestData):
            self._queued_size += len(event.data)
        return super().handle_event(event)

    async def _seek_approval(self, wait: Wait) -> None:
        if not self._has_left:
            self._asking = asyncio.create_task(wait.run())
            try:
                await asyncio.wait([self._asking])
            finally:
                self._asking.cancel()
            if not self._asking.cancelled():
                self._asking.result()

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, RequestData):
            self._queued_size -= len(event.data)
        try:
            if self._phase is _Phase.WEBSOCKET:
                yield from self._carry_frames(event)
            elif self._phase is not _Phase.OVER:
                yield from self._carry_messages(event)
        except RedactionError as error:
            self._exchange.record_redaction_failure(str(error))
            yield from self._break_off(str(error))

    def _carry_messages(self, event: events.Event) -> CommandGenerator[None]:
        match event:
            case RequestHeaders():
                yield from self._begin(event)
            case RequestData():
                yield from self._take_body(event.data)
            case RequestTrailers():
                self._trailers = event.trailers
            case RequestEndOfMessage():
                yield from self._end_request()
            case RequestProtocolError():
                yield from self._abandon(event)
            case events.Wakeup() if self._phase is _Phase.HOLDING:
                yield from self._on_hold_timeout()
            case HttpEvent() if self._phase is _Phase.FORWARDING:
                yield from self._relay_response(event)

    def _begin(self, event: RequestHeaders) -> CommandGenerator[None]:
        # The endpoint goes on reading the original, to know how the sandbox framed it.
        request = self._request = copy(event.request)
        request.data = copy(request.data)
        head = messages.read_head(request, has_body=not event.end_stream)
        exchange = self._exchange = Exchange(self._connection, head)
        self.head_size = head.size + _SIZE_OF_OBJECTS
        if request.data.method.upper() == b"CONNECT" or not head.well_framed:
            # What follows such a head cannot be told apart from the next request.
            exchange.advance()
            yield from self._reply(exchange.local_reply(), then_close=True)
        elif not event.end_stream:
            if request.headers.get("expect", "").lower() == "100-continue":
                interim = http.Response.make(100)
                interim.headers.clear()
                yield self._to_sandbox(ResponseHeaders(self._id, interim))
            self._is_open_ended = "content-length" not in request.headers
            if self._is_open_ended and not exchange.needs_whole_body:
                is_call = exchange.allowed and "grpc" in request.headers.get("content-type", "")
                yield commands.RequestWakeup(0 if is_call else _HOLD_SECONDS)

    def _take_body(self, chunk: bytes) -> CommandGenerator[None]:
        exchange = self._exchange
        is_forwarding = self._phase is _Phase.FORWARDING
        exchange.feed(chunk, promptly=is_forwarding and self._is_open_ended)
        if is_forwarding:
            yield from self._forward()
        elif self._phase is _Phase.HOLDING and (exchange.allowed or exchange.decision.asks):
            if exchange.request_bytes > MAX_HELD and not exchange.needs_whole_body:
                yield from self._decide()
        elif exchange.decision.denied and exchange.request_bytes > _MAX_DISCARDED:
            if self._phase is _Phase.HOLDING:
                yield from self._decide()
            yield from self._cut()

    def _end_request(self) -> CommandGenerator[None]:
        self._request_ended = True
        trailers = self._trailers.fields if self._trailers else ()
        if dropped := self._dropped_trailers():
            trailers = ((b"trailers", dropped),)
        self._exchange.finish(trailers)
        if self._phase is _Phase.HOLDING:
            yield from self._decide()
        elif self._phase is _Phase.FORWARDING:
            yield from self._forward()
        else:
            yield from self._finish()

    def _on_hold_timeout(self) -> CommandGenerator[None]:
        exchange = self._exchange
        if not exchange.allowed and exchange.request_bytes > self._bytes_at_last_wakeup:
            self._bytes_at_last_wakeup = exchange.request_bytes
            yield commands.RequestWakeup(_HOLD_SECONDS)
        else:
            exchange.feed(b"", promptly=True)
            yield from self._decide()

    def _decide(self) -> CommandGenerator[None]:
        exchange, connection = self._exchange, self._connection
        while isinstance(step := exchange.advance(), Wait):
            if step.waits_for is WaitsFor.PERSON:
                yield Await(partial(self._seek_approval, step))
                if self._has_left:
                    exchange.cut()
            else:
                yield (Halt if step.waits_for is WaitsFor.BODY else Await)(step.run)
        if step is None:
            yield from self._reply_locally()
            return
        permit = self._permit = step
        server, problem = yield GetPermitted(permit)
        if not permit.is_valid:
            yield from self._reply_locally()
            return
        if server is None:
            yield from self._reply(exchange.unreachable(problem))
            return
        self.server, self._phase = server, _Phase.FORWARDING
        has_body = bool(exchange.held_size) or not self._request_ended
        messages.prepare_request(
            self._request, connection, exchange, permit, server, has_body=has_body
        )
        if server.alpn != b"h2":
            self._trailers = None
        head_only = not has_body and not self._trailers
        yield SendHttp(RequestHeaders(self._id, self._request, head_only), server)
        yield from self._forward()

    def _forward(self) -> CommandGenerator[None]:
        assert self.server is not None
        if not self._permit.is_valid:
            yield from self._cancel_upstream()
            is_unanswered = self._exchange.status is None
            yield from self._reply(self._exchange.local_reply() if is_unanswered else None)
            return
        if clean := self._permit.take():
            yield SendHttp(RequestData(self._id, clean), self.server)
        if self._request_ended:
            if self._trailers and self.server.alpn == b"h2":
                yield SendHttp(RequestTrailers(self._id, self._trailers), self.server)
            yield SendHttp(RequestEndOfMessage(self._id), self.server)

    def _relay_response(self, event: HttpEvent) -> CommandGenerator[None]:
        exchange = self._exchange
        match event:
            case ResponseHeaders():
                yield from self._begin_response(event)
            case ResponseData():
                yield from self._relay_body(event.data)
            case ResponseTrailers() | ResponseEndOfMessage() if exchange.simulation.will_cut:
                yield from self._cut_for_fault()
            case ResponseTrailers() | ResponseEndOfMessage() if self._still_due:
                yield from self._break_off(_BROKEN_OFF)
            case ResponseTrailers():
                yield from self._relay_data(b"", last=True)
                if injection := exchange.injection:
                    event.trailers = http.Headers(injection.redact_headers(event.trailers.fields))
                yield self._to_sandbox(event)
            case ResponseEndOfMessage() if exchange.status == 101:
                self._phase, self._frames = _Phase.WEBSOCKET, FrameScanner(self._permit)
                yield self._to_sandbox(event)
            case ResponseEndOfMessage():
                yield from self._end_relay()
            case ResponseProtocolError() if exchange.has_whole_response:
                yield from self._end_relay()
            case ResponseProtocolError() if cause := self._permit.missing_certificate():
                yield from self._reply(exchange.unreachable(cause))
            case NotProcessed() if exchange.status is None:
                yield from self._finish("the server did not take the request")
                yield self._to_sandbox(NotProcessed(self._id))
            case ResponseProtocolError():
                # No error page: clients retry a dropped connection, and would not retry a 502.
                is_passed_on = event.code in (ErrorCode.HTTP_1_1_REQUIRED, ErrorCode.CANCEL)
                code = event.code if is_passed_on else ErrorCode.KILL
                yield from self._break_off(_BROKEN_OFF, code)

    def _begin_response(self, event: ResponseHeaders) -> CommandGenerator[None]:
        exchange, response = self._exchange, event.response
        self._permit.note_answer(response.status_code)
        may_switch = exchange.head.is_websocket and messages.is_plain_websocket(response)
        if response.status_code == 101 and not may_switch:
            yield from self._break_off("the server switched to a protocol that was not offered")
        elif not messages.is_well_framed(response):
            yield from self._break_off("the response is not well-formed")
        elif (length := _stated_length(response, self._request)) and event.end_stream:
            yield from self._break_off(_BROKEN_OFF)
        else:
            if exchange.injection and exchange.injection.has_real_values:
                # The upstream's endpoint goes on reading the original, to know its framing.
                event.response = response.copy()
                self._redactor = messages.prepare_response(
                    event.response, self._request, exchange.injection
                )
            exchange.status = response.status_code
            self._id_reader = exchange.id_reader(response.status_code, response.headers.fields)
            yield from self._send_head(event)
            self._still_due = length
            yield from self._relay_body(b"")

    def _relay_body(self, data: bytes) -> CommandGenerator[None]:
        """A response is whole at its stated length: a client need not wait for its stream's end."""
        if self._still_due is not None:
            self._still_due -= len(data)
            if self._still_due < 0:
                self._exchange.has_whole_response = False
                yield from self._break_off("the response is longer than its stated length")
                return
        if data:
            yield from self._relay_data(data)
        if self._still_due == 0 and not self._exchange.simulation.will_cut:
            yield from self._relay_data(b"", last=True)
            self._exchange.has_whole_response = True

    def _end_relay(self) -> CommandGenerator[None]:
        yield from self._relay_data(b"", last=True)
        if not self._request_ended:
            yield from self._cancel_upstream()
        self._exchange.close()
        yield from self._end_response()

    def _relay_data(self, data: bytes, *, last: bool = False) -> CommandGenerator[None]:
        self._exchange.response_bytes += len(data)
        if self._id_reader:
            self._id_reader.feed(data, last=last)
        if self._redactor and self._exchange.response_bytes:
            data = self._redactor.finish() if last else self._redactor.feed(data)
            if self._redactor.gap:
                self._exchange.report_gap(f"response: {self._redactor.gap}")
            self._redactor = None if last else self._redactor
        yield from self._send_data(data)

    def _carry_frames(self, event: events.Event) -> CommandGenerator[None]:
        assert self.server is not None
        if isinstance(event, ResponseData):
            yield from self._relay_data(event.data)
            return
        if isinstance(event, RequestData):
            if frames := self._frames.feed(event.data):
                yield SendHttp(RequestData(self._id, frames), self.server)
            if self._permit.is_valid:
                return
        yield from self._cancel_upstream()
        yield from self._cut()

    def _abandon(self, event: RequestProtocolError) -> CommandGenerator[None]:
        if event.message.startswith("HTTP/1 protocol error: illegal"):
            self._exchange.refuse(Reason.BAD_REQUEST)
        elif not self._request_ended:
            self._exchange.abandon()
        yield from self._cancel_upstream()
        yield from self._finish("the client went away")

    def _reply_locally(self) -> CommandGenerator[None]:
        exchange, simulation = self._exchange, self._exchange.simulation
        if simulation.is_large and self._request.is_http2:
            # One write can open many streams, and each reply may be as large as the collection.
            yield AwaitRoom(self._id, makes_reply=True)
        answer = (yield Await(simulation.compute)) if simulation.is_computed else None
        answer = answer or exchange.local_reply()
        if answer and (simulation.is_large or simulation.is_computed):
            self.made_size = len(answer.body)
        if simulation.resets and not self._request.is_http2:
            yield Reset()
        yield from self._reply(answer)

    def _reply(self, answer: Reply | None, *, then_close: bool = False) -> CommandGenerator[None]:
        if answer is None:
            yield from self._cut()
            return
        is_last_of_turn = self._id % _PIPELINED_IN_ONE_TURN == _PIPELINED_IN_ONE_TURN - 1
        if is_last_of_turn and not self._request.is_http2:
            # The endpoint starts the next request from inside this call: let the stack unwind.
            yield AwaitRoom(self._id)
        response = messages.local_response(answer, self._request)
        yield from self._send_head(ResponseHeaders(self._id, response))
        if messages.has_body(response, self._request):
            for delay, part in answer.parts or ((0, answer.body),):
                if delay and self._phase is not _Phase.OVER:
                    self._is_between_parts = self._request_ended
                    yield Await(partial(asyncio.sleep, delay))
                yield from self._send_as_taken(part)
        if self._phase is _Phase.OVER:
            return
        if answer.is_cut_off:
            yield from self._break_off("it was recorded as cut off")
        elif then_close and not self._request.is_http2:
            yield from self._cut()
        else:
            yield from self._end_response()

    def _send_as_taken(self, data: Body) -> CommandGenerator[None]:
        for start in range(0, len(data), _PIECE):
            if self._phase is _Phase.OVER:
                return
            if len(data) > _MAX_SENT_AT_ONCE:
                yield AwaitRoom(self._id)
            yield from self._send_data(data[start : start + _PIECE])

    def _send_head(self, event: ResponseHeaders) -> CommandGenerator[None]:
        response = event.response
        length = _stated_length(response, self._request) if response.status_code != 101 else 0
        if self._exchange.simulation.pass_head(
            self._request.http_version, response.status_code, response.headers.fields, length
        ):
            yield self._to_sandbox(event)
        else:
            yield from self._cut_for_fault()

    def _send_data(self, data: bytes) -> CommandGenerator[None]:
        if not data or self._phase is _Phase.OVER:
            return
        if data := self._exchange.simulation.pass_data(data):
            yield self._to_sandbox(ResponseData(self._id, data))
        if self._exchange.simulation.is_cut_due:
            yield from self._cut_for_fault()

    def _cut_for_fault(self) -> CommandGenerator[None]:
        if self._phase is not _Phase.OVER:
            yield from self._break_off(self._exchange.simulation.cut())

    def _end_response(self) -> CommandGenerator[None]:
        if self._exchange.simulation.will_cut:
            yield from self._cut_for_fault()
            return
        self._phase = _Phase.ANSWERED
        if self._request_ended:
            yield from self._finish()
        # Last, because an HTTP/1 endpoint goes straight on to the next request.
        yield self._to_sandbox(ResponseEndOfMessage(self._id))

    def _break_off(self, problem: str, code: ErrorCode = ErrorCode.KILL) -> CommandGenerator[None]:
        self._exchange.close(problem)
        yield from self._cancel_upstream()
        yield from self._cut(code)

    def _cancel_upstream(self) -> CommandGenerator[None]:
        if self.server is not None and self._phase in (_Phase.FORWARDING, _Phase.WEBSOCKET):
            yield SendHttp(RequestProtocolError(self._id, "cut", ErrorCode.CANCEL), self.server)

    def _cut(self, code: ErrorCode = ErrorCode.KILL) -> CommandGenerator[None]:
        yield from self._finish()
        yield self._to_sandbox(ResponseProtocolError(self._id, "cut", code))

    def _finish(self, problem: str | None = None) -> CommandGenerator[None]:
        self._phase = _Phase.OVER
        self._exchange.close(problem)
        yield DropStream(self._id)

    def _to_sandbox(self, event: HttpEvent) -> SendHttp:
        return SendHttp(event, self.context.client)


def _stated_length(response: http.Response, request: http.Request) -> int | None:
    """Of the body of a well-framed response. None where only its end will tell."""
    if not messages.has_body(response, request):
        return None if response.status_code == 101 else 0
    length = response.headers.get("content-length", "")
    return int(length) if length.isdecimal() else None
