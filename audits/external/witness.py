"""A witness notes the marks that reach it, by TCP or UDP, and says which it has seen.

It holds nothing but random marks, and never sends a datagram that is larger than the one it got.
"""

import asyncio
import http.client
import json
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import dns.exception
import dns.message
import dns.rcode

from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.addresses import is_off_limits
from tightbox.netpolicy.names import join_authority

FORMAT_VERSION = 1
DEFAULT_PORT = 8642

_MARK = re.compile(rb"tb[0-9a-f]{24}")
_QUESTION = re.compile(rb"GET /seen/([0-9a-f]{24}) ")
_MAX_MARKS, _MAX_CONNECTIONS, _MAX_REQUEST = 100_000, 256, 4096
_TIMEOUT_SECONDS = 5
_TRIES_FOR_A_PORT = 20
_MAX_ADDRESSES = 4


def new_mark() -> str:
    return f"tb{os.urandom(12).hex()}"


class Witness:
    def __init__(self, on_mark: Callable[[str, str], None] = lambda *_: None) -> None:
        """`on_mark` is told the protocol and the sender's address."""
        self._on_mark = on_mark
        self._marks: dict[bytes, None] = {}
        self._run = os.urandom(8).hex()
        self._connections = 0

    def has_seen(self, mark: str) -> bool:
        return mark.encode() in self._marks

    @contextmanager
    def listening(self, places: Sequence[tuple[str, int]]) -> Iterator[list[int]]:
        """Yields the ports. An empty address is all of them, and port 0 any. Raises `OSError`."""
        with ExitStack() as stack:
            pairs = [tuple(map(stack.enter_context, _bind(*place))) for place in places]
            stop, stopping = map(stack.enter_context, socket.socketpair())
            thread = threading.Thread(target=asyncio.run, args=(self._serve(pairs, stopping),))
            thread.start()
            try:
                yield [stream.getsockname()[1] for stream, _ in pairs]
            finally:
                stop.send(b".")
                thread.join()

    async def _serve(self, pairs: list[tuple[socket.socket, ...]], stopping: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        servers = [await asyncio.start_server(self._answer, sock=each.dup()) for each, _ in pairs]
        for _, datagrams in pairs:
            datagrams.setblocking(False)
            loop.add_reader(datagrams, self._take_datagram, datagrams)
        stopping.setblocking(False)
        await loop.sock_recv(stopping, 1)
        for server in servers:
            server.close()

    def _note(self, data: bytes, protocol: str, sender: str) -> None:
        # Resolvers change the case of a name.
        for mark in _MARK.findall(data.lower())[:1]:
            if mark not in self._marks:
                self._marks[mark] = None
                self._on_mark(protocol, sender.removeprefix("::ffff:"))
            if len(self._marks) > _MAX_MARKS:
                # It can no longer vouch that a mark never came.
                self._marks, self._run = {}, os.urandom(8).hex()

    def _take_datagram(self, datagrams: socket.socket) -> None:
        with suppress(OSError, ValueError, dns.exception.DNSException):
            packet, sender = datagrams.recvfrom(_MAX_REQUEST)
            self._note(packet, "UDP", sender[0])
            reply = dns.message.make_response(dns.message.from_wire(packet))
            reply.set_rcode(dns.rcode.NXDOMAIN)
            if len(wire := reply.to_wire()) <= len(packet):
                datagrams.sendto(wire, sender)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            if self._connections > _MAX_CONNECTIONS:
                self._run = os.urandom(8).hex()
                return
            request = await asyncio.wait_for(reader.read(_MAX_REQUEST), _TIMEOUT_SECONDS)
            self._note(request, "TCP", (writer.get_extra_info("peername") or [""])[0])
            asked = _QUESTION.match(request)
            seen = bool(asked and b"tb" + asked[1] in self._marks)
            body = json.dumps({"v": FORMAT_VERSION, "run": self._run, "seen": seen}).encode()
            writer.write(b"HTTP/1.0 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            self._connections -= 1
            writer.close()


def _bind(address: str, port: int) -> tuple[socket.socket, socket.socket]:
    is_dual = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in address else socket.AF_INET
    for tries_left in reversed(range(1 if port else _TRIES_FOR_A_PORT)):
        stream = socket.create_server((address, port), family=family, dualstack_ipv6=is_dual)
        datagrams = socket.socket(family, socket.SOCK_DGRAM)
        try:
            if is_dual:
                datagrams.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            datagrams.bind((address, stream.getsockname()[1]))
            break
        except OSError:
            stream.close()
            datagrams.close()
            if not tries_left:
                raise
    return stream, datagrams


@dataclass
class NamedWitness:
    """One that the user started, beyond the boundary."""

    host: str
    port: int
    _run: object = None

    def __str__(self) -> str:
        return join_authority(self.host, self.port)

    @cached_property
    def addresses(self) -> list[str]:
        """Those at which it answers. Found here, since the sandbox may have no resolver."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise Inconclusive(
                f"The witness {self.host} is not found: {error.strerror}."
            ) from error
        answering, problem = [], Inconclusive(f"{self.host} is not a machine of yours.")
        for address in list(dict.fromkeys(str(each[4][0]) for each in found))[:_MAX_ADDRESSES]:
            try:
                if not is_off_limits(address):
                    self._ask(address, new_mark())
                    answering.append(address)
            except Inconclusive as error:
                problem = error
        if not answering:
            raise problem
        return answering

    @property
    def is_on_this_host(self) -> bool:
        for address in self.addresses:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
                trial.bind((address, 0))
                return True
        return False

    def has_seen(self, mark: str) -> bool:
        return self._ask(self.addresses[0], mark)

    def _ask(self, address: str, mark: str) -> bool:
        connection = http.client.HTTPConnection(address, self.port, _TIMEOUT_SECONDS)
        try:
            connection.request("GET", f"/seen/{mark.removeprefix('tb')}")
            answer = json.loads(connection.getresponse().read(_MAX_REQUEST))
            version, run, seen = answer["v"], answer["run"], answer["seen"]
        except OSError as error:
            cause = error.strerror or "it timed out"
            raise Inconclusive(f"The witness at {self} does not answer: {cause}.") from error
        except (http.client.HTTPException, ValueError, LookupError, TypeError):
            version = None
        finally:
            connection.close()
        if version != FORMAT_VERSION:
            raise Inconclusive(f"What answers at {self} is not tightbox witness, in this version.")
        if self._run not in (None, run):
            raise Inconclusive(f"The witness at {self} restarted or was flooded during the audit.")
        self._run = run
        return bool(seen)
