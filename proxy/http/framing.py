"""What a head's fields say about where its body ends (RFC 9112, section 6).

A response's framing is restated where a server was sloppy but every client would understand it.
Only responses are mended: a server could read a mended request otherwise than the proxy judged it,
whereas the client sees only what the proxy frames again.
"""

import re
from dataclasses import dataclass

from tightbox.proxy.http.events import HTTP_10, HTTP_11
from tightbox.proxy.http_types import Headers

TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
NO_BODY_STATUSES = (101, 204, 304)

_LENGTH, _CODING, _CONNECTION = b"content-length", b"transfer-encoding", b"connection"
_SIZES_OF_NAMES = frozenset(map(len, (_LENGTH, _CODING, _CONNECTION)))
_NUMBER = re.compile(rb"0|[1-9][0-9]{0,17}")
_CHUNKED = re.compile(rb"((compress|deflate|gzip)[ \t]*,[ \t]*)?chunked", re.I)
_ENDED_BY_CLOSE = (b"compress", b"deflate", b"gzip", b"identity")


@dataclass(slots=True)
class Framing:
    length: int | None = None
    is_chunked: bool = False
    closes: bool = False
    """Whether the connection carries no further message."""
    is_sound: bool = True
    """Whether it can be read in only one way."""


def framing_of(headers: Headers, version: str, *, is_request: bool) -> Framing:
    length, is_chunked, is_sound, times_stated = None, False, True, 0
    options: list[bytes] = []
    for name, value in headers:
        # Most names are ruled out by their length, which is quicker.
        if len(name) not in _SIZES_OF_NAMES:
            continue
        if (name := name.lower()) == _LENGTH:
            times_stated += 1
            length = int(value) if _NUMBER.fullmatch(value) else None
            is_sound = length is not None
        elif name == _CODING:
            times_stated += 1
            is_chunked = bool(_CHUNKED.fullmatch(value))
            is_known = is_chunked or (not is_request and value.lower() in _ENDED_BY_CLOSE)
            is_sound = is_known and version == HTTP_11
        elif name == _CONNECTION:
            options += _listed(value) if b"," in value else (value.lower(),)
    closes = b"close" in options or (version == HTTP_10 and b"keep-alive" not in options)
    if is_request and (_LENGTH in options or _CODING in options):
        # A proxy further on would take that field out, and could pass the body on as a request.
        is_sound = False
    return Framing(length, is_chunked, closes, is_sound and times_stated < 2)


def plainly_framed(status: int, headers: Headers) -> Headers:
    """A response's fields. Those that are sound, or ambiguous, come back as they are."""
    stated: dict[bytes, list[bytes]] = {_LENGTH: [], _CODING: []}
    for name, value in headers:
        stated.get(name.lower(), []).extend(_listed(value))
    lengths, codings = stated.values()
    others = tuple(each for each in headers if each[0].lower() not in stated)
    if status == 204 and (codings or lengths not in ([], [b"0"])):
        return others
    # RFC 9112, section 6.3: chunks overrule a length, which an intermediary must remove.
    if set(codings) == {b"chunked"} and len(lengths + codings) > 1:
        return (*others, (b"Transfer-Encoding", b"chunked"))
    if set(codings) <= {b"identity", b""} and all(map(bytes.isdigit, lengths)):
        numbers = list({each.lstrip(b"0") or b"0" for each in lengths})
        if len(numbers) == 1 and numbers != lengths + codings:
            return (*others, (b"Content-Length", numbers[0]))
    return headers


def has_body(method: str, status: int) -> bool:
    """Whether a response can have one."""
    return method != "HEAD" and status not in NO_BODY_STATUSES


def _listed(value: bytes) -> list[bytes]:
    return [part.strip(b" \t") for part in value.lower().split(b",")]
