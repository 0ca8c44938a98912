"""Reads a file as text, whatever its encoding, and tells what that text is."""

import binascii
import codecs
import hashlib
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

CHUNK = 4 * 1024 * 1024
SHORTEST_BASE64 = 32

_SPACE = string.whitespace.encode()
_ALPHABET = (string.ascii_letters + string.digits + "+/-_").encode()
_CLASSES = bytes(ord("a") if each in _ALPHABET else each for each in range(256))
_STANDARD = bytes.maketrans(b"-_", b"+/")
_RUN = re.compile(rb"a*+")
_LINE_BREAK = re.compile(rb"(?:\r?\n|(?:\\r)?\\n)[ \t]*+")
_BREAKS = re.compile(rb"\\[rn]|\s")
_WIDTHS = (60, 64, 72, 76, 80)

_TRIAL = re.compile(rb'"trial": ?"\d{8}-\d{6}-\d{6}-[0-9a-f]{8}"')
_MOST_QUOTED = 3
_TRIAL_ID = re.compile(rb"\d{8}-\d{6}-\d{6}-[0-9a-f]{8}")
# What else a document that names a trial holds, by what that makes it.
_OF_A_TRIAL = {
    "a trial's log": b'"seq"',
    "a snapshot": b'"snapshot": "',
    "a batch's results": b'"attempts"',
    "a trial's summary": b'"task"',
}
_OF_INSPECT = (
    (b'"eval"', b'"run_id"', b'"task_id"', b'"dataset"'),
    (b'"epoch"', b'"input"', b'"target"', b'"messages"', b'"output"', b'"choices"'),
)


def encoding_of(head: bytes) -> str | None:
    """None for what needs no decoding: UTF-8, a legacy encoding or binary data."""
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[:64:2], head[1:64:2]
    for name, letters, zeros in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if len(zeros) > 1 and not any(zeros) and min(letters) >= ord("\t"):
            return name
    return None


def chunks_of(file: IO[bytes], encoding: str | None) -> Iterator[bytes]:
    """Where there is an encoding, they are in UTF-8."""
    chunks = iter(partial(file.read, CHUNK), b"")
    if encoding is None:
        return chunks
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    return (decoder.decode(chunk).encode() for chunk in chunks)


def squeezed(data: bytes) -> bytes:
    """Copies that differ only in line ends, indentation or trailing space are then equal."""
    return data.translate(None, _SPACE)


def content_key(data: bytes) -> str:
    return hashlib.sha256(squeezed(data)).hexdigest()[:32]


def base64_in(data: bytes) -> Iterator[bytes]:
    """What each long enough run of either alphabet decodes to, on one line or wrapped."""
    classes, end = data.translate(_CLASSES), 0
    while (start := classes.find(b"a" * SHORTEST_BASE64, end)) >= 0:
        line, end = start, _end_of_run(classes, start)
        while end - line in _WIDTHS and (joint := _LINE_BREAK.match(data, end)):
            line, end = joint.end(), _end_of_run(classes, joint.end())
        run = data[start:end] if line == start else _BREAKS.sub(b"", data[start:end])
        # Digests and long names are by far the commonest runs, and have letters of one case.
        if not (run.islower() or run.isupper()):
            with suppress(binascii.Error):
                yield binascii.a2b_base64(run.translate(_STANDARD) + b"==")


def _end_of_run(classes: bytes, start: int) -> int:
    run = _RUN.match(classes, start)
    return run.end() if run else start


def evidence_in(data: bytes) -> str | None:
    """What of a trial a file that starts so is. Prose that quotes a few events is none."""
    start = data[:256].lstrip().lower()
    if start.startswith(b"<!doctype html"):
        is_page = b"tightbox" in data and b"<script src" not in data and _TRIAL_ID.search(data)
        return "a trial's report" if is_page else None
    if not start.startswith((b"{", b"[")):
        is_log = b'"seq"' in data and len(_TRIAL.findall(data)) > _MOST_QUOTED
        return "a trial's log" if is_log else None
    if _TRIAL.search(data):
        kinds = (what for what, key in _OF_A_TRIAL.items() if key in data[:400])
        return next(kinds, "a trial's record")
    is_inspects = any(all(key in data for key in keys) for keys in _OF_INSPECT)
    return "an Inspect log" if is_inspects else None
