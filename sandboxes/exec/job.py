"""A command from its start to its result: input, output, time-out and limits.

`sandbox.services`: started inside, in order, each ready before the next.

Reading and writing a file from inside a sandbox, with the rights of one of its users.
"""

from __future__ import annotations

import asyncio
import errno
import os
import posixpath
import signal
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import Service
from tightbox.sandboxes.aio import in_task
from tightbox.sandboxes.errors import CommandError, SandboxError, SetupError
from tightbox.sandboxes.exec.output import Outputs, OutputScan, collect, feed
from tightbox.sandboxes.init.command import SHELL, Command, Transfer
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.trial.summary import CommandRecord

if TYPE_CHECKING:
    from tightbox.sandboxes.trial.lifecycle import BaseTrial


TIMED_OUT = 124
KILLED = 128 + signal.SIGKILL
KEPT_TAIL = 64 * 1024

# A pipeline's last words may follow its leader's exit.
_SECONDS_FOR_STRAGGLERS = 0.1

_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.5
_LAST_WORDS = 2000

# The workload can stop the process that copies.
_SECONDS = 120


@dataclass(frozen=True)
class ExecResult:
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
    seat = trial.exec_target(service)
    return Command(
        argv,
        dict(seat.variables or trial.environment()),
        posixpath.join(seat.folder, cwd or "").rstrip("/") or "/",
        user=user or seat.user,
        overrides={**seat.overrides, **(env or {})},
        service=service,
    )


class Job:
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
        self._alongside(self.outputs.closed.wait())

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
    ) -> Job:
        """With no `kind` it is not recorded. With `stdin` None its input is open until it ends."""

        async def begin() -> Job:
            process = await trial.launch(command)
            shown = command.argv[2] if command.argv[0] == SHELL and kind else command.argv
            record = trial.telemetry.begin(kind, shown, command.user) if kind else None
            limits = trial.limits
            job = cls(
                trial, process, record, limits.output if keeps_all else limits.streamed_output
            )
            job.outputs.most_kept = None if keeps_all else KEPT_TAIL
            job.finished = job._alongside(job._follow(timeout))
            if stdin is None:
                job.finished.add_done_callback(lambda _: os.close(process.stdin))
            elif stdin:
                job._alongside(feed(process.stdin, stdin))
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
        self._alongside(self.kill())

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
        outputs.most_kept = 0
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

    def _alongside[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def forget(task: asyncio.Task[T]) -> None:
            self._trial.readers.discard(task)
            # Whoever waits for the result is told. Nobody need wait.
            with suppress(asyncio.CancelledError, SandboxError, ValueError):
                task.result()

        self._trial.readers.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task


async def start_services(trial: BaseTrial) -> None:
    for service in trial.task.sandbox.services:
        place = f"{trial.task.path}:{service.line}: the service"
        try:
            await _start(trial, service, place)
        except ValueError as error:
            raise SetupError(f"{place} cannot start. {error}") from error


def last_words(trial: BaseTrial, stdout: bytes | bytearray, stderr: bytes | bytearray) -> str:
    tails = (trial.telemetry.tail(output, _LAST_WORDS).strip() for output in (stdout, stderr))
    text = "\n".join(filter(None, tails))
    return f" Its output ended:\n{text}" if text else " It printed nothing."


async def _start(trial: BaseTrial, service: Service, place: str) -> None:
    command = command_for(trial, service.run, user=service.user)
    job = await Job.start(trial, command, "service", keeps_all=False)
    deadline, pause = trial.clock.seconds + service.timeout, _FIRST_PAUSE
    while not await _is_ready(trial, service, deadline - trial.clock.seconds):
        trial.require_running()
        # One that exits with 0 may have left a daemon.
        if job.finished.done() and (result := job.finished.result()).exit_code:
            words = last_words(trial, result.stdout_bytes, result.stderr_bytes)
            raise SetupError(f"{place} exited with status {result.exit_code}.{words}")
        if trial.clock.seconds >= deadline:
            words = last_words(trial, *job.outputs.kept.values())
            raise SetupError(
                f'{place} was not ready within {service.timeout:g} s. Check its "ready", or raise '
                f'its "timeout".{words}'
            )
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, _MAX_PAUSE)
    sandbox = trial.sandbox

    def note_end(_: object) -> None:
        if not sandbox.is_gone and not job.finished.exception():
            code = job.finished.result().exit_code
            severity = Severity.NOTICE if code else Severity.INFO
            trial.record(
                "lifecycle", severity, state="service-ended", line=service.line, exit_code=code
            )

    job.finished.add_done_callback(note_end)


async def _is_ready(trial: BaseTrial, service: Service, seconds: float) -> bool:
    if service.ready is None:
        return True
    command = command_for(trial, service.ready, user=service.user)
    job = await Job.start(trial, command, None, timeout=max(seconds, _MAX_PAUSE), keeps_all=False)
    return (await job.wait()).exit_code == 0


async def transfer_file(
    trial: BaseTrial,
    transfer: Transfer,
    user: str | None,
    content: bytes = b"",
    service: str | None = None,
) -> bytes:
    """Raises the `OSError` that the user met. The caller asked for it, so nothing is scanned."""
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
        await trial.clock.outlasts(copying, _SECONDS)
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
