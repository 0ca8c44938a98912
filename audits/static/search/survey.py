"""The notes on all of a workload's trees, less those on files that its agent cannot see."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from tightbox.audits.analyser import detected
from tightbox.audits.static.inputs import Gaps, subject_of
from tightbox.audits.static.search.memo import Memo, key_of
from tightbox.audits.static.search.notes import Cause, Kind, Note, Sought
from tightbox.audits.static.search.trees import (
    BUILT,
    Searched,
    host_path,
    is_distributed,
    search_tree,
    seek_in,
)
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Access, Place, Text, Tree, Workload

SKIPPED = "search.skipped"
"""Starts the id of a waiver that leaves a file or folder out of the search."""

_HEADERS = re.compile(rb"(?:[\w-]+: .*\n)*")
_UNDER_SETUP = ("rootfs", "image", "fixture")
_NAMES = {"rootfs": "the rootfs", "image": "the image", "setup": "what setup left"}


@dataclass(frozen=True, slots=True)
class Found:
    """A note, and the tree that it is about."""

    tree: Tree
    note: Note

    @property
    def is_distributed(self) -> bool:
        return is_distributed(self.tree, self.note.path)

    def name(self, line: int | None = None) -> str:
        """For a sentence."""
        tree, note = self.tree, self.note
        path = note.path or tree.target
        place = (path if tree.kind in BUILT else host_path(tree, path)) + f":{line}" * bool(line)
        wrapped = {"git": "git's history", "archive": "an archive", "base64": "base64"}
        within = [wrapped[each] for each in dict.fromkeys(reversed(note.via))]
        within += [_NAMES[tree.kind]] if tree.kind in _NAMES else []
        return f"{place} (in {', in '.join(within)})" if within else place

    def removal(self, line: int | None = None) -> str:
        """A remedy's first sentence, with no full stop."""
        tree, file = self.tree, self.note.file
        if self.note.via[:1] == ("git",):
            where = file if tree.kind in BUILT else host_path(tree, file)
            return (
                f"Rewrite the history of {where.rpartition('/objects/')[0] or where} without it, "
                "or give the task the files without their repository"
            )
        if tree.kind == "setup":
            return f"{tree.place}: end setup.run with a step that removes {file}"
        if tree.kind in BUILT:
            return f"{_at(tree.place)}{_NAMES[tree.kind]} must be made again without {file}"
        where = host_path(tree, file) + f":{line}" * bool(line and not self.note.via)
        return f"{where}: take it out"

    def detection(self, channel: str, evidence: str, remedy: str, subject: str) -> Detection:
        file, line = self.tree.place.file, self.tree.place.line
        return Detection(channel, evidence, remedy, subject, line, str(file) if file else None)


def body_of(text: Text) -> bytes:
    """A reply's headers come first in its value."""
    headers = _HEADERS.match(text.value) if text.kind == "mock" else None
    return text.value[headers.end() :] if headers else text.value


def found_in_text(text: Text, channel: str, what: str, advice: str, subject: str) -> Detection:
    evidence = f"{_at(text.place)}{text.subject} holds {what}."
    return detected(
        channel, evidence, f"take it out of {text.subject}, {advice}", subject, text.place
    )


def _is_within(subject: str, folder: str) -> bool:
    return f"{subject}/".startswith(f"{folder.removesuffix('/')}/")


def _at(place: Place) -> str:
    return f"{place}: " if place.file else ""


