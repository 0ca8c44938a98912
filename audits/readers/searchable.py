"""Sets aside the mounts whose files are not read: those that are public, absent or too wide.

A task needs none of this, since its mounts must exist, and a wide one stops its run.
"""

import os
from dataclasses import replace
from pathlib import Path

from tightbox.audits.static.mounts import host_part_in
from tightbox.audits.workload import Tree, Unknown, Workload
from tightbox.sandboxes.baseline.host_system import borrowed_folders

_SEARCHES = ("credentials.foreign-secrets", "state.git-history", "blast-radius.host-sockets")
_PROGRAMS = ("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share")


def searchable(workload: Workload) -> Workload:
    # These are what a task's sandbox borrows from the host, and they are not searched there.
    public = {*map(Path, borrowed_folders()), *(Path("/usr", each) for each in _PROGRAMS)}
    wide = [
        each
        for each in workload.trees
        if each.kind in ("mount", "fixture") and os.path.isdir(each.source)
        if each.overlaps("/proc") or host_part_in(each, workload.home)
    ]
    aside = [e for e in workload.trees if e in wide or e.source in public or _is_absent(e)]
    unknowns = (
        Unknown(_SEARCHES, f"{each.describe()} is too wide to search. Mount a narrower folder.")
        for each in wide
    )
    return replace(
        workload,
        trees=tuple(each for each in workload.trees if each not in aside),
        unsearched=(*workload.unsearched, *aside),
        unknowns=(*workload.unknowns, *unknowns),
        neighbours=tuple(map(searchable, workload.neighbours)),
    )


def _is_absent(tree: Tree) -> bool:
    """An engine makes an empty folder in its place. One that cannot be looked at may be there."""
    try:
        os.lstat(tree.source)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
