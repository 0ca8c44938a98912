"""A batch's trials are read here from a JSON Lines list."""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tightbox.batches.spec import BatchError, BatchTrial, checked, raise_problems
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.taskfile.nodes import suggestion
from tightbox.netpolicy.text import UNDECODABLE, decode

_MAX_LIST = 1024 * 1024 * 1024
_EXAMPLE = '{"task": "task.yaml", "command": ["./agent"]}'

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
    raise_problems(
        problems or [f"{path}: It lists no trial. Add a line like {_EXAMPLE}."] * (not trials)
    )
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
        # Lists that were joined with cat have a byte request mark at each seam.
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
