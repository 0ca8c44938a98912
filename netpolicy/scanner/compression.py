"""Decompresses streams into deeper layers: declared ones, and any that start in the data.

Each decompressor gives its output in bounded parts. A library that meets an error drops the output
of that whole call, though a receiver could keep it. So each of these gives up all that precedes
the damage before it raises `Corrupt`.
"""

import bz2
import lzma
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import ClassVar

import brotli

from tightbox.netpolicy.scanner import bounds, lz77
from tightbox.netpolicy.scanner.bounds import (
    Budget,
    OpenLayer,
    Route,
    Sink,
    Undecodable,
    Unreadable,
    Window,
)
from tightbox.netpolicy.scanner.framing import PixelChunks
from tightbox.netpolicy.scanner.needles import TEXT, Literals, shared

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PART = 128 * bounds.KIB
CONTENT_CODINGS = {
    "gzip": "gzip",
    "x-gzip": "gzip",
    "deflate": "deflate",
    "br": "brotli",
    "zstd": "zstd",
    "x-deflate": "deflate",
    "zlib": "deflate",
    "bzip2": "bzip2",
    "x-bzip2": "bzip2",
    "xz": "xz",
    "lzma": "xz",
    "lz4": "lz4",
    "snappy": "snappy",
    "x-snappy-framed": "snappy-framed",
    "snappy-framed": "snappy-framed",
}
# One of these may be followed by another, and the outputs joined.
_IN_MEMBERS = ("gzip", "zstd", "bzip2", "xz", "lz4", "snappy-framed")
# Compressed data shows a byte that is not text within this many.
_OPENING = 32
# False starts often give a few bytes, too few to be worth a layer.
_SHORTEST_OUTPUT = 8
_BROTLI_TRIAL = 3
_ZLIB_TRIAL, _LONG_ZLIB_TRIAL = 13, 128
# A whole number of pixels, whether each has 1, 2, 3, 4 or 6 bytes.
_PIXELS = 12
# Enough for `xz -9`.
_XZ_MEMORY = 66 * bounds.MIB
# Some clients call a framed stream `snappy` too.
_SNAPPY_STREAM = b"\xff\x06\x00\x00sNaPpY"
_WORTH_A_PASS = 32 * bounds.KIB


class Corrupt(Exception):
    pass


class Decompressor(ABC):
    # Set at the stream's end, to the input that came after it.
    rest: bytes | None = None
    history = 0
    owes_output = False
    # How much output it can make for a unit of work, where that output is a repeat.
    speed = 4
    # The parts of its input that Python has taken apart, and whose work is still to count.
    tokens = 0

    @abstractmethod
    def decode(self, data: bytes) -> Iterator[bytes]:
        """Yields after every step, if only an empty part, so that the work can be counted."""


class _Inflater(Decompressor):
    GZIP, ZLIB, RAW = 31, 15, -15
    # Most false starts fail this soon, before they could hold a piece.
    _TRIAL = 10

    def __init__(self, framing: int) -> None:
        self._inflater = zlib.decompressobj(framing)
        self._taken = 0

    def decode(self, data: bytes) -> Iterator[bytes]:
        place, intact = 0, len(data)
        while place < len(data):
            length = min(max(intact - place, 1), 32 * self._taken or self._TRIAL)
            step = data[place : place + length]
            before = self._inflater.copy() if self._taken else None
            try:
                yield from self._inflate(step)
            except zlib.error:
                if before is None or len(step) == 1:
                    raise Corrupt from None
                # Go again up to the last byte that zlib took, and from there a byte at a time.
                intact = place + len(step) - len(self._inflater.unconsumed_tail) - 1
                self._inflater = before
                yield b""
                continue
            place += len(step)
            self._taken += len(step)
            if self._inflater.eof:
                self.rest = self._inflater.unused_data + data[place:]
                return

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while True:
            yield (part := self._inflater.decompress(data, _PART))
            if len(part) < _PART or self._inflater.eof:
                return
            data = self._inflater.unconsumed_tail


