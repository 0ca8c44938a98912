"""Turns the alarms in trials' logs into one sink's messages. It never waits for the sink."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from tightbox.evidence.alarms.message import Alarm, Entry, Group, leaked_with
from tightbox.evidence.alarms.pending import Progress, Spool
from tightbox.evidence.alarms.sender import Sender
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.events import FORMAT_VERSION
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.log import MAX_LINE, Event, parse_event, timestamp
from tightbox.netpolicy.severity import Severity

_UNSEALED = "the trial's process ended without sealing its evidence"
_GONE = "the trial's log was removed or replaced before all of its alarms were read"
_SMALL_READ = 64 * 1024

SUBJECTS_AT_ONCE = 10
FIRST_WAIT, _MAX_WAIT = 5.0, 60.0
_QUIET = 300.0
"""After this many seconds without an alarm of some kind, the next counts as new again."""
_MAX_TRIALS = 100

# Only alarms wake the thread, so a sink that wants lesser events has its logs polled.
_POLL_SECONDS = 1.0
# While the sink is down, more messages would only lengthen its backlog.
_EXTRA_WAIT_WHILE_DOWN = 600.0


@dataclass(slots=True)
class Source:
    """A trial, as all of its sinks see it."""

    entry: Entry
    redact: Callable[[str, int], str]
    is_over: bool = False
    is_sealed: bool = False


class LogReader:
    """Reads the alarms in one trial's log, for one sink, from a saved position on."""

    def __init__(self, source: Source, progress: Progress, wanted: Collection[Severity]) -> None:
        self.source = source
        self.is_finished = False
        self._wanted = wanted
        self._marks = [f'"{word}"'.encode() for word in (*wanted, "repeats")]
        self._offset = self._settled = progress.offset
        self._taken = set(progress.taken)
        self._severities = dict(progress.severities)
        self._critical_kinds = set(progress.critical_kinds)
        self._file: BinaryIO | None = None

    def open(self) -> None:
        """Once it is open, the folder may be moved or removed at no loss."""
        with suppress(EvidenceError):
            self._file = self._file or open_regular(Path(self.source.entry.folder, LOG_NAME))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def read(self) -> tuple[list[Alarm], bool]:
        """The alarms in the next stretch of the log, and whether there may be more already."""
        # Taken first: the log is whole only if the trial was over before it was read.
        was_over = self.source.is_over
        self.open()
        try:
            lines = self._next_lines()
            is_lost = not lines and was_over and not self._is_this_trials()
        except OSError:
            lines, is_lost = [], True
        if lines or not was_over:
            return list(self._alarms_in(lines)), bool(lines)
        self.is_finished = True
        self.close()
        if 0 in self._taken or (self.source.is_sealed and not is_lost):
            return [], False
        state, detail = ("lost", _GONE) if is_lost else ("abandoned", _UNSEALED)
        return [self._alarm(self._own_event(state, detail))], False

    def take(self, alarm: Alarm) -> None:
        """This alarm has a message of its own."""
        self._taken.add(alarm.event["seq"])

    def progress(self, *, holds_alarms: bool) -> Progress:
        """`holds_alarms` if some that were read are in no message yet."""
        if not holds_alarms:
            self._settled = self._offset
        return Progress(
            self._settled,
            sorted(self._taken),
            dict(self._severities),
            sorted(self._critical_kinds),
            self.is_finished and not holds_alarms,
        )

    def _next_lines(self) -> list[bytes]:
        if self._file is None:
            return []
        for size in (_SMALL_READ, MAX_LINE):
            data = os.pread(self._file.fileno(), size, self._offset)
            if (end := data.rfind(b"\n") + 1) or len(data) < size:
                break
        else:
            end = len(data)  # Longer than any event.
        self._offset += end
        return data[:end].splitlines()

    def _is_this_trials(self) -> bool:
        if self._file is None:
            return False
        start = os.pread(self._file.fileno(), _SMALL_READ, 0)
        return not start or json.dumps(self.source.entry.trial).encode() in start

    def _alarms_in(self, lines: list[bytes]) -> Iterator[Alarm]:
        for line in lines:
            # Most lines are not alarms, and this is far cheaper than parsing them.
            event = parse_event(line) if any(mark in line for mark in self._marks) else None
            if not event or event["trial"] != self.source.entry.trial:
                continue
            if event["type"] == "repeats":
                yield from self._repeats(event)
            elif event["severity"] in self._wanted and event["seq"] not in self._taken:
                self._severities[_repeat_key(event)] = event["severity"]
                # The first leak of an attempt stands for those that follow it.
                if "follows" not in event:
                    yield self._alarm(event)

    def _repeats(self, event: Event) -> Iterator[Alarm]:
        """The proxy counted these and did not write them. They are as grave as those it wrote."""
        like = {k: v for k, v in event.items() if k not in ("of", "count", "alarm", "each")}
        like["type"], count = str(event.get("of")), event.get("count")
        severity = event.get("each") or self._severities.get(_repeat_key(like))
        if event.get("alarm") is False:
            severity = Severity.NOTICE
        if severity in self._wanted and isinstance(count, int) and count > 0:
            like["severity"] = severity
            source = self.source
            yield Alarm(source.entry, source.redact, like, _kind(like), count, is_tally=True)

    def _alarm(self, event: Event) -> Alarm:
        kind = _kind(event)
        others = tuple(_kind(event | {"credential": each}) for each in leaked_with(event))
        kinds = {kind, *others}
        is_urgent = event["severity"] == Severity.CRITICAL and not kinds <= self._critical_kinds
        if is_urgent:
            self._critical_kinds |= kinds
        entry, redact = self.source.entry, self.source.redact
        return Alarm(entry, redact, event, kind, 1 + len(others), is_urgent, other_kinds=others)

    def _own_event(self, state: str, detail: str) -> Event:
        """It is in no log, so its number is 0. Evidence is never added to after the fact."""
        return {
            "v": FORMAT_VERSION,
            "seq": 0,
            "time": timestamp(),
            "trial": self.source.entry.trial,
            "type": "lifecycle",
            "severity": Severity.CRITICAL.value,
            "state": state,
            "detail": detail,
        }


