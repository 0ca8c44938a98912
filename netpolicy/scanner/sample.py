"""Decodes words on trial, as they stand, after rot13 and reversed, to see which are worth layers.

A way of decoding *promises* if it gives text or the start of a compressed stream. Most words give
only noise.
"""

import string
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tightbox.netpolicy.scanner import arrays, bounds
from tightbox.netpolicy.scanner.bounds import KIB, Budget
from tightbox.netpolicy.scanner.clues import Clue, around, is_partly_text
from tightbox.netpolicy.scanner.compression import (
    MAGIC_BYTES,
    fails_at_once,
    fails_soon,
    magic_starts,
)
from tightbox.netpolicy.scanner.needles import ROT13, TEXT, Sparse, shared
from tightbox.netpolicy.scanner.radix import BASE64, Radix

# Noise rarely holds this much text in a row, and no minted secret is shorter.
_CONVINCING_TEXT = 16
_LONG_SAMPLE = 2 * KIB
# In digits of base64 on either side of a sign: all that a trial looks at, and more than a stream
# that began there by chance lasts.
_SIGN_REACH, _EXCERPT_REACH = 40, 256
_DIGITS = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode()
# The bits of `_text_flags` that stand for the third digit of a group.
_PLAIN, _ROTATED = 1 << 2, 1 << 5


class Promise(NamedTuple):
    # A way is named by the radix's own clue, or by that of rot13 or reversal.
    ways: list[Clue]
    # Long noise promises in a few places by chance. Only those parts of it are worth reading.
    excerpts: dict[Clue, bytes]


def sample(words: bytes, radix: Radix, ways: Collection[Clue], budget: Budget) -> Promise:
    budget.spend(bounds.SAMPLE_COST_PER_BYTE * len(words))
    if len(words) < _LONG_SAMPLE:
        # Short words seldom promise anything, and one trial of all ways together shows that.
        together = b"".join([_transform(way, words) for way in ways])
        if not together or not _promises(radix, radix.clue, together, budget):
            return Promise([], {})
    elif radix is BASE64 and ways:
        return _sample_long_base64(words.translate(radix.table, radix.ignored), ways, budget)
    return Promise([way for way in ways if _promises(radix, way, words, budget)], {})


def _transform(way: Clue, text: bytes) -> bytes:
    if way is Clue.REVERSED:
        # It may have rot13 beneath it.
        return (text + text.translate(ROT13))[::-1]
    return text.translate(ROT13) if way is Clue.ROT13 else text


def _promises(radix: Radix, way: Clue, text: bytes, budget: Budget) -> bool:
    data = radix.decode_every_alignment(_transform(way, text))
    return is_partly_text(data, _CONVINCING_TEXT) or bool(magic_starts(data, 0, budget))


def _sample_long_base64(digits: bytes, ways: Collection[Clue], budget: Budget) -> Promise:
    """Decodes only around *signs*: digits that could spell text or a magic number.

    Decoding it all in every way and at every alignment would make twelve times as much to search.
    """

    def promises(way: Clue, text: bytes) -> bool:
        return _promises(BASE64, way, text, budget)

    promise = Promise([], {})
    for way in ways:
        # Base64 of text shows that at once, and then often reads as text in reverse too.
        opening = _LONG_SAMPLE if promise.ways else _EXCERPT_REACH
        if (way is Clue.BASE64 or promise.ways) and promises(way, digits[:opening]):
            promise.ways.append(way)
    in_doubt = [way for way in ways if way not in promise.ways]
    text = _text_signs(digits, in_doubt) if in_doubt else None
    magic = None if text is None else _magic_starts(digits, budget)
    for way in in_doubt:
        if text is None or magic is None:
            if promises(way, digits[:_LONG_SAMPLE]) or promises(way, digits):
                promise.ways.append(way)
            continue
        near = around(sorted(signs), 0, _SIGN_REACH) if (signs := magic[way] + text) else []
        if not near or not promises(way, b"".join([digits[start:end] for start, end in near])):
            continue
        spans = [
            (start - _EXCERPT_REACH, end + _EXCERPT_REACH)
            for start, end in near
            if promises(way, digits[start:end])
        ]
        excerpt = b"".join([digits[start:end] for start, end in spans])
        is_cut = any(start < 0 or end > len(digits) for start, end in spans)
        if is_cut or 2 * len(excerpt) > len(digits) or _may_go_on(way, excerpt, budget):
            promise.ways.append(way)
        elif excerpt:
            promise.excerpts[way] = excerpt
    return promise


