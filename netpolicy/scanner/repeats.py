"""Finds the long repeats in decompressed data, so that what they copy is searched only once.

Data can expand a lot only by repeating itself, as a blank image or a sparse file does. Comparing
memory is many times faster than searching it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tightbox.netpolicy.scanner import bounds
from tightbox.netpolicy.scanner.bounds import Budget

# So much of each end of a repeat is still decoded, for whatever lies across that end.
MARGIN = 128
_SHORTEST = 4 * MARGIN
# A pixel or a short line, and then as far back as deflate can copy from.
_NEAR, REACH = 256, 32 * bounds.KIB
# Passing over less than this takes longer than searching data that has no clues.
_WORTH_PASSING = 16 * bounds.KIB
_HURRIED_STEP = 64 * bounds.KIB
_FIRST_STEP, _LONGEST_STEP = 32, 8 * bounds.KIB


class Repeat(NamedTuple):
    """Each byte from `start` to `end` equals the one that is `distance` before it."""

    start: int
    end: int
    distance: int


class RepeatFinder:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._distance = 1
        self._misses = 0
        self.floor = 0
        """No repeat copies from before this place. It may be raised between two repeats."""

    def find_long(self, data: bytes, place: int) -> Iterator[Repeat]:
        """Looks in few places. Most short repeats of an image end where a row does."""
        is_second_try = False
        while (place := max(place, self.floor + 1)) + _WORTH_PASSING <= len(data):
            self._misses += is_second_try
            # Looking far back is slow among few colours, so it is done ever more seldom.
            reach = REACH if is_second_try and self._misses.bit_count() == 1 else _NEAR
            distance = self._distance_to_copy(data, place, (reach,))
            end = _end_of_repeat(data, place, distance) if distance else place
            if distance and end - place >= _WORTH_PASSING:
                yield Repeat(place, end, distance)
                place, self._distance, self._misses, is_second_try = end, distance, 0, False
            else:
                is_second_try = bool(distance) and not is_second_try
                place = end if is_second_try else end + _HURRIED_STEP

    def find(self, data: bytes, place: int) -> Iterator[Repeat]:
        step = _FIRST_STEP
        while (place := max(place, self.floor + 1)) + _SHORTEST <= len(data):
            if distance := self._distance_to_copy(data, place, (_NEAR, REACH)):
                repeat = Repeat(place, _end_of_repeat(data, place, distance), distance)
                yield repeat
                if self.floor <= place - distance:
                    place, step, self._distance = repeat.end, _FIRST_STEP, distance
                    continue
            # Data that does not repeat is asked ever more seldom.
            place, step = place + step, min(4 * step, _LONGEST_STEP)

    def _distance_to_copy(self, data: bytes, place: int, reaches: tuple[int, ...]) -> int | None:
        sample = data[place : place + _SHORTEST]
        if place - self._distance >= self.floor and data.startswith(sample, place - self._distance):
            return self._distance
        for reach in reaches:
            first = max(place - reach, self.floor)
            self._budget.spend(bounds.CLUE_COST + (place - first) // 32)
            if (found := data.find(sample, first, place + _SHORTEST - 1)) >= 0:
                return place - found
        return None


def _end_of_repeat(data: bytes, start: int, distance: int) -> int:
    view, end = memoryview(data), start + _SHORTEST
    length = len(data) - end
    # Each comparison halves the stretch in which the first difference lies.
    while length:
        if data.startswith(view[end - distance : end - distance + length], end):
            end += length
            length = min(length, len(data) - end)
        else:
            length //= 2
    return end
