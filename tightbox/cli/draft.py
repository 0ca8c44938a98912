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
from tightbox.evidence.log import SETUP_MARK, parse_event, read_events, read_lines
from tightbox.evidence.verify import signer_among, verify_trial
from tightbox.netpolicy.draft import Attempts, draft_from, render
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force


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
        warnings = [*void, *_read_all(folders, keys, attempts)]
    for warning in warnings:
        say(f"warning: {warning}")
    result = draft_from(attempts)
    if not as_json:
        typer.echo(render(result), nl=False)
        return
    report = {
        "task": {"version": 1, "network": {"allow": [rule.keys for rule in result.rules]}},
        "suggestions": [{"rule": each.keys, "note": each.note} for each in result.suggestions],
        "left_out": [{**asdict(each), "cause": cause} for each, cause in result.left_out.items()],
        "warnings": warnings,
        "yaml": render(result),
    }
    print_json(report, indent=2)


def _read_all(paths: list[Path], keys: list[Ed25519PublicKey], attempts: Attempts) -> Iterator[str]:
    """Add the trials' events to `attempts`, and yield the reasons to doubt them."""
    search, named = Search(paths), {each for path in paths for each in (path, path.parent)}
    yield from (f"Not searched for trials: {each}." for each in search.unsearched)
    for path in paths:
        # A missing trial may be the one whose leak would bar a host.
        if (path / MANIFEST_NAME).is_file() and not (path / LOG_NAME).exists():
            for problem in verify_batch(path, keys).problems[:1]:
                yield f"The batch {path} does not verify: {problem}"
    for folder in search.folders:
        if folder not in named and _ran_setup(folder):
            yield f"{folder} is left out, since its traffic is setup's. Draft that by itself."
        else:
            yield from _read(folder, keys, attempts)


def _ran_setup(folder: Path) -> bool:
    with suppress(EvidenceError, OSError):
        return str(next(read_events(folder), {}).get("task")).endswith(SETUP_MARK)
    return False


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
