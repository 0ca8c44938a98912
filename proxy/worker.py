"""The proxy worker: one process that runs a `ProxySession` for each trial of a supervisor."""

import asyncio
import gc
import itertools
import os
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Never

import uvloop

from tightbox.proxy.scheduler import Scheduler, TimeSlice
from tightbox.proxy.session import ProxySession
from tightbox.system.ipc import Channel, ChannelClosed, unpack_pickle

# While a thread computes, the loop waits this long for the interpreter after each system call.
_SWITCH_SECONDS = 0.0002
# Ended sessions hold TLS state that the collector cannot weigh, so alone it would wait too long.
_TRIALS_BETWEEN_COLLECTIONS = 64


async def serve(supervisor: Channel[Never, Mapping[str, object]]) -> None:
    """Each message is empty, and comes with a session's channel, its config and its files."""
    sessions: dict[asyncio.Task[None], ProxySession] = {}
    with suppress(ChannelClosed):
        scheduler = Scheduler()
        for number in itertools.count(1):
            _, (channel, config, *fds) = await supervisor.get()
            time_slice = TimeSlice(scheduler)
            session = ProxySession(Channel(channel), unpack_pickle(config), fds, time_slice)
            task = asyncio.create_task(session.run())
            sessions[task] = session
            task.add_done_callback(sessions.pop)
            # A finished trial's session must not live on until the next trial begins.
            del session, task, time_slice
            if number % _TRIALS_BETWEEN_COLLECTIONS == 0:
                gc.collect()
    try:
        for session in sessions.values():
            session.abandon()
    finally:
        # With no supervisor there is nobody to report to. Exiting closes every gateway at once.
        os._exit(0)


def main() -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    # The ssl module would print a server name that it cannot decode, which the sandbox chose.
    sys.unraisablehook = lambda _: None
    # A core dump would hold the CA key and the credentials.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setswitchinterval(_SWITCH_SECONDS)
    # What was imported is never garbage, so no collection need look through it.
    gc.freeze()
    uvloop.run(serve(Channel(os.dup(sys.stdin.fileno()))))


if __name__ == "__main__":
    main()
