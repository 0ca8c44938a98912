"""Inspect opens and closes an eval's sandboxes through this provider, and runs its calls in them.

Commands and file calls raise the errors that Inspect expects.
"""

import asyncio
import errno
import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self, overload

from inspect_ai.log._samples import sample_active
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_state

from tightbox.api.providers import run_in_thread
from tightbox.api.runtime import DEFAULT_MAX_SANDBOXES
from tightbox.audits.certificates.certificate import UnreadableCertificate
from tightbox.audits.preflight import required_properties
from tightbox.audits.recheck import recheck
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.text import printable
from tightbox.inspect.compose import ComposeSamples
from tightbox.inspect.config import CONFIG_FILES, Settings, TightboxConfig, is_compose, settings_of
from tightbox.inspect.layout import (
    Place,
    built_task,
    own_folder,
    require_preflight,
    task_of,
)
from tightbox.inspect.rules import METADATA_KEY, chosen_policy
from tightbox.inspect.sample import SampleTrial
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.trial import job

type Config = SandboxEnvironmentConfigType | None

_MIN_CONCURRENCY, _SANDBOXES_PER_CPU = 16, 4

_POLL_SECONDS = 0.2
_ABOUT_THE_USER = ("The sandbox has no user ", "The sandbox cannot have the user ")


class Refusal(SandboxError):
    """An error that Inspect logs by its message."""

    @property
    def message(self) -> str:
        """Inspect logs this, and an error that lacks it by its `repr`."""
        return str(self)


@dataclass
class _Admitted:
    """A config whose pre-flight held, until the end of Inspect's run."""

    settings: Settings
    task: Task
    compose: ComposeSamples | None = None
    """If there is one, it gives each sample its task."""
    folder: str = ""
    trials: set[SampleTrial] = field(default_factory=set)
    """Those that Inspect has not cleaned up."""
    keeping: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def subject(self) -> tuple[object, ...]:
        """All that its pre-flight depends on."""
        task, chosen = self.task, self.settings
        ceiling = task.ceiling and task.ceiling.digest
        return task.path, task.digest, ceiling, chosen.certificate, chosen.key, chosen.require

    def keep_if_left_open(self, trial: SampleTrial) -> None:
        if trial in self.trials:
            self.keeping.add(asyncio.create_task(trial.close(keeps_files=True)))


class _Expected(dict[Config, ComposeSamples]):
    """Compose configs, between the reading of an eval's samples and its pre-flight.

    It is kept with Inspect's run: nothing is cleaned up for an eval that ends in between, and the
    next may have another file or ceiling.
    """

    @classmethod
    def of_this_run(cls) -> Self:
        return state.get(cls) if (state := sandbox_lifecycle_state()) else cls()


_admitted: dict[Config, _Admitted] = {}


