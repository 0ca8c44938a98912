"""Bounds the depth, time and memory of one search. Passing a bound makes the data unreadable.

A `Window` bounds how much of a stream is in view, a `Route` how deep the decoding goes, and a
`Budget` the work and the expansion.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

# How much of the earlier data stays in view.
CONTEXT = 512
# No clue is longer, so only this much of it is searched again.
MAX_CLUE = 64

KIB, MIB = 1 << 10, 1 << 20

MAX_DEPTH = 3
MAX_DECLARED_CODINGS = 3

# All decompressed bytes together, at every depth. One round of deflate cannot reach this ratio.
FREE_EXPANSION = 64 * MIB
GREATEST_RATIO = 1100
# So many bytes of a repeat, which is not searched again, count as one.
REPEAT_DISCOUNT = 32

# Tables in compiled code can hold dozens of false starts that take a while to fail.
MAX_OPEN_STREAMS = 256
MAX_HISTORY = 40 * MIB

# Work is counted, not timed, so that the same data always gets the same answer. A unit is about
# what it takes to search one byte of binary data.
WORK_PER_BYTE = 5120
SMALLEST_SHARE = 16 * KIB
LAYER_COST = 4000
STEP_COST = 1000
WORD_COST = 800
PIECE_COST = 200
CLUE_COST = 100
_CHECK_COST = 10
TEXT_COST_PER_BYTE = 1
SAMPLE_COST_PER_BYTE = 15
ESCAPE_COST_PER_BYTE = 40


class Sink(Protocol):
    def feed(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class Window(NamedTuple):
    """A stream's latest chunk, behind some of the data before it."""

    data: bytes
    # Where `data` starts in its stream, and where the new chunk starts in `data`.
    offset: int
    fresh: int

    def advance(self, chunk: bytes) -> Window:
        context = self.data[-CONTEXT:]
        return Window(context + chunk, self.offset + len(self.data) - len(context), len(context))

    @property
    def unsearched(self) -> int:
        """The earliest start of a clue that the new chunk may complete."""
        return max(self.fresh - MAX_CLUE, 0)


NOTHING_YET = Window(b"", 0, 0)


class Route(NamedTuple):
    """How a layer was reached from the raw data, and so what is still worth trying in it."""

    # The encodings undone so far, outermost first. Declared codings add nothing to the depth.
    names: tuple[str, ...] = ()
    depth: int = 0
    # Decoded on a guess at the alignment, so most of it is noise.
    guessed: bool = False
    # Its first byte may be the first of something that the sender encoded.
    aligned: bool = True
    # Content codings that the sender declared and that are still to undo, innermost first.
    declared: tuple[str, ...] = ()

    def through(self, name: str, *, guessed: bool = False) -> Route:
        return Route((*self.names, name), self.depth + 1, guessed, self.aligned)


type OpenLayer = Callable[[Route], Sink]


class Unreadable(Exception):
    """The data cannot be examined. The argument is a short cause."""


class Undecodable(Unreadable):
    """The data is not in the coding that was declared for it."""


class OpenStream(Protocol):
    history: int  # The bytes of past output that its decompressor keeps.
    owes_output: bool  # It has taken input that it cannot decode until more arrives.


class Cost(NamedTuple):
    work: int = 0
    expansion: int = 0

    def plus(self, other: Cost, *, minus: Cost) -> Cost:
        work, expansion = other.work - minus.work, other.expansion - minus.expansion
        return Cost(self.work + work, self.expansion + expansion)


class Budget:
    def __init__(self) -> None:
        self.open_streams: set[OpenStream] = set()
        self.decompressed = 0
        # How often any decompressor has been given input.
        self.stream_feeds = 0
        self._most_decompressed = FREE_EXPANSION
        self._work_left = 0
        self.work_per_byte = WORK_PER_BYTE

    def allow_for(self, length: int) -> None:
        """Start on this much new input. Unused work is not saved up, which bounds each call."""
        self._most_decompressed += GREATEST_RATIO * length
        self.allow_work_for(length)

    def allow_work_for(self, length: int) -> None:
        self._work_left = self.work_per_byte * max(length, SMALLEST_SHARE)

    def reduce_work(self, allowed_for: int, length: int) -> None:
        """Only `length` of the bytes that work was allowed for have been searched."""
        excess = max(allowed_for, SMALLEST_SHARE) - max(length, SMALLEST_SHARE)
        self.spend(self.work_per_byte * excess)

    def used(self) -> Cost:
        """A reading, of which only the change between two allowances has a meaning."""
        return Cost(-self._work_left, self.decompressed - self._most_decompressed)

    def charge(self, cost: Cost) -> None:
        self.spend(cost.work)
        if cost.expansion:
            self.expand(cost.expansion)

    @contextmanager
    def prepaid(self, work: int) -> Iterator[None]:
        """For searching again what was charged already."""
        before = self._work_left, self.decompressed, self._most_decompressed
        self._work_left = work
        self._most_decompressed += GREATEST_RATIO * work
        try:
            yield
        finally:
            self._work_left, self.decompressed, self._most_decompressed = before

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise Unreadable("expands too fast to scan")

    @property
    def work_left(self) -> int:
        return self._work_left

    def discount_repeat(self, length: int) -> None:
        self._most_decompressed += length - length // REPEAT_DISCOUNT

    def expand(self, length: int) -> None:
        self.decompressed += length
        if self.decompressed > self._most_decompressed:
            raise Unreadable("expands too far to scan")
        self.spend(_CHECK_COST * len(self.open_streams))
        if len(self.open_streams) > MAX_OPEN_STREAMS:
            raise Unreadable("too many compressed streams at once")
        if sum(stream.history for stream in self.open_streams) > MAX_HISTORY:
            raise Unreadable("compression window too large")
