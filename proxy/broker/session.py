"""One trial in the broker: its log, and all that passes between its supervisor and its parser.

The broker keeps the gateway's listeners, unread, until the sandbox sends something. Only then does
the trial get a parser. Whatever a parser says is checked here, and one that asks for more than the
policy allows is killed.
"""

import asyncio
import math
import os
import select
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self, cast, get_type_hints

from tightbox.evidence.errors import LogError
from tightbox.evidence.log import Event, is_alarm
from tightbox.netpolicy.decision import Verdict
from tightbox.netpolicy.reactions import Action
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker.config import BrokerConfig
from tightbox.proxy.broker.dialler import Forbidden, UpstreamError, cause_of
from tightbox.proxy.broker.handlers import HandlerProcesses
from tightbox.proxy.broker.parsers import Parser, ParserPool
from tightbox.proxy.messages import (
    DIED,
    FromParser,
    HeldRequest,
    ProxyEvent,
    ProxyRequest,
    Record,
    ToParser,
    problem_of,
    quoted_problem,
)
from tightbox.system.ipc import close_all, unpack_pickle
from tightbox.system.link import Link, link_pair

_ANSWER_SECONDS = 60
_SILENT = "The proxy stopped answering."
# A parser stops sending anything out at half of this.
_MAX_LOG = 512 * 1024 * 1024
_MAX_PENDING_CALLS = 4096
# A parser keeps well within both.
_MAX_QUESTIONS, _MAX_SHOWN = 256, 8192
_PACKETS_TO_CATCH_UP = 16
_ORDERS = ("change", "contain")
_CALLS = (*_ORDERS, "answer", "flush")
_QUESTION = get_type_hints(HeldRequest)
_TAKEN_OVER = "The proxy's parser {}, so it may have been taken over. It was killed."
_FILTER_ONLY = "the host granted the proxy's parser no namespaces, so only seccomp confines it"

type _Result = tuple[Any, list[int]]


