"""`tightbox watch` shows this user's running trials and their alarms, as they happen.

The board holds what is known. It is shown as lines, for a pipe or a script, or as a live view,
which draws only `Text`, so that nothing is read as markup.
"""

import json
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tightbox.cli import options
from tightbox.cli.approve import question_lines
from tightbox.evidence.console import PREFIX, alarm_identity, alarm_line
from tightbox.evidence.log import Event
from tightbox.evidence.running import FollowedTrial, LogFollower, RegistryEntry
from tightbox.evidence.text import printable
from tightbox.netpolicy.reactions import Action
from tightbox.netpolicy.severity import Severity
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial import oversight
from tightbox.sandboxes.trial.oversight import Question

FORMAT_VERSION = 1

_POLL_SECONDS = 0.2
_SECONDS_AFTER_THE_END = 30
_SECONDS_AFTER_SILENCE = 10
_MAX_GROUPS = 500

_KEY = re.compile(r"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_MOVES = {"\x1b[A": -1, "\x1bOA": -1, "\x1b[B": 1, "\x1bOB": 1, "\t": 1}
# Capitals, so that a slip of the hand ends no trial.
_ACTIONS = {"C": Action.CUT, "P": Action.PAUSE, "K": Action.KILL, "R": Action.RESUME}
_HELP = "up/down select   y allow  n refuse   C cut  P pause  R resume  K kill   q quit"
_STYLES = {
    "critical": "bold red",
    "high": "yellow",
    "waiting": "cyan",
    "paused": "bold magenta",
    "cut": "magenta",
    "lost": "bold red",
    "ended": "dim",
}
_MAX_QUESTIONS = 5


def watch(
    task: Annotated[
        str, typer.Option(metavar="NAME", help="Only this task's trials. * matches anything.")
    ] = "*",
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Only trials with this label. Repeatable."),
    ] = None,
    trial: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this trial: its id, or the last part.")
    ] = None,
    severity: Annotated[
        Literal["info", "notice", "high", "critical"],
        typer.Option(help="Show events of this severity and above."),
    ] = "high",
    once: Annotated[bool, typer.Option("--once", help="Print the present state and exit.")] = False,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print a line of JSON for each change; with --once, just one."),
    ] = False,
) -> None:
    """Show this user's running trials, their alarms and the requests that they hold.

    In a terminal it is a live view, where keys approve requests and respond to trials. In a pipe
    it prints a line for each change.
    """
    labels = options.read_pairs(
        label, typer.BadParameter("A label is NAME=VALUE.", param_hint="--label")
    )
    board = Board(Filters(task, labels, trial, severity))
    with suppress(KeyboardInterrupt):
        if not (once or as_json) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            _show_live(board)
        else:
            (_print_state if once else _print_changes)(board, as_json=as_json)


@dataclass(frozen=True, slots=True)
class Filters:
    task: str
    labels: Mapping[str, str]
    trial: str | None
    severity: str

    def admits(self, entry: RegistryEntry) -> bool:
        return (
            (entry.task == self.task or fnmatchcase(entry.task, self.task))
            and self.labels.items() <= entry.labels.items()
            and self.trial in (None, entry.trial, entry.short_id)
        )

    def shows(self, event: Event) -> bool:
        order = list(Severity)
        return event["severity"] in order[order.index(Severity(self.severity)) :]


@dataclass
class EventGroup:
    """Events of one trial that a person would call the same."""

    entry: RegistryEntry
    last: Event
    count: int = 0


@dataclass(frozen=True, slots=True)
class Change:
    """With neither an event nor a question, the trial was found, or is over."""

    trial: FollowedTrial
    state: str
    event: Event | None = None
    is_repeat: bool = False
    question: Question | None = None


