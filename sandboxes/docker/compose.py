"""The backend of a Compose file runs a container for each service.

The primary service is the trial's sandbox. Each secondary is a container like it, which joins its
network namespace and so has no route but the same gateway. Whatever pauses, clears or ends the
sandbox does so to them all.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import ComposeService, Task, part_of
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.backend import Build, Clock
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.docker.backend import ContainerSandbox, DockerBackend
from tightbox.sandboxes.docker.diff import ContainerLayerContext
from tightbox.sandboxes.docker.guest_init import ENGINE_FILES
from tightbox.sandboxes.docker.spec import Plan, Volumes
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init_client import ExecTarget
from tightbox.sandboxes.messages import SandboxEvent
from tightbox.sandboxes.programs import ServiceBackend
from tightbox.sandboxes.spec import Bind, SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor


class ComposeBackend(ServiceBackend, DockerBackend):
    """The primary service's container, which leads the others."""

    sandbox: ContainerSandbox
    layers: ContainerLayerContext

    def __init__(self, supervisor: Supervisor, clock: Clock, task: Task) -> None:
        super().__init__(supervisor, clock, task)
        self.secondaries = {
            each.name: _SecondaryBackend(self, each) for each in task.compose if each.sandbox
        }

    def exec_target(self, service: str | None) -> ExecTarget:
        target = super().exec_target(service)
        if not (own := self.secondaries.get(service or "")):
            return target
        variables = own.task.sandbox.env
        return replace(target, sandbox=own.sandbox, variables=own.variables, overrides=variables)

    async def build(self, build: Build) -> None:
        # Before the others end, or their commands would be started again.
        self.generation += 1
        for sandbox in self._others:
            sandbox.begin_discarding()
            sandbox.begin_thawing()
        for sandbox in self._others:
            await sandbox.release()
        await super().build(build)
        for name, secondary in self.secondaries.items():
            await secondary.join(self._for_service(name, secondary.spec), build.on_event)
        if self._timer:
            await self._run_clock()

    async def start_clock(self, on_expiry: Callable[[], None]) -> None:
        await super().start_clock(on_expiry)
        for sandbox in self._others:
            sandbox.send({"type": "clock", "seconds": self._time_limit})

    async def end_processes(self) -> None:
        clearing = asyncio.gather(*(each.request({"type": "clear"}) for each in self._others))
        await super().end_processes()
        await clearing

    def close(self) -> None:
        super().close()
        for secondary in self.secondaries.values():
            secondary.close()

    async def emptied(self) -> None:
        await asyncio.gather(super().emptied(), *(each.discard() for each in self._others))

    async def release(self) -> None:
        try:
            await asyncio.gather(*(each.release() for each in self.secondaries.values()))
        finally:
            await super().release()

    def usage(self) -> dict[str, Any]:
        reports = [super().usage(), *(each.usage() for each in self.secondaries.values())]
        return {
            name: own and round(sum(each[name] or 0 for each in reports), 3)
            for name, own in reports[0].items()
        }

    @property
    def _others(self) -> list[ContainerSandbox]:
        return [each.sandbox for each in self.secondaries.values() if each.is_built]

    async def _image(
        self, service: ComposeService, primary: Baseline
    ) -> tuple[str, Mapping[str, Any]]:
        image = (self.secondaries[service.name].baseline if service.sandbox else primary).image
        assert image
        if not (found := await in_thread(partial(self.engine.find_image, image.id))):
            raise SandboxError(f"The image of the service {service.name} was removed. Try again.")
        return image.id, found.get("Config") or {}

    def _adjusted(self, plan: Plan) -> Plan:
        # A service's user is any that it names.
        return replace(plan, owns_mounts=False)

    async def _freeze(self) -> None:
        freezing = (each.freeze() for each in (self.sandbox, *self._others))
        for failure in await asyncio.gather(*freezing, return_exceptions=True):
            if failure:
                await self._wake()
                raise failure

    def _thaw(self) -> None:
        for sandbox in self._others:
            sandbox.begin_thawing()
        super()._thaw()

    async def _run_clock(self) -> None:
        await super()._run_clock()
        for sandbox in self._others:
            await sandbox.thawed()
            await self._set_clock_of(sandbox)


class _SecondaryBackend(DockerBackend):
    """The container of one service other than the primary."""

    baseline: Baseline
    spec: SandboxSpec
    variables: Mapping[str, str]

    def __init__(self, leader: ComposeBackend, service: ComposeService) -> None:
        self.task = part_of(leader._task, service)
        super().__init__(leader._supervisor, Clock(), self.task)
        self._leader, self._name = leader, service.name
        self._network_files: list[Bind] = []

    def hold(self, baseline: Baseline) -> None:
        """Stand on this baseline, and release it with the container."""
        self.baseline = baseline
        self._held.callback(baseline.release)

    async def join(self, spec: SandboxSpec, on_event: Callable[[SandboxEvent], None]) -> None:
        def name_service(event: SandboxEvent) -> None:
            if event["type"] == "limit":
                value = spec.limits.describe(event["limit"])
                event["value"] = f"{value}, of the service {self._name}"
            on_event(event)

        # The engine would share the sandbox's, and let the agent choose what names mean here.
        folder, self._network_files = self._scratch(self._held), []
        for file in spec.files:
            if file.path in ENGINE_FILES:
                (copy := folder / Path(file.path).name).write_text(str(file.content))
                copy.chmod(0o644)
                self._network_files.append(Bind(str(copy), file.path))
        files = tuple(file for file in spec.files if file.path not in ENGINE_FILES)
        await self.build(
            Build(replace(spec, files=files), self.baseline, {}, lambda _: None, name_service)
        )

    async def _new_volumes(self) -> Volumes:
        return self._leader._shared

    def _adjusted(self, plan: Plan) -> Plan:
        binds = (*plan.own_binds, *self._network_files)
        return replace(plan, joins=self._leader.sandbox.id, own_binds=binds, owns_mounts=False)
