"""A request's head, and the replies that the proxy gives itself, in no HTTP engine's terms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import parse_qsl

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.names import BadName, join_authority, split_authority
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.scanner.framing import AWS_CHUNKED
from tightbox.netpolicy.scanner.scanner import REDACTED
from tightbox.netpolicy.scanner.search import real_codings
from tightbox.system.sealed import Body

Headers = tuple[tuple[bytes, bytes], ...]

# Path parameters, a fragment, and the user name and password of an absolute target.
_HIDDEN_IN_PATH = re.compile(r"(?<=;)[^/]+|(?<=#).+|(?<=://)[^/]*(?=@)")
# Padded base64 also has an equals sign, but no value after it.
_PARAMETER_NAME = re.compile(r"[\w.\[\]%-]{1,32}=(?=[^=])")
_LINE_BREAKS = b"\r\n\0"
# Many web frameworks act on these in place of the request's own method.
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_CODINGS = frozenset((b"content-encoding", b"transfer-encoding", b"x-amz-content-sha256"))

_PLAIN_TEXT = (b"content-type", b"text/plain; charset=utf-8")
_STATUSES = {
    Reason.BAD_REQUEST: 400,
    Reason.TOO_SLOW: 408,
    Reason.OVER_LIMIT: 413,
    Reason.UNREADABLE_BODY: 415,
    Reason.MODEL_WEBSOCKET: 426,  # On which Codex falls back to HTTP, without a retry.
    Reason.OVER_BUDGET: 429,
}


@dataclass(slots=True)
class RequestHead:
    """A request's line and headers, and the checks that leave a server one way to read them."""

    method: str
    target: str
    authority: bytes
    """From HTTP/2's :authority, or from a target in absolute form. Empty if there is neither."""
    headers: Headers
    has_body: bool = False
    well_framed: bool = True
    """Whether the HTTP engine found the header names and the body's length unambiguous."""
    size: int = field(init=False)
    is_websocket: bool = field(init=False, default=False)
    content_encodings: Sequence[str] = field(init=False, default=())
    overriding_methods: list[str] = field(init=False)
    ranges: list[bytes] = field(init=False)
    _hosts: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        """Every request needs all of these, so they are found in one pass."""
        size, has_codings = len(self.method) + len(self.target), False
        self._hosts, self.ranges, overrides = [], [], []
        for name, value in self.headers:
            size += len(name) + len(value) + 4
            name = name.lower()
            if name == b"host":
                self._hosts.append(value)
            elif name == b"range":
                self.ranges.append(value)
            elif name == b"upgrade":
                self.is_websocket |= b"websocket" in value.lower()
            elif name in _CODINGS:
                has_codings = True
            # CGI-style servers read an underscore in a header's name as a hyphen.
            elif name.replace(b"_", b"-") in _METHOD_OVERRIDES:
                overrides.append(value.decode("latin-1"))
        query = self.target.partition("?")[2]
        if "_method" in query or "%" in query:
            overrides += [value for name, value in parse_qsl(query) if name == "_method"]
        self.size = size
        self.overriding_methods = [method.strip().upper() for method in overrides]
        if has_codings:
            self.content_encodings = self._list_codings()

    def values(self, *names: bytes) -> list[bytes]:
        return [value for name, value in self.headers if name.lower() in names]

    def _list_codings(self) -> list[str]:
        listed = codings(self.headers)
        # Some of AWS's clients announce its framing only here.
        digest = b"".join(self.values(b"x-amz-content-sha256"))
        is_framed = digest.startswith(b"STREAMING-") and b"-PAYLOAD" in digest
        return [*listed, AWS_CHUNKED] if is_framed and AWS_CHUNKED not in listed else listed

    @property
    def loggable_path(self) -> str:
        """The target without the values of its parameters, which often hold tokens."""
        path, mark, query = self.target.partition("?")
        if ";" in path or "#" in path or "@" in path:
            path = _HIDDEN_IN_PATH.sub(REDACTED, path)
        if not mark:
            return path
        keys = (
            f"{name[0]}{REDACTED}" if (name := _PARAMETER_NAME.match(pair)) else REDACTED
            for pair in query.split("&")
            if pair
        )
        return path + mark + "&".join(keys)

    def fault(self, host: str, port: int) -> Reason | None:
        """Why this request cannot be sent to that destination, if it cannot."""
        if self.method.upper() == "CONNECT":
            return Reason.TUNNEL
        values = b"".join([value for _, value in self.headers])
        has_line_break = len(values.translate(None, _LINE_BREAKS)) < len(values)
        if not self.well_framed or len(self._hosts) > 1 or has_line_break:
            return Reason.BAD_REQUEST
        for claim in [*self._hosts, self.authority] if self.authority else self._hosts:
            # The host is normalised, so these spellings of it need not be.
            if claim == host.encode() or claim == join_authority(host, port).encode():
                continue
            try:
                named_host, named_port = split_authority(claim.decode("ascii"))
            except (BadName, UnicodeError):
                return Reason.NAME_MISMATCH
            if named_host != host or named_port not in (None, port):
                return Reason.NAME_MISMATCH
        if self.is_websocket and (self.method != "GET" or self.has_body):
            return Reason.BAD_REQUEST
        return None


def codings(headers: Headers) -> list[str]:
    """How a body is compressed, in the order in which that was done."""
    listed = [
        coding
        for wanted in (b"content-encoding", b"transfer-encoding")
        for name, value in headers
        if name.lower() == wanted
        for coding in value.decode("latin-1").split(",")
    ]
    return real_codings(listed)


@dataclass(frozen=True, slots=True)
class Reply:
    """A mock's response, a refusal or a 502."""

    status: int
    headers: Headers
    body: Body
    parts: tuple[tuple[float, Body], ...] = ()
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


def mock_reply(mock: Mock | FixedReply) -> Reply:
    headers = tuple((name.encode(), value.encode()) for name, value in mock.headers)
    return Reply(mock.status, headers, mock.body)


def refusal_reply(reason: Reason, explanation: str) -> Reply:
    headers = (_PLAIN_TEXT, (b"x-tightbox-reason", reason.encode()))
    return Reply(_STATUSES.get(reason, 403), headers, f"tightbox: {explanation}\n".encode())


def unreachable_reply(host: str, cause: str) -> Reply:
    text = f"tightbox: {host} is allowed, but could not be reached: {cause}.\n"
    return Reply(502, (_PLAIN_TEXT,), text.encode())
