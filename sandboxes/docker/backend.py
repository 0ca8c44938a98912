"""The Docker backend runs a sandbox as a container, which the engine limits, pauses and reads."""

from __future__ import annotations

import asyncio
import os
import platform
import shutil
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import GVISOR, Task, parts_of
from tightbox.sandboxes.aio import in_task, in_thread
from tightbox.sandboxes.backend import Backend, Build, Clock
from tightbox.sandboxes.baseline.copies import BASE
from tightbox.sandboxes.baseline.etc import plain_files
from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.cgroups.view import CGROUP_FOLDER, files_for
from tightbox.sandboxes.docker import diff, file_times, runtime_bundle
from tightbox.sandboxes.docker.client import WATCHED, DockerClient, connect, failing_as
from tightbox.sandboxes.docker.diff import FETCHED, ContainerLayerContext, Fetch, UnpackWorkspace
from tightbox.sandboxes.docker.grader_mounts import graded_layer, with_graders_mounts
from tightbox.sandboxes.docker.guest_init import ENGINE_FILES, GuestConfig
from tightbox.sandboxes.docker.holder_client import DiskReports
from tightbox.sandboxes.docker.images import REPOSITORY, SETUP_IMAGE
from tightbox.sandboxes.docker.launch import (
    SECONDS_TO_START,
    Launched,
    MuxClient,
    contents_of,
    launch,
)
from tightbox.sandboxes.docker.spec import Plan, Volumes, check_sources, check_targets
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.gateway import attach_gateway
from tightbox.sandboxes.init.command import Command
from tightbox.sandboxes.init_client import InitClient, Process
from tightbox.sandboxes.layers.export import Export
from tightbox.sandboxes.layers.helper import OBJECTS, FileJob
from tightbox.sandboxes.layers.layer import FILE, LISTING, Item, Layer, read_listing
from tightbox.sandboxes.layers.overlay import Area
from tightbox.sandboxes.messages import ContainerReady, InitRequest, SandboxEvent
from tightbox.sandboxes.native.grader_links import GraderSpec
from tightbox.sandboxes.native.seccomp import filter_programs, reserving_at_most
from tightbox.sandboxes.spec import Bind, ResolvedLimits, SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.system.ipc import ChannelClosed, close_all
from tightbox.system.paths import is_within

_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
_SECONDS_TO_LIST = 120


