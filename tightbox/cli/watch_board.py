"""The board holds what `tightbox watch` knows, whichever way it is shown."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tightbox.evidence.console import alarm_identity
from tightbox.evidence.log import Event
from tightbox.evidence.running import FollowedTrial, LogFollower, RegistryEntry
from tightbox.netpolicy.severity import Severity
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial import oversight
from tightbox.sandboxes.trial.oversight import Question

POLL_SECONDS = 0.2

_SECONDS_AFTER_THE_END = 30
_SECONDS_AFTER_SILENCE = 10
_MAX_GROUPS = 500


@dataclass(frozen=True, slots=True)
class Filters:
    task: str
    labels: Mapping[str, str]
    trial: str | None
    severity: str

    def admits(self, entry: RegistryEntry) -> bool:
        return (
            (entry.task == self.task or fnmatchcase(entry.task, self.task))
            and self.labels.items() <= entry.labels.items()
            and self.trial in (None, entry.trial, entry.short_id)
        )

    def shows(self, event: Event) -> bool:
        order = list(Severity)
        return event["severity"] in order[order.index(Severity(self.severity)) :]


@dataclass
class Group:
    """Events of one trial that a person would call the same."""

    entry: RegistryEntry
    last: Event
    count: int = 0


@dataclass(frozen=True, slots=True)
class Change:
    """With neither an event nor a question, the trial was found, or is over."""

    trial: FollowedTrial
    state: str
    event: Event | None = None
    is_repeat: bool = False
    question: Question | None = None


class Board:
    """Follows the running trials. Each `update` reads what they have logged since the last."""

    def __init__(self, filters: Filters) -> None:
        self._filters = filters
        self._following = LogFollower(filters.admits)
        self._groups: dict[bool, dict[tuple[str, str], Group]] = {True: {}, False: {}}
        """The critical ones apart, so that a flood of others cannot push one out."""
        self._questions: dict[str, dict[str, Question]] = {}
        self._asked_about: dict[str, set[int]] = {}
        self._silent: dict[str, float] = {}
        """When to ask a suspended trial again. Each try stalls the whole view."""

    @property
    def trials(self) -> list[FollowedTrial]:
        return list(self._following.trials.values())

    @property
    def is_behind(self) -> bool:
        return self._following.is_behind

    @property
    def groups(self) -> list[Group]:
        """The critical ones first, and then the latest."""
        return [group for each in self._groups.values() for group in reversed(each.values())]

    @property
    def questions(self) -> list[tuple[RegistryEntry, Question]]:
        return [
            (trial.entry, question)
            for trial in self.trials
            for question in self._questions.get(trial.entry.trial, {}).values()
        ]

    def update(self) -> list[Change]:
        self._following.forget_ended(_SECONDS_AFTER_THE_END)
        changes = []
        for trial, event in self._following.poll():
            if event is None:
                changes.append(Change(trial, trial.state))
            elif self._filters.shows(event):
                changes.append(Change(trial, trial.state, event, self._group(trial.entry, event)))
        for trial in self.trials:
            changes += [Change(trial, trial.state, question=new) for new in self._ask(trial)]
        return changes

    def _group(self, entry: RegistryEntry, event: Event) -> bool:
        groups = self._groups[event["severity"] == Severity.CRITICAL]
        # Steps of a trial's life differ only in `state`.
        key = entry.trial, f"{event.get('state')} {alarm_identity(event)}"
        group = groups[key] = groups.pop(key, Group(entry, event))
        group.last, group.count = event, group.count + 1
        if len(groups) > _MAX_GROUPS:
            del groups[next(iter(groups))]
        return group.count > 1

    def _ask(self, trial: FollowedTrial) -> list[Question]:
        """The log leaves out queries and bodies, so these come from the trial itself."""
        id = trial.entry.trial
        before = self._questions.pop(id, {})
        if not trial.held:
            self._asked_about.pop(id, None)
            self._silent.pop(id, None)
            return []
        now = before
        if self._asked_about.get(id) != trial.held and time.monotonic() >= self._silent.get(id, 0):
            try:
                now = {each.id: each for each in oversight.list_questions(trial.entry)}
                self._asked_about[id] = {int(each.partition("-")[2]) for each in now}
            except SandboxError:
                self._silent[id] = time.monotonic() + _SECONDS_AFTER_SILENCE
        self._questions[id] = now
        return [question for question in now.values() if question.id not in before]
