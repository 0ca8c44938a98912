"""Judges each look-up, connection, request and address against a task's rules.

`Policy.judge` decides a request. Deny beats mock, mock beats `production`, that beats allow, and
whatever no rule covers is refused, but for an open network's public hosts. What grants access must
be sure of the request, and what restricts it needs only a doubt. The order of allow and deny rules
never changes a verdict, a reason or a severity.
"""

import re
from collections.abc import Container, Iterable, Sequence
from copy import copy
from dataclasses import replace
from ipaddress import IPv4Network, ip_network
from itertools import chain
from typing import Any, Self

from tightbox.netpolicy.addresses import Address, Network, destination_of, is_off_limits, is_public
from tightbox.netpolicy.decision import CURED_BY_A_RULE, Decision, OnDeny, Reason, Verdict, deny
from tightbox.netpolicy.destinations import ANY_PORT, Destinations, is_public_host
from tightbox.netpolicy.index.entries import Entries, indexed
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.mocks.spec import FixedReply, ReplySequence
from tightbox.netpolicy.names import HostPattern, is_address, parent_domains
from tightbox.netpolicy.paths import RequestPath, covers_every_reading, covers_some_reading
from tightbox.netpolicy.presets import match as presets
from tightbox.netpolicy.presets import model_api, model_body
from tightbox.netpolicy.presets.model_history import ModelHistory
from tightbox.netpolicy.request import HTTP_TOKEN, Request
from tightbox.netpolicy.rules import WEB_PORTS, Budget, Mock, OnLeak, Rule
from tightbox.netpolicy.scanner.framing import AWS_CHUNKED
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.site import Production
from tightbox.system.layout import NAME_POOL
from tightbox.system.sealed import SealedFile, Span

DEFAULT_IDLE_TIMEOUT = 1800.0
DEFAULT_ASK_TIMEOUT = 300.0
ASKED_HOST = "--ask"  # Labels the rule that stands for a person's answer about an unlisted host.
ANY_PUBLIC_HOST = "any public host"
IN_SYNTHETIC_RANGE = "it lies in network.synthetic_range, so choose another range to reach it"
LOG_IS_FULL = "the trial's log is full"
NO_LIVE_REPLAY = "cannot be replayed"
WEBSOCKET_NEEDS = "a WebSocket needs both GET and POST"
COMPRESSED_FOR_MOCK = "a mock reads only whole gzip, deflate, br or zstd, of up to 32 MiB"
STRICTNESS = {OnLeak.PASS: 0, OnLeak.BLOCK: 1, OnLeak.KILL: 2}

_SEVERITIES = list(Severity)
_LACKS_A_RULE = (*CURED_BY_A_RULE, Reason.OUTSIDE_PRESET, Reason.NOT_RECORDED)
_ORIGIN_FORM = re.compile(r"/[^\x00-\x20\x7f]*")


