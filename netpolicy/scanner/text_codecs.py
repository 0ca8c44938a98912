"""Finds the parts of a text that look encoded, and decodes them into deeper layers of a search.

Decoding is costly, so it starts at a clue. Besides base64, base32 and hex, it undoes percent and
backslash escapes, rot13, separators and reversal.
"""

import binascii
import codecs
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

from tightbox.netpolicy.scanner import arrays, bounds
from tightbox.netpolicy.scanner.bounds import Budget, OpenLayer, OpenStream, Route, Sink, Window
from tightbox.netpolicy.scanner.clues import SEPARATORS, WORD, Clue, Clues, Span, find_clues
from tightbox.netpolicy.scanner.needles import ROT13
from tightbox.netpolicy.scanner.radix import BASE64, RADIXES, RadixDecoder
from tightbox.netpolicy.scanner.sample import sample

# Percent escapes are rewritten as quoted-printable, and backslash escapes as Python's. The standard
# library decodes both in C.
_PERCENT = re.compile(rb"%(?=[0-9A-Fa-f]{2})")
_UNFINISHED_PERCENT = re.compile(rb"%[0-9A-Fa-f]?\Z")
# A doubled backslash is matched whole, so that its second half starts no escape.
_UNLIKE_PYTHON = re.compile(
    rb'\\(?![nrtbf"])(?:([\\/]|[uU]00(?=[0-9A-Fa-f]{2})|(?:[uU][0-9A-Fa-f]{0,3}|x[0-9A-Fa-f]?)?\Z)'
    rb"|(?!x[0-9A-Fa-f]{2}))"
)
# The last is for a backslash that starts no escape.
_AS_PYTHON = {b"\\": rb"\\", b"/": b"/", b"u00": rb"\x", b"U00": rb"\x", None: rb"\\"}
_LONGEST_ESCAPE = 6

# The header of reversed compressed data arrives last, so this much is kept for it.
_MAX_REVERSED = 32 * bounds.KIB

_RADIXES = {radix.clue: radix for radix in RADIXES}
_REVERSALS = (Clue.REVERSED, Clue.REVERSED_BREAK)
_TRANSFORMS = (Clue.REVERSED, Clue.ROT13)


def _undo_percent(data: bytes) -> tuple[bytes, bytes]:
    """The decoded bytes, and an escape at the end that the next chunk may complete."""
    unfinished = b""
    if match := _UNFINISHED_PERCENT.search(data, len(data) - 2):
        data, unfinished = data[: match.start()], match[0]
    return binascii.a2b_qp(_PERCENT.sub(b"=", data.replace(b"=", b"=3D"))), unfinished


def _undo_backslashes(data: bytes) -> tuple[bytes, bytes]:
    parts, unfinished = _UNLIKE_PYTHON.split(data), b""
    if len(parts) > 1 and not parts[-1] and parts[-2] not in (b"\\", b"/", None):
        parts, unfinished = parts[:-2], b"\\" + parts[-2]
    parts[1::2] = map(_AS_PYTHON.__getitem__, parts[1::2])
    decoded: bytes = codecs.escape_decode(b"".join(parts))[0]
    return decoded, unfinished


def _halve_backslashes(data: bytes) -> tuple[bytes, bytes]:
    whole = len(data) - (len(data) - len(data.rstrip(b"\\"))) % 2
    return data[:whole].replace(b"\\\\", b"\\"), data[whole:]


def _undo_for_matching(data: bytes) -> tuple[bytes, bytes]:
    """Gets only the letters and digits right."""
    if arrays.suit(data):
        # Only the last few bytes may hold an unfinished escape.
        last = data.find(b"\\", -_LONGEST_ESCAPE)
        cut = len(data[:last].rstrip(b"\\")) if last >= 0 else len(data)
        if (blanked := arrays.blank_escapes(data[:cut])) is not None:
            rest, unfinished = _undo_backslashes(data[cut:])
            return blanked + rest, unfinished
    return _undo_backslashes(data)


@dataclass(slots=True)
class _Unescaper:
    undo: Callable[[bytes], tuple[bytes, bytes]]
    output: Sink
    budget: Budget
    unfinished: bytes = b""

    def feed(self, data: bytes) -> None:
        decoded, self.unfinished = self.undo(self.unfinished + data)
        shrinkage = max(len(data) - len(decoded), 0)
        self.budget.spend(bounds.ESCAPE_COST_PER_BYTE * shrinkage + len(data))
        self.output.feed(decoded)

    def close(self) -> None:
        self.output.feed(self.unfinished)
        self.output.close()


