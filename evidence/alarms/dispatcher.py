"""A program's delivery of alarms: at least once, from the logs, and never in a trial's way.

    log ─> AlarmReader (reads, groups) ─> Spool (saves) ─> Sender (sends, retries) ─> sink

Each sink has its own three, so none waits for another. A trial only rings a bell.

Deliver the alarms of a trial that ran elsewhere, and left their delivery to this program.

Deliver what programs left behind, when they exited or were killed.
"""

from __future__ import annotations

import os
import platform
import re
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tightbox.evidence.alarms.pending import Entry, PendingIndex, outbox_folders, trials_in
from tightbox.evidence.alarms.reader import AlarmReader, LogReader, Source
from tightbox.evidence.alarms.sender import OpenSink, Sender, fingerprint
from tightbox.evidence.alarms.sink_config import broken, recall, store
from tightbox.evidence.alarms.spool import Spool
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import GRADER_NAME, LOG_NAME, SUMMARY_NAME, is_being_written
from tightbox.evidence.log import read_events
from tightbox.evidence.redact import Redactor
from tightbox.evidence.seal import read_unverified
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.secret_patterns import secret_values

SECONDS_AT_EXIT = 2.0

_MAX_IDLE_LANES = 8

# An id names a file in the outbox, and this one comes from another machine.
_TRIAL_ID = re.compile(r"[0-9A-Za-z][\w-]{0,99}", re.ASCII)

# A proxy outlives its killed supervisor by a moment, in which it may still log.
_SECONDS_FOR_PROXIES = 5.0


@dataclass(frozen=True, slots=True)
class Outcome:
    """For one sink. The numbers are of alarms, not of messages."""

    sink: OpenSink
    delivered: int
    left: int
    problem: str | None
    is_down: bool

    def __str__(self) -> str:
        alarms = "1 alarm has" if self.left == 1 else f"{self.left:,} alarms have"
        return f"{alarms} not reached {self.sink}: {self.problem}."


@dataclass(frozen=True, slots=True)
class _Lane:
    journal: Spool
    sorter: AlarmReader
    carrier: Sender


class Feed:
    """A trial's line to the courier. Neither method waits for anything."""

    def __init__(self, source: Source, sorters: Sequence[AlarmReader], running: set[str]) -> None:
        self._source = source
        self._sorters = sorters
        self._running = running

    def notify(self) -> None:
        """The log has a new alarm."""
        for sorter in self._sorters:
            sorter.wake(self._source)

    def end(self, *, is_sealed: bool) -> None:
        """Nothing more will be written."""
        self._source.is_sealed, self._source.is_over = is_sealed, True
        self._running.discard(self._source.entry.trial)
        self.notify()


