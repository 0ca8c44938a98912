"""Finds the parts of a text that may be encoded. Decoding is costly, so it starts at a clue."""

import re
import string
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum, auto

from tightbox.netpolicy.scanner.bounds import (
    CLUE_COST,
    CONTEXT,
    KIB,
    MAX_CLUE,
    STEP_COST,
    WORD_COST,
    Budget,
    Span,
    Window,
)
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS, Expressions, Literals

# Shorter words are mostly names. The spellings in `needles` cover them one layer deep.
SHORTEST_WORD = 20
# A piece with one character escaped.
_SHORTEST_TEXT = 14
_BLOCK = 1024
_MAX_ESCAPE_CLUE = 12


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


type Clues = defaultdict[Clue, list[Span]]


def _classes(**members: bytes) -> bytes:
    """A table that turns each byte into the name of the first class it is in, or else a dot."""
    return bytes(
        next((ord(name) for name, among in members.items() if byte in among), ord("."))
        for byte in range(256)
    )


TEXT = string.printable.encode() + b"\0"
WORD = LETTERS_AND_DIGITS + b"+/_-%\\\r\n"
DASHES = b"-_\r\n"
_UPPER, _LOWER = string.ascii_uppercase.encode(), string.ascii_lowercase.encode()

_TEXT_MASK = _classes(t=TEXT)
_WORD_MASK = _classes(w=WORD, s=TEXT)
_KINDS = _classes(u=_UPPER, l=_LOWER, d=DASHES, n=b"234567", x=b"0189+/")
_ALPHANUMERIC_MASK = _classes(w=LETTERS_AND_DIGITS)
_HEX_MASK = _classes(w=string.hexdigits.encode())
_ROT13_HEX_MASK = _classes(w=b"0123456789nopqrsNOPQRS")
_LONG_WORD = b"w" * SHORTEST_WORD
_WHOLE_WORD = re.compile(b"w+")

# UTF-16, spaced letters and hex dumps, as they look under the word mask.
_SPACED_PATTERNS = Literals(
    [unit * 10 for unit in (b"ws", b"wss", b"wsss", b"wws", b"wwss", b"wwws")],
    compile_after=16 * KIB,
)
_ESCAPES = (
    (Clue.PERCENT, r"%[0-9A-Fa-f]{2}"),
    (Clue.BACKSLASH, r"\\(?:[uU]00|x[0-9A-Fa-f]|/)|[\w+/]\\[nrt][\w\\+/]"),
    (Clue.ROT13, r"%[0-9N-Sn-s]{2}|\\[hH]00|\w\\[ae][\w\\]"),
    (Clue.REVERSED, r"[0-9A-FN-Sa-fn-s]{2}%|00[uUhH]\\|\w[nr]\\\w"),
)

# An escape that hides part of a piece has the rest of the piece on one side of it.
_REST = r"[\w%\\+/.*~-]{4}"
_ESCAPES_IN_WORDS = Expressions(
    [f"{_REST}(?:{escape})|(?:{escape}){_REST}".encode() for _, escape in _ESCAPES],
    compile_after=256 * KIB,
)


def is_partly_text(data: bytes, shortest: int = _SHORTEST_TEXT) -> bool:
    enough = b"t" * shortest
    if len(data) > CONTEXT and enough in data[:MAX_CLUE].translate(_TEXT_MASK):
        return True
    return enough in data.translate(_TEXT_MASK)


def escape_clues(window: Window, budget: Budget) -> Clues:
    clues: Clues = defaultdict(list)
    unsearched = window.data[window.unsearched :]
    # Long noise seldom holds an escape, and one search of it costs less than one for each block.
    is_noise = len(unsearched) > 4 * _BLOCK and not unsearched[:MAX_CLUE].isascii()
    if is_noise and not _ESCAPES_IN_WORDS.ends(unsearched):
        return clues
    # Escapes come in crowds, so the first in each block stands for the rest.
    for start in range(window.unsearched, len(window.data), _BLOCK):
        block = window.data[start : start + _BLOCK + _MAX_ESCAPE_CLUE]
        if b"%" in block or b"\\" in block:
            budget.spend(STEP_COST)
            for number, (end, *_) in _ESCAPES_IN_WORDS.ends(block).items():
                span = max(start + end - CONTEXT, 0), start + len(block) + CONTEXT
                clues[_ESCAPES[number][0]].append(span)
    return clues


def add_word_clues(clues: Clues, window: Window, budget: Budget) -> None:
    base = window.unsearched
    unsearched = window.data[base:]
    # Noise often holds a short stretch of text, but hardly ever a word or spaced letters.
    if not is_partly_text(unsearched, SHORTEST_WORD):
        return
    mask = unsearched.translate(_WORD_MASK)
    # Text with no separator has no spaced letters, and is the slowest to search for them.
    if b"s" in mask:
        for ends in _SPACED_PATTERNS.ends(mask).values():
            budget.spend(CLUE_COST * len(ends))
            clues[Clue.SPACED] += _around(ends, base, MAX_CLUE)

    words = end = 0
    while (start := mask.find(_LONG_WORD, end)) >= 0:
        end = word.end() if (word := _WHOLE_WORD.match(mask, start)) else len(mask)
        words += 1
        for clue in _word_clues(window.data[base + start : base + end]):
            clues[clue].append((base + start, base + end))
    budget.spend(WORD_COST * words)


def _word_clues(word: bytes) -> Iterator[Clue]:
    """What a long word may be. Most are names and paths, which must not be decoded for nothing."""
    kinds = word.translate(_KINDS)
    dashes = kinds.count(b"d")
    if dashes * 5 >= len(word) * 2 and len(word) - dashes >= SHORTEST_WORD // 2:
        yield Clue.DASHED
    if _holds_over(3, b"u", kinds) and (dashes < 2 or b"_" not in word or _mixes_case(kinds)):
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
