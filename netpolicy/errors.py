"""Reports the problems of a task file, in text that is safe to print."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_MAX_PROBLEMS_SHOWN = 20
_MAX_QUOTED_LENGTH = 120


@dataclass(frozen=True, slots=True)
class Problem:
    line: int | None
    message: str  # The cause, then the remedy.


class TaskError(Exception):
    """A task that cannot be used. `str()` gives a finished line for each problem."""

    def __init__(self, path: Path, problems: Iterable[Problem]) -> None:
        self.path = path
        self.problems = tuple(sorted(dict.fromkeys(problems), key=lambda found: found.line or 0))
        super().__init__(path, self.problems)

    def __str__(self) -> str:
        lines = [
            f"{self.path}{f':{problem.line}' if problem.line else ''}: {problem.message}"
            for problem in self.problems[:_MAX_PROBLEMS_SHOWN]
        ]
        if hidden := self.problems[_MAX_PROBLEMS_SHOWN:]:
            lines.append(f"{self.path}: and {len(hidden)} more.")
        return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey or hide."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."


def quoted(text: str) -> str:
    return f'"{shortened(text)}"'
