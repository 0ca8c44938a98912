"""`tightbox diff` shows two trials or snapshots side by side.

Text from a record is never taken as markup.
"""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tightbox.cli import options
from tightbox.cli.output import exit_on, print_json
from tightbox.evidence import compare
from tightbox.evidence.compare import Comparison, DiffVerdict, Entry, Record, Section
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import LOG_NAME, SUMMARY_NAME, default_trial_folder
from tightbox.evidence.patch import same_at_start
from tightbox.evidence.text import printable
from tightbox.sandboxes.errors import SnapshotError
from tightbox.sandboxes.snapshots import find_snapshot

_CHOICES = "Give a trial's folder or id, or a snapshot's id."

MAX_ROWS = 50

_MAX_CELL = 300
_CONTEXT = 40
_SHORT_HASH = 12
_VERDICTS = {
    DiffVerdict.SAME: ("No differences.", "green"),
    DiffVerdict.DIFFERENT: ("A and B differ.", "bold"),
    DiffVerdict.INCONCLUSIVE: ("Inconclusive: the records match, but see the notes.", "yellow"),
}


def diff(
    a: Annotated[
        str, typer.Argument(metavar="A", help="A trial's folder or id, or a snapshot's id.")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, to compare it with.")],
    as_json: options.AsJson = False,
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help="Exit 1 unless they are shown to be the same.")
    ] = False,
) -> None:
    """Compare the files, commands, destinations, packages and score of trials or snapshots."""
    with exit_on(EvidenceError, as_json=as_json):
        comparison = compare.compare(_find(a), _find(b))
    if as_json:
        print_json(comparison.as_dict(), indent=2)
    else:
        _print_comparison(comparison)
    if exit_code and comparison.verdict is not DiffVerdict.SAME:
        raise typer.Exit(1)


def _find(name: str) -> Record:
    if not name:
        raise EvidenceError(f"An argument is empty. {_CHOICES}")
    path = Path(name)
    if os.path.isdir(path):
        return compare.trial_record(path)
    if path.name in (SUMMARY_NAME, LOG_NAME) and os.path.lexists(path):
        return compare.trial_record(path.parent)
    if "/" in name or os.path.lexists(path):
        raise EvidenceError(f"{name} is not a trial's folder. {_CHOICES}")
    if os.path.isdir(folder := default_trial_folder(name)):
        return compare.trial_record(folder)
    try:
        return compare.record_of("snapshot", find_snapshot(name).describe())
    except SnapshotError as error:
        raise EvidenceError(f"No folder or trial is called {name}. {error}") from None


def _print_comparison(comparison: Comparison) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_overview(comparison))
    for name, title in compare.LIST_TITLES.items():
        section = comparison.sections.get(name)
        console.print()
        console.print(Text.assemble((f"{title.capitalize()}: ", "bold"), _tally(section)))
        if section and section.differences:
            console.print(_differences(name, section, comparison))
            if (more := len(section.differences) - MAX_ROWS) > 0:
                console.print(f"and {more} more; --json lists them all")
    console.print()
    for caveat in comparison.caveats:
        console.print(Text(f"Note: {printable(caveat, 1000)}", "yellow"))
    console.print(Text(*_VERDICTS[comparison.verdict]))


def _tally(section: Section | None) -> str:
    if section is None:
        return "not compared"
    if not section.differences and not section.same:
        return "none listed"
    return f"{len(section.differences)} different, {section.same} alike"


def _table(**shares: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, expand=True)
    for heading, share in shares.items():
        table.add_column(heading.strip("_"), ratio=share, overflow="fold")
    return table


def _cell(text: str, style: str = "") -> Text:
    return Text(printable(text, _MAX_CELL), style)


def _overview(comparison: Comparison) -> Table:
    table = _table(_=2, A=7, B=7)
    rows = zip(_facts(comparison.a), _facts(comparison.b), strict=True)
    for (name, heading, a), (_, _, b) in rows:
        if a or b:
            style = "bold yellow" if name in comparison.facts else ""
            table.add_row(heading, _cell(a or "-", style), _cell(b or "-", style))
    return table


def _facts(record: Record) -> Iterator[tuple[str, str, str]]:
    facts = {name: str(value) for name, value in record.facts.items() if value is not None}
    yield "kind", "kind", record.kind
    yield "id", "id", record.id
    yield "task", "task", facts.get("task", "")
    yield "labels", "labels", ", ".join(map("=".join, record.labels.items()))
    yield "baseline_digest", "baseline", _short(facts.get("baseline_digest", ""))
    yield "ended_by", "ended by", facts.get("ended_by", "")
    yield "exit_code", "exit code", facts.get("exit_code", "")
    yield "score", "score", facts.get("score", "")


def _differences(name: str, section: Section, comparison: Comparison) -> Table:
    if name == "commands":
        return _commands(section)
    subject, state, absence = _LAYOUTS[name]
    table = _table(_=4, A=3, B=3)
    for pair in section.differences[:MAX_ROWS]:
        cells = (
            _cell(state(entry))
            if entry
            else Text("not listed" if record.omitted.get(name) else absence, "dim")
            for entry, record in zip(pair, (comparison.a, comparison.b), strict=True)
        )
        table.add_row(_cell(subject(pair[0] or pair[1] or {})), *cells)
    return table


def _commands(section: Section) -> Table:
    table = _table(A=1, B=1)
    for pair in section.differences[:MAX_ROWS]:
        texts = [entry["command"] if entry else "" for entry in pair]
        # Two long scripts are shown from where they part.
        shared = same_at_start(texts[0], texts[1]) if texts[0] != texts[1] else 0
        skipped = shared - _CONTEXT if shared > _MAX_CELL // 2 else 0
        cells = (
            _cell("..." * bool(skipped) + text[skipped:]) + _cell(f" ({_result(entry)})", "dim")
            if entry
            else Text("-", "dim")
            for entry, text in zip(pair, texts, strict=True)
        )
        table.add_row(*cells)
    return table


def _result(command: Entry) -> str:
    return _joined(
        command["kind"] != "exec" and command["kind"],
        command["user"] and f"as {command['user']}",
        "no exit code" if command["exit_code"] is None else f"exit {command['exit_code']}",
        command["timed_out"] and "timed out",
        command["limit"] and f"{command['limit']} limit",
    )


def _change(change: Entry) -> str:
    what = " ".join(filter(None, (change["kind"], change["type"])))
    if change["kind"] == "removed":
        return what
    mode = change["mode"]
    return _joined(
        what,
        f"{stat.S_IMODE(mode & 0xFFFF):o}" if isinstance(mode, int) else mode,
        change["type"] != "folder" and change["size"] is not None and f"{change['size']} B",
        _short(change["sha256"] or ""),
    )


def _destination(entry: Entry) -> str:
    host, port = entry["host"], entry["port"]
    if port is None:
        return str(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:_SHORT_HASH]


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


# For each list: what a row is about, what one side has for it, and what it means to have nothing.
_LAYOUTS: dict[str, tuple[Callable[[Entry], str], Callable[[Entry], str], str]] = {
    "changes": (lambda entry: entry["path"], _change, "unchanged"),
    "destinations": (_destination, lambda entry: f"{entry['count']} {entry['verdict']}", "-"),
    "packages": (
        lambda entry: entry["name"],
        lambda entry: _joined(entry["version"], entry["verdict"], entry["host"]),
        "-",
    ),
}
