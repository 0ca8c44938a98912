"""A real session of the broker, between a supervisor and a parser that a test plays."""

import asyncio
import json
import os
import socket
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from tightbox.evidence.folders import create_trial_folder
from tightbox.evidence.log import START, read_events
from tightbox.proxy.broker.session import BrokerSession
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.system.ipc import close_all
from tightbox.system.link import Link, link_pair


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):
            await asyncio.sleep(0.001)
    return result


class StandIn:
    """It is the session's pool and its parser, and it notes what the supervisor hears."""

    pid, has_namespaces, problem = 1, True, None

    def __init__(self, folder):
        self.folder = folder
        self.trials = set()
        self.heard, self.received = [], []
        self._ids = iter(range(10**6))

    def choose(self, confinement):
        return self

    def open(self, log_size, fds):
        self.socket = socket.socket(fileno=os.dup(fds[0]))
        self.link = Link(fds[0], self._receive, lambda: None)

    def catch_up(self):
        pass

    def end(self, problem):
        self.problem = self.problem or problem
        for tell in list(self.trials):
            tell(problem)

    def _receive(self, message, fds):
        self.received.append(message | {"sockets": len(fds)})
        close_all(fds)

    @property
    def was_killed(self):
        return self.problem is not None

    def logged(self, **fields):
        return [each for each in read_events(self.folder) if fields.items() <= each.items()]

    def told(self, type):
        return [each for each in self.heard if each["type"] == type]

    async def say(self, *messages):
        """Returns once the broker has dealt with them, and the supervisor has heard of it."""
        self.received.clear()
        self.socket.send(json.dumps([*messages, {"type": "sync"}]).encode())
        await until(lambda: self.told("failed") or "synced" in str(self.received))
        await asyncio.sleep(0.002)

    async def call(self, type, **fields):
        """The result, or None if the parser was killed."""
        id = next(self._ids)
        await self.say({"type": type, "id": id, **fields})

        def results():
            return [each for each in self.received if each.get("id") == id]

        await until(lambda: results() or self.told("failed"))
        return next(iter(results()), None)

    async def dial(self, host, port=80, tickets=None, tunnel=True):
        if tickets is None:
            if not (found := await self.call("resolve", host=host, port=port)) or found["problem"]:
                return found
            tickets = found["value"]
        return await self.call("dial", host=host, port=port, tickets=tickets, tunnel=tunnel)

    async def order(self, request, fds=()):
        """From the supervisor. Returns once the parser has it."""
        self.received.clear()
        self.supervisor.send(request, fds)
        return (await until(lambda: self.received))[0]


@asynccontextmanager
async def session(folder, policy, **changes):
    config = ProxyConfig("trial", START, policy, (), {}, b"", Route()).for_broker()
    parser, log, sessions = StandIn(folder), create_trial_folder(folder), set()
    ours, theirs = link_pair()
    parser.supervisor = Link(ours, lambda event, _: parser.heard.append(event), lambda: None)
    config = replace(config, needs_parser=True, **changes)
    BrokerSession(theirs, config, log, [], [], parser, sessions)
    with closing(parser.supervisor), closing(parser.link), parser.socket:
        yield parser
    await until(lambda: not sessions)
