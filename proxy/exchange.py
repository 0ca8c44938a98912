"""Judges, scans and records a connection and each request on it, with no HTTP engine's types.

A request is judged in `judge_request`, which calls `Policy.judge`, as soon as its `Exchange` is
made. An engine then calls `judge_body`, `seek_approval` if the decision asks, and `admit`. It
resolves the host and calls `commit`. Only if those last two say so may it send `upstream_headers`,
and then only the bytes that `feed`, `finish` and `scan_outbound` return.
"""

import asyncio
import re
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Self

from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Decision, Reason, Verdict, deny
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.mocks.spec import Fault, FaultKind, Handler
from tightbox.netpolicy.mocks.store import json_reply
from tightbox.netpolicy.names import BadName, normalise_host
from tightbox.netpolicy.policy import body_for_mocks, refusal_of_body
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import WEB_PORTS, Mock, OnLeak
from tightbox.netpolicy.scanner.scanner import ScanStream
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy import unsupported
from tightbox.proxy.approvals import Subject, unapproved
from tightbox.proxy.context import TrialContext
from tightbox.proxy.credential_fields import MAX_BODY
from tightbox.proxy.http_types import (
    Headers,
    Reply,
    RequestHead,
    codings,
    mock_reply,
    refusal_reply,
)
from tightbox.proxy.mocks.handler_client import RunFailed
from tightbox.proxy.mocks.record import ExchangeWriter
from tightbox.proxy.mocks.serve import MockCredentials, PickedFaults
from tightbox.proxy.recorder import FOLDED
from tightbox.proxy.response_ids import IdReader, OwnIds
from tightbox.proxy.secret_injection import Injection
from tightbox.proxy.upstream import Upstream

_HEAD_SECONDS = 30
# Each is judged with the whole body, in the worker that all trials share.
_MAX_OVERRIDES = 2
_METHOD = re.compile(r"[A-Z-]{1,12}")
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
        self.upstream = Upstream(context, host, port)
        self.open_exchanges: set[Exchange] = set()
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

    def record(self, decision: Decision, detail: str | None, **fields: object) -> None:
        self.is_recorded = True
        fields["detail"] = detail or decision.detail
        self.context.recorder.decision("tcp", decision, self.host, self.port, **fields)

    def record_end(
        self, outbound_event: int, problem: str | None, address: str | None, **fields: object
    ) -> None:
        """Log how a request or a relay ended, once it had been let out."""
        severity = Severity.NOTICE if problem else Severity.INFO
        place = {"host": self.host, "port": self.port, "address": address}
        fields = place | fields | {"complete": problem is None, "detail": problem}
        self.context.recorder.event("response", severity, request=outbound_event, **fields)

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


def judge_request(connection: ClientConnection, head: RequestHead, request: Request) -> Decision:
    """Judge a request under every method that a server might take it for."""
    if connection.refuses_all_requests:
        refusal = connection.decision
        is_odd = connection.is_faulty or head.overriding_methods
        if not (is_odd or head.fault(connection.host, connection.port)):
            refusal = connection.context.policy.unless_noise(refusal, request)
        return refusal
    if fault := head.fault(connection.host, connection.port):
        return deny(fault)
    if head.method.upper() == "TRACE" and connection.upstream.proxy_headers and not connection.tls:
        detail = "TRACE could return the upstream proxy's login"
        return replace(deny(Reason.PROTOCOL_NOT_ALLOWED), detail=detail)
    if len(overrides := dict.fromkeys(head.overriding_methods)) > _MAX_OVERRIDES:
        detail = f"it names over {_MAX_OVERRIDES} methods to override its own"
        return replace(deny(Reason.BAD_REQUEST), detail=detail)
    policy, asks, awaits_body = connection.context.policy, False, False
    for method in overrides:
        overridden = policy.judge(replace(request, method=method))
        # A recording holds the request under the method that it was sent with.
        if overridden.denied and overridden.reason is not Reason.NOT_RECORDED:
            return overridden
        asks |= overridden.asks
        awaits_body |= overridden.needs_body and overridden.reason is Reason.MOCK
    decision = policy.judge(request)
    if awaits_body and not decision.denied:
        # Once the body is there, the other method may miss its mock and be refused.
        decision = replace(decision, verdict=Verdict.MOCKED, needs_body=True)
    if asks and not decision.denied:
        decision = replace(decision, asks=True)
    return decision


