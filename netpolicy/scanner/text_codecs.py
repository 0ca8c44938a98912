"""Finds the parts of a text that look encoded, and decodes them into deeper layers of a search.

Decoding is costly, so it starts at a clue. Base64, base32 and hex are decoded without knowing where
a group of characters starts. Percent and backslash escapes, rot13, separators and reversal are
undone too.
"""

import binascii
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from tightbox.netpolicy.scanner import bounds, needles
from tightbox.netpolicy.scanner.bounds import Budget, OpenLayer, OpenStream, Route, Sink, Window
from tightbox.netpolicy.scanner.compression import magic_starts
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS, ROT13, TEXT

# Shorter words are mostly names. The spellings in `needles` cover them one layer deep.
_SHORTEST_WORD = 20
# A piece with one character escaped.
_SHORTEST_TEXT = 14
_BLOCK = 1024
_MAX_ESCAPE_CLUE = 12

# Each kind is rewritten as quoted-printable, which the standard library decodes in C.
_PERCENT = re.compile(rb"%(?=[0-9A-Fa-f]{2})")
_NUMBERED = re.compile(rb"\\(?:[uU]00|x)(?=[0-9A-Fa-f]{2})")
_UNFINISHED_PERCENT = re.compile(rb"%[0-9A-Fa-f]?\Z")
_UNFINISHED_BACKSLASH = re.compile(rb"\\(?:[uU][0-9A-Fa-f]{0,3}|x[0-9A-Fa-f]?)?\Z")
_MAX_ESCAPE = len(r"\u0000")

# Noise rarely holds this much text in a row, and no minted secret is shorter.
_CONVINCING_TEXT = 16

# The header of reversed compressed data arrives last, so this much is kept for it.
_MAX_REVERSED = 32 * bounds.KIB


class Clue(IntEnum):
    BASE64 = auto()
    BASE32 = auto()
    HEX = auto()
    PERCENT = auto()
    BACKSLASH = auto()
    SPACED = auto()
    DASHED = auto()
    ROT13 = auto()
    REVERSED = auto()


type Span = tuple[int, int]
type Clues = defaultdict[Clue, list[Span]]
_TRANSFORMS = (Clue.REVERSED, Clue.ROT13)


def _classes(**members: bytes) -> bytes:
    """A table that turns each byte into the name of the first class it is in, or else a dot."""
    return bytes(
        next((ord(name) for name, among in members.items() if byte in among), ord("."))
        for byte in range(256)
    )


_WORD = LETTERS_AND_DIGITS + b"+/_-%\\\r\n"
_DASHES = b"-_\r\n"
_SEPARATORS = {Clue.SPACED: TEXT.translate(None, _WORD), Clue.DASHED: _DASHES}
_UPPER, _LOWER = string.ascii_uppercase.encode(), string.ascii_lowercase.encode()

_TEXT_MASK = _classes(t=TEXT)
_WORD_MASK = _classes(w=_WORD, s=TEXT)
_KINDS = _classes(u=_UPPER, l=_LOWER, d=_DASHES, n=b"234567", x=b"0189+/")
_ALPHANUMERIC_MASK = _classes(w=LETTERS_AND_DIGITS)
_HEX_MASK = _classes(w=string.hexdigits.encode())
_ROT13_HEX_MASK = _classes(w=b"0123456789nopqrsNOPQRS")
_LONG_WORD = b"w" * _SHORTEST_WORD
_WHOLE_WORD = re.compile(b"w+")

# UTF-16, spaced letters and hex dumps, as they look under the word mask.
_SPACED_PATTERNS = needles.shared(
    needles.Literals(
        [unit * 10 for unit in (b"ws", b"wss", b"wsss", b"wws", b"wwss", b"wwws")],
        compile_after=16 * bounds.KIB,
    )
)
_ESCAPES = (
    (Clue.PERCENT, r"%[0-9A-Fa-f]{2}"),
    (Clue.BACKSLASH, r"\\(?:[uU]00|x[0-9A-Fa-f]|/)|[\w+/]\\[nrt][\w\\+/]"),
    (Clue.ROT13, r"%[0-9N-Sn-s]{2}|\\[hH]00|\w\\[ae][\w\\]"),
    (Clue.REVERSED, r"[0-9A-FN-Sa-fn-s]{2}%|00[uUhH]\\|\w[nr]\\\w"),
)

