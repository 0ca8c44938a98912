"""The gate of one HTTP request, in no HTTP engine's types.

An adapter makes an `Exchange` of a head, and feeds it the body, which stays here. When it has held
enough it calls `advance`, and gets a permit or else asks for the `local_reply`. Only the permit
gives out a connection, the head with real credentials, and the body.
"""

import re
import weakref
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from io import BytesIO

from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.netpolicy.policy import body_for_mocks, refusal_of_body
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.approvals import Subject
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.machine import Gate, HandOver, Permit, State
from tightbox.proxy.gate.scan import MessageScan, RequestScan
from tightbox.proxy.http_types import (
    Headers,
    Reply,
    RequestHead,
    codings,
    unreachable_reply,
)
from tightbox.proxy.mocks.simulation import Simulation
from tightbox.proxy.response_ids import IdReader, OwnIds
from tightbox.proxy.secret_injection import Injection
from tightbox.proxy.tls import HTTP1, HTTP2

# Each is judged with the whole body, in a parser that trials share.
_MAX_OVERRIDES = 2
# Judging can take a microsecond for each byte, which other trials must not wait for.
_MAX_JUDGED_AT_ONCE = 16 * 1024
_METHOD = re.compile(r"[A-Z-]{1,12}")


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
    if not connection.tls and head.method.upper() == "TRACE" and connection.upstream.proxy_headers:
        detail = "TRACE could return the upstream proxy's login"
        return replace(deny(Reason.PROTOCOL_NOT_ALLOWED), detail=detail)
    if not head.overriding_methods:
        return connection.context.policy.judge(request)
    if len(overrides := dict.fromkeys(head.overriding_methods)) > _MAX_OVERRIDES:
        detail = f"it names over {_MAX_OVERRIDES} methods to override its own"
        return replace(deny(Reason.BAD_REQUEST), detail=detail)
    policy, asks, awaits_body = connection.context.policy, False, False
    denials: tuple[Rule, ...] = ()
    for method in overrides:
        overridden = policy.judge(replace(request, method=method))
        # A recording holds the request under the method that it was sent with.
        if overridden.denied and overridden.reason is not Reason.NOT_RECORDED:
            return overridden
        asks |= overridden.asks
        denials += overridden.address_denials
        awaits_body |= overridden.needs_body and overridden.reason is Reason.MOCK
    decision = policy.judge(request)
    if denials and decision.is_open:
        decision = replace(decision, address_denials=decision.address_denials + denials)
    if awaits_body and not decision.denied:
        # Once the body is there, the other method may miss its mock and be refused.
        decision = replace(decision, verdict=Verdict.MOCKED, needs_body=True)
    if asks and not decision.denied:
        decision = replace(decision, asks=True)
    return decision


