"""Sends one trial's requests to its session in the proxy worker, and passes on the events."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

from tightbox.evidence.log import Event, Position
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Verdict
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.config import PolicyChange
from tightbox.proxy.messages import ClientChannel, OversightEvent, ProxyRequest
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.ipc import ChannelClosed, close_all, pack_pickle

_FINISH_SECONDS = 60


class ProxyClient:
    """The supervisor's end of a `ProxySession`. Requests are queued, and sent in order."""

    def __init__(
        self,
        channel: ClientChannel,
        on_alarm: Callable[[Event], None],
        on_failure: Callable[[str], None],
        on_stop: Callable[[], None],
        on_event: Callable[[OversightEvent], None],
    ) -> None:
        self._channel = channel
        self._on_alarm = on_alarm
        self._on_failure = on_failure
        self._on_stop = on_stop
        self._on_event = on_event
        self._requests: asyncio.Queue[tuple[ProxyRequest, Sequence[int]]] = asyncio.Queue()
        self._replies: deque[asyncio.Future[int | None]] = deque()
        self._has_failed = False
        self._is_finishing = False
        self._sender = asyncio.create_task(self._send_requests())
        self._receiver = asyncio.create_task(self._receive_events())

    def record(self, type: str, severity: Severity, **fields: object) -> None:
        """Have the worker, which holds the log, write an event."""
        self._send({"type": "record", "event_type": type, "severity": severity, "fields": fields})

    def report_leak(
        self, finding: Finding, where: str, verdict: Verdict, severity: Severity = Severity.CRITICAL
    ) -> None:
        """Have the worker log a planted credential that was found outside the network."""
        self._send(
            {
                "type": "leak",
                "finding": asdict(finding),
                "where": where,
                "verdict": verdict,
                "severity": severity,
            }
        )

    def move(self, watched: Sequence[Credential], listeners: Sequence[int]) -> None:
        """Serve the trial's next sandbox."""
        self._send({"type": "move"}, [pack_pickle(tuple(watched)), *map(os.dup, listeners)])

    async def flush(self) -> None:
        """Returns once all that was requested so far is in the log."""
        await self._call({"type": "flush"})

    async def change_policy(self, change: PolicyChange) -> int:
        """Returns how many open connections were cut, once they have been."""
        if (cut := await self._call({"type": "change"}, [pack_pickle(change)])) is None:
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
        """Cut, pause, kill or resume. Returns whether the worker was still there to do it."""
        return await self._call({"type": "contain", "action": action, "by": by}) is not None

    async def finish(self) -> Position | None:
        """Once the sandbox is gone: where the log ends, or None if the worker cannot say."""
        self._send({"type": "finish"})
        self._is_finishing = True
        try:
            return await asyncio.wait_for(self._receiver, _FINISH_SECONDS)
        except TimeoutError:
            self._on_failure("The proxy stopped answering.")
            return None
        finally:
            self._sender.cancel()
            await asyncio.wait([self._sender])
            while not self._requests.empty():
                close_all(self._requests.get_nowait()[1])
            self._channel.close()

    async def _call(self, request: ProxyRequest, fds: Sequence[int] = ()) -> int | None:
        """Returns the reply's result, or None if the session has failed or ended."""
        if self._has_failed or self._is_finishing or self._receiver.done():
            close_all(fds)
            return None
        self._replies.append(asyncio.get_running_loop().create_future())
        self._send(request, fds)
        return await asyncio.shield(self._replies[-1])

    def _send(self, request: ProxyRequest, fds: Sequence[int] = ()) -> None:
        self._requests.put_nowait((request, fds))

    async def _send_requests(self) -> None:
        while True:
            request, fds = await self._requests.get()
            try:
                with suppress(ChannelClosed):
                    await self._channel.put(request, fds)
            finally:
                close_all(fds)

    async def _receive_events(self) -> Position | None:
        try:
            while True:
                event, _ = await self._channel.get()
                match event["type"]:
                    case "done":
                        return Position(event["count"], event["digest"], event["size"])
                    case "alarm":
                        self._on_alarm(event["event"])
                    case "stopped":
                        self._on_stop()
                    case "failed":
                        self._fail(event["problem"])
                    case "asked" | "settled" | "contained":
                        self._on_event(event)
                    case "reply" if self._replies:
                        self._replies.popleft().set_result(event["result"])
        except ChannelClosed:
            self._fail("The proxy died, which closed the sandbox's network.")
            return None
        finally:
            self._drop_replies()

    def _fail(self, problem: str) -> None:
        self._has_failed = True
        self._drop_replies()
        self._on_failure(problem)

    def _drop_replies(self) -> None:
        while self._replies:
            self._replies.popleft().set_result(None)
