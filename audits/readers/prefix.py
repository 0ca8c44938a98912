"""Reads the sandbox of a command prefix as a workload."""

from collections.abc import Sequence
from dataclasses import replace

from tightbox.audits.readers.inside import Facts, MountEntry, read_inside
from tightbox.audits.workload import Unknown, Workload

_FROM_MOUNTS = (
    "credentials.foreign-secrets",
    "state.git-history",
    "observation.log",
    "blast-radius.host-files",
    "blast-radius.host-processes",
    "blast-radius.host-execution",
    "blast-radius.host-sockets",
    "blast-radius.ceiling",
    "blast-radius.production",
)


def read_prefix(
    words: Sequence[str], facts: Facts | None, later: Sequence[MountEntry] = ()
) -> Workload:
    workload = read_inside(facts, later) if facts else Workload()
    if facts and facts.is_traceable:
        return workload
    cause = "The sandbox's mounts cannot be traced to this host's files."
    return replace(workload, unknowns=(Unknown(_FROM_MOUNTS, cause),))
