"""Reads one Compose file into values that know their place.

Anchors and merges are expanded and variables are filled in. A scalar stays text until it is read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.taskfile.nodes import NULLS, ConfigError
from tightbox.netpolicy.taskfile.yaml_reader import Element, parse_yaml
from tightbox.netpolicy.text import UNDECODABLE, decode

_RESET, _OVERRIDE = "!reset", "!override"

_TRUE, _FALSE = ("true", "yes", "on", "y"), ("false", "no", "off", "n", "")
_MAX_FILE = 1024 * 1024

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\$\$|\$({_NAME})|\$\{{({_NAME})(\}}|:?[-?+])|\$\{{")
# Compose passes over the character behind an opening brace.
_BRACE = re.compile(r"\{.?|\}|\n|\Z")
_MAX_INTERPOLATION_DEPTH = 16

_BOOLEAN = re.compile("true|True|TRUE|false|False|FALSE")
_INTEGER = re.compile(
    r"([-+]?)(0[xX][0-9a-fA-F]{1,15}|0[bB][01]{1,63}|0[oO]?[0-7]{1,21}|0|[1-9]\d{0,17})"
)
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,30}|[0-9]{1,18}(\.[0-9]{0,30})?)([eE][-+]?[0-9]{1,2})?")

_MAX_VALUES = 100_000
_MAX_DEPTH = 32
_YAML = "tag:yaml.org,2002:"
NOT_UNICODE = "This line is not valid Unicode, or has U+FFFD. Retype it, and save as UTF-8."

type KeyPath = tuple[str, ...]
type Data = str | list[Value] | dict[str, Value] | None


@dataclass(frozen=True, slots=True)
class Value:
    """A value with its place in a file. It is false if it is null or empty."""

    data: Data
    file: Path
    line: int
    key: str = ""
    """The nearest key above it, for messages."""
    clears: tuple[KeyPath, ...] = ()
    """What its !reset and !override tags take out of the mapping that it is merged over."""
    variables: tuple[str, ...] = ()
    """The caller's variables that its text names."""
    is_plain: bool = False
    """Whether it is a scalar that was written without quotes."""
    unset: tuple[str, ...] = ()
    """Those of its variables that had no value and no default."""

    def __bool__(self) -> bool:
        return self.data not in (None, "", [], {})

    def __getitem__(self, key: str) -> Value:
        """A missing key gives a null at this value's place."""
        return self.entries().get(key, Value(None, self.file, self.line, key))

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_typed(self) -> bool:
        """Whether YAML takes it for a number or a boolean."""
        return self.is_plain and _printed(self.text()) is not None

    def canonical(self) -> Value:
        """As Compose passes on a number or a boolean: 3.10 as 3.1, and True as true."""
        printed = _printed(self.data) if self.is_plain and isinstance(self.data, str) else None
        return self if printed is None else self.holding(printed)

    def about_variables(self) -> str:
        """The end of a message about its text, which variables may have made."""
        if self.unset:
            return f" These variables are not set, and were read as empty: {', '.join(self.unset)}."
        return f" It is made from {', '.join(self.variables)}." if self.variables else ""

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


def _printed(plain: str) -> str | None:
    """A number or a boolean as Go prints it. None for other text."""
    if _BOOLEAN.fullmatch(plain):
        return plain.lower()
    digits = plain if plain.startswith("_") else plain.replace("_", "")
    if whole := _INTEGER.fullmatch(digits):
        return str(int(whole[1] + re.sub(r"^0(?=\d)", "0o", whole[2]), 0))
    if not _FLOAT.fullmatch(digits):
        return None
    number = Decimal(repr(float(digits))).normalize()
    if -4 <= number.adjusted() < 6:
        return f"{number:f}"
    return f"{number.scaleb(-number.adjusted()):f}e{number.adjusted():+03}"