class BrokerSession:
    def __init__(
        self,
        link: int,
        config: BrokerConfig,
        log_fd: int,
        files: list[int],
        gateway: list[int],
        pool: ParserPool,
        registry: set[Self],
    ) -> None:
        """`files` go to the parser unopened. It is in `registry` until it gives the log back."""
        self._supervisor = Link[ProxyEvent, ProxyRequest](link, self._on_request, self.abandon)
        self._confinement, self._pool, self._registry = config.confinement, pool, registry
        self._log_fd, self._files, self._gateway = log_fd, files, gateway
        self._log = config.open_log(log_fd)
        self._intake = config.make_intake(self._log)
        self._dialler = config.make_dialler(self._log)
        self._handlers = HandlerProcesses(config.programs)
        self._parser: Parser | None = None
        self._link: Link[ToParser, FromParser] | None = None
        self._unanswered: deque[ProxyRequest] = deque()
        self._due: deque[asyncio.TimerHandle] = deque()
        """For each unanswered request that changes what the trial may do, its time limit."""
        self._told: set[str] = set()
        """Of the reports that the supervisor need hear only once."""
        self._last_asked = self._last_contained = 0
        self._last_leading = 0
        """The `seq` of the supervisor's last leak that named `others`, which it cannot know."""
        self._is_order_done = False
        """Whether the parser has taken the action that the first unanswered request asks for."""
        self._questions: dict[int, tuple[int, tuple[str, int] | None]] = {}
        """By its event: the parser's number for a held request, and any unlisted host."""
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._deadline: asyncio.TimerHandle | None = None
        self._has_failed = False
        registry.add(self)
        for fd in gateway:
            asyncio.get_running_loop().add_reader(fd, self._guarded, self._attach)
        if config.needs_parser:
            self._guarded(self._attach)

    def abandon(self) -> None:
        """The supervisor is gone. Close the network, and log what only the parser knows."""
        self._dialler.is_cut = True
        self._finish({"type": "abandon"})

    def _guarded(self, step: Callable[..., object], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self._fail(problem_of(error))

    def _on_request(self, request: ProxyRequest, fds: list[int]) -> None:
        self._guarded(self._handle_request, request, fds)

    def _handle_request(self, request: ProxyRequest, fds: list[int]) -> None:
        if request["type"] in ("flush", "finish") and self._has_traffic():
            self._guarded(self._attach)
        match request["type"]:
            case "record":
                self._record(request)
                return
            case "sync":
                self._supervisor.send({"type": "synced"})
                return
            case "finish":
                self._finish(request)
                return
            case "flush" if not self._link:
                self._supervisor.send({"type": "reply", "result": True})
                return
            case "change":
                self._dialler.destinations = unpack_pickle(fds.pop())
            case "contain" if request["action"] != Action.RESUME:
                self._dialler.is_cut = True
            case "answer":
                request["number"], place = self._questions.get(request["number"], (0, None))
                if place and request["allow"]:
                    self._dialler.approved.add(place)
        self._guarded(self._attach)
        if self._link is None or request["type"] == "attach":
            close_all(fds)
            return
        if request["type"] in _CALLS:
            self._unanswered.append(request)
        if request["type"] in _ORDERS:
            self._due.append(self._time_limit())
        self._link.send(request, fds)

    def _record(self, request: Record) -> None:
        fields = request["fields"]
        if "follows" in fields:
            fields["follows"] = self._last_leading
        else:
            # What the parser has already said came first.
            for _ in range(_PACKETS_TO_CATCH_UP):
                if not (self._link and self._link.read()):
                    break
        event = self._log.append(request["event_type"], Severity(request["severity"]), **fields)
        if "others" in fields:
            self._last_leading = event["seq"]
        self._report(event)

    def _has_traffic(self) -> bool:
        waiting = select.poll()
        for fd in self._gateway:
            waiting.register(fd, select.POLLIN)
        return bool(waiting.poll(0))

    def _attach(self) -> None:
        if self._parser or self._has_failed:
            return
        self._parser = self._pool.choose(self._confinement)
        self._parser.trials.add(self._fail)
        ours, theirs = link_pair()
        self._link = Link(ours, self._on_message, self._on_parser_lost, is_trusted=False)
        # The listeners alone keep the gateway alive, so a dead parser means no link.
        self._parser.open(self._log.position.size, [theirs, *self._give_up_fds()])

    def _give_up_fds(self) -> list[int]:
        for fd in self._gateway:
            asyncio.get_running_loop().remove_reader(fd)
        fds, self._files, self._gateway = [*self._files, *self._gateway], [], []
        return fds

    def _on_parser_lost(self) -> None:
        assert self._parser is not None
        self._parser.catch_up()
        # One that is still alive has broken the link, and must not be given another trial.
        self._parser.end(DIED)

    def _on_message(self, message: FromParser, fds: list[int]) -> None:
        close_all(fds)
        try:
            self._handle_message(message)
        except LogError as error:
            self._fail(str(error))
        except Exception:
            self._kill_parser("sent a message that no parser sends")

    def _handle_message(self, message: object) -> None:
        assert self._link is not None
        dialler, tell = self._dialler, self._supervisor.send
        if self._log.position.size > _MAX_LOG:
            raise ValueError
        match message:
            case {"type": "event", "of": str(kind), "severity": str(level), "fields": dict(fields)}:
                if "by" in fields and not any("by" in each for each in self._unanswered):
                    raise ValueError("no person has acted")
                self._report(self._intake.append(kind, level, fields))
            case {"type": "sync"}:
                self._link.send({"type": "synced"})
            case {"type": "resolve", "id": int(id), "host": str(host), "port": int(port)}:
                self._call(id, partial(self._resolve, host, port))
            case {
                "type": "dial",
                "id": int(id),
                "host": str(host),
                "port": int(port),
                "tickets": dict(tickets),
                "tunnel": bool(tunnel),
            }:
                self._call(id, partial(self._dial, host, port, tickets, tunnel))
            case {
                "type": "forward",
                "id": int(id),
                "host": str(host),
                "port": int(port),
                "address": str(address),
            }:
                self._call(id, partial(self._forward, host, address, port))
            case {"type": "start_handler", "id": int(id), "kind": "handle" | "render" as kind}:
                self._call(id, partial(self._start_handler, kind))
            case {"type": "stop_handler", "kind": str(kind)}:
                self._handlers.stop(kind)
            case {"type": "cancel", "id": int(id)}:
                if id in self._tasks:
                    self._tasks[id].cancel()
            case {"type": "opened"} if self._parser and "attached" not in self._told:
                self._parser.catch_up()
                if not self._parser.has_namespaces:
                    facts = {"state": "filter-only", "detail": _FILTER_ONLY}
                    self._log.append("lifecycle", Severity.NOTICE, **facts)
                self._tell_once({"type": "attached", "pid": self._parser.pid})
            case {"type": "reply", "result": int(result)}:
                self._take_reply(result)
            case {"type": "asked", "number": int(number), "seconds": s, "question": dict(shown)}:
                self._ask(number, _duration(s), shown)
            case {"type": "settled", "number": int(number)}:
                del self._questions[seq := self._intake.seq_of(number)]
                tell({"type": "settled", "number": seq})
            case {"type": "contained", "action": str(action), "hold": hold}:
                self._contain(Action(action), _duration(hold))
            case {"type": "stopped"}:
                dialler.is_cut = True
                self._tell_once({"type": "stopped"})
            case {"type": "failed", "problem": str(problem)}:
                dialler.is_cut = True
                self._tell_once({"type": "failed", "problem": quoted_problem(problem)})
            case {"type": "finished"} if self._deadline:
                self._end()
            case _:
                raise ValueError

    def _report(self, event: Event) -> None:
        if is_alarm(event):
            self._supervisor.send({"type": "alarm", "event": event})

    def _tell_once(self, event: ProxyEvent) -> None:
        if event["type"] not in self._told:
            self._told.add(event["type"])
            self._supervisor.send(event)

    def _take_reply(self, result: int) -> None:
        kind = self._unanswered.popleft()["type"]
        if kind == "contain" and not self._is_order_done:
            raise ValueError("it passed over a person's order")
        if kind in _ORDERS:
            self._due.popleft().cancel()
        self._is_order_done = False
        self._supervisor.send({"type": "reply", "result": result})

    def _ask(self, number: int, seconds: float, shown: dict[str, Any]) -> None:
        if shown.keys() != _QUESTION.keys():
            raise ValueError
        if not all(isinstance(value, _QUESTION[name]) for name, value in shown.items()):
            raise ValueError
        question, seq = cast(HeldRequest, shown), self._intake.seq_of(number)
        # A second question under one number could take the answer that was meant for the first.
        if number <= self._last_asked:
            raise ValueError
        size = sum(len(str(value)) for value in shown.values())
        if len(self._questions) >= _MAX_QUESTIONS or size > _MAX_SHOWN:
            raise ValueError
        self._last_asked = number
        place = (question["host"], question["port"]) if question["covers_host"] else None
        self._questions[seq] = number, place
        self._supervisor.send(
            {"type": "asked", "number": seq, "seconds": seconds, "question": question}
        )

    def _contain(self, action: Action, hold: float) -> None:
        """A parser may cut the network by itself, but only a person can restore it."""
        if self._intake.count == self._last_contained:
            raise ValueError("it logged nothing of it")
        self._last_contained = self._intake.count
        asked = [each["action"] if each["type"] == "contain" else None for each in self._unanswered]
        is_ordered = asked[:1] == [action] and not self._is_order_done
        if action is Action.RESUME and not is_ordered:
            raise ValueError("nobody asked for it")
        self._is_order_done |= is_ordered
        last = next(filter(None, reversed(asked)), None)
        is_open = action is Action.RESUME and last == action and not self._deadline
        self._dialler.is_cut = not is_open
        self._supervisor.send({"type": "contained", "action": action, "hold": hold})

    async def _resolve(self, host: str, port: int) -> _Result:
        return await self._dialler.resolve(host, port), []

    async def _dial(self, host: str, port: int, tickets: dict[str, str], tunnel: bool) -> _Result:
        sock, address = await self._dialler.dial(host, port, tickets, tunnel=tunnel)
        return address, [sock.detach()]

    async def _forward(self, host: str, address: str, port: int) -> _Result:
        return address, [(await self._dialler.forward(host, address, port)).detach()]

    async def _start_handler(self, kind: str) -> _Result:
        try:
            return None, [await self._handlers.start(kind)]
        except OSError as error:
            raise UpstreamError(cause_of(error)) from error

    def _call(self, id: int, work: Callable[[], Awaitable[_Result]]) -> None:
        if id in self._tasks:
            raise ValueError
        if len(self._tasks) >= _MAX_PENDING_CALLS and self._link:
            problem = "too many connections are being made at once"
            self._link.send({"type": "result", "id": id, "value": None, "problem": problem})
            return
        loop = asyncio.get_running_loop()
        task = asyncio.Task(self._answer(id, work), loop=loop, eager_start=True)
        if not task.done():
            self._tasks[id] = task
            task.add_done_callback(lambda _: self._tasks.pop(id))

    async def _answer(self, id: int, work: Callable[[], Awaitable[_Result]]) -> None:
        link, rules, problem = self._link, self._dialler.destinations, None
        # It may have asked before it heard that the policy had changed.
        is_behind = any(each["type"] in _ORDERS for each in self._unanswered)
        value, fds = None, list[int]()
        try:
            value, fds = await work()
        except UpstreamError as error:
            problem = str(error)
        except Forbidden as refusal:
            problem = "the policy changed"
            if not (is_behind or self._dialler.is_cut or rules is not self._dialler.destinations):
                self._guarded(self._refuse, refusal)
        except (LogError, RuntimeError) as error:  # The host has no room, or no thread to spare.
            self._fail(problem_of(error))
        except Exception:
            self._kill_parser("sent a message that no parser sends")
        assert link is not None
        link.send({"type": "result", "id": id, "value": value, "problem": problem}, fds)

    def _refuse(self, refusal: Forbidden) -> None:
        what = "asked for a connection that the policy forbids"
        fields = {"verdict": Verdict.DENIED, **refusal.fields, "detail": f"the parser {what}"}
        with suppress(LogError):
            self._report(self._log.append("connection", Severity.CRITICAL, **fields))
        self._kill_parser(what)

    def _kill_parser(self, cause: str) -> None:
        assert self._parser is not None
        self._parser.end(_TAKEN_OVER.format(cause))

    def _fail(self, problem: str) -> None:
        """The network closes. The supervisor's own events are still logged, if any can be."""
        if self._link:
            link, self._link = self._link, None
            link.close()
        if not self._has_failed:
            self._has_failed = True
            self._supervisor.send({"type": "failed", "problem": problem})
            self._release()
        if self._deadline:
            self._end()

    def _finish(self, request: ToParser) -> None:
        if self._link is None:
            self._end()
        elif self._deadline is None:
            self._link.send(request)
            self._deadline = self._time_limit()

    def _time_limit(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_ANSWER_SECONDS, self._fail, _SILENT)

    def _release(self) -> None:
        close_all(self._give_up_fds())
        self._handlers.close()
        self._dialler.close()
        for task in self._tasks.values():
            task.cancel()
        for timer in self._due:
            timer.cancel()
        if self._parser:
            self._parser.trials.discard(self._fail)
        if self._link:
            self._link.close()
            self._link = None

    def _end(self) -> None:
        if self not in self._registry:
            return
        self._registry.remove(self)
        self._release()
        if self._deadline:
            self._deadline.cancel()
        os.close(self._log_fd)
        end = self._log.position
        self._supervisor.send(
            {"type": "done", "count": end.count, "digest": end.digest, "size": end.size}
        )
        self._supervisor.end()


def _duration(seconds: Any) -> float:
    """JSON can spell a NaN, which would disorder the timers of all a program's trials."""
    if not 0 <= seconds < math.inf:
        raise ValueError
    return float(seconds)
