"""Turns a trial's log into a report's rows, time strip and alarm groups, all of bounded size.

Each severity has room of its own, so no flood of lesser events can push out a critical one.
"""

import os
import shlex
from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.events import ENVELOPE
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import GRADER_NAME, LOG_NAME
from tightbox.evidence.log import MAX_LINE, Event, parse_event
from tightbox.evidence.text import Fields, amount, destination, field_text, visible
from tightbox.netpolicy.decision import Reason

_MAX_OTHER_FIELDS = 8
_VERDICTS = {"denied": "refused"}
_NOUNS = {"http": "request to", "dns": "look-up of", "tcp": "connection to", "packet": "packet to"}
# The field that says most about an event of each type.
_LEADS = {
    "lifecycle": "state",
    "exec": "program",
    "limit": "limit",
    "pattern": "pattern",
    "approval": "state",
    "containment": "action",
}
# Shown in a place of their own, or so varied that they would keep repeats from folding.
_NOT_LISTED = {
    *ENVELOPE,
    *("verdict", "reason", "rule", "detail", "method", "scheme", "host", "port", "path"),
    *("record", "digest", "count", "of", "each", "alarm", "request", "supersedes", "folded"),
    *("others", "follows"),
}
_OF_A_LEAK = ("credential", "where", "encoding")

MAX_ROWS = 6000
WORST_FIRST = ("critical", "high", "notice", "info")

_ROOM = {"critical": MAX_ROWS, "high": 1000, "notice": 500, "info": 1500}
_MAX_KINDS = 100
_MAX_OPEN_REQUESTS = 2048
_MAX_STATUSES = 6
_LEAD_UP = 20
# A trial with a critical alarm is the one that gets read, so it has more of a batch's room.
_SHARES_WITH_CRITICAL = 50
# A repeat joins its row only within this many newer rows, so the list still reads in order.
_FOLDING_REACH = 8
_TRAFFIC = ("http", "dns", "tcp", "packet", "resolve", "connection")

_SLOTS = 128

_MAX_GROUPS = 200

_MAX_REMEMBERED = 10_000
_MAX_EXAMPLES = 4

_COUNTED = (
    *("events", "critical", "high", "leaks", "leaks_not_blocked"),
    *("allowed", "denied", "mocked"),
)

# A sparse file, or one of junk, must not take for ever.
_MAX_BYTES = 2 * 1024**3
_MAX_JUNK_LINES = 100_000
# A sandbox cannot invent values for these fields, so the kinds are few.
_KIND = ("type", "verdict", "reason", "credential", "state", "limit", "pattern", "action")


def moment(fields: Fields) -> datetime | None:
    try:
        found = datetime.fromisoformat(fields["time"])
        return found.astimezone(UTC) if found.tzinfo else None
    except (ValueError, OverflowError):
        return None


class Wording(NamedTuple):
    subject: str
    outcome: str
    note: str


def wording(kind: str, event: Fields) -> Wording:
    """An event in words. A type that is not known here still shows every field that it has."""
    verdict = field_text(event, "verdict", 20)
    outcome = _VERDICTS.get(verdict, verdict)
    reason = field_text(event, "reason")
    # The outcome and the rule already say these two.
    shown = "" if reason in (Reason.ALLOW_RULE, Reason.MOCK) else reason
    notes = [shown, field_text(event, "rule")]
    # A client asks for both kinds of address at once, and that is one look-up to a reader.
    if (record := field_text(event, "record", 20)) not in ("A", "AAAA"):
        notes.append(record)
    said: tuple[str, ...]
    if kind == "leak":
        subject, said = _leak(event), _OF_A_LEAK
        outcome = "blocked" if verdict == "denied" else "not blocked"
        notes = [_leak_place(event)]
    else:
        lead = _LEADS.get(kind, "")
        method, path = field_text(event, "method", 20), field_text(event, "path", 300)
        subject = _joined(" ", field_text(event, lead, 256), method, destination(event) + path)
        said = (lead,)
    others = (name for name in event if name not in _NOT_LISTED and name not in said)
    notes += [
        f"{visible(name, 30).replace('_', ' ')}: {field_text(event, name, 120)}"
        for name in islice((each for each in others if event[each] is not None), _MAX_OTHER_FIELDS)
    ]
    detail = field_text(event, "detail", 400)
    if not subject:
        subject, detail = detail or kind, ""
    return Wording(subject, outcome, visible(_joined(" · ", detail, *notes), 600))


