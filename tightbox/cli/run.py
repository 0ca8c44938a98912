"""`tightbox run` runs one command in one trial."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from tightbox.cli import options
from tightbox.cli.output import BAD_INPUT, OWN_FAILURE
from tightbox.sandboxes.supervisor import Supervisor


class Parser(TyperCommand):
    """A usage error exits 125 too. The usual 2 could be taken for the command's own status."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = (each for each in self.params if isinstance(each, TyperOption) and not each.is_flag)
        with_values = [name for each in own for name in each.opts]
        try:
            return super().parse_args(ctx, _with_separator(args, with_values))
        except Exception as error:
            if getattr(error, "exit_code", 0) == BAD_INPUT:
                error.exit_code = OWN_FAILURE  # type: ignore[attr-defined]
            raise


def _with_separator(args: list[str], with_values: list[str]) -> list[str]:
    """From the command's first word on, nothing is an option of ours, with or without `--`."""
    words = 0
    for position, argument in enumerate(args):
        if argument == "--":
            break
        is_value = position > 0 and args[position - 1] in with_values
        words += not (is_value or argument.startswith("-"))
        if words == 2:
            return [*args[:position], "--", *args[position:]]
    return args


def run(
    task: options.TaskFile,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- CMD...", help="The command and its arguments."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The trial's folder. Default: a new one under XDG state."),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print the summary as JSON; the command's output goes to stderr."
        ),
    ] = False,
    workspace: options.Workspace = None,
    patch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the changes to the workspace, for git apply."),
    ] = None,
    snapshot: options.Snapshot = None,
    save_snapshot: Annotated[
        bool, typer.Option("--save-snapshot", help="Keep the final files as a snapshot.")
    ] = False,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Put this in the summary, like model=x. Repeatable."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Recorded, and set as TIGHTBOX_SEED inside.")
    ] = None,
    record_output: Annotated[
        bool, typer.Option("--record-output", help="Keep the end of the output in the summary.")
    ] = False,
    policy: options.Policy = None,
    certificate: options.CertificateFile = None,
    key: options.TrustedKeys = None,
    require: options.Covered = None,
    ask: Annotated[
        bool, typer.Option("--ask", help="Hold requests to unlisted hosts for tightbox approve.")
    ] = False,
    fail_on: options.FailOn = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE.har", help="Write the HTTP exchanges, with secrets removed."),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(metavar="FILE.har", help="Answer from this recording, and send nothing live."),
    ] = None,
) -> None:
    """Run a command in the task's sandbox.

    Exits with the command's own status; 123 if a leak or a response stopped it, or --fail-on
    applies; 124 at the time limit; 125 for a bad task, a ceiling exceeded, a certificate that does
    not fit, a failed set-up or incomplete evidence; 126 and 127 as in a shell.
    """
    _fill_closed_streams()
    with Supervisor() as supervisor:
        # Imported here, so that it loads while the supervisor's children do.
        from tightbox.cli.foreground import Choices, run_in_foreground

        choices = Choices(
            workspace,
            patch,
            snapshot,
            save_snapshot,
            label or [],
            seed,
            record_output,
            policy,
            certificate,
            key,
            require or None,
            ask,
            fail_on and fail_on.strip().lower(),
            record=record,
            replay=replay,
        )
        raise typer.Exit(run_in_foreground(supervisor, task, command or [], out, as_json, choices))


def _fill_closed_streams() -> None:
    # Otherwise the next fd opened, perhaps the log's, would be taken for the stream.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
