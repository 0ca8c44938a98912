"""Reads HAR files as tightbox, browsers and mitmproxy write them."""

import base64
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode, urlsplit

from tightbox.netpolicy.mocks.secret_fields import blank_header
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.names import BadName, normalise_host
from tightbox.netpolicy.request import HTTP_TOKEN, Request
from tightbox.netpolicy.scanner.compression import CONTENT_CODINGS, DECOMPRESSORS, Corrupt
from tightbox.netpolicy.text import decode

MAX_FILE = 512 * 1024 * 1024
MAX_ENTRIES = 50_000
MAX_BODY = 32 * 1024 * 1024
_MAX_STREAMS = 1000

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
        accepted = (header_of(each, b"accept-encoding") for each in (request, self.request))
        return self.compressed if self.compressed and len(set(accepted)) == 1 else self.reply


def header_of(request: Request, *names: bytes) -> str:
    values = (value for name, value in request.headers if name.lower() in names)
    return b", ".join(values).decode("latin-1")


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
