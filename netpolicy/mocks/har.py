"""Reads HAR files as tightbox, browsers and mitmproxy write them."""

import base64
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode, urlsplit

from tightbox.netpolicy.mocks.replay import Recorded
from tightbox.netpolicy.mocks.secret_fields import blank_header
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.names import BadName, normalise_host
from tightbox.netpolicy.request import HTTP_TOKEN, Request
from tightbox.netpolicy.text import decode

MAX_FILE = 512 * 1024 * 1024
MAX_ENTRIES = 50_000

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
_FROM_WINDOWS_1252 = {
    ord(bytes([byte]).decode("cp1252", "ignore") or chr(byte)): byte for byte in range(0x80, 0xA0)
}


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
    match document:
        case {"log": {"entries": list(entries)}}:
            pass
        case _:
            raise BadHar('is not a HAR file: it has no "log" with "entries"')
    if len(entries) > MAX_ENTRIES:
        raise BadHar(f"has over {MAX_ENTRIES} entries")
    creator = str(document["log"].get("creator"))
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
    sizes = [content.get("size"), answered.get("bodySize")]
    is_due = method != "HEAD" and status not in (204, 205) and not 300 <= status < 400
    lacks_body = is_due and not body and any(int(size or 0) > 0 for size in sizes)
    reply = FixedReply(status, tuple(headers), body or b"")
    return Recorded(request, reply, lacks_body, entry.get("_cutOff") is True)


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
        stated = (value for name, value in _headers(request) if name.lower() == "content-length")
        length = next(map(int, filter(str.isdecimal, stated)), None)
    if body := _bytes_in(posted, kind, length):
        return body
    if posted.get("params") and "urlencoded" in kind:
        pairs = [(each["name"], each.get("value") or "") for each in posted["params"]]
        return urlencode(
            [(unquote_plus(name), unquote_plus(value)) for name, value in pairs]
        ).encode()
    return None if posted.get("params") or int(request.get("bodySize") or 0) > 0 else b""


def _bytes_in(content: Any, content_type: str, length: int | None = None) -> bytes | None:
    """The true `length`, where a program gives it, shows how that program read the text."""
    if not (text := content.get("text")):
        return None
    if (content.get("encoding") or content.get("_encoding") or "").lower() == "base64":
        return base64.b64decode("".join(text.split()), validate=True)
    named = _CHARSET.search(content_type)
    if named:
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
