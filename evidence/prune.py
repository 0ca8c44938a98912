"""Remove old trial folders, and nothing that only looks like one."""

import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.evidence.alarms.pending import undelivered_trials
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import (
    ARTIFACTS_NAME,
    GRADER_NAME,
    LOG_NAME,
    MOCK_STATE_NAME,
    SUMMARY_NAME,
    is_being_written,
)
from tightbox.evidence.log import read_events

# A trial's folder may hold someone's work or notes too, which are not ours to remove.
_OWN_NAMES = frozenset((LOG_NAME, SUMMARY_NAME, ARTIFACTS_NAME, GRADER_NAME, MOCK_STATE_NAME))


@dataclass(frozen=True, slots=True)
class StoredTrial:
    trial: str
    folder: Path
    size: int
    last_written: float
    beside: frozenset[str] = frozenset()
    """Further files of tightbox's own in its folder."""
    is_in_use: bool = False


@dataclass(slots=True)
class PruneResult:
    removed: list[StoredTrial] = field(default_factory=list)
    kept: list[tuple[StoredTrial, str]] = field(default_factory=list)
    """Those that were due, each with the reason: `running`, `undelivered-alarms`, `other-files`."""
    problems: list[str] = field(default_factory=list)
    size_left: int = 0


def prune(
    stored: Iterable[StoredTrial],
    *,
    older_than: float | None,
    max_size: int | None,
    dry_run: bool = False,
) -> PruneResult:
    """Oldest first. Ages are seconds, and sizes bytes."""
    trials = sorted(stored, key=lambda each: (each.last_written, each.trial))
    running = {each.trial for each in trials if each.is_in_use or is_being_written(each.folder)}
    # Read second: a trial is in the index before it stops running, if it ever is.
    undelivered = undelivered_trials()
    result = PruneResult(size_left=sum(each.size for each in trials))
    for each in trials:
        is_old = older_than is not None and time.time() - each.last_written > older_than
        if not (is_old or (max_size is not None and result.size_left > max_size)):
            continue
        try:
            if reason := _why_kept(each, running, undelivered):
                result.kept.append((each, reason))
                continue
            if not dry_run:
                _remove(each.folder)
        except (OSError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or "it is nested too deeply"
            result.problems.append(f"{each.folder} cannot be removed: {cause}.")
            continue
        result.removed.append(each)
        result.size_left -= each.size
    return result


def trials_in(
    parent: Path, *, beside: frozenset[str] = frozenset(), is_in_use: bool = False
) -> Iterator[StoredTrial]:
    """Those directly in `parent`."""
    try:
        folders = list(parent.iterdir())
    except OSError as error:
        raise EvidenceError(f"{parent} cannot be read: {error.strerror}.") from error
    if _id_of(parent.resolve()):
        # Its grader's folder looks like a trial, but is under this one's seal.
        folders = [folder for folder in folders if folder.name not in _OWN_NAMES]
    for folder in folders:
        # Another prune may be at work.
        with suppress(OSError):
            if trial := _id_of(folder):
                written = (folder / LOG_NAME).lstat().st_mtime
                yield StoredTrial(trial, folder, _size_of(folder), written, beside, is_in_use)


def _id_of(folder: Path) -> str | None:
    with suppress(OSError, EvidenceError):
        if stat.S_ISDIR(folder.lstat().st_mode):
            start = next(read_events(folder), None)
            if start and (start["seq"], start.get("state")) == (1, "started"):
                return str(start["trial"])
    return None


def _size_of(folder: Path) -> int:
    # `walk` lists a link among the files, and does not enter it.
    paths = (place / name for place, _, names in folder.walk() for name in names)
    return sum(path.lstat().st_size for path in paths)


def _why_kept(stored: StoredTrial, running: set[str], undelivered: set[str]) -> str | None:
    if stored.trial in running:
        return "running"
    if undelivered & {stored.trial, _id_of(stored.folder / GRADER_NAME)}:
        return "undelivered-alarms"
    return "other-files" if _has_other_files(stored.folder, stored.beside) else None


def _has_other_files(folder: Path, beside: frozenset[str] = frozenset()) -> bool:
    names = (name for name in os.listdir(folder) if not name.startswith(f".{SUMMARY_NAME}."))
    if not (_OWN_NAMES | beside).issuperset(names):
        return True
    # A task's own grader is often in a folder of this name. An emptied one is a prune's doing.
    grader = folder / GRADER_NAME
    if not any(grader.glob("*")):
        return grader.is_file()
    return not os.path.lexists(grader / LOG_NAME) or _has_other_files(grader)


def _remove(folder: Path) -> None:
    # The log goes last, so that a prune which is cut short leaves what the next will recognise.
    for path in sorted(folder.iterdir(), key=lambda path: path.name == LOG_NAME):
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
        elif path.name == GRADER_NAME:
            _remove(path)
        else:
            shutil.rmtree(path)
    folder.rmdir()
