"""Finds the tasks that some paths name or hold.

A file that is named is a task. In a folder, so is every file that loads as one, or that looks meant
to, so a broken task is reported. What else is passed over is listed, with the reason.
"""

import difflib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.document import MAX_FILE_BYTES, load_file
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.taskfile.nodes import Entry, Node
from tightbox.netpolicy.text import decode

_MAX_FOLDERS = 200_000
_YAML, _JSON = (".yaml", ".yml"), ".json"
_TOOLS_FOLDERS = frozenset((".git", ".hg", ".svn", "node_modules", "__pycache__", "site-packages"))
_SECTIONS = sorted(keys.TASK.keys() - {"version", "name"})
_OTHER_KINDS = {
    "services": "a Compose file",
    "include": "another tool's file",
    "$schema": "a schema",
    "openapi": "a schema",
    "apiVersion": "another tool's file",
    "jobs": "another tool's file",
}
_NAMED_A_TASK = re.compile(r"(.*[._-])?task", re.I)
_NAMED_A_CEILING = re.compile(r"(.*[._-])?ceilings?([._-].*)?|polic(y|ies)", re.I)
_TOP_KEY = re.compile(r"""^["']?([\w$-]+)["']?[ \t]*:[ \t]*["']?([\w.]*)""", re.M)
_FOLDER_KEY = re.compile(r"""\b(?:workspace|source|rootfs|build):[ \t]*["']?([^\s"',{}#\0]+)""")


@dataclass(frozen=True, slots=True)
class Found:
    path: Path
    """As the caller would spell it."""
    task: Task | TaskError


@dataclass(slots=True)
class Discovery:
    tasks: list[Found] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    """Files that might be taken for tasks, and what each is instead."""


def find_tasks(paths: Sequence[Path], ceilings: Collection[Path] = ()) -> Discovery:
    """Each task once, in the order of `paths` and then by name. `ceilings` are in force."""
    search = _Search({os.path.realpath(each) for each in ceilings})
    named, candidates = set(paths), list[Found]()
    for path in paths:
        candidates += search.folder(path) if os.path.isdir(path) else search.file(path, named=True)
    owners = _owners(candidates)
    unique: dict[object, Found] = {}
    for each in candidates:
        if each.path not in named and (owner := _owner_of(each, owners)):
            search.skipped[each.path] = f"a file of the task {owner.path}"
        else:
            # A link in another folder reads the file's relative paths from there.
            unique.setdefault((os.path.realpath(each.path), *_inputs(each)), each)
    return Discovery(list(unique.values()), search.skipped)


class _Search:
    def __init__(self, ceilings: set[str]) -> None:
        self.skipped: dict[Path, str] = {}
        self._ceilings = ceilings
        self._entered: set[str] = set()

    def folder(self, top: Path) -> Iterator[Found]:
        """It follows links, and enters no folder that a task above it gives to its sandbox."""
        pending, given = [top], dict[Path, Path]()
        while pending:
            real = os.path.realpath(folder := pending.pop())
            if real in self._entered:
                continue
            if owner := given.get(Path(real)):
                self.skipped |= dict.fromkeys(_look_alikes(folder), f"a file of the task {owner}")
                continue
            self._entered.add(real)
            if len(self._entered) > _MAX_FOLDERS:
                yield _broken(top, f"It holds over {_MAX_FOLDERS:,} folders. Name narrower ones.")
                return
            try:
                # With the dot, so that a folder which can be listed but not entered fails too.
                inside = [folder / name for name in sorted(os.listdir(f"{folder}/."))]
            except OSError as error:
                yield _broken(folder, f"It cannot be searched for tasks: {error.strerror}.")
                continue
            for path in inside:
                if path.suffix.lower() in (*_YAML, _JSON) and not os.path.isdir(path):
                    for found in self.file(path, named=False):
                        given |= {
                            each: path for each in _inputs(found) if each.is_relative_to(real)
                        }
                        yield found
                elif os.path.islink(path) and not os.path.exists(path):
                    self.skipped[path] = "a link that cannot be followed"
            pending += filter(_may_hold_tasks, reversed(inside))

    def file(self, path: Path, *, named: bool) -> Iterator[Found]:
        if os.path.realpath(path) in self._ceilings:
            self.skipped[path] = "the ceiling in force"
        elif named:
            yield _load(path)
        elif path.name.startswith(("._", ".#")):
            return  # What macOS and Emacs leave beside a file.
        elif path.suffix.lower() == _JSON:
            if _is_a_task_in_json(path):
                yield _load(path)
        elif os.path.exists(path) and not os.path.isfile(path):
            yield _broken(path, "It is not a regular file.")
        elif kind := _other_kind(found := _load(path)):
            self.skipped[path] = kind
        else:
            yield found


def _may_hold_tasks(path: Path) -> bool:
    is_tools = path.name in _TOOLS_FOLDERS or os.path.exists(path / "pyvenv.cfg")
    return os.path.isdir(path) and not is_tools


