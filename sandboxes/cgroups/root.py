"""Claims a supervisor's home: its own folder in each hierarchy, for its sandboxes' cgroups.

A home is made only beneath the caller's cgroup or in a scope delegated to it. Its supervisor holds
a lock on each folder, which shows that it is alive to others in any PID namespace.

On v2 a cgroup whose children have limits may hold no process itself, unless it is the root, so ours
move to a leaf in it. A process can move only within a tree that its user owns, so whatever forks
sandboxes must be there. Such a cgroup is asked of systemd if need be.

    the delegated cgroup
    ├── tightbox.leaf       the fork server and each PID 1
    └── tightbox-<random>   a home, with one cgroup for each sandbox
"""

import errno
import fcntl
import itertools
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from tightbox.sandboxes.cgroups import fs
from tightbox.sandboxes.cgroups.cgroup import Cgroup, Place, places_of, unified_folder, write_limits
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

_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_SECONDS_TO_ANSWER = 10
_SECONDS_TO_MOVE = 5
_MANAGER = (
    "org.freedesktop.systemd1",
    "/org/freedesktop/systemd1",
    "org.freedesktop.systemd1.Manager",
)
_CONTROLLERS = frozenset({"cpu", "memory", "pids"})
_LEAF = "tightbox.leaf"
_SECONDS_TO_VACATE = 5


class CgroupHome:
    """Makes a cgroup for each of a supervisor's sandboxes."""

    def __init__(self, on_folder: Callable[[str], None]) -> None:
        self.remedy = ""
        """Why a mechanism is missing, and the way out. Empty if none is."""
        self._on_folder = on_folder
        self._places: list[Place] = []
        self._origins: list[Place] = []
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
        v1, v2 = ([each for each in some if _is_writable(each.folder)] for some in (v1, v2))
        _reclaim((*v1, *v2))
        home = cls(on_folder)
        name = _new_name()
        for parent in v1:
            home._add_folder(parent, name)
        # With no controllers, v2 can still pause.
        if v2 and (delegated or "pause" not in home.mechanisms):
            home._add_folder(v2[0], name)
        used = {os.path.dirname(each.folder) for each in home._places}
        has_v2 = any(each.version == 2 for each in home._places)
        home._origins = [e for e in own if (has_v2 if e.version == 2 else e.folder in used)]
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
            places = [replace(each, folder=f"{each.folder}/{name}") for each in self._places]
            try:
                for place in places:
                    os.mkdir(place.folder)
                    # The workload reads its limits here, whatever the caller's umask.
                    os.chmod(place.folder, 0o755)
                    write_limits(place, cpus=cpus, memory=memory, processes=processes)
            except OSError as error:
                for place in places:
                    with suppress(OSError):
                        os.rmdir(place.folder)
                raise SandboxError(f"The sandbox's limits could not be set: {error}") from error
        return Cgroup(places, self._origins)

    def close(self) -> None:
        """Kill whatever is still inside, and remove the folders."""
        with self._thread_lock, self._locks:
            self._closed = True
            fs.sweep(self.paths)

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
            for controller in usable & _CONTROLLERS:
                try:
                    fs.write(folder, "cgroup.subtree_control", f"+{controller}")
                except OSError:
                    usable.remove(controller)
        if usable and _admits_processes(folder):
            self._places.append(Place(folder, parent.version, frozenset(usable)))
        else:
            fs.sweep([folder])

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
                # A sandbox's root must pass through it to mount its own cgroup.
                os.chmod(folder, 0o711)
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
        held.callback(os.close, fd)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _reclaim(parents: Iterable[Place]) -> None:
    """Remove this user's homes whose supervisors have died."""
    stale = []
    with ExitStack() as held:
        for parent in parents:
            with suppress(OSError):
                for name in filter(fs.HOME_NAME.fullmatch, os.listdir(parent.folder)):
                    home = os.path.join(parent.folder, name)
                    with suppress(OSError):
                        if os.stat(home).st_uid == os.geteuid() and _lock(home, held):
                            stale.append(home)
        fs.sweep(stale, _SECONDS_TO_RECLAIM)


def delegate(pid: int) -> str | None:
    """Put this process or a child of it in a delegated v2 cgroup, and return that folder.

    Call it before that process forks. Where there is none to be had, it returns None.
    """
    folder = unified_folder(pid)
    if folder is None or not _controllers_are_on_v2(folder):
        return None
    parent, name = os.path.split(folder)
    with suppress(OSError):
        if name == _LEAF and _is_writable(parent):
            return parent if _enable_controllers(parent) else None
    given = None
    with suppress(OSError):
        if all(map(_is_ours, fs.members(folder))):
            given = has_delegated(folder)
    # A new scope would take the sandboxes out from under the limits of a unit that was given to us.
    if not given and (scope := start_scope(pid)):
        folder = scope
    elif given is False:
        # systemd would turn the controllers off again at its next reload.
        return None
    return folder if _take_over(folder) else None


def _is_writable(folder: str) -> bool:
    return all(os.access(each, os.W_OK) for each in (folder, f"{folder}/cgroup.procs"))


def _controllers_are_on_v2(folder: str) -> bool:
    while fs.has(os.path.dirname(folder), "cgroup.controllers"):
        folder = os.path.dirname(folder)
    with suppress(OSError):
        return bool(_available(folder))
    return False


def _available(folder: str) -> frozenset[str]:
    return _CONTROLLERS.intersection(fs.read(folder, "cgroup.controllers").split())


