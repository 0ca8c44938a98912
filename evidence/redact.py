"""Keeps secrets out of the commands, output and paths that a summary records.

Secrets are located before anything is clipped, since half of one would not be recognised. Only what
may be kept is searched, with a margin, so the work does not grow with the text.
"""

import json
import re
import shlex
import string
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from urllib.parse import quote

from tightbox.netpolicy.scanner.scanner import REDACTED, Scanner
from tightbox.netpolicy.secret_patterns import Span, secret_spans

# Processor time. A text can be made to hold any number of pieces, or to be slow to scan.
_SECONDS_TO_LOCATE = 0.5
_COMPRESSED = frozenset(("gzip", "deflate", "brotli", "zstd", "zip"))
_WORD = (string.ascii_letters + string.digits + "_%+-").encode()
_REST_OF_WORD = re.compile(b"[%b]*" % re.escape(_WORD))

MAX_TEXT = 2000
_MAX_PATH = 4096
# Cutting out anything shorter would shred the text, and spell the secret by its gaps.
SHORTEST_SECRET = 4

# Room for the largest private key in use.
_MARGIN = 16 * 1024
_ELLIPSIS = "..."


class Redactor:
    """No result is longer than its limit. One that was clipped has `...` at that end."""

    def __init__(self, scanner: Scanner, secrets: Iterable[str] = ()) -> None:
        self._scanner = scanner
        self._literals: frozenset[str] = frozenset()
        self._margin = _MARGIN
        for secret in secrets:
            self.add(secret)

    def add(self, secret: str) -> None:
        secret = secret.strip()
        if len(secret) < SHORTEST_SECRET:
            return
        spellings = {
            secret,
            secret.replace("\n", "\r\n"),
            secret.replace("'", "'\"'\"'"),
            json.dumps(secret)[1:-1],
            quote(secret, safe="", errors="replace"),
        }
        self._margin = max(self._margin, *map(len, spellings))
        self._literals |= spellings

    def text(self, text: str, limit: int = MAX_TEXT) -> str:
        return _clip(self._start_of(text, limit), limit, len(text) > limit)

    def tail(self, text: str, limit: int = MAX_TEXT) -> str:
        window = text[-(limit + self._margin) :]
        kept = self._without_secrets(window, max(0, len(window) - limit), len(window))
        return _clip(kept[::-1], limit, len(text) > limit)[::-1]

    def command(self, argv: Sequence[str] | str, limit: int = MAX_TEXT) -> str:
        """A list of arguments is quoted as a shell would need it."""
        if isinstance(argv, str):
            return self.text(argv, limit)
        # Quotes come last, because they would disguise what is inside them.
        joined = "\0".join(_first_arguments(argv, limit + self._margin))
        arguments = self._start_of(joined, limit).split("\0") if argv else []
        return _clip(" ".join(map(_quoted, arguments)), limit, len(joined) > limit)

    def path(self, text: str) -> str:
        """Loses known secrets only: a name that just looks like one must still name its file."""
        kept = self._start_of(text, _MAX_PATH, by_shape=False)
        return _clip(kept, _MAX_PATH, len(text) > _MAX_PATH)

    def _start_of(self, text: str, limit: int, by_shape: bool = True) -> str:
        window = text[: limit + self._margin]
        return self._without_secrets(window, 0, min(limit, len(window)), by_shape)

    def _without_secrets(self, window: str, start: int, end: int, by_shape: bool = True) -> str:
        spans = [*planted_spans(self._scanner, window), *self._literal_spans(window)]
        if by_shape:
            spans += secret_spans(window)
        # What reaches the evidence is checked, not trusted to the search for its place.
        return self._scanner.redact(_cut_out(window, spans, start, end))

    def _literal_spans(self, text: str) -> Iterator[Span]:
        for literal in self._literals:
            start = text.find(literal)
            while start >= 0:
                yield start, start + len(literal)
                start = text.find(literal, start + 1)


def _cut_out(text: str, spans: list[Span], start: int, end: int) -> str:
    """`text[start:end]`, with one mark for each run of spans."""
    parts: list[str] = []
    for first, last in sorted(spans):
        if max(first, start) >= min(last, end):
            continue
        if first > start or not parts:
            parts += text[start:first], REDACTED
        start = last
    return "".join(parts) + text[start:end]


def _clip(text: str, limit: int, was_cut: bool) -> str:
    if not was_cut and len(text) <= limit:
        return text
    return (text[: max(0, limit - len(_ELLIPSIS))] + _ELLIPSIS)[:limit]


def _first_arguments(argv: Sequence[str], room: int) -> Iterator[str]:
    for argument in argv:
        if room <= 0:
            return
        yield argument[:room]
        room -= len(argument) + 1


def _quoted(argument: str) -> str:
    plain = argument.replace(REDACTED, "x")
    return argument if shlex.quote(plain) == plain else shlex.quote(argument)


def planted_spans(scanner: Scanner, text: str) -> list[Span]:
    """Where planted credentials lie in a text. What cannot be located counts as lying everywhere.

    The scanner says only whether data holds a piece of one, so it is asked about shorter stretches.
    """
    data = text.encode("latin-1", "replace")
    findings, unreadable = scanner.examine(data)
    # Compressed data has no place where a credential ends.
    if unreadable or any(_COMPRESSED.intersection(each.encoding.split("+")) for each in findings):
        return [(0, len(data))]
    if not findings:
        return []
    deadline = time.thread_time() + _SECONDS_TO_LOCATE

    def leaks(start: int, end: int) -> bool:
        if time.thread_time() > deadline:
            raise TimeoutError
        return any(scanner.examine(data[start:end]))

    spans: list[Span] = []
    position = 0
    try:
        while piece := _first_piece(leaks, position, len(data)):
            start, end = piece
            # The rest of a word goes too: it holds the prefix, and what is too short to be a piece.
            rest = _REST_OF_WORD.match(data, end)
            word_end = rest.end() if rest else end
            spans.append((len(data[:start].rstrip(_WORD)), word_end))
            # Overlapping the word finds a short remainder that was wrapped onto the next line.
            position = max(start + 1, word_end - (end - start))
    except TimeoutError:
        spans.append((position, len(data)))
    return spans


def _first_piece(leaks: Callable[[int, int], bool], position: int, size: int) -> Span | None:
    reach = _shortest(lambda length: leaks(position, position + length), size - position)
    if reach is None:
        return None
    end = position + reach
    return end - (_shortest(lambda length: leaks(end - length, end), reach) or reach), end


def _shortest(is_enough: Callable[[int], bool], longest: int) -> int | None:
    """Doubles before it halves, so that a near answer is cheap."""
    low, high = 1, min(16, longest)
    while not is_enough(high):
        if high == longest:
            return None
        low, high = high + 1, min(2 * high, longest)
    return bisect_left(range(high), True, low, key=is_enough)
