"""Parses YAML for every kind of file, and explains syntax errors.

Only this module imports yaml, and it uses only the event parser, so a file can construct nothing.
What tags, merges and scalars mean, and how large a file may be, is up to each caller's `Builder`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import yaml

from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.taskfile.nodes import MAX_DEPTH, ConfigError

TOO_DEEP = f"The task is nested more than {MAX_DEPTH} deep. Flatten it."

# libyaml takes what Compose's own parser takes, such as a tab before a comment.
_LIBYAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_UNQUOTED_STAR = re.compile(r"(?:^|[\s\[,])(\*(?![\w-]+(?:[\s,\]}]|$))[^\s,\]}]*)")
_UNQUOTED_IPV6 = re.compile(r"(?<![\"'])\[[0-9a-fA-F]*:[0-9a-fA-F:]+\](?::[0-9]+)?")


@dataclass(frozen=True, slots=True)
class Element:
    """A scalar, or the start of a list or mapping, as it was written."""

    line: int
    tag: str
    text: str | None  # None for a list or mapping.
    is_plain: bool  # A scalar written without quotes.
    is_mapping: bool


class Builder[T](Protocol):
    """Makes a caller's nodes, in the file's order. It must limit `depth`, which starts at 1."""

    def node(self, element: Element, children: Iterator[T], depth: int) -> T:
        """`children` parses as it is read, and gives a mapping's keys and values in turn."""

    def alias(self, anchor: str, target: T | None, line: int, depth: int) -> T:
        """`target` is None if no finished node has the anchor."""


def parse_yaml[T](text: str, builder: Builder[T], *, use_libyaml: bool = True) -> Iterator[T]:
    """Yield each document, or raise `ConfigError`."""
    events = yaml.parse(text, Loader=_LIBYAML if use_libyaml else yaml.SafeLoader)
    anchors: dict[str, T] = {}

    def build(event: yaml.NodeEvent, depth: int) -> T:
        line, anchor = event.start_mark.line + 1 if event.start_mark else 1, event.anchor or ""
        if isinstance(event, yaml.AliasEvent):
            return builder.alias(anchor, anchors.get(anchor), line, depth)
        tag = getattr(event, "tag", None) or ""
        if isinstance(event, yaml.ScalarEvent):
            element = Element(line, tag, event.value, not event.style, is_mapping=False)
            node = builder.node(element, iter(()), depth)
        else:
            element = Element(line, tag, None, False, isinstance(event, yaml.MappingStartEvent))
            node = builder.node(element, children(depth + 1), depth)
        if anchor:
            anchors[anchor] = node
        return node

    def children(depth: int) -> Iterator[T]:
        while isinstance(event := next(events), yaml.NodeEvent):
            yield build(event, depth)

    try:
        yield from (build(event, 1) for event in events if isinstance(event, yaml.NodeEvent))
    except yaml.YAMLError as error:
        raise _diagnose(error, text.split("\n")) from None
    except (ValueError, OverflowError):
        # PyYAML hands escapes and a directive's numbers to chr, decode and int unchecked.
        raise ConfigError(
            None, "An escape or a % directive is out of range. Correct it, or use single quotes."
        ) from None


def _diagnose(error: yaml.YAMLError, lines: list[str]) -> ConfigError:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ConfigError(None, "The file is not YAML. Save the task as plain text.")
    index = min(error.problem_mark.line, len(lines) - 1)
    line = lines[index][:1000]
    opened = error.context_mark.line + 1 if error.context_mark else index + 1
    context = error.context or ""

    # The scanner reads ahead, so its own far higher limit can trip before ours.
    if "nesting" in f"{error.problem}":
        return ConfigError(index + 1, TOO_DEEP)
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
