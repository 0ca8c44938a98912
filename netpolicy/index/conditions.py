"""Finds, among mocks with one path, those whose `match` a request may meet.

A fact is one query parameter, header or JSON value. Each mock is filed under the chain of facts
that it needs, and a request follows only the links that it has.
"""

import json
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tightbox.netpolicy.mocks.match import headers_of, json_of, query_of
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock

type _Place = tuple[str | None, ...]
"""The keys that lead to a JSON value. None stands for any item of a list."""


@dataclass(slots=True)
class _Node:
    positions: list[int] = field(default_factory=list)
    links: dict[Hashable, "_Node"] = field(default_factory=dict)
    by_body: "_Node | None" = None
    """Where the facts of the head end, and those of the body begin."""
    needing_body: list[int] = field(default_factory=list)

    def grown(self, facts: Iterable[Hashable]) -> "_Node":
        node = self
        for fact in facts:
            node = node.links.get(fact) or node.links.setdefault(fact, _Node())
        return node

    def reached(self, facts: set[Hashable]) -> list["_Node"]:
        found = [self]
        for node in found:
            fewer = node.links if len(node.links) < len(facts) else facts
            found += [node.links[each] for each in fewer if each in facts and each in node.links]
        return found


class ConditionIndex:
    def __init__(self, mocks: Iterable[tuple[int, Mock]]) -> None:
        self._root = _Node()
        self._places: set[_Place] = set()
        for position, mock in mocks:
            # Whether to ask is judged loosely, so no fact is needed for it.
            if not (match := mock.match) or mock.ask:
                self._root.positions.append(position)
                continue
            node = self._root.grown(
                (part, name) if "*" in value else (part, name, value)
                for part, pairs in (("query", match.query), ("header", match.headers))
                for name, value in pairs
            )
            if match.json is not None:
                node.needing_body.append(position)
                node.by_body = node.by_body or _Node()
                facts = list(_values_in(json.loads(match.json)))
                self._places.update(p[:end] for p, _ in facts for end in range(len(p) + 1))
                node = node.by_body.grown(facts)
            node.positions.append(position)

    def find(self, request: Request, parsed: dict[bytes, Any]) -> list[list[int]]:
        """Lists of positions, each in order."""
        facts: set[Hashable] = set()
        for part, pairs in (("query", query_of(request.target)), ("header", headers_of(request))):
            facts.update(fact for pair in pairs for fact in ((part, pair[0]), (part, *pair)))
        nodes = self._root.reached(facts)
        found = [node.positions for node in nodes]
        if request.has_body and request.body is None:
            return found + [node.needing_body for node in nodes]
        if request.body and (roots := [node.by_body for node in nodes if node.by_body]):
            facts = set(_values_in(json_of(request.body, parsed), self._places))
            found += [node.positions for root in roots for node in root.reached(facts)]
        return found


def _values_in(
    value: Any, within: set[_Place] | None = None, place: _Place = ()
) -> Iterator[tuple[_Place, Hashable]]:
    if within is not None and place not in within:
        return
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _values_in(each, within, (*place, key))
    elif isinstance(value, list):
        for each in value:
            yield from _values_in(each, within, (*place, None))
    else:
        yield place, value
