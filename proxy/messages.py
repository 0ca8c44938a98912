"""The messages between a trial's `ProxyClient`, its `BrokerSession` and its `ParserSession`.

Requests go from the supervisor through the broker to the parser, which handles them in order.
Events come back. A request whose docstring names a reply gets exactly one, so the replies arrive in
the order of their requests.
"""

import traceback
from typing import Any, Literal, TypedDict

from tightbox.evidence.errors import LogError
from tightbox.evidence.log import Event
from tightbox.system.stall import STALL_SECONDS

_MAX_PROBLEM = 500

DIED = "The proxy died, which closed the sandbox's network."
STALLED = f"The proxy stalled for {STALL_SECONDS:g} s and was killed, which closed the network."


def problem_of(error: BaseException) -> str:
    """A fault of the proxy's own. Its message is left out: that may quote what a sandbox sent."""
    if isinstance(error, LogError):
        return str(error)
    if isinstance(error, ImportError):
        return f"The proxy failed: it had not loaded the module {error.name}."
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        place = f" in {frame.f_code.co_name}, line {line}"
    return f"The proxy failed: {type(error).__name__}{place}."


def quoted_problem(problem: str) -> str:
    """As a parser put it. It goes into the log, the summary and error messages."""
    return "".join(each if each.isprintable() else " " for each in problem[:_MAX_PROBLEM])


class OpenSession(TypedDict):
    """To the broker itself, with a link, a `BrokerConfig`, the log, `files` and the listeners.

    The first of the files is a `ProxyConfig`, which describes the others.
    """

    type: Literal["open"]
    files: int


class ForkParser(TypedDict):
    """To the parser server, with a link, a `Confinement` and the broker's pidfd."""

    type: Literal["fork"]
    broker: int


class OpenInParser(TypedDict):
    """To a parser itself, with a session's link, its files and its listeners."""

    type: Literal["open"]
    log_size: int


class Started(TypedDict):
    """A parser's first message, which comes with its pidfd."""

    type: Literal["started"]
    pid: int


class FilterOnly(TypedDict):
    """The host granted a parser no namespaces."""

    type: Literal["filter_only"]


class Beat(TypedDict):
    """The process's event loop is turning."""

    type: Literal["beat"]


class Record(TypedDict):
    """Write an event to the log, which the broker holds."""

    type: Literal["record"]
    event_type: str
    severity: str
    fields: dict[str, object]


class Respond(TypedDict):
    """Count an alarm from outside the network towards the task's responses."""

    type: Literal["respond"]
    severity: str


class Hide(TypedDict):
    """Keep a secret that the sandbox was given out of the log."""

    type: Literal["hide"]
    secret: str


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

    "change" comes with a `Policy` and its `Destinations`. The reply counts the connections cut.
    "move" comes with pickled credentials to scan for, and the next sandbox's listeners.
    "attach" gives the trial its parser now. It goes no further than the broker.
    "sync" goes no further either. `Synced` follows once the records before it are in the log.
    "flush" gets a reply once all that came before it is in the log.
    "finish" is the last request, and `Done` follows it.
    "abandon" is the broker's last, if the supervisor is gone.
    """

    type: Literal["change", "move", "attach", "sync", "flush", "finish", "abandon"]


class Alarm(TypedDict):
    type: Literal["alarm"]
    event: Event


class Attached(TypedDict):
    """The trial has a parser."""

    type: Literal["attached"]
    pid: int | None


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


class LogEvent(TypedDict):
    type: Literal["event"]
    of: str
    severity: str
    fields: dict[str, Any]


class BareReport(TypedDict):
    """From a parser, with no fields. "sync" gets `Synced` once all before it is in the log."""

    type: Literal["opened", "sync", "finished"]


class Synced(TypedDict):
    type: Literal["synced"]


class Resolve(TypedDict):
    """Its result is the host's addresses, each with a ticket."""

    type: Literal["resolve"]
    id: int
    host: str
    port: int


class Dial(TypedDict):
    """Its result is a socket, and the address that answered."""

    type: Literal["dial"]
    id: int
    host: str
    port: int
    tickets: dict[str, str]
    tunnel: bool


class Forward(TypedDict):
    """Its result is a socket to a mock's local server."""

    type: Literal["forward"]
    id: int
    host: str
    address: str
    port: int


class StartHandler(TypedDict):
    """Its result is a socket to a new process for handlers, or for templates."""

    type: Literal["start_handler"]
    id: int
    kind: str


class StopHandler(TypedDict):
    type: Literal["stop_handler"]
    kind: str


class Cancel(TypedDict):
    type: Literal["cancel"]
    id: int


class Result(TypedDict):
    """Of a `BrokerCall`."""

    type: Literal["result"]
    id: int
    value: Any
    problem: str | None


type SessionRequest = Respond | Hide | Answer | Contain | BareRequest
type ProxyRequest = Record | SessionRequest
type OversightEvent = Asked | Settled | Contained
type SessionEvent = Failed | Reply | Stopped | OversightEvent
type ProxyEvent = Alarm | Attached | Synced | Done | SessionEvent

type BrokerCall = Resolve | Dial | Forward | StartHandler
type FromParser = LogEvent | BareReport | BrokerCall | Cancel | StopHandler | SessionEvent
type ToParser = SessionRequest | Synced | Result
type ParserEvent = Started | FilterOnly | Beat | Failed
