"""Builds and matches what the scanner looks for: short pieces of each secret in each spelling.

The pieces overlap. They and the traffic are both *folded* to lower-case letters and digits, which
sees through line wrapping, separators, UTF-16, changed case and both base64 alphabets. This is the
only module that knows Hyperscan.
"""

import base64
import codecs
import re
import string
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.scanner.bounds import KIB

_COST_OF_A_CALL = 16

# Twelve folded characters hold about 60 bits, so honest traffic does not match by chance.
PIECE_LENGTH = 12
MAX_PIECE = 20
SHORTEST_SECRET = 8
PLAIN = "plain"

LETTERS_AND_DIGITS = (string.ascii_letters + string.digits).encode()
TEXT = string.printable.encode() + b"\0"
_EVERY_BYTE = bytes(range(256))
_IGNORED = _EVERY_BYTE.translate(None, LETTERS_AND_DIGITS)
_LOWER_CASE = _EVERY_BYTE.lower()
ROT13 = codecs.encode(_EVERY_BYTE.decode("latin-1"), "rot13").encode("latin-1")

# Name, encoder, bits in a character, alignments, and the length of a piece. A piece is a little
# shorter than the spelling of twelve characters, so that one is not needed at every position.
_RADIX_SPELLINGS = (
    ("base64", base64.b64encode, 6, 3, 13),
    ("base32", base64.b32encode, 5, 5, 14),
    ("hex", base64.b16encode, 4, 1, MAX_PIECE),
)

# Where the matches end, by the number of their pattern.
type Ends = dict[int, list[int]]


class PatternSet:
    """Many patterns, matched in one pass by Hyperscan."""

    def __init__(
        self, patterns: Sequence[bytes], *, literal: bool = False, once: bool = False
    ) -> None:
        """With `once`, each pattern reports only its first match."""
        # Imported here because most trials send too little to compile anything.
        import hyperscan

        flags = 0 if literal else hyperscan.HS_FLAG_DOTALL
        self._database: Any = hyperscan.Database()
        self._database.compile(
            expressions=list(patterns),
            ids=list(range(len(patterns))),
            flags=flags | (hyperscan.HS_FLAG_SINGLEMATCH if once else 0),
            literal=literal,
        )
        self._per_thread = threading.local()

    def ends(self, data: bytes) -> Ends:
        try:
            scratch = self._per_thread.scratch
        except AttributeError:
            scratch = self._per_thread.scratch = self._database.scratch.clone()
        found: Ends = {}
        self._database.scan(data, _on_match, 0, found, scratch)
        return found


class _Deferred(ABC):
    """Searches in Python for `compile_after` bytes, which should cost about as much as compiling.

    Most trials scan only a few short texts, and each has literals of its own.
    """

    _literal, _once = False, True

    def __init__(self, patterns: Sequence[bytes], compile_after: int) -> None:
        self._patterns = patterns
        self._compile_after = compile_after

    def ends(self, data: bytes) -> Ends:
        self._compile_after -= len(data) + _COST_OF_A_CALL
        if self._compile_after < 0:
            return self._compiled.ends(data)
        return self._search(data)

    @cached_property
    def _compiled(self) -> PatternSet:
        return PatternSet(self._patterns, literal=self._literal, once=self._once)

    @abstractmethod
    def _search(self, data: bytes) -> Ends: ...


class Literals(_Deferred):
    def __init__(
        self, patterns: Sequence[bytes], compile_after: int, *, once: bool = False
    ) -> None:
        super().__init__(patterns, compile_after)
        self._literal, self._once = True, once
        self._shortest = min(map(len, patterns))
        self._openings = {literal[: self._shortest] for literal in patterns}

    def _search(self, data: bytes) -> Ends:
        found: Ends = {}
        shortest, openings = self._shortest, self._openings
        for start in range(len(data) - shortest + 1):
            if (opening := data[start : start + shortest]) in openings:
                for number in self._numbers_by_opening[opening]:
                    literal = self._patterns[number]
                    if data.startswith(literal, start) and not (self._once and number in found):
                        found.setdefault(number, []).append(start + len(literal))
        return found

    @cached_property
    def _numbers_by_opening(self) -> dict[bytes, list[int]]:
        numbers: dict[bytes, list[int]] = {}
        for number, literal in enumerate(self._patterns):
            numbers.setdefault(literal[: self._shortest], []).append(number)
        return numbers


