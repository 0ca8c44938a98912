"""The values of a task file, each with its place, and the ways to read one.

A scalar stays text until the key it belongs to says what it is, so YAML never turns `no` into
False or `010` into 8. A reader raises `ConfigError`; `Node.each` and `Section.read` collect it and
carry on, so that one run reports every problem.
"""

from __future__ import annotations

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import cast

from tightbox.netpolicy.errors import Problem, quoted, shortened
from tightbox.netpolicy.taskfile.keys import Table

MAX_DEPTH = 32
_MAX_WORD_LENGTH = 4096

_CURLY_QUOTED = re.compile("[\u2018\u2019\u201c-\u201e](.*)[\u2018\u2019\u201c\u201d]", re.DOTALL)
NULLS = ("", "~", "null", "Null", "NULL")
_NO_LINE = 0
_SCALARS = (str, int, float, IPv4Address, IPv4Network, IPv6Address, IPv6Network)
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ConfigError(Exception):
    """One problem in a file. `Source.collect_errors` gathers these into a `TaskError`."""

    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(line, message)


@dataclass(slots=True)
class Source:
    """What the nodes of one file share."""

    folder: Path
    problems: list[Problem] = field(default_factory=list)
    paths: list[tuple[Node, Path]] = field(default_factory=list, repr=False, compare=False)
    """The host paths that were read, before their links were resolved."""

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.problems.append(error.problem)


@dataclass(frozen=True, slots=True)
class Node:
    source: Source
    line: int
    value: str | list[Node] | list[Entry]
    is_mapping: bool = False
    is_plain: bool = False  # A scalar written without quotes.
    where: str = ""  # Such as network.allow[0].ports.

    @property
    def is_null(self) -> bool:
        return self.is_plain and self.value in NULLS

    def error(self, cause_and_remedy: str) -> ConfigError:
        return ConfigError(self.line, f"{self.where or 'The task'} {cause_and_remedy}")

    def bad_value(self, cause_and_remedy: str) -> ConfigError:
        return self.error(f"is {quoted(str(self.value).strip())}, {cause_and_remedy}")

    def text(self) -> str:
        """The scalar exactly as typed."""
        text = self._scalar()
        if self.is_plain and (curly := _CURLY_QUOTED.fullmatch(text)):
            raise self.error(f"is in curly quotes. Use straight ones: {quoted(curly[1])}.")
        return text

    def word(self) -> str:
        """The scalar without the spaces, curly quotes and invisible marks that pasting adds."""
        word = "" if self.is_null else _tidy(self._scalar())
        if not word:
            raise self.error("is blank. Give it a value, or remove it.")
        if len(word) > _MAX_WORD_LENGTH:
            raise self.error(f"is over {_MAX_WORD_LENGTH} characters long. Shorten it.")
        if any(unicodedata.category(char) == "Cc" for char in word):
            raise self.bad_value("which has a control character. Write it on one line.")
        return word

    def choice(self, options: Collection[str]) -> str:
        word = _fold(self.word())
        for option in options:
            if _fold(option) == word:
                return option
        raise self.bad_value(f"which is not known. {suggestion(word, options)}")

    def flag(self) -> bool:
        flag = FLAGS.get(self.word().lower())
        if flag is None:
            raise self.bad_value("which is neither true nor false. Write one of those.")
        return flag

    def integer(self, span: range) -> int:
        word, lowest, highest = self.word(), span[0], span[-1]
        if not (re.fullmatch(r"[0-9]{1,9}", word) and int(word) in span):
            raise self.bad_value(f"which is not valid. Write a number from {lowest} to {highest}.")
        return int(word)

    def host_path(self) -> Path:
        """A path on the host, made absolute and with its links resolved."""
        try:
            written = self.source.folder / Path(self.word()).expanduser()
            real = Path(os.path.realpath(written))
            self.source.paths.append((self, written))
            return real
        except RuntimeError:
            raise self.bad_value("whose home folder is not known. Write the whole path.") from None
        except UnicodeError:
            raise self.bad_value("which this locale cannot spell. Use a UTF-8 locale.") from None

    def items(self) -> list[Node]:
        """The entries of a list. A lone value is a list of one, and null a list of none."""
        if self.is_null:
            return []
        nodes = [self] if self.is_mapping or isinstance(self.value, str) else self.value
        return [
            replace(node, where=f"{self.where}[{index}]")
            for index, node in enumerate(nodes)
            if isinstance(node, Node)
        ]

    def each[T](self, read: Callable[[Node], T]) -> tuple[T, ...]:
        values = []
        for item in self.items():
            with self.source.collect_errors():
                values.append(read(item))
        return tuple(values)

    def entries(self, spell: Callable[[str], str] = str) -> dict[str, Node]:
        """The values of a mapping, by their keys as `spell` gives them."""
        if self.is_null:
            return {}
        if not self.is_mapping:
            found = quoted(self.value) if isinstance(self.value, str) else "a list"
            raise self.error(f'is {found}. Write "key: value" pairs, with a space after ":".')
        found_at: dict[str, Entry] = {}
        values = {}
        for entry in (entry for entry in self.value if isinstance(entry, Entry)):
            key = spell(entry.key)
            where = f"{self.where}.{shortened(key)}".removeprefix(".")
            first = found_at.setdefault(key, entry)
            if first is entry:
                # A block starts on the line after its key, but people look for the key.
                values[key] = replace(entry.node, where=where, line=entry.line)
            elif not entry.is_merged:
                origin = f" from line {first.line}" if first.line else ""
                repeat = f"{where} is repeated{origin}. Merge the two."
                self.source.problems.append(Problem(entry.line, repeat))
        return values

    def section(self, keys: Table) -> Section:
        """Read a mapping with declared keys, or the bare value that is short for one."""
        node = self
        if not self.is_mapping and (short := [name for name in keys if keys[name].short]):
            entry = Entry(short[0], self.line, self)
            node = replace(self, value=[entry], is_mapping=True, is_plain=False)
        values = node.entries(_fold)
        strays = [key for key in values if key not in keys]
        for key in strays:
            if re.match(r"\w+[:=]", key):
                cause = 'is not a known key. Write "key: value", with a space after ":".'
            elif "." in key:
                cause = f'is not a known key. For a host, write "{key}:PORT" or "host: {key}".'
            else:
                cause = f"is not a known key. {suggestion(key, keys)}"
            self.source.problems.append(values.pop(key).error(cause).problem)
        return Section(node, keys, values)

    def _scalar(self) -> str:
        if not isinstance(self.value, str):
            found = "a mapping" if self.is_mapping else "a list"
            raise self.error(f"is {found}. Write a single value, in quotes if it has : [ or {{.")
        return self.value


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    line: int
    node: Node
    is_merged: bool = False  # Brought in by <<, so an earlier entry overrides it.


