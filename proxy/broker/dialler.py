"""Resolves and dials for one trial's parser, after judging each destination again.

A parser gets a *ticket* with each address, which shows that the broker found it for that host. So
it cannot pair an allowed name with an address of its choice, and the broker need remember nothing.
"""

import asyncio
import base64
import hmac
import os
import re
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.destinations import Destinations
from tightbox.netpolicy.names import is_address, join_authority
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.site import UpstreamProxy
from tightbox.proxy.broker.own_addresses import is_own

MAX_ADDRESSES = 8
CONNECT_SECONDS = 30
OWN = "own:"
"""Starts the ticket of an address of this host, to which an open network does not lead."""
# How long an address may keep the next one waiting.
_FALLBACK_SECONDS = 3
_LOOKUP_SECONDS = 30
_LOOKUP_THREADS = 4
_MAX_PROXY_ANSWER = 16 * 1024


class UpstreamError(Exception):
    """The server is allowed, but could not be reached."""


class Forbidden(Exception):
    """No parser that keeps to the trial's policy would have asked for this."""

    def __init__(self, host: str, port: int, address: str | None = None) -> None:
        self.fields = {"host": host, "port": port, "address": address}


class Dialler:
    def __init__(
        self, rules: Destinations, proxy: UpstreamProxy | None, login: str | None, log: LogWriter
    ) -> None:
        self.destinations = rules
        self.approved: set[tuple[str, int]] = set()
        self.is_cut = False
        self._proxy, self._proxy_login = proxy, login
        self._log = log
        self._key = os.urandom(32)
        # Its own, so that a trial whose names resolve slowly holds up no other's.
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS)
        self._idle_threads = asyncio.Semaphore(_LOOKUP_THREADS)

    def close(self) -> None:
        self._lookups.shutdown(wait=False, cancel_futures=True)

    async def resolve(self, host: str, port: int) -> dict[str, str]:
        """The host's addresses, each with its ticket."""
        self._judge(host, port, None)
        is_open = self.destinations.opens(host)
        if is_open and not is_address(host):
            # The name itself reaches a server of the workload's choice.
            self._log.append("resolve", Severity.INFO, host=host, port=port)
        try:
            found = await self._look_up(host)
            own = set(filter(is_own, found)) if is_open else set()
        except OSError as error:
            hint = ". If only the proxy can, set network.upstream.resolve: proxy"
            cause = cause_of(error) + hint * bool(self._proxy)
            raise UpstreamError(f"its name could not be resolved: {cause}") from error
        return {each: OWN * (each in own) + self._ticket(host, each) for each in found}

    async def dial(
        self, host: str, port: int, tickets: Mapping[str, str], *, tunnel: bool
    ) -> tuple[socket.socket, str | None]:
        """A connection and its address. With no `tunnel`, it is to the upstream proxy itself."""
        tickets = {address: each.removeprefix(OWN) for address, each in tickets.items()}
        targets: Sequence[str | None] = list(tickets)[:MAX_ADDRESSES]
        if is_address(host):
            targets = [host]
        elif self._proxy and self._proxy.resolves:
            targets = [None]
        elif not all(hmac.compare_digest(self._ticket(host, a), t) for a, t in tickets.items()):
            targets = []
        if not targets or not (tunnel or targets == [None]):
            raise Forbidden(host, port, next(iter(tickets), None))
        attempts = [partial(self._attempt, host, port, each, tunnel) for each in targets]
        try:
            sock, address = await _first_to_answer(attempts)
        except OSError as error:
            raise UpstreamError(
                "the upstream proxy failed: " * bool(self._proxy) + cause_of(error)
            ) from error
        try:
            self._judge(host, port, address)
        except Forbidden:
            sock.close()
            raise UpstreamError("the policy changed") from None
        return sock, address

    async def forward(self, host: str, address: str, port: int) -> socket.socket:
        """To a mock's local server: with no look-up, and no upstream proxy."""
        if self.is_cut or not self.destinations.allows_forward(address, port):
            raise Forbidden(host, port, address)
        self._record(host, port, address, forward=join_authority(address, port))
        try:
            return await _connect(address, port, CONNECT_SECONDS)
        except OSError as error:
            raise UpstreamError(f"its local server did not answer: {cause_of(error)}") from error

    def _judge(self, host: str, port: int, address: str | None) -> None:
        rules, is_approved = self.destinations, (host, port) in self.approved
        if self.is_cut or not rules.allows_host(host, port, is_approved=is_approved):
            raise Forbidden(host, port, address)
        if address is not None and not rules.allows_address(host, port, address):
            raise Forbidden(host, port, address)

    def _record(self, host: str, port: int, address: str | None, **fields: str) -> None:
        """Before the first packet. If the log does not take it, none is sent."""
        self._log.append(
            "connection", Severity.INFO, host=host, port=port, address=address, **fields
        )

    def _ticket(self, host: str, address: str) -> str:
        return hmac.digest(self._key, ascii((host, address)).encode(), "sha256").hex()

    async def _attempt(
        self, host: str, port: int, address: str | None, tunnel: bool, seconds: float
    ) -> tuple[socket.socket, str | None]:
        """With no `address`, the upstream proxy resolves the name."""
        self._judge(host, port, address)
        if address and self.destinations.opens(host) and is_own(address):
            raise UpstreamError("its address is this host's own")
        self._record(host, port, address, **({} if address else {"address_guard": "delegated"}))
        if self._proxy is None:
            assert address is not None
            return await _connect(address, port, seconds), address
        found = (await self._look_up(self._proxy.host))[:MAX_ADDRESSES]
        sock = await _first_to_answer([partial(_connect, a, self._proxy.port) for a in found])
        try:
            if tunnel:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await self._ask_for_tunnel(sock, join_authority(address or host, port))
        except BaseException:
            sock.close()
            raise
        return sock, address

    async def _look_up(self, host: str) -> list[str]:
        def release(ended: asyncio.Future[Any]) -> None:
            self._idle_threads.release()
            if not ended.cancelled():
                ended.exception()  # Marks it as seen, for when nobody waits any more.

        async with asyncio.timeout(_LOOKUP_SECONDS):
            # The executor's own queue would keep every look-up that a parser has cancelled.
            await self._idle_threads.acquire()
            lookup = asyncio.get_running_loop().run_in_executor(
                self._lookups, socket.getaddrinfo, host.encode(), 0, 0, socket.SOCK_STREAM
            )
            lookup.add_done_callback(release)
            found = await asyncio.shield(lookup)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    async def _ask_for_tunnel(self, sock: socket.socket, authority: str) -> None:
        loop = asyncio.get_running_loop()
        lines = [f"CONNECT {authority} HTTP/1.1".encode(), f"Host: {authority}".encode()]
        lines += map(b": ".join, proxy_headers(self._proxy_login))
        await loop.sock_sendall(sock, b"\r\n".join([*lines, b"", b""]))
        answer = b""
        # A byte at a time: what follows the answer is the server's, and not ours to read.
        while not answer.endswith(b"\r\n\r\n") and len(answer) < _MAX_PROXY_ANSWER:
            if not (byte := await loop.sock_recv(sock, 1)):
                break
            answer += byte
        status = re.match(rb"HTTP/1\.[01] (\d{3})", answer)
        if not (status and status[1].startswith(b"2") and answer.endswith(b"\r\n\r\n")):
            said = status[1].decode() if status else "something other than HTTP"
            raise UpstreamError(f"the upstream proxy answered CONNECT {authority} with {said}")


def proxy_headers(login: str | None) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))] if login else []


def cause_of(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "the connection was closed"


async def _first_to_answer[T](attempts: Sequence[Callable[[float], Awaitable[T]]]) -> T:
    *others, last = attempts
    for attempt in others:
        with suppress(OSError, UpstreamError):
            return await attempt(_FALLBACK_SECONDS)
    return await last(CONNECT_SECONDS)


async def _connect(address: str, port: int, seconds: float) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        sock.setblocking(False)
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return sock