class ContainerSandbox(InitClient):
    """The supervisor's handle on one container."""

    _channel: MuxClient

    def __init__(
        self,
        engine: DockerClient,
        plan: Plan,
        launched: Launched,
        channel: MuxClient,
        ready: ContainerReady,
        on_event: Callable[[SandboxEvent], None],
    ) -> None:
        super().__init__(channel, self._take_event)
        self._pass_on, self._reports_times = on_event, plan.guest.reports_times
        self._max_files = plan.guest.spec.limits.files
        self.times = self._listed = file_times.Report(self._max_files)
        self._engine, self._launched = engine, launched
        self.id, self.runtime = launched.container, plan.runtime
        self.scaffold: Layer = {path: Item(*fields) for path, fields in ready["scaffold"].items()}
        self.mounts = tuple(ready["mounts"])
        self.cut_links = ready["cut"]
        self._is_frozen = False
        self._thawing: asyncio.Task[None] | None = None
        self._is_released = False
        self._is_full = self._has_reported_disk = False
        self._disk: DiskReports | None = None
        if "disk" in plan.guest.spec.limits.mechanisms:
            self._disk = DiskReports(launched.holder, self._limit_file_size, self._lose_watcher)
            channel.before_exit = self._check_disk

    @classmethod
    async def started(
        cls,
        engine: DockerClient,
        plan: Plan,
        contents: Iterable[bytes],
        on_network: Callable[[list[int]], None],
        on_event: Callable[[SandboxEvent], None],
    ) -> ContainerSandbox:
        """`on_network` is lent the gateway's sockets."""
        launched = await _launched(engine, plan, contents)
        channel = MuxClient(launched.attached, plan.guest)
        try:
            try:
                on_network(launched.listeners)
            finally:
                close_all(launched.listeners)
            ready = await _ready(channel)
            await in_thread(lambda: _finish_starting(engine, launched.container, plan, ready))
            if "disk" in plan.guest.spec.limits.mechanisms:
                with failing_as("The limit on disk could not be set"):
                    await in_thread(lambda: launched.holder.watch_disk(launched.container, plan))
        except BaseException:
            channel.close()
            await in_thread(launched.remains.close)
            raise
        return cls(engine, plan, launched, channel, ready, on_event)

    async def request(self, request: InitRequest) -> None:
        """A frozen PID 1 acts when it is thawed, so only its clearing is waited for."""
        if request["type"] == "check_limits":
            await self._check_disk(0)
            self._has_reported_disk = False
        if not self._is_frozen or request["type"] == "clear":
            await super().request(request)
        # The clock is set again after the thaw, or it would count the pause.
        elif request["type"] != "clock":
            with suppress(ChannelClosed):
                await self._channel.put(request)

    async def start(self, command: Command) -> Process:
        self._has_reported_disk = False
        return await super().start(command)

    async def freeze(self) -> None:
        await self.thawed()
        await super().request({"type": "clock", "seconds": None})
        if self.is_gone:
            return
        self._is_frozen = True
        try:
            await self._ask_engine(self._engine.api.pause, "The container could not be paused")
        except SandboxError:
            self._is_frozen = False
            if not self.is_gone:
                raise

    def begin_thawing(self) -> None:
        if self._is_frozen:
            self._is_frozen = False
            self._thawing = asyncio.create_task(self._thaw())

    async def thawed(self) -> None:
        if self._thawing:
            await asyncio.shield(self._thawing)

    async def release(self) -> None:
        await self.discard()
        if not self._is_released:
            self._is_released = True
            self._channel.close()
            if self._disk:
                await self._disk.close()
            await in_thread(self._launched.remains.close)

    async def exact_times(self) -> Mapping[str, int]:
        """Of the changed files that are graded. A frozen PID 1 cannot tell them."""
        if self._is_frozen or self.is_gone:
            return {}
        await self.thawed()
        self._listed = listed = file_times.Report(self._max_files)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.request({"type": "list_times"}), _SECONDS_TO_LIST)
        finally:
            self._listed = self.times
        return listed.times

    async def _check_disk(self, code: int) -> None:
        """A limit is reported before the exit that it caused."""
        if self._disk:
            await self._disk.check()
        if code and self._is_full:
            self._report_disk()

    def _limit_file_size(self, size: int | None) -> None:
        self._is_full = size is not None
        self.send({"type": "limit_file_size", "size": size})
        if self._is_full:
            self._report_disk()

    def _report_disk(self) -> None:
        # Once for each command that is started, so a workload cannot fill the log.
        if not self._has_reported_disk:
            self._has_reported_disk = True
            self._on_event({"type": "limit", "limit": "disk"})

    def _lose_watcher(self) -> None:
        if not self.is_gone:
            self._on_event({"type": "lost"})
            self.begin_discarding()

    def _take_event(self, event: SandboxEvent) -> None:
        if event["type"] == "times":
            self._listed.add(event["times"])
        else:
            self._pass_on(event)

    async def _after_clearing(self) -> None:
        if self._reports_times:
            await self.thawed()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.request({"type": "report_times"}), _SECONDS_TO_LIST)

    async def _thaw(self) -> None:
        try:
            await self._ask_engine(self._engine.api.unpause, "The container could not be resumed")
        except SandboxError:
            self._channel.hang_up()

    async def _end(self) -> None:
        await self.thawed()
        self._channel.hang_up()
        # This returns once the last process has gone, and fails if that was earlier.
        with suppress(SandboxError):
            await self._ask_engine(self._engine.api.kill, "The container could not be killed")
        with suppress(SandboxError):
            await self._ask_engine(self._engine.api.wait, "The container did not end")
        await self._listening

    async def _ask_engine(self, request: Callable[[str], object], failure: str) -> None:
        with failing_as(failure):
            await in_thread(lambda: request(self.id))


