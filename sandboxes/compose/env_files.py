"""Reads a file of variables by Compose's rules, which are neither a shell's nor dotenv's."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tightbox.netpolicy.text import UNDECODABLE
from tightbox.sandboxes.compose.reader import NOT_UNICODE, Value, Variables, text_of

_BLANK = r"[\t\v\f\r \x85\xa0]"
_BETWEEN = re.compile(r"(?:\s|#[^\n]*)*+")
_NAME = re.compile(rf"(?:export{_BLANK}+)?([\w.\[\]-]*+){_BLANK}*+(?:([=:]){_BLANK}*|\n|\Z)")
_QUOTED = re.compile(r"""(?s)"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""")
_REST_OF_LINE = re.compile(r"[^\n]*")
_ESCAPE = re.compile(r'\\([abfnrtv$"\\]|0[0-3][0-7]{2})')
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


def read_variables(
    path: Path, given: Mapping[str, str], earlier: Mapping[str, str] = {}, *, raw: bool = False
) -> dict[str, Value]:
    """A line may use what is `given`, then earlier lines, then `earlier` files.

    A name with no value takes the given one, and is null if there is none.
    """
    found: dict[str, Value] = {}
    variables = Variables({**earlier, **given})
    for value, is_literal in _raw_lines(path) if raw else _assignments(path):
        if UNDECODABLE in value.key + value.text():
            raise value.error(NOT_UNICODE)
        name = value.key
        if value.data is not None:
            found[name] = value if is_literal else variables.interpolated(value)
            if name not in given:
                variables.values[name] = found[name].text()
        elif name in given or name not in variables.values:
            found[name] = Value(given.get(name), path, value.line, name, variables=(name,))
    return found


def texts_of(variables: Mapping[str, Value]) -> dict[str, str]:
    return {name: each.text() for name, each in variables.items() if each.data is not None}


def _assignments(path: Path) -> Iterator[tuple[Value, bool]]:
    """Each with whether it is to be taken as written."""
    text, at, counted, line = text_of(path), 0, 0, 1
    while (between := _BETWEEN.match(text, at)) and (at := between.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if not (name := _NAME.match(text, at)):
            cause = NOT_UNICODE if UNDECODABLE in _line_at(text, at) else None
            raise Value(None, path, line).error(cause or "This line is not NAME=VALUE.")
        value, at = Value(None, path, line, name[1]), name.end()
        if not name[2]:
            yield value, True
        elif not text.startswith(("'", '"'), at):
            written = _line_at(text, at)
            at += len(written)
            yield value.holding(written.partition(" #")[0].rstrip()), False
        elif not (quoted := _QUOTED.match(text, at)):
            raise value.error("A quote opens here and never closes. Close it.")
        else:
            at = quoted.end()
            if quoted[1] is None:
                yield value.holding(quoted[2].replace("\\'", "'")), True
            else:
                yield value.holding(_ESCAPE.sub(_unescaped, quoted[1])), False


def _line_at(text: str, at: int) -> str:
    return found[0] if (found := _REST_OF_LINE.match(text, at)) else ""


def _unescaped(escape: re.Match[str]) -> str:
    return _ESCAPED.get(escape[1]) or chr(int(escape[1], 8))


def _raw_lines(path: Path) -> Iterator[tuple[Value, bool]]:
    for number, line in enumerate(text_of(path).split("\n"), 1):
        name, equals, text = line.lstrip().removesuffix("\r").partition("=")
        if (name or equals) and not name.startswith("#"):
            value = Value(text if equals else None, path, number, name)
            if not re.fullmatch(r"[^ \t]+", name):
                raise value.error("This line is not NAME=VALUE.")
            yield value, True
