"""Make text from a sandbox safe to show on a terminal."""

import unicodedata
from collections.abc import Mapping

_ELLIPSIS = "..."
# Letters and symbols by category, but drawn as nothing: the Hangul fillers and the Braille blank.
_BLANKS = frozenset("\u115f\u1160\u2800\u3164\uffa0")


def printable(text: str, limit: int = 200) -> str:
    """At most `limit` characters on one line, with everything invisible spelt as an escape."""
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
    # Nearly every value is plain, and `printable` looks at each character in turn.
    if len(text) <= limit and text.isascii() and text.isprintable():
        return text
    return printable(text, limit)


def field_text(fields: Mapping[str, object], name: str, limit: int = 80) -> str:
    return visible(fields.get(name), limit)


def destination(event: Mapping[str, object]) -> str:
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
