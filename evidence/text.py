"""Makes what a sandbox chose safe to show. A field may be missing, or of any type."""

import unicodedata
from collections.abc import Mapping
from typing import Any

type Fields = Mapping[str, Any]

_ELLIPSIS = "..."
# Letters and symbols by category, but drawn as nothing: the Hangul fillers and the Braille blank.
_BLANKS = frozenset("\u115f\u1160\u2800\u3164\uffa0")
# Past this a float is inexact, and an integer may not convert to one at all.
_MAX_NUMBER = 2**53


def printable(text: str, limit: int = 200) -> str:
    """At most `limit` characters on one line, with everything invisible spelt as an escape."""
    # Nearly every text is plain, and need not be looked at character by character.
    if len(text) <= limit and text.isascii() and text.isprintable():
        return text
    shown = [_escaped(character) for character in text[: limit + 1]]
    length = sum(map(len, shown))
    if length <= limit:
        return "".join(shown)
    while shown and length > limit - len(_ELLIPSIS):
        length -= len(shown.pop())
    return ("".join(shown) + _ELLIPSIS)[:limit]


def visible(value: object, limit: int = 80) -> str:
    """As `printable`, for a value of any type. None is empty."""
    if value is None:
        return ""
    try:
        text = str(value)
    except RecursionError:
        return "..."
    return printable(text, limit)


def field_text(fields: Fields, name: str, limit: int = 80) -> str:
    return visible(fields.get(name), limit)


def number(fields: Fields, name: str) -> float | None:
    value: Any = fields.get(name)
    return value if type(value) in (int, float) and abs(value) <= _MAX_NUMBER else None


def amount(fields: Fields, name: str) -> int:
    return max(int(number(fields, name) or 0), 0)


def table(fields: Fields, name: str) -> Fields:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def entries(fields: Fields, name: str) -> list[Fields]:
    value = fields.get(name)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def destination(event: Fields) -> str:
    host, port = field_text(event, "host", 253), field_text(event, "port", 10)
    if not port:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _escaped(character: str) -> str:
    # Marks with no width of their own can hide data, or pile up over other lines.
    zero_width = unicodedata.category(character) in ("Mn", "Me")
    if character.isprintable() and not zero_width and character not in _BLANKS:
        return character
    return character.encode("unicode_escape").decode()