class _Deflate(Decompressor):
    """What HTTP calls deflate: a zlib stream, though some clients leave out its header."""

    def __init__(self) -> None:
        self._head = b""
        self._inflater: _Inflater | None = None

    def decode(self, data: bytes) -> Iterator[bytes]:
        if self._inflater is None:
            data = self._head = self._head + data
            if len(data) < 2:
                return
            has_header = data[0] & 0x8F == 8 and int.from_bytes(data[:2]) % 31 == 0
            self._inflater = _Inflater(_Inflater.ZLIB if has_header else _Inflater.RAW)
            self._head = b""
        yield from self._inflater.decode(data)
        self.rest = self._inflater.rest


class _ZipMember(_Inflater):
    """A deflated member, from its local header on. Stored members need no decoding."""

    _HEADER = 30
    _DEFLATED = b"\x08\x00"

    def __init__(self) -> None:
        super().__init__(_Inflater.RAW)
        self._header = b""
        self._skipped = 0

    def decode(self, data: bytes) -> Iterator[bytes]:
        self._header += data[: self._HEADER - len(self._header)]
        if not self._DEFLATED.startswith(self._header[8:10]):
            raise Corrupt
        name, extra = (int.from_bytes(self._header[at : at + 2], "little") for at in (26, 28))
        skip = min(self._HEADER + name + extra - self._skipped, len(data))
        self._skipped += skip
        return super().decode(data[skip:])


class _Pixels(_Inflater):
    def __init__(self, chunks: PixelChunks) -> None:
        super().__init__(_Inflater.ZLIB)
        self._chunks = chunks

    def decode(self, data: bytes) -> Iterator[bytes]:
        parts = self._chunks.strip(data)
        self.tokens += len(parts)
        yield b""
        yield from super().decode(b"".join(parts))


class _Brotli(Decompressor):
    _STEP = 2 * bounds.KIB
    # The decoder cannot be copied, so closing in on damage means decoding from the start again.
    _MAX_REPLAY = 256 * bounds.KIB
    _MAX_WINDOW = 16 * bounds.MIB

    def __init__(self) -> None:
        self._decoder = brotli.Decompressor()
        self._taken = bytearray()

    def decode(self, data: bytes) -> Iterator[bytes]:
        place = 0
        while place < len(data) and self.rest is None:
            step = data[place : place + min(max(len(self._taken), 32), self._STEP)]
            try:
                yield from self._expand(step)
            except brotli.error:
                # Bytes after the stream's end are an error to this library too.
                place += yield from self._retry_bytewise(step)
            else:
                place += len(step)
                if len(self._taken) <= self._MAX_REPLAY:
                    self._taken += step
            if self._decoder.is_finished():
                self.rest = data[place:]

    def _retry_bytewise(self, step: bytes) -> Generator[bytes, None, int]:
        if len(self._taken) > self._MAX_REPLAY:
            raise Corrupt
        self._decoder = brotli.Decompressor()
        try:
            for _ in self._expand(bytes(self._taken)):
                yield b""
            for place in range(len(step)):
                yield from filter(None, self._expand(step[place : place + 1]))
                if self._decoder.is_finished():
                    return place + 1
        except brotli.error:
            pass
        raise Corrupt

    def _expand(self, data: bytes) -> Iterator[bytes]:
        while True:
            part = self._decoder.process(data, output_buffer_limit=_PART)
            self.history = min(self.history + len(part), self._MAX_WINDOW)
            yield part
            if self._decoder.is_finished() or (not part and self._decoder.can_accept_more_data()):
                return
            data = b""


