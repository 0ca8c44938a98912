"""Check a whole batch, and load each of its tasks once, before anything runs.

Read a JSON Lines list of trials.

The folders that a task copies. Trials that saw different ones must not share a batch.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from tightbox.api.options import PathText, bytes_of, gated, program_of
from tightbox.batches.spec import (
    MAX_NAME,
    MAX_TRIALS,
    BatchError,
    BatchTrial,
    checked,
    folder_name,
    refuse,
)
from tightbox.evidence.errors import EvidenceError
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.errors import TaskError, quoted
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.taskfile.nodes import suggestion
from tightbox.netpolicy.text import UNDECODABLE, decode
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.private_paths import check_privacy, hidden_from_agent, own_folders
from tightbox.sandboxes.snapshots import find_snapshot
from tightbox.sandboxes.trial.agent import Gate, Options
from tightbox.system.trees import content_digest, list_files, version_of

ID_LABEL = "batch_trial"

_MISTAKES = (TaskError, SandboxError, EvidenceError, TypeError, ValueError, OSError)

_MAX_LIST = 1024 * 1024 * 1024
_EXAMPLE = '{"task": "task.yaml", "command": ["./agent"]}'


class Contents:
    """Of the fixture, the grader and any build folder. Its methods block."""

    def __init__(self, task: Task) -> None:
        self._left_out = list(hidden_from_agent(task, None).values())
        self._seen: dict[Path, tuple[str, str]] = {}
        """The version of each folder, and the digest of its content."""
        self._folders = [task.sandbox.workspace, task.grader.source if task.grader else None]
        self._folders += filter(None, [task.sandbox.build])
        self.digests = [folder and self._digest_of(folder) for folder in self._folders]

    def check(self) -> None:
        """Raises `BatchError` if one has changed. Call it once they have been copied."""
        for folder, digest in zip(self._folders, self.digests, strict=True):
            try:
                is_same = folder is None or self._digest_of(folder) == digest
            except OSError:
                is_same = False
            if not is_same:
                raise BatchError(
                    f"{folder} has changed while the batch ran. Undo that to resume, or choose a "
                    "new folder."
                )

    def _digest_of(self, folder: Path) -> str:
        listing = list_files(folder, self._left_out)
        version = version_of(folder, None, listing)
        if (seen := self._seen.get(folder)) and seen[0] == version:
            return seen[1]
        digest = content_digest(folder, listing, stat.S_IXUSR)
        self._seen[folder] = version, digest
        return digest


@dataclass(frozen=True, slots=True)
class Terms:
    """What every trial of a batch is held to."""

    policy: PathText | Ceiling | None = None
    certificate: PathText | None = None
    key: PathText | None = None
    require: str | Collection[str] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Setting:
    """A task with one workspace, which many trials may share."""

    task: Task
    gate: Gate | None
    contents: Contents
    digest: str


@dataclass(frozen=True, slots=True)
class Order:
    """What one trial does in its setting."""

    id: str
    command: str | tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    input: bytes = field(repr=False)
    labels: Mapping[str, str]
    seed: int | None
    snapshot: str | None

    @property
    def digest(self) -> str:
        tables = sorted(self.env.items()), sorted(self.labels.items())
        return _digest(self.command, tables, self.input, self.seed, self.snapshot)


@dataclass(frozen=True, slots=True)
class Planned:
    setting: Setting
    order: Order
    place: str


def plan(trials: Iterable[BatchTrial], terms: Terms, out: Path) -> list[Planned]:
    """Raises `BatchError` with every problem that was found."""
    try:
        given = terms.policy
        ceiling = given if isinstance(given, Ceiling | None) else load_ceiling(given)
    except TaskError as error:
        refuse(str(error).splitlines())
    load = cache(load_task)

    @cache
    def setting_of(path: str, workspace: str | None) -> Setting | str:
        try:
            task, gate = gated(
                load(path), workspace, ceiling, terms.certificate, terms.key, terms.require
            )
            _check_hidden(out, task)
            contents = Contents(task)
            return Setting(task, gate, contents, _digest_of_setting(task, gate, contents))
        except _MISTAKES as error:
            return str(error)

    planned: dict[str, Planned] = {}
    # By cause: one broken task is one problem, however many lines name it.
    problems: dict[str, str] = {}
    for position, each in enumerate(islice(trials, MAX_TRIALS + 1), 1):
        if not isinstance(each, BatchTrial):
            raise TypeError(f"Trial {position} is a {type(each).__name__}. Give a BatchTrial.")
        place = each.place or f"trial {position}"
        try:
            trial = checked(each)
            order = _order_of(trial, position)
            if first := planned.get(order.id):
                raise ValueError(
                    f"The id {quoted(order.id)} is taken by {first.place}. Change one."
                )
            workspace = None if trial.workspace is None else str(trial.workspace)
            if isinstance(setting := setting_of(str(trial.task), workspace), str):
                raise ValueError(setting)
            _check_secrets(order, setting.task)
            planned[order.id] = Planned(setting, order, place)
        except _MISTAKES as error:
            problems.setdefault(str(error), place)
    refuse(
        [text if text.startswith(f"{at}:") else f"{at}: {text}" for text, at in problems.items()]
    )
    if not 0 < len(planned) <= MAX_TRIALS:
        refuse([f"A batch has from 1 to {MAX_TRIALS:,} trials."])
    return list(planned.values())


def _order_of(trial: BatchTrial, position: int) -> Order:
    id = str(position if trial.id is None else trial.id)
    if not (id.strip() and id.isprintable()) or len(folder_name(id)) > MAX_NAME:
        raise ValueError(f"The id {quoted(id)} is blank, too long or not printable. Change it.")
    labels = {name: str(value) for name, value in trial.labels.items()} | {ID_LABEL: id}
    Options(labels=labels)
    snapshot = trial.snapshot and find_snapshot(trial.snapshot).id
    command, input = program_of(trial.command or ()), bytes_of(trial.input, "input")
    return Order(id, command, trial.env, input, labels, trial.seed, snapshot)


def _check_secrets(order: Order, task: Task) -> None:
    for variable in filter(None, (spec.real_from_env for spec in task.credentials)):
        if real := os.fsencode(os.environ.get(variable, "").strip()):
            command = [order.command] if isinstance(order.command, str) else order.command
            texts = (*command, *order.env.values(), *order.labels.values(), order.input)
            if any(real in os.fsencode(text) for text in texts):
                raise ValueError(f"This trial holds the real value of {variable}. Take it out.")


def _check_hidden(out: Path, task: Task) -> None:
    """A trial hides only its own folder, and would show an agent all the others."""
    check_privacy(task, out)
    spec, place = task.sandbox, out.resolve()
    hidden = own_folders().values()
    for source in (spec.workspace, spec.rootfs, spec.build, task.grader and task.grader.source):
        is_copied = source and place.is_relative_to(source)
        if is_copied and not any(map(place.is_relative_to, hidden)):
            raise ValueError(f"Sandboxes see {source}, and so would see {out}. Keep it elsewhere.")


def _digest_of_setting(task: Task, gate: Gate | None, contents: Contents) -> str:
    return _digest(
        task.digest,
        contents.digests,
        task.ceiling and task.ceiling.digest,
        gate is not None and gate.certificate_digest is not None,
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


_KEYS = [each.name for each in fields(BatchTrial) if each.name != "place"]


def read_list(path: Path, defaults: BatchTrial | None = None) -> list[BatchTrial]:
    """Raises with every problem that was found. Paths in the list are relative to it."""
    text = _text_of(path)
    # A list that comes through a pipe has no folder of its own.
    folder = path.parent if path.is_file() and not path.is_relative_to("/dev") else Path()
    trials: list[BatchTrial] = []
    problems = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}:{number}"
            try:
                start = replace(defaults or BatchTrial(), id=len(trials) + 1, place=place)
                trials.append(_trial_of(_object_of(line), start, folder))
            except (TypeError, ValueError) as error:
                problems.append(f"{place}: {error}")
    if problems and text.lstrip().startswith("["):
        raise BatchError(
            f"{path}:1: This is a JSON array. Put one object on each line: jq -c '.[]'"
        )
    refuse(problems or [f"{path}: It lists no trial. Add a line like {_EXAMPLE}."] * (not trials))
    return trials


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_LIST + 1)
    except OSError as error:
        raise BatchError(f"{path}: {error.strerror}. Name a list that you can read.") from None
    if len(data) > _MAX_LIST:
        raise BatchError(f"{path}: It is over {_MAX_LIST >> 30} GiB. Split it.")
    try:
        return decode(data)
    except UnicodeError:
        line = decode(data, errors="replace").partition(UNDECODABLE)[0].count("\n") + 1
    raise BatchError(f"{path}:{line}: This line is not in UTF-8. Save the list as that.")


def _object_of(line: str) -> dict[str, Any]:
    try:
        # Lists that were joined with cat have a byte order mark at each seam.
        found = json.loads(line.lstrip("\ufeff"), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(
            f"This is not JSON: {cause}. Write one whole object on each line, like {_EXAMPLE}."
        ) from None
    except RecursionError:
        raise ValueError("This is nested too deeply. Flatten it.") from None
    if not isinstance(found, dict):
        raise ValueError(f"This is not an object. Write one like {_EXAMPLE}.")
    for key in found:
        if key not in _KEYS:
            raise ValueError(f"{quoted(key)} is not a known key. {suggestion(key.lower(), _KEYS)}")
    return {key: value for key, value in found.items() if value is not None}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{quoted(key)} is repeated. Keep one.")
        found[key] = value
    return found


def _trial_of(given: dict[str, Any], defaults: BatchTrial, folder: Path) -> BatchTrial:
    if isinstance(given.get("command"), dict):
        raise TypeError('"command" must be a list of arguments, or text for the shell.')
    for key in ("env", "labels"):
        given[key] = {**getattr(defaults, key), **_texts_of(given.get(key, {}), key)}
    for key in ("id", "seed"):
        # Data frames write 7.0 in a column that has a gap.
        if isinstance(number := given.get(key), float) and number.is_integer():
            given[key] = int(number)
    if given.keys() & {"workspace", "snapshot"}:
        defaults = replace(defaults, workspace=None, snapshot=None)
    trial = checked(replace(defaults, **given))
    paths: dict[str, Any] = {
        key: str(folder / getattr(trial, key)) for key in given.keys() & {"task", "workspace"}
    }
    return replace(trial, **paths)


def _texts_of(values: object, key: str) -> dict[str, str]:
    if not isinstance(values, dict):
        raise TypeError(f'"{key}" must be an object, like {{"NAME": "value"}}.')
    for name, value in values.items():
        if not isinstance(value, str | int | float):
            raise TypeError(f"In {key}, {quoted(name)} must be text, a number, true or false.")
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
    }
