"""`tightbox snapshots` lists and removes snapshots."""

from typing import Annotated

import typer

from tightbox.cli import options
from tightbox.cli.output import exit_on, print_json
from tightbox.evidence.text import printable
from tightbox.sandboxes.errors import SnapshotError
from tightbox.sandboxes.snapshots import list_snapshots, remove_snapshot, whole_id
from tightbox.sandboxes.spec import size_text

snapshots = typer.Typer(help="List the stored snapshots, or remove some.", rich_markup_mode=None)


@snapshots.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: options.AsJson = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@snapshots.command("list")
def show(as_json: options.AsJson = False) -> None:
    """List the snapshots, oldest first."""
    found = list_snapshots()
    if as_json:
        names = ("id", "task", "created", "size")
        rows = [{name: getattr(each, name) for name in names} for each in found]
        print_json({"snapshots": rows})
        return
    for each in found:
        task = printable(each.task) if each.created else "(damaged, or from a newer tightbox)"
        typer.echo(
            f"{each.id}  {printable(each.created[:19]):19}  {size_text(each.size):>10}  {task}"
        )
    if not found:
        typer.echo("There are no snapshots.")


@snapshots.command()
def remove(
    names: Annotated[list[str], typer.Argument(metavar="ID...", help="Ids, or unique prefixes.")],
) -> None:
    """Remove snapshots. If one is unknown, it exits 2 and removes none."""
    with exit_on(SnapshotError, OSError, as_json=False):
        for name in dict.fromkeys([whole_id(name) for name in names]):
            remove_snapshot(name)
            typer.echo(f"Removed {name}")