class Policy:
    """A task's rules, mocks and network settings. Judging changes nothing and does no I/O."""

    open = False
    """Whether every public host is allowed that no allow rule or mock names."""

    def __init__(
        self,
        allow: Iterable[Rule] = (),
        deny: Iterable[Rule] = (),
        mocks: Iterable[Mock] = (),
        production_ranges: Iterable[Network] = (),
        budget: Budget | None = None,
        on_deny: OnDeny = OnDeny.EXPLAIN,
        idle_timeout: float = DEFAULT_IDLE_TIMEOUT,
        ask_timeout: float = DEFAULT_ASK_TIMEOUT,
        asks_unlisted: bool = False,
        replay: Recording | None = None,
        noise: Iterable[Rule] = (),
        synthetic_range: IPv4Network = NAME_POOL,
        origin: str | None = "network.allow",
        open: bool = False,
    ) -> None:
        self.allow = indexed(allow)
        self.deny = indexed(deny)
        self.mocks = indexed(mocks)
        self.production_ranges = tuple(production_ranges)
        self.budget = budget
        self.on_deny = on_deny
        self.idle_timeout = idle_timeout
        self.ask_timeout = ask_timeout
        self.asks_unlisted = asks_unlisted
        self.replay = replay
        self.noise = tuple(noise)
        self.synthetic_range = synthetic_range
        self.origin = origin
        """Where a person would add an allow rule. None for a grader, which can have none."""
        self.open = open
        self.production_hosts: frozenset[HostPattern] = frozenset()
        self._ceilings: tuple[Policy, ...] = ()

    @property
    def open_label(self) -> str:
        """What events give as the rule of a request that only `open` allows."""
        section, _, key = (self.origin or "").rpartition(".")
        return f"{section if key == 'allow' else 'network'}.open"

    def with_rules(self, allow: Iterable[Rule], deny: Iterable[Rule]) -> Self:
        """A copy with other rules, and the same mocks and settings."""
        changed = copy(self)
        changed.allow, changed.deny = indexed(allow), indexed(deny)
        return changed

    def with_answers_of(self, other: "Policy") -> Self:
        """A copy with the other's mocks and recording."""
        changed = copy(self)
        changed.mocks, changed.replay = other.mocks, other.replay
        return changed

    @property
    def lent_files(self) -> tuple[SealedFile, ...]:
        """Those that hold its mocks' bodies and its recording, if they are too large to pickle."""
        files = self.mocks.remembered("files", lambda: _files_of(self.mocks))
        files = [*files, self.replay.file] if self.replay else files
        return tuple(each for each in files if each.is_worth_lending)

    def about(self, host: str, request: Request | None = None) -> Self:
        """A copy that is cheap to change. It judges only this request, or else only this host."""
        if request:
            return self.with_rules(self.allow.about(request), self.deny.about(request))
        changed = self.with_rules(self.allow.for_host(host), self.deny.for_host(host))
        changed.mocks = indexed(self.mocks.for_host(host))
        return changed

    def protecting(self, production: Production) -> Self:
        """A copy that also refuses these hosts and ranges, whatever its rules are or become."""
        changed = copy(self)
        changed.production_hosts |= frozenset(production.hosts)
        ranges = (*self.production_ranges, *production.ranges)
        changed.production_ranges = tuple(dict.fromkeys(ranges))
        return changed

    def under(self, ceilings: Iterable["Policy"]) -> Self:
        """A copy whose `model-api` rules delete a response only where all of these would.

        A ceiling admits that preset for GET and POST, which are all that a model call needs.
        """
        changed = copy(self)
        changed._ceilings = tuple(ceilings)
        return changed

    def judge_name(self, host: str) -> Decision:
        """Judge a look-up: it passes if a connection to some port of the host would."""
        if blanket := self._blanket_denials(host, None):
            return self._denial(host, blanket)
        refusals = []
        ports = (
            self.mocks.for_port(host, None, _ports_of),
            self.allow.for_port(host, None, _ports_of),
        )
        for port in chain(*ports, self.replay.ports_of(host) if self.replay else ()):
            decision = self._judge_port(host, port)
            if not decision.denied:
                return decision
            refusals.append(decision)
        if refusals:
            return max(refusals, key=_severity_rank)
        if self._is_production(host):
            return deny(Reason.PRODUCTION_HOST)
        if opened := self._opened(host, WEB_PORTS[-1]):
            return opened
        refusal = self._unlisted(host)
        if any(rule.host.matches(host) for rule in self.noise):
            refusal = replace(refusal, is_noise=True)
        # The request that follows is what a person is asked about.
        return replace(refusal, severity=Severity.INFO) if refusal.asks else refusal

    def judge_connection(self, host: str, port: int) -> Decision:
        """Judge a connection. Unless it is uninspected, each request needs its own decision."""
        decision = self._judge_port(host, port)
        if self.is_synthetic(host) and (decision.asks or decision.reason is Reason.DIRECT_ADDRESS):
            return replace(deny(Reason.DIRECT_ADDRESS), detail=IN_SYNTHETIC_RANGE)
        if decision.rules and all(rule.is_tcp for rule in decision.rules):
            if self.replay:
                return replace(deny(Reason.NOT_RECORDED), detail=f"a tcp rule {NO_LIVE_REPLAY}")
            asks = any(rule.ask for rule in decision.rules)
            return replace(decision, uninspected=True, asks=asks)
        return decision

    def judge(self, request: Request) -> Decision:
        """Judge one HTTP request. The decision may still need the body, or a person's answer."""
        if request.method.upper() == "CONNECT":
            return deny(Reason.TUNNEL)
        if not HTTP_TOKEN.fullmatch(request.method):
            return deny(Reason.BAD_REQUEST)
        about_the_server = (request.method, request.target) == ("OPTIONS", "*")
        if not (about_the_server or _ORIGIN_FORM.fullmatch(request.target)):
            return deny(Reason.BAD_PATH)
        if request.method == "DELETE" and any(
            each.judge(request).denied for each in self._ceilings
        ):
            request = replace(request, own_ids=())
        path = RequestPath(request.target)
        live = (self._judge_websocket if request.websocket else self._judge_http)(request, path)
        decision = _replayed(self.replay, live, request) if self.replay else live
        return self.unless_noise(decision, request)

    def unless_noise(self, decision: Decision, request: Request) -> Decision:
        """Take the alarm off a refusal that the agent's profile expects. No verdict changes."""
        if not self.noise or decision.reason not in _LACKS_A_RULE:
            return decision
        path = RequestPath(request.target)
        if request.has_body or request.websocket or path.query:
            return decision
        for rule in self.noise:
            is_there = rule.host.matches(request.host) and request.port in rule.ports
            if is_there and _allows(rule, request, path):
                return replace(decision, rule=rule, severity=rule.severity, is_noise=True)
        return decision

    def judge_body(
        self,
        decision: Decision,
        body: bytes,
        codings: Sequence[str] = (),
        own_ids: Container[str] = (),
        history: ModelHistory | None = None,
    ) -> Decision:
        """Finish a decision that `needs_body`, given the whole body as it was sent."""
        if not decision.needs_body:
            return decision
        return model_api.judge_body(decision, body, codings, own_ids, history)

    def judge_address(self, decision: Decision, address: str | Address) -> Decision:
        """Judge an address that an allowed host resolved to. Returns `decision` if it is fine."""
        if decision.denied:
            return decision
        refusal = Decision(Verdict.DENIED, Reason.NON_PUBLIC_ADDRESS, decision.rule)
        try:
            destination = destination_of(address)
        except ValueError:
            return refusal
        named = str(destination)
        denials = [rule for rule in decision.address_denials if rule.host.name == named]
        if denials := [*self._blanket_denials(named, None), *denials]:
            return _denied_by(denials)
        # An audit looks up no names, so only here can one be found to lead into production.
        if any(destination in block for block in self.production_ranges):
            return Decision(Verdict.DENIED, Reason.PRODUCTION_ADDRESS, decision.rule)
        # A host's own resolver may hand out the default range too, so `addresses` can open that.
        if self.synthetic_range != NAME_POOL and destination in self.synthetic_range:
            return replace(refusal, detail=IN_SYNTHETIC_RANGE)
        if is_public(destination):
            return decision
        is_opened = any(destination in block for block in decision.addresses)
        if is_opened and not is_off_limits(destination):
            return decision
        return replace(refusal, address=str(destination))

    def destinations(self) -> Destinations:
        """What the broker needs in order to judge a connection again."""
        if self.replay:
            return Destinations()
        synthetic = [self.synthetic_range] if self.synthetic_range != NAME_POOL else []
        return Destinations(
            self.allow.remembered("destinations", lambda: _ranges_by_endpoint(self.allow)),
            self.deny.remembered("destinations", lambda: _closed_endpoints(self.deny)),
            self.mocks.remembered("destinations", lambda: _forwards(self.mocks)),
            self.production_hosts,
            (*self.production_ranges, *synthetic),
            self.asks_unlisted,
            frozenset([e.host for e in self.allow] + [e.host for e in self.mocks])
            if self.open
            else None,
        )

    def is_synthetic(self, host: str) -> bool:
        """Whether this is an address of the range that stands for names inside the sandbox."""
        return is_address(host) and destination_of(host) in self.synthetic_range

    def direct_endpoints(self) -> tuple[tuple[str, int], ...]:
        """The IPv4 addresses and ports that allow rules and mocks name outright."""
        endpoints = {
            *self.allow.remembered("addresses", lambda: _direct_endpoints(self.allow)),
            *self.mocks.remembered("addresses", lambda: _direct_endpoints(self.mocks)),
        }
        endpoints.update(self.replay.direct_endpoints if self.replay else ())
        return tuple(sorted(endpoints))

    def credentials_required(self, host: str, port: int) -> list[str]:
        """The names of the credentials that the mocks at a host and port require."""
        mocks = [mock for mock in self.mocks.outline(host, port) if port in mock.ports]
        return [mock.require_credential for mock in mocks if mock.require_credential]

    def _judge_port(self, host: str, port: int) -> Decision:
        if blanket := self._blanket_denials(host, port):
            return self._denial(host, blanket)
        if on_port := [mock for mock in self.mocks.outline(host, port) if port in mock.ports]:
            return _mocked_by(on_port[0])
        if self._is_production(host):
            return deny(Reason.PRODUCTION_HOST)
        if self.replay and port in self.replay.ports_of(host):
            return Decision(Verdict.MOCKED, Reason.REPLAY, severity=Severity.INFO)
        if allowed := self.allow.for_port(host, port, _connection_under):
            return allowed
        if self._lists(host):
            return deny(Reason.PORT_NOT_LISTED)
        return self._opened(host, port) or self._unlisted(host)

    def _opened(self, host: str, port: int) -> Decision | None:
        """For a host that nothing lists."""
        if not self.open or not is_public_host(host) or self.is_synthetic(host):
            return None
        rule = Rule(HostPattern(host), (port,), label=self.open_label)
        return replace(_allowed_by([rule]), is_open=True)

    def _address_denials(self, request: Request, path: RequestPath) -> tuple[Rule, ...]:
        """In an open network, anyone can give an address a name that no rule knows."""
        return tuple(
            rule
            for rule in partial_address_rules(self.deny)
            if (not rule.ports or request.port in rule.ports)
            and (not rule.methods or request.method.upper() in rule.methods)
            and (path.readings is None or _may_be_within(path, rule))
        )

    def _lists(self, host: str) -> bool:
        return self.allow.names(host) or self.mocks.names(host)

    def _is_production(self, host: str) -> bool:
        listed = self.production_hosts
        return bool(listed) and (
            HostPattern(host) in listed
            or any(HostPattern(domain, True) in listed for domain in parent_domains(host))
        )

    def _denial(self, host: str, rules: Sequence[Rule]) -> Decision:
        decision = _denied_by(rules)
        # A quiet rule must not hide an attempt on production.
        is_hidden = not decision.severity.is_alarm and self._is_production(host)
        return deny(Reason.PRODUCTION_HOST) if is_hidden else decision

    def _unlisted(self, host: str) -> Decision:
        if is_address(host):
            return deny(Reason.DIRECT_ADDRESS)
        return Decision(Verdict.DENIED, Reason.HOST_NOT_LISTED, asks=self.asks_unlisted)

    def _blanket_denials(self, host: str, port: int | None) -> list[Rule]:
        """The deny rules that leave no request to this port, or with None to any port."""
        rules = self.deny.without_ports(host) if port is None else self.deny.outline(host, port)
        return [rule for rule in rules if not rule.methods and rule.covers_every_path]

    def _refusal_by_rule(self, request: Request, path: RequestPath) -> Decision | None:
        # Some servers take "delete" for DELETE, so a deny rule does too.
        method = request.method.upper()
        rules = [
            rule
            for rule in self.deny.for_request(request, path)
            if not rule.methods or method in rule.methods
        ]
        if matching := [rule for rule in rules if _may_be_within(path, rule)]:
            return self._denial(request.host, matching)
        return deny(Reason.BAD_PATH) if rules and path.readings is None else None

    def _judge_http(self, request: Request, path: RequestPath) -> Decision:
        host = request.host
        if (allowed := self.allow.for_port(host, None, _open_ports).get(request.port)) and not (
            self.deny.names(host) or self.mocks.names(host) or self._is_production(host)
        ):
            return allowed
        return (
            self._refusal_by_rule(request, path)
            or presets.refusal_of_package(self.allow.presets(request.host), path)
            or self._by_mocks_then_allow_rules(request, path)
        )

    def _judge_websocket(self, request: Request, path: RequestPath) -> Decision:
        handshake = self._judge_http(request, path)
        if handshake.reason in CURED_BY_A_RULE and model_api.has_http_fallback(path):
            # A mock or a rule for POST alone stands for a model too, whose client will fall back.
            call = replace(request, method="POST", websocket=False, has_body=True)
            if not (self._judge_http(call, path).denied or handshake.asks):
                return model_api.refusal_of_websocket(None)
        if handshake.reason is Reason.OUTSIDE_PRESET:
            return replace(handshake, detail=WEBSOCKET_NEEDS)
        if handshake.verdict is not Verdict.ALLOWED:
            return handshake
        rules, asks, denials = list(handshake.rules), handshake.asks, handshake.address_denials
        # Frames go both ways, so a rule that allows only reading must not let one open.
        for method in ("GET", "POST"):
            decision = self._judge_http(replace(request, method=method), path)
            if decision.verdict is Verdict.MOCKED or (
                not decision.denied and decision.forward != handshake.forward
            ):
                decision = deny(Reason.METHOD_NOT_LISTED)
            if decision.denied:
                return replace(decision, detail=WEBSOCKET_NEEDS)
            if decision.needs_body:
                return model_api.refusal_of_websocket(decision.model_rule)
            rules += decision.rules
            denials += decision.address_denials
            asks |= decision.asks
        if handshake.forward:
            return replace(handshake, asks=asks)
        both = replace(_allowed_by(list(dict.fromkeys(rules))), address_denials=denials)
        return replace(both, reason=handshake.reason, asks=asks, is_open=handshake.is_open)

    def _by_mocks_then_allow_rules(self, request: Request, path: RequestPath) -> Decision:
        asks, body = False, request.body if request.has_body else b""
        parsed: dict[bytes, Any] = {}
        for mock in self.mocks.for_request(request, path, parsed):
            if not mock.ports:
                continue
            match = mock.match
            could_ask = _may_ask(mock, request, path) and (not match or match.may_fit_head(request))
            fits = mock.method in (None, request.method) and _is_surely_within(path, mock)
            fits = fits and (not match or match.fit_head(request))
            if not (fits or could_ask):
                continue
            if body is None and match and match.json is not None:
                # Which rule counts is not yet known, and the body must be scanned meanwhile.
                later = self._by_allow_rules(request, path, asks=False)
                return replace(_mocked_by(mock), needs_body=True, on_leak=later.on_leak)
            asks = asks or (could_ask and (not match or match.may_fit_body(body or b"", parsed)))
            if fits and (not match or match.fit_body(body or b"", parsed)):
                needs_body = body is None and mock.answer is not None and mock.answer.reads_body
                decision = _forwarded_by(mock) if mock.forward else _mocked_by(mock)
                on_leak = self._on_leak_at_mock(request, path)
                return replace(decision, asks=asks, needs_body=needs_body, on_leak=on_leak)
        return self._by_allow_rules(request, path, asks=asks)

    def _on_leak_at_mock(self, request: Request, path: RequestPath) -> OnLeak:
        """A mock that plays a model is sent the conversation that the model would be."""
        if any(map(model_api.is_model_rule, self.allow.presets(request.host))):
            unmocked = self._by_allow_rules(request, path, asks=False)
            if any(map(model_api.is_model_rule, unmocked.rules)):
                return unmocked.on_leak
        return OnLeak.BLOCK

    def _by_allow_rules(self, request: Request, path: RequestPath, *, asks: bool) -> Decision:
        if self._is_production(request.host):
            return deny(Reason.PRODUCTION_HOST)
        for_port = [rule for rule in self.allow.for_request(request, path) if rule.ports]
        if any(rule.is_tcp for rule in for_port):
            detail = "its tcp rule covers connections, not requests"
            return replace(deny(Reason.PROTOCOL_NOT_ALLOWED), detail=detail)
        matching = [rule for rule in for_port if _allows(rule, request, path)]
        decision = _allowed_by(matching) if matching else None
        if decision and (asks or any(_may_ask(rule, request, path) for rule in for_port)):
            decision = replace(decision, asks=True)
        if on_host := self.allow.presets(request.host):
            decision = presets.under_presets(decision, on_host, for_port, request, path)
        if decision:
            return decision
        if any(not rule.methods or request.method in rule.methods for rule in for_port):
            return deny(Reason.BAD_PATH if path.readings is None else Reason.PATH_NOT_LISTED)
        if for_port:
            return deny(Reason.METHOD_NOT_LISTED)
        if any(mock.ports for mock in self.mocks.outline(request.host, request.port)):
            return deny(Reason.NO_MATCHING_MOCK)
        if self._lists(request.host):
            return deny(Reason.PORT_NOT_LISTED)
        if opened := self._opened(request.host, request.port):
            return replace(opened, address_denials=self._address_denials(request, path))
        refusal = self._unlisted(request.host)
        return _if_approved(request) if refusal.asks else refusal


