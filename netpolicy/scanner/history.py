"""Leaves out of a search the parts of a JSON body that an earlier body of the trial held too.

A body is cut into blocks at places that its content chooses, so an edit moves only the cuts near
it. A cut is *quiet* if it lies outside any encoded word, no compressed stream is open there, and
the *lead*, the text just before it, is long enough to hold the start of any piece that crosses it.
The blocks from one quiet cut to the next are a *segment*. These rules keep the result the same:

- A block is known by the SHA-256 of its segment's lead and of the segment up to the block's end.
  So a piece that crosses a cut belongs to the block in which it ends.
- Only a whole segment is left out, and only if each credential in it has been found already.
- The search does not decode a repeat of what it has read. So a block counts as holding every
  credential that was found before its end.
- Encoded words are decoded as one text, however far apart they are. So a word that ends in the
  start of a piece counts as holding its credential, and so does the next word.
- After a gap the search is given the lead again, before anything new.
- A block that is left out is charged to the budget as it was when it was searched.
"""

import re
import zlib
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple, Protocol
from weakref import WeakSet

from tightbox.netpolicy.scanner.bounds import (
    KIB,
    MAX_CLUE,
    MIB,
    Budget,
    Cost,
    OpenStream,
    Route,
    Sink,
    Unreadable,
)
from tightbox.netpolicy.scanner.compression import DECOMPRESSORS
from tightbox.netpolicy.scanner.memo import Memo
from tightbox.netpolicy.scanner.needles import TEXT, fold

# A body's opening is searched as it arrives, so a small body pays for none of this.
OPENING = 4 * KIB
SHORTEST_BLOCK, USUAL_BLOCK, LONGEST_BLOCK = 4 * KIB, 24 * KIB, 64 * KIB
# Three layers of escapes spread a piece over 2,600 bytes. Padding may call for a longer lead.
LEADS = (4 * KIB, 16 * KIB, 64 * KIB)
_LETTERS_IN_A_LEAD = 128
_ESCAPE = re.compile(rb"\\+(?:[uU]00..|x..|.)|%(?:25)*..", re.DOTALL)

# No encoded word holds one: the end of a JSON object, or else a space after a line or a word.
_ANCHORS = (b'"}', b"\\n ", b". ", b" ")
_MAX_ANCHORS, _MAX_TRIES = 512, 8
_LONG_WORD = re.compile(rb"[\w+/%\\-]{20}")
# Keeps the text before a gap from forming a piece with the text after it.
_GAP = b'"} the text that stood here is known to be clean {"'

_NEW_BEFORE_SLICES = 4
_MAX_BLOCKS = 16384
# Twice the largest model call. Past it, hashing would be work that no budget counts.
_MAX_BODY = 64 * MIB
# A segment that differs near its end is searched all at once, and is in memory until then.
_MAX_SEGMENT_WORK = 256 * MIB
MAX_WAITING = 16 * MIB
# All that a trial has put off may have to be searched in one step, when its connections are cut.
MAX_LAGGING = 16


class Matches(Protocol):
    """What a search has seen. The skipper clears all but `found` between blocks."""

    found: set[str]
    # The credentials with the start of a piece at an encoded word's end.
    begun: set[str]
    has_read_words: bool

    def match(self, route: Route, folded: bytes) -> None: ...


class _Block(NamedTuple):
    cost: Cost
    credentials: frozenset[str]
    has_words: bool
    # The length of the lead, if the cut after the block is quiet.
    lead: int | None
    # What the next block's digest starts from.
    following: bytes


