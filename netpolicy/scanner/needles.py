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
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.scanner import arrays
from tightbox.netpolicy.scanner.bounds import MIB

_COST_OF_A_CALL = 16
# Looking up each place in Python costs as much as numpy's calls on data of this length.
_WORTH_GRAMS = 384

# Twelve folded characters hold about 60 bits, so honest traffic does not match by chance.
PIECE_LENGTH = 12
MAX_PIECE = 20
SHORTEST_SECRET = 8
# With fewer characters gone, the rest of a minted secret still holds a piece.
_BEGINNING = 5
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
        self._stopped = hyperscan.ScanTerminated

    def ends(self, data: bytes) -> Ends:
        found: Ends = {}
        self._database.scan(data, _on_match, 0, found, self._scratch())
        return found

    def few_ends(self, data: bytes, most: int) -> Ends | None:
        """None as soon as a pattern has more matches than `most`."""
        found: Ends = {}

        def on_match(number: int, _start: int, end: int, _flags: int, _context: None) -> bool:
            (ends := found.setdefault(number, [])).append(end)
            return len(ends) > most

        try:
            self._database.scan(data, on_match, 0, None, self._scratch())
        except self._stopped:
            return None
        return found

    def _scratch(self) -> Any:
        try:
            return self._per_thread.scratch
        except AttributeError:
            self._per_thread.scratch = self._database.scratch.clone()
            return self._per_thread.scratch


class _Lazy(ABC):
    """Is compiled after `compile_after` bytes, which should cost about as much without it.

    Most programs and trials scan only a few short texts.
    """

    def __init__(self, compile_after: int) -> None:
        self._compile_after = compile_after
        self._compiled: PatternSet | None = None

    def compile(self) -> PatternSet:
        self._compiled = self._compiled or self._build()
        return self._compiled

    def _compile_if_due(self, data: bytes) -> PatternSet | None:
        self._compile_after -= len(data) + _COST_OF_A_CALL
        return self.compile() if self._compile_after < 0 else None

    @abstractmethod
    def _build(self) -> PatternSet: ...


_SHARED: list[_Lazy] = []


def shared[T: _Lazy](patterns: T) -> T:
    """Marks a set that is the same for every trial."""
    _SHARED.append(patterns)
    return patterns


def preload() -> None:
    """Load numpy and compile the shared sets imported so far, in a process that will fork."""
    arrays.load()
    for patterns in _SHARED:
        patterns.compile()


class Sparse(_Lazy):
    """A short cut through long data in which matches are rare. The caller has a slower way."""

    def __init__(self, expressions: Callable[[], Sequence[bytes]], compile_after: int) -> None:
        super().__init__(compile_after)
        self._expressions = expressions

    def ends(self, data: bytes, most: int) -> Ends | None:
        """Every match, or None if they crowd or the set is not yet worth compiling."""
        compiled = self._compiled or self._compile_if_due(data)
        return compiled.few_ends(data, most) if compiled else None

    def _build(self) -> PatternSet:
        return PatternSet(self._expressions())


class _Deferred(_Lazy):
    """Searches in Python until it is compiled."""

    _literal, _once = False, True

    def __init__(self, patterns: Sequence[bytes], compile_after: int) -> None:
        super().__init__(compile_after)
        self._patterns = patterns

    def ends(self, data: bytes) -> Ends:
        compiled = self._compiled or self._compile_if_due(data)
        return compiled.ends(data) if compiled else self._search(data)

    def _build(self) -> PatternSet:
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
        return self._search_at(data, range(len(data) - self._shortest + 1))

    def _search_at(self, data: bytes, starts: Iterable[int]) -> Ends:
        found: Ends = {}
        shortest, openings = self._shortest, self._openings
        for start in starts:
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


class ManyLiterals(Literals):
    """Each reports its first match. Compiling thousands is slow, so grams show where to look.

    They are compiled only once Python has looked in `compile_after` places.
    """

    def __init__(self, patterns: Sequence[bytes], compile_after: int) -> None:
        super().__init__(patterns, compile_after, once=True)

    def ends(self, data: bytes) -> Ends:
        if self._compiled:
            return self._compiled.ends(data)
        starts: Sequence[int] = range(len(data) - self._shortest + 1)
        if arrays.suit(data, _WORTH_GRAMS):
            stride = self._grams.stride
            near = self._grams.places(data)
            starts = [at for place in near for at in range(max(place - stride + 1, 0), place + 1)]
        self._compile_after -= len(starts)
        if self._compile_after < 0:
            return self.compile().ends(data)
        return self._search_at(data, starts)

    @cached_property
    def _grams(self) -> arrays.Grams:
        return arrays.Grams(b"".join(self._openings), self._shortest)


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
    return arrays.fold(data) if arrays.suit(data) else data.translate(_LOWER_CASE, _IGNORED)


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

    def begun_in(self, folded: bytes) -> list[str]:
        """The credentials that may have a piece which starts in this text and goes on after it."""
        if len(end := folded[-_BEGINNING:]) < _BEGINNING:
            return []
        return [name for name, texts in self._texts.items() if end in texts]

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        _, texts, sources = self._pieces
        by_name: dict[str, list[bytes]] = {}
        for text, (name, _, _) in zip(texts, sources, strict=True):
            by_name.setdefault(name, []).append(text)
        return {name: b" ".join(each) for name, each in by_name.items()}

    @cached_property
    def _pieces(self) -> tuple[Literals, list[bytes], list[tuple[str, str, float]]]:
        # There are thousands, so a `Piece` is made only for one that is found.
        texts: list[bytes] = []
        sources: list[tuple[str, str, float]] = []
        for name, secret in self._secrets:
            for spelling, spelt in _spellings(secret):
                texts += spelt
                sources += [(name, spelling, 1 / len(spelt))] * len(spelt)
        return ManyLiterals(texts, compile_after=MIB), texts, sources


def _spellings(secret: bytes) -> Iterator[tuple[str, list[bytes]]]:
    folded = fold(secret)
    plain = _windows(folded, PIECE_LENGTH, 1)
    # Twelve characters with one mark among them fold to eleven. Minting allows no more marks.
    marked = map(fold, _windows(secret, PIECE_LENGTH, 1))
    eleven = [text for text in marked if len(text) == PIECE_LENGTH - 1]
    covered = set(eleven)
    plain = eleven + [text for text in plain if covered.isdisjoint((text[1:], text[:-1]))]
    backwards = [text[::-1] for text in plain]
    yield PLAIN, plain
    yield "reversed", backwards
    yield "rot13", [text.translate(ROT13) for text in plain]
    yield "reversed+rot13", [text.translate(ROT13) for text in backwards]

    for name, encode, bits, alignments, length in _RADIX_SPELLINGS:
        sure_characters = (PIECE_LENGTH * 8 - bits + 1) // bits
        for offset in range(alignments):
            # The characters at either end share bits with the secret's neighbours: leave them out.
            first, last = -(-offset * 8 // bits), (offset + len(secret)) * 8 // bits
            spelt = fold(encode(bytes(offset) + secret)[first:last])
            step = sure_characters - length + 1
            yield name, _windows(spelt, length, step)
            if name == "base64":
                # Reversal is tried where it leads to more text than one piece has.
                yield "reversed+base64", _windows(spelt[::-1], length, step)


def _windows(text: bytes, length: int, step: int) -> list[bytes]:
    last = max(len(text) - length, 0)
    return [text[start : start + length] for start in (*range(0, last, step), last)]
