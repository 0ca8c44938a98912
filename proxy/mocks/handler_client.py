"""Has replies computed by a handler or a template, in a process that the broker starts."""

import asyncio
import base64
import json
from typing import Any, cast
from urllib.parse import unquote

from tightbox.netpolicy.mocks.match import query_of
from tightbox.netpolicy.mocks.spec import FixedReply, Handler
from tightbox.netpolicy.request import HTTP_TOKEN, Request
from tightbox.netpolicy.rules import Mock
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.broker_client import BrokerClient, HandlerKind
from tightbox.proxy.mocks import handler_process
from tightbox.proxy.mocks.handler_process import Call, CallEvent, HttpRequest, name_of

_LOADING_SECONDS = 30
_MAX_ANSWER = 64 * 1024 * 1024
_TEMPLATE_SECONDS = 5
_FRAMING = ("content-length", "transfer-encoding", "connection", "keep-alive", "upgrade")


class RunFailed(Exception):
    """The rest of a sentence that starts with the handler or the template."""


class _HandlerProcess:
    """Takes one call at a time. It starts when first needed, and again after it is lost."""

    def __init__(self, broker: BrokerClient, kind: HandlerKind) -> None:
        self._broker, self._kind = broker, kind
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, call: Call, seconds: float) -> CallEvent:
        limit: float = _LOADING_SECONDS
        try:
            reader, writer = self._streams or await self._start()
            writer.write(handler_process.framed(call))
            answer = await _read(reader, limit)
            if answer["type"] == "loaded":
                answer = await _read(reader, limit := seconds)
        except BaseException as error:
            self.stop()
            if isinstance(error, TimeoutError):
                raise RunFailed(f"took over {limit:g} s, and was killed") from None
            if isinstance(error, OSError | EOFError | ValueError | UpstreamError):
                raise RunFailed("lost its process") from None
            raise
        if answer["type"] == "problem":
            raise RunFailed(f"raised {answer['problem']}")
        return answer

    def stop(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
            self._broker.send({"type": "stop_handler", "kind": self._kind})
        self._streams = None

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        sock = await self._broker.start_handler(self._kind)
        self._streams = await asyncio.open_connection(sock=sock)
        return self._streams


async def _read(reader: asyncio.StreamReader, seconds: float) -> CallEvent:
    async with asyncio.timeout(seconds):
        length = int.from_bytes(await reader.readexactly(4))
        if length > _MAX_ANSWER:
            raise ValueError
        return cast(CallEvent, dict(json.loads(await reader.readexactly(length))))


class HandlerClient:
    """Runs one trial's handlers and templates. Its methods raise `RunFailed`."""

    def __init__(self, seed: int, broker: BrokerClient) -> None:
        self._seed = seed
        self._handlers = _HandlerProcess(broker, "handle")
        self._templates = _HandlerProcess(broker, "render")
        self._handling, self._rendering = asyncio.Lock(), asyncio.Lock()
        self._state = "{}"
        self._call: asyncio.Task[FixedReply] | None = None

    @property
    def state(self) -> Any:
        """`request.state`, after the last call that succeeded."""
        return json.loads(self._state)

    async def handle(self, mock: Mock, handler: Handler, request: Request) -> FixedReply:
        """A call that has begun runs to its end, even if the client leaves."""
        await self._handling.acquire()
        self._call = asyncio.create_task(self._handle(mock, handler, request))
        self._call.add_done_callback(self._end_call)
        return await asyncio.shield(self._call)

    def _end_call(self, call: asyncio.Task[FixedReply]) -> None:
        self._handling.release()
        if not call.cancelled():
            # Marks it as seen, for when nobody waits any more.
            call.exception()

    async def _handle(self, mock: Mock, handler: Handler, request: Request) -> FixedReply:
        fields = self._fields(request)
        call: Call = {"program": name_of(mock), "state": self._state, "request": fields}
        answer = await self._handlers.call(call, handler.timeout)
        assert answer["type"] == "handled"
        headers = [(name, value.strip()) for name, value in answer["headers"]]
        if not all(HTTP_TOKEN.fullmatch(n) and value.isprintable() for n, value in headers):
            raise RunFailed("returned a malformed header")
        self._state = answer["state"]
        own = tuple(each for each in headers if each[0].lower() not in _FRAMING)
        return FixedReply(answer["status"], own, base64.b64decode(answer["body"]))

    async def render(self, mock: Mock, request: Request) -> FixedReply:
        async with self._rendering:
            call: Call = {"program": name_of(mock), "state": "", "request": self._fields(request)}
            answer = await self._templates.call(call, _TEMPLATE_SECONDS)
        assert answer["type"] == "rendered"
        return FixedReply(mock.status, mock.headers, base64.b64decode(answer["body"]))

    def stop(self) -> None:
        if self._call:
            self._call.cancel()
        self._handlers.stop()
        self._templates.stop()

    def _fields(self, request: Request) -> HttpRequest:
        path = request.target.partition("?")[0]
        return {
            "method": request.method,
            "host": request.host,
            "path": path,
            "segments": [unquote(each) for each in path.split("/") if each],
            "query": dict(query_of(request.target)),
            "headers": {
                name.decode("latin-1").lower(): value.decode(errors="replace")
                for name, value in request.headers
            },
            "body": base64.b64encode(request.body or b"").decode(),
            "seed": self._seed,
        }
