"""Has the broker resolve a server's name once, checks the addresses, and has only those dialled."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.names import is_address
from tightbox.proxy.broker.dialler import (
    CONNECT_SECONDS,
    OWN,
    UpstreamError,
    cause_of,
    proxy_headers,
)
from tightbox.proxy.context import TrialContext
from tightbox.proxy.tls import Session
from tightbox.proxy.upstream_tls import UpstreamTls

# Connections that come in a burst share one look-up. Each still judges the name and the addresses.
_ANSWER_SECONDS, _MAX_ANSWERS = 1.0, 128


class Upstream:
    """The server behind one `ClientConnection`. Call `resolve`, then `guard`, then `dial`."""

    _last_passed: object = None
    """All that the last addresses to pass were judged by. The next request is usually alike."""

    def __init__(self, context: TrialContext, host: str, port: int, is_open: bool = False) -> None:
        self._context = context
        self._route = context.route
        self._host = host
        self._port = port
        proxy = self._route.proxy
        self.is_delegated = bool(proxy and proxy.resolves) and not is_address(host)
        """Whether the task leaves the look-up, and so the address guard, to an upstream proxy."""
        # Only the broker can tell whether an address is this host's own.
        is_known = (is_address(host) and not is_open) or self.is_delegated
        self._resolved = {host: ""} if is_known else {}
        """Its addresses, each with the broker's ticket."""
        self._shared_until = 0.0
        self._checked: list[str] = [host] if self.is_delegated else []
        self.address: str | None = None
        """The address that was last dialled."""
        self._tls = UpstreamTls(context, host, port)

    @property
    def is_resolved(self) -> bool:
        return bool(self._resolved)

    @property
    def caveats(self) -> dict[str, str]:
        return {"address_guard": "delegated"} if self.is_delegated else {}

    @property
    def proxy_headers(self) -> list[tuple[bytes, bytes]]:
        return proxy_headers(self._route.proxy_login)

    async def resolve(self) -> None:
        """Only for a host that has just been allowed."""
        if self._resolved:
            return
        now = time.monotonic()
        until, found = self._context.recent_answers.get(self._host, (now, {}))
        if until <= now:
            until = now + _ANSWER_SECONDS
            found = await self._context.broker.resolve(self._host, self._port)
        if not self._resolved:
            self._shared_until, self._resolved = until, found

    def guard(self, decision: Decision) -> Decision:
        """Apply the address guard to an allowed request."""
        if not (self._checked or decision.forward):
            judge, resolved = self._judge, list(self._resolved)
            self._checked = [each for each in resolved if not judge(decision, each).denied]
            if not self._checked:
                return judge(decision, resolved[0])
            self._last_passed = self._question(decision, self._checked)
        return self.recheck(decision)

    def recheck(self, decision: Decision) -> Decision:
        """Requests share connections, so each must be allowed every address that was pinned."""
        if forward := decision.forward:
            return self._context.policy.judge_address(decision, forward.address)
        pinned = [] if self.is_delegated else self._checked
        question = self._question(decision, pinned)
        if question != self._last_passed:
            for address in pinned:
                if (outcome := self._judge(decision, address)).denied:
                    return outcome
            self._last_passed = question
        return decision

    def _question(self, decision: Decision, addresses: list[str]) -> object:
        return self._context.policy, decision.addresses, decision.address_denials, tuple(addresses)

    def _judge(self, decision: Decision, address: str) -> Decision:
        outcome = self._context.policy.judge_address(decision, address)
        if outcome.is_open and self._resolved[address].startswith(OWN):
            refusal = Decision(Verdict.DENIED, Reason.NON_PUBLIC_ADDRESS, decision.rule)
            return replace(refusal, address=address, detail="it is this host's own")
        return outcome

    async def connect(self, *, tunnel: bool = True) -> socket.socket:
        """A connection to the server or, with no `tunnel`, to the upstream proxy itself."""
        tickets = {address: self._resolved[address] for address in self._checked}
        broker, answers = self._context.broker, self._context.recent_answers
        try:
            sock, self.address = await broker.dial(self._host, self._port, tickets, tunnel=tunnel)
        except UpstreamError:
            # The server may have moved.
            answers.pop(self._host, None)
            raise
        if time.monotonic() < self._shared_until:
            if len(answers) >= _MAX_ANSWERS:
                answers.clear()
            answers[self._host] = self._shared_until, self._resolved
        return sock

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
            async with asyncio.timeout(CONNECT_SECONDS):
                tls = await self._tls.secure(sock, tls_protocols) if tls_protocols else None
                await hand_over(sock, tls)
        except OSError as error:
            raise UpstreamError(self._tls.diagnose(error) or cause_of(error)) from error

    def note_answer(self, status: int) -> None:
        self._tls.note_answer(status)

    def missing_certificate(self, outcome: str = "") -> str | None:
        return self._tls.missing_certificate(outcome)

    async def dial_local(
        self, hand_over: Callable[[socket.socket, None], Awaitable[None]], address: str, port: int
    ) -> None:
        """For a mock's `forward`: with no look-up, no TLS and no upstream proxy."""
        sock = await self._context.broker.forward(self._host, address, port)
        try:
            await hand_over(sock, None)
        except OSError as error:
            raise UpstreamError(f"its local server did not answer: {cause_of(error)}") from error
