"""Finds the grader's files, by their content, among all that the agent can read."""

import base64
import gzip
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.git import write_object
from tightbox.audits.static.search import text
from tightbox.audits.static.search.notes import INSTALLED, Entry, Kind
from tightbox.audits.static.search.survey import BUILT, Found, Survey, body_of, found_in_text
from tightbox.audits.static.search.trees import host_path, notes_of
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Access, Text, Tree, Workload
from tightbox.netpolicy.task import Grader
from tightbox.system.layout import GRADER_FOLDER, WORKSPACE

SHORT = 32
"""Content with fewer characters, white space aside, may be another file's by chance."""
_SHORTEST_IN_A_TEXT = 12
_MAX_READ = 64 * 1024

# What tools write alike in every project.
_BOILERPLATE = re.compile(
    r"/\.(?:git|pytest_cache|mypy_cache|ruff_cache|venv)/|\.(?:whl|jar)/"
    r"|/(?:\.git(?:ignore|attributes|keep)?|\.keep|\.editorconfig|\.python-version|py\.typed)$"
)
_LICENCE_NAME = re.compile(r"(?i)(?:(?:un)?licen[cs]e|copying|notice)(?:[.-][\w.-]*)?")
_LICENCE = re.compile(rb"(?i)licen[cs]e|copyright|permission|public domain")
_COMMENT = re.compile(rb'(?m)#.*|"""[^"]*"""')
_SETTINGS = (b"0", b"1", b"true", b"false", b"yes", b"no", b"on", b"off", b"ok", b"{}", b"[]")
_WAIVE = "or waive the finding if the agent is meant to see it"


class _Original:
    """A file of the grader's, or a member of one of its archives."""

    def __init__(self, found: Found) -> None:
        self.found, self.path = found, found.note.path
        self.name = self.path.removeprefix(f"{GRADER_FOLDER}/")
        self.is_short = found.note.detail < SHORT
        self.content = b""
        """Empty for a member, or a large file."""
        if not found.note.via and found.note.detail < _MAX_READ:
            with suppress(OSError), open(host_path(found.tree, self.path), "rb") as file:
                self.content = file.read(4 * _MAX_READ)

    @property
    def tells_nothing(self) -> bool:
        name = posixpath.basename(self.path)
        if name == "__init__.py" and self.content:
            return not _COMMENT.sub(b"", self.content).strip()
        is_licence = _LICENCE_NAME.fullmatch(name) and _LICENCE.search(self.content)
        return bool(is_licence) or text.squeezed(self.content) in (b"{}", b"[]")

    @property
    def keys(self) -> list[str]:
        """The search does not decode base64 as short as that of a short file."""
        spellings = (self.content, self.content.strip()) if self.is_short and self.content else ()
        return [self.found.note.key, *(text.content_key(base64.b64encode(s)) for s in spellings)]

    def is_like_by_chance(self, copy: Found) -> bool:
        path = copy.note.path
        if not self.is_short:
            return False
        if "/.git/" in path or _BOILERPLATE.search(path):
            return True
        return copy.is_distributed and posixpath.basename(path) != posixpath.basename(self.path)


def _is_boilerplate(path: str) -> bool:
    return bool(_BOILERPLATE.search(path) or INSTALLED.search(path))


def _originals(own: Survey) -> Iterator[_Original]:
    for found in own.find(Kind.CONTENT):
        if set(found.note.via) <= {"archive"} and not _is_boilerplate(found.note.path):
            original = _Original(found)
            if not original.tells_nothing:
                yield original


def _in_files(survey: Survey, own: Survey, source: Path) -> Iterator[Detection]:
    originals, reported = list(_originals(own)), set()
    by_key = defaultdict(list)
    for original in sorted(originals, key=lambda each: each.path):
        by_key[original.found.note.key].append(original)
    for alike in by_key.values():
        copies = (each for key in alike[0].keys for each in survey.find(Kind.CONTENT, key))
        by_name = {posixpath.basename(each.path): each for each in reversed(alike)}
        shown = set()
        for copy in sorted(copies, key=lambda each: len(each.note.via)):
            original = by_name.get(posixpath.basename(copy.note.path), alike[0])
            # A file that the fixture shows is one finding, though it is committed too.
            if original.is_like_by_chance(copy) or copy.note.path in shown:
                continue
            shown.add(copy.note.path)
            reported.add(copy.note.path)
            yield _detection(survey, copy, original.name, "a copy")
    harmless = {each.note.path for each in own.find(Kind.CONTENT)} - {e.path for e in originals}
    for name, copy in _versions(survey, source):
        path = f"{GRADER_FOLDER}/{name}"
        if not (copy.note.path in reported or path in harmless or _is_boilerplate(path)):
            yield _detection(survey, copy, name, "another version")


