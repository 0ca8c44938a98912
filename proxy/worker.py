"""A proxy worker: one process that keeps a post at the gateway of each trial it is given."""

import asyncio
import gc
import itertools
import os
import resource
import sys
from contextlib import suppress
from typing import Any

import uvloop

from tightbox.proxy.engine_loader import load_engine
from tightbox.proxy.scheduler import Scheduler, TimeSlice
from tightbox.proxy.session import ProxySession
from tightbox.system.ipc import Channel, ChannelClosed, unpack_pickle

# A connection loads the HTTP engine at once. Until then it would slow a short trial.
_SECONDS_BEFORE_LOADING = 1.0
# While a thread computes, the loop waits this long for the interpreter after each system call.
_SWITCH_SECONDS = 0.0002
# Ended posts hold TLS state that the collector cannot weigh, so alone it would wait too long.
_TRIALS_BETWEEN_COLLECTIONS = 64


async def serve(supervisor: Channel[Any, Any]) -> None:
    posts: dict[asyncio.Task[None], ProxySession] = {}
    with suppress(ChannelClosed):
        floor = Scheduler()
        for number in itertools.count(1):
            _, (channel, parcel, *fds) = await supervisor.get()
            post = ProxySession(
                Channel[Any, Any](channel), unpack_pickle(parcel), fds, TimeSlice(floor)
            )
            keeping = asyncio.create_task(post.keep())
            posts[keeping] = post
            keeping.add_done_callback(posts.pop)
            # A finished trial's post must not live on until the next trial begins.
            del post, keeping
            if number % _TRIALS_BETWEEN_COLLECTIONS == 0:
                gc.collect()
            asyncio.get_running_loop().call_later(_SECONDS_BEFORE_LOADING, load_engine)
    try:
        for post in posts.values():
            post.abandon()
    finally:
        # With no supervisor there is nobody to report to. Exiting closes every gateway at once.
        os._exit(0)


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The ssl module would print a server name that it cannot decode, which the sandbox chose.
    sys.unraisablehook = lambda _: None
    # A core dump would hold the CA key and the credentials.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setswitchinterval(_SWITCH_SECONDS)
    # What was imported is never garbage, so no collection need look through it.
    gc.freeze()
    uvloop.run(serve(Channel[Any, Any](os.dup(sys.stdin.fileno()))))


if __name__ == "__main__":
    main()
