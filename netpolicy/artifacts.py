"""Which files of a workspace are artifacts.

The agent chooses the paths, so each is read once, from left to right, with no backtracking over
its segments.
"""

import fnmatch
import re
import unicodedata
from collections.abc import Sequence

type _Step = re.Pattern[str] | None
"""One segment of a pattern. None is `**`."""


class ArtifactPatterns:
    """`*` and `?` stay within a segment, `**` is any depth, and a folder takes all beneath it."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [_compile(pattern) for pattern in patterns]

    def matches(self, relative_path: str) -> bool:
        names = _names(relative_path)
        return ".." not in names and any(
            len(steps) in _progress(steps, names) for steps in self._patterns
        )

    def may_hold(self, relative_folder: str) -> bool:
        """Whether a path beneath this folder could match. The workspace itself is "" or "."."""
        names = _names(relative_folder)
        return ".." not in names and any(_progress(steps, names) for steps in self._patterns)


def _names(path: str) -> list[str]:
    # Editors and file systems differ in how they compose an accent.
    return [name for name in unicodedata.normalize("NFC", path).split("/") if name not in ("", ".")]


def _compile(pattern: str) -> list[_Step]:
    names = _names(pattern) or ["**"]
    if names[-1] == "**":
        names[-1] = "*"  # The same, since a folder takes all beneath it, but never nothing.
    # fnmatch's stars are atomic groups, and match newlines and leading dots.
    return [
        None if name == "**" else re.compile(fnmatch.translate(name.replace("[", "[[]")))
        for name in names
    ]


def _progress(steps: list[_Step], names: list[str]) -> set[int]:
    """Every number of steps that these names can use up. It stops once all of them are."""
    reached = _past_any_depth(steps, {0})
    for name in names:
        if not reached or len(steps) in reached:
            break
        following = set()
        for position in reached:
            if (step := steps[position]) is None:
                following.add(position)
            elif step.match(name):
                following.add(position + 1)
        reached = _past_any_depth(steps, following)
    return reached


def _past_any_depth(steps: list[_Step], positions: set[int]) -> set[int]:
    for position in list(positions):
        while position < len(steps) and steps[position] is None and position + 1 not in positions:
            position += 1
            positions.add(position)
    return positions