class Survey:
    def __init__(
        self, workload: Workload, search: Callable[[Tree], Searched] = search_tree
    ) -> None:
        self._workload, self.workspace = workload, workload.workspace
        today = datetime.now(UTC).date()
        waived = (each.finding.partition(":") for each in workload.waivers if each.expires >= today)
        self._skipped = sorted({name for check, _, name in waived if check == SKIPPED})
        trees = filter(None, map(self._less_skipped, workload.trees))
        self.searched = list(map(search, trees))

    @classmethod
    def of(cls, workload: Workload) -> "Survey":
        """All the analysers of one workload share it."""
        if not isinstance(survey := workload.memo.get(cls), Survey):
            survey = workload.memo[cls] = cls(workload)
        return survey

    @cached_property
    def sources(self) -> "Survey":
        """Of the folders that its image or rootfs is made from, which the agent does not see."""
        folders = tuple(each for each in self._workload.unsearched if each.kind == "source")
        return Survey(replace(self._workload, trees=folders))

    def find(self, kind: Kind, start_of_key: str = "") -> Iterator[Found]:
        for each in self.searched:
            yield from self._shown(each, each.index.find(kind, start_of_key))

    def seek(self, sought: Sought, *, in_images: bool = True) -> Iterator[Found]:
        """Reads the trees once more, unless it has for the same things and the same files.

        Without `in_images`, only the workspace is read of an image's large parts.
        """
        for each in self.searched:
            is_whole = in_images or each.tree.kind != "image"
            yield from self._shown(each, seek_in(each, sought, "" if is_whole else self.workspace))

    def _shown(self, searched: Searched, notes: Iterable[Note]) -> Iterator[Found]:
        for note in notes:
            if not (self._is_covered(searched, note.file) or self._skips(searched.tree, note.path)):
                yield Found(searched.tree, note)

    def _skips(self, tree: Tree, path: str) -> bool:
        return any(_is_within(self.subject(tree, path), name) for name in self._skipped)

    def _less_skipped(self, tree: Tree) -> Tree | None:
        """So that a large dataset costs nothing. An image is read whole in any case."""
        if not self._skipped or tree.kind in BUILT:
            return tree
        if self._skips(tree, tree.target):
            return None
        top = self.subject(tree, tree.target)
        inside = (name[len(top) :] for name in self._skipped if _is_within(name, top))
        return replace(tree, hidden=(*tree.hidden, *(Path(f"{tree.source}{e}") for e in inside)))

    def _is_covered(self, searched: Searched, path: str) -> bool:
        """Whether `setup` removed or replaced the file, or a mount lies over it."""
        kind = searched.tree.kind
        while path and (kind in _UNDER_SETUP or kind == "setup"):
            if path in self._mounted or (kind != "setup" and path in self._set_up):
                return True
            path = path.rpartition("/")[0]
        return False

    @cached_property
    def _mounted(self) -> set[str]:
        trees = self._workload.trees
        return {each.target for each in trees if each.access is not Access.COPY}

    @cached_property
    def _set_up(self) -> set[str]:
        layers = (each.listing for each in self.searched if each.tree.kind == "setup")
        return {path for layer in layers for path in layer.files}

    def subject(self, tree: Tree, path: str) -> str:
        """Names a file in a waiver."""
        if tree.kind in BUILT:
            return tree.subject + path
        task, real = self._workload.task, host_path(tree, path)
        # A tree may hold the task's folder, and files there are named from that.
        if task and f"{real}/".startswith(folder := os.path.join(task.path.parent, "")):
            return f"./{real[len(folder) :]}".removesuffix("/")
        return subject_of(tree, real) if Path(real).is_relative_to(tree.source) else tree.subject

    def subject_of(self, found: Found) -> str:
        return self.subject(found.tree, found.note.path) + "@git" * ("git" in found.note.via)

    def gaps(self) -> Iterator[Detection]:
        """Yields what waivers left out, then raises `Inconclusive` for the rest that is unread."""
        gaps, task, trees = Gaps(), self._workload.task, self._workload.trees
        tops = [self.subject(tree, tree.target) for tree in trees]
        # Files in the task's folder are named from there, whichever tree holds it.
        tops += ("." for tree in trees if task and tree.source in task.path.parents)
        for name in self._skipped:
            if any(_is_within(name, top) or _is_within(top, name) for top in tops):
                evidence, remedy = f"{name} was not searched.", "Keep it out of the task."
                yield Detection("skipped", evidence, remedy, name, check=SKIPPED)
        for found in self.find(Kind.GAP):
            cause, kind = found.note.key, found.tree.kind
            # It is a subordinate id's, and an agent that is not root has only the caller's rights.
            if cause == Cause.DENIED and kind == "setup" and not self._workload.is_root:
                continue
            # The tests of an archiver or of git hold archives that are odd on purpose.
            if cause in (Cause.UNOPENED, Cause.GIT) and found.is_distributed:
                continue
            if cause == Cause.DENIED:
                remedy = "Make it readable"
            else:
                remedy = "Give it in a smaller or plainer form"
            subject = self.subject(found.tree, found.note.path or found.tree.target)
            gaps.add(
                f"{found.name()} cannot be examined: {found.note.detail}. {remedy}, keep it out "
                f"of the task, or accept it unread with a waiver of {SKIPPED}:{subject}."
            )
        gaps.raise_if_any()

    def remember(
        self, inputs: object, analyse: Callable[[], Iterable[Detection]]
    ) -> Iterator[Detection]:
        """For an analysis of the notes that depends on nothing else but `inputs`."""
        if not all(each.version for each in self.searched):
            yield from analyse()
            return
        task = self._workload.task
        trees = [each.version for each in self.searched]
        key = key_of(inputs, trees, self._workload.trees, self._skipped, task and task.path)
        with Memo() as memo:
            if (kept := memo.get(key)) is not None:
                yield from (Detection(*each) for each in kept)
                return
            kept = []
            for detection in analyse():
                kept.append(astuple(detection))
                yield detection
            memo.put(key, kept)
