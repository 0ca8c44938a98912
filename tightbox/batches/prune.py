"""Finds a batch's evidence for `tightbox prune`. Its results and manifest are never removed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tightbox.batches.layout import MANIFEST_NAME, NODE_NAME, OUTPUT_NAMES, TRIALS_NAME
from tightbox.evidence.prune import StoredTrial, trials_in

_BESIDE_EVIDENCE = frozenset((NODE_NAME, *OUTPUT_NAMES))


def is_batch(folder: Path) -> bool:
    trials = folder / TRIALS_NAME
    return (folder / MANIFEST_NAME).is_file() and trials.is_dir() and not trials.is_symlink()


def attempts_in(batch: Path) -> Iterator[StoredTrial]:
    # A running batch reads a trial's earlier attempts again, to count their alarms.
    is_running = _is_locked(batch)
    for folder in (batch / TRIALS_NAME).iterdir():
        if folder.is_dir() and not folder.is_symlink():
            yield from trials_in(folder, beside=_BESIDE_EVIDENCE, is_in_use=is_running)


def _is_locked(batch: Path) -> bool:
    lock = os.open(batch, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
        return True
    finally:
        os.close(lock)
