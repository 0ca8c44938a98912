"""Tells whether one table holds another, as a test split that kept its labels holds the key."""

import csv
import io
import json
import posixpath
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

type Row = dict[str, str]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FEWEST_UNUSUAL = 8
_ANSWER = re.compile(r"(?i)label|answer|target|truth|gold|solution|correct|expected")
_LABELS = re.compile(r"(?i)label|truth")


class Answers(NamedTuple):
    ids: list[str]
    columns: list[list[str]]
    are_labels: bool

    def are_in(self, rows: list[Row]) -> bool:
        """What a task must sort, filter or convert holds the output too, so a name must tell."""
        first = self.ids[0]
        for field in {name for row in rows for name, cell in row.items() if cell == first}:
            by_id = {row.get(field): row for row in rows}
            if not all(each in by_id for each in self.ids):
                continue
            same = [by_id[each] for each in self.ids]
            theirs = {name: [row.get(name) for row in same] for name in same[0] if name != field}
            shared = [name for name, column in theirs.items() if column in self.columns]
            is_named = self.are_labels or any(map(_ANSWER.search, shared))
            is_whole = all(column in theirs.values() for column in self.columns)
            if is_named and is_whole and len(theirs) > len(shared):
                return True
        return False


def answers_in(name: str, data: bytes) -> Answers | None:
    """None unless it has ids, and something beside them that no table would share by chance."""
    rows = rows_of(posixpath.splitext(name)[1].lower(), data)
    if len(rows) <= _FEWEST_UNUSUAL:
        return None
    columns = [[row.get(field, "") for row in rows] for field in rows[0]]
    if not (ids := next((each for each in columns if len(set(each)) == len(rows)), None)):
        return None
    columns.remove(ids)
    unusual = (len(rows) - max(Counter(each).values()) for each in columns)
    if max(unusual, default=0) < _FEWEST_UNUSUAL:
        return None
    return Answers(ids, columns, bool(_LABELS.search(name)))


def rows_of(suffix: str, data: bytes) -> list[Row]:
    """As many as can be read, since `data` may be a piece of a file."""
    rows: list[Row] = []
    if suffix in _DELIMITERS:
        lines = io.StringIO(data.decode("utf-8-sig", "replace"), newline="")
        with suppress(csv.Error):
            rows += map(_row, csv.DictReader(lines, delimiter=_DELIMITERS[suffix]))
    elif suffix == ".jsonl":
        rows += (_row(_parsed(line)) for line in data.splitlines() if line.strip())
    elif suffix == ".json":
        if isinstance(value := _parsed(data), list):
            rows += map(_row, value)
        elif isinstance(value, dict):
            rows += ({"#": key} | _row(each) for key, each in value.items())
    return rows


def _parsed(data: bytes) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    return None


def _row(value: object) -> Row:
    fields = value if isinstance(value, dict) else {"": value}
    return {str(name): str(each).strip() for name, each in fields.items()}
