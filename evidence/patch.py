"""Writes changes in git's patch format, without running git on anything that a sandbox made."""

import base64
import hashlib
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

# Work is counted, not timed, so that the same texts always give the same edits.
_STEPS_PER_LINE = 100
_MAX_STEPS = 2_000_000


FILE, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000

_CONTEXT = 3
# A longer text is replaced whole, and never held as a list of lines.
_MAX_LINES = 250_000
_NO_NEWLINE = b"\n\\ No newline at end of file\n"
_LINE_LENGTHS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_ESCAPES = {b"\t": b"\\t", b"\n": b"\\n", b'"': b'\\"', b"\\": b"\\\\"}

_MAX_NAME, _MAX_PATH = 255, 4095
# A patch may be applied on another system. HFS+ ignores these characters. NTFS ignores dots and
# spaces at the end and all after a colon, and gives each name a short alias.
_IGNORED_BY_HFS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.DOTALL)
_GIT_MODULES = re.compile(
    r"(\.gitmodules|gitmod~[1-4]|(?=[^.: ]{8}(?![^.: ]))(g|gi|gi7|gi7e|gi7eb|gi7eba)?~[1-9][0-9]*)"
    r"[. ]*(:.*)?",
    re.DOTALL,
)


class Edit(NamedTuple):
    """`old[old_start:old_end]` becomes `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def line_edits[Line](old: Sequence[Line], new: Sequence[Line]) -> list[Edit]:
    """The fewest edits, by Myers's search. If that takes too long, one edit spans them all."""
    # A line that only one side has cannot match, and would only lengthen the search.
    shared = set(old) & set(new)
    old_places = [place for place, line in enumerate(old) if line in shared]
    new_places = [place for place, line in enumerate(new) if line in shared]
    steps = min(_MAX_STEPS, _STEPS_PER_LINE * (len(old) + len(new) + 1))
    matches = _matches([old[at] for at in old_places], [new[at] for at in new_places], steps)
    if matches is None:
        start = same_at_start(old, new)
        end = same_at_start(old[start:][::-1], new[start:][::-1])
        return [Edit(start, len(old) - end, start, len(new) - end)]
    kept = [(-1, -1), *((old_places[x], new_places[y]) for x, y in matches), (len(old), len(new))]
    return [
        Edit(x + 1, next_x, y + 1, next_y)
        for (x, y), (next_x, next_y) in pairwise(kept)
        if (next_x, next_y) != (x + 1, y + 1)
    ]


def same_at_start[Line](old: Sequence[Line], new: Sequence[Line]) -> int:
    """The length of the common prefix."""
    shorter = min(len(old), len(new))
    return next((place for place in range(shorter) if old[place] != new[place]), shorter)


def _matches[Line](old: list[Line], new: list[Line], steps: int) -> list[tuple[int, int]] | None:
    # rounds[d][r] is how far into `old` a script of d edits gets, when r of them are removals.
    rounds: list[list[int]] = []
    old_size, new_size = len(old), len(new)
    while True:
        edits, reached = len(rounds), list[int]()
        for removals in range(edits + 1):
            x = start = _after_edit(rounds[-1], removals)[0] if rounds else 0
            y = x + edits - 2 * removals
            while x < old_size and y < new_size and old[x] == new[y]:
                x, y = x + 1, y + 1
            if x >= old_size and y >= new_size:
                return _trace_back(rounds, removals, x)
            reached.append(x)
            steps -= 1 + x - start
            if steps < 0:
                return None
        rounds.append(reached)


def _after_edit(previous: list[int], removals: int) -> tuple[int, int]:
    """Where the better last edit leaves a script, and how many removals came before that edit."""
    if removals == 0 or (removals < len(previous) and previous[removals - 1] < previous[removals]):
        return previous[removals], removals
    return previous[removals - 1] + 1, removals - 1


def _trace_back(rounds: list[list[int]], removals: int, x: int) -> list[tuple[int, int]]:
    matches: list[tuple[int, int]] = []
    for edits in range(len(rounds), 0, -1):
        shift = edits - 2 * removals
        start, removals = _after_edit(rounds[edits - 1], removals)
        matches += ((at, at + shift) for at in reversed(range(start, x)))
        x = rounds[edits - 1][removals]
    matches += ((at, at) for at in reversed(range(x)))
    return matches[::-1]


@dataclass(frozen=True, slots=True)
class Version:
    """A file as git sees it. A link's content is its target."""

    content: bytes
    mode: int


def git_accepts(path: str, mode: int) -> bool:
    """One path that git refuses makes it refuse the whole patch."""
    try:
        encoded = _encoded(path)
    except UnicodeEncodeError:
        return False
    if mode not in (FILE, EXECUTABLE, LINK) or b"\0" in encoded or len(encoded) > _MAX_PATH:
        return False
    if any(name in (b"", b".", b"..") or len(name) > _MAX_NAME for name in encoded.split(b"/")):
        return False
    names = re.split(r"[/\\]", _IGNORED_BY_HFS.sub("", path).lower())
    if mode == LINK and any(map(_GIT_MODULES.fullmatch, names)):
        return False
    return not any(map(_GIT_FOLDER.fullmatch, names))