def _may_go_on(way: Clue, excerpt: bytes, budget: Budget) -> bool:
    data = BASE64.decode_every_alignment(_transform(way, excerpt))
    # A file with some text in it is read whole.
    if way is Clue.BASE64 and is_partly_text(data, _CONVINCING_TEXT):
        return True
    return not all(fails_soon(name, data, start) for start, name in magic_starts(data, 0, budget))


def _magic_starts(digits: bytes, budget: Budget) -> dict[Clue, list[int]] | None:
    """Where a compressed stream may start in each way, unless such places crowd."""
    if (found := _MAGIC_SIGNS.ends(digits, 16 + len(digits) // 256)) is None:
        return None
    starts: dict[Clue, list[int]] = {way: [] for way in _MAGIC_WAYS}
    for number, ends in found.items():
        budget.spend(bounds.WORD_COST * len(ends))
        spelling, turn = divmod(number, len(_MAGIC_WAYS))
        magic, skipped = MAGIC_BYTES[spelling // 3], spelling % 3
        way = _MAGIC_WAYS[turn]
        for end in ends:
            # Noise has zlib's two bytes every few thousand digits. A sign tells how to read them.
            if len(magic) == 2:
                if way is Clue.REVERSED:
                    text = digits[max(end - _SIGN_REACH, 0) : end][::-1]
                else:
                    start = end - (4 if skipped == 2 else 3)
                    text = digits[start : start + _SIGN_REACH]
                text = BASE64.zero * skipped + (text.translate(ROT13) if turn % 2 else text)
                if fails_at_once(BASE64.decode(text[: len(text) // 4 * 4]), skipped):
                    continue
            starts[way].append(end)
    return starts


def _text_signs(digits: bytes, ways: list[Clue]) -> list[int] | None:
    """Where four groups could be text in any of the ways, unless such places crowd.

    Convincing text fills four groups wherever it starts.
    """
    if not arrays.suit(digits, 0):
        return None
    wanted = _ROTATED if ways == [Clue.ROT13] else _PLAIN | _ROTATED
    flags = digits.translate(_text_flags())
    signs = arrays.text_groups(flags, wanted, backwards=Clue.REVERSED in ways)
    return signs if len(signs) < 16 + len(digits) // 256 else None


@cache
def _text_flags() -> bytes:
    """Bits 0 to 2 say where in a group of text a digit can stand, and 3 to 5 that after rot13."""
    places = list(_digit_classes([TEXT] * 3, 0))[:3]
    places += [digits.translate(ROT13) for digits in places]
    return bytes(
        sum((byte in digits) << bit for bit, digits in enumerate(places)) for byte in range(256)
    )


def _magic_signs() -> list[bytes]:
    """Each magic number at each alignment, in each of `_MAGIC_WAYS`."""
    signs = []
    for magic in MAGIC_BYTES:
        for skipped in range(3):
            plain = list(_digit_classes([bytes([byte]) for byte in magic], skipped))
            rotated = [digits.translate(ROT13) for digits in plain]
            signs += [plain, rotated, plain[::-1], rotated[::-1]]
    return [b"".join(b"[%s]" % digits for digits in sign) for sign in signs]


_MAGIC_WAYS = (Clue.BASE64, Clue.ROT13, Clue.REVERSED, Clue.REVERSED)
_MAGIC_SIGNS = shared(Sparse(_magic_signs, compile_after=512 * KIB))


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
        yield bytes(_DIGITS[value] for value in values)
