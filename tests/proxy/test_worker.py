"""What a worker imports is on the path of every cold start."""

import asyncio
import functools
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from ipaddress import ip_network
from types import SimpleNamespace
from unittest.mock import MagicMock

from tightbox.proxy import listeners

SCRIPT = """import sys
from tightbox.proxy import worker
print(*sys.modules)
from tightbox.proxy import accept, ca, dns
print(*sys.modules)"""


def test_a_worker_imports_only_what_it_needs_when_it_needs_it():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    ready, loaded = (set(line.split()) for line in run.stdout.splitlines())
    for_traffic = {"dns", "cryptography", "mitmproxy", "h2"}
    assert for_traffic <= loaded
    assert not for_traffic & ready


def test_the_loop_runs_on_while_the_first_connection_loads_the_engine(monkeypatch):
    loop_ran, waits, served = threading.Event(), [], asyncio.Event()

    async def serve(sock, *_):
        sock.close()
        served.set()

    async def connect():
        loop = asyncio.get_running_loop()

        @functools.cache
        def load():
            loop.call_soon_threadsafe(loop_ran.set)
            waits.append(loop_ran.wait(5))
            return serve

        monkeypatch.setattr(listeners, "_connection_server", load)
        time_slice = SimpleNamespace(wait=lambda: asyncio.sleep(0), metered=nullcontext)
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
        with socket.create_connection(servers[0].getsockname()):
            fds = [each.detach() for each in servers]
            context = MagicMock(time_slice=time_slice, synthetic_range=ip_network("28.0.0.0/16"))
            gateway = listeners.Listeners(context, fds)
            gateway.open()
            await asyncio.wait_for(served.wait(), 30)
            await gateway.close()

    asyncio.run(connect())
    assert waits == [True]
