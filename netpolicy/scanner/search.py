"""Searches data that arrives in chunks, down through every layer of encoding."""

from collections.abc import Sequence
from dataclasses import dataclass

from tightbox.netpolicy.scanner import bounds, compression
from tightbox.netpolicy.scanner.bounds import Budget, Route, Unreadable, Window
from tightbox.netpolicy.scanner.compression import DeclaredCoding, UndeclaredStreams
from tightbox.netpolicy.scanner.needles import MAX_PIECE, PLAIN, Piece, PieceIndex, fold
from tightbox.netpolicy.scanner.text_codecs import TextDecoding, is_partly_text

# Bounds the copies that one pass can make.
_SLICE = 64 * bounds.KIB


class Layer:
    """The raw data, or what a decoder made of the layer above.

    Decoders are made when their first clue is seen, since most layers never need one.
    """

    def __init__(self, route: Route, matches: "_Matches", budget: Budget) -> None:
        self._route = route
        self._open_layer = open_layer = matches.open_layer
        self._match = matches.match
        self._budget = budget
        self._window = bounds.NOTHING_YET
        self._folded_tail = b""
        self._text: TextDecoding | None = None
        self._undeclared: UndeclaredStreams | None = None
        self._declared = DeclaredCoding(route, open_layer, budget) if route.declared else None

    def feed(self, data: bytes) -> None:
        if not data:
            return
        route = self._route
        if not route.guessed:
            folded = self._folded_tail + fold(data)
            self._folded_tail = folded[1 - MAX_PIECE :]
            self._match(route, folded)
        self._budget.spend(bounds.LAYER_COST + len(data))
        if route.depth == bounds.MAX_DEPTH:
            return

        window = self._window = self._window.advance(data)
        if self._declared:
            self._declared.feed(data)
        self._decompress(window)
        # Disk images and archives hold long stretches of zeros, which must stay cheap.
        only_zeros = window.data[-1] == 0 and window.data == bytes(len(window.data))
        if not only_zeros and is_partly_text(window.data[window.unsearched :]):
            if route.guessed:
                self._match(route, fold(window.data))
            self._budget.spend(bounds.TEXT_COST_PER_BYTE * len(data))
            self._text = self._text or TextDecoding(route, self._open_layer, self._budget)
            self._text.examine(window)

    def close(self) -> None:
        for decoding in (self._text, self._undeclared, self._declared):
            if decoding:
                decoding.close()

    def _decompress(self, window: Window) -> None:
        starts = compression.stream_starts(window, self._budget, aligned=self._route.aligned)
        if starts and self._declared:
            known = {start - window.offset for start in self._declared.starts}
            starts = [(start, name) for start, name in starts if start not in known]
        if starts and not self._undeclared:
            self._undeclared = UndeclaredStreams(self._route, self._open_layer, self._budget)
        if self._undeclared:
            self._undeclared.examine(window, starts)


@dataclass(frozen=True, slots=True)
class Finding:
    """The name of a credential that was found, and how it was encoded."""

    credential: str
    encoding: str


class _Matches:
    """Makes the layers of a search, and collects the pieces that they hold."""

    def __init__(self, index: PieceIndex, budget: Budget) -> None:
        self._index = index
        self._budget = budget
        self.seen: dict[tuple[str, tuple[str, ...]], set[Piece]] = {}

    def open_layer(self, route: Route) -> Layer:
        return Layer(route, self, self._budget)

    def match(self, route: Route, folded: bytes) -> None:
        if pieces := self._index.find(folded):
            for piece in pieces:
                names = route.names if piece.spelling == PLAIN else (*route.names, piece.spelling)
                self.seen.setdefault((piece.credential, names), set()).add(piece)
            self._budget.spend(bounds.PIECE_COST * len(pieces))

    def take(self) -> list[Finding]:
        """The route that shows most of a credential comes first; the plainest wins a tie."""

        def rank(key: tuple[str, tuple[str, ...]]) -> tuple[float, int, bool]:
            share = min(round(sum(piece.share for piece in self.seen[key]), 6), 1)
            # Once folded, percent escapes look like hex.
            return -share, len(key[1]), "hex" in key[1]

        ranked, self.seen = sorted(self.seen, key=rank), {}
        return [Finding(credential, "+".join(names) or PLAIN) for credential, names in ranked]


class Search:
    def __init__(self, index: PieceIndex, content_encodings: Sequence[str] = ()) -> None:
        self.findings: list[Finding] = []
        self.unreadable: str | None = None
        self._budget = Budget()
        self._matches = _Matches(index, self._budget)
        self._folded_tail = b""
        self._root: Layer | None = None
        try:
            self._root = self._matches.open_layer(Route(declared=_formats(content_encodings)))
        except Unreadable as error:
            self.unreadable = str(error)

    @property
    def owes_output(self) -> bool:
        """Whether some of the input lies in a compressed block that cannot be decoded yet."""
        return any(stream.owes_output for stream in self._budget.open_streams)

    @property
    def decompressed(self) -> int:
        return self._budget.decompressed

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE):
            self._examine(data[start : start + _SLICE])

    def close(self) -> None:
        if self._root:
            self._examine(b"")
            self._root = None

    def _examine(self, data: bytes) -> None:
        """Empty `data` marks the end."""
        self._budget.allow_for(len(data))
        try:
            if self._root and not data:
                self._root.close()
            elif self._root:
                self._root.feed(data)
            else:
                # Nothing more is decoded, but a credential in plain sight still deserves its alarm.
                folded = self._folded_tail + fold(data)
                self._folded_tail = folded[1 - MAX_PIECE :]
                self._matches.match(Route(), folded)
        except Unreadable as error:
            self.unreadable, self._root = str(error), None
            self._budget.open_streams.clear()
        if self._matches.seen:
            for finding in self._matches.take():
                if all(known.credential != finding.credential for known in self.findings):
                    self.findings.append(finding)


def _formats(content_encodings: Sequence[str]) -> tuple[str, ...]:
    if not content_encodings:
        return ()
    codings = [coding.strip().lower() for coding in content_encodings]
    codings = [coding for coding in codings if coding not in ("", "identity")]
    # The cause goes to the log, so it must not quote what the sender wrote.
    if not all(coding in compression.CONTENT_CODINGS for coding in codings):
        raise Unreadable("unknown content encoding")
    if len(codings) > bounds.MAX_DECLARED_CODINGS:
        raise Unreadable("too many content encodings")
    return tuple(compression.CONTENT_CODINGS[coding] for coding in codings)