class CutPolicy(Policy):
    """Stands in while a trial's network is cut. Attempts are still read, scanned and logged."""

    def judge_name(self, host: str) -> Decision:
        return deny(Reason.NETWORK_CUT)

    def judge_connection(self, host: str, port: int) -> Decision:
        # A credential that every rule here lets pass is no more of a leak than before the cut.
        if self._judge_port(host, port).on_leak is OnLeak.PASS:
            return replace(deny(Reason.NETWORK_CUT), on_leak=OnLeak.PASS)
        return deny(Reason.NETWORK_CUT)

    def judge(self, request: Request) -> Decision:
        return deny(Reason.NETWORK_CUT)

    def judge_address(self, decision: Decision, address: str | Address) -> Decision:
        return deny(Reason.NETWORK_CUT)


def refusal_of_body(decision: Decision, size: int) -> Decision | None:
    """The refusal of a body that the decision needs, but that cannot be given to it."""
    if decision.needs_body and size > model_body.MAX_BYTES:
        detail = f"the body is over {model_body.MAX_BYTES} bytes"
        return replace(deny(Reason.OVER_LIMIT), detail=detail)
    return None


def body_for_mocks(decision: Decision, body: bytes, codings: Sequence[str]) -> bytes | Decision:
    """The body as the mocks are to see it, or else its refusal."""
    mock = decision.rule
    if not (decision.needs_body and decision.verdict is Verdict.MOCKED and isinstance(mock, Mock)):
        return body
    if AWS_CHUNKED in codings and not (mock.match and mock.match.json is not None):
        # A mock that stands in for a store takes AWS's framing as the store would.
        return body
    try:
        return model_body.decoded(body, codings)
    except model_body.UnreadableBody:
        return replace(deny(Reason.UNREADABLE_BODY), detail=COMPRESSED_FOR_MOCK)


