"""Passes over long data with numpy, which tests many bytes in one instruction.

Loading it takes longer than most programs spend on scanning, so a caller first asks `suit`, and has
a way in plain Python that gives the same answer.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from functools import cache, reduce
from typing import TYPE_CHECKING

from tightbox.netpolicy.scanner.bounds import KIB, MIB

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]
type Mask = NDArray[np.bool_]

# Scanning this much without numpy costs about as much as loading it.
_load_after = MIB
_is_loaded = False

_PAIR = re.compile(rb"\\.", re.DOTALL)
_NUMBERED = re.compile(rb"\\(?:x|[uU]00)([0-9A-Fa-f]{2})")
_NOT_NUMBERED = bytes(range(256)).translate(None, b"xuU")
_CONTROLS = bytes(byte in b"nrtbf" for byte in range(256))
_HASH_BITS = 18
_MULTIPLIER = 0x9E3779B97F4A7C15


def load() -> None:
    global np, _is_loaded
    import numpy as np

    _is_loaded = True


def suit(data: bytes, shortest: int = 2 * KIB) -> bool:
    """Whether to pass over it here. Below `shortest`, the calls cost more than they save."""
    global _load_after
    if len(data) < shortest:
        return False
    if not _is_loaded:
        _load_after -= len(data)
        if _load_after < 0:
            load()
    return _is_loaded


def _array(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


def _places(mask: Mask) -> list[int]:
    places: list[int] = mask.nonzero()[0].tolist()
    return places


def _runs(mask: Mask, length: int, stride: int = 1) -> Mask:
    """Where `length` set places start, each `stride` after the last."""
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        mask = mask[: -step * stride] & mask[step * stride :]
        covered += step
    return mask


@cache
def _ranges(members: bytes) -> list[tuple[int, int]]:
    firsts = [byte for byte in range(256) if byte in members and byte - 1 not in set(members)]
    lasts = [byte for byte in range(256) if byte in members and byte + 1 not in set(members)]
    return list(zip(firsts, lasts, strict=True))


def _among(array: Bytes, members: bytes) -> Mask:
    masks = (
        array == first if first == last else array - first <= last - first
        for first, last in _ranges(members)
    )
    return reduce(operator.ior, masks)


def has_run(data: bytes, members: bytes, length: int) -> bool:
    return 1 in _runs(_among(_array(data), members), length).tobytes()


def fold(data: bytes) -> bytes:
    array = _array(data)
    # Digits have this bit already.
    lower = array | 0x20
    kept = lower - ord("a") < 26
    kept |= array - ord("0") < 10
    if np.count_nonzero(kept) > 0.95 * len(data):
        # Branches are then well predicted, and beat a list of places.
        lower *= kept.view(np.uint8)
        return lower.tobytes().replace(b"\0", b"")
    return lower.take(kept.nonzero()[0], mode="wrap").tobytes()


def blank_escapes(data: bytes) -> bytes | None:
    """Undoes backslash escapes in place, with spaces for control characters, unless they crowd."""
    array = _array(data + b"   ").copy()
    places = (array == ord("\\")).nonzero()[0]
    # The second backslash of a pair starts no escape.
    letters = _PAIR.sub(b"--", array[1:].take(places).tobytes())
    if letters.translate(None, _NOT_NUMBERED):
        kinds = _array(letters)
        is_small = (array[2:].take(places) == ord("0")) & (array[3:].take(places) == ord("0"))
        numbered = places[(kinds == ord("x")) | (kinds | 0x20 == ord("u")) & is_small]
        if len(numbered) > 8 + len(data) // 512:
            return None
        for place in numbered.tolist():
            if escape := _NUMBERED.match(data, place):
                array[place : escape.end()] = ord(" ")
                array[place] = int(escape[1], 16)
    array[1:].put(places.compress(_array(letters.translate(_CONTROLS)).view(np.bool_)), ord(" "))
    return array[:-3].tobytes()


def words_and_spaces(
    shape: bytes, shortest: int, units: int, strides: Sequence[int]
) -> tuple[list[int], list[int]]:
    """See `clues._words_and_spaces`."""
    array = _array(b"0" + shape + b"0")
    in_word = array == ord("1")
    long = _runs(in_word, shortest)
    edges = (long[:-1] != long[1:]).nonzero()[0]
    edges[1::2] += shortest - 1
    word_ends = in_word[1:-1] & (array[2:] == ord("2"))
    spaced = [place for stride in strides for place in _places(_runs(word_ends, units, stride))]
    return edges.tolist(), spaced


def text_groups(flags: bytes, wanted: int, *, backwards: bool) -> list[int]:
    """See `sample._text_signs`."""
    array = _array(flags)
    array = array[:-4] & array[4:]
    array = array[:-8] & array[8:]
    first, second, third = array[:-2], array[1:-1], array[2:]
    # Multiplying is faster than shifting, so the flags meet in the bit for a third digit.
    marks = first * 4 & third | third * 4 & first if backwards else first * 4 & third
    return _places(marks & second * 2 & wanted != 0)


class Grams:
    """Finds where one of many literals may start, with nothing to compile.

    A *gram* is up to eight bytes, read as one number. The data is read only at every few places,
    so each literal has a gram for each of its first few.
    """

    def __init__(self, openings: bytes, length: int) -> None:
        """`openings` joins the first `length` bytes of every literal."""
        self._width = min(length, 8)
        self.stride = length - self._width + 1
        every = self._read(openings + bytes(8), 1)[: len(openings)]
        self._grams = np.sort(every.reshape(-1, length)[:, : self.stride], axis=None)
        self._hashes = np.zeros(1 << _HASH_BITS, np.bool_)
        self._hashes[self._hash(self._grams)] = True

    def places(self, data: bytes) -> list[int]:
        """Each literal in `data` starts less than `stride` before one of these."""
        grams = self._read(data + bytes(8), self.stride)
        places = self._hashes.take(self._hash(grams), mode="wrap").nonzero()[0]
        grams = grams[places]
        is_known = self._grams.take(self._grams.searchsorted(grams), mode="clip") == grams
        return [place * self.stride for place in places[is_known].tolist()]

    def _read(self, data: bytes, stride: int) -> NDArray[np.uint64]:
        count = max((len(data) - 8) // stride + 1, 0)
        grams: NDArray[np.uint64] = np.ndarray(count, "<u8", data, 0, (stride,))
        return grams if self._width == 8 else grams << np.uint64(64 - 8 * self._width)

    @staticmethod
    def _hash(grams: NDArray[np.uint64]) -> NDArray[np.int64]:
        hashes = grams * _MULTIPLIER
        hashes >>= 64 - _HASH_BITS
        return hashes.view(np.int64)