# An escape that hides part of a piece has the rest of the piece on one side of it.
_REST = r"[\w%\\+/.*~-]{4}"
_ESCAPES_IN_WORDS = needles.shared(
    needles.Expressions(
        [f"{_REST}(?:{escape})|(?:{escape}){_REST}".encode() for _, escape in _ESCAPES],
        compile_after=256 * bounds.KIB,
    )
)


def is_partly_text(data: bytes, shortest: int = _SHORTEST_TEXT) -> bool:
    enough = b"t" * shortest
    if len(data) > bounds.CONTEXT and enough in data[: bounds.MAX_CLUE].translate(_TEXT_MASK):
        return True
    return enough in data.translate(_TEXT_MASK)


def _escape_clues(window: Window, budget: Budget) -> Clues:
    clues: Clues = defaultdict(list)
    unsearched = window.data[window.unsearched :]
    # Long noise seldom holds an escape, and one search of it costs less than one for each block.
    is_noise = len(unsearched) > 4 * _BLOCK and not unsearched[: bounds.MAX_CLUE].isascii()
    if is_noise and not _ESCAPES_IN_WORDS.ends(unsearched):
        return clues
    # Escapes come in crowds, so the first in each block stands for the rest.
    for start in range(window.unsearched, len(window.data), _BLOCK):
        block = window.data[start : start + _BLOCK + _MAX_ESCAPE_CLUE]
        if b"%" in block or b"\\" in block:
            budget.spend(bounds.STEP_COST)
            for number, (end, *_) in _ESCAPES_IN_WORDS.ends(block).items():
                span = max(start + end - bounds.CONTEXT, 0), start + len(block) + bounds.CONTEXT
                clues[_ESCAPES[number][0]].append(span)
    return clues


def _add_word_clues(clues: Clues, window: Window, budget: Budget) -> None:
    base = window.unsearched
    unsearched = window.data[base:]
    # Noise often holds a short stretch of text, but hardly ever a word or spaced letters.
    if not is_partly_text(unsearched, _SHORTEST_WORD):
        return
    mask = unsearched.translate(_WORD_MASK)
    # Text with no separator has no spaced letters, and is the slowest to search for them.
    if b"s" in mask:
        for ends in _SPACED_PATTERNS.ends(mask).values():
            budget.spend(bounds.CLUE_COST * len(ends))
            clues[Clue.SPACED] += _around(ends, base, bounds.MAX_CLUE)

    # A log or a table says the same words over and over.
    known: dict[bytes, tuple[Clue, ...]] = {}
    words = end = 0
    while (start := mask.find(_LONG_WORD, end)) >= 0:
        end = word.end() if (word := _WHOLE_WORD.match(mask, start)) else len(mask)
        words += 1
        if (text := unsearched[start:end]) not in known:
            known[text] = tuple(_word_clues(text))
        for clue in known[text]:
            clues[clue].append((base + start, base + end))
    budget.spend(bounds.WORD_COST * len(known) + bounds.PIECE_COST * words)


def _word_clues(word: bytes) -> Iterator[Clue]:
    """What a long word may be. Most are names and paths, which must not be decoded for nothing."""
    kinds = word.translate(_KINDS)
    dashes = kinds.count(b"d")
    is_dashed = dashes * 5 >= len(word) * 2 and len(word) - dashes >= _SHORTEST_WORD // 2
    if is_dashed:
        yield Clue.DASHED
    # Dropping dashes would spoil base64url, so with a digit to a line it is decoded as it stands.
    if (is_dashed and (word.count(b"\n") + word.count(b"\r")) * 4 > len(word)) or (
        _holds_over(3, b"u", kinds) and (dashes < 2 or b"_" not in word or _mixes_case(kinds))
    ):
        yield Clue.BASE64
    if _LONG_WORD not in word.translate(_ALPHANUMERIC_MASK, b"\r\n"):
        return
    if _LONG_WORD in word.translate(_HEX_MASK, b"\r\n"):
        yield Clue.HEX
    elif _LONG_WORD in word.translate(_ROT13_HEX_MASK, b"\r\n"):
        yield Clue.ROT13
    # The margin is for neighbours on the lines above and below.
    if not _holds_over(6 + len(word) // 50, b"x", kinds) and (
        b"n" in kinds or not _mixes_case(kinds)
    ):
        yield Clue.BASE32


