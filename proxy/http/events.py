"""What an endpoint reports, in the same terms for HTTP/1 and HTTP/2.

A message is its head, any number of `Data`, and then `End` or `Broken`. On both sides, `stream_id`
is the number that the sandbox's endpoint gave to the request.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.http_types import Headers, RequestHead

HTTP_10, HTTP_11, HTTP_2 = "HTTP/1.0", "HTTP/1.1", "HTTP/2.0"


@dataclass(slots=True)
class Request:
    stream_id: int
    head: RequestHead
    version: str
    length: int | None
    """Of its body. None where only its end will tell."""


@dataclass(slots=True)
class OutboundRequest:
    """A head as it goes to a server."""

    stream_id: int
    method: str
    target: str
    authority: bytes
    """HTTP/2's. Under HTTP/1 it puts the target in absolute form, for an upstream proxy."""
    headers: Headers
    version: str
    is_whole: bool = False
    """Whether the head is all of it. Its end is sent all the same."""


@dataclass(slots=True)
class Response:
    stream_id: int
    status: int
    headers: Headers
    version: str = HTTP_11
    reason: bytes | None = None
    """None for the status's usual phrase."""
    length: int | None = None
    """What its `Content-Length` states, whether or not a body follows."""
    is_whole: bool = False
    """Whether the head is known to be all of it. `End` follows all the same."""


@dataclass(slots=True)
class Data:
    stream_id: int
    data: bytes


@dataclass(slots=True)
class End:
    stream_id: int
    trailers: Headers = ()


class Cause(Enum):
    FAILED = auto()
    MALFORMED = auto()
    CANCELLED = auto()
    NEEDS_HTTP1 = auto()
    NOT_PROCESSED = auto()
    """The server did nothing with the request, so the client may send it again."""
    STALE = auto()
    """The server closed a connection that it had kept alive, and answered nothing."""


@dataclass(slots=True)
class Broken:
    stream_id: int
    cause: Cause = Cause.FAILED


@dataclass(slots=True)
class Rejected:
    """The sandbox sent what cannot be taken as a request. Its endpoint has closed."""

    reason: Reason
    data: bytes
    detail: str | None = None


StreamEvent = Request | Response | Data | End | Broken
Event = StreamEvent | Rejected