class Variables:
    """Fills variables into values, by Compose's rules of interpolation."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self.unset: set[str] = set()
        """Those that were used with no value and no default."""

    def interpolated(self, value: Value) -> Value:
        if "$" not in (text := value.text()):
            return value
        # Each name that the text uses, and whether it was missing.
        used: dict[str, bool] = {}
        result = self._expand(value, text, used, depth=0)
        unset = tuple(name for name, is_missing in used.items() if is_missing)
        self.unset.update(unset)
        return replace(value, data=result, variables=tuple(used), is_plain=False, unset=unset)

    def _expand(self, value: Value, text: str, used: dict[str, bool], *, depth: int) -> str:
        if depth > _MAX_INTERPOLATION_DEPTH:
            raise value.error(
                f"{value.key} has variables nested over {_MAX_INTERPOLATION_DEPTH} deep."
            )
        parts, at, size = [], 0, 0
        while token := _TOKEN.search(text, at):
            parts.append(text[at : token.start()])
            name, operator, at = token[1] or token[2], token[3] or "}", token.end()
            end = at if operator == "}" else _closing_brace(text, at)
            if token[0] == "${" or end < 0:
                raise value.error(f"{value.key} has a broken ${{...}}. For a plain $, write $$.")
            own = self.values.get(name) if name else "$"
            if name:
                used[name] = used.get(name) or (own is None and operator == "}")
            if operator != "}":
                other, at = text[at:end], end + 1
                is_set = bool(own) if operator.startswith(":") else own is not None
                if is_set == operator.endswith("+"):
                    own = self._expand(value, other, used, depth=depth + 1)
                    if operator.endswith("?"):
                        raise value.error(f"The variable {name} must be set. {own}".strip())
                else:
                    # It would be used on another machine.
                    for each in _TOKEN.finditer(other):
                        if inner := each[1] or each[2]:
                            used.setdefault(inner, False)
            parts.append(own or "")
            if (size := size + len(parts[-1])) > _MAX_FILE:
                raise value.error(f"{value.key} is over 1 MiB once its variables are filled in.")
        return "".join(parts) + text[at:]


def _closing_brace(text: str, at: int) -> int:
    """The one that pairs with a brace before `at`, or else the line's last, or else -1."""
    depth = 1
    for brace in _BRACE.finditer(text, at):
        if brace[0] in ("", "\n"):
            break
        depth += -1 if brace[0] == "}" else 1
        if not depth:
            return brace.start()
    return text.rfind("}", at, brace.start())


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise TaskError(path, [Problem(None, f"{error.strerror}. Check the name.")]) from None
    if len(data) > _MAX_FILE:
        raise TaskError(path, [Problem(None, "The file is over 1 MiB, too large to audit.")])
    return decode(data, errors="replace")


def read_file(path: Path, variables: Variables | None) -> list[Value]:
    """Return its documents. Compose merges them as it does files."""
    text, expander = text_of(path), _Expander(path, variables)
    try:
        documents = (expander.value(root, "", 0) for root in parse_yaml(text, _Builder(path)))
        return [each for each in documents if each or each.clears]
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
    """An alias shares the children of the node that it stands for, so nothing is expanded yet."""

    element: Element
    children: list[_Node]
    is_alias: bool = False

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
            raise TaskError(self._path, [Problem(element.line, NOT_UNICODE)])
        return _Node(element, list(children))

    def alias(self, anchor: str, target: _Node | None, line: int, depth: int) -> _Node:
        if target is None:
            raise TaskError(self._path, [Problem(line, f"*{anchor} refers to no finished anchor.")])
        return replace(target, is_alias=True)


@dataclass
class _Expander:
    """Expands aliases, merges and variables, and limits the size of the result."""

    path: Path
    variables: Variables | None
    count: int = 0

    def value(self, node: _Node, key: str, depth: int, *, has_tags: bool = True) -> Value:
        """Beneath an !override, only the tags within anchors act, and they clear nothing."""
        element, tag = node.element, node.element.tag
        value = Value(None, self.path, element.line, key)
        self.count += 1
        if self.count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise value.error("The file is too large or too deep once its aliases are expanded.")
        if tag not in ("", _RESET, _OVERRIDE) and not tag.startswith(_YAML):
            raise value.error(f"Compose has no tag {tag}. Put the value in quotes.")
        if tag == f"{_YAML}binary":
            raise value.error("tightbox does not read !!binary. Write the value as text.")
        if node.is_plain(*NULLS) and tag in ("", f"{_YAML}null"):
            return value
        if element.text is not None:
            scalar = replace(value, data=element.text, is_plain=element.is_plain and not tag)
            return self.variables.interpolated(scalar) if self.variables else scalar
        has_tags = (has_tags or node.is_alias) and tag != _OVERRIDE
        if element.is_mapping:
            return self._mapping(node, value, depth + 1, has_tags)
        kept = (each for each in node.children if not (has_tags and each.element.tag == _RESET))
        return value.holding([self.value(e, key, depth + 1, has_tags=has_tags) for e in kept])

    def _mapping(self, node: _Node, mapping: Value, depth: int, has_tags: bool) -> Value:
        own: dict[str, Value] = {}
        inherited: dict[str, Value] = {}
        clears: list[KeyPath] = []
        for key, child in node.pairs():
            place = replace(mapping, line=key.element.line)
            if (name := key.element.text) is None:
                raise place.error("A key is a list or a mapping. Put text with { or [ in quotes.")
            if name in own:
                raise place.error(f"{name} is repeated from line {own[name].line}.")
            if has_tags and child.element.tag in (_RESET, _OVERRIDE):
                clears.append((name,))
                # An anchor's value for the key then shows through.
                if child.element.tag == _RESET:
                    self.count += 1
                    continue
            value = self.value(child, name, depth, has_tags=has_tags)
            if key.is_plain("<<"):
                # A list has none, and so the tags of anchors in a list clear nothing.
                clears += value.clears * has_tags
                for donor in value.items():
                    inherited = donor.entries() | inherited
            else:
                clears += [(name, *path) for path in value.clears * has_tags]
                # A block starts on the line after its key, but people look for the key.
                own[name] = replace(value, line=key.element.line)
        return replace(mapping, data=inherited | own, clears=tuple(clears))
