"""What the analysers that read files share: a bound, and a list of what they could not read."""

from pathlib import Path

from tightbox.audits.verdict import Inconclusive
from tightbox.audits.workload import Tree
from tightbox.netpolicy.task import Task

MAX_ENTRIES = 1_000_000


def place(task: Task, line: int | None) -> str:
    return f"{task.path}:{line}" if line else str(task.path)


def subject_of(tree: Tree, path: Path | str) -> str:
    """Names a file of the tree in a waiver."""
    relative = Path(path).relative_to(tree.source)
    return f"{tree.subject.removesuffix('/')}/{relative}".removesuffix("/.")


class Gaps:
    """What could not be examined. The rest still is, since a finding there counts regardless."""

    def __init__(self) -> None:
        self._causes: list[str] = []

    def add(self, cause: str) -> None:
        self._causes.append(cause)

    def raise_if_any(self) -> None:
        if self._causes:
            more = f" And {len(self._causes) - 1} more." * (len(self._causes) > 1)
            raise Inconclusive(self._causes[0] + more)
