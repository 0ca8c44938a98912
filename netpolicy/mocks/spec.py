"""The ways in which a mock can answer, and the faults that a rule can inject, as values.

Files are read when a task loads, so these hold contents and not only paths.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

from tightbox.netpolicy.names import join_authority
from tightbox.system.sealed import Body


@dataclass(frozen=True, slots=True)
class FixedReply:
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    body: Body = field(default=b"", repr=False)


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
    """A list of JSON objects that REST calls read and change."""

    reads_body: ClassVar = True
    name: str
    id_field: str = "id"
    items: str | None = field(default="[]", repr=False)
    """The seed, as JSON. None only while a task loads, for one that another mock defines."""

    def describe(self) -> str:
        return f"answered by the collection {self.name}"


@dataclass(frozen=True, slots=True)
class Handler:
    """A Python function of the task's, which computes the reply."""

    reads_body: ClassVar = True
    path: Path
    function: str
    source: bytes = field(repr=False)
    timeout: float = 10.0

    def describe(self) -> str:
        return f"answered by the handler {self.path.name}:{self.function}, which runs on the host"


@dataclass(frozen=True, slots=True)
class Forward:
    """A local server that gets the request in place of its host."""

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
    """A reply's headers and body."""
    head = "".join(f"{name}: {value}\n" for name, value in reply.headers)
    return b"".join((head.encode(), reply.body))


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
