"""Writes the table of commands from the command line's own help texts."""

import re
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperArgument, TyperGroup

from scripts.reference import table
from tightbox.cli.main import app

_FIRST_SENTENCE = re.compile(r"(.*?\.)(?: |$)")
_EXITS = re.compile(r"Exits (?:with )?(.*)\.$")
_BETWEEN_CODES = re.compile(r"[;,] (?=\d)|, and (?=\d)")
# The page says these once, for all commands.
_USUAL = re.compile(r"0\b.*|2 for bad input")
_REFERS_BACK = re.compile(r"1 if \w+ (did not|are|is not)\b")


def _rows(group: TyperGroup, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str, str]]:
    context = typer.Context(group)
    for name in group.list_commands(context):
        command: Any = group.get_command(context, name)
        if isinstance(command, TyperGroup):
            yield from _rows(command, (*path, name))
            continue
        arguments = [_usage(each) for each in command.params if isinstance(each, TyperArgument)]
        text = " ".join(command.help.split())
        usage = " ".join([*path, name, *arguments])
        yield f"`{usage}`", _FIRST_SENTENCE.findall(text)[0], _exit_codes(text)


def _exit_codes(text: str) -> str:
    codes = _BETWEEN_CODES.split(found[1]) if (found := _EXITS.search(text)) else []
    # "1 if some are" makes no sense without "0 if none is left".
    keeps_first = any(map(_REFERS_BACK.match, codes))
    kept = (
        each
        for n, each in enumerate(codes)
        if (keeps_first and not n) or not _USUAL.fullmatch(each)
    )
    return "; ".join(kept)


def _usage(argument: TyperArgument) -> str:
    name = argument.metavar or str(argument.name).upper()
    return name if argument.required or name.startswith("[") else f"[{name}]"


def commands() -> str:
    return table(("Command", "Job", "Exit codes"), _rows(typer.main.get_group(app)))


TABLES = {"commands": commands}
