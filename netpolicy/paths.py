"""URL paths and their patterns.

The proxy forwards a target unchanged, and servers disagree on what it means. So a path has a set
of *readings*: whatever the rewrites below can make of it, in any order and any number of times.
A deny rule needs to match one reading. An allow rule must match them all.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, Self
from urllib.parse import unquote, unquote_to_bytes

type Reading = tuple[str, ...]
"""The decoded segments of a path. `/a/b/` is `("a", "b", "")`."""

FEW = 8
"""Up to so many patterns or rules are compared one by one, with no index."""
MAX_READINGS = 256
MAX_READING_BYTES = 64 * 1024

_UNAMBIGUOUS = re.compile(r"(?:/[\w~@:+=,-][\w~@:+=,.-]*+)*+/?", re.ASCII)
# Control characters, overlong UTF-8 and %uXXXX: decoders drop, stop at or invent characters here.
_UNREADABLE = re.compile(
    rb"[\x00-\x1f\x7f]|[\xc0\xc1][\x80-\xbf]|\xe0[\x80-\x9f]|\xf0[\x80-\x8f]|%[uU][0-9a-fA-F]{4}"
)


class BadPath(ValueError):
    """Not a usable path or pattern. The message is a clause that says why."""


def normalise_path(path: str) -> str:
    """The usual reading: decoded once, slashes merged, dot segments resolved."""
    usual = _resolve_dots(_merge_slashes(b"/" + unquote_to_bytes(_to_bytes(path))))
    return usual.decode(errors="surrogateescape")


def path_readings(target: str) -> frozenset[Reading]:
    """Every way in which a server may read the path of an origin-form target."""
    path = target.partition("?")[0]
    if not path.startswith("/"):
        raise BadPath("it does not start with a slash")
    if len(path) > MAX_READING_BYTES:
        raise BadPath("it is too long")
    if _UNAMBIGUOUS.fullmatch(path):
        return frozenset({tuple(path.split("/")[1:])})

    pending = [_to_bytes(path)]
    found = set(pending)
    size = 0
    while pending:
        spelling = pending.pop()
        if _UNREADABLE.search(spelling):
            raise BadPath("it holds a control character or a malformed escape")
        size += len(spelling)
        if size > MAX_READING_BYTES or len(found) > MAX_READINGS:
            raise BadPath("it can be read in too many ways")
        fresh = {rewrite(spelling) for rewrite in _REWRITES} - found
        found |= fresh
        pending += fresh
    return frozenset(map(_segments, found))


class RequestPath:
    """Works out a target's readings only if a rule asks about paths."""

    def __init__(self, target: str) -> None:
        self._path, _, self.query = target.partition("?")

    @cached_property
    def readings(self) -> frozenset[Reading] | None:
        """None if the path cannot be judged."""
        try:
            return path_readings(self._path)
        except BadPath:
            return None

    @cached_property
    def all_readings(self) -> set[Reading]:
        """Its readings, and each loosened."""
        return _with_loose(self.readings or ())

    @property
    def usual_reading(self) -> Reading:
        return tuple(normalise_path(self._path).split("/")[1:])


