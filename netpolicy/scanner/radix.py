"""Decodes base64, base32 and hex without knowing where a group of characters starts."""

import binascii
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pybase64

from tightbox.netpolicy.scanner.bounds import Sink
from tightbox.netpolicy.scanner.clues import Clue
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS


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

BASE64 = Radix(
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
    BASE64,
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
