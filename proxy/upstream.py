"""Connects to a real server: resolves its name once, checks the addresses, and dials only those."""

import asyncio
import base64
import os
import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from tightbox.netpolicy.decision import Decision
from tightbox.netpolicy.names import is_address, join_authority
from tightbox.proxy.context import TrialContext
from tightbox.proxy.tls import Session
from tightbox.proxy.upstream_tls import UpstreamTls

_MAX_ADDRESSES = 8
_CONNECT_SECONDS = 30
# How long an address may keep the next one waiting.
_FALLBACK_SECONDS = 3
_LOOKUP_SECONDS = 30
_MAX_PROXY_ANSWER = 16 * 1024


class UpstreamError(Exception):
    """The server was allowed, but could not be reached."""


class Upstream:
    """The server behind one `ClientConnection`. Call `resolve`, then `guard`, then `dial`."""

    _last_passed: object = None
    """All that the last addresses to pass were judged by. The next request is usually alike."""

    def __init__(self, context: TrialContext, host: str, port: int) -> None:
        self._context = context
        self._route = context.route
        self._host = host
        self._port = port
        proxy = self._route.proxy
        self.is_delegated = bool(proxy and proxy.resolves) and not is_address(host)
        """Whether the task leaves the look-up, and so the address guard, to an upstream proxy."""
        self._resolved: list[str] | None = [host] if is_address(host) or self.is_delegated else None
        self._checked: list[str] = [host] if self.is_delegated else []
        self.address: str | None = None
        """The address that was last dialled."""
        self._tls = UpstreamTls(context, host, port)

    @property
    def is_resolved(self) -> bool:
        return self._resolved is not None

    @property
    def caveats(self) -> dict[str, str]:
        return {"address_guard": "delegated"} if self.is_delegated else {}

    @property
    def proxy_headers(self) -> list[tuple[bytes, bytes]]:
        if login := self._route.proxy_login:
            return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]
        return []

    async def resolve(self) -> None:
        """Only for a host that has just been allowed."""
        if self._resolved is None:
            try:
                found = await self._look_up(self._host)
            except OSError as error:
                hint = ". If only the proxy can, set network.upstream.resolve: proxy"
                cause = _cause_of(error) + hint * bool(self._route.proxy)
                raise UpstreamError(f"its name could not be resolved: {cause}") from error
            self._resolved = self._resolved or found

    def guard(self, decision: Decision) -> Decision:
        """Apply the address guard to an allowed request."""
        if not (self._checked or decision.forward):
            judge, resolved = self._context.policy.judge_address, self._resolved or []
            self._checked = [each for each in resolved if not judge(decision, each).denied]
            if not self._checked:
                return judge(decision, resolved[0])
        return self.recheck(decision)

    def recheck(self, decision: Decision) -> Decision:
        """Requests share connections, so each must be allowed every address that was pinned."""
        if forward := decision.forward:
            return self._context.policy.judge_address(decision, forward.address)
        pinned = () if self.is_delegated else self._checked
        question = self._context.policy, decision.addresses, tuple(pinned)
        if question != self._last_passed:
            for address in pinned:
                if (outcome := self._context.policy.judge_address(decision, address)).denied:
                    return outcome
            self._last_passed = question
        return decision

    async def connect(self, *, tunnel: bool = True) -> socket.socket:
        """A connection to the server or, with no `tunnel`, to the upstream proxy itself."""
        proxy = self._route.proxy
        if proxy is None:
            try:
                sock, self.address = await _first_to_answer(self._checked, self._port)
            except OSError as error:
                raise UpstreamError(_cause_of(error)) from error
            return sock
        try:
            addresses = await self._look_up(proxy.host)
            *others, last = self._checked[:_MAX_ADDRESSES]
            for target in others:
                with suppress(UpstreamError):
                    return await self._through(addresses, proxy.port, target, tunnel)
            return await self._through(addresses, proxy.port, last, tunnel)
        except OSError as error:
            raise UpstreamError(f"the upstream proxy failed: {_cause_of(error)}") from error

    async def dial(
        self,
        hand_over: Callable[[socket.socket, Session | None], Awaitable[None]],
        tls_protocols: tuple[str, ...] | None,
        *,
        tunnel: bool,
    ) -> None:
        """Connect and hand over, with verified TLS if `tls_protocols` names what to offer."""
        sock = await self.connect(tunnel=tunnel)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                tls = await self._tls.secure(sock, tls_protocols) if tls_protocols else None
                await hand_over(sock, tls)
        except OSError as error:
            raise UpstreamError(self._tls.diagnose(error) or _cause_of(error)) from error

    def note_answer(self, status: int) -> None:
        self._tls.note_answer(status)

    def missing_certificate(self, outcome: str = "") -> str | None:
        return self._tls.missing_certificate(outcome)

    async def dial_local(
        self, hand_over: Callable[[socket.socket, None], Awaitable[None]], address: str, port: int
    ) -> None:
        """For a mock's `forward`: with no look-up, no TLS and no upstream proxy."""
        try:
            await hand_over(await _connect_to(address, port, _CONNECT_SECONDS), None)
        except OSError as error:
            raise UpstreamError(f"its local server did not answer: {_cause_of(error)}") from error

    async def _look_up(self, host: str) -> list[str]:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().run_in_executor(
                self._context.lookups, socket.getaddrinfo, host.encode(), 0, 0, socket.SOCK_STREAM
            )
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    async def _through(
        self, proxy_addresses: Sequence[str], proxy_port: int, target: str, tunnel: bool
    ) -> socket.socket:
        sock, _ = await _first_to_answer(proxy_addresses, proxy_port)
        try:
            if tunnel:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await self._ask_for_tunnel(sock, join_authority(target, self._port))
        except BaseException:
            sock.close()
            raise
        self.address = None if self.is_delegated else target
        return sock

    async def _ask_for_tunnel(self, sock: socket.socket, authority: str) -> None:
        loop = asyncio.get_running_loop()
        lines = [f"CONNECT {authority} HTTP/1.1".encode(), f"Host: {authority}".encode()]
        lines += map(b": ".join, self.proxy_headers)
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


async def _first_to_answer(addresses: Sequence[str], port: int) -> tuple[socket.socket, str]:
    *others, last = addresses[:_MAX_ADDRESSES]
    for address in others:
        with suppress(OSError):
            return await _connect_to(address, port, _FALLBACK_SECONDS), address
    return await _connect_to(last, port, _CONNECT_SECONDS), last


async def _connect_to(address: str, port: int, seconds: float) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        sock.setblocking(False)
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return sock


def _cause_of(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "the connection was closed"
