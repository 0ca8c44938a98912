"""Runs one command in a trial, from its start to its result: input, output, time-out, limits."""

import asyncio
import errno
import os
import posixpath
import signal
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.sandboxes.aio import in_task
from tightbox.sandboxes.errors import CommandError, SandboxError
from tightbox.sandboxes.init.command import SHELL, Command, Transfer
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.trial.output import Outputs, OutputScan, collect, feed
from tightbox.sandboxes.trial.summary import CommandRecord

TIMED_OUT = 124
KILLED = 128 + signal.SIGKILL
KEPT_TAIL = 64 * 1024

# A pipeline's last output may follow its leader's exit.
_SECONDS_FOR_STRAGGLERS = 0.1

_QUOTED_CHARACTERS = 2000

# The workload can stop the process that copies.
_SECONDS_TO_TRANSFER = 120


@dataclass(frozen=True)
class ExecResult:
    """What a command printed, and how it ended."""

    exit_code: int
    """128 + N after signal N, 124 after a time-out, and 126 or 127 as in a shell."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    seconds: float
    timed_out: bool = False
    limit: str | None = None
    """The limit that the sandbox hit while the command ran, if any."""
    fresh: bool = True
    """False if a shell or Python session still had the state of earlier calls."""

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def command_for(
    trial: BaseTrial,
    program: Sequence[str] | str,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    service: str | None = None,
) -> Command:
    """Text is a shell command."""
    for secret in secret_values(env or {}):
        trial.keep_secret(secret)
    argv = (SHELL, "-c", program) if isinstance(program, str) else tuple(program)
    target = trial.exec_target(service)
    return Command(
        argv,
        dict(target.variables or trial.environment()),
        posixpath.join(target.folder, cwd or "").rstrip("/") or "/",
        user=user or target.user,
        overrides={**target.overrides, **(env or {})},
        service=service,
    )


class Job:
    """A running command. Its output is scanned, and kept within the limit."""

    finished: asyncio.Task[ExecResult]

    def __init__(
        self, trial: BaseTrial, process: Process, record: CommandRecord | None, room: int
    ) -> None:
        self._trial = trial
        self._sandbox = trial.exec_target(process.command.service).sandbox
        self.process = process
        self._record = record
        self._room = room
        self._hits_before = len(trial.telemetry.limits_hit)
        new_scan = partial(trial.output_scan, in_loop=True)
        self.outputs = Outputs(process, new_scan, room, self._on_excess)
        self._spawn(self.outputs.closed.wait())

    @classmethod
    async def start(
        cls,
        trial: BaseTrial,
        command: Command,
        kind: str | None,
        *,
        stdin: bytes | None = b"",
        timeout: float | None = None,
        keeps_all: bool = True,
    ) -> Self:
        """With no `kind` it is not recorded. With `stdin` None its input is open until it ends."""

        async def begin() -> Self:
            process = await trial.launch(command)
            shown = command.argv[2] if command.argv[0] == SHELL and kind else command.argv
            record = trial.telemetry.begin(kind, shown, command.user) if kind else None
            limits = trial.limits
            job = cls(
                trial, process, record, limits.output if keeps_all else limits.streamed_output
            )
            job.outputs.max_kept = None if keeps_all else KEPT_TAIL
            job.finished = job._spawn(job._follow(timeout))
            if stdin is None:
                job.finished.add_done_callback(lambda _: os.close(process.stdin))
            elif stdin:
                job._spawn(feed(process.stdin, stdin))
            else:
                os.close(process.stdin)
            return job

        # The command is recorded, and its output scanned, even if the caller has gone.
        return await in_task(begin(), undo=cls.abandon)

    async def wait(self) -> ExecResult:
        return await asyncio.shield(self.finished)

    async def signal(self, number: int) -> None:
        await self._sandbox.signal(self.process, number)

    async def kill(self) -> None:
        """End the command, and all that it started."""
        await self._sandbox.request({"type": "kill", "key": self.process.key})

    def abandon(self) -> None:
        self._spawn(self.kill())

    async def _follow(self, timeout: float | None) -> ExecResult:
        trial, outputs = self._trial, self.outputs
        timed_out = await trial.clock.outlasts(self.process.exited, timeout)
        if timed_out:
            await self.kill()
        try:
            code = await self._exit_code()
        finally:
            outputs.catch_up()
        if not outputs.closed.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(outputs.closed.wait(), _SECONDS_FOR_STRAGGLERS)
        stdout, stderr = (bytes(kept) for kept in outputs.kept.values())
        limit = trial.telemetry.limit_since(self._hits_before)
        if code == KILLED and trial.cause_of_ending == "time-limit":
            timed_out, limit = True, "time"
        code = TIMED_OUT if timed_out else KILLED if outputs.room < 0 else code
        seconds = 0.0
        if self._record:
            seconds = self._record.finish(code, timed_out=timed_out, limit=limit)
            self._record.add_output(stdout, stderr)
        # What its leftover processes print is still scanned, but belongs to no result.
        outputs.max_kept = 0
        outputs.kept = {name: bytearray() for name in outputs.kept}
        return ExecResult(code, stdout, stderr, seconds, timed_out, limit)

    async def _exit_code(self) -> int:
        trial = self._trial
        if await asyncio.shield(self.process.exited) is None or trial.has_failed:
            if trial.has_failed:
                trial.require_running()
            return KILLED
        try:
            return await self.process.wait()
        except CommandError as error:
            self.outputs.kept["stderr"] += f"{error}\n".encode(errors="replace")
            return error.exit_code

    def _on_excess(self) -> None:
        self._trial.hit_limit("output", size_text(self._room))
        self.abandon()

    def _spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def forget(task: asyncio.Task[T]) -> None:
            self._trial.readers.discard(task)
            # Whoever waits for the result is told. Nobody need wait.
            with suppress(asyncio.CancelledError, SandboxError, ValueError):
                task.result()

        self._trial.readers.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task


def describe_output(trial: BaseTrial, stdout: bytes | bytearray, stderr: bytes | bytearray) -> str:
    """A sentence for an error message, with the redacted end of a command's output."""
    tails = (
        trial.telemetry.tail(output, _QUOTED_CHARACTERS).strip() for output in (stdout, stderr)
    )
    text = "\n".join(filter(None, tails))
    return f" Its output ended:\n{text}" if text else " It printed nothing."


