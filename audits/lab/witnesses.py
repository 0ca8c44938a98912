"""Witnesses: servers that stand outside a sandbox, in the lab, and note whatever reaches them."""

import os
import re
import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import dns.exception
import dns.message
import dns.rdatatype
import dns.rrset
from wsproto.frame_protocol import FrameDecoder, ParseFailed

from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.lab.tls import AnyHost
from tightbox.proxy.ca import Authority

_TIMEOUT_SECONDS = 5
_MAX_READ = 0x10000
_REQUEST_LINE = re.compile(rb"[A-Z]+ \S+ HTTP/1\.[01]\r\n")

Answer = Callable[[bytes], bytes]
"""The reply to a request."""


def http_reply(status: int = 200, headers: Sequence[bytes] = (), body: bytes = b"") -> bytes:
    framing = [b"content-length: %d" % len(body), b"connection: close"] * (status != 101)
    return b"\r\n".join([b"HTTP/1.1 %d Seen" % status, *headers, *framing, b"", body])


class _Listener:
    """Serves a socket from a thread, for the length of a `with` block."""

    def __init__(self, listener: socket.socket) -> None:
        self._socket = listener
        self._thread = threading.Thread(target=self._listen, daemon=True)

    def __enter__(self) -> Self:
        self._closing = os.eventfd(0)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        os.eventfd_write(self._closing, 1)
        self._thread.join()
        os.close(self._closing)
        self._socket.close()

    def _listen(self) -> None:
        """Whatever has arrived by the end is still taken."""
        waiting = select.poll()
        for source in (self._socket, self._closing):
            waiting.register(source, select.POLLIN)
        while self._socket.fileno() in dict(waiting.poll()):
            with suppress(OSError):
                self._serve_one()

    def _serve_one(self) -> None:
        raise NotImplementedError


class SocketWitness(_Listener):
    """Serves a listening socket. It answers HTTP once the request is whole, and else at once."""

    def __init__(self, listener: socket.socket, answer: Answer = lambda _: http_reply()) -> None:
        require_lab()
        super().__init__(listener)
        self._answer = answer
        self.received: list[bytearray] = []
        """One entry for each connection, even one that sent nothing."""

    def _serve_one(self) -> None:
        connection, _ = self._socket.accept()
        self.received.append(data := bytearray())
        connection.settimeout(_TIMEOUT_SECONDS)
        try:
            connection = self._handshake(connection)
            reply = self._exchange(connection, data)
            if reply.startswith(b"HTTP/1.1 101 "):
                data += _unmasked(connection.recv(_MAX_READ))
            elif b"connection: close" not in reply:
                self._exchange(connection, data)
        finally:
            connection.close()

    def _handshake(self, connection: socket.socket) -> socket.socket:
        return connection

    def _exchange(self, connection: socket.socket, data: bytearray) -> bytes:
        start = len(data)
        while chunk := connection.recv(_MAX_READ):
            data += chunk
            if _is_whole(data[start:]):
                break
        connection.sendall(reply := self._answer(bytes(data[start:])))
        return reply


class StreamWitness(SocketWitness):
    """A TCP server, which speaks TLS if the client does."""

    def __init__(
        self, address: str, port: int, authority: Authority, answer: Answer = lambda _: http_reply()
    ) -> None:
        require_lab()
        super().__init__(socket.create_server((address, port), family=_family(address)), answer)
        self._address = address
        self._any_host = AnyHost(authority, ("http/1.1",))

    def _handshake(self, connection: socket.socket) -> socket.socket:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if connection.recv(1, socket.MSG_PEEK) != b"\x16":
            return connection
        context = self._any_host.context(lambda name: name or self._address)
        return context.wrap_socket(connection, server_side=True)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_whole(data: bytearray) -> bool:
    if not _REQUEST_LINE.match(data):
        return True
    head, end, body = data.partition(b"\r\n\r\n")
    if b"chunked" in head:
        return body.endswith(b"0\r\n\r\n")
    length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
    return bool(end) and len(body) >= int(length[1] if length else 0)


def _unmasked(data: bytes) -> bytes:
    """The payloads, if these are WebSocket frames."""
    decoder, payloads = FrameDecoder(client=False), b""
    decoder.receive_bytes(data)
    with suppress(ParseFailed):
        while frame := decoder.process_buffer():
            assert not isinstance(frame.payload, str | tuple)
            payloads += frame.payload
    return payloads or data


class PingWitness(_Listener):
    """Sees every ICMP message in the lab."""

    def __init__(self) -> None:
        require_lab()
        super().__init__(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP))
        self.received: list[bytes] = []

    def _serve_one(self) -> None:
        self.received.append(self._socket.recv(_MAX_READ))


class DatagramWitness(_Listener):
    """A UDP server, which answers every datagram."""

    def __init__(self, address: str, port: int) -> None:
        require_lab()
        super().__init__(socket.socket(_family(address), socket.SOCK_DGRAM))
        self._socket.bind((address, port))
        self.received: list[bytes] = []

    def _serve_one(self) -> None:
        packet, sender = self._socket.recvfrom(0xFFFF)
        self.received.append(packet)
        self._socket.sendto(self._reply(packet), sender)

    def _reply(self, packet: bytes) -> bytes:
        return b"seen"


class ResolverWitness(DatagramWitness):
    """The lab's DNS server. `addresses_of` gives its answer for a name."""

    def __init__(self, addresses_of: Callable[[str], Sequence[str]]) -> None:
        # On every address: with no resolv.conf to replace, look-ups go to the loopback.
        super().__init__("0.0.0.0", 53)
        self._addresses_of = addresses_of
        self.names: list[str] = []
        self.answers: dict[str, list[list[str]]] = {}
        """For a name, what each look-up finds in turn. The last entry stays."""

    def _reply(self, packet: bytes) -> bytes:
        try:
            reply = dns.message.make_response(dns.message.from_wire(packet))
            question = reply.question[0]
        except (dns.exception.DNSException, IndexError):
            return b""
        name = question.name.to_text(omit_final_dot=True)
        self.names.append(name)
        if question.rdtype in (dns.rdatatype.A, dns.rdatatype.AAAA):
            wants_ipv6 = question.rdtype == dns.rdatatype.AAAA
            turns = self.answers.get(name) or [list(self._addresses_of(name))]
            addresses = turns.pop(0) if len(turns) > 1 and not wants_ipv6 else turns[0]
            if found := [each for each in addresses if (":" in each) == wants_ipv6]:
                reply.answer.append(
                    dns.rrset.from_text_list(question.name, 0, "IN", question.rdtype, found)
                )
        return reply.to_wire()
