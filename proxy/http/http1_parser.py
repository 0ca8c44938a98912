"""Parses HTTP/1 with llhttp, which must accept every field and chunk before it counts as sound.

httptools can neither pause llhttp nor say how far it has read, so it is given one head, or one
body's chunks, at a time. It gets a stand-in for the first line, because it knows only a fixed list
of methods, and refuses the raw UTF-8 that curl leaves in a query.
"""

import re

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.http.events import HTTP_10, HTTP_11, Request, Response
from tightbox.proxy.http.framing import Framing, framing_of, plainly_framed
from tightbox.proxy.http_types import Headers, RequestHead

# For a head, a chunk's size line, trailers, or requests that are pipelined behind an open one.
MAX_UNPARSED = 256 * 1024

_REQUEST_LINE = re.compile(rb"([A-Za-z0-9_-]+) (\S+) HTTP/1\.([01])\r?\n")
# But for its NULs, git's own protocol would pass for one, and each side would wait for the other.
_START_OF_REQUEST_LINE = re.compile(rb"[A-Za-z0-9_-]*( [^\s\0]*( [HTP/1.0]*\r?)?)?")
_ABSOLUTE_TARGET = re.compile(rb"https?://([\w.:\[\]-]+)(/.*)?", re.I)
_STATUS_LINE = re.compile(rb"HTTP/(\d\.\d)[ \t]+([1-9]\d\d)(?:[ \t]+([^\r\n\0]*))?\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_CONTROL = re.compile(rb"[\0-\x1f\x7f]")
# Some sites put these in cookies, which clients send back. None can end a line.
_HARMLESS_CONTROL = re.compile(rb"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f]")
_LINE_BREAK = re.compile(rb"\r\n |[\r\0]")

_STAND_IN_REQUEST, _STAND_IN_RESPONSE = b"PUT / HTTP/1.1\r\n", b"HTTP/1.1 200 OK\r\n"


class ParseError(Exception):
    def __init__(self, reason: Reason = Reason.BAD_REQUEST) -> None:
        self.reason = reason


class _Fields:
    """Collects what llhttp finds."""

    is_whole = False

    def __init__(self) -> None:
        self.fields: list[tuple[bytes, bytes]] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.is_whole = True


class _Chunks(_Fields):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[bytes] = []
        self.on_body = self.parts.append
        self.has_ended = False

    def on_message_complete(self) -> None:
        self.has_ended = True


class Reader:
    """Cuts what one peer sends into heads and bodies."""

    def __init__(self) -> None:
        self.unread = b""
        self.is_in_body = False
        self.is_malformed = False
        self.trailers: Headers = ()
        self._searched = 0
        self._left: int | None = None
        self._chunks: tuple[HttpRequestParser, _Chunks] | None = None
        self._framing = bytearray()
        """What llhttp has taken since the last byte of the body."""

    @property
    def is_over_limit(self) -> bool:
        return len(self.unread) + len(self._framing) > MAX_UNPARSED

    def take_unread(self) -> bytes:
        unread, self.unread = b"".join((self._framing, self.unread)), b""
        self._framing.clear()
        return unread

    def find_head(self) -> bytes | None:
        """The next head with its blank line, once it is whole. It stays unread until `begin`."""
        # Some peers end a body with a line break that its length leaves out.
        unread = self.unread = self.unread.lstrip(b"\r\n")
        if end := _END_OF_HEAD.search(unread, self._searched, MAX_UNPARSED):
            return unread[: end.end()]
        self._searched = max(len(unread) - 2, 0)
        return None

    def begin(self, head: bytes, length: int | None, is_chunked: bool = False) -> None:
        """Go on to the body behind a head. With neither length nor chunks, it never ends."""
        self.unread, self._searched = self.unread[len(head) :], 0
        self._left, self.trailers = length, ()
        self.is_in_body = is_chunked or length != 0
        if is_chunked:
            parser = HttpRequestParser(chunks := _Chunks())
            # Padded sizes are common, and all chunks are written afresh.
            parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)
            parser.feed_data(_STAND_IN_REQUEST + b"Transfer-Encoding: chunked\r\n\r\n")
            chunks.fields.clear()
            self._chunks = parser, chunks

    def read_body(self) -> bytes:
        """All that has come of it, as one piece since each scan has a cost, up to any fault."""
        if self._chunks:
            return self._read_chunks(*self._chunks)
        data = self.unread[: self._left]
        self.unread = self.unread[len(data) :]
        if self._left is not None:
            self._left -= len(data)
            self.is_in_body = self._left > 0
        return data

    def _read_chunks(self, parser: HttpRequestParser, chunks: _Chunks) -> bytes:
        data, view, start = self.unread, memoryview(self.unread), 0
        while start < len(data) and not chunks.has_ended:
            end, count = _next_possible_end(data, start), len(chunks.parts)
            try:
                parser.feed_data(view[start:end])
            except HttpParserUpgrade:
                # Trailers that ask for one mean nothing.
                pass
            except HttpParserError:
                self.is_malformed = True
                break
            if len(chunks.parts) > count:
                self._framing.clear()
            else:
                self._framing += view[start:end]
            start = end
        self.unread, body = data[start:], b"".join(chunks.parts)
        chunks.parts.clear()
        if chunks.has_ended:
            self.trailers, self.is_in_body, self._chunks = tuple(chunks.fields), False, None
            self._framing.clear()
        return body


