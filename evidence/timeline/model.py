"""Reads trials' folders into what a report shows, worst first.

Every text is clipped and has nothing invisible. Totals count every trial, listed or not.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import GRADER_NAME, LOG_NAME, SUMMARY_NAME, Search
from tightbox.evidence.keys import fingerprint
from tightbox.evidence.seal import read_sealed, read_unverified
from tightbox.evidence.text import Fields, entries, field_text, number, table, visible
from tightbox.evidence.timeline import rows
from tightbox.evidence.verify import signer_among, verify_trial

_MAX_LABELS = 12
_MAX_PROBLEMS = 5
_ORDINARY_ENDINGS = ("exit", "closed")

MAX_TRIALS = 1000

_MAX_UNSEARCHED = 10


class Standing(StrEnum):
    """How far a trial's evidence can be trusted, worst first."""

    ALTERED = "altered"
    INCOMPLETE = "incomplete"
    UNTRUSTED = "untrusted"
    UNSEALED = "unsealed"
    INTACT = "intact"


def standing_of(
    folder: Path, summary: Fields, key: Ed25519PublicKey | None
) -> tuple[Standing, list[str]]:
    result = verify_trial(folder, key)
    problems = list(result.problems)
    if result.intact:
        return Standing.INTACT, problems
    if not os.path.lexists(folder / SUMMARY_NAME):
        return Standing.UNSEALED, problems
    signer = table(summary, "seal").get("key")
    if isinstance(signer, str) and (key is None or signer != fingerprint(key)):
        return Standing.UNTRUSTED, problems
    with suppress(EvidenceError):
        if len(problems) == 1 and read_sealed(folder, key)[0].get("complete") is not True:
            return Standing.INCOMPLETE, problems
    return Standing.ALTERED, problems


