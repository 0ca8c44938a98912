"""The task's workspace, copied into the cache.

A sandbox never stands on the user's own folder: edits there would show through mid-trial, and files
of another owner could not be changed.
"""

import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from tightbox.sandboxes.cache import FILES, Entry, cached, chown_tree, write_manifest
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.trees import Listing, content_digest, list_files, version_of

DIGEST = "digest"
ORIGIN = "origin"
"""A file in a cache's entry, which names the host's folder that it is a copy of."""


def cached_fixture(source: Path, owner: tuple[int, int], left_out: Collection[Path]) -> Entry:
    """The copy is in the entry's `FILES` folder, and the digest of its content in `DIGEST`."""
    try:
        listing = list_files(source, left_out)
        key = version_of(source, owner, listing)
        return cached("fixtures", key, lambda entry: copy_fixture(source, listing, entry, owner))
    except OSError as error:
        raise SandboxError(
            f"The folder {source} could not be copied: {error.strerror}: {error.filename}"
        ) from error


def copy_fixture(source: Path, listing: Listing, entry: Path, owner: tuple[int, int]) -> None:
    (copy := entry / FILES).mkdir()
    (entry / ORIGIN).write_bytes(os.fsencode(source))
    for relative, status in listing:
        if stat.S_ISDIR(status.st_mode):
            (copy / relative).mkdir()
        else:
            shutil.copyfile(source / relative, copy / relative, follow_symlinks=False)
    (entry / DIGEST).write_text(content_digest(copy, listing))
    # Deepest first: filling a folder would move its time, and a read-only one takes no files.
    for relative, status in reversed(listing):
        times = status.st_atime_ns, status.st_mtime_ns
        os.utime(copy / relative, ns=times, follow_symlinks=False)
        if not stat.S_ISLNK(status.st_mode):
            (copy / relative).chmod(status.st_mode & 0o777)
    chown_tree(copy, owner)
    write_manifest(entry, FILES)
