"""Backpressure: a side is read, or its HTTP/2 window reopened, only as the other side takes."""

from collections.abc import Iterable, Mapping

from mitmproxy.connection import Connection

from tightbox.proxy.http.http2 import SandboxHttp2, UpstreamHttp2
from tightbox.proxy.http.router import Router
from tightbox.proxy.http.transport import Transport

_HIGH_WATER = 512 * 1024


class Backpressure:
    def __init__(
        self, router: Router, transports: Mapping[Connection, Transport], sandbox: Transport
    ) -> None:
        self._router = router
        self._transports = transports
        self._sandbox = sandbox

    def regulate(self) -> None:
        """An HTTP/2 side is always read: its own backlog drains only on frames from its peer."""
        endpoint, streams = self._router.endpoint, self._router.exchange_streams
        if isinstance(endpoint, SandboxHttp2):
            self._sandbox.write(endpoint.h2_conn.reopen_windows(self._request_is_backed_up))
            self._sandbox.read(True)
        else:
            # A client that does not read the proxy's own replies gets no more of them.
            is_forwarding = any(stream.server for stream in streams.values())
            is_not_reading = self._sandbox.congested and not is_forwarding
            must_wait = is_not_reading or any(map(self._request_is_backed_up, streams))
            self._sandbox.read(not must_wait)
        blocked = {each.server for key, each in streams.items() if self._response_is_backed_up(key)}
        for server, transport in self._transports.items():
            if isinstance(peer := self._router.peer_of(server), UpstreamHttp2):
                transport.write(self._reopen_upstream_windows(peer))
                transport.read(True)
            elif transport is not self._sandbox:
                transport.read(server not in blocked)

    def buffered(self) -> int:
        total = sum(transport.unsent for transport in self._transports.values())
        for key, stream in self._router.exchange_streams.items():
            peer = self._router.peer_of(stream.server)
            total += stream.kept + (peer.unsent(key) if isinstance(peer, UpstreamHttp2) else 0)
        endpoint = self._router.endpoint
        return total + (endpoint.h2_conn.all_unsent() if isinstance(endpoint, SandboxHttp2) else 0)

    def first_with_room(self, stream_ids: Iterable[int]) -> int | None:
        """The oldest, so that one reply ends before the next is made."""
        return next(
            (key for key in sorted(stream_ids) if not self._response_is_backed_up(key)), None
        )

    def _reopen_upstream_windows(self, peer: UpstreamHttp2) -> bytes:
        theirs = peer.their_stream_id
        return peer.h2_conn.reopen_windows(lambda ours: self._response_is_backed_up(theirs[ours]))

    def _request_is_backed_up(self, stream_id: int) -> bool:
        if not (stream := self._router.exchange_streams.get(stream_id)):
            return False
        if stream.server is None:
            return stream.is_waiting_for_upstream
        transport, peer = self._transports.get(stream.server), self._router.peer_of(stream.server)
        awaits_window = isinstance(peer, UpstreamHttp2) and peer.unsent(stream_id) > _HIGH_WATER
        return transport is not None and (transport.congested or awaits_window)

    def _response_is_backed_up(self, stream_id: int) -> bool:
        endpoint = self._router.endpoint
        unsent = endpoint.h2_conn.unsent(stream_id) if isinstance(endpoint, SandboxHttp2) else 0
        return self._sandbox.congested or unsent > _HIGH_WATER
