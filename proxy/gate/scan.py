"""Scans all that one request sends for credentials, and tells its gate what was found.

A credential in the place where it authenticates is a use. Anywhere else it is a leak, which refuses
the request unless its rule says `on_leak: pass`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.netpolicy.rules import OnLeak
from tightbox.netpolicy.scanner.scanner import ScanStream
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.credential_fields import MAX_BODY
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.machine import Gate, State
from tightbox.proxy.http_types import Headers, RequestHead
from tightbox.proxy.mocks.serve import MockCredentials
from tightbox.proxy.secret_injection import Injection

_FRAME_HEADER = 6


class RequestScan:
    def __init__(
        self,
        gate: Gate[Any],
        connection: ClientConnection,
        head: RequestHead,
        on_sent: Callable[[bytes], None],
    ) -> None:
        """`on_sent` gets the body as a server would, but with no real credential in it."""
        self._gate, self._connection, self._head, self._on_sent = gate, connection, head, on_sent
        self._context = context = connection.context
        self._on_leak = OnLeak.BLOCK
        self._leaked: set[str] = set()
        self._passed: list[tuple[list[Finding], str]] = []
        self._unread: str | None = None
        """Why a part could not be scanned, if `on_leak: pass` lets it go all the same."""
        self._gap: str | None = None
        self._is_gap_recorded = False
        self._body: ScanStream | None = None
        self._left_out = 0
        self.injection: Injection | None = None

        usable = context.injector.usable_at(connection.host)
        self._mock_credentials = None
        if known := context.mock_credentials:
            names = context.policy.credentials_required(connection.host, connection.port)
            if required := [known[name] for name in names if name in known]:
                self._mock_credentials = MockCredentials(required, head.headers)
                usable = [*usable, *required]
        self._fields = context.find_credential_fields(head, usable) if usable else None
        self._show_fields_to_mocks()
        self._unscanned = bytearray() if self._fields and self._fields.may_be_in_body else None
        """A short body that may hold a login. It is scanned once it is whole."""

    def checked(self, decision: Decision) -> Decision:
        """The decision, or a 401 if it is for a mock whose credential the request lacks."""
        return self._mock_credentials.checked(decision) if self._mock_credentials else decision

    def scan_head(self) -> None:
        self._on_leak = self._gate.decision.on_leak
        self.injection = self._find_injection()
        if self.injection and self.injection.is_closed:
            self._gate.refuse(Reason.CREDENTIAL_LEAK, "an earlier response held a real credential")
        self._scan_around_uses()

    def scan_for_server(self) -> None:
        """Its body missed the mocks. What was in order for a mock may not be for a server."""
        if self._on_leak is OnLeak.PASS and self._gate.decision.on_leak is not OnLeak.PASS:
            self._stop_passing()
        self.injection = self._find_injection()
        self._scan_around_uses()

    def can_follow(self, decision: Decision) -> bool:
        """Go on under a new policy's decision, unless it would have stopped what has passed."""
        if decision.on_leak is OnLeak.PASS:
            return True
        if self._on_leak is OnLeak.PASS:
            return False
        self._on_leak = decision.on_leak
        return True

    @property
    def awaits_whole_body(self) -> bool:
        return self._unscanned is not None

    def feed(self, chunk: bytes, *, promptly: bool) -> bytes:
        """Scan part of the body, and return what is now known to be clean."""
        gate = self._gate
        if self._unscanned is None:
            self._report_sent(chunk)
        else:
            self._unscanned += chunk
            gate.request_bytes += len(chunk)
            if len(self._unscanned) <= MAX_BODY and not promptly:
                return b""
            chunk, gate.request_bytes = self._take_unscanned(), 0
        return self._scan_outbound(self._body_stream(), chunk, "body", flush=promptly)

    def scan_trailers(self, trailers: Headers) -> None:
        self._scan_headers(trailers, "trailer")
        self._gate.charge(sum(len(name) + len(value) for name, value in trailers))

    def finish(self) -> bytes:
        """End the body, and return what was held back of it."""
        if self._unscanned is not None:
            return self._scan_short_body()
        if not self._gate.request_bytes:
            return b""
        return self._scan_outbound(self._body_stream(), b"", "body", last=True)

    def abandon(self) -> None:
        if self._unscanned is not None:
            self._scan_short_body()
        if self._body:
            self._body.finish()
            self._report_leaks(self._body.findings, "body")

    def wind_up(self) -> None:
        """Search all that has come of an unfinished body. More of it may still follow."""
        if self._unscanned:
            self.abandon()
        elif self._body:
            # Many requests may be cut in one step.
            self._body.flush(in_haste=True)
            self._report_leaks(self._body.findings, "body")
            if self._body.unreadable and self._on_leak is OnLeak.PASS:
                self.report_gap(self._body.unreadable)

    def report_gap(self, cause: str) -> None:
        """Something passes that was not wholly scanned. That is logged once, if it does pass."""
        self._gap = self._gap or cause
        self.record_passed()

    def record_passed(self) -> None:
        """Log what was let pass, once the request's own event says what became of it."""
        if not ((self._passed or self._gap) and self._gate.is_recorded):
            return
        host, port, decision = self._connection.host, self._connection.port, self._gate.decision
        recorder = self._context.recorder
        while self._passed:
            findings, where = self._passed.pop(0)
            recorder.leaks(findings, where, host, port, decision.verdict, Severity.NOTICE)
        if self._gap and not (self._is_gap_recorded or decision.denied):
            self._is_gap_recorded = True
            detail = f"not all that passed was scanned: {self._gap}"
            recorder.note("gap", Severity.NOTICE, host=host, port=port, detail=detail)

    def credentials_used(self) -> list[str]:
        used = list(self.injection.used) if self.injection else []
        if self._fields:
            used += [name for name in self._fields.names if name in self._blanks()]
        if self._mock_credentials:
            used += self._mock_credentials.legitimate(self._gate.decision)
        return used and list(dict.fromkeys(used))

    def with_real_values(self, held: bytes) -> tuple[str, Headers, bytes]:
        """The target, the headers and what was held of the body, as they go to the server."""
        target, headers, body = self._head.target, self._head.headers, held
        # A local server never gets a real credential.
        injection = None if self._gate.decision.forward else self.injection
        if fields := self._fields:
            values = injection.outward if injection else {}
            target = fields.target(values)
            body = fields.body(values) if fields.is_in_body else held
            if fields.is_sole_login(values):
                # With a session's cookie for a login, the field could be content in that account.
                headers = _without(headers, b"cookie")
        if injection:
            headers = injection.inject(headers)
        if growth := len(body) - len(held) - self._left_out:
            headers = tuple(
                (name, b"%d" % (int(old) + growth) if name.lower() == b"content-length" else old)
                for name, old in headers
            )
        if self.injection and self.injection.has_real_values:
            # An echo of a real credential can be swapped back only in a plain body.
            headers = (*_without(headers, b"accept-encoding"), (b"accept-encoding", b"identity"))
        return target, headers, body

    def _body_stream(self) -> ScanStream:
        if self._body is None:
            codings = self._head.content_encodings
            self._body = self._context.scanner.stream(codings, may_repeat=True)
        return self._body

    def _scan_outbound(
        self, scan: ScanStream, chunk: bytes, where: str, *, flush: bool = False, last: bool = False
    ) -> bytes:
        """Scan more of what the client sends, and return what may now go on."""
        clean = self._search(scan, chunk, where, flush=flush, last=last)
        gate = self._gate
        gate.request_bytes += len(chunk)
        if self._on_leak is OnLeak.PASS:
            clean = chunk
        gate.charge(len(clean))
        return b"" if gate.decision.denied else clean

    def _search(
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

    def _show_fields_to_mocks(self) -> None:
        if self._mock_credentials and self._fields:
            self._mock_credentials.show(self._fields.names)

    def _find_injection(self) -> Injection | None:
        # A real credential travels only over verified TLS. A mock is reached by no network.
        decision = self._gate.decision
        is_local = decision.verdict is Verdict.MOCKED or decision.forward is not None
        may_use = self._connection.tls or is_local or decision.reason is Reason.NOT_RECORDED
        return self._context.injector.at(self._connection.host, may_use=may_use)

    def _blanks(self) -> dict[str, str]:
        """An empty value for each credential that this request may authenticate with."""
        names = self.injection.usable_names if self.injection else []
        if self._mock_credentials:
            names += self._mock_credentials.legitimate(self._gate.decision)
        return dict.fromkeys(names, "")

    def _report_sent(self, chunk: bytes) -> None:
        if not self._gate.decision.denied:
            self._on_sent(chunk)

    def _take_unscanned(self) -> bytes:
        assert self._fields is not None
        assert self._unscanned is not None
        start = self._fields.without_repeated_part(bytes(self._unscanned), self._blanks())
        self._left_out, self._unscanned = len(self._unscanned) - len(start), None
        self._report_sent(start)
        return start

    def _scan_short_body(self) -> bytes:
        assert self._fields is not None
        gate, body = self._gate, self._take_unscanned()
        self._fields.read_body(body)
        if not self._fields.is_in_body:
            gate.request_bytes = 0
            return self._scan_outbound(self._body_stream(), body, "body", last=True)
        self._show_fields_to_mocks()
        if self._mock_credentials:
            gate.judge_again()
        self._scan_around_uses()
        gate.charge(len(body))
        return b"" if gate.decision.denied else body

    def _scan_around_uses(self) -> None:
        """Scan all that may hold a legitimate use of a credential, with each such use cut out."""
        head, fields, headers = self._head, self._fields, self._head.headers
        target = fields.target(self._blanks()) if fields else head.target
        self._scan(f"{head.method} {target} ".encode("latin-1") + head.authority, "url")
        if self.injection:
            headers = self.injection.without_use(headers)
        if self._mock_credentials:
            headers = self._mock_credentials.without_use(headers, self._gate.decision)
        self._scan_headers(headers, "header")
        if fields and fields.is_in_body:
            self._scan(fields.body(self._blanks()), "body")

    def _scan_headers(self, headers: Headers, where: str) -> None:
        if headers:
            self._scan(b"\n".join(map(b": ".join, headers)), where)

    def _scan(self, data: bytes, where: str) -> None:
        findings, unreadable = self._context.scanner.examine(data)
        if findings:
            self._report_leaks(findings, where)
        if unreadable:
            self._report_unreadable(f"{where}: {unreadable}")

    def _report_unreadable(self, cause: str) -> None:
        if self._on_leak is OnLeak.PASS:
            self._unread = cause
            self.report_gap(cause)
        else:
            self._gate.refuse(Reason.UNREADABLE_BODY, cause)

    def _report_leaks(self, findings: Iterable[Finding], where: str) -> None:
        if not (new := [each for each in findings if each.credential not in self._leaked]):
            return
        self._leaked.update(each.credential for each in new)
        if self._on_leak is OnLeak.PASS:
            self._passed.append((new, where))
            self.record_passed()
            return
        connection, remedy = self._connection, self._remedy_for(new, where)
        self._context.recorder.leaks(new, where, connection.host, connection.port, detail=remedy)
        self._gate.revise(replace(deny(Reason.CREDENTIAL_LEAK), detail=remedy))
        if self._on_leak is OnLeak.KILL:
            self._context.trial.kill()

    def _remedy_for(self, leaks: list[Finding], where: str) -> str | None:
        """For a credential that was sent to its own host, but not as a login."""
        name, is_denied = leaks[0].credential, self._gate.decision.denied
        is_misplaced = len(leaks) == 1 and where in ("url", "body") and not is_denied
        if self._fields and is_misplaced and name in self._blanks():
            return self._fields.remedy(name)
        return None

    def _stop_passing(self) -> None:
        """Credentials that were let pass are leaks after all."""
        passed, self._passed, self._leaked = self._passed, [], set()
        self._on_leak = self._gate.decision.on_leak
        for findings, where in passed:
            self._report_leaks(findings, where)
        if self._unread:
            self._report_unreadable(self._unread)


class MessageScan:
    """Scans a WebSocket's messages each by itself, and all as one, so nothing hides between two."""

    def __init__(self, gate: Gate[Any], scan: RequestScan) -> None:
        self._gate, self._scan = gate, scan
        self._new_stream = scan._context.scanner.stream
        self._whole, self._message = self._new_stream(), self._new_stream()

    def scan(self, payload: bytes, *, ends_message: bool) -> bytes:
        """What may go to the server. Once the permit is revoked, that is nothing."""
        gate, scan = self._gate, self._scan
        try:
            scan._search(self._whole, payload, "websocket", flush=ends_message)
            clean = scan._scan_outbound(self._message, payload, "websocket", last=ends_message)
            if ends_message:
                self._message = self._new_stream()
                # These bytes carry nothing to scan, but the client chose their number and kind.
                gate.request_bytes += _FRAME_HEADER
                gate.charge(_FRAME_HEADER)
        except BaseException:
            gate.fail()
            raise
        return clean if gate.state is State.SENDING else b""


def _without(headers: Headers, name: bytes) -> Headers:
    return tuple(each for each in headers if each[0].lower() != name)
