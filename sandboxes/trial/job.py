"""Runs commands in a trial, from start to result: each by itself, or as calls to a session."""

import asyncio
import errno
import json
import os
import posixpath
import re
import shlex
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import resources
from typing import Any, Self

from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.sandboxes.account import ROOT
from tightbox.sandboxes.aio import in_task
from tightbox.sandboxes.errors import CommandError, SandboxError
from tightbox.sandboxes.init.command import SHELL, Command, Transfer
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.trial import output
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.trial.output import STREAMS, Outputs, OutputScan, Stream
from tightbox.sandboxes.trial.summary import CommandRecord

TIMED_OUT = 124
KILLED = 128 + signal.SIGKILL
KEPT_TAIL = 64 * 1024

# A pipeline's last output may follow its leader's exit.
_SECONDS_FOR_STRAGGLERS = 0.1

_QUOTED_CHARACTERS = 2000

# The workload can stop the process that copies.
_SECONDS_TO_TRANSFER = 120

_MARK_LENGTH = 32
_ROOM_FOR_MARKS = 2 * (_MARK_LENGTH + len(" 000\n"))
_ENDING = re.compile(rb" ([0-9]{3})\n")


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
    target = trial.backend.exec_target(service)
    return Command(
        argv,
        dict(target.variables or trial.environment()),
        posixpath.join(target.folder, cwd or "").rstrip("/") or "/",
        user=user or target.user,
        overrides={**target.overrides, **(env or {})},
        service=service,
    )


def command_posing(
    trial: BaseTrial,
    program: Sequence[str] | str,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    service: str | None = None,
) -> Command:
    """As `command_for`, but an image's only user, who owns every file, may stand in for root."""
    identity = trial.spec.identity
    if not (identity.has_image and identity.is_sole_user and identity.id and is_root(user)):
        return command_for(trial, program, cwd, env, user, service)
    # Slow to load, and other trials do without it.
    from tightbox.sandboxes.native.seccomp import posing_as_root

    # Git lets root use the repositories of SUDO_UID.
    roots = {**ROOT.variables, "SUDO_UID": str(identity.id), **(env or {})}
    return replace(command_for(trial, program, cwd, roots), filter=posing_as_root())


def is_root(user: str | None) -> bool:
    return (user or "").partition(":")[0] in (ROOT.name, "0")


