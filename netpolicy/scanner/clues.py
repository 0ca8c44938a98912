"""Finds the clues that part of a text is encoded: escapes, long words and spaced letters.

Every byte of text passes through here, so Python looks only at what a library has picked out.
"""

import binascii
import re
import string
from collections import defaultdict
from enum import IntEnum, auto

from tightbox.netpolicy.scanner import bounds
from tightbox.netpolicy.scanner.bounds import KIB, Budget, Window
from tightbox.netpolicy.scanner.needles import (
    LETTERS_AND_DIGITS,
    TEXT,
    Expressions,
    Literals,
    Sparse,
    shared,
)

# Shorter words are mostly names. The spellings in `needles` cover them one layer deep.
_SHORTEST_WORD = 20
# A piece with one character escaped.
_SHORTEST_TEXT = 14
_BLOCK = KIB
# One backslash escape mostly means JSON, which has more of them further on.
_BACKSLASH_BLOCK = 4 * KIB
_MAX_ESCAPE_CLUE = 12
# The longest piece, with three separators after each character.
_PIECE_REACH = 96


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
    # A line of JSON text that ends in n or r. Read backwards it is an escape too.
    REVERSED_BREAK = auto()


type Span = tuple[int, int]
type Clues = defaultdict[Clue, list[Span]]


def _classes(members: dict[str, bytes], other: str = ".") -> bytes:
    """A table that turns each byte into the name of the first class it is in."""
    table = bytearray(other.encode() * 256)
    for name, among in reversed(members.items()):
        for byte in among:
            table[byte] = ord(name)
    return bytes(table)


_WORD = LETTERS_AND_DIGITS + b"+/_-%\\\r\n"
_DASHES = b"-_\r\n"
SEPARATORS = {Clue.SPACED: TEXT.translate(None, _WORD), Clue.DASHED: _DASHES}
_UPPER, _LOWER = string.ascii_uppercase.encode(), string.ascii_lowercase.encode()
_HEX, _ROT13_HEX = string.hexdigits.encode(), b"0123456789nopqrsNOPQRS"

_TEXT_MASK = _classes({"t": TEXT})
_KINDS = _classes({"u": _UPPER, "l": _LOWER, "d": _DASHES, "n": b"234567", "x": b"0189+/"})
_ALPHANUMERIC_MASK = _classes({"w": LETTERS_AND_DIGITS})
_HEX_MASK = _classes({"w": _HEX})
_ROT13_HEX_MASK = _classes({"w": _ROT13_HEX})
_LONG_WORD = b"w" * _SHORTEST_WORD
WORD = re.compile(b"[%s]+" % re.escape(_WORD))

# The shape of a text has a digit for each byte: 1 in a word, 2 for a separator, and else 0.
_SHAPE = _classes({"1": _WORD, "2": TEXT}, other="0")
_PAIRS = bytes.maketrans(b"\x00\x01\x02\x10\x11\x12\x20\x21\x22", b"012345678")


def _pack(shape: bytes) -> bytes:
    """Four digits to a byte. Searches are slow among so few digits, and fast among these bytes."""
    return binascii.a2b_hex(binascii.a2b_hex(shape).translate(_PAIRS))


