"""The lists in a trial's summary. A sandbox chooses their entries, so each list has a budget."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from tightbox.evidence.log import Event, count_of
from tightbox.netpolicy.decision import Reason, Verdict

TRAFFIC_BYTES = 256 * 1024

# More than fit in a list. Each verdict has its own, so refusals cannot crowd out what was reached.
_MAX_REMEMBERED = 2048
_MAX_TOLD_APART = 65536
_VERDICTS = (Verdict.ALLOWED.value, Verdict.MOCKED.value, Verdict.DENIED.value)
_KEY_FIELDS = ("host", "port", "package", "version")
# The seal indents an entry of a top-level list by four spaces, and the closing bracket by two.
_INDENT = 4
_BRACKETS = len("[\n  ]") - len(",")

_Key = tuple[Any, ...]


class BoundedList:
    """Keeps entries until one does not fit, and counts that one and the rest.

    An entry is measured when it is appended, so it must not grow afterwards.
    """

    def __init__(self, most_bytes: int) -> None:
        self.entries: list[Any] = []
        self.omitted = 0
        self._room = most_bytes - _BRACKETS

    def append(self, entry: Any) -> bool:
        if not self.omitted:
            text = json.dumps(entry, indent=2)
            self._room -= len(",\n") + len(text) + _INDENT * (text.count("\n") + 1)
        if self._room < 0:
            self.omitted += 1
            return False
        self.entries.append(entry)
        return True


class Traffic:
    """Where a trial went and which packages it asked for, from its log's events."""

    def __init__(self) -> None:
        self._destinations = _Counts()
        self._packages = _Counts()

    def add(self, event: Event) -> None:
        verdict = event.get("verdict")
        is_repeats = event.get("type") == "repeats"
        kind = event.get("of" if is_repeats else "type")
        if any(isinstance(event.get(name), list | dict) for name in _KEY_FIELDS):
            return
        if verdict not in _VERDICTS or not _is_an_attempt(kind, event):
            return
        verdict, host = str(verdict), event.get("host")
        if host:
            count = count_of(event) if is_repeats else 1
            self._destinations.add(verdict, (host, event.get("port")), count)
        elif is_repeats and "host" not in event:
            # A crowded log counts these without saying where they went.
            self._destinations.forget((verdict, kind))
        if name := event.get("package"):
            self._packages.add(verdict, (name, event.get("version"), host), 1)

    def destinations(self) -> list[dict[str, Any]]:
        """What was reached comes first, then the most tried."""
        return self._list_destinations().entries

    def packages(self) -> list[dict[str, Any]]:
        return self._list_packages().entries

    @property
    def omitted(self) -> dict[str, int]:
        """How many entries each list lost, for the lists that lost any."""
        lost = {
            "destinations": self._list_destinations().omitted + self._destinations.forgotten,
            "packages": self._list_packages().omitted + self._packages.forgotten,
        }
        return {name: count for name, count in lost.items() if count}

    def _list_destinations(self) -> BoundedList:
        rows = []
        for verdict in _VERDICTS:
            counts = self._destinations.by_verdict[verdict]
            # A look-up has no port. One that led to a request is part of that request.
            with_port = {host for host, port in counts if port is not None}
            rows += [
                {"host": host, "port": port, "verdict": verdict, "count": count}
                for (host, port), count in counts.most_common()
                if port is not None or host not in with_port
            ]
        return _within_budget(rows)

    def _list_packages(self) -> BoundedList:
        rows = []
        for verdict in _VERDICTS:
            counts = self._packages.by_verdict[verdict]
            # Likewise, an index page has no version, and leads to a file that has one.
            with_version = {name for name, version, _ in counts if version is not None}
            rows += [
                {"name": name, "version": version, "host": host, "verdict": verdict}
                for name, version, host in sorted(counts, key=str)
                if version is not None or name not in with_version
            ]
        return _within_budget(rows)


class _Counts:
    def __init__(self) -> None:
        self.by_verdict: defaultdict[str, Counter[_Key]] = defaultdict(Counter)
        self.forgotten = 0
        self._hashes: set[int] = set()

    def add(self, verdict: str, key: _Key, count: int) -> None:
        counts = self.by_verdict[verdict]
        if key in counts or len(counts) < _MAX_REMEMBERED:
            counts[key] += count
        else:
            self.forget((verdict, *key))

    def forget(self, key: _Key) -> None:
        if hash(key) not in self._hashes:
            self.forgotten += 1
            if len(self._hashes) < _MAX_TOLD_APART:
                self._hashes.add(hash(key))


def _is_an_attempt(kind: object, event: Event) -> bool:
    if "supersedes" in event or event.get("reason") == Reason.POLICY_CHANGED:
        # The cutting of something that was counted when it began.
        return False
    if kind == "dns":
        return bool(event["verdict"] == Verdict.DENIED)
    return kind in ("http", "tcp", "packet")


def _within_budget(rows: Iterable[dict[str, Any]]) -> BoundedList:
    kept = BoundedList(TRAFFIC_BYTES // 2)
    for row in rows:
        kept.append(row)
    return kept