def file_patch(path: str, before: Version | None, after: Version | None) -> bytes:
    """Empty if nothing changed. `path` is relative, and one that `git_accepts`."""
    if before == after:
        return b""
    if before and after and (before.mode == LINK) != (after.mode == LINK):
        return file_patch(path, before, None) + file_patch(path, None, after)
    old_name, new_name = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    old, new = (version.content if version else b"" for version in (before, after))
    parts = [b"diff --git %b %b\n" % (old_name, new_name), *_modes_and_hashes(before, after)]
    if old != new and (b"\0" in old or b"\0" in new):
        # The second block lets the patch be reversed.
        parts += [b"GIT binary patch\n", *_literal(new), *_literal(old)]
    elif old != new:
        parts.append(b"--- %b\n" % (old_name if before else b"/dev/null"))
        parts.append(b"+++ %b\n" % (new_name if after else b"/dev/null"))
        parts += _hunks(old, new)
    return b"".join(parts)


def _encoded(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def _quoted(path: str) -> bytes:
    name = _encoded(path)
    escaped = _NEEDS_ESCAPE.sub(lambda byte: _ESCAPES.get(byte[0], b"\\%03o" % ord(byte[0])), name)
    # Git leaves spaces bare, but then has to guess where a name ends.
    return name if escaped == name and b" " not in name else b'"%b"' % escaped


def _modes_and_hashes(before: Version | None, after: Version | None) -> Iterator[bytes]:
    same_mode = b""
    if before and after and before.mode == after.mode:
        same_mode = b" %o" % after.mode
    elif before and after:
        yield b"old mode %o\nnew mode %o\n" % (before.mode, after.mode)
    elif before:
        yield b"deleted file mode %o\n" % before.mode
    elif after:
        yield b"new file mode %o\n" % after.mode
    old, new = _blob_id(before), _blob_id(after)
    if old != new:
        yield b"index %b..%b%b\n" % (old, new, same_mode)


def _blob_id(version: Version | None) -> bytes:
    if version is None:
        return b"0" * 40
    digest = hashlib.sha1(b"blob %d\0" % len(version.content), usedforsecurity=False)
    digest.update(version.content)
    return digest.hexdigest().encode()


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed = zlib.compress(content)
    for start in range(0, len(packed), len(_LINE_LENGTHS)):
        chunk = packed[start : start + len(_LINE_LENGTHS)]
        yield b"%c%b\n" % (_LINE_LENGTHS[len(chunk) - 1], base64.b85encode(chunk, pad=True))
    yield b"\n"


def _hunks(old: bytes, new: bytes) -> Iterator[bytes]:
    old_count, new_count = _count_lines(old), _count_lines(new)
    if not old or not new or max(old_count, new_count) > _MAX_LINES:
        yield _hunk_header(Edit(0, old_count, 0, new_count))
        yield from (_marked(b"-", old), _marked(b"+", new))
        return
    # Only a line feed ends a line for git, unlike for `splitlines`.
    old_lines, new_lines = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    for edits in _close_together(line_edits(old_lines, new_lines)):
        first, last = edits[0], edits[-1]
        lead, trail = min(_CONTEXT, first.old_start), min(_CONTEXT, old_count - last.old_end)
        position, end = first.old_start - lead, last.old_end + trail
        yield _hunk_header(Edit(position, end, first.new_start - lead, last.new_end + trail))
        for edit in edits:
            yield _marked(b" ", b"".join(old_lines[position : edit.old_start]))
            yield _marked(b"-", b"".join(old_lines[edit.old_start : edit.old_end]))
            yield _marked(b"+", b"".join(new_lines[edit.new_start : edit.new_end]))
            position = edit.old_end
        yield _marked(b" ", b"".join(old_lines[position:end]))


def _close_together(edits: list[Edit]) -> list[list[Edit]]:
    groups: list[list[Edit]] = []
    for edit in edits:
        if not groups or edit.old_start - groups[-1][-1].old_end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(edit)
    return groups


def _count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text[-1:] not in (b"", b"\n"))


def _hunk_header(hunk: Edit) -> bytes:
    def lines(start: int, end: int) -> bytes:
        # An empty range is named by the line before it.
        return b"%d" % end if end - start == 1 else b"%d,%d" % (min(start + 1, end), end - start)

    return b"@@ -%b +%b @@\n" % (lines(*hunk[:2]), lines(*hunk[2:]))


def _marked(mark: bytes, text: bytes) -> bytes:
    if not text:
        return b""
    ending = b"\n" if text.endswith(b"\n") else _NO_NEWLINE
    return mark + text.removesuffix(b"\n").replace(b"\n", b"\n" + mark) + ending
