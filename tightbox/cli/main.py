"""The `tightbox` command. Each subcommand imports what it needs only when it runs."""

import atexit
import gc
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from tightbox.version import __version__

# In the order of the help. Each is a function or a group, in a module of the same name.
_SUBCOMMANDS = (
    *("run", "batch", "build", "audit", "preflight", "explain", "draft", "watch", "approve"),
    *("respond", "report", "diff", "verify", "prune", "witness", "doctor", "init", "alarms"),
    "snapshots",
)
_SHARED_MODULES = {"respond": "approve"}
_PARSERS = {"run": "RunCommand", "batch": "BatchCommand"}
# Importing makes many objects and no garbage. Python's own 2,000 would search them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _app_with(subcommands: Iterable[str]) -> typer.Typer:
    made = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    made.callback()(_options)
    for name in subcommands:
        module = vars(import_module(f"tightbox.cli.{_SHARED_MODULES.get(name, name)}"))
        if isinstance(module[name], typer.Typer):
            made.add_typer(module[name], name=name)
        else:
            made.command(cls=module[_PARSERS[name]] if name in _PARSERS else None)(module[name])
    return made


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tightbox {__version__}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run commands in a sandbox whose only route out is a policing proxy, and audit it."""


def main() -> None:
    if sys.platform != "linux":
        sys.exit("tightbox needs Linux. On another system, run it in a Linux virtual machine.")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Spares the last collections, of memory that the kernel is about to take back.
    atexit.register(gc.freeze)
    named = [name for name in sys.argv[1:2] if name in _SUBCOMMANDS]
    _app_with(named or _SUBCOMMANDS)(prog_name="tightbox")


if TYPE_CHECKING:
    app: typer.Typer
    """With every subcommand. It is made on first use."""
else:

    def __getattr__(name: str) -> object:
        if name != "app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, _app_with(_SUBCOMMANDS))
