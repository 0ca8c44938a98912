"""Searches data that arrives in chunks, down through every layer of encoding."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tightbox.netpolicy.scanner import bounds, compression, repeats
from tightbox.netpolicy.scanner.bounds import Budget, Route, Sink, Undecodable, Unreadable, Window
from tightbox.netpolicy.scanner.clues import find_clues, is_partly_text
from tightbox.netpolicy.scanner.compression import DeclaredCoding, UndeclaredStreams
from tightbox.netpolicy.scanner.framing import AWS_CHUNKED, AwsChunks
from tightbox.netpolicy.scanner.history import MAX_LAGGING, History, Skipper
from tightbox.netpolicy.scanner.needles import MAX_PIECE, PLAIN, Piece, PieceIndex, fold
from tightbox.netpolicy.scanner.text_codecs import TextDecoding

# Bounds the copies that one pass can make.
_SLICE = 64 * bounds.KIB
# A decoder of these joins one word to the next, however far apart they are.
_IN_WORDS = frozenset({"base64", "base32", "hex"})
_CHEAP_WORK_PER_BYTE, _MOST_CREDIT = 4, 64 * bounds.KIB
# What careless clients put in Content-Encoding: a character set, a media type, or a word for none.
_NO_CODING = re.compile(
    r"|identity|none|null|false|raw|plain|text|json|binary|[78]bit|base64|chunked|amz-1\.0|\w+/.+"
    r"|(?:charset=)?(?:utf[-_]?\d+\w*|(?:us-)?ascii|iso[-_]?8859.*|latin-?1|(?:windows-|cp)\d+)"
)


class Layer:
    """The raw data, or what a decoder made of the layer above.

    Decoders are made when their first clue is seen, since most layers never need one.
    """

    def __init__(self, route: Route, matches: "_Matches", budget: Budget) -> None:
        self._route = route
        self._open_layer = open_layer = matches.open_layer
        self._matches = matches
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
            self._match_next(fold(data))
        self._budget.spend(bounds.LAYER_COST + len(data))
        if route.depth == bounds.MAX_DEPTH:
            return

        window = self._window = self._window.advance(data)
        if self._declared:
            self._try_declared(partial(self._declared.feed, data))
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
        for decoding in (self._text, self._undeclared):
            if decoding:
                decoding.close()
        if self._declared:
            self._try_declared(self._declared.close)

    def _match_next(self, folded: bytes) -> None:
        folded = self._folded_tail + folded
        self._folded_tail = folded[1 - MAX_PIECE :]
        self._match(self._route, folded)

    def _try_declared(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Undecodable as error:
            if AWS_CHUNKED not in self._route.names:
                raise
            # A store keeps an object's coding as a label, which need not be true.
            self._matches.gap, self._declared = str(error), None

    def _decompress(self, window: Window) -> None:
        starts = compression.stream_starts(window, self._budget, aligned=self._route.aligned)
        if starts and self._declared:
            known = {start - window.offset for start in self._declared.starts}
            starts = [(start, name) for start, name in starts if start not in known]
        if starts and not self._undeclared:
            self._undeclared = UndeclaredStreams(self._route, self._open_layer, self._budget)
        if self._undeclared:
            self._undeclared.examine(window, starts)


def is_plainly_clean(index: PieceIndex, data: bytes) -> bool:
    """Whether the first `Layer` of a search would find no piece, and nothing to decode.

    For short data, setting a search up costs more than these steps of it.
    """
    window, budget = Window(data, 0, 0), Budget()
    budget.allow_for(len(data))
    try:
        return not (
            index.find(fold(data))
            or compression.stream_starts(window, budget, aligned=True)
            or (is_partly_text(data) and find_clues(window, budget, in_words=True))
        )
    except Unreadable:
        return False


class _ExpandedLayer(Layer):
    """A decompressor's output. The middle of a long repeat is matched, but not decoded again."""

    def __init__(self, route: Route, matches: "_Matches", budget: Budget) -> None:
        super().__init__(route, matches, budget)
        self._finder = repeats.RepeatFinder(budget)
        self._earlier = b""
        # One round of deflate stays within the bounds even if its short repeats are searched.
        streams = [name for name in route.names if name in compression.DECOMPRESSORS]
        self._is_one_deflate = streams in (["deflate"], ["gzip"], ["zip"])
        # Above zero while little has needed decoding, as in most pixels.
        self._credit = -_MOST_CREDIT

    def feed(self, data: bytes) -> None:
        # A PNG's row starts with a byte of its own.
        if not self._earlier and compression.is_one_colour(data, 1):
            self._route = self._route._replace(aligned=False)
        given, data = len(self._earlier), self._earlier + data
        is_cheap = self._is_one_deflate and self._credit > 0
        find = self._finder.find_long if is_cheap else self._finder.find
        for start, end, distance in find(data, given):
            given = self._decode(data, given, start + repeats.MARGIN)
            if self._finder.floor <= start - distance:
                stop = end - repeats.MARGIN
                # Whole copies of an escape go, or the halves that met would spoil a padded piece.
                stop -= (stop - given) % distance if distance <= 2 * repeats.MARGIN else 0
                self._pass_over(data, given, given := stop, distance)
        self._decode(data, given, len(data))
        self._earlier = data[-repeats.REACH :]
        self._finder.floor = max(self._finder.floor - len(data) + len(self._earlier), 0)

    def _decode(self, data: bytes, start: int, end: int) -> int:
        feeds, work_left = self._budget.stream_feeds, self._budget.work_left
        super().feed(part := data[start:end])
        work = max(work_left - self._budget.work_left - bounds.LAYER_COST, 0)
        self._credit = min(self._credit + _CHEAP_WORK_PER_BYTE * len(part) - work, _MOST_CREDIT)
        if self._budget.stream_feeds != feeds:
            # A stream within needs every byte, and a copy of its start may go on differently.
            self._finder.floor = end
        return max(start, end)

    def _pass_over(self, data: bytes, start: int, end: int, distance: int) -> None:
        """A piece may be spread over any length, so this matches as if nothing were left out."""
        count, rest = divmod(end - start, distance)
        unit = fold(data[start : start + distance]) if count else b""
        enough = MAX_PIECE // max(len(unit), 1) + 2
        if folded := unit * min(count, enough) + fold(data[end - rest : end]):
            self._match_next(folded)
        self._budget.spend(bounds.STEP_COST + min(end - start, 2 * distance) // 8)
        self._budget.discount_repeat(end - start)


@dataclass(frozen=True, slots=True)
class Finding:
    """The name of a credential that was found, and how it was encoded."""

    credential: str
    encoding: str


class _Matches:
    """Makes the layers of a search, and collects the pieces that they hold."""

    def __init__(self, index: PieceIndex, budget: Budget, history: History | None) -> None:
        self._history = history
        self.skipper: Skipper | None = None
        self.layers = 0
        self.found: set[str] = set()
        self.begun: set[str] = set()
        self.has_read_words = False
        self._index = index
        self._budget = budget
        self.seen: dict[tuple[str, tuple[str, ...]], set[Piece]] = {}
        self.gap: str | None = None

    def open_layer(self, route: Route) -> Sink:
        if route.declared[-1:] == (AWS_CHUNKED,):
            return AwsChunks(route, self.open_layer, self._budget)
        is_expanded = route.names and route.names[-1] in compression.DECOMPRESSORS
        kind = _ExpandedLayer if is_expanded and not route.declared else Layer
        self.layers += 1
        if self._history is None or route.depth or route.declared:
            return kind(route, self, self._budget)
        layer = partial(kind, route, self, self._budget)
        self.skipper = Skipper(self._history, layer, route, self, self._budget)
        return self.skipper

    def match(self, route: Route, folded: bytes) -> None:
        if self.skipper and not _IN_WORDS.isdisjoint(route.names):
            self.begun.update(self._index.begun_in(folded))
            self.has_read_words = True
        if pieces := self._index.find(folded):
            for piece in pieces:
                names = route.names if piece.spelling == PLAIN else (*route.names, piece.spelling)
                self.seen.setdefault((piece.credential, names), set()).add(piece)
                self.found.add(piece.credential)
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
    def __init__(
        self,
        index: PieceIndex,
        content_encodings: Sequence[str] = (),
        history: History | None = None,
    ) -> None:
        self.findings: list[Finding] = []
        self.unreadable: str | None = None
        self._budget = Budget()
        self._folded_tail = b""
        self._root: Sink | None = None
        declared, problem = _formats(content_encodings)
        self._matches = _Matches(index, self._budget, None if AWS_CHUNKED in declared else history)
        if problem and AWS_CHUNKED not in declared:
            self.unreadable = problem
        else:
            self._matches.gap = problem
            self._root = self._matches.open_layer(Route(declared=declared))

    @property
    def gap(self) -> str | None:
        return self._matches.gap

    @property
    def owes_output(self) -> bool:
        """Whether some of the input lies in a compressed block that cannot be decoded yet."""
        return any(stream.owes_output for stream in self._budget.open_streams)

    @property
    def decompressed(self) -> int:
        return self._budget.decompressed

    @property
    def has_decoded(self) -> bool:
        return self._matches.layers > 1 or self._budget.stream_feeds > 0

    @property
    def skipper(self) -> Skipper | None:
        """With a history, the search lags behind its input until `flush` or `close`."""
        return self._matches.skipper

    def flush(self, *, in_haste: bool = False) -> None:
        if self._root and self.skipper:
            self._budget.work_per_byte //= MAX_LAGGING if in_haste else 1
            self._budget.allow_for(0)
            try:
                self.skipper.flush()
            except Unreadable as error:
                self._give_up(error)
            self._budget.work_per_byte = bounds.WORK_PER_BYTE
            self._take_findings()

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE):
            self._examine(data[start : start + _SLICE])

    def close(self) -> None:
        if self._root:
            self._examine(b"")
            self._root = self._matches.skipper = None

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
            self._give_up(error)
        if self._matches.seen:
            self._take_findings()

    def _give_up(self, error: Unreadable) -> None:
        self.unreadable, self._root = str(error), None
        if self.skipper:
            self._budget.allow_for(0)
            with suppress(Unreadable):
                self.skipper.flush()
            self._matches.skipper = None
        self._budget.open_streams.clear()

    def _take_findings(self) -> None:
        for finding in self._matches.take():
            if all(finding.credential != each.credential for each in self.findings):
                self.findings.append(finding)


def real_codings(content_encodings: Sequence[str]) -> list[str]:
    """Without the labels that leave a body as it is."""
    labels = (label.strip().strip('"').lower() for label in content_encodings)
    return [label for label in labels if not _NO_CODING.fullmatch(label)]


def _formats(content_encodings: Sequence[str]) -> tuple[tuple[str, ...], str | None]:
    """What to undo, innermost first, and why that is not all, if it is not."""
    if not content_encodings:
        return (), None
    labels = real_codings(content_encodings)
    codings = [coding for coding in labels if coding != AWS_CHUNKED]
    # Clients list it first or last, and always apply it last.
    framing = (AWS_CHUNKED,) if AWS_CHUNKED in labels else ()
    # The cause goes to the log, so it must not quote what the sender wrote.
    if not all(coding in compression.CONTENT_CODINGS for coding in codings):
        return framing, "unknown content encoding"
    if len(codings) > bounds.MAX_DECLARED_CODINGS:
        return framing, "too many content encodings"
    return (*(compression.CONTENT_CODINGS[coding] for coding in codings), *framing), None
