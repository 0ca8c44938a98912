"""The HTTP/2 endpoints, on mitmproxy's layers. They do no I/O, and nothing else imports mitmproxy.

mitmproxy offers a 2 GiB window and acknowledges data as it arrives, so a slow receiver would make
the proxy hold all of it. Here each stream's window is small, and reopens only once its data has
moved on. The connection's reopens at once, so that a stream that nobody reads holds up no other.

mitmproxy also takes a graceful GOAWAY for the end of every stream. Here those that have begun go
on, and the client is told which it may send again.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import h2.events
from h2.config import H2Configuration
from h2.connection import ConnectionState, H2Connection
from h2.errors import ErrorCodes
from hpack import Decoder, HeaderTuple
from mitmproxy import http
from mitmproxy.connection import Client
from mitmproxy.options import Options
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http as layers
from mitmproxy.proxy.layers.http._http_h2 import BufferedH2Connection, SendH2Data

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.http.events import (
    HTTP_2,
    Broken,
    Cause,
    Data,
    End,
    Event,
    OutboundRequest,
    Rejected,
    Request,
    Response,
)
from tightbox.proxy.http.framing import TOKEN, framing_of
from tightbox.proxy.http_types import Headers, RequestHead

_KIB, _MIB = 1024, 1024 * 1024
_CONNECTION_WINDOW, _FIRST_WINDOW = 32 * _MIB, 256 * _KIB
# A server may be far away, so the window of a response that is being read grows.
_LARGEST_WINDOW, _GROWTH_OF_ALL_WINDOWS = 2 * _MIB, 16 * _MIB
# More than a socket holds. curl 7 sleeps on a full socket, but spins on a closed window.
_WIDE_WINDOW = 16 * _MIB
_MAX_REQUEST_HEAD, _MAX_RESPONSE_HEAD = 64 * _KIB, 256 * _KIB
# All that a request line to an HTTP/1 server can carry.
_TARGET = re.compile(rb"\*|/[^\0-\x20\x7f]*")

_CAUSES = {
    layers.ErrorCode.CANCEL: Cause.CANCELLED,
    layers.ErrorCode.HTTP_1_1_REQUIRED: Cause.NEEDS_HTTP1,
}
_ERROR_CODES = {
    Cause.CANCELLED: ErrorCodes.CANCEL,
    Cause.NEEDS_HTTP1: ErrorCodes.HTTP_1_1_REQUIRED,
    Cause.NOT_PROCESSED: ErrorCodes.REFUSED_STREAM,
}

# All that the layers read. No option of mitmproxy's can be set from outside.
_OPTIONS = Options()
_OPTIONS.add_option("validate_inbound_headers", bool, True, "")
_OPTIONS.add_option("normalize_outbound_headers", bool, True, "")
_OPTIONS.add_option("http2_ping_keepalive", int, 0, "")


@dataclass
class _GoingAway(h2.events.Event):
    last_stream_id: int


class _Report(commands.Command):
    """An event for which mitmproxy has none."""

    def __init__(self, event: Event) -> None:
        self.event = event


class _TrimmingDecoder(Decoder):
    """h2 ends the connection for a space around a value, which curl and nginx let pass."""

    def decode(self, data: bytes, raw: bool = False) -> list[HeaderTuple]:
        fields = super().decode(data, raw)
        return [type(each)(each[0], each[1].strip(b" \t")) for each in fields]


class _MeteredConnection(BufferedH2Connection):
    def __init__(self, config: H2Configuration, largest_head: int) -> None:
        super().__init__(config)
        self.decoder = _TrimmingDecoder(largest_head)
        self.local_settings.max_header_list_size = largest_head
        self.local_settings.initial_window_size = _FIRST_WINDOW
        if config.client_side:
            self.local_settings.enable_push = 0
        self.local_settings.acknowledge()
        self.is_leaving = False
        self.used_windows: set[int] = set()

    def _receive_frame(self, frame: Any) -> list[h2.events.Event]:
        # h2 writes each payload out in hex, for a log that is off.
        frame._body_repr = str
        return super()._receive_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        # h2 would close at once, though the streams that have begun go on.
        if frame.error_code != ErrorCodes.NO_ERROR:
            return super()._receive_goaway_frame(frame)
        self.is_leaving = True
        return [], [_GoingAway(frame.last_stream_id)]

    def _receive_headers_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        received = super()._receive_headers_frame(frame)
        if stream := self.streams.get(frame.stream_id):
            # Lengths are checked for each stream by itself. For one wrong length h2 would end them
            # all. It takes that of a 304 for a body's, and overlooks a body that a head ends.
            stream._expected_content_length = None
        return received

    def initiate_connection(self) -> None:
        H2Connection.initiate_connection(self)
        self.reopen_connection_window()

    def acknowledge_received_data(self, acknowledged_size: int, stream_id: int) -> None:
        self.used_windows.add(stream_id)

    def reopen_connection_window(self) -> None:
        used = _CONNECTION_WINDOW - self.inbound_flow_control_window
        if used > _CONNECTION_WINDOW // 2 and self.state_machine.state != ConnectionState.CLOSED:
            self.increment_flow_control_window(used)

    def send_data(
        self, stream_id: int, data: Any, end_stream: bool = False, pad_length: Any = None
    ) -> None:
        is_one_frame = len(data) <= self.max_outbound_frame_size
        if is_one_frame and self.local_flow_control_window(stream_id) < 0:
            # A change of settings can overdraw a window, and mitmproxy would send all the same.
            self.stream_buffers[stream_id].append(SendH2Data(data, end_stream))
        else:
            super().send_data(stream_id, data, end_stream)


class _ServerLayer(layers.Http2Server):
    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        if isinstance(event, _GoingAway):
            return False
        return (yield from super().handle_h2_event(event))

    def protocol_error(
        self, message: str, error_code: int = ErrorCodes.PROTOCOL_ERROR
    ) -> CommandGenerator[None]:
        yield _Report(Rejected(Reason.BAD_REQUEST, message.encode(), "not well-formed HTTP/2"))
        yield from super().protocol_error("refused", error_code)


class _ClientLayer(layers.Http2Client):
    def handle_h2_event(self, event: h2.events.Event) -> CommandGenerator[bool]:
        match event:
            case _GoingAway():
                refused = [each for each in self.streams if each > event.last_stream_id]
            case h2.events.StreamReset(error_code=ErrorCodes.REFUSED_STREAM):
                refused = [event.stream_id]
            case h2.events.TrailersReceived() if event.stream_id not in self.streams:
                return False
            case _:
                return (yield from super().handle_h2_event(event))
        for stream_id in refused:
            if self.streams.pop(stream_id, None):
                yield _Report(Broken(self.their_stream_id[stream_id], Cause.NOT_PROCESSED))
        return False


def _new_context() -> Context:
    return Context(Client(peername=("", 0), sockname=("", 0)), _OPTIONS)


def _with_data_joined(received: list[Event]) -> list[Event]:
    """A stream's adjacent frames as one piece, since each scan has a cost."""
    joined: list[Event] = []
    for stream_id, run in groupby(received, lambda each: isinstance(each, Data) and each.stream_id):
        if stream_id:
            joined.append(Data(stream_id, b"".join(cast(Data, each).data for each in run)))
        else:
            joined += run
    return joined


