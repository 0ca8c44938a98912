"""The messages between a trial's `ProxyClient` in the supervisor and its `ProxySession`.

Requests go to the worker, which handles them in order. Events come back. A request whose docstring
names a reply gets exactly one, so the replies arrive in the order of their requests.
"""

from typing import Literal, TypedDict

from tightbox.evidence.log import Event
from tightbox.system.ipc import Channel


class OpenSession(TypedDict):
    """To the worker itself. It comes with a session's channel, its pickled config and its files."""

    type: Literal["open"]


class Record(TypedDict):
    """Write an event to the log, which the worker holds."""

    type: Literal["record"]
    event_type: str
    severity: str
    fields: dict[str, object]


class Leak(TypedDict):
    """Log a planted credential that was found outside the network's traffic."""

    type: Literal["leak"]
    finding: dict[str, str]
    where: str
    verdict: str
    severity: str


class Answer(TypedDict):
    """A person's decision on a held request. The reply says whether it was still held."""

    type: Literal["answer"]
    number: int
    allow: bool
    by: str
    via: str
    note: str | None


class Contain(TypedDict):
    """A person asks for an `Action`. The reply says that it was taken."""

    type: Literal["contain"]
    action: str
    by: str


class BareRequest(TypedDict):
    """A request with no fields.

    "change" comes with a pickled `Policy`, and the reply says how many connections it cut.
    "move" comes with pickled credentials to scan for, and the next sandbox's listeners.
    "flush" gets a reply once all that came before it is in the log.
    "finish" is the last request, and `Done` follows it.
    """

    type: Literal["change", "move", "flush", "finish"]


class Alarm(TypedDict):
    type: Literal["alarm"]
    event: Event


class Failed(TypedDict):
    """The proxy met a fault of its own, and has closed the trial's network."""

    type: Literal["failed"]
    problem: str


class Reply(TypedDict):
    type: Literal["reply"]
    result: int


class Done(TypedDict):
    """The last event. It gives the log back, with the fields of its `Position`."""

    type: Literal["done"]
    count: int
    digest: str
    size: int


class Stopped(TypedDict):
    """A leak must kill the trial."""

    type: Literal["stopped"]


class HeldRequest(TypedDict):
    """What a person is shown of a held request. Planted credentials are redacted."""

    rule: str | None
    host: str
    port: int
    method: str | None
    target: str
    body: str
    is_whole: bool
    covers_host: bool


class Asked(TypedDict):
    """A request is held until a person decides, or for at most `seconds`."""

    type: Literal["asked"]
    number: int
    seconds: float
    question: HeldRequest


class Settled(TypedDict):
    """A request is no longer held."""

    type: Literal["settled"]
    number: int


class Contained(TypedDict):
    """The network was cut or restored. The supervisor does the rest of the `Action`."""

    type: Literal["contained"]
    action: str
    hold: float


type ProxyRequest = Record | Leak | Answer | Contain | BareRequest
type OversightEvent = Asked | Settled | Contained
type ProxyEvent = Alarm | Failed | Reply | Done | Stopped | OversightEvent

type ClientChannel = Channel[ProxyRequest, ProxyEvent]
type SessionChannel = Channel[ProxyEvent, ProxyRequest]
