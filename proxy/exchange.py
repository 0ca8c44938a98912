"""One request and its response: judge, scan, swap, record. No HTTP engine's types appear here.

An engine calls `judge_body`, `seek_approval` if the decision asks, and `admit`. It then resolves
the host and calls `commit`. Only if those last two say so may it send `outward_headers`, and then
only the bytes that `screen` returns.

What a client sends in one exchange: scanned, charged, and refused if it leaks.

The decision on one request, under every method that a server might take it for.
"""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock, OnLeak
from tightbox.netpolicy.scanner.scanner import ScanStream
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy import reply
from tightbox.proxy.approvals import Subject, unapproved
from tightbox.proxy.connection import ClientConnection
from tightbox.proxy.reply import Reply
from tightbox.proxy.request_head import Headers, RequestHead
from tightbox.proxy.secret_injection import Injection

if TYPE_CHECKING:
    from tightbox.proxy.mocks.record import ExchangeWriter
    from tightbox.proxy.mocks.serve import Logins, MockResponder


# Each is judged with the whole body, in the worker that all trials share.
_MAX_OVERRIDES = 2

MAX_JUDGED_BODY = 32 * 1024 * 1024
_MAX_OPEN_EXCHANGES = 1024


class Screening(ABC):
    def __init__(self, visit: ClientConnection, decision: Decision, head_size: int) -> None:
        self._visit, self._warden = visit, visit.warden
        self.decision = decision
        self.request_bytes = 0
        self._on_leak = decision.on_leak
        self._leaked: set[str] = set()
        self._passed: list[tuple[Finding, str]] = []
        self._uncharged = len(visit.host) + head_size
        self._is_admitted = False
        self._is_recorded = False

    @property
    def allowed(self) -> bool:
        return self.decision.verdict is Verdict.ALLOWED

    def new_scan(self) -> ScanStream:
        return self._warden.scanner.stream()

    def screen(
        self, scan: ScanStream, chunk: bytes, where: str, *, flush: bool = False, last: bool = False
    ) -> bytes:
        """Scan more of what the client sends, and return what may now go on."""
        clean = self.search(scan, chunk, where, flush=flush, last=last)
        self.request_bytes += len(chunk)
        if self._on_leak is OnLeak.PASS:
            clean = chunk
        self._charge(len(clean))
        return b"" if self.decision.denied else clean

    def count_framing(self, size: int) -> None:
        """Bytes that carry nothing to scan, but whose number and kind the client chose."""
        self.request_bytes += size
        self._charge(size)

    def search(
        self, scan: ScanStream, chunk: bytes, where: str, *, flush: bool = False, last: bool = False
    ) -> bytes:
        """Act on what a scan finds, without counting the bytes as sent."""
        clean = scan.feed(chunk)
        if last or flush:
            clean += scan.finish() if last else scan.flush()
        self._report_leaks(scan.findings, where)
        if scan.unreadable:
            self.refuse(Reason.UNREADABLE_BODY, scan.unreadable)
        return clean

    def refuse(self, reason: Reason, detail: str | None = None) -> None:
        if not self.decision.severity.is_alarm:
            self._change(replace(deny(reason), detail=detail))

    def _charge(self, size: int) -> None:
        if not self._is_admitted:
            self._uncharged += size
        elif size and self.allowed and (outcome := self._warden.spend(self.decision, size)).denied:
            self._change(outcome)

    def _scan_headers(self, headers: Headers, where: str) -> None:
        if headers:
            self._scan(b"\n".join(name + b": " + value for name, value in headers), where)

    def _scan(self, data: bytes, where: str) -> None:
        findings, unreadable = self._warden.scanner.examine(data)
        self._report_leaks(findings, where)
        if unreadable:
            self.refuse(Reason.UNREADABLE_BODY, f"{where}: {unreadable}")

    def _report_leaks(self, findings: Iterable[Finding], where: str) -> None:
        if not (new := [each for each in findings if each.credential not in self._leaked]):
            return
        self._leaked.update(each.credential for each in new)
        if self._on_leak is OnLeak.PASS:
            self._passed += [(each, where) for each in new]
            if self._is_recorded:
                self._record_passed()
            return
        self._warden.recorder.leaks(new, where, self._visit.host, self._visit.port)
        self._change(deny(Reason.CREDENTIAL_LEAK))
        if self._on_leak is OnLeak.KILL:
            self._warden.recorder.audience.kill()

    def _record_passed(self) -> None:
        visit, verdict = self._visit, self.decision.verdict
        while self._passed:
            finding, where = self._passed.pop(0)
            self._warden.recorder.leaks(
                [finding], where, visit.host, visit.port, verdict, Severity.NOTICE
            )

    def _change(self, refusal: Decision) -> None:
        was_refused, self.decision = self.decision.denied, refusal
        if self._is_recorded and not was_refused:
            self._record()

    def _stop_passing(self) -> None:
        """Credentials that were let pass are leaks after all."""
        passed, self._passed, self._leaked = self._passed, [], set()
        self._on_leak = self.decision.on_leak
        for finding, where in passed:
            self._report_leaks([finding], where)

    @abstractmethod
    def _record(self) -> None:
        """Log the decision as it now stands."""


