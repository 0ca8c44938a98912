"""Sets aside the mounts whose files are not read: those that are public, absent or too wide."""

import os
from dataclasses import replace
from pathlib import Path

from tightbox.audits.readers.image import SEARCHED
from tightbox.audits.static.mounts import host_part_in
from tightbox.audits.workload import FOR_A_BUILD, Tree, Unknown, Workload
from tightbox.sandboxes.baseline.host_system import borrowed_folders

_PROGRAMS = ("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share")
_KERNELS_OWN = ("/proc", "/sys", "/dev")


def searchable(workload: Workload) -> Workload:
    # These are what a task's sandbox borrows from the host, and they are not searched there.
    public = {*map(Path, borrowed_folders()), *(Path("/usr", each) for each in _PROGRAMS)}
    aside, unknowns = [], list(workload.unknowns)
    # A task's fixture is copied whole, and so is read however wide it is.
    kinds = ("mount",) if workload.task else ("mount", "fixture", FOR_A_BUILD)
    for tree in (each for each in workload.trees if each.kind in kinds):
        if tree.source in public or _is_absent(tree) or _is_the_kernels(tree):
            aside.append(tree)
        elif host_part_in(tree, workload.home):
            aside.append(tree)
            cause = f"{tree.describe()} is too wide to search. Mount a narrower folder."
            unknowns.append(Unknown((*SEARCHED, "blast-radius.host-sockets"), cause))
    return replace(
        workload,
        trees=tuple(each for each in workload.trees if each not in aside),
        unsearched=(*workload.unsearched, *aside),
        unknowns=tuple(unknowns),
        neighbours=tuple(map(searchable, workload.neighbours)),
    )


def _is_the_kernels(tree: Tree) -> bool:
    is_beneath = tree.source.is_relative_to
    return any(map(is_beneath, _KERNELS_OWN)) and not is_beneath("/dev/shm")


def _is_absent(tree: Tree) -> bool:
    """An engine makes an empty folder in its place. One that cannot be looked at may be there."""
    try:
        os.lstat(tree.source)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
