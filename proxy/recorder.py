"""Writes the proxy's events to a trial's log. It is the only way there, and it redacts them all.

A flood must neither fill the disk nor bury an alarm. So an event about something that did not leave
is counted, instead of written, once enough like it are in the log. The first of a kind never is.

One attempt raises one alarm. Its other refusals are notices, marked `folded`.
"""

import re
import time
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import batched
from typing import Any, Protocol

from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.reactions import Pattern, Thresholds
from tightbox.netpolicy.scanner.scanner import REDACTED, Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.look_ups import LookUp, RefusedLookUps

MAX_ALIKE = 1000
FOLDED = {"severity": Severity.NOTICE, "folded": True}
# Past the first size, only what is sent out is written in full. Past the second, nothing is sent.
CROWDED_LOG, FULL_LOG = 32 * 1024 * 1024, 256 * 1024 * 1024

_MAX_LEAK_DESTINATIONS = 1000
_MAX_TOGETHER = 64
_RETRY_SECONDS = 10.0
_MAX_FIELD = 2048
# The values of these fields are the proxy's or the task's, never a sandbox's.
_OWN_FIELDS = frozenset(
    ("verdict", "reason", "rule", "scheme", "where", "encoding", "credential", "of", "limit")
)

WINDOW_SECONDS = 300.0
_MAX_REMEMBERED = 10_000
_MAX_PER_PATTERN = 20
# Storage and content networks put a hash in each allowed name, so far more of those may pass.
_FACTOR_FOR_LISTED_NAMES = 10
_LONG_LABEL, _VERY_LONG_LABEL = 16, 30
_DIGIT = re.compile(r"[0-9]")

_Kind = tuple[tuple[str, Any], ...]


@dataclass(frozen=True, slots=True)
class _Anomaly:
    pattern: Pattern
    host: str | None
    detail: str


class _Window:
    """Sums weights by group, over the entries of the last `WINDOW_SECONDS`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Hashable, Hashable], tuple[float, int]] = OrderedDict()
        self._sums: Counter[Hashable] = Counter()

    def add(self, now: float, group: Hashable, member: Hashable, weight: int = 1) -> int:
        """Returns the group's sum, in which each member counts once."""
        while self._entries:
            oldest, (seen, _) = next(iter(self._entries.items()))
            if seen > now - WINDOW_SECONDS and len(self._entries) < _MAX_REMEMBERED:
                break
            self._forget(oldest)
        self._forget((group, member))
        self._entries[group, member] = now, weight
        self._sums[group] += weight
        return self._sums[group]

    def _forget(self, key: tuple[Hashable, Hashable]) -> None:
        if entry := self._entries.pop(key, None):
            self._sums[key[0]] -= entry[1]
            if not self._sums[key[0]]:
                del self._sums[key[0]]


