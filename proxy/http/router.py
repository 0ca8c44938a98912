"""Routes HTTP events between the sandbox's endpoint, its streams and their upstreams."""

from copy import copy
from typing import cast

from mitmproxy.connection import Connection, ConnectionState, Server
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator, Layer
from mitmproxy.proxy.layers.http import (
    GetHttpConnection,
    GetHttpConnectionCompleted,
    HttpLayer,
    HTTPMode,
    RegisterHttpConnection,
)

from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.exchange import RequestPermit
from tightbox.proxy.http.http1 import SandboxHttp1, UpstreamHttp1
from tightbox.proxy.http.http2 import SandboxHttp2, UpstreamHttp2
from tightbox.proxy.http.stream import ExchangeStream, GetPermitted


class Dial(commands.OpenConnection):
    def __init__(self, server: Server, permit: RequestPermit) -> None:
        super().__init__(server)
        self.permit = permit


class _UpstreamHttp(Layer):
    """Opens a connection, then speaks whichever HTTP version it agreed on."""

    peer: Layer | None = None
    permit: RequestPermit

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if self.peer is not None:
            yield from self.peer.handle_event(event)
        elif isinstance(event, events.Start):
            server = self.context.server
            problem = yield Dial(server, self.permit)
            del self.permit
            if not problem:
                self.peer = (UpstreamHttp2 if server.alpn == b"h2" else UpstreamHttp1)(self.context)
                yield from self.peer.handle_event(event)
            yield RegisterHttpConnection(server, problem)


class Router(HttpLayer):
    def __init__(self, context: Context, connection: ClientConnection) -> None:
        super().__init__(context, HTTPMode.transparent)
        self._connection = connection
        self._multiplexed = context.client.alpn == b"h2"
        endpoint_class = SandboxHttp2 if self._multiplexed else SandboxHttp1
        self.endpoint = endpoint_class(context.fork(), connection)
        self.connections[context.client] = self.endpoint

    @property
    def owes_a_response(self) -> bool:
        endpoint = self.endpoint
        return isinstance(endpoint, SandboxHttp1) and endpoint.state == endpoint.wait

    @property
    def carries_frames(self) -> bool:
        endpoint = self.endpoint
        return not isinstance(endpoint, SandboxHttp1) or endpoint.state == endpoint.passthrough

    def take_unread(self) -> bytes:
        return self.endpoint.take_unread() if isinstance(self.endpoint, SandboxHttp1) else b""

    @property
    def can_take_final_reply(self) -> bool:
        return isinstance(self.endpoint, SandboxHttp1) and self.endpoint.response is None

    @property
    def is_mid_unframed_body(self) -> bool:
        return isinstance(self.endpoint, SandboxHttp1) and self.endpoint.is_mid_unframed_body

    @property
    def exchange_streams(self) -> dict[int, ExchangeStream]:
        return cast(dict[int, ExchangeStream], self.streams)

    def peer_of(self, server: Connection | None) -> Layer | None:
        upstream = self.connections.get(server) if server else None
        return upstream.peer if isinstance(upstream, _UpstreamHttp) else None

    def make_stream(self, stream_id: int) -> CommandGenerator[None]:
        self._forget_closed_upstreams()
        endpoint = self.endpoint
        trailers = endpoint.dropped_trailers if isinstance(endpoint, SandboxHttp1) else bytes
        stream = ExchangeStream(_branch(self.context), stream_id, self._connection, trailers)
        self.exchange_streams[stream_id] = stream
        yield from ()

    def get_connection(
        self, event: GetHttpConnection, *, reuse: bool = True
    ) -> CommandGenerator[None]:
        for server in self._upstreams() if reuse else ():
            # Besides the connection's own host, mocks may forward some paths to local servers.
            if server.address != event.address:
                continue
            if server in self.waiting_for_establishment:
                self.waiting_for_establishment[server].append(event)
                return
            if isinstance(peer := self.peer_of(server), UpstreamHttp2) and not peer.takes_requests:
                continue
            if server.connected and (server.alpn == b"h2" or not self._multiplexed):
                completed = GetHttpConnectionCompleted(event, (server, None))
                yield from self.event_to_child(self.command_sources.pop(event), completed)
                return
        context = self.context.fork()
        context.server = Server(address=event.address)
        upstream = self.connections[context.server] = _UpstreamHttp(context)
        upstream.permit = cast(GetPermitted, event).permit
        self.waiting_for_establishment[context.server].append(event)
        yield from self.event_to_child(upstream, events.Start())

    def _upstreams(self) -> list[Server]:
        return [each for each in self.connections if isinstance(each, Server)]

    def _forget_closed_upstreams(self) -> None:
        in_use = {stream.server for stream in self.exchange_streams.values()}
        for server in self._upstreams():
            is_waiting = server in self.waiting_for_establishment
            if server.state is ConnectionState.CLOSED and not is_waiting and server not in in_use:
                del self.connections[server]


def _branch(context: Context) -> Context:
    """`fork` would also make a server, with a random id, only to discard it."""
    branch = copy(context)
    branch.layers = []
    return branch
