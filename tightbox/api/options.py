"""Takes the API's arguments, in `SandboxBase` for the constructor and in a function for each kind.

A mistake is named here, and not later in a sandbox.
"""

import math
import operator
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

from tightbox.api.runtime import OnAsk
from tightbox.evidence.keys import KeyPaths
from tightbox.evidence.log import Event
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.task import Task, asking_about_hosts
from tightbox.netpolicy.taskfile.ceiling import PathText as PathText
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.netpolicy.taskfile.load import with_replay
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.snapshots import Snapshot, find_snapshot
from tightbox.sandboxes.trial.agent import Options, Trial
from tightbox.sandboxes.trial.gate import Gate
from tightbox.sandboxes.trial.lifecycle import State

type Program = str | Sequence[str | os.PathLike[str]]


def program_of(command: Program) -> str | tuple[str, ...]:
    if isinstance(command, str):
        return text_of(command, "The command")
    if isinstance(command, bytes) or not isinstance(command, Sequence):
        raise TypeError("A command is a list of arguments, or text for the shell.")
    argv = tuple(text_of(argument, "An argument") for argument in command)
    if not argv or not argv[0]:
        raise ValueError("The command is empty.")
    return argv


def text_of(value: PathText, what: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise TypeError(f"{what} must be text, not {type(value).__name__}.")
    if b"\0" in os.fsencode(text):
        raise ValueError(f"{what} holds a zero byte.")
    return text


def bytes_of(data: str | bytes, what: str) -> bytes:
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise TypeError(f"{what} must be text or bytes, not {type(data).__name__}.")
    return data.encode() if isinstance(data, str) else bytes(data)


def variables_of(env: Mapping[str, str] | None) -> dict[str, str]:
    check_mapping(env, "env")
    for name in env or {}:
        if not text_of(name, "A variable's name") or "=" in name:
            raise ValueError("A variable's name is empty, or holds =.")
    return {name: text_of(value, f"The variable {name}") for name, value in (env or {}).items()}


def user_of(user: str | int | None) -> str | None:
    if user is None or isinstance(user, str):
        return user and text_of(user, "The user")
    return str(_whole_number(user, "user", "a name, or a number from 0", 2**32 - 2))


def size_of(max_bytes: int) -> int:
    return _whole_number(max_bytes, "max_bytes", "a whole number of bytes, from 0")


def mode_of(mode: int | None) -> int | None:
    wanted = "a number from 0 to 0o7777, such as 0o755"
    return None if mode is None else _whole_number(mode, "mode", wanted, 0o7777)


def seconds_of(timeout: float | None) -> float | None:
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and timeout > 0):
        raise ValueError(f"timeout is {timeout!r}. Give seconds above 0, or None.")
    return None if timeout == math.inf else timeout


def check_mapping(value: object, what: str) -> None:
    if value and not isinstance(value, Mapping):
        raise TypeError(f"{what} must map names to values, and is a {type(value).__name__}.")


def check_callback(value: object, what: str) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{what} must be a function, not {type(value).__name__}.")


def _whole_number(value: object, what: str, wanted: str, maximum: float = math.inf) -> int:
    problem = f"{what} is {value!r}. Give {wanted}."
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(problem)
    if not 0 <= (number := operator.index(value)) <= maximum:
        raise ValueError(problem)
    return number


def gated(
    task: PathText | Task,
    workspace: PathText | None,
    policy: PathText | Ceiling | None,
    certificate: PathText | None,
    key: KeyPaths | None,
    require: str | Collection[str] | None,
    ask: bool = False,
    replay: PathText | None = None,
) -> tuple[Task, Gate | None]:
    """The task as these options make it, and what holds it to a ceiling or a certificate."""
    if certificate is None and (key is not None or require is not None):
        raise ValueError("A key and required properties are for a certificate. Give one too.")
    task = load_under(task, policy, workspace)
    if replay is not None:
        task = with_replay(task, Path(replay))
    if ask and (task.ceiling or certificate is not None):
        bound = task.ceiling.describe() if task.ceiling else "the certificate"
        raise ValueError(
            f"Asking about unlisted hosts could open more than {bound} allows. Leave one of them "
            "out."
        )
    task = asking_about_hosts(task) if ask else task
    if task.ceiling is None and certificate is None and not task.production.paths:
        return task, None
    # Imported here so that other trials do not load the audit, which needs heavy libraries.
    from tightbox.audits.admission import Admission

    return task, Admission(task, certificate, key, require)


class SandboxBase:
    """The constructor and the attributes that `Sandbox` and `AsyncSandbox` share."""

    def __init__(
        self,
        task: PathText | Task,
        *,
        snapshot: Snapshot | str | None = None,
        workspace: PathText | None = None,
        out: PathText | None = None,
        labels: Mapping[str, object] | None = None,
        seed: int | None = None,
        record_output: bool = False,
        on_alarm: Callable[[Event], object] | None = None,
        policy: PathText | Ceiling | None = None,
        certificate: PathText | None = None,
        key: KeyPaths | None = None,
        require: str | Collection[str] | None = None,
        ask: bool = False,
        on_ask: OnAsk | None = None,
        record: PathText | None = None,
        replay: PathText | None = None,
    ) -> None:
        """Reads the task. Nothing runs until the sandbox is opened."""
        if snapshot is not None and workspace is not None:
            raise ValueError("A snapshot brings its own workspace. Give one or the other.")
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, SupportsIndex)):
            raise TypeError(f"seed is {seed!r}. Give a whole number.")
        check_mapping(labels, "labels")
        check_callback(on_alarm, "on_alarm")
        check_callback(on_ask, "on_ask")
        self.task, gate = gated(task, workspace, policy, certificate, key, require, ask, replay)
        self._out = None if out is None else Path(out).absolute()
        self._options = Options(
            snapshot=None if snapshot is None else find_snapshot(snapshot),
            labels={str(name): str(value) for name, value in (labels or {}).items()},
            seed=None if seed is None else int(seed),
            record_output=record_output,
            gate=gate,
            record=None if record is None else Path(record).absolute(),
        )
        self._on_alarm = on_alarm
        self._on_ask = on_ask
        self._opened: Trial | None = None

    @property
    def id(self) -> str:
        """The trial's id."""
        return self._trial.id

    @property
    def folder(self) -> Path:
        """Where the evidence is."""
        return self._trial.folder

    @property
    def summary(self) -> dict[str, Any]:
        """What `trial.json` holds, once the sandbox is closed."""
        if self._trial.state is not State.SEALED:
            raise SandboxError("The summary and the score exist once the sandbox is closed.")
        return self._trial.summary

    @property
    def score(self) -> float | None:
        """Once the sandbox is closed. None if there is no grader, or it gave none."""
        score: float | None = self.summary["score"]
        return score

    @property
    def _trial(self) -> Trial:
        if self._opened is None:
            raise SandboxError("The sandbox is not open. Use it in a with block, or call open().")
        return self._opened
