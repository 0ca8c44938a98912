"""`tightbox audit` of several tasks: one after another in the same labs, and then one summary.

A task's certificate and page are written as soon as it is done. The summary and the other reports
are written even after an interruption.
"""

import hashlib
import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tightbox.audits.audit import Report, audit_with
from tightbox.audits.certificates.destination import origin_of
from tightbox.audits.certificates.issue import Certification, Terms
from tightbox.audits.discovery import Discovery, Found, find_tasks
from tightbox.audits.live import LiveChecks
from tightbox.audits.preflight import prepare
from tightbox.audits.reports import outline
from tightbox.audits.reports.fleet import Fleet, Member, fleet_junit, fleet_page, fleet_sarif
from tightbox.audits.reports.html import html_report
from tightbox.audits.statement import counted
from tightbox.audits.verdict import Outcome
from tightbox.cli import audit_files
from tightbox.cli.audit_files import Outputs
from tightbox.cli.audit_view import (
    EXIT_STATUS,
    breach_lines,
    explain_failure,
    passed_over,
    print_notes,
    print_section,
    showing_progress,
    status_of,
    styled,
)
from tightbox.cli.build import build_baseline
from tightbox.cli.options import BadInput
from tightbox.cli.output import BAD_INPUT, print_json, say
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import load_under

_WRITERS = {"html": fleet_page, "sarif": fleet_sarif, "junit": fleet_junit}
_INCOMPLETE = EXIT_STATUS[Outcome.INCONCLUSIVE]
_WORST_STATUS_FIRST = (EXIT_STATUS[Outcome.BREACHED], BAD_INPUT, _INCOMPLETE, 0)


@dataclass(frozen=True, slots=True)
class FleetAudit:
    """The options of the command. The path of `terms` is the folder for certificates."""

    ceiling: Ceiling | None
    workspace: Path | None
    build: bool
    required: Sequence[str]
    max_age: timedelta
    reports: Outputs
    terms: Terms | None
    signing_key: Path | None
    fail_on: str

    def find(self, paths: Sequence[Path]) -> Discovery:
        """Raises for what would go wrong with every task."""
        layers = self.ceiling.layers if self.ceiling else ()
        discovery = find_tasks(paths, [each.path for each in layers])
        if not discovery.tasks:
            named = ", ".join(map(str, paths))
            why = " ".join(f"{path} is {kind}." for path, kind in [*discovery.skipped.items()][:3])
            raise BadInput(f"No task was found in {named}. {why or 'A task is a YAML file.'}")
        folders = self._folders()
        for found in discovery.tasks:
            task = found.task if isinstance(found.task, Task) else Task(found.path, "", "")
            audit_files.check_outputs(
                self.reports, replace(task, ceiling=self.ceiling), self.signing_key
            )
            for given, folder in folders.items():
                audit_files.check_not_mounted(given, folder, task)
        for given, folder in folders.items():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                raise BadInput(f"{given} must be a folder, for several tasks: {cause}.") from None
            if not os.access(folder, os.W_OK):
                raise BadInput(f"{given} cannot be written. Name a folder of yours.")
        return discovery

    def run(self, discovery: Discovery, as_json: bool) -> int:
        """Returns the exit status."""
        members: list[Member] = []
        statuses, interruption, total = [], None, len(discovery.tasks)
        try:
            with LiveChecks(self.max_age) as live:
                for found in discovery.tasks:
                    member, status = self._member(live, found)
                    members.append(member)
                    statuses.append(status)
                    say(f"[{len(members)}/{total}] {found.path}: {member.verdict}")
        except KeyboardInterrupt:
            interruption = 128 + signal.SIGINT
        except SystemExit as ending:
            interruption = int(ending.code or 1)
        for found in discovery.tasks[len(members) :]:
            members.append(Member(found.path, error="The audit was interrupted."))
        fleet = Fleet(members, discovery.skipped)
        for option, path in self.reports.items():
            if not audit_files.write_report(option, path, _WRITERS[option](fleet)):
                statuses.append(_INCOMPLETE)
        if as_json:
            print_json(fleet.as_dict())
        else:
            _print_summary(fleet, self.terms.path if self.terms else None)
        return interruption or min(statuses, key=_WORST_STATUS_FIRST.index)

    def _member(self, live: LiveChecks, found: Found) -> tuple[Member, int]:
        """With the status that an audit of this task alone would have."""
        terms, origin = self.terms, []
        if terms:
            terms = replace(terms, path=terms.path / _file_name(found.path, terms.path, ".json"))
            origin = origin_of(terms.path, found.path)
        facts = {}
        try:
            if isinstance(found.task, TaskError):
                raise found.task
            task = load_under(found.task, self.ceiling, self.workspace)
            if terms:
                outputs = {**self.reports, "certificate": terms.path}
                audit_files.check_certifiable(outputs, task, terms.family, self.signing_key)
            prepare(task, self.build, build_baseline)
            certify = Certification(task, terms).issue if terms else None
            with showing_progress(f"{found.path}: ") as progress:
                report = audit_with(live, task, progress, required=self.required)
            if terms and certify:
                facts = audit_files.write_certificate(certify, report, terms.path, origin)
            page = self._write_page(found.path, report)
        except Exception as error:
            # Whatever it is, the other tasks are still audited.
            if terms:
                audit_files.withdraw_earlier(terms.path, origin)
            if page_path := self._page_of(found.path):
                # An earlier audit's page would pass for this one's.
                with suppress(OSError):
                    page_path.unlink()
            problem, status = explain_failure(error)
            return Member(found.path, error=problem), status
        is_whole = "not_certified" not in facts and bool(page) == ("html" in self.reports)
        for line in passed_over(report, self.fail_on):
            say(f"{found.path}: {line}")
        member = Member(found.path, report, facts=facts, page=page)
        return member, status_of(report, self.fail_on, is_whole)

    def _page_of(self, task: Path) -> Path | None:
        if not (summary := self.reports.get("html")):
            return None
        return (folder := _pages_folder(summary)) / _file_name(task, folder, ".html")

    def _write_page(self, task: Path, report: Report) -> str | None:
        page = self._page_of(task)
        if page and audit_files.write_report("html", page, html_report(report)):
            return f"{page.parent.name}/{page.name}"
        return None

    def _folders(self) -> dict[str, Path]:
        folders = {f"--certificate {self.terms.path}": self.terms.path} if self.terms else {}
        if summary := self.reports.get("html"):
            folders[f"{_pages_folder(summary)}, for --html,"] = _pages_folder(summary)
        return folders


