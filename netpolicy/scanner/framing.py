"""Takes off framing that interrupts data: AWS's chunks around a body, and PNG's around pixels."""

import re

from tightbox.netpolicy.scanner import bounds
from tightbox.netpolicy.scanner.bounds import Budget, OpenLayer, Route, Unreadable

AWS_CHUNKED = "aws-chunked"

_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[^\r\n]*)?\r\n")
_MAX_LINE = 4 * bounds.KIB
# The bytes between a chunk's type and its pixels. An animation numbers its chunks.
_PIXEL_CHUNKS = {b"IDAT": 0, b"fdAT": 4}


class AwsChunks:
    """Joins the chunks into one layer. Their signatures and the trailers go into another."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._payload = open_layer(Route((AWS_CHUNKED,), declared=route.declared[:-1]))
        self._framing = open_layer(Route())
        self._budget = budget
        self._line = b""
        self._left = 0
        self._follows_chunk = self._has_ended = False

    def feed(self, data: bytes) -> None:
        payload: list[bytes] = []
        framing: list[bytes] = []
        place, is_sound = 0, True
        while place < len(data) and is_sound and not self._has_ended:
            if self._left:
                payload.append(part := data[place : place + self._left])
                self._left -= len(part)
            else:
                framing.append(part := data[place : data.find(b"\n", place) + 1 or len(data)])
                is_sound = self._read_line(part)
            place += len(part)
        self._budget.spend(bounds.CLUE_COST * len(framing))
        self._payload.feed(b"".join(payload))
        self._framing.feed(b"".join([*framing, data[place:]]))
        if not is_sound:
            raise Unreadable(f"corrupt {AWS_CHUNKED}")

    def close(self) -> None:
        self._payload.close()
        self._framing.close()

    def _read_line(self, part: bytes) -> bool:
        self._line += part
        if not part.endswith(b"\n"):
            return len(self._line) <= _MAX_LINE
        line, self._line = self._line, b""
        if self._follows_chunk:
            self._follows_chunk = False
            return line == b"\r\n"
        if size := _SIZE_LINE.fullmatch(line):
            self._left = int(size[1], 16)
            self._follows_chunk, self._has_ended = True, not self._left
        return bool(size)


class PixelChunks:
    """Joins the chunks that one zlib stream of a PNG is cut into."""

    def __init__(self, kind: bytes, length: int) -> None:
        self._kind = kind
        self._number_size = _PIXEL_CHUNKS[kind]
        self._left: int | None = max(length - self._number_size, 0)
        self._joint = b""

    @classmethod
    def before(cls, data: bytes, start: int) -> "PixelChunks | None":
        """For a stream that starts there, if a chunk's header precedes it."""
        for kind, number_size in _PIXEL_CHUNKS.items():
            at = start - number_size - len(kind)
            if at >= 4 and data.startswith(kind, at):
                return cls(kind, int.from_bytes(data[at - 4 : at]))
        return None

    def strip(self, data: bytes) -> list[bytes]:
        """A joint is a checksum and the next header. Anything else there is kept, as stream."""
        parts, place, size = [], 0, 12 + self._number_size
        while place < len(data) and self._left is not None:
            if self._left:
                parts.append(part := data[place : place + self._left])
                self._left -= len(part)
            else:
                self._joint += (part := data[place : place + size - len(self._joint)])
            place += len(part)
            if len(self._joint) == size:
                joint, self._joint = self._joint, b""
                if joint[8:12] == self._kind:
                    # An empty part, so that the caller can count the work of empty chunks.
                    parts.append(b"")
                    self._left = max(int.from_bytes(joint[4:8]) - self._number_size, 0)
                else:
                    parts.append(joint)
                    self._left = None
        return [*parts, data[place:]]
