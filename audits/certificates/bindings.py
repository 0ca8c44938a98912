"""Everything that an audit's verdict depends on, read as it is now."""

import glob
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from tightbox.audits.certificates.digests import digest_of_tree, read_tree
from tightbox.audits.certificates.settings import Settings, settings_of
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import SETUPS, Baseline
from tightbox.sandboxes.baseline.workspace import DIGEST
from tightbox.sandboxes.cache import find
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.private_paths import exposures, hidden_from_agent
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.version import __version__

FIXTURE = "fixture"
SETUP_RESULT = "result of setup"
ROOTFS = "rootfs"
IMAGE = "image"

# The host's system is too large to read at every start, so its records of packages stand for it.
_PACKAGE_RECORDS = (
    "/usr/lib/os-release",
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
    "/lib/apk/db/installed",
)
_PACKAGE_NAMES = (
    "/var/lib/pacman/local/*",
    "/usr/local/*bin/*",
    "/usr/local/lib/node_modules/*",
    "/usr/local/lib/*/*-packages/*-info",
)

type Trees = dict[str, dict[str, str]]


@dataclass(frozen=True, slots=True)
class Bindings:
    task: Settings
    ceiling: Settings | None
    host: dict[str, str]
    files: Trees = field(repr=False)
    """What stays on the host: read-only mounts, tools, the grader, a borrowed system."""
    baseline: Trees = field(repr=False)
    """What is copied or built. A result of `setup` that is not built is missing."""


def read_settings(task: Task, salt: str) -> tuple[Settings, Settings | None]:
    return settings_of(task, salt), settings_of(task.ceiling, salt) if task.ceiling else None


def read_bindings(task: Task, salt: str, supervisor: Supervisor | None = None) -> Bindings:
    if found := exposures(task, hidden_from_agent(task, None)):
        raise SandboxError(found[0])
    with _built_baseline(task) as baseline:
        files, copied = _host_files(task, baseline), baseline_trees(baseline)
    host = (
        _engine(task)
        if task.sandbox.capabilities.uses_engine
        else _machine(_mechanisms(supervisor))
    )
    return Bindings(*read_settings(task, salt), host, files, copied)


def baseline_trees(baseline: Baseline) -> Trees:
    """Read from the cache's copies, which are what a trial stands on."""
    trees = {}
    for name, entry in ((FIXTURE, "fixture"), (SETUP_RESULT, "setup")):
        if folder := baseline.files_of(entry):
            trees[name] = read_tree(Path(folder))
    if baseline.image:
        trees[IMAGE] = {".": baseline.image.id}
    elif baseline.own_system:
        trees[ROOTFS] = {".": (baseline.entries["system"].path / DIGEST).read_text()}
    return trees


@contextmanager
def _built_baseline(task: Task) -> Iterator[Baseline]:
    """As much of it as is had without running `setup`."""
    try:
        baseline = gather_baseline(task)
    except OSError as error:
        raise SandboxError(f"The sandbox's files could not be prepared: {error}") from error
    try:
        if task.setup and (entry := find(SETUPS, baseline.setup_key)):
            baseline = baseline.with_entry("setup", entry)
        yield baseline
    finally:
        baseline.release()


def _host_files(task: Task, baseline: Baseline) -> Trees:
    mounts = (each for each in task.sandbox.mounts if not each.writable)
    trees = {f"mount at {each.target}": read_tree(each.source) for each in mounts}
    if task.grader and task.grader.source:
        trees["grader's source"] = read_tree(task.grader.source)
    if shown := baseline.host_tools.shown:
        # Python writes its caches whenever the host uses the tool.
        digests = {str(path): digest_of_tree(read_tree(path, ["__pycache__"])) for path in shown}
        trees["installation of the tools"] = digests | dict(baseline.host_tools.links)
    if not baseline.own_system:
        trees["host's system"] = _installed_packages()
    return trees


def _installed_packages() -> dict[str, str]:
    found = {path: "" for pattern in _PACKAGE_NAMES for path in glob.glob(pattern)}
    for path in filter(os.path.isfile, _PACKAGE_RECORDS):
        found[path] = digest_of_tree(read_tree(Path(path).resolve()))
    return found


def _engine(task: Task) -> dict[str, str]:
    # The Docker SDK is heavy.
    from tightbox.sandboxes.docker.client import connect

    engine = connect()
    return _machine(engine.mechanisms) | {
        "Docker version": engine.version,
        "tier": task.sandbox.tier,
        # It is every container's PID 1.
        "Python version": platform.python_version(),
    }


def _machine(mechanisms: Mapping[str, str]) -> dict[str, str]:
    return {
        "tightbox version": __version__,
        "mitmproxy version": metadata.version("mitmproxy"),
        "kernel": platform.release(),
        "architecture": platform.machine(),
        # Root's sandboxes run as another user of the host, and anyone else's as the caller.
        "caller": "root" if os.geteuid() == 0 else "an ordinary user",
        **{
            f"mechanism for {name}": mechanisms.get(name, "no cgroup")
            for name in ("cpus", "memory", "processes", "pause")
        },
    }


def _mechanisms(supervisor: Supervisor | None) -> Mapping[str, str]:
    if supervisor:
        return supervisor.cgroups().mechanisms
    with Supervisor() as own:
        return own.cgroups().mechanisms
