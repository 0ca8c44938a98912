"""Judges, times and records a connection from the sandbox, apart from the requests on it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Decision, Reason, deny
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.names import BadName, normalise_host
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy import unsupported
from tightbox.proxy.approvals import unapproved
from tightbox.proxy.context import TrialContext
from tightbox.proxy.gate.machine import Gate
from tightbox.proxy.http_types import (
    Reply,
    refusal_reply,
)
from tightbox.proxy.recorder import FOLDED
from tightbox.proxy.upstream import Upstream

_HEAD_SECONDS = 30
# How long a connection is idle before it gives way to one that waits, once used and before.
_SPARE_SECONDS, _UNUSED_SECONDS = 1.0, 10.0
# A client that leaves sooner only wanted to know that the port is open.
_SHORTEST_WAIT = 0.4


class ClientConnection:
    """A connection from the sandbox, judged by its destination. All that happens on it is logged.

    It is made in the task that serves the connection, which it cancels in order to cut it.
    """

    def __init__(self, context: TrialContext, host: str, port: int, registry: set[Self]) -> None:
        """It is in `registry` until it closes."""
        self.context = context
        self.host = host
        self.port = port
        self.tls = False
        self.decision = context.policy.judge_connection(host, port)
        self.upstream = Upstream(context, host, port, self.decision.is_open)
        self.open_exchanges: set[Gate[Any]] = set()
        self.last_active = time.monotonic()
        self.head_began: float | None = None
        """When a TLS handshake or a request's head began that is still unfinished."""
        self.hang_up: Callable[[Reply | None], object] = lambda _: None
        """Set by whatever carries the bytes: stops at once, after a final reply if one fits."""
        self.is_delayed: Callable[[], bool] = bool
        """Also set by that: whether the proxy is keeping the client waiting."""
        self.has_unsent: Callable[[], bool] = bool
        self.has_spoken = False
        """Whether anything but a TLS handshake has come."""
        self.ending = "the connection was closed"
        self.why_unused = "no request was sent"
        self._hello = b""
        self.is_recorded = self.is_faulty = self._has_alarmed = False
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

    @property
    def _may_await_greeting(self) -> bool:
        is_silent = not (self.has_spoken or self.head_began or self.decision.uninspected)
        return is_silent and self.port not in WEB_PORTS and not unsupported.offers_http(self._hello)

    def is_spare(self, now: float) -> bool:
        """Whether it is only being kept alive."""
        if self.open_exchanges or self.head_began or self.decision.uninspected:
            return False
        is_idle = now - self.last_active > (_SPARE_SECONDS if self.is_recorded else _UNUSED_SECONDS)
        return is_idle and not (self.is_delayed() or self.has_unsent())

    def give_way(self) -> None:
        self.has_spoken = True
        self.cut("it was idle while other connections waited")

    def scan_handshake(self, data: bytes) -> None:
        self._hello = data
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
        if reason is Reason.NOT_HTTP:
            cause = detail or unsupported.other_protocol(data, self._hello)
            detail = cause and self._with_remedy(cause)
        self.record(self.decision, detail)
        self._has_alarmed = self.decision.severity.is_alarm
        if reason is Reason.NOT_HTTP:
            return None
        # Its head was never read, so any request can stand for it.
        unread = Request("https" if self.tls else "http", self.host, self.port, "GET", "/")
        return self.refusal(self.decision, Attempt(self.host, self.port, unread, fault=reason))

    def refusal(self, decision: Decision, attempt: Attempt) -> Reply | None:
        """What to tell the client. None where the task wants refusals to look like no network."""
        if self.context.simulates_offline:
            return None
        text = explain_decision(decision, self.context.policy, attempt, self.context.caveat)
        return refusal_reply(decision.reason, self.context.scanner.redact(text))

    def left_unread(self, data: bytes) -> None:
        """Record what was sent behind the last request that a connection carried."""
        may_use = self.tls and not self.decision.denied
        injection = self.context.injector.at(self.host, may_use=may_use)
        suspect = injection.without_use_in_heads(data) if injection else data
        self._report_leaks(self.context.scanner.scan(suspect), "payload")
        if not self.decision.denied:
            self.decision = _notice(Reason.BAD_REQUEST)
        detail = f"{len(data)} bytes after the last request were not sent"
        self.record(self.decision, detail, **(FOLDED if self._has_alarmed else {}))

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
            now, stands = before, True
        else:
            is_alike = (now.uninspected, now.asks) == (before.uninspected, before.asks)
            stands = is_alike and not now.denied
        if stands and all(exchange.follow_new_policy() for exchange in self.open_exchanges):
            self.decision = now
            return True
        self.record(_notice(Reason.POLICY_CHANGED), None)
        self.cut("the policy changed")
        return False

    def cut(self, ending: str, final_reply: Reply | None = None) -> None:
        self.ending = ending
        for exchange in self.open_exchanges:
            exchange.cut()
        self.hang_up(final_reply)
        if self.task:
            self.task.cancel()

    def record(self, decision: Decision, detail: str | None, **fields: object) -> None:
        self.is_recorded = True
        fields["detail"] = detail or decision.detail
        self.context.recorder.decision("tcp", decision, self.host, self.port, **fields)

    def record_end(
        self, gate: Gate[Any], outbound_event: int, problem: str | None, **fields: object
    ) -> None:
        """Log how a request or a relay ended, once it had been let out."""
        decision = gate.decision
        problem = f"it was cut: {decision.reason}" if decision.denied else problem
        self.context.recorder.event(
            "response",
            Severity.NOTICE if problem else Severity.INFO,
            request=outbound_event,
            host=self.host,
            port=self.port,
            address=forward.address if (forward := decision.forward) else self.upstream.address,
            **fields,
            request_bytes=gate.request_bytes,
            response_bytes=gate.response_bytes,
            complete=problem is None,
            detail=problem,
        )

    def close(self) -> None:
        self._timer.cancel()
        self._registry.discard(self)
        for exchange in list(self.open_exchanges):
            exchange.close(self.ending)
        if not self.is_recorded:
            is_held = self.decision.asks and not self.decision.denied
            last = unapproved(self.decision, self.ending) if is_held else self.decision
            self.record(last, self._explain_silence())

    def _explain_silence(self) -> str:
        cause = unsupported.other_application(self._hello)
        if self._may_await_greeting and time.monotonic() - self.last_active > _SHORTEST_WAIT:
            cause = cause or unsupported.awaited_greeting(self.port)
        if cause is None:
            return self.why_unused
        if self.decision.denied:
            return self._with_remedy(cause)
        return self.context.report_unsupported(self.host, self.port, self._with_remedy(cause))

    def _with_remedy(self, cause: str) -> str:
        curable = (*CURED_BY_A_RULE, Reason.NOT_HTTP, Reason.ALLOW_RULE)
        if self.decision.reason not in curable or self.context.policy.replay:
            return cause
        return unsupported.with_tcp_rule(cause, self.context.policy, self.host, self.port)

    def _set_timer(self) -> None:
        seconds = min(self._head_timeout, unsupported.patience_at(self.port)) / 4
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check_time)

    def _check_time(self) -> None:
        now, idle_timeout = time.monotonic(), self.context.policy.idle_timeout
        silence = now - self.last_active
        try:
            if self.is_delayed():
                self.last_active = now
                self._set_timer()
            elif self.head_began is not None and now - self.head_began > self._head_timeout:
                detail = f"the handshake or the request's head took over {self._head_timeout:g} s"
                self.cut(detail, self.refuse(Reason.TOO_SLOW, b"", detail))
            elif silence > idle_timeout and self.head_began is None:
                self._time_out(f"nothing was sent either way for {idle_timeout:g} s")
            elif self._may_await_greeting and silence > unsupported.patience_at(self.port):
                self.cut("the client sent nothing")
            else:
                self._set_timer()
        except Exception as error:
            self.context.trial.fail(error)

    def _time_out(self, detail: str) -> None:
        was_in_use = self.open_exchanges or self.decision.uninspected
        severity = Severity.NOTICE if was_in_use else Severity.INFO
        self.context.recorder.note(
            "limit", severity, limit="idle", host=self.host, port=self.port, detail=detail
        )
        final_reply = None
        for exchange in self.open_exchanges:
            final_reply = exchange.time_out(detail) or final_reply
        self.cut(detail, final_reply)

    def _tighten(self, refusal: Decision) -> None:
        self.is_faulty = True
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
