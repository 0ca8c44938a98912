"""Finds the recorded exchange that answers a request.

A recording and its index lie in one `Table`, which every trial that replays it shares.
"""

import json
import pickle
import re
from bisect import bisect_left
from collections.abc import Buffer, Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from tightbox.netpolicy.addresses import can_be_named_in_a_rule
from tightbox.netpolicy.mocks.har import MAX_BODY, Recorded, decompressed, header_of
from tightbox.netpolicy.mocks.match import parse_json
from tightbox.netpolicy.mocks.secret_fields import blank_body, comparable_target
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.mocks.table import Key, Table, TableWriter
from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.scanner.scanner import REDACTED
from tightbox.system.sealed import SealedFile

_BOUNDARY = re.compile(r'boundary="?([^";]+)')
_CONDITIONAL = (b"if-none-match", b"if-modified-since")
# What may stand where a secret was removed: part of one JSON string, or of one parameter.
_IN_PLACE_OF_A_SECRET = re.compile(r'[^"&]{0,8192}')
# How much longer than its recorded form a body may be, with other spacing and its secrets in.
_MAX_GROWTH, _ROOM_FOR_SECRETS = 4, 128 * 1024
# Reading and writing JSON keep the interpreter's lock, for a time that follows the values.
_MAX_MARKS = 500_000

# Added to the number of an exchange that lacks its response's body, which sorts those last.
_LACKS_BODY = 1 << 32
_LENGTHS = 1 << 32
_KEPT_OF_A_REQUEST = ("scheme", "host", "port", "method", "target", "headers")


class Recording:
    """The exchanges of a HAR file. It never changes, and its `str` stands for it in a digest.

    `read` is not called if this process already holds a recording with the same `str`.
    """

    def __init__(
        self,
        path: Path,
        digest: str,
        read: Callable[[], Iterable[Recorded]],
        ignore_query: tuple[str, ...] = (),
        ignore_body: bool = False,
        line: int = 0,
    ) -> None:
        self.path, self.digest, self.line = path, digest, line
        self.ignore_query, self.ignore_body = ignore_query, ignore_body
        self._identity = json.dumps([digest, ignore_query, ignore_body])
        self.file = SealedFile.shared(self._identity, lambda: self._indexed(read()))

    def __str__(self) -> str:
        return self._identity

    @property
    def hosts(self) -> list[str]:
        return [host for host, _ in self._endpoints("hosts")]

    @property
    def direct_endpoints(self) -> list[tuple[str, int]]:
        return [(host, port) for host, ports in self._endpoints("addresses") for port in ports]

    def ports_of(self, host: str) -> set[int]:
        return set(Table(self.file).values(("ports", host)))

    @property
    def exchanges(self) -> Iterator[Recorded]:
        return map(self.exchange, range(len(Table(self.file).values(("exchanges",)))))

    def exchange(self, number: int) -> Recorded:
        """Its request has no body: the index holds what is needed of that."""
        table = Table(self.file)
        record = table.record(table.values(("exchanges",))[number])
        sent, replies, lacks_body, is_cut_off = pickle.loads(record)
        reply, *compressed = (FixedReply(s, h, table.record(body)) for s, h, body in replies)
        return Recorded(Request(**sent), reply, lacks_body, is_cut_off, *compressed)

    def find(self, request: Request, used: Container[int] = ()) -> int | str:
        """The number of the first match not in `used`, or else of the last. For a miss, why."""
        table, place = Table(self.file), _place(request)
        targets = [target := comparable_target(request.target, self.ignore_query)]
        if not table.values((place, target)) and not (targets := _fitting(table, place, target)):
            return "no entry has this method and URL"
        groups = [(place, each, case) for each in targets for case in _cases_met_by(request)]
        if not (groups := [each for each in groups if table.values(each)]):
            return "it was recorded for another range, or only as not modified"
        if not any(found := self._with_body_of(request, table, groups)):
            return "it was recorded with another body"
        if not (found := [whole for e in found if (whole := e[: bisect_left(e, _LACKS_BODY)])]):
            return "it was recorded without the response's body"
        firsts = (next(filterfalse(used.__contains__, each), None) for each in found)
        unused = (each for each in firsts if each is not None)
        return min(unused, default=max(each[-1] for each in found))

    def _with_body_of(
        self, request: Request, table: Table, groups: Sequence[Key]
    ) -> list[Sequence[int]]:
        sent = request if request.has_body else replace(request, body=b"")
        sizes = [size for each in groups for size in table.values(("sizes", each))[-1:]]
        if sent.body is None or not sizes:
            return [table.values(each) for each in groups]
        # So that the work follows what was recorded, and not what a sandbox chooses to send.
        largest = min(_ROOM_FOR_SECRETS + _MAX_GROWTH * max(sizes), MAX_BODY)
        if (key := (self._identity, sent.body, largest)) not in (known := sent.comparable):
            known[key] = self._comparable_body(sent, largest) if len(sent.body) <= largest else None
        body = known[key]
        return [
            table.values((group, each))
            for group in groups
            for each in ({None} if body is None else {None, body, *_fitting(table, group, body)})
        ]

    def _comparable_body(self, request: Request, largest: int = MAX_BODY) -> str | None:
        if self.ignore_body or request.body is None:
            return None
        content_type = header_of(request, b"content-type")
        body = request.body
        # A recorded body is decompressed already, whatever its header says.
        with suppress(ValueError):
            body = decompressed(body, [header_of(request, b"content-encoding")], largest)
        text = body.decode("latin-1")
        with suppress(ValueError):
            if sum(map(body.count, b",[{")) <= _MAX_MARKS:
                text = json.dumps(parse_json(body), sort_keys=True)
        if boundary := _BOUNDARY.search(content_type):
            text = text.replace(boundary[1], "boundary")
        return blank_body(text, content_type)

    def _endpoints(self, kind: str) -> list[tuple[str, set[int]]]:
        table = Table(self.file)
        return list(pickle.loads(table.record(table.values((kind,))[0])))

    def _indexed(self, exchanges: Iterable[Recorded]) -> Iterator[Buffer]:
        table = TableWriter(self._identity)
        ports: dict[str, set[int]] = {}
        with_gaps: set[tuple[Key, str]] = set()
        for number, each in enumerate(exchanges):
            table.add(("exchanges",), _append_exchange(table, each))
            request = each.request
            ports.setdefault(request.host, set()).add(request.port)
            place, target = _place(request), comparable_target(request.target, self.ignore_query)
            group, body = (place, target, _case_of(each)), self._comparable_body(request)
            table.add((place, target), 0)
            for key in (group, (group, body)):
                table.add(key, number + _LACKS_BODY * each.lacks_body)
            if body is not None:
                table.add(("sizes", group), len(request.body or b""))
            for scope, text in ((place, target), (group, body or "")):
                if REDACTED in text and (scope, text) not in with_gaps:
                    with_gaps.add((scope, text))
                    _add_pattern(table, scope, text)
        hosts = sorted(ports.items())
        for host, port in ((host, port) for host, own in hosts for port in own):
            table.add(("ports", host), port)
        addresses = [
            (host, own)
            for host, own in hosts
            if is_address(host) and ":" not in host and can_be_named_in_a_rule(host)
        ]
        table.add(("hosts",), table.append(pickle.dumps(hosts)))
        table.add(("addresses",), table.append(pickle.dumps(addresses)))
        return table.parts()


