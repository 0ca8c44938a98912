"""The supervisor's side of a worker's post: orders to it, and its alarms and reports."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tightbox.evidence.log import Event, Position
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Severity, Verdict
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.scanner import Finding
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.ipc import Channel, ChannelClosed, Message, close_all, pack_pickle

_FINISH_SECONDS = 60


class ProxyClient:
    def __init__(
        self,
        channel: Channel[Any, Any],
        on_alarm: Callable[[Event], None],
        on_failure: Callable[[str], None],
        on_stop: Callable[[], None],
        on_news: Callable[[Message], None] = lambda _: None,
    ) -> None:
        self._channel = channel
        self._on_alarm = on_alarm
        self._on_failure = on_failure
        self._on_stop = on_stop
        self._on_news = on_news
        self._orders: asyncio.Queue[tuple[Message, Sequence[int]]] = asyncio.Queue()
        self._answers: deque[asyncio.Future[Message | None]] = deque()
        self._has_failed = False
        self._is_finishing = False
        self._sending = asyncio.create_task(self._send())
        self._listening = asyncio.create_task(self._listen())

    def record(self, type: str, severity: Severity, **fields: object) -> None:
        """Have the worker, which holds the log, write an event."""
        self._order({"do": "record", "type": type, "severity": severity, "fields": fields})

    def report_leak(self, finding: Finding, where: str, verdict: Verdict = Verdict.ALLOWED) -> None:
        found = {"credential": finding.credential, "encoding": finding.encoding}
        self._order({"do": "leak", "where": where, "verdict": verdict, **found})

    def move(self, watched: Sequence[Credential], listeners: Sequence[int]) -> None:
        """Police the trial's next sandbox."""
        self._order({"do": "move"}, [pack_pickle(tuple(watched)), *map(os.dup, listeners)])

    async def flush(self) -> None:
        """Returns once all that was ordered so far is in the log."""
        await self._ask({"do": "flush"})

    async def change_policy(self, policy: Policy) -> int:
        """Returns how many open connections were cut, once they have been."""
        if answer := await self._ask({"do": "change"}, [pack_pickle(policy)]):
            return int(answer["cut"])
        raise SandboxError("The policy was not changed: the trial's network has closed.")

    async def answer(self, number: int, **answer: object) -> bool:
        """Returns whether the request was still held."""
        reply = await self._ask({"do": "answer", "number": number, "answer": answer})
        return bool(reply and reply["was_open"])

    async def contain(self, action: str, by: str) -> bool:
        """Returns whether the worker was still there to do it."""
        return await self._ask({"do": "contain", "action": action, "by": by}) is not None

    async def finish(self) -> Position | None:
        """Once the sandbox is gone: where the log ends, or None if the worker cannot say."""
        self._order({"do": "finish"})
        self._is_finishing = True
        try:
            return await asyncio.wait_for(self._listening, _FINISH_SECONDS)
        except TimeoutError:
            self._on_failure("The proxy stopped answering.")
            return None
        finally:
            self._sending.cancel()
            await asyncio.wait([self._sending])
            while not self._orders.empty():
                close_all(self._orders.get_nowait()[1])
            self._channel.close()

    async def _ask(self, order: Message, fds: Sequence[int] = ()) -> Message | None:
        if self._has_failed or self._is_finishing or self._listening.done():
            close_all(fds)
            return None
        self._answers.append(asyncio.get_running_loop().create_future())
        self._order(order, fds)
        return await asyncio.shield(self._answers[-1])

    def _order(self, order: Message, fds: Sequence[int] = ()) -> None:
        self._orders.put_nowait((order, fds))

    async def _send(self) -> None:
        while True:
            order, fds = await self._orders.get()
            try:
                with suppress(ChannelClosed):
                    await self._channel.put(order, fds)
            finally:
                close_all(fds)

    async def _listen(self) -> Position | None:
        try:
            while (message := (await self._channel.get())[0])["is"] != "done":
                match message["is"]:
                    case "alarm":
                        self._on_alarm(message["event"])
                    case "stopped":
                        self._on_stop()
                    case "changed" | "flushed" | "answered" if self._answers:
                        self._answers.popleft().set_result(message)
                    case "failed":
                        self._fail(message["problem"])
                    case _:
                        self._on_news(message)
            return Position(**message["position"])
        except ChannelClosed:
            self._fail("The proxy died, which closed the sandbox's network.")
            return None
        finally:
            self._drop_answers()

    def _fail(self, problem: str) -> None:
        self._has_failed = True
        self._drop_answers()
        self._on_failure(problem)

    def _drop_answers(self) -> None:
        while self._answers:
            self._answers.popleft().set_result(None)
