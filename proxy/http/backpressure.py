"""A side is read, or its HTTP/2 window reopened, only as the other side takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightbox.proxy.capacity import Buffers, Usage, Wake
from tightbox.proxy.http.http1 import SandboxHttp1
from tightbox.proxy.http.http2 import SandboxHttp2, UpstreamHttp2
from tightbox.proxy.http.pool import Server
from tightbox.proxy.http.stream import Stream
from tightbox.proxy.http.transport import Transport

_HIGH_WATER, _HIGH_WATER_IF_CROWDED = 512 * 1024, 32 * 1024


@dataclass(slots=True)
class Backpressure:
    _sandbox: SandboxHttp1 | SandboxHttp2
    _transport: Transport
    """The sandbox's."""
    _streams: Mapping[int, Stream]
    _servers: Mapping[Transport, Server]
    _buffers: Buffers
    _wake: Wake
    _destination: tuple[str, int]
    held_back: set[int] = field(default_factory=set)
    """The streams whose bodies wait for their turn in the trial's memory."""

    def is_needed(self) -> bool:
        """It is not for a small HTTP/1 request with no body, whose peers both keep up.

        There is one such at most on a connection, so the bound on sockets bounds their memory.
        """
        if isinstance(self._sandbox, SandboxHttp2) or self._buffers.counts(self._wake):
            return True
        for transport in (self._transport, *self._servers):
            if transport.congested or not transport.is_reading:
                return True
        return not all(each.is_slight for each in self._streams.values())

    def regulate(self) -> None:
        """An HTTP/2 side is read while it has a backlog, which drains only on its peer's frames."""
        sandbox, transport = self._sandbox, self._transport
        if isinstance(sandbox, SandboxHttp2):
            sandbox.reopen_windows(self._request_is_backed_up, is_wide=self._may_widen())
            transport.read(not self.held_back or self._has_more_to_do(sandbox))
        else:
            # A client that does not read the proxy's own replies gets no more of them.
            must_wait = transport.congested
            for key, stream in self._streams.items():
                must_wait = (must_wait and not stream.server) or self._request_is_backed_up(key)
            transport.read(not must_wait)
        for server in self._servers.values():
            endpoint, keys = server.endpoint, server.stream_ids
            may_stop = bool(keys) and (transport.congested or isinstance(sandbox, SandboxHttp2))
            if isinstance(endpoint, UpstreamHttp2):
                is_crowded = self._buffers.is_crowded
                endpoint.reopen_windows(self._response_is_backed_up, may_grow=not is_crowded)
                may_stop &= is_crowded and not endpoint.awaits_window
            server.transport.read(not (may_stop and all(map(self._response_is_backed_up, keys))))

    def usage(self) -> Usage:
        arriving, leaving, other = {}, 0, self._transport.unsent + self.awaiting_window
        for transport in self._servers:
            leaving += transport.unsent
        for key, stream in self._streams.items():
            other += stream.other_size
            if stream.is_arriving:
                arriving[key] = stream.body_size
            else:
                leaving += stream.body_size + _awaiting_server(stream)
        return Usage(arriving, leaving, other, self._destination)

    @property
    def awaiting_window(self) -> int:
        return self._sandbox.all_unsent() if isinstance(self._sandbox, SandboxHttp2) else 0

    def first_with_room(self) -> Stream | None:
        """The oldest that waits for it, so that one reply ends before the next is made."""
        streams = self._streams.values()
        for stream in streams:
            if not stream.on_room or self._response_is_backed_up(stream.id):
                continue
            is_tight = stream.makes_reply and self._buffers.is_crowded
            if not (is_tight and any(each.has_made_reply for each in streams)):
                return stream
        return None

    def _may_widen(self) -> bool:
        """For an upload that has its connection to itself, and is on its way to a server."""
        if len(self._streams) != 1:
            return False
        (stream,) = self._streams.values()
        is_going = stream.is_streaming and stream.server is not None
        return is_going and self._buffers.claim_wide_window(self._wake)

    def _has_more_to_do(self, sandbox: SandboxHttp2) -> bool:
        """Whether it must be read though bodies are held back, at the cost of a window for each."""
        if sandbox.awaits_window or self._buffers.is_in_the_way(self._wake):
            return True
        return any(
            each.is_streaming or self._buffers.has_turn(self._wake, key)
            for key, each in self._streams.items()
        )

    def _request_is_backed_up(self, stream_id: int) -> bool:
        if not (stream := self._streams.get(stream_id)):
            return False
        if stream.server is None:
            return stream.is_waiting or stream_id in self.held_back
        return stream.server.transport.congested or _awaiting_server(stream) > _HIGH_WATER

    def _response_is_backed_up(self, stream_id: int) -> bool:
        if self._transport.congested or not isinstance(self._sandbox, SandboxHttp2):
            return self._transport.congested
        most = _HIGH_WATER_IF_CROWDED if self._buffers.is_crowded else _HIGH_WATER
        return self._sandbox.unsent(stream_id) > most


def _awaiting_server(stream: Stream) -> int:
    """Bytes of a request that wait for the server's window."""
    if stream.server and isinstance(stream.server.endpoint, UpstreamHttp2):
        return stream.server.endpoint.unsent(stream.id)
    return 0
