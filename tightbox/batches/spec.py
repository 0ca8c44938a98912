"""What a caller asks of one trial of a batch.

Why a batch does not start, or cannot go on.

What a batch's folder holds.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from tightbox.api import options
from tightbox.api.options import PathText, Program
from tightbox.evidence.folders import LOG_NAME, SUMMARY_NAME

MAX_TRIALS = 1_000_000

_MAX_SHOWN = 20

FORMAT_VERSION = 1

MANIFEST_NAME = "batch.json"
RESULTS_NAME = "results.jsonl"
TRIALS_NAME = "trials"
KEYS_NAME = "keys"
# In an attempt's folder, beside its evidence.
NODE_NAME = "node.json"
OUTPUT_NAMES = ("stdout.txt", "stderr.txt")

MAX_NAME = 200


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


def refuse(problems: Sequence[str]) -> None:
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - _MAX_SHOWN} more."] * (len(problems) > _MAX_SHOWN)
        raise BatchError("\n".join([*problems[:_MAX_SHOWN], *more]))


def folder_name(id: str) -> str:
    name = quote(id, safe="")
    # A folder that holds a log's name would be taken for a trial.
    is_special = name.startswith(".") or name in (LOG_NAME, SUMMARY_NAME)
    return name.replace(".", "%2E") if is_special else name


def attempts_of(batch: Path, id: str) -> list[Path]:
    """Oldest first."""
    found = (batch / TRIALS_NAME / folder_name(id)).glob("*")
    return sorted((each for each in found if each.name.isdecimal()), key=lambda at: int(at.name))


def next_attempt(batch: Path, id: str) -> Path:
    """It does not exist yet."""
    number = max((int(each.name) for each in attempts_of(batch, id)), default=0) + 1
    return batch / TRIALS_NAME / folder_name(id) / str(number)
