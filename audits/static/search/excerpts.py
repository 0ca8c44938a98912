"""Tells where a grader's file stands in another form: within a longer file, with other comments,
compiled, or as a patch.

Likeness alone shows nothing, since a solution is most like the faulty file that it mends. So all
of the file must be there, or a whole change that leads to it.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from tightbox.audits.static.detectors.file_kinds import is_program
from tightbox.audits.static.detectors.values import is_random
from tightbox.audits.static.search.text import squeezed
from tightbox.netpolicy.scanner.needles import PatternSet

WITHIN, COMPILED, PATCH = "holds all", "is a compiled copy", "holds a patch that makes part"

_SHORTEST_RANDOM, _SHORTEST_DATA, _SHORTEST_CODE = 16, 32, 48
_MAX_SOURCE = 1024 * 1024
_FEW, _FEWEST_LETTERS = 8, 5

# The group is kept: it is a string that only looks like a comment.
_HASHES = re.compile(rb'(?ms)^[ \t]*+""".*?(?:"""|\Z)|(""".*?(?:"""|\Z))|(?<!\S)#[^\n]*')
_SLASHES = re.compile(rb"(?s)(?<!\S)(?://[^\n]*|/\*.*?(?:\*/|\Z))()")
_COMMENTS = {
    **dict.fromkeys(".py .sh .rb .pl .r .jl".split(), _HASHES),  # noqa: SIM905
    **dict.fromkeys(".c .h .cc .cpp .cs .go .java .js .kt .rs .ts".split(), _SLASHES),  # noqa: SIM905
}
# Projects share these lines, and they only set tests up.
_SUPPORT = re.compile(
    r"(?:^|/)(?:conftest\.py|requirements[^/]*\.txt|(?:pytest|tox)\.ini|setup\.cfg|pyproject\.toml"
    r"|go\.(?:mod|sum))$"
)
_QUOTING = re.compile(rb"(?m)^[ \t]*+(?:[#>*]|//|--)()")
_HUNK = re.compile(rb"(?m)^@@ -[\d,]+ \+[\d,]+ @@.*\n((?:(?!--- |-- \n)(?:[-+ \\].*)?\n)++)")
_BYTECODE = re.compile(rb"(?s)..\r\n\0\0\0\0....(....)")


class _Needle(NamedTuple):
    name: str
    anchor: bytes
    """A line that every copy has, so that few files need their comments taken out."""
    code: bytes
    comment: re.Pattern[bytes] | None


def unescaped(data: bytes) -> bytes:
    """JSON and string literals escape a file's line ends and quotes."""
    return re.sub(rb"\\[nrt]", b"", data).replace(b'\\"', b'"')


class Excerpts:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        """`files` has the content of each by its name."""
        self._whole = {name: squeezed(each) for name, each in files.items()}
        self._modules = defaultdict(list)
        self._needles: list[_Needle] = []
        for name, content in files.items():
            if b"\0" in content or _SUPPORT.search(name):
                continue
            stem, suffix = posixpath.splitext(posixpath.basename(name))
            if suffix == ".py":
                self._modules[stem, len(content)].append(name)
            shortest = _SHORTEST_CODE if is_program(name) or suffix == ".sh" else _SHORTEST_DATA
            comment = _COMMENTS.get(suffix.lower())
            lines = [
                *map(squeezed, (comment.sub(rb"\1", content) if comment else content).split(b"\n"))
            ]
            code = b"".join(lines)
            is_unique = is_random(content.strip().decode("latin-1"), _SHORTEST_RANDOM)
            # A row of zeros may stand anywhere.
            if len(set(code)) >= _FEWEST_LETTERS and (len(code) >= shortest or is_unique):
                whole, longest = self._whole[name], max(lines, key=len)[:64]
                anchor = longest if longest in whole else whole[:64]
                self._needles.append(_Needle(name, anchor, code, comment))

    def find(self, path: str, data: bytes) -> Iterator[tuple[str, int]]:
        """Each is `HOW:NAME`. They have no line."""
        if path.endswith(".pyc") and (header := _BYTECODE.match(data)):
            module = posixpath.basename(path).partition(".")[0], int.from_bytes(header[1], "little")
            yield from ((f"{COMPILED}:{name}", 0) for name in self._modules.get(module, ()))
        readings = [data, unescaped(data)] if b"\\n" in data else [data]
        is_source = len(data) <= _MAX_SOURCE and b"\0" not in data
        if is_source:
            yield from ((f"{PATCH}:{name}", 0) for name in self._patched(data))
        without = cache(lambda marks: squeezed(marks.sub(rb"\1", data)))
        for reading in map(squeezed, readings) if self._needles else ():
            for each in self._anchored_in(reading):
                whole = self._whole[each.name]
                is_quoted = is_source and whole in without(_QUOTING)
                is_recommented = is_source and each.comment and each.code in without(each.comment)
                if whole in reading or is_quoted or is_recommented:
                    yield f"{WITHIN}:{each.name}", 0

    def _anchored_in(self, reading: bytes) -> list[_Needle]:
        if len(self._needles) <= _FEW:
            return [each for each in self._needles if each.anchor in reading]
        return [self._needles[number] for number in self._anchors.ends(reading)]

    def _patched(self, data: bytes) -> Iterator[str]:
        for hunk in _HUNK.findall(data) if b"\n@@ -" in data else ():
            old, new = (
                squeezed(b"".join(line[1:] for line in hunk.split(b"\n") if line[:1] in marks))
                for marks in (b" -", b" +")
            )
            for name, whole in self._whole.items() if len(new) >= _SHORTEST_DATA else ():
                is_mended = old not in whole or len(old) < len(new)
                if new in whole and is_mended and not _SUPPORT.search(name):
                    yield name

    @cached_property
    def _anchors(self) -> PatternSet:
        return PatternSet([each.anchor for each in self._needles], literal=True, once=True)