def _has_sound_names(headers: Headers) -> bool:
    return all(TOKEN.fullmatch(name) for name, _ in headers)


def _may_be_trailer(name: bytes) -> bool:
    """A server that merges trailers into the head must find no other length or host there."""
    return bool(TOKEN.fullmatch(name)) and name not in (b"content-length", b"host")


class _Http2[Layer: (_ServerLayer, _ClientLayer)]:
    """What the two sides share. A `wire_id` is a stream's number on this connection."""

    def __init__(self, layer: Layer, largest_head: int) -> None:
        self.is_closed = False
        self._layer: Layer = layer
        self._h2 = layer.h2_conn = _MeteredConnection(layer.h2_conf, largest_head)
        self._output: list[bytes] = []
        self._events: list[Event] = []
        self._trailers: dict[int, Headers] = {}
        self._handle(events.Start())

    @property
    def awaits_window(self) -> bool:
        return bool(self._h2.stream_buffers)

    def take_output(self) -> bytes:
        data = b"".join([*self._output, self._h2.data_to_send()])
        self._output.clear()
        return data

    def receive(self, data: bytes) -> list[Event]:
        self._handle(events.DataReceived(self._layer.conn, data))
        self._h2.reopen_connection_window()
        received, self._events = self._events, []
        return _with_data_joined(received) if len(received) > 1 else received

    def receive_end(self, *, is_broken: bool) -> list[Event]:
        self._handle(events.ConnectionClosed(self._layer.conn))
        received, self._events = self._events, []
        return received

    def _handle(self, event: events.Event) -> None:
        if not self.is_closed:
            self._obey(self._layer.handle_event(event))

    def _obey(self, given: CommandGenerator[None]) -> None:
        # In full and its frames first, since an event may call for more of them.
        orders = list(given)
        self._output += (each.data for each in orders if isinstance(each, commands.SendData))
        # Its `Log` commands quote what a peer sent. What matters is recorded where it happens.
        for command in orders:
            match command:
                case layers.ReceiveHttp():
                    self._translate(command.event)
                case _Report():
                    self._events.append(command.event)
                case commands.CloseConnection():
                    self.is_closed = True

    def _translate(self, event: layers.HttpEvent) -> None:
        stream_id = event.stream_id
        match event:
            case layers.RequestData() | layers.ResponseData():
                self._events.append(Data(stream_id, event.data))
            case layers.RequestTrailers() | layers.ResponseTrailers():
                self._trailers[stream_id] = event.trailers.fields
            case layers.RequestEndOfMessage() | layers.ResponseEndOfMessage():
                self._events.append(End(stream_id, self._trailers.pop(stream_id, ())))
            case layers.RequestProtocolError() | layers.ResponseProtocolError():
                self._events.append(Broken(stream_id, _CAUSES.get(event.code, Cause.FAILED)))

    def _unsent(self, wire_id: int) -> int:
        return sum(len(frame.data) for frame in self._h2.stream_buffers.get(wire_id, ()))

    def _reset(self, wire_id: int, code: ErrorCodes) -> None:
        if not self._layer.is_closed(wire_id):
            self._h2.reset_stream(wire_id, code)
        self._h2.stream_trailers.pop(wire_id, None)
        self._layer.streams.pop(wire_id, None)

    def _half_used_windows(self, size_of: Callable[[int], int]) -> list[int]:
        h2, is_closed = self._h2, self._layer.is_closed
        h2.used_windows = {
            each
            for each in h2.used_windows
            if not is_closed(each) and h2.remote_flow_control_window(each) <= size_of(each) // 2
        }
        return list(h2.used_windows)

    def _reopen(self, wire_id: int, size: int) -> None:
        h2 = self._h2
        h2.increment_flow_control_window(size - h2.remote_flow_control_window(wire_id), wire_id)


