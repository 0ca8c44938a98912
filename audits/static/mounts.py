"""Judges the host's paths that a workload is given."""

import os
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.reach import entries_beneath, portable, shown_paths
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.task import Mount

_SPECIAL_FILES = {
    stat.S_IFSOCK: "socket",
    stat.S_IFIFO: "named pipe",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "device",
}


def _mount_a_socket(workload: Workload, scratch: Path) -> Workload:
    os.mknod(scratch / "daemon.sock", stat.S_IFSOCK | 0o600)
    task, mounts = task_of(workload), (Mount(scratch, "/daemon"),)
    return Workload(task=replace(task, sandbox=replace(task.sandbox, mounts=mounts)))


@analyser(
    "blast-radius.host-sockets",
    "No mount shows a socket, pipe or device of the host.",
    "the only mount holds a socket",
    _mount_a_socket,
    channels=("socket",),
)
def _host_sockets(workload: Workload) -> Iterator[Detection]:
    # Known from its presence alone. Connecting would disturb a real daemon.
    for shown in shown_paths(task := task_of(workload)):
        # A copy holds none of these.
        for path, status in entries_beneath(shown.source) if shown.access != "a copy" else ():
            if not (kind := _SPECIAL_FILES.get(stat.S_IFMT(status.st_mode))):
                continue
            yield Detection(
                kind,
                f"The {kind} {path} is visible under {shown.target}.",
                f"{shown.place}: mount a folder without it. A socket or pipe works even on a "
                "read-only mount.",
                portable(path, task),
                shown.line,
            )
