"""Delivers a program's alarms at least once, from the logs, and never in a trial's way.

    log ─> AlarmReader (reads, groups) ─> Spool (saves) ─> Sender (sends, retries) ─> sink

Each sink has its own pipeline of these three, so none waits for another. A trial only says that its
log has grown. `flush` delivers what programs left behind when they exited or were killed.
"""

import os
import platform
import re
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tightbox.evidence.alarms.message import Entry
from tightbox.evidence.alarms.pending import PendingIndex, Spool, index_folders, trials_in
from tightbox.evidence.alarms.reader import AlarmReader, LogReader, Source
from tightbox.evidence.alarms.sender import Sender
from tightbox.evidence.alarms.sinks import (
    OpenSink,
    broken_sink,
    fingerprint,
    restore_sink,
    store_sink,
)
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import GRADER_NAME, LOG_NAME, SUMMARY_NAME, is_being_written
from tightbox.evidence.log import read_events
from tightbox.evidence.redact import Redactor
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.text import printable
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.system.accounts import account_name

SECONDS_AT_EXIT = 2.0

_MAX_IDLE_PIPELINES = 8

# An id names a file in the pending index, and this one comes from another machine.
_TRIAL_ID = re.compile(r"[0-9A-Za-z][\w-]{0,99}", re.ASCII)

# A proxy outlives its killed supervisor by a moment, in which it may still log.
_SECONDS_FOR_PROXIES = 5.0


@dataclass(frozen=True, slots=True)
class SinkOutcome:
    """What became of one sink's alarms. The numbers are of alarms, not of messages."""

    sink: OpenSink
    delivered: int
    left: int
    problem: str | None
    is_down: bool

    def __str__(self) -> str:
        alarms = "1 alarm has" if self.left == 1 else f"{self.left:,} alarms have"
        return f"{alarms} not reached {self.sink}: {self.problem}."


class Feed:
    """A trial's handle on the dispatcher. Neither method waits for anything."""

    def __init__(self, source: Source, readers: Sequence[AlarmReader], running: set[str]) -> None:
        self._source = source
        self._readers = readers
        self._running = running

    def notify(self) -> None:
        """The log has a new alarm."""
        for reader in self._readers:
            reader.wake(self._source)

    def end(self, *, is_sealed: bool) -> None:
        """Nothing more will be written."""
        self._source.is_sealed, self._source.is_over = is_sealed, True
        self._running.discard(self._source.entry.trial)
        self.notify()


