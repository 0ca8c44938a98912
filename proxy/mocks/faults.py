"""Picks the faults that a request meets, repeatably.

The pick depends on the seed, the request's method and URL, and how many such requests came before.
So the order in which different URLs are asked for changes nothing.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tightbox.netpolicy.mocks.secret_fields import comparable_target
from tightbox.netpolicy.mocks.spec import Fault, FaultKind

DEFAULT_SEED = 0

_MAX_COUNTED = 100_000


class PickedFaults(NamedTuple):
    delay: float
    failure: Fault | None


class FaultPicker:
    def __init__(self, seed: int | None) -> None:
        self.seed = DEFAULT_SEED if seed is None else seed
        self._seen: Counter[bytes] = Counter()

    def pick(self, faults: Sequence[Fault], method: str, host: str, target: str) -> PickedFaults:
        """Delays add up. Of the other faults that come up, the first counts."""
        request = _digest(self.seed, method, host, comparable_target(target))
        # Past the bound, new URLs share one count.
        counter = request if request in self._seen or len(self._seen) < _MAX_COUNTED else b""
        self._seen[counter] += 1
        delay, failure = 0.0, None
        for position, fault in enumerate(faults):
            digest = _digest(request, self._seen[counter], position)
            chance, share = (int.from_bytes(each) / 2**48 for each in (digest[:6], digest[6:12]))
            if chance >= fault.rate:
                continue
            if fault.kind is FaultKind.DELAY:
                shortest, longest = fault.seconds
                delay += shortest + share * (longest - shortest)
            else:
                failure = failure or fault
        return PickedFaults(round(delay, 3), failure)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:12]


class CutOff:
    """Counts out the part of a body that a cut lets through."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self._room = fault.after

    def fit_to(self, length: int) -> None:
        """A body of stated length always loses its end."""
        self._room = length // 2 if self._room is None else min(self._room, length - 1)

    def take(self, data: bytes) -> bytes:
        room = len(data) // 2 if self._room is None else self._room
        self._room = max(0, room - len(data))
        return data[:room]

    @property
    def is_due(self) -> bool:
        return self._room == 0
