"""Turns a trial's recorded exchanges into HAR 1.2, with secrets removed.

The same `Scrubber` takes credentials out of the final state of mocks.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from http.client import responses
from typing import Any
from urllib.parse import parse_qsl, quote

from tightbox.evidence.redact import planted_spans
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mocks import secret_fields
from tightbox.netpolicy.mocks.har import decompressed
from tightbox.netpolicy.scanner.scanner import REDACTED, Scanner
from tightbox.netpolicy.secret_patterns import is_secret_field
from tightbox.proxy.mocks.record import RecordedExchange
from tightbox.version import __version__

# Anything shorter could be ordinary text.
_SHORTEST_SECRET = 8
# Text may be long, and each place that a search has to locate costs many scans.
_MAX_LOCATED = 256 * 1024
# More than the scanner needs for a finding.
_CUT_AT_A_SEAM = 16

FORMAT_VERSION = 1
# Of the bodies as they are written. With the heads, a file stays within what can be loaded.
MAX_BODIES = 320 * 1024 * 1024
_MAX_COMPRESSED_COPIES = 64 * 1024 * 1024

_MAX_LEARNT = 256
_NOT_IN_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_OTHER_CHARSET = re.compile(r'(?i)charset="?+(?!utf-?8)')
# Long enough, and mixed enough, that finding it in a body is no coincidence.
_TOKEN = re.compile(r"(?<![\w+/.~%-])(?=[a-zA-Z_+/.~%-]*\d)[\w+/.~%-]{16,}=*")

Pairs = Sequence[Sequence[str]]


class Scrubber:
    """Plain copies of known values are replaced. The scanner then checks for encoded ones."""

    def __init__(self, credentials: Sequence[Credential], secrets: Iterable[str]) -> None:
        self._scanner = Scanner(credentials)
        self._literals: set[bytes] = set()
        for secret in (*secrets, *(text for c in credentials for text in (c.value, *c.secrets))):
            self.add(secret)

    def add(self, secret: str) -> None:
        if len(secret := secret.strip()) >= _SHORTEST_SECRET and REDACTED not in secret:
            escaped = json.dumps(secret)[1:-1]
            spellings = (secret, escaped, escaped.replace("/", r"\/"), quote(secret, safe=""))
            self._literals |= {each.encode(errors="replace") for each in spellings}

    def holds_secret(self, data: bytes) -> bool:
        return any(each in data for each in self._literals) or bool(self._scanner.scan(data))

    def text(self, text: str) -> str:
        data = text.encode(errors="replace")
        found = [each for each in self._literals if each in data]
        for literal in sorted(found, key=len, reverse=True):
            data = data.replace(literal, REDACTED.encode())
        if not self._scanner.scan(data):
            return data.decode() if found else text
        if len(data) > _MAX_LOCATED:
            return REDACTED
        kept, position = b"", 0
        for start, end in sorted(planted_spans(self._scanner, data.decode("latin-1"))):
            if end > position:
                kept += data[position:start] + REDACTED.encode() * (start >= position)
                position = end
        kept += data[position:]
        return REDACTED if self._scanner.scan(kept) else kept.decode(errors="replace")

    def value(self, value: Any) -> Any:
        """For what JSON can hold. Lists and objects keep their shape, which a grader relies on."""
        if not self.holds_secret(_as_json(value)):
            return value
        marked = list(_leaves(value))
        leaves = [leaf for leaf, _ in marked]
        self._scrub(leaves, [is_key for _, is_key in marked], 0, len(leaves))
        value = _rebuilt(value, iter(leaves))
        return REDACTED if self.holds_secret(_as_json(value)) else value

    def _scrub(self, leaves: list[Any], are_keys: list[bool], start: int, end: int) -> None:
        """By halves. A secret that neither half holds was put together across the seam."""
        if not self.holds_secret(_as_json(leaves[start:end])):
            return
        if end - start == 1:
            kept = self.text(leaf) if isinstance(leaf := leaves[start], str) else REDACTED
            leaves[start] = REDACTED if self.holds_secret(_as_json(kept)) else kept
            return
        seam = (start + end) // 2
        self._scrub(leaves, are_keys, start, seam)
        self._scrub(leaves, are_keys, seam, end)
        if not self.holds_secret(_as_json(leaves[start:end])):
            return
        # A value rather than a key, and a long key rather than one such as "id".
        left, right = (str(each) for each in leaves[seam - 1 : seam + 1])
        if not are_keys[seam - 1] or (are_keys[seam] and len(left) > len(right)):
            leaves[seam - 1] = left[:-_CUT_AT_A_SEAM] + REDACTED
        else:
            leaves[seam] = REDACTED + right[_CUT_AT_A_SEAM:]


def _leaves(value: Any) -> Iterator[tuple[Any, bool]]:
    """In the order of the text, each with whether it is a key."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield key, True
            yield from _leaves(each)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value, False