def _append_exchange(table: TableWriter, recorded: Recorded) -> int:
    sent = {name: getattr(recorded.request, name) for name in _KEPT_OF_A_REQUEST}
    replies = [
        (each.status, each.headers, table.append(bytes(each.body)))
        for each in filter(None, (recorded.reply, recorded.compressed))
    ]
    record = (sent, replies, recorded.lacks_body, recorded.is_cut_off)
    return table.append(pickle.dumps(record))


def _place(request: Request) -> Key:
    return request.method, request.host, request.port


def _case_of(recorded: Recorded) -> str:
    """What a request must ask for to be given this reply."""
    if recorded.reply.status == 304:
        return "conditional"
    is_part = recorded.reply.status in (206, 416)
    return f"range {header_of(recorded.request, b'range')}" if is_part else "any"


def _cases_met_by(request: Request) -> list[str]:
    conditional = ["conditional"] * bool(header_of(request, *_CONDITIONAL))
    return ["any", f"range {header_of(request, b'range')}", *conditional]


def _add_pattern(table: TableWriter, scope: Key, pattern: str) -> None:
    """A text from which secrets were removed is found by what precedes and follows them all."""
    before, after = pattern.index(REDACTED), len(pattern.rpartition(REDACTED)[2])
    table.add(("lengths", scope), before * _LENGTHS + after)
    table.add(_ends(scope, pattern, before, after), table.append(pickle.dumps(pattern)))


def _ends(scope: Key, text: str, before: int, after: int) -> Key:
    """Of a long start or end, only the edges."""
    resumes, edge = len(text) - after, 256
    start = text[: min(before, edge)], text[max(0, before - edge) : before]
    end = text[resumes : resumes + edge], text[max(resumes, len(text) - edge) :]
    return "ends", scope, before, after, start, end


def _fitting(table: Table, scope: Key, text: str) -> list[str]:
    lengths = (divmod(each, _LENGTHS) for each in table.values(("lengths", scope)))
    keys = (_ends(scope, text, *pair) for pair in lengths if sum(pair) <= len(text))
    patterns = (pickle.loads(table.record(each)) for key in keys for each in table.values(key))
    return [each for each in patterns if _fits(text, each)]


def _fits(text: str, pattern: str) -> bool:
    """Equal, but for whatever `text` has where a secret was removed from `pattern`."""
    if text == pattern:
        return True
    first, *rest = pattern.split(REDACTED)
    if not (rest and text.startswith(first) and text.endswith(rest[-1])):
        return False
    position, end = len(first), len(text) - len(rest[-1])
    for piece in rest[:-1]:
        start = text.find(piece, position, end)
        if start < 0 or not _IN_PLACE_OF_A_SECRET.fullmatch(text, position, start):
            return False
        position = start + len(piece)
    return position <= end and bool(_IN_PLACE_OF_A_SECRET.fullmatch(text, position, end))
