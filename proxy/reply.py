"""Builds the responses that the proxy gives itself: a mock's, a refusal or a 502."""

from dataclasses import dataclass
from http import HTTPStatus

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.rules import Mock
from tightbox.proxy.request_head import Headers

_PLAIN_TEXT = (b"content-type", b"text/plain; charset=utf-8")
_STATUSES = {
    Reason.BAD_REQUEST: 400,
    Reason.TOO_SLOW: 408,
    Reason.OVER_LIMIT: 413,
    Reason.UNREADABLE_BODY: 415,
    Reason.OVER_BUDGET: 429,
}


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: Headers
    body: bytes
    parts: tuple[tuple[float, bytes], ...] = ()
    """A body that is streamed instead, with the seconds to wait before each part."""
    is_cut_off: bool = False

    def as_last_http1_response(self) -> bytes:
        head = [
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}".encode(),
            *(b": ".join(header) for header in self.headers),
            b"content-length: %d" % len(self.body),
            b"connection: close",
        ]
        return b"\r\n".join([*head, b"", self.body])


def mocked(mock: Mock | FixedReply) -> Reply:
    headers = tuple((name.encode(), value.encode()) for name, value in mock.headers)
    return Reply(mock.status, headers, mock.body)


def refused(reason: Reason, explanation: str) -> Reply:
    headers = (_PLAIN_TEXT, (b"x-tightbox-reason", reason.encode()))
    return Reply(_STATUSES.get(reason, 403), headers, f"tightbox: {explanation}\n".encode())


def unreachable(host: str, cause: str) -> Reply:
    text = f"tightbox: {host} is allowed, but could not be reached: {cause}.\n"
    return Reply(502, (_PLAIN_TEXT,), text.encode())
