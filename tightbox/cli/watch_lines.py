"""`tightbox watch` prints these lines for a pipe or a script."""

import json
import signal
import time
from dataclasses import asdict
from typing import Any

from tightbox.cli.watch_board import POLL_SECONDS, Board, Change
from tightbox.evidence.console import PREFIX, alarm_line
from tightbox.evidence.log import Event
from tightbox.evidence.running import RegistryEntry
from tightbox.evidence.text import printable

FORMAT_VERSION = 1


def print_changes(board: Board, *, as_json: bool) -> None:
    # As for any filter, a reader that leaves ends it.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while True:
        for change in board.update():
            if as_json:
                print(json.dumps(_as_dict(change)), flush=True)
            elif not change.is_repeat:
                print(_line(change.trial.entry, _text(change)), flush=True)
        if not board.is_behind:
            time.sleep(POLL_SECONDS)


def print_state(board: Board, *, as_json: bool) -> None:
    board.update()
    while board.is_behind:
        board.update()
    if as_json:
        state = {
            "trials": [trial.as_dict() for trial in board.trials],
            "events": [{"event": group.last, "count": group.count} for group in board.groups],
            "held": [asdict(question) for _, question in board.questions],
        }
        print(json.dumps({"v": FORMAT_VERSION, **state}))
        return
    for trial in board.trials:
        print(_line(trial.entry, trial.state))
    for group in board.groups:
        print(_line(group.entry, event_text(group.last, group.count)))
    for entry, question in board.questions:
        print(_line(entry, f"held as {question.id}: {question.describe()}"))
    if not board.trials:
        print("No trial is running.")


def event_text(event: Event, count: int = 1) -> str:
    # A step of a trial's life has its name in `state`, and often no detail.
    named = event | {"detail": event.get("detail") or event.get("state")}
    return alarm_line(named | ({"count": count} if count > 1 else {})).removeprefix(PREFIX)


def _as_dict(change: Change) -> dict[str, Any]:
    fields = {"v": FORMAT_VERSION, **change.trial.as_dict(), "state": change.state}
    del fields["counts"]
    if change.event:
        return fields | {"is": "event", "event": change.event}
    if change.question:
        return fields | {"is": "held", "held": asdict(change.question)}
    return fields | {"is": "trial"}


def _text(change: Change) -> str:
    if change.question:
        return f"held as {change.question.id}: {change.question.describe()}"
    return event_text(change.event) if change.event else change.state


def _line(entry: RegistryEntry, text: str) -> str:
    return f"{entry.short_id} {printable(entry.task, 60)}: {text}"
