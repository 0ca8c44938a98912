"""The supervisor's client for a sandbox's PID 1, on either backend."""

import asyncio
import errno
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from tightbox.sandboxes import messages
from tightbox.sandboxes.aio import in_task
from tightbox.sandboxes.errors import CommandError, SandboxError
from tightbox.sandboxes.init.command import NOT_A_PLAIN_FILE, Command
from tightbox.sandboxes.messages import Exited, InitEvent, InitRequest, SandboxEvent
from tightbox.system.ipc import ChannelClosed, close_all, pack_pickle
from tightbox.system.syscalls import closing_fd

LOST = "The sandbox ended unexpectedly."

_SECONDS_TO_CLEAR = 5

type _Answer = tuple[messages.Started | messages.Refused | messages.Done, list[int]]


@dataclass(frozen=True, slots=True)
class Process:
    """A command in a sandbox. Whoever started it closes its three streams."""

    command: Command
    key: int
    stdin: int
    stdout: int
    stderr: int
    exited: asyncio.Future[Exited | None]

    async def wait(self) -> int:
        report = await asyncio.shield(self.exited)
        if report is None:
            raise SandboxError(LOST)
        if report["failure"]:
            raise _not_started(self.command, *report["failure"])
        return int(report["code"])


class ClientChannel(Protocol):
    """The supervisor's link to PID 1: a `Channel`, or a container's mux."""

    async def put(self, message: InitRequest, fds: Sequence[int] = ()) -> None: ...

    async def get(self) -> tuple[InitEvent, list[int]]: ...


class InitClient(ABC):
    """Starts and signals a sandbox's commands. Each backend adds how the sandbox is ended."""

    def __init__(self, channel: ClientChannel, on_event: Callable[[SandboxEvent], None]) -> None:
        self._channel = channel
        self._on_event = on_event
        self.usage: messages.Usage | None = None
        """As last reported."""
        self._keys = itertools.count()
        self._answers: dict[int, asyncio.Future[_Answer | None]] = {}
        self._exits: dict[int, asyncio.Future[Exited | None]] = {}
        self._discarding: asyncio.Task[None] | None = None
        self._sending: set[asyncio.Task[None]] = set()
        self._listening = asyncio.create_task(self._listen())

    @property
    def is_gone(self) -> bool:
        return self._discarding is not None or self._listening.done()

    async def start(self, command: Command) -> Process:
        # Once PID 1 has been asked there will be a process, which must not be left unowned.
        return await in_task(self._start(command), undo=self._abandon)

    def _abandon(self, process: Process) -> None:
        self.send({"type": "kill", "key": process.key})
        close_all([process.stdout, process.stderr])
        # The end of its input would tell it that it has all of it.
        process.exited.add_done_callback(lambda _: os.close(process.stdin))

    async def _start(self, command: Command) -> Process:
        if self._discarding:
            # PID 1 may yet start it, and it would then seem to have had its chance.
            raise SandboxError(LOST)
        key = next(self._keys)
        exited = self._exits[key] = asyncio.get_running_loop().create_future()
        with closing_fd(pack_pickle(command)) as pickled:
            answer = await self._ask({"type": "start", "key": key}, key, [pickled])
        event, streams = answer or (None, [])
        if event is None or event["type"] == "refused":
            self._exits.pop(key, None)
            raise SandboxError(f"The command did not start: {event['problem']}." if event else LOST)
        stdin, stdout, stderr = streams
        return Process(command, key, stdin, stdout, stderr, exited)

    async def signal(self, process: Process, number: int) -> None:
        await self.request({"type": "signal", "key": process.key, "signal": number})

    async def request(self, request: InitRequest) -> None:
        """Returns once PID 1 has handled it, or has gone."""
        request = request.copy()
        ticket = request["ticket"] = next(self._keys)
        await self._ask(request, ticket, [])

    def send(self, request: InitRequest) -> None:
        """A request that nobody waits for, so no cancelling can keep it from PID 1."""
        self._sending.add(sending := asyncio.create_task(self.request(request)))
        sending.add_done_callback(self._sending.discard)

    def begin_discarding(self) -> asyncio.Task[None]:
        if self._discarding is None:
            self._discarding = asyncio.create_task(self._discard())
        return self._discarding

    async def discard(self) -> None:
        """End every process inside, and wait until the kernel has removed the last."""
        await asyncio.shield(self.begin_discarding())

    @abstractmethod
    async def release(self) -> None:
        """Discard its files too."""

    @abstractmethod
    async def _end(self) -> None:
        """Kill PID 1, whatever state it is in, and wait for that."""

    async def _discard(self) -> None:
        # PID 1 is asked first, so that it can report the exits and what was used.
        with suppress(TimeoutError):
            await asyncio.wait_for(self.request({"type": "clear"}), _SECONDS_TO_CLEAR)
            await self._after_clearing()
        await self._end()

    async def _after_clearing(self) -> None:  # noqa: B027
        """As the sandbox ends: only PID 1 is left, if that."""

    async def _ask(self, request: InitRequest, key: int, fds: list[int]) -> _Answer | None:
        if self._listening.done():
            return None
        self._answers[key] = asyncio.get_running_loop().create_future()
        answer = self._answers[key]
        with suppress(ChannelClosed):
            await self._channel.put(request, fds)
        return await asyncio.shield(answer)

    async def _listen(self) -> None:
        has_expired = False
        try:
            while True:
                event, fds = await self._channel.get()
                if event["type"] == "done" or event["type"] == "expired":
                    self.usage = event["usage"]
                match event["type"]:
                    case "exited":
                        self._exits.pop(event["key"]).set_result(event)
                    case "started" | "refused" | "done":
                        self._answers.pop(event["key"]).set_result((event, fds))
                    case _:
                        has_expired |= event["type"] == "expired"
                        self._on_event(event)
        except (ChannelClosed, KeyError, TypeError):
            # A PID 1 that talks nonsense is as good as dead.
            if not (has_expired or self._discarding):
                self._on_event({"type": "lost"})
        finally:
            for answer in self._answers.values():
                answer.set_result(None)
            for exit_ in self._exits.values():
                exit_.set_result(None)
            self._on_event = lambda _: None  # It leads back to the trial, which owns this.


def _not_started(command: Command, step: str, code: int) -> Exception:
    cause = os.strerror(code)
    if step == "transfer" and command.transfer:
        cause = "Not a regular file" if code == NOT_A_PLAIN_FILE else cause
        return OSError(code, cause, command.transfer.path)
    if step == "user":
        if code == errno.ENOENT:
            return ValueError(f"The sandbox has no user {command.user!r}.")
        return SandboxError(
            f"The sandbox cannot have the user {command.user!r}. It has one user unless tightbox "
            "runs as root, or with newuidmap and a range in /etc/subuid and /etc/subgid."
        )
    if step == "folder":
        return CommandError(f"cannot enter {command.cwd}: {cause}", 126)
    if step != "execute":
        return SandboxError(f"The command could not be prepared: {cause}.")
    program = command.argv[0] or "sh"
    if code == errno.ENOENT:
        return CommandError(f"{program}: command not found in the sandbox", 127)
    return CommandError(f"{program}: {cause}", 126)


@dataclass(frozen=True, slots=True)
class ExecTarget:
    """Where a command runs: the trial's sandbox, or one of its Compose services."""

    sandbox: InitClient
    folder: str
    user: str | None = None
    variables: Mapping[str, str] | None = field(default=None, repr=False)
    """In place of the trial's own."""
    overrides: Mapping[str, str] = field(default_factory=dict, repr=False)
    """These win over the variables that describe the user."""