class Exchange(Gate["RequestPermit"]):
    """One request and its response. The request may be fed in any state, to be scanned."""

    def __init__(self, connection: ClientConnection, head: RequestHead) -> None:
        self._connection, self.head = connection, head
        self._context = context = connection.context
        self.request = Request(
            "https" if connection.tls else "http",
            connection.host,
            connection.port,
            head.method,
            head.target,
            head.is_websocket,
            head.has_body,
            head.headers,
            own_ids=context.own_ids.get(connection.host, ()),
        )
        self.simulation = Simulation(context, head, self.request)
        # With a cycle, a large body would stay in memory until the collector came by.
        self._scan = RequestScan(weakref.proxy(self), connection, head, self.simulation.record_sent)
        size = len(connection.host) + head.size
        super().__init__(context, connection.upstream, self._judge(), size)
        self._held = BytesIO()  # Which gives its contents up without a copy.
        self._trailers: Headers = ()
        self._checksum = 0
        self._is_waiting_for_body = head.has_body
        self._is_being_judged = False
        self._outbound_event: int | None = None
        self.has_whole_response = False
        """Whether the client has been given all of it, so that any ending is a good one."""
        connection.is_recorded = True
        connection.open_exchanges.add(self)
        try:
            self._scan.scan_head()
        except BaseException:
            self.fail()
            raise
        if context.recording and not self.decision.denied:
            self.simulation.begin_recording()

    @property
    def injection(self) -> Injection | None:
        """What a response must be redacted with."""
        return self._scan.injection

    @property
    def needs_whole_body(self) -> bool:
        return self.decision.needs_body and self.state is State.SCANNING

    @property
    def held_size(self) -> int:
        """Bytes of the body in memory. One that a mock judged stays until the end."""
        return max(self._held.tell(), len(self.request.body or b""))

    def feed(self, chunk: bytes, *, promptly: bool = False) -> None:
        """Scan part of the body. `promptly` is for a client that may now wait for an answer."""
        try:
            self._checksum = zlib.crc32(chunk, self._checksum)
            # Once it is closed, nothing else would see to what the scan has put off.
            self._hold(self._scan.feed(chunk, promptly=promptly or self.state is State.CLOSED))
            if self.needs_whole_body and (
                refusal := refusal_of_body(self.decision, self.request_bytes)
            ):
                self.refuse(refusal.reason, refusal.detail)
        except BaseException:
            self.fail()
            raise

    def finish(self, trailers: Headers = ()) -> None:
        """End the request, whether or not it had a body."""
        head, host = self.head, self._connection.host
        try:
            self._is_waiting_for_body = False
            if trailers:
                self._scan.scan_trailers(trailers)
                self._trailers = trailers
            identity = hash((head.method, head.target, self._checksum, *head.ranges))
            self._context.recorder.count_request(host, identity, f"{head.method[:32]} to {host}")
            self._hold(self._scan.finish())
        except BaseException:
            self.fail()
            raise

    def abandon(self) -> None:
        """The client broke off its body. That is no fault, but what came is still searched."""
        self._scan.abandon()

    def revise(self, decision: Decision) -> None:
        if decision.denied:
            self._held = BytesIO()
            self.simulation.stand_down()
        super().revise(decision)

    def local_reply(self) -> Reply | None:
        """The answer to a request that has no valid permit, if it gets one."""
        request = self.request
        if self.decision.denied:
            if len(request.body or b"") > _MAX_JUDGED_AT_ONCE:
                # Advice judges it again several times, and the mocks have seen this body already.
                request = replace(request, body=b"")
            fault = self.head.fault(request.host, request.port)
            attempt = Attempt(request.host, request.port, request, self._overrides(), fault)
            return self._connection.refusal(self.decision, attempt)
        if self._unreachable:
            return unreachable_reply(request.host, self._unreachable)
        return self.simulation.reply()

    def unreachable(self, problem: str) -> Reply:
        """Close it, since its server could not be reached."""
        self._unreachable = problem
        self.close(problem)
        return unreachable_reply(self.request.host, problem)

    def time_out(self, detail: str) -> Reply | None:
        if not self._is_waiting_for_body:
            return None
        self.refuse(Reason.TOO_SLOW, detail)
        return self.local_reply()

    def id_reader(self, status: int, headers: Headers) -> IdReader | None:
        """What must see a response's body, if that names things stored for the trial."""
        if not (self.decision.gives_ids and 200 <= status < 300):
            return None
        own = self._context.own_ids.setdefault(self.request.host, OwnIds())
        return IdReader(own, codings(headers))

    def report_gap(self, cause: str) -> None:
        self._scan.report_gap(cause)

    def record_redaction_failure(self, cause: str) -> None:
        host, port = self.request.host, self.request.port
        self._context.recorder.note(
            "echo", Severity.HIGH, host=host, port=port, detail=f"{host}: {cause}"
        )

    def _hold(self, clean: bytes) -> None:
        is_of_use = self.allowed or self.needs_whole_body or self.decision.asks
        if is_of_use and self.state is not State.CLOSED:
            self._held.write(clean)

    def _overrides(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.head.overriding_methods))[:_MAX_OVERRIDES]

    def _judge(self) -> Decision:
        return self._scan.checked(judge_request(self._connection, self.head, self.request))

    def _can_follow(self, decision: Decision) -> bool:
        # A body that has gone cannot be judged again, by a preset that may be stricter.
        other_preset = decision.needs_body and decision.rules != self.decision.rules
        return not other_preset and self._scan.can_follow(decision)

    def _judge_body(self) -> Callable[[], Awaitable[None]] | None:
        if self._scan.awaits_whole_body:
            # The head is about to be settled, so a login that came later could not be used.
            self.feed(b"", promptly=True)
        if not self.needs_whole_body:
            return None
        if self._is_waiting_for_body:
            self.refuse(Reason.UNREADABLE_BODY, "its body had not ended when it was judged")
            return None
        held = self._held.getvalue()
        if len(held) > _MAX_JUDGED_AT_ONCE or self.head.content_encodings:
            self._is_being_judged = True
            return self._judge_large_body
        while self.needs_whole_body:
            self._adopt(*self._judge_with(held, self.decision))
        return None

    async def _judge_large_body(self) -> None:
        """The same in a thread."""
        context, held = self._context, self._held.getvalue()
        while self.needs_whole_body:
            before = self.decision
            async with context.large_body_lock:
                judge = partial(self._judge_with, held, before)
                outcome = await context.time_slice.run_in_thread(judge)
            # The policy may change meanwhile, and what the old one said is then worth nothing.
            if self.decision is before:
                self._adopt(*outcome)
        self._is_being_judged = self.state is State.CUT

    def _judge_with(self, held: bytes, decision: Decision) -> tuple[Request, Decision]:
        """By the mocks, or else by a preset, which is next if the mocks miss. Changes nothing."""
        context, request, codings = self._context, self.request, self.head.content_encodings
        if decision.verdict is not Verdict.MOCKED or request.body is not None:
            own_ids, history = context.own_ids.get(request.host, ()), context.model_history
            return request, context.policy.judge_body(decision, held, codings, own_ids, history)
        if isinstance(body := body_for_mocks(decision, held, codings), Decision):
            return request, body
        request = replace(request, body=body)
        return request, judge_request(self._connection, self.head, request)

    def _adopt(self, request: Request, decision: Decision) -> None:
        if request is self.request:
            self.revise(decision)
        elif self.state is State.SCANNING:
            self.request = request
            self.revise(self._scan.checked(decision))
            if self.allowed:
                self._scan.scan_for_server()

    def _subject(self) -> Subject:
        request, head, body = self.request, self.head, self._held.getvalue()
        is_whole = not (self._is_waiting_for_body or head.is_websocket or head.overriding_methods)
        return Subject(
            request.host, request.port, head.method, head.target, head.loggable_path, body, is_whole
        )

    def _delay(self) -> float:
        return self.simulation.pick_faults(self.decision)

    def _divert(self) -> bool:
        if not self.simulation.divert(self.decision, self.request):
            return False
        self._held = BytesIO()
        if self.simulation.has_failed:
            self.close("a fault was injected, and nothing was sent")
        return True

    def _make_permit(self) -> "RequestPermit":
        return RequestPermit(self)

    def _wind_up(self) -> None:
        self._connection.open_exchanges.remove(self)
        self._held = BytesIO()
        if self._is_waiting_for_body:
            self._scan.wind_up()
        if self._is_being_judged:
            self.refuse(Reason.UNREADABLE_BODY, "it was cut before its body had been judged")

    def _record(self) -> None:
        connection, recorder, head = self._connection, self._context.recorder, self.head
        host, port, decision = connection.host, connection.port, self.decision
        fields: dict[str, object] = {
            "scheme": self.request.scheme,
            "method": head.method,
            "path": head.loggable_path,
        }
        if head.overriding_methods:
            # They are in upper case by now, in which a credential would escape redaction.
            shown = (each if _METHOD.fullmatch(each) else "?" for each in self._overrides())
            fields["overrides"] = " ".join(shown)
        if head.is_websocket:
            fields["websocket"] = True
        if not decision.denied and (used := self._scan.credentials_used()):
            fields["credentials"] = used
        if self.allowed:
            forward = decision.forward
            fields |= {"forward": str(forward)} if forward else self._upstream.caveats
            self._outbound_event = recorder.outbound("http", decision, host, port, **fields)
        elif self._outbound_event is not None:
            fields["supersedes"] = self._outbound_event
            recorder.outbound("http", decision, host, port, **fields)
        else:
            recorder.decision("http", decision, host, port, **fields)
        self._scan.record_passed()

    def _record_end(self, problem: str | None) -> None:
        problem = None if self.has_whole_response else problem
        self.simulation.end(is_complete=problem is None, is_kept=not self.decision.denied)
        if self._unreachable:
            self.simulation.stand_down()
        if self._outbound_event is not None:
            self._connection.record_end(self, self._outbound_event, problem, status=self.status)


