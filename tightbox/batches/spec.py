"""A caller says what to run with `BatchTrial`s, or with a JSON Lines list that is read here."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tightbox.api import options
from tightbox.api.options import PathText, Program
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.taskfile.nodes import suggestion
from tightbox.netpolicy.text import UNDECODABLE, decode

MAX_TRIALS = 1_000_000
_MAX_SHOWN = 20

_MAX_LIST = 1024 * 1024 * 1024
_EXAMPLE = '{"task": "task.yaml", "command": ["./agent"]}'


@dataclass(frozen=True, slots=True)
class BatchTrial:
    """A line of a list. The command is a list of arguments, or text for the shell."""

    task: PathText | None = None
    command: Program | None = None
    id: str | int | None = None
    """By default its position, from 1."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    input: str | bytes = field(default=b"", repr=False)
    labels: Mapping[str, object] = field(default_factory=dict)
    seed: int | None = None
    workspace: PathText | None = None
    snapshot: str | None = None
    place: str = field(default="", compare=False, repr=False)
    """Where it was written, for errors."""


_KEYS = [each.name for each in fields(BatchTrial) if each.name != "place"]


def checked(trial: BatchTrial) -> BatchTrial:
    """With each value in one spelling. Raises `TypeError` or `ValueError`."""
    if trial.task is None:
        raise ValueError('There is no task. Add "task", or give a default with --task.')
    if trial.command is None:
        raise ValueError('There is no command. Add "command", or give a default after --.')
    if trial.snapshot is not None and trial.workspace is not None:
        raise ValueError("A snapshot brings its own workspace. Give one or the other.")
    if isinstance(trial.id, bool) or not isinstance(trial.id, str | int | None):
        raise TypeError('The id must be text or a whole number, like "case-1".')
    if isinstance(trial.seed, bool) or not isinstance(trial.seed, int | None):
        raise TypeError("The seed must be a whole number without quotes, like 7.")
    if not (command := options.program_of(trial.command)) or not str(command).strip():
        raise ValueError("The command is empty.")
    options.check_mapping(trial.labels, "labels")
    return replace(
        trial,
        task=_name(trial.task, "task"),
        command=command,
        id=None if trial.id is None else str(trial.id),
        env=options.variables_of(trial.env),
        input=options.bytes_of(trial.input, "input"),
        labels={str(name): str(value) for name, value in (trial.labels or {}).items()},
        workspace=None if trial.workspace is None else _name(trial.workspace, "workspace"),
        snapshot=None if trial.snapshot is None else _name(trial.snapshot, "snapshot"),
    )


def repeated(trials: Iterable[BatchTrial], times: int) -> Iterator[BatchTrial]:
    """Copy N of the trial `a` is `a.N`, and its seed, if it has one, is N - 1 higher."""
    for trial in trials:
        for copy in range(times):
            id = str(copy + 1) if trial.id is None else f"{trial.id}.{copy + 1}"
            yield replace(trial, id=id, seed=None if trial.seed is None else trial.seed + copy)


def _name(value: PathText, what: str) -> str:
    if not (text := options.text_of(value, f"The {what}")).strip():
        raise ValueError(f"The {what} is blank. Give it a value, or remove it.")
    return os.path.expanduser(text)


class BatchError(Exception):
    """Each line of the text gives a place, a cause and the way out."""


class NodeLost(Exception):
    """An attempt's node went away. The trial is not to blame."""


def raise_problems(problems: Sequence[str]) -> None:
    """Raises one `BatchError` that lists them, if there are any."""
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - _MAX_SHOWN} more."] * (len(problems) > _MAX_SHOWN)
        raise BatchError("\n".join([*problems[:_MAX_SHOWN], *more]))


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
    raise_problems(problems)
    if not trials:
        raise BatchError(f"{path}: It lists no trial. Add a line like {_EXAMPLE}.")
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
