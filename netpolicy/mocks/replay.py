"""Reads HAR files as tightbox, browsers and mitmproxy write them, and replays their exchanges."""

import base64
import json
import re
from codecs import BOM_UTF8
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode, urlsplit

from tightbox.netpolicy.addresses import can_be_named_in_a_rule
from tightbox.netpolicy.mocks.match import parse_json
from tightbox.netpolicy.mocks.secret_fields import blank_body, blank_header, comparable_target
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.names import BadName, is_address, normalise_host
from tightbox.netpolicy.request import HTTP_TOKEN, Request
from tightbox.netpolicy.scanner.compression import CONTENT_CODINGS, DECOMPRESSORS, Corrupt
from tightbox.netpolicy.scanner.scanner import REDACTED
from tightbox.netpolicy.text import decode

MAX_FILE = 512 * 1024 * 1024
MAX_ENTRIES = 50_000
MAX_BODY = 32 * 1024 * 1024
_MAX_STREAMS = 1000

_BOUNDARY = re.compile(r'boundary="?([^";]+)')
_CONDITIONAL = (b"if-none-match", b"if-modified-since")
# What may stand where a secret was removed: part of one JSON string, or of one parameter.
_IN_PLACE_OF_A_SECRET = re.compile(r'[^"&]{0,8192}')
# How much longer than its recorded form a body may be, with other spacing and its secrets in.
_MAX_GROWTH, _ROOM_FOR_SECRETS = 4, 128 * 1024

_DEFAULT_PORTS = {"http": 80, "https": 443}
# A HAR holds bodies decoded, so what described them on the wire is stale.
_STALE_HEADERS = frozenset(
    "content-encoding content-length transfer-encoding connection keep-alive proxy-connection "  # noqa: SIM905
    "upgrade te trailer alt-svc".split()
)
_CHARSET = re.compile(r'(?i)charset="?([\w-]+)')
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_PRINTABLE_ASCII = "".join(map(chr, range(0x21, 0x7F)))
# These read text with no charset a byte at a time: as Latin-1, and as Windows-1252.
_MITMPROXY, _CHROMIUM = "mitmproxy", "WebInspector"
_TIGHTBOX, _PLAYWRIGHT = "tightbox", "Playwright"
# Chromium's, and Playwright's two.
_MARKS_OF_FAILURE = ("_error", "_failureText", "_wasAborted")
# What an empty body can take on the wire: compressed, and as a last chunk or frame.
_COMPRESSED_NOTHING, _FRAMED_NOTHING = 32, 16
_FROM_WINDOWS_1252 = {
    ord(bytes([byte]).decode("cp1252", "ignore") or chr(byte)): byte for byte in range(0x80, 0xA0)
}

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
                # Zeros may pad a member, but in Snappy they start one.
                data = (decompressor.rest or b"").lstrip(b"" if "snappy" in coding else b"\0")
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
    compressed: FixedReply | None = None

    def reply_to(self, request: Request) -> FixedReply:
        """A client that accepts what the recorded one did gets the very bytes that it got."""
        accepted = (_header(each, b"accept-encoding") for each in (request, self.request))
        return self.compressed if self.compressed and len(set(accepted)) == 1 else self.reply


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
        if not (found := targets.get(target)):
            fitting = (each for each in self._with_gaps.get(place, ()) if _fits(target, each))
            found = [entry for pattern in fitting for entry in targets[pattern]]
            found.sort(key=lambda entry: entry.number)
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


class BadHar(Exception):
    """The rest of a sentence that starts with the file."""


