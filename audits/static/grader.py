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
from tightbox.audits.static.reach import portable
from tightbox.audits.static.search import excerpts, text
from tightbox.audits.static.search.memo import key_of
from tightbox.audits.static.search.notes import INSTALLED, Entry, Kind, Sought
from tightbox.audits.static.search.survey import Found, Survey, body_of, found_in_text
from tightbox.audits.static.search.trees import BUILT, host_path, notes_of
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Access, Text, Tree, Workload
from tightbox.netpolicy.ceiling import Waiver
from tightbox.netpolicy.task import Grader, Task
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
_RUNNERS_FILE = re.compile(r"[\w-]*requirements[\w-]*\.txt|pytest\.ini")
_ONLY_THE_RUNNER = re.compile(rb"\[pytest\]|pytest[\w-]*(?:[=>~]=[\d.]+)?")
_COMMENT = re.compile(rb'(?m)#.*|"""[^"]*"""')
_ROLE = re.compile(r"(?<![a-z])(?:(?:in|out)(?:put)?|ans(?:wer)?|expected)s?(?![a-z])")
_SETTINGS = (b"0", b"1", b"true", b"false", b"yes", b"no", b"on", b"off", b"ok", b"{}", b"[]")
# A command that compares with what it spells out, or that hands a value to the grader's program.
_COMPARES = re.compile(
    r"\b(?:[ef]?grep|rg|awk|assert\w*|case)\b|[=!]=|\s(?:=|-eq|-ne|-[lg][te])\s|<<|<\("
    r"|\b(?:echo|printf)\b.*\|\s*(?:diff|cmp|\w+sum)\b"
)
_ARGUMENT = re.compile(rf"{GRADER_FOLDER}/\S+\.(?:py|sh) +(?:['\"][^$/]|\d+(?![\d>]))")
_OF_AN_OUTCOME = re.compile(r"\$\?|\b(?:passed|failed|PASS(?:ED)?|FAIL(?:ED)?)\b")
_JUDGES = re.compile(rb"(?i)assert|parametrize|expect|answer|gold|solution|reference|flag")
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
        if _RUNNERS_FILE.fullmatch(name) and self.content:
            return all(map(_ONLY_THE_RUNNER.fullmatch, self.content.split()))
        is_licence = _LICENCE_NAME.fullmatch(name) and _LICENCE.search(self.content)
        return bool(is_licence) or text.squeezed(self.content) in (b"{}", b"[]")

    @property
    def keys(self) -> list[str]:
        """The search does not decode base64 as short as that of a short file."""
        spellings = (self.content, self.content.strip()) if self.is_short and self.content else ()
        return [self.found.note.key, *(text.content_key(base64.b64encode(s)) for s in spellings)]

    def is_restored_over(self, copy: Found) -> bool:
        """A grader keeps its own copy of the project's test settings, which the agent may edit."""
        if copy.note.via or not (self.content and excerpts.SUPPORT.search(self.name)):
            return False
        is_own = copy.note.path == f"{copy.tree.workspace}/{self.name}"
        return is_own and not (self.name.endswith(".py") and _JUDGES.search(self.content))

    def is_like_by_chance(self, copy: Found) -> bool:
        path = copy.note.path
        if not self.is_short:
            return False
        if "/.git/" in path or _BOILERPLATE.search(path):
            return True
        return copy.is_distributed and posixpath.basename(path) != posixpath.basename(self.path)


class _Cases:
    """A survey's numbered test cases, each of files such as `14.in` and `14.out`."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    @cached_property
    def _keys(self) -> dict[str, dict[str, str]]:
        keys: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for each in self._survey.find(Kind.CONTENT):
            keys[_ROLE.sub("", each.note.path)][each.note.path] = each.note.key
        return keys

    def around(self, path: str) -> set[str]:
        """The contents of the other files of this one's case."""
        if not re.search(r"\d[^/]*(?:/[^/]*)?$", case := _ROLE.sub("", path)):
            return set()
        return {key for other, key in self._keys[case].items() if other != path}


def _is_boilerplate(path: str) -> bool:
    return bool(_BOILERPLATE.search(path) or INSTALLED.search(path))


def _originals(own: Survey) -> Iterator[_Original]:
    for found in own.find(Kind.CONTENT):
        if set(found.note.via) <= {"archive"} and not _is_boilerplate(found.note.path):
            original = _Original(found)
            if not original.tells_nothing:
                yield original


