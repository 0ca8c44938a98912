"""Limits, measures and pauses one sandbox's cgroup, which has a folder in each hierarchy."""

import errno
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tightbox.sandboxes.cgroups import fs
from tightbox.sandboxes.cgroups.view import MAX_MEMORY, MAX_PROCESSES, bandwidth
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.ipc import close_all
from tightbox.system.syscalls import suppress_errno, unescape_mount_path

_SECONDS_TO_FREEZE = 10
_SECONDS_TO_EMPTY = 5
# Moving one's own thread through `tasks` spares the host-wide lock that `cgroup.procs` takes.
_JOIN_FILE = {1: "tasks", 2: "cgroup.procs"}
# A handle's name, its controller, and its file by version.
_GAUGES = (
    ("memory", "memory", {1: "memory.stat", 2: "memory.stat"}),
    ("peak", "memory", {1: "memory.max_usage_in_bytes", 2: "memory.peak"}),
    ("oom", "memory", {1: "memory.oom_control", 2: "memory.events"}),
    ("forks", "pids", {1: "pids.events", 2: "pids.events"}),
    ("tasks", "pids", {1: "pids.current", 2: "pids.current"}),
    ("cpu", "cpu", {1: "cpu.stat", 2: "cpu.stat"}),
)


@dataclass(frozen=True, slots=True)
class Place:
    """A folder in one hierarchy."""

    folder: str
    version: int
    controllers: frozenset[str] = frozenset()
    """Those that the folder's children get. On v2 they depend on the folder, so start as none."""


def places_of(pid: int) -> list[Place]:
    """Where a process's cgroups are in the file system."""
    try:
        memberships = Path(f"/proc/{pid}/cgroup").read_bytes()
        mounts = Path("/proc/self/mountinfo").read_bytes()
    except OSError:
        return []
    found = locate(os.fsdecode(memberships), os.fsdecode(mounts))
    # A later mount can cover a hierarchy.
    return [each for each in found if os.path.exists(f"{each.folder}/cgroup.procs")]


def unified_folder(pid: int) -> str | None:
    return next((each.folder for each in places_of(pid) if each.version == 2), None)


def locate(memberships: str, mounts: str) -> list[Place]:
    """Join /proc/PID/cgroup with /proc/self/mountinfo."""
    table = [line.split(" ") for line in mounts.split("\n") if " - cgroup" in line]
    places = []
    for line in filter(None, memberships.split("\n")):
        _, names, cgroup = line.split(":", 2)
        controllers = frozenset(filter(None, names.split(",")))
        path = PurePosixPath(cgroup)
        for _, _, _, root, point, *_, kind, _, options in table:
            if kind != ("cgroup" if controllers else "cgroup2"):
                continue
            root, point = unescape_mount_path(root), unescape_mount_path(point)
            if controllers <= set(options.split(",")) and path.is_relative_to(root):
                rest = path.relative_to(root)
                # A cgroup outside this cgroup namespace is shown with "..".
                if ".." not in rest.parts:
                    folder = str(point / rest)
                    places.append(Place(folder, 1 if controllers else 2, controllers))
                    break
    return places