@dataclass(slots=True)
class _Upload:
    """A request that has not ended."""

    still_due: int | None
    is_turned_down: bool = False
    is_answered: bool = False


class SandboxHttp2(_Http2[_ServerLayer]):
    is_mid_head = is_mid_unframed_body = has_next = owes_a_response = can_take_final_reply = False
    carries_frames = True

    def __init__(self) -> None:
        super().__init__(_ServerLayer(_new_context()), _MAX_REQUEST_HEAD)
        self._uploads: dict[int, _Upload] = {}

    def take_unread(self) -> bytes:
        return b""

    def unsent(self, stream_id: int) -> int:
        """Bytes of a stream that wait for the peer's window."""
        return self._unsent(stream_id)

    def all_unsent(self) -> int:
        return sum(map(self._unsent, self._h2.stream_buffers))

    def reopen_windows(self, is_backed_up: Callable[[int], bool], *, is_wide: bool) -> None:
        size = _WIDE_WINDOW if is_wide else _FIRST_WINDOW
        for stream_id in self._half_used_windows(lambda _: size):
            if not is_backed_up(stream_id):
                self._reopen(stream_id, size)

    def send_continue(self, stream_id: int) -> None:
        self.send_head(Response(stream_id, 100, ()))

    def send_head(self, response: Response) -> None:
        stream_id, status = response.stream_id, response.status
        if upload := self._uploads.get(stream_id):
            upload.is_turned_down = status >= 300
        # By the version it knows to drop the fields that HTTP/2 does not allow.
        version, fields = response.version.encode(), http.Headers(response.headers)
        message = http.Response(version, status, b"", fields, None, None, 0, None)
        self._handle(layers.ResponseHeaders(stream_id, message, response.is_whole))

    def send_data(self, stream_id: int, data: bytes) -> None:
        self._handle(layers.ResponseData(stream_id, data))

    def send_end(self, stream_id: int, trailers: Headers = ()) -> None:
        if trailers:
            self._handle(layers.ResponseTrailers(stream_id, http.Headers(trailers)))
        self._handle(layers.ResponseEndOfMessage(stream_id))
        if upload := self._uploads.get(stream_id):
            upload.is_answered = True
        else:
            self._layer.streams.pop(stream_id, None)

    def cut(self, stream_id: int, cause: Cause) -> None:
        self._uploads.pop(stream_id, None)
        self._reset(stream_id, _ERROR_CODES.get(cause, ErrorCodes.INTERNAL_ERROR))

    def _translate(self, event: layers.HttpEvent) -> None:
        stream_id = event.stream_id
        if isinstance(event, layers.RequestHeaders):
            if not self.is_closed:
                self._begin(event)
            return
        if isinstance(event, layers.RequestProtocolError):
            self._uploads.pop(stream_id, None)
        elif not (upload := self._uploads.get(stream_id)):
            return
        elif isinstance(event, layers.RequestData) and upload.still_due is not None:
            upload.still_due -= len(event.data)
            if upload.still_due < 0 and not upload.is_answered:
                self._reject_length()
                return
        elif isinstance(event, layers.RequestEndOfMessage):
            # After an early answer curl ends its upload short, even at the head of an error.
            if upload.is_answered:
                self._layer.streams.pop(stream_id, None)
            elif upload.still_due and upload.is_turned_down:
                self._trailers.pop(stream_id, None)
                self.cut(stream_id, Cause.CANCELLED)
                self._events.append(Broken(stream_id, Cause.CANCELLED))
                return
            elif upload.still_due:
                self._reject_length()
                return
            del self._uploads[stream_id]
        super()._translate(event)

    def _begin(self, event: layers.RequestHeaders) -> None:
        request, fields = event.request.data, event.request.headers.fields
        framing = framing_of(fields, HTTP_2, is_request=True)
        is_sound = TOKEN.fullmatch(request.method) and _TARGET.fullmatch(request.path)
        length = 0 if event.end_stream else framing.length
        head = RequestHead(
            request.method.decode("latin-1"),
            request.path.decode("latin-1"),
            request.authority,
            fields,
            has_body=length != 0,
            well_framed=bool(is_sound) and framing.is_sound and _has_sound_names(fields),
        )
        self._uploads[event.stream_id] = _Upload(framing.length)
        self._events.append(Request(event.stream_id, head, HTTP_2, length))

    def _reject_length(self) -> None:
        self._obey(self._layer.protocol_error("a body does not have its stated length"))
        # mitmproxy has read ahead, and forgotten the streams that it saw end.
        self._events += map(Broken, self._uploads)
        self._uploads.clear()