class _Reverser:
    """Reads text backwards. That cannot stream, so each chunk is read in a layer of its own."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route.through("reversed")
        self._open_layer = open_layer
        self._budget = budget
        self._last_excerpt = b""

    def feed_parts(self, parts: list[bytes], *, promising: bool) -> None:
        """The first part continues the last excerpt. Parts with no promise are only kept."""
        earlier = self._last_excerpt if parts[0] else b""
        parts = [earlier + parts[0], *parts[1:]] if parts[0] else parts[1:]
        self._last_excerpt = parts[-1][-_MAX_REVERSED:]
        if not promising:
            return
        text, old = b" ".join(parts), max(len(earlier) - bounds.CONTEXT, 0)
        if self._read(text[old:], whole=not earlier) and old:
            self._read(text, whole=False)

    def close(self) -> None:
        self._last_excerpt = b""

    def _read(self, text: bytes, *, whole: bool) -> bool:
        """Returns whether a compressed stream ran on past the end."""
        open_before = len(self._budget.open_streams)
        layer = self._open_layer(self._route._replace(aligned=whole))
        layer.feed(text[::-1])
        ran_on = len(self._budget.open_streams) > open_before
        layer.close()
        return ran_on


_REST_OF_A_WORD = re.compile(rb"[\w+/-]{64}")


class _Branch:
    """Gives a decoder each byte of a stream at most once, and in order, however spans overlap."""

    def __init__(self, decoder: Sink | _Reverser) -> None:
        self.decoder = decoder
        # The compressed streams that are open somewhere beneath it.
        self.streams: set[OpenStream] = set()
        self.were_the_first = False
        # After each of these many parts of the last call, the rest of a long word is left out.
        self.breaks: list[int] = []
        self._given = -1
        # A span may reach past its window, into chunks still to come.
        self._wanted = -1

    def took_last_byte_before(self, window: Window) -> bool:
        return self._given == window.offset + window.fresh

    def take(self, window: Window, spans: Iterable[Span]) -> list[bytes]:
        """The new parts of sorted spans. The first continues the last call's, and may be empty."""
        self.were_the_first = self._given < 0
        data, offset, _ = window
        given, wanted = self._given - offset, self._wanted - offset
        first, parts, self.breaks = max(given, 0), [], []
        for start, end in spans:
            if start > wanted:
                parts.append(data[first : max(wanted, 0)])
                if wanted >= 0 and _REST_OF_A_WORD.match(data, wanted):
                    self.breaks.append(len(parts))
                first = start
            if end > wanted:
                wanted = end
        parts.append(data[first : max(wanted, 0)])
        # Nearer the end, a span of the next window may yet join it.
        if 0 <= wanted < len(data) - bounds.CONTEXT and _REST_OF_A_WORD.match(data, wanted):
            self.breaks.append(len(parts))
        self._given, self._wanted = offset + min(wanted, len(data)), offset + wanted
        return parts


