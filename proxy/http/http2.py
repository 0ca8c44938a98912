"""mitmproxy's HTTP/2 endpoints, with flow control that follows the far side.

mitmproxy offers a 2 GiB window and acknowledges data as it arrives, so a slow receiver would make
the proxy hold all of it. Here the windows are small, and reopen only once the data has moved on.

It also takes a graceful GOAWAY for the end of every stream. Here those that have begun go on, and
the client is told which it may send again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from h2.config import H2Configuration
from h2.connection import ConnectionState, H2Connection
from h2.errors import ErrorCodes
from h2.events import Event, StreamReset
from h2.exceptions import InvalidBodyLengthError
from hpack import Decoder, HeaderTuple
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp
from mitmproxy.proxy.layers.http._events import (
    ErrorCode,
    RequestData,
    RequestHeaders,
    RequestProtocolError,
    ResponseEndOfMessage,
    ResponseProtocolError,
)
from mitmproxy.proxy.layers.http._http2 import Http2Client, Http2Server
from mitmproxy.proxy.layers.http._http_h2 import BufferedH2Connection

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.gate.connection import ClientConnection

# For a stream, and for the connection. The sandbox is near, so little need be on its way, and its
# connection has room for all of its 100 streams: those that are held back must not stall the rest.
_SANDBOX_WINDOWS = 256 * 1024, 32 * 1024 * 1024
_UPSTREAM_WINDOWS = 2 * 1024 * 1024, 16 * 1024 * 1024
_MAX_REQUEST_HEAD, _MAX_RESPONSE_HEAD = 64 * 1024, 256 * 1024


class NotProcessed(ResponseProtocolError):
    """The server did nothing with a request, so the client may send it again."""

    def __init__(self, stream_id: int) -> None:
        super().__init__(stream_id, "not processed", ErrorCode.KILL)


@dataclass
class _GoingAway(Event):
    last_stream_id: int


class _TrimmingDecoder(Decoder):
    """h2 ends the connection for a space around a value, which curl and nginx let pass."""

    def decode(self, data: bytes, raw: bool = False) -> list[HeaderTuple]:
        fields = super().decode(data, raw)
        return [type(each)(each[0], each[1].strip(b" \t")) for each in fields]


class MeteredConnection(BufferedH2Connection):
    def __init__(
        self, config: H2Configuration, largest_head: int, windows: tuple[int, int]
    ) -> None:
        super().__init__(config)
        self.decoder = _TrimmingDecoder(largest_head)
        self.local_settings.max_header_list_size = largest_head
        self.local_settings.initial_window_size, self._window = windows
        self.local_settings.acknowledge()
        self._unacknowledged: Counter[int] = Counter()
        self.is_leaving = False

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[Event]]:
        # h2 would close at once, though the streams that have begun go on.
        if frame.error_code != ErrorCodes.NO_ERROR:
            return super()._receive_goaway_frame(frame)
        self.is_leaving = True
        return [], [_GoingAway(frame.last_stream_id)]

    def _receive_headers_frame(self, frame: Any) -> tuple[list[Any], list[Event]]:
        received = super()._receive_headers_frame(frame)
        if self.config.client_side and (stream := self.streams.get(frame.stream_id)):
            # Each exchange checks its own response. For one wrong length h2 would end them all,
            # and it takes the length in a 304 for that of a body.
            stream._expected_content_length = None
        return received

    def initiate_connection(self) -> None:
        H2Connection.initiate_connection(self)
        self.increment_flow_control_window(self._window - self.inbound_flow_control_window)

    def acknowledge_received_data(self, acknowledged_size: int, stream_id: int) -> None:
        self._unacknowledged[stream_id] += acknowledged_size

    def reopen_windows(self, is_backed_up: Callable[[int], bool]) -> bytes:
        """Acknowledge the data of each stream that can take more. Returns the frames to send."""
        if not self._unacknowledged or self.state_machine.state is ConnectionState.CLOSED:
            return b""
        for stream_id in [each for each in self._unacknowledged if not is_backed_up(each)]:
            super().acknowledge_received_data(self._unacknowledged.pop(stream_id), stream_id)
        return self.data_to_send()

    def unsent(self, stream_id: int | None) -> int:
        """Bytes of a stream that wait for the peer's window."""
        waiting = self.stream_buffers.get(stream_id, ()) if stream_id else ()
        return sum(len(frame.data) for frame in waiting)

    def all_unsent(self) -> int:
        return sum(map(self.unsent, self.stream_buffers))