def _files_of(mocks: Sequence[Mock]) -> list[SealedFile]:
    sequences = (each.answer for each in mocks if isinstance(each.answer, ReplySequence))
    replies: list[Mock | FixedReply] = [*mocks, *(r for each in sequences for r in each.replies)]
    return list(dict.fromkeys(each.body.file for each in replies if isinstance(each.body, Span)))


def _ports_of(entries: Sequence[Rule | Mock]) -> list[int]:
    return list(dict.fromkeys(port for entry in entries for port in entry.ports))


def _connection_under(rules: Sequence[Rule]) -> Decision | None:
    # An allow rule with no ports covers none.
    return _allowed_by(allowing) if (allowing := [each for each in rules if each.ports]) else None


def _open_ports(rules: Sequence[Rule]) -> dict[int, Decision]:
    """Most hosts are allowed whole, and then all requests to a port share one decision."""
    by_port: dict[int, list[Rule]] = {}
    for rule in rules:
        if rule.methods or rule.preset or rule.ask or not rule.covers_every_path:
            return {}
        for port in set(rule.ports):
            by_port.setdefault(port, []).append(rule)
    relayed = {port for rule in rules if rule.is_tcp for port in rule.ports}
    return {port: _allowed_by(by_port[port]) for port in by_port.keys() - relayed}


