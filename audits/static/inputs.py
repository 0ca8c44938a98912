"""Reads the files that a task gives its sandbox: the fixture, mounts and cached baseline."""

import os
from collections.abc import Iterator
from pathlib import Path

from tightbox.audits.verdict import Inconclusive
from tightbox.audits.workload import Tree
from tightbox.netpolicy.task import Task

MAX_ENTRIES = 1_000_000


def place(task: Task, line: int | None) -> str:
    return f"{task.path}:{line}" if line else str(task.path)


def shows(tree: Tree, path: Path) -> bool:
    return path.is_relative_to(tree.source) and not any(map(path.is_relative_to, tree.hidden))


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

    def unreadable(self, error: OSError) -> None:
        self.add(
            f"{error.filename} cannot be read: {error.strerror}. Make it readable, or keep it "
            "out of the task."
        )

    def raise_if_any(self) -> None:
        if self._causes:
            more = f" And {len(self._causes) - 1} more." * (len(self._causes) > 1)
            raise Inconclusive(self._causes[0] + more)


def folders_of(tree: Tree, gaps: Gaps) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, in a fixed order, and with regular files only. Links are not followed."""
    if not tree.source.is_dir():
        if tree.source.is_file():
            yield str(tree.source.parent), [], [tree.source.name]
        elif not tree.source.exists():
            gaps.add(f"{tree.source} does not exist.")
        return
    hidden = set(map(str, tree.hidden))
    waiting, count = [str(tree.source)], 0
    while waiting:
        parent = waiting.pop()
        try:
            with os.scandir(parent) as listing:
                entries = [each for each in listing if each.path not in hidden]
        except OSError as error:
            # Every ext4 volume has one, which is root's.
            if os.path.basename(parent) != "lost+found" or os.access(parent, os.X_OK):
                gaps.unreadable(error)
            continue
        if (count := count + len(entries)) > MAX_ENTRIES:
            gaps.add(f"{tree.source} holds over {MAX_ENTRIES:,} files. Give a narrower folder.")
            return
        folders = sorted(each.name for each in entries if each.is_dir(follow_symlinks=False))
        files = sorted(each.name for each in entries if each.is_file(follow_symlinks=False))
        yield parent, folders, files
        waiting += (os.path.join(parent, name) for name in reversed(folders))
