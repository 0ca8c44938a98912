"""One Compose file as values: anchors expanded, variables filled in, nothing constructed.

The values of a Compose file, each with its place. A scalar stays text until it is read.

Compose's interpolation, and its files of variables.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from dotenv.parser import parse_stream

from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.taskfile.yaml_reader import decode, diagnose

RESET, OVERRIDE = "!reset", "!override"

_FLAGS = dict.fromkeys(("true", "yes", "on", "y"), True) | dict.fromkeys(
    ("false", "no", "off", "n"), False
)

MAX_FILE = 1024 * 1024

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\$\$|\$({_NAME})|\$\{{({_NAME})(\}}|:?[-?+])|\$\{{|\}}")
_LOOSE_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?([\w.-]+)\s*[=:](.*)")
_MAX_INTERPOLATION_DEPTH = 16

_MAX_VALUES = 100_000
_MAX_DEPTH = 32
_YAML = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")
# libyaml takes what Compose's own parser takes, such as a tab before a comment.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

type Data = str | list[Value] | dict[str, Value] | None


@dataclass(frozen=True, slots=True)
class Value:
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
        return replace(self, data=data)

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
        if (flag := _FLAGS.get(self.text().lower() or "no")) is None:
            raise self.error(f"{self.key} is {quoted(self.text())}. Write true or false.")
        return flag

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


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise TaskError(path, [Problem(None, f"{error.strerror}. Check the name.")]) from None
    if len(data) > MAX_FILE:
        raise TaskError(path, [Problem(None, "The file is over 1 MiB, too large to audit.")])
    return decode(data)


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
        if name:
            is_literal = raw or written.partition("=")[2].lstrip().startswith("'")
            text = text if is_literal or not text else text.replace("\\$", "$$")
            yield Value(text, path, line, name), is_literal


class Variables:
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


@dataclass(slots=True)
class _Node:
    event: yaml.NodeEvent
    children: list[_Node] = field(default_factory=list)

    @property
    def line(self) -> int:
        return self.event.start_mark.line + 1 if self.event.start_mark else 1

    def is_plain(self, *texts: str) -> bool:
        event = self.event
        return isinstance(event, yaml.ScalarEvent) and not event.style and event.value in texts


def read_file(path: Path, variables: Variables) -> list[Value]:
    """Its documents. Compose merges them as it does files."""
    text = text_of(path)
    reader = _Reader(path, variables, yaml.parse(text, Loader=_LOADER))
    try:
        return list(filter(None, reader.documents()))
    except yaml.YAMLError as error:
        problem = diagnose(error, text.split("\n")).problem
        problem = replace(problem, message=problem.message.replace(" task ", " file "))
        if (at := text.find("\u00a0")) >= 0:
            cause = "This line has a non-breaking space, which YAML takes for text. Retype it."
            problem = Problem(text.count("\n", 0, at) + 1, cause)
        raise TaskError(path, [problem]) from None


class _Reader:
    def __init__(self, path: Path, variables: Variables, events: Iterator[yaml.Event]) -> None:
        self._path = path
        self._variables = variables
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._count = 0

    def documents(self) -> Iterator[Value]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(self._node(event, 0), "", 0)

    def _node(self, event: yaml.NodeEvent, depth: int) -> _Node:
        node = _Node(event)
        place = Value(None, self._path, node.line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(f"*{event.anchor} refers to no finished anchor.")
            return self._anchors[event.anchor]
        if depth > _MAX_DEPTH:
            raise place.error("The file is nested too deeply.")
        if not isinstance(event, yaml.ScalarEvent):
            while isinstance(child := next(self._events), yaml.NodeEvent):
                node.children.append(self._node(child, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _value(self, node: _Node, key: str, depth: int) -> Value:
        tag = getattr(node.event, "tag", None) or ""
        value = Value(None, self._path, node.line, key, tag if tag in (RESET, OVERRIDE) else "")
        self._count += 1
        if self._count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise value.error("The file is too large or too deep once its aliases are expanded.")
        if tag and not (value.tag or tag.startswith(_YAML)):
            raise value.error(f"Compose has no tag {tag}. Put the value in quotes.")
        if tag == RESET or node.is_plain(*_NULLS):
            return value
        if isinstance(node.event, yaml.ScalarEvent):
            scalar = replace(value, data=node.event.value, is_plain=not node.event.style)
            return self._variables.interpolated(scalar)
        if isinstance(node.event, yaml.SequenceStartEvent):
            return value.holding([self._value(each, key, depth + 1) for each in node.children])
        return value.holding(self._entries(node, value, depth + 1))

    def _entries(self, node: _Node, mapping: Value, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        inherited: dict[str, Value] = {}
        for key, child in zip(node.children[::2], node.children[1::2], strict=True):
            place = replace(mapping, line=key.line)
            if not isinstance(key.event, yaml.ScalarEvent):
                raise place.error("A key is a list or a mapping. Put text with { or [ in quotes.")
            if (name := key.event.value) in own:
                raise place.error(f"{name} is repeated from line {own[name].line}.")
            value = self._value(child, name, depth)
            if key.is_plain("<<"):
                for donor in value.items():
                    inherited = donor.entries() | inherited
            else:
                # A block starts on the line after its key, but people look for the key.
                own[name] = replace(value, line=key.line)
        return inherited | own
