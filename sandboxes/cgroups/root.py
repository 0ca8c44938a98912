"""Claims a supervisor's home: its own folder in each hierarchy, for its sandboxes' cgroups.

A home is made only beneath the caller's cgroup or in a scope delegated to it. Its supervisor holds
a lock on each folder, which shows that it is alive to others in any PID namespace.
"""

import fcntl
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from tightbox.sandboxes.cgroups import delegation, fs
from tightbox.sandboxes.cgroups.cgroup import Cgroup, Place, places_of, write_limits
from tightbox.sandboxes.cgroups.delegation import CONTROLLERS, delegate, is_writable
from tightbox.sandboxes.cgroups.fs import HOME_NAME, sweep
from tightbox.sandboxes.errors import SandboxError

_CONTAINER = "In a container, mount /sys/fs/cgroup writable and make tightbox its only program."

_MECHANISMS = {"cpus": "cpu", "memory": "memory", "processes": "pids", "pause": "freezer"}
# By version, the file that shows that a controller can do its job. v2 has the last two built in.
_CONTROL_FILES = {
    "cpu": {1: "cpu.cfs_quota_us", 2: "cpu.max"},
    "memory": {1: "memory.limit_in_bytes", 2: "memory.max"},
    "pids": {1: "pids.max", 2: "pids.max"},
    "freezer": {1: "freezer.state", 2: "cgroup.freeze"},
    "cpuacct": {1: "cpuacct.usage", 2: "cpu.stat"},
}
_SECONDS_TO_RECLAIM = 0.5


class CgroupHome:
    """Makes a cgroup for each of a supervisor's sandboxes."""

    def __init__(self, on_folder: Callable[[str], None] = lambda _: None) -> None:
        self.remedy = ""
        """Why a mechanism is missing, and the way out. Empty if none is."""
        self._on_folder = on_folder
        self._places: list[Place] = []
        self._locks = ExitStack()
        self._thread_lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._closed = False

    @classmethod
    def claim(cls, fork_server: int, on_folder: Callable[[str], None] = lambda _: None) -> Self:
        """Take what the host gives. On v2 the home serves only that fork server's descendants.

        `on_folder` is told of each folder before it exists, so that no kill can leave one behind.
        """
        delegated = delegate(fork_server)
        own = places_of(fork_server)
        # A new v1 cpuset admits no process until it is given CPUs.
        v1 = [
            each
            for each in own
            if each.controllers & _CONTROL_FILES.keys() and "cpuset" not in each.controllers
        ]
        v2 = [Place(delegated, 2)] if delegated else [each for each in own if each.version == 2]
        v1, v2 = ([each for each in some if is_writable(each.folder)] for some in (v1, v2))
        _reclaim(each.folder for each in (*v1, *v2))
        home = cls(on_folder)
        name = _new_name()
        for parent in v1:
            home._add_folder(parent, name)
        # With no controllers, v2 can still pause.
        if v2 and (delegated or "pause" not in home.mechanisms):
            home._add_folder(v2[0], name)
        missing = set(_MECHANISMS.values()) - home._controllers()
        home.remedy = explain(missing, own, delegated=delegated is not None)
        return home

    @property
    def mechanisms(self) -> dict[str, str]:
        """What enforces "cpus", "memory", "processes" and "pause". A missing key has nothing."""
        return {
            name: f"cgroup-v{place.version}"
            for name, controller in _MECHANISMS.items()
            for place in self._places
            if controller in place.controllers
        }

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(each.folder for each in self._places)

    def create(self, *, cpus: float, memory: int, processes: int) -> Cgroup:
        with self._thread_lock:
            if self._closed:
                raise SandboxError("The sandbox's supervisor has been closed.")
            name = str(next(self._numbers))
            places = [each.beneath(name) for each in self._places]
            try:
                for place in places:
                    os.mkdir(place.folder)
                    write_limits(place, cpus=cpus, memory=memory, processes=processes)
            except OSError as error:
                for place in places:
                    with suppress(OSError):
                        os.rmdir(place.folder)
                raise SandboxError(f"The sandbox's limits could not be set: {error}") from error
        return Cgroup(places)

    def close(self) -> None:
        """Kill whatever is still inside, and remove the folders."""
        with self._thread_lock, self._locks:
            self._closed = True
            sweep(self.paths)

    def _controllers(self) -> set[str]:
        return {controller for each in self._places for controller in each.controllers}

    def _add_folder(self, parent: Place, name: str) -> None:
        folder = self._make_locked(parent.folder, name)
        if folder is None:
            return
        offered = set(parent.controllers or _CONTROL_FILES) - self._controllers()
        usable = {
            controller
            for controller, file in _CONTROL_FILES.items()
            if controller in offered and fs.has(folder, file[parent.version])
        }
        if parent.version == 2:
            for controller in usable & CONTROLLERS:
                try:
                    fs.write(folder, "cgroup.subtree_control", f"+{controller}")
                except OSError:
                    usable.remove(controller)
        if usable and _admits_processes(folder):
            self._places.append(Place(folder, parent.version, frozenset(usable)))
        else:
            sweep([folder])

    def _make_locked(self, parent: str, name: str) -> str | None:
        # Until it is locked a new folder looks stale, so another supervisor may remove it.
        for _ in range(8):
            self._on_folder(folder := os.path.join(parent, name))
            try:
                # Closed to other users, who could otherwise hold the lock.
                os.mkdir(folder, 0o700)
            except OSError:
                return None
            if _lock(folder, self._locks) and os.path.exists(folder):
                return folder
            name = _new_name()
        return None