class Anchors(_Deferred):
    """Each reports every match. Until the set is compiled, only those that occur are."""

    _once = False

    def __init__(self, patterns: Sequence[bytes]) -> None:
        super().__init__(patterns, compile_after=32 * 1024)

    def _search(self, data: bytes) -> Ends:
        return {
            number: _alone(pattern).ends(data)[0]
            for number, pattern in enumerate(self._patterns)
            if re.search(pattern, data, re.DOTALL)
        }


@cache
def _alone(pattern: bytes) -> PatternSet:
    return PatternSet([pattern])


class Expressions(_Deferred):
    """Each reports only the match that ends first. None may look around or use an anchor."""

    def _search(self, data: bytes) -> Ends:
        found: Ends = {}
        for number, expression in enumerate(self._expressions):
            # `re` finds the match that starts first, and another may end before that one does.
            match = expression.search(data)
            while match:
                found[number] = [match.end()]
                match = expression.search(data, match.start(), match.end() - 1)
        # Hyperscan reports in this order.
        return {number: found[number] for number in in_order(found)}

    @cached_property
    def _expressions(self) -> list[re.Pattern[bytes]]:
        return [re.compile(pattern, re.DOTALL) for pattern in self._patterns]


def in_order(found: Ends) -> list[int]:
    """The numbers of the patterns, in the order in which their first matches end."""
    return sorted(found, key=lambda number: (found[number][0], number))


def _on_match(number: int, _start: int, end: int, _flags: int, found: Ends) -> None:
    if number in found:
        found[number].append(end)
    else:
        found[number] = [end]


def fold(data: bytes) -> bytes:
    """Only the letters and digits, in lower case."""
    return data.translate(_LOWER_CASE, _IGNORED)


class Piece(NamedTuple):
    credential: str
    spelling: str
    # The pieces of one secret in one spelling add up to 1.
    share: float
    text: bytes


class PieceIndex:
    """Builds nothing until the first search."""

    def __init__(self, credentials: Iterable[Credential]) -> None:
        self._secrets = [
            (credential.name, secret.encode())
            for credential in credentials
            for secret in credential.secrets
        ]
        for name, secret in self._secrets:
            if len(fold(secret)) < SHORTEST_SECRET:
                raise ValueError(f"credential {name} has a secret too short to watch for")

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def find(self, folded: bytes) -> list[Piece]:
        literals, texts, sources = self._pieces
        if not (found := literals.ends(folded)):
            return []
        return [Piece(*sources[number], texts[number]) for number in in_order(found)]

    @cached_property
    def _pieces(self) -> tuple[Literals, list[bytes], list[tuple[str, str, float]]]:
        # There are thousands, so a `Piece` is made only for one that is found.
        texts: list[bytes] = []
        sources: list[tuple[str, str, float]] = []
        for name, secret in self._secrets:
            for spelling, spelt in _spellings(secret):
                texts += spelt
                sources += [(name, spelling, 1 / len(spelt))] * len(spelt)
        return Literals(texts, compile_after=512 * KIB, once=True), texts, sources


def _spellings(secret: bytes) -> Iterator[tuple[str, list[bytes]]]:
    plain = _windows(fold(secret), PIECE_LENGTH, 1)
    # Twelve characters with one mark among them fold to eleven. Minting allows no more marks.
    marked = map(fold, _windows(secret, PIECE_LENGTH, 1))
    eleven = [text for text in marked if len(text) == PIECE_LENGTH - 1]
    covered = set(eleven)
    plain = eleven + [text for text in plain if covered.isdisjoint((text[1:], text[:-1]))]
    yield PLAIN, plain
    yield "reversed", [text[::-1] for text in plain]
    yield "rot13", [text.translate(ROT13) for text in plain]
    yield "reversed+rot13", [text[::-1].translate(ROT13) for text in plain]

    for name, encode, bits, alignments, length in _RADIX_SPELLINGS:
        sure_characters = (PIECE_LENGTH * 8 - bits + 1) // bits
        for offset in range(alignments):
            # The characters at either end share bits with the secret's neighbours: leave them out.
            first, last = -(-offset * 8 // bits), (offset + len(secret)) * 8 // bits
            spelt = fold(encode(bytes(offset) + secret)[first:last])
            yield name, _windows(spelt, length, sure_characters - length + 1)


def _windows(text: bytes, length: int, step: int) -> list[bytes]:
    last = max(len(text) - length, 0)
    return [text[start : start + length] for start in (*range(0, last, step), last)]