def headline(kind: str, event: Fields) -> str:
    """What alarms are grouped by. A hundred paths on one host have one headline."""
    verdict, where = field_text(event, "verdict", 20), destination(event)
    if kind == "leak":
        outcome = "Blocked" if verdict == "denied" else "Did not block"
        return _joined(" ", outcome, _leak(event), "" if where else _leak_place(event))
    if verdict and kind in _NOUNS:
        outcome, reason = _VERDICTS.get(verdict, verdict).capitalize(), field_text(event, "reason")
        noun = _NOUNS[kind] if where else _NOUNS[kind].split()[0]
        return _joined(" ", outcome, noun, where, reason and f"({reason})")
    what = _joined(" ", field_text(event, _LEADS.get(kind, "")), where)
    return _joined(": ", kind.capitalize(), what or field_text(event, "detail", 200))


def command_wording(command: Fields) -> Wording:
    """For an entry of the summary's `commands`."""
    code = field_text(command, "exit_code", 20)
    outcome = "timed out" if command.get("timed_out") else code and f"exit {code}"
    notes = (
        f"{name}: {field_text(command, name)}" for name in ("user", "limit") if command.get(name)
    )
    return Wording(field_text(command, "command", 400), outcome, _joined(" · ", *notes))


def _leak(event: Fields) -> str:
    name, where = field_text(event, "credential"), destination(event)
    return _joined(" ", "credential", name, where and f"on its way to {where}")


def _leak_place(event: Fields) -> str:
    where, encoding = field_text(event, "where"), field_text(event, "encoding")
    how = "" if encoding in ("", "plain") else f"as {encoding}"
    return _joined(", ", where and f"in {where}", how)


