"""The broker's process. It runs a `BrokerSession` for each trial of its supervisor."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvloop

from tightbox.proxy.broker.parsers import ParserPool
from tightbox.proxy.broker.session import BrokerSession
from tightbox.proxy.messages import Beat, OpenSession
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, MessageLost, unpack_pickle
from tightbox.system.stall import BEAT_SECONDS

_ABANDON_SECONDS = 2.0


async def serve(supervisor: Channel[Beat, OpenSession], pool: ParserPool) -> None:
    sessions: set[BrokerSession] = set()
    _beat(supervisor)
    with suppress(ChannelClosed):
        while True:
            try:
                request, (link, config, log, *fds) = await supervisor.get()
            except MessageLost:
                continue  # That trial's link has closed with it, so it alone fails.
            files, gateway = fds[: request["files"]], fds[request["files"] :]
            BrokerSession(link, unpack_pickle(config), log, files, gateway, pool, sessions)
    try:
        for session in list(sessions):
            session.abandon()
        async with asyncio.timeout(_ABANDON_SECONDS):
            while sessions:
                await asyncio.sleep(0.001)
    finally:
        # With no supervisor there is nobody to report to. The parsers die with this process.
        os._exit(0)


def _beat(supervisor: Channel[Beat, OpenSession]) -> None:
    with suppress(BlockingIOError, ChannelClosed):
        supervisor.send({"type": "beat"}, flags=socket.MSG_DONTWAIT)
    asyncio.get_running_loop().call_later(BEAT_SECONDS, _beat, supervisor)


def main() -> None:
    """Its arguments are the most parsers that it may start, and the parser server's command."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    # A parser's core dump would hold the CA key and the credentials.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Each parser becomes our child, so that it dies with us and not with the parser server.
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    # Once stopped, we would never see the supervisor go. Its thread's end must not kill us.
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGCONT)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    supervisor = Channel[Beat, OpenSession](os.dup(sys.stdin.fileno()))
    uvloop.run(serve(supervisor, ParserPool(int(sys.argv[1]), sys.argv[2:])))


if __name__ == "__main__":
    main()
