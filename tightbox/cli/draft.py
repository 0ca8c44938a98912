"""`tightbox draft` prints the narrowest rules that would allow what some trials tried."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tightbox.audits.certificates.trust import trusted_sealers
from tightbox.batches.layout import MANIFEST_NAME
from tightbox.batches.results import verify_batch
from tightbox.batches.spec import BatchError
from tightbox.cli import options
from tightbox.cli.output import exit_on, print_json, say
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import LOG_NAME, Search
from tightbox.evidence.log import GRADER_MARK, SETUP_MARK, parse_event, read_events, read_lines
from tightbox.evidence.verify import signer_among, verify_trial
from tightbox.netpolicy.draft import Attempts, draft_from, render
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force

_LEFT_OUT = {
    SETUP_MARK: "its traffic is setup's. Draft that by itself.",
    GRADER_MARK: "a grader has no network, whatever the rules are.",
}


def draft(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="TRIAL_DIR...",
            help="Trials' folders, or folders that hold some, such as a batch's.",
            readable=False,
        ),
    ],
    as_json: options.AsJson = False,
    key: options.TrustedKeys = None,
) -> None:
    """Print the narrowest rules that would allow what these trials tried, for review."""
    attempts = Attempts()
    with exit_on(EvidenceError, BatchError, TaskError, as_json=as_json):
        keys, void = trusted_sealers(key, ceiling_in_force())
        search = Search(folders)
        marks = {folder: _mark_of(folder) for folder in search.folders}
        is_setup = set(marks.values()) == {SETUP_MARK}
        warnings = [*void, *_doubts(folders, search, keys)]
        for folder, mark in marks.items():
            if mark is None or is_setup:
                warnings += _read(folder, keys, attempts)
            else:
                warnings.append(f"{folder} is left out, since {_LEFT_OUT[mark]}")
    for warning in warnings:
        say(f"warning: {warning}")
    result = draft_from(attempts)
    section = "setup" if is_setup else "network"
    if not as_json:
        typer.echo(render(result, section), nl=False)
        return
    report = {
        "task": {"version": 1, "network": {"allow": []}}
        | {section: {"allow": [rule.keys for rule in result.rules]}},
        "suggestions": [{"rule": each.keys, "note": each.note} for each in result.suggestions],
        "left_out": [{**asdict(each), "cause": cause} for each, cause in result.left_out.items()],
        "warnings": warnings,
        "yaml": render(result, section),
    }
    print_json(report, indent=2)


def _doubts(paths: list[Path], search: Search, keys: list[Ed25519PublicKey]) -> Iterator[str]:
    yield from (f"Not searched for trials: {each}." for each in search.unsearched)
    for path in paths:
        # A missing trial may be the one whose leak would bar a host.
        if (path / MANIFEST_NAME).is_file() and not (path / LOG_NAME).exists():
            for problem in verify_batch(path, keys).problems[:1]:
                yield f"The batch {path} does not verify: {problem}"


def _mark_of(folder: Path) -> str | None:
    """What shows that a trial ran setup or a grader, and not the agent."""
    with suppress(EvidenceError, OSError):
        name = str(next(read_events(folder), {}).get("task"))
        return next((mark for mark in _LEFT_OUT if name.endswith(mark)), None)
    return None


def _read(folder: Path, keys: list[Ed25519PublicKey], attempts: Attempts) -> list[str]:
    has_gaps = False
    try:
        with open_regular(folder / LOG_NAME) as log:
            # Reading goes on past a damaged line, since a leak may be recorded after it.
            for event in filter(None, map(parse_event, read_lines(log))):
                has_gaps |= event["type"] == "gap"
                attempts.add(event)
    except (EvidenceError, OSError) as error:
        raise EvidenceError(f"{folder}: {error} Give a trial's folder.") from None
    if attempts.overflowed:
        # Stopping part-way could miss the leak that bars a host.
        raise EvidenceError(f"{folder}: too many distinct attempts. Draft from fewer trials.")

    problems = verify_trial(folder, signer_among(keys, folder)).problems
    warnings = [f"{folder} does not verify: {each}" for each in problems[:1]]
    if has_gaps:
        warnings.append(f"{folder} has gaps in its log, so some attempts may be missing.")
    return warnings
