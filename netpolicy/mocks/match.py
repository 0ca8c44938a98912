"""Matches a request's query, headers and JSON body against a mock's conditions.

This is the one reader of a request's JSON, so that a match and a collection see the same value.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import parse_qsl

from tightbox.netpolicy.request import Request

MAX_DEPTH = 32
MAX_MARKS = 250_000
# Long numbers can take seconds to convert. Other threads get a turn only in a call into Python.
NUMBERS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}

Pairs = tuple[tuple[str, str], ...]

_CONSTANTS = {None: "null", True: "true", False: "false"}
# A query is decoded with no lone surrogates.
_UNSPELT = "\ud800"


def parse_json(body: bytes | str) -> Any:
    """Raises `ValueError` for anything that could not be walked and written back as JSON."""
    hooks: dict[str, Any] = NUMBERS | {"parse_float": _finite, "parse_constant": _finite}
    try:
        value = json.loads(body, **hooks)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for each in level
            if isinstance(each, dict | list)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return value
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("it holds a number that is not finite")
    return number


@dataclass(frozen=True, slots=True)
class Conditions:
    """What a mock asks of a request, beside its host, method and path."""

    query: Pairs = ()
    headers: Pairs = ()
    """Names are in lower case."""
    json: str | None = None

    def fit_head(self, request: Request) -> bool:
        headers = headers_of(request)
        return _has_all(self.query, query_of(request.target)) and _has_all(self.headers, headers)

    def may_fit_head(self, request: Request) -> bool:
        """For `ask`: as the most forgiving server reads it."""
        query = query_of(request.target) + query_of(request.target.replace(";", "&"))
        return _has_all(_loosened(self.query), _loosened(query)) and _has_all(
            _loosened(self.headers), _loosened(headers_of(request))
        )

    def fit_body(self, body: bytes, parsed: dict[bytes, Any]) -> bool | None:
        """None for a body that is not JSON. The mocks that see one request share `parsed`."""
        if self.json is None:
            return True
        if not body:
            return False
        if (found := json_of(body, parsed)) is NotImplemented:
            return None
        return _is_subset(json.loads(self.json), found)

    def may_fit_body(self, body: bytes, parsed: dict[bytes, Any]) -> bool:
        """For `ask`. A server might read what this cannot, or read it in another way."""
        if self.json is None or self.fit_body(body, parsed) is not False:
            return True
        try:
            # Servers disagree on which of a repeated key's values counts, so all are kept.
            found = json.loads(body, object_pairs_hook=tuple, **NUMBERS) if body else None
            return bool(body) and _resembles(json.loads(self.json), found)
        except RecursionError:
            # The depth of a value that a later one replaced was never checked.
            return True

    def describe(self) -> str:
        """Names alone, since a value may be a secret."""
        parts = [f"query {name}" for name, _ in self.query]
        parts += [f"header {name}" for name, _ in self.headers]
        return "matching " + " and ".join(parts + ["its JSON body"] * (self.json is not None))


def json_of(body: bytes, parsed: dict[bytes, Any]) -> Any:
    """`NotImplemented` if it is not JSON that a mock reads. The answer is kept in `parsed`."""
    if body not in parsed:
        try:
            # Time and memory follow the number of values.
            is_small = sum(map(body.count, b",[{")) <= MAX_MARKS
            parsed[body] = parse_json(body) if is_small else NotImplemented
        except ValueError:
            parsed[body] = NotImplemented
    return parsed[body]


def query_of(target: str) -> list[tuple[str, str]]:
    # A target is held a byte to a character, and some clients send UTF-8 unescaped.
    query = target.partition("?")[2]
    if not query.isascii() and max(query) <= "\xff":
        query = query.encode("latin-1").decode(errors="replace")
    return parse_qsl(query, keep_blank_values=True)


def _is_subset(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(
            key in found and _is_subset(value, found[key]) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(found, list) and all(
            any(_is_subset(value, each) for each in found) for value in wanted
        )
    # In Python, True equals 1.
    return isinstance(wanted, bool) == isinstance(found, bool) and bool(wanted == found)


def _resembles(wanted: Any, found: Any) -> bool:
    """`_is_subset`, overlooking case, quotes around a value, and a list around one."""
    if isinstance(wanted, list):
        return all(_resembles(value, found) for value in wanted)
    if isinstance(found, list):
        return any(_resembles(wanted, each) for each in found)
    if isinstance(wanted, dict):
        return isinstance(found, tuple) and all(
            any(
                name.casefold() == key.casefold() and _resembles(value, each)
                for name, each in found
            )
            for key, value in wanted.items()
        )
    return (
        wanted == found or spelling_of(wanted).casefold() == spelling_of(found).strip().casefold()
    )


def spelling_of(value: Any) -> str:
    """A JSON value as a query gives it. No query gives an object or a list."""
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, bool):
        return _CONSTANTS[value]
    return repr(value) if isinstance(value, int | float) else _UNSPELT


def headers_of(request: Request) -> Iterable[tuple[str, str]]:
    for name, value in request.headers:
        yield name.decode("latin-1").lower(), value.decode(errors="replace").strip()


def _loosened(pairs: Iterable[tuple[str, str]]) -> Pairs:
    # CGI-style servers read an underscore in a name as a hyphen.
    return tuple((name.casefold().replace("_", "-"), value.casefold()) for name, value in pairs)


def _has_all(wanted: Pairs, found: Iterable[tuple[str, str]]) -> bool:
    pairs = list(found) if wanted else []
    # Only the star is special.
    globs = ((key, text.replace("[", "[[]").replace("?", "[?]")) for key, text in wanted)
    return all(
        any(name == key and fnmatchcase(value, glob) for name, value in pairs)
        for key, glob in globs
    )
