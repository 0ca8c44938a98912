"""The patterns of `.dockerignore`, `--exclude` and sources. They are Go's, and not git's.

Each starts at the top, so `*.log` matches in no other folder. `**` stands for any folders.
"""

import functools
import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Self


def has_wildcard(text: str) -> bool:
    return any(each in text for each in "*?[\\")


def matches(name: str, pattern: str) -> bool:
    """For one name of a path."""
    return fnmatchcase(name, _for_fnmatch(pattern))


@functools.lru_cache(1024)
def _for_fnmatch(pattern: str) -> str:
    def respell(found: re.Match[str]) -> str:
        if char := found[1]:
            return f"[{char}]" if char in "*?[" else char
        return re.sub(r"\\(.)", r"\1", found[0]).replace("[^", "[!", 1)

    return re.sub(r"\\(.)|\[(?:\\.|[^]\\])+\]", respell, pattern)


class Patterns:
    """The last that matches a path, or a folder above it, decides. `!` makes an exception."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns: list[tuple[bool, list[str]]] = []
        for text in map(str.strip, patterns):
            if path := posixpath.normpath(text.removeprefix("!").strip() or "/").lstrip("/"):
                # As Docker reads them: "**.log" is "**/*.log".
                names = re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", path).split("/")
                # "docs/**" is all in the folder, and not the folder itself.
                self._patterns.append((text[0] != "!", names + ["*"] * (names[-1] == "**")))

    @classmethod
    def read(cls, text: str) -> Self:
        lines = text.removeprefix("\ufeff").splitlines()
        return cls(each for each in lines if not each.startswith("#"))

    def excludes(self, path: str) -> bool:
        names = path.strip("/").split("/")
        found = (verdict for verdict, each in reversed(self._patterns) if _follow(each, names)[0])
        return next(found, False)

    def may_keep_beneath(self, folder: str) -> bool:
        names = folder.strip("/").split("/")
        return any(any(_follow(each, names)) for verdict, each in self._patterns if not verdict)


def _follow(pattern: list[str], names: list[str]) -> tuple[bool, bool]:
    """Whether it matches the path or a folder above, and whether it could match further down."""
    places = {0}
    for name in names:
        for place, part in enumerate(pattern):
            if part == "**" and place in places:
                places.add(place + 1)
        places = {
            place + (pattern[place] != "**") for place in places if matches(name, pattern[place])
        }
        if len(pattern) in places or not places:
            return bool(places), False
    return False, True