class Board:
    """Follows the running trials. Each `update` reads what they have logged since the last."""

    def __init__(self, filters: Filters) -> None:
        self._filters = filters
        self._following = LogFollower(filters.admits)
        self._groups: dict[bool, dict[tuple[str, str], EventGroup]] = {True: {}, False: {}}
        """The critical ones apart, so that a flood of others cannot push one out."""
        self._questions: dict[str, dict[str, Question]] = {}
        self._asked_about: dict[str, set[int]] = {}
        self._silent: dict[str, float] = {}
        """When to ask a suspended trial again. Each try stalls the whole view."""

    @property
    def trials(self) -> list[FollowedTrial]:
        return list(self._following.trials.values())

    @property
    def is_behind(self) -> bool:
        return self._following.is_behind

    @property
    def groups(self) -> list[EventGroup]:
        """The critical ones first, and then the latest."""
        return [group for each in self._groups.values() for group in reversed(each.values())]

    @property
    def questions(self) -> list[tuple[RegistryEntry, Question]]:
        return [
            (trial.entry, question)
            for trial in self.trials
            for question in self._questions.get(trial.entry.trial, {}).values()
        ]

    def update(self) -> list[Change]:
        self._following.forget_ended(_SECONDS_AFTER_THE_END)
        changes = []
        for trial, event in self._following.poll():
            if event is None:
                changes.append(Change(trial, trial.state))
            elif self._filters.shows(event):
                changes.append(Change(trial, trial.state, event, self._group(trial.entry, event)))
        for trial in self.trials:
            changes += [Change(trial, trial.state, question=new) for new in self._ask(trial)]
        return changes

    def _group(self, entry: RegistryEntry, event: Event) -> bool:
        groups = self._groups[event["severity"] == Severity.CRITICAL]
        # Steps of a trial's life differ only in `state`.
        key = entry.trial, f"{event.get('state')} {alarm_identity(event)}"
        group = groups[key] = groups.pop(key, EventGroup(entry, event))
        group.last, group.count = event, group.count + 1
        if len(groups) > _MAX_GROUPS:
            del groups[next(iter(groups))]
        return group.count > 1

    def _ask(self, trial: FollowedTrial) -> list[Question]:
        """The log leaves out queries and bodies, so these come from the trial itself."""
        id = trial.entry.trial
        before = self._questions.pop(id, {})
        if not trial.held:
            self._asked_about.pop(id, None)
            self._silent.pop(id, None)
            return []
        now = before
        if self._asked_about.get(id) != trial.held and time.monotonic() >= self._silent.get(id, 0):
            try:
                now = {each.id: each for each in oversight.list_questions(trial.entry)}
                self._asked_about[id] = {int(each.partition("-")[2]) for each in now}
            except SandboxError:
                self._silent[id] = time.monotonic() + _SECONDS_AFTER_SILENCE
        self._questions[id] = now
        return [question for question in now.values() if question.id not in before]


def _print_changes(board: Board, *, as_json: bool) -> None:
    # As for any filter, a reader that leaves ends it.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    while True:
        for change in board.update():
            if as_json:
                print(json.dumps(_as_dict(change)), flush=True)
            elif not change.is_repeat:
                print(_line(change.trial.entry, _text(change)), flush=True)
        if not board.is_behind:
            time.sleep(_POLL_SECONDS)


def _print_state(board: Board, *, as_json: bool) -> None:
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
        print(_line(group.entry, _event_text(group.last, group.count)))
    for entry, question in board.questions:
        print(_line(entry, f"held as {question.id}: {question.describe()}"))
    if not board.trials:
        print("No trial is running.")


def _event_text(event: Event, count: int = 1) -> str:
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
    return _event_text(change.event) if change.event else change.state


def _line(entry: RegistryEntry, text: str) -> str:
    return f"{entry.short_id} {printable(entry.task, 60)}: {text}"


def _show_live(board: Board) -> None:
    screen, console = _Screen(board), Console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            board.update()
            live.update(screen.draw(console.height, console.width), refresh=True)
            if select.select(keys, [], [], 0 if board.is_behind else _POLL_SECONDS)[0]:
                typed = _KEY.findall(os.read(keys[0], 64).decode(errors="replace"))
                if not typed or "q" in typed:
                    return
                # One key for each frame: what is typed ahead could answer an unseen request.
                screen.press(typed[0])


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    before = tty.setcbreak(sys.stdin)
    try:
        yield [sys.stdin.fileno()]
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


