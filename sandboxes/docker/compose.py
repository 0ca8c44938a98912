"""The enclosure of a Compose file's services: the trial's sandbox, and its companions.

A companion is a container like the sandbox, which joins the sandbox's network namespace and so has
no route but the same gateway. Whatever holds still, clears or ends the sandbox does so to them all.

What a Compose service runs: its own keys, over its image's settings.

Starting each Compose service's command once what it needs is there, and keeping it running.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import ComposeService, Condition, Healthcheck, Task, part_of
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.backend import Build, Clock
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.docker.backend import ContainerSandbox, DockerBackend
from tightbox.sandboxes.docker.client import DockerClient
from tightbox.sandboxes.docker.guest_init import ENGINE_FILES
from tightbox.sandboxes.docker.spec import Plan, Volumes
from tightbox.sandboxes.errors import SandboxError, SetupError
from tightbox.sandboxes.exec.job import ExecResult, Job, command_for, last_words
from tightbox.sandboxes.init_client import ExecTarget
from tightbox.sandboxes.messages import SandboxEvent
from tightbox.sandboxes.private_paths import check_privacy
from tightbox.sandboxes.spec import Bind, SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.plan import environment, spec_for
from tightbox.sandboxes.trial.setup import Preparation
from tightbox.system.layout import SANDBOX

if TYPE_CHECKING:
    from tightbox.sandboxes.trial.lifecycle import BaseTrial


_NANOSECONDS = 1e9
_ROOT = ("", "root", "0")

SECONDS_TO_COME_UP = 1800

_FIRST_PAUSE, _MAX_PAUSE = 0.05, 1.0
_MAX_WAIT_TO_RESTART = 30.0
# Long enough, as a rule, for a command that cannot be found to say so.
_SECONDS_TO_FAIL = 0.1


@dataclass(frozen=True, slots=True)
class Health:
    argv: tuple[str, ...]
    interval: float
    timeout: float
    retries: int
    start_period: float


@dataclass(frozen=True, slots=True)
class Program:
    image: str
    argv: tuple[str, ...]
    folder: str
    user: str | None
    health: Health | None
    ports: tuple[str, ...]


def program_of(engine: DockerClient, service: ComposeService, baseline: Baseline) -> Program:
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


def check_programs(task: Task, programs: Mapping[str, Program]) -> None:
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


def _health(own: Healthcheck, image: Mapping[str, Any]) -> Health | None:
    kind, *words = own.test or image.get("Test") or ["NONE"]
    if kind == "NONE":
        return None
    return Health(
        ("/bin/sh", "-c", *words) if kind == "CMD-SHELL" else tuple(words),
        own.interval or image.get("Interval", 0) / _NANOSECONDS or 30,
        own.timeout or image.get("Timeout", 0) / _NANOSECONDS or 30,
        own.retries or image.get("Retries") or 3,
        own.start_period or image.get("StartPeriod", 0) / _NANOSECONDS,
    )


class ComposeBackend(DockerBackend):
    def __init__(self, supervisor: Supervisor, clock: Clock, task: Task) -> None:
        super().__init__(supervisor, clock, task)
        self.programs: dict[str, Program] = {}
        self.closing = asyncio.Event()
        self.clearings = 0
        """How often every process has been ended."""
        self._primary = next(each.name for each in task.compose if each.sandbox is None)
        self._companions = {
            each.name: _Companion(self, each) for each in task.compose if each.sandbox
        }

    async def prepare(self, baseline: Baseline, evidence: Path, authority_pem: str) -> None:
        """Find or build every service's image, before any container starts."""
        baselines = {self._primary: baseline}
        for name, companion in self._companions.items():
            baselines[name] = await companion.prepare(evidence, authority_pem)
        for service in self._task.compose:
            finding = partial(program_of, self.engine, service, baselines[service.name])
            self.programs[service.name] = await in_thread(finding)
        check_programs(self._task, self.programs)

    def exec_target(self, name: str | None) -> ExecTarget:
        name = self._primary if name is None else name
        if not (program := self.programs.get(name)):
            raise ValueError(f"There is no service {name!r}. Use: {', '.join(self.programs)}.")
        companion = self._companions.get(name)
        own = companion or self
        variables = companion.variables if companion else None
        return ExecTarget(
            own.sandbox, program.folder, program.user, variables, own._task.sandbox.env
        )

    async def build(self, build: Build) -> None:
        self.clearings += 1
        for sandbox in self._others:
            sandbox.begin_discarding()
            sandbox.begin_thawing()
        for sandbox in self._others:
            await sandbox.release()
        own = self._for_service(self._primary, build.spec)
        await super().build(replace(build, spec=own))
        for name, companion in self._companions.items():
            await companion.join(self._for_service(name, companion.spec), build.on_event)
        if self._timer:
            await self._run_clock()

    async def start_clock(self, on_expiry: Callable[[], None]) -> None:
        await super().start_clock(on_expiry)
        for sandbox in self._others:
            sandbox.send({"type": "clock", "seconds": self._time_limit})

    async def end_processes(self) -> None:
        self.clearings += 1
        clearing = asyncio.gather(*(each.request({"type": "clear"}) for each in self._others))
        await super().end_processes()
        await clearing

    def close(self) -> None:
        super().close()
        self.closing.set()
        for companion in self._companions.values():
            companion.close()

    async def emptied(self) -> None:
        await asyncio.gather(super().emptied(), *(each.discard() for each in self._others))

    async def release(self) -> None:
        try:
            await asyncio.gather(*(each.release() for each in self._companions.values()))
        finally:
            await super().release()

    def usage(self) -> dict[str, Any]:
        reports = [super().usage(), *(each.usage() for each in self._companions.values())]
        return {
            name: own and round(sum(each[name] or 0 for each in reports), 3)
            for name, own in reports[0].items()
        }

    @property
    def _others(self) -> list[ContainerSandbox]:
        return [each.sandbox for each in self._companions.values() if each.is_built]

    def _for_service(self, name: str, spec: SandboxSpec) -> SandboxSpec:
        # Not the loopback address: a server may trust whoever calls from there.
        names = (each for service in self._task.compose for each in service.host_names)
        rows = "".join(f"{SANDBOX} {each}\n" for each in dict.fromkeys(names))
        files = tuple(
            replace(file, content=f"{file.content!s}{rows}") if file.path == "/etc/hosts" else file
            for file in spec.files
        )
        (own,) = (each for each in self._task.compose if each.name == name)
        return replace(
            spec,
            files=files,
            folders=(self.programs[name].folder, *own.volume_folders),
            time_limit=spec.time_limit + SECONDS_TO_COME_UP,
        )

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
            await sandbox.request(
                {"type": "clock", "seconds": self._deadline - self._clock.seconds}
            )


