"""Find the trials that the arguments name or hold."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import ARTIFACTS_NAME, GRADER_NAME, LOG_NAME, SUMMARY_NAME

_MAX_DEPTH = 8
_MAX_FOLDERS = 200_000

_PARTS = (ARTIFACTS_NAME, GRADER_NAME)
_ADVICE = "Give a trial's folder, or a folder that holds some."


class Search:
    """`folders` has the trials, and `unsearched` each folder that might hide one, and why."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.unsearched: list[str] = []
        self._searched = 0
        found: dict[str, Path] = {}
        for path in paths:
            for folder in self._under_argument(path):
                found.setdefault(os.path.realpath(folder), folder)
        self.folders = list(found.values())

    def _under_argument(self, path: Path) -> list[Path]:
        if path.name in (LOG_NAME, SUMMARY_NAME) and os.path.isfile(path):
            path = path.parent
        try:
            os.scandir(path).close()
        except OSError as error:
            raise EvidenceError(f"{path}: {error.strerror}. {_ADVICE}") from None
        if folders := list(self._walk(path, 0)):
            return folders
        raise EvidenceError(f"{path} holds no trial within {_MAX_DEPTH} levels. {_ADVICE}")

    def _walk(self, folder: Path, depth: int) -> Iterator[Path]:
        self._searched += 1
        if self._searched > _MAX_FOLDERS:
            raise EvidenceError(f"There are over {_MAX_FOLDERS:,} folders to search. Name fewer.")
        try:
            with os.scandir(folder) as listing:
                inner = sorted(each.name for each in listing if os.path.isdir(each))
        except OSError as error:
            self.unsearched.append(f"{folder}: {error.strerror}")
            return
        if is_trial(folder):
            yield folder
            # A sandbox chose what is in artifacts/, and could pass some of it off as a trial.
            inner = [name for name in inner if name not in _PARTS]
        for path in (folder / name for name in inner):
            if os.path.islink(path):
                if is_trial(path):
                    yield path
                else:
                    self.unsearched.append(f"{path}: it is a link")
            elif depth < _MAX_DEPTH:
                yield from self._walk(path, depth + 1)
            else:
                self.unsearched.append(f"{path}: it is over {_MAX_DEPTH} levels deep")


def is_trial(folder: Path) -> bool:
    return os.path.lexists(folder / LOG_NAME) or os.path.lexists(folder / SUMMARY_NAME)
