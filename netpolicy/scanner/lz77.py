"""Decodes Snappy and LZ4 as they stream. Their libraries need a whole block before giving any.

A decoder is a generator. It yields how many bytes it needs next, and is sent exactly those.
Checksums are passed over, since a receiver may ignore them too.
"""

from collections.abc import Generator

from tightbox.netpolicy.scanner.bounds import KIB

type Decoder[T] = Generator[int, bytes, T]

_WINDOW = 64 * KIB
_LONGEST_READ = 64
_LONGEST_COPY = 4096 * KIB
_LZ4_FRAME = b"\x04\x22\x4d\x18"


class Output:
    def __init__(self) -> None:
        self._data = bytearray()
        self._given = 0

    @property
    def waiting(self) -> int:
        return len(self._data) - self._given

    def take(self) -> bytes:
        part = bytes(self._data[self._given :])
        del self._data[:-_WINDOW]
        self._given = len(self._data)
        return part

    def literal(self, length: int) -> Decoder[None]:
        while length:
            self._data += (part := (yield min(length, _LONGEST_READ)))
            length -= len(part)

    def copy(self, distance: int, length: int) -> None:
        if not 0 < distance <= min(len(self._data), _WINDOW) or length > _LONGEST_COPY:
            raise ValueError("a copy is out of range")
        start = len(self._data) - distance
        unit = self._data[start : start + length]
        self._data += unit if length <= distance else (unit * (length // distance + 1))[:length]


def _number(size: int) -> Decoder[int]:
    return int.from_bytes((yield size), "little")


def snappy(output: Output) -> Decoder[None]:
    """One bare block, as Prometheus sends."""
    size = yield 1
    while size[-1] & 0x80 and len(size) < 5:
        size += yield 1
    left = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(size))
    while left > 0:
        (tag,) = yield 1
        kind, length = tag & 3, (tag >> 2) + 1
        if kind == 0:
            if length > 60:
                length = 1 + (yield from _number(length - 60))
            yield from output.literal(length)
        elif kind == 1:
            length = 4 + (tag >> 2 & 7)
            output.copy(tag >> 5 << 8 | (yield 1)[0], length)
        else:
            output.copy((yield from _number(2 if kind == 2 else 4)), length)
        left -= length


def framed_snappy(output: Output) -> Decoder[None]:
    """One chunk of a stream. No chunk copies from another."""
    kind, length = (yield 1)[0], (yield from _number(3))
    if kind > 1:
        # The stream's name, or padding.
        while length:
            length -= len((yield min(length, _LONGEST_READ)))
    elif length < 4:
        raise ValueError("a chunk has no checksum")
    else:
        yield 4
        yield from output.literal(length - 4) if kind else snappy(output)


def lz4(output: Output) -> Decoder[None]:
    """One frame."""
    if (yield 4) != _LZ4_FRAME:
        raise ValueError("it is no frame")
    flags, _ = yield 2
    # The content's size, a dictionary's id and the header's checksum.
    yield (flags & 8) + 4 * (flags & 1) + 1
    while size := (yield from _number(4)):
        yield from output.literal(size & 0x7FFFFFFF) if size >> 31 else _lz4_block(output, size)
        if flags & 0x10:
            yield 4
    if flags & 4:
        yield 4


def _lz4_block(output: Output, left: int) -> Decoder[None]:
    while left > 0:
        (token,) = yield 1
        length, used = yield from _lz4_length(token >> 4)
        yield from output.literal(length)
        if (left := left - 1 - used - length) > 0:
            distance = yield from _number(2)
            length, used = yield from _lz4_length(token & 15)
            output.copy(distance, length + 4)
            left -= 2 + used


def _lz4_length(length: int) -> Decoder[tuple[int, int]]:
    """Also returns how many more bytes it took."""
    used, goes_on = 0, length == 15
    while goes_on:
        (more,) = yield 1
        length, used, goes_on = length + more, used + 1, more == 255
    return length, used