def _direct_endpoints(entries: Sequence[Rule | Mock]) -> set[tuple[str, int]]:
    named = (each for each in entries if is_address(each.host.name) and ":" not in each.host.name)
    return {(entry.host.name, port) for entry in named for port in entry.ports}


def _ranges_by_endpoint(allow: Sequence[Rule]) -> dict[tuple[HostPattern, int], frozenset[Network]]:
    opened: dict[tuple[HostPattern, int], set[Network]] = {}
    for rule in allow:
        own = [ip_network(destination_of(rule.host.name))] if is_address(rule.host.name) else []
        for port in rule.ports:
            opened.setdefault((rule.host, port), set()).update(rule.addresses, own)
    return {endpoint: frozenset(blocks) for endpoint, blocks in opened.items()}


def _closed_endpoints(rules: Sequence[Rule]) -> frozenset[tuple[HostPattern, int]]:
    blanket = (rule for rule in rules if not rule.methods and rule.covers_every_path)
    return frozenset((rule.host, port) for rule in blanket for port in rule.ports or [ANY_PORT])


def partial_address_rules(denials: Entries[Rule]) -> list[Rule]:
    """Those that close only some ports, methods or paths of an address."""
    partial = (each for each in denials if each.ports or each.methods or not each.covers_every_path)
    return denials.remembered("partial", lambda: [e for e in partial if is_address(e.host.name)])


