"""Mounts a native sandbox's /sys/fs/cgroup, read-only, as a container engine would.

Java and Go believe only a cgroup file system that the mount table lists. So each hierarchy is
mounted, and then whatever is not the sandbox's own, or would mislead, is covered by files from
`cgroups.view`. The workload can unmount nothing, and so never reaches what lies beneath.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tightbox.sandboxes.cgroups.view import CONTROLLERS, USAGE_FILE, ShownUsage, files_for
from tightbox.sandboxes.spec import ResolvedLimits
from tightbox.system import syscalls
from tightbox.system.syscalls import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, closing_fd

_INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
# A folder of the stage, in which the files are written.
_FILES = "limits"
_SHOWN = f"{_FILES}/shown"


class Hierarchy(NamedTuple):
    number: int
    is_own: bool
    """Whether the sandbox has a cgroup of its own in it."""


def hierarchies_in(memberships: str) -> dict[str, Hierarchy]:
    """Those of v1, by their controllers. `memberships` is PID 1's /proc/self/cgroup."""
    rows = (line.split(":", 2) for line in memberships.split("\n") if line)
    return {
        # The namespace starts at the sandbox's cgroup, if it has one, and PID 1 is outside that.
        names: Hierarchy(int(number), path != "/")
        for number, names, path in rows
        if names and not names.startswith("name=")
    }


def mount_cgroups(limits: ResolvedLimits, target: str, proc: str) -> ShownUsage:
    """Runs in PID 1, with the stage as its working folder."""
    with open(f"{proc}/self/cgroup", "rb") as file:
        v1 = hierarchies_in(os.fsdecode(file.read()))
    os.mkdir(_FILES)
    syscalls.mount("tmpfs", _FILES, "tmpfs", _INERT, "mode=755,size=1m")
    os.mkdir(_SHOWN)
    if any("memory" in names.split(",") for names in v1):
        usage = _mount_v1(limits, target, v1)
    else:
        v1, usage = {}, _mount_v2(limits, target)
    # The kernel's table counts the host's cgroups, and may leave out controllers that v2 has.
    # Java fails unless it has each one that /proc/self/cgroup names.
    numbers = dict.fromkeys(CONTROLLERS, 0)
    numbers |= {name: each.number for names, each in v1.items() for name in names.split(",")}
    rows = (f"{name}\t{number}\t1\t1\n" for name, number in numbers.items())
    _write(f"{_FILES}/cgroups", "#subsys_name\thierarchy\tnum_cgroups\tenabled\n" + "".join(rows))
    if os.path.exists(f"{proc}/cgroups"):
        _cover(f"{proc}/cgroups", f"{_FILES}/cgroups")
    return ShownUsage(os.open(usage, os.O_WRONLY))


def _mount_v1(limits: ResolvedLimits, target: str, found: Mapping[str, Hierarchy]) -> str:
    folders = {name: names for names in found for name in names.split(",")}
    for name in CONTROLLERS:
        os.makedirs(f"{_SHOWN}/{folders.setdefault(name, name)}", exist_ok=True)
        if folders[name] != name:
            os.symlink(folders[name], f"{_SHOWN}/{name}")
    for name, text in files_for(limits, 1).items():
        _write(f"{_SHOWN}/{name.partition('.')[0]}/{name}", text)
    _cover(target, _SHOWN)
    for names in sorted(found.keys() & {folders[name] for name in CONTROLLERS}):
        is_true = found[names].is_own and names != folders["memory"]
        if _mount_hierarchy(f"{target}/{names}", "cgroup", names) and not is_true:
            _cover(f"{target}/{names}", f"{_SHOWN}/{names}")
    return f"{_SHOWN}/memory/{USAGE_FILE[1]}"


def _mount_v2(limits: ResolvedLimits, target: str) -> str:
    for name, text in files_for(limits, 2).items():
        _write(f"{_SHOWN}/{name}", text)
    if _mount_hierarchy(target, "cgroup2") and limits.mechanisms.get("memory") == "cgroup-v2":
        # File by file, since Java 25 also asks for the type of the folder's file system.
        for name in ("memory.max", USAGE_FILE[2]):
            _cover(f"{target}/{name}", f"{_SHOWN}/{name}")
    else:
        _cover(target, _SHOWN)
    return f"{_SHOWN}/{USAGE_FILE[2]}"


def _mount_hierarchy(target: str, kind: str, controllers: str | None = None) -> bool:
    # Where a security module refuses, the files alone still serve most programs.
    with suppress(OSError):
        syscalls.mount("cgroup", target, kind, _INERT | MS_RDONLY, controllers)
        return True
    return False


def _cover(target: str, source: str) -> None:
    with closing_fd(syscalls.open_tree(source)) as tree:
        syscalls.mount_setattr(tree, source, syscalls.MOUNT_ATTR_RDONLY)
        syscalls.move_mount(tree, target)


def _write(path: str, text: str) -> None:
    with closing_fd(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)) as file:
        os.write(file, text.encode())
