"""Reads everything that the result of a live check depends on, as digests.

A result is reused only under the digest that it was reached under. When in doubt, a fact belongs
here: one too many costs a repeated check, and one too few could cost a false `held`.
"""

import hashlib
import json
import os
import resource
import shutil
import site
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

from tightbox.audits.safe_task import safe_policy
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import SETUPS, Baseline
from tightbox.sandboxes.cache import find
from tightbox.sandboxes.private_paths import hidden_from_agent, own_folders
from tightbox.sandboxes.spawn import AUDITOR, child_environment, command_for
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.system.code import code_digest

_NAMESPACES = ("user", "net", "mnt", "pid", "ipc", "uts", "cgroup")
_SYSCTLS = (
    "kernel/random/boot_id",
    "kernel/apparmor_restrict_unprivileged_userns",
    "kernel/apparmor_restrict_unprivileged_unconfined",
    "kernel/unprivileged_userns_clone",
    "kernel/unprivileged_bpf_disabled",
    "kernel/io_uring_disabled",
    "kernel/kptr_restrict",
    "kernel/dmesg_restrict",
    "kernel/perf_event_paranoid",
    "kernel/yama/ptrace_scope",
    "dev/tty/legacy_tiocsti",
    "fs/protected_hardlinks",
    "fs/protected_symlinks",
    "fs/suid_dumpable",
    "net/ipv6/conf/default/disable_ipv6",
    "net/ipv6/conf/lo/disable_ipv6",
    "vm/overcommit_memory",
    "vm/unprivileged_userfaultfd",
    *(f"user/max_{each}_namespaces" for each in _NAMESPACES),
)
_READ_WHOLE = (
    *(f"/proc/sys/{name}" for name in _SYSCTLS),
    *(f"/proc/self/{name}" for name in ("cgroup", "uid_map", "gid_map", "attr/current")),
    "/sys/fs/cgroup/cgroup.controllers",
    "/sys/fs/selinux/enforce",
    "/etc/subuid",
    "/etc/subgid",
)
# The host's system is too large to read, so its records of packages stand for it.
_SYSTEM = (
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
    "/lib/apk/db/installed",
    "/var/lib/pacman/local",
    "/etc/ld.so.cache",
    "/etc/ld.so.preload",
    "/etc/apparmor.d/tightbox",
    "/usr/bin",
    "/usr/bin/python3",
    "/usr/bin/newuidmap",
    "/usr/bin/newgidmap",
    "/usr/local/bin",
    "/run/systemd/system",
)
_IMPORTED = (".py", ".pyc", ".so", ".pth", ".egg", ".zip", "-info")
_CALLERS_STATUS = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp")
_ENGINE_FACTS = (
    *("ID", "ServerVersion", "KernelVersion", "Driver", "CgroupDriver", "CgroupVersion"),
    *("Runtimes", "SecurityOptions", "ContainerdCommit", "RuncCommit", "InitCommit"),
)


def platform_digest(reference: Task) -> str:
    """Of a reference task on this host."""
    engine = _engine() if reference.sandbox.capabilities.uses_engine else None
    (baseline := gather_baseline(reference)).release()
    return _digest(_host(), _code(), engine, _settings(reference), _layers(reference, baseline))


def task_digest(task: Task, baseline: Baseline, platform: str) -> str:
    """Of a task's own sandbox on that platform."""
    hidden = list(hidden_from_agent(task, None).values())
    mounted = [_version(mount.source) for mount in task.sandbox.mounts]
    # It does not start under a ceiling that bounds a limit which this host cannot enforce.
    ceilings = task.ceiling.layers if task.ceiling else ()
    bounded = {each.name for ceiling in ceilings for each in ceiling.maxima}
    own = _settings(task), _layers(task, baseline), hidden, mounted, sorted(bounded)
    return _digest(platform, *own)


def controls_digest(task: Task, sandbox: str) -> str:
    """Of what analysers plant their faults in. `sandbox` is the task's `task_digest`."""
    return _digest(sandbox, task.path, task.name, task.digest, task.ceiling)


def _settings(task: Task) -> Task:
    """Without what only names it, or judges it."""
    policy = safe_policy(task.policy)
    return replace(task, path=Path(), name="", digest="", ceiling=None, policy=policy)


def _layers(task: Task, baseline: Baseline) -> object:
    built = None
    if task.setup and (entry := find(SETUPS, baseline.setup_key)):
        built = entry.path
        entry.release()
    return baseline.digest, [each.path for each in baseline.entries.values()], built


def _host() -> object:
    status = _read("/proc/self/status").splitlines()
    mounts = (line.split() for line in _read("/proc/self/mounts").splitlines())
    return (
        tuple(os.uname()),
        list(map(_read, _READ_WHOLE)),
        list(map(_version, _SYSTEM)),
        [line for line in status if line.startswith(_CALLERS_STATUS)],
        [each for each in mounts if each[2].startswith("cgroup") or each[1].startswith("/proc")],
        [resource.getrlimit(each) for each in (resource.RLIMIT_NPROC, resource.RLIMIT_AS)],
        # Where systemd is asked for a cgroup.
        [os.environ.get(name) for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")],
        own_folders(),
        Path.home(),
    )


def _code() -> object:
    """What a lab would run: the interpreter, tightbox, and whatever else it could import."""
    variables = child_environment()
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    folders += filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    libraries = []
    for folder in folders:
        with suppress(OSError):
            # Not its other files: PYTHONPATH often names the folder where reports are written.
            for name in sorted(os.listdir(folder)):
                path = f"{folder}/{name}" + "/__init__.py" * (not name.endswith(_IMPORTED))
                libraries += [(path, version)] if (version := _version(path)) else []
    interpreter = sys.version, _version(sys.executable), command_for(AUDITOR)
    return code_digest(), interpreter, variables, libraries


def _engine() -> object:
    # The Docker SDK is heavy.
    from tightbox.sandboxes.docker.client import connect

    engine = connect()
    programs = (each.get("path") or name for name, each in engine.info["Runtimes"].items())
    return (
        [engine.info.get(name) for name in _ENGINE_FACTS],
        engine.mechanisms,
        [_version(shutil.which(each) or each) for each in sorted(programs)],
        # An engine that is started again, with whatever flags, makes its socket anew.
        _version(engine.address.removeprefix("unix://")),
        _version("/etc/docker/daemon.json"),
    )


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _version(path: str | Path) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Its mode, inode, device, owners and size.
    return status[:3], status[4:7], status.st_mtime_ns


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=_plain).encode()).hexdigest()


def _plain(value: object) -> object:
    if is_dataclass(value):
        return type(value).__name__, [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, Policy):
        return {name: each for name, each in vars(value).items() if not name.startswith("_")}
    if isinstance(value, Mapping):
        return list(value.items())
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
