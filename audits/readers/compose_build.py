"""What a service's Dockerfile puts in its image: its own text, and the files that it copies.

A static audit has no image to search, so it reads these. Every stage counts, since a later one may
copy from it.
"""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightbox.audits.readers.compose_service import CREDENTIALS, STATE, Facts, Service
from tightbox.audits.workload import FOR_A_BUILD, Access, Place, Text
from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.compose.merge import REMOTE, host_path
from tightbox.sandboxes.compose.reader import Value, text_of

_INSTRUCTION = re.compile(r"^[ \t]*(?!#)((?:.*\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*)*.+)", re.MULTILINE)
_CONTINUATION = re.compile(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

type _Ignored = Sequence[tuple[bool, str, re.Pattern[str]]]
"""Each pattern of a `.dockerignore`: whether it ignores, its text, and what it matches."""


def built(service: Service) -> Facts:
    build = service["build"]
    if not build or REMOTE.match(build["context"].text()):
        return
    context = _folder(service, build["context"])
    file, inline = (
        context / (build["dockerfile"].text() or "Dockerfile"),
        build["dockerfile_inline"],
    )
    try:
        text = inline.text() or (text_of(file) if os.path.lexists(file) else "")
        contexts = {
            "": (context, _ignored(Path(f"{file}.dockerignore"), context / ".dockerignore"))
        }
        for name, value in build["additional_contexts"].entries().items():
            if not REMOTE.match(value.text()):
                folder = _folder(service, value)
                contexts[name] = folder, _ignored(folder / ".dockerignore")
    except (TaskError, re.error):
        what = "a Dockerfile or .dockerignore that cannot be read"
        yield service.unknown(build, (STATE, CREDENTIALS), what, "Correct it")
        return
    working = "/"
    for line, instruction in _instructions(text):
        name, rest = [*instruction.split(None, 1), ""][:2]
        if not inline:
            # ENV also takes a name and a value with only a space between them.
            said = re.sub(r"(?i)^(ENV\s+\w+)\s+", r"\1=", instruction)
            subject = f"{service.name}:dockerfile"
            yield Text(FOR_A_BUILD, "its Dockerfile", os.fsencode(said), subject, Place(file, line))
        if name.upper() == "WORKDIR":
            working = posixpath.join(working, rest.strip("\"'"))
        elif name.upper() in ("COPY", "ADD"):
            origin, sources, target = _copying(rest)
            if origin in contexts:
                target = posixpath.normpath(posixpath.join(working, target))
                yield from _copied(service, *contexts[origin], sources, target)


def _folder(service: Service, value: Value) -> Path:
    return Path(os.path.realpath(host_path(value.text() or ".", service.project.folder)))


def _instructions(text: str) -> Iterator[tuple[int, str]]:
    text, line, end = text.replace("\r\n", "\n").removeprefix("\ufeff"), 1, 0
    for found in _INSTRUCTION.finditer(text):
        line, end = line + text.count("\n", end, found.start()), found.start()
        if instruction := _CONTINUATION.sub("", found[1]).strip():
            yield line, instruction


def _copying(arguments: str) -> tuple[str, list[str], str]:
    """The stage or context that it copies from, its sources and its target."""
    flags = re.findall(r"^(?:--\S+\s+)*", arguments)[0]
    words = arguments[len(flags) :].split()
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(arguments[len(flags) :]), list):
            words = list(map(str, listed))
    *sources, target = [each.strip("\"'") for each in words] or ["."]
    return "".join(re.findall(r"--from=(\S+)", flags)[-1:]), sources, target


def _copied(
    service: Service, context: Path, ignored: _Ignored, sources: list[str], target: str
) -> Facts:
    for source in sources:
        # A variable may name any of the files.
        pattern = "" if "$" in source else posixpath.normpath(f"/{source}").lstrip("/")
        matches = glob.glob(pattern, root_dir=context, include_hidden=True) if pattern else [""]
        for path in (Path(os.path.realpath(context / each)) for each in sorted(matches)):
            if not path.is_relative_to(context):
                continue
            if path not in (hidden := tuple(_left_out(context, path, ignored))):
                # A file keeps its name, by which its kind is known.
                at = target if path.is_dir() else posixpath.join(target, path.name)
                tree = service.tree(FOR_A_BUILD, str(path), at, Access.COPY, service["build"])
                yield replace(tree, hidden=hidden)


def _ignored(*candidates: Path) -> _Ignored:
    """From the first of these files that exists."""
    text = next((text_of(each) for each in candidates if os.path.lexists(each)), "")
    patterns = []
    for line in text.removeprefix("\ufeff").splitlines():
        pattern = posixpath.normpath(f"/{line.strip().removeprefix('!').strip()}").lstrip("/")
        if pattern and not line.startswith("#"):
            parts = re.findall(r"\*\*/?|\[[^]]+\]|.", pattern)
            pieces = (_WILDCARDS.get(e) or (e if len(e) > 1 else re.escape(e)) for e in parts)
            matcher = re.compile(f"{''.join(pieces)}(?:/.*)?")
            patterns.append((not line.strip().startswith("!"), pattern, matcher))
    return patterns


def _left_out(context: Path, top: Path, ignored: _Ignored) -> Iterator[Path]:
    """The last pattern that matches decides, and an exception can reach into an ignored folder."""
    excepted = [re.split(r"[*?[]", text)[0] for ignores, text, _ in ignored if not ignores]
    waiting = [top] * bool(ignored)
    while waiting:
        name = str((path := waiting.pop()).relative_to(context))
        verdicts = [ignores for ignores, _, matcher in ignored if matcher.fullmatch(name)]
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        may_keep = any(each.startswith(f"{name}/") or name.startswith(each) for each in excepted)
        if path != context and verdicts[-1:] == [True] and not (is_folder and may_keep):
            yield path
        elif is_folder:
            # The search reports a folder that cannot be listed.
            with suppress(OSError):
                waiting += path.iterdir()
