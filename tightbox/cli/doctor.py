"""`tightbox doctor` says what this host can enforce."""

from dataclasses import asdict
from typing import Annotated

import typer

from tightbox.cli import options
from tightbox.cli.output import print_json, safe
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force
from tightbox.sandboxes.doctor import Item, diagnose, diagnose_engine
from tightbox.sandboxes.spawn import apparmor_setup_script


def doctor(
    as_json: options.AsJson = False,
    docker: Annotated[
        bool, typer.Option("--docker", help="Examine the Docker backend, in place of the native.")
    ] = False,
    apparmor_setup: Annotated[
        bool,
        typer.Option(
            "--apparmor-setup",
            help="Print the script that lets tightbox's launcher make user namespaces.",
        ),
    ] = False,
) -> None:
    """Say what this host can enforce, with remedies. Exits 1 if trials or audits cannot run."""
    if apparmor_setup:
        typer.echo(apparmor_setup_script(), nl=False)
        return
    items = [*(diagnose_engine() if docker else diagnose()), *_ceilings()]
    ready = all(item.status != "failed" for item in items)
    if as_json:
        print_json({"ready": ready, "items": [asdict(item) for item in items]})
    else:
        for item in items:
            typer.echo(f"{item.status:<8}{item.name:<13}{safe(item.detail)}")
        typer.echo("\nThis host can run trials and audits." if ready else "\nNot ready: see above.")
    raise typer.Exit(0 if ready else 1)


def _ceilings() -> list[Item]:
    try:
        ceiling = ceiling_in_force()
    except TaskError as error:
        return [Item("ceiling", "failed", " ".join(str(error).splitlines()))]
    if not ceiling:
        return [Item("ceiling", "note", "none is imposed")]
    return [Item("ceiling", "ok", f"{each.path} is {each.origin}") for each in ceiling.layers]