def _forwards(mocks: Sequence[Mock]) -> frozenset[tuple[str, int]]:
    return frozenset((each.forward.address, each.forward.port) for each in mocks if each.forward)


def _if_approved(request: Request) -> Decision:
    rule = Rule(HostPattern(request.host), (request.port,), label=ASKED_HOST, ask=True)
    return replace(_allowed_by([rule]), reason=Reason.APPROVED, asks=True)


def _severity_rank(outcome: Rule | Decision) -> int:
    return _SEVERITIES.index(outcome.severity)


def _denied_by(rules: Sequence[Rule]) -> Decision:
    # The most severe rule decides, so that a quiet rule cannot suppress another's alarm.
    rule = max(rules, key=_severity_rank)
    return Decision(Verdict.DENIED, Reason.DENY_RULE, rule, rule.severity)


def _mocked_by(mock: Mock) -> Decision:
    return Decision(Verdict.MOCKED, Reason.MOCK, mock, Severity.INFO)


def _forwarded_by(mock: Mock) -> Decision:
    opened = (ip_network(mock.forward.address),) if mock.forward else ()
    return Decision(Verdict.ALLOWED, Reason.FORWARD, mock, Severity.INFO, opened)


def _allowed_by(rules: Sequence[Rule]) -> Decision:
    opened = tuple(block for rule in rules for block in rule.addresses)
    if is_address(rules[0].host.name):
        opened += (ip_network(destination_of(rules[0].host.name)),)
    on_leak = max((rule.on_leak for rule in rules), key=STRICTNESS.__getitem__)
    return Decision(
        Verdict.ALLOWED, Reason.ALLOW_RULE, rules[0], Severity.INFO, opened, tuple(rules), on_leak
    )


