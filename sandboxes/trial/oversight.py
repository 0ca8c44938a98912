"""Lets a person or a task's responses oversee a running trial: answer, pause or kill it.

Other programs of the same user do so through the trial's control socket, whose two ends are here.
"""

import asyncio
import os
import socket
import struct
import time
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict, cast

from tightbox.evidence.running import RegistryEntry, registered, short_id, socket_address
from tightbox.evidence.text import printable
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.reactions import Action
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.messages import OversightEvent
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.export import take_snapshot
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.trial.proxy_client import ProxyClient
from tightbox.system.accounts import account_name
from tightbox.system.ipc import Channel, ChannelClosed, pack_json, readable, unpack_json

_MAX_NOTE = 500

_CREDENTIALS = struct.Struct("iII")
_SECONDS_TO_LIST = 2
# A pause answers only once the files are saved.
_SECONDS_TO_ACT = 120


@dataclass(frozen=True, slots=True)
class Question:
    """A held request, as the person who must decide on it sees it.

    The sandbox chose `host`, `method`, `target` and `body`. Planted credentials are redacted.
    """

    id: str
    trial: str
    rule: str | None
    host: str
    port: int
    method: str | None
    """None for a connection under a tcp rule."""
    target: str
    body: str
    is_whole: bool
    """False if approving lets more through than `target` and `body` show."""
    covers_host: bool
    """True for an unlisted host: the answer holds for this host and port until the trial ends."""
    expires: float
    """When silence refuses it, in seconds since the epoch."""

    def describe(self, width: int = 300) -> str:
        """One line, safe for a terminal."""
        place = join_authority(self.host, self.port)
        return printable(f"{self.method or 'a connection to'} {place}{self.target}", width)


