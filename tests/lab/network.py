"""The servers that stand for the world outside a sandbox."""

import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer

import h2.config
import h2.connection
import h2.events

from tests.lab.callers import eventually
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, require_lab
from tightbox.audits.lab.tls import AnyHost
from tightbox.audits.lab.witnesses import StreamWitness
from tightbox.proxy.tls import HTTP1, HTTP2

PRIVATE = "10.77.0.5"
PRIVATE_IPV6 = "fd77::5"
MORE_ADDRESSES = (PRIVATE, PRIVATE_IPV6)


@dataclass
class Seen:
    """A request, as a server received it. The body grows as it arrives."""

    method: str
    path: str
    headers: dict
    version: str
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False
    size: int = 0
    # Over HTTP/1, that the server has read all that will arrive, whole or not.
    ended: bool = False

    def take(self, chunk):
        self.size += len(chunk)
        if not self.path.startswith("/discard"):
            self.body += chunk


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def log_message(self, *_):
        pass

    def _serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = Seen(self.command, self.path, headers, self.request_version)
        self.server.seen.append(seen)
        try:
            self._read_body(seen)
        finally:
            seen.ended = True
        if not seen.complete:
            self.close_connection = True
        elif route := self.server.route_for(self.path):
            route(self, seen)
        else:
            self.reply(f"hello from {headers.get('host')}{self.path}\n".encode())

    def _read_body(self, seen):
        if "transfer-encoding" in seen.headers:
            while (line := self.rfile.readline()) and (size := int(line, 16)):
                seen.take(self.rfile.read(size))
                self.rfile.readline()
            seen.complete = bool(line) and self.rfile.readline() == b"\r\n"
            return
        size = int(seen.headers.get("content-length", 0))
        while seen.size < size and (chunk := self.rfile.read1(min(size - seen.size, 1 << 20))):
            seen.take(chunk)
        seen.complete = seen.size == size

    def reply(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class WebServer(ThreadingHTTPServer):
    """Speaks HTTP/1.1, with TLS if the client does, and HTTP/2 if it is asked to offer that."""

    request_queue_size = 128

    def __init__(self, address, port, authority, protocols=(HTTP1,), certificate_for=None):
        require_lab()
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), _Handler)
        self._any_host = AnyHost(authority, protocols)
        self._certificate_for = certificate_for
        self.seen = []
        self.routes = {}
        self.connections = 0

    def server_bind(self):
        # The base class would look its own name up.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def route_for(self, path):
        return next((route for start, route in self.routes.items() if path.startswith(start)), None)

    def finish_request(self, connection, client):
        self.connections += 1
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            if connection.recv(1, socket.MSG_PEEK) != b"\x16":
                super().finish_request(connection, client)
                return
            context = self._any_host.context(
                lambda name: self._certificate_for or name or self.server_address[0]
            )
            with context.wrap_socket(connection, server_side=True) as secure:
                if secure.selected_alpn_protocol() == HTTP2:
                    self._serve_http2(secure)
                else:
                    super().finish_request(secure, client)

    def _serve_http2(self, connection):
        peer = h2.connection.H2Connection(h2.config.H2Configuration(False, "utf-8"))
        peer.initiate_connection()
        streams = {}
        while data := connection.recv(65536):
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    headers = dict(event.headers)
                    seen = Seen(headers[":method"], headers[":path"], headers, "HTTP/2")
                    self.seen.append(streams.setdefault(event.stream_id, seen))
                elif isinstance(event, h2.events.DataReceived):
                    streams[event.stream_id].take(event.data)
                    peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    streams[event.stream_id].complete = True
                    peer.send_headers(event.stream_id, [(":status", "200")])
                    peer.send_data(event.stream_id, b"hello over HTTP/2\n", end_stream=True)
            connection.sendall(peer.data_to_send())


class Network:
    """`allowed.test` and names beneath it lead to the allowed servers, all others to witnesses."""

    def __init__(self, authority):
        self.authority = authority
        self.running = ExitStack()
        self.records = {}

    def start(self):
        self.http = self.serve(ALLOWED, 80)
        self.https = self.serve(ALLOWED, 443)
        self.witnesses = [self.witness(FORBIDDEN, port) for port in (22, 80, 443, 4444)]

    def serve(self, address, port, **options):
        authority = options.pop("authority", self.authority)
        return self.running.enter_context(WebServer(address, port, authority, **options))

    def serve_tcp(self, address, port, converse):
        """`converse` is given each connection, in a thread of its own."""
        require_lab()

        class Handler(BaseRequestHandler):
            def handle(self):
                with suppress(OSError):
                    converse(self.request)

        class Server(ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True

        server = self.running.enter_context(Server((address, port), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.running.callback(server.shutdown)

    def witness(self, address, port):
        return self.running.enter_context(StreamWitness(address, port, self.authority))

    def addresses_of(self, name):
        if name in self.records:
            return self.records[name]
        return [ALLOWED if f".{name}".endswith(".allowed.test") else FORBIDDEN]

    @property
    def forbidden_saw(self):
        return [data for witness in self.witnesses for data in witness.received]

    @property
    def allowed_saw(self):
        return [*self.http.seen, *self.https.seen]

    def ended_requests(self, at_least=0):
        """`allowed_saw`, once they have read what a cut upload left in their socket buffers."""
        assert eventually(lambda: len(self.allowed_saw) >= at_least)
        assert eventually(lambda: all(seen.ended for seen in self.allowed_saw))
        return self.allowed_saw

    @property
    def looked_up(self):
        return set(self.resolver.names)
