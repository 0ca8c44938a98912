"""`tightbox build`: make a task's baseline ahead of its first trial.

Building a baseline at a terminal, with `setup`'s output on stderr.
"""

import asyncio
import codecs
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tightbox.evidence.console import PREFIX, AlarmFeed
from tightbox.evidence.text import printable
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.cache import discard
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.setup import SETUP_EVIDENCE, Preparation

_MAX_LINE = 4096


def build(
    task: Annotated[Path, typer.Argument(metavar="TASK", help="The task file.")],
    workspace: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Use this folder as the fixture.")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Run setup even if its result is cached.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Copy the fixture and run the task's setup, unless the result is already cached.

    Exits 0 if the baseline is ready, 1 if it could not be built, 2 for bad input.
    """
    from tightbox.evidence.errors import EvidenceError
    from tightbox.netpolicy.errors import TaskError
    from tightbox.netpolicy.taskfile.load import load_task, with_workspace
    from tightbox.sandboxes.errors import SandboxError

    try:
        loaded = load_task(task)
        loaded = with_workspace(loaded, workspace) if workspace else loaded
        report = build_baseline(loaded, again=again)
    except (TaskError, SandboxError, EvidenceError) as error:
        if as_json:
            typer.echo(json.dumps({"baseline_digest": None, "error": str(error)}))
        for line in str(error).splitlines():
            typer.echo(printable(line, 4096), err=True)
        raise typer.Exit(2 if isinstance(error, TaskError) else 1) from None
    if as_json:
        typer.echo(json.dumps(report))
        return
    how = "built" if report["ran_setup"] else "ready"
    typer.echo(f"{printable(loaded.name)}: baseline {report['baseline_digest'][:16]} is {how}")


def build_baseline(task: Task, *, again: bool = False) -> dict[str, Any]:
    with Supervisor() as supervisor:
        return asyncio.run(_build(task, supervisor, again))


async def _build(task: Task, supervisor: Supervisor, again: bool) -> dict[str, Any]:
    lines, steps = _Lines(), []

    def announce(step: str) -> None:
        steps.append(step)
        lines.flush()
        _say(PREFIX + printable(step, _MAX_LINE))

    preparation = Preparation(
        task, supervisor, on_alarm=AlarmFeed(_say).show, on_progress=announce, on_output=lines.add
    )
    try:
        baseline = await preparation.baseline()
        baseline.release()
        if again and not steps and "setup" in baseline.entries:
            if not discard(baseline.entries["setup"].path):
                raise SandboxError(
                    "The cached baseline is in use by a trial or a snapshot. Close the trial, or "
                    "remove the snapshot."
                )
            baseline = await preparation.baseline()
            baseline.release()
    finally:
        lines.flush()
    setup = baseline.entries.get("setup")
    return {
        "task": task.name,
        "baseline_digest": baseline.digest,
        "ran_setup": bool(steps),
        "setup_evidence": (setup.path / SETUP_EVIDENCE).read_text() if setup else None,
    }


class _Lines:
    """What a package prints is no more trusted than an agent's text."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def add(self, chunk: bytes) -> None:
        *whole, rest = (self._unfinished + self._decoder.decode(chunk)).split("\n")
        self._unfinished = rest[-_MAX_LINE:]
        for line in whole:
            # A progress bar redraws its line. The last drawing is the one to show.
            _say(printable(line.rstrip("\r").rpartition("\r")[2].expandtabs(), _MAX_LINE))

    def flush(self) -> None:
        if self._unfinished:
            self.add(b"\n")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
