"""A whole batch is checked, and each of its tasks is loaded once, before anything runs."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path

from tightbox.api.options import PathText, bytes_of, gated, program_of
from tightbox.batches.layout import MAX_NAME, folder_name
from tightbox.batches.spec import MAX_TRIALS, BatchError, BatchTrial, checked, raise_problems
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.keys import KeyPaths
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.errors import TaskError, quoted
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.baseline.git_copy import digest_with, repositories_of, without
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.private_paths import check_privacy, hidden_from_agent, own_folders
from tightbox.sandboxes.snapshots import find_snapshot
from tightbox.sandboxes.trial.agent import Options
from tightbox.sandboxes.trial.gate import Gate, Inputs, command_text
from tightbox.system.trees import content_digest
from tightbox.system.versions import listed_version, tree_version

ID_LABEL = "batch_trial"

_INPUT_ERRORS = (TaskError, SandboxError, EvidenceError, TypeError, ValueError, OSError)


class InputFolders:
    """The digests of the folders that a task copies: its fixture, its grader and any build folder.

    Trials that saw different ones must not share a batch. Its methods block.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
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
            except (OSError, SandboxError):
                is_same = False
            if not is_same:
                raise BatchError(
                    f"{folder} has changed while the batch ran. Undo that to resume, or choose a "
                    "new folder."
                )

    def _digest_of(self, folder: Path) -> str:
        found, repositories = tree_version(folder, self._left_out), {}
        if folder == self._task.sandbox.workspace:
            repositories = repositories_of(self._task, found.git_markers, self._left_out)
        version = digest_with(found.without(repositories), repositories)
        if (seen := self._seen.get(folder)) and seen[0] == version:
            return seen[1]
        found, listing = listed_version(folder, self._left_out)
        version = digest_with(found.without(repositories), repositories)
        files = without(listing, repositories)
        digest = digest_with(content_digest(folder, files, stat.S_IXUSR), repositories)
        self._seen[folder] = version, digest
        return digest


@dataclass(frozen=True, slots=True)
class Requirements:
    """What every trial of a batch is held to."""

    policy: PathText | Ceiling | None = None
    certificate: PathText | None = None
    key: KeyPaths | None = None
    require: str | Collection[str] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class LoadedTask:
    """A task with one workspace, which many trials may share."""

    task: Task
    gate: Gate | None
    inputs: InputFolders
    digest: str


@dataclass(frozen=True, slots=True)
class TrialRequest:
    """What one trial runs in its task's sandbox."""

    id: str
    command: str | tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    input: bytes = field(repr=False)
    labels: Mapping[str, str]
    seed: int | None
    snapshot: str | None

    @property
    def inputs(self) -> Inputs:
        return Inputs(command_text(self.command), self.env, self.input)

    @property
    def digest(self) -> str:
        tables = sorted(self.env.items()), sorted(self.labels.items())
        return _digest(self.command, tables, self.input, self.seed, self.snapshot)


@dataclass(frozen=True, slots=True)
class PlannedTrial:
    loaded: LoadedTask
    request: TrialRequest
    place: str
    """Where it was written, for errors."""


def plan(trials: Iterable[BatchTrial], requirements: Requirements, out: Path) -> list[PlannedTrial]:
    """Raises `BatchError` with every problem that was found."""
    try:
        ceiling = ceiling_in_force(requirements.policy)
    except TaskError as error:
        raise_problems(str(error).splitlines())
    certificate, key, require = requirements.certificate, requirements.key, requirements.require
    load = cache(load_task)

    @cache
    def load_once(path: str, workspace: str | None) -> LoadedTask | str:
        try:
            task, gate = gated(load(path), workspace, ceiling, certificate, key, require)
            _check_hidden(out, task)
            inputs = InputFolders(task)
            is_certified = gate is not None and gate.certificate_digest is not None
            held_to = task.ceiling and task.ceiling.digest, is_certified
            return LoadedTask(task, gate, inputs, _digest(task.digest, inputs.digests, *held_to))
        except _INPUT_ERRORS as error:
            return str(error)

    planned: dict[str, PlannedTrial] = {}
    # By cause: one broken task is one problem, however many lines name it.
    problems: dict[str, str] = {}
    for position, each in enumerate(islice(trials, MAX_TRIALS + 1), 1):
        if not isinstance(each, BatchTrial):
            raise TypeError(f"Trial {position} is a {type(each).__name__}. Give a BatchTrial.")
        place = each.place or f"trial {position}"
        try:
            trial = checked(each)
            request = _request_of(trial, position)
            if first := planned.get(request.id):
                raise ValueError(
                    f"The id {quoted(request.id)} is taken by {first.place}. Change one."
                )
            workspace = None if trial.workspace is None else str(trial.workspace)
            if isinstance(loaded := load_once(str(trial.task), workspace), str):
                raise ValueError(loaded)
            _check_secrets(request, loaded.task)
            if loaded.gate:
                loaded.gate.admit_inputs(request.inputs)
            planned[request.id] = PlannedTrial(loaded, request, place)
        except _INPUT_ERRORS as error:
            problems.setdefault(str(error), place)
    raise_problems(
        [text if text.startswith(f"{at}:") else f"{at}: {text}" for text, at in problems.items()]
    )
    if not 0 < len(planned) <= MAX_TRIALS:
        raise_problems([f"A batch has from 1 to {MAX_TRIALS:,} trials."])
    return list(planned.values())


def _request_of(trial: BatchTrial, position: int) -> TrialRequest:
    id = str(position if trial.id is None else trial.id)
    if not (id.strip() and id.isprintable()) or len(folder_name(id)) > MAX_NAME:
        raise ValueError(f"The id {quoted(id)} is blank, too long or not printable. Change it.")
    labels = {name: str(value) for name, value in trial.labels.items()} | {ID_LABEL: id}
    Options(labels=labels)  # It checks them.
    snapshot = trial.snapshot and find_snapshot(trial.snapshot).id
    command, input = program_of(trial.command or ()), bytes_of(trial.input, "input")
    return TrialRequest(id, command, trial.env, input, labels, trial.seed, snapshot)


def _check_secrets(request: TrialRequest, task: Task) -> None:
    for variable in filter(None, (spec.real_from_env for spec in task.credentials)):
        if real := os.fsencode(os.environ.get(variable, "").strip()):
            command = [request.command] if isinstance(request.command, str) else request.command
            texts = (*command, *request.env.values(), *request.labels.values(), request.input)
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


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
