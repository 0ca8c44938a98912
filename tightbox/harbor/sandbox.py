"""One trial, with the commands and copies that Harbor asks of a container."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from tightbox.api import options
from tightbox.api.async_sandbox import AsyncJob, AsyncSandbox
from tightbox.api.runtime import hand_over, on_runtime
from tightbox.harbor.downloads import Download, Filter
from tightbox.harbor.errors import PermissionDeniedError, RuntimeRequestError
from tightbox.netpolicy.policy import Policy
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import SandboxError, TrialEnded
from tightbox.sandboxes.init import tree_copy
from tightbox.sandboxes.init.command import Command, Removal, Transfer, TreeTransfer
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.job import Job, command_posing
from tightbox.sandboxes.trial.plan import real_values

ROOT = "root"
MAX_KEPT_OUTPUT = 64 * 1024 * 1024

# The workload can stop the process that copies. Harbor gives its own copies as long.
_SECONDS_TO_COPY = 600
_SECONDS_TO_HANG_UP = 2
# Anything shorter, such as `test`, would be cut out of requests that hold it by chance.
_SHORTEST_KEY = 12


@dataclass(frozen=True, slots=True)
class Call:
    argv: Sequence[str]
    cwd: str | None
    env: Mapping[str, str]
    user: str | None
    service: str | None = None
    timeout: float | None = None
    secrets: Sequence[str] = ()
    """To be kept out of the evidence."""


class HarborSandbox(AsyncSandbox):
    """An `AsyncSandbox` whose task has the rules of all of Harbor's phases together."""

    def start_under(self, policy: Policy) -> None:
        """Call it before opening."""
        self._options = replace(self._options, policy=policy)

    @property
    def is_closed(self) -> bool:
        return self._closing is not None

    def require_sound(self) -> None:
        """Raises if anything but Harbor has ended the trial, so that it must have no reward."""
        if not (trial := self._opened) or not trial.stopped.is_set():
            return
        if trial.cause_of_ending == "closed":
            return
        try:
            trial.require_running()
        except TrialEnded as error:
            kind = RuntimeRequestError if trial.has_failed else PermissionDeniedError
            raise kind(f"{error} Its evidence is in {trial.folder}") from None

    @on_runtime
    async def set_policy(self, policy: Policy) -> None:
        """Processes go on, since a server that the agent left is for the tests."""
        await self._in_turn(lambda trial: trial.set_policy(policy))

    async def begin(self, call: Call, listener: Callable[[bytes], None] | None = None) -> AsyncJob:
        """Only the end of a large output is kept. `listener` is called in another thread."""

        async def start(trial: Trial) -> AsyncJob:
            for secret in call.secrets:
                trial.keep_secret(secret)
                if len(secret) >= _SHORTEST_KEY:
                    await trial.keep_out_of_log(secret)
            command, timeout = _command(trial, call), options.seconds_of(call.timeout)
            job = await Job.start(trial, command, "exec", timeout=timeout, keeps_all=False)
            job.outputs.max_kept, job.outputs.listener = MAX_KEPT_OUTPUT, listener
            if listener and (earlier := b"".join(job.outputs.kept.values())):
                listener(earlier)
            return AsyncJob(job)

        return await hand_over(self._while_running(start), undo=AsyncJob._abandon)

    @on_runtime
    async def end_processes(self, service: str | None) -> None:
        await self._in_turn(
            lambda trial: trial.backend.exec_target(service).sandbox.request({"type": "clear"})
        )

    async def remove(self, path: str) -> None:
        await self._copy(Removal(path, writes=True), lambda _: None)

    async def upload(self, source: str, target: str) -> None:
        """A file or a folder. What it makes is root's."""
        os.stat(source)
        pack = partial(tree_copy.pack, source, check=lambda _: None)
        await self._copy(TreeTransfer(target, writes=True), pack)

    @on_runtime
    async def download(
        self, source: str, target: str, kind: str, keeps: Filter, service: str | None
    ) -> Download:
        """It is scanned as a command's output is."""
        trial = self._trial
        download = Download(target, kind, trial.limits.artifacts, keeps)
        if trial.watched:
            download.on_chunk = trial.output_scan().see
        try:
            await self._copy(TreeTransfer(source, writes=False), download.receive, service)
        except OSError as error:
            if download.size > download.max_bytes:
                trial.hit_limit("artifacts")
            raise OSError(error.errno, error.strerror, error.filename or source) from None
        except ValueError as error:
            raise SandboxError(f"{source} was not copied: {error}.") from None
        download.on_chunk(b"")
        return download

    @on_runtime
    async def _copy(
        self, transfer: Transfer, work: Callable[[BinaryIO], None], service: str | None = None
    ) -> None:
        """`work` has this side's end of the stream, in a thread."""
        trial = self._trial
        command = _command(trial, Call(["transfer"], "/", {}, ROOT, service))
        sandbox = trial.backend.exec_target(service).sandbox
        process = await self._while_running(
            lambda _: trial.launch(replace(command, transfer=transfer, filter=b""))
        )

        def copy() -> None:
            for pipe in (process.stdin, process.stdout):
                os.set_blocking(pipe, True)
            # If the other side has left, its own error says why.
            with (
                suppress(BrokenPipeError),
                open(process.stderr, "rb"),
                open(process.stdout, "rb") as source,
                open(process.stdin, "wb") as sink,
            ):
                work(sink if transfer.writes else source)

        copying = asyncio.ensure_future(in_thread(copy))
        copying.add_done_callback(lambda _: copying.cancelled() or copying.exception())
        try:
            is_late = await trial.clock.outlasts(copying, _SECONDS_TO_COPY)
            if not is_late and isinstance(error := copying.exception(), OSError):
                raise error
            if is_late or await trial.clock.outlasts(process.exited, _SECONDS_TO_COPY):
                raise SandboxError(f"{transfer.path} was not copied within {_SECONDS_TO_COPY} s.")
        finally:
            if not process.exited.done():
                sandbox.send({"type": "kill", "key": process.key})
        trial.require_running()
        # A failure on either side also fails the other: its pipe breaks, or its stream ends early.
        code = 0
        with suppress(BrokenPipeError):
            code = await process.wait()
        await copying
        if code:
            raise SandboxError(f"{transfer.path} was not copied: the copying process was killed.")


async def hang_up(job: AsyncJob) -> None:
    """Ends a command as a closed terminal would, so that a server under nohup or setsid goes on.

    Harbor grades an agent whose time ran out, and under Docker the tests find its servers.
    """
    await job.signal(signal.SIGHUP)
    try:
        await job.wait(_SECONDS_TO_HANG_UP)
    except TimeoutError:
        await job.kill()


def _command(trial: Trial, call: Call) -> Command:
    # Harbor hands an agent the caller's own key. Where the proxy holds it, the stand-in will do.
    planted = {each.name: each.value for each in trial.credentials}
    reals = {} if trial.task.policy.replay else real_values(trial.task)

    def swapped(text: str) -> str:
        for name, real in reals.items():
            text = text.replace(real, planted[name])
        return text

    argv = [swapped(options.text_of(each, "The command")) for each in call.argv]
    env = {name: swapped(value) for name, value in options.variables_of(call.env).items()}
    return command_posing(trial, argv, call.cwd, env, call.user, call.service)
