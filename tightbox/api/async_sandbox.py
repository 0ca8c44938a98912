"""A long-lived sandbox for asyncio, and its handles. All their calls run on the runtime's loop.

Whatever changes the sandbox as a whole holds its lock. Closing stops the processes without it.
"""

from __future__ import annotations

import asyncio
import codecs
import inspect
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

from tightbox.api import options
from tightbox.api.options import PathText, Program, SandboxBase
from tightbox.api.runtime import (
    AlarmCallback,
    Runtime,
    RuntimeBound,
    ask_in_threads,
    get_runtime,
    hand_over,
    on_runtime,
)
from tightbox.evidence.log import Event
from tightbox.netpolicy.reactions import Action
from tightbox.netpolicy.rule_compare import widens
from tightbox.netpolicy.taskfile.network import changed_policy
from tightbox.sandboxes.errors import SandboxError, TrialEnded
from tightbox.sandboxes.init.command import Transfer
from tightbox.sandboxes.snapshots import Snapshot, find_snapshot
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.export import Patch, collect_patch, take_snapshot
from tightbox.sandboxes.trial.gate import Inputs, command_text
from tightbox.sandboxes.trial.grader import Grade
from tightbox.sandboxes.trial.job import (
    PYTHON_LANGUAGE,
    SHELL_LANGUAGE,
    ExecResult,
    Job,
    Language,
    Session,
    command_for,
    transfer_file,
)
from tightbox.sandboxes.trial.lifecycle import State
from tightbox.sandboxes.trial.output import STREAMS
from tightbox.sandboxes.trial.oversight import Question
from tightbox.system.accounts import account_name

_CLOSED_EARLY = "The trial is over: it was closed before it had opened."
MAX_READ = 256 * 1024 * 1024

