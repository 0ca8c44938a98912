"""The `tightbox` command, which imports only the subcommand that is named."""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tightbox.version import __version__

# In the order of the help. Each is a function or a group, in a module of the same name. A module
# that reads its arguments in a way of its own also has a class `Parser`.
_SUBCOMMANDS = (
    *("run", "batch", "build", "audit", "preflight", "explain", "draft", "watch", "approve"),
    *("respond", "report", "diff", "verify", "prune", "witness", "doctor", "init", "alarms"),
    *("snapshots", "schema"),
)
_SHARED_MODULES = {"respond": "approve"}


def _imported(module: str) -> ModuleType:
    """What it makes lasts to the end, so no collection need look at it, now or at exit."""
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # An unknown name loads them all, so that the error can suggest one.
        for name in [cmd_name] if cmd_name in _SUBCOMMANDS else _SUBCOMMANDS:
            module = vars(_imported(f"tightbox.cli.{_SHARED_MODULES.get(name, name)}"))
            holder = typer.Typer(rich_markup_mode=None)
            if isinstance(module[name], typer.Typer):
                holder.add_typer(module[name], name=name)
            else:
                holder.command(name, cls=module.get("Parser"))(module[name])
            self.commands.update(typer.main.get_group(holder).commands)
        return self.commands.get(cmd_name)


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tightbox {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run commands in a sandbox whose only route out is a policing proxy, and audit it."""
    from tightbox.cli.output import say
    from tightbox.system.progress import report_to

    report_to(say)


def main() -> None:
    if sys.platform != "linux":
        sys.exit("tightbox needs Linux. On another system, run it in a Linux virtual machine.")
    app(prog_name="tightbox")
