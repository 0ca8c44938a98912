"""Writes the proxy's events to a trial's log. It is the only way there, and it redacts them all.

A flood must neither fill the disk nor bury an alarm. So an event about something that did not leave
is counted, instead of written, once enough like it are in the log. The first of a kind never is.
"""

import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, Protocol

from tightbox.evidence.errors import LogError
from tightbox.evidence.log import Event, LogWriter
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.reactions import Thresholds
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.anomalies import Anomaly, AnomalyDetector
from tightbox.proxy.messages import ProxyEvent

MAX_ALIKE = 1000
# Past the first size, only what is sent out is written in full. Past the second, nothing is sent.
CROWDED_LOG, FULL_LOG = 32 * 1024 * 1024, 256 * 1024 * 1024

_MAX_LEAK_DESTINATIONS = 1000
_MAX_FIELD = 2048
# The values of these fields are the proxy's or the task's, never a sandbox's.
_OWN_FIELDS = frozenset(
    ("verdict", "reason", "rule", "scheme", "where", "encoding", "credential", "of", "limit")
)

_Kind = tuple[tuple[str, Any], ...]


class EventListener(Protocol):
    """What a recorder reports to: the trial's `ProxySession`."""

    def alarm(self, event: Event) -> None: ...

    def fail(self, problem: str) -> None: ...

    def kill(self) -> None: ...

    def respond(self, severity: Severity, pattern: str | None) -> None:
        """For every alarm, whether it was written or only counted."""

    def send(self, event: ProxyEvent) -> None: ...


class Recorder:
    def __init__(
        self,
        log: LogWriter,
        scanner: Scanner,
        listener: EventListener,
        thresholds: Thresholds | None = None,
    ) -> None:
        self._log = log
        self._thresholds = thresholds or Thresholds()
        self._anomalies = AnomalyDetector(self._thresholds)
        self.scanner = scanner
        self.listener = listener
        self._written: Counter[_Kind] = Counter()
        self._repeats: Counter[_Kind] = Counter()
        self._leak_destinations = 0
        self._was_crowded = False

    @property
    def is_full(self) -> bool:
        return self._log.position.size >= FULL_LOG

    @property
    def is_crowded(self) -> bool:
        return self._log.position.size >= CROWDED_LOG

    def event(self, type: str, severity: Severity, **fields: Any) -> int:
        """Log an event and return its number. Raises `LogError` if the log did not take it."""
        safe = {
            name: value if name in _OWN_FIELDS else self._safe(value)
            for name, value in fields.items()
        }
        event = self._log.append(type, severity, **safe)
        if severity.is_alarm:
            self.listener.alarm(event)
            if type != "containment":
                self.listener.respond(severity, fields.get("pattern"))
        return int(event["seq"])

    def outbound(self, type: str, decision: Decision, host: str, port: int, **fields: Any) -> int:
        """Log a decision that lets bytes leave, or that ends one. It is always written."""
        return self.event(type, decision.severity, **_describe(decision, host, port) | fields)

    def decision(
        self, type: str, decision: Decision, host: str | None, port: int | None, **fields: Any
    ) -> None:
        """Log a decision under which nothing leaves."""
        self.note(type, decision.severity, **_describe(decision, host, port) | fields)
        # Once the network is cut, ordinary work is refused too.
        is_suspect = decision.severity.is_alarm and decision.reason is not Reason.NETWORK_CUT
        if host and type == "dns":
            self._report(self._anomalies.look_up(time.monotonic(), host, is_listed=not is_suspect))
        if host and is_suspect:
            self._report(self._anomalies.refusal(time.monotonic(), host, port))

    def forget_patterns(self) -> None:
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
            self.listener.respond(severity, None)

    def leaks(
        self,
        findings: Iterable[Finding],
        where: str,
        host: str | None,
        port: int | None,
        verdict: Verdict = Verdict.DENIED,
        severity: Severity = Severity.CRITICAL,
    ) -> None:
        """Log each credential once for each destination and outcome. Repeats are counted."""
        for finding in findings:
            fields = {
                "verdict": verdict,
                "credential": finding.credential,
                "host": self._safe(host),
            }
            kind = (*_kind("leak", fields, *fields), ("alarm", severity.is_alarm))
            if kind not in self._written:
                self._leak_destinations += 1
                if self._leak_destinations > _MAX_LEAK_DESTINATIONS:
                    kind = tuple(pair for pair in kind if pair[0] != "host")
            if self._is_new(kind, 1):
                details = {"port": port, "where": where, "encoding": finding.encoding}
                self.event("leak", severity, reason=Reason.CREDENTIAL_LEAK, **fields, **details)
            elif severity.is_alarm:
                self.listener.respond(severity, None)

    def count_repeats(self) -> None:
        """Log how many events of each kind were only counted."""
        for kind, count in self._repeats.items():
            self.event("repeats", Severity.INFO, **dict(kind), count=count)
        self._repeats.clear()

    def failure(self, error: BaseException) -> None:
        """Report a fault of the proxy's own. It closes the trial's network and voids the trial."""
        if isinstance(error, LogError):
            self.listener.fail(str(error))
            return
        # The message is left out: it may quote what the sandbox sent.
        frames = traceback.extract_tb(error.__traceback__)
        place = f" in {frames[-1].name}, line {frames[-1].lineno}" if frames else ""
        self.listener.fail(f"The proxy failed: {type(error).__name__}{place}.")

    def _report(self, anomalies: Iterable[Anomaly]) -> None:
        for each in anomalies:
            fields = {"pattern": each.pattern, "host": each.host, "detail": each.detail}
            self.event("pattern", Severity.HIGH, **fields)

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


def _describe(decision: Decision, host: str | None, port: int | None) -> dict[str, Any]:
    fields = {
        "verdict": decision.verdict,
        "reason": decision.reason,
        "rule": decision.rule.label if decision.rule else None,
        "host": host,
        "port": port,
    }
    if decision.package:
        return fields | {"package": decision.package.name, "version": decision.package.version}
    return fields | {"detail": decision.detail} if decision.detail else fields
