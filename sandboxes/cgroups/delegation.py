"""Gets a v2 cgroup whose children can have limits, from systemd if need be.

Such a cgroup may hold no process itself, unless it is the root, so ours move to a leaf in it. A
process can move only within a tree that its user owns, so whatever forks sandboxes must be there.

    the delegated cgroup
    ├── tightbox.leaf       the fork server and each PID 1
    └── tightbox-<random>   a home, with one cgroup for each sandbox
"""

import errno
import os
import shutil
import subprocess
import time
from contextlib import suppress

from tightbox.sandboxes.cgroups import fs
from tightbox.sandboxes.cgroups.cgroup import unified_folder

_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_SECONDS_TO_ANSWER = 10
_SECONDS_TO_MOVE = 5
_MANAGER = (
    "org.freedesktop.systemd1",
    "/org/freedesktop/systemd1",
    "org.freedesktop.systemd1.Manager",
)

CONTROLLERS = frozenset({"cpu", "memory", "pids"})
_LEAF = "tightbox.leaf"
_SECONDS_TO_VACATE = 5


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
    unit = f"tightbox-{os.urandom(8).hex()}.scope"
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


def delegate(pid: int) -> str | None:
    """Put this process or a child of it in such a cgroup, and return the cgroup's folder.

    Call it before that process forks. Where there is none to be had, it returns None.
    """
    folder = unified_folder(pid)
    if folder is None or not _controllers_are_on_v2(folder):
        return None
    parent, name = os.path.split(folder)
    with suppress(OSError):
        if name == _LEAF and is_writable(parent):
            return parent if _enable_controllers(parent) else None
    given = has_delegated(folder) if _holds_only_us(folder) else None
    # A new scope would take the sandboxes out from under the limits of a unit that was given to us.
    if not given and (scope := start_scope(pid)):
        folder = scope
    elif given is False:
        # systemd would turn the controllers off again at its next reload.
        return None
    return folder if _take_over(folder) else None


def is_writable(folder: str) -> bool:
    return all(os.access(each, os.W_OK) for each in (folder, f"{folder}/cgroup.procs"))


def _controllers_are_on_v2(folder: str) -> bool:
    while fs.has(os.path.dirname(folder), "cgroup.controllers"):
        folder = os.path.dirname(folder)
    with suppress(OSError):
        return bool(_available(folder))
    return False


def _available(folder: str) -> frozenset[str]:
    return CONTROLLERS.intersection(fs.read(folder, "cgroup.controllers").split())


def _take_over(folder: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_VACATE
    with suppress(OSError):
        if not (is_writable(folder) and _available(folder)):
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


def _holds_only_us(folder: str) -> bool:
    try:
        return all(map(_is_ours, fs.members(folder)))
    except OSError:
        return False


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
