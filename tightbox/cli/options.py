"""The options that several subcommands share are declared and read here."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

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
MaxAge = Annotated[
    str | None,
    typer.Option(
        "--max-age",
        metavar="TIME",
        help="Reuse results of live checks up to this old. 0 runs them all. Default: 1h.",
    ),
]
CertificateFile = Annotated[
    Path | None,
    typer.Option("--certificate", metavar="FILE", help="A certificate that must fit the task."),
]
Snapshot = Annotated[
    str | None, typer.Option(metavar="ID", help="Start from this snapshot's files.")
]
Covered = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B", help="What the certificate must cover. Default: everything."),
]
FailOn = Annotated[
    str | None,
    typer.Option(metavar="SEVERITY", help="Exit 123 after a high, or a critical, alarm."),
]
TrustedKeys = Annotated[
    list[Path] | None,
    typer.Option(
        "--key",
        metavar="PUBLIC",
        help="A file or a folder of public keys to trust. Repeatable. Default: your own.",
    ),
]

FAILING_SEVERITIES = {None: (), "high": ("high", "critical"), "critical": ("critical",)}
"""For each value of `--fail-on`."""


class BadInput(Exception):
    """A mistake on the command line. The text gives the cause and the way out."""


def check_fail_on(value: str | None, error: type[Exception]) -> None:
    if value not in FAILING_SEVERITIES:
        raise error(f'--fail-on is "{value}". Give high or critical.')


def read_pairs(given: Iterable[str] | None, error: Exception) -> dict[str, str]:
    """The values of a repeatable NAME=VALUE option. Raises `error` if one has another form."""
    pairs = [each.partition("=") for each in given or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise error
    return {name: value for name, _, value in pairs}
