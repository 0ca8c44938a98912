"""Finds the clues that part of a text is encoded: escapes, long words and spaced letters.

Every byte of text passes through here, so Python looks only at what a library has picked out.
"""

import re
import string
from collections import defaultdict
from enum import IntEnum, auto
from functools import cache

from tightbox.netpolicy.scanner import arrays, bounds
from tightbox.netpolicy.scanner.bounds import KIB, Budget, Window
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS, TEXT, Expressions, Sparse, shared

# Shorter words are mostly names. The spellings in `needles` cover them one layer deep.
_SHORTEST_WORD = 20
# A piece with one character escaped.
_SHORTEST_TEXT = 14
_BLOCK = KIB
_MAX_ESCAPE_CLUE = 12
# The longest piece, with three separators after each character.
_PIECE_REACH = 96
# From the first of the spaced letters that make a clue, to well past their last.
_SPACED_REACH = 108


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
    # An escaped line break or tab, as all source code in JSON has. Only pieces are sought there.
    BREAK = auto()
    # The same in JSON within JSON.
    DOUBLED = auto()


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
# `in` is several times faster with a number than with bytes.
_DASH, _UNDERSCORE, _BACKSLASH = b"d_\\"
_UPPER, _LOWER = string.ascii_uppercase.encode(), string.ascii_lowercase.encode()
_HEX, _ROT13_HEX = string.hexdigits.encode(), b"0123456789nopqrsNOPQRS"

_KINDS = _classes({"u": _UPPER, "l": _LOWER, "d": _DASHES, "n": b"234567", "x": b"0189+/"})
WORD = re.compile(b"[%s]+" % re.escape(_WORD))

# The shape of a text has a digit for each byte: 1 in a word, 2 for a separator, and else 0.
_SHAPE = _classes({"1": _WORD, "2": TEXT}, other="0")
_LONG_WORD = re.compile(b"1" * _SHORTEST_WORD + b"+")
# UTF-16, spaced letters and hex dumps: so many words in a row end at one of these distances.
_UNITS, _STRIDES = 9, (2, 3, 4)
_SPACED = [
    re.compile(b"1(?=2(?:%s12){%d})" % (b"." * (stride - 2), _UNITS - 1)) for stride in _STRIDES
]
# A word of this length is more likely a line of encoded data than a name.
_LINE = 32


def _in_a_word(escape: str) -> bytes:
    """An escape that hides part of a piece has the rest of the piece on one side of it."""
    rest = r"[\w%\\+/.*~-]{4}"
    return f"{rest}(?:{escape})|(?:{escape}){rest}".encode()


# It starts with its backslash, which `re` finds quickly. The rest rules out a pair, and noise.
_BREAK = re.compile(rb"\\[nrt](?:(?<!\\..)|(?<=[^\\]\\\\..))(?:(?<=[ -~]{7})|[ -~]{5})")
_ESCAPES = {
    Clue.BACKSLASH: _in_a_word(
        r"\\(?:[uU]00|x[0-9A-Fa-f]|/)|\w\\\\[ae][\w\\]|\w[nrt]\\\\[0-9A-Z_a-mo-z]"
    ),
    Clue.PERCENT: _in_a_word(r"%[0-9A-Fa-f]{2}"),
    Clue.ROT13: _in_a_word(r"%[0-9N-Sn-s]{2}|\\[hH]00|\w\\[ae][\w\\]"),
    Clue.REVERSED: _in_a_word(r"[0-9A-FN-Sa-fn-s]{2}%|00[uUhH]\\|\w[nrt]\\[0-9A-Z_a-mo-z]"),
    # The second is no escape as it stands, so separators may surround it.
    Clue.REVERSED_BREAK: _in_a_word(r"\w[nr]\\n") + rb"|[ -~]{4}[nrt]\\[ !#-/:-@\[\]-`{-~]",
    Clue.DOUBLED: rb"[ -~]{3}[\w+/]\\\\[nrt]",
}
_ESCAPE_CLUES = list(_ESCAPES)
_FIRST_ESCAPES = shared(Expressions(list(_ESCAPES.values()), compile_after=64 * KIB))
_EVERY_ESCAPE = shared(Sparse(lambda: list(_ESCAPES.values()), compile_after=64 * KIB))


@cache
def _mask(members: bytes) -> bytes:
    return _classes({"w": members})


def _has_run(data: bytes, members: bytes, length: int) -> bool:
    if len(data) > bounds.CONTEXT:
        if _has_run(data[: bounds.MAX_CLUE], members, length):
            return True
        if arrays.suit(data):
            return arrays.has_run(data, members, length)
    return data.translate(_mask(members)).find(b"w" * length) >= 0


def is_partly_text(data: bytes, shortest: int = _SHORTEST_TEXT) -> bool:
    return _has_run(data, TEXT, shortest)


def find_clues(window: Window, budget: Budget, *, in_words: bool) -> Clues:
    clues: Clues = defaultdict(list)
    base = window.unsearched
    text = window.data[base:]
    has_backslash = b"\\" in text
    if (has_backslash or b"%" in text) and not _add_sparse_escapes(clues, text, base, budget):
        _add_first_in_each_block(clues, window, budget)
    # Noise often holds a short stretch of text, but hardly ever a word or spaced letters.
    if in_words and is_partly_text(text, _SHORTEST_WORD):
        _add_word_clues(clues, text, base, budget)
    if has_backslash and (first := _BREAK.search(text)):
        start = max(base + first.start() - bounds.CONTEXT, 0)
        clues[Clue.BREAK].append((start, len(window.data) + bounds.CONTEXT))
    return clues


