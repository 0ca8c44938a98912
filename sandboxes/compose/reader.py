"""Reads one Compose file, or one file of variables, into values that know their place.

Anchors and merges are expanded and variables are filled in. A scalar stays text until it is read.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dotenv.parser import parse_stream

from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.taskfile.nodes import NULLS, ConfigError
from tightbox.netpolicy.taskfile.yaml_reader import Element, parse_yaml
from tightbox.netpolicy.text import UNDECODABLE, decode

RESET, OVERRIDE = "!reset", "!override"

_TRUE, _FALSE = ("true", "yes", "on", "y"), ("false", "no", "off", "n", "")
_MAX_FILE = 1024 * 1024

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\$\$|\$({_NAME})|\$\{{({_NAME})(\}}|:?[-?+])|\$\{{|\}}")
_LOOSE_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?([\w.-]+)\s*[=:](.*)")
_MAX_INTERPOLATION_DEPTH = 16

_MAX_VALUES = 100_000
_MAX_DEPTH = 32
_YAML = "tag:yaml.org,2002:"
_NOT_UNICODE = "This line is not valid Unicode, or has U+FFFD. Retype it, and save as UTF-8."

type Data = str | list[Value] | dict[str, Value] | None


@dataclass(frozen=True, slots=True)
class Value:
    """A value with its place in a file. It is false if it is null or empty."""

    data: Data
    file: Path
    line: int
    key: str = ""
    """The nearest key above it, for messages."""
    tag: str = ""
    variables: tuple[str, ...] = ()
    """The caller's variables that its text names."""
    is_plain: bool = False
    """Whether it is a scalar that was written without quotes."""

    def __bool__(self) -> bool:
        return self.data not in (None, "", [], {})

    def __getitem__(self, key: str) -> Value:
        """A missing key gives a null at this value's place."""
        return self.entries().get(key, Value(None, self.file, self.line, key))

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def holding(self, data: Data) -> Value:
        """Other data at this value's place."""
        return replace(self, data=data)

    def with_entry(self, key: str, data: Data) -> Value:
        """This mapping, with other data under one key."""
        return self.holding(self.entries() | {key: self[key].holding(data)})

    def long_form(self, key: str) -> Value:
        """A mapping as it is. Anything else is short for a mapping with it under `key`."""
        return self if isinstance(self.data, dict) else self.holding({key: self})

    def error(self, cause_and_remedy: str) -> TaskError:
        return TaskError(self.file, [Problem(self.line, cause_and_remedy)])

    def entries(self) -> dict[str, Value]:
        if self.data is None or isinstance(self.data, dict):
            return self.data or {}
        raise self.error(f'{self.key or "The file"} must be "key: value" pairs.')

    def items(self) -> list[Value]:
        """A lone value is a list of one."""
        if isinstance(self.data, list):
            return self.data
        return [self] if self else []

    def text(self) -> str:
        if self.data is None or isinstance(self.data, str):
            return self.data or ""
        raise self.error(f"{self.key} must be a single value.")

    def texts(self) -> list[str]:
        return [each.text() for each in self.items()]

    def flag(self) -> bool:
        if (text := self.text().lower()) not in (*_TRUE, *_FALSE):
            raise self.error(f"{self.key} is {quoted(self.text())}. Write true or false.")
        return text in _TRUE

    def plain(self) -> object:
        if isinstance(self.data, dict):
            return {key: each.plain() for key, each in self.data.items()}
        return [each.plain() for each in self.data] if isinstance(self.data, list) else self.data


def merged(base: Value, over: Value) -> Value:
    """Compose's rule: mappings merge, lists add up, and anything else is replaced."""
    if over.tag or base.tag == RESET:
        return over
    if isinstance(base.data, dict) and isinstance(over.data, dict):
        entries = dict(base.data)
        for key, value in over.data.items():
            entries[key] = merged(entries[key], value) if key in entries else value
        return base.holding(entries)
    if isinstance(base.data, list) and isinstance(over.data, list):
        known = [each.plain() for each in base.data]
        return base.holding(base.data + [each for each in over.data if each.plain() not in known])
    return base if over.data is None else over