async def _launched(engine: DockerClient, plan: Plan, contents: Iterable[bytes]) -> Launched:
    """If cancelled, it removes what it made first, so that no container outlasts its trial."""

    def abandon(launched: Launched) -> None:
        # This may be called on the event loop.
        threading.Thread(target=launched.abandon, daemon=True).start()

    work = asyncio.create_task(in_thread(lambda: launch(engine, plan, contents), undo=abandon))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        with suppress(SandboxError):
            await in_thread((await work).abandon)
        raise


async def _ready(channel: MuxClient) -> ContainerReady:
    try:
        async with asyncio.timeout(SECONDS_TO_START):
            return await channel.ready()
    except (ChannelClosed, TimeoutError):
        words = channel.errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise SandboxError(
            f"The container could not be made ready: {words or 'its first process ended or hung'}"
        ) from None


def _finish_starting(
    engine: DockerClient, container: str, plan: Plan, ready: ContainerReady
) -> None:
    """Set the remaining limits or, under gVisor, check the runtime."""
    api = engine.api
    if plan.runtime != GVISOR:
        with failing_as("The container's limits could not be set"):
            # The client's own method cannot set the limit on processes.
            update = api._url("/containers/{0}/update", container)
            api._result(api._post_json(update, data=plan.later_limits()))
        return
    if ready["kernel"] == platform.release():
        raise SandboxError("The engine's runtime runsc is not gVisor: it shows the host's kernel.")
    if isinstance(plan.guest.spec, GraderSpec):
        # None of its files are kept, and it may have been given none of the trial's own.
        return
    with failing_as("The container's files could not be examined"):
        seen = {change["Path"] for change in api.diff(container) or ()}
    if not seen & {path for path, fields in ready["scaffold"].items() if fields[0] == FILE}:
        raise SandboxError(
            "gVisor hides the container's files from the engine, so none could be kept. Add "
            '"--overlay2=none" to the "runtimeArgs" of runsc in /etc/docker/daemon.json.'
        )