def request_of(visit: ClientConnection, head: RequestHead) -> Request:
    return Request(
        "https" if visit.tls else "http",
        visit.host,
        visit.port,
        head.method,
        head.target,
        websocket=head.is_websocket,
        has_body=head.has_body,
        headers=head.headers,
    )


def judge(visit: ClientConnection, head: RequestHead, request: Request) -> tuple[Decision, str]:
    """Also returns the method that the decision is about."""
    if visit.is_condemned:
        return visit.decision, head.method
    if fault := head.fault(visit.host, visit.port):
        return deny(fault), head.method
    if head.method.upper() == "TRACE" and visit.upstream.proxy_headers and not visit.tls:
        detail = "TRACE could return the upstream proxy's login"
        return replace(deny(Reason.PROTOCOL_NOT_ALLOWED), detail=detail), head.method
    if len(overrides := dict.fromkeys(head.overriding_methods)) > _MAX_OVERRIDES:
        detail = f"it names over {_MAX_OVERRIDES} methods to override its own"
        return replace(deny(Reason.BAD_REQUEST), detail=detail), head.method
    policy, asks, awaits_body = visit.warden.policy, False, False
    for method in overrides:
        overridden = policy.judge(replace(request, method=method))
        # A recording holds the request under the method that it was sent with.
        if overridden.denied and overridden.reason is not Reason.NOT_RECORDED:
            return overridden, method
        asks |= overridden.asks
        awaits_body |= overridden.needs_body and overridden.reason is Reason.MOCK
    decision = policy.judge(request)
    if awaits_body and not decision.denied:
        # Once the body is there, the other method may miss its mock and be refused.
        decision = replace(decision, verdict=Verdict.MOCKED, needs_body=True)
    if asks and not decision.denied:
        decision = replace(decision, asks=True)
    return decision, head.method