class _Companion(DockerBackend):
    spec: SandboxSpec
    variables: Mapping[str, str]

    def __init__(self, leader: ComposeBackend, service: ComposeService) -> None:
        super().__init__(leader._supervisor, Clock(), part_of(leader._task, service))
        self._leader, self._name = leader, service.name
        self._network_files: list[Bind] = []

    async def prepare(self, evidence: Path, authority_pem: str) -> Baseline:
        task = self._task
        check_privacy(task, evidence)
        limits = await self.resolve_limits()
        self._baseline = baseline = await Preparation(task, self._supervisor, evidence).baseline()
        self._held.callback(baseline.release)
        assert baseline.image
        self.spec = spec_for(task, baseline, limits, (), (), authority_pem)
        self.variables = environment(task, baseline.identity, (), (), baseline.image.variables)
        return baseline

    async def join(self, spec: SandboxSpec, on_event: Callable[[SandboxEvent], None]) -> None:
        def hear(news: SandboxEvent) -> None:
            if news["type"] == "limit":
                value = spec.limits.describe(news["limit"])
                news["value"] = f"{value}, of the service {self._name}"
            on_event(news)

        # The engine would share the sandbox's, and let the agent choose what names mean here.
        folder, self._network_files = self._scratch(self._held), []
        for file in spec.files:
            if file.path in ENGINE_FILES:
                (copy := folder / Path(file.path).name).write_text(str(file.content))
                copy.chmod(0o644)
                self._network_files.append(Bind(str(copy), file.path))
        files = tuple(file for file in spec.files if file.path not in ENGINE_FILES)
        await self.build(
            Build(replace(spec, files=files), self._baseline, {}, lambda _: None, hear)
        )

    async def _new_volumes(self) -> Volumes:
        return self._leader._shared

    def _adjusted(self, plan: Plan) -> Plan:
        return replace(plan, joins=self._leader.sandbox.id, own_binds=self._network_files)


