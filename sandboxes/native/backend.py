"""Runs a trial in a native sandbox, which the fork server makes in a cgroup of its own."""

import asyncio
import ctypes
import json
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from tightbox.sandboxes.aio import in_thread, start_thread
from tightbox.sandboxes.backend import SIGNALS, Backend, Build
from tightbox.sandboxes.baseline.etc import plain_files
from tightbox.sandboxes.cgroups.cgroup import Cgroup
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init_client import InitClient
from tightbox.sandboxes.layers.diff import LayerContext
from tightbox.sandboxes.layers.helper import FileJob, id_offset
from tightbox.sandboxes.layers.layer import Item, Layer
from tightbox.sandboxes.layers.overlay import Area, open_file
from tightbox.sandboxes.messages import ChildChannel, InitEvent, InitRequest, SandboxEvent
from tightbox.sandboxes.native.grader_links import AGENTS_ROOT, AGENTS_STAGE, REPORT, GraderSpec
from tightbox.sandboxes.native.room import Room, Shape, shape_for
from tightbox.sandboxes.spec import MEASURING, SAMPLING, ResolvedLimits, SandboxSpec
from tightbox.sandboxes.storage.place import Place, place_for
from tightbox.sandboxes.userns import LARGE_ID, Identity
from tightbox.system.ipc import Channel, ChannelClosed, close_all, readable, unpack_json
from tightbox.system.syscalls import LIBSECCOMP, pidfd_send_signal

_REMEDIES = {
    "network": "The kernel needs veth, nf_tables, nft_redir, nft_ct, nft_log, nft_reject_ipv4 and "
    "nfnetlink_log. Load them with modprobe.",
    "mounts": "Check that you may read the folder. tightbox needs Linux 5.12 or newer.",
    "file system": "Check the task's mount targets and credential files. tightbox needs Linux 5.12 "
    "or newer with overlayfs and, in a container, an unmasked /proc.",
    "seccomp": "The kernel needs CONFIG_SECCOMP_FILTER, and the host libseccomp 2.5.2 or newer.",
}
# By the sysctl, and the value of it, that forbids them.
_USER_NAMESPACE_REMEDIES = {
    ("user/max_user_namespaces", "0"): "User namespaces are off. "
    "Run: sudo sysctl user.max_user_namespaces=15000",
    ("kernel/unprivileged_userns_clone", "0"): "User namespaces are off for ordinary users. "
    "Run: sudo sysctl kernel.unprivileged_userns_clone=1",
    ("kernel/apparmor_restrict_unprivileged_userns", "1"): "AppArmor restricts user namespaces on "
    "this host. Allow them for tightbox's own launcher, once: "
    "tightbox doctor --apparmor-setup | sudo sh",
}


class NativeSandbox(InitClient):
    """The supervisor's handle on a native sandbox, whose files outlive its processes."""

    _channel: Channel[InitRequest, InitEvent]

    def __init__(
        self,
        channel: Channel[InitRequest, InitEvent],
        fds: list[int],
        on_event: Callable[[SandboxEvent], None],
    ) -> None:
        super().__init__(channel, on_event)
        self._init, self.root, stage, workspace, self._namespace, *lent, document = fds
        self.handles = {"root": self.root, "stage": stage}
        """All beneath these is hostile."""
        self._views = workspace, *lent
        self._kept = [*self.handles.values(), self._namespace, *self._views]
        described = unpack_json(document)
        self.areas = tuple(Area(*fields) for fields in described["areas"])
        self.scaffold = {path: Item(*fields) for path, fields in described["scaffold"].items()}
        self._is_released = False

    @classmethod
    async def when_ready(
        cls,
        channel: ChildChannel,
        on_network: Callable[[list[int]], None],
        on_event: Callable[[SandboxEvent], None],
    ) -> Self:
        """Follow a sandbox's building. `on_network` is lent the gateway's sockets."""
        try:
            listeners = await _expect(channel, "network")
            try:
                on_network(listeners)
            finally:
                close_all(listeners)
            fds = await _expect(channel, "ready")
        except BaseException:
            channel.close()
            raise
        # PID 1 has taken over the builder's channel.
        return cls(cast("Channel[InitRequest, InitEvent]", channel), fds, on_event)

    def for_grader(self, workspace: str) -> dict[str, int]:
        """A detached, read-only mount."""
        view, *stage = self._views
        if stage:
            return {AGENTS_STAGE: stage[0]}
        is_a_mount = any(each.target == workspace for each in self.areas)
        return {"workspace" if is_a_mount else AGENTS_ROOT: view}

    async def release(self) -> None:
        await self.discard()
        if not self._is_released:
            self._is_released = True
            # Whoever closes the last descriptor waits while the kernel frees the files.
            await in_thread(lambda: close_all(self._kept))

    async def _end(self) -> None:
        with suppress(ProcessLookupError):
            pidfd_send_signal(self._init, signal.SIGKILL)
        await readable(self._init)
        await self._listening
        self._channel.close()
        os.close(self._init)


async def _expect(channel: ChildChannel, expected: str) -> list[int]:
    try:
        message, fds = await channel.get()
    except ChannelClosed:
        problem = missing_library() or "The fork server ended before the sandbox was ready."
        raise SandboxError(problem) from None
    if message["type"] == "failed":
        raise SandboxError(explain_failed_step(message["step"], message["problem"]))
    if message["type"] != expected:
        close_all(fds)
        raise SandboxError("The process that was making the sandbox's network died.")
    return fds


