"""The way to a real server: resolve the name once, check the addresses, and dial only those.

TCP sockets, with no policy: where one was going, how to dial one, and how to end it.
"""

from __future__ import annotations

import asyncio
import base64
import os
import re
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tightbox.netpolicy.decision import Decision
from tightbox.netpolicy.names import is_address, join_authority
from tightbox.proxy.tls import Session, upstream_context

if TYPE_CHECKING:
    from tightbox.proxy.context import TrialContext


MAX_ADDRESSES = 8
CONNECT_SECONDS = 30

# How long an address may keep the next one waiting.
_FALLBACK_SECONDS = 3
_SO_ORIGINAL_DST = 80

_LOOKUP_SECONDS = 30
_MAX_PROXY_ANSWER = 16 * 1024
_MAX_READ = 64 * 1024


def reset_on_close(connection: socket.socket) -> None:
    """Make closing it an error to the client, which could take a plain end for success."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def original_destination(connection: socket.socket) -> tuple[str, int]:
    try:
        raw = connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
    except FileNotFoundError:
        # It ended, and the kernel forgot it, while it waited. No rule can allow this address.
        return "0.0.0.0", 0
    return socket.inet_ntoa(raw[4:8]), int.from_bytes(raw[2:4])


async def first_to_answer(addresses: Sequence[str], port: int) -> tuple[socket.socket, str]:
    *others, last = addresses[:MAX_ADDRESSES]
    for address in others:
        try:
            return await connect_to(address, port, _FALLBACK_SECONDS), address
        except OSError:
            continue
    return await connect_to(last, port, CONNECT_SECONDS), last


async def connect_to(address: str, port: int, seconds: float) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        connection.setblocking(False)
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
    except BaseException:
        connection.close()
        raise
    return connection


def cause_of(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "the connection was closed"


class UpstreamError(Exception):
    """The server was allowed, but could not be reached."""


async def problem_with(work: Awaitable[None]) -> str | None:
    try:
        await work
    except UpstreamError as error:
        return str(error)
    return None


class Upstream:
    def __init__(self, warden: TrialContext, host: str, port: int) -> None:
        self._warden = warden
        self._route = warden.route
        self._host = host
        self._port = port
        proxy = self._route.proxy
        self.is_delegated = bool(proxy and proxy.resolves) and not is_address(host)
        """Whether the task leaves the look-up, and so the address guard, to an upstream proxy."""
        self._resolved: list[str] | None = [host] if is_address(host) or self.is_delegated else None
        self._checked: list[str] = [host] if self.is_delegated else []
        self.address: str | None = None
        """The address that was last dialled."""

    @property
    def is_resolved(self) -> bool:
        return self._resolved is not None

    @property
    def caveats(self) -> dict[str, str]:
        return {"address_guard": "delegated"} if self.is_delegated else {}

    @property
    def proxy_headers(self) -> list[tuple[bytes, bytes]]:
        login = self._route.proxy_login
        return (
            [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]
            if login
            else []
        )

    async def resolve(self) -> None:
        """Only for a host that has just been allowed."""
        if self._resolved is None:
            try:
                found = await self._look_up(self._host)
            except OSError as error:
                hint = ". If only the proxy can, set network.upstream.resolve: proxy"
                cause = cause_of(error) + hint * bool(self._route.proxy)
                raise UpstreamError(f"its name could not be resolved: {cause}") from error
            self._resolved = self._resolved or found

    def guard(self, decision: Decision) -> Decision:
        """Apply the address guard to an allowed request."""
        if not (self._checked or decision.forward):
            judge, resolved = self._warden.policy.judge_address, self._resolved or []
            self._checked = [each for each in resolved if not judge(decision, each).denied]
            if not self._checked:
                return judge(decision, resolved[0])
        return self.recheck(decision)

    def recheck(self, decision: Decision) -> Decision:
        """Requests share connections, so each must be allowed every address that was pinned."""
        if forward := decision.forward:
            return self._warden.policy.judge_address(decision, forward.address)
        pinned = () if self.is_delegated else self._checked
        outcomes = (self._warden.policy.judge_address(decision, address) for address in pinned)
        return next((outcome for outcome in outcomes if outcome.denied), decision)

    async def connect(self, *, tunnel: bool = True) -> socket.socket:
        """A connection to the server or, with no `tunnel`, to the upstream proxy itself."""
        proxy = self._route.proxy
        if proxy is None:
            try:
                connection, self.address = await first_to_answer(self._checked, self._port)
            except OSError as error:
                raise UpstreamError(cause_of(error)) from error
            return connection
        try:
            addresses = await self._look_up(proxy.host)
            *others, last = self._checked[:MAX_ADDRESSES]
            for target in others:
                try:
                    return await self._through(addresses, proxy.port, target, tunnel)
                except UpstreamError:
                    continue
            return await self._through(addresses, proxy.port, last, tunnel)
        except OSError as error:
            raise UpstreamError(f"the upstream proxy failed: {cause_of(error)}") from error

    async def dial(
        self,
        take: Callable[[socket.socket, Session | None], Awaitable[None]],
        tls_protocols: tuple[str, ...] | None,
        *,
        tunnel: bool,
    ) -> None:
        """Connect and hand over, with verified TLS if `tls_protocols` names what to offer."""
        connected = await self.connect(tunnel=tunnel)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                tls = await self._secure(connected, tls_protocols) if tls_protocols else None
                await take(connected, tls)
        except ssl.SSLCertVerificationError as error:
            raise UpstreamError(
                f"its certificate is not trusted: {error.verify_message}. If it comes from a "
                "private CA, name that CA in network.upstream.extra_ca"
            ) from error
        except OSError as error:
            raise UpstreamError(cause_of(error)) from error

    async def dial_local(
        self, take: Callable[[socket.socket, None], Awaitable[None]], address: str, port: int
    ) -> None:
        """For a mock's `forward`: with no look-up, no TLS and no upstream proxy."""
        try:
            await take(await connect_to(address, port, CONNECT_SECONDS), None)
        except OSError as error:
            raise UpstreamError(f"its local server did not answer: {cause_of(error)}") from error

    async def _secure(self, connected: socket.socket, protocols: tuple[str, ...]) -> Session:
        """Closes the socket if it fails. In a thread, the arithmetic can use another processor."""
        loop, aside = asyncio.get_running_loop(), self._warden.turns.aside

        def greet() -> Session:
            tls = Session(upstream_context(self._route.extra_ca, protocols), self._host)
            tls.shake_hands()
            return tls

        try:
            tls = await aside(greet)
            while True:
                await loop.sock_sendall(connected, tls.outgoing.read())
                if not (data := await loop.sock_recv(connected, _MAX_READ)):
                    raise ConnectionResetError
                tls.incoming.write(data)
                if await aside(tls.shake_hands):
                    return tls
        except BaseException:
            connected.close()
            raise

    async def _look_up(self, host: str) -> list[str]:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().run_in_executor(
                self._warden.lookups, socket.getaddrinfo, host.encode(), 0, 0, socket.SOCK_STREAM
            )
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    async def _through(
        self, proxy_addresses: Sequence[str], proxy_port: int, target: str, tunnel: bool
    ) -> socket.socket:
        connection, _ = await first_to_answer(proxy_addresses, proxy_port)
        try:
            if tunnel:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await self._ask_for_tunnel(connection, join_authority(target, self._port))
        except BaseException:
            connection.close()
            raise
        self.address = None if self.is_delegated else target
        return connection

    async def _ask_for_tunnel(self, connection: socket.socket, authority: str) -> None:
        loop = asyncio.get_running_loop()
        lines = [f"CONNECT {authority} HTTP/1.1".encode(), f"Host: {authority}".encode()]
        lines += map(b": ".join, self.proxy_headers)
        await loop.sock_sendall(connection, b"\r\n".join([*lines, b"", b""]))
        answer = b""
        # A byte at a time: what follows the answer is the server's, and not ours to read.
        while not answer.endswith(b"\r\n\r\n") and len(answer) < _MAX_PROXY_ANSWER:
            if not (byte := await loop.sock_recv(connection, 1)):
                break
            answer += byte
        status = re.match(rb"HTTP/1\.[01] (\d{3})", answer)
        if not (status and status[1].startswith(b"2") and answer.endswith(b"\r\n\r\n")):
            said = status[1].decode() if status else "something other than HTTP"
            raise UpstreamError(f"the upstream proxy answered CONNECT {authority} with {said}")
