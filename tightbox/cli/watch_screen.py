"""This is the live view of `tightbox watch`. It draws only `Text`, so nothing is read as markup."""

import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tightbox.cli.approve import question_lines
from tightbox.cli.watch_board import POLL_SECONDS, Board
from tightbox.cli.watch_lines import event_text
from tightbox.evidence.running import FollowedTrial, RegistryEntry
from tightbox.evidence.text import printable
from tightbox.netpolicy.reactions import Action
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial import oversight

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


def show_live(board: Board) -> None:
    screen, console = _Screen(board), Console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            board.update()
            live.update(screen.draw(console.height, console.width), refresh=True)
            if select.select(keys, [], [], 0 if board.is_behind else POLL_SECONDS)[0]:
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
        trials = _around(self._by_urgency(), self._position_of_trial(), max(1, room // 2))
        shown = board.groups[: room - len(trials)]
        alarms = [
            _row(
                f"{printable(group.last['time'][11:19])} {group.entry.short_id} "
                + event_text(group.last, group.count),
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

    def _position_of_trial(self) -> int:
        ids = [trial.entry.trial for trial in self._by_urgency()]
        return ids.index(self._selected) if self._selected in ids else 0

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
        questions = [question for _, question in self._board.questions]
        ids = [question.id for question in questions]
        at = ids.index(self._selected) if self._selected in ids else 0
        lines = []
        for question in _around(questions, at, _MAX_QUESTIONS):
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


def _around[T](rows: list[T], at: int, most: int) -> list[T]:
    start = max(0, at + 1 - most)
    return rows[start : start + most]