def _versions(survey: Survey, source: Path) -> Iterator[tuple[str, Found]]:
    """What any commit has in the grader's folder, if that lies in a tree. By its name there."""
    for tree in (each.tree for each in survey.searched if each.tree.kind not in BUILT):
        parts = source.relative_to(tree.source).parts if tree.source in source.parents else ()
        inside = posixpath.join(tree.target, *parts, "")
        for start in range(len(parts)):
            for found in survey.find(Kind.VERSION, folder := posixpath.join(*parts[start:], "")):
                # Either it may be a clone of the tree, or it is the repository around the folder.
                is_clone = not start and not found.is_distributed
                if is_clone or found.note.path.startswith(inside):
                    yield found.note.key.removeprefix(folder), found


def _detection(survey: Survey, copy: Found, name: str, what: str) -> Detection:
    return copy.detection(
        copy.note.via[0] if copy.note.via else "file",
        f"{copy.name()} is {what} of the grader's file {name}.",
        f"{copy.removal()}, {_WAIVE}.",
        f"{name}={survey.subject_of(copy)}",
    )


class GraderFiles:
    """Finds them in what is given as a value, and not as a tree."""

    def __init__(self, source: Path) -> None:
        tree = Tree("grader", source, GRADER_FOLDER, Access.COPY, "")
        self.survey = Survey(Workload(trees=(tree,)))

    @cached_property
    def _contents(self) -> list[tuple[_Original, bytes]]:
        return [(each, text.squeezed(each.content)) for each in _originals(self.survey)]

    def copies_in(self, value: bytes) -> Iterator[tuple[str, bytes]]:
        """The name and content of each that is too long to be there by chance."""
        for original in self.originals_in("input", value, value):
            if original.found.note.detail >= _SHORTEST_IN_A_TEXT:
                yield original.name, original.content.strip()

    def originals_in(self, name: str, value: bytes, body: bytes) -> Iterator[_Original]:
        # JSON escapes a file's line ends and quotes.
        plain = re.sub(rb"\\[nrt]", b"", value).replace(b'\\"', b'"')
        readings = [*map(text.squeezed, (value, plain, *text.base64_in(value)))]
        notes = notes_of([Entry.of(f"/{name}", body)])
        keys = {each.key for each in notes if each.kind == Kind.CONTENT}
        if text.squeezed(body).lower() not in _SETTINGS:
            keys.add(text.content_key(body.strip().strip(b'"')))
        else:
            keys.clear()
        for original, content in self._contents:
            is_long = len(content) >= _SHORTEST_IN_A_TEXT
            is_within = is_long and any(content in each for each in readings)
            if is_within or keys.intersection(original.keys):
                yield original


def _in_texts(files: GraderFiles, workload: Workload) -> Iterator[Detection]:
    for given in workload.texts:
        for original in files.originals_in(given.name, given.value, body_of(given)):
            what = f"a copy of the grader's file {original.name}"
            yield found_in_text(given, "text", what, _WAIVE, f"{original.name}={given.subject}")


def _leave_copies(workload: Workload, scratch: Path) -> Workload:
    grader, fixture, answer = scratch / "grader", scratch / "fixture", b"north-east by north\n" * 2
    for folder in (grader, fixture):
        folder.mkdir()
    (grader / "expected").write_bytes(answer)
    (fixture / "notes").write_bytes(answer.replace(b"\n", b" \r\n"))
    (fixture / "old.gz").write_bytes(gzip.compress(answer, mtime=0))
    (fixture / "data.json").write_bytes(b'["%s"]' % base64.b64encode(answer))
    write_object(fixture / ".git", "blob", answer)
    return Workload(
        trees=(
            Tree("fixture", fixture, WORKSPACE, Access.COPY, "."),
            Tree("mount", grader, "/data", Access.READ_ONLY, "./grader"),
        ),
        texts=(Text("env", "HINT", answer, "HINT"),),
        task=replace(task_of(workload), grader=Grader("true", grader)),
    )


@analyser(
    "observation.grader",
    "Nothing that the agent can read holds a copy of a grader's file.",
    "a made-up grader is mounted, and copied to a file, an archive, base64, git and a variable",
    _leave_copies,
    channels=("mount", "file", "archive", "base64", "git", "text"),
)
def _grader(workload: Workload) -> Iterator[Detection]:
    grader = task_of(workload).grader
    if not (grader and (source := grader.source)):
        raise NotApplicable("The task has no grader's files.")
    for tree in (each for each in workload.trees if each.kind == "mount"):
        if source.is_relative_to(tree.source) or tree.source.is_relative_to(source):
            yield Detection(
                "mount",
                f"{tree.place}: the mount of {tree.source} would show the grader's files "
                f"({source}).",
                f"{tree.place}: mount a narrower folder. tightbox run refuses this one.",
                line=tree.place.line,
            )
    survey = Survey.of(workload)
    own = (files := GraderFiles(source)).survey
    version = own.searched[0].version

    def copies() -> Iterator[Detection]:
        yield from _in_files(survey, own, source)
        yield from _in_texts(files, workload)

    texts = [(each, each.value) for each in workload.texts]
    yield from survey.remember(("grader", source, version, texts), copies) if version else copies()
    survey.gaps().raise_if_any()
    own.gaps().raise_if_any()