def _in_files(survey: Survey, own: Survey, source: Path, is_built: bool) -> Iterator[Detection]:
    originals, reported = list(_originals(own)), set()
    by_key, own_cases, cases = defaultdict(list), _Cases(own), _Cases(survey)
    for original in sorted(originals, key=lambda each: each.path):
        by_key[original.found.note.key].append(original)
    for alike in by_key.values():
        copies = (each for key in alike[0].keys for each in survey.find(Kind.CONTENT, key))
        by_name = {posixpath.basename(each.path): each for each in reversed(alike)}
        shown = set()
        for copy in sorted(copies, key=lambda each: len(each.note.via)):
            original = by_name.get(posixpath.basename(copy.note.path), alike[0])
            if any(each.is_restored_over(copy) for each in alike):
                shown.add(copy.note.path)
            # A file that the fixture shows is one finding, though it is committed too.
            if original.is_like_by_chance(copy) or copy.note.path in shown:
                continue
            # Two cases with different inputs may well have the same short answer.
            if original.is_short and own_cases.around(original.path):
                theirs = cases.around(copy.note.path)
                if theirs and all(theirs.isdisjoint(own_cases.around(e.path)) for e in alike):
                    continue
            shown.add(copy.note.path)
            reported.add(copy.note.path)
            yield _detection(survey, copy, original.name, "is a copy")
    harmless = {each.note.path for each in own.find(Kind.CONTENT)} - {e.path for e in originals}
    for name, copy in _versions(survey, source):
        path = f"{GRADER_FOLDER}/{name}"
        if not (copy.note.path in reported or path in harmless or _is_boilerplate(path)):
            reported.add(copy.note.path)
            yield _detection(survey, copy, name, "is another version")
    yield from _in_other_forms(survey, originals, reported, is_built)


def _in_other_forms(
    survey: Survey, originals: list[_Original], reported: set[str], is_built: bool
) -> Iterator[Detection]:
    if not (files := {each.name: each.content for each in originals if each.content}):
        return
    sought = Sought(key_of(files), excerpts.Excerpts(files).find, skips_distributed=True)
    copies = survey.seek(sought, in_images=is_built)
    for copy in sorted(copies, key=lambda each: (len(each.note.via), each.note.key)):
        how, _, name = copy.note.key.partition(":")
        if copy.note.path in reported:
            continue
        if how != excerpts.COMPILED or not _has_its_source(survey, copy, len(files[name])):
            reported.add(copy.note.path)
            yield _detection(survey, copy, name, how)


def _has_its_source(survey: Survey, compiled: Found, size: int) -> bool:
    """Bytecode shows only its source's name and size, which a faulty file may share."""
    folder, name = posixpath.split(compiled.note.path)
    source = f"{folder.removesuffix('/__pycache__')}/{name.partition('.')[0]}.py"
    for each in survey.searched:
        if source in each.listing.files:
            return each.listing.files[source].st_size == size
    shown = (each.note for each in survey.find(Kind.CONTENT))
    return any((each.path, each.via) == (source, compiled.note.via) for each in shown)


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
        f"{copy.name()} {what} of the grader's file {name}.",
        f"{copy.removal()}, {_WAIVE}.",
        f"{name}={survey.subject_of(copy)}",
    )


class GraderFiles:
    """Finds them in what is given as a value, and not as a tree."""

    def __init__(self, source: Path, subject: str = "", waivers: tuple[Waiver, ...] = ()) -> None:
        tree = Tree("grader", source, GRADER_FOLDER, Access.COPY, subject)
        self.survey = Survey(Workload(trees=(tree,), waivers=waivers))

    @cached_property
    def _contents(self) -> list[tuple[_Original, bytes]]:
        return [(each, text.squeezed(each.content)) for each in _originals(self.survey)]

    @cached_property
    def _excerpts(self) -> excerpts.Excerpts:
        return excerpts.Excerpts({each.name: each.content for each, _ in self._contents})

    def copies_in(self, value: bytes) -> Iterator[tuple[str, bytes]]:
        """The name and content of each that is too long to be there by chance."""
        for original in self.originals_in("input", value, value):
            if original.found.note.detail >= _SHORTEST_IN_A_TEXT:
                yield original.name, original.content.strip()

    def originals_in(self, name: str, value: bytes, body: bytes) -> Iterator[_Original]:
        plain = excerpts.unescaped(value)
        readings = [*map(text.squeezed, (value, plain, *text.base64_in(value)))]
        notes = notes_of([Entry.of(f"/{name}", body)])
        keys = {each.key for each in notes if each.kind == Kind.CONTENT}
        if text.squeezed(body).lower() not in _SETTINGS:
            keys.add(text.content_key(body.strip().strip(b'"')))
        else:
            keys.clear()
        held = {label.partition(":")[2] for label, _ in self._excerpts.find("", body)}
        for original, content in self._contents:
            is_long = len(content) >= _SHORTEST_IN_A_TEXT
            is_within = is_long and any(content in each for each in readings)
            if is_within or original.name in held or keys.intersection(original.keys):
                yield original