def _next_possible_end(data: bytes, start: int) -> int:
    """Chunks end with an empty line, which may have begun in what came before `data`."""
    if start == 0 and (end := data.find(b"\n", 0, 2)) >= 0:
        return end + 1
    found = data.find(b"\n\r\n", max(start - 1, 0))
    return found + 3 if found >= 0 else len(data)


def may_be_request(start: bytes) -> bool:
    return bool(_REQUEST_LINE.match(start) or _START_OF_REQUEST_LINE.fullmatch(start))


def parse_request(stream_id: int, head: bytes) -> tuple[Request, Framing]:
    """An unsound head that can still be split into fields is given, so that it can be logged."""
    if not (line := _REQUEST_LINE.match(head)):
        raise ParseError(Reason.NOT_HTTP)
    method, target, minor = line.groups()
    authority, block = b"", head[line.end() :]
    if method == b"CONNECT":
        authority, target = target, b""
    elif not target.startswith(b"/") and target != b"*":
        if not (absolute := _ABSOLUTE_TARGET.fullmatch(target)):
            raise ParseError
        authority, target = absolute[1], absolute[2] or b"/"
    is_sound = not _CONTROL.search(target)
    if (fields := _parse_fields(block, is_request=True)) is None:
        fields = _split_loosely(block)
        is_sound &= _are_accepted(fields, is_request=True)
    version = HTTP_11 if minor == b"1" else HTTP_10
    framing = framing_of(fields, version, is_request=True)
    length = None if framing.is_chunked else framing.length or 0
    request = RequestHead(
        method.decode(),
        target.decode("latin-1"),
        authority,
        fields,
        has_body=length != 0,
        well_framed=is_sound and framing.is_sound,
    )
    return Request(stream_id, request, version, length), framing


def parse_response(stream_id: int, head: bytes) -> tuple[Response, Framing]:
    if not (line := _STATUS_LINE.match(head)):
        raise ParseError
    version, status = HTTP_11 if line[1] > b"1.0" else HTTP_10, int(line[2])
    block = head[line.end() :]
    fields = _parse_fields(block, is_request=False)
    framing = framing_of(fields or (), version, is_request=False)
    if fields is None or not framing.is_sound or status == 204:
        # RFC 9112, sections 5.1 and 5.2: a proxy takes out a space before the colon, and folds.
        loose = (
            (name.rstrip(b" \t"), _LINE_BREAK.sub(b" ", value).strip(b" \t"))
            for name, value in _split_loosely(block)
        )
        fields = plainly_framed(status, tuple(loose))
        framing = framing_of(fields, version, is_request=False)
        if not (framing.is_sound and _are_accepted(fields, is_request=False)):
            raise ParseError
    return Response(stream_id, status, fields, version, line[3] or b"", framing.length), framing


def write_fields(fields: Headers) -> bytes:
    """With the blank line that ends a head."""
    return b"\r\n".join([*map(b": ".join, fields), b"", b""]) if fields else b"\r\n"


def _parse_fields(block: bytes, *, is_request: bool) -> Headers | None:
    """None unless llhttp, with no leniency, accepts them."""
    found = _Fields()
    try:
        if is_request:
            HttpRequestParser(found).feed_data(_STAND_IN_REQUEST + block)
        else:
            HttpResponseParser(found).feed_data(_STAND_IN_RESPONSE + block)
    except HttpParserUpgrade:
        pass
    except HttpParserError:
        return None
    return tuple(found.fields) if found.is_whole else None


def _split_loosely(block: bytes) -> Headers:
    """For lines that llhttp refused. A fold stays in its value."""
    fields: list[tuple[bytes, list[bytes]]] = []
    for line in block.split(b"\n")[:-2]:
        line = line.removesuffix(b"\r")
        name, colon, value = line.partition(b":")
        if fields and line.startswith((b" ", b"\t")):
            fields[-1][1].append(line.strip(b" \t"))
        elif name and colon:
            fields.append((name, [value.strip(b" \t")]))
        else:
            raise ParseError
    return tuple((name, b"\r\n ".join(lines)) for name, lines in fields)


def _are_accepted(fields: Headers, *, is_request: bool) -> bool:
    """Whether llhttp reads just these fields from them, as they would be written."""
    masked = tuple((name, _HARMLESS_CONTROL.sub(b"?", value)) for name, value in fields)
    return _parse_fields(write_fields(masked), is_request=is_request) == masked
