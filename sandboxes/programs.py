"""Works out what each Compose service runs, and what any backend adds to run one."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tightbox.netpolicy.task import ComposeService, Healthcheck, Task
from tightbox.sandboxes.backend import SECONDS_TO_COME_UP, Backend, Build, Clock
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init_client import ExecTarget
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.system.layout import SANDBOX

_NANOSECONDS = 1e9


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


def _program_of(service: ComposeService, digest: str, image: Mapping[str, Any]) -> Program:
    entrypoint, command = service.entrypoint, service.command
    # The ports that an image declares are those of its own command.
    declared = image.get("ExposedPorts") if entrypoint is None and command is None else None
    if entrypoint is None:
        entrypoint = tuple(image.get("Entrypoint") or ())
        command = tuple(image.get("Cmd") or ()) if command is None else command
    return Program(
        digest,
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


class ServiceBackend(Backend):
    """Comes before a backend's class, for a task whose sandbox is a Compose service."""

    def __init__(self, supervisor: Supervisor, clock: Clock, task: Task) -> None:
        super().__init__(supervisor, clock, task)
        self.programs: dict[str, Program] = {}
        self.closing = asyncio.Event()
        self.generation = 0
        """Goes up each time that every process is ended."""
        (self._primary,) = (each for each in task.compose if each.sandbox is None)

    async def find_programs(self, primary: Baseline) -> None:
        """Work out what each service runs, once each has its baseline."""
        for service in self._task.compose:
            self.programs[service.name] = _program_of(service, *await self._image(service, primary))
        _check_programs(self._task, self.programs)

    def exec_target(self, service: str | None) -> ExecTarget:
        name = self._primary.name if service is None else service
        if not (program := self.programs.get(name)):
            raise ValueError(f"There is no service {name!r}. Use: {', '.join(self.programs)}.")
        return ExecTarget(self.sandbox, program.folder, program.user, None, self._task.sandbox.env)

    async def build(self, build: Build) -> None:
        self.generation += 1
        await super().build(replace(build, spec=self._for_service(self._primary.name, build.spec)))

    async def end_processes(self) -> None:
        self.generation += 1
        await super().end_processes()

    def close(self) -> None:
        super().close()
        self.closing.set()

    async def _image(
        self, service: ComposeService, primary: Baseline
    ) -> tuple[str, Mapping[str, Any]]:
        """Its digest, and the `config` object of its configuration."""
        assert primary.image
        assert primary.image.stored
        return primary.image.digest, primary.image.stored.config.get("config") or {}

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
