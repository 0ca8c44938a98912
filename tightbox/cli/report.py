"""`tightbox report` writes a timeline of one trial or a batch."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tightbox.audits.certificates.trust import trusted_sealers
from tightbox.cli import options
from tightbox.cli.output import exit_on, safe, say
from tightbox.evidence.console import why_no_alarm
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular, write_atomically
from tightbox.evidence.folders import ARTIFACTS_NAME, LOG_NAME, SUMMARY_NAME, is_trial
from tightbox.evidence.timeline.model import Batch, read_batch
from tightbox.evidence.timeline.page import timeline_page
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force

_DEFAULT_OUT = Path("tightbox-report.html")
_PAGE_START = b"<!doctype html"


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="TRIAL_DIR...", help="Trials' folders, or folders that hold them."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"Where to write the page. Default: {_DEFAULT_OUT}."),
    ] = None,
    key: options.TrustedKeys = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the data. A page is then written only with --out.")
    ] = False,
) -> None:
    """Write an HTML timeline of one trial or a batch.

    Exits 0 if it was written, whatever it shows, and 2 for bad input.
    """
    page = out if as_json else out or _DEFAULT_OUT
    with exit_on(EvidenceError, TaskError, as_json=as_json):
        if page:
            _check_place(page)
        keys, void = trusted_sealers(key, ceiling_in_force())
        for sentence in void:
            say(f"warning: {sentence}")
        batch = read_batch(folders, keys)
        if page:
            _write(page, batch)
    typer.echo(json.dumps(asdict(batch)) if as_json else _summary(batch, page))


def _check_place(page: Path) -> None:
    folder = Path(os.path.realpath(page.parent))
    is_artifact = any(
        each.name == ARTIFACTS_NAME and is_trial(each.parent) for each in (folder, *folder.parents)
    )
    if is_artifact or page.name in (LOG_NAME, SUMMARY_NAME):
        raise EvidenceError(f"{page} would change a trial's evidence. Name another with --out.")
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise EvidenceError(f"{page} cannot be written. Give --out a file in a folder of yours.")
    if os.path.lexists(page) and not _is_replaceable(page):
        raise EvidenceError(f"{page} exists, and is not an HTML file. Name another with --out.")


def _is_replaceable(page: Path) -> bool:
    try:
        with open_regular(page) as file:
            start = file.read(256).lstrip().lower()
    except (EvidenceError, OSError):
        return False
    return not start or start.startswith(_PAGE_START)


def _write(page: Path, batch: Batch) -> None:
    try:
        write_atomically(page, timeline_page(batch).lstrip().encode())
    except OSError as error:
        raise EvidenceError(f"{page} cannot be written: {error.strerror}.") from None


def _summary(batch: Batch, page: Path | None) -> str:
    totals = batch.totals
    evidence = ", ".join(f"{count} {standing}" for standing, count in batch.evidence.items())
    why = f"{why_no_alarm(totals['leaks'])}\n" * bool(totals["leaks"] and not totals["critical"])
    return (
        f"trials: {evidence}; alarms: {totals['critical']} critical, {totals['high']} high; "
        f"credential leaks: {totals['leaks']}\n{why}report: {safe(page)}"
    )
