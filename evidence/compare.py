"""Compares what two trials or snapshots recorded.

They are the same only if nothing differs and nothing is in doubt. A summary may be old, edited or
someone else's, so only fields of a known type are taken from it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import zip_longest
from pathlib import Path
from types import NoneType
from typing import Any, Literal

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.events import FORMAT_VERSION
from tightbox.evidence.folders import SUMMARY_NAME
from tightbox.evidence.patch import line_edits
from tightbox.evidence.redact import MAX_TEXT
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.verify import verify_trial

Entry = dict[str, Any]
Kind = Literal["trial", "snapshot"]

_Shape = dict[str, tuple[type, ...]]
_TEXT, _INTEGER = (str, NoneType), (int, NoneType)
_FACTS: _Shape = {
    "task": _TEXT,
    "baseline_digest": _TEXT,
    "ended_by": _TEXT,
    "exit_code": _INTEGER,
    "score": (int, float, NoneType),
}
_LISTS: dict[str, _Shape] = {
    "changes": {
        "path": (str,),
        "kind": (str,),
        "type": _TEXT,
        "mode": (int, str, NoneType),
        "size": _INTEGER,
        "sha256": _TEXT,
    },
    "commands": {
        "command": (str,),
        "kind": _TEXT,
        "user": _TEXT,
        "exit_code": _INTEGER,
        "timed_out": (bool, NoneType),
        "limit": _TEXT,
    },
    "destinations": {"host": (str,), "port": _INTEGER, "verdict": (str,), "count": (int,)},
    "packages": {"name": (str,), "version": _TEXT, "host": _TEXT, "verdict": (str,)},
}

LIST_TITLES = {
    "changes": "file changes",
    "commands": "commands",
    "destinations": "destinations",
    "packages": "packages",
}

# What pairs the entries of a list. Commands are paired by their order instead.
_IDENTITY = {
    "changes": ("path",),
    "destinations": ("host", "port", "verdict"),
    "packages": ("name",),
}
# A snapshot has not ended, so it has none of these.
_OUTCOME = ("ended_by", "exit_code", "score")

_Pair = tuple[Entry | None, Entry | None]


@dataclass(frozen=True, slots=True)
class Record:
    """`facts` and `lists` lack what was never recorded, which is not the same as none."""

    kind: Kind
    id: str
    facts: dict[str, Any]
    labels: dict[str, str]
    lists: dict[str, list[Entry]]
    omitted: dict[str, int]
    problems: tuple[str, ...] = ()
    """Why it does not verify."""


def trial_record(folder: Path) -> Record:
    try:
        summary = read_unverified(folder)
        if summary.get("v") != FORMAT_VERSION:
            raise EvidenceError(
                f"{SUMMARY_NAME} is not in format {FORMAT_VERSION}. It may need a newer tightbox."
            )
        return record_of("trial", summary, verify_trial(folder).problems)
    except EvidenceError as error:
        raise EvidenceError(f"{folder}: {error}") from None
    except OSError as error:
        raise EvidenceError(f"{folder}: {error.strerror}.") from None


def record_of(kind: Kind, summary: Mapping[str, Any], problems: tuple[str, ...] = ()) -> Record:
    """Checks a trial's or a snapshot's summary for shape."""
    source = SUMMARY_NAME if kind == "trial" else "The snapshot"
    try:
        facts = _fields(summary, _FACTS, "")
        return Record(
            kind,
            _fields(summary, {kind: (str,)}, "")[kind],
            {name: value for name, value in facts.items() if name in summary},
            _table(summary, "labels", str),
            {name: _list(summary[name], name) for name in _LISTS if summary.get(name) is not None},
            _table(summary, "omitted", int),
            problems,
        )
    except ValueError as error:
        raise EvidenceError(f"{source} is malformed: {error}.") from None


def _list(entries: object, name: str) -> list[Entry]:
    if not isinstance(entries, list | tuple):
        raise ValueError(f"{name} is not a list")
    return [_fields(entry, _LISTS[name], f"{name}[{at}].") for at, entry in enumerate(entries)]


def _table[Value](summary: Mapping[str, Any], name: str, kind: type[Value]) -> dict[str, Value]:
    table = summary.get(name) or {}
    if not isinstance(table, Mapping):
        raise ValueError(f"{name} is not an object")
    return _fields(table, dict.fromkeys(table, (kind,)), f"{name}.")


def _fields(entry: object, shape: _Shape, place: str) -> Entry:
    if not isinstance(entry, Mapping):
        raise ValueError(f"{place.removesuffix('.')} is not an object")
    fields = {name: entry.get(name) for name in shape}
    for name, value in fields.items():
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if not (isinstance(value, shape[name]) and is_finite):
            raise ValueError(
                f"{place}{name} {'has a bad value' if name in entry else 'is missing'}"
            )
    return fields


class DiffVerdict(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, slots=True)
class Section:
    """One list. Each difference is A's entry and B's; None where that side has none."""

    differences: list[_Pair]
    same: int


@dataclass(frozen=True, slots=True)
class Comparison:
    a: Record
    b: Record
    facts: list[str]
    """The names of those that differ."""
    sections: dict[str, Section]
    """Only the lists that both sides recorded."""
    caveats: list[str]

    @property
    def verdict(self) -> DiffVerdict:
        if self.facts or any(section.differences for section in self.sections.values()):
            return DiffVerdict.DIFFERENT
        return DiffVerdict.INCONCLUSIVE if self.caveats else DiffVerdict.SAME

    def as_dict(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "verdict": self.verdict,
            "caveats": self.caveats,
            "a": _describe(self.a),
            "b": _describe(self.b),
            "differing": self.facts,
            **dict.fromkeys(LIST_TITLES),
        }
        for name, section in self.sections.items():
            differences = [{"a": a, "b": b} for a, b in section.differences]
            report[name] = {"differences": differences, "same": section.same}
        return report


def compare(a: Record, b: Record) -> Comparison:
    sections, alike = {}, {}
    for name in LIST_TITLES:
        if name in a.lists and name in b.lists:
            both = a.lists[name], b.lists[name]
            pairs = list(_by_key(*both, _IDENTITY[name]) if name in _IDENTITY else _in_order(*both))
            differences = [pair for pair in pairs if not _are_alike(*pair)]
            alike[name] = [left for left, right in pairs if left and _are_alike(left, right)]
            sections[name] = Section(differences, len(alike[name]))
    facts = [
        name
        for name in ("baseline_digest", *_OUTCOME)
        if name in a.facts and name in b.facts and a.facts[name] != b.facts[name]
    ]
    caveats = [*_doubts("A", a), *_doubts("B", b), *_blind_spots(alike)]
    if "baseline_digest" in facts:
        caveats.append("The baselines differ, so files that neither side changed may differ too.")
    return Comparison(a, b, facts, sections, caveats)


def _describe(record: Record) -> dict[str, Any]:
    return {
        "kind": record.kind,
        "id": record.id,
        **record.facts,
        "labels": record.labels,
        "omitted": record.omitted,
        "problems": record.problems,
    }


def _are_alike(a: Entry | None, b: Entry | None) -> bool:
    return a is not None and b is not None and _substance(a) == _substance(b)


def _substance(entry: Entry) -> tuple[Any, ...]:
    # A folder's size depends on the file system, and on what it once held.
    ignored = "size" if entry.get("type") == "folder" else None
    return tuple(value for name, value in entry.items() if name != ignored)


def _in_order(a: list[Entry], b: list[Entry]) -> Iterator[_Pair]:
    keys = ([(each["kind"], each["user"], each["command"]) for each in side] for side in (a, b))
    at_a = at_b = 0
    for edit in line_edits(*keys):
        yield from zip(a[at_a : edit.old_start], b[at_b : edit.new_start], strict=True)
        yield from zip_longest(a[edit.old_start : edit.old_end], b[edit.new_start : edit.new_end])
        at_a, at_b = edit.old_end, edit.new_end
    yield from zip(a[at_a:], b[at_b:], strict=True)


def _by_key(a: list[Entry], b: list[Entry], key: tuple[str, ...]) -> Iterator[_Pair]:
    """A key may repeat: a package has versions, and redaction can make two names one."""
    shared = Counter(map(_substance, a)) & Counter(map(_substance, b))
    rest: defaultdict[tuple[str, ...], tuple[list[Entry], list[Entry]]]
    rest = defaultdict(lambda: ([], []))
    for side, entries in enumerate((a, b)):
        unmatched = shared.copy()
        for entry in entries:
            unmatched[_substance(entry)] -= 1
            if unmatched[_substance(entry)] < 0:
                rest[tuple(str(entry[name]) for name in key)][side].append(entry)
            elif side == 0:
                yield entry, entry
    for name in sorted(rest):
        yield from zip_longest(*rest[name])


def _doubts(side: str, record: Record) -> Iterator[str]:
    if record.problems:
        yield f"{side} does not verify: {record.problems[0]}"
    missing = [title for name, title in LIST_TITLES.items() if name not in record.lists]
    if record.facts.get("baseline_digest") is None:
        missing.insert(0, "baseline")
    if record.kind == "trial" and "score" not in record.facts:
        missing.append("score")
    if missing:
        yield f"{side} has no record of these, which were not compared: {', '.join(missing)}."
    for name, title in LIST_TITLES.items():
        if count := record.omitted.get(name):
            yield f"{side}'s list of {title} was cut: {count} did not fit."


def _blind_spots(alike: dict[str, list[Entry]]) -> Iterator[str]:
    unhashed = sum(
        each["kind"] != "removed" and each["type"] in ("file", "link") and not each["sha256"]
        for each in alike.get("changes", ())
    )
    if unhashed:
        yield f"Files that look alike but have no hash, so their contents may differ: {unhashed}."
    clipped = sum(
        len(each["command"]) >= MAX_TEXT // 2 and each["command"].endswith("...")
        for each in alike.get("commands", ())
    )
    if clipped:
        yield f"Commands that look alike but were clipped, so their ends may differ: {clipped}."