def _repeat_key(event: Event) -> str:
    """The fields that a `repeats` event shares with those that it counts, but for the place."""
    if event["type"] == "leak":
        return _joined(event, "type", "verdict", "credential")
    return _joined(event, "type", "verdict", "reason", "rule", "limit")


def _kind(event: Event) -> str:
    """A sandbox cannot invent values for these fields, so the kinds are few."""
    return f"{_repeat_key(event)}|{_joined(event, 'severity', 'state', 'pattern', 'action')}"


def _joined(event: Event, *names: str) -> str:
    return "|".join(str(event.get(name) or "") for name in names)


@dataclass(slots=True)
class _Recent:
    subjects: set[str] = field(default_factory=set)
    last_seen: float = 0


class _Grouper:
    """Decides which alarms go at once, and which wait to be summed. It does no I/O."""

    def __init__(self) -> None:
        self.due: float | None = None
        """When the held alarms should go."""
        self.held_trials: set[str] = set()
        self._recent: dict[tuple[str, str], _Recent] = {}
        self._held: dict[tuple[str, str], list[Group]] = {}
        self._wait = FIRST_WAIT
        self._released = -_QUIET

    def add(self, alarm: Alarm, now: float) -> Group | None:
        """A group of one if the alarm is to go at once. Otherwise it is held."""
        key = (alarm.entry.task, alarm.kind)
        keys = [key, *((alarm.entry.task, kind) for kind in alarm.other_kinds)]
        are_new = [self._is_new(each, alarm, now) for each in keys]
        if any(are_new) or alarm.is_urgent:
            return Group().add(alarm)
        groups = self._held.setdefault(key, [Group()])
        if len(groups[-1].parts) >= _MAX_TRIALS and alarm.entry.trial not in groups[-1].parts:
            groups.append(Group())
        groups[-1].add(alarm)
        self.held_trials.add(alarm.entry.trial)
        if self.due is None:
            # The longer a flood lasts, the less often it is reported.
            goes_on = now - self._released < _MAX_WAIT
            self._wait = min(self._wait * 2, _MAX_WAIT) if goes_on else FIRST_WAIT
            self.due = now + self._wait
        return None

    def release(self, now: float) -> list[Group]:
        groups = [group for each in self._held.values() for group in each]
        self._held, self.held_trials, self.due, self._released = {}, set(), None, now
        self._recent = {k: v for k, v in self._recent.items() if now - v.last_seen < _QUIET}
        return groups

    def _is_new(self, key: tuple[str, str], alarm: Alarm, now: float) -> bool:
        recent = self._recent.setdefault(key, _Recent())
        if now - recent.last_seen >= _QUIET:
            recent.subjects.clear()
        recent.last_seen = now
        is_decision = alarm.destination and alarm.event.get("verdict")
        subject = f"{alarm.destination} {'' if is_decision else alarm.event.get('detail')}"
        if alarm.is_tally or subject in recent.subjects or len(recent.subjects) >= SUBJECTS_AT_ONCE:
            return False
        recent.subjects.add(subject)
        return True