def _take_over(folder: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_VACATE
    with suppress(OSError):
        if not (_is_writable(folder) and _available(folder)):
            return False
        # Only the root has no type.
        if not fs.has(folder, "cgroup.type"):
            return _enable_controllers(folder)
        # A process that forks meanwhile leaves a child behind, and one that is exiting cannot move.
        while _move_to_leaf(folder) and time.monotonic() < deadline:
            if not fs.members(folder) and _enable_controllers(folder):
                return True
            time.sleep(0.002)
    return False


def _move_to_leaf(folder: str) -> bool:
    """Moves nothing, and returns False, if another program is there."""
    pids = fs.members(folder)
    if not all(map(_is_ours, pids)):
        return False
    os.makedirs(leaf := os.path.join(folder, _LEAF), exist_ok=True)
    for pid in pids:
        with suppress(ProcessLookupError):
            fs.write(leaf, "cgroup.procs", pid)
    return True


def _enable_controllers(folder: str) -> bool:
    """Returns False while the folder still holds a process."""
    enabled = fs.read(folder, "cgroup.subtree_control").split()
    for controller in _available(folder).difference(enabled):
        # One at a time, since cpu alone is refused while there are real-time processes.
        try:
            fs.write(folder, "cgroup.subtree_control", f"+{controller}")
        except OSError as error:
            if error.errno == errno.EBUSY:
                return False
    return True


def _is_ours(pid: int) -> bool:
    """Whether it is this process or a descendant, or has ended since it was listed."""
    ancestor = pid
    try:
        while ancestor and ancestor != os.getpid():
            with open(f"/proc/{ancestor}/stat", "rb") as file:
                ancestor = int(file.read().rpartition(b")")[2].split()[1])
    except OSError:
        ancestor = 0
    return ancestor == os.getpid() or _has_ended(pid)


def _has_ended(pid: int) -> bool:
    # /proc can hide another user's process.
    try:
        os.getpgid(pid)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def runs_here() -> bool:
    """Whether systemd does."""
    return os.path.isdir("/run/systemd/system")


def shares_our_pids() -> bool:
    """From another PID namespace, systemd would take our numbers for other processes."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _INITIAL_PID_NAMESPACE
    except OSError:
        return False


def has_delegated(folder: str) -> bool | None:
    """Whether the unit with this cgroup may manage it. None if systemd cannot be asked."""
    unit = os.path.basename(folder)
    answer = _ask_systemd("systemctl", "show", "--property=Delegate", "--value", "--", unit)
    return None if answer is None else answer.strip() == b"yes"


def start_scope(pid: int) -> str | None:
    """Have a process put in a new delegated scope, which lasts until it is empty."""
    unit = f"{_new_name()}.scope"
    properties = (
        ("Description", "s", "tightbox sandboxes"),
        ("PIDs", "au", "1", str(pid)),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        # Each sandbox has a limit of its own. A shared one would let it starve its neighbours.
        ("TasksMax", "t", str(2**64 - 1)),
    )
    call = (
        *("call", *_MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail"),
        *(str(len(properties)), *(word for each in properties for word in each), "0"),
    )
    if _ask_systemd("busctl", "--allow-interactive-authorization=no", *call) is None:
        return None
    # The answer only says that the job is queued.
    deadline = time.monotonic() + _SECONDS_TO_MOVE
    while (folder := unified_folder(pid)) and time.monotonic() < deadline:
        if os.path.basename(folder) == unit:
            return folder
        time.sleep(0.002)
    return None


def _ask_systemd(name: str, *arguments: str) -> bytes | None:
    """Asks the user's own manager, or the system's for root."""
    program = shutil.which(name, path=os.defpath) or shutil.which(name)
    if not (program and runs_here() and shares_our_pids()):
        return None
    try:
        return subprocess.check_output(
            [program, "--system" if os.geteuid() == 0 else "--user", *arguments],
            # The caller's variables may name another user's bus, or one that systemd is not on.
            env={"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_SECONDS_TO_ANSWER,
        )
    except (OSError, subprocess.SubprocessError):
        return None


def explain(missing: Collection[str], own: Sequence[Place], *, delegated: bool) -> str:
    """Why the host lacks these controllers, and the remedy. `own` holds the caller's cgroups."""
    if not missing:
        return ""
    names = " or ".join(sorted(missing))
    root = os.geteuid() == 0
    if not own:
        return f"No cgroup file system is mounted here. {_CONTAINER}"
    if any(each.controllers & _CONTROLLERS for each in own):
        if root:
            return (
                f"This host has cgroup v1, with no writable {names} controller. "
                "Mount each under /sys/fs/cgroup, writable."
            )
        return (
            "This host has cgroup v1, where only root can make cgroups. Run tightbox as root, "
            "or boot with systemd.unified_cgroup_hierarchy=1."
        )
    if delegated and runs_here() and not root:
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
    if not runs_here():
        return (
            f"This cgroup is read-only, has no controllers, or holds other programs. {_CONTAINER}"
        )
    if root or not shares_our_pids():
        return (
            "systemd could not be asked for a cgroup from here. Start tightbox with "
            f"`systemd-run {'' if root else '--user '}--scope -p Delegate=yes`."
        )
    return (
        "This user's systemd manager gave no cgroup. Install dbus-user-session and log in "
        "directly (not through su or sudo), or have root run `loginctl enable-linger` for the user."
    )
