"""Splits a Dockerfile into instructions, each with its line, its flags and its heredocs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from tightbox.evidence.text import printable
from tightbox.sandboxes.dockerfile.words import Refused, expand, raw_words
from tightbox.sandboxes.errors import SetupError
from tightbox.sandboxes.images.image import DamagedBlob, ImageError
from tightbox.sandboxes.images.store import with_remedy

_KEYWORDS = """
    ADD ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK LABEL MAINTAINER ONBUILD RUN SHELL
    STOPSIGNAL USER VOLUME WORKDIR
"""
_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(\S.*)", re.IGNORECASE)
_OWN_SYNTAX = re.compile(r"(?:.*/)?docker/dockerfile(?:-upstream)?(?:[:@].*)?")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]*)")


class BuildError(SetupError):
    """A Dockerfile was refused, or one of its steps failed. The text starts with the place."""


class Heredoc(NamedTuple):
    name: str
    text: str
    """As it was written."""
    strips_tabs: bool
    expands: bool

    @property
    def content(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.text) if self.strips_tabs else self.text


@dataclass(frozen=True, slots=True)
class Instruction:
    place: str
    """The file and the line."""
    keyword: str
    flags: tuple[str, ...]
    rest: str
    heredocs: tuple[Heredoc, ...]
    escape: str

    def __str__(self) -> str:
        return " ".join([self.keyword, *self.flags, self.rest])

    @property
    def listed(self) -> list[str] | None:
        """Its arguments, if they are written as JSON."""
        with suppress(ValueError, RecursionError):
            found = json.loads(self.rest, strict=False)
            if isinstance(found, list) and all(isinstance(each, str) for each in found):
                return found
        return None

    @property
    def with_heredocs(self) -> str:
        return self.rest + "".join(f"\n{each.text}{each.name}" for each in self.heredocs)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Gives what goes wrong in the block its place in the Dockerfile."""
    try:
        yield
    except DamagedBlob:
        raise
    except (Refused, ImageError, OSError) as error:
        cause = str(with_remedy(error))
        if isinstance(error, OSError) and cause == str(error) and error.filename:
            cause = f"{error.filename}: {error.strerror}."
        raise BuildError(f"{place}: {printable(cause, 2000)}") from error
    except RecursionError:
        raise BuildError(f"{place}: It is nested too deeply.") from None


def parse(text: str, file: str) -> list[Instruction]:
    lines = [each.removesuffix("\r") for each in text.removeprefix("\ufeff").split("\n")]
    escape, number, found = _escape(lines, file), 0, []
    while number < len(lines):
        start = number + 1
        parts: list[str] = []
        while number < len(lines):
            line, number = lines[number], number + 1
            if line.lstrip()[:1] in ("", "#"):
                start += not parts
            elif (short := line.rstrip(" \t")).endswith(escape) and short[-2:] != escape * 2:
                parts.append(short[:-1])
            else:
                parts.append(line)
                break
        if joined := "".join(parts).strip():
            with at(place := f"{file}:{start}"):
                found.append(_instruction(place, joined, escape, lines, number))
            number += sum(each.text.count("\n") + 1 for each in found[-1].heredocs)
    return found


def _escape(lines: list[str], file: str) -> str:
    escape = "\\"
    for number, line in enumerate(lines, 1):
        if not (found := _DIRECTIVE.fullmatch(line.strip())):
            break
        name, value = found[1].lower(), found[2]
        with at(f"{file}:{number}"):
            if name == "syntax" and not _OWN_SYNTAX.fullmatch(value):
                raise Refused(f"The syntax {value} is not supported. Use docker/dockerfile.")
            if name == "escape" and (escape := value) not in ("\\", "`"):
                raise Refused("The escape character is a backslash or a backtick.")
    return escape


def _instruction(place: str, text: str, escape: str, lines: list[str], after: int) -> Instruction:
    keyword, rest = [*text.split(None, 1), ""][:2]
    if "\0" in text:
        raise Refused("It holds a zero byte. Save the file as UTF-8.")
    if (keyword := keyword.upper()) not in _KEYWORDS.split():
        raise Refused(f"{keyword[:40]} is not an instruction. Is a backslash missing above?")
    flags = []
    for word in raw_words(rest, escape):
        if not word.startswith("--"):
            break
        flags.append(word)
        rest = rest[len(word) :].lstrip()
    if not rest and keyword not in ("CMD", "ENTRYPOINT"):
        raise Refused(f"{keyword} needs an argument.")
    bare = Instruction(place, keyword, tuple(flags), rest, (), escape)
    inner = rest.split()[0].upper() if keyword == "ONBUILD" else keyword
    if inner not in ("ADD", "COPY", "RUN") or bare.listed is not None or "<<" not in rest:
        return bare
    return Instruction(place, keyword, bare.flags, rest, _heredocs(rest, lines, after), escape)


def _heredocs(rest: str, lines: list[str], start: int) -> tuple[Heredoc, ...]:
    heredocs, words = [], list(raw_words(rest, "\\"))
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if not (found := _HEREDOC.fullmatch(word)):
            continue
        written = found[2] or following
        name, tabs = re.sub(r"[\"'\\]", "", written), "\t" * bool(found[1])
        ends = (n for n in range(start, len(lines)) if lines[n].lstrip(tabs) == name)
        if not name or (end := next(ends, None)) is None:
            # The shell's own operator, as in $((1 << 4)).
            if not found[2]:
                continue
            raise Refused(f"No line ends the heredoc {expand(written, {})}.")
        text = "".join(f"{line}\n" for line in lines[start:end])
        heredocs.append(Heredoc(name, text, bool(tabs), name == written))
        start = end + 1
    return tuple(heredocs)