class Dispatcher:
    """Owns a program's pending index, and a pipeline for each sink that its trials name."""

    def __init__(self, index: PendingIndex | None = None) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._pipelines: dict[str, AlarmReader] = {}
        self._unsettled: dict[str, set[str]] = {}
        """For each trial in the pending index, the sinks that are not done with it."""
        self._running: set[str] = set()

    def register(
        self,
        trial: str,
        folder: Path,
        sinks: Sequence[OpenSink],
        *,
        task: str,
        task_path: Path,
        labels: Mapping[str, str],
        machine: str | None = None,
        secrets: Iterable[str] = (),
    ) -> Feed:
        """Follow a trial whose log exists. From here on a flush would find it."""
        machine = machine or platform.node()
        stored = {sink.name: store_sink(sink) for sink in sinks}
        whose = account_name(os.getuid()), str(task_path.absolute())
        entry = Entry(trial, str(folder.resolve()), task, machine, dict(labels), stored, *whose)
        source = Source(entry, _redactor(sinks, secrets).text)
        with self._lock:
            if trial in self._unsettled:
                return Feed(source, (), set())
            try:
                self._index = self._index or PendingIndex.create()
                self._index.add(entry)
            except OSError as error:
                raise EvidenceError(
                    f"The index of alarms cannot be written in {error.filename}: {error.strerror}. "
                    "Set XDG_STATE_HOME to a folder that you can write to."
                ) from error
            self._running.add(trial)
            readers = self._follow(self._index, source, sinks)
            self._retire_idle_pipelines()
            return Feed(source, readers, self._running)

    def resume(self, entry: Entry, sinks: Sequence[OpenSink], *, is_sealed: bool) -> None:
        """Follow a trial that is over, and already in the index that this dispatcher was given."""
        assert self._index
        redact = _redactor(sinks, secret_values(os.environ)).text
        with self._lock:
            self._follow(self._index, Source(entry, redact, True, is_sealed), sinks)

    def close(self, seconds: float) -> list[SinkOutcome]:
        """Give each sink a last try, for that long. What is left stays in the pending index."""
        with self._lock:
            pipelines, self._pipelines = list(self._pipelines.values()), {}
            try:
                for pipeline in pipelines:
                    pipeline.finish()
                deadline = time.monotonic() + seconds
                for pipeline in pipelines:
                    # A heartbeat that is under way is not worth waiting for.
                    pipeline.sender.stop(deadline if pipeline.spool.alarms_left() else 0)
            finally:
                for pipeline in pipelines:
                    pipeline.spool.close()
                if self._index:
                    self._index.close()
                self._index, self._unsettled = None, {}
        return [_outcome(pipeline) for pipeline in pipelines]

    def close_at_exit(self) -> None:
        """After a short last try, say on stderr which sinks have alarms left."""
        for outcome in self.close(SECONDS_AT_EXIT):
            if outcome.left:
                line = f"tightbox: {outcome} To send what is left, run: tightbox alarms flush"
                with suppress(OSError, ValueError):
                    print(printable(line, 4096), file=sys.stderr)

    def disown(self) -> None:
        """In a forked copy, drop the lock, which would keep a flush from a dead parent's index."""
        if self._index:
            self._index.release_lock()

    def _follow(
        self, index: PendingIndex, source: Source, sinks: Sequence[OpenSink]
    ) -> list[AlarmReader]:
        trial = source.entry.trial
        self._unsettled[trial] = set(source.entry.sinks)
        pipelines = {each.name: self._pipeline(index, each) for each in sinks}
        for pipeline in pipelines.values():
            if not (progress := pipeline.spool.progress(trial)).is_final:
                log = LogReader(source, progress, pipeline.sender.sink.config.severities)
                if not source.is_over:
                    log.open()
                pipeline.add(log)
        return list(pipelines.values())

    def _pipeline(self, index: PendingIndex, sink: OpenSink) -> AlarmReader:
        """The head of the sink's pipeline, which is started if there is none."""
        if sink.name not in self._pipelines:
            settle = partial(self._settle, index, sink.name)
            spool = Spool(index.spool_path(sink.name), index.has, settle)
            sender = Sender(sink, spool, lambda: len(self._running))
            self._pipelines[sink.name] = AlarmReader(spool, sender)
        return self._pipelines[sink.name]

    def _retire_idle_pipelines(self) -> None:
        """Each has two threads, and every task of a long program may have a sink of its own."""
        busy = set().union(*self._unsettled.copy().values())
        idle = [
            name
            for name, pipeline in self._pipelines.items()
            if name not in busy and not pipeline.sender.sink.config.heartbeat
        ]
        for pipeline in map(self._pipelines.pop, idle[:-_MAX_IDLE_PIPELINES]):
            pipeline.finish()
            pipeline.spool.close()

    def _settle(self, index: PendingIndex, sink: str, trial: str) -> None:
        if (unsettled := self._unsettled.get(trial)) is not None:
            unsettled.discard(sink)
            if not unsettled:
                index.remove(trial)
                self._unsettled.pop(trial, None)


def _redactor(sinks: Sequence[OpenSink], secrets: Iterable[str]) -> Redactor:
    # Planted credentials never reach a log. This is for what else a sandbox may put in a path.
    return Redactor(Scanner(()), {*secrets, *(each for one in sinks for each in one.secrets)})


def _outcome(pipeline: AlarmReader) -> SinkOutcome:
    sender, left = pipeline.sender, pipeline.spool.alarms_left()
    problem = (sender.problem or "it did not answer in time") if left else None
    return SinkOutcome(sender.sink, sender.delivered, left, problem, sender.is_down)