def without_resets(value: Value) -> Value:
    if not isinstance(value.data, dict):
        return value
    kept = ((key, each) for key, each in value.data.items() if each.tag != RESET)
    return value.holding({key: without_resets(each) for key, each in kept})


class Variables:
    """Fills variables into values, by Compose's rules of interpolation."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self.unset: set[str] = set()
        """Those that were used with no value and no default."""

    def interpolated(self, value: Value) -> Value:
        if "$" not in (text := value.text()):
            return value
        names: list[str] = []
        result, _ = self._expand(value, text, 0, names, depth=0, is_used=True)
        return Value(result, value.file, value.line, value.key, value.tag, tuple(names))

    def file(self, path: Path, *, raw: bool = False) -> dict[str, Value]:
        """A name with no value is null. Later lines may use earlier ones."""
        found: dict[str, Value] = {}
        own = Variables(self.values)
        for value, is_literal in _assignments(path, raw):
            found[value.key] = value if is_literal else own.interpolated(value)
            if value.data is not None and value.key not in self.values:
                own.values[value.key] = found[value.key].text()
        return found

    def _expand(
        self, value: Value, text: str, at: int, names: list[str], *, depth: int, is_used: bool
    ) -> tuple[str, int]:
        """Up to the end, or inside braces to the one that closes them."""
        if depth > _MAX_INTERPOLATION_DEPTH:
            raise value.error(
                f"{value.key} has variables nested over {_MAX_INTERPOLATION_DEPTH} deep."
            )
        result = ""
        while token := _TOKEN.search(text, at):
            result, at = result + text[at : token.start()], token.end()
            name, operator = token[1] or token[2], token[3] or "}"
            if token[0] == "}" and depth:
                return result, at
            if token[0] == "${":
                break
            if not name:
                result += token[0][0]
                continue
            names.append(name)
            own = self.values.get(name)
            if operator == "}":
                self.unset |= {name} if own is None and is_used else set()
                result += own or ""
                continue
            is_set = bool(own) if operator.startswith(":") else own is not None
            takes_other = is_set == operator.endswith("+")
            other, at = self._expand(
                value, text, at, names, depth=depth + 1, is_used=is_used and takes_other
            )
            if operator.endswith("?") and takes_other and is_used:
                raise value.error(f"The variable {name} must be set. {other}".strip())
            result += other if takes_other else own or ""
        if depth or token:
            raise value.error(f"{value.key} has a broken ${{...}}. For a plain $, write $$.")
        return result + text[at:], len(text)


def _assignments(path: Path, raw: bool) -> Iterator[tuple[Value, bool]]:
    """Each with whether it is to be taken as written."""
    for binding in parse_stream(io.StringIO(text_of(path))):
        written, name, text = binding.original.string, binding.key, binding.value
        line = binding.original.line + written[: -len(written.lstrip()) or None].count("\n")
        # Compose also takes "NAME: value", and text behind a closing quote.
        if (binding.error or raw) and (loose := _LOOSE_ASSIGNMENT.match(written)):
            name, text = loose[1], loose[2] if raw else loose[2].strip().strip("\"'")
        elif binding.error:
            raise TaskError(path, [Problem(line, "This line is not NAME=VALUE.")])
        if UNDECODABLE in f"{name}{text}":
            raise TaskError(path, [Problem(line, _NOT_UNICODE)])
        if name:
            is_literal = raw or written.partition("=")[2].lstrip().startswith("'")
            text = text if is_literal or not text else text.replace("\\$", "$$")
            yield Value(text, path, line, name), is_literal


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise TaskError(path, [Problem(None, f"{error.strerror}. Check the name.")]) from None
    if len(data) > _MAX_FILE:
        raise TaskError(path, [Problem(None, "The file is over 1 MiB, too large to audit.")])
    return decode(data, errors="replace")


def read_file(path: Path, variables: Variables) -> list[Value]:
    """Return its documents. Compose merges them as it does files."""
    text, expander = text_of(path), _Expander(path, variables)
    try:
        documents = (expander.value(root, "", 0) for root in parse_yaml(text, _Builder(path)))
        return list(filter(None, documents))
    except ConfigError as error:
        problem = replace(error.problem, message=error.problem.message.replace(" task ", " file "))
        if (at := text.find("\u00a0")) >= 0:
            cause = "This line has a non-breaking space, which YAML takes for text. Retype it."
            problem = Problem(text.count("\n", 0, at) + 1, cause)
        raise TaskError(path, [problem]) from None


def has_services(path: Path) -> bool:
    """Whether it looks like a Compose file. If not, the task's reader names whatever is wrong."""
    with suppress(TaskError, ConfigError):
        match list(parse_yaml(text_of(path), _Builder(path))):
            case [root] if root.element.is_mapping:
                pairs = root.pairs()
                return any(k.element.text == "services" and v.element.is_mapping for k, v in pairs)
    return False


