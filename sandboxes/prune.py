"""Removes what the cache holds, except what a running trial, a build or a snapshot stands on."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes import cache
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images import store
from tightbox.sandboxes.layers.helper import FileJob, RemoveTrees
from tightbox.sandboxes.supervisor import lone_file_helper
from tightbox.sandboxes.userns import identity_for, with_subordinate_ids


@dataclass(slots=True)
class PrunedCache:
    """Bytes, by the kind of entry."""

    removed: dict[str, int] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def prune_cache(older_than: float | None, max_size: int | None, *, dry_run: bool) -> PrunedCache:
    """What was used longest ago goes first. With neither bound, all that is idle goes."""
    blobs, needed = store.stored_files(), store.needed_by_entries()
    used = cache.all_entries() | dict.fromkeys(cache_folder().glob("*/*.removed"), 0.0)
    sizes = dict(zip(used, _as_owner(_Measure, list(used)), strict=True))
    for path, status in blobs.items():
        sizes[path] = status.st_blocks * 512
        used[path] = max([status.st_mtime, *(used.get(each, 0) for each in needed.get(path, ()))])
    result, total, gone = PrunedCache(), sum(sizes.values()), set[Path]()
    # A blob comes after the entries that stand on it.
    for path in sorted(used, key=lambda each: (used[each], each in blobs)):
        is_old = older_than is not None and time.time() - used[path] > older_than
        is_over = total > max_size if max_size is not None else older_than is None
        if not (is_old or is_over or path.suffix == ".removed"):
            is_gone = False
        elif path in blobs:
            is_gone = needed.get(path, set()) <= gone and store.remove_if_idle(
                path, dry_run=dry_run
            )
        elif path.suffix == ".removed":
            is_gone = True
        else:
            is_gone = not cache.is_needed(path) if dry_run else cache.discard(path)
        if is_gone:
            gone.add(path)
            total -= sizes[path]
        tally, kind = result.removed if is_gone else result.left, path.parent.name
        tally[kind] = tally.get(kind, 0) + sizes[path]
    if not dry_run:
        _as_owner(RemoveTrees, due := list(cache_folder().glob("*/*.removed")))
        result.problems = [f"{path} cannot be removed." for path in due if path.exists()]
    return result


@dataclass(frozen=True)
class _Measure(FileJob[list[int]]):
    folders: list[Path]

    def run(self, handles: Mapping[str, int]) -> list[int]:
        return list(map(_size_of, self.folders))


def _size_of(folder: Path) -> int:
    blocks = {}
    for parent, folders, files in folder.walk():
        for name in folders + files:
            with suppress(OSError):
                status = os.lstat(parent / name)
                blocks[status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512


def _as_owner(job: type[_Measure | RemoveTrees], folders: list[Path]) -> Any:
    """An ordinary user reaches the files of subordinate ids only from a user namespace."""
    own = identity_for("root")
    if folders and not own.privileged:
        with lone_file_helper() as run:
            for identity in filter(None, (with_subordinate_ids(own), own)):
                with suppress(SandboxError):
                    return run(job(identity, folders))
    return job(own, folders).run({})