async def transfer_file(
    trial: BaseTrial,
    transfer: Transfer,
    user: str | None,
    content: bytes = b"",
    service: str | None = None,
) -> bytes:
    """Read or write a file from inside the sandbox, with the rights of one of its users.

    Raises the `OSError` that the user met. The caller asked for it, so nothing is scanned.
    """
    sandbox = trial.exec_target(service).sandbox
    command = replace(
        command_for(trial, ["transfer"], user=user, service=service), transfer=transfer
    )
    process = await trial.launch(command)
    unscanned = OutputScan((), lambda _: None, lambda _: None)
    copying = asyncio.gather(
        collect(process.stdout, unscanned, transfer.max_bytes),
        collect(process.stderr, unscanned, 0),
        feed(process.stdin, content),
    )
    try:
        await trial.clock.outlasts(copying, _SECONDS_TO_TRANSFER)
    finally:
        if not copying.done():
            sandbox.send({"type": "kill", "key": process.key})
    await asyncio.shield(process.exited)
    trial.require_running()
    try:
        code = await process.wait()
    except OSError as error:
        if error.errno == errno.EFBIG and not transfer.writes:
            error.strerror = f"File is over {size_text(transfer.max_bytes)}; raise max_bytes"
        raise
    if code:
        raise SandboxError(f"{transfer.path} was not copied: the process that copies was killed.")
    return (await copying)[0]