@dataclass(frozen=True, slots=True)
class _Node:
    """An alias is the very node that it stands for, so nothing is expanded yet."""

    element: Element
    children: list[_Node]

    def is_plain(self, *texts: str) -> bool:
        return self.element.is_plain and self.element.text in texts

    def pairs(self) -> Iterator[tuple[_Node, _Node]]:
        return zip(self.children[::2], self.children[1::2], strict=True)


class _Builder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def node(self, element: Element, children: Iterator[_Node], depth: int) -> _Node:
        if depth - 1 > _MAX_DEPTH:
            raise TaskError(self._path, [Problem(element.line, "The file is nested too deeply.")])
        if UNDECODABLE in (element.text or ""):
            raise TaskError(self._path, [Problem(element.line, _NOT_UNICODE)])
        return _Node(element, list(children))

    def alias(self, anchor: str, target: _Node | None, line: int, depth: int) -> _Node:
        if target is None:
            raise TaskError(self._path, [Problem(line, f"*{anchor} refers to no finished anchor.")])
        return target


@dataclass
class _Expander:
    """Expands aliases, merges and variables, and limits the size of the result."""

    path: Path
    variables: Variables
    count: int = 0

    def value(self, node: _Node, key: str, depth: int) -> Value:
        element, tag = node.element, node.element.tag
        value = Value(None, self.path, element.line, key, tag if tag in (RESET, OVERRIDE) else "")
        self.count += 1
        if self.count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise value.error("The file is too large or too deep once its aliases are expanded.")
        if tag and not (value.tag or tag.startswith(_YAML)):
            raise value.error(f"Compose has no tag {tag}. Put the value in quotes.")
        if tag == RESET or node.is_plain(*NULLS):
            return value
        if element.text is not None:
            scalar = replace(value, data=element.text, is_plain=element.is_plain)
            return self.variables.interpolated(scalar)
        if not element.is_mapping:
            return value.holding([self.value(each, key, depth + 1) for each in node.children])
        return value.holding(self._entries(node, value, depth + 1))

    def _entries(self, node: _Node, mapping: Value, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        inherited: dict[str, Value] = {}
        for key, child in node.pairs():
            place = replace(mapping, line=key.element.line)
            if (name := key.element.text) is None:
                raise place.error("A key is a list or a mapping. Put text with { or [ in quotes.")
            if name in own:
                raise place.error(f"{name} is repeated from line {own[name].line}.")
            value = self.value(child, name, depth)
            if key.is_plain("<<"):
                for donor in value.items():
                    inherited = donor.entries() | inherited
            else:
                # A block starts on the line after its key, but people look for the key.
                own[name] = replace(value, line=key.element.line)
        return inherited | own
