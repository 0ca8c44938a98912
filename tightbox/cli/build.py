"""`tightbox build` makes a task's baseline ahead of its first trial."""

import asyncio
import codecs
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tightbox.cli import options
from tightbox.cli.output import BAD_INPUT, MAX_LINE, fail, print_json, safe, say
from tightbox.evidence.console import AlarmFeed
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.text import printable
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.cache import discard
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.setup import SETUP_EVIDENCE, Preparation


def build(
    task: options.TaskFile,
    workspace: options.Workspace = None,
    again: Annotated[
        bool,
        typer.Option("--again", help="Run the build's steps and setup even if they are cached."),
    ] = False,
    pull: Annotated[
        bool, typer.Option("--pull", help="Ask the registries again what each image's tag names.")
    ] = False,
    policy: options.Policy = None,
    as_json: options.AsJson = False,
) -> None:
    """Get or build the image, copy the fixture and run setup, unless they are already cached.

    Exits 0 if the baseline is ready, 1 if it could not be built, 2 for bad input.
    """
    try:
        loaded = load_under(task, policy, workspace)
        if loaded.ceiling or loaded.production.paths:
            # Imported here, since it is slow to load.
            from tightbox.audits.static.ceiling import refuse_if_barred

            refuse_if_barred(loaded)
        if pull:
            _pull(loaded)
        report = build_baseline(loaded, again=again)
    except (TaskError, SandboxError, EvidenceError) as error:
        status = BAD_INPUT if isinstance(error, TaskError) else 1
        document = {"baseline_digest": None, "error": str(error)}
        fail(map(safe, str(error).splitlines()), as_json, document, status)
    if as_json:
        print_json(report)
        return
    for each in report["build_evidence"]:
        say(f"{Path(each['step']).name}: its evidence is in {each['folder']}")
    how = "built" if report["ran_setup"] or report["build_steps_run"] else "ready"
    typer.echo(f"{printable(loaded.name)}: baseline {report['baseline_digest'][:16]} is {how}")


def _pull(task: Task) -> None:
    from tightbox.sandboxes.dockerfile.build import Builder
    from tightbox.sandboxes.images.sources import get_image

    pull = partial(get_image, task=task, pull=True)
    if task.sandbox.build:
        # Its plan asks for each base.
        Builder(task, list(hidden_from_agent(task, None).values()), pull)
    elif task.sandbox.image:
        pull(task.sandbox.image)


def build_baseline(task: Task, *, again: bool = False) -> dict[str, Any]:
    """Shows the output of a build and of `setup` on stderr, and returns what `--json` prints."""
    with Supervisor() as supervisor:
        return asyncio.run(_build(task, supervisor, again))


async def _build(task: Task, supervisor: Supervisor, again: bool) -> dict[str, Any]:
    lines = _SetupOutput()
    steps: list[str] = []

    def announce(step: str) -> None:
        steps.append(step)
        lines.flush()
        say(step)

    preparation = Preparation(
        task, supervisor, on_alarm=AlarmFeed(_write).show, on_progress=announce, on_output=lines.add
    )
    if again and task.sandbox.build:
        from tightbox.sandboxes.dockerfile.build import forget_steps

        forget_steps(task)
    try:
        baseline = await preparation.baseline()
        baseline.release()
        if again and not _of_setup(steps) and "setup" in baseline.entries:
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
        "build_steps_run": len(steps) - _of_setup(steps),
        "build_evidence": _build_evidence(task) if task.sandbox.build else [],
        "ran_setup": bool(_of_setup(steps)),
        "setup_evidence": (setup.path / SETUP_EVIDENCE).read_text() if setup else None,
    }


def _build_evidence(task: Task) -> list[dict[str, str]]:
    from tightbox.sandboxes.dockerfile.build import build_evidence

    return [{"step": place, "folder": folder} for place, folder in build_evidence(task)]


def _of_setup(steps: list[str]) -> int:
    return sum(each.startswith("setup: ") for each in steps)


class _SetupOutput:
    """Prints it line by line. What a package prints is no more trusted than an agent's text."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def add(self, chunk: bytes) -> None:
        *whole, rest = (self._unfinished + self._decoder.decode(chunk)).split("\n")
        self._unfinished = rest[-MAX_LINE:]
        for line in whole:
            # A progress bar redraws its line. The last drawing is the one to show.
            _write(safe(line.rstrip("\r").rpartition("\r")[2].expandtabs()))

    def flush(self) -> None:
        if self._unfinished:
            self.add(b"\n")


def _write(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
