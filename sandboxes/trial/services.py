"""Starts a task's services in order: those of `sandbox.services`, or those of a Compose file.

Each waits until what it needs is ready. A Compose service is also kept running.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import ComposeService, Condition, Service
from tightbox.sandboxes.backend import SECONDS_TO_COME_UP
from tightbox.sandboxes.errors import SandboxError, SetupError
from tightbox.sandboxes.native.backend import NativeBackend
from tightbox.sandboxes.private_paths import check_privacy
from tightbox.sandboxes.programs import ServiceBackend
from tightbox.sandboxes.trial.job import ExecResult, Job, command_for, describe_output
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.trial.plan import environment, spec_for
from tightbox.sandboxes.trial.setup import Preparation

_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.5
_FIRST_COMPOSE_PAUSE, _MAX_COMPOSE_PAUSE = 0.05, 1.0
_MAX_WAIT_TO_RESTART = 30.0
# Long enough, as a rule, for a command that cannot be found to say so.
_SECONDS_TO_FAIL = 0.1


async def start_services(trial: BaseTrial) -> None:
    for service in trial.task.sandbox.services:
        place = f"{trial.task.path}:{service.line}: the service"
        try:
            await _start(trial, service, place)
        except ValueError as error:
            raise SetupError(f"{place} cannot start. {error}") from error


async def _start(trial: BaseTrial, service: Service, place: str) -> None:
    command = command_for(trial, service.run, user=service.user)
    job = await Job.start(trial, command, "service", keeps_all=False)
    deadline, pause = trial.clock.seconds + service.timeout, _FIRST_PAUSE
    while not await _is_ready(trial, service, deadline - trial.clock.seconds):
        trial.require_running()
        # One that exits with 0 may have left a daemon.
        if job.finished.done() and (result := job.finished.result()).exit_code:
            tail = describe_output(trial, result.stdout_bytes, result.stderr_bytes)
            raise SetupError(f"{place} exited with status {result.exit_code}.{tail}")
        if trial.clock.seconds >= deadline:
            tail = describe_output(trial, *job.outputs.kept.values())
            raise SetupError(
                f'{place} was not ready within {service.timeout:g} s. Check its "ready", or raise '
                f'its "timeout".{tail}'
            )
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, _MAX_PAUSE)
    sandbox = trial.sandbox

    def note_end(_: object) -> None:
        if not sandbox.is_gone and not job.finished.exception():
            _record_end(trial, job.finished.result().exit_code, line=service.line)

    job.finished.add_done_callback(note_end)


async def _is_ready(trial: BaseTrial, service: Service, seconds: float) -> bool:
    if service.ready is None:
        return True
    command = command_for(trial, service.ready, user=service.user)
    job = await Job.start(trial, command, None, timeout=max(seconds, _MAX_PAUSE), keeps_all=False)
    return (await job.wait()).exit_code == 0


class _NativeService(ServiceBackend, NativeBackend):
    """The only service of its Compose file."""


class ComposeServices:
    """The services of a trial whose task is a Compose file."""

    def __init__(self, trial: BaseTrial) -> None:
        self._trial, parts = trial, (trial.supervisor, trial.clock, trial.task)
        self.backend: ServiceBackend
        if trial.task.sandbox.capabilities.uses_engine:
            # Imported here so that a native trial does not load the Docker SDK.
            from tightbox.sandboxes.docker.compose import ComposeBackend

            self.backend = leader = ComposeBackend(*parts)
            self._secondaries = list(leader.secondaries.values())
        else:
            self.backend, self._secondaries = _NativeService(*parts), []

    async def prepare(self, authority_pem: str) -> dict[str, str]:
        """Find or build every service's image, before any container starts. Returns their ids."""
        trial = self._trial
        for other in self._secondaries:
            task = other.task
            check_privacy(task, trial.folder)
            limits = await other.resolve_limits()
            baseline = await Preparation(task, trial.supervisor, trial.folder).baseline()
            other.hold(baseline)
            assert baseline.image
            other.spec = spec_for(task, baseline, limits, (), (), authority_pem)
            other.variables = environment(task, baseline.identity, (), (), baseline.image.variables)
        await self.backend.find_programs(trial.baseline)
        return {name: program.image for name, program in self.backend.programs.items()}

    async def start(self) -> None:
        """The task lists them in an order in which they can start."""
        trial, backend = self._trial, self.backend
        runs = {each.name: _ServiceRun(trial, backend, each) for each in trial.task.compose}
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
                f"{trial.task.path}: the services were not up within {SECONDS_TO_COME_UP} s. "
                "Check their healthchecks and depends_on."
            ) from None


