"""The HTTP/1 endpoints. They do no I/O.

No peer's framing is passed on: each head is written afresh from its fields, and each body is framed
by the fields that were written. After a fault an endpoint is closed, and does no more.
"""

from enum import Enum, auto
from http import HTTPStatus

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.http.events import (
    Broken,
    Cause,
    Data,
    End,
    Event,
    OutboundRequest,
    Rejected,
    Response,
)
from tightbox.proxy.http.framing import Framing, framing_of, has_body
from tightbox.proxy.http.http1_parser import (
    ParseError,
    Reader,
    may_be_request,
    parse_request,
    parse_response,
    write_fields,
)
from tightbox.proxy.http_types import Headers

_PHRASES = {each.value: each.phrase.encode() for each in HTTPStatus}
_LAST_CHUNK = b"0\r\n\r\n"
# Another protocol shows itself within this many bytes, or is refused for its head's length.
_SNIFFED = 4096


class _Reading(Enum):
    HEAD = auto()
    BODY = auto()
    NOTHING = auto()
    """The peer's message has ended, and the other one is still to end."""
    TUNNEL = auto()


class _Http1:
    """What the two sides share: one request and its response at a time."""

    def __init__(self) -> None:
        self.is_closed = False
        self._reader = Reader()
        self._reading = _Reading.HEAD
        self._output: list[bytes] = []
        self._stream_id = 0
        self._method = ""
        self._writes_chunks = self._has_written_all = False
        self._is_last = self._switches = False

    def take_output(self) -> bytes:
        if not self._output:
            return b""
        data = b"".join(self._output)
        self._output.clear()
        return data

    def _write_body(self, data: bytes) -> None:
        if self._writes_chunks and data:
            self._output += (b"%x\r\n" % len(data), data, b"\r\n")
        else:
            self._output.append(data)

    def _write_end(self) -> None:
        if self._writes_chunks:
            self._output.append(_LAST_CHUNK)
        self._writes_chunks, self._has_written_all = False, True
        self._go_on_if_done()

    def _read_body(self, events: list[Event], *, with_trailers: bool) -> None:
        reader = self._reader
        if reader.is_in_body and (data := reader.read_body()):
            events.append(Data(self._stream_id, data))
        if not reader.is_in_body:
            events.append(End(self._stream_id, reader.trailers if with_trailers else ()))
            self._reading = _Reading.NOTHING
            self._go_on_if_done()

    def _go_on_if_done(self) -> None:
        if self._reading is not _Reading.NOTHING or not self._has_written_all:
            return
        self._has_written_all = False
        if self._switches:
            self._reading = _Reading.TUNNEL
        elif self._is_last:
            self.is_closed = True
        else:
            self._reading, self._method = _Reading.HEAD, ""


class SandboxHttp1(_Http1):
    def __init__(self) -> None:
        super().__init__()
        self.is_mid_head = False
        self.is_mid_unframed_body = False
        """Whether the client would take an orderly close for the end of its response."""
        self._has_responded = False

    @property
    def has_next(self) -> bool:
        """Whether something was sent ahead of its turn, which `receive` would now take up."""
        if not self._reader.unread or self.is_mid_head or self.is_closed:
            return False
        return self._reading in (_Reading.HEAD, _Reading.TUNNEL)

    @property
    def owes_a_response(self) -> bool:
        return (self._reading is _Reading.NOTHING and not self.is_closed) or self.has_next

    @property
    def can_take_final_reply(self) -> bool:
        return not (self._method and self._has_responded)

    @property
    def carries_frames(self) -> bool:
        return self._reading is _Reading.TUNNEL

    def take_unread(self) -> bytes:
        return self._reader.take_unread()

    def receive(self, data: bytes) -> list[Event]:
        """Begins one request at most, and only once the one before has its response."""
        reader = self._reader
        reader.unread += data
        if self.is_closed:
            return []
        events: list[Event] = []
        if self._reading is _Reading.TUNNEL:
            return [Data(self._stream_id, reader.take_unread())]
        try:
            if self._reading is _Reading.HEAD:
                self._read_head(events, is_new=len(reader.unread) - len(data) < _SNIFFED)
            if self._reading is _Reading.BODY:
                # They are scanned, though no server gets them.
                self._read_body(events, with_trailers=True)
            if reader.is_malformed:
                self.is_closed = True
                events.append(Broken(self._stream_id, Cause.MALFORMED))
            elif reader.is_over_limit and not (self.is_closed or self.has_next):
                raise ParseError(Reason.OVER_LIMIT)
        except ParseError as error:
            events += self._reject(error.reason)
        return events

    def receive_end(self, *, is_broken: bool) -> list[Event]:
        events = self._reject(Reason.NOT_HTTP) if self.is_mid_head else []
        self.is_closed = True
        return events

    def send_continue(self, stream_id: int) -> None:
        self._output.append(b"HTTP/1.1 100 Continue\r\n\r\n")

    def send_head(self, response: Response) -> None:
        status, version = response.status, response.version
        reason = _PHRASES.get(status, b"") if response.reason is None else response.reason
        line = b"%b %d %b\r\n" % (version.encode(), status, reason)
        self._output += (line, write_fields(response.headers))
        framing = framing_of(response.headers, version, is_request=False)
        if has_body(self._method, status):
            self._writes_chunks = framing.is_chunked
            self.is_mid_unframed_body = framing.length is None and not framing.is_chunked
        self._is_last |= framing.closes or self.is_mid_unframed_body
        # A stream passes on status 101 only for a WebSocket, whose frames it then scans.
        self._has_responded, self._switches = True, status == 101

    def send_data(self, stream_id: int, data: bytes) -> None:
        self._write_body(data)

    def send_end(self, stream_id: int, trailers: Headers = ()) -> None:
        self.is_mid_unframed_body = False
        self._write_end()

    def cut(self, stream_id: int, cause: Cause) -> None:
        self.is_closed = True

    def _read_head(self, events: list[Event], *, is_new: bool) -> None:
        reader = self._reader
        head = reader.find_head()
        self.is_mid_head = head is None and bool(reader.unread)
        if head is None:
            if is_new and not may_be_request(reader.unread):
                raise ParseError(Reason.NOT_HTTP)
            return
        request, framing = parse_request(self._stream_id + 1, head)
        events.append(request)
        self._stream_id, self._method = request.stream_id, request.head.method
        self._is_last, self._has_responded = framing.closes, False
        if request.head.well_framed and self._method.upper() != "CONNECT":
            reader.begin(head, request.length, framing.is_chunked)
            self._reading = _Reading.BODY
        else:
            # What follows such a head cannot be told apart from the next request.
            reader.begin(head, 0)
            self._reading, self._is_last = _Reading.NOTHING, True

    def _reject(self, reason: Reason) -> list[Event]:
        self.is_closed, self.is_mid_head = True, False
        return [Rejected(reason, self.take_unread())]