class Exchange(Screening):
    def __init__(self, visit: ClientConnection, head: RequestHead) -> None:
        self._visit = visit
        self._warden = warden = visit.warden
        self.head = head
        self.request = request_of(visit, head)
        self._logins = self._find_logins() if warden.logins else None
        super().__init__(visit, self._judge(), head.size)
        self._body = warden.scanner.stream(head.content_encodings)
        self._is_body_judged = self._is_being_judged = False
        self._checksum = 0
        self._departure: int | None = None
        self.is_waiting_for_body = head.has_body
        self.response_bytes = 0
        self.status: int | None = None
        self.take: ExchangeWriter | None = None
        visit.is_recorded = True
        visit.open_exchanges.add(self)
        warden.open_exchanges += 1

        self.swap = self._find_swap()
        if self.swap and self.swap.is_closed:
            self.refuse(Reason.CREDENTIAL_LEAK, "an earlier response held a real credential")
        if warden.open_exchanges > _MAX_OPEN_EXCHANGES:
            self.refuse(Reason.OVER_LIMIT, f"over {_MAX_OPEN_EXCHANGES} requests are open")
        is_replayed = self.decision.reason is Reason.REPLAY
        if self.needs_whole_body and head.content_encodings and not is_replayed:
            self.refuse(Reason.UNREADABLE_BODY, "a body that is judged must not be compressed")
        self._scan(f"{head.method} {head.target} ".encode("latin-1") + head.authority, "url")
        self._scan_own_headers()
        if warden.tape and not (self.decision.denied or head.is_websocket):
            self.take = warden.tape.begin(self.request)

    @cached_property
    def acting(self) -> MockResponder:
        from tightbox.proxy.mocks.serve import MockResponder

        return MockResponder(self._warden, self)

    @property
    def needs_whole_body(self) -> bool:
        return self.decision.needs_body and not self.decision.denied and not self._is_body_judged

    @property
    def has_use_for_body(self) -> bool:
        is_shown = self.decision.asks and not self.decision.denied
        return self.allowed or self.needs_whole_body or is_shown

    def feed(self, chunk: bytes, *, promptly: bool = False) -> bytes:
        """Screen part of the body. `promptly` is for a client that may now wait for an answer."""
        self._checksum = zlib.crc32(chunk, self._checksum)
        if self.take and not self.decision.denied:
            self.take.sent(chunk)
        clean = self.screen(self._body, chunk, "body", flush=promptly)
        if self.needs_whole_body and self.request_bytes > MAX_JUDGED_BODY:
            self.refuse(Reason.OVER_LIMIT, f"the body is over {MAX_JUDGED_BODY} bytes")
        return clean

    def finish(self, trailers: Headers = ()) -> bytes:
        self.is_waiting_for_body = False
        self._scan_headers(trailers, "trailer")
        framing = sum(len(name) + len(value) for name, value in trailers)
        self._charge(framing)
        head, host = self.head, self._visit.host
        identity = hash((head.method, head.target, self._checksum, *head.values(b"range")))
        self._warden.recorder.count_request(host, identity, f"{head.method[:32]} to {host}")
        return self.screen(self._body, b"", "body", last=True) if self.request_bytes else b""

    def abandon(self) -> None:
        """The client broke off its body. That is no fault, but what came is still searched."""
        self._body.finish()
        self._report_leaks(self._body.findings, "body")

    def judge_body(self, held: bytes) -> None:
        """Where a rule, a mock or a recording asks for that."""
        self._match_mocks(held)
        if self.needs_whole_body:
            self.decision = self._warden.policy.judge_body(self.decision, held)
        self._is_body_judged = True

    async def judge_large_body(self, held: bytes) -> None:
        """The same, with a preset's part done in a thread."""
        warden = self._warden
        self._match_mocks(held)
        self._is_being_judged = True
        # The policy may change meanwhile, and what the old one said is then worth nothing.
        while self.needs_whole_body:
            before = self.decision
            async with warden.judging:
                outcome = await warden.turns.aside(partial(warden.policy.judge_body, before, held))
            if self.decision is before:
                self.decision = outcome
                break
        self._is_being_judged, self._is_body_judged = False, True

    async def seek_approval(self, held: bytes) -> None:
        visit, head, warden = self._visit, self.head, self._warden
        is_whole = not (self.is_waiting_for_body or head.is_websocket or head.overriding_methods)
        subject = Subject(
            visit.host, visit.port, head.method, head.target, head.loggable_path, held, is_whole
        )
        outcome = await warden.approvals.settle(self.decision, subject, warden.policy.ask_timeout)
        if not self.decision.denied:
            self.decision = outcome

    def admit(self, held: bytes = b"") -> bool:
        """Judge the body if that is still to do, and charge the budgets. Before any look-up."""
        self.judge_body(held)
        self._refuse_if_unanswered()
        self._is_admitted = True
        if self.allowed:
            self.decision = self._warden.admit(self.decision, self._uncharged)
        return self.allowed

    def commit(self) -> bool:
        """Apply the address guard and record the decision. Says whether the request may go."""
        self._refuse_if_unanswered()
        if self.allowed:
            self.decision = self._visit.upstream.guard(self.decision)
        self._record()
        return self.allowed

    def outward_headers(self) -> Headers:
        headers = self.head.headers
        # A local server never gets a real credential.
        return self.swap.outward(headers) if self.swap and not self.decision.forward else headers

    def local_reply(self) -> Reply | None:
        """The answer to a request that is mocked or refused, if it gets one."""
        decision = self.decision
        if decision.denied:
            return self._visit.refusal(decision, self._judged_method, self.head.target)
        if decision.reason is Reason.MOCK and isinstance(mock := decision.rule, Mock):
            return self.acting.answer() if mock.answer else reply.mocked(mock)
        return self.acting.answer()

    def follow_new_policy(self) -> bool:
        """Whether the new policy allows this just as far as the old one did."""
        before, now = self.decision, self._judge()
        if before.denied:
            return True
        if now.verdict is Verdict.ALLOWED:
            now = self._visit.upstream.recheck(now)
        stops_passing = self._on_leak is OnLeak.PASS and now.on_leak is not OnLeak.PASS
        # A body that has gone cannot be judged again, by a preset that may be stricter.
        other_preset = now.needs_body and now.rules != before.rules
        if now.verdict is not before.verdict or stops_passing or other_preset or now.asks:
            return False
        self.decision = now
        if now.on_leak is not OnLeak.PASS:
            self._on_leak = now.on_leak
        return True

    def echo_stopped(self, cause: str) -> None:
        visit = self._visit
        self._warden.recorder.note(
            "echo", Severity.HIGH, host=visit.host, port=visit.port, detail=f"{visit.host}: {cause}"
        )

    def close(self, problem: str | None = None) -> None:
        """Record how the exchange ended. Only the first call counts."""
        visit = self._visit
        if self not in visit.open_exchanges:
            return
        visit.open_exchanges.remove(self)
        self._warden.open_exchanges -= 1
        if self._is_being_judged:
            self.refuse(Reason.UNREADABLE_BODY, "it was cut before its body had been judged")
        if not self._is_recorded:
            self._refuse_if_unanswered()
            self._record()
        if self.take:
            self.take.end(is_complete=problem is None, is_kept=not self.decision.denied)
            self.take = None
        if self._departure is not None:
            problem = f"it was cut: {self.decision.reason}" if self.decision.denied else problem
            forward = self.decision.forward
            self._warden.recorder.event(
                "response",
                Severity.NOTICE if problem else Severity.INFO,
                request=self._departure,
                host=visit.host,
                port=visit.port,
                address=forward.address if forward else visit.upstream.address,
                status=self.status,
                request_bytes=self.request_bytes,
                response_bytes=self.response_bytes,
                complete=problem is None,
                detail=problem,
            )

    def _judge(self) -> Decision:
        decision, self._judged_method = judge(self._visit, self.head, self.request)
        return self._logins.checked(decision) if self._logins else decision

    def _match_mocks(self, held: bytes) -> None:
        if self.needs_whole_body and self.decision.verdict is Verdict.MOCKED:
            self.request = replace(self.request, body=held)
            self.decision = self._judge()
            if self.allowed:
                self._prepare_to_leave()

    def _find_logins(self) -> Logins | None:
        from tightbox.proxy.mocks.serve import Logins

        visit, warden = self._visit, self._warden
        names = warden.policy.credentials_required(visit.host, visit.port)
        planted = [warden.logins[name] for name in names if name in warden.logins]
        return Logins(planted, self.head.headers) if names else None

    def _find_swap(self) -> Injection | None:
        # A real credential travels only over verified TLS. A mock is reached by no network.
        is_local = self.decision.verdict is Verdict.MOCKED or self.decision.forward is not None
        may_use = self._visit.tls or is_local or self.decision.reason is Reason.NOT_RECORDED
        return self._warden.swaps.at(self._visit.host, may_use=may_use)

    def _scan_own_headers(self) -> None:
        headers = self.swap.without_use(self.head.headers) if self.swap else self.head.headers
        if self._logins:
            headers = self._logins.without_use(headers, self.decision)
        self._scan_headers(headers, "header")

    def _prepare_to_leave(self) -> None:
        """Its body missed the mocks. What was in order for a mock may not be for a server."""
        if self._on_leak is OnLeak.PASS and self.decision.on_leak is not OnLeak.PASS:
            self._stop_passing()
        self.swap = self._find_swap()
        self._scan_own_headers()

    def _refuse_if_unanswered(self) -> None:
        if self.decision.asks:
            self.decision = unapproved(self.decision, "it ended before anyone answered")

    def _record(self) -> None:
        visit, recorder = self._visit, self._warden.recorder
        fields: dict[str, object] = {
            "scheme": "https" if visit.tls else "http",
            "method": self.head.method,
            "path": self.head.loggable_path,
        }
        if self.head.is_websocket:
            fields["websocket"] = True
        used = self.swap.used if self.swap else []
        if self._logins:
            used = list(dict.fromkeys([*used, *self._logins.rightful(self.decision)]))
        if used and not self.decision.denied:
            fields["credentials"] = used
        self._is_recorded = True
        if self.allowed:
            forward = self.decision.forward
            fields |= {"forward": str(forward)} if forward else visit.upstream.caveats
            self._departure = recorder.departure(
                "http", self.decision, visit.host, visit.port, **fields
            )
        elif self._departure is not None:
            fields["supersedes"] = self._departure
            recorder.departure("http", self.decision, visit.host, visit.port, **fields)
        else:
            recorder.decision("http", self.decision, visit.host, visit.port, **fields)
        self._record_passed()
