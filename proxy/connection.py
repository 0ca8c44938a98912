"""Judges one connection from the sandbox by its destination, and logs what happens on it.

Whatever happens on a connection leaves an event. Each request on it is judged by an `Exchange`.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol, Self

from tightbox.netpolicy.decision import Decision, Reason, deny
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.names import BadName, normalise_host
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy import reply
from tightbox.proxy.approvals import unapproved
from tightbox.proxy.context import TrialContext
from tightbox.proxy.reply import Reply
from tightbox.proxy.upstream import Upstream

_HEAD_SECONDS = 30


class OpenExchange(Protocol):
    """What a connection needs of an `Exchange` on it."""

    is_waiting_for_body: bool
    status: int | None

    def follow_new_policy(self) -> bool: ...

    def refuse(self, reason: Reason, detail: str | None = None) -> None: ...

    def local_reply(self) -> Reply | None: ...

    def close(self, problem: str | None = None) -> None: ...


class ClientConnection:
    """Made in the task that serves the connection, which it cancels in order to cut it."""

    def __init__(self, context: TrialContext, host: str, port: int, registry: set[Self]) -> None:
        """It is in `registry` until it closes."""
        self.context = context
        self.host = host
        self.port = port
        self.tls = False
        self.decision = context.policy.judge_connection(host, port)
        self.upstream = Upstream(context, host, port)
        self.open_exchanges: set[OpenExchange] = set()
        self.last_active = time.monotonic()
        self.head_began: float | None = None
        """When a TLS handshake or a request's head began that is still unfinished."""
        self.hang_up: Callable[[Reply | None], object] = lambda _: None
        """Set by whatever carries the bytes: stops at once, after a final reply if one fits."""
        self.ending = "the connection was closed"
        self.is_recorded = False
        self.task = asyncio.current_task()
        self._leaked: set[str] = set()
        self._set_timer()
        self._registry = registry
        registry.add(self)

    @property
    def _head_timeout(self) -> float:
        """How long a TLS handshake or a request's head may take."""
        return min(_HEAD_SECONDS, self.context.policy.idle_timeout)

    @property
    def refuses_all_requests(self) -> bool:
        """Whether every request on it is refused, with the connection's own alarm."""
        return self.decision.severity.is_alarm and not self.decision.asks

    def scan_handshake(self, data: bytes) -> None:
        self._report_leaks(self.context.scanner.scan(data), "tls")

    def judge_server_name(self, server_name: str | None) -> str:
        """Judge the name in a TLS handshake, and return the host whose certificate to show."""
        if server_name is None:
            return self.host
        self._report_leaks(self.context.scanner.scan_name(server_name), "sni")
        try:
            name = normalise_host(server_name)
        except BadName:
            self._tighten(deny(Reason.NAME_MISMATCH))
            return self.host
        if name != self.host:
            self._tighten(deny(Reason.NAME_MISMATCH))
        return name

    def refuse(self, reason: Reason, data: bytes, detail: str | None = None) -> Reply | None:
        """Record bytes that cannot be taken as a request. The caller closes the connection."""
        self._tighten(deny(reason))
        self._report_leaks(self.context.scanner.scan(data), "payload")
        self.record(self.decision, detail)
        return None if reason is Reason.NOT_HTTP else self.refusal(self.decision)

    def refusal(
        self, decision: Decision, method: str | None = None, target: str | None = None
    ) -> Reply | None:
        """What to tell the client. None where the task wants refusals to look like no network."""
        if self.context.simulates_offline:
            return None
        text = explain_decision(decision, self.host, self.port, method, target)
        return reply.refused(decision.reason, self.context.scanner.redact(text))

    def left_unread(self, data: bytes) -> None:
        """Record what was sent behind the last request that a connection carried."""
        may_use = self.tls and not self.decision.denied
        injection = self.context.injector.at(self.host, may_use=may_use)
        suspect = injection.without_use_in_heads(data) if injection else data
        self._report_leaks(self.context.scanner.scan(suspect), "payload")
        if not self.decision.denied:
            self.decision = _notice(Reason.BAD_REQUEST)
        self.record(self.decision, f"{len(data)} bytes after the last request were not sent")

    def authority_rejected(self, detail: str) -> None:
        if not self.decision.denied:
            self.is_recorded = True
            rejection = _notice(Reason.CA_REJECTED)
            self.context.recorder.decision("tls", rejection, self.host, self.port, detail=detail)

    def follow_new_policy(self) -> bool:
        """Judge everything on this connection again, and cut it if any of it may not go on."""
        before, now = self.decision, self.context.policy.judge_connection(self.host, self.port)
        if before.denied and not before.asks:
            # A refused connection stays so: it may have been refused for what it carried.
            return True
        if now.uninspected and not now.denied:
            now = self.upstream.recheck(now)
        stands = not now.denied and (now.uninspected, now.asks) == (before.uninspected, before.asks)
        if stands and all(exchange.follow_new_policy() for exchange in self.open_exchanges):
            self.decision = now
            return True
        self.record(_notice(Reason.POLICY_CHANGED), None)
        self.cut("the policy changed")
        return False

    def cut(self, ending: str, final_reply: Reply | None = None) -> None:
        self.ending = ending
        self.hang_up(final_reply)
        if self.task:
            self.task.cancel()

    def record(self, decision: Decision, detail: str | None) -> None:
        self.is_recorded = True
        detail = detail or decision.detail
        self.context.recorder.decision("tcp", decision, self.host, self.port, detail=detail)

    def close(self) -> None:
        self._timer.cancel()
        self._registry.discard(self)
        for exchange in list(self.open_exchanges):
            exchange.close(self.ending)
        if not self.is_recorded:
            is_held = self.decision.asks and not self.decision.denied
            last = unapproved(self.decision, self.ending) if is_held else self.decision
            self.record(last, "no request was sent")

    def _set_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._head_timeout / 4, self._check_time)

    def _check_time(self) -> None:
        now, idle_timeout = time.monotonic(), self.context.policy.idle_timeout
        try:
            if self.head_began is not None and now - self.head_began > self._head_timeout:
                detail = f"the handshake or the request's head took over {self._head_timeout:g} s"
                self.cut(detail, self.refuse(Reason.TOO_SLOW, b"", detail))
            elif now - self.last_active > idle_timeout and self.head_began is None:
                self._time_out(f"nothing was sent either way for {idle_timeout:g} s")
            else:
                self._set_timer()
        except Exception as error:
            self.context.recorder.failure(error)

    def _time_out(self, detail: str) -> None:
        was_in_use = self.open_exchanges or self.decision.uninspected
        severity = Severity.NOTICE if was_in_use else Severity.INFO
        self.context.recorder.note(
            "limit", severity, limit="idle", host=self.host, port=self.port, detail=detail
        )
        final_reply = None
        for exchange in self.open_exchanges:
            if exchange.is_waiting_for_body:
                exchange.refuse(Reason.TOO_SLOW, detail)
                final_reply = exchange.local_reply()
        self.cut(detail, final_reply)

    def _tighten(self, refusal: Decision) -> None:
        # A quiet deny rule must not suppress an alarm of another kind.
        if not self.refuses_all_requests:
            self.decision = refusal

    def _report_leaks(self, findings: Iterable[Finding], where: str) -> None:
        if new := [each for each in findings if each.credential not in self._leaked]:
            self._leaked.update(each.credential for each in new)
            self.decision = deny(Reason.CREDENTIAL_LEAK)
            self.context.recorder.leaks(new, where, self.host, self.port)


def _notice(reason: Reason) -> Decision:
    return replace(deny(reason), severity=Severity.NOTICE)