class _Screen:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._selected: str | None = None
        """An id and not a row, so that a list that shifts puts nothing else under a key."""
        self._message = ""

    def press(self, key: str) -> None:
        choices = self._choices()
        if key in _MOVES and choices:
            ids = list(choices)
            at = ids.index(self._selected) + _MOVES[key] if self._selected in ids else 0
            self._selected, self._message = ids[at % len(ids)], ""
        elif key in ("y", "n", *_ACTIONS):
            try:
                self._message = self._act(key, choices.get(self._selected or ""))
            except SandboxError as error:
                self._message = str(error)

    def draw(self, height: int, width: int) -> RenderableType:
        board = self._board
        running = sum(trial.over_at is None for trial in board.trials)
        held = self._held_lines(width, max_detail=height // 3)
        room = max(2, height - len(held) - 6)
        by_id = {trial.entry.trial: trial for trial in self._by_urgency()}
        trials = self._around_selected(by_id, max(1, room // 2))
        shown = board.groups[: room - len(trials)]
        alarms = [
            _row(
                f"{printable(group.last['time'][11:19])} {group.entry.short_id} "
                + _event_text(group.last, group.count),
                _STYLES.get(group.last["severity"], ""),
            )
            for group in shown
        ]
        hidden = len(board.groups) - len(shown)
        return Group(
            _row(f"tightbox: {running} running, {len(board.questions)} held", "bold"),
            _row(printable(self._message) or _HELP, "reverse" if self._message else "dim"),
            *held,
            Text(),
            self._table(trials),
            Text(),
            _row("Alarms (UTC)" + f", and {hidden} more" * bool(hidden), "bold"),
            *alarms,
        )

    def _choices(self) -> dict[str, RegistryEntry]:
        held = {question.id: entry for entry, question in self._board.questions}
        return held | {trial.entry.trial: trial.entry for trial in self._by_urgency()}

    def _by_urgency(self) -> list[FollowedTrial]:
        def urgency(trial: FollowedTrial) -> tuple[bool, bool, bool]:
            return trial.over_at is None, bool(trial.counts["critical"]), bool(trial.counts["high"])

        return sorted(self._board.trials, key=urgency, reverse=True)

    def _around_selected[T](self, rows: Mapping[str, T], most: int) -> list[T]:
        ids = list(rows)
        at = ids.index(self._selected) if self._selected in ids else 0
        start = max(0, at + 1 - most)
        return list(rows.values())[start : start + most]

    def _act(self, key: str, entry: RegistryEntry | None) -> str:
        if entry is None or self._selected is None:
            return "Select a row first, with the arrow keys."
        if key in _ACTIONS:
            oversight.respond(entry, _ACTIONS[key])
            return f"trial {entry.short_id}: {_ACTIONS[key]}"
        if self._selected == entry.trial:
            return "Select a held request first."
        oversight.answer(entry, self._selected, allow=key == "y", via="watch")
        return f"{self._selected} was {'allowed' if key == 'y' else 'refused'}"

    def _held_lines(self, width: int, max_detail: int) -> list[Text]:
        questions = {question.id: question for _, question in self._board.questions}
        lines = []
        for question in self._around_selected(questions, _MAX_QUESTIONS):
            is_selected = question.id == self._selected
            left = max(0, round(question.expires - time.time()))
            text = f"held {question.id} ({left} s): {question.describe()}"
            lines.append(_row(text, "cyan reverse" if is_selected else "cyan"))
            if is_selected:
                step = max(1, width - 2)
                whole = question_lines(question)
                parts = [line[n : n + step] for line in whole for n in range(0, len(line), step)]
                if len(parts) > max_detail:
                    parts[max_detail:] = ["it goes on: tightbox approve lists all of it"]
                lines += [_row(f"  {part}") for part in parts]
        return lines

    def _table(self, trials: list[FollowedTrial]) -> Table:
        table = Table(box=None, pad_edge=False, header_style="bold")
        for name in ("trial", "task", "state", "time", "allowed", "denied", "high", "critical"):
            table.add_column(name, no_wrap=True, min_width=8 * (name in ("trial", "state")))
        for trial in trials:
            entry, counts = trial.entry, trial.counts
            seconds = int((trial.over_at or time.time()) - entry.began)
            labels = " ".join(f"{name}={value}" for name, value in entry.labels.items())
            table.add_row(
                Text(entry.short_id),
                Text(printable(f"{entry.task} {labels}".strip(), 24)),
                Text(trial.state, _STYLES.get(trial.state, "")),
                Text(f"{seconds // 60}:{seconds % 60:02}"),
                Text(str(counts["allowed"] + counts["mocked"])),
                Text(str(counts["denied"])),
                *(Text(str(counts[s]), _STYLES[s] * bool(counts[s])) for s in ("high", "critical")),
                style="reverse" if entry.trial == self._selected else "",
            )
        return table


def _row(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")
