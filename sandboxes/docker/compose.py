"""The backend of a Compose file runs a container for each service.

The primary service is the trial's sandbox. Each secondary is a container like it, which joins its
network namespace and so has no route but the same gateway. Whatever pauses, clears or ends the
sandbox does so to them all.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import ComposeService, Healthcheck, Task, part_of
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.backend import SECONDS_TO_COME_UP, Build, Clock
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.docker.backend import ContainerSandbox, DockerBackend
from tightbox.sandboxes.docker.client import DockerClient
from tightbox.sandboxes.docker.guest_init import ENGINE_FILES
from tightbox.sandboxes.docker.spec import Plan, Volumes
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init_client import ExecTarget
from tightbox.sandboxes.messages import SandboxEvent
from tightbox.sandboxes.spec import Bind, SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.system.layout import SANDBOX

_NANOSECONDS = 1e9
_ROOT = ("", "root", "0")


@dataclass(frozen=True, slots=True)
class _Health:
    """A service's healthcheck, with the defaults filled in. Times are in seconds."""

    argv: tuple[str, ...]
    interval: float
    timeout: float
    retries: int
    start_period: float


@dataclass(frozen=True, slots=True)
class Program:
    """What a service runs: its own keys, over its image's settings."""

    image: str
    argv: tuple[str, ...]
    folder: str
    user: str | None
    health: _Health | None
    ports: tuple[str, ...]


def _program_of(engine: DockerClient, service: ComposeService, baseline: Baseline) -> Program:
    """Blocks."""
    assert baseline.image
    if not (found := engine.find_image(baseline.image.id)):
        raise SandboxError(f"The image of the service {service.name} was removed. Try again.")
    image = found.get("Config") or {}
    entrypoint, command = service.entrypoint, service.command
    # The ports that an image declares are those of its own command.
    declared = image.get("ExposedPorts") if entrypoint is None and command is None else None
    if entrypoint is None:
        entrypoint = tuple(image.get("Entrypoint") or ())
        command = tuple(image.get("Cmd") or ()) if command is None else command
    return Program(
        baseline.image.id,
        (*entrypoint, *(command or ())),
        service.working_dir or image.get("WorkingDir") or "/",
        service.user or image.get("User") or None,
        _health(service.healthcheck, image.get("Healthcheck") or {}),
        (*service.ports, *(declared or ())),
    )


def _check_programs(task: Task, programs: Mapping[str, Program]) -> None:
    """For what only the images show."""
    problems, owners = [], dict[str, str]()
    for service in task.compose:
        program, place = programs[service.name], f"{task.path}:{service.line}: {service.name}"
        problems += [
            f"{place} and {owners[port]} both listen on {port}, but the services share one "
            "address. Give one of them a command that uses another port."
            for port in program.ports
            if owners.setdefault(port, service.name) != service.name
        ]
        problems += [
            f"{place} waits for {other} to be healthy, which has no healthcheck. Give it one."
            for other, condition in service.needs
            if condition is condition.HEALTHY and not programs[other].health
        ]
        user = (program.user or "").partition(":")[0]
        has_files = service.sandbox is None and any(each.file for each in task.credentials)
        if has_files and user not in (*_ROOT, task.sandbox.user):
            problems.append(
                f"{place} runs as {user}, who could not read the planted files. Give its user "
                'by name, like "user: agent".'
            )
    if problems:
        raise SandboxError("\n".join(problems))


def _health(own: Healthcheck, image: Mapping[str, Any]) -> _Health | None:
    kind, *words = own.test or image.get("Test") or ["NONE"]
    if kind == "NONE":
        return None
    return _Health(
        ("/bin/sh", "-c", *words) if kind == "CMD-SHELL" else tuple(words),
        own.interval or image.get("Interval", 0) / _NANOSECONDS or 30,
        own.timeout or image.get("Timeout", 0) / _NANOSECONDS or 30,
        own.retries or image.get("Retries") or 3,
        own.start_period or image.get("StartPeriod", 0) / _NANOSECONDS,
    )


class ComposeBackend(DockerBackend):
    """The primary service's container, which leads the others."""

    def __init__(self, supervisor: Supervisor, clock: Clock, task: Task) -> None:
        super().__init__(supervisor, clock, task)
        self.programs: dict[str, Program] = {}
        self.closing = asyncio.Event()
        self.generation = 0
        """Goes up each time that every process is ended."""
        self._primary = next(each.name for each in task.compose if each.sandbox is None)
        self.secondaries = {
            each.name: _SecondaryBackend(self, each) for each in task.compose if each.sandbox
        }

    async def find_programs(self, primary: Baseline) -> None:
        """Work out what each service runs, once every secondary has its baseline."""
        for service in self._task.compose:
            baseline = self.secondaries[service.name].baseline if service.sandbox else primary
            finding = partial(_program_of, self.engine, service, baseline)
            self.programs[service.name] = await in_thread(finding)
        _check_programs(self._task, self.programs)

    def exec_target(self, service: str | None) -> ExecTarget:
        name = self._primary if service is None else service
        if not (program := self.programs.get(name)):
            raise ValueError(f"There is no service {name!r}. Use: {', '.join(self.programs)}.")
        secondary = self.secondaries.get(name)
        own = secondary or self
        variables = secondary.variables if secondary else None
        return ExecTarget(
            own.sandbox, program.folder, program.user, variables, own._task.sandbox.env
        )

    async def build(self, build: Build) -> None:
        self.generation += 1
        for sandbox in self._others:
            sandbox.begin_discarding()
            sandbox.begin_thawing()
        for sandbox in self._others:
            await sandbox.release()
        own = self._for_service(self._primary, build.spec)
        await super().build(replace(build, spec=own))
        for name, secondary in self.secondaries.items():
            await secondary.join(self._for_service(name, secondary.spec), build.on_event)
        if self._timer:
            await self._run_clock()

    async def start_clock(self, on_expiry: Callable[[], None]) -> None:
        await super().start_clock(on_expiry)
        for sandbox in self._others:
            sandbox.send({"type": "clock", "seconds": self._time_limit})

    async def end_processes(self) -> None:
        self.generation += 1
        clearing = asyncio.gather(*(each.request({"type": "clear"}) for each in self._others))
        await super().end_processes()
        await clearing

    def close(self) -> None:
        super().close()
        self.closing.set()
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

    def _for_service(self, name: str, spec: SandboxSpec) -> SandboxSpec:
        # Not the loopback address: a server may trust whoever calls from there.
        names = (each for service in self._task.compose for each in service.host_names)
        (own,) = (each for each in self._task.compose if each.name == name)
        rows = "".join(f"{address} {host}\n" for host, address in own.extra_hosts)
        rows += "".join(f"{SANDBOX} {each}\n" for each in dict.fromkeys(names))
        files = tuple(
            replace(file, content=f"{file.content!s}{rows}") if file.path == "/etc/hosts" else file
            for file in spec.files
        )
        return replace(
            spec,
            files=files,
            folders=(self.programs[name].folder, *own.volume_folders),
            time_limit=spec.time_limit + SECONDS_TO_COME_UP,
        )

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