def _file_stamps(folder: Path) -> dict[str, tuple[int, int, int]]:
    """These differ afterwards if a file was touched between being verified and being shown."""
    stamps = {}
    for name in (SUMMARY_NAME, LOG_NAME, f"{GRADER_NAME}/{LOG_NAME}"):
        with suppress(OSError):
            status = (folder / name).lstat()
            stamps[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps


@dataclass(frozen=True, slots=True)
class Trial:
    number: int
    name: str
    folder: str
    id: str
    task: str
    evidence: Standing
    problems: list[str]
    started: str
    ended_by: str
    exit_code: float | None
    score: float | None
    grader_problem: str
    labels: dict[str, str]
    labels_left_out: int
    counts: dict[str, int]
    strip: rows.Strip
    events: rows.Listing
    unread: list[str]

    def rank(self) -> tuple[int, ...]:
        """Sorts the worst first."""
        counts = self.counts
        return (
            not counts["critical"],
            not counts["leaks_not_blocked"],
            list(Standing).index(self.evidence),
            -counts["critical"],
            -counts["high"],
            self.ended_by in _ORDINARY_ENDINGS,
            not self.exit_code,
            self.number,
        )


def _read_trial(
    folder: Path, name: str, position: int, key: Ed25519PublicKey | None, groups: rows.AlarmGroups
) -> Trial:
    stamps = _file_stamps(folder)
    summary: Fields = {}
    # Verifying the trial says what is wrong with it.
    with suppress(EvidenceError, OSError):
        summary = read_unverified(folder)
    standing, problems = standing_of(folder, summary, key)
    activity = rows.Activity(position, groups, entries(summary, "commands"))
    activity.read(folder)
    # A seal covers grader/ only if the summary names it.
    if standing is not Standing.INTACT or table(summary, "grader").get("trial") is not None:
        activity.read_graders_alarms(folder)
    if standing is Standing.INTACT and _file_stamps(folder) != stamps:
        standing, problems = Standing.ALTERED, ["Its files changed while they were being read."]
    if problems[_MAX_PROBLEMS:]:
        problems[_MAX_PROBLEMS:] = ["There are more, which tightbox verify lists."]
    labels = table(summary, "labels")
    return Trial(
        number=position,
        name=visible(name, 160),
        folder=visible(folder, 400),
        id=field_text(summary, "trial") or field_text(activity.first_event, "trial"),
        task=field_text(summary, "task") or field_text(activity.first_event, "task"),
        evidence=standing,
        problems=[visible(each, 400) for each in problems],
        started=activity.started.isoformat(timespec="milliseconds") if activity.started else "",
        ended_by=field_text(summary, "ended_by", 30),
        exit_code=number(summary, "exit_code"),
        score=number(summary, "score"),
        grader_problem=field_text(table(summary, "grader"), "problem", 300),
        labels={
            visible(each, 40): field_text(labels, each) for each in islice(labels, _MAX_LABELS)
        },
        labels_left_out=max(len(labels) - _MAX_LABELS, 0),
        counts=dict(activity.counts),
        strip=activity.strip,
        events=activity.rows.listing,
        unread=activity.unread,
    )


@dataclass(frozen=True, slots=True)
class LeftOut:
    trials: int
    events: dict[str, int]
    """From the lists of the trials that are shown, by severity."""
    alarms: dict[str, int]
    """From the groups, by severity."""
    folders: int
    folder_examples: list[str]


@dataclass(frozen=True, slots=True)
class Batch:
    """The trials of one report. Its fields, and theirs, are the keys of the JSON form."""

    intact: bool
    evidence: dict[str, int]
    totals: dict[str, int]
    mean_score: float | None
    left_out: LeftOut
    alarms: list[rows.Group]
    trials: list[Trial]


def read_batch(paths: Sequence[Path], keys: Sequence[Ed25519PublicKey]) -> Batch:
    search, groups = Search(paths), rows.AlarmGroups()
    root = os.path.commonpath([os.path.dirname(os.path.abspath(each)) for each in search.folders])
    trials: list[Trial] = []
    evidence: Counter[Standing] = Counter()
    totals: Counter[str] = Counter()
    scores, new_rows = 0.0, 0
    for position, folder in enumerate(search.folders, 1):
        key = signer_among(keys, folder)
        trial = _read_trial(folder, os.path.relpath(folder, root), position, key, groups)
        trials.append(trial)
        evidence[trial.evidence] += 1
        # Anyone could have written the score of a trial that does not verify.
        score = trial.score if trial.evidence is Standing.INTACT else None
        scores += score or 0
        totals.update(
            trial.counts,
            trials=1,
            trials_with_critical=int(trial.counts["critical"] > 0),
            trials_with_high=int(trial.counts["high"] > 0),
            trials_scored=int(score is not None),
        )
        new_rows += len(trial.events.rows)
        if new_rows > 4 * rows.MAX_ROWS or len(trials) > 2 * MAX_TRIALS:
            _cut_down(trials)
            new_rows = 0
    _cut_down(trials)
    alarms = groups.worst()
    events = sum((Counter(trial.events.left_out) for trial in trials), Counter[str]())
    ungrouped = Counter({severity: totals[severity] for severity in ("critical", "high")})
    for group in alarms:
        ungrouped[group.severity] -= group.count
    left_out = LeftOut(
        trials=totals["trials"] - len(trials),
        events={severity: events[severity] for severity in rows.WORST_FIRST if events[severity]},
        alarms=dict(+ungrouped),
        folders=len(search.unsearched),
        folder_examples=[visible(each, 400) for each in search.unsearched[:_MAX_UNSEARCHED]],
    )
    return Batch(
        intact=evidence[Standing.INTACT] == totals["trials"],
        evidence={each.value: evidence[each] for each in Standing if evidence[each]},
        totals=dict(totals),
        mean_score=scores / totals["trials_scored"] if totals["trials_scored"] else None,
        left_out=left_out,
        alarms=alarms,
        trials=trials,
    )


def _cut_down(trials: list[Trial]) -> None:
    trials.sort(key=Trial.rank)
    del trials[MAX_TRIALS:]
    # Rows that do not divide evenly go to the last in line.
    rows.share_room([trial.events for trial in reversed(trials)])