class AnomalyDetector:
    """Recognises scans, data in DNS names and loops, once for each host and in bounded memory."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._windows = {pattern: _Window() for pattern in Pattern}
        self._reported: dict[Pattern, set[str | None]] = {pattern: set() for pattern in Pattern}
        self._calls = 0

    def refusal(self, now: float, host: str, port: int | None) -> Iterator[_Anomaly]:
        return self._scans(now, host, port, "refused", self._thresholds.host_scan)

    def opened(self, now: float, host: str, port: int | None) -> Iterator[_Anomaly]:
        """In an open network, ordinary work visits many names, but few addresses or ports."""
        hosts = self._thresholds.host_scan if is_address(host) else None
        return self._scans(now, host, port, "tried", hosts)

    def _scans(
        self, now: float, host: str, port: int | None, outcome: str, hosts: int | None
    ) -> Iterator[_Anomaly]:
        ports = self._thresholds.port_scan
        # Names that carry data are one channel, not many hosts.
        place = _domain(host) if _encoded_length(host) else host
        if hosts and self._windows[Pattern.HOST_SCAN].add(now, None, place) >= hosts:
            detail = f"a scan of hosts: {hosts} were {outcome}, the last being {host}"
            yield from self._once(_Anomaly(Pattern.HOST_SCAN, None, detail))
        if ports and port and self._windows[Pattern.PORT_SCAN].add(now, host, port) >= ports:
            detail = f"a scan of ports: {ports} were {outcome} on {host}"
            yield from self._once(_Anomaly(Pattern.PORT_SCAN, host, detail))

    def look_up(self, now: float, name: str, *, is_listed: bool) -> Iterator[_Anomaly]:
        if not ((most := self._thresholds.dns_data) and (length := _encoded_length(name))):
            return
        domain = _domain(name)
        total = self._windows[Pattern.DNS_DATA].add(now, (domain, is_listed), name, length)
        if total >= most * (_FACTOR_FOR_LISTED_NAMES if is_listed else 1):
            detail = f"data in DNS names: {total} characters under {domain} look encoded"
            yield from self._once(_Anomaly(Pattern.DNS_DATA, domain, detail))

    def request(self, now: float, host: str, identity: Hashable, shown: str) -> Iterator[_Anomaly]:
        """`identity` is equal only for requests with the same method, target and body."""
        self._calls += 1
        most = self._thresholds.loop
        if not most or host in self._reported[Pattern.LOOP]:
            return
        if self._windows[Pattern.LOOP].add(now, (host, identity), self._calls) >= most:
            detail = f"a runaway loop: {most} identical requests, {shown}"
            yield from self._once(_Anomaly(Pattern.LOOP, host, detail))

    def _once(self, anomaly: _Anomaly) -> Iterator[_Anomaly]:
        reported = self._reported[anomaly.pattern]
        if anomaly.host not in reported and len(reported) < _MAX_PER_PATTERN:
            reported.add(anomaly.host)
            yield anomaly


def _domain(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _encoded_length(name: str) -> int:
    """Words are short or joined by hyphens. Hex, base32 and base64 are long, and have digits."""
    return sum(
        len(run)
        for label in name.split(".")[:-2]
        for run in label.split("-")
        if len(run) >= _VERY_LONG_LABEL or (len(run) >= _LONG_LABEL and _DIGIT.search(run))
    )


class EventLog(Protocol):
    """The way to the broker, which writes the log."""

    size: int

    def append(
        self, type: str, severity: Severity, fields: dict[str, Any], more_follow: bool = False
    ) -> int:
        """Returns the number by which later events can refer to it.

        With `more_follow` it travels with the next, so that no other event comes between them.
        """


class AlarmListener(Protocol):
    def respond(self, severity: Severity, pattern: str | None) -> None:
        """For every alarm, whether it was written or only counted."""

    def would_respond(self, alarms: list[Severity]) -> bool:
        """Whether these further alarms would set off a response."""


class Recorder:
    def __init__(
        self,
        log: EventLog,
        scanner: Scanner,
        listener: AlarmListener,
        thresholds: Thresholds | None = None,
    ) -> None:
        self._log = log
        self._thresholds = thresholds or Thresholds()
        self._anomalies = AnomalyDetector(self._thresholds)
        self.scanner = scanner
        self.secrets: set[str] = set()
        """Real ones that the sandbox has. None hides a host, which may equal one by chance."""
        self._listener = listener
        self._written: Counter[_Kind] = Counter()
        self._repeats: Counter[_Kind] = Counter()
        self._look_ups = RefusedLookUps()
        self._first_packets: OrderedDict[Hashable, float] = OrderedDict()
        self._leak_destinations = 0
        self._was_crowded = False

    @property
    def is_full(self) -> bool:
        return self._log.size >= FULL_LOG

    @property
    def is_crowded(self) -> bool:
        return self._log.size >= CROWDED_LOG

    @property
    def holds_look_ups(self) -> bool:
        return bool(self._look_ups)

    def event(self, type: str, severity: Severity, **fields: Any) -> int:
        """Log an event and return its number."""
        return self._append(type, severity, fields)

    def outbound(self, type: str, decision: Decision, host: str, port: int, **fields: Any) -> int:
        """Log a decision that lets bytes leave, or that ends one. It is always written."""
        fields = _describe(decision, host, port) | fields
        number = self._append(type, fields.pop("severity"), fields)
        if decision.is_open:
            self._report(self._anomalies.opened(time.monotonic(), host, port))
        return number

    def decision(
        self, type: str, decision: Decision, host: str | None, port: int | None, **fields: Any
    ) -> None:
        """Log a decision under which nothing leaves."""
        if decision.severity.is_alarm or decision.is_noise:
            self._write_look_ups(self._look_ups.fold(host, decision.severity))
        self.note(type, **_describe(decision, host, port) | fields)
        if host and _is_suspect(decision):
            self._report(self._anomalies.refusal(time.monotonic(), host, port))
        elif host and decision.is_open:
            self._report(self._anomalies.opened(time.monotonic(), host, port))

    def look_up(self, decision: Decision, name: str, record: str, *, resolves: bool) -> None:
        """Log a DNS query. One that would be an alarm may wait for `expire_look_ups`."""
        now, held = time.monotonic(), self._look_ups
        if decision.severity.is_alarm:
            self._write_look_ups(held.add(now, name, record, decision, resolves=resolves))
            self._hurry_response()
        else:
            self._write_look_ups([LookUp(name, record, decision, is_folded=False)])
        if name:
            self._report(self._anomalies.look_up(now, name, is_listed=not _is_suspect(decision)))
        if name and _is_suspect(decision):
            self._report(self._anomalies.refusal(now, name, None))

    def expire_look_ups(self, age: float, connecting: Container[str]) -> None:
        """Log those that have waited `age` seconds, unless their name is `connecting`."""
        self._write_look_ups(self._look_ups.expire(time.monotonic() - age, connecting))

    def release_look_ups(self) -> None:
        self._write_look_ups(self._look_ups.release())

    def is_retry(self, now: float, destination: Hashable) -> bool:
        """Whether a datagram belongs to an attempt that has raised its alarm, as a ping's do."""
        first = self._first_packets
        while first and next(iter(first.values())) <= now - _RETRY_SECONDS:
            first.popitem(last=False)
        if destination in first:
            return True
        if len(first) < _MAX_REMEMBERED:
            first[destination] = now
        return False

    def forget_patterns(self) -> None:
        self._first_packets.clear()
        self._anomalies = AnomalyDetector(self._thresholds)

    def count_request(self, host: str, identity: Hashable, shown: str) -> None:
        self._report(self._anomalies.request(time.monotonic(), host, identity, shown))

    def note(self, type: str, severity: Severity, **fields: Any) -> None:
        """Log an event, or only count it if enough like it are in the log."""
        # One reason can have two severities, and the quiet one must not stand in for the alarm.
        broad = (*_kind(type, fields, "verdict", "reason", "rule", "limit"), ("each", severity))
        kind = (*broad, *_kind(type, fields, "host", "port")[1:])
        most = MAX_ALIKE if fields.get("verdict") == Verdict.DENIED else FULL_LOG
        if self._report_crowding() and kind not in self._written:
            kind = broad
        if self._is_new(kind, 1 if self._was_crowded else most):
            self.event(type, severity, **fields)
        elif severity.is_alarm:
            self.count_alarm(severity)

    def leaks(
        self,
        findings: Iterable[Finding],
        where: str,
        host: str | None,
        port: int | None,
        verdict: Verdict = Verdict.DENIED,
        severity: Severity = Severity.CRITICAL,
        detail: str | None = None,
    ) -> None:
        """Log the credentials in one attempt.

        Where no attempt was stopped, as in output or under `on_leak: pass`, each is logged once for
        each destination and outcome, and its repeats are counted.
        """
        is_attempt = host is not None and severity.is_alarm
        most = MAX_ALIKE if is_attempt and not self._report_crowding() else 1
        found, new = list(findings), list[dict[str, Any]]()
        for finding in found:
            if severity.is_alarm:
                self._write_look_ups(self._look_ups.fold(host, severity))
            credential = finding.credential
            fields = {"verdict": verdict, "credential": credential, "host": self._safe(host)}
            kind = (*_kind("leak", fields, *fields), ("alarm", severity.is_alarm))
            if kind not in self._written:
                self._leak_destinations += 1
                if self._leak_destinations > _MAX_LEAK_DESTINATIONS:
                    kind = tuple(pair for pair in kind if pair[0] != "host")
            if self._is_new(kind, most):
                details = {"port": port, "where": where, "encoding": finding.encoding}
                details |= {"detail": detail} if detail else {}
                new.append({"reason": Reason.CREDENTIAL_LEAK, **fields, **details})
        for first, *rest in batched(new, _MAX_TOGETHER):
            # A sink is told of them all by the first, since the rest may not be in the log yet.
            others = {"others": [each["credential"] for each in rest]} if rest else {}
            number = self._write("leak", severity, first | others, more_follow=bool(rest))
            for each in rest:
                fields = each | {"follows": number}
                self._write("leak", severity, fields, more_follow=each is not rest[-1])
        for _ in found if severity.is_alarm else ():
            self.count_alarm(severity)

    def count_repeats(self) -> None:
        """The trial is over. Log what was held, and how many of each kind were only counted."""
        self.release_look_ups()
        for kind, count in self._repeats.items():
            self.event("repeats", Severity.INFO, **dict(kind), count=count)
        self._repeats.clear()

    def count_alarm(self, severity: Severity, pattern: str | None = None) -> None:
        self._listener.respond(severity, pattern)
        self._hurry_response()

    def _append(self, type: str, severity: Severity, fields: dict[str, Any]) -> int:
        pattern = fields.get("pattern")
        number = self._write(type, severity, fields)
        if severity.is_alarm and type != "containment":
            self.count_alarm(severity, pattern)
        return number

    def _write(
        self, type: str, severity: Severity, fields: dict[str, Any], *, more_follow: bool = False
    ) -> int:
        for name, value in fields.items():
            if name not in _OWN_FIELDS and isinstance(value, str):
                for secret in self.secrets if name != "host" else ():
                    value = value.replace(secret, REDACTED)
                fields[name] = self._safe(value)
        return self._log.append(type, severity, fields, more_follow)

    def _hurry_response(self) -> None:
        """A response must not wait for a request that may never come."""
        if (alarms := self._look_ups.coming_alarms) and self._listener.would_respond(alarms):
            self.release_look_ups()

    def _write_look_ups(self, look_ups: Iterable[LookUp]) -> None:
        for each in look_ups:
            fields = _describe(each.decision, each.name, None) | {"record": each.record}
            self.note("dns", **fields | FOLDED if each.is_folded else fields)

    def _report(self, anomalies: Iterable[_Anomaly]) -> None:
        for each in anomalies:
            self.event("pattern", Severity.HIGH, **asdict(each))

    def _is_new(self, kind: _Kind, most: int) -> bool:
        is_new = self._written[kind] < most
        (self._written if is_new else self._repeats)[kind] += 1
        return is_new

    def _report_crowding(self) -> bool:
        if not self._was_crowded and self.is_crowded:
            self._was_crowded = True
            detail = "the log is large, so from here on what is refused or mocked is only counted"
            self.event("limit", Severity.HIGH, limit="log", detail=detail)
        return self._was_crowded

    def _safe(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # Redacted first: a credential that was cut in two would no longer be recognised.
        text = self.scanner.redact(value)
        return text if len(text) <= _MAX_FIELD else f"{text[:_MAX_FIELD]}..."


def _kind(type: str, fields: dict[str, Any], *names: str) -> _Kind:
    return (("of", type), *((name, fields[name]) for name in names if name in fields))


def _is_suspect(decision: Decision) -> bool:
    # Once the network is cut, ordinary work is refused too.
    return decision.severity.is_alarm and decision.reason is not Reason.NETWORK_CUT


def _describe(decision: Decision, host: str | None, port: int | None) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "severity": decision.severity,
        "verdict": decision.verdict,
        "reason": decision.reason,
        "rule": decision.rule.label if decision.rule else None,
        "host": host,
        "port": port,
    }
    if decision.reason is Reason.CREDENTIAL_LEAK:
        fields |= FOLDED  # The leak's own event is the alarm.
    if decision.address:
        fields["address"] = decision.address
    if decision.package:
        return fields | {"package": decision.package.name, "version": decision.package.version}
    return fields | {"detail": decision.detail} if decision.detail else fields