@dataclass(frozen=True, slots=True)
class PathPattern:
    """`*` is one segment or part of one, and `**` is any number of segments, even none."""

    text: str
    # A pattern with an encoded slash has two forms, because the paths it is meant for do.
    forms: tuple[Reading, ...]
    loose_forms: tuple[Reading, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.startswith("/"):
            raise BadPath("it does not start with a slash")
        if "?" in text or "#" in text:
            raise BadPath("a query or fragment is never matched")
        if "%2a" in text.lower():
            raise BadPath("a literal star cannot be matched")
        spelling = _to_bytes(text)
        forms = {_segments(spelling), _segments(re.sub(rb"%2[fF]", b"/", spelling))}
        if any("**" in segment and segment != "**" for form in forms for segment in form):
            raise BadPath("** must be a whole segment")
        pattern = cls(text, tuple(sorted(forms)), tuple(sorted(set(map(loosen, forms)))))
        if not covers_every_reading([pattern], path_readings(text.replace("*", "x"))):
            raise BadPath("servers disagree on dot segments, doubled slashes, ; and \\")
        return pattern

    @property
    def matches_everything(self) -> bool:
        return self.text == "/**"

    @property
    def all_forms(self) -> tuple[Reading, ...]:
        return self.forms if self.forms == self.loose_forms else self.forms + self.loose_forms

    def matches(self, reading: Reading) -> bool:
        return any(_match_segments(form, reading) for form in self.forms)

    def covers(self, other: Self) -> bool:
        """True only if this matches all that the other does, as an allow or as a deny pattern."""
        return all(
            any(_match_segments(form, theirs, _covers_segment) for form in own)
            for own, others in ((self.forms, other.forms), (self.loose_forms, other.loose_forms))
            for theirs in others
        )

    def __str__(self) -> str:
        return self.text


class PathTrie:
    """Numbers filed under patterns. Of a segment with stars, only its start and end are read."""

    __slots__ = ("_deep", "_is_deep", "_lengths", "_next", "_numbers")

    def __init__(self, *, is_deep: bool = False) -> None:
        self._next: dict[str | tuple[str, str], PathTrie] = {}
        self._lengths: tuple[tuple[int, int], ...] = ()
        self._deep: PathTrie | None = None
        self._is_deep = is_deep
        self._numbers: list[int] = []

    def add(self, forms: Iterable[Reading], number: int) -> None:
        """Numbers must come in rising order."""
        for form in forms:
            node = self
            for segment in form:
                node = node._child(segment)
            if node._numbers[-1:] != [number]:
                node._numbers.append(number)

    def find(self, readings: Iterable[Reading]) -> list[list[int]]:
        """The numbers of each pattern that may match one of the readings."""
        found: set[PathTrie] = set()
        for reading in readings:
            nodes = self._and_deep()
            for segment in reading:
                if not (nodes := {each for node in nodes for each in node._after(segment)}):
                    break
            found |= nodes
        return [node._numbers for node in found if node._numbers]

    def _child(self, segment: str) -> "PathTrie":
        if segment == "**":
            self._deep = self if self._is_deep else self._deep or PathTrie(is_deep=True)
            return self._deep
        key: str | tuple[str, str] = segment
        if "*" in segment:
            key = start, end = segment.partition("*")[0], segment.rpartition("*")[2]
            if (len(start), len(end)) not in self._lengths:
                self._lengths += ((len(start), len(end)),)
        return self._next.get(key) or self._next.setdefault(key, PathTrie())

    def _and_deep(self) -> set["PathTrie"]:
        return {self, self._deep or self}

    def _after(self, segment: str) -> set["PathTrie"]:
        ends = ((segment[:start], segment[len(segment) - end :]) for start, end in self._lengths)
        found = {self} if self._is_deep else set()
        keys: list[str | tuple[str, str]] = [segment, *ends]
        for key in keys:
            if node := self._next.get(key):
                found |= node._and_deep()
        return found


class ManyPaths(tuple[PathPattern, ...]):
    """The paths of a rule that has more than a few."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ManyPaths, (tuple(self),)

    @cached_property
    def matches_everything(self) -> bool:
        return any(each.matches_everything for each in self)

    @cached_property
    def trie(self) -> PathTrie:
        trie = PathTrie()
        for number, pattern in enumerate(self):
            trie.add(pattern.all_forms, number)
        return trie


def near(patterns: Sequence[PathPattern], readings: Iterable[Reading]) -> Sequence[PathPattern]:
    """The patterns, less some that match none of these readings, even loosely."""
    if not isinstance(patterns, ManyPaths):
        return patterns
    return [patterns[each] for found in patterns.trie.find(_with_loose(readings)) for each in found]


def covers_pattern(patterns: Sequence[PathPattern], other: PathPattern) -> bool:
    return any(each.covers(other) for each in near(patterns, other.forms))


def literal_start(form: Reading) -> Reading:
    """The segments before the first with a star."""
    return tuple(takewhile(lambda part: "*" not in part, form))


def _with_loose(readings: Iterable[Reading]) -> set[Reading]:
    return {each for reading in readings for each in (reading, loosen(reading))}


def covers_every_reading(patterns: Sequence[PathPattern], readings: Collection[Reading]) -> bool:
    """The test for allow rules and mocks."""
    forms = [form for pattern in near(patterns, readings) for form in pattern.forms]
    return all(any(_match_segments(form, reading) for form in forms) for reading in readings)


def covers_some_reading(patterns: Sequence[PathPattern], readings: Collection[Reading]) -> bool:
    """The test for deny rules, which also overlooks case and a trailing slash."""
    patterns = near(patterns, readings)
    return any(
        pattern.matches(reading)
        or any(_match_segments(form, loose) for form in pattern.loose_forms)
        for reading in readings
        for loose in [loosen(reading)]
        for pattern in patterns
    )


def _to_bytes(path: str) -> bytes:
    try:
        return path.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise BadPath("it is not valid text") from None


def _segments(path: bytes) -> Reading:
    text = path.decode(errors="surrogateescape")
    return tuple(unquote(segment, errors="surrogateescape") for segment in text.split("/")[1:])


def loosen(reading: Reading) -> Reading:
    """A reading as the most forgiving server takes it: no case, and no empty segments."""
    # File systems may also ignore how an accent is composed, and trailing dots and spaces.
    trimmed = (unicodedata.normalize("NFD", segment).rstrip(". ") for segment in reading)
    return tuple(segment.upper().casefold() for segment in trimmed if segment)


def _merge_slashes(path: bytes) -> bytes:
    return re.sub(rb"//+", b"/", path)


def _resolve_dots(path: bytes) -> bytes:
    segments = path.split(b"/")[1:] or [b""]
    kept: list[bytes] = []
    for segment in segments:
        if segment == b"..":
            del kept[-1:]
        elif segment != b".":
            kept.append(segment)
    if segments[-1] in (b".", b".."):
        kept.append(b"")
    return b"/" + b"/".join(kept)


_REWRITES: tuple[Callable[[bytes], bytes], ...] = (
    unquote_to_bytes,
    lambda path: re.sub(rb"%2[eE]", b".", path),  # Only dots are decoded.
    lambda path: b"%2f".join(map(unquote_to_bytes, re.split(rb"%2[fF]", path))),  # All but slashes.
    lambda path: path.replace(b"\\", b"/"),
    lambda path: re.sub(rb";[^/]*", b"", path),  # Each segment loses its parameters.
    lambda path: path.partition(b";")[0],
    lambda path: re.split(rb"[?#]", path, maxsplit=1)[0],  # A query or fragment is cut off.
    # A server that hands the target to a URL parser takes //x/y for the path /y on host x.
    lambda path: re.sub(rb"^//+[^/]*/?", b"/", path),
    lambda path: re.sub(rb"(?<=/\.\.) ++(?=/|$)", b"", path),  # Windows takes ".. " for "..".
    _merge_slashes,
    _resolve_dots,
)


def _match_segment(pattern: str, segment: str) -> bool:
    if "*" not in pattern or not segment:
        return pattern == segment
    first, *middle, last = pattern.split("*")
    start, end = len(first), len(segment) - len(last)
    if start > end or not segment.startswith(first) or not segment.endswith(last):
        return False
    for piece in middle:
        found = segment.find(piece, start, end)
        if found < 0:
            return False
        start = found + len(piece)
    return True


def _covers_segment(pattern: str, other: str) -> bool:
    # No pattern holds a literal star, so only a star matches one of the other's.
    return other != "**" and _match_segment(pattern, other)


def _match_segments(
    pattern: Reading, path: Reading, match: Callable[[str, str], bool] = _match_segment
) -> bool:
    # Only the latest ** is ever retried, so the work is at most len(pattern) * len(path).
    wanted = position = 0
    retry: tuple[int, int] | None = None
    while position < len(path):
        if wanted < len(pattern) and pattern[wanted] == "**":
            wanted += 1
            if wanted == len(pattern):
                return True
            retry = wanted, position
        elif wanted < len(pattern) and match(pattern[wanted], path[position]):
            wanted += 1
            position += 1
        elif retry:
            wanted, position = retry = retry[0], retry[1] + 1
        else:
            return False
    return all(segment == "**" for segment in pattern[wanted:])
