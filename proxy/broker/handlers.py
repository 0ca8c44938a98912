"""Starts the processes in which one trial's handlers and templates run."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Mapping

from tightbox.system.ipc import close_all, pack_json

_MODULE = "tightbox.proxy.mocks.handler_process"
_POLL_SECONDS = 0.005


class HandlerProcesses:
    """One for handlers and one for templates. Each ends, with its children, with its lifeline."""

    def __init__(self, programs: Mapping[str, object]) -> None:
        self._programs = programs
        self._lifelines: dict[str, int] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._starting = asyncio.Lock()

    async def start(self, kind: str) -> int:
        """Returns the socket on which it takes calls."""
        if not self._programs:
            raise ValueError("the trial has no handler")
        async with self._starting:
            self.stop(kind)
            # Or a parser could fill the host with processes that are still starting.
            while kind in self._processes and self._processes[kind].poll() is None:
                await asyncio.sleep(_POLL_SECONDS)
            return self._spawn(kind)

    def _spawn(self, kind: str) -> int:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            watched, self._lifelines[kind] = os.pipe()
            fds = [watched, pack_json(self._programs)]
            try:
                # The broker's own environment holds only what Python needs to start.
                self._processes[kind] = subprocess.Popen(
                    [sys.executable, "-P", "-B", "-m", _MODULE, *map(str, fds)],
                    stdin=theirs.fileno(),
                    stdout=sys.stderr,
                    pass_fds=fds,
                    start_new_session=True,
                )
            finally:
                close_all(fds)
            return ours.detach()

    def stop(self, kind: str) -> None:
        if kind in self._lifelines:
            os.close(self._lifelines.pop(kind))

    def close(self) -> None:
        for kind in list(self._lifelines):
            self.stop(kind)
