"""A caller says what to run with `BatchTrial`s, and learns of a mistake by a `BatchError`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tightbox.api import options
from tightbox.api.options import PathText, Program

MAX_TRIALS = 1_000_000
_MAX_SHOWN = 20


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


def raise_problems(problems: Sequence[str]) -> None:
    """Raises one `BatchError` that lists them, if there are any."""
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - _MAX_SHOWN} more."] * (len(problems) > _MAX_SHOWN)
        raise BatchError("\n".join([*problems[:_MAX_SHOWN], *more]))
