"""Quotes and variables in the words of a Dockerfile, as Docker reads them."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from tightbox.sandboxes.errors import SandboxError

_NAME = re.compile(r"\d+|\w+|[@*#?$!-]")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|(?=\})")
_MAX_LENGTH = 1024 * 1024
# A pattern is tried on each part of a value.
_MAX_SEARCHED = 4096


class Refused(SandboxError):
    """Something in an instruction is wrong or not supported. `parse.at` adds the place."""


def raw_words(text: str, escape: str) -> Iterator[str]:
    """Split at the spaces that are not quoted. The quotes stay."""
    mark = re.escape(escape)
    word = rf"""(?:{mark}.?|'[^']*'?|"(?:{mark}.?|[^"])*+"?|\S)++"""
    return (found[0] for found in re.finditer(word, text, re.DOTALL))


def expand(
    text: str, variables: Mapping[str, str], escape: str = "\\", *, is_heredoc: bool = False
) -> str:
    """In a heredoc, quotes are ordinary characters."""
    return _Reader(text, variables, escape).until("", is_quoted=is_heredoc)


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str) -> None:
        self._text, self._variables, self._escape = text, variables, escape
        self._place = 0

    def until(self, ends: str, *, is_quoted: bool = False) -> str:
        """Reads up to one of these characters, and passes it."""
        parts, length = [], 0
        while (char := self._take()) and char not in ends:
            if char == "$":
                char = self._variable()
            elif char == self._escape:
                following = self._text[self._place : self._place + 1]
                if not is_quoted or following in ("$", char, ends):
                    char = self._take()
            elif char == '"' and not is_quoted:
                char = self.until('"', is_quoted=True)
            elif char == "'" and not is_quoted:
                if (end := self._text.find("'", self._place)) < 0:
                    raise self._lacks("'")
                char, self._place = self._text[self._place : end], end + 1
            parts.append(char)
            if (length := length + len(char)) > _MAX_LENGTH:
                raise Refused("A word is over 1 MiB long.")
        if ends and not char:
            raise self._lacks(ends[-1])
        return "".join(parts)

    def _lacks(self, end: str) -> Refused:
        return Refused(f"A closing {end} is missing in {self._text[:200]}")

    def _take(self) -> str:
        self._place += 1
        return self._text[self._place - 1 : self._place]

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        if found := pattern.match(self._text, self._place):
            self._place = found.end()
        return found[0] if found else None

    def _variable(self) -> str:
        if not self._text.startswith("{", self._place):
            return self._variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if name is None or operator is None:
            raise Refused(f"Docker has no such form of ${{...}} as that in {self._text[:200]}")
        value, word = self._variables.get(name, ""), self.until("/}" if "/" in operator else "}")
        is_set = bool(value) if ":" in operator else name in self._variables
        match operator.lstrip(":"):
            case "":
                return value
            case "-":
                return value if is_set else word
            case "+":
                return word if is_set else ""
            case "?" if not is_set:
                raise Refused(f"{name}: {word or 'it must be set.'}")
            case "?":
                return value
        has_more = self._text[self._place - 1] == "/"
        return _edited(value, operator, word, self.until("}") if has_more else "")


def _edited(value: str, operator: str, pattern: str, replacement: str) -> str:
    if len(value) > _MAX_SEARCHED:
        raise Refused(f"A pattern applies to a value of at most {_MAX_SEARCHED} characters.")
    pattern, cuts = pattern.replace("[", "[[]"), range(len(value) + 1)
    if "#" in operator:
        ends = [each for each in cuts if fnmatchcase(value[:each], pattern)] or [0]
        return value[ends[-(operator == "##")] :]
    if "%" in operator:
        starts = [each for each in cuts if fnmatchcase(value[each:], pattern)] or [len(value)]
        return value[: starts[-(operator == "%")]]
    done, start = [], 0
    while start < len(value):
        end = start
        if fnmatchcase(value[start:], f"{pattern}*"):
            end = next(e for e in reversed(cuts) if fnmatchcase(value[start:e], pattern))
        done.append(replacement if end > start else value[start])
        if end > start and operator == "/":
            return "".join(done) + value[end:]
        start = max(end, start + 1)
    return "".join(done)