class Job:
    """A running command. Its output is scanned, and kept within the limit."""

    finished: asyncio.Task[ExecResult]

    def __init__(
        self, trial: BaseTrial, process: Process, record: CommandRecord | None, room: int
    ) -> None:
        self._trial = trial
        self._sandbox = trial.backend.exec_target(process.command.service).sandbox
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
        on_output: Callable[[bytes], None] | None = None,
    ) -> Self:
        """With no `kind` it is not recorded. With `stdin` None its input is open until it ends."""

        async def begin() -> Self:
            process = await trial.launch(command)
            shown = command.argv[2] if command.argv[0] == SHELL and kind else command.argv
            record = trial.telemetry.begin(kind, shown, command.user) if kind else None
            room = trial.limits.output if keeps_all else trial.limits.streamed_output
            job = cls(trial, process, record, room)
            job.outputs.max_kept = None if keeps_all else KEPT_TAIL
            job.outputs.listener = on_output
            job.finished = job._spawn(job._follow(timeout))
            if stdin is None:
                job.finished.add_done_callback(lambda _: os.close(process.stdin))
            elif stdin:
                job._spawn(output.feed(process.stdin, stdin))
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
        report = await asyncio.shield(self.process.exited)
        if self._trial.has_failed:
            self._trial.require_running()
        if report is None or self._trial.has_failed:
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
    tails = (trial.telemetry.tail(each, _QUOTED_CHARACTERS).strip() for each in (stdout, stderr))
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
    sandbox = trial.backend.exec_target(service).sandbox
    command = replace(
        command_for(trial, ["transfer"], user=user, service=service), transfer=transfer
    )
    process = await trial.launch(command)
    unscanned = OutputScan(Scanner(()), lambda _: None, lambda _: None)
    copying = asyncio.gather(
        output.collect(process.stdout, unscanned, transfer.max_bytes),
        output.collect(process.stderr, unscanned, 0),
        output.feed(process.stdin, content),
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


@dataclass(frozen=True, slots=True)
class Language:
    """How one interpreter is started and called."""

    name: str
    argv: tuple[str, ...]
    preamble: str
    call: Callable[[str, str], str]
    """From the code and the mark, to what is sent."""


def _shell_call(code: str, mark: str) -> str:
    # In halves, so that a shell that echoes its input does not print the mark.
    halves = f"{mark[:16]} {mark[16:]}"
    # The empty line resets bash 5.2's parser, which an open quote in the last call upsets.
    return (
        f"\n{{ command eval {shlex.quote(code)}; }} </dev/null 8>&- 9>&-; "
        f"{{ command printf '%s%s %03d\\n' {halves} $? >&8; "
        f"command printf '%s%s 000\\n' {halves} >&9; }} 2>/dev/null\n"
    )


_DRIVER = resources.files("tightbox.sandboxes.init").joinpath("python_session.py").read_text()
_PYTHON = "python3", "-u", "-c", _DRIVER
# The marks go to copies of the outputs, which a call's own redirections leave alone.
SHELL_LANGUAGE = Language("shell", (SHELL, "-s"), "exec 8>&1 9>&2\n", _shell_call)
PYTHON_LANGUAGE = Language("python", _PYTHON, "", lambda *call: json.dumps(call) + "\n")


class Session:
    """An interpreter that keeps its state. Hold `lock` from `prepare` to the end of `run`.

    Each call is sent on standard input, and ends when a random mark has appeared on both outputs.
    The workload could forge one, and would only spoil its own result.
    """

    def __init__(self, trial: BaseTrial, language: Language) -> None:
        self._trial = trial
        self._language = language
        self._job: Job | None = None
        self._is_fresh = True
        self.lock = asyncio.Lock()

    async def prepare(self) -> None:
        """Start an interpreter, if there has been none, or the last one ended or timed out."""
        if self._job is None or self._job.process.exited.done():
            command = command_for(self._trial, self._language.argv)
            self._job = await Job.start(self._trial, command, None, stdin=None)
            self._is_fresh = True

    async def run(self, code: str, timeout: float | None) -> ExecResult:
        trial, job = self._trial, self._job
        assert job, "prepare() comes first"
        fresh, self._is_fresh = self._is_fresh, False
        record = trial.telemetry.begin(self._language.name, code, None)
        if job.outputs.room >= 0:
            waiting = sum(map(len, job.outputs.kept.values()))
            job.outputs.room = trial.limits.output + _ROOM_FOR_MARKS - waiting
        mark = os.urandom(_MARK_LENGTH // 2).hex()
        text = self._language.preamble * fresh + self._language.call(code, mark)
        call = asyncio.ensure_future(self._call(job, os.fsencode(text), mark.encode()))
        try:
            timed_out = await trial.clock.outlasts(call, timeout)
        except asyncio.CancelledError:
            record.finish(None if call.done() else KILLED)
            # Nobody is left to take its result.
            call.add_done_callback(lambda _: call.cancelled() or call.exception())
            raise
        finally:
            if not call.done():
                self._job = None
                job.abandon()
        result = await call
        await trial.sandbox.request({"type": "check_limits"})
        limit = record.limit_hit() or ("time" if result.timed_out else None)
        timed_out |= result.timed_out
        exit_code = TIMED_OUT if timed_out else result.exit_code
        seconds = record.finish(exit_code, timed_out=timed_out, limit=limit)
        stdout, stderr = result.stdout_bytes, result.stderr_bytes
        record.add_output(stdout, stderr)
        return ExecResult(exit_code, stdout, stderr, seconds, timed_out, limit, fresh)

    async def _call(self, job: Job, text: bytes, mark: bytes) -> ExecResult:
        if not job.finished.done():
            # A copy, since the job's end closes the original.
            pipe = os.dup(job.process.stdin)
            try:
                await output.write_all(pipe, text)
            finally:
                os.close(pipe)
        kept = job.outputs.kept
        searched = dict.fromkeys(STREAMS, 0)
        endings: dict[Stream, re.Match[bytes]] = {}
        while not job.finished.done():
            for name in searched.keys() - endings.keys():
                place = kept[name].find(mark, searched[name])
                if place >= 0 and (ending := _ENDING.match(bytes(kept[name]), place + len(mark))):
                    endings[name] = ending
                searched[name] = max(len(kept[name]) - 2 * _MARK_LENGTH, 0)
            if len(endings) == len(STREAMS):
                stdout, stderr = (_cut(kept[name], endings[name]) for name in STREAMS)
                return ExecResult(int(endings["stdout"][1]), stdout, stderr, 0)
            either: list[asyncio.Future[Any]] = [job.finished, job.outputs.changed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return await job.wait()


def _cut(kept: bytearray, ending: re.Match[bytes]) -> bytes:
    """What a background job prints after the mark stays for the next call."""
    before = bytes(kept[: ending.start() - _MARK_LENGTH])
    del kept[: ending.end()]
    return before