class Cgroup:
    """One sandbox's cgroup, as the supervisor holds it."""

    def __init__(self, places: Sequence[Place], origins: Sequence[Place]) -> None:
        """`origins` are the fork server's cgroups, in the same hierarchies."""
        self._places, self._origins = tuple(places), tuple(origins)
        self._cpu_seconds: float | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(each.folder for each in self._places)

    def open_handles(self) -> dict[str, int]:
        """New descriptors for `Gauges`. The caller closes them."""
        wanted = {
            f"{way}{number}": (f"{place.folder}/{_JOIN_FILE[place.version]}", os.O_WRONLY)
            for way, places in ((fs.JOIN, self._places), (fs.LEAVE, self._origins))
            for number, place in enumerate(places)
        }
        for name, controller, file in _GAUGES:
            if place := self._place_of(controller):
                wanted[name] = (f"{place.folder}/{file[place.version]}", os.O_RDONLY)
        handles: dict[str, int] = {}
        try:
            for name, (path, flags) in wanted.items():
                # memory.peak came with Linux 5.19.
                if name != "peak" or os.path.exists(path):
                    handles[name] = os.open(path, flags)
        except OSError as error:
            close_all(list(handles.values()))
            raise SandboxError(f"The sandbox's cgroup could not be opened: {error}") from error
        return handles

    async def freeze(self) -> None:
        """On v1 a frozen process cannot die, even of SIGKILL: thaw before waiting for that."""
        place = self._place_of("freezer")
        if place is None:
            raise SandboxError("The sandbox cannot be paused: it has no cgroup that can freeze.")
        try:
            async for _ in _attempts(_SECONDS_TO_FREEZE):
                if _try_to_freeze(place):
                    return
            raise SandboxError(
                f"The sandbox did not pause within {_SECONDS_TO_FREEZE} seconds, and runs on. "
                "One of its processes may be waiting for a slow file system."
            )
        except BaseException as error:
            self.thaw()
            if isinstance(error, OSError):
                raise SandboxError(f"The sandbox could not be paused: {error}") from error
            raise

    def thaw(self) -> None:
        if place := self._place_of("freezer"):
            # It fails only if the cgroup is gone.
            with suppress(OSError):
                if place.version == 1:
                    fs.write(place.folder, "freezer.state", "THAWED")
                else:
                    fs.write(place.folder, "cgroup.freeze", 0)

    def cpu_seconds(self) -> float | None:
        """User and system time so far. The last reading outlives the cgroup."""
        if place := self._place_of("cpuacct"):
            with suppress(OSError):
                if place.version == 1:
                    self._cpu_seconds = int(fs.read(place.folder, "cpuacct.usage")) / 1e9
                else:
                    stat = fs.counters(fs.read(place.folder, "cpu.stat"))
                    self._cpu_seconds = stat["usage_usec"] / 1e6
        return self._cpu_seconds

    async def remove(self) -> None:
        """Wait for killed processes to leave. What still stays goes when the home is closed."""
        self.thaw()
        async for _ in _attempts(_SECONDS_TO_EMPTY):
            self.cpu_seconds()
            self._places = tuple(each for each in self._places if _is_still_busy(each.folder))
            if not self._places:
                return

    def _place_of(self, controller: str) -> Place | None:
        return next((each for each in self._places if controller in each.controllers), None)


def _try_to_freeze(place: Place) -> bool:
    if place.version == 1:
        # Asking again catches a process that the last request missed.
        fs.write(place.folder, "freezer.state", "FROZEN")
        return fs.read(place.folder, "freezer.state").strip() == "FROZEN"
    fs.write(place.folder, "cgroup.freeze", 1)
    return fs.counters(fs.read(place.folder, "cgroup.events"))["frozen"] == 1


def _is_still_busy(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


async def _attempts(seconds: float) -> AsyncIterator[None]:
    import asyncio  # Slow to load, and a pre-flight may start no trial.

    deadline = time.monotonic() + seconds
    pause = 0.001
    yield
    while time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.05)
        yield


def write_limits(place: Place, *, cpus: float, memory: int, processes: int) -> None:
    if "cpu" in place.controllers:
        (_limit_cpu_v1 if place.version == 1 else _limit_cpu_v2)(place.folder, cpus)
    if "memory" in place.controllers:
        limit_memory = _limit_memory_v1 if place.version == 1 else _limit_memory_v2
        limit_memory(place.folder, min(memory, MAX_MEMORY))
    if "pids" in place.controllers:
        fs.write(place.folder, "pids.max", min(processes, MAX_PROCESSES))


def _limit_cpu_v2(folder: str, cpus: float) -> None:
    quota, period = bandwidth(cpus)
    fs.write(folder, "cpu.max", f"{quota} {period}")


def _limit_cpu_v1(folder: str, cpus: float) -> None:
    # v1 refuses a quota above an ancestor's.
    for ancestor in map(str, Path(folder).parents):
        if not fs.has(ancestor, "cpu.cfs_quota_us"):
            break
        if (allowed := int(fs.read(ancestor, "cpu.cfs_quota_us"))) > 0:
            cpus = min(cpus, allowed / int(fs.read(ancestor, "cpu.cfs_period_us")))
    quota, period = bandwidth(cpus)
    fs.write(folder, "cpu.cfs_period_us", period)
    # An ancestor that this container cannot see may have a tighter quota, which binds instead.
    with suppress_errno(errno.EINVAL):
        fs.write(folder, "cpu.cfs_quota_us", quota)


def _limit_memory_v2(folder: str, memory: int) -> None:
    fs.write(folder, "memory.max", memory)
    if fs.has(folder, "memory.swap.max"):
        fs.write(folder, "memory.swap.max", 0)


def _limit_memory_v1(folder: str, memory: int) -> None:
    fs.write(folder, "memory.limit_in_bytes", memory)
    if fs.has(folder, "memory.memsw.limit_in_bytes"):
        fs.write(folder, "memory.memsw.limit_in_bytes", memory)
    fs.write(folder, "memory.swappiness", 0)
    # The setting is inherited, and would leave a process at the limit hanging.
    if fs.counters(fs.read(folder, "memory.oom_control"))["oom_kill_disable"]:
        fs.write(folder, "memory.oom_control", 0)