def _look_alikes(folder: Path) -> Iterator[Path]:
    """The files in a task's folder that would be tasks anywhere else."""
    for parent, folders, names in folder.walk():
        folders[:] = sorted(set(folders) - _TOOLS_FOLDERS)
        for path in (parent / name for name in sorted(names) if name.lower().endswith(_YAML)):
            if ("version", "1") in _TOP_KEY.findall(_text(path)):
                yield path


def _load(path: Path) -> Found:
    try:
        return Found(path, load_task(path))
    except TaskError as error:
        return Found(path, error)


def _broken(path: Path, cause: str) -> Found:
    return Found(path, TaskError(path, [Problem(None, cause)]))


def _is_a_task_in_json(path: Path) -> bool:
    """Most such files are data, so only one with a task's version and sections counts."""
    if not re.search(r'"version"\s*:\s*"?1"?\s*[,}"]', text := _text(path)):
        return not text and bool(_NAMED_A_TASK.fullmatch(path.stem))
    if (top := _top_keys(path)) is None:
        return bool(re.search(r'"(sandbox|network)"\s*:\s*\{', text))
    return top.get("version") == "1" and not top.keys().isdisjoint(_SECTIONS)


def _other_kind(found: Found) -> str | None:
    """What a YAML file is, if it is plainly no task."""
    path, is_sound = found.path, isinstance(found.task, Task)
    if _NAMED_A_TASK.fullmatch(path.stem):
        return None
    is_named_a_ceiling = any(map(_NAMED_A_CEILING.fullmatch, (path.stem, path.parent.name)))
    if is_sound and not is_named_a_ceiling and path.stem != "alarms":
        return None
    parsed = _top_keys(path)
    top = dict(_TOP_KEY.findall(_text(path))) if parsed is None else parsed
    has_our_version = top.get("version") == "1"
    if path.stem == "alarms" and {key.partition(".")[0] for key in top} == {*keys.ALARMS_FILE}:
        return "a file of alarm sinks"
    # Many a ceiling is also a valid task, and many a broken task a valid ceiling.
    if is_named_a_ceiling or top.keys() & (_key_paths(keys.CEILING) - _key_paths(keys.TASK)):
        with suppress(TaskError):
            load_ceiling(path)
            return "a ceiling"
    if has_our_version or "sandbox" in top:
        return None
    if kind := next((kind for key, kind in _OTHER_KINDS.items() if key in top), None):
        return kind
    near = (difflib.get_close_matches(key, _SECTIONS, 1, 0.85) for key in top if "." not in key)
    if parsed is None or any(near):
        return None
    return "another tool's file"


def _key_paths(table: keys.Table) -> set[str]:
    sections = {name: key.form for name, key in table.items() if isinstance(key.form, dict)}
    return {*table, *(f"{name}.{each}" for name, form in sections.items() for each in form)}


def _top_keys(path: Path) -> dict[str, object] | None:
    """With their values, and the keys beneath them as `sandbox.user`. None if it does not parse."""

    def entries(node: Node) -> dict[str, Node]:
        return {each.key: each.node for each in node.value if isinstance(each, Entry)}

    def read(root: Node) -> dict[str, object]:
        top = entries(root)
        inner: dict[str, object] = {
            f"{key}.{name}": "" for key, node in top.items() for name in entries(node)
        }
        return inner | {key: node.value for key, node in top.items()}

    try:
        return load_file(path, read)
    except TaskError:
        return None


def _text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return decode(file.read(MAX_FILE_BYTES), errors="replace")
    return ""


def _inputs(found: Found) -> list[Path]:
    """The files and folders that it names. For a broken task, those that it seems to."""
    if isinstance(task := found.task, TaskError):
        named = _FOLDER_KEY.findall(_text(found.path))
        return [Path(os.path.realpath(found.path.parent / each)) for each in named]
    sandbox, grader = task.sandbox, task.grader.source if task.grader else None
    folders = (sandbox.workspace, sandbox.rootfs, sandbox.image_path, sandbox.build, grader)
    return [*filter(None, folders), *(each.source for each in sandbox.mounts), *task.mock_files]


def _place(found: Found) -> Path:
    return Path(os.path.realpath(found.path.parent), found.path.name)


def _owners(candidates: Sequence[Found]) -> dict[Path, Found]:
    """By what each gives to its sandbox. A folder that holds the task itself hides no other."""
    claims = [
        (given, each)
        for each in candidates
        for given in _inputs(each)
        if not _place(each).is_relative_to(given)
    ]
    # Nor does a file that is itself part of a fixture.
    everyone = dict(claims)
    return {given: each for given, each in claims if not _owner_of(each, everyone)}


def _owner_of(found: Found, owners: dict[Path, Found]) -> Found | None:
    place = _place(found)
    return next((owners[each] for each in (place, *place.parents) if each in owners), None)
