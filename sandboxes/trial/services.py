"""Starts a task's `sandbox.services` in order, each ready before the next."""

import asyncio

from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import Service
from tightbox.sandboxes.errors import SetupError
from tightbox.sandboxes.trial.job import Job, command_for, describe_output
from tightbox.sandboxes.trial.lifecycle import BaseTrial

_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.5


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
            code = job.finished.result().exit_code
            severity = Severity.NOTICE if code else Severity.INFO
            trial.record(
                "lifecycle", severity, state="service-ended", line=service.line, exit_code=code
            )

    job.finished.add_done_callback(note_end)


async def _is_ready(trial: BaseTrial, service: Service, seconds: float) -> bool:
    if service.ready is None:
        return True
    command = command_for(trial, service.ready, user=service.user)
    job = await Job.start(trial, command, None, timeout=max(seconds, _MAX_PAUSE), keeps_all=False)
    return (await job.wait()).exit_code == 0
