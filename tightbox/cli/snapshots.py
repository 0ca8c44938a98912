"""`tightbox snapshots`: list and remove them."""

import json
from typing import Annotated

import typer

from tightbox.evidence.text import printable

snapshots = typer.Typer(help="List the stored snapshots, or remove some.", rich_markup_mode=None)
_AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


@snapshots.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: _AsJson = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@snapshots.command("list")
def show(as_json: _AsJson = False) -> None:
    """List the snapshots, oldest first."""
    from tightbox.sandboxes.snapshots import list_snapshots
    from tightbox.sandboxes.spec import size_text

    found = list_snapshots()
    if as_json:
        names = ("id", "task", "created", "size")
        rows = [{name: getattr(each, name) for name in names} for each in found]
        typer.echo(json.dumps({"snapshots": rows}))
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
    from tightbox.sandboxes.snapshots import SnapshotError, remove_snapshot, whole_id

    try:
        for name in dict.fromkeys([whole_id(name) for name in names]):
            remove_snapshot(name)
            typer.echo(f"Removed {name}")
    except (SnapshotError, OSError) as error:
        typer.echo(f"tightbox: {printable(str(error), 4096)}", err=True)
        raise typer.Exit(2) from None
