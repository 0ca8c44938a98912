"""`tightbox prune` removes old trial folders, or what the cache holds."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from tightbox.audits.static.search.memo import forget_searches
from tightbox.batches.prune import attempts_in, is_batch
from tightbox.cli import options
from tightbox.cli.output import exit_on, print_json, safe, say
from tightbox.evidence import prune as pruning
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import cache_folder, trials_folder
from tightbox.evidence.prune import PruneResult, StoredTrial, trials_in
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.text import table
from tightbox.netpolicy.taskfile.nodes import ConfigError, Node, Source
from tightbox.netpolicy.taskfile.scalars import read_duration, read_size
from tightbox.sandboxes.errors import SandboxError

_REASONS = {
    "running": "it is running",
    "undelivered-alarms": "it has undelivered alarms. Run tightbox alarms flush",
    "other-files": "it holds files that are not tightbox's",
}


def prune(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Holds trials or batches. Default: XDG state's."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Remove those older than this, like 30d.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove the oldest until the rest fit, like 5GiB."),
    ] = None,
    cache: Annotated[
        bool, typer.Option("--cache", help="Prune cached images and baselines, and no trial.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Remove old trial folders. Never one that is running or has undelivered alarms.

    With --cache, remove cached images and baselines instead: all that nothing uses, unless
    --older-than or --max-size says less.

    Exits 0; 1 if a folder could not be removed; 2 for bad input.
    """
    with exit_on(ConfigError, EvidenceError, SandboxError, as_json=as_json):
        if cache:
            if folder:
                raise ConfigError(None, "--cache takes no DIR. XDG_CACHE_HOME says where it is.")
            bounds = (older_than, max_size) != (None, None) and _bounds(older_than, max_size)
            raise typer.Exit(_prune_cache(*(bounds or (None, None)), dry_run, as_json))
        seconds, size = _bounds(older_than, max_size)
        if folder is None and not trials_folder().exists():
            stored = []
        else:
            stored = list(_stored_in(folder or trials_folder()))
        result = pruning.prune(stored, older_than=seconds, max_size=size, dry_run=dry_run)
        if folder is None and seconds is not None and not dry_run:
            forget_searches(seconds)
    for problem in result.problems:
        say(problem)
    if as_json:
        print_json(_document(result) | {"dry_run": dry_run})
    elif folder and not stored:
        typer.echo(f"{safe(folder)} holds no trial, batch or eval directly. Nothing was removed.")
    else:
        _show(result, "Would remove" if dry_run else "Removed")
    raise typer.Exit(1 if result.problems else 0)


def _prune_cache(seconds: float | None, size: int | None, dry_run: bool, as_json: bool) -> int:
    from tightbox.sandboxes.prune import prune_cache

    try:
        result = prune_cache(seconds, size, dry_run=dry_run)
    except OSError as error:
        raise SandboxError(f"The cache cannot be pruned: {error}") from error
    for problem in result.problems:
        say(problem)
    if as_json:
        print_json(asdict(result) | {"dry_run": dry_run})
    else:
        for kind in sorted(result.removed | result.left):
            removed, left = (decimal(each.get(kind, 0)) for each in (result.removed, result.left))
            typer.echo(f"{safe(kind):<16}{removed:>10} to go{left:>12} to stay")
        removed, left = (decimal(sum(each.values())) for each in (result.removed, result.left))
        verb = "Would remove" if dry_run else "Removed"
        typer.echo(f"{verb} {removed} from {safe(cache_folder())}, leaving {left}.")
    return 1 if result.problems else 0


def _stored_in(parent: Path) -> Iterator[StoredTrial]:
    """Only folders that tightbox laid out are entered. One of the user's may be for keeping."""
    direct = list(trials_in(parent))
    yield from direct
    others = set(parent.iterdir()) - {each.folder for each in direct}
    for folder in (parent, *(each for each in others if each.is_dir() and not each.is_symlink())):
        with suppress(OSError, EvidenceError):
            if is_batch(folder):
                yield from attempts_in(folder)
            elif folder != parent:
                yield from (each for each in trials_in(folder) if _eval_of(each) == folder.name)


def _eval_of(stored: StoredTrial) -> object:
    """Inspect's samples are kept in a folder that is named after their eval."""
    with suppress(EvidenceError):
        return table(read_unverified(stored.folder), "labels").get("eval")
    return None


def _bounds(older_than: str | None, max_size: str | None) -> tuple[float | None, int | None]:
    if older_than is None and max_size is None:
        raise ConfigError(None, "Say what to remove: --older-than 30d, --max-size 5GiB, or both.")
    source = Source(Path())
    age = Node(source, 0, older_than or "", where="--older-than")
    size = Node(source, 0, max_size or "", where="--max-size")
    # In a task a bare number is seconds or bytes. Here that guess would remove everything.
    for node, example in ((age, "d"), (size, "GiB")):
        if (text := str(node.value).strip()).replace(".", "").isdigit():
            raise node.bad_value(f"which has no unit. Write one like {text}{example}.")
    return (
        None if older_than is None else read_duration(age),
        None if max_size is None else read_size(size),
    )


def _document(result: PruneResult) -> dict[str, Any]:
    def row(each: StoredTrial) -> dict[str, Any]:
        return {"trial": each.trial, "folder": str(each.folder), "size": each.size}

    return {
        "removed": [row(each) for each in result.removed],
        "kept": [row(each) | {"reason": reason} for each, reason in result.kept],
        "size_left": result.size_left,
        "problems": result.problems,
    }


def _show(result: PruneResult, verb: str) -> None:
    for each in result.removed:
        typer.echo(f"{verb} {safe(each.folder)}")
    for each, reason in result.kept:
        typer.echo(f"Kept {safe(each.folder)}: {_REASONS[reason]}.")
    count, freed = len(result.removed), decimal(sum(each.size for each in result.removed))
    trials = "1 trial" if count == 1 else f"{count} trials"
    typer.echo(f"{verb} {trials} ({freed}), leaving {decimal(result.size_left)}.")