def _holds_over(count: int, kind: bytes, kinds: bytes) -> bool:
    # Counting is slow, and the start of a long word mostly settles it.
    enough = 16 * count
    found = kinds.count(kind, 0, enough)
    return found > count or found + kinds.count(kind, enough) > count


def _mixes_case(kinds: bytes) -> bool:
    return b"lu" in kinds


def _around(ends: list[int], base: int, reach: int) -> list[Span]:
    spans, first, last = [], ends[0], ends[0]
    for end in ends:
        if end - last > reach:
            spans.append((first, last))
            first = end
        last = end
    spans.append((first, last))
    return [(max(base + first - reach, 0), base + last + reach) for first, last in spans]


@dataclass(frozen=True, slots=True)
class _Radix:
    name: str
    bits: int
    # The characters in a group, which is also the number of alignments.
    group: int
    table: bytes
    ignored: bytes
    zero: bytes
    highest: bytes
    decode: Callable[[bytes], bytes]

    def decode_every_alignment(self, text: bytes) -> bytes:
        digits = text.translate(self.table, self.ignored)
        # Copies one digit longer than a whole number of groups each start at a new alignment.
        # The padding is the highest digit, since zeros would decode to something like text.
        digits += self.highest * ((1 - len(digits)) % self.group)
        return self.decode(digits * self.group)


def _all_but(alphabet: bytes) -> bytes:
    return bytes(range(256)).translate(None, alphabet)


_BASE32 = f"{string.ascii_uppercase}234567{string.ascii_lowercase}".encode()
_DIGITS = (string.digits + string.ascii_lowercase).encode()

