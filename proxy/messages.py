"""The messages between a trial's `ProxyClient` in the supervisor and its `ProxySession`.

Requests go to the worker, which handles them in order. Events come back. A request whose docstring
names a reply gets exactly one, so the replies arrive in the order of their requests.
"""

from typing import Literal, TypedDict

from tightbox.evidence.log import Event
from tightbox.system.ipc import Channel


class Record(TypedDict):
    """Write an event to the log, which the worker holds."""

    type: Literal["record"]
    event_type: str
    severity: str
    fields: dict[str, object]


class Leak(TypedDict):
    """Log a planted credential that was found outside the network's traffic."""

    type: Literal["leak"]
    credential: str
    encoding: str
    where: str
    verdict: str


class Answer(TypedDict):
    """A person's decision on a held request. The reply is `Answered`."""

    type: Literal["answer"]
    number: int
    allow: bool
    by: str
    via: str
    note: str | None


class Contain(TypedDict):
    """A person asks for an `Action`. The reply is "flushed"."""

    type: Literal["contain"]
    action: str
    by: str


class BareRequest(TypedDict):
    """A request with no fields.

    "change" comes with a pickled `Policy`, and the reply is `Changed`.
    "move" comes with pickled credentials to scan for, and the next sandbox's listeners.
    "flush" has the reply "flushed", once all that came before it is in the log.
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


class Changed(TypedDict):
    type: Literal["changed"]
    cut: int
    """How many open connections the new policy cut."""


class Answered(TypedDict):
    type: Literal["answered"]
    was_open: bool


class Done(TypedDict):
    """The last event. It gives the log back, with the fields of its `Position`."""

    type: Literal["done"]
    count: int
    digest: str
    size: int


class BareEvent(TypedDict):
    """An event with no fields. "stopped" says that a leak must kill the trial."""

    type: Literal["flushed", "stopped"]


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
type ProxyEvent = Alarm | Failed | Changed | Answered | Done | BareEvent | OversightEvent

type ClientChannel = Channel[ProxyRequest, ProxyEvent]
type SessionChannel = Channel[ProxyEvent, ProxyRequest]
