"""The ways in which a mock can answer, beside one fixed reply. Files are read when a task loads.

Faults, and the dice that pick them.

A throw depends on the seed, the request's method and URL, and how many such requests came before.
So the order in which different URLs are asked for changes nothing.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

from tightbox.netpolicy.mocks.secret_fields import comparable_target
from tightbox.netpolicy.names import join_authority

DEFAULT_SEED = 0

_MAX_COUNTED = 100_000


@dataclass(frozen=True, slots=True)
class FixedReply:
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class ReplySequence:
    reads_body: ClassVar = False
    replies: tuple[FixedReply, ...]

    def describe(self) -> str:
        return f"answered with a sequence of {len(self.replies)}"


@dataclass(frozen=True, slots=True)
class EventStream:
    reads_body: ClassVar = False
    events: tuple[tuple[float, bytes], ...]
    """The seconds to wait before each, and the event as it is sent."""

    def describe(self) -> str:
        return f"answered with a stream of {len(self.events)} events"


@dataclass(frozen=True, slots=True)
class Template:
    reads_body: ClassVar = True
    text: str

    def describe(self) -> str:
        return "answered from a template"


@dataclass(frozen=True, slots=True)
class Collection:
    reads_body: ClassVar = True
    name: str
    id_field: str = "id"
    items: str | None = field(default="[]", repr=False)
    """The seed, as JSON. None only while a task loads, for one that another mock defines."""

    def describe(self) -> str:
        return f"answered by the collection {self.name}"


@dataclass(frozen=True, slots=True)
class Handler:
    reads_body: ClassVar = True
    path: Path
    function: str
    source: bytes = field(repr=False)
    timeout: float = 10.0

    def describe(self) -> str:
        return f"answered by the handler {self.path.name}:{self.function}, which runs on the host"


@dataclass(frozen=True, slots=True)
class Forward:
    address: str
    port: int

    def __str__(self) -> str:
        return join_authority(self.address, self.port)


type Answer = ReplySequence | EventStream | Template | Collection | Handler


def contents(answer: Answer | None) -> Iterator[bytes]:
    """What an agent can read of it."""
    match answer:
        case ReplySequence():
            yield from map(as_text, answer.replies)
        case EventStream():
            yield from (event for _, event in answer.events)
        case Template():
            yield answer.text.encode()
        case Collection():
            yield (answer.items or "").encode()


def as_text(reply: FixedReply) -> bytes:
    return "".join(f"{name}: {value}\n" for name, value in reply.headers).encode() + reply.body


class FaultKind(StrEnum):
    DELAY = "delay"
    STATUS = "status"
    RESET = "reset"
    CUT = "cut"


@dataclass(frozen=True, slots=True)
class Fault:
    kind: FaultKind
    rate: float = 1.0
    seconds: tuple[float, float] = (0, 0)
    """The shortest and the longest delay."""
    status: int = 0
    after: int | None = None
    """How much of the body a cut lets through. None is half."""

    def describe(self) -> str:
        return f"{self.status or self.kind} at {self.rate * 100:g}%"


@dataclass(frozen=True, slots=True)
class Throw:
    delay: float = 0
    failure: Fault | None = None


class Dice:
    def __init__(self, seed: int | None) -> None:
        self._seed = DEFAULT_SEED if seed is None else seed
        self._seen: Counter[bytes] = Counter()

    def throw(self, faults: Sequence[Fault], method: str, host: str, target: str) -> Throw:
        """Delays add up. Of the other faults that come up, the first counts."""
        request = _digest(self._seed, method, host, comparable_target(target))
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
        return Throw(round(delay, 3), failure)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:12]
