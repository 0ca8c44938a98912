"""Learns the ids of what a trial has stored at a model's provider, from the provider's answers.

Trials share an account, so the proxy lets each refer only to its own responses and their items.
An id counts only where the provider itself puts one. Anywhere else it may echo the request.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from tightbox.netpolicy.scanner.compression import CONTENT_CODINGS, DECOMPRESSORS, Corrupt

_MAX_IDS = 50_000
_MAX_ID_LENGTH = 1024
# Of one JSON answer, or of one line of an event stream.
_MAX_HELD = 4 * 1024 * 1024
_MAX_EXPANDED = 64 * 1024 * 1024
_MAX_EARLY_PARSES = 4
_OPENS_AN_OBJECT = re.compile(rb"\s*+\{")
_LEADING_ID = re.compile(rb'\s*+\{\s*+"id"\s*+:\s*+"([\w=+/-]+)"')


class OwnIds:
    """The latest ids that one host gave a trial."""

    def __init__(self) -> None:
        self._ids: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, id: object) -> bool:
        return id in self._ids

    def add(self, id: object) -> None:
        if isinstance(id, str) and 0 < len(id) <= _MAX_ID_LENGTH:
            self._ids[id] = None
            if len(self._ids) > _MAX_IDS:
                self._ids.popitem(last=False)


class IdReader:
    """Reads one answer, in JSON or as events. It must see each part before the client does."""

    def __init__(self, own: OwnIds, codings: Sequence[str]) -> None:
        self._own = own
        name = CONTENT_CODINGS.get(codings[0], "") if len(codings) == 1 else ""
        self._decompressor = DECOMPRESSORS[name]() if name in DECOMPRESSORS else None
        self._is_done = bool(codings) and self._decompressor is None
        self._is_json: bool | None = None
        self._held = bytearray()
        self._expanded = self._early_parses = 0

    def feed(self, data: bytes, *, last: bool = False) -> None:
        try:
            for part in self._parts(data):
                self._take(part)
        except Corrupt:
            self._is_done = True
        # A client that knows the length acts on the last byte, before the stream is seen to end.
        may_be_whole = self._is_json and self._held[-8:].rstrip().endswith(b"}")
        if may_be_whole and (last or self._early_parses < _MAX_EARLY_PARSES):
            self._early_parses += 1
            if answer := _parsed(self._held):
                self._add_response(answer)
                self._stop()

    def _parts(self, data: bytes) -> Iterator[bytes]:
        if self._is_done:
            return
        for part in self._decompressor.decode(data) if self._decompressor else (data,):
            yield part
            self._expanded += len(part) if self._decompressor else 0
            if self._is_done or self._expanded > _MAX_EXPANDED:
                self._stop()
                return
        if self._decompressor and self._decompressor.rest is not None:
            self._is_done = True

    def _take(self, part: bytes) -> None:
        if self._is_json is None and part.strip():
            self._is_json = bool(_OPENS_AN_OBJECT.match(part))
        self._held += part
        if not self._is_json and b"\n" in part:
            *lines, self._held = self._held.split(b"\n")
            for line in lines:
                # Most events are deltas, which hold no such key.
                if line.startswith(b"data:") and b'"id"' in line:
                    self._add_event(_parsed(line[5:]))
        if len(self._held) <= _MAX_HELD:
            return
        if not self._is_json:
            self._held = bytearray(b":")  # The rest of the line is then a comment.
            return
        if leading := _LEADING_ID.match(self._held):
            self._own.add(leading[1].decode())
        self._stop()

    def _add_event(self, event: dict[str, Any]) -> None:
        for key in ("response", "item", "message"):
            self._add_response(event.get(key))

    def _add_response(self, response: Any) -> None:
        if isinstance(response, dict):
            output = response.get("output")
            for each in (response, *(output if isinstance(output, list) else ())):
                self._own.add(each.get("id") if isinstance(each, dict) else None)

    def _stop(self) -> None:
        self._is_done, self._held = True, bytearray()


def _parsed(text: bytearray) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