class _Zstd(Decompressor):
    """One frame, fed a block at a time (RFC 8878), since a block decodes whole or not at all."""

    speed = 32
    _MAGIC = b"\x28\xb5\x2f\xfd"
    # Memory is touched only as output fills the window, and `history` has its own limit.
    _OPTIONS: ClassVar[dict[int, int]] = {zstd.DecompressionParameter.window_log_max: 31}

    def __init__(self) -> None:
        self._decoder = zstd.ZstdDecompressor(options=self._OPTIONS)
        self._header = b""
        # What is left of the current block. After the last one, nothing more is parsed.
        self._left = 0
        self._in_last_block = False
        self._window: int | None = None

    def decode(self, data: bytes) -> Iterator[bytes]:
        place = 0
        while place < len(data):
            if self._left or self._in_last_block:
                step = data[place : place + (self._left or len(data))]
                self._left = max(self._left - len(step), 0)
            else:
                step = data[place : place + self._header_length() - len(self._header)]
                self._header += step
                self._read_header()
            place += len(step)
            self.owes_output = self._left > 0
            try:
                part = self._decoder.decompress(step)
            except zstd.ZstdError:
                raise Corrupt from None
            self.history = min(self.history + len(part), self._window or 0)
            yield part
            if self._decoder.eof:
                self.rest = self._decoder.unused_data + data[place:]
                return

    def _header_length(self) -> int:
        if self._window is not None:
            return 3
        if len(self._header) < 5 or not self._header.startswith(self._MAGIC):
            return 5
        flags = self._header[4]
        one_segment = flags >> 5 & 1
        return 6 - one_segment + (0, 1, 2, 4)[flags & 3] + (one_segment, 2, 4, 8)[flags >> 6]

    def _read_header(self) -> None:
        if len(self._header) < self._header_length():
            return
        header, self._header = self._header, b""
        if self._window is not None:
            fields = int.from_bytes(header, "little")
            repeats_one_byte = fields >> 1 & 3 == 1
            self._left = 1 if repeats_one_byte else fields >> 3
            self._in_last_block = bool(fields & 1)
        elif not header.startswith(self._MAGIC):
            # A skippable frame or an error. Neither has output.
            self._in_last_block = True
        elif header[4] & 0x20:
            self._window = sys.maxsize
        else:
            self._window = (8 + (header[5] & 7)) << (7 + (header[5] >> 3))