class UpstreamHttp1(_Http1):
    def __init__(self) -> None:
        super().__init__()
        self.responses = 0
        """How many have begun on this connection."""
        self._unwritten = 0
        self._ends_at_close = False

    @property
    def has_room(self) -> bool:
        return not (self._method or self.is_closed)

    def receive(self, data: bytes) -> list[Event]:
        reader = self._reader
        events: list[Event] = []
        if self.is_closed or not self._method:
            self.is_closed = True
            return events
        reader.unread += data
        try:
            while self._reading is _Reading.HEAD and (head := reader.find_head()):
                self._read_head(head, events)
        except ParseError:
            return self._break_off(Cause.MALFORMED)
        if self._reading is _Reading.BODY:
            self._read_body(events, with_trailers=False)
        if self._reading is _Reading.TUNNEL:
            events.append(Data(self._stream_id, reader.take_unread()))
        elif reader.is_malformed or reader.is_over_limit:
            events += self._break_off(Cause.FAILED)
        elif reader.unread and not self._method:
            # It would pass for the next response.
            self.is_closed = True
        return events

    def receive_end(self, *, is_broken: bool) -> list[Event]:
        """A reset or an error never marks the end of a body."""
        if self._ends_at_close and not (is_broken or self.is_closed):
            self.is_closed = True
            return [End(self._stream_id)]
        is_stale = self.responses and self._reading is _Reading.HEAD and not self._reader.unread
        return self._break_off(Cause.STALE if is_stale else Cause.FAILED)

    def send_head(self, head: OutboundRequest) -> None:
        framing = framing_of(head.headers, head.version, is_request=True)
        self._require(framing.is_sound and self.has_room)
        origin = f"http://{head.authority.decode()}" if head.authority else ""
        line = f"{head.method} {origin}{head.target} {head.version}\r\n"
        self._output += (line.encode("latin-1"), write_fields(head.headers))
        self._stream_id, self._method, self._is_last = head.stream_id, head.method, framing.closes
        self._writes_chunks, self._unwritten = framing.is_chunked, framing.length or 0

    def send_data(self, stream_id: int, data: bytes) -> None:
        if not (self._writes_chunks or self._reading is _Reading.TUNNEL):
            self._unwritten -= len(data)
            self._require(self._unwritten >= 0)
        self._write_body(data)

    def send_end(self, stream_id: int, trailers: Headers = ()) -> None:
        self._require(self._unwritten == 0)
        self._write_end()

    def release(self, stream_id: int) -> None:
        """The stream is done with it. Only closing can cancel a request."""
        self.is_closed |= bool(self._method)

    def _read_head(self, head: bytes, events: list[Event]) -> None:
        response, framing = parse_response(self._stream_id, head)
        status = response.status
        if status < 200 and status != 101:
            self._reader.begin(head, 0)
            return
        if not has_body(self._method, status):
            framing = Framing(0, closes=framing.closes)
        self._reader.begin(head, framing.length, framing.is_chunked)
        self._ends_at_close = framing.length is None and not framing.is_chunked
        self._is_last |= framing.closes
        self._reading, self._switches = _Reading.BODY, status == 101
        self.responses += 1
        response.is_whole = framing.length == 0
        events.append(response)

    def _break_off(self, cause: Cause) -> list[Event]:
        was_in_use, self.is_closed = self._method and not self.is_closed, True
        return [Broken(self._stream_id, cause)] if was_in_use else []

    def _require(self, is_as_framed: bool) -> None:
        """The last guard against a request that a server would read as two."""
        if not is_as_framed:
            self.is_closed = True
            self._output.clear()
            raise RuntimeError("a request does not match its own framing")