def _add_first_in_each_block(clues: Clues, window: Window, budget: Budget) -> None:
    """Escapes come in crowds, so the first in each block stands for the rest."""
    for start in range(window.unsearched, len(window.data), _BLOCK):
        block = window.data[start : start + _BLOCK + _MAX_ESCAPE_CLUE]
        if b"%" in block or b"\\" in block:
            budget.spend(bounds.STEP_COST)
            for number, (end, *_) in _FIRST_ESCAPES.ends(block).items():
                span = max(start + end - bounds.CONTEXT, 0), start + len(block) + bounds.CONTEXT
                clues[_ESCAPE_CLUES[number]].append(span)


def _add_sparse_escapes(clues: Clues, text: bytes, base: int, budget: Budget) -> bool:
    """One search of a long text costs less than one for each block, unless its escapes crowd."""
    if len(text) <= _BLOCK or (found := _EVERY_ESCAPE.ends(text, 8 + len(text) // 64)) is None:
        return False
    for number, ends in found.items():
        budget.spend(bounds.CLUE_COST * len(ends))
        clue = _ESCAPE_CLUES[number]
        # Under two layers no word is decoded, so these hide only a piece.
        is_deep = clue in (Clue.REVERSED_BREAK, Clue.DOUBLED)
        reach = _PIECE_REACH if is_deep else bounds.CONTEXT + _MAX_ESCAPE_CLUE
        clues[clue] += around(ends, base, reach)
    return True


def _words_and_spaces(text: bytes) -> tuple[list[int], list[int]]:
    """The start and end of each long word, in one list, and where spaced letters start."""
    shape = text.translate(_SHAPE)
    if len(text) >= _SHORTEST_WORD and b"2" not in shape and b"0" not in shape:
        return [0, len(text)], []
    if arrays.suit(text, KIB // 2):
        return arrays.words_and_spaces(shape, _SHORTEST_WORD, _UNITS, _STRIDES)
    edges = [edge for word in _LONG_WORD.finditer(shape) for edge in word.span()]
    return edges, [match.start() for spaced in _SPACED for match in spaced.finditer(shape)]


def _add_word_clues(clues: Clues, text: bytes, base: int, budget: Budget) -> None:
    edges, spaced = _words_and_spaces(text)
    if spaced:
        budget.spend(bounds.CLUE_COST * len(spaced) // 4)
        clues[Clue.SPACED] += around(sorted(spaced), base, _SPACED_REACH)

    # A log or a table says the same words over and over.
    known: dict[bytes | int, tuple[Clue, ...]] = {}
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        word = text[start:end]
        # A long word is seldom repeated, and costly to hash.
        key = word if end - start < _BLOCK else start
        if (found := known.get(key)) is None:
            found = _word_clues(word)
            if _BACKSLASH in word and _may_be_wrapped(word):
                found += (Clue.BACKSLASH,)
            known[key] = found
        for clue in found:
            clues[clue].append((base + start, base + end))
        if found and found[-1] is Clue.BACKSLASH:
            # The last line has no break, and may be indented.
            reach = bounds.CONTEXT if len(word) >= _LINE else 2 * _LINE
            clues[Clue.BACKSLASH].append((max(base + start - reach, 0), base + end + reach))
    budget.spend(bounds.WORD_COST * len(known) + bounds.PIECE_COST * len(edges) // 2)


def _may_be_wrapped(word: bytes) -> bool:
    """Whether it may hold more encoded text that only undoing its breaks makes readable."""
    if len(word) > _BLOCK:
        return bool(_BREAK.search(word))
    # The second backslash of a pair starts no break.
    single = word.replace(b"\\\\", b"**")
    lines = single.replace(b"\\n", b"\n").replace(b"\\r", b"\r")
    parts = lines.split(b"\\t")
    if len(parts) == 1 and lines == single:
        return single != word and b"%" in word
    if len(parts) - parts.count(b"") >= _UNITS:
        return True
    # Breaks before a name spoil nothing.
    if len(word) < _LINE and word.endswith(b"".join(parts).lstrip()):
        return False
    if b"%" in word or single != word:
        return True
    return any(_word_clues(part) for part in parts if len(part) >= _SHORTEST_WORD)


def _word_clues(word: bytes) -> tuple[Clue, ...]:
    """What a long word may be. Most are names and paths, which must not be decoded for nothing."""
    found: tuple[Clue, ...] = ()
    kinds, length = word.translate(_KINDS), len(word)
    dashes = kinds.count(b"d") if _DASH in kinds else 0
    is_dashed = dashes * 5 >= length * 2 and length - dashes >= _SHORTEST_WORD // 2
    if is_dashed:
        found = (Clue.DASHED,)
    # Dropping dashes would spoil base64url, so with a digit to a line it is decoded as it stands.
    if (is_dashed and (word.count(b"\n") + word.count(b"\r")) * 4 > length) or (
        _holds_over(3, b"u", kinds) and (dashes < 2 or _UNDERSCORE not in word or b"lu" in kinds)
    ):
        found += (Clue.BASE64,)
    joined = word.replace(b"\n", b"").replace(b"\r", b"") if dashes else word
    if not _has_run(joined, LETTERS_AND_DIGITS, _SHORTEST_WORD):
        return found
    if _has_run(joined, _HEX, _SHORTEST_WORD):
        found += (Clue.HEX,)
    elif _has_run(joined, _ROT13_HEX, _SHORTEST_WORD):
        found += (Clue.ROT13,)
    # The margin is for neighbours on the lines above and below.
    if not _holds_over(6 + length // 50, b"x", kinds) and (b"n" in kinds or b"lu" not in kinds):
        found += (Clue.BASE32,)
    return found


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
