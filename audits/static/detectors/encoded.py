"""Finds the runs of base64 in a file that may hide a secret, and decodes them."""

import binascii
import re
import zlib
from collections.abc import Iterable, Iterator

ANCHOR = rb"(?:^|[^\w+/-])[\w+/-]{24}"
_ANCHOR_LENGTH = 24
# A long line goes on in the next, which may be indented or follow an escape.
_RUN = re.compile(
    rb"(?:[\w+/-]{60,}+(?:\r?\n|(?:\\r)?\\n)[ \t]{0,32}+(?=[\w+/-]++(?!:|=[^=\s])))*+[\w+/-]*+"
)
_BREAK = re.compile(rb"\\[rn]|\s")
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_READABLE = re.compile(rb"[\t\n\r -~]{18}")
# DER, a Java keystore, and gzip.
_KEYS = (b"\x30\x81", b"\x30\x82", b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce")
_GZIP = b"\x1f\x8b\x08"
_MAX_INFLATION = 20
_BASE85_ROW = re.compile(rb"[\w!#$%&()*+;<=>?@^`{|}~-]{60,128}")
_BASE85_MARKS = frozenset(b"!#$%&()*+;<=>?@^`{|}~")


def decode_base64(text: bytes) -> bytes:
    """Of either alphabet, with or without padding."""
    try:
        return binascii.a2b_base64(text.translate(_TO_STANDARD) + b"==")
    except binascii.Error:
        return b""


def runs(data: bytes, anchors: Iterable[int]) -> Iterator[tuple[range, bytes]]:
    """Where each run lies that holds text or a key, and what it holds."""
    position = 0
    for anchor in anchors:
        start = anchor - _ANCHOR_LENGTH
        if start < position or not (run := _RUN.match(data, start)):
            continue
        position = run.end()
        text = _BREAK.sub(b"", run[0]) if position - start > 60 else run[0]
        # The run may start with the `n` of an escape, or a chunk may have cut it anywhere.
        for skipped in range(4 if len(text) > 200 else 1 + (data[start - 1 : start] == b"\\")):
            if content := _content(text[skipped:]):
                yield range(start, position), content
                break


def _content(text: bytes) -> bytes:
    head = decode_base64(text[:400])
    if head.startswith((*_KEYS, _GZIP)) or _READABLE.search(head):
        content = decode_base64(text[:-1] if len(text) % 4 == 1 else text)
        if not head.startswith(_GZIP):
            return content
        try:
            return zlib.decompressobj(31).decompress(content, _MAX_INFLATION * len(content))
        except zlib.error:
            return b""
    return b""


def is_in_base85(data: bytes, offset: int) -> bool:
    """Whether its line and both neighbours are rows of it, as in a binary patch or an installer."""
    before = data[max(offset - 300, 0) : offset].split(b"\n")
    after = data[offset : offset + 300].split(b"\n")
    rows = [each.rstrip(b"\r") for each in (*before[-2:-1], before[-1] + after[0], *after[1:2])]
    return len(rows) == 3 and all(
        len(row) == len(rows[0])
        and _BASE85_ROW.fullmatch(row)
        and len(_BASE85_MARKS.intersection(row)) >= 6
        for row in rows
    )
