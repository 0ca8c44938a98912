"""A task's allow rules, deny rules or mocks, indexed by host, port, path and conditions.

A look-up only narrows the search. It returns every entry that could count, and perhaps others, in
the task's order. The caller still compares each. Each part of the index is built when first used.
"""

import hashlib
import pickle
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from heapq import merge
from itertools import groupby, takewhile
from typing import Any, cast
from weakref import WeakValueDictionary

from tightbox.netpolicy.index.conditions import ConditionIndex
from tightbox.netpolicy.names import HostPattern, parent_domains
from tightbox.netpolicy.paths import FEW, PathTrie, Reading, RequestPath, literal_start
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import WEB_PORTS, Mock, Rule
from tightbox.system.sealed import SealedFile, pickle_without

# In place of a port: the entries that name none, all entries, and those with a preset.
_NO_PORT, _ALL, _PRESETS = -1, -2, -3
_WORTH_SHARING = 100

type _Host = tuple[str, bool]
type _Positions = Sequence[int]


def _kind(entry: Rule | Mock) -> Hashable:
    """What a judgement reads of an entry of the right host and port, even if its path is wrong."""
    shared = entry.ask, entry.covers_every_path
    if isinstance(entry, Mock):
        return shared, entry.require_credential
    # A refusal names the rule with `deny_packages`, and advice takes such rules away one by one.
    preset = entry.preset and (entry.preset.name if entry.preset.repos else id(entry))
    return shared, entry.methods, entry.protocol, entry.severity, preset


def _kind_on_host(entry: Rule | Mock) -> Hashable:
    """Advice also reads which ports and addresses a host's rules have."""
    return _kind(entry), entry.ports == WEB_PORTS, isinstance(entry, Rule) and entry.addresses


def _kind_of_preset(entry: Rule | Mock) -> Hashable:
    return _kind(entry), entry.ports


def _ports_of(entry: Rule | Mock) -> set[int]:
    presets = [_PRESETS] if isinstance(entry, Rule) and entry.preset else []
    return {_ALL, *(entry.ports or [_NO_PORT]), *presets}


def _forms(entry: Rule | Mock) -> list[Reading]:
    """Patterns that match all that it does. Empty for any path."""
    if isinstance(entry, Rule) and entry.preset:
        repos = (repo + ending for repo in entry.preset.repos for ending in ("", ".git"))
        return [(*repo.split("/"), "**") for repo in repos]
    if entry.covers_every_path:
        return []
    return [form for path in entry.paths for form in path.all_forms]


class _Group:
    """The entries of one host pattern and port."""

    def __init__(self, entries: Sequence[Rule | Mock]) -> None:
        self._entries = entries
        self.positions: list[int] = []
        self._firsts: dict[object, list[int]] = {}
        self._by_conditions: dict[int, ConditionIndex] = {}

    def first_of_each(self, kind: Callable[[Rule | Mock], Hashable]) -> list[int]:
        if kind not in self._firsts:
            firsts = {kind(self._entries[each]): each for each in reversed(self.positions)}
            self._firsts[kind] = sorted(firsts.values())
        return self._firsts[kind]

    def at(self, readings: Iterable[Reading]) -> list[list[int]]:
        anywhere, trie = self._by_path
        return [anywhere, *trie.find(readings)]

    def for_request(
        self, request: Request, path: RequestPath, parsed: dict[bytes, Any]
    ) -> Iterator[_Positions]:
        yield self.first_of_each(_kind)
        if path.readings is None:
            yield self._asking_mocks
        for found in self.at(path.all_readings):
            if len(found) <= FEW or isinstance(self._entries[0], Rule):
                yield found
                continue
            if id(found) not in self._by_conditions:
                mocks = ((each, cast(Mock, self._entries[each])) for each in found)
                self._by_conditions[id(found)] = ConditionIndex(mocks)
            yield from self._by_conditions[id(found)].find(request, parsed)

    def sharing(self, form: Reading) -> Iterator[_Positions]:
        """Those whose literal start begins this one's, or goes on from it where it has a star."""
        start = literal_start(form)
        by_start, starts = self._by_start
        yield from (by_start.get(start[:end], ()) for end in range(len(start) + 1))
        if start != form:
            later = (starts[each] for each in range(bisect_left(starts, start), len(starts)))
            yield from (by_start[e] for e in takewhile(lambda e: e[: len(start)] == start, later))

    @cached_property
    def _by_path(self) -> tuple[list[int], PathTrie]:
        anywhere, trie = [], PathTrie()
        for position in self.positions:
            if forms := _forms(self._entries[position]):
                trie.add(forms, position)
            else:
                anywhere.append(position)
        return anywhere, trie

    @cached_property
    def _by_start(self) -> tuple[dict[Reading, list[int]], list[Reading]]:
        by_start: dict[Reading, list[int]] = {}
        for position in self.positions:
            forms = [form for path in self._entries[position].paths for form in path.loose_forms]
            for start in set(map(literal_start, forms or [()])):
                by_start.setdefault(start, []).append(position)
        return by_start, sorted(by_start)

    @cached_property
    def _asking_mocks(self) -> list[int]:
        entries = ((each, self._entries[each]) for each in self.positions)
        return [position for position, each in entries if isinstance(each, Mock) and each.ask]


