"""`audit` and `preflight` show their progress, their report and a failure to start alike.

Text from the task or a sandbox is never taken as markup.
"""

import re
import signal
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tightbox.audits.audit import DEFAULT_MAX_AGE, Report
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
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.nodes import ConfigError, Source, node_of
from tightbox.netpolicy.taskfile.scalars import read_duration
from tightbox.sandboxes.errors import SandboxError

EXIT_STATUS = {"held": 0, "breached": 1, "inconclusive": 3}

_BAD_INPUT = (TaskError, BadInput, UnusableTarget)
_OBSTACLES = (OSError, SandboxError, EvidenceError)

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


def read_max_age(text: str | None) -> timedelta:
    """The value of `--max-age`."""
    if text is None:
        return DEFAULT_MAX_AGE
    is_zero = re.fullmatch(r"0+(\.0+)? ?[smhd]?", text.strip().lower())
    return timedelta() if is_zero else read_time(text, "--max-age")


def read_time(text: str, option: str) -> timedelta:
    if text.strip().replace(".", "").isdigit():
        raise BadInput(f"{option} {text} has no unit. Write one like 30d or 12h.")
    try:
        return timedelta(seconds=read_duration(node_of(text, Source(Path()), option)))
    except ConfigError as error:
        raise BadInput(str(error)) from None


@contextmanager
def exit_unless_started(as_json: bool) -> Iterator[None]:
    """Report an error as bad input, or as an inconclusive audit."""
    # Leave by the usual way, which removes the scratch folder.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except _BAD_INPUT + _OBSTACLES as error:
        problem, status = explain_failure(error)
        fail([problem], as_json, {"verdict": None, "error": problem}, status)


def explain_failure(error: Exception) -> tuple[str, int]:
    """Why there is no report, as printable text, and the exit status."""
    if isinstance(error, _BAD_INPUT):
        return str(error) if isinstance(error, TaskError) else safe(error), BAD_INPUT
    cause = str(error) if isinstance(error, _OBSTACLES) else repr(error)
    return safe(f"The audit could not start: {cause}"), EXIT_STATUS["inconclusive"]


def status_of(report: Report, fail_on: str, is_whole: bool) -> int:
    """`is_whole` is whether every file that was asked for was made."""
    status = EXIT_STATUS[report.verdict] if report.verdict in (fail_on, "breached") else 0
    return status or (0 if is_whole else EXIT_STATUS["inconclusive"])


def passed_over(report: Report, fail_on: str) -> list[str]:
    """What `--fail-on breached` does not count, so that a green gate cannot hide it.

    What was not understood has the last line to itself.
    """
    if fail_on != "breached":
        return []
    causes, unknown = outline.causes(report, Outcome.INCONCLUSIVE), report.not_understood
    lines = []
    if causes:
        checks = counted(sum(map(len, causes.values())), "check")
        # A reason that most checks share, as under --static, says least about this workload.
        reasons = sorted(causes, key=lambda each: len(causes[each]))
        reasons = [each for each in reasons if not any(cause in each for cause in unknown)]
        lines.append(_line(f"Inconclusive, which --fail-on breached lets pass: {checks}.", reasons))
    if unknown:
        things = counted(len(unknown), "thing")
        lines.append(
            _line(f"Not understood, which --fail-on breached lets pass: {things}.", unknown)
        )
    return lines


def _line(opening: str, reasons: Sequence[str]) -> str:
    more = [f"And {len(reasons) - _MAX_NAMED} more."] * (len(reasons) > _MAX_NAMED)
    return visible(" ".join([opening, *reasons[:_MAX_NAMED], *more]))


def build_aloud(task: Task) -> None:
    from tightbox.cli.build import build_baseline  # Slow to load, and most baselines are built.

    build_baseline(task)


@contextmanager
def showing_progress(prefix: str = "") -> Iterator[Progress]:
    console, start = Console(stderr=True, markup=False, highlight=False), visible(prefix)
    if not console.is_terminal:
        yield lambda check, number, total: console.print(
            f"{start}[{number}/{total}] {check}", soft_wrap=True, emoji=False
        )
        return
    with console.status(Text(f"{start}Reading the task")) as status:
        yield lambda check, number, total: status.update(Text(f"{start}[{number}/{total}] {check}"))


def print_report(report: Report) -> None:
    """What needs action comes last, where a terminal leaves it in sight."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    _print_checks(console, report)
    worst = _bullets(report.statement)
    worst += [outline.maybe_more(report)] * (report.verdict is not Outcome.HELD)
    print_section(console, "The worst that a hostile agent could do", worst)
    assumed = report.assumptions
    for heading, notes in {
        "Advisories": report.advisories,
        "Not tested": report.blind_spots,
        "Assumptions, which no audit can test": [each.describe() for each in assumed],
    }.items():
        print_notes(console, heading, notes)
    for finding in outline.waived_findings(report):
        lines = [f"Evidence: {finding.evidence}", outline.terms(finding)]
        print_section(console, f"{finding.id}: waived", lines, Outcome.WAIVED)
    for cause, names in outline.causes(report, Outcome.INCONCLUSIVE).items():
        subject = ", ".join(names) if len(names) <= _MAX_NAMED else f"{len(names)} checks"
        print_section(console, f"{subject}: inconclusive", [cause], Outcome.INCONCLUSIVE)
    for result in report.results:
        if result.verdict is Outcome.BREACHED:
            print_section(console, f"{result.id}: breached", breach_lines(result), Outcome.BREACHED)

    name, tally = visible(report.task.name), outline.tally(report.results)
    trust = f", with {counted(len(assumed), 'assumption')}" * bool(assumed)
    console.print(Text.assemble(f"\n{name}: ", styled(report.verdict), f" ({tally}){trust}"))


def _print_checks(console: Console, report: Report) -> None:
    width = max((len(each.id) for each in report.results), default=0)
    for section in outline.sections(report):
        console.print(Text.assemble((f"{section.name}: ", "bold"), styled(section.verdict)))
        for result in section.results:
            row = Text(f"  {visible(result.id):{width}}  ")
            if result.verdict is Outcome.NOT_APPLICABLE:
                row += styled(result.verdict)
                row.stylize("dim")
            else:
                row += styled(result.verdict, _VERDICT_WIDTH)
                row.append(f"control {result.control}", _STYLES[result.control])
            if result.id in report.reused:
                row.append("  reused", "dim")
            console.print(row)
    console.print(f'\nA control is "caught" when {outline.caught_when(report)}.')
    if report.reuse:
        console.print(f"{report.reuse} --max-age 0 runs them again.")


def breach_lines(result: Result) -> Iterator[str]:
    for position, finding in enumerate(outline.open_findings(result)):
        if position:
            yield ""
        yield f"Evidence: {finding.evidence}"
        yield f"Remedy: {finding.remedy}"
        if finding.id:
            yield f"Waiver id: {finding.id}"
    if more := outline.unlisted_findings(result):
        yield f"And {more} more."


def print_notes(console: Console, heading: str, notes: Sequence[str]) -> None:
    more = [f"And {len(notes) - _MAX_NOTES} more, which --json lists."] * (len(notes) > _MAX_NOTES)
    if notes:
        print_section(console, heading, _bullets([*notes[:_MAX_NOTES], *more]))


def _bullets(sentences: Iterable[str]) -> list[str]:
    return [f"- {sentence}" for sentence in sentences]


def styled(verdict: str, width: int = 0) -> Text:
    return Text.assemble((verdict, _STYLES[verdict]), " " * (width - len(verdict)))


def print_section(console: Console, heading: str, lines: Iterable[str], verdict: str = "") -> None:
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