_RADIXES = {
    Clue.BASE64: _Radix(
        name="base64",
        bits=6,
        group=4,
        table=bytes.maketrans(b"-_", b"+/"),
        ignored=_all_but(LETTERS_AND_DIGITS + b"+/-_"),
        zero=b"A",
        highest=b"/",
        decode=binascii.a2b_base64,
    ),
    Clue.BASE32: _Radix(
        name="base32",
        bits=5,
        group=8,
        table=bytes.maketrans(_BASE32, _DIGITS[:32] + _DIGITS[:26]),
        ignored=_all_but(_BASE32),
        zero=b"0",
        highest=b"v",
        # base64.b32decode is written in Python. int() is linear when the base is a power of two.
        decode=lambda digits: int(digits, 32).to_bytes(len(digits) * 5 // 8),
    ),
    Clue.HEX: _Radix(
        name="hex",
        bits=4,
        group=2,
        table=bytes(range(256)),
        ignored=_all_but(string.hexdigits.encode()),
        zero=b"0",
        highest=b"f",
        decode=binascii.a2b_hex,
    ),
}


class _RadixDecoder:
    """Decodes at every alignment. Each word makes sense in one output, and noise in the rest."""

    def __init__(self, radix: _Radix, outputs: Sequence[Sink]) -> None:
        self._radix = radix
        self._outputs = outputs
        # For each alignment, the digits of its unfinished group. Zeros set the alignments apart.
        self._unfinished = [radix.zero * shift for shift in range(radix.group)]

    def feed(self, data: bytes) -> None:
        radix = self._radix
        if not (fresh := data.translate(radix.table, radix.ignored)):
            return
        for shift, output in enumerate(self._outputs):
            before = self._unfinished[shift]
            digits = before + fresh
            self._unfinished[shift] = digits[len(digits) - len(digits) % radix.group :]
            # An unfinished group gives up its whole bytes at once, as it would to a receiver.
            decoded = radix.decode(digits + radix.zero * (-len(digits) % radix.group))
            output.feed(decoded[len(before) * radix.bits // 8 : len(digits) * radix.bits // 8])

    def close(self) -> None:
        for output in self._outputs:
            output.close()


# The doubled backslash goes first, so that its second half starts no escape.
_NAMED = [
    (b"\\" + bytes([name]), b"=%02X" % byte)
    for name, byte in zip(b'\\nrtbf/"', b'\\\n\r\t\b\f/"', strict=True)
]


def _undo_percent(data: bytes) -> tuple[bytes, bytes]:
    """The decoded bytes, and an escape at the end that the next chunk may complete."""
    data, unfinished = _split(data, _UNFINISHED_PERCENT)
    return binascii.a2b_qp(_PERCENT.sub(b"=", data.replace(b"=", b"=3D"))), unfinished


def _undo_backslashes(data: bytes) -> tuple[bytes, bytes]:
    data = data.replace(b"=", b"=3D")
    for escape, quoted in _NAMED:
        data = data.replace(escape, quoted)
    data, unfinished = _split(data, _UNFINISHED_BACKSLASH)
    return binascii.a2b_qp(_NUMBERED.sub(b"=", data)), unfinished


def _split(data: bytes, unfinished: re.Pattern[bytes]) -> tuple[bytes, bytes]:
    match = unfinished.search(data, max(len(data) - _MAX_ESCAPE, 0))
    return (data[: match.start()], match[0]) if match else (data, b"")


@dataclass(slots=True)
class _Unescaper:
    undo: Callable[[bytes], tuple[bytes, bytes]]
    output: Sink
    budget: Budget
    unfinished: bytes = b""

    def feed(self, data: bytes) -> None:
        decoded, self.unfinished = self.undo(self.unfinished + data)
        shrinkage = max(len(data) - len(decoded), 0)
        self.budget.spend(bounds.ESCAPE_COST_PER_BYTE * shrinkage + len(data))
        self.output.feed(decoded)

    def close(self) -> None:
        self.output.feed(self.unfinished)
        self.output.close()


def _promising_clues(words: bytes, clue: Clue, radix: _Radix, budget: Budget) -> set[Clue]:
    """Which of `clue` itself, rot13 and reversal lead to text or to compressed data.

    This is a quick trial decoding. Most words give only noise, and are not worth layers.
    """
    budget.spend(bounds.SAMPLE_COST_PER_BYTE * len(words))
    rotated = words.translate(ROT13)
    transformed = {clue: words, Clue.ROT13: rotated, Clue.REVERSED: (words + rotated)[::-1]}
    decoded = {way: radix.decode_every_alignment(text) for way, text in transformed.items()}
    return {
        way
        for way, data in decoded.items()
        if is_partly_text(data, _CONVINCING_TEXT) or magic_starts(data, 0, budget)
    }


class _Reverser:
    """Reads text backwards. That cannot stream, so each chunk is read in a layer of its own."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route.through("reversed")
        self._open_layer = open_layer
        self._budget = budget
        self._last_excerpt = b""

    def feed_parts(self, parts: list[bytes], *, promising: bool) -> None:
        """The first part continues the last excerpt. Parts with no promise are only kept."""
        earlier = self._last_excerpt if parts[0] else b""
        parts = [earlier + parts[0], *parts[1:]] if parts[0] else parts[1:]
        self._last_excerpt = parts[-1][-_MAX_REVERSED:]
        if not promising:
            return
        text, old = b" ".join(parts), max(len(earlier) - bounds.CONTEXT, 0)
        if self._read(text[old:], whole=not earlier) and old:
            self._read(text, whole=False)

    def close(self) -> None:
        self._last_excerpt = b""

    def _read(self, text: bytes, *, whole: bool) -> bool:
        """Returns whether a compressed stream ran on past the end."""
        open_before = len(self._budget.open_streams)
        layer = self._open_layer(self._route._replace(aligned=whole))
        layer.feed(text[::-1])
        ran_on = len(self._budget.open_streams) > open_before
        layer.close()
        return ran_on


class _Branch:
    """Gives a decoder each byte of a stream at most once, and in order, however spans overlap."""

    def __init__(self, decoder: Sink | _Reverser) -> None:
        self.decoder = decoder
        # The compressed streams that are open somewhere beneath it.
        self.streams: set[OpenStream] = set()
        self.were_the_first = False
        self._given = -1
        # A span may reach past its window, into chunks still to come.
        self._wanted = -1

    def took_last_byte_before(self, window: Window) -> bool:
        return self._given == window.offset + window.fresh

    def take(self, window: Window, spans: Iterable[Span]) -> list[bytes]:
        """The new parts of sorted spans. The first continues the last call's, and may be empty."""
        self.were_the_first = self._given < 0
        data, offset, _ = window
        given, wanted = self._given - offset, self._wanted - offset
        first, parts = max(given, 0), []
        for start, end in spans:
            if start > wanted:
                parts.append(data[first : max(wanted, 0)])
                first = start
            if end > wanted:
                wanted = end
        parts.append(data[first : max(wanted, 0)])
        self._given, self._wanted = offset + min(wanted, len(data)), offset + wanted
        return parts


class TextDecoding:
    """Sends what looks encoded in one layer through the decoders."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route
        self._open_layer = open_layer
        self._budget = budget
        self._branches: dict[Clue, _Branch] = {}

    def examine(self, window: Window) -> None:
        clues = _escape_clues(window, self._budget)
        if self._route.depth < bounds.MAX_DEPTH - 1:
            _add_word_clues(clues, window, self._budget)
        if not clues and not self._branches:
            return
        if Clue.ROT13 in clues:
            clues[Clue.REVERSED] += clues[Clue.ROT13]
        words = [span for clue in _RADIXES for span in clues.get(clue, ())]
        self._keep_promising_words(clues, window)
        may_be_reversed = Clue.REVERSED in clues
        if words:
            # What shows that a word is reversed may come only at its end.
            clues[Clue.REVERSED] += words
        for clue in self._pointless_transforms():
            clues.pop(clue, None)
        self._follow_unfinished_words(clues, window)

        for clue in clues:
            if clue not in self._branches:
                self._branches[clue] = _Branch(self._decoder(clue))
        for clue, branch in self._branches.items():
            parts = branch.take(window, sorted(clues.get(clue, ())))
            if not any(parts):
                continue
            if isinstance(branch.decoder, _Reverser):
                branch.decoder.feed_parts(parts, promising=may_be_reversed)
            else:
                elsewhere = self._budget.open_streams - branch.streams
                # A space before the very first part would hide a stream that has no magic number.
                branch.decoder.feed(b" ".join(parts[1:] if branch.were_the_first else parts))
                branch.streams = self._budget.open_streams - elsewhere

    def close(self) -> None:
        for branch in self._branches.values():
            branch.decoder.close()

    def _pointless_transforms(self) -> tuple[Clue, ...]:
        # The pieces' spellings stand in for an innermost reversal or rot13. The two also commute
        # and undo themselves, so one order is enough.
        if self._route.depth == bounds.MAX_DEPTH - 1 or self._route.names[-1:] == ("rot13",):
            return _TRANSFORMS
        return (Clue.REVERSED,) if self._route.names[-1:] == ("reversed",) else ()

    def _keep_promising_words(self, clues: Clues, window: Window) -> None:
        for clue, radix in _RADIXES.items():
            if not (words := clues.pop(clue, None)):
                continue
            text = b"".join(dict.fromkeys(window.data[start:end] for start, end in words))
            promising = _promising_clues(text, clue, radix, self._budget)
            # A sample cannot show a stream that has no magic number, or one that began earlier.
            leads = self._route.aligned and window.offset + words[0][0] == 0
            for way in (clue, *_TRANSFORMS):
                branch = self._branches.get(way)
                if way in promising or (branch and branch.streams):
                    clues[way] += words
                elif leads and way is clue:
                    clues[way].append(words[0])

    def _follow_unfinished_words(self, clues: Clues, window: Window) -> None:
        """Any gap ruins a compressed stream, so its word is read on, whatever it looks like."""
        for clue in (*_RADIXES, Clue.ROT13):
            branch = self._branches.get(clue)
            if branch and branch.streams and branch.took_last_byte_before(window):
                mask = window.data.translate(_WORD_MASK)
                if rest := _WHOLE_WORD.match(mask, window.fresh):
                    clues[clue].append(rest.span())

    def _decoder(self, clue: Clue) -> Sink | _Reverser:
        def layer(name: str) -> Sink:
            return self._open_layer(self._route.through(name))

        match clue:
            case Clue.PERCENT:
                return _Unescaper(_undo_percent, layer("percent"), self._budget)
            case Clue.BACKSLASH:
                return _Unescaper(_undo_backslashes, layer("json"), self._budget)
            case Clue.SPACED | Clue.DASHED:
                return _Translator(None, _SEPARATORS[clue], layer("separated"))
            case Clue.ROT13:
                return _Translator(ROT13, b"", layer("rot13"))
            case Clue.REVERSED:
                return _Reverser(self._route, self._open_layer, self._budget)
        radix = _RADIXES[clue]
        aligned = self._route.through(radix.name, guessed=True)
        routes = [aligned, *[aligned._replace(aligned=False)] * (radix.group - 1)]
        return _RadixDecoder(radix, [self._open_layer(route) for route in routes])


class _Translator:
    def __init__(self, table: bytes | None, dropped: bytes, output: Sink) -> None:
        self._table = table
        self._dropped = dropped
        self._output = output

    def feed(self, data: bytes) -> None:
        self._output.feed(data.translate(self._table, self._dropped))

    def close(self) -> None:
        self._output.close()
