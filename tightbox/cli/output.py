"""Subcommands print, and exit after an error, through these functions.

A sandbox may have chosen any text, so it is made printable before it reaches a terminal.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from tightbox.evidence.text import printable

BAD_INPUT = 2
STOPPED_BY_POLICY = 123
OWN_FAILURE = 125
"""Of `tightbox run`, whose lower exit statuses are its command's."""

MAX_LINE = 4096


def safe(text: object) -> str:
    """As one printable line."""
    return printable(str(text), MAX_LINE)


def say(text: object) -> None:
    """Print a line of tightbox's own on stderr."""
    typer.echo(f"tightbox: {safe(text)}", err=True)


def print_json(document: object, indent: int | None = None) -> None:
    typer.echo(json.dumps(document, indent=indent))


def fail(
    lines: Iterable[str], as_json: bool, document: object, status: int = BAD_INPUT
) -> NoReturn:
    """Exit, with `lines` on stderr as they are, and under `--json` with `document` on stdout."""
    if as_json:
        print_json(document)
    for line in lines:
        typer.echo(line, err=True)
    raise typer.Exit(status)


@contextmanager
def exit_on(*errors: type[Exception], as_json: bool, **fields: object) -> Iterator[None]:
    """Report these errors as bad input. The JSON document has `fields`, and then `error`."""
    try:
        yield
    except errors as error:
        fail([f"tightbox: {safe(error)}"], as_json, fields | {"error": str(error)})
