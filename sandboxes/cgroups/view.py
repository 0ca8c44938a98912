"""What /sys/fs/cgroup tells a workload of its limits, by which runtimes size their heaps and pools.

The kernel's own files will not always do. A sandbox may have no cgroup, and then they are the
caller's. Where it has one, the bound on memory has room for files too.
"""

import os
from contextlib import suppress

from tightbox.sandboxes.spec import ResolvedLimits

CGROUP_FOLDER = "/sys/fs/cgroup"
CONTROLLERS = ("cpuset", "cpu", "cpuacct", "memory", "pids")
USAGE_FILE = {1: "memory.usage_in_bytes", 2: "memory.current"}

# In microseconds. The kernel takes no quota under 1 ms, no period over 1 s, and 44 bits of quota.
_PERIOD = 100_000
_MAX_PERIOD = 1_000_000
_MIN_QUOTA = 1_000
_MAX_QUOTA = 2**44 - 1
MAX_PROCESSES = 4 * 1024 * 1024
MAX_MEMORY = 2**62
_UNLIMITED_ON_V1 = 2**63 - 4096


def bandwidth(cpus: float) -> tuple[int, int]:
    """A quota and its period."""
    period = _PERIOD if cpus * _PERIOD >= _MIN_QUOTA else _MAX_PERIOD
    return max(int(min(cpus * period, _MAX_QUOTA)), _MIN_QUOTA), period


def files_for(limits: ResolvedLimits, version: int) -> dict[str, str]:
    """The text of each file, by its name, which starts with that of its controller."""
    quota, period = bandwidth(limits.cpus)
    memory = min(limits.memory, MAX_MEMORY)
    values: dict[str, object] = {
        USAGE_FILE[version]: 0,
        "pids.max": min(limits.processes, MAX_PROCESSES),
    }
    if version == 1:
        values |= {
            "cpuset.cpus": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "cpu.cfs_quota_us": quota,
            "cpu.cfs_period_us": period,
            "cpu.shares": 1024,
            "memory.limit_in_bytes": memory,
            "memory.memsw.limit_in_bytes": memory,
            "memory.soft_limit_in_bytes": _UNLIMITED_ON_V1,
            "memory.swappiness": 0,
            "memory.use_hierarchy": 1,
            # Programs take the page cache from the usage, which here never included it.
            "memory.stat": "cache 0\ntotal_cache 0\ntotal_inactive_file 0\n"
            f"hierarchical_memory_limit {memory}\nhierarchical_memsw_limit {memory}",
        }
    else:
        values |= {
            "cgroup.controllers": "cpu memory pids",
            "cpu.max": f"{quota} {period}",
            "cpu.weight": 100,
            "memory.max": memory,
            "memory.high": "max",
            "memory.swap.max": 0,
            "memory.swap.current": 0,
            "memory.stat": "file 0\ninactive_file 0",
        }
    return {name: f"{value}\n" for name, value in values.items()}


class ShownUsage:
    """The file that gives the memory in use. PID 1 holds the only way to write it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._text = b"0\n"

    def show(self, used: int) -> None:
        if (text := b"%d\n" % used) != self._text:
            with suppress(OSError):
                # Padded, so that a reader never finds the end of a longer number.
                os.pwrite(self.fd, text.ljust(len(self._text), b"\n"), 0)
                os.ftruncate(self.fd, len(text))
            self._text = text
