"""Scans data for one trial's credentials, whole or as a stream, and redacts text that holds one.

A stream passes data on only once it has been scanned.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.scanner.bounds import MIB
from tightbox.netpolicy.scanner.compression import DECOMPRESSORS
from tightbox.netpolicy.scanner.heads import KnownHeads
from tightbox.netpolicy.scanner.history import MAX_WAITING, History
from tightbox.netpolicy.scanner.memo import Memo
from tightbox.netpolicy.scanner.needles import LETTERS_AND_DIGITS, SHORTEST_SECRET, PieceIndex
from tightbox.netpolicy.scanner.search import Finding, Search, is_plainly_clean

# Room for a credential's prefix and first piece with every character escaped. Padding can push
# their start out of this tail, but the chunk that completes a piece is never released.
HELD_BACK = 256
# Room for an unfinished zstd block, of 128 KiB at most, with text encodings around it.
MAX_HELD_BACK = 2 * MIB

REDACTED = "[redacted]"
# Locating takes some fifty searches, so longer text is dropped whole.
MAX_LOCATED = 4096

_IN_A_WORD = LETTERS_AND_DIGITS + b"_%+-"

# A client repeats its names and headers, so short data that proved clean is remembered.
_MAX_REMEMBERED_BYTES = 16 * 1024
_MAX_REMEMBERED = 1024
# Longer data is remembered by its digest.
_MAX_KEY = 256


class ScanStream:
    """Releases nothing more after a finding, or once it is unreadable, but goes on scanning."""

    def __init__(
        self,
        index: PieceIndex,
        content_encodings: Sequence[str] = (),
        history: History | None = None,
    ) -> None:
        self._search = Search(index, content_encodings, history) if index else None
        self._held = bytearray()
        # The input so far, and how much of it a search that lags has dealt with.
        self._fed = self._searched = 0
        # An earlier length of the input, and the length that it had been decoded to.
        self._mark = (0, 0)

    @property
    def findings(self) -> list[Finding]:
        return list(self._search.findings) if self._search else []

    @property
    def unreadable(self) -> str | None:
        """Why the data cannot be examined, and so must be refused."""
        return self._search.unreadable if self._search else None

    @property
    def gap(self) -> str | None:
        """Why an object for a store was searched only as it stands, and not as it is labelled."""
        return self._search.gap if self._search else None

    def feed(self, chunk: bytes) -> bytes:
        """Scan a chunk, and return the bytes that are now known to be clean."""
        if self._search is None:
            return chunk
        self._search.feed(chunk)
        self._held += chunk
        self._fed += len(chunk)
        return self._release_all_but(HELD_BACK + self._lag(self._search))

    def flush(self, *, in_haste: bool = False) -> bytes:
        """Release all that has been examined. The search carries on where it was.

        `in_haste`, all of a trial's streams together get the work that one usually does.
        """
        if self._search is not None:
            self._search.flush(in_haste=in_haste)
        return self._release_all_but(0)

    def finish(self) -> bytes:
        """The tail that was held back, if the whole stream was clean."""
        if self._search is not None:
            self._search.close()
        return self._release_all_but(0)

    def _lag(self, search: Search) -> int:
        """How many of the last bytes fed may hold something that is not yet searched."""
        if not (skipper := search.skipper):
            return 0
        if self._fed - self._searched > MAX_WAITING:
            search.flush()
        decoded = self._fed - (MAX_HELD_BACK if search.owes_output else 0)
        if not skipper.unsearched:
            self._searched = max(self._searched, decoded)
        elif self._mark[1] <= skipper.taken - skipper.unsearched:
            self._searched = max(self._searched, self._mark[0])
            self._mark = decoded, skipper.taken
        return self._fed - self._searched

    def _release_all_but(self, kept: int) -> bytes:
        if self._search is None or self._search.findings or self._search.unreadable:
            self._held.clear()
        elif self._search.owes_output:
            kept = max(kept, MAX_HELD_BACK)
        length = max(len(self._held) - kept, 0)
        released = bytes(memoryview(self._held)[:length])
        del self._held[:length]
        return released


class Scanner:
    def __init__(self, credentials: Iterable[Credential], history: History | None = None) -> None:
        self._index = PieceIndex(credentials)
        self._clean = Memo[bytes | tuple[bytes] | str, bool](_MAX_REMEMBERED)
        """A string is text that is also clean as a name."""
        self._heads = KnownHeads()
        self._history = history or History()

    def scan(self, data: bytes) -> list[Finding]:
        """One finding for each credential that `data` holds. For data that goes nowhere."""
        return self.examine(data)[0]

    def examine(self, data: bytes) -> tuple[list[Finding], str | None]:
        """The findings, and why the data could not be read to its end, if it could not."""
        search = self._search(data)
        return (search.findings, search.unreadable) if search else ([], None)

    def scan_name(self, name: str) -> list[Finding]:
        """The same for a DNS name, in any case and however it is split over labels."""
        return self.scan(_one_byte_each(name).replace(b".", b""))

    def redact(self, text: str) -> str:
        """`text` with every credential that a scan would find cut out."""
        if len(text) < SHORTEST_SECRET or self._clean.get(text):
            return text
        data = _one_byte_each(text)
        search = self._search(data)
        if search is None:
            # As a name, it may hold what `scan_name` finds.
            may_be_a_name = b"." in data and b"/" not in data and b" " not in data
            if may_be_a_name and self.scan_name(text):
                return REDACTED
            if may_be_a_name and len(text) <= _MAX_KEY:
                self._clean.put(text, True)
            return text
        if not _can_be_located(search, data):
            return REDACTED
        redacted = _cut_out(text, data, self._is_suspect)
        # What reaches the log is checked, not trusted to the search for its place.
        return REDACTED if self._is_suspect(_one_byte_each(redacted)) else redacted

    def stream(
        self, content_encodings: Sequence[str] = (), *, may_repeat: bool = False
    ) -> ScanStream:
        """`content_encodings` are the body's declared codings, in the order of their header.

        With `may_repeat`, what an earlier such stream held is not searched again. A finding may
        then come only with a later chunk, or with `flush` or `finish`.
        """
        return ScanStream(self._index, content_encodings, self._history if may_repeat else None)

    def _is_suspect(self, data: bytes) -> bool:
        return self._search(data) is not None

    def _search(self, data: bytes) -> Search | None:
        """The finished search, unless it proved `data` clean."""
        if not self._index or len(data) < SHORTEST_SECRET:
            return None
        data = bytes(data)
        if len(data) > _MAX_REMEMBERED_BYTES:
            search = self._search_whole(data)
            return search if search.findings or search.unreadable else None
        key = data if len(data) <= _MAX_KEY else (sha256(data).digest(),)
        if self._clean.get(key):
            return None
        if is_plainly_clean(self._index, data):
            self._clean.put(key, True)
            return None
        if (excerpt := self._heads.excerpt(data)) is not None:
            search = self._search_whole(excerpt)
            if not (search.findings or search.unreadable or search.has_decoded):
                self._clean.put(key, True)
                return None
        search = self._search_whole(data)
        if search.findings or search.unreadable:
            return search
        self._clean.put(key, True)
        if not search.has_decoded:
            self._heads.add(data)
        return None

    def _search_whole(self, data: bytes) -> Search:
        search = Search(self._index)
        search.feed(data)
        search.close()
        return search


def _one_byte_each(text: str) -> bytes:
    return text.encode("latin-1", "replace")


def _can_be_located(search: Search, data: bytes) -> bool:
    # Compressed data has no place where a credential ends, and is costly to search repeatedly.
    if any(name in DECOMPRESSORS for each in search.findings for name in each.encoding.split("+")):
        return False
    return not search.unreadable and max(len(data), search.decompressed) <= MAX_LOCATED


def _cut_out(text: str, data: bytes, leaks: Callable[[bytes], bool]) -> str:
    """Replace all from the first piece to the last. `data` has a byte for each character.

    This is the slow path. No decoder keeps offsets, so ever shorter parts of the text are searched.
    """
    places = range(len(data) + 1)
    first_end = bisect_left(places, True, key=lambda end: leaks(data[:end]))
    start = bisect_left(places, True, key=lambda at: not leaks(data[at:first_end])) - 1
    last_start = bisect_left(places, True, key=lambda at: not leaks(data[at:])) - 1
    end = bisect_left(places, True, key=lambda end: leaks(data[last_start:end]))
    if not 0 <= start < end <= len(data):
        return REDACTED
    # The rest of a word goes too: it holds the prefix, and whatever is too short to be a piece.
    before, after = data[:start].rstrip(_IN_A_WORD), data[end:].lstrip(_IN_A_WORD)
    return text[: len(before)] + REDACTED + text[len(data) - len(after) :]