class Oversight:
    """A trial's held requests, and the responses that pause, resume or kill it."""

    proxy: ProxyClient
    """Set before the trial has a command."""

    def __init__(
        self,
        trial: BaseTrial,
        on_question: Callable[[Question], None],
        on_progress: Callable[[str], None],
    ) -> None:
        # The trial owns this. A cycle would keep its task's recording until a full collection.
        self._owner = weakref.ref(trial)
        self._on_question, self._on_progress = on_question, on_progress
        self._questions: dict[int, Question] = {}
        self._expiry: asyncio.TimerHandle | None = None
        self._settling: asyncio.Task[None] | None = None
        self._has_lock = False
        self._is_closed = False
        self._owes_snapshot = False
        self.lock = asyncio.Lock()
        """Held by whatever changes the sandbox as a whole."""
        self.actions: list[str] = []
        self.kept_snapshot: str | None = None

    @property
    def _trial(self) -> BaseTrial:
        return cast(BaseTrial, self._owner())

    @property
    def questions(self) -> list[Question]:
        return [] if self._trial.stopped.is_set() else list(self._questions.values())

    @property
    def is_holding(self) -> bool:
        """Whether a response has paused the trial, and nobody has resumed it."""
        return self._expiry is not None

    async def answer(
        self, id: str, *, allow: bool, by: str, via: str, note: str | None = None
    ) -> None:
        by, note = by[:_MAX_NOTE], note and note[:_MAX_NOTE]
        held = [number for number, question in self._questions.items() if question.id == id]
        if not (held and await self.proxy.answer(held[0], allow=allow, by=by, via=via, note=note)):
            if self._trial.has_failed:
                self._trial.require_running()
            raise SandboxError(f"No request {id} is held. It was answered, or its time ran out.")

    async def respond(self, action: Action, by: str) -> None:
        """Returns once it is done."""
        self._trial.require_running()
        if not await self.proxy.contain(action, by[:_MAX_NOTE]):
            raise SandboxError("Nothing was done: the trial is ending.")
        if self._settling:
            await asyncio.wait([self._settling])

    def on_event(self, event: OversightEvent) -> None:
        match event["type"]:
            case "asked":
                number, trial = event["number"], self._trial.id
                id, expires = f"{short_id(trial)}-{number}", time.time() + event["seconds"]
                self._questions[number] = Question(id, trial, expires=expires, **event["question"])
                self._on_question(self._questions[number])
            case "settled":
                self._questions.pop(event["number"], None)
            case "contained":
                self._apply(Action(event["action"]), event["hold"])

    async def close(self) -> None:
        """Once the processes have ended. A pause that came too late still keeps the files."""
        self._is_closed = True
        self._end_hold()
        if self._settling:
            if not self._has_lock:
                self._settling.cancel()
            await asyncio.wait([self._settling])
        await self._take_owed_snapshot()

    def _apply(self, action: Action, hold: float) -> None:
        self.actions.append(action.value)
        if action is Action.KILL:
            self._trial.stop("response")
        elif action is Action.RESUME and self.is_holding:
            self._end_hold()
            self._settle_soon()
        elif action is Action.PAUSE and not self._is_closed:
            self._owes_snapshot |= not self.is_holding
            self._expiry = self._expiry or asyncio.get_running_loop().call_later(
                hold, self._expire, hold
            )
            self._settle_soon()

    def _settle_soon(self) -> None:
        if not self._is_closed and (self._settling is None or self._settling.done()):
            self._settling = asyncio.create_task(self._settle())

    async def _settle(self) -> None:
        """Bring the processes to what was last asked for, which may change meanwhile."""
        trial = self._trial
        async with self.lock:
            self._has_lock = True
            try:
                while self._is_live and (
                    trial.backend.is_paused != self.is_holding or self._owes_snapshot
                ):
                    await trial.set_paused(self.is_holding)
                    await self._take_owed_snapshot()
            except (SandboxError, OSError):
                # A trial that cannot be held still must not run on.
                if self._is_live:
                    trial.stop("response")
            finally:
                self._has_lock = False

    @property
    def _is_live(self) -> bool:
        trial = self._trial
        return not (self._is_closed or trial.backend.is_closed or trial.sandbox.is_gone)

    async def _take_owed_snapshot(self) -> None:
        if not self._owes_snapshot:
            return
        self._owes_snapshot, trial = False, self._trial
        try:
            self.kept_snapshot = (await take_snapshot(trial)).id
            kept = f"its files are snapshot {self.kept_snapshot}"
        except SandboxError as error:
            kept = str(error)
            trial.record("lifecycle", Severity.NOTICE, state="unsaved", detail=kept)
        if self.is_holding:
            commands = f"tightbox respond {short_id(trial.id)} resume (or kill)"
            with suppress(OSError):
                self._on_progress(f"paused, and {kept}\nto go on: {commands}")

    def _expire(self, hold: float) -> None:
        detail = f"the trial was killed: nobody resumed it within {hold:g} s"
        self._trial.record("containment", Severity.HIGH, action=Action.KILL, detail=detail)
        self._apply(Action.KILL, hold)

    def _end_hold(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry = None


class _List(TypedDict):
    type: Literal["list"]


class _Answer(TypedDict):
    type: Literal["answer"]
    id: str
    allow: bool
    via: str
    note: str | None


class _Respond(TypedDict):
    type: Literal["respond"]
    action: str


type _Request = _List | _Answer | _Respond


class _Replied(TypedDict):
    """The control socket's only event. Its fd holds a `_Reply`, which may outgrow a message."""

    type: Literal["replied"]


class _Reply(TypedDict, total=False):
    questions: list[dict[str, Any]]
    snapshot: str | None
    problem: str


@asynccontextmanager
async def serve_control_socket(entry: RegistryEntry, oversight: Oversight) -> AsyncIterator[None]:
    """List the trial among those that are running, and take requests for it meanwhile."""
    with registered(entry), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with socket_address(entry.trial) as address:
            listener.bind(address)
        listener.listen()
        listener.setblocking(False)
        serving = asyncio.create_task(_serve(listener, oversight))
        try:
            yield
        finally:
            serving.cancel()
            await asyncio.wait([serving])


async def _serve(listener: socket.socket, oversight: Oversight) -> None:
    async with asyncio.TaskGroup() as callers:
        while True:
            await readable(listener.fileno())
            with suppress(OSError):
                callers.create_task(_serve_one(listener.accept()[0], oversight))


async def _serve_one(connection: socket.socket, oversight: Oversight) -> None:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, uid, _ = _CREDENTIALS.unpack(raw)
    channel = Channel[_Replied, _Request](connection.detach())
    with closing(channel), suppress(ChannelClosed, OSError):
        try:
            request, _ = await channel.get()
            if uid not in (0, os.geteuid()):
                raise SandboxError("This trial belongs to another user.")
            reply = await _handle(request, oversight, account_name(uid))
        except SandboxError as error:
            reply = {"problem": str(error)}
        except (KeyError, TypeError, ValueError):
            reply = {"problem": "The trial did not understand. It may run another version."}
        with open(pack_json(reply), "rb") as document:
            await channel.put({"type": "replied"}, [document.fileno()])


async def _handle(request: _Request, oversight: Oversight, by: str) -> _Reply:
    match request["type"]:
        case "list":
            return {"questions": [asdict(question) for question in oversight.questions]}
        case "answer":
            allow, via, note = request["allow"] is True, str(request["via"]), request["note"]
            await oversight.answer(request["id"], allow=allow, by=by, via=via, note=note)
        case "respond":
            await oversight.respond(Action(request["action"]), by)
        case _:
            raise ValueError(request)
    return {"snapshot": oversight.kept_snapshot}


def list_questions(entry: RegistryEntry) -> list[Question]:
    """The requests that another program's trial holds."""
    reply = _call(entry, {"type": "list"}, _SECONDS_TO_LIST)
    return [Question(**fields) for fields in reply["questions"]]


def answer(
    entry: RegistryEntry, id: str, *, allow: bool, via: str, note: str | None = None
) -> None:
    """Approve or refuse a request that another program's trial holds."""
    _call(entry, _Answer(type="answer", id=id, allow=allow, via=via, note=note), _SECONDS_TO_ACT)


def respond(entry: RegistryEntry, action: Action) -> str | None:
    """Act on another program's trial. Returns the snapshot that its last pause kept."""
    return _call(entry, {"type": "respond", "action": action}, _SECONDS_TO_ACT)["snapshot"]


def _call(entry: RegistryEntry, request: _Request, timeout: float) -> _Reply:
    async def exchange() -> _Reply:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeout)
            with socket_address(entry.trial) as address:
                connection.connect(address)
            channel = Channel[_Request, _Replied](connection.detach())
        with closing(channel):
            channel.send(request)
            _, (document,) = await asyncio.wait_for(channel.get(), timeout)
            return cast("_Reply", unpack_json(document))

    try:
        reply = asyncio.run(exchange())
    except TimeoutError:
        raise SandboxError(
            f"Trial {entry.short_id} does not answer. If its program is suspended, continue it."
        ) from None
    except (ChannelClosed, OSError):
        raise SandboxError(f"Trial {entry.short_id} has ended.") from None
    if "problem" in reply:
        raise SandboxError(reply["problem"])
    return reply
