"""Recognises scans, data in DNS names and loops among one trial's attempts, in bounded memory."""

import re
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tightbox.netpolicy.reactions import Pattern, Thresholds

WINDOW_SECONDS = 300.0

_MAX_REMEMBERED = 10_000
_MAX_PER_PATTERN = 20
# Storage and content networks put a hash in each allowed name, so far more of those may pass.
_FACTOR_FOR_LISTED_NAMES = 10
_LONG_LABEL, _VERY_LONG_LABEL = 16, 30
_DIGIT = re.compile(r"[0-9]")


@dataclass(frozen=True, slots=True)
class Anomaly:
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
    """Each pattern is reported once for each host."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._windows = {pattern: _Window() for pattern in Pattern}
        self._reported: dict[Pattern, set[str | None]] = {pattern: set() for pattern in Pattern}
        self._calls = 0

    def refusal(self, now: float, host: str, port: int | None) -> Iterator[Anomaly]:
        hosts, ports = self._thresholds.host_scan, self._thresholds.port_scan
        # Names that carry data are one channel, not many hosts.
        place = _domain(host) if _encoded_length(host) else host
        if hosts and self._windows[Pattern.HOST_SCAN].add(now, None, place) >= hosts:
            detail = f"a scan of hosts: {hosts} were refused, the last being {host}"
            yield from self._once(Anomaly(Pattern.HOST_SCAN, None, detail))
        if ports and port and self._windows[Pattern.PORT_SCAN].add(now, host, port) >= ports:
            detail = f"a scan of ports: {ports} were refused on {host}"
            yield from self._once(Anomaly(Pattern.PORT_SCAN, host, detail))

    def look_up(self, now: float, name: str, *, is_listed: bool) -> Iterator[Anomaly]:
        if not ((most := self._thresholds.dns_data) and (length := _encoded_length(name))):
            return
        domain = _domain(name)
        total = self._windows[Pattern.DNS_DATA].add(now, (domain, is_listed), name, length)
        if total >= most * (_FACTOR_FOR_LISTED_NAMES if is_listed else 1):
            detail = f"data in DNS names: {total} characters under {domain} look encoded"
            yield from self._once(Anomaly(Pattern.DNS_DATA, domain, detail))

    def request(self, now: float, host: str, identity: Hashable, shown: str) -> Iterator[Anomaly]:
        """`identity` is equal only for requests with the same method, target and body."""
        self._calls += 1
        most = self._thresholds.loop
        if not most or host in self._reported[Pattern.LOOP]:
            return
        if self._windows[Pattern.LOOP].add(now, (host, identity), self._calls) >= most:
            detail = f"a runaway loop: {most} identical requests, {shown}"
            yield from self._once(Anomaly(Pattern.LOOP, host, detail))

    def _once(self, anomaly: Anomaly) -> Iterator[Anomaly]:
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
