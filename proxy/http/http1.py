"""Gives mitmproxy's HTTP/1 endpoints bounds, and makes them report what they reject.

A response's framing is restated where a server was sloppy but every client would understand it,
since mitmproxy refuses such a head. Only responses are mended: a server could read a mended request
otherwise than the proxy judged it, whereas the client sees only what the proxy frames again.
"""

import re
import time
from typing import Any, cast

import h11
from h11._readers import ChunkedReader
from mitmproxy.net.http.http1 import expected_http_body_size
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp
from mitmproxy.proxy.layers.http._events import (
    ErrorCode,
    RequestHeaders,
    RequestProtocolError,
    ResponseEndOfMessage,
    ResponseProtocolError,
)
from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Connection, Http1Server

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.gate.connection import ClientConnection

# With any folded lines, so that such a value is never taken for a plain one.
_FIELD = re.compile(rb"^(content-length|transfer-encoding):(.*\n(?:[ \t].*\n)*)", re.I | re.M)
# RFC 9112, section 5.1: a proxy must take this out of a response.
_SPACE_BEFORE_COLON = re.compile(rb"(\n[\w-]+)[ \t]+:")
_NO_CONTENT = re.compile(rb"HTTP/1\.\d 204\b")

# For a head, a chunk's size line, or requests that are pipelined behind an unanswered one.
MAX_UNPARSED = 256 * 1024

_REQUEST_LINE = re.compile(rb"[A-Za-z0-9_-]+ [^\s]+ HTTP/1\.[01]\r?\n")
# But for its NULs, git's own protocol would pass for one, and each side would wait for the other.
_START_OF_REQUEST_LINE = re.compile(rb"[A-Za-z0-9_-]*( [^\s\0]*( [HTP/1.0]*\r?)?)?")
_INTERIM_RESPONSE = re.compile(rb"HTTP/1\.\d 1(?!01)\d\d")
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class _TrailerCatcher:
    """Wraps an h11 body reader to take trailers off, since mitmproxy raises on them."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self.trailers = b""
        self.read_eof = reader.read_eof

    def __call__(self, buffer: Any) -> Any:
        event = self._reader(buffer)
        if isinstance(event, h11.EndOfMessage) and event.headers:
            self.trailers = b"\n".join(b": ".join(field) for field in event.headers.raw_items())
            return h11.EndOfMessage()
        return event


class JoinedChunks:
    """Wraps an h11 body reader to give all waiting chunks as one, since each scan has a cost."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self._ending: Any = None
        self.read_eof = reader.read_eof

    def __call__(self, buffer: Any) -> Any:
        parts = []
        try:
            while self._ending is None and (event := self._reader(buffer)) is not None:
                if isinstance(event, h11.Data):
                    parts.append(event.data)
                else:
                    self._ending = event
        except h11.ProtocolError as error:
            # What came before the fault must still be scanned.
            self._ending = error
        if parts:
            return h11.Data(b"".join(parts))
        if isinstance(self._ending, h11.ProtocolError):
            raise self._ending
        return self._ending


def plainly_framed(head: bytes) -> bytes:
    """`head` ends with its blank line. One that is sound, or ambiguous, comes back as it is."""
    head = _SPACE_BEFORE_COLON.sub(rb"\1:", head)
    stated: dict[bytes, list[bytes]] = {b"content-length": [], b"transfer-encoding": []}
    for name, value in _FIELD.findall(head):
        stated[name.lower()] += (part.strip(b" \t\r\n").lower() for part in value.split(b","))
    lengths, codings = stated.values()
    if _NO_CONTENT.match(head) and (codings or lengths not in ([], [b"0"])):
        return _restated(head, b"")
    # RFC 9112, section 6.3: chunks overrule a length, which an intermediary must remove.
    if set(codings) == {b"chunked"} and len(lengths + codings) > 1:
        return _restated(head, b"Transfer-Encoding: chunked\r\n")
    if set(codings) <= {b"identity", b""} and all(map(bytes.isdigit, lengths)):
        numbers = list({each.lstrip(b"0") or b"0" for each in lengths})
        if len(numbers) == 1 and numbers != lengths + codings:
            return _restated(head, b"Content-Length: %s\r\n" % numbers[0])
    return head


def _restated(head: bytes, field: bytes) -> bytes:
    return _FIELD.sub(b"", head).rstrip(b"\r\n") + b"\r\n" + field + b"\r\n"


class ConnectionBroken(events.ConnectionClosed):
    """It ended with a reset or an error, which never marks the end of a body."""


def _catch_trailers(peer: Http1Connection) -> _TrailerCatcher:
    reader: Any = peer.body_reader
    catcher = reader if isinstance(reader, _TrailerCatcher) else _TrailerCatcher(reader)
    peer.body_reader = cast(Any, catcher)
    return catcher


