"""Starts parsers as trials need them, and ends one that stalls or breaks the rules."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Never

from tightbox.proxy.confinement import Confinement
from tightbox.proxy.messages import (
    DIED,
    STALLED,
    ForkParser,
    OpenInParser,
    ParserEvent,
    quoted_problem,
)
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, close_all, pack_pickle
from tightbox.system.link import Link, link_pair
from tightbox.system.stall import TICK_SECONDS, StallTimer, seconds_used

# Each parser costs some 13 MiB, and most trials need a small part of a processor. So past the
# first few, another is started only if each is busy or has its share of trials.
_STARTED_AT_ONCE, _SHARE_OF_TRIALS = 4, 3
_BUSY_SECONDS = TICK_SECONDS / 4


class _ParserServer:
    """The process that parsers are forked from."""

    def __init__(self, command: Sequence[str]) -> None:
        self.channel, theirs = Channel[ForkParser, Never].pair()
        with syscalls.closing_fd(theirs):
            self.process = subprocess.Popen(command, stdin=theirs)
        self._pidfd: int | None = syscalls.pidfd_open(self.process.pid)

    @property
    def is_running(self) -> bool:
        return self._pidfd is not None and not syscalls.has_exited(self._pidfd, 0)

    def stop(self) -> None:
        self.channel.close()
        _kill(self._pidfd)
        self._pidfd = None


class Parser:
    """It can be given trials at once, though its process may still be starting."""

    def __init__(self, server: _ParserServer, confinement: Confinement) -> None:
        self.confinement = confinement
        self.trials: set[Callable[[str], None]] = set()
        """What to tell each of its trials, if it ends."""
        self.pid: int | None = None
        self.problem: str | None = None
        self.has_namespaces = True
        self.is_busy = False
        self._used = 0.0
        self._pidfd: int | None = None
        self._server = server
        self._stall = StallTimer(server.process.pid)
        ours, theirs = link_pair()
        self._link = Link[OpenInParser, ParserEvent](ours, self._on_event, lambda: self.end(DIED))
        fds = [theirs, pack_pickle(confinement), syscalls.pidfd_open(os.getpid())]
        with suppress(ChannelClosed):
            server.channel.send({"type": "fork", "broker": os.getpid()}, fds)
        close_all(fds)
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def open(self, log_size: int, fds: Sequence[int]) -> None:
        self._link.send({"type": "open", "log_size": log_size}, fds)

    def catch_up(self) -> None:
        """Read what it has said of itself, which may explain why a trial has lost it."""
        for _ in range(4):
            self._link.read()

    def end(self, problem: str) -> None:
        if self.problem is None:
            self.problem = problem
            self._timer.cancel()
            self._link.close()
            _kill(self._pidfd)
            for tell in list(self.trials):
                tell(problem)

    def _on_event(self, event: ParserEvent, fds: list[int]) -> None:
        match event:
            # This comes before it has been given anything hostile, so it can be believed.
            case {"type": "started", "pid": int(pid)} if self.pid is None:
                self.pid, self._pidfd, self._stall = pid, fds.pop(), StallTimer(pid)
            case {"type": "filter_only"}:
                self.has_namespaces = False
            case {"type": "beat"}:
                self._stall.beat()
            case {"type": "failed", "problem": str(problem)}:
                self.end(quoted_problem(problem))
            case _:
                self.end(DIED)
        close_all(fds)

    def _tick(self) -> None:
        # A timer may run before the messages that came while this process was busy.
        self.catch_up()
        if self.pid is not None:
            before, self._used = self._used, seconds_used(self.pid)
            self.is_busy = self._used - before > _BUSY_SECONDS
        if self._stall.tick():
            if self.pid is None:
                self._server.stop()
            self.end(STALLED)
        elif self.problem is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)


class ParserPool:
    def __init__(self, most: int, command: Sequence[str]) -> None:
        self._most = most
        self._command = command
        self._server: _ParserServer | None = None
        self._parsers: list[Parser] = []

    def choose(self, confinement: Confinement) -> Parser:
        """The least loaded parser, or a new one. A trial stays with it to its end."""
        for each in self._parsers:
            each.catch_up()
        self._parsers = [each for each in self._parsers if each.problem is None]
        alike = [each for each in self._parsers if each.confinement == confinement]
        most = self._most if confinement == Confinement() else 1
        if best := least_loaded(alike, most):
            return best
        if self._server and not self._server.is_running:
            self._server.stop()
            self._server = None
        self._server = self._server or _ParserServer(self._command)
        self._parsers.append(Parser(self._server, confinement))
        return self._parsers[-1]


def least_loaded(parsers: Sequence[Parser], most: int) -> Parser | None:
    """None if another should be started."""
    if len(parsers) < most:
        share = _SHARE_OF_TRIALS if len(parsers) >= _STARTED_AT_ONCE else 1
        parsers = [e for e in parsers if not e.trials or (len(e.trials) < share and not e.is_busy)]
    return min(parsers, key=lambda each: len(each.trials), default=None)


def _kill(pidfd: int | None) -> None:
    if pidfd is not None:
        with syscalls.closing_fd(pidfd), suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
