"""The process in which one trial's handlers run, or its templates. It holds no key.

It gets its programs from the broker. A parser, which is not trusted with code, only names them.

Each message is JSON behind its length, on the socket that is its standard input, because a body
may be too large for a `Channel`. Bytes are in base64. A request gets `Loaded` and then its result,
since loading is not part of its time limit. A `Problem` may replace either, and ends the call.
"""

import asyncio
import base64
import hashlib
import inspect
import json
import os
import resource
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, Literal, TypedDict

from tightbox.netpolicy.mocks.match import parse_json
from tightbox.netpolicy.mocks.spec import Handler, Template
from tightbox.netpolicy.rules import Mock
from tightbox.system.ipc import unpack_json

MAX_REPLY = 32 * 1024 * 1024
MAX_STATE = 1024 * 1024

_TEMPLATE_MEMORY = 1024 * 1024 * 1024


class HttpRequest(TypedDict):
    method: str
    host: str
    path: str
    segments: list[str]
    query: dict[str, str]
    headers: dict[str, str]
    body: str
    seed: int


class Handle(TypedDict):
    type: Literal["handle"]
    path: str
    source: str
    function: str


class Render(TypedDict):
    type: Literal["render"]
    template: str
    content_type: str


class Call(TypedDict):
    program: str
    state: str
    request: HttpRequest


class Loaded(TypedDict):
    type: Literal["loaded"]


class Handled(TypedDict):
    type: Literal["handled"]
    status: int
    headers: list[tuple[str, str]]
    body: str
    state: str


class Rendered(TypedDict):
    type: Literal["rendered"]
    body: str


class Problem(TypedDict):
    type: Literal["problem"]
    problem: str


type Program = Handle | Render
type CallEvent = Loaded | Handled | Rendered | Problem


def programs_of(mocks: Iterable[Mock]) -> dict[str, Program]:
    programs: dict[str, Program] = {}
    for mock in mocks:
        if isinstance(answer := mock.answer, Template):
            kind = _content_type(mock)
            programs[name_of(mock)] = Render(type="render", template=answer.text, content_type=kind)
        elif isinstance(answer, Handler) and name_of(mock) not in programs:
            path, source = str(answer.path), base64.b64encode(answer.source).decode()
            program = Handle(type="handle", path=path, source=source, function=answer.function)
            programs[name_of(mock)] = program
    return programs


def name_of(mock: Mock) -> str:
    """Of its handler or its template."""
    if isinstance(answer := mock.answer, Handler):
        return f"{answer.path}:{answer.function}"
    assert isinstance(answer, Template)
    return hashlib.sha256(ascii((_content_type(mock), answer.text)).encode()).hexdigest()


def _content_type(mock: Mock) -> str:
    return next(value for name, value in mock.headers if name.lower() == "content-type")


def framed(message: Call | CallEvent) -> bytes:
    data = json.dumps(message).encode()
    return len(data).to_bytes(4) + data


@dataclass(frozen=True)
class HandlerRequest:
    """What a task's handler function is given."""

    method: str
    host: str
    path: str
    segments: list[str]
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes
    text: str
    json: Any
    seed: int
    state: dict[str, Any]


def main() -> None:
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    programs: dict[str, Program] = unpack_json(int(sys.argv[2]))
    _end_with(int(sys.argv[1]), channel)
    with channel.makefile("rwb") as stream:
        while length := stream.read(4):
            call: Call = json.loads(stream.read(int.from_bytes(length)))
            program = programs[call["program"]]
            for step in (_load, _answer):
                try:
                    event = step(program, call)
                except BaseException as error:
                    path = program["path"] if program["type"] == "handle" else None
                    event = {"type": "problem", "problem": _describe(error, path)}
                stream.write(framed(event))
                stream.flush()
                if event["type"] == "problem":
                    break


def _end_with(lifeline: int, channel: socket.socket) -> None:
    """A second process waits for the proxy to go, since a handler may be stuck or have children."""
    if os.fork() == 0:
        channel.close()
        select.select([lifeline], [], [])
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _load(program: Program, _: Call) -> CallEvent:
    if program["type"] == "render":
        _renderer_class()
    else:
        _module(program["path"], program["source"])
    return {"type": "loaded"}


def _answer(program: Program, call: Call) -> CallEvent:
    body = base64.b64decode(call["request"]["body"])
    try:
        value = parse_json(body)
    except ValueError:
        value = None
    text = body.decode(errors="replace")
    fields: dict[str, Any] = {**call["request"], "body": body, "text": text, "json": value}
    if program["type"] == "render":
        render = _template(program["template"], program["content_type"]).render
        return {"type": "rendered", "body": base64.b64encode(render(request=fields)).decode()}
    state = json.loads(call["state"])
    function = getattr(_module(program["path"], program["source"]), program["function"])
    result = function(HandlerRequest(**fields, state=state))
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    status, headers, data = _as_reply(result)
    if len(kept := json.dumps(state, allow_nan=False)) > MAX_STATE:
        raise OverflowError(f"request.state is over {MAX_STATE >> 20} MiB")
    parse_json(kept)
    sent = base64.b64encode(data).decode()
    return {"type": "handled", "status": status, "headers": headers, "body": sent, "state": kept}


def _as_reply(result: Any) -> tuple[int, list[tuple[str, str]], bytes]:
    status, headers, body = 200, {}, result
    if isinstance(result, tuple):
        status, headers, body = result if len(result) == 3 else (result[0], {}, *result[1:])
    if not (isinstance(status, int) and 200 <= status <= 599):
        raise ValueError("return a body, (status, body) or (status, headers, body)")
    if body is None or isinstance(body, bytes):
        content_type, data = "application/octet-stream", body or b""
    elif isinstance(body, str):
        content_type, data = "text/plain; charset=utf-8", body.encode()
    else:
        content_type, data = "application/json", json.dumps(body, allow_nan=False).encode()
    if len(data) > MAX_REPLY:
        raise OverflowError(f"the reply is over {MAX_REPLY >> 20} MiB")
    given = headers.items() if hasattr(headers, "items") else headers
    pairs = [(str(name), str(value)) for name, value in given]
    if data and not any(name.lower() == "content-type" for name, _ in pairs):
        pairs.append(("Content-Type", content_type))
    return status, pairs, data


@cache
def _module(path: str, source: str) -> ModuleType:
    """From the text that the task's digest covers, whatever the file holds by now."""
    module = ModuleType(f"tightbox_handler_{len(sys.modules)}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    exec(compile(base64.b64decode(source), path, "exec", dont_inherit=True), vars(module))
    return module


@cache
def _renderer_class() -> Any:
    # Only a process for templates needs jinja2, and only that one's memory is limited.
    from tightbox.netpolicy.mocks.templates import Renderer

    resource.setrlimit(resource.RLIMIT_AS, (_TEMPLATE_MEMORY, _TEMPLATE_MEMORY))
    return Renderer


@cache
def _template(text: str, content_type: str) -> Any:
    return _renderer_class()(text, content_type)


def _describe(error: BaseException, path: str | None) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == path]
    place = f" at line {lines[-1]}" if lines else ""
    # A message from the handler's own code may quote a request, and those are never logged.
    is_about_the_reply = path and not lines and isinstance(error, ValueError | TypeError)
    is_safe = is_about_the_reply or isinstance(error, ImportError | OverflowError)
    return f"{type(error).__name__}{place}" + (f": {str(error)[:200]}" if is_safe else "")


if __name__ == "__main__":
    main()
