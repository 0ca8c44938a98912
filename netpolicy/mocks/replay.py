"""Finds the recorded exchange that answers a request."""

import json
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tightbox.netpolicy.addresses import can_be_named_in_a_rule
from tightbox.netpolicy.mocks.match import parse_json
from tightbox.netpolicy.mocks.secret_fields import blank_body, comparable_target
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.scanner.compression import CONTENT_CODINGS, DECOMPRESSORS, Corrupt
from tightbox.netpolicy.scanner.scanner import REDACTED

MAX_BODY = 32 * 1024 * 1024

_MAX_STREAMS = 1000

_BOUNDARY = re.compile(r'boundary="?([^";]+)')
_CONDITIONAL = (b"if-none-match", b"if-modified-since")
# What may stand where a secret was removed: part of one JSON string, or of one parameter.
_IN_PLACE_OF_A_SECRET = re.compile(r'[^"&]{0,8192}')
# How much longer than its recorded form a body may be, with other spacing and its secrets in.
_MAX_GROWTH, _ROOM_FOR_SECRETS = 4, 128 * 1024

_Place = tuple[str, str, int]


def decompressed(data: bytes, content_encodings: Iterable[str], largest: int = MAX_BODY) -> bytes:
    """A body as a HAR file holds it. Raises `ValueError`, whose text is the cause."""
    codings = [each.strip().lower() for value in content_encodings for each in value.split(",")]
    streams = 0
    for coding in (each for each in reversed(codings) if each not in ("", "identity")):
        output = bytearray()
        try:
            while data:
                decompressor, streams = DECOMPRESSORS[CONTENT_CODINGS[coding]](), streams + 1
                for part in decompressor.decode(data):
                    if len(output) + len(part) > largest or streams > _MAX_STREAMS:
                        raise ValueError("it is too large")
                    output += part
                data = (decompressor.rest or b"").lstrip(b"\0")
        except (KeyError, Corrupt):
            raise ValueError("it could not be decompressed") from None
        data = bytes(output)
    return data


@dataclass(frozen=True, slots=True)
class Recorded:
    """One recorded request and its reply."""

    request: Request
    """Its body is None if the file lacks it, and then any body matches."""
    reply: FixedReply
    lacks_body: bool = False
    is_cut_off: bool = False


@dataclass(frozen=True, slots=True)
class _Entry:
    number: int
    recorded: Recorded
    body: str | None = field(repr=False)


class Recording:
    """The exchanges of a HAR file. It never changes, and its `str` stands for it in a digest."""

    def __init__(
        self,
        path: Path,
        digest: str,
        exchanges: Iterable[Recorded],
        ignore_query: tuple[str, ...] = (),
        ignore_body: bool = False,
        line: int = 0,
    ) -> None:
        self.path, self.digest, self.line = path, digest, line
        self.exchanges = tuple(exchanges)
        self.ignore_query, self.ignore_body = ignore_query, ignore_body
        self._identity = json.dumps([digest, ignore_query, ignore_body])
        self._ports: dict[str, set[int]] = {}
        self._targets: dict[_Place, dict[str, list[_Entry]]] = {}
        self._with_gaps: dict[_Place, set[str]] = {}
        for number, each in enumerate(self.exchanges):
            request = each.request
            place, target = _place(request), comparable_target(request.target, ignore_query)
            self._ports.setdefault(request.host, set()).add(request.port)
            entries = self._targets.setdefault(place, {}).setdefault(target, [])
            entries.append(_Entry(number, each, self._comparable_body(request)))
            if REDACTED in target:
                self._with_gaps.setdefault(place, set()).add(target)

    def __str__(self) -> str:
        return self._identity

    @property
    def hosts(self) -> list[str]:
        return sorted(self._ports)

    @property
    def direct_endpoints(self) -> list[tuple[str, int]]:
        return [
            (host, port)
            for host, ports in self._ports.items()
            if is_address(host) and ":" not in host and can_be_named_in_a_rule(host)
            for port in ports
        ]

    def ports_of(self, host: str) -> set[int]:
        return self._ports.get(host, set())

    def find(self, request: Request, used: Container[int] = ()) -> int | str:
        """The place of the first match not in `used`, or else of the last. For a miss, why."""
        place, target = _place(request), comparable_target(request.target, self.ignore_query)
        targets = self._targets.get(place, {})
        found = targets.get(target) or sorted(
            (
                entry
                for pattern in self._with_gaps.get(place, ())
                if _fits(target, pattern)
                for entry in targets[pattern]
            ),
            key=lambda entry: entry.number,
        )
        if not found:
            return "no entry has this method and URL"
        if not (found := [each for each in found if _suits(each.recorded, request)]):
            return "it was recorded for another range, or only as not modified"
        if not (found := self._with_body_of(request, found)):
            return "it was recorded with another body"
        if not (found := [each for each in found if not each.recorded.lacks_body]):
            return "it was recorded without the response's body"
        return next((each for each in found if each.number not in used), found[-1]).number

    def _with_body_of(self, request: Request, entries: list[_Entry]) -> list[_Entry]:
        sent = request if request.has_body else replace(request, body=b"")
        sizes = [
            len(each.recorded.request.body or b"") for each in entries if each.body is not None
        ]
        if sent.body is None or not sizes:
            return entries
        # So that the work follows what was recorded, and not what a sandbox chooses to send.
        largest = min(_ROOM_FOR_SECRETS + _MAX_GROWTH * max(sizes), MAX_BODY)
        body = self._comparable_body(sent, largest) if len(sent.body) <= largest else None
        return [
            each
            for each in entries
            if each.body is None or (body is not None and _fits(body, each.body))
        ]

    def _comparable_body(self, request: Request, largest: int = MAX_BODY) -> str | None:
        if self.ignore_body or request.body is None:
            return None
        content_type = _header(request, b"content-type")
        body = request.body
        # A recorded body is decompressed already, whatever its header says.
        with suppress(ValueError):
            body = decompressed(body, [_header(request, b"content-encoding")], largest)
        try:
            text = json.dumps(parse_json(body), sort_keys=True)
        except ValueError:
            text = body.decode("latin-1")
        if boundary := _BOUNDARY.search(content_type):
            text = text.replace(boundary[1], "boundary")
        return blank_body(text, content_type)


def _place(request: Request) -> _Place:
    return request.method, request.host, request.port


def _header(request: Request, *names: bytes) -> str:
    values = (value for name, value in request.headers if name.lower() in names)
    return b", ".join(values).decode("latin-1")


def _suits(recorded: Recorded, request: Request) -> bool:
    if recorded.reply.status == 304:
        return bool(_header(request, *_CONDITIONAL))
    is_part = recorded.reply.status in (206, 416)
    return not is_part or _header(recorded.request, b"range") == _header(request, b"range")


def _fits(text: str, pattern: str) -> bool:
    """Equal, but for whatever `text` has where a secret was removed from `pattern`."""
    if text == pattern:
        return True
    first, *rest = pattern.split(REDACTED)
    if not (rest and text.startswith(first) and text.endswith(rest[-1])):
        return False
    position, end = len(first), len(text) - len(rest[-1])
    for piece in rest[:-1]:
        start = text.find(piece, position, end)
        if start < 0 or not _IN_PLACE_OF_A_SECRET.fullmatch(text, position, start):
            return False
        position = start + len(piece)
    return position <= end and bool(_IN_PLACE_OF_A_SECRET.fullmatch(text, position, end))
