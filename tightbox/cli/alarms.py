"""`tightbox alarms` sends the alarms that are left, and tests the sinks."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tightbox.cli import options
from tightbox.cli.output import fail, print_json, safe, say
from tightbox.evidence.alarms import dispatcher
from tightbox.evidence.alarms.message import sample
from tightbox.evidence.alarms.sinks import SinkError, cause_of, open_sinks
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import config_folder
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under

alarms = typer.Typer(
    help="Deliver alarms that are left, or test the sinks.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@alarms.command()
def flush(
    timeout: Annotated[
        int,
        typer.Option(metavar="SECONDS", min=1, max=86400, help="For each program's backlog."),
    ] = 60,
    discard: Annotated[
        bool, typer.Option("--discard", help="Give up the alarms that still cannot be sent.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Send the alarms that programs left when they exited or were killed.

    Exits 0 if none is left; 1 if some are; 2 if the index cannot be read.
    """
    try:
        result = dispatcher.flush(timeout, discard=discard)
    except EvidenceError as error:
        _refuse(error, as_json)
    sinks = result.by_sink()
    delivered, left = sum(each.delivered for each in sinks), sum(each.left for each in sinks)
    for problem in (*(str(each) for each in sinks if each.left), *result.problems):
        say(problem)
    if as_json:
        rows = [
            {"sink": str(s.sink), "delivered": s.delivered, "left": s.left, "problem": s.problem}
            for s in sinks
        ]
        counts = {"busy_trials": result.busy_trials, "discarded_trials": result.discarded_trials}
        totals = {"delivered": delivered, "left": left, "problems": result.problems}
        print_json(totals | counts | {"sinks": rows})
    else:
        typer.echo(
            f"Alarms delivered: {delivered:,}; {'discarded' if discard else 'left'}: {left:,}."
        )
        if result.busy_trials:
            typer.echo(f"Trials that a running program is delivering for: {result.busy_trials}.")
    raise typer.Exit(1 if (left or result.problems) and not discard else 0)


@alarms.command("test")
def send_samples(
    task: Annotated[
        Path | None, typer.Argument(metavar="[TASK]", help="Test this task's sinks too.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Send one test message to each of your sinks.

    Exits 0 if all took it; 1 if one did not; 2 for bad input, or if there is no sink.
    """
    try:
        holder = load_under(task, None) if task else ceiling_in_force()
        sinks = open_sinks(holder.sinks if holder else ())
        if not sinks:
            own = config_folder() / "alarms.yaml"
            raise SinkError(f'There is no sink. List some under "alarms", in a task or in {own}.')
    except (TaskError, SinkError) as error:
        _refuse(error, as_json)
    rows = []
    for sink in sinks:
        problem = None
        try:
            sink.send(sample())
        except Exception as error:
            problem = cause_of(error)
        rows.append({"sink": str(sink), "sent": problem is None, "problem": problem})
        if not as_json:
            line = f"Not sent to {sink}: {problem}." if problem else f"Sent to {sink}."
            typer.echo(safe(line))
    if as_json:
        print_json({"sinks": rows})
    raise typer.Exit(0 if all(row["sent"] for row in rows) else 1)


def _refuse(error: Exception, as_json: bool) -> NoReturn:
    lines = (f"tightbox: {safe(line)}" for line in str(error).splitlines())
    fail(lines, as_json, {"error": str(error)})