class Dispatcher:
    def __init__(self, outbox: PendingIndex | None = None) -> None:
        self._outbox = outbox
        self._lock = threading.Lock()
        self._lanes: dict[str, _Lane] = {}
        self._owed: dict[str, set[str]] = {}
        """For each trial in the outbox, the outlets that are not done with it."""
        self._running: set[str] = set()

    def register(
        self,
        trial: str,
        folder: Path,
        outlets: Sequence[OpenSink],
        *,
        task: str,
        labels: Mapping[str, str],
        machine: str | None = None,
        secrets: Iterable[str] = (),
    ) -> Feed:
        """For a trial whose log exists. From here on a flush would find it."""
        source = Source(
            Entry(
                trial,
                str(folder.resolve()),
                task,
                machine or platform.node(),
                dict(labels),
                {outlet.name: store(outlet) for outlet in outlets},
            ),
            _redactor(outlets, secrets).text,
        )
        with self._lock:
            if trial in self._owed:
                return Feed(source, (), set())
            try:
                self._outbox = self._outbox or PendingIndex.create()
                self._outbox.add(source.entry)
            except OSError as error:
                raise EvidenceError(
                    f"The index of alarms cannot be written in {error.filename}: {error.strerror}. "
                    "Set XDG_STATE_HOME to a folder that you can write to."
                ) from error
            self._running.add(trial)
            sorters = self._follow(self._outbox, source, outlets)
            self._retire_idle_lanes()
            return Feed(source, sorters, self._running)

    def resume(self, entry: Entry, outlets: Sequence[OpenSink], *, is_sealed: bool) -> None:
        """For a trial that is over, and already in the outbox that this courier was given."""
        assert self._outbox
        redact = _redactor(outlets, secret_values(os.environ)).text
        with self._lock:
            self._follow(self._outbox, Source(entry, redact, True, is_sealed), outlets)

    def close(self, seconds: float) -> list[Outcome]:
        """Give each sink a last try, for that long. What is left stays in the outbox."""
        with self._lock:
            lanes, self._lanes = list(self._lanes.values()), {}
            try:
                for lane in lanes:
                    lane.sorter.finish()
                    lane.carrier.last_call()
                deadline = time.monotonic() + seconds
                for lane in lanes:
                    # A heartbeat that is under way is not worth waiting for.
                    lane.carrier.stop(deadline if lane.journal.alarms_left() else 0)
            finally:
                for lane in lanes:
                    lane.journal.close()
                if self._outbox:
                    self._outbox.close()
                self._outbox, self._owed = None, {}
        return [_outcome(lane) for lane in lanes]

    def disown(self) -> None:
        """In a forked copy, which must not keep a flush from the outbox of a dead parent."""
        if self._outbox:
            self._outbox.let_go()

    def _follow(
        self, outbox: PendingIndex, source: Source, outlets: Sequence[OpenSink]
    ) -> list[AlarmReader]:
        trial = source.entry.trial
        self._owed[trial] = set(source.entry.sinks)
        lanes = {
            each.name: self._lanes.get(each.name) or self._lane(outbox, each) for each in outlets
        }
        for lane in lanes.values():
            if not (progress := lane.journal.progress(trial)).is_final:
                reader = LogReader(source, progress, lane.carrier.outlet.config.severities)
                if not source.is_over:
                    reader.open()
                lane.sorter.add(reader)
        return [lane.sorter for lane in lanes.values()]

    def _lane(self, outbox: PendingIndex, outlet: OpenSink) -> _Lane:
        settle = partial(self._settle, outbox, outlet.name)
        journal = Spool(outbox.journal_path(outlet.name), outbox.has, settle)
        carrier = Sender(outlet, journal, lambda: len(self._running))
        sorter = AlarmReader(outlet.config, journal, carrier)
        carrier.start()
        sorter.start()
        return self._lanes.setdefault(outlet.name, _Lane(journal, sorter, carrier))

    def _retire_idle_lanes(self) -> None:
        """Each has two threads, and every task of a long program may have a sink of its own."""
        owed = list(self._owed.values())
        idle = [
            name
            for name, lane in self._lanes.items()
            if not (lane.carrier.outlet.config.heartbeat or any(name in each for each in owed))
        ]
        for lane in map(self._lanes.pop, idle[:-_MAX_IDLE_LANES]):
            lane.sorter.finish()
            lane.carrier.last_call()
            lane.journal.close()

    def _settle(self, outbox: PendingIndex, outlet: str, trial: str) -> None:
        if (owed := self._owed.get(trial)) is not None:
            owed.discard(outlet)
            if not owed:
                outbox.remove(trial)
                self._owed.pop(trial, None)


def _redactor(outlets: Sequence[OpenSink], secrets: Iterable[str]) -> Redactor:
    # Planted credentials never reach a log. This is for what else a sandbox may put in a path.
    return Redactor(Scanner(()), {*secrets, *(each for one in outlets for each in one.secrets)})


def _outcome(lane: _Lane) -> Outcome:
    carrier, left = lane.carrier, lane.journal.alarms_left()
    problem = (carrier.problem or "it did not answer in time") if left else None
    return Outcome(carrier.outlet, carrier.delivered, left, problem, carrier.is_down)


