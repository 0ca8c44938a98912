"""Writes exchanges, as the sandbox saw them, to a file in memory while they happen.

The file holds planted credentials, so it never reaches a disk. The supervisor turns it into HAR.
"""

from __future__ import annotations

import json
import os
import string
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from urllib.parse import quote

from tightbox.netpolicy.mocks.har import MAX_BODY
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.request import Request

MAX_SIZE = 256 * 1024 * 1024
MAX_EXCHANGES = 20_000

_FRAME = struct.Struct("!IBI")
# Bodies stop this far short of the end, which leaves room for heads.
_ROOM_FOR_HEADS = 32 * 1024 * 1024

Fields = Iterable[tuple[bytes, bytes]]


class _Part(IntEnum):
    FACTS, SENT, RECEIVED = range(3)


@dataclass
class RecordedExchange:
    method: str = ""
    url: str = ""
    began: float = 0
    seconds: float = 0
    version: str = "HTTP/1.1"
    status: int = 0
    request_headers: list[list[str]] = field(default_factory=list)
    response_headers: list[list[str]] = field(default_factory=list)
    sent: bytearray = field(default_factory=bytearray)
    received: bytearray = field(default_factory=bytearray)
    sent_size: int = 0
    received_size: int = 0
    """A body that is shorter than its size did not fit."""
    is_complete: bool = False
    is_kept: bool = False


class RecordingWriter:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.size = 0
        self._count = 0
        self.omitted = 0

    def begin(self, request: Request) -> ExchangeWriter | None:
        if not request.target.startswith("/"):
            return None
        if self._count >= MAX_EXCHANGES or self.size >= MAX_SIZE:
            self.omitted += 1
            return None
        self._count += 1
        writer = ExchangeWriter(self, self._count)
        place = join_authority(request.host, request.port)
        place = place.removesuffix(":443" if request.scheme == "https" else ":80")
        target = quote(request.target.encode("latin-1"), string.punctuation)
        writer.note(
            method=request.method,
            url=f"{request.scheme}://{place}{target}",
            began=time.time(),
            request_headers=_as_text(request.headers),
        )
        return writer

    def write(self, number: int, part: _Part, data: bytes) -> None:
        self.size += os.writev(self._fd, [_FRAME.pack(number, part, len(data)), data])


class ExchangeWriter:
    """Writes the parts of one exchange."""

    def __init__(self, recording: RecordingWriter, number: int) -> None:
        self._recording, self._number = recording, number
        self._began = time.monotonic()
        self._sizes = {_Part.SENT: 0, _Part.RECEIVED: 0}

    def note(self, **facts: object) -> None:
        self._recording.write(self._number, _Part.FACTS, json.dumps(facts).encode())

    def sent(self, data: bytes) -> None:
        self._add(_Part.SENT, data)

    def answered(self, version: str, status: int, headers: Fields) -> None:
        if self._recording.size < MAX_SIZE:
            self.note(version=version, status=status, response_headers=_as_text(headers))
        else:
            self._recording.omitted += 1

    def received(self, data: bytes) -> None:
        self._add(_Part.RECEIVED, data)

    def end(self, *, is_complete: bool, is_kept: bool) -> None:
        self.note(
            seconds=time.monotonic() - self._began,
            sent_size=self._sizes[_Part.SENT],
            received_size=self._sizes[_Part.RECEIVED],
            is_complete=is_complete,
            is_kept=is_kept,
        )

    def _add(self, part: _Part, data: bytes) -> None:
        self._sizes[part] += len(data)
        has_room = self._recording.size + len(data) <= MAX_SIZE - _ROOM_FOR_HEADS
        if data and has_room and self._sizes[part] <= MAX_BODY:
            self._recording.write(self._number, part, data)


def read_recording(fd: int) -> list[RecordedExchange]:
    """The exchanges that were answered and not refused, in the order in which they began."""
    found: dict[int, RecordedExchange] = {}
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            number, part, size = _FRAME.unpack(frame)
            if len(data := file.read(size)) < size:
                break
            exchange = found.setdefault(number, RecordedExchange())
            if part == _Part.FACTS:
                vars(exchange).update(json.loads(data))
            else:
                (exchange.sent if part == _Part.SENT else exchange.received).extend(data)
    return [each for each in found.values() if each.is_kept and each.status >= 200]


def _as_text(headers: Fields) -> list[list[str]]:
    return [[part.decode(errors="replace") for part in header] for header in headers]
