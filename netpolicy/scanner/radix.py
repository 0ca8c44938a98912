"""Decodes base64, base32 and hex without knowing where a group of characters starts."""

import binascii
import codecs
import string
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import pybase64

from tightbox.netpolicy.scanner import bounds
from tightbox.netpolicy.scanner.bounds import KIB, Budget, Sink
from tightbox.netpolicy.scanner.clues import Clue, around, is_partly_text
from tightbox.netpolicy.scanner.compression import MAGIC_BYTES, fails_soon, magic_starts
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS, ROT13, TEXT, Sparse, shared

# Noise rarely holds this much text in a row, and no minted secret is shorter.
_CONVINCING_TEXT = 16
LONG_SAMPLE = 2 * KIB
# In digits of base64 on either side of a sign: all that a trial decoding looks at, and more than
# a stream that began there by chance lasts.
_SIGN_REACH, _EXCERPT_REACH = 40, 256
_BASE64 = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode()
_CONTROLS = bytes(range(32)).translate(None, b"\t\n\f\r")


@dataclass(frozen=True, slots=True)
class Radix:
    clue: Clue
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

_BASE64_RADIX = Radix(
    clue=Clue.BASE64,
    bits=6,
    group=4,
    table=bytes.maketrans(b"-_", b"+/"),
    ignored=_all_but(LETTERS_AND_DIGITS + b"+/-_"),
    zero=b"A",
    highest=b"/",
    # Only its strict mode is fast, and it is given nothing but whole groups of digits.
    decode=partial(pybase64.b64decode, validate=True),
)
RADIXES = (
    _BASE64_RADIX,
    Radix(
        clue=Clue.BASE32,
        bits=5,
        group=8,
        table=bytes.maketrans(_BASE32, _DIGITS[:32] + _DIGITS[:26]),
        ignored=_all_but(_BASE32),
        zero=b"0",
        highest=b"v",
        # base64.b32decode is written in Python. int() is linear when the base is a power of two.
        decode=lambda digits: int(digits, 32).to_bytes(len(digits) * 5 // 8),
    ),
    Radix(
        clue=Clue.HEX,
        bits=4,
        group=2,
        table=bytes(range(256)),
        ignored=_all_but(string.hexdigits.encode()),
        zero=b"0",
        highest=b"f",
        decode=binascii.a2b_hex,
    ),
)


class RadixDecoder:
    """Decodes at every alignment. Each word makes sense in one output, and noise in the rest."""

    def __init__(self, radix: Radix, outputs: Sequence[Sink]) -> None:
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


@dataclass(slots=True)
class Promise:
    """Which ways lead to text or to compressed data: the radix itself, rot13 or reversal."""

    ways: set[Clue] = field(default_factory=set)
    # Long noise has a few such places by chance. Only these parts of it are worth reading.
    excerpts: dict[Clue, bytes] = field(default_factory=dict)


def sample(words: bytes, radix: Radix, ways: Collection[Clue], budget: Budget) -> Promise:
    """A quick trial decoding. Most words give only noise, and are not worth layers."""
    budget.spend(bounds.SAMPLE_COST_PER_BYTE * len(words))

    def decoded(way: Clue, text: bytes) -> bytes:
        return radix.decode_every_alignment(text if way is radix.clue else _transform(way, text))

    def promises(way: Clue, text: bytes) -> bool:
        data = decoded(way, text)
        return is_partly_text(data, _CONVINCING_TEXT) or bool(magic_starts(data, 0, budget))

    def may_go_on(way: Clue, text: bytes) -> bool:
        data = decoded(way, text)
        # A file with some text in it is read whole.
        if way is radix.clue and is_partly_text(data, _CONVINCING_TEXT):
            return True
        return not all(fails_soon(name, data, at) for at, name in magic_starts(data, 0, budget))

    if radix is not _BASE64_RADIX or len(words) < LONG_SAMPLE:
        return Promise({way for way in ways if promises(way, words)})
    # Decoding all of it in every way and at every alignment would make twelve times as much.
    digits, promise = words.translate(radix.table, radix.ignored), Promise()
    for way in ways:
        if (found := _SIGNS[way].ends(digits, 16 + len(digits) // 256)) is None:
            if promises(way, digits[:_EXCERPT_REACH]) or promises(way, digits):
                promise.ways.add(way)
            continue
        signs = around(sorted(chain(*found.values())), 0, _SIGN_REACH) if found else []
        if not signs or not promises(way, b"".join(digits[start:end] for start, end in signs)):
            continue
        spans = [
            (start - _EXCERPT_REACH, end + _EXCERPT_REACH)
            for start, end in signs
            if promises(way, digits[start:end])
        ]
        excerpt = b"".join(digits[start:end] for start, end in spans)
        is_cut = any(start < 0 or end > len(digits) for start, end in spans)
        if is_cut or 2 * len(excerpt) > len(digits) or may_go_on(way, excerpt):
            promise.ways.add(way)
        elif excerpt:
            promise.excerpts[way] = excerpt
    return promise


def _transform(way: Clue, text: bytes) -> bytes:
    """A reversal may have rot13 beneath it, so it gives both."""
    rotated = text.translate(ROT13)
    return rotated if way is Clue.ROT13 else (text + rotated)[::-1]


def is_encoded_text(word: bytes) -> bool:
    """Whether all of a word is the base64 of UTF-8 with no control characters."""
    if b"\\" in word:
        word = word.replace(b"\\n", b"").replace(b"\\r", b"")
    # The start mostly settles it.
    starts = [skip for skip in range(4) if _decodes_to_text(word[:_EXCERPT_REACH], skip)]
    return any(_decodes_to_text(word, skip) for skip in starts)


def _decodes_to_text(word: bytes, skip: int) -> bool:
    digits = word.translate(_BASE64_RADIX.table, _BASE64_RADIX.ignored)[skip:]
    data = _BASE64_RADIX.decode(digits[: len(digits) // 4 * 4])
    try:
        # Either end may cut a character.
        codecs.utf_8_decode(data[:3].lstrip(bytes(range(0x80, 0xC0))) + data[3:], None, False)
    except UnicodeDecodeError:
        return False
    return len(data.translate(None, _CONTROLS)) == len(data)


def _digit_classes(byte_classes: Sequence[bytes], skipped: int) -> Iterator[bytes]:
    """The digits that can spell a byte of each class, after `skipped` bytes of their group."""
    for first_bit in range(8 * skipped // 6 * 6, 8 * (skipped + len(byte_classes)), 6):
        values: Sequence[int] = range(64)
        for place, members in enumerate(byte_classes, skipped):
            start, end = max(first_bit, 8 * place), min(first_bit + 6, 8 * place + 8)
            if start < end:
                mask = (1 << end - start) - 1
                allowed = {byte >> 8 * place + 8 - end & mask for byte in members}
                values = [each for each in values if each >> first_bit + 6 - end & mask in allowed]
        yield bytes(_BASE64[value] for value in values)


def _signs(way: Clue) -> list[bytes]:
    """Expressions that match base64 wherever this way could lead to text or a magic number."""
    # Convincing text fills at least this many groups, wherever it starts.
    signs = [list(_digit_classes([TEXT] * 3, 0)) * ((_CONVINCING_TEXT - 2) // 3)]
    for magic in MAGIC_BYTES:
        signs += [list(_digit_classes([bytes([byte]) for byte in magic], n)) for n in range(3)]
    rotated = [[digits.translate(ROT13) for digits in sign] for sign in signs]
    if way is not Clue.BASE64:
        signs = rotated if way is Clue.ROT13 else [sign[::-1] for sign in signs + rotated]
    return [b"".join(b"[%s]" % digits for digits in sign) for sign in signs]


_SIGNS = {
    way: shared(Sparse(partial(_signs, way), compile_after=512 * KIB))
    for way in (Clue.BASE64, Clue.ROT13, Clue.REVERSED)
}