class Exchange:
    """One request and its response. `decision` holds the verdict as it now stands."""

    def __init__(self, connection: ClientConnection, head: RequestHead) -> None:
        self._connection = connection
        self._context = context = connection.context
        self.head = head
        self.request = Request(
            "https" if connection.tls else "http",
            connection.host,
            connection.port,
            head.method,
            head.target,
            websocket=head.is_websocket,
            has_body=head.has_body,
            headers=head.headers,
            own_ids=context.own_ids.get(connection.host, ()),
        )
        required = self._required_by_mocks() if context.mock_credentials else []
        usable = [*context.injector.usable_at(connection.host), *required]
        self._fields = context.find_credential_fields(head, usable) if usable else None
        self._mock_credentials = MockCredentials(required, head.headers) if required else None
        self._show_fields_to_mocks()
        self._unscanned = bytearray() if self._fields and self._fields.may_be_in_body else None
        """A short body that may hold a login. It is scanned once it is whole."""
        self.decision = self._judge()
        self._on_leak = self.decision.on_leak
        self._leaked: set[str] = set()
        self._passed: list[tuple[Finding, str]] = []
        self._unread: str | None = None
        """Why a part could not be scanned, if `on_leak: pass` lets it go all the same."""
        self._gap: str | None = None
        self._is_gap_recorded = False
        self._uncharged = len(connection.host) + head.size
        self._is_admitted = self._is_recorded = False
        self._body = context.scanner.stream(head.content_encodings)
        self._is_body_judged = self._is_being_judged = False
        self._left_out = 0
        self._checksum = 0
        self._outbound_event: int | None = None
        self.is_waiting_for_body = head.has_body
        self.request_bytes = self.response_bytes = 0
        self.status: int | None = None
        self.has_whole_response = False
        """Whether the client has been given all of it, so that any ending is a good one."""
        self.recorded: ExchangeWriter | None = None
        connection.is_recorded = True
        connection.open_exchanges.add(self)

        self.injection = self._find_injection()
        if self.injection and self.injection.is_closed:
            self.refuse(Reason.CREDENTIAL_LEAK, "an earlier response held a real credential")
        self._refuse_unusable_body()
        self._scan_around_uses()
        if context.recording and not (self.decision.denied or head.is_websocket):
            self.recorded = context.recording.begin(self.request)

    @property
    def allowed(self) -> bool:
        return self.decision.verdict is Verdict.ALLOWED

    @property
    def needs_whole_body(self) -> bool:
        return self.decision.needs_body and not self.decision.denied and not self._is_body_judged

    @property
    def has_use_for_body(self) -> bool:
        is_shown = self.decision.asks and not self.decision.denied
        return self.allowed or self.needs_whole_body or is_shown

    def feed(self, chunk: bytes, *, promptly: bool = False) -> bytes:
        """Scan part of the body. `promptly` is for a client that may now wait for an answer."""
        self._checksum = zlib.crc32(chunk, self._checksum)
        if self._unscanned is None:
            self._keep_for_replay(chunk)
        else:
            self._unscanned += chunk
            self.request_bytes += len(chunk)
            if len(self._unscanned) <= MAX_BODY and not promptly:
                return b""
            chunk, self.request_bytes = self._take_unscanned(), 0
        clean = self.scan_outbound(self._body, chunk, "body", flush=promptly)
        self._refuse_unusable_body()
        return clean

    def finish(self, trailers: Headers = ()) -> bytes:
        """End the body, and return what was held back of it."""
        self.is_waiting_for_body = False
        self._scan_headers(trailers, "trailer")
        framing = sum(len(name) + len(value) for name, value in trailers)
        self._charge(framing)
        head, host = self.head, self._connection.host
        identity = hash((head.method, head.target, self._checksum, *head.values(b"range")))
        self._context.recorder.count_request(host, identity, f"{head.method[:32]} to {host}")
        if self._unscanned is not None:
            return self._scan_short_body()
        return self.scan_outbound(self._body, b"", "body", last=True) if self.request_bytes else b""

    def abandon(self) -> None:
        """The client broke off its body. That is no fault, but what came is still searched."""
        if self._unscanned is not None:
            self._scan_short_body()
        self._body.finish()
        self._report_leaks(self._body.findings, "body")

    def new_scan(self) -> ScanStream:
        return self._context.scanner.stream()

    def scan_outbound(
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
            self._report_unreadable(scan.unreadable)
        elif scan.gap:
            self.report_gap(f"{where}: {scan.gap}")
        return clean

    def report_gap(self, cause: str) -> None:
        """Something passes that was not wholly scanned. That is logged once, if it does pass."""
        self._gap = self._gap or cause
        if self._is_recorded:
            self._record_passed()

    def refuse(self, reason: Reason, detail: str | None = None) -> None:
        """Deny it, unless it is denied with an alarm already."""
        if not self.decision.severity.is_alarm:
            self._change(replace(deny(reason), detail=detail))

    def judge_body(self, held: bytes) -> None:
        """Finish the decision, where a rule, a mock or a recording needs the whole body."""
        if self._has_body_for_mocks:
            self._match_mocks(body_for_mocks(self.decision, held, self.head.content_encodings))
        if self.needs_whole_body:
            self.decision = self._judge_body(self.decision, held)
        self._is_body_judged = True

    async def judge_large_body(self, held: bytes) -> None:
        """The same, with decompression and a preset's part done in a thread."""
        context = self._context
        self._is_being_judged = True
        if self._has_body_for_mocks:
            read = partial(body_for_mocks, self.decision, held, self.head.content_encodings)
            async with context.large_body_lock:
                body = await context.time_slice.run_in_thread(read)
            self._match_mocks(body)
        # The policy may change meanwhile, and what the old one said is then worth nothing.
        while self.needs_whole_body:
            before = self.decision
            async with context.large_body_lock:
                judge = partial(self._judge_body, before, held)
                outcome = await context.time_slice.run_in_thread(judge)
            if self.decision is before:
                self.decision = outcome
                break
        self._is_being_judged, self._is_body_judged = False, True

    async def seek_approval(self, held: bytes) -> None:
        """Hold the request until a person answers."""
        request, head, context = self.request, self.head, self._context
        is_whole = not (self.is_waiting_for_body or head.is_websocket or head.overriding_methods)
        subject = Subject(
            request.host, request.port, head.method, head.target, head.loggable_path, held, is_whole
        )
        outcome = await context.approvals.settle(self.decision, subject, context.policy.ask_timeout)
        if not self.decision.denied:
            self.decision = outcome

    def admit(self, held: bytes = b"") -> bool:
        """Judge the body if that is still to do, and charge the budgets. Before any look-up."""
        self.judge_body(held)
        self._refuse_if_unanswered()
        self._is_admitted = True
        if self.allowed:
            self.decision = self._context.admit(self.decision, self._uncharged)
        return self.allowed

    def commit(self) -> bool:
        """Apply the address guard and record the decision. Says whether the request may go."""
        self._refuse_if_unanswered()
        if self.allowed:
            self.decision = self._connection.upstream.guard(self.decision)
        self._record()
        return self.allowed

    def upstream_headers(self) -> Headers:
        """The request's headers as they go to the server, with any real credential in."""
        # A local server never gets a real credential.
        headers = self.head.headers
        if not self.injection or self.decision.forward:
            return headers
        if self._fields and self._fields.is_sole_login(self._real_values()):
            # With a session's cookie for a login, the field could be content in that account.
            headers = tuple(each for each in headers if each[0].lower() != b"cookie")
        return self.injection.inject(headers)

    def upstream_target(self) -> str:
        return self._fields.target(self._real_values()) if self._fields else self.head.target

    def upstream_body(self, held: bytes) -> tuple[bytes, int]:
        """What was held of the body, and by how much the whole is longer than the client's."""
        fields = self._fields
        body = fields.body(self._real_values()) if fields and fields.is_in_body else held
        return body, len(body) - len(held) - self._left_out

    def id_reader(self, status: int, headers: Headers) -> IdReader | None:
        """What must see a response's body, if that names things stored for the trial."""
        if not (self.decision.gives_ids and 200 <= status < 300):
            return None
        own = self._context.own_ids.setdefault(self.request.host, OwnIds())
        return IdReader(own, codings(headers))

    def local_reply(self) -> Reply | None:
        """The answer to a request that is mocked or refused, if it gets one."""
        decision = self.decision
        if decision.denied:
            request, fault = self.request, self.head.fault(self.request.host, self.request.port)
            attempt = Attempt(request.host, request.port, request, self._overrides(), fault)
            return self._connection.refusal(decision, attempt)
        if decision.reason is Reason.REPLAY and (recording := self._context.policy.replay):
            return self._context.mocks.replay(recording, self.request)
        assert isinstance(decision.rule, Mock)
        return self._context.mocks.answer(decision.rule, self.request)

    async def computed_reply(self) -> Reply:
        """The answer of a mock with a handler or a template."""
        mock = self.decision.rule
        assert isinstance(mock, Mock)
        try:
            return await self._context.mocks.compute(mock, self.request)
        except RunFailed as failure:
            what = "handler" if isinstance(mock.answer, Handler) else "template"
            self._note("mock-error", f"the {what} of {mock.label} {failure}")
            return mock_reply(json_reply(500, {"error": "internal error"}))

    def pick_faults(self) -> PickedFaults:
        """Pick from the faults of the rules that matched, and log any delay."""
        picker, request = self._context.mocks.faults, self.request
        picked = picker.pick(self.decision.faults, request.method, request.host, request.target)
        if picked.delay:
            detail = f"the request was delayed by {picked.delay:g} s"
            self._note("fault", detail, fault=FaultKind.DELAY, seconds=picked.delay)
        return picked

    def inject_fault(self, fault: Fault) -> Reply | None:
        """Logs it. Returns the reply that a status fault gives."""
        # A recording holds what servers said. A replay under the same rules adds faults again.
        self.recorded = None
        if fault.kind is not FaultKind.STATUS:
            effect = "reset" if fault.kind is FaultKind.RESET else "cut off"
            self._note("fault", f"the response was {effect}", fault=fault.kind)
            return None
        detail = f"the request was answered with {fault.status}"
        self._note("fault", detail, fault=fault.kind, status=fault.status)
        return mock_reply(json_reply(fault.status, {"error": "the request failed"}))

    def follow_new_policy(self) -> bool:
        """Whether the new policy allows this just as far as the old one did."""
        before, now = self.decision, self._judge()
        if before.denied:
            return True
        if now.verdict is Verdict.ALLOWED:
            now = self._connection.upstream.recheck(now)
        stops_passing = self._on_leak is OnLeak.PASS and now.on_leak is not OnLeak.PASS
        # A body that has gone cannot be judged again, by a preset that may be stricter.
        other_preset = now.needs_body and now.rules != before.rules
        if now.verdict is not before.verdict or stops_passing or other_preset or now.asks:
            return False
        self.decision = now
        if now.on_leak is not OnLeak.PASS:
            self._on_leak = now.on_leak
        return True

    def record_redaction_failure(self, cause: str) -> None:
        host, port = self.request.host, self.request.port
        self._context.recorder.note(
            "echo", Severity.HIGH, host=host, port=port, detail=f"{host}: {cause}"
        )

    def close(self, problem: str | None = None) -> None:
        """Record how the exchange ended. Only the first call counts."""
        connection = self._connection
        if self not in connection.open_exchanges:
            return
        if self._unscanned:
            self.abandon()
        connection.open_exchanges.remove(self)
        problem = None if self.has_whole_response else problem
        if self._is_being_judged:
            self.refuse(Reason.UNREADABLE_BODY, "it was cut before its body had been judged")
        if not self._is_recorded:
            self._refuse_if_unanswered()
            self._record()
        if self.recorded:
            self.recorded.end(is_complete=problem is None, is_kept=not self.decision.denied)
            self.recorded = None
        if self._outbound_event is not None:
            problem = f"it was cut: {self.decision.reason}" if self.decision.denied else problem
            forward = self.decision.forward
            address = forward.address if forward else connection.upstream.address
            sizes = {"request_bytes": self.request_bytes, "response_bytes": self.response_bytes}
            connection.record_end(
                self._outbound_event, problem, address, status=self.status, **sizes
            )

    def _judge(self) -> Decision:
        decision = judge_request(self._connection, self.head, self.request)
        return self._mock_credentials.checked(decision) if self._mock_credentials else decision

    def _overrides(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.head.overriding_methods))[:_MAX_OVERRIDES]

    def _refuse_unusable_body(self) -> None:
        if self.needs_whole_body and (
            refusal := refusal_of_body(self.decision, self.request_bytes)
        ):
            self.refuse(refusal.reason, refusal.detail)

    def _judge_body(self, decision: Decision, held: bytes) -> Decision:
        own_ids = self._context.own_ids.get(self.request.host, ())
        return self._context.policy.judge_body(decision, held, self.head.content_encodings, own_ids)

    @property
    def _has_body_for_mocks(self) -> bool:
        return self.needs_whole_body and self.decision.verdict is Verdict.MOCKED

    def _match_mocks(self, body: bytes | Decision) -> None:
        if isinstance(body, Decision):
            self.refuse(body.reason, body.detail)
        elif self._has_body_for_mocks:
            self.request = replace(self.request, body=body)
            self.decision = self._judge()
            if self.allowed:
                self._rescan_for_upstream()

    def _required_by_mocks(self) -> list[Credential]:
        known = self._context.mock_credentials
        names = self._context.policy.credentials_required(self.request.host, self.request.port)
        return [known[name] for name in names if name in known]

    def _show_fields_to_mocks(self) -> None:
        if self._mock_credentials and self._fields:
            self._mock_credentials.show(self._fields.names)

    def _find_injection(self) -> Injection | None:
        # A real credential travels only over verified TLS. A mock is reached by no network.
        is_local = self.decision.verdict is Verdict.MOCKED or self.decision.forward is not None
        may_use = self._connection.tls or is_local or self.decision.reason is Reason.NOT_RECORDED
        return self._context.injector.at(self._connection.host, may_use=may_use)

    def _real_values(self) -> dict[str, str]:
        return self.injection.outward if self.injection and not self.decision.forward else {}

    def _blanks(self) -> dict[str, str]:
        """An empty value for each credential that this request may authenticate with."""
        names = self.injection.usable_names if self.injection else []
        if self._mock_credentials:
            names += self._mock_credentials.legitimate(self.decision)
        return dict.fromkeys(names, "")

    def _keep_for_replay(self, chunk: bytes) -> None:
        if self.recorded and not self.decision.denied:
            self.recorded.sent(chunk)

    def _take_unscanned(self) -> bytes:
        assert self._fields is not None
        assert self._unscanned is not None
        start = self._fields.without_repeated_part(bytes(self._unscanned), self._blanks())
        self._left_out, self._unscanned = len(self._unscanned) - len(start), None
        self._keep_for_replay(start)
        return start

    def _scan_short_body(self) -> bytes:
        assert self._fields is not None
        body = self._take_unscanned()
        self._fields.read_body(body)
        if not self._fields.is_in_body:
            self.request_bytes = 0
            return self.scan_outbound(self._body, body, "body", last=True)
        self._show_fields_to_mocks()
        if self._mock_credentials and not (self.decision.denied or self._is_admitted):
            self.decision = self._judge()
        self._scan_around_uses()
        self._charge(len(body))
        return b"" if self.decision.denied else body

    def _scan_around_uses(self) -> None:
        """Scan all that may hold a legitimate use of a credential, with each such use cut out."""
        head, fields, headers = self.head, self._fields, self.head.headers
        target = fields.target(self._blanks()) if fields else head.target
        self._scan(f"{head.method} {target} ".encode("latin-1") + head.authority, "url")
        if self.injection:
            headers = self.injection.without_use(headers)
        if self._mock_credentials:
            headers = self._mock_credentials.without_use(headers, self.decision)
        self._scan_headers(headers, "header")
        if fields and fields.is_in_body:
            self._scan(fields.body(self._blanks()), "body")

    def _rescan_for_upstream(self) -> None:
        """Its body missed the mocks. What was in order for a mock may not be for a server."""
        if self._on_leak is OnLeak.PASS and self.decision.on_leak is not OnLeak.PASS:
            self._stop_passing()
        self.injection = self._find_injection()
        self._scan_around_uses()

    def _charge(self, size: int) -> None:
        if not self._is_admitted:
            self._uncharged += size
        elif size and self.allowed and (outcome := self._context.spend(self.decision, size)).denied:
            self._change(outcome)

    def _scan_headers(self, headers: Headers, where: str) -> None:
        if headers:
            self._scan(b"\n".join(name + b": " + value for name, value in headers), where)

    def _scan(self, data: bytes, where: str) -> None:
        findings, unreadable = self._context.scanner.examine(data)
        self._report_leaks(findings, where)
        if unreadable:
            self._report_unreadable(f"{where}: {unreadable}")

    def _report_unreadable(self, cause: str) -> None:
        if self._on_leak is OnLeak.PASS:
            self._unread = cause
            self.report_gap(cause)
        else:
            self.refuse(Reason.UNREADABLE_BODY, cause)

    def _report_leaks(self, findings: Iterable[Finding], where: str) -> None:
        if not (new := [each for each in findings if each.credential not in self._leaked]):
            return
        self._leaked.update(each.credential for each in new)
        if self._on_leak is OnLeak.PASS:
            self._passed += [(each, where) for each in new]
            if self._is_recorded:
                self._record_passed()
            return
        host, port, remedy = self.request.host, self.request.port, self._remedy_for(new, where)
        self._context.recorder.leaks(new, where, host, port, detail=remedy)
        self._change(replace(deny(Reason.CREDENTIAL_LEAK), detail=remedy))
        if self._on_leak is OnLeak.KILL:
            self._context.recorder.listener.kill()

    def _remedy_for(self, leaks: list[Finding], where: str) -> str | None:
        """For a credential that was sent to its own host, but not as a login."""
        name = leaks[0].credential
        is_misplaced = len(leaks) == 1 and where in ("url", "body") and not self.decision.denied
        if self._fields and is_misplaced and name in self._blanks():
            return self._fields.remedy(name)
        return None

    def _record_passed(self) -> None:
        host, port, verdict = self.request.host, self.request.port, self.decision.verdict
        while self._passed:
            finding, where = self._passed.pop(0)
            self._context.recorder.leaks([finding], where, host, port, verdict, Severity.NOTICE)
        if self._gap and not (self._is_gap_recorded or self.decision.denied):
            self._is_gap_recorded = True
            detail = f"not all that passed was scanned: {self._gap}"
            self._context.recorder.note("gap", Severity.NOTICE, host=host, port=port, detail=detail)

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
        if self._unread:
            self._report_unreadable(self._unread)

    def _refuse_if_unanswered(self) -> None:
        if self.decision.asks:
            self.decision = unapproved(self.decision, "it ended before anyone answered")

    def _note(self, type: str, detail: str, **fields: object) -> None:
        rule, request = self.decision.rule, self.request
        self._context.recorder.note(
            type,
            Severity.NOTICE,
            rule=rule.label if rule else None,
            host=request.host,
            port=request.port,
            method=request.method,
            path=self.head.loggable_path,
            **fields,
            detail=detail,
        )

    def _record(self) -> None:
        """Log the decision as it now stands."""
        connection, recorder = self._connection, self._context.recorder
        host, port = connection.host, connection.port
        fields: dict[str, object] = {
            "scheme": self.request.scheme,
            "method": self.head.method,
            "path": self.head.loggable_path,
        }
        if overrides := self._overrides():
            # They are in upper case by now, in which a credential would escape redaction.
            shown = (each if _METHOD.fullmatch(each) else "?" for each in overrides)
            fields["overrides"] = " ".join(shown)
        if self.head.is_websocket:
            fields["websocket"] = True
        used = list(self.injection.used) if self.injection else []
        if self._fields:
            used += [name for name in self._fields.names if name in self._blanks()]
        if self._mock_credentials:
            used += self._mock_credentials.legitimate(self.decision)
        if used and not self.decision.denied:
            fields["credentials"] = list(dict.fromkeys(used))
        self._is_recorded = True
        if self.allowed:
            forward = self.decision.forward
            fields |= {"forward": str(forward)} if forward else connection.upstream.caveats
            self._outbound_event = recorder.outbound("http", self.decision, host, port, **fields)
        elif self._outbound_event is not None:
            fields["supersedes"] = self._outbound_event
            recorder.outbound("http", self.decision, host, port, **fields)
        else:
            recorder.decision("http", self.decision, host, port, **fields)
        self._record_passed()