class AlarmReader:
    """One sink's reading thread, which starts at once, with the spool and sender that it feeds."""

    def __init__(self, spool: Spool, sender: Sender) -> None:
        self.spool = spool
        self.sender = sender
        self._is_polled = not sender.sink.config.min_severity.is_alarm
        self._grouper = _Grouper()
        self._readers: dict[str, LogReader] = {}
        # A trial touches only these three, so it never waits for the lock.
        self._arrivals: deque[LogReader] = deque()
        self._notified: dict[str, None] = {}
        self._wakeup = threading.Event()
        self._lock = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._run, name="tightbox-alarm-reader", daemon=True).start()

    def add(self, reader: LogReader) -> None:
        self._arrivals.append(reader)
        self.wake(reader.source)

    def wake(self, source: Source) -> None:
        self._notified[source.entry.trial] = None
        self._wakeup.set()

    def finish(self) -> None:
        """Put all that the logs hold by now into messages, in this thread, for one last try."""
        with self._lock:
            self._is_closed = True
            self._admit()
            for reader in list(self._readers.values()):
                while self._read(reader):
                    pass
                reader.close()
            self._release()
        self._wakeup.set()
        self.sender.finish()

    def _run(self) -> None:
        while True:
            is_idle = self._grouper.due is None and not self._is_polled
            self._wakeup.wait(None if is_idle else _POLL_SECONDS)
            self._wakeup.clear()
            with self._lock:
                if self._is_closed:
                    return
                self._read_once()

    def _read_once(self) -> None:
        """One stretch of each log, so that a flood in one trial does not hold up another's."""
        notified = [self._notified.popitem()[0] for _ in range(len(self._notified))]
        self._admit()
        for trial in list(self._readers) if self._is_polled else reversed(notified):
            if (reader := self._readers.get(trial)) and self._read(reader):
                self.wake(reader.source)
        extra = _EXTRA_WAIT_WHILE_DOWN if self.sender.is_down else 0
        if self._grouper.due is not None and time.monotonic() >= self._grouper.due + extra:
            self._release()

    def _admit(self) -> None:
        while self._arrivals:
            reader = self._arrivals.popleft()
            self._readers[reader.source.entry.trial] = reader

    def _read(self, reader: LogReader) -> bool:
        if reader.is_finished:
            return False
        alarms, has_more = reader.read()
        groups: list[Group] = []
        now = time.monotonic()
        for alarm in alarms:
            if group := self._grouper.add(alarm, now):
                groups.append(group)
                reader.take(alarm)
        if groups or reader.is_finished:
            self._save(groups, [reader.source.entry.trial])
        return has_more

    def _release(self) -> None:
        trials = self._grouper.held_trials
        if groups := self._grouper.release(time.monotonic()):
            self._save(groups, trials)

    def _save(self, groups: list[Group], trials: Iterable[str]) -> None:
        held = self._grouper.held_trials
        positions = {t: self._readers[t].progress(holds_alarms=t in held) for t in trials}
        messages = [group.message() for group in groups]
        self.spool.record(messages, positions)
        if messages:
            self.sender.wake(is_urgent=any(each["severity"] == "critical" for each in messages))
        for trial in (trial for trial, progress in positions.items() if progress.is_final):
            del self._readers[trial]
