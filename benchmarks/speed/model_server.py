"""A model's server that answers as soon as it has read and parsed a call. It discards uploads."""

import asyncio
import json
import ssl
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import uvloop

from benchmarks.speed.model_client import HOST
from benchmarks.speed.peers import serving
from tightbox.audits.lab.namespace import ALLOWED, require_lab
from tightbox.audits.lab.witnesses import ResolverWitness
from tightbox.proxy.ca import Authority

_BUFFER = 2**20
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n%s"


@contextmanager
def running_model(folder: Path) -> Iterator[None]:
    """In a process of its own. Its certificate is signed by `folder / "ca.pem"`."""
    authority = Authority.create()
    (folder / "ca.pem").write_text(authority.certificate_pem)
    (folder / "server.pem").write_bytes(authority.issue(HOST))
    command = [sys.executable, "-m", __name__, folder / "server.pem"]
    with serving(command, 443), ResolverWitness(lambda _: [ALLOWED]):
        yield


async def _serve(certificate: str) -> None:
    barriers: dict[int, asyncio.Barrier] = {}

    async def answer(reader: asyncio.StreamReader) -> bytes:
        line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().splitlines()
        headers = dict(field.split(": ", 1) for field in fields)
        length = int(headers.get("content-length", 0))
        if line.startswith("post"):
            json.loads(await reader.readexactly(length))
        else:
            for start in range(0, length, _BUFFER):
                await reader.readexactly(min(_BUFFER, length - start))
        if (clients := int(headers.get("x-wait-for", 1))) > 1:
            await barriers.setdefault(clients, asyncio.Barrier(clients)).wait()
        event = b'data: {"received": %d}\n\n' % length
        return _REPLY % (len(event), event)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while True:
                writer.write(await answer(reader))

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    server = await asyncio.start_server(converse, ALLOWED, 443, ssl=context, limit=_BUFFER)
    await server.serve_forever()


if __name__ == "__main__":
    require_lab()
    uvloop.run(_serve(sys.argv[1]))