def read_har(data: bytes) -> list[Recorded]:
    """In the order in which they began. Entries that hold no HTTP response are left out."""
    try:
        document = json.loads(decode(data))
    except UnicodeError:
        raise BadHar("is not in UTF-8") from None
    except json.JSONDecodeError as error:
        raise BadHar(f"is not JSON (line {error.lineno}: {error.msg})") from None
    except (ValueError, RecursionError):
        raise BadHar("is not JSON that can be read") from None
    log = document.get("log") if isinstance(document, dict) else None
    if not (isinstance(log, dict) and isinstance(entries := log.get("entries"), list)):
        raise BadHar('is not a HAR file: it has no "log" with "entries"')
    if len(entries) > MAX_ENTRIES:
        raise BadHar(f"has over {MAX_ENTRIES} entries")
    creator = str(log.get("creator"))
    found = []
    for number, entry in enumerate(entries):
        try:
            if recorded := _read_entry(entry, creator):
                found.append((_start_of(entry), recorded))
        except KeyError as error:
            raise BadHar(f"has no {error} in log.entries[{number}]") from None
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise BadHar(f"has a malformed value in log.entries[{number}]") from None
    if all(start is not None for start, _ in found):
        found.sort(key=lambda pair: pair[0] or 0)
    return [recorded for _, recorded in found]


def _start_of(entry: Any) -> float | None:
    with suppress(KeyError, TypeError, ValueError):
        return datetime.fromisoformat(entry["startedDateTime"]).timestamp()
    return None


def _read_entry(entry: Any, creator: str) -> Recorded | None:
    sent, answered = entry["request"], entry.get("response") or {}
    try:
        url = urlsplit(sent["url"].strip())
    except ValueError:
        # As when a secret was removed from its host.
        return None
    status = int(answered.get("status") or 0)
    method = sent["method"].strip().upper()
    if url.scheme not in _DEFAULT_PORTS or not 200 <= status <= 599 or method == "CONNECT":
        return None
    try:
        host = normalise_host(url.hostname or "")
    except BadName:
        return None
    target = quote((url.path or "/") + f"?{url.query}" * bool(url.query), _PRINTABLE_ASCII)
    fields = tuple((name.encode(), value.encode()) for name, value in _headers(sent))
    port = url.port or _DEFAULT_PORTS[url.scheme]
    posted = _request_body(sent, creator)
    request = Request(url.scheme, host, port, method, target, headers=fields, body=posted)

    content, given = answered.get("content") or {}, list(_headers(answered))
    kinds = [value for name, value in given if name.lower() == "content-type"]
    length = content.get("size") if _CHROMIUM in creator else None
    if _MITMPROXY in creator:
        # It gives the compressed size.
        length = content.get("size", 0) + content.get("compression", 0)
    elif _PLAYWRIGHT in creator and not _codings(answered):
        length = _stated_length(answered)
    body = _bytes_in(content, kinds[0] if kinds else content.get("mimeType") or "", length)
    # The length is all that a HEAD request is for.
    stale = _STALE_HEADERS - {"content-length"} if method == "HEAD" else _STALE_HEADERS
    # A browser's file holds its user's cookies, which are not for the agent.
    headers = [(n, blank_header(n, value)) for n, value in given if n.lower() not in stale]
    if body and not kinds and "/" in (kind := content.get("mimeType") or ""):
        headers.append(("Content-Type", _CONTROLS.sub("", kind)))
    if status == 304 and body:
        # The browser had it in its cache.
        status = 200
    is_due = method != "HEAD" and status not in (204, 205) and not 300 <= status < 400
    lacks_body = is_due and not _holds_whole_body(answered, len(body or b""), creator)
    # Earlier releases also gave this mark to a whole response whose stream had not yet ended.
    has_all = answered.get("bodySize", -1) == _stated_length(answered)
    is_cut_off = entry.get("_cutOff") is True and not has_all
    reply = FixedReply(status, tuple(headers), body or b"")
    return Recorded(request, reply, lacks_body, is_cut_off, _as_compressed(answered, reply))


