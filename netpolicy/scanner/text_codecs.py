"""Decodes the parts of a text that look encoded, into deeper layers of a search.

Base64, base32 and hex are decoded without knowing where a group of characters starts. Percent and
backslash escapes, rot13, separators and reversal are undone too.
"""

import binascii
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tightbox.netpolicy.scanner.bounds import (
    CONTEXT,
    ESCAPE_COST_PER_BYTE,
    KIB,
    MAX_DEPTH,
    SAMPLE_COST_PER_BYTE,
    Budget,
    Excerpts,
    OpenLayer,
    OpenStream,
    Route,
    Sink,
    Window,
)
from tightbox.netpolicy.scanner.candidates import (
    DASHES,
    TEXT,
    WORD,
    Clue,
    Clues,
    add_word_clues,
    escape_clues,
    is_partly_text,
)
from tightbox.netpolicy.scanner.compression import holds_magic_number
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS, ROT13

# Each kind is rewritten as quoted-printable, which the standard library decodes in C.
_PERCENT = re.compile(rb"%(?=[0-9A-Fa-f]{2})")
_NUMBERED = re.compile(rb"\\(?:[uU]00|x)(?=[0-9A-Fa-f]{2})")
_UNFINISHED_PERCENT = re.compile(rb"%[0-9A-Fa-f]?\Z")
_UNFINISHED_BACKSLASH = re.compile(rb"\\(?:[uU][0-9A-Fa-f]{0,3}|x[0-9A-Fa-f]?)?\Z")
_MAX_ESCAPE = len(r"\u0000")

# Noise rarely holds this much text in a row, and no minted secret is shorter.
_CONVINCING_TEXT = 16

# The header of reversed compressed data arrives last, so this much is kept for it.
MAX_REVERSED = 32 * KIB
_SEPARATORS = {Clue.SPACED: TEXT.translate(None, WORD), Clue.DASHED: DASHES}
_TRANSFORMS = (Clue.REVERSED, Clue.ROT13)


@dataclass(frozen=True, slots=True)
class _Radix:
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


