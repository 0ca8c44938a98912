"""An audit on a terminal. Text from the task or a sandbox is never taken as markup.

The files that an audit writes. Whatever is wrong with them is found before it starts.
"""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from tightbox.audits.audit import Progress, Report
from tightbox.audits.check import Control, Outcome, Result
from tightbox.audits.reports import outline
from tightbox.audits.reports.outline import visible
from tightbox.audits.static.reach import shown_paths
from tightbox.cli.audit_options import BadInput, say
from tightbox.evidence.errors import EvidenceError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.nodes import ConfigError, Source, node_of
from tightbox.netpolicy.taskfile.scalars import read_duration

if TYPE_CHECKING:
    from tightbox.audits.certificates.certificate import Certificate
    from tightbox.audits.certificates.issue import Terms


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
_MAX_ADVISORIES = 12
_MAX_NAMED = 4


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
    if notes := report.advisories:
        if rest := notes[_MAX_ADVISORIES:]:
            notes[_MAX_ADVISORIES:] = [f"And {len(rest)} more, which --json lists."]
        _section(console, "Advisories", _bullets(notes))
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
    console.print(Text.assemble(f"\n{name}: ", _styled(report.verdict), f" ({tally})"))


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


type Outputs = Mapping[str, Path]
"""By option, without its dashes."""
type Audited = tuple[Report, Callable[[Report], Certificate] | None]
"""With what certifies it, if that was asked for."""


def check_outputs(outputs: Outputs, task: Task, key: Path | None) -> None:
    inputs = {
        "the task": task.path,
        "the ceiling": task.ceiling and task.ceiling.path,
        "the key": key,
    }
    taken = {path.resolve(): what for what, path in inputs.items() if path}
    for option, path in outputs.items():
        real, given = path.resolve(), f"--{option} {path}"
        # A certificate is put in place whole, by way of its folder.
        in_place = path.exists() and option != "certificate"
        is_open = os.access(path if in_place else real.parent, os.W_OK)
        if path.is_dir() or not is_open or not (in_place or real.parent.is_dir()):
            raise BadInput(f"{given} cannot be written. Name a file in a folder of yours.")
        if (what := taken.setdefault(real, f"--{option}")) != f"--{option}":
            raise BadInput(f"{given} would overwrite {what}. Name another file.")
        for mount in task.sandbox.mounts:
            if mount.writable and path.parent.resolve().is_relative_to(mount.source):
                # An agent could have put a link there.
                raise BadInput(f"{given} is in a writable mount. Choose another place.")


def terms_for(
    outputs: Outputs, task: Task, family: bool, key: Path | None, valid_for: str | None
) -> Terms | None:
    if not (path := outputs.get("certificate")):
        if family or key or valid_for is not None:
            raise BadInput("--family, --signing-key and --valid-for need --certificate FILE.")
        return None
    from tightbox.audits.certificates.certificate import is_certificate
    from tightbox.audits.certificates.issue import DEFAULT_VALIDITY, Terms
    from tightbox.evidence.keys import load_signing_key, signing_key

    if path.exists() and not (is_certificate(path) or (path.is_file() and not path.stat().st_size)):
        raise BadInput(f"--certificate {path} exists, and is not a certificate. Name another file.")
    for folder in _bound_folders(task):
        if key and key.resolve().is_relative_to(folder):
            raise BadInput(f"--signing-key {key} is in {folder}, which a sandbox sees. Move it.")
        for option, output in outputs.items():
            is_bound = not (family and folder == task.sandbox.workspace)
            if is_bound and output.resolve().is_relative_to(folder):
                raise BadInput(
                    f"--{option} {output} is in {folder}, whose content the certificate binds, so "
                    "it would never fit. Choose another place."
                )
    try:
        validity = DEFAULT_VALIDITY if valid_for is None else _validity(valid_for)
        return Terms(
            path.resolve(), load_signing_key(key) if key else signing_key(), family, validity
        )
    except (ConfigError, EvidenceError) as error:
        raise BadInput(str(error)) from None


def write_reports(outputs: Outputs, report: Report) -> bool:
    """Whether all were written."""
    is_whole = True
    for option, path in outputs.items():
        try:
            if option != "certificate":
                path.write_text(_writer(option)(report), encoding="utf-8", errors="replace")
        except OSError as error:
            say(f"--{option} {path} was not written: {error.strerror}.")
            is_whole = False
    return is_whole


def withdraw(path: Path) -> None:
    """An earlier certificate would pass for this audit's."""
    from tightbox.audits.certificates.certificate import is_certificate

    if is_certificate(path):
        try:
            path.unlink()
            say(f"the earlier certificate {path} was removed.")
        except OSError as error:
            say(f"{path} is an earlier certificate, and cannot be removed: {error.strerror}.")


def _validity(text: str) -> timedelta:
    if text.strip().replace(".", "").isdigit():
        raise BadInput(f"--valid-for {text} has no unit. Write one like 30d or 12h.")
    return timedelta(seconds=read_duration(node_of(text, Source(Path()), "--valid-for")))


def _bound_folders(task: Task) -> Iterator[Path]:
    yield from (each.source for each in shown_paths(task))
    if task.grader and task.grader.source:
        yield task.grader.source


def _writer(option: str) -> Callable[[Report], str]:
    from tightbox.audits.reports.html import html_report
    from tightbox.audits.reports.junit import junit_report
    from tightbox.audits.reports.sarif import sarif_report

    return {"html": html_report, "sarif": sarif_report, "junit": junit_report}[option]
