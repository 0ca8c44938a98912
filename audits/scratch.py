"""An audit's scratch folder. One that a killed audit left is removed by the next."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tightbox.evidence.folders import state_folder
from tightbox.sandboxes.cache import remove_tree

_PREFIX = "audit-"
# A folder that has just been made is not locked yet.
_SECONDS_TO_LOCK = 10


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Beside real evidence, so that what keeps a sandbox from the one keeps it from the other."""
    (parent := state_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _SECONDS_TO_LOCK:
                with _locked(other):
                    remove_tree(other)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
    with _locked(folder):
        try:
            yield folder
        finally:
            with suppress(OSError):
                remove_tree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)