class DockerBackend(Backend):
    sandbox: ContainerSandbox
    layers: ContainerLayerContext
    engine: DockerClient
    # The engine freezes PID 1 too.
    reads_while_paused = False

    _final: Path | None = None
    """What was fetched once the processes had ended."""

    def __init__(self, supervisor: Supervisor, clock: Clock, task: Task) -> None:
        super().__init__(supervisor, clock, task)
        self._held = ExitStack()
        self._exact_times: Mapping[str, int] = {}
        self._own_volumes = self._held.enter_context(ExitStack())

    async def resolve_limits(self) -> ResolvedLimits:
        self.engine = engine = await in_thread(connect)
        config, path = self._task.sandbox, self._task.path
        engine.require_runtime(str(config.runtime))
        if config.limits.disk is not None and "disk" not in engine.mechanisms:
            raise SandboxError(
                f"{path}:{config.limits.line}: the limit on disk cannot be enforced on the "
                f"engine's storage driver, {engine.info.get('Driver')}. Use overlay2."
            )
        if config.storage == "memory":
            raise SandboxError(
                f"{path}: a container's files are on the engine's disk. Remove storage: memory, or "
                "use the native backend."
            )
        for mount in config.mounts:
            if is_within(mount.target, runtime_bundle.INSIDE, *ENGINE_FILES):
                raise SandboxError(
                    f"{path}:{mount.line}: in a container {mount.target} is tightbox's own. "
                    "Choose another place."
                )
        mechanisms, remedy = engine.mechanisms, "See the warnings of: docker info"
        if config.runtime == GVISOR:
            mechanisms.pop("processes", None)
            remedy = "gVisor's processes are not the host's, which alone the engine can count."
        self.pause_mechanism = mechanisms["pause"]
        limits = ResolvedLimits.of(config.limits, mechanisms, remedy, path)
        own = dict.fromkeys(("output", "artifacts"), "tightbox")
        return replace(limits.on_disk(WATCHED), mechanisms=own | mechanisms)

    @asynccontextmanager
    async def held_still(self) -> AsyncIterator[None]:
        self._exact_times = {} if self.is_closed else await self.sandbox.exact_times()
        try:
            async with super().held_still():
                yield
        finally:
            self._exact_times = {}

    async def run_file_job[T](self, job: FileJob[T], **more: int) -> T:
        with ExitStack() as held:
            fetched = await self._fetched(held)
            folders = {FETCHED: fetched}
            if isinstance(job, Export):
                root = self._scratch(held) / "root"
                unpack = UnpackWorkspace(job.identity, job.workspace, fetched, root)
                await self._supervisor.run_file_job(unpack)
                folders |= {"root": root}
            handles = {name: _open_folder(folder, held) for name, folder in folders.items()}
            return await self._supervisor.run_file_job(job, **handles, **more)

    async def _fetched(self, held: ExitStack) -> Path:
        """A folder with the container's changes, which lasts as long as `held`."""
        if self._final:
            return self._final
        if is_final := self.sandbox.is_gone:
            await self.sandbox.discard()
        folder = self._scratch(self._held if is_final else held)
        fetch = Fetch(self.engine, self.sandbox.id, self.layers, folder)
        await in_thread(partial(fetch.run, self._exact_times))
        self._final = folder if is_final else None
        return folder

    async def lend_files(self) -> Mapping[str, int]:
        fetched = await self._fetched(self._held)
        await in_thread(lambda: self.sandbox.times.write(fetched))
        return {FETCHED: _open_folder(fetched, self._held)}

    def cut_links(self) -> Any:
        return self.sandbox.cut_links

    async def keep_system(self, entry: Path) -> None:
        shutil.copyfile(await self._fetched(self._held) / LISTING, entry / LISTING)
        with failing_as("the engine could not commit the container"):
            made = await in_thread(
                lambda: self.engine.commit(self.sandbox.id, REPOSITORY, f"setup-{entry.stem}")
            )
        (entry / SETUP_IMAGE).write_text(made)

    async def pause(self) -> None:
        # Left half done, the container would be frozen with its clock running.
        await in_task(super().pause(), undo=lambda _: None)

    async def release(self) -> None:
        await super().release()
        await in_thread(self._held.close)

    async def _make(self, build: Build) -> None:
        spec, baseline = build.spec, build.baseline
        assert baseline.image
        await in_thread(lambda: check_sources(self._task))
        config = self._task.sandbox
        scratch = (*dict(config.tmpfs), *(each.target for each in config.volumes))
        places = (*(bind.target for bind in spec.binds), *baseline.image.volumes, *scratch)
        system, setup = baseline.entries["system"], baseline.entries.get("setup")
        layers = (system.path, setup.path) if setup else (system.path,)
        await in_thread(lambda: check_targets(places, layers))
        self._final = None
        image = (setup.path / SETUP_IMAGE).read_text() if setup else baseline.image.with_workspace
        targets = (bind.target for bind in (*spec.binds, *spec.tools))
        mounts = (runtime_bundle.INSIDE, *ENGINE_FILES, *_KERNEL_FOLDERS, *targets, *scratch)
        is_writable = any(bind.writable for bind in spec.binds)
        filters = filter_programs(sole_user=False, host_writable=is_writable)
        if "disk" in spec.limits.mechanisms:
            is_default = self._task.sandbox.limits.disk is None
            filters = (*filters, reserving_at_most(spec.limits.disk, landlock=is_default))
        gateway = partial(
            attach_gateway, spec.direct_endpoints, spec.direct_ports, spec.synthetic_range
        )
        guest = GuestConfig(spec, mounts, filters, reports_times=self._task.grader is not None)
        plan = Plan(guest, image, str(config.runtime), gateway)
        self._shared = await self._new_volumes()
        plan = replace(plan, volumes=self._shared.mounts(config.volumes), tmpfs=dict(config.tmpfs))
        plan = replace(plan, own_binds=self._stated_limits(spec.limits))
        context = ContainerLayerContext(
            _areas(spec),
            {},
            spec.lowers,
            0,
            spec.limits.apparent_disk,
            frozenset(file.path for file in plain_files(spec.identity, baseline.own_system)),
            identity=spec.identity,
            workspace=spec.workspace,
            artifacts=spec.artifacts,
            image=image,
            mounts=mounts,
            volumes=baseline.image.volumes,
            max_files=spec.limits.files,
        )
        contents: Iterator[bytes] = iter(())
        if isinstance(spec, GraderSpec):
            fetched, copies = diff.folder_of(build.lent[FETCHED]), self._scratch(self._held)
            graded = await in_thread(partial(graded_layer, spec, context, fetched))
            guest = replace(guest, layer=graded, times=file_times.read(fetched))
            plan = await in_thread(partial(with_graders_mounts, replace(plan, guest=guest), copies))
            contents = contents_of(graded, lambda path: fetched / OBJECTS / graded[path].content)
        elif files := spec.snapshot_layer:
            layer = read_listing(Path(files).with_name(LISTING))
            plan = replace(plan, guest=replace(plan.guest, layer=layer))
            contents = contents_of(layer, lambda path: Path(files + path))
        if spec.mounted_stores and not isinstance(spec, GraderSpec):
            plan = replace(plan, own_binds=(*plan.own_binds, *self._covers(spec)))
        self.sandbox = await ContainerSandbox.started(
            self.engine, self._adjusted(plan), contents, build.on_network, build.on_event
        )
        self.layers = replace(context, scaffold=self.sandbox.scaffold, mounts=self.sandbox.mounts)

    def _stated_limits(self, limits: ResolvedLimits) -> list[Bind]:
        """Files to cover the container's own, whose figures include PID 1's share."""
        info = self.engine.info
        if self._task.sandbox.runtime == GVISOR:
            return []
        version = int(info.get("CgroupVersion", 1))
        names = ["pids.max"] * ("processes" in limits.mechanisms)
        if "memory" in limits.mechanisms:
            names.append("memory.max" if version == 2 else "memory.limit_in_bytes")
            names += ["memory.memsw.limit_in_bytes"] * (version == 1 and info["SwapLimit"])
        texts, folder, binds = files_for(limits, version), self._scratch(self._held), []
        for name in names:
            (file := folder / name).write_text(texts[name])
            file.chmod(0o644)
            place = name if version == 2 else f"{name.partition('.')[0]}/{name}"
            binds.append(Bind(str(file), f"{CGROUP_FOLDER}/{place}"))
        return binds

    def _covers(self, spec: SandboxSpec) -> list[Bind]:
        """The trial's trust stores, to be mounted over those that programs in a mount bring."""
        folder, wanted = self._scratch(self._held), {store for _, store in spec.mounted_stores}
        for file in (each for each in spec.files if each.path in wanted):
            (copy := folder / Path(file.path).name).write_bytes(os.fsencode(file.content))
            copy.chmod(0o644)
        return [Bind(str(folder / Path(store).name), path) for path, store in spec.mounted_stores]

    async def _new_volumes(self) -> Volumes:
        parts = parts_of(self._task).values()
        if not (names := [each.name for part in parts for each in part.sandbox.volumes]):
            return Volumes(self.engine, ())
        await in_thread(self._own_volumes.close)
        volumes = await in_thread(lambda: Volumes(self.engine, names), undo=Volumes.remove)
        self._own_volumes.callback(volumes.remove)
        return volumes

    def _adjusted(self, plan: Plan) -> Plan:
        """Where the audit substitutes a part."""
        return plan

    async def _freeze(self) -> None:
        await self.sandbox.freeze()

    async def _wake(self) -> None:
        self._thaw()
        await self.sandbox.thawed()
        await self._run_clock()

    def _thaw(self) -> None:
        self.sandbox.begin_thawing()
        super()._thaw()

    def _scratch(self, held: ExitStack) -> Path:
        held.callback(remove_tree, folder := self.engine.owner.new_scratch())
        return folder


def _areas(spec: SandboxSpec) -> tuple[Area, ...]:
    """Where on the host the workspace's first files are."""
    own = f"system/{BASE}{spec.workspace}"
    has_own = Path(spec.system_layer, BASE, spec.workspace[1:]).is_dir()
    return Area("", "", ()), Area(spec.workspace, "", ["fixture", *[own] * has_own])


def _open_folder(folder: Path, held: ExitStack) -> int:
    held.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    return handle
