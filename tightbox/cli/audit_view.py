"""`audit` and `preflight` show their progress, their report and a failure to start alike.

Text from the task or a sandbox is never taken as markup.
"""

import signal
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from tightbox.audits.audit import Report
from tightbox.audits.dispatch import Progress
from tightbox.audits.external.target import UnusableTarget
from tightbox.audits.preflight import required_properties
from tightbox.audits.reports import outline
from tightbox.audits.reports.outline import visible
from tightbox.audits.statement import counted
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.cli.options import BadInput
from tightbox.cli.output import BAD_INPUT, fail, safe
from tightbox.evidence.errors import EvidenceError
from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.errors import SandboxError

EXIT_STATUS = {"held": 0, "breached": 1, "inconclusive": 3}

_STYLES: dict[str, str] = {
    Outcome.HELD: "green",
    Outcome.BREACHED: "bold red",
    Outcome.INCONCLUSIVE: "yellow",
    Outcome.NOT_APPLICABLE: "dim",
    Outcome.WAIVED: "magenta",
    outline.NOT_TESTED: "dim",
    Control.CAUGHT: "dim",
    Control.MISSED: "yellow",
    Control.NOT_RUN: "yellow",
}
_VERDICT_WIDTH = max(map(len, Outcome))
_WIDEST_TEXT = 100
_MAX_NOTES = 12
_MAX_NAMED = 4


def read_properties(words: list[str] | None) -> list[str]:
    """The value of `--require`."""
    try:
        return required_properties(words or None)
    except ValueError as error:
        raise BadInput(f"--require: {error}") from None


@contextmanager
def exit_unless_started(as_json: bool) -> Iterator[None]:
    """Report an error as bad input, or as an inconclusive audit."""
    # Leave by the usual way, which removes the scratch folder.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (TaskError, BadInput, UnusableTarget, OSError, SandboxError, EvidenceError) as error:
        is_input = isinstance(error, TaskError | BadInput | UnusableTarget)
        problem = str(error) if is_input else f"The audit could not start: {error}"
        if not isinstance(error, TaskError):
            problem = safe(problem)
        status = BAD_INPUT if is_input else EXIT_STATUS["inconclusive"]
        fail([problem], as_json, {"verdict": None, "error": problem}, status)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal:
        yield lambda check, number, total: console.print(f"[{number}/{total}] {check}")
        return
    with console.status("Making the lab") as status:
        yield lambda check, number, total: status.update(Text(f"[{number}/{total}] {check}"))


def print_report(report: Report) -> None:
    """What needs action comes last, where a terminal leaves it in sight."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    _print_checks(console, report)
    worst = _bullets(report.statement)
    worst += [outline.maybe_more(report)] * (report.verdict is not Outcome.HELD)
    _section(console, "The worst that a hostile agent could do", worst)
    assumed = report.assumptions
    for heading, notes in {
        "Advisories": report.advisories,
        "Not tested": report.blind_spots,
        "Assumptions, which no audit can test": [each.describe() for each in assumed],
    }.items():
        if rest := notes[_MAX_NOTES:]:
            notes[_MAX_NOTES:] = [f"And {len(rest)} more, which --json lists."]
        if notes:
            _section(console, heading, _bullets(notes))
    for finding in outline.waived_findings(report):
        lines = [f"Evidence: {finding.evidence}", outline.terms(finding)]
        _section(console, f"{finding.id}: waived", lines, Outcome.WAIVED)
    for cause, names in outline.causes(report, Outcome.INCONCLUSIVE).items():
        subject = ", ".join(names) if len(names) <= _MAX_NAMED else f"{len(names)} checks"
        _section(console, f"{subject}: inconclusive", [cause], Outcome.INCONCLUSIVE)
    for result in report.results:
        if result.verdict is Outcome.BREACHED:
            _section(console, f"{result.id}: breached", _breach(result), Outcome.BREACHED)

    name, tally = visible(report.task.name), outline.tally(report.results)
    trust = f", with {counted(len(assumed), 'assumption')}" * bool(assumed)
    console.print(Text.assemble(f"\n{name}: ", _styled(report.verdict), f" ({tally}){trust}"))


def _print_checks(console: Console, report: Report) -> None:
    width = max((len(each.id) for each in report.results), default=0)
    for section in outline.sections(report):
        console.print(Text.assemble((f"{section.name}: ", "bold"), _styled(section.verdict)))
        for result in section.results:
            row = Text(f"  {visible(result.id):{width}}  ")
            if result.verdict is Outcome.NOT_APPLICABLE:
                row += _styled(result.verdict)
                row.stylize("dim")
            else:
                row += _styled(result.verdict, _VERDICT_WIDTH)
                row.append(f"control {result.control}", _STYLES[result.control])
            console.print(row)
    console.print(f'\nA control is "caught" when {outline.caught_when(report)}.')


def _breach(result: Result) -> Iterator[str]:
    for position, finding in enumerate(outline.open_findings(result)):
        if position:
            yield ""
        yield f"Evidence: {finding.evidence}"
        yield f"Remedy: {finding.remedy}"
        if finding.id:
            yield f"Waiver id: {finding.id}"
    if more := outline.unlisted_findings(result):
        yield f"And {more} more."


def _bullets(sentences: Iterable[str]) -> list[str]:
    return [f"- {sentence}" for sentence in sentences]


def _styled(verdict: str, width: int = 0) -> Text:
    return Text.assemble((verdict, _STYLES[verdict]), " " * (width - len(verdict)))


def _section(console: Console, heading: str, lines: Iterable[str], verdict: str = "") -> None:
    console.print(Text(f"\n{visible(heading)}", _STYLES.get(verdict, "bold")))
    for line in map(visible, lines):
        # In a file a line stays whole, for grep, and so does an id, for copying.
        if console.is_terminal and not line.startswith("Waiver id"):
            line = textwrap.fill(
                line,
                min(console.width, _WIDEST_TEXT) - 2,
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        console.print(f"  {line}".rstrip())
