"""`tightbox watch` shows this user's running trials and their alarms, as they happen."""

import os
import sys
from contextlib import suppress
from typing import Annotated, Literal

import typer

from tightbox.cli import options
from tightbox.cli.watch_board import Board, Filters
from tightbox.cli.watch_lines import print_changes, print_state
from tightbox.cli.watch_screen import show_live


def watch(
    task: Annotated[
        str, typer.Option(metavar="NAME", help="Only this task's trials. * matches anything.")
    ] = "*",
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Only trials with this label. Repeatable."),
    ] = None,
    trial: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this trial: its id, or the last part.")
    ] = None,
    severity: Annotated[
        Literal["info", "notice", "high", "critical"],
        typer.Option(help="Show events of this severity and above."),
    ] = "high",
    once: Annotated[bool, typer.Option("--once", help="Print the present state and exit.")] = False,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print a line of JSON for each change; with --once, just one."),
    ] = False,
) -> None:
    """Show this user's running trials, their alarms and the requests that they hold.

    In a terminal it is a live view, where keys approve requests and respond to trials. In a pipe
    it prints a line for each change.
    """
    labels = options.read_pairs(
        label, typer.BadParameter("A label is NAME=VALUE.", param_hint="--label")
    )
    board = Board(Filters(task, labels, trial, severity))
    with suppress(KeyboardInterrupt):
        if not (once or as_json) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            show_live(board)
        else:
            (print_state if once else print_changes)(board, as_json=as_json)
