"""Reads a task, a ceiling or an alarms file into nodes, within fixed limits.

These files are reviewed by people, so whatever could hide a rule is refused: control characters,
YAML tags and a second document.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.taskfile.nodes import MAX_DEPTH, ConfigError, Entry, Node, Source
from tightbox.netpolicy.taskfile.yaml_reader import TOO_DEEP, Element, parse_yaml
from tightbox.netpolicy.text import UNDECODABLE, decode

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_VALUES = 250_000
_MAX_CHARACTERS = 16_000_000

# Besides controls: line breaks that YAML obeys and editors do not show, and marks that reorder
# what is shown. Either could hide a rule from a reviewer.
_FORBIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
_WIDE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_QUOTED_OR_WIDE_SPACE = re.compile(
    rf"""(?<![^\s\[{{,:])(?:"(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+')|({_WIDE_SPACE.pattern})"""
)
_OPENS_TEXT_BLOCK = re.compile(r"[:-]\s+[|>][0-9+-]{0,2}\s*+(?:#|$)")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89abAB]")


def load_file[T](path: Path, read: Callable[[Node], T], reword: Callable[[str], str] = str) -> T:
    """Return what `read` makes of the file, or raise `TaskError` with every problem."""
    source = Source(folder=Path(os.path.realpath(path.parent)))
    with source.collect_errors():
        result = read(_parse(_read_text(path), source))
        if not source.problems:
            return result
    raise TaskError(path, [Problem(each.line, reword(each.message)) for each in source.problems])


def line_of_key(path: Path, *keys: str) -> int | None:
    """The line of the deepest of these nested keys that the file spells out."""
    line = None
    with suppress(ConfigError):
        node = _parse_again(_read_text(path))
        for key in keys:
            own = (each for each in node.value if isinstance(each, Entry) and not each.is_merged)
            if not (entry := next((each for each in own if each.key == key), None)):
                break
            node, line = entry.node, entry.line
    return line


@lru_cache(maxsize=1)
def _parse_again(text: str) -> Node:
    return _parse(text, Source(Path()))


def _read_text(path: Path) -> str:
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

    text = decode(data, errors="replace")
    if found := _FORBIDDEN.search(text):
        raise ConfigError(
            text.count("\n", 0, found.start()) + 1,
            f"This line has the control character U+{ord(found[0]):04X}. "
            "Remove it, and save the task as plain text.",
        )
    return _with_plain_spacing(text)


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


def _parse(text: str, source: Source) -> Node:
    # JSON writes an emoji as a surrogate pair, which libyaml refuses.
    documents = parse_yaml(text, _Builder(source), use_libyaml=not _SURROGATE_ESCAPE.search(text))
    roots = [root for root in documents if not root.is_null]
    if not roots:
        raise ConfigError(1, 'The task is empty. Start it with "version: 1".')
    if len(roots) > 1:
        raise ConfigError(roots[1].line, 'A second document starts here. Remove the "---".')
    return roots[0]


class _Builder:
    """Counts an alias as what it stands for, so the limits hold for the expanded document."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._values = 0
        self._characters = 0

    def node(self, element: Element, children: Iterator[Node], depth: int) -> Node:
        line = element.line
        if element.tag:
            raise ConfigError(
                line, "YAML tags are not read. Put a value that starts with ! in quotes."
            )
        self._count(line, depth, len(element.text or ""))
        if element.text is not None:
            return Node(self._source, line, _checked(element.text, line), is_plain=element.is_plain)
        if element.is_mapping:
            return Node(self._source, line, _pair_up(list(children)), is_mapping=True)
        return Node(self._source, line, list(children))

    def alias(self, anchor: str, target: Node | None, line: int, depth: int) -> Node:
        if target is None:
            raise ConfigError(
                line,
                f"*{anchor} refers to no finished anchor. "
                f"If it is meant as text, write {quoted('*' + anchor)}.",
            )
        self._count_again(target, line, depth)
        return replace(target, line=line)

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
            raise ConfigError(line, TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise ConfigError(
                line,
                f"The task has over {MAX_VALUES:,} values or {_MAX_CHARACTERS:,} characters "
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
