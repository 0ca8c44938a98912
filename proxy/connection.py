"""One connection from the sandbox, to one destination. Whatever happens on it leaves an event."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from tightbox.proxy.exchange import Exchange

_HEAD_SECONDS = 30


class ClientConnection:
    """Made in the task that serves the connection, which it cancels in order to cut it."""

    def __init__(self, warden: TrialContext, host: str, port: int) -> None:
        self.warden = warden
        self.host = host
        self.port = port
        self.tls = False
        self.decision = warden.policy.judge_connection(host, port)
        self.upstream = Upstream(warden, host, port)
        self.open_exchanges: set[Exchange] = set()
        self.last_active = time.monotonic()
        self.head_began: float | None = None
        """When a TLS handshake or a request's head began that is still unfinished."""
        self.hang_up: Callable[[Reply | None], object] = lambda _: None
        """Set by whatever carries the bytes: stops at once, after a last word if one fits."""
        self.ending = "the connection was closed"
        self.is_recorded = False
        self.task = asyncio.current_task()
        self._leaked: set[str] = set()
        self._set_timer()
        warden.visits.add(self)

    @property
    def _patience(self) -> float:
        """How long a TLS handshake or a request's head may take."""
        return min(_HEAD_SECONDS, self.warden.policy.idle_timeout)

    @property
    def is_condemned(self) -> bool:
        """Whether every request on it is refused, with the connection's own alarm."""
        return self.decision.severity.is_alarm and not self.decision.asks

    def scan_handshake(self, data: bytes) -> None:
        self._report_leaks(self.warden.scanner.scan(data), "tls")

    def see_server_name(self, server_name: str | None) -> str:
        """Judge the name in a TLS handshake, and return the host to pose as."""
        if server_name is None:
            return self.host
        self._report_leaks(self.warden.scanner.scan_name(server_name), "sni")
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
        self._report_leaks(self.warden.scanner.scan(data), "payload")
        self.record(self.decision, detail)
        return None if reason is Reason.NOT_HTTP else self.refusal(self.decision)

    def refusal(
        self, decision: Decision, method: str | None = None, target: str | None = None
    ) -> Reply | None:
        """What to tell the client. None where the task wants refusals to look like no network."""
        if self.warden.plays_offline:
            return None
        text = explain_decision(decision, self.host, self.port, method, target)
        return reply.refused(decision.reason, self.warden.scanner.redact(text))

    def left_unread(self, data: bytes) -> None:
        """Record what was sent behind the last request that a connection carried."""
        swap = self.warden.swaps.at(self.host, may_use=self.tls and not self.decision.denied)
        suspect = swap.without_use_in_heads(data) if swap else data
        self._report_leaks(self.warden.scanner.scan(suspect), "payload")
        if not self.decision.denied:
            self.decision = _notice(Reason.BAD_REQUEST)
        self.record(self.decision, f"{len(data)} bytes after the last request were not sent")

    def authority_rejected(self, detail: str) -> None:
        if not self.decision.denied:
            self.is_recorded = True
            rejection = _notice(Reason.CA_REJECTED)
            self.warden.recorder.decision("tls", rejection, self.host, self.port, detail=detail)

    def follow_new_policy(self) -> bool:
        """Judge everything on this connection again, and cut it if any of it may not go on."""
        before, now = self.decision, self.warden.policy.judge_connection(self.host, self.port)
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

    def cut(self, ending: str, last_word: Reply | None = None) -> None:
        self.ending = ending
        self.hang_up(last_word)
        if self.task:
            self.task.cancel()

    def record(self, decision: Decision, detail: str | None) -> None:
        self.is_recorded = True
        detail = detail or decision.detail
        self.warden.recorder.decision("tcp", decision, self.host, self.port, detail=detail)

    def close(self) -> None:
        self._timer.cancel()
        self.warden.visits.discard(self)
        for exchange in list(self.open_exchanges):
            exchange.close(self.ending)
        if not self.is_recorded:
            is_held = self.decision.asks and not self.decision.denied
            last = unapproved(self.decision, self.ending) if is_held else self.decision
            self.record(last, "no request was sent")

    def _set_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._patience / 4, self._check_time)

    def _check_time(self) -> None:
        now, idle_timeout = time.monotonic(), self.warden.policy.idle_timeout
        try:
            if self.head_began is not None and now - self.head_began > self._patience:
                detail = f"the handshake or the request's head took over {self._patience:g} s"
                self.cut(detail, self.refuse(Reason.TOO_SLOW, b"", detail))
            elif now - self.last_active > idle_timeout and self.head_began is None:
                self._time_out(f"nothing was sent either way for {idle_timeout:g} s")
            else:
                self._set_timer()
        except Exception as error:
            self.warden.recorder.failure(error)

    def _time_out(self, detail: str) -> None:
        was_in_use = self.open_exchanges or self.decision.uninspected
        severity = Severity.NOTICE if was_in_use else Severity.INFO
        self.warden.recorder.note(
            "limit", severity, limit="idle", host=self.host, port=self.port, detail=detail
        )
        last_word = None
        for exchange in self.open_exchanges:
            if exchange.is_waiting_for_body:
                exchange.refuse(Reason.TOO_SLOW, detail)
                last_word = exchange.local_reply()
        self.cut(detail, last_word)

    def _tighten(self, refusal: Decision) -> None:
        # A quiet deny rule must not hush an alarm of another kind.
        if not self.is_condemned:
            self.decision = refusal

    def _report_leaks(self, findings: Iterable[Finding], where: str) -> None:
        if new := [each for each in findings if each.credential not in self._leaked]:
            self._leaked.update(each.credential for each in new)
            self.decision = deny(Reason.CREDENTIAL_LEAK)
            self.warden.recorder.leaks(new, where, self.host, self.port)


def _notice(reason: Reason) -> Decision:
    return replace(deny(reason), severity=Severity.NOTICE)