@sandboxenv(name="tightbox")
class TightboxEnvironment(SandboxEnvironment):
    """The `tightbox` sandbox provider. An instance is one service of an open trial."""

    def __init__(self, place: Place, trial: SampleTrial, folder: str = "") -> None:
        """`folder` is the working folder, where that is not the place's own."""
        super().__init__()
        self.place = place
        self.trial = trial
        self._folder = folder

    @classmethod
    def config_files(cls) -> list[str]:
        return list(CONFIG_FILES)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> TightboxConfig:
        return TightboxConfig.model_validate(config)

    @classmethod
    def default_concurrency(cls) -> int:
        wanted = _SANDBOXES_PER_CPU * len(os.sched_getaffinity(0))
        return min(max(wanted, _MIN_CONCURRENCY), DEFAULT_MAX_SANDBOXES)

    @classmethod
    async def task_init_environment(
        cls, config: Config, metadata: dict[str, str]
    ) -> dict[str, str]:
        """Inspect asks this of every sample before it runs any, so bad rules stop the eval."""

        def check_rules(_: object) -> None:
            settings = settings_of(config)
            task, is_certified = task_of(settings), settings.certificate is not None
            chosen_policy(task, metadata, is_certified=is_certified)

        _require_asyncio()
        with _as_refusal():
            if samples := _compose_samples(config):
                await run_in_thread(lambda _: samples.expect(metadata))
                _Expected.of_this_run()[config] = samples
                # For a later task with the same config, Inspect does not call `task_init`.
                if config in _admitted:
                    await samples.task_for(metadata)
            elif metadata.get(METADATA_KEY) is not None:
                await run_in_thread(check_rules)
        return {}

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """An error here fails the eval whatever `fail_on_error` says. One in a hook would not."""
        _require_asyncio()
        with _as_refusal():
            if samples := _compose_samples(config):
                task = await samples.admit_expected()
                _admitted.setdefault(config, _Admitted(settings_of(config), task, samples))
            # Inspect asks again for a task in another folder.
            if config in _admitted:
                return
            settings = settings_of(config)
            task = await run_in_thread(lambda stop: built_task(settings, stop))
            admitted = _Admitted(settings, task, folder=own_folder(settings, task))
            if all(admitted.subject != each.subject for each in _admitted.values()):
                await require_preflight(task, settings)
        _admitted[config] = admitted

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if (admitted := _admitted.get(config)) is None:
            raise SandboxError("This config has had no pre-flight. Call task_init first.")
        with _as_refusal():
            samples = admitted.compose
            task = await samples.task_for(metadata) if samples else admitted.task
            # Under a certificate, the trial's admission does this.
            if admitted.settings.certificate is None:
                required = required_properties(admitted.settings.require)
                tasks = samples.audited_for(metadata) if samples else [task]
                await run_in_thread(partial(_recheck_all, tasks, required))
            trial = SampleTrial(task, admitted.settings, task_name, metadata)
            places = await trial.open()
        admitted.trials.add(trial)
        # Under --no-sandbox-cleanup Inspect says nothing when a sample ends. Left open, the
        # sandboxes of a long eval would fill the machine.
        if sample_active() and (sample := asyncio.current_task()):
            sample.add_done_callback(lambda _: admitted.keep_if_left_open(trial))
        return {name: cls(place, trial, admitted.folder) for name, place in places.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        trial = next(iter(environments.values())).as_type(cls).trial
        if admitted := _admitted.get(config):
            admitted.trials.discard(trial)
        interrupted = interrupted or trial.writer.shows_cancellation
        await trial.close(interrupted=interrupted)
        if trial.box.problem and not interrupted:
            raise Refusal(f"The trial in {trial.box.folder} is invalid: {trial.box.problem}")

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        if (admitted := _admitted.pop(config, None)) is None:
            return
        trials = sorted(admitted.trials, key=lambda trial: trial.box.id)
        closing = [trial.close(interrupted=cleanup, keeps_files=not cleanup) for trial in trials]
        outcomes = await asyncio.gather(*closing, *admitted.keeping, return_exceptions=True)
        for trial in trials:
            if trial.kept:
                sample = f"sample {trial.labels.get('sample')}, epoch {trial.labels.get('epoch')}"
                print(printable(f"tightbox: {sample}: {trial.kept}", 4096), file=sys.stderr)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        print("No tightbox sandbox outlives its eval. For kept files, see: tightbox snapshots")

    def default_polling_interval(self) -> float:
        return _POLL_SECONDS

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with self._calling(*cmd, cwd or "", *(env or {}).values()):
            result = await self.place.exec(
                cmd,
                input=input or b"",
                cwd=self._path(cwd or "") or None,
                env=env,
                user=user or None,
                timeout=timeout or None,
            )
        stdout, stderr = _tail(result.stdout_bytes), _tail(result.stderr_bytes)
        if result.timed_out:
            limit = "the trial's time limit" if result.limit == "time" else f"{timeout} seconds"
            message = f"The command timed out at {limit}."
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        if result.limit == "output" and result.exit_code == job.KILLED:
            allowed = len(result.stdout_bytes) + len(result.stderr_bytes)
            raise OutputLimitExceededError(size_text(allowed), stdout + stderr)
        # A shell that could not run something puts its own name first, and is a plain result.
        if result.exit_code == 126 and stderr == f"{cmd[0]}: {os.strerror(errno.EACCES)}\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with self._calling(file):
            await self.place.write_file(self._path(file), contents, user=self._file_user(user))

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = SandboxEnvironmentLimits
        try:
            with self._calling(file):
                content = await self.place.read_file(
                    self._path(file),
                    user=self._file_user(user),
                    max_bytes=limits.MAX_READ_FILE_SIZE,
                )
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return content.decode() if text else content

    def _path(self, path: str) -> str:
        return posixpath.join(self._folder, path)

    def _file_user(self, user: str | None) -> str | None:
        if user == "":
            raise SandboxUserUnsupportedError("The user's name is empty.")
        return user

    @contextmanager
    def _calling(self, *texts: str) -> Iterator[None]:
        if any("\0" in str(text) for text in texts):
            # By these words Inspect knows a model's mistake, and lets the sample go on.
            raise ValueError("embedded null byte")
        self.trial.writer.follow_caller()
        self.trial.box.follow_giver(self.trial.writer)
        try:
            yield
        except (SandboxError, ValueError) as error:
            if str(error).startswith(_ABOUT_THE_USER):
                raise SandboxUserUnsupportedError(str(error)) from None
            if isinstance(error, SandboxError):
                raise SandboxUnavailableError(str(error)) from error
            raise


def _recheck_all(tasks: list[Task], required: list[str], _: object) -> None:
    for task in tasks:
        recheck(task, required)


def _compose_samples(config: Config) -> ComposeSamples | None:
    """It is no longer expected, so that an eval which is refused leaves none for the next."""
    expected = _Expected.of_this_run().pop(config, None)
    if admitted := _admitted.get(config):
        return admitted.compose
    if expected:
        return expected
    return ComposeSamples(settings) if is_compose(settings := settings_of(config)) else None


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (TaskError, SandboxError, EvidenceError, UnreadableCertificate, ValueError) as error:
        raise Refusal(str(error)) from None


def _require_asyncio() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise Refusal("tightbox needs asyncio. Unset INSPECT_ASYNC_BACKEND.") from None


def _tail(output: bytes) -> str:
    most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    # A replacement character is longer than the byte that it stands for, so it is cut again.
    return output[-most:].decode(errors="replace").encode()[-most:].decode(errors="ignore")