class UpstreamHttp2(_Http2[_ClientLayer]):
    def __init__(self, *, is_secure: bool) -> None:
        super().__init__(_ClientLayer(_new_context()), _MAX_RESPONSE_HEAD)
        self._scheme = b"https" if is_secure else b"http"
        self._wire_ids = self._layer.our_stream_id
        self._grown_windows: dict[int, int] = {}

    @property
    def awaits_settings(self) -> bool:
        """Whether the server is still to say how many streams it takes."""
        return self._layer.provisional_max_concurrency is not None and not self.is_closed

    @property
    def has_room(self) -> bool:
        most = self._layer.provisional_max_concurrency
        most = most or self._h2.remote_settings.max_concurrent_streams
        return len(self._wire_ids) < most and not (self.is_closed or self._h2.is_leaving)

    def unsent(self, stream_id: int) -> int:
        """Bytes of a stream that wait for the peer's window."""
        return self._unsent(self._wire_ids.get(stream_id, 0))

    def reopen_windows(self, is_backed_up: Callable[[int], bool], *, may_grow: bool) -> None:
        grown = self._grown_windows
        for wire_id in self._half_used_windows(lambda each: grown.get(each, _FIRST_WINDOW)):
            if not is_backed_up(self._layer.their_stream_id[wire_id]):
                size = grown.get(wire_id, _FIRST_WINDOW)
                fits = sum(grown.values()) + 2 * size <= _GROWTH_OF_ALL_WINDOWS
                if may_grow and fits and size < _LARGEST_WINDOW:
                    size = grown[wire_id] = 2 * size
                self._reopen(wire_id, size)

    def receive(self, data: bytes) -> list[Event]:
        received = super().receive(data)
        self._close_if_left()
        return received

    def send_head(self, head: OutboundRequest) -> None:
        message = http.Request(
            host="",
            port=0,
            method=head.method.encode("latin-1"),
            scheme=self._scheme,
            authority=head.authority,
            path=head.target.encode("latin-1"),
            http_version=head.version.encode(),
            headers=http.Headers(head.headers),
            content=None,
            trailers=None,
            timestamp_start=0,
            timestamp_end=None,
        )
        self._handle(layers.RequestHeaders(head.stream_id, message, head.is_whole))

    def send_data(self, stream_id: int, data: bytes) -> None:
        self._handle(layers.RequestData(stream_id, data))

    def send_end(self, stream_id: int, trailers: Headers = ()) -> None:
        if kept := [each for each in trailers if _may_be_trailer(each[0])]:
            self._handle(layers.RequestTrailers(stream_id, http.Headers(kept)))
        self._handle(layers.RequestEndOfMessage(stream_id))

    def release(self, stream_id: int) -> None:
        """The stream is done with it. A request that is still under way is cancelled."""
        if wire_id := self._wire_ids.pop(stream_id, None):
            self._reset(wire_id, ErrorCodes.CANCEL)
            del self._layer.their_stream_id[wire_id]
            self._grown_windows.pop(wire_id, None)
        self._close_if_left()

    def _close_if_left(self) -> None:
        self.is_closed |= self._h2.is_leaving and not self._wire_ids

    def _translate(self, event: layers.HttpEvent) -> None:
        if not isinstance(event, layers.ResponseHeaders):
            super()._translate(event)
            return
        status, fields = event.response.status_code, event.response.headers.fields
        framing = framing_of(fields, HTTP_2, is_request=False)
        if framing.is_sound and _has_sound_names(fields) and 200 <= status <= 999:
            response = Response(event.stream_id, status, fields, HTTP_2, length=framing.length)
            response.is_whole = event.end_stream
            self._events.append(response)
        else:
            self._events.append(Broken(event.stream_id, Cause.MALFORMED))