def _holds_whole_body(response: Any, held: int, creator: str) -> bool:
    """Programs leave a body out, shorten it or keep it in another file, and seldom say so."""
    content = response.get("content") or {}
    if _TIGHTBOX in creator and isinstance(content.get("text"), str):
        # Its sizes are those from before secrets were removed.
        return True
    size = -1 if content.get("size") is None else int(content["size"])
    if _MITMPROXY in creator:
        size += content.get("compression", 0)
    stated, is_compressed = _stated_length(response), bool(_codings(response))
    has_failed = any(response.get(mark) for mark in _MARKS_OF_FAILURE)
    if held:
        if stated is not None and not is_compressed:
            return held >= stated
        if not content.get("encoding"):
            # Playwright counts the text in UTF-8, whatever its charset.
            held = max(held, len(content["text"].encode(errors="replace")))
        return held >= size and not has_failed
    slack = _COMPRESSED_NOTHING * is_compressed + _FRAMED_NOTHING * (stated is None)
    if size > 0 or max(stated or 0, int(response.get("bodySize") or 0)) > slack:
        return False
    if stated == 0:
        return True
    promises_content = int(response["status"]) in (200, 206) and content.get("mimeType")
    if _MITMPROXY in creator and promises_content and not response.get("bodySize"):
        # It writes a body that it streamed, or that was cut, just as it does an empty one.
        return False
    # Firefox comments that it left a body out.
    is_empty = content.get("text") == "" or (size == 0 and not content.get("comment"))
    return is_empty and not has_failed


def _as_compressed(response: Any, reply: FixedReply) -> FixedReply | None:
    """The reply as its server sent it, unless the file's text has been edited since."""
    if text := (response.get("content") or {}).get("_compressed"):
        data, codings = base64.b64decode(text, validate=True), _codings(response)
        with suppress(ValueError):
            if decompressed(data, codings) == reply.body:
                coding = ("Content-Encoding", ", ".join(codings))
                return FixedReply(reply.status, (*reply.headers, coding), data)
    return None


def _values(message: Any, wanted: str) -> list[str]:
    return [value for name, value in _headers(message) if name.lower() == wanted]


def _stated_length(message: Any) -> int | None:
    return next(map(int, filter(str.isdecimal, _values(message, "content-length"))), None)


def _codings(message: Any) -> list[str]:
    given = _values(message, "content-encoding")
    return [each for each in given if each.lower() not in ("", "identity")]


def _headers(message: Any) -> Iterator[tuple[str, str]]:
    for header in message.get("headers") or ():
        # This leaves out HTTP/2's pseudo-headers too.
        if HTTP_TOKEN.fullmatch(name := header["name"].strip()):
            # Firefox and Safari put the values of a repeated header on lines of their own.
            for value in str(header.get("value") or "").split("\n"):
                yield name, _CONTROLS.sub("", value).strip().encode(errors="replace").decode()


def _request_body(request: Any, creator: str) -> bytes | None:
    posted = request.get("postData") or {}
    kind = posted.get("mimeType") or ""
    length = request.get("bodySize") if _MITMPROXY in creator else None
    if _CHROMIUM in creator:
        # Its bodySize is that of the text, in UTF-8.
        length = _stated_length(request)
    if body := _bytes_in(posted, kind, length):
        return body
    if posted.get("params") and "urlencoded" in kind:
        pairs = [(each["name"], each.get("value") or "") for each in posted["params"]]
        unquoted = [(unquote_plus(name), unquote_plus(value)) for name, value in pairs]
        return urlencode(unquoted).encode()
    return None if posted.get("params") or int(request.get("bodySize") or 0) > 0 else b""


def _bytes_in(content: Any, content_type: str, length: int | None = None) -> bytes | None:
    """The true `length`, where a program gives it, shows how that program read the text."""
    if not (text := content.get("text")):
        return None
    if (content.get("encoding") or content.get("_encoding") or "").lower() == "base64":
        return base64.b64decode("".join(text.split()), validate=True)
    if named := _CHARSET.search(content_type):
        with suppress(LookupError, UnicodeError):
            return _with_byte_order_mark(text.encode(named[1]), length)
    if len(text) == length:
        with suppress(UnicodeError):
            return bytes(text.translate(_FROM_WINDOWS_1252).encode("latin-1"))
    try:
        # mitmproxy writes a byte that it could not decode as a lone surrogate.
        return _with_byte_order_mark(text.encode(errors="surrogateescape"), length)
    except UnicodeError:
        return bytes(text.encode(errors="replace"))


def _with_byte_order_mark(data: bytes, length: int | None) -> bytes:
    """A browser drops a byte-order mark from the text, but counts it."""
    return BOM_UTF8 + data if length == len(BOM_UTF8) + len(data) else data