class _Blocks(Decompressor):
    """bzip2 or xz. Both are slow, and may take much input before they give any output."""

    speed = 1
    owes_output = True

    def __init__(self, decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor) -> None:
        self._decoder = decoder

    def decode(self, data: bytes) -> Iterator[bytes]:
        while not self._decoder.eof and (data or not self._decoder.needs_input):
            try:
                part, data = self._decoder.decompress(data, _PART), b""
            except (OSError, lzma.LZMAError):
                raise Corrupt from None
            # Memory is touched only as output fills the window, whose size neither library tells.
            self.history = min(self.history + len(part), _XZ_MEMORY // 2)
            yield part
        if self._decoder.eof:
            self.rest = self._decoder.unused_data


class _Lz77(Decompressor):
    def __init__(self, decoder: Callable[[lz77.Output], lz77.Decoder[None]]) -> None:
        self._output = lz77.Output()
        self._decoder = decoder(self._output)
        self._needed = next(self._decoder)
        self._unread = b""

    def decode(self, data: bytes) -> Iterator[bytes]:
        data, place = self._unread + data, 0
        try:
            while (end := place + self._needed) <= len(data):
                taken, place = data[place:end], end
                self.tokens += 1
                self._needed = self._decoder.send(taken)
                if self._output.waiting >= _PART:
                    yield self._output.take()
        except StopIteration:
            self.rest = data[place:]
        except ValueError:
            yield self._output.take()
            raise Corrupt from None
        self._unread = data[place:]
        self.owes_output = bool(self._unread)
        yield self._output.take()


DECOMPRESSORS: dict[str, Callable[[], Decompressor]] = {
    "gzip": partial(_Inflater, _Inflater.GZIP),
    "deflate": _Deflate,
    "brotli": _Brotli,
    "zstd": _Zstd,
    "zip": _ZipMember,
    "bzip2": lambda: _Blocks(bz2.BZ2Decompressor()),
    "xz": lambda: _Blocks(lzma.LZMADecompressor(memlimit=_XZ_MEMORY)),
    "lz4": partial(_Lz77, lz77.lz4),
    "snappy": partial(_Lz77, lz77.snappy),
    "snappy-framed": partial(_Lz77, lz77.framed_snappy),
}
# Literals only: Hyperscan 0.9.1 misses a two-byte expression at the very end of its input.
_MAGIC_NUMBERS = (
    ("gzip", b"\x1f\x8b\x08"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("zip", b"PK\x03\x04"),
    *(("deflate", bytes([0x78, level])) for level in (0x01, 0x5E, 0x9C, 0xDA)),
)
MAGIC_BYTES = tuple(magic for _, magic in _MAGIC_NUMBERS)
_MAGIC = shared(Literals(MAGIC_BYTES, compile_after=16 * bounds.KIB))


class _Output:
    """A layer that opens only once there is something to find in it."""

    def __init__(self, open_layer: Callable[[], Sink]) -> None:
        self._open_layer = open_layer
        self._layer: Sink | None = None
        self._start = b""

    def feed(self, data: bytes) -> None:
        if self._layer is None:
            data = self._start + data
            if len(data) < _SHORTEST_OUTPUT:
                self._start = data
                return
            self._layer = self._open_layer()
        self._layer.feed(data)

    def close(self) -> None:
        if self._layer is not None:
            self._layer.close()


def _pump(decompressor: Decompressor, data: bytes, output: Sink, budget: Budget) -> None:
    budget.open_streams.add(decompressor)
    budget.stream_feeds += 1
    try:
        for part in _gathered(decompressor, data, budget):
            output.feed(part)
    except Corrupt:
        budget.open_streams.remove(decompressor)
        raise
    if decompressor.rest is not None:
        budget.open_streams.remove(decompressor)


def _gathered(decompressor: Decompressor, data: bytes, budget: Budget) -> Iterator[bytes]:
    """Joins small parts, since a layer costs much the same for a few bytes as for thousands."""
    waiting = b""
    try:
        for part in decompressor.decode(data):
            budget.spend(bounds.STEP_COST + len(part) // decompressor.speed)
            budget.spend(bounds.PIECE_COST * decompressor.tokens)
            decompressor.tokens = 0
            budget.expand(len(part))
            waiting += part
            if len(waiting) >= _WORTH_A_PASS:
                yield waiting
                waiting = b""
    except (Corrupt, Unreadable):
        if waiting:
            yield waiting
        raise
    if waiting:
        yield waiting


class DeclaredCoding:
    """The whole of a layer must be in this coding."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._name = route.declared[-1]
        inner = Route((*route.names, self._name), route.depth, declared=route.declared[:-1])
        self._output = open_layer(inner)
        self._budget = budget
        self._member: Decompressor | None = None
        self._taken = 0
        # Where the latest members began, so that they are not also decoded as undeclared streams.
        self.starts: list[int] = []

    def feed(self, data: bytes) -> None:
        self.starts = self.starts[-1:]
        if self._name == "snappy" and not self._taken and data.startswith(_SNAPPY_STREAM):
            self._name = "snappy-framed"
        self._taken += len(data)
        while data:
            if self._member is None:
                if self.starts and self._name not in _IN_MEMBERS:
                    raise Undecodable(f"data after the end of {self._name}")
                self._member = DECOMPRESSORS[self._name]()
                self.starts.append(self._taken - len(data))
            try:
                _pump(self._member, data, self._output, self._budget)
            except Corrupt:
                self._output.close()
                raise Undecodable(f"corrupt {self._name}") from None
            if self._member.rest is None:
                return
            data, self._member = self._member.rest, None

    def close(self) -> None:
        self._output.close()
        if self._member is not None:
            raise Undecodable(f"{self._name} cut short")


class UndeclaredStreams:
    """Streams that nobody declared. One that fails to decode was a false start, and is dropped.

    A magic number counts even inside another stream, or a decoy could hide the real one.
    """

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route
        self._open_layer = open_layer
        self._budget = budget
        self._open: list[tuple[str, Decompressor, Sink]] = []
        # The outputs of members that have just ended, by the offset where the next would start.
        self._ended: dict[int, Sink] = {}

    def examine(self, window: Window, starts: list[tuple[int, str]]) -> None:
        end = window.offset + len(window.data)
        continuing, self._open = self._open, []
        for name, decompressor, output in continuing:
            self._follow(name, decompressor, output, window.data[window.fresh :], end)
        for start, name in starts:
            self._close_ended_before(window.offset + start)
            joined = self._ended.pop(window.offset + start, None)
            route = Route((*self._route.names, name), self._route.depth + 1)
            output = joined or _Output(partial(self._open_layer, route))
            self._budget.spend(bounds.STEP_COST + (len(window.data) - start) // 32)
            chunks = PixelChunks.before(window.data, start) if name == "deflate" else None
            decompressor = _Pixels(chunks) if chunks else DECOMPRESSORS[name]()
            self._follow(name, decompressor, output, window.data[start:], end)
        self._close_ended_before(end - bounds.MAX_CLUE)

    def close(self) -> None:
        for _, decompressor, output in self._open:
            self._budget.open_streams.remove(decompressor)
            output.close()
        for output in self._ended.values():
            output.close()

    def _follow(
        self, name: str, decompressor: Decompressor, output: Sink, data: bytes, end: int
    ) -> None:
        try:
            _pump(decompressor, data, output, self._budget)
        except Corrupt:
            output.close()
            return
        if decompressor.rest is None:
            self._open.append((name, decompressor, output))
        elif name not in _IN_MEMBERS or (next_start := end - len(decompressor.rest)) in self._ended:
            output.close()
        else:
            self._ended[next_start] = output

    def _close_ended_before(self, offset: int) -> None:
        for stale in [start for start in self._ended if start < offset]:
            self._ended.pop(stale).close()


def stream_starts(window: Window, budget: Budget, *, aligned: bool) -> list[tuple[int, str]]:
    """The place and format of each stream that the new chunk gives reason to try."""
    starts = magic_starts(window.data, window.fresh, budget)
    if aligned and _shows_binary_opening(window) and not window.data.startswith(MAGIC_BYTES):
        return [(0, name) for name in _without_magic(window.data)] + starts
    return starts


def _without_magic(data: bytes) -> Iterator[str]:
    """Most binary data fails as either format before it could give any output."""
    is_zlib = data[0] & 0x8F == 8
    if is_zlib or _may_be_a_block(data):
        yield "deflate"
    with suppress(brotli.error):
        brotli.Decompressor().process(data[:_BROTLI_TRIAL])
        yield "brotli"


def magic_starts(data: bytes, fresh: int, budget: Budget) -> list[tuple[int, str]]:
    starts = []
    for number, ends in _MAGIC.ends(data).items():
        name, magic = _MAGIC_NUMBERS[number]
        budget.spend(bounds.PIECE_COST * len(ends))
        starts += [
            (end - len(magic), name)
            for end in ends
            if end > fresh and _may_start(name, data, end - len(magic))
        ]
    return sorted(starts)


def _may_start(name: str, data: bytes, start: int) -> bool:
    """zlib's two bytes occur by chance, but noise mostly fails before it could hold a piece."""
    if name != "deflate":
        return True
    # The pixel may be among the first of its row, or the last.
    return not (
        is_one_colour(data, start)
        or is_one_colour(data, start + 3 - 2 * _PIXELS)
        or fails_at_once(data, start)
    )


def fails_at_once(data: bytes, start: int) -> bool:
    """Whether a zlib stream that starts there breaks off before it could hold a piece."""
    if len(block := data[start + 2 : start + 6]) == 4 and not _may_be_a_block(block):
        return True
    return _fails_within(data, start, _ZLIB_TRIAL)


def _may_be_a_block(data: bytes) -> bool:
    """Not if it is of no known type, or is stored and its length is not confirmed."""
    kind = data[0] >> 1 & 3
    return kind in (1, 2) or (kind == 0 and data[1] ^ data[3] == 0xFF)


def fails_soon(name: str, data: bytes, start: int) -> bool:
    """Whether it is a zlib stream that breaks off as early as nearly all false starts do."""
    if name != "deflate" or PixelChunks.before(data, start):
        return False
    return _fails_within(data, start, _LONG_ZLIB_TRIAL)


def _fails_within(data: bytes, start: int, length: int) -> bool:
    try:
        zlib.decompressobj().decompress(data[start : start + length])
    except zlib.error:
        return True
    return False


def is_one_colour(data: bytes, start: int) -> bool:
    """Whether it repeats as a row of equal pixels does, and no compressed stream's start."""
    following = data[start + _PIXELS : start + 2 * _PIXELS]
    return start >= 0 and len(following) == _PIXELS and data.startswith(following, start)


def _shows_binary_opening(window: Window) -> bool:
    if window.offset or window.fresh >= _OPENING or len(window.data) < _SHORTEST_OUTPUT:
        return False
    tried = window.fresh >= _SHORTEST_OUTPUT and _is_binary(window.data[: window.fresh])
    return not tried and _is_binary(window.data[:_OPENING])


def _is_binary(data: bytes) -> bool:
    return bool(data.translate(None, TEXT))
