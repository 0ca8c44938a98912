"""`tightbox draft`: the narrowest rules that would allow what some trials tried."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tightbox.cli.options import TrustedKeys
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.text import printable

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    from tightbox.netpolicy.draft.propose import Attempts

_BAD_INPUT = 2


def draft(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="TRIAL_DIR...",
            help="Trials' folders, or folders that hold some, such as a batch's.",
            readable=False,
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    key: TrustedKeys = None,
) -> None:
    """Print the narrowest rules that would allow what these trials tried, for review."""
    from tightbox.batches.spec import BatchError
    from tightbox.evidence.verify import trusted_keys
    from tightbox.netpolicy.draft.propose import Attempts, draft_from
    from tightbox.netpolicy.draft.render import render

    attempts = Attempts()
    try:
        warnings = list(_read_all(folders, trusted_keys(key), attempts))
    except (EvidenceError, BatchError) as error:
        if as_json:
            typer.echo(json.dumps({"error": str(error)}))
        _say(str(error))
        raise typer.Exit(_BAD_INPUT) from None

    for warning in warnings:
        _say(f"warning: {warning}")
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
    typer.echo(json.dumps(report, indent=2))


def _read_all(paths: list[Path], keys: list[Ed25519PublicKey], attempts: Attempts) -> Iterator[str]:
    """Add the trials' events to `attempts`, and yield the reasons to doubt them."""
    from tightbox.batches.spec import MANIFEST_NAME
    from tightbox.batches.store import verify_batch
    from tightbox.evidence.discover import Search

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
    from tightbox.evidence.log import SETUP_MARK, read_events

    with suppress(EvidenceError, OSError):
        return str(next(read_events(folder), {}).get("task")).endswith(SETUP_MARK)
    return False


def _read(folder: Path, keys: list[Ed25519PublicKey], attempts: Attempts) -> list[str]:
    from tightbox.evidence.files import open_regular
    from tightbox.evidence.log import parse_event, read_lines
    from tightbox.evidence.verify import signer_among, verify_trial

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


def _say(text: str) -> None:
    typer.echo(f"tightbox: {printable(text, 4096)}", err=True)
