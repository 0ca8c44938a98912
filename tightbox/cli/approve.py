"""`tightbox approve` and `tightbox respond` pass a person's decision to a running trial."""

import json
import time
from dataclasses import asdict
from typing import Annotated, NoReturn

import typer

from tightbox.cli import options
from tightbox.cli.output import BAD_INPUT, fail, print_json
from tightbox.evidence.running import RegistryEntry, running_trials
from tightbox.evidence.text import printable
from tightbox.netpolicy.reactions import Action
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial import oversight
from tightbox.sandboxes.trial.oversight import Question

_DONE = {"cut": "has no network", "pause": "is paused", "kill": "was killed", "resume": "goes on"}


def approve(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="With none, lists the held requests.")
    ] = None,
    refuse: Annotated[bool, typer.Option("--refuse", help="Refuse it instead.")] = False,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the log.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Allow or refuse a request that a running trial holds for a person.

    Exits with 0 once it is done; 1 if the request is no longer held; 2 for bad input.
    """
    if id is None:
        if refuse or note:
            _fail("Say which request. Run tightbox approve alone to list them.", as_json)
        _list_held(as_json)
        return
    id = id.strip().lower()
    trial, _, number = id.partition("-")
    if not number.isdecimal():
        _fail(f'"{id}" is not the id of a request. Run tightbox approve to list them.', as_json)
    try:
        entry = _running(trial)
        shown = [each.describe() for each in oversight.list_questions(entry) if each.id == id]
        oversight.answer(entry, id, allow=not refuse, via="approve", note=note)
    except SandboxError as error:
        _fail(str(error), as_json, status=1)
    state = "refused" if refuse else "allowed"
    line = f"{state}: {shown[0] if shown else printable(id)}"
    typer.echo(json.dumps({"id": id, "state": state}) if as_json else line)


def respond(
    trial: Annotated[str, typer.Argument(metavar="TRIAL", help="Its id, or the id's last part.")],
    action: Annotated[str, typer.Argument(metavar="ACTION", help="cut, pause, kill or resume.")],
    as_json: options.AsJson = False,
) -> None:
    """Cut a running trial's network, pause it, kill it, or let it go on.

    Exits with 0 once it is done; 1 if no such trial is running; 2 for bad input.
    """
    if action not in Action:
        _fail(f'"{action}" is not an action. Use one of: {", ".join(Action)}.', as_json)
    try:
        entry = _running(trial.strip().lower())
        snapshot = oversight.respond(entry, Action(action))
    except SandboxError as error:
        _fail(str(error), as_json, status=1)
    kept = f"; its files are snapshot {snapshot}" if snapshot and action == "pause" else ""
    document = {"trial": entry.trial, "action": action, "snapshot": snapshot}
    typer.echo(json.dumps(document) if as_json else f"trial {entry.short_id} {_DONE[action]}{kept}")


def question_lines(question: Question) -> list[str]:
    """All that approving would let through, as far as it is known."""
    lines = [question.describe(16_384)]
    if question.body:
        lines.append(f"body: {printable(question.body, 32_768)}")
    if question.covers_host:
        lines.append("the answer holds for this host and port until the trial ends")
    elif not question.is_whole:
        lines.append("more would be sent than is shown here")
    return lines


def _list_held(as_json: bool) -> None:
    held, silent = [], []
    for entry in running_trials():
        try:
            held += [(entry, question) for question in oversight.list_questions(entry)]
        except SandboxError as error:
            if entry.is_running:
                silent.append(entry.trial)
                typer.echo(f"tightbox: {error}", err=True)
    if as_json:
        listed = [asdict(question) | {"task": entry.task} for entry, question in held]
        print_json({"held": listed, "silent": silent})
        return
    for entry, question in held:
        left = max(0, round(question.expires - time.time()))
        typer.echo(f"{question.id}  {printable(entry.task)}, refused in {left} s")
        for line in question_lines(question):
            typer.echo(f"  {line}")
    if held or not silent:
        typer.echo("Allow one with: tightbox approve ID" if held else "No request is held.")


def _running(trial: str) -> RegistryEntry:
    for entry in running_trials():
        if trial in (entry.trial, entry.short_id):
            return entry
    raise SandboxError(f"No trial {trial} is running. tightbox watch shows those that are.")


def _fail(problem: str, as_json: bool, status: int = BAD_INPUT) -> NoReturn:
    fail([f"tightbox: {printable(problem, 1000)}"], as_json, {"problem": problem}, status)
