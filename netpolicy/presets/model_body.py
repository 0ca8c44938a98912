"""Reads the body of a model call as JSON, and refuses one that a server might read otherwise."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from tightbox.netpolicy.mocks.match import NUMBERS

type Fields = dict[str, Any]

MAX_BYTES = 32 * 1024 * 1024
# Parsed, a value takes far more memory and time than its two or three bytes.
MAX_VALUES = 500_000

_ALL_BUT_SEPARATORS = bytes(range(256)).translate(None, b",[{")
_MAX_CODINGS = 2
_MAX_MEMBERS = 64
# A stream can be made of blocks that hold nothing.
_MAX_STEPS = 100_000
_SEND_PLAIN = "send it with no content encoding"
# In any of the encodings that a JSON parser may detect.
_OPENS_AN_OBJECT = re.compile(rb'[\0\t\n\r \xef\xbb\xbf\xfe\xff]*+\{[\0\t\n\r ]*+"')


class UnreadableBody(ValueError):
    """The message says why and what to send instead, and never quotes the body."""


def decoded(body: bytes, codings: Sequence[str]) -> bytes:
    """Undo the content encodings, which are listed in the order in which they were applied."""
    if len(codings) > _MAX_CODINGS:
        raise UnreadableBody(f"it has over {_MAX_CODINGS} encodings: {_SEND_PLAIN}")
    for coding in reversed(codings):
        # A server that ignores the header would act on another request than the one judged.
        if _OPENS_AN_OBJECT.match(body):
            raise UnreadableBody(f"it is not in the encoding that it declares: {_SEND_PLAIN}")
        body = _expanded(body, coding)
    return body


def _expanded(data: bytes, coding: str) -> bytes:
    # Imported here, since the codecs are slow to load and every task's loader imports this module.
    from tightbox.netpolicy.scanner.compression import CONTENT_CODINGS, DECOMPRESSORS, Corrupt

    if (name := CONTENT_CODINGS.get(coding)) not in DECOMPRESSORS:
        raise UnreadableBody(f"its encoding is not gzip, deflate, br or zstd: {_SEND_PLAIN}")
    parts: list[bytes] = []
    size = 0
    try:
        for _ in range(_MAX_MEMBERS):
            decompressor = DECOMPRESSORS[name]()
            for part in decompressor.decode(data):
                parts.append(part)
                if (size := size + len(part)) > MAX_BYTES:
                    raise UnreadableBody(f"it expands to over {MAX_BYTES >> 20} MiB: send less")
                if len(parts) > _MAX_STEPS:
                    raise UnreadableBody(f"it has too many blocks: {_SEND_PLAIN}")
            if decompressor.rest is None:
                break
            if not (data := decompressor.rest):
                return b"".join(parts)
    except Corrupt:
        pass
    raise UnreadableBody(f"it is not one whole {coding} stream: {_SEND_PLAIN}")


def parse(body: bytes) -> Fields:
    if _has_too_many_values(body):
        raise UnreadableBody(f"it has over {MAX_VALUES:,} values: send fewer")
    try:
        request = DECODER.decode(body.decode())
    except UnreadableBody:
        raise
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise UnreadableBody("it is not one JSON object in UTF-8: send it as one")
    return request


def unique(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise UnreadableBody("parsers differ on which of two like keys counts: send each key once")
    return fields


def _has_too_many_values(body: bytes) -> bool:
    if len(body) <= MAX_VALUES or separators(body) <= MAX_VALUES:
        return False
    # Those inside strings cost nothing, and a conversation may quote a large table.
    bare = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > 4 * MAX_VALUES:
        return True
    return separators(b"".join(bare.split(b'"')[::2])) > MAX_VALUES


def separators(text: bytes) -> int:
    return len(text.translate(None, _ALL_BUT_SEPARATORS))


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


DECODER = json.JSONDecoder(object_pairs_hook=unique, parse_constant=_not_json, **NUMBERS)