class RequestPermit(Permit):
    """What an adapter needs to send one request. Ask for each part only when it is written."""

    _gate: Exchange

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        connection, forward = exchange._connection, exchange.decision.forward
        self.is_local = forward is not None
        """Whether it goes to a mock's local server, with no TLS and no upstream proxy."""
        self.place = (
            (forward.address, forward.port) if forward else (connection.host, connection.port)
        )
        """Requests on one `ClientConnection` may share a connection to the same place."""
        held = exchange._held.getvalue()
        self._target, self._headers, body = exchange._scan.with_real_values(held)
        if body is not held:
            exchange._held = BytesIO()
            exchange._held.write(body)

    async def dial(self, hand_over: HandOver, multiplexed: bool = False) -> str | None:
        """Connect, with verified TLS if the client used TLS. Returns the problem, if any."""
        # Offering no more than the sandbox's client speaks leaves one translation: 2 to 1.
        protocols = (HTTP2, HTTP1) if multiplexed else (HTTP1,)
        return await self._dial(
            hand_over,
            protocols if self._gate._connection.tls else None,
            tunnel=not self._goes_to_proxy(multiplexed),
        )

    def proxy_headers(self, multiplexed: bool = False) -> Headers | None:
        """What to add, if the request goes to an upstream proxy in absolute form."""
        if self.is_valid and self._goes_to_proxy(multiplexed):
            return tuple(self._gate._upstream.proxy_headers)
        return None

    def head(self) -> tuple[str, Headers] | None:
        """The target and the headers, with any real credential in."""
        return (self._target, self._headers) if self.is_valid else None

    def take(self) -> bytes:
        """As much of the body as has been scanned and charged since the last call."""
        if not self.is_valid:
            return b""
        held, self._gate._held = self._gate._held, BytesIO()
        return held.getvalue()

    def trailers(self) -> Headers:
        return self._gate._trailers if self.is_valid else ()

    def messages(self) -> MessageScan:
        """For one kind of message on a WebSocket."""
        return MessageScan(self._gate, self._gate._scan)

    def refuse(self, reason: Reason, detail: str | None = None) -> None:
        self._gate.refuse(reason, detail)

    def note_answer(self, status: int) -> None:
        if not self.is_local:
            self._gate._upstream.note_answer(status)

    def missing_certificate(self) -> str | None:
        """Why a response broke off, if that may be it. Under TLS 1.3 a server objects that late."""
        return None if self.is_local else self._gate._upstream.missing_certificate()

    def _goes_to_proxy(self, multiplexed: bool) -> bool:
        """Without a tunnel, which many proxies give only to port 443."""
        is_plain = not (self._gate._connection.tls or multiplexed or self.is_local)
        return is_plain and self._gate._upstream.is_delegated
