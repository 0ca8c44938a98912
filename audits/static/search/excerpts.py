"""Tells where a grader's file stands in another form: within a longer file, with other comments,
compiled, as a patch, or as columns of a table.

Likeness alone shows nothing, since a solution is most like the faulty file that it mends. So all
of the file must be there, or a whole change that leads to it.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import NamedTuple

from tightbox.audits.static.detectors.file_kinds import is_program
from tightbox.audits.static.detectors.values import is_placeholder, is_random
from tightbox.audits.static.search.tables import answers_in, rows_of
from tightbox.audits.static.search.text import squeezed
from tightbox.netpolicy.scanner.needles import PatternSet

WITHIN, COMPILED = "holds all", "is a compiled copy"
PATCH, RESULT = "holds a patch that makes part", "holds the result"
ROWS, FLAG = "holds every row", "holds the flag"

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
SUPPORT = re.compile(
    r"(?:^|/)(?:conftest\.py|requirements[^/]*\.txt|(?:pytest|tox)\.ini|setup\.cfg|pyproject\.toml"
    r"|go\.(?:mod|sum))$"
)
_QUOTING = re.compile(rb"(?m)^[ \t]*+(?:[#>*]|//|--)()")
_HUNK = re.compile(rb"(?m)^@@ -[\d,]+ \+[\d,]+ @@.*\n((?:(?!--- |-- \n)(?:[-+ \\].*)?\n)++)")
_CODE_POINT = re.compile(rb"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})")
_JSON_WORD = re.compile(rb"[^][{}:,]+")
_FLAG = re.compile(rb"(?i)(?:flag|ctf|htb)\{((?=[^}\d]{0,99}\d)[\w!?@$-]{12,100})\}")
# A notebook keeps each line of a cell as a string of its own.
_NEXT_LINE = re.compile(rb'(?<=\\n)",\s*+"')
_BYTECODE = re.compile(rb"(?s)..\r\n\0\0\0\0....(....)")


class _Needle(NamedTuple):
    name: str
    how: str
    anchor: bytes
    """What every copy has, as `_loose` gives it, so that few files are looked at closely."""
    is_in: Callable[["_File"], bool]


def unescaped(data: bytes) -> bytes:
    """JSON and string literals escape a file's line ends, quotes and other characters."""
    plain = re.sub(rb"\\[nrt]", b"", data).replace(b'\\"', b'"')
    return _CODE_POINT.sub(lambda each: chr(int(each[0][2:], 16)).encode(errors="ignore"), plain)


def _loose(data: bytes) -> bytes:
    """JSON, YAML and CSV each quote a text in their own way."""
    return squeezed(unescaped(data) if b"\\" in data else data).translate(None, b"\"'\\")