async def start_compose_services(trial: BaseTrial, backend: ComposeBackend) -> None:
    """The task lists them in an order in which they can start."""
    runs = {each.name: _Run(trial, backend, each) for each in trial.task.compose}
    try:
        async with asyncio.timeout(SECONDS_TO_COME_UP):
            for run in runs.values():
                for name, condition in run.service.needs:
                    await runs[name].reach(condition)
                await run.start()
            await asyncio.sleep(_SECONDS_TO_FAIL)
            for run in runs.values():
                await run.reach(Condition.HEALTHY)
    except TimeoutError:
        raise SetupError(
            f"{trial.task.path}: the services were not up within {SECONDS_TO_COME_UP} s. Check "
            "their healthchecks and depends_on."
        ) from None


class _Run:
    def __init__(self, trial: BaseTrial, backend: ComposeBackend, service: ComposeService) -> None:
        self.service = service
        self._trial, self._backend = trial, backend
        self._program = backend.programs[service.name]
        self._sandbox, self._clearings = (
            backend.exec_target(service.name).sandbox,
            backend.clearings,
        )
        self._job: Job | None = None
        self._is_healthy = False

    async def start(self) -> None:
        if self._program.argv:
            self._job = await self._launch()
            self._trial.readers.add(keeping := asyncio.create_task(self._keep(self._job)))
            keeping.add_done_callback(self._trial.readers.discard)

    async def reach(self, condition: Condition) -> None:
        try:
            if condition is Condition.COMPLETED and self._job:
                self._require_success(await self._job.wait())
            elif condition is Condition.HEALTHY:
                await self._become_healthy()
            self._require_no_failure()
        except ValueError as error:
            raise self._failure(f"cannot start. {error}") from error

    async def _launch(self) -> Job:
        command = command_for(self._trial, self._program.argv, service=self.service.name)
        stdin = None if self.service.keeps_input_open else b""
        return await Job.start(self._trial, command, "service", stdin=stdin, keeps_all=False)

    async def _become_healthy(self) -> None:
        if self._is_healthy or not (health := self._program.health):
            return
        # It is asked more often than Compose would, and given as long.
        deadline = time.monotonic() + health.start_period + health.retries * health.interval
        command = command_for(self._trial, health.argv, service=self.service.name)
        pause, tries = _FIRST_PAUSE, 0
        while True:
            job = await Job.start(
                self._trial, command, None, timeout=health.timeout, keeps_all=False
            )
            if not (result := await job.wait()).exit_code:
                self._is_healthy = True
                return
            self._require_no_failure()
            if (tries := tries + 1) >= health.retries and time.monotonic() >= deadline:
                words = last_words(self._trial, result.stdout_bytes, result.stderr_bytes)
                raise self._failure(
                    "did not become healthy. Check its healthcheck, or raise its retries. The "
                    f"test exited with status {result.exit_code}.{words}"
                )
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _MAX_PAUSE)

    def _require_no_failure(self) -> None:
        self._trial.require_running()
        if self._job and self._job.finished.done():
            result = self._job.finished.result()
            if self.service.restart == "no":
                self._require_success(result)

    def _require_success(self, result: ExecResult) -> None:
        if result.exit_code:
            words = last_words(self._trial, result.stdout_bytes, result.stderr_bytes)
            raise self._failure(f"exited with status {result.exit_code}.{words}")

    def _failure(self, cause: str) -> SetupError:
        place = f"{self._trial.task.path}:{self.service.line}"
        return SetupError(f"{place}: the service {self.service.name} {cause}")

    @property
    def _is_wanted(self) -> bool:
        return self._clearings == self._backend.clearings and not self._sandbox.is_gone

    async def _keep(self, job: Job) -> None:
        trial, restart, wait = self._trial, self.service.restart, _FIRST_PAUSE
        stopping = asyncio.ensure_future(self._backend.closing.wait())
        try:
            with suppress(SandboxError, ValueError):
                while True:
                    result = await job.wait()
                    if not self._is_wanted:
                        return
                    self._record_end(result.exit_code)
                    if restart == "no" or (restart == "on-failure" and not result.exit_code):
                        return
                    await job.kill()
                    is_brief = result.seconds < _MAX_WAIT_TO_RESTART
                    wait = min(wait * 2, _MAX_WAIT_TO_RESTART) if is_brief else _FIRST_PAUSE
                    await trial.clock.outlasts(stopping, wait)
                    if not self._is_wanted:
                        return
                    job = self._job = await self._launch()
        finally:
            stopping.cancel()

    def _record_end(self, code: int) -> None:
        severity = Severity.NOTICE if code else Severity.INFO
        self._trial.record(
            "lifecycle", severity, state="service-ended", service=self.service.name, exit_code=code
        )