class Entries[Entry: (Rule, Mock)](tuple[Entry, ...]):
    """A tuple that can be searched. A host is a normalised name, unless it is a `HostPattern`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Entries, (tuple(self),)

    def reduce_without(self, lent: Collection[SealedFile]) -> tuple[Any, ...]:
        """Many are pickled once for all their trials, and a parser unpickles them once."""
        if len(self) < _WORTH_SHARING:
            return self.__reduce__()

        def pickled() -> tuple[bytes, bytes]:
            data = pickle_without(tuple(self), lent)
            return hashlib.sha256(data).digest(), data

        return _sharing, self.remembered(("pickle", *(each.key for each in lent)), pickled)

    def for_host(self, host: str, port: int | None = None) -> list[Entry]:
        """All that match the host. With a port, those that name it, or name none."""
        return self._listed(each.positions for each in self._groups(self._above(host), port))

    def outline(self, host: str, port: int | None = None) -> list[Entry]:
        """The first of each kind among `for_host`. They differ in more than their paths."""
        if not self:
            return []
        kind = _kind_on_host if port is None else _kind
        return self._listed(e.first_of_each(kind) for e in self._groups(self._above(host), port))

    def names(self, host: str) -> bool:
        return bool(self._above(host))

    def without_ports(self, host: str) -> list[Entry]:
        """The outline of those that name no port."""
        return self.outline(host, _NO_PORT)

    def presets(self, host: str) -> list[Entry]:
        """The outline of the rules with a preset, on any port."""
        groups = self._groups(self._above(host), _PRESETS)
        return self._listed(e.first_of_each(_kind_of_preset) for e in groups) if groups else []

    def for_request(
        self, request: Request, path: RequestPath, parsed: dict[bytes, Any] | None = None
    ) -> Iterable[Entry]:
        """The outline of its host and port, and whatever may match it with any method.

        They are found one by one, for a caller that wants only the first match.
        """
        found: list[_Positions] = []
        for group in self._groups(self._above(request.host), request.port) if self else ():
            if len(group.positions) <= FEW:
                found.append(group.positions)
            else:
                found += group.for_request(request, path, {} if parsed is None else parsed)
        if len(found) < 2:
            return map(self.__getitem__, found[0]) if found else ()
        return (self[position] for position, _ in groupby(merge(*filter(None, found))))

    def about(self, request: Request) -> list[Entry]:
        """Enough rules to judge this request as all of them do, also after an edit."""
        path, hosts = RequestPath(request.target), self._above(request.host)
        found: list[_Positions] = [e.first_of_each(_kind_on_host) for e in self._groups(hosts)]
        for group in self._groups(hosts, request.port):
            found += group.for_request(request, path, {})
        return self._listed(found)

    def remembered[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """For what is worked out from many entries. No sandbox may be able to choose `key`."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(T, self._memo[key])

    def for_port[T](self, host: str, port: int | None, read: Callable[[list[Entry]], T]) -> T:
        """What `read` makes of `for_host`. It is called once for all hosts that share entries."""
        key = read, *self._groups(self._above(host), port)
        return self.remembered(key, lambda: read(self.for_host(host, port)))

    # The rest compare patterns with patterns.

    def covers_host(self, host: HostPattern) -> bool:
        return bool(self._around(host))

    def presets_covering(self, *hosts: HostPattern) -> list[Entry]:
        """The outline of the rules with a preset that cover one of these hosts."""
        groups = self._groups([each for host in hosts for each in self._around(host)], _PRESETS)
        return self._listed(each.first_of_each(_kind_of_preset) for each in groups)

    def presets_overlapping(self, host: HostPattern) -> list[Entry]:
        return self._listed(each.positions for each in self._overlapping(host, [_PRESETS]))

    def covering(self, rule: Rule) -> list[Entry]:
        """Whatever may cover all that this rule matches."""
        readings = _forms(rule)[:1] or [("**",)]
        groups = self._groups(self._around(rule.host), rule.ports[0] if rule.ports else _NO_PORT)
        return self._listed(found for group in groups for found in group.at(readings))

    def overlapping(self, host: HostPattern, ports: Sequence[int] = ()) -> list[Entry]:
        """Those that share a host with this pattern, and one of these ports if there are any."""
        return self._listed(each.positions for each in self._overlapping(host, ports))

    def outline_overlapping(self, host: HostPattern, ports: Sequence[int] = ()) -> list[Entry]:
        return self._listed(each.first_of_each(_kind) for each in self._overlapping(host, ports))

    def meeting(self, rule: Rule) -> list[Entry]:
        """Whatever may share a request with this rule, by the segments before any star."""
        forms = [form for path in rule.paths for form in path.loose_forms] or [("**",)]
        return self._listed(
            found
            for group in self._overlapping(rule.host, rule.ports)
            for form in forms
            for found in group.sharing(form)
        )

    def _listed(self, found: Iterable[_Positions]) -> list[Entry]:
        lists = list(found)
        positions = lists[0] if len(lists) == 1 else sorted(set().union(*lists))
        return [self[each] for each in positions]

    def _above(self, host: str) -> list[_Host]:
        """The patterns that match this host."""
        found = [(host, False)] if (host, False) in self._hosts else []
        if self._has_wildcards:
            found += [(e, True) for e in parent_domains(host) if (e, True) in self._hosts]
        return found

    def _around(self, host: HostPattern) -> list[_Host]:
        """The patterns that cover this one."""
        return self._above(f"*.{host.name}" if host.wildcard else host.name)

    def _overlapping(self, host: HostPattern, ports: Sequence[int]) -> list[_Group]:
        hosts = self._around(host) + (self._beneath.get(host.name, []) if host.wildcard else [])
        wanted: Sequence[int | None] = ports or [None]
        return [group for port in wanted for group in self._groups(hosts, port)]

    def _groups(self, hosts: list[_Host], port: int | None = None) -> list[_Group]:
        keys = (_ALL,) if port is None else (port,) if port < 0 else (port, _NO_PORT)
        return [group for host in hosts for key in keys if (group := self._hosts[host].get(key))]

    @cached_property
    def _hosts(self) -> dict[_Host, dict[int, _Group]]:
        # The groups get a plain copy, since a cycle would delay freeing the mocks' bodies.
        entries = tuple(self)
        hosts: dict[_Host, dict[int, _Group]] = {}
        for position, entry in enumerate(entries):
            groups = hosts.setdefault((entry.host.name, entry.host.wildcard), {})
            for key in _ports_of(entry):
                if key not in groups:
                    groups[key] = _Group(entries)
                groups[key].positions.append(position)
        return hosts

    @cached_property
    def _has_wildcards(self) -> bool:
        return any(is_wildcard for _, is_wildcard in self._hosts)

    @cached_property
    def _beneath(self) -> dict[str, list[_Host]]:
        found: dict[str, list[_Host]] = {}
        for host in self._hosts:
            for domain in parent_domains(host[0]):
                found.setdefault(domain, []).append(host)
        return found

    @cached_property
    def _memo(self) -> dict[Hashable, object]:
        return {}


class _Shared(list[Any]):
    """Unlike a tuple, it can be held weakly."""


_shared: WeakValueDictionary[bytes, _Shared] = WeakValueDictionary()


def _sharing(digest: bytes, pickled: bytes) -> Entries[Any]:
    """The index stays each trial's own: which parts are built shows what a sandbox asked for."""
    if (shared := _shared.get(digest)) is None:
        shared = _shared[digest] = _Shared(pickle.loads(pickled))
    entries = Entries(shared)
    entries.remembered("source", lambda: shared)
    return entries


def indexed[Entry: (Rule, Mock)](entries: Iterable[Entry]) -> Entries[Entry]:
    """Keeps an index that these have already."""
    return entries if isinstance(entries, Entries) else Entries(entries)