def deliver_finished(
    folder: Path, outlets: Sequence[OpenSink], dispatcher: Dispatcher, *, machine: str | None = None
) -> None:
    """Returns at once. The grader's alarms go too, and a trial with no seal is itself an alarm."""
    labels = read_unverified(folder).get("labels") if _is_sealed(folder) else None
    graded = [folder / GRADER_NAME] if (folder / GRADER_NAME / LOG_NAME).exists() else []
    for each in (folder, *graded) if outlets else ():
        start = next(read_events(each), None)
        if start is None or not _TRIAL_ID.fullmatch(start["trial"]):
            raise EvidenceError(f"{each / LOG_NAME} does not start as a trial's log does.")
        dispatcher.register(
            start["trial"],
            each,
            outlets,
            task=str(start.get("task")),
            labels=labels if isinstance(labels, dict) else {},
            machine=machine,
            secrets=secret_values(os.environ),
        ).end(is_sealed=_is_sealed(each))


def _is_sealed(folder: Path) -> bool:
    return (folder / SUMMARY_NAME).exists()


@dataclass(slots=True)
class Flush:
    outcomes: list[Outcome] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Outboxes that could not be read."""
    busy_trials: int = 0
    """Those whose alarms a running program, or another flush, is delivering."""
    discarded_trials: int = 0

    def by_sink(self) -> list[Outcome]:
        """The outcomes, summed over the programs that shared a sink."""
        sums: dict[str, Outcome] = {}
        for each in self.outcomes:
            if earlier := sums.get(str(each.sink)):
                delivered, left = earlier.delivered + each.delivered, earlier.left + each.left
                problem = earlier.problem or each.problem
                each = replace(each, delivered=delivered, left=left, problem=problem)
            sums[str(each.sink)] = each
        return list(sums.values())


def flush(seconds: float, *, discard: bool = False) -> Flush:
    """`seconds` is for each outbox. With `discard`, whatever still fails is given up."""
    result = Flush()
    for folder in outbox_folders():
        try:
            _flush_outbox(PendingIndex.take_over(folder), seconds, result)
            if discard:
                outbox = PendingIndex.take_over(folder)
                result.discarded_trials += len(trials_in(folder))
                outbox.close(discard=True)
        except BlockingIOError:
            result.busy_trials += len(trials_in(folder))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            result.problems.append(f"{folder} cannot be used: {error.strerror}.")
    return result


def _flush_outbox(outbox: PendingIndex, seconds: float, result: Flush) -> None:
    dispatcher = Dispatcher(outbox)
    # A sink that has just failed would otherwise cost its time-out again for every outbox.
    failed = {
        fingerprint(each.sink.config): each.problem
        for each in result.outcomes
        if each.problem and each.is_down
    }
    outlets: dict[str, OpenSink] = {}
    deadline = time.monotonic() + _SECONDS_FOR_PROXIES

    def resume(entry: Entry) -> None:
        for name in entry.sinks.keys() - outlets.keys():
            outlet = _recall(entry, name, outbox)
            cause = failed.get(fingerprint(outlet.config))
            outlets[name] = broken(outlet, cause) if cause else outlet
        is_sealed = _has_seal(Path(entry.folder), deadline)
        dispatcher.resume(entry, [outlets[name] for name in entry.sinks], is_sealed=is_sealed)

    try:
        for trial in sorted(trials_in(outbox.folder)):
            try:
                resume(outbox.entry(trial))
            except EvidenceError as error:
                # A power cut can empty the newest entry. The other trials' alarms still go.
                if str(error) not in result.problems:
                    result.problems.append(str(error))
    finally:
        result.outcomes += dispatcher.close(seconds)


def _recall(entry: Entry, name: str, outbox: PendingIndex) -> OpenSink:
    try:
        in_use = {each["fingerprint"] for each in entry.sinks.values()}
        return recall(name, entry.sinks[name], in_use)
    except (KeyError, TypeError, ValueError):
        raise EvidenceError(f"The entry of {entry.trial} in {outbox.folder} is damaged.") from None


def _has_seal(folder: Path, deadline: float) -> bool:
    if (folder / SUMMARY_NAME).exists():
        return True
    while is_being_written(folder) and time.monotonic() < deadline:
        time.sleep(0.02)
    return False