class NativeBackend(Backend):
    sandbox: NativeSandbox
    _limits: ResolvedLimits
    _cgroup: Cgroup | None = None
    _builder: ChildChannel | None = None
    _place: Place | None = None
    _room: Room | None = None
    _early: tuple[Shape, Future[Room]] | None = None
    """A room that is being made while the baseline is gathered."""

    async def resolve_limits(self) -> ResolvedLimits:
        home, task = await in_thread(self._supervisor.cgroups), self._task
        mechanisms = {"memory": SAMPLING} | home.mechanisms
        limits = ResolvedLimits.of(task.sandbox.limits, mechanisms, home.remedy, task.path)
        self._place = place_for(task)
        self._limits = limits.on_disk(self._place.mechanism) if self._place else limits
        return self._limits

    def prefork(self, *, is_grader: bool) -> None:
        self._builder = self._supervisor.fork()
        if self._place:
            self._start_room(self._place, shape_for(self._limits, is_grader=is_grader))

    def _start_room(self, place: Place, shape: Shape) -> None:
        self._supervisor.watch_stages(str(place.folder), is_measured=place.mechanism == MEASURING)
        self._early = shape, start_thread(partial(Room.take, place, shape))

    async def _await_room(self) -> None:
        """If the wait is cancelled, `release` still finds the room."""
        if self._early:
            self._room = await asyncio.shield(asyncio.wrap_future(self._early[1]))
            self._early = None

    async def run_file_job[T](self, job: FileJob[T], **more: int) -> T:
        return await self._supervisor.run_file_job(job, **self.sandbox.handles, **more)

    async def lend_files(self) -> Mapping[str, int]:
        return self.sandbox.for_grader(self._workspace)

    def cut_links(self) -> Any:
        with open_file(self.sandbox.root, REPORT[1:]) as file:
            return json.loads(os.pread(file, os.fstat(file).st_size, 0))

    async def release(self) -> None:
        if self._builder:
            self._builder.close()
        await super().release()
        if self._cgroup:
            await self._cgroup.remove()
        await self._give_back_room()

    async def _room_for(self, place: Place, spec: SandboxSpec) -> Room:
        shape = shape_for(spec.limits, spec.files, is_grader=isinstance(spec, GraderSpec))
        if not (self._early and self._early[0] == shape):
            await self._give_back_room()
            self._start_room(place, shape)
        place.check_room()
        await self._await_room()
        assert self._room
        self._room.give_to(spec.identity)
        return self._room

    async def _give_back_room(self) -> None:
        with suppress(SandboxError):
            await self._await_room()
        room, self._room, self._early = self._room, None, None
        if room:
            await room.give_back(self._supervisor)

    async def _make(self, build: Build) -> None:
        spec, lent, limits = build.spec, build.lent, build.spec.limits
        if self._cgroup is None:
            self._cgroup = self._supervisor.cgroups().create(
                cpus=limits.cpus, memory=limits.charged_memory, processes=limits.processes
            )
            self.pause_mechanism = limits.mechanisms.get("pause", SIGNALS)
        if self._place:
            room = await self._room_for(self._place, spec)
            spec, lent = replace(spec, stage_folder=room.folder), {**lent, **room.handles}
        self._workspace = spec.workspace
        handles = self._cgroup.open_handles()
        try:
            channel = self._supervisor.build_sandbox(spec, {**handles, **lent}, self._builder)
            self._builder = None
        finally:
            close_all(list(handles.values()))
        self.sandbox = await NativeSandbox.when_ready(channel, build.on_network, build.on_event)
        self.layers = LayerContext(
            self.sandbox.areas,
            _as_the_helper_sees(self.sandbox.scaffold, spec.identity),
            spec.lowers,
            id_offset(spec.identity),
            limits.apparent_disk,
            frozenset(file.path for file in plain_files(spec.identity)),
        )

    async def _freeze(self) -> None:
        if self._cgroup and self.pause_mechanism != SIGNALS:
            await self._cgroup.freeze()
        else:
            await self.sandbox.request({"type": "broadcast", "signal": signal.SIGSTOP})

    async def _wake(self) -> None:
        self._thaw()
        if self.pause_mechanism == SIGNALS:
            await self.sandbox.request({"type": "broadcast", "signal": signal.SIGCONT})

    def _thaw(self) -> None:
        if self._cgroup and self.is_paused:
            self._cgroup.thaw()
        super()._thaw()

    def _cpu_seconds(self) -> float | None:
        return self._cgroup.cpu_seconds() if self._cgroup else None


def _as_the_helper_sees(layer: Layer, identity: Identity) -> Layer:
    """Root's file helper counts ids from the start of the spare range."""
    if not identity.privileged or max(identity.owner) <= LARGE_ID:
        return layer
    return {
        path: item._replace(user=min(item.user, LARGE_ID), group=min(item.group, LARGE_ID))
        for path, item in layer.items()
    }


def missing_library() -> str | None:
    """The problem and its remedy, if libseccomp is not installed."""
    try:
        ctypes.CDLL(LIBSECCOMP)
    except OSError:
        return "libseccomp is not installed. Install libseccomp2 (Debian, Ubuntu) or libseccomp."
    return None


def explain_failed_step(step: str | None, problem: str, sysctl: Path = Path("/proc/sys")) -> str:
    """Why a host refused a step of building a sandbox, and what to do about it."""
    if step is None:
        return problem
    remedy = _user_namespace_remedy(sysctl) if step == "user namespace" else _REMEDIES.get(step, "")
    return f"The sandbox's {step} could not be set up ({problem}). {remedy}".rstrip()


def _user_namespace_remedy(sysctl: Path) -> str:
    for (name, value), remedy in _USER_NAMESPACE_REMEDIES.items():
        with suppress(OSError):
            if (sysctl / name).read_text().strip() == value:
                return remedy
    return (
        "Something forbids user namespaces here. In a container, that is usually its seccomp "
        "or AppArmor profile: run tightbox on the host, or in a privileged container."
    )