@dataclass(frozen=True, slots=True)
class Section:
    """A mapping whose keys are declared. Asking for any other is a bug, and raises `KeyError`."""

    node: Node
    keys: Table
    values: dict[str, Node]

    def __contains__(self, key: str) -> bool:
        if key not in self.keys:
            raise KeyError(f"{key} is not declared.")
        return key in self.values

    def __getitem__(self, key: str) -> Node:
        if key not in self:
            raise self.node.error(f'has no "{key}". Add one.')
        return self.values[key]

    def read[T, D](self, key: str, read: Callable[[Node], T], default: D) -> T | D:
        if key in self:
            with self.node.source.collect_errors():
                return read(self[key])
        return default

    def each[T](self, key: str, read: Callable[[Node], T]) -> tuple[T, ...]:
        return self.read(key, lambda node: node.each(read), ())

    # These four take the form and the default from the key's declaration.

    def section(self, key: str) -> Section:
        table = cast(Table, self.keys[key].form)
        return self.read(key, lambda node: node.section(table), Section(self.node, table, {}))

    def choice(self, key: str) -> str:
        options, default = cast(tuple[str, ...], self.keys[key].form), self.keys[key].default
        if self.keys[key].required:
            return self[key].choice(options)
        return self.read(key, lambda node: node.choice(options), str(default or ""))

    def integer(self, key: str) -> int:
        span, default = cast(range, self.keys[key].form), self.keys[key].default
        return self.read(key, lambda node: node.integer(span), int(default or 0))

    def flag(self, key: str) -> bool:
        return self.read(key, Node.flag, bool(self.keys[key].default))


def suggestion(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the closest option, or else all of them."""
    known = list(options)
    if close := closest(word, known):
        return f'Did you mean "{close}"?'
    return f"Use one of: {', '.join(known)}."


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def _tidy(text: str) -> str:
    text = text.strip().strip("\u200b\u200e\u200f\u2060\ufeff").strip()
    curly = _CURLY_QUOTED.fullmatch(text)
    return curly[1].strip() if curly else text


def _fold(key: str) -> str:
    return unicodedata.normalize("NFKC", _tidy(key)).lower().replace("-", "_")


def node_of(value: object, source: Source, where: str) -> Node:
    """Convert what a program passes, so that it is read as a task file would be."""

    def convert(value: object, place: str, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise ConfigError(None, f"{where} is nested more than {MAX_DEPTH} deep. Flatten it.")
        if value is None:
            return Node(source, _NO_LINE, "", is_plain=True, where=place)
        if isinstance(value, _SCALARS):
            return Node(source, _NO_LINE, str(value), where=place)
        if isinstance(value, Mapping):
            entries = [
                Entry(str(key), _NO_LINE, convert(item, f"{place}.{key}", depth + 1))
                for key, item in value.items()
            ]
            return Node(source, _NO_LINE, entries, is_mapping=True, where=place)
        if isinstance(value, list | tuple):
            items = [convert(item, f"{place}[{n}]", depth + 1) for n, item in enumerate(value)]
            return Node(source, _NO_LINE, items, where=place)
        raise ConfigError(
            None, f"{place} is of type {type(value).__name__}. Pass a str, number, dict or list."
        )

    return convert(value, where, 1)