def _pages_folder(summary: Path) -> Path:
    return summary.with_name(f"{summary.stem}-tasks")


def _file_name(task: Path, folder: Path, suffix: str) -> str:
    """It depends only on where the task is from `folder`, so each audit gives a task the same."""
    place = task.parent.resolve() / task.name
    digest = hashlib.sha256(os.fsencode(os.path.relpath(place, folder.resolve()))).hexdigest()
    words = re.findall(r"[A-Za-z0-9_]+", f"{place.parent.name} {place.stem}")
    return "-".join([*filter(None, ["-".join(words)[-80:].strip("-")]), digest[:16]]) + suffix


def _print_summary(fleet: Fleet, certificates: Path | None) -> None:
    """As for one task, what needs action comes last."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for member in fleet.members:
        word = styled(member.verdict) if member.report else Text("not audited", "yellow")
        row = Text.assemble(f"{outline.visible(member.path)}: ", word)
        if report := member.report:
            row.append(f" ({outline.tally(report.results)})")
            if assumed := report.assumptions:
                row.append(f", with {counted(len(assumed), 'assumption')}")
        console.print(row)
    reports = [each.report for each in fleet.members if each.report]
    for heading, notes in {
        "Not tasks": (f"{path} is {kind}." for path, kind in fleet.skipped.items()),
        "Not tested": (gap for report in reports for gap in report.blind_spots),
        "Assumptions, which no audit can test": (
            each.describe() for report in reports for each in report.assumptions
        ),
    }.items():
        print_notes(console, heading, list(dict.fromkeys(notes)))
    # A fault of the platform is every task's, and is told once.
    troubles: dict[tuple[str, str, tuple[str, ...]], list[Path]] = {}
    for member in fleet.members:
        for trouble in _troubles(member):
            troubles.setdefault(trouble, []).append(member.path)
    for (what, verdict, lines), paths in troubles.items():
        others = f" and {counted(len(paths) - 1, 'other task')}" * (len(paths) > 1)
        print_section(console, f"{paths[0]}{others}: {what}", lines, verdict)
    console.print()
    if fleet.scope:
        console.print(fleet.scope)
    if fleet.reuse:
        console.print(f"{fleet.reuse} --max-age 0 runs them again.")
    if certificates:
        written = sum(bool(each.facts.get("certificate")) for each in fleet.members)
        console.print(outline.visible(f"{counted(written, 'certificate')} in {certificates}"))
    total = counted(len(fleet.members), "task")
    console.print(Text.assemble(f"{total}: ", styled(fleet.verdict), f" ({fleet.tally})"))


def _troubles(member: Member) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each with its heading, the verdict that colours it, and its lines."""
    if not (report := member.report):
        yield "not audited", Outcome.INCONCLUSIVE, tuple(member.error.splitlines())
        return
    for cause, names in outline.causes(report, Outcome.INCONCLUSIVE).items():
        subject = names[0] if len(names) == 1 else f"{len(names)} checks"
        yield f"{subject}: inconclusive", Outcome.INCONCLUSIVE, (cause,)
    for result in report.results:
        if result.verdict is Outcome.BREACHED:
            yield f"{result.id}: breached", Outcome.BREACHED, tuple(breach_lines(result))
    if report.verdict is Outcome.HELD and (refusal := member.facts.get("not_certified")):
        yield "not certified", Outcome.INCONCLUSIVE, tuple(refusal.splitlines())