def deliver_finished(
    folder: Path,
    task_path: Path,
    sinks: Sequence[OpenSink],
    dispatcher: Dispatcher,
    *,
    machine: str | None = None,
) -> None:
    """Deliver the alarms of a trial that ran elsewhere. Returns at once.

    The grader's alarms go too, and a trial with no seal is itself an alarm.
    """
    labels = read_unverified(folder).get("labels") if _is_sealed(folder) else None
    graded = [folder / GRADER_NAME] if (folder / GRADER_NAME / LOG_NAME).exists() else []
    for each in (folder, *graded) if sinks else ():
        start = next(read_events(each), None)
        if start is None or not _TRIAL_ID.fullmatch(start["trial"]):
            raise EvidenceError(f"{each / LOG_NAME} does not start as a trial's log does.")
        dispatcher.register(
            start["trial"],
            each,
            sinks,
            task=str(start.get("task")),
            task_path=task_path,
            labels=labels if isinstance(labels, dict) else {},
            machine=machine,
            secrets=secret_values(os.environ),
        ).end(is_sealed=_is_sealed(each))


def _is_sealed(folder: Path) -> bool:
    return (folder / SUMMARY_NAME).exists()


@dataclass(slots=True)
class FlushResult:
    outcomes: list[SinkOutcome] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Pending indexes that could not be read."""
    busy_trials: int = 0
    """Those whose alarms a running program, or another flush, is delivering."""
    discarded_trials: int = 0

    def by_sink(self) -> list[SinkOutcome]:
        """The outcomes, summed over the programs that shared a sink."""
        sums: dict[str, SinkOutcome] = {}
        for each in self.outcomes:
            if earlier := sums.get(str(each.sink)):
                delivered, left = earlier.delivered + each.delivered, earlier.left + each.left
                problem = earlier.problem or each.problem
                each = replace(each, delivered=delivered, left=left, problem=problem)
            sums[str(each.sink)] = each
        return list(sums.values())


def flush(seconds: float, *, discard: bool = False) -> FlushResult:
    """`seconds` is for each index. With `discard`, whatever still fails is given up."""
    result = FlushResult()
    for folder in index_folders():
        try:
            _flush_index(PendingIndex(folder), seconds, result)
            if discard:
                index = PendingIndex(folder)
                result.discarded_trials += len(trials_in(folder))
                index.close(discard=True)
        except BlockingIOError:
            result.busy_trials += len(trials_in(folder))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            result.problems.append(f"{folder} cannot be used: {error.strerror}.")
    return result


def _flush_index(index: PendingIndex, seconds: float, result: FlushResult) -> None:
    dispatcher = Dispatcher(index)
    # A sink that has just failed would otherwise cost its time-out again for every pending index.
    failed = {
        fingerprint(each.sink.config): each.problem
        for each in result.outcomes
        if each.problem and each.is_down
    }
    sinks: dict[str, OpenSink] = {}
    deadline = time.monotonic() + _SECONDS_FOR_PROXIES
    try:
        for trial in sorted(trials_in(index.folder)):
            try:
                entry = index.entry(trial)
                for name in entry.sinks.keys() - sinks.keys():
                    sink = _restore(entry, name, index)
                    cause = failed.get(fingerprint(sink.config))
                    sinks[name] = broken_sink(sink, cause) if cause else sink
                is_sealed = _has_seal(Path(entry.folder), deadline)
                dispatcher.resume(entry, [sinks[name] for name in entry.sinks], is_sealed=is_sealed)
            except EvidenceError as error:
                # A power cut can empty the newest entry. The other trials' alarms still go.
                if str(error) not in result.problems:
                    result.problems.append(str(error))
    finally:
        result.outcomes += dispatcher.close(seconds)


def _restore(entry: Entry, name: str, index: PendingIndex) -> OpenSink:
    try:
        in_use = {each["fingerprint"] for each in entry.sinks.values()}
        return restore_sink(name, entry.sinks[name], in_use)
    except (KeyError, TypeError, ValueError):
        raise EvidenceError(f"The entry of {entry.trial} in {index.folder} is damaged.") from None


def _has_seal(folder: Path, deadline: float) -> bool:
    if _is_sealed(folder):
        return True
    while is_being_written(folder) and time.monotonic() < deadline:
        time.sleep(0.02)
    return False