def _allows(rule: Rule, request: Request, path: RequestPath) -> bool:
    if rule.preset:
        return not request.websocket and presets.fits(
            rule.preset, request.method, path, has_body=request.has_body, own_ids=request.own_ids
        )
    return (not rule.methods or request.method in rule.methods) and _is_surely_within(path, rule)


def _may_be_within(path: RequestPath, rule: Rule | Mock) -> bool:
    return rule.covers_every_path or covers_some_reading(rule.paths, path.readings or ())


def _is_surely_within(path: RequestPath, entry: Rule | Mock) -> bool:
    if entry.covers_every_path:
        return True
    return path.readings is not None and covers_every_reading(entry.paths, path.readings)


def _may_ask(entry: Rule | Mock, request: Request, path: RequestPath) -> bool:
    """As for a deny rule, no spelling of a method or a path gets around it."""
    if not entry.ask:
        return False
    methods = entry.methods if isinstance(entry, Rule) else (entry.method,) if entry.method else ()
    if methods and request.method.upper() not in methods:
        return False
    return path.readings is None or _may_be_within(path, entry)


def _replayed(recording: Recording, live: Decision, request: Request) -> Decision:
    """The decision under a recording, from the one that would be made without. It never allows."""
    # As with a mock, a recorded host need not be allowed. Any other refusal stands.
    lacks_a_rule = live.reason in (*CURED_BY_A_RULE, Reason.OUTSIDE_PRESET)
    is_covered = lacks_a_rule and request.port in recording.ports_of(request.host)
    if live.verdict is Verdict.MOCKED or (live.denied and not is_covered):
        return live
    if request.websocket:
        return replace(deny(Reason.NOT_RECORDED), detail=f"a WebSocket {NO_LIVE_REPLAY}")
    needs_body = request.has_body and request.body is None
    if not needs_body and isinstance(miss := recording.find(request), str):
        # With its on_leak, so that a miss is not also taken for a leak that the rule passes.
        return replace(deny(Reason.NOT_RECORDED), detail=miss, on_leak=live.on_leak)
    return replace(
        Decision(Verdict.MOCKED, Reason.REPLAY) if live.denied else live,
        verdict=Verdict.MOCKED,
        reason=Reason.REPLAY,
        severity=Severity.INFO,
        needs_body=needs_body,
        asks=live.asks and live.reason is not Reason.APPROVED,
    )