type Rules = Sequence[str | Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Change:
    """A path that differs from the baseline."""

    path: str
    """Absolute, inside the sandbox."""
    kind: Literal["added", "changed", "removed"]
    type: Literal["file", "folder", "link", "pipe"]
    size: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a command's output, as it came."""

    stream: Literal["stdout", "stderr"]
    text: str


class AsyncJob(RuntimeBound):
    """A command that runs in the background."""

    def __init__(self, job: Job) -> None:
        self._runtime = get_runtime()
        self._job = job

    @property
    def done(self) -> bool:
        return self._job.finished.done()

    @on_runtime
    async def wait(self, timeout: float | None = None) -> ExecResult:
        """Raises `TimeoutError` if it is still running then, and leaves it running."""
        is_over = isinstance(timeout, int | float) and timeout <= 0
        seconds = 0 if is_over else options.seconds_of(timeout)
        return await asyncio.wait_for(self._job.wait(), seconds)

    @on_runtime
    async def signal(self, number: int) -> None:
        """Send a signal to the command's process group."""
        await self._job.signal(signal.Signals(number))

    @on_runtime
    async def kill(self) -> None:
        """End the command, and all that it started."""
        await self._job.kill()

    async def output(self) -> AsyncIterator[Chunk]:
        """All of its output from the start, as it comes, until the command ends."""
        reader = OutputReader(self._job)
        while chunks := await reader.read():
            for chunk in chunks:
                yield chunk

    async def _run_to_end(self, on_output: Callable[[Chunk], object] | None = None) -> ExecResult:
        """If the wait fails or is cancelled, the command is killed."""
        try:
            if on_output:
                async for chunk in self.output():
                    if inspect.isawaitable(shown := on_output(chunk)):
                        await shown
            return await self.wait()
        except BaseException:
            await self.kill()
            raise

    def _abandon(self) -> None:
        self._job.abandon()


class OutputReader(RuntimeBound):
    """Reads a job's output from the start, and remembers how far it has got."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._offsets = dict.fromkeys(STREAMS, 0)
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS
        }

    @on_runtime
    async def read(self) -> list[Chunk]:
        """Empty at the end."""
        job = self._job
        while not job.finished.done():
            if chunks := self._decode(*job.outputs.kept.values(), is_last=False):
                return chunks
            either: list[asyncio.Future[Any]] = [job.finished, job.outputs.changed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        result = await job.wait()
        return self._decode(result.stdout_bytes, result.stderr_bytes, is_last=True)

    def _decode(self, *outputs: bytes | bytearray, is_last: bool) -> list[Chunk]:
        chunks = []
        for name, output in zip(STREAMS, outputs, strict=True):
            new, self._offsets[name] = output[self._offsets[name] :], len(output)
            if text := self._decoders[name].decode(bytes(new), is_last):
                chunks.append(Chunk(name, text))
        return chunks


class AsyncSandbox(SandboxBase, RuntimeBound):
    """One trial. Closing it ends its processes, collects artifacts, grades, and seals the log."""

    _alarms: AlarmCallback
    _opening: asyncio.Task[None] | None = None
    _starting: Trial | None = None
    """The trial from when it is made. `_opened` has it once it has started, or been sealed."""
    _closing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Finding that the time is up is an ordinary way for an agent's loop to end.
        await self._close("closed" if kind is None or kind is TrialEnded else "interrupt")

    async def open(self) -> Self:
        """Waits for a slot, and builds the baseline if it is the first to need it."""
        if self._runtime:
            raise SandboxError("A sandbox object is one trial. Make a new one for the next.")
        self._alarms = AlarmCallback(get_runtime(), self._on_alarm)
        if self._on_ask:
            ask = ask_in_threads(self._on_ask, partial(self._answer, by=None, via="on_ask"))
            self._options = replace(self._options, on_question=ask)
        self._runtime = get_runtime()
        try:
            await self._open(self._runtime)
        except asyncio.CancelledError:
            self._abandon()
            raise
        return self

    async def close(self) -> dict[str, Any]:
        """Returns the summary. Calling it again does no harm.

        It interrupts `open()`. If no trial had begun by then, the summary is empty.
        """
        await self._close("closed")
        return {} if self._closing and self._opened is None else self.summary

    async def grade(self) -> Grade:
        """Close the sandbox, and return what the task's grader found."""
        if self.task.grader is None:
            raise SandboxError(f"{self.task.path} has no grader.")
        if not await self.close():
            raise TrialEnded(_CLOSED_EARLY)
        return self._trial.grade or Grade(problem=self.summary["problem"])

    async def exec(
        self,
        command: Program,
        *,
        input: str | bytes = b"",
        cwd: PathText | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        on_output: Callable[[Chunk], object] | None = None,
    ) -> ExecResult:
        """Run a list of arguments, or text for the shell, to its end.

        At `timeout`, or if this call is cancelled, it is killed with all that it started.
        """
        options.check_callback(on_output, "on_output")
        job = await self.spawn(command, input=input, cwd=cwd, env=env, user=user, timeout=timeout)
        return await job._run_to_end(on_output)

    async def spawn(
        self,
        command: Program,
        *,
        input: str | bytes = b"",
        cwd: PathText | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
    ) -> AsyncJob:
        """Start a command as `exec` does, and leave it running."""
        return await self._spawn(command, input, cwd, env, user, timeout)

    async def _spawn(
        self,
        command: Program,
        input: str | bytes,
        cwd: PathText | None,
        env: Mapping[str, str] | None,
        user: str | int | None,
        timeout: float | None,
        service: str | None = None,
    ) -> AsyncJob:
        program, variables = options.program_of(command), options.variables_of(env)
        folder = None if cwd is None else options.text_of(cwd, "cwd")
        stdin, timeout = options.bytes_of(input, "input"), options.seconds_of(timeout)
        account = options.user_of(user)

        async def start(trial: Trial) -> AsyncJob:
            text = command_text(program) + b"\n" + os.fsencode(folder or "")
            await trial.admit_inputs(Inputs(text, variables, stdin, user=account))
            planned = command_for(trial, program, folder, variables, account, service)
            return AsyncJob(await Job.start(trial, planned, "exec", stdin=stdin, timeout=timeout))

        return await hand_over(self._while_running(start), undo=AsyncJob._abandon)

    async def shell(
        self, code: str, *, name: str = "default", timeout: float | None = None
    ) -> ExecResult:
        """Run text in a shell that keeps its folder, variables and functions between calls."""
        return await self._run_in_session(SHELL_LANGUAGE, name, code, timeout)

    async def python(
        self, code: str, *, name: str = "default", timeout: float | None = None
    ) -> ExecResult:
        """Run code in a `python3` that keeps its variables between calls."""
        return await self._run_in_session(PYTHON_LANGUAGE, name, code, timeout)

    async def read_file(
        self, path: PathText, *, user: str | int | None = None, max_bytes: int = MAX_READ
    ) -> bytes:
        """Raises the `OSError` that the sandbox's user meets, such as `FileNotFoundError`."""
        transfer = Transfer(options.text_of(path, "The path"), False, options.size_of(max_bytes))
        return await self._transfer(transfer, user)

    async def write_file(
        self,
        path: PathText,
        data: str | bytes,
        *,
        user: str | int | None = None,
        mode: int | None = None,
    ) -> None:
        """Missing folders are made. Raises as `read_file` does."""
        transfer = Transfer(options.text_of(path, "The path"), True, mode=options.mode_of(mode))
        await self._transfer(transfer, user, options.bytes_of(data, "data"))

    @on_runtime
    async def set_network(
        self,
        allow: Rules,
        deny: Rules | None = None,
        *,
        open: bool = False,
        keep_processes: bool = False,
    ) -> int:
        """Replace the rules, written as in a task. Returns how many connections that cut.

        `open` is `network.open`, so an open network closes unless it is given again.
        If they may be wider, every process ends first and the services start again. That ends
        a pause.
        """

        if not isinstance(open, bool):
            raise TypeError(f"open must be True or False, not {type(open).__name__}.")

        async def change(trial: Trial) -> int:
            policy = changed_policy(trial.policy, allow, deny, open=open)
            policy.origin = "the allow rules of set_network"
            if keep_processes or not widens(policy, trial.policy):
                return await trial.set_policy(policy)
            return await trial.restart_under(policy)

        return await self._in_turn(change)

    @on_runtime
    async def events(self) -> list[Event]:
        """The log so far. It can be read after closing too."""
        return await self._trial.events()

    @on_runtime
    async def diff(self) -> list[Change]:
        """What differs from the baseline. After closing, what did at the end."""
        async with self._locked():
            changes = self._trial.final_changes
            if not self._is_sealed:
                changes = (await self._trial.list_changes())["changes"]
        return [Change(each["path"], each["kind"], each["type"], each["size"]) for each in changes]

    @on_runtime
    async def patch(self) -> Patch:
        """The changes to the workspace, for `git apply`. See its `apply_in` and `directory`."""

        async def export(trial: Trial) -> Patch:
            async with trial.backend.held_still():
                return await collect_patch(trial)

        return await self._in_turn(export, needs_processes=False)

    @on_runtime
    async def snapshot(self) -> Snapshot:
        """Save the files. Processes are held still meanwhile, and are not saved."""
        return await self._in_turn(take_snapshot, needs_processes=False)

    @on_runtime
    async def revert(self, snapshot: Snapshot | str | None = None) -> None:
        """End every process, and go back to a snapshot's files or, with none, to the start.

        The snapshot must be of this trial's baseline. Reverting ends a pause.
        """
        await self._in_turn(
            lambda trial: trial.revert(None if snapshot is None else find_snapshot(snapshot))
        )

    @on_runtime
    async def pause(self) -> None:
        """Hold every process still. The time limit and time-outs stand still too."""
        await self._in_turn(lambda trial: trial.set_paused(True))

    @on_runtime
    async def resume(self) -> None:
        await self._in_turn(lambda trial: trial.set_paused(False))

    @on_runtime
    async def held(self) -> list[Question]:
        """The requests that wait for a person."""
        return self._trial.oversight.questions

    async def approve(
        self, question: Question | str, *, by: str | None = None, note: str | None = None
    ) -> None:
        """Let a held request go. `by` is logged, and is this program's account by default."""
        await self._answer(question, True, by, note, "api")

    async def refuse(
        self, question: Question | str, *, by: str | None = None, note: str | None = None
    ) -> None:
        await self._answer(question, False, by, note, "api")

    @on_runtime
    async def respond(self, action: str, *, by: str | None = None) -> None:
        """`cut`, `pause` or `kill`, as a task's responses do, or `resume` after one of those."""
        if action not in Action:
            raise ValueError(f"The action is {action!r}. Use one of: {', '.join(Action)}.")
        await self._trial.oversight.respond(Action(action), _who(by))

    @on_runtime
    async def _answer(
        self, question: Question | str, allow: bool, by: str | None, note: str | None, via: str
    ) -> None:
        id = question.id if isinstance(question, Question) else question
        note = None if note is None else options.text_of(note, "note")
        # A service may ask while the sandbox is still opening.
        trial = self._starting or self._trial
        await trial.oversight.answer(id, allow=allow, by=_who(by), via=via, note=note)

    @on_runtime
    async def _run_in_session(
        self, language: Language, name: str, code: str, timeout: float | None
    ) -> ExecResult:
        code, timeout = options.text_of(code, "The code"), options.seconds_of(timeout)
        key = language.name, options.text_of(name, "The name")
        async with self._locked():
            session = self._sessions.setdefault(key, Session(self._trial, language))
        async with session.lock:
            await self._while_running(lambda trial: trial.admit_inputs(Inputs(os.fsencode(code))))
            await self._while_running(lambda _: session.prepare())
            return await session.run(code, timeout)

    @on_runtime
    async def _transfer(
        self,
        transfer: Transfer,
        user: str | int | None,
        content: bytes = b"",
        service: str | None = None,
    ) -> bytes:
        async with self._locked():
            may_be_paused = self._trial.backend.reads_while_paused and not transfer.writes
            trial = self._running(may_be_paused=may_be_paused)
            if transfer.writes:
                files = {transfer.path: content}
                await trial.admit_inputs(Inputs(files=files, user=options.user_of(user)))
        return await transfer_file(trial, transfer, options.user_of(user), content, service)

    @cached_property
    def _sessions(self) -> dict[tuple[str, str], Session]:
        return {}

    # Opening, closing and the lock.

    @cached_property
    def _lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    @property
    def _is_sealed(self) -> bool:
        return self._trial.state is State.SEALED

    def _running(self, *, may_be_paused: bool = False) -> Trial:
        self._trial.require_running()
        if self._trial.backend.is_paused and not may_be_paused:
            raise SandboxError("The sandbox is paused. Call resume() first.")
        return self._trial

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        if self._opening and not self._opening.done():
            await asyncio.wait([self._opening])
        async with self._lock:
            try:
                yield
            except SandboxError:
                # Closing ends the processes without the lock, which fails other work.
                if self._closing and self._opened is None:
                    raise TrialEnded(_CLOSED_EARLY) from None
                if self._closing:
                    self._trial.require_running()
                raise

    @on_runtime
    async def _while_running[T](self, work: Callable[[Trial], Coroutine[Any, Any, T]]) -> T:
        async with self._locked():
            return await work(self._running())

    async def _in_turn[T](
        self, change: Callable[[Trial], Coroutine[Any, Any, T]], *, needs_processes: bool = True
    ) -> T:
        """Once begun it is finished, even if the caller is cancelled."""

        async def whole() -> T:
            async with self._locked():
                if needs_processes or self._closing or self._is_sealed:
                    self._trial.require_running()
                return await change(self._trial)

        return await asyncio.shield(whole())

    @on_runtime
    async def _open(self, runtime: Runtime) -> None:
        if self._closing:
            raise TrialEnded(_CLOSED_EARLY)
        runtime.closers.add(self._interrupt)
        # Only closing cancels it, and only once: a second time would cut its sealing short.
        self._opening = opening = asyncio.create_task(self._begin(runtime))
        await asyncio.wait([opening])
        if opening.cancelled():
            raise TrialEnded(_CLOSED_EARLY)
        if error := opening.exception():
            await self._alarms.drain()
            runtime.closers.discard(self._interrupt)
            raise error

    async def _begin(self, runtime: Runtime) -> None:
        await runtime.take_slot()
        try:
            self._starting = Trial(
                self.task, runtime.supervisor, self._out, self._alarms.send, self._options
            )
            self._starting.oversight.lock = self._lock
            self._opened = await self._starting.__aenter__()
        except BaseException:
            runtime.free_slot()
            if self._starting and self._starting.state is State.SEALED:
                self._opened = self._starting
            raise

    def _abandon(self) -> None:
        asyncio.run_coroutine_threadsafe(self._interrupt(), get_runtime().loop)

    async def _interrupt(self) -> None:
        await self._close("interrupt")

    @on_runtime
    async def _close(self, ended_by: str) -> None:
        if self._runtime is None:
            return
        if self._closing is None:
            if self._opened:
                self._opened.stop(ended_by)
            elif self._opening and not (self._starting and self._starting.stopped.is_set()):
                # One that has stopped is sealing its evidence already.
                self._opening.cancel()
            self._closing = asyncio.create_task(self._finish(self._runtime))
        await asyncio.shield(self._closing)
        await self._alarms.drain()

    async def _finish(self, runtime: Runtime) -> None:
        try:
            if self._opening:
                await asyncio.gather(self._opening, return_exceptions=True)
            async with self._lock:
                if self._opened and not self._is_sealed:
                    try:
                        # In case it opened in spite of being cancelled.
                        self._opened.stop("interrupt")
                        await self._opened.__aexit__(None, None)
                    finally:
                        runtime.free_slot()
        finally:
            runtime.closers.discard(self._interrupt)


def _who(by: str | None) -> str:
    return account_name(os.geteuid()) if by is None else options.text_of(by, "by")


class AsyncService:
    """One Compose service of an open sandbox. `AsyncSandbox` documents each method."""

    def __init__(self, box: AsyncSandbox, name: str) -> None:
        target = box._trial.backend.exec_target(name)
        self._box = box
        self.name, self.folder, self.user = name, target.folder, target.user

    async def exec(
        self,
        command: Program,
        *,
        input: str | bytes = b"",
        cwd: PathText | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
    ) -> ExecResult:
        job = await self._box._spawn(command, input, cwd, env, user, timeout, self.name)
        return await job._run_to_end()

    async def read_file(
        self, path: PathText, *, user: str | int | None = None, max_bytes: int = MAX_READ
    ) -> bytes:
        path, max_bytes = options.text_of(path, "The path"), options.size_of(max_bytes)
        return await self._box._transfer(Transfer(path, False, max_bytes), user, b"", self.name)

    async def write_file(
        self, path: PathText, data: str | bytes, *, user: str | int | None = None
    ) -> None:
        transfer = Transfer(options.text_of(path, "The path"), True)
        await self._box._transfer(transfer, user, options.bytes_of(data, "data"), self.name)