def _decode_base32(digits: bytes) -> bytes:
    # base64.b32decode is written in Python. int() is linear when the base is a power of two.
    return int(digits, 32).to_bytes(len(digits) * 5 // 8)


_BASE32 = f"{string.ascii_uppercase}234567{string.ascii_lowercase}".encode()
_DIGITS = (string.digits + string.ascii_lowercase).encode()

BASE64 = _Radix(
    bits=6,
    group=4,
    table=bytes.maketrans(b"-_", b"+/"),
    ignored=_all_but(LETTERS_AND_DIGITS + b"+/-_"),
    zero=b"A",
    highest=b"/",
    decode=binascii.a2b_base64,
)
BASE32 = _Radix(
    bits=5,
    group=8,
    table=bytes.maketrans(_BASE32, _DIGITS[:32] + _DIGITS[:26]),
    ignored=_all_but(_BASE32),
    zero=b"0",
    highest=b"v",
    decode=_decode_base32,
)
HEX = _Radix(
    bits=4,
    group=2,
    table=bytes(range(256)),
    ignored=_all_but(string.hexdigits.encode()),
    zero=b"0",
    highest=b"f",
    decode=binascii.a2b_hex,
)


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


class _Unescaper:
    def __init__(
        self, undo: Callable[[bytes], tuple[bytes, bytes]], output: Sink, budget: Budget
    ) -> None:
        self._undo = undo
        self._output = output
        self._budget = budget
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        decoded, self._unfinished = self._undo(self._unfinished + data)
        shrinkage = max(len(data) - len(decoded), 0)
        self._budget.spend(ESCAPE_COST_PER_BYTE * shrinkage + len(data))
        self._output.feed(decoded)

    def close(self) -> None:
        self._output.feed(self._unfinished)
        self._output.close()


def _promising_clues(words: bytes, clue: Clue, radix: _Radix, budget: Budget) -> set[Clue]:
    """Which of `clue` itself, rot13 and reversal lead to text or to compressed data.

    This is a quick trial decoding. Most words give only noise, and are not worth layers.
    """
    budget.spend(SAMPLE_COST_PER_BYTE * len(words))
    rotated = words.translate(ROT13)
    transformed = {clue: words, Clue.ROT13: rotated, Clue.REVERSED: (words + rotated)[::-1]}
    decoded = {way: radix.decode_every_alignment(text) for way, text in transformed.items()}
    return {
        way
        for way, data in decoded.items()
        if is_partly_text(data, _CONVINCING_TEXT) or holds_magic_number(data, budget)
    }


class _Reverser:
    """Reads text backwards. That cannot stream, so each chunk is read in a layer of its own."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route.through("reversed")
        self._open_layer = open_layer
        self._budget = budget
        self._last_excerpt = b""

    def feed_parts(self, parts: list[bytes], *, promising: bool = True) -> None:
        """The first part continues the last excerpt. Parts with no promise are only kept."""
        earlier = self._last_excerpt if parts[0] else b""
        parts = [earlier + parts[0], *parts[1:]] if parts[0] else parts[1:]
        self._last_excerpt = parts[-1][-MAX_REVERSED:]
        if not promising:
            return
        text, old = b" ".join(parts), max(len(earlier) - CONTEXT, 0)
        if self._read(text[old:], whole=not earlier) and old:
            self._read(text, whole=False)

    def feed(self, data: bytes) -> None:
        self.feed_parts([data])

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


_RADIXES = {
    Clue.BASE64: ("base64", BASE64),
    Clue.BASE32: ("base32", BASE32),
    Clue.HEX: ("hex", HEX),
}


@dataclass(slots=True)
class _Branch:
    decoder: Sink
    excerpts: Excerpts = field(default_factory=Excerpts)
    # The compressed streams that are open somewhere beneath it.
    streams: set[OpenStream] = field(default_factory=set)


class TextDecoding:
    """Sends what looks encoded in one layer through the decoders."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route
        self._open_layer = open_layer
        self._budget = budget
        self._branches: dict[Clue, _Branch] = {}

    def examine(self, window: Window) -> None:
        clues = escape_clues(window, self._budget)
        if self._route.depth < MAX_DEPTH - 1:
            add_word_clues(clues, window, self._budget)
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

        for clue in clues:
            if clue not in self._branches:
                self._branches[clue] = _Branch(self._decoder(clue))
        for clue, branch in self._branches.items():
            parts = branch.excerpts.take(window, sorted(clues.get(clue, ())))
            if not any(parts):
                continue
            if isinstance(branch.decoder, _Reverser):
                branch.decoder.feed_parts(parts, promising=may_be_reversed)
            else:
                self._feed(branch, parts)

    def close(self) -> None:
        for branch in self._branches.values():
            branch.decoder.close()

    def _feed(self, branch: _Branch, parts: list[bytes]) -> None:
        elsewhere = self._budget.open_streams - branch.streams
        # A space before the very first excerpt would hide a stream that has no magic number.
        branch.decoder.feed(b" ".join(parts[1:] if branch.excerpts.were_the_first else parts))
        branch.streams = self._budget.open_streams - elsewhere

    def _pointless_transforms(self) -> tuple[Clue, ...]:
        # The pieces' spellings stand in for an innermost reversal or rot13. The two also commute
        # and undo themselves, so one order is enough.
        if self._route.depth == MAX_DEPTH - 1 or self._route.names[-1:] == ("rot13",):
            return _TRANSFORMS
        return (Clue.REVERSED,) if self._route.names[-1:] == ("reversed",) else ()

    def _keep_promising_words(self, clues: Clues, window: Window) -> None:
        for clue, (_, base) in _RADIXES.items():
            if not (words := clues.pop(clue, None)):
                continue
            text = b"".join([window.data[start:end] for start, end in words])
            promising = _promising_clues(text, clue, base, self._budget)
            # A sample cannot show a stream that has no magic number, or one that began earlier.
            leads = self._route.aligned and window.offset + words[0][0] == 0
            for way in (clue, *_TRANSFORMS):
                branch = self._branches.get(way)
                if way in promising or (branch and branch.streams):
                    clues[way] += words
                elif leads and way is clue:
                    clues[way].append(words[0])

    def _decoder(self, clue: Clue) -> Sink:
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
        name, base = _RADIXES[clue]
        aligned = self._route.through(name, guessed=True)
        routes = [aligned, *[aligned._replace(aligned=False)] * (base.group - 1)]
        return _RadixDecoder(base, [self._open_layer(route) for route in routes])


class _Translator:
    def __init__(self, table: bytes | None, dropped: bytes, output: Sink) -> None:
        self._table = table
        self._dropped = dropped
        self._output = output

    def feed(self, data: bytes) -> None:
        self._output.feed(data.translate(self._table, self._dropped))

    def close(self) -> None:
        self._output.close()