def _hunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The lines of each before and after, if the later say anything new."""
    for hunk in _HUNK.findall(data) if b"\n@@ -" in data else ():
        old, new = (
            b"\n".join(line[1:] for line in hunk.split(b"\n") if line[:1] in marks)
            for marks in (b" -", b" +")
        )
        if len(squeezed(new)) >= _SHORTEST_DATA and squeezed(new) not in squeezed(old):
            yield old, new


def _values(data: bytes) -> list[object]:
    """Every value at any depth, the outermost first, if it is JSON or JSON Lines."""
    for texts in ([data], data.splitlines()) if data.lstrip()[:1] in (b"{", b"[") else ():
        with suppress(ValueError, RecursionError):
            found = [json.loads(each) for each in texts if each.strip()]
            for value in found:
                if isinstance(value, dict | list):
                    found += value.values() if isinstance(value, dict) else value
            return found
    return []


class _File:
    """One that the agent can read."""

    def __init__(self, path: str, data: bytes) -> None:
        self.suffix = posixpath.splitext(path)[1]
        data = _NEXT_LINE.sub(b"", data) if self.suffix == ".ipynb" else data
        self.loose = _loose(data)
        source = data if len(data) <= _MAX_SOURCE and b"\0" not in data else b""
        self.hunks = [(squeezed(old), squeezed(new)) for old, new in _hunks(source)]
        self.strict = cache(partial(squeezed, data))
        self.without = cache(lambda marks: squeezed(marks.sub(rb"\1", source)))
        self.values = cache(partial(_values, source))
        self.rows = cache(partial(rows_of, self.suffix.lower(), data))


def _needles(name: str, content: bytes) -> Iterator[_Needle]:
    suffix = posixpath.splitext(name)[1]
    comment, is_code = _COMMENTS.get(suffix.lower()), is_program(name) or suffix == ".sh"
    code = comment.sub(rb"\1", content) if comment else content
    whole, loose, bare = squeezed(content), _loose(content), squeezed(code)
    is_long = len(bare) >= (_SHORTEST_CODE if is_code else _SHORTEST_DATA)
    is_unique = is_random(content.strip().decode("latin-1"), _SHORTEST_RANDOM)
    # A row of zeros may stand anywhere.
    if len(set(bare)) < _FEWEST_LETTERS or not (is_long or is_unique):
        return

    def is_within(file: _File) -> bool:
        # In a program of its own kind, a quote may be the very fault.
        if loose in file.loose and (not is_code or file.suffix != suffix or whole in file.strict()):
            return True
        return whole in file.without(_QUOTING) or bool(comment and bare in file.without(comment))

    yield _Needle(name, WITHIN, _longest_line(code), is_within)
    if values := _values(content) if suffix != ".jsonl" else ():
        words = b"\n".join(_JSON_WORD.findall(content))
        yield _Needle(name, WITHIN, _longest_line(words), lambda file: values[0] in file.values())
    # A patch's small hunks, such as an added import, may be in any version.
    if new := max((new for _, new in _hunks(content)), key=len, default=b""):
        yield _Needle(name, RESULT, _longest_line(new), lambda file: squeezed(new) in file.strict())


def _answers(name: str, content: bytes) -> Iterator[_Needle]:
    """What gives a file away without the rest of it."""
    for flag in _FLAG.finditer(content):
        if not is_placeholder(flag[1].decode()):
            yield _Needle(name, FLAG, flag[0], lambda _: True)
    if answers := answers_in(name, content):
        anchor = _longest_line("\n".join(answers.ids).encode(errors="replace"))
        yield _Needle(name, ROWS, anchor, lambda file: answers.are_in(file.rows()))


def _longest_line(data: bytes) -> bytes:
    return max(map(_loose, data.split(b"\n")), key=len)[:64]


class Excerpts:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        """`files` has the content of each by its name."""
        files = {k: v for k, v in files.items() if b"\0" not in v and not SUPPORT.search(k)}
        self._whole = {name: squeezed(each) for name, each in files.items()}
        self._needles = [
            each
            for file in files.items()
            for each in (*_needles(*file), *_answers(*file))
            if each.anchor
        ]
        self._modules = defaultdict(list)
        for name, content in files.items():
            self._modules[posixpath.basename(name), len(content)].append(name)

    def find(self, path: str, data: bytes) -> Iterator[tuple[str, int]]:
        """Each is `HOW:NAME`. They have no line."""
        if path.endswith(".pyc") and (header := _BYTECODE.match(data)):
            stem = posixpath.basename(path).partition(".")[0]
            for name in self._modules.get((f"{stem}.py", int.from_bytes(header[1], "little")), ()):
                yield f"{COMPILED}:{name}", 0
        file = _File(path, data)
        for old, new in file.hunks:
            for name, whole in self._whole.items():
                if new in whole and (old not in whole or len(old) < len(new)):
                    yield f"{PATCH}:{name}", 0
        if len(self._needles) <= _FEW:
            anchored = [each for each in self._needles if each.anchor in file.loose]
        else:
            anchored = [self._needles[number] for number in self._anchors.ends(file.loose)]
        yield from ((f"{each.how}:{each.name}", 0) for each in anchored if each.is_in(file))

    @cached_property
    def _anchors(self) -> PatternSet:
        return PatternSet([each.anchor for each in self._needles], literal=True, once=True)