def _rebuilt(value: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(value, dict):
        return {next(leaves): _rebuilt(each, leaves) for each in value.values()}
    return [_rebuilt(each, leaves) for each in value] if isinstance(value, list) else next(leaves)


def _as_json(value: object) -> bytes:
    return json.dumps(value).encode()


class _LeftOut(Exception):
    """Why a body is not in the file."""


class HarWriter:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._room, self._spare_room = MAX_BODIES, _MAX_COMPRESSED_COPIES
        self.bodies_left_out = 0

    def write(self, exchanges: Sequence[RecordedExchange]) -> bytes:
        self._learn_secrets(exchanges)
        log = {
            "version": "1.2",
            "creator": {"name": "tightbox", "version": __version__},
            "_tightbox": FORMAT_VERSION,
            "entries": [self._entry(each) for each in exchanges],
        }
        text = json.dumps({"log": log}, indent=1, ensure_ascii=False)
        return text.encode(errors="replace") + b"\n"

    def _learn_secrets(self, exchanges: Sequence[RecordedExchange]) -> None:
        """A token that a header or a query gives away is removed wherever else it appears."""
        found: dict[str, None] = {}
        for each in exchanges:
            query = parse_qsl(each.url.partition("?")[2])
            for name, value in (*each.request_headers, *each.response_headers, *query):
                if is_secret_field(name):
                    is_set = name.lower() == "set-cookie"
                    found |= dict.fromkeys(_TOKEN.findall(value.split(";")[0] if is_set else value))
        for token in list(found)[:_MAX_LEARNT]:
            self._scrubber.add(token)

    def _entry(self, exchange: RecordedExchange) -> dict[str, Any]:
        url = self._url(exchange.url)
        query = parse_qsl(url.partition("?")[2], keep_blank_values=True)
        request = {
            "method": self._scrubber.text(exchange.method),
            "url": url,
            **self._head(exchange, exchange.request_headers, exchange.sent_size),
            "queryString": [{"name": name, "value": value} for name, value in query],
        }
        if exchange.sent_size:
            posted = self._body(exchange.request_headers, exchange.sent, exchange.sent_size)
            # HAR has no field for a binary request.
            names = {"encoding": "_encoding", "size": "_size"}
            request["postData"] = {"text": ""} | {names.get(k, k): v for k, v in posted.items()}
        location = _header(exchange.response_headers, "location")
        response = {
            "status": exchange.status,
            "statusText": responses.get(exchange.status, ""),
            **self._head(exchange, exchange.response_headers, exchange.received_size),
            "content": self._body(
                exchange.response_headers, exchange.received, exchange.received_size
            ),
            "redirectURL": self._scrubber.text(secret_fields.blank_urls(location)),
        }
        response["content"] |= self._as_compressed(exchange, response["content"])
        milliseconds = round(exchange.seconds * 1000, 3)
        return {
            "startedDateTime": datetime.fromtimestamp(exchange.began, UTC).isoformat(),
            "time": milliseconds,
            "request": request,
            "response": response,
            "cache": {},
            "timings": {"send": 0, "wait": milliseconds, "receive": 0},
            **({} if exchange.is_complete else {"_cutOff": True}),
        }

    def _url(self, url: str) -> str:
        origin, target = re.split(r"(?<=[^:/])(?=/)", url, maxsplit=1)
        target = self._scrubber.text(secret_fields.blank_parameters(target))
        return self._scrubber.text(origin) + "/" + target.removeprefix("/")

    def _head(self, exchange: RecordedExchange, headers: Pairs, size: int) -> dict[str, Any]:
        scrub = self._scrubber.text
        listed = [
            {"name": scrub(name), "value": scrub(secret_fields.blank_header(name, value))}
            for name, value in headers
        ]
        return {
            "httpVersion": exchange.version,
            "cookies": [],
            "headers": listed,
            "headersSize": -1,
            "bodySize": size,
        }

    def _body(self, headers: Pairs, data: bytearray, size: int) -> dict[str, Any]:
        kind = self._scrubber.text(_header(headers, "content-type"))
        try:
            if len(data) < size:
                raise _LeftOut("it is too large")
            plain = _decoded(bytes(data), headers)
            content = self._content(plain, kind)
            if (needed := len(json.dumps(content))) > self._room:
                raise _LeftOut("the recording is full")
        except _LeftOut as cause:
            self.bodies_left_out += 1
            return {"size": size, "mimeType": kind, "comment": f"The body is left out: {cause}."}
        self._room -= needed
        return {"size": len(plain), "mimeType": kind, **content}

    def _as_compressed(self, exchange: RecordedExchange, content: dict[str, Any]) -> dict[str, str]:
        """A client may save a body without decompressing it, so those bytes are kept too."""
        headers, data = exchange.response_headers, bytes(exchange.received)
        # The end of a cut one does not decompress, so it was not searched for secrets.
        if not (
            exchange.is_complete and _header(headers, "content-encoding") and "text" in content
        ):
            return {}
        kept = content["text"].encode()
        kept = base64.b64decode(kept) if "encoding" in content else kept
        text = base64.b64encode(data).decode()
        is_unchanged = kept == _decoded(data, headers) and not self._scrubber.holds_secret(data)
        if not is_unchanged or len(text) > self._spare_room:
            return {}
        self._spare_room -= len(text)
        return {"_compressed": text}

    def _content(self, data: bytes, kind: str) -> dict[str, str]:
        try:
            text, encoding = data.decode(), "utf-8"
        except UnicodeError:
            text, encoding = data.decode("latin-1"), "latin-1"
        if _NOT_IN_TEXT.search(text):
            if self._scrubber.holds_secret(data):
                raise _LeftOut("it holds a secret")
        else:
            kept = self._scrubber.text(secret_fields.blank_body(text, kind))
            if kept == REDACTED and len(text) > len(REDACTED):
                raise _LeftOut("it holds a secret")
            if kept.isascii() or (encoding == "utf-8" and not _OTHER_CHARSET.search(kind)):
                return {"text": kept}
            data = kept.encode(encoding, errors="replace")
        return {"text": base64.b64encode(data).decode(), "encoding": "base64"}


def _header(headers: Pairs, wanted: str) -> str:
    return next((value for name, value in headers if name.lower() == wanted), "")


def _decoded(data: bytes, headers: Pairs) -> bytes:
    try:
        return decompressed(data, (v for name, v in headers if name.lower() == "content-encoding"))
    except ValueError as error:
        raise _LeftOut(error) from None
