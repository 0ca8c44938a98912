"""The messages between the worker and a process that runs a trial's handlers or templates.

Each is JSON behind its length, on the socket that is the process's standard input, because a body
may be too large for a `Channel`. Bytes are in base64. A request gets `Loaded` and then its result,
since loading is not part of its time limit. A `Problem` may replace either, and ends the call.
"""

import json
from typing import Literal, TypedDict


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
    state: str
    request: HttpRequest


class Render(TypedDict):
    type: Literal["render"]
    template: str
    content_type: str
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


type Call = Handle | Render
type CallEvent = Loaded | Handled | Rendered | Problem


def framed(message: Call | CallEvent) -> bytes:
    data = json.dumps(message).encode()
    return len(data).to_bytes(4) + data
