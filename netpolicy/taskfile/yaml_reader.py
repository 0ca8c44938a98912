"""From a file, as an editor saved it, to text that a YAML parser accepts.

From text to nodes. Only YAML's event parser is used, so the file can construct nothing.

From Python values to nodes, so that what a program passes is read as a task file would be.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path

import yaml

from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.taskfile.nodes import ConfigError, Entry, Node, Source

MAX_FILE_BYTES = 4 * 1024 * 1024
UNDECODABLE = "\ufffd"

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Besides controls: line breaks that YAML obeys and editors do not show, and marks that reorder
# what is shown. Either could hide a rule from a reviewer.
_FORBIDDEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]",
)
_WIDE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_QUOTED_OR_WIDE_SPACE = re.compile(
    rf"""(?<![^\s\[{{,:])(?:"(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')|({_WIDE_SPACE.pattern})"""
)
_OPENS_TEXT_BLOCK = re.compile(r"[:-]\s+[|>][0-9+-]{0,2}\s*+(?:#|$)")

MAX_DEPTH = 32
MAX_VALUES = 250_000
MAX_CHARACTERS = 16_000_000

_TOO_DEEP = f"The task is nested more than {MAX_DEPTH} deep. Flatten it."
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89abAB]")
_UNQUOTED_STAR = re.compile(r"(?:^|[\s\[,])(\*(?![\w-]+(?:[\s,\]}]|$))[^\s,\]}]*)")
_UNQUOTED_IPV6 = re.compile(r"(?<![\"'])\[[0-9a-fA-F]*:[0-9a-fA-F:]+\](?::[0-9]+)?")

_NO_LINE = 0
_SCALARS = (str, int, float, IPv4Address, IPv4Network, IPv6Address, IPv6Network)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(
            None, 'There is no such file. Check the name, or make one with "tightbox init".'
        ) from None
    except OSError as error:
        raise ConfigError(None, f"{error.strerror}. Name a task file that you can read.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(None, f"The file is over {MAX_FILE_BYTES >> 20} MiB. Make it smaller.")

    # Undecodable bytes are harmless in a comment. The parser refuses them anywhere else.
    text = decode(data)
    if found := _FORBIDDEN.search(text):
        raise ConfigError(
            text.count("\n", 0, found.start()) + 1,
            f"This line has the control character U+{ord(found[0]):04X}. "
            "Remove it, and save the task as plain text.",
        )
    return _with_plain_spacing(text)


def decode(data: bytes) -> str:
    text = data.decode(_encoding_of(data), errors="replace")
    return re.sub("\r\r?\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")


def is_garbled(text: str, data: bytes) -> bool:
    """Whether `decode` met bytes that it could not read."""
    if UNDECODABLE in text:
        try:
            data.decode(_encoding_of(data))
        except UnicodeError:
            return True
    return False


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if data[1:2] == b"\0" else "utf-8"


def _with_plain_spacing(text: str) -> str:
    """Undo the spacing that web pages and editors add, but not in quotes or a block of text."""
    if "\t" not in text and not _WIDE_SPACE.search(text):
        return text
    lines = []
    block_indent = None
    for line in text.split("\n"):
        indent = len(line) - len(line.lstrip())
        if block_indent is not None and (indent > block_indent or not line.strip()):
            lines.append(_WIDE_SPACE.sub(" ", line[:indent]) + line[indent:])
            continue
        line = _QUOTED_OR_WIDE_SPACE.sub(lambda found: " " if found[1] else found[0], line)
        is_empty = line.lstrip()[:1] in ("", "#")
        opens_block = not is_empty and _OPENS_TEXT_BLOCK.search(line)
        block_indent = len(line) - len(line.lstrip(" -")) if opens_block else None
        lines.append(line.lstrip() if is_empty else line)
    return "\n".join(lines)


def parse_document(text: str, source: Source) -> Node:
    # JSON writes an emoji as a surrogate pair, which only the slow parser accepts.
    loader = yaml.SafeLoader if _SURROGATE_ESCAPE.search(text) else _FAST_LOADER
    try:
        return _Builder(yaml.parse(text, Loader=loader), source).document()
    except yaml.YAMLError as error:
        raise diagnose(error, text.split("\n")) from None
    except (ValueError, OverflowError):
        # PyYAML hands escapes and a directive's numbers to chr, decode and int unchecked.
        raise ConfigError(
            None, "An escape or a % directive is out of range. Correct it, or use single quotes."
        ) from None


class _Builder:
    """Counts an alias as what it stands for, so the limits hold for the expanded document."""

    def __init__(self, events: Iterator[yaml.Event], source: Source) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Node:
        roots = [
            self._node(event, 1) for event in self._events if isinstance(event, yaml.NodeEvent)
        ]
        roots = [root for root in roots if not root.is_null]
        if not roots:
            raise ConfigError(1, 'The task is empty. Start it with "version: 1".')
        if len(roots) > 1:
            raise ConfigError(roots[1].line, 'A second document starts here. Remove the "---".')
        return roots[0]

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", line, depth)
        if getattr(event, "tag", None):
            raise ConfigError(
                line, "YAML tags are not read. Put a value that starts with ! in quotes."
            )
        if isinstance(event, yaml.ScalarEvent):
            self._count(line, depth, len(event.value))
            node = Node(self._source, line, _checked(event.value, line), is_plain=not event.style)
        else:
            self._count(line, depth, 0)
            children = []
            while isinstance(child := next(self._events), yaml.NodeEvent):
                children.append(self._node(child, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                node = Node(self._source, line, _pair_up(children), is_mapping=True)
            else:
                node = Node(self._source, line, children)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, line: int, depth: int) -> Node:
        if anchor not in self._anchors:
            raise ConfigError(
                line,
                f"*{anchor} refers to no finished anchor. "
                f"If it is meant as text, write {quoted('*' + anchor)}.",
            )
        self._count_again(self._anchors[anchor], line, depth)
        return replace(self._anchors[anchor], line=line)

    def _count_again(self, node: Node, line: int, depth: int) -> None:
        if isinstance(node.value, str):
            self._count(line, depth, len(node.value))
            return
        self._count(line, depth, 0)
        for child in node.value:
            if isinstance(child, Entry):
                self._count(line, depth + 1, len(child.key))
            self._count_again(child.node if isinstance(child, Entry) else child, line, depth + 1)

    def _count(self, line: int, depth: int, characters: int) -> None:
        self._values += 1
        self._characters += characters
        if depth > MAX_DEPTH:
            raise ConfigError(line, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise ConfigError(
                line,
                f"The task has over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters "
                "once its aliases are expanded. Make it smaller.",
            )


def _checked(text: str, line: int) -> str:
    if text.isascii():
        return text
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if UNDECODABLE in text:
        raise ConfigError(line, "This line is not valid Unicode. Save the task as UTF-8.")
    return text


def _pair_up(children: list[Node]) -> list[Entry]:
    own, merged = [], []
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise ConfigError(
                key.line, "A key is a list or mapping. Put text with { or [ in quotes."
            )
        if not (key.is_plain and key.value == "<<"):
            own.append(Entry(key.value, key.line, value))
            continue
        for donor in value.items():
            if not donor.is_mapping:
                raise ConfigError(key.line, "<< merges only mappings. Give it the alias of one.")
            # Repeats within the donor would otherwise pass as overrides.
            merged += [
                Entry(name, node.line, node, is_merged=True)
                for name, node in donor.entries().items()
            ]
    return own + merged


def diagnose(error: yaml.YAMLError, lines: list[str]) -> ConfigError:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ConfigError(None, "The file is not YAML. Save the task as plain text.")
    index = min(error.problem_mark.line, len(lines) - 1)
    line = lines[index][:1000]
    opened = error.context_mark.line + 1 if error.context_mark else index + 1
    context = error.context or ""

    # The scanner reads ahead, so its own far higher limit can trip before ours.
    if "nesting" in f"{error.problem}":
        return ConfigError(index + 1, _TOO_DEEP)
    if "quoted scalar" in context:
        if "escape" in f"{error.problem}" or "hexdecimal" in f"{error.problem}":
            return ConfigError(index + 1, "A backslash starts a bad escape. Use single quotes.")
        return ConfigError(opened, "A quote opens here and never closes. Close it.")
    for number in range(max(index - 1, 0), index + 1):
        if lines[number].lstrip().startswith(("//", "/*")):
            return ConfigError(number + 1, 'This comment is not YAML. Start it with "#".')
    if star := _UNQUOTED_STAR.search(line):
        cause = f"YAML reads an unquoted * as an alias. Write {quoted(star[1])}, with the quotes."
    elif line.lstrip().startswith("```"):
        cause = "This line is a Markdown fence. Remove it, and the one at the other end."
    elif re.match(r"[ -]*\t", line):
        cause = "This line is indented with a tab, which YAML forbids. Indent with spaces."
    elif address := _UNQUOTED_IPV6.search(line):
        cause = f"YAML reads an unquoted [ as a list. Write {quoted(address[0])}, with the quotes."
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        cause = "This line has curly quotes. Use straight ones."
    elif re.match("\\s*[\u2013\u2014\u2022]", line):
        cause = 'This line starts with a dash or bullet that YAML does not know. Use "-".'
    elif "flow" in context:
        cause = f"The list or mapping from line {opened} breaks off. Check its commas and brackets."
    elif "simple key" in context:
        return ConfigError(opened, 'This line is not "key: value". Put ": " after the key.')
    else:
        cause = (
            f"This is not valid YAML ({error.problem}). "
            'Check the indentation, and that each key is followed by ": ".'
        )
    return ConfigError(index + 1, cause)


def node_of(value: object, source: Source, where: str) -> Node:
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
