"""Finds what this host can enforce, by starting real sandboxes and looking at them."""

import asyncio
import os
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.log import Event
from tightbox.netpolicy.task import GVISOR, RUNC, SandboxConfig, Task
from tightbox.sandboxes.cgroups.root import CgroupHome
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import connect, failing_as
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.errors import CommandError, SandboxError
from tightbox.sandboxes.native.backend import missing_library
from tightbox.sandboxes.spec import SAMPLING, VOLUME, size_text, spare_room
from tightbox.sandboxes.storage.place import find_place
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial

_NAMESPACES = ("user", "net", "mnt", "pid", "ipc", "uts", "cgroup")
_COPIED = (
    "this kernel's tmpfs has no user attributes (Linux 6.6 adds them), so each trial copies "
    "/workspace, /tmp and the home folder into memory. Elsewhere, removing or renaming a folder "
    "that the trial started with fails with an I/O error"
)

_LOOK_UP = "import socket; socket.gethostbyname('doctor.invalid')"
_TIERS = {RUNC: "shares the host's kernel", GVISOR: "has gVisor's kernel"}


@dataclass(frozen=True, slots=True)
class Item:
    """One line of `tightbox doctor`."""

    name: str
    status: Literal["ok", "note", "failed"]
    detail: str


class _SelfTest(Trial):
    is_self_test = True

    def __init__(self, config: SandboxConfig, supervisor: Supervisor, folder: str) -> None:
        super().__init__(Task(Path("doctor"), "doctor", "", config), supervisor, Path(folder))


def diagnose() -> list[Item]:
    """For the native backend."""
    kernel = f"Linux {platform.release()}, which every sandbox shares with the host"
    items = [Item("kernel", "note", kernel)]
    if problem := missing_library():
        return [*items, Item("seccomp", "failed", problem)]
    limits: list[Item] = []
    try:
        with Supervisor() as supervisor, tempfile.TemporaryDirectory() as folder:
            limits = _limits(supervisor.cgroups())
            asyncio.run(
                _examine(_SelfTest(SandboxConfig(time_limit=30), supervisor, folder), items)
            )
    except (SandboxError, EvidenceError) as error:
        items.append(Item("sandbox", "failed", str(error)))
    return [*items, _storage(), *limits]


def _storage() -> Item:
    try:
        place = find_place()
        place.check_room()
    except SandboxError as error:
        return Item("storage", "note", f"memory only. {error}")
    how = "a volume holds" if place.mechanism == VOLUME else "measuring holds"
    spare = size_text(spare_room(os.statvfs(place.folder)))
    detail = f"memory, or {spare} of disk in {place.folder}, where {how} a sandbox to its limit"
    return Item("storage", "ok", detail)


def _limits(home: CgroupHome) -> list[Item]:
    found = home.mechanisms
    have = [f"{name} ({found[name]})" for name in ("cpus", "memory", "processes") if name in found]
    have += [f"memory ({SAMPLING})"] * ("memory" not in found)
    items = [Item("limits", "ok", ", ".join(["time", "disk", "output", *have]))]
    lacks = (
        [] if "memory" in found else ["memory is only sampled, which a hostile workload can evade"]
    )
    if lacking := [name for name in ("cpus", "processes") if name not in found]:
        lacks.insert(0, f"a task cannot limit {' or '.join(lacking)}")
    if lacks:
        items.append(Item("cgroups", "note", f"{', and '.join(lacks)}. {home.remedy}"))
    if "pause" not in found:
        items.append(Item("pause", "note", "by SIGSTOP, from which a hostile process can wake"))
    return items


async def _examine(trial: Trial, items: list[Item]) -> None:
    async with trial:
        links = [f"/proc/self/ns/{name}" for name in _NAMESPACES]
        inside = await _output(trial, "readlink", *links)
        shared = [os.path.basename(link) for link in links if os.readlink(link) in inside]
        own = len(inside) == len(links) and not shared
        items.append(_item("namespaces", own, ", ".join(_NAMESPACES), f"not separate: {shared}"))

        mode = await _output(trial, "grep", "^Seccomp:", "/proc/self/status")
        is_on = mode == ["Seccomp:", "2"]
        items.append(_item("seccomp", is_on, "system calls are filtered", "no filter is in force"))

        user, _ = trial.spec.identity.workload_owner
        items.append(Item("identity", "ok", f"root in a sandbox is user {user} on the host"))
        if trial.spec.identity.is_sole_user:
            remedy = "one in each sandbox. More need newuidmap, /etc/subuid and /etc/subgid"
            items.append(Item("users", "note", remedy))
        else:
            items.append(Item("users", "ok", "a sandbox can have several"))

        if any(area.is_copy for area in trial.backend.layers.areas):
            items.append(Item("files", "note", _COPIED))
        else:
            items.append(Item("files", "ok", "overlays, so a trial starts without copying"))

        has_python = await _output(trial, "python3", "-c", "print(1)") == ["1"]
        remedy = "the audit needs a python3 under /usr. Install the system's python3 package"
        items.append(_item("audit", has_python, "python3 runs inside, for the probes", remedy))
        await trial.start_parser()
        items.append(_parser_item(trial, await trial.events()))
    summary = trial.summary
    working = "gateway, packet log and sealed evidence work"
    items.append(_item("proxy", summary["complete"], working, str(summary["problem"])))


def _parser_item(trial: Trial, events: list[Event]) -> Item:
    if trial.has_failed:
        return Item("parser", "failed", trial.cause_of_ending)
    for event in events:
        if event.get("state") == "filter-only":
            return Item("parser", "note", event["detail"])
    return Item("parser", "ok", "what parses traffic is confined by namespaces and seccomp")


def _item(name: str, passed: bool, good: str, bad: str) -> Item:
    return Item(name, "ok", good) if passed else Item(name, "failed", bad)


async def _output(trial: Trial, *argv: str) -> list[str]:
    try:
        return (await trial.capture(argv)).stdout.decode(errors="replace").split()
    except CommandError:
        return []


def diagnose_engine() -> list[Item]:
    """For the Docker backend, on each runtime."""
    try:
        engine = connect()
        with failing_as("No image could be made"):
            image = empty_image(engine)
    except SandboxError as error:
        return [Item("engine", "failed", str(error))]
    limits = ", ".join(["time", "output", *engine.mechanisms])
    items = [Item("engine", "ok", f"Docker {engine.version}"), Item("limits", "ok", limits)]
    items.append(Item("disk", "note", "a container's writes have no limit but the engine's disk"))
    with Supervisor() as supervisor:
        for runtime, tier in _TIERS.items():
            if problem := asyncio.run(_problem_with(runtime, image, supervisor)):
                items.append(Item(runtime, "failed" if runtime == RUNC else "note", problem))
            else:
                items.append(Item(runtime, "ok", f"a container {tier}, and reaches its gateway"))
    return items


async def _problem_with(runtime: str, image: str, supervisor: Supervisor) -> str | None:
    config = SandboxConfig("docker", time_limit=60, image=image, runtime=runtime)
    try:
        with tempfile.TemporaryDirectory() as folder:
            async with _SelfTest(config, supervisor, folder) as trial:
                await trial.capture((*runtime_bundle.PYTHON, "-I", "-S", "-c", _LOOK_UP))
                was_seen = any(event["type"] == "dns" for event in await trial.events())
    except (SandboxError, EvidenceError) as error:
        return str(error)
    return trial.summary["problem"] or (None if was_seen else "its gateway saw no look-up")