def _new_name() -> str:
    return f"tightbox-{os.urandom(8).hex()}"


def _admits_processes(folder: str) -> bool:
    """Beneath a threaded v2 cgroup, a new one does not."""
    with suppress(OSError):
        return fs.read(folder, "cgroup.type").strip() == "domain"
    return True


def _lock(folder: str, held: ExitStack) -> bool:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    held.callback(os.close, fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _reclaim(parents: Iterable[str]) -> None:
    with ExitStack() as held:
        stale = [home for each in parents for home in _our_homes(each) if _lock(home, held)]
        sweep(stale, _SECONDS_TO_RECLAIM)


def _our_homes(parent: str) -> Sequence[str]:
    homes = []
    with suppress(OSError):
        for name in filter(HOME_NAME.fullmatch, os.listdir(parent)):
            with suppress(OSError):
                if os.stat(folder := os.path.join(parent, name)).st_uid == os.geteuid():
                    homes.append(folder)
    return homes


def explain(missing: Collection[str], own: Sequence[Place], *, delegated: bool) -> str:
    """Why the host lacks these controllers, and the remedy. `own` holds the caller's cgroups."""
    if not missing:
        return ""
    names = " or ".join(sorted(missing))
    root = os.geteuid() == 0
    if not own:
        return f"No cgroup file system is mounted here. {_CONTAINER}"
    if any(each.controllers & CONTROLLERS for each in own):
        if root:
            return (
                f"This host has cgroup v1, with no writable {names} controller. "
                "Mount each under /sys/fs/cgroup, writable."
            )
        return (
            "This host has cgroup v1, where only root can make cgroups. Run tightbox as root, "
            "or boot with systemd.unified_cgroup_hierarchy=1."
        )
    if delegated and delegation.runs_here() and not root:
        return (
            f"systemd gives this user no {names} controller (before version 252 it leaves out "
            'cpu). As root, run `systemctl edit user@.service`, add "Delegate=cpu memory pids" '
            "under [Service], and reboot."
        )
    if delegated:
        return (
            f"This cgroup has no {names} controller. Enable it in the parent's "
            "cgroup.subtree_control, and check the kernel's command line for cgroup_disable."
        )
    if not delegation.runs_here():
        return (
            f"This cgroup is read-only, has no controllers, or holds other programs. {_CONTAINER}"
        )
    if root or not delegation.shares_our_pids():
        return (
            "systemd could not be asked for a cgroup from here. Start tightbox with "
            f"`systemd-run {'' if root else '--user '}--scope -p Delegate=yes`."
        )
    return (
        "This user's systemd manager gave no cgroup. Install dbus-user-session and log in "
        "directly (not through su or sudo), or have root run `loginctl enable-linger` for the user."
    )