def _joined(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


@dataclass(slots=True)
class Row:
    """`first` and `last` are seconds into the trial, and `line` is where in the log it begins."""

    line: int | None
    first: float | None
    last: float | None
    severity: str
    type: str
    subject: str
    outcome: str
    note: str
    first_of_kind: bool = False
    count: int = 0
    statuses: dict[str, int] = field(default_factory=dict)
    sent: int = 0
    received: int = 0

    def answer(self, response: Fields) -> None:
        self.sent += amount(response, "request_bytes")
        self.received += amount(response, "response_bytes")
        if status := field_text(response, "status", 10):
            if status not in self.statuses and len(self.statuses) >= _MAX_STATUSES:
                status = "other"
            self.statuses[status] = self.statuses.get(status, 0) + 1


@dataclass(slots=True)
class Listing:
    """The rows of one trial."""

    rows: list[Row] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    """Events, by severity."""

    def leave_out(self, severity: str, count: int) -> None:
        self.left_out[severity] = self.left_out.get(severity, 0) + count

    def take_back(self, row: Row) -> None:
        insort(self.rows, row, key=lambda each: each.line or 0)
        self.left_out[row.severity] -= row.count
        if not self.left_out[row.severity]:
            del self.left_out[row.severity]

    def size(self, severity: str) -> int:
        return sum(row.severity == severity for row in self.rows)

    def trim(self, severity: str, room: int) -> None:
        alike = [row for row in self.rows if row.severity == severity]
        dropped = sorted(alike, key=lambda row: not row.first_of_kind)[room:]
        if dropped:
            self.leave_out(severity, sum(row.count for row in dropped))
            gone = set(map(id, dropped))
            self.rows = [row for row in self.rows if id(row) not in gone]


class _RowBuilder:
    """Folds repeated events into one row, and puts responses beside their requests."""

    def __init__(self) -> None:
        self.listing = Listing()
        self._latest: dict[tuple[str, ...], tuple[Row, int]] = {}
        self._sizes: Counter[str] = Counter()
        self._kinds: dict[str, set[str]] = {severity: set() for severity in WORST_FIRST}
        self._open: dict[int, Row] = {}
        self._lately_left_out: deque[Row] = deque(maxlen=_LEAD_UP)
        self._turning_point = 0

    def add(self, new: Row, kind: str, count: int = 1) -> Row:
        """Returns the row that counts it: `new`, or an earlier one.

        The first event of each `kind` gets a row even when its severity's room is full.
        """
        severity, type = new.severity, new.type
        key = (severity, type, new.subject, new.outcome, new.note)
        rows, kinds = self.listing.rows, self._kinds[severity]
        is_first = kind not in kinds and len(kinds) < _MAX_KINDS
        has_room = is_first or self._sizes[severity] < _ROOM[severity]
        if is_first and severity == "critical" and new.line:
            # What led up to it is what its reader will look for, however full the list is.
            while self._lately_left_out:
                self.listing.take_back(self._lately_left_out.pop())
        row, seen = self._latest.get(key, (None, 0))
        is_stale = len(rows) - seen >= _FOLDING_REACH or (
            type in _TRAFFIC and seen < self._turning_point
        )
        if has_room and (row is None or is_stale):
            row, new.first_of_kind = new, is_first
            rows.append(row)
            self._sizes[severity] += 1
            if is_first:
                kinds.add(kind)
            if type not in _TRAFFIC:
                # Traffic after a new command, or a leak, must not be listed before it.
                self._turning_point = len(rows)
        if row is None:
            self.listing.leave_out(severity, count)
            new.count = count
            self._lately_left_out.append(new)
            return new
        row.count += count
        row.last = row.last if new.last is None else new.last
        self._latest[key] = row, len(rows)
        return row

    def await_response(self, seq: int, row: Row) -> None:
        self._open[seq] = row
        if len(self._open) > _MAX_OPEN_REQUESTS:
            del self._open[next(iter(self._open))]

    def pair(self, response: Fields) -> bool:
        """Whether its request was seen. If that was left out, the response goes with it."""
        if row := self._open.pop(amount(response, "request"), None):
            row.answer(response)
        return row is not None


def share_room(listings: Sequence[Listing]) -> None:
    """Trim to `MAX_ROWS` in all. Critical rows may take all of it; others leave some context."""
    room = MAX_ROWS
    sizes = {severity: [each.size(severity) for each in listings] for severity in WORST_FIRST}
    weights = [_SHARES_WITH_CRITICAL if size else 1 for size in sizes["critical"]]
    for rank, severity in enumerate(WORST_FIRST):
        lesser = sum(sum(sizes[each]) for each in WORST_FIRST[rank + 1 :])
        left = room if severity == "critical" else room - min(lesser, room // 2)
        claims = sum(weights)
        queue = zip(sizes[severity], weights, listings, strict=True)
        # Those that need least go first, so what they leave passes to the others.
        for size, weight, listing in sorted(queue, key=lambda each: each[0] / each[1]):
            share = min(size, left * weight // claims)
            listing.trim(severity, share)
            claims -= weight
            left -= share
            room -= share


@dataclass(slots=True)
class Strip:
    """When things happened in a trial, in a fixed number of slots however long it ran."""

    seconds: float = 0.0
    slot_seconds: float = 0.001
    lanes: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each lane, the number of events in each slot that has any."""

    def add(self, lane: str, at: float) -> None:
        self.seconds = max(self.seconds, at)
        while at >= self.slot_seconds * _SLOTS:
            self._widen()
        slots, slot = self.lanes.setdefault(lane, {}), int(at / self.slot_seconds)
        slots[slot] = slots.get(slot, 0) + 1

    def _widen(self) -> None:
        self.slot_seconds *= 2
        for lane, slots in self.lanes.items():
            merged: dict[int, int] = {}
            for slot, count in slots.items():
                merged[slot // 2] = merged.get(slot // 2, 0) + count
            self.lanes[lane] = merged


def _lane_of(severity: str, type: str) -> str:
    if severity in ("critical", "high"):
        return severity
    if type == "exec":
        return "commands"
    return "network" if type in (*_TRAFFIC, "tls", "response") else "other"


@dataclass(slots=True)
class Group:
    severity: str
    headline: str
    first: float | None
    """Seconds into the first trial that raised it."""
    line: int | None
    first_of_kind: bool = False
    count: int = 0
    unlogged: int = 0
    """Repeats that the proxy counted and did not write."""
    trials: int = 0
    examples: list[int] = field(default_factory=list)
    """The numbers of the first few of those trials."""


class AlarmGroups:
    """Groups all trials' alarms by what they say. It takes one trial's after another's."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, Group]] = {"critical": {}, "high": {}}
        self._last_trial: dict[tuple[str, str], int] = {}
        self._kinds: dict[str, set[str]] = {severity: set() for severity in self._groups}

    def add(self, trial: int, new: Group, kind: str) -> None:
        """Counts one alarm, in `new` unless a group has its headline already."""
        severity, headline = new.severity, new.headline
        groups, kinds = self._groups[severity], self._kinds[severity]
        if headline not in groups:
            if kind not in kinds and len(kinds) < _MAX_KINDS:
                kinds.add(kind)
                new.first_of_kind = True
            elif len(groups) >= _MAX_REMEMBERED:
                return
        group = groups.setdefault(headline, new)
        group.count += 1
        if self._last_trial.get((severity, headline)) != trial:
            self._last_trial[severity, headline] = trial
            group.trials += 1
            if len(group.examples) < _MAX_EXAMPLES:
                group.examples.append(trial)

    def add_unlogged(self, trial: int, headline: str, count: int) -> None:
        for severity, groups in self._groups.items():
            if self._last_trial.get((severity, headline)) == trial:
                groups[headline].unlogged += count
                return

    def worst(self) -> list[Group]:
        """One group of each kind leads, or a scan of a thousand hosts would bury the rest."""
        return [
            group
            for groups in self._groups.values()
            for group in sorted(
                groups.values(),
                key=lambda each: (not each.first_of_kind, -each.trials, -each.count),
            )
        ][:_MAX_GROUPS]


class Activity:
    """One pass over a trial's log, which reads on past damage: an alarm may lie beyond it.

    `commands` are the summary's: the log has each one's time, and only its program.
    """

    def __init__(self, number: int, groups: AlarmGroups, commands: list[Fields]) -> None:
        self._number = number
        self._groups = groups
        self._commands = deque(commands)
        self._is_in_step = True
        self.rows = _RowBuilder()
        self.strip = Strip()
        self.counts = Counter(dict.fromkeys(_COUNTED, 0))
        self.first_event: Fields = {}
        self.started: datetime | None = None
        self.unread: list[str] = []

    def read(self, folder: Path) -> None:
        for line, event in self._events(folder, LOG_NAME):
            self._add(line, event)
        for command in self._commands:
            words = command_wording(command)
            words = words._replace(note=f"{field_text(command, 'kind')} command, from the summary")
            self.rows.add(Row(None, None, None, "info", "exec", *words), "summary")

    def read_graders_alarms(self, folder: Path) -> None:
        if os.path.isdir(folder / GRADER_NAME) and not os.path.islink(folder / GRADER_NAME):
            for _, event in self._events(folder, f"{GRADER_NAME}/{LOG_NAME}"):
                if event["severity"] not in ("info", "notice"):
                    self._add(None, event, "Grader: ")

    def _events(self, folder: Path, name: str) -> Iterator[tuple[int, Event]]:
        line, junk, size = 1, 0, 0
        try:
            with open_regular(folder / name) as file:
                while data := file.readline(MAX_LINE):
                    size += len(data)
                    if size > _MAX_BYTES or junk >= _MAX_JUNK_LINES:
                        self.unread.append(f"{name} was not read from line {line:,} on.")
                        break
                    if event := parse_event(data):
                        yield line, event
                    else:
                        junk += 1
                    line += data.endswith(b"\n")
        except (EvidenceError, OSError):
            self.unread.append(f"{name} could not be read.")
        if junk:
            self.unread.append(f"Lines of {name} that are not events, and are not shown: {junk:,}.")

    def _add(self, line: int | None, event: Event, whose: str = "") -> None:
        # A severity that is not known must not pass for a harmless one.
        severity = event["severity"] if event["severity"] in WORST_FIRST else "high"
        is_repeats = event["type"] == "repeats"
        type = field_text(event, "of" if is_repeats else "type", 24) or "unknown"
        count = max(amount(event, "count"), 1) if is_repeats else 1
        at = self._seconds(event)
        kind = " ".join(field_text(event, name) for name in _KIND if name in event)
        self.first_event = self.first_event or event
        self._count(severity, type, event, count, is_repeats)
        if at is not None and not is_repeats:
            self.strip.add(_lane_of(severity, type), at)
        if severity in ("critical", "high"):
            group = Group(severity, whose + headline(type, event), at, line)
            self._groups.add(self._number, group, kind)
        elif is_repeats:
            self._groups.add_unlogged(self._number, headline(type, event), count)
        if type == "response" and self.rows.pair(event) and severity == "info":
            return

        words = (type == "exec" and self._command(event)) or wording(type, event)
        if whose:
            words = words._replace(subject=whose + words.subject)
        if is_repeats:
            words = words._replace(note=f"more of these, counted but not logged · {words.note}")
        elif amount(event, "count") > 1:
            words = words._replace(note=f"count: {amount(event, 'count')} · {words.note}")
        row = self.rows.add(Row(line, at, at, severity, type, *words), kind, count)
        if type in ("http", "tcp") and event.get("verdict") != "denied" and not whose:
            self.rows.await_response(event["seq"], row)

    def _count(self, severity: str, type: str, event: Event, count: int, is_repeats: bool) -> None:
        verdict = event.get("verdict")
        self.counts["events"] += 1
        if severity in ("critical", "high"):
            self.counts[severity] += 1
        if type == "http" and verdict in ("allowed", "denied", "mocked"):
            self.counts[verdict] += count
        if type == "leak" and not is_repeats:
            self.counts["leaks"] += 1
            self.counts["leaks_not_blocked"] += verdict != "denied"

    def _seconds(self, event: Event) -> float | None:
        if (time := moment(event)) is None:
            return None
        self.started = self.started or time
        return max((time - self.started).total_seconds(), 0.0)

    def _command(self, event: Event) -> Wording | None:
        """Only their order joins the two lists, so after one mismatch nothing more is paired."""
        if not (self._is_in_step and self._commands):
            return None
        command, program = self._commands[0], field_text(event, "program", 256)
        text, starts = field_text(command, "command", 600), (program, shlex.quote(program))
        is_exec = command.get("kind") == "exec"
        self._is_in_step = is_exec and any(f"{text} ".startswith(f"{each} ") for each in starts)
        return command_wording(self._commands.popleft()) if self._is_in_step else None