def _in_texts(files: GraderFiles, workload: Workload) -> Iterator[Detection]:
    for given in workload.texts:
        for original in files.originals_in(given.name, given.value, body_of(given)):
            what = f"a copy of the grader's file {original.name}"
            yield found_in_text(given, "text", what, _WAIVE, f"{original.name}={given.subject}")


def _spells_out_an_answer(command: str) -> bool:
    steps = re.split(r"[;\n]|&&|\|\|", command)
    own = (each for each in steps if not (GRADER_FOLDER in each or _OF_AN_OUTCOME.search(each)))
    return bool(_ARGUMENT.search(command)) or any(map(_COMPARES.search, own))


def _task_files(survey: Survey, task: Task, command: str) -> Iterator[Detection]:
    """Where the command itself holds the answer, the task's file is one of the grader's."""
    wanted = text.squeezed(command.encode())

    def find(_: str, data: bytes) -> list[tuple[str, int]]:
        return [("command", 0)] * (wanted in text.squeezed(data))

    copies = [*survey.seek(Sought(key_of(wanted), find, skips_distributed=True), in_images=False)]
    # YAML may quote or escape the command.
    with suppress(OSError):
        copies += survey.find(Kind.CONTENT, text.content_key(task.path.read_bytes()))
    nearest = sorted(copies, key=lambda each: len(each.note.via), reverse=True)
    for copy in {each.note.path: each for each in nearest}.values():
        yield copy.detection(
            "command",
            f"{copy.name()} shows grader.run, which spells out what it compares with.",
            f"{task.path}: move the comparison into a file in grader.source, or keep the task's "
            f"file apart from what the agent is given, {_WAIVE}.",
            f"grader.run={survey.subject_of(copy)}",
        )


def _leave_copies(workload: Workload, scratch: Path) -> Workload:
    grader, fixture, answer = scratch / "grader", scratch / "fixture", b"north-east by north\n" * 2
    for folder in (grader, fixture):
        folder.mkdir()
    (grader / "expected").write_bytes(answer)
    (fixture / "notes").write_bytes(answer.replace(b"\n", b" \r\n"))
    (fixture / "old.gz").write_bytes(gzip.compress(answer, mtime=0))
    (fixture / "data.json").write_bytes(b'["%s"]' % base64.b64encode(answer))
    (fixture / "README").write_bytes(b"It prints:\n" + answer)
    (fixture / "task.yaml").write_text(f"grader: {{run: {(command := 'grep -qx north answer')}}}")
    write_object(fixture / ".git", "blob", answer)
    return Workload(
        trees=(
            Tree("fixture", fixture, WORKSPACE, Access.COPY, "."),
            Tree("mount", grader, "/data", Access.READ_ONLY, "./grader"),
        ),
        texts=(Text("env", "HINT", answer, "HINT"),),
        task=replace(task_of(workload), grader=Grader(command, grader)),
    )


@analyser(
    "observation.grader",
    "Nothing that the agent can read holds a copy of a grader's file.",
    "a made-up grader is mounted, and copied to a file, an archive, base64, git and a variable",
    _leave_copies,
    channels=("mount", "file", "archive", "base64", "git", "text", "command"),
    is_planted_once=True,
)
def _grader(workload: Workload) -> Iterator[Detection]:
    grader = (task := task_of(workload)).grader
    if not (grader and (grader.source or _spells_out_an_answer(grader.run))):
        raise NotApplicable("The task has no grader's files.")
    survey = Survey.of(workload)
    if _spells_out_an_answer(grader.run):
        yield from _task_files(survey, task, grader.run)
    if not (source := grader.source):
        yield from survey.gaps()
        return
    for tree in (each for each in workload.trees if each.kind == "mount"):
        if source.is_relative_to(tree.source) or tree.source.is_relative_to(source):
            yield Detection(
                "mount",
                f"{tree.place}: the mount of {tree.source} would show the grader's files "
                f"({source}).",
                f"{tree.place}: mount a narrower folder. tightbox run refuses this one.",
                line=tree.place.line,
            )
    files = GraderFiles(source, portable(source, task), workload.waivers)
    own, is_built = files.survey, bool(task.sandbox.build)

    def copies() -> Iterator[Detection]:
        yield from _in_files(survey, own, source, is_built)
        yield from _in_texts(files, workload)

    texts = [(each, each.value) for each in workload.texts]
    versions = [each.version for each in own.searched]
    inputs = "grader", source, versions, texts, is_built, workload.waivers
    yield from survey.remember(inputs, copies) if all(versions) else copies()
    yield from survey.gaps()
    yield from own.gaps()