class History:
    """The blocks that one trial has sent. It keeps none of their bytes."""

    def __init__(self) -> None:
        self.blocks = Memo[bytes, _Block](_MAX_BLOCKS)
        # The length of the block that last came after a digest, which saves looking for its end.
        self.lengths = Memo[bytes, int](_MAX_BLOCKS)
        self.lagging: WeakSet[Skipper] = WeakSet()

    def lead_length(self, recent: bytearray) -> int | None:
        """Padding is ignored, escaped or not, so a piece can reach across any amount of it."""
        for length in LEADS:
            for sample in (length // 8, length):
                if len(fold(_ESCAPE.sub(b"", recent[-sample:]))) >= _LETTERS_IN_A_LEAD:
                    return length
        return None


class Skipper:
    """Stands before a body's own layer, and gives it all but the segments that are known."""

    def __init__(
        self,
        history: History,
        new_layer: Callable[[], Sink],
        route: Route,
        matches: Matches,
        budget: Budget,
    ) -> None:
        self._history, self._new_layer, self._route = history, new_layer, route
        self._layer = new_layer()
        self._matches, self._budget = matches, budget
        self.taken = 0
        self._is_on = True
        # What is not yet cut into blocks, and how much of it the layer has had all the same.
        self._uncut = bytearray()
        self._ahead = 0
        self._recent = bytearray()
        # The current segment: its blocks are either all waiting, or all searched.
        self._lead, self._digest = bytearray(), b""
        self._waiting = bytearray()
        self._is_searching = False
        self._segment_work = 0
        # The bytes left out since the layer was last fed.
        self._skipped = 0
        self._cost = Cost()
        self._streams: set[OpenStream] = set()
        self._has_streamed = False
        self._new_in_a_row = 0
        # The credentials that the next encoded word may go on with.
        self._begun: frozenset[str] = frozenset()

    @property
    def unsearched(self) -> int:
        """How many of the last bytes taken are not yet known to be clean."""
        return len(self._waiting) + len(self._uncut) - self._ahead

    def feed(self, data: bytes) -> None:
        room = max(OPENING - self.taken, 0)
        self.taken += len(data)
        if self._is_on and room:
            self._recent += data[:room]
            self._is_on = _opens_like_json(self._recent)
        if not self._is_on:
            self._layer.feed(data)
            return
        self._uncut += data[room:]
        if room:
            self._guarded(lambda: self._open(data[:room]))
        if self.taken > _MAX_BODY:
            self.flush()
            self._is_on = False
            self._uncut.clear()
            self._ahead = 0
        elif self.unsearched and not self._may_lag():
            self.flush()
        elif len(self._uncut) >= LONGEST_BLOCK:
            self._guarded(self._take_blocks)

    def flush(self, *, is_last: bool = False) -> None:
        """Search all that was taken."""
        if self._is_on and (self._uncut or self._waiting):
            self._guarded(lambda: self._take_blocks(is_last=is_last, flush=True))
        self._history.lagging.discard(self)

    def close(self) -> None:
        self.flush(is_last=True)
        self._layer.close()

    def _may_lag(self) -> bool:
        lagging = self._history.lagging
        if len(lagging) < MAX_LAGGING:
            lagging.add(self)
        return self in lagging

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Unreadable:
            # Nothing more is decoded, but a credential in plain sight still deserves its alarm.
            self._is_on = False
            self._history.lagging.discard(self)
            self._matches.match(self._route, fold(bytes(self._recent[-OPENING:] + self._uncut)))
            raise

    def _open(self, data: bytes) -> None:
        self._search(data)
        if len(self._recent) == OPENING:
            self._clear_notes()
            # Some formats are tried only at the start, so it is unlike the same text elsewhere.
            self._digest = b"opening" + sha256(self._recent).digest()
            self._begin_segment(OPENING)

    def _take_blocks(self, *, is_last: bool = False, flush: bool = False) -> None:
        # The work that raw bytes allow goes with them to the call that searches them. No more is
        # allowed at once than a search without a history gets, since others wait meanwhile.
        is_raw, before = not self._route.names, len(self._uncut) - self._ahead
        allowed_for = min(before, LONGEST_BLOCK)
        if is_raw:
            self._budget.allow_work_for(allowed_for)
        while found := self._next_block(is_last=is_last):
            self._take_block(*found)
        if flush and self.unsearched:
            self._catch_up()
            self._search_up_to(len(self._uncut))
        if is_raw:
            searched = before - len(self._uncut) + self._ahead
            self._budget.reduce_work(allowed_for, min(searched, allowed_for))

    def _next_block(self, *, is_last: bool) -> tuple[bytes, bytes] | None:
        """The block and its digest, unless it takes more data to tell where it ends."""
        history = self._history
        if (length := history.lengths.get(self._digest)) and length <= len(self._uncut):
            block, digest = self._first(length)
            if history.blocks.get(digest):
                return block, digest
        if not (length := _block_length(self._uncut, is_last=is_last)):
            return None
        history.lengths.put(self._digest, length)
        return self._first(length)

    def _first(self, length: int) -> tuple[bytes, bytes]:
        block = bytes(memoryview(self._uncut)[:length])
        digest = sha256(self._digest)
        digest.update(block)
        return block, digest.digest()

    def _take_block(self, block: bytes, digest: bytes) -> None:
        known = self._history.blocks.get(digest)
        self._new_in_a_row = 0 if known else self._new_in_a_row + 1
        if known and not (self._is_searching or self._ahead) and self._may_wait(known, len(block)):
            self._budget.charge(known.cost)
            self._recent += block
            if known.lead is None:
                self._waiting += block
            else:
                self._skipped += len(block)
            self._segment_work += known.cost.work
        else:
            known = self._learn(block, digest)
        del self._uncut[: len(block)]
        self._digest = known.following
        if known.lead is not None:
            self._begin_segment(known.lead)
        if len(self._recent) > 4 * LEADS[-1]:
            del self._recent[: -LEADS[-1]]

    def _may_wait(self, known: _Block, length: int) -> bool:
        awaited = known.credentials | self._begun if known.has_words else known.credentials
        if not awaited <= self._matches.found:
            return False
        if known.lead is not None:
            return True
        waiting = [each for each in {self, *self._history.lagging} if each._waiting]
        return (
            length + sum(len(each._waiting) for each in waiting) <= MAX_WAITING
            and known.cost.work + sum(each._segment_work for each in waiting) <= _MAX_SEGMENT_WORK
        )

    def _learn(self, block: bytes, digest: bytes) -> _Block:
        """Search a block and remember it."""
        self._catch_up()
        matches = self._matches
        if self._ahead < len(block):
            # Large slices are searched faster, but do not tell in which block anything was seen.
            has_seen = self._has_streamed or matches.found or matches.has_read_words
            is_slice = self._new_in_a_row > _NEW_BEFORE_SLICES and len(block) <= USUAL_BLOCK
            end = min(len(self._uncut), self._ahead + LONGEST_BLOCK)
            self._search_up_to(end if is_slice and not has_seen else len(block))
        self._recent += block
        self._ahead -= len(block)
        may_be_in_a_stream = self._has_streamed if self._ahead else self._is_in_a_stream()
        is_quiet = _is_between_words(block, len(block)) and not may_be_in_a_stream
        lead = self._history.lead_length(self._recent) if is_quiet else None
        following = digest if lead is None else sha256(self._recent[-lead:]).digest()
        credentials = frozenset(matches.found | matches.begun)
        learnt = _Block(self._cost, credentials, matches.has_read_words, lead, following)
        self._segment_work += self._cost.work
        self._cost = Cost()
        if self._segment_work <= _MAX_SEGMENT_WORK:
            self._history.blocks.put(digest, learnt)
        # What was seen further on may belong to the next block.
        if not self._ahead:
            self._clear_notes()
        return learnt

    def _clear_notes(self) -> None:
        matches = self._matches
        if matches.has_read_words:
            self._begun = frozenset(matches.begun)
        matches.begun, matches.has_read_words, self._cost = set(), False, Cost()
        self._has_streamed = self._is_in_a_stream()

    def _begin_segment(self, lead: int) -> None:
        self._skipped += len(self._waiting)
        self._waiting.clear()
        self._lead = self._recent[-lead:]
        self._is_searching, self._segment_work = False, 0

    def _catch_up(self) -> None:
        """Bring the layer to the end of the waiting blocks, which have been paid for."""
        self._is_searching = True
        if not (self._skipped or self._waiting):
            return
        lead = bytes(self._lead)
        has_gap = self._skipped > len(lead)
        missed = _GAP + lead if has_gap else lead[len(lead) - self._skipped :]
        missed += self._waiting
        self._skipped = 0
        self._waiting.clear()
        with self._budget.prepaid(2 * _MAX_SEGMENT_WORK):
            if has_gap and self._is_in_a_stream():
                # It began in the body's opening, and ended in what was left out.
                self._layer.close()
                self._layer = self._new_layer()
            for start in range(0, len(missed), LONGEST_BLOCK):
                self._feed_layer(missed[start : start + LONGEST_BLOCK])
        self._clear_notes()

    def _search_up_to(self, end: int) -> None:
        self._search(bytes(memoryview(self._uncut)[self._ahead : end]))
        self._ahead = end

    def _search(self, data: bytes) -> None:
        before, feeds = self._budget.used(), self._budget.stream_feeds
        self._feed_layer(data)
        self._has_streamed |= self._budget.stream_feeds != feeds
        self._cost = self._cost.plus(self._budget.used(), minus=before)

    def _feed_layer(self, data: bytes) -> None:
        elsewhere = self._budget.open_streams - self._streams
        self._layer.feed(data)
        self._streams = self._budget.open_streams - elsewhere

    def _is_in_a_stream(self) -> bool:
        # Brotli has no magic number, so here it is tried on one word, and noise can keep it open.
        return any(type(stream) is not DECOMPRESSORS["brotli"] for stream in self._streams)


def _opens_like_json(opening: bytearray) -> bool:
    """Much brotli starts with a bracket too, and must be read whole. None starts with a brace."""
    is_text = not opening[:MAX_CLUE].translate(None, TEXT)
    return opening.startswith(b"{") or (is_text and opening.lstrip()[:1] in b"{[")


def _is_between_words(data: bytes | bytearray, cut: int) -> bool:
    """A space after a long word may only wrap it, and reversed text is read back from its end."""
    before = data[cut - 512 : cut]
    if before.endswith(b" "):
        return not _LONG_WORD.search(before.rstrip()[-MAX_CLUE:])
    return before.endswith(_ANCHORS)


def _block_length(data: bytearray, *, is_last: bool) -> int | None:
    """Two searches that start near each other mostly choose the same cut, and then stay in step."""
    if len(data) < USUAL_BLOCK and not is_last:
        return None
    window = bytes(data[SHORTEST_BLOCK:USUAL_BLOCK])
    for anchor in _ANCHORS:
        if parts := window.split(anchor, _MAX_ANCHORS)[:-1]:
            # Short parts are mostly the same few keys.
            ends = [part[-256:] for part in parts if len(part) >= 48] or parts
            for end in sorted(ends, key=zlib.crc32, reverse=True)[:_MAX_TRIES]:
                length = SHORTEST_BLOCK + window.find(end + anchor) + len(end + anchor)
                if _is_between_words(data, length):
                    return length
    if (place := data.find(_ANCHORS[0], USUAL_BLOCK - 1, LONGEST_BLOCK)) >= 0:
        return place + len(_ANCHORS[0])
    return LONGEST_BLOCK if len(data) >= LONGEST_BLOCK else None
