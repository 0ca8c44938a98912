"""Inspect's commands and file calls run in a sandbox here, and raise the errors that it expects."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.trial import job
from tightbox.system.layout import WORKSPACE

_POLL_SECONDS = 0.2
_ABOUT_THE_USER = ("The sandbox has no user ", "The sandbox cannot have the user ")


class Box(Protocol):
    """The part of `AsyncSandbox` that an environment uses. Every path it is given is absolute."""

    async def exec(
        self,
        command: Sequence[str],
        *,
        input: str | bytes,
        cwd: str,
        env: Mapping[str, str] | None,
        user: str | None,
        timeout: float | None,
    ) -> job.ExecResult: ...

    async def read_file(self, path: str, *, user: str | None, max_bytes: int) -> bytes: ...

    async def write_file(self, path: str, data: str | bytes, *, user: str | None) -> None: ...


@dataclass(frozen=True, slots=True)
class ExecContext:
    """Where a sample's commands run, and as whom, unless a call says otherwise."""

    box: Box
    folder: str = WORKSPACE
    user: str | None = None


class BoxEnvironment(SandboxEnvironment):
    """An environment in a box that is open. Whoever opened the box closes it."""

    def __init__(self, context: ExecContext, on_call: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.context = context
        self._on_call = on_call

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        pass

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
            result = await self.context.box.exec(
                cmd,
                input=input or b"",
                cwd=self._absolute(cwd) if cwd else self.context.folder,
                env=env,
                user=user or self.context.user,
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
            await self.context.box.write_file(
                self._absolute(file), contents, user=self._file_user(user)
            )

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
                content = await self.context.box.read_file(
                    self._absolute(file),
                    user=self._file_user(user),
                    max_bytes=limits.MAX_READ_FILE_SIZE,
                )
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return content.decode() if text else content

    def _absolute(self, path: str) -> str:
        return posixpath.join(self.context.folder, path)

    def _file_user(self, user: str | None) -> str | None:
        if user == "":
            raise SandboxUserUnsupportedError("The user's name is empty.")
        return user or self.context.user

    @contextmanager
    def _calling(self, *texts: str) -> Iterator[None]:
        if any("\0" in str(text) for text in texts):
            # By these words Inspect knows a model's mistake, and lets the sample go on.
            raise ValueError("embedded null byte")
        self._on_call()
        try:
            yield
        except (SandboxError, ValueError) as error:
            if str(error).startswith(_ABOUT_THE_USER):
                raise SandboxUserUnsupportedError(str(error)) from None
            if isinstance(error, SandboxError):
                raise SandboxUnavailableError(str(error)) from error
            raise


def _tail(output: bytes) -> str:
    most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    # A replacement character is longer than the byte that it stands for, so it is cut again.
    return output[-most:].decode(errors="replace").encode()[-most:].decode(errors="ignore")