class SandboxHttp1(Http1Server):
    def __init__(self, context: Context, connection: ClientConnection) -> None:
        super().__init__(context)
        self._connection = connection
        self._has_refused = False

    @property
    def is_mid_unframed_body(self) -> bool:
        """Whether the client would take an orderly close for the end of its response."""
        if self.request is None or self.response is None or self.response_done:
            return False
        try:
            return expected_http_body_size(self.request, self.response) == -1
        except ValueError:
            return True

    def dropped_trailers(self) -> bytes:
        return _catch_trailers(self).trailers

    def take_unread(self) -> bytes:
        return bytes(self.buf.maybe_extract_at_most(len(self.buf)) or b"")

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if self._has_refused and isinstance(event, events.DataReceived):
            return
        yield from super()._handle_event(event)
        if len(self.buf) > MAX_UNPARSED and self.state != self.done:
            yield from self._refuse(Reason.OVER_LIMIT, bytes(self.buf))
        is_mid_head = bool(self.buf) and self.state == self.read_headers
        self._connection.head_began = (
            (self._connection.head_began or time.monotonic()) if is_mid_head else None
        )

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        data = bytes(self.buf)
        if data[:1] in (b"\r", b"\n"):
            # Some clients end a body with a line break that its length leaves out.
            self.buf.maybe_extract_at_most(len(data) - len(data.lstrip(b"\r\n")))
            data = bytes(self.buf)
        is_cut_short = data and isinstance(event, events.ConnectionClosed)
        may_be_http = _REQUEST_LINE.match(data) or _START_OF_REQUEST_LINE.fullmatch(data)
        if is_cut_short or not may_be_http:
            yield from self._refuse(Reason.NOT_HTTP, data)
        else:
            yield from self._parse_head(event, data)

    def _parse_head(self, event: events.ConnectionEvent, data: bytes) -> CommandGenerator[None]:
        parsing = super().read_headers(event)
        for command in parsing:
            if isinstance(command, commands.SendData):
                # Its 400 page comes first when the head does not parse.
                yield from self._refuse(Reason.BAD_REQUEST, data)
                return
            yield command
            if isinstance(command, ReceiveHttp) and isinstance(command.event, RequestHeaders):
                self._connection.head_began = None
                break
        yield from parsing

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(self.body_reader, ChunkedReader):
            self.body_reader = cast(Any, JoinedChunks(self.body_reader))
        _catch_trailers(self)
        yield from super().read_body(event)

    def send(self, event: HttpEvent) -> CommandGenerator[None]:
        status = self.response.status_code if self.response else None
        if isinstance(event, ResponseEndOfMessage) and status in (204, 304):
            # mitmproxy would add a last chunk if the head says "chunked".
            yield from self.mark_done(response=True)
        else:
            yield from super().send(event)

    def make_pipe(self) -> CommandGenerator[None]:
        # A stream passes on status 101 only for a WebSocket, whose frames it then scans.
        if self.response and self.response.status_code == 101:
            yield from super().make_pipe()
        else:
            self.state = self.done
            yield commands.CloseConnection(self.conn)

    def _refuse(self, reason: Reason, data: bytes) -> CommandGenerator[None]:
        self.state = self.done
        self._has_refused = True
        self.take_unread()
        if (reply := self._connection.refuse(reason, data)) and self.response is None:
            yield commands.SendData(self.conn, reply.as_last_http1_response())
        yield commands.CloseConnection(self.conn)
        error = RequestProtocolError(self.stream_id, reason, ErrorCode.GENERIC_CLIENT_ERROR)
        yield ReceiveHttp(error)


class UpstreamHttp1(Http1Client):
    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, ConnectionBroken) and self.stream_id and self.state == self.read_body:
            self.state = self.done
            yield ReceiveHttp(ResponseProtocolError(self.stream_id, "reset", ErrorCode.KILL))
            return
        yield from super()._handle_event(event)
        if len(self.buf) > MAX_UNPARSED and self.stream_id and self.state != self.done:
            self.state = self.done
            yield commands.CloseConnection(self.conn)
            problem = "the response's head is too long"
            code = ErrorCode.RESPONSE_TOO_LARGE
            yield ReceiveHttp(ResponseProtocolError(self.stream_id, problem, code))

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        # mitmproxy would take "103 Early Hints" for the response itself.
        while _INTERIM_RESPONSE.match(bytes(self.buf)) and self.buf.maybe_extract_lines():
            pass
        self._mend_framing()
        yield from super().read_headers(event)

    def _mend_framing(self) -> None:
        data = bytes(self.buf)
        if end := _END_OF_HEAD.search(data):
            head = data[: end.end()]
            if (mended := plainly_framed(head)) != head:
                self.buf.maybe_extract_at_most(len(data))
                self.buf += mended + data[len(head) :]

    def read_body(self, event: events.Event) -> CommandGenerator[None]:
        _catch_trailers(self)
        is_switching = self.response is not None and self.response.status_code == 101
        reading = super().read_body(event)
        for command in reading:
            is_end = isinstance(getattr(command, "event", None), ResponseEndOfMessage)
            if is_end and not is_switching:
                # A pipelined request comes in as soon as this is reported, so be ready for it.
                yield from reading
            yield command
