"""Follows the logs of this user's running trials. It only reads, so it cannot slow one."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.log import Event, is_alarm, parse_event
from tightbox.evidence.running import RegistryEntry, listed_trials, read_entry

# For each trial in one round, so that a flood in one hides no other. It holds the longest line.
_MAX_READ = 2 * 1024 * 1024


@dataclass
class FollowedTrial:
    """A trial's state, as far as its log has been read."""

    entry: RegistryEntry
    counts: Counter[str] = field(default_factory=Counter)
    """Requests by verdict, and alarms by severity."""
    held: set[int] = field(default_factory=set)
    """The numbers of the events whose requests wait for approval."""
    is_behind: bool = False
    over_at: float | None = None
    _offset: int = 0
    _is_paused: bool = False
    _is_cut: bool = False
    _has_ended: bool = False

    @property
    def state(self) -> str:
        if self._has_ended or self.over_at:
            return "ended" if self._has_ended else "lost"
        if self._is_paused or self._is_cut:
            return "paused" if self._is_paused else "cut"
        return "waiting" if self.held else "running"

    def as_dict(self) -> dict[str, Any]:
        return self.entry.as_dict() | {"state": self.state, "counts": dict(self.counts)}

    def catch_up(self) -> Iterator[Event]:
        # Asked first: whatever a trial wrote before it ended is then in what is read.
        is_running = self.entry.is_running
        for event in self._read():
            self._apply(event)
            yield event
        if not (is_running or self.is_behind):
            self.over_at = time.time()
            self.held.clear()

    def _read(self) -> Iterator[Event]:
        try:
            with open_regular(self.entry.folder / LOG_NAME) as file:
                file.seek(self._offset)
                data = file.read(_MAX_READ)
        except (EvidenceError, OSError):
            data = b""
        whole = data[: data.rfind(b"\n") + 1]
        self.is_behind = len(data) == _MAX_READ and bool(whole)
        self._offset += len(whole)
        events = filter(None, map(parse_event, whole.splitlines()))
        # The folder may have been removed, and given to another trial.
        return (event for event in events if event["trial"] == self.entry.trial)

    def _apply(self, event: Event) -> None:
        if is_alarm(event):
            self.counts[event["severity"]] += 1
        match event["type"], event.get("state"):
            case "http", _:
                self.counts[str(event.get("verdict"))] += 1
            case "approval", "asked":
                self.held.add(event["seq"])
            case "approval", _:
                self.held = {number for number in self.held if number != event.get("question")}
            case "containment", _:
                self._is_cut = event.get("action") != "resume"
            case "lifecycle", "paused" | "resumed" as state:
                self._is_paused = state == "paused"
            case "lifecycle", "ended":
                self._has_ended = True


class LogFollower:
    def __init__(self, is_wanted: Callable[[RegistryEntry], bool]) -> None:
        self._is_wanted = is_wanted
        self._known: set[str] | None = None
        self.trials: dict[str, FollowedTrial] = {}

    @property
    def is_behind(self) -> bool:
        return any(trial.is_behind for trial in self.trials.values())

    def poll(self) -> Iterator[tuple[FollowedTrial, Event | None]]:
        """New events. None stands for a trial that was found, or that is over."""
        listed = listed_trials()
        for id in listed:
            entry = None if id in (self._known or ()) else read_entry(id)
            # What ended before the watch began is left out.
            if entry and self._is_wanted(entry) and (self._known is not None or entry.is_running):
                self.trials[id] = FollowedTrial(entry)
                yield self.trials[id], None
        self._known = set(listed)
        for trial in list(self.trials.values()):
            if trial.over_at is None:
                yield from ((trial, event) for event in trial.catch_up())
                if trial.over_at:
                    yield trial, None

    def forget_ended(self, seconds: float) -> None:
        since = time.time() - seconds
        self.trials = {
            id: trial for id, trial in self.trials.items() if (trial.over_at or since) >= since
        }
