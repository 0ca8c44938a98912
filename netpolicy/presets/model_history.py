"""Reads a long model call without parsing the messages that an earlier call of the trial held.

Each message of a conversation is judged on its own, so a run of messages that has been read is
remembered by its SHA-256, with what it asks for. This is only a shortcut to allowing a call: at
anything unusual or wrong it gives up, and the whole body is then read in the plain way.
"""

import codecs
import re
from collections.abc import Container
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from tightbox.netpolicy.presets import hosted_tools, model_body
from tightbox.netpolicy.scanner.memo import Memo

SHORTEST_BODY = 32 * 1024
_RUN = 8 * 1024
_MAX_RUNS = 8192
# A run is looked up by so many bytes on each side of its start, and then checked whole.
_AROUND = 512
_FIRST_WINDOW = 4 * 1024
_MAX_PARSED = 50_000
# A run that names more tools or ids is not worth its memory.
_MAX_NAMES, _MAX_NAMES_LENGTH = 8, 512
_SPACE = re.compile(rb"[ \t\n\r]*+")


class _Run(NamedTuple):
    length: int
    digest: bytes
    separators: int
    tools: tuple[str, ...]
    # Of the ids that it refers to, those that were the trial's own.
    ids: tuple[str, ...]


class ModelHistory:
    """The runs of messages that one trial has sent. It keeps none of their text."""

    def __init__(self) -> None:
        self.runs = Memo[int, _Run](_MAX_RUNS)

    def tools_in(self, body: bytes, own_ids: Container[str]) -> set[str] | None:
        """All that `hosted_tools_in` would yield, and perhaps more. None if it cannot tell."""
        try:
            return _Reader(self, body, own_ids).tools()
        except (ValueError, RecursionError):
            return None


@dataclass
class _AskedIds:
    own: Container[str]
    found: set[str] = field(default_factory=set)

    def __contains__(self, id: Any) -> bool:
        if is_own := id in self.own:
            self.found.add(id)
        return is_own


def _may_have_too_many_values(text: bytes) -> bool:
    return len(text) > model_body.MAX_VALUES < model_body.separators(text)


class _Reader:
    """Raises `ValueError` to give up."""

    def __init__(self, history: ModelHistory, body: bytes, own_ids: Container[str]) -> None:
        self._runs, self._body, self._own_ids = history.runs, body, own_ids
        self._view = memoryview(body)
        self._place = self._parsed = self._separators = self._hashed_in_vain = 0
        self._tools: set[str] = set()

    def tools(self) -> set[str]:
        pairs: list[tuple[str, Any]] = []
        self._take(b"{")
        while not pairs or self._take(b",}") == b",":
            if not isinstance(key := self._value(), str):
                raise ValueError("a key is not a string")
            self._take(b":")
            if key in hosted_tools.CONVERSATION_KEYS and self._peek() == b"[":
                self._read_messages(key)
                pairs.append((key, []))
            else:
                pairs.append((key, self._value()))
        if self._peek():
            raise ValueError("something follows the object")
        self._tools.update(hosted_tools.hosted_tools_in(model_body.unique(pairs), self._own_ids))
        return self._tools

    def _read_messages(self, key: str) -> None:
        self._take(b"[")
        messages: list[Any] = []
        start = separators = 0
        while True:
            if run := self._known_run(key):
                self._judge(key, messages)
                messages = []
                self._tools.update(run.tools)
                self._count(run.separators)
                self._place += run.length
            else:
                if not messages:
                    start, separators = self._place, self._separators
                messages.append(self._value())
                if self._place - start >= _RUN:
                    self._remember(key, messages, start, self._separators - separators)
                    messages = []
            if self._take(b",]") == b"]":
                self._judge(key, messages)
                return

    def _known_run(self, key: str) -> _Run | None:
        run = self._runs.get(self._name(key, self._place))
        if run is None or self._hashed_in_vain > len(self._body):
            return None
        if self._digest(key, self._place, self._place + run.length) != run.digest:
            self._hashed_in_vain += run.length
            return None
        return run if all(id in self._own_ids for id in run.ids) else None

    def _remember(self, key: str, messages: list[Any], start: int, separators: int) -> None:
        tools, ids = self._judge(key, messages)
        names = [*tools, *ids]
        if len(names) <= _MAX_NAMES and sum(map(len, names)) <= _MAX_NAMES_LENGTH:
            digest = self._digest(key, start, self._place)
            run = _Run(self._place - start, digest, separators, tuple(tools), tuple(ids))
            self._runs.put(self._name(key, start), run)

    def _judge(self, key: str, messages: list[Any]) -> tuple[set[str], set[str]]:
        ids = _AskedIds(self._own_ids)
        tools = set(hosted_tools.hosted_tools_in({key: messages}, ids)) if messages else set()
        self._tools |= tools
        return tools, ids.found

    def _name(self, key: str, place: int) -> int:
        return hash((key, self._body[max(place - _AROUND, 0) : place + _AROUND]))

    def _digest(self, key: str, start: int, end: int) -> bytes:
        digest = sha256(f"{key}:".encode())
        digest.update(self._view[start:end])
        return digest.digest()

    def _value(self) -> Any:
        """Parses one value from a window that grows until it holds it."""
        self._peek()
        start, size = self._place, _FIRST_WINDOW
        self._parsed += 1
        while self._parsed <= _MAX_PARSED:
            window = self._body[start : start + size]
            is_all = start + size >= len(self._body)
            if _may_have_too_many_values(window):
                break
            text, _ = codecs.utf_8_decode(window, "strict", is_all)
            try:
                value, end = model_body.DECODER.raw_decode(text)
            except model_body.UnreadableBody:
                break
            except ValueError:
                if is_all:
                    break
                size *= 8
                continue
            # A number that the window cuts short is followed by no comma, which gives up.
            length = end if text.isascii() else len(text[:end].encode())
            if not isinstance(value, str):
                self._count(model_body.separators(window[:length]))
            self._place += length
            return value
        raise ValueError("it is not a value of a usual size")

    def _count(self, separators: int) -> None:
        self._separators += separators
        if self._separators > model_body.MAX_VALUES:
            raise ValueError("it may have too many values")

    def _peek(self) -> bytes:
        if space := _SPACE.match(self._body, self._place):
            self._place = space.end()
        return self._body[self._place : self._place + 1]

    def _take(self, marks: bytes) -> bytes:
        if not (mark := self._peek()) or mark not in marks:
            raise ValueError("it is not JSON")
        self._place += 1
        self._count(1)
        return mark