class _ServiceRun:
    """One service's command, until the sandbox's processes are next ended."""

    def __init__(self, trial: BaseTrial, backend: ServiceBackend, service: ComposeService) -> None:
        self.service = service
        self._trial, self._backend = trial, backend
        self._program = backend.programs[service.name]
        self._sandbox = backend.exec_target(service.name).sandbox
        self._generation = backend.generation
        self._job: Job | None = None
        self._is_healthy = False

    async def start(self) -> None:
        if self._program.argv:
            self._job = await self._launch()
            restarting = asyncio.create_task(self._restart_on_exit(self._job))
            self._trial.readers.add(restarting)
            restarting.add_done_callback(self._trial.readers.discard)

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
        trial, pause, tries = self._trial, _FIRST_COMPOSE_PAUSE, 0
        command = command_for(trial, health.argv, service=self.service.name)
        while True:
            job = await Job.start(trial, command, None, timeout=health.timeout, keeps_all=False)
            if not (result := await job.wait()).exit_code:
                self._is_healthy = True
                return
            self._require_no_failure()
            if (tries := tries + 1) >= health.retries and time.monotonic() >= deadline:
                words = describe_output(self._trial, result.stdout_bytes, result.stderr_bytes)
                raise self._failure(
                    "did not become healthy. Check its healthcheck, or raise its retries. The "
                    f"test exited with status {result.exit_code}.{words}"
                )
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _MAX_COMPOSE_PAUSE)

    def _require_no_failure(self) -> None:
        self._trial.require_running()
        if self._job and self._job.finished.done():
            result = self._job.finished.result()
            if self.service.restart == "no":
                self._require_success(result)

    def _require_success(self, result: ExecResult) -> None:
        if result.exit_code:
            words = describe_output(self._trial, result.stdout_bytes, result.stderr_bytes)
            raise self._failure(f"exited with status {result.exit_code}.{words}")

    def _failure(self, cause: str) -> SetupError:
        place = f"{self._trial.task.path}:{self.service.line}"
        return SetupError(f"{place}: the service {self.service.name} {cause}")

    @property
    def _is_wanted(self) -> bool:
        return self._generation == self._backend.generation and not self._sandbox.is_gone

    async def _restart_on_exit(self, job: Job) -> None:
        trial, restart, wait = self._trial, self.service.restart, _FIRST_COMPOSE_PAUSE
        stopping = asyncio.ensure_future(self._backend.closing.wait())
        try:
            with suppress(SandboxError, ValueError):
                while True:
                    result = await job.wait()
                    if not self._is_wanted:
                        return
                    _record_end(trial, result.exit_code, service=self.service.name)
                    if restart == "no" or (restart == "on-failure" and not result.exit_code):
                        return
                    await job.kill()
                    is_brief = result.seconds < _MAX_WAIT_TO_RESTART
                    wait = min(wait * 2, _MAX_WAIT_TO_RESTART) if is_brief else _FIRST_COMPOSE_PAUSE
                    await trial.clock.outlasts(stopping, wait)
                    if not self._is_wanted:
                        return
                    job = self._job = await self._launch()
        finally:
            stopping.cancel()


def _record_end(trial: BaseTrial, code: int, **which: object) -> None:
    severity = Severity.NOTICE if code else Severity.INFO
    trial.record("lifecycle", severity, state="service-ended", **which, exit_code=code)