class TextDecoding:
    """Sends what looks encoded in one layer through the decoders."""

    def __init__(self, route: Route, open_layer: OpenLayer, budget: Budget) -> None:
        self._route = route
        self._open_layer = open_layer
        self._budget = budget
        self._branches: dict[Clue, _Branch] = {}
        self._pointless = _pointless_transforms(route)

    def examine(self, window: Window) -> None:
        in_words = self._route.depth < bounds.MAX_DEPTH - 1
        clues = find_clues(window, self._budget, in_words=in_words)
        if not clues and not self._branches:
            return
        if Clue.BREAK in clues and (json := self._branches.get(Clue.BACKSLASH)) and json.streams:
            # A compressed stream needs every byte.
            clues[Clue.BACKSLASH] += clues[Clue.BREAK]
        if Clue.ROT13 in clues:
            clues[Clue.REVERSED] += clues[Clue.ROT13]
        words = [span for clue in _RADIXES for span in clues.get(clue, ())]
        self._keep_promising_words(clues, window)
        may_be_reversed = Clue.REVERSED in clues
        if words:
            # What shows that a word is reversed may come only at its end.
            last = max(words)
            clues[Clue.REVERSED] += [last, *(word for word in words if word[0] <= window.fresh)]
        for clue in self._pointless:
            clues.pop(clue, None)
        self._follow_unfinished_words(clues, window)

        for clue in clues:
            if clue not in self._branches:
                self._branches[clue] = _Branch(self._decoder(clue))
        for clue, branch in self._branches.items():
            parts = branch.take(window, sorted(clues.get(clue, ())))
            if not any(parts) and not (branch.breaks and branch.streams):
                continue
            if isinstance(branch.decoder, _Reverser):
                promising = may_be_reversed or clue is Clue.REVERSED_BREAK
                branch.decoder.feed_parts(parts, promising=promising)
            else:
                self._feed(clue, branch, parts)

    def _feed(self, clue: Clue, branch: _Branch, parts: list[bytes]) -> None:
        assert not isinstance(branch.decoder, _Reverser)
        elsewhere = self._budget.open_streams - branch.streams
        # A space before the very first part would hide a stream that has no magic number.
        first = int(branch.were_the_first)
        gap: list[bytes] = []
        for end in () if clue in _RADIXES else branch.breaks:
            branch.decoder.feed(b" ".join(gap + parts[first:end]))
            first, gap = end, [b""]
            # An escape before an image leads into the image's start. That stream can never end.
            if self._budget.open_streams - elsewhere:
                branch.decoder.close()
                branch.decoder = cast(Sink, self._decoder(clue))
        if parts[first:]:
            branch.decoder.feed(b" ".join(gap + parts[first:]))
        branch.streams = self._budget.open_streams - elsewhere

    def close(self) -> None:
        for branch in self._branches.values():
            branch.decoder.close()

    def _keep_promising_words(self, clues: Clues, window: Window) -> None:
        for clue, radix in _RADIXES.items():
            if not (words := clues.pop(clue, None)):
                continue
            ways = [way for way in (clue, *_TRANSFORMS) if way not in self._pointless]
            # A sample cannot show a stream that began earlier, or one that has no magic number.
            promising = {way for way, branch in self._branches.items() if branch.streams}
            leads = self._route.aligned and window.offset + words[0][0] == 0
            texts = [window.data[start:end] for start, end in words]
            text = b"".join(dict.fromkeys(texts)) if len(texts) > 1 else texts[0]
            in_doubt = [way for way in ways if way not in promising]
            promise = sample(text, radix, in_doubt, self._budget)
            for way, excerpt in promise.excerpts.items():
                self._read_excerpt(way, excerpt)
            for way in ways:
                if way in promising or way in promise.ways:
                    clues[way] += words
                elif leads and way is clue:
                    clues[way].append(words[0])

    def _read_excerpt(self, way: Clue, digits: bytes) -> None:
        """It is cut out of its stream, so it is read in a layer of its own."""
        if way is Clue.ROT13:
            data = digits.translate(ROT13)
        else:
            data = digits[::-1] if way is Clue.REVERSED else BASE64.decode_every_alignment(digits)
        route = self._route.through(way.name.lower(), guessed=way is Clue.BASE64)
        layer = self._open_layer(route._replace(aligned=False))
        layer.feed(data)
        layer.close()

    def _follow_unfinished_words(self, clues: Clues, window: Window) -> None:
        """Any gap ruins a compressed stream, so its word is read on, whatever it looks like."""
        for clue in (*_RADIXES, Clue.ROT13):
            branch = self._branches.get(clue)
            is_cut = branch and branch.streams and branch.took_last_byte_before(window)
            if is_cut and (rest := WORD.match(window.data, window.fresh)):
                clues[clue].append(rest.span())

    def _open_for_pieces(self, route: Route) -> Sink:
        """Undoes backslash escapes into a layer that is matched, and not decoded further."""
        last = route.through("json")._replace(depth=bounds.MAX_DEPTH)
        return _Unescaper(_undo_for_matching, self._open_layer(last), self._budget)

    def _decoder(self, clue: Clue) -> Sink | _Reverser:
        def layer(name: str) -> Sink:
            return self._open_layer(self._route.through(name))

        match clue:
            case Clue.PERCENT:
                return _Unescaper(_undo_percent, layer("percent"), self._budget)
            case Clue.BACKSLASH:
                return _Unescaper(_undo_backslashes, layer("json"), self._budget)
            case Clue.BREAK:
                return self._open_for_pieces(self._route)
            case Clue.DOUBLED:
                inner = self._open_for_pieces(self._route.through("json"))
                return _Unescaper(_halve_backslashes, inner, self._budget)
            case Clue.SPACED | Clue.DASHED:
                return _Translator(None, SEPARATORS[clue], layer("separated"))
            case Clue.ROT13:
                return _Translator(ROT13, b"", layer("rot13"))
            case Clue.REVERSED:
                return _Reverser(self._route, self._open_layer, self._budget)
            case Clue.REVERSED_BREAK:
                return _Reverser(self._route, self._open_for_pieces, self._budget)
        radix = _RADIXES[clue]
        aligned = self._route.through(clue.name.lower(), guessed=True)
        routes = [aligned, *[aligned._replace(aligned=False)] * (radix.group - 1)]
        return RadixDecoder(radix, [self._open_layer(route) for route in routes])


def _pointless_transforms(route: Route) -> tuple[Clue, ...]:
    # The pieces' spellings stand in for an innermost reversal or rot13. The two also commute and
    # undo themselves, so one order is enough.
    if route.depth == bounds.MAX_DEPTH - 1:
        return (*_REVERSALS, Clue.ROT13, Clue.DOUBLED)
    if route.names[-1:] == ("rot13",):
        return (*_REVERSALS, Clue.ROT13)
    return _REVERSALS if route.names[-1:] == ("reversed",) else ()


class _Translator:
    def __init__(self, table: bytes | None, dropped: bytes, output: Sink) -> None:
        self._table = table
        self._dropped = dropped
        self._output = output

    def feed(self, data: bytes) -> None:
        self._output.feed(data.translate(self._table, self._dropped))

    def close(self) -> None:
        self._output.close()