_QUADS = [b"%d%d%d%d" % (n // 27, n // 9 % 3, n // 3 % 3, n % 3) for n in range(81)]
_WORD_AT_START = {_pack(quad)[0]: 4 - len(quad.lstrip(b"1")) for quad in _QUADS}
_WORD_AT_END = {_pack(quad)[0]: 4 - len(quad.rstrip(b"1")) for quad in _QUADS}
# Wherever a long word starts, it fills four packed bytes.
_PACKED_WORD = re.compile(re.escape(_pack(b"1111")) * 5 + b"*")
# UTF-16, spaced letters and hex dumps: what ten of each unit are sure to fill.
_PACKED_SPACED = shared(
    Literals(
        sorted(
            {
                _pack((unit * 10)[skip : skip + (len(unit) * 10 - skip) // 4 * 4])
                for unit in (b"12", b"122", b"1222", b"112", b"1122", b"1112")
                for skip in range(4)
            }
        ),
        compile_after=16 * KIB,
    )
)


def _in_a_word(escape: str) -> bytes:
    """An escape that hides part of a piece has the rest of the piece on one side of it."""
    rest = r"[\w%\\+/.*~-]{4}"
    return f"{rest}(?:{escape})|(?:{escape}){rest}".encode()


_BACKSLASHES = shared(
    Expressions(
        [_in_a_word(r"\\(?:[uU]00|x[0-9A-Fa-f]|/)|[\w+/]\\[nrt][\w\\+/]")], compile_after=64 * KIB
    )
)
_RARE = {
    Clue.PERCENT: _in_a_word(r"%[0-9A-Fa-f]{2}"),
    Clue.ROT13: _in_a_word(r"%[0-9N-Sn-s]{2}|\\[hH]00|\w\\[ae][\w\\]"),
    Clue.REVERSED: _in_a_word(r"[0-9A-FN-Sa-fn-s]{2}%|00[uUhH]\\|\w[nrt]\\[0-9A-Z_a-mo-z]"),
    Clue.REVERSED_BREAK: _in_a_word(r"\w[nr]\\n"),
}
_RARE_CLUES = list(_RARE)
_FIRST_RARE = shared(Expressions(list(_RARE.values()), compile_after=128 * KIB))
_EVERY_RARE = shared(Sparse(lambda: list(_RARE.values()), compile_after=64 * KIB))


def is_partly_text(data: bytes, shortest: int = _SHORTEST_TEXT) -> bool:
    enough = b"t" * shortest
    if len(data) > bounds.CONTEXT and enough in data[: bounds.MAX_CLUE].translate(_TEXT_MASK):
        return True
    return enough in data.translate(_TEXT_MASK)


def find_clues(window: Window, budget: Budget, *, in_words: bool) -> Clues:
    clues: Clues = defaultdict(list)
    base = window.unsearched
    text = window.data[base:]
    has_backslash = b"\\" in text
    if has_backslash:
        _add_first_in_each_block(
            clues, window, budget, _BACKSLASHES, [Clue.BACKSLASH], _BACKSLASH_BLOCK
        )
    if (has_backslash or b"%" in text) and not _add_sparse_escapes(clues, text, base, budget):
        _add_first_in_each_block(clues, window, budget, _FIRST_RARE, _RARE_CLUES, _BLOCK)
    # Noise often holds a short stretch of text, but hardly ever a word or spaced letters.
    if in_words and is_partly_text(text, _SHORTEST_WORD):
        _add_word_clues(clues, text, base, budget)
    return clues


def _add_first_in_each_block(
    clues: Clues, window: Window, budget: Budget, escapes: Expressions, kinds: list[Clue], size: int
) -> None:
    """Escapes come in crowds, so the first in each block stands for the rest."""
    for start in range(window.unsearched, len(window.data), size):
        block = window.data[start : start + size + _MAX_ESCAPE_CLUE]
        if b"%" in block or b"\\" in block:
            budget.spend(bounds.STEP_COST)
            for number, (end, *_) in escapes.ends(block).items():
                span = max(start + end - bounds.CONTEXT, 0), start + len(block) + bounds.CONTEXT
                clues[kinds[number]].append(span)


def _add_sparse_escapes(clues: Clues, text: bytes, base: int, budget: Budget) -> bool:
    """One search of a long text costs less than one for each block, unless its escapes crowd."""
    if len(text) <= _BLOCK or (found := _EVERY_RARE.ends(text, 8 + len(text) // 256)) is None:
        return False
    for number, ends in found.items():
        budget.spend(bounds.CLUE_COST * len(ends))
        clue = _RARE_CLUES[number]
        # Under a reversal and an escape, no word is decoded, so a line break hides only a piece.
        reach = _PIECE_REACH if clue is Clue.REVERSED_BREAK else bounds.CONTEXT + _MAX_ESCAPE_CLUE
        clues[clue] += around(ends, base, reach)
    return True


def _add_word_clues(clues: Clues, text: bytes, base: int, budget: Budget) -> None:
    # A byte of padding at each end ends every word.
    packed = _pack(b"".join((b"0000", text.translate(_SHAPE), b"0" * (4 + -len(text) % 4))))
    for ends in _PACKED_SPACED.ends(packed).values():
        budget.spend(bounds.CLUE_COST * len(ends))
        clues[Clue.SPACED] += around([4 * end - 4 for end in ends], base, bounds.MAX_CLUE + 4)

    # A log or a table says the same words over and over.
    known: dict[bytes, tuple[Clue, ...]] = {}
    words = 0
    for match in _PACKED_WORD.finditer(packed):
        first, last = match.span()
        start = 4 * first - 4 - _WORD_AT_END[packed[first - 1]]
        end = 4 * last - 4 + _WORD_AT_START[packed[last]]
        if end - start < _SHORTEST_WORD:
            continue
        words += 1
        if (found := known.get(word := text[start:end])) is None:
            found = known[word] = _word_clues(word)
        for clue in found:
            clues[clue].append((base + start, base + end))
    budget.spend(bounds.WORD_COST * len(known) + bounds.PIECE_COST * words)


def _word_clues(word: bytes) -> tuple[Clue, ...]:
    """What a long word may be. Most are names and paths, which must not be decoded for nothing."""
    found: tuple[Clue, ...] = ()
    kinds, length = word.translate(_KINDS), len(word)
    dashes = kinds.count(b"d")
    is_dashed = dashes * 5 >= length * 2 and length - dashes >= _SHORTEST_WORD // 2
    if is_dashed:
        found = (Clue.DASHED,)
    # Dropping dashes would spoil base64url, so with a digit to a line it is decoded as it stands.
    if (is_dashed and (word.count(b"\n") + word.count(b"\r")) * 4 > length) or (
        _holds_over(3, b"u", kinds) and (dashes < 2 or b"lu" in kinds or b"_" not in word)
    ):
        found += (Clue.BASE64,)
    if not _has_run(word, _ALPHANUMERIC_MASK):
        return found
    if _has_run(word, _HEX_MASK):
        found += (Clue.HEX,)
    elif _has_run(word, _ROT13_HEX_MASK):
        found += (Clue.ROT13,)
    # The margin is for neighbours on the lines above and below.
    if not _holds_over(6 + length // 50, b"x", kinds) and (b"n" in kinds or b"lu" not in kinds):
        found += (Clue.BASE32,)
    return found


def _has_run(word: bytes, mask: bytes) -> bool:
    """Whether a long word's worth of one class stands in a row, line breaks aside."""
    if len(word) > _BLOCK and _has_run(word[:_BLOCK], mask):
        return True
    return word.translate(mask, b"\r\n").find(_LONG_WORD) >= 0


def _holds_over(count: int, kind: bytes, kinds: bytes) -> bool:
    # Counting is slow, and the start of a long word mostly settles it.
    enough = 16 * count
    found = kinds.count(kind, 0, enough)
    return found > count or (len(kinds) > enough and found + kinds.count(kind, enough) > count)


def around(ends: list[int], base: int, reach: int) -> list[Span]:
    """The spans within `reach` of the sorted `ends`, which are counted from `base`."""
    spans, first, last = [], ends[0], ends[0]
    for end in ends:
        if end - last > reach:
            spans.append((first, last))
            first = end
        last = end
    spans.append((first, last))
    return [(max(base + first - reach, 0), base + last + reach) for first, last in spans]