class SandboxHttp2(Http2Server):
    h2_conn: MeteredConnection

    def __init__(self, context: Context, connection: ClientConnection) -> None:
        super().__init__(context)
        self.h2_conn = MeteredConnection(self.h2_conf, _MAX_REQUEST_HEAD, _SANDBOX_WINDOWS)
        self._connection = connection

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, NotProcessed) and not self.is_closed(event.stream_id):
            self.h2_conn.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            yield commands.SendData(self.conn, self.h2_conn.data_to_send())
            return
        if isinstance(event, ResponseEndOfMessage) and not self.is_closed(event.stream_id):
            # After an early answer curl ends its upload short. The rest goes to no server.
            self.h2_conn.streams[event.stream_id]._expected_content_length = None
        yield from super()._handle_event(event)

    def handle_h2_event(self, event: Event) -> CommandGenerator[bool]:
        if isinstance(event, _GoingAway):
            return False
        if self._gave_up_an_upload(event):
            yield from self.close_connection("the upload was given up")
            return True
        return (yield from super().handle_h2_event(event))

    def _gave_up_an_upload(self, event: object) -> bool:
        """As curl does at the head of an error. The server still reads, so the length must hold."""
        return (
            isinstance(event, InvalidBodyLengthError)
            and event.actual_length < event.expected_length
            and any((each.status or 0) >= 300 for each in self._connection.open_exchanges)
        )

    def protocol_error(
        self, message: str, error_code: int = ErrorCodes.PROTOCOL_ERROR
    ) -> CommandGenerator[None]:
        self._connection.refuse(Reason.BAD_REQUEST, message.encode(), "not well-formed HTTP/2")
        yield from super().protocol_error("refused", error_code)


class UpstreamHttp2(Http2Client):
    h2_conn: MeteredConnection

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.h2_conn = MeteredConnection(self.h2_conf, _MAX_RESPONSE_HEAD, _UPSTREAM_WINDOWS)
        self.h2_conn.local_settings.enable_push = 0
        self.h2_conn.local_settings.acknowledge()
        self._depth = 0
        self._refused: list[int] = []

    @property
    def takes_requests(self) -> bool:
        is_closed = self.h2_conn.state_machine.state is ConnectionState.CLOSED
        return not (is_closed or self.h2_conn.is_leaving)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        self._depth += 1
        if isinstance(event, HttpEvent) and event.stream_id not in self.our_stream_id:
            yield from self._begin_or_queue(event)
        else:
            yield from super()._handle_event(event)
        self._depth -= 1
        # Streams call back into this. Only the outermost call has handed on all that was read.
        if not (self._depth or self.takes_requests):
            yield from self._wind_down()

    def _begin_or_queue(self, event: HttpEvent) -> CommandGenerator[None]:
        if isinstance(event, RequestProtocolError):
            self.stream_queue.pop(event.stream_id, None)
        elif event.stream_id in self.stream_queue:
            # mitmproxy would let this overtake its own head if a stream had come free.
            self.stream_queue[event.stream_id].append(event)
        elif isinstance(event, RequestHeaders) and self.takes_requests:
            yield from super()._handle_event(event)
        elif isinstance(event, RequestHeaders):
            self._refused.append(event.stream_id)

    def _stop_taking_requests(self) -> None:
        self.h2_conn.is_leaving = True
        self._refused += self.stream_queue
        self.stream_queue.clear()

    def _wind_down(self) -> CommandGenerator[None]:
        self._stop_taking_requests()
        while self._refused:
            yield ReceiveHttp(NotProcessed(self._refused.pop(0)))
        if self.conn.connected and all(map(self.is_closed, self.streams)):
            self.streams.clear()
            yield from self.close_connection("the server went away")

    def handle_h2_event(self, event: Event) -> CommandGenerator[bool]:
        if isinstance(event, _GoingAway):
            refused = [each for each in self.streams if each > event.last_stream_id]
        elif isinstance(event, StreamReset) and event.error_code == ErrorCodes.REFUSED_STREAM:
            refused = [event.stream_id]
        else:
            return (yield from super().handle_h2_event(event))
        for stream_id in refused:
            if self.streams.pop(stream_id, None):
                self.h2_conn.stream_buffers.pop(stream_id, None)
                yield ReceiveHttp(NotProcessed(stream_id))
        return False

    def close_connection(self, msg: str) -> CommandGenerator[None]:
        self._stop_taking_requests()
        yield from super().close_connection(msg)

    def unsent(self, sandbox_stream_id: int) -> int:
        # A stream also waits here when the server has as many open as it allows.
        queued = self.stream_queue.get(sandbox_stream_id, ())
        waiting = sum(len(event.data) for event in queued if isinstance(event, RequestData))
        return waiting + self.h2_conn.unsent(self.our_stream_id.get(sandbox_stream_id))
