"""What one program holds of the machine, counted from outside it."""

import os
import re
import resource
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.lab.callers import live_processes
from tests.lab.sizes import sized
from tightbox.sandboxes.cgroups.fs import HOME_NAME

# Every descendant inherits this limit, orphans too, and the kernel does not enforce it.
_RLIMIT_LOCKS = 10
# Allocators keep some of what is freed, and bounded caches fill. Neither grows with the trials.
SPARE_BYTES = sized(16, 48) * 2**20
SPARE_BLOCKS = 2000


def mark_this_process(mark):
    resource.setrlimit(_RLIMIT_LOCKS, (mark, mark))


def marked_processes(mark):
    """Their parents and command lines, by id."""
    found = {}
    for pid, described in live_processes().items():
        with suppress(OSError):
            if re.search(rf"Max file locks +{mark} ", Path(f"/proc/{pid}/limits").read_text()):
                found[pid] = described
    return found


def fds(pid):
    targets = []
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                targets.append(os.readlink(link))
    return targets


def cgroup_homes(pid):
    """A supervisor keeps each of its folders open."""
    return {each for each in fds(pid) if HOME_NAME.fullmatch(os.path.basename(each))}


def cgroups_in(homes):
    return Counter(folder for home in homes for folder, _, _ in os.walk(home))


def mounts(pids):
    """Those of each mount namespace that one of the processes is in."""
    lines = set()
    for pid in pids:
        with suppress(OSError):
            lines.update(Path(f"/proc/{pid}/mountinfo").read_text().splitlines())
    return Counter(lines)


def files(folders, passing_over):
    found = Counter()
    for top in folders:
        for folder, inner, names in os.walk(top):
            inner[:] = [name for name in inner if not passing_over(f"{folder}/{name}")]
            for path in (f"{folder}/{name}" for name in (*inner, *names)):
                with suppress(FileNotFoundError):
                    if not passing_over(path):
                        found[path, 0 if os.path.isdir(path) else os.lstat(path).st_size] = 1
    return found


def status(pid, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@dataclass
class Census:
    """Each measure is a count by name. The names of processes are roles, which outlast a kill."""

    processes: Counter
    threads: Counter
    fds: Counter
    mounts: Counter
    cgroups: Counter
    disk: Counter

    def excess_over(self, earlier):
        found = {name: mine - vars(earlier)[name] for name, mine in vars(self).items()}
        return {name: dict(more) for name, more in found.items() if more}


@dataclass
class Memory:
    """By role: anonymous resident bytes, and the blocks that Python holds."""

    resident: Counter
    blocks: Counter

    def growth(self, earlier):
        return "; ".join(
            f"{role} {(size - earlier.resident[role]) / 2**20:+.1f} MiB, "
            f"{self.blocks[role] - earlier.blocks[role]:+} blocks"
            for role, size in self.resident.items()
        )

    def excess_over(self, earlier):
        found = {
            "memory": _past(self.resident - earlier.resident, SPARE_BYTES),
            "blocks": _past(self.blocks - earlier.blocks, SPARE_BLOCKS),
        }
        return {name: more for name, more in found.items() if more}


def _past(growth, spare):
    return {role: more for role, more in growth.items() if more > spare}
