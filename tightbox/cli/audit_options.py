"""What `audit` and `preflight` share: options, exit statuses, and how they give up."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tightbox.evidence.text import printable

if TYPE_CHECKING:
    from tightbox.netpolicy.task import Task

EXIT_STATUS = {"held": 0, "breached": 1, "inconclusive": 3}

TaskFile = Annotated[Path, typer.Argument(metavar="TASK", help="The task file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Build = Annotated[
    bool,
    typer.Option("--build", help="First run the task's setup if need be, on the real network."),
]
Policy = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="The ceiling that the task must stay within."),
]
Require = Annotated[
    list[str] | None,
    typer.Option(
        "--require", metavar="A,B", help="Only these properties, like egress,state. Default: all."
    ),
]
Workspace = Annotated[
    Path | None, typer.Option("--workspace", metavar="DIR", help="Use this folder as the fixture.")
]
CertificateFile = Annotated[
    Path | None,
    typer.Option("--certificate", metavar="FILE", help="A certificate that must fit the task."),
]
TrustedKey = Annotated[
    Path | None,
    typer.Option("--key", metavar="PUBLIC", help="The public key to trust. Default: your own."),
]


class BadInput(Exception):
    """Of the command line. The text gives the cause and the way out."""


def properties_named(words: list[str] | None) -> list[str]:
    from tightbox.audits.preflight import required_properties

    try:
        return required_properties(words or None)
    except ValueError as error:
        raise BadInput(f"--require: {error}") from None


def prepare_task(task: "Task", may_use_network: bool) -> None:
    from tightbox.audits.preflight import prepare

    def build(task: "Task") -> None:
        from tightbox.cli.build import build_baseline

        build_baseline(task)

    prepare(task, may_use_network, build)


@contextmanager
def giving_up_cleanly(as_json: bool) -> Iterator[None]:
    from tightbox.evidence.errors import EvidenceError
    from tightbox.netpolicy.errors import TaskError
    from tightbox.sandboxes.errors import SandboxError

    # Leave by the usual way, which removes the scratch folder.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (TaskError, BadInput, OSError, SandboxError, EvidenceError) as error:
        is_input = isinstance(error, TaskError | BadInput)
        problem = str(error) if is_input else f"The audit could not start: {error}"
        if not isinstance(error, TaskError):
            problem = printable(problem, 4096)
        if as_json:
            typer.echo(json.dumps({"verdict": None, "error": problem}))
        typer.echo(problem, err=True)
        raise typer.Exit(2 if is_input else EXIT_STATUS["inconclusive"]) from None


def say(text: str) -> None:
    typer.echo(f"tightbox: {printable(text, 4096)}", err=True)
