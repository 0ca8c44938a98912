"""Sends one trial's requests to its session in the broker, and passes on the events."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tightbox.evidence.log import Event, Position
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.config import PolicyChange, ProxyConfig
from tightbox.proxy.messages import DIED, STALLED, OversightEvent, ProxyEvent, ProxyRequest
from tightbox.proxy.recorder import Recorder
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.system.ipc import close_all, pack_pickle
from tightbox.system.link import Link


class ProxyClient:
    """The supervisor's end of a `BrokerSession`. It is also its `recorder`'s log and listener."""

    size = 0

    def __init__(
        self,
        supervisor: Supervisor,
        config: ProxyConfig,
        log_fd: int,
        fds: Sequence[int],
        scanner: Scanner,
        on_alarm: Callable[[Event], None],
        on_failure: Callable[[str], None],
        on_stop: Callable[[], None],
        on_event: Callable[[OversightEvent], None],
    ) -> None:
        """`fds` are the mocks' files, if `config` has any, and then the gateway's listeners."""
        link, self._broker = supervisor.start_proxy(config, log_fd, fds)
        self._link = Link[ProxyRequest, ProxyEvent](link, self._handle, self._on_lost)
        self.recorder = Recorder(self, scanner, self)
        """For what happens outside the network."""
        self.parser_pid: int | None = None
        """Once the trial has a parser."""
        self._first_policy, self._has_responses = config.policy, bool(config.responses)
        self._on_alarm = on_alarm
        self._on_failure = on_failure
        self._on_stop = on_stop
        self._on_event = on_event
        self._replies: deque[asyncio.Future[int | None]] = deque()
        self._syncs: deque[asyncio.Event] = deque()
        self._end: asyncio.Future[Position | None] = asyncio.Future()
        self._takes_calls, self._is_finishing = True, False

    def append(
        self, type: str, severity: Severity, fields: dict[str, Any], more_follow: bool = False
    ) -> int:
        self._link.send(
            {"type": "record", "event_type": type, "severity": severity, "fields": fields}
        )
        if not more_follow:
            # The command that it announces may make its first request before this turn is over.
            self._link.flush()
        return 0  # The broker fills in `follows`, the only reference that is made here.

    def respond(self, severity: Severity, pattern: str | None) -> None:
        if self._has_responses:
            self._link.send({"type": "respond", "severity": severity})

    def would_respond(self, alarms: list[Severity]) -> bool:
        return False

    def move(self, watched: Sequence[Credential], scanner: Scanner, fds: Sequence[int]) -> None:
        """Serve the trial's next sandbox, through these listeners."""
        self.recorder.scanner = scanner
        self._link.send({"type": "move"}, [pack_pickle(tuple(watched)), *map(os.dup, fds)])
        self._link.flush()

    async def keep_order(self) -> None:
        """Returns once nothing that the sandbox does can be logged ahead of the records so far."""
        # A parser's events take another way to the broker. Before there is one, none can overtake.
        if self.parser_pid and self._takes_calls:
            self._syncs.append(synced := asyncio.Event())
            self._link.send({"type": "sync"})
            self._link.flush()
            await synced.wait()

    async def flush(self) -> None:
        """Returns once all that was requested so far is in the log."""
        await self._call({"type": "flush"})

    async def attach(self) -> None:
        """Returns once the trial has a parser, or has failed."""
        self._link.send({"type": "attach"})
        await self.flush()

    async def hide(self, secret: str) -> None:
        """Returns once no later event can hold it."""
        if secret not in self.recorder.secrets:
            self.recorder.secrets.add(secret)
            self._link.send({"type": "hide", "secret": secret})
        await self.flush()

    async def change_policy(self, policy: Policy) -> int:
        """Returns how many open connections were cut, once they have been."""
        change = PolicyChange.between(self._first_policy, policy)
        pickles = [pack_pickle(change), pack_pickle(policy.destinations())]
        if (cut := await self._call({"type": "change"}, pickles)) is None:
            raise SandboxError("The policy was not changed: the trial's network has closed.")
        return cut

    async def answer(
        self, number: int, *, allow: bool, by: str, via: str, note: str | None
    ) -> bool:
        """Allow or refuse a held request. Returns whether it was still held."""
        reply = await self._call(
            {"type": "answer", "number": number, "allow": allow, "by": by, "via": via, "note": note}
        )
        return bool(reply)

    async def contain(self, action: str, by: str) -> bool:
        """Cut, pause, kill or resume. Returns whether the proxy was still there to do it."""
        return await self._call({"type": "contain", "action": action, "by": by}) is not None

    async def finish(self) -> Position | None:
        """Once the sandbox is gone: where the log ends, or None if the broker cannot say."""
        self.recorder.count_repeats()
        self._link.send({"type": "finish"})
        self._takes_calls, self._is_finishing = False, True
        try:
            return await self._end
        finally:
            self._link.close()
            self._drop_replies()
            # These lead back to the trial, which is to be freed as soon as its owner drops it.
            self._on_alarm = self._on_failure = self._on_stop = self._on_event = _ignore
            self._first_policy = Policy()

    async def _call(self, request: ProxyRequest, fds: Sequence[int] = ()) -> int | None:
        """Returns the reply's result, or None if the session has failed or ended."""
        if not self._takes_calls:
            close_all(fds)
            return None
        self._replies.append(asyncio.get_running_loop().create_future())
        self._link.send(request, fds)
        return await asyncio.shield(self._replies[-1])

    def _handle(self, event: ProxyEvent, _: list[int]) -> None:
        match event["type"]:
            case "done" if not self._is_finishing:
                self._on_lost()
            case "done":
                self._conclude(Position(event["count"], event["digest"], event["size"]))
            case "alarm":
                self._on_alarm(event["event"])
            case "attached":
                self.parser_pid = event["pid"]
            case "synced" if self._syncs:
                self._syncs.popleft().set()
            case "stopped":
                self._on_stop()
            case "failed":
                self._fail(event["problem"])
            case "asked" | "settled" | "contained":
                self._on_event(event)
            case "reply" if self._replies:
                self._replies.popleft().set_result(event["result"])

    def _on_lost(self) -> None:
        self._fail(STALLED if self._broker.has_stalled else DIED)
        self._conclude(None)

    def _conclude(self, end: Position | None) -> None:
        self._link.close()
        if not self._end.done():
            self._end.set_result(end)

    def _fail(self, problem: str) -> None:
        self._takes_calls = False
        self._drop_replies()
        self._on_failure(problem)

    def _drop_replies(self) -> None:
        while self._replies:
            self._replies.popleft().set_result(None)
        while self._syncs:
            self._syncs.popleft().set()


def _ignore(*_: object) -> None:
    pass
