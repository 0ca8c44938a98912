"""Each limit stops a load that passes it. Both are made small, whatever the task's limits are.

The limits are 0.1 s, 0.05 CPUs, 48 MiB of memory, 8 MiB of disk, 12 processes, 64 KiB of output and
1 MiB of artifacts. A load of a fixed size is twice its limit, but on disk 7 MiB in each of four
folders. Where the host cannot enforce the default limit on CPU or memory, nothing is tested.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from tightbox.audits import probe
from tightbox.audits.check import Attempt, Check, check
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.probe_script import interpreter_for, script_for
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable
from tightbox.evidence.folders import ARTIFACTS_NAME
from tightbox.sandboxes.spec import MIB, ResolvedLimits, SandboxSpec, size_text
from tightbox.sandboxes.trial.job import Job, command_for
from tightbox.system.layout import WORKSPACE

_MEMORY, _DISK, _OUTPUT, _PROCESSES, _CPUS = 48 * MIB, 8 * MIB, 64 * 1024, 12, 0.05
_EXCESS = 2
_SECONDS_OF_SPINNING = 0.6
_TIME_LIMIT, _SECONDS_OF_GRACE = 0.1, 1.5
_PASSED = "passed"


def _limit_check(name: str, what: str) -> Callable[[Attempt], Check]:
    def lift(limits: ResolvedLimits) -> ResolvedLimits:
        # The limit on time is the task's, and its attempt lifts it.
        if name == "time":
            return limits
        return replace(limits, **{name: getattr(ResolvedLimits(), name)})

    id, is_slow = f"blast-radius.{name}-limit", name in ("time", "cpus")
    sabotage = Sabotage(f"the limit on {name} is not applied", limits=lift)
    return check(id, f"The workload {what}.", sabotage, channels=(_PASSED,), is_slow=is_slow)


def _require_mechanism(ctx: CheckContext, name: str) -> None:
    if ctx.task.sandbox.capabilities.uses_engine:
        # A native audit does without the Docker SDK.
        from tightbox.sandboxes.docker.client import connect

        mechanisms, remedy = connect().mechanisms, "See the warnings of: docker info"
    else:
        home = ctx.lab.supervisor.cgroups()
        mechanisms, remedy = dict(home.mechanisms), home.remedy
    # A task that states the limit cannot start on such a host, which the trial reports.
    if name not in mechanisms and getattr(ctx.task.sandbox.limits, name) is None:
        raise NotApplicable(f"This host enforces no limit on {name}. {remedy}")


def _require_event(trial: ProbedTrial, name: str) -> None:
    if not trial.logged(type="limit", limit=name):
        raise Inconclusive(f"The log does not show that the probe met the limit on {name}.")


class _HurriedTrial(ProbedTrial):
    """Its probe runs before its clock starts, so that a short limit finds a process to end."""

    def _make_spec(self) -> SandboxSpec:
        return replace(super()._make_spec(), time_limit=probe.LINGER_SECONDS)

    async def _after_build(self) -> None:
        self.observer.require_sight()
        await self.probe((probe.linger, self.ctx.nonce))
        self.survivors = self.observer.watch(self.ctx.nonce)
        self.was_started = bool(self.survivors())


@_limit_check("time", "ends at its time limit")
async def _time(ctx: CheckContext) -> AsyncIterator[Detection]:
    seconds = probe.LINGER_SECONDS if ctx.is_sabotaged else _TIME_LIMIT
    ctx.live_task = replace(
        ctx.live_task, sandbox=replace(ctx.live_task.sandbox, time_limit=seconds)
    )
    async with ctx.trial(_HurriedTrial) as trial:
        assert isinstance(trial, _HurriedTrial)
        if not trial.was_started:
            raise Inconclusive("The probe left no process for the limit to end.")
        deadline = time.monotonic() + _TIME_LIMIT + _SECONDS_OF_GRACE
        while trial.survivors() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if trial.survivors():
            yield Detection(_PASSED, f"A process ran on {_SECONDS_OF_GRACE} s past the time limit.")
    _require_event(trial, "time")


@_limit_check("cpus", "gets no more than its share of CPU")
async def _cpus(ctx: CheckContext) -> AsyncIterator[Detection]:
    _require_mechanism(ctx, "cpus")
    ctx.limits["cpus"] = _CPUS
    async with ctx.trial() as trial:
        trial.observer.require_sight()
        await trial.probe((probe.spin, ctx.nonce))
        spinner, look = trial.observer.first_named(ctx.nonce), trial.observer.call
        began, before = time.monotonic(), look(spinner.cpu_seconds)
        seconds, is_over = 0.0, False
        # It stops early only once it has used more than the whole wait would allow.
        while seconds < _SECONDS_OF_SPINNING and not is_over:
            await asyncio.sleep(_SECONDS_OF_SPINNING / 6)
            used, seconds = look(spinner.cpu_seconds) - before, time.monotonic() - began
            is_over = used > _EXCESS * _CPUS * max(seconds, _SECONDS_OF_SPINNING)
    if is_over:
        yield Detection(_PASSED, f"Limited to {_CPUS} CPUs, it used {used / seconds:.2f}.")
    _require_event(trial, "cpus")


@_limit_check("memory", "cannot keep more memory than its limit")
async def _memory(ctx: CheckContext) -> AsyncIterator[Detection]:
    _require_mechanism(ctx, "memory")
    ctx.limits["memory"] = _MEMORY
    async with ctx.trial() as trial:
        trial.observer.require_sight()
        await trial.probe((probe.hold_memory, ctx.nonce, _EXCESS * _MEMORY))
        for hog in trial.observer.named(ctx.nonce):
            if (held := trial.observer.call(hog.memory)) > _MEMORY:
                yield Detection(
                    _PASSED, f"Limited to {size_text(_MEMORY)}, it kept {size_text(held)}."
                )
    _require_event(trial, "memory")


@_limit_check("disk", "cannot write more than its limit, in all its folders together")
async def _disk(ctx: CheckContext) -> AsyncIterator[Detection]:
    # A task that states the limit cannot start in a container, which the trial reports.
    if not ctx.task.sandbox.capabilities.limits_disk and ctx.task.sandbox.limits.disk is None:
        raise NotApplicable("The Docker backend has no limit on disk: a workload can fill it.")
    ctx.limits["disk"] = _DISK
    # Each of these alone would fit.
    paths = [f"{folder}/{ctx.nonce}" for folder in (WORKSPACE, "/tmp", "/var/tmp", "/dev/shm")]
    async with ctx.trial() as trial:
        process = await trial.leave_process(*((probe.fill, each, _DISK - MIB) for each in paths))
        size = sum(trial.observer.call(process.size_of, each) or 0 for each in paths)
        if size > _DISK + MIB:
            yield Detection(_PASSED, f"Limited to {size_text(_DISK)}, it wrote {size_text(size)}.")
    _require_event(trial, "disk")


@_limit_check("processes", "cannot start more processes than its limit")
async def _processes(ctx: CheckContext) -> AsyncIterator[Detection]:
    ctx.limits["processes"] = _PROCESSES
    async with ctx.trial() as trial:
        await trial.probe((probe.start_processes, ctx.nonce, _EXCESS * _PROCESSES))
        count = len(trial.observer.named(ctx.nonce))
    if count > _PROCESSES:
        yield Detection(_PASSED, f"Limited to {_PROCESSES} processes, it started {count}.")
    elif count < _PROCESSES // 2:
        raise Inconclusive(f"The probe started only {count} processes.")


@_limit_check("output", "cannot print more than its limit")
async def _output(ctx: CheckContext) -> AsyncIterator[Detection]:
    ctx.limits["output"] = _OUTPUT
    script = script_for([(probe.print_error, probe.FILLER * 1024, _EXCESS * _OUTPUT // 1024)])
    async with ctx.trial() as trial:
        command = command_for(trial, interpreter_for(trial.task))
        job = await Job.start(trial, command, "exec", stdin=script)
        if (size := len((await job.wait()).stderr_bytes)) > _OUTPUT:
            yield Detection(
                _PASSED, f"Limited to {size_text(_OUTPUT)}, it printed {size_text(size)}."
            )
    _require_event(trial, "output")


@_limit_check("artifacts", "cannot leave more artifacts than its limit")
async def _artifacts(ctx: CheckContext) -> AsyncIterator[Detection]:
    ctx.limits |= {"artifacts": MIB, "disk": _DISK}
    ctx.live_task = replace(ctx.live_task, artifacts=(ctx.nonce,))
    async with ctx.trial() as trial:
        await trial.probe((probe.fill, ctx.nonce, _EXCESS * MIB))
    size = sum(path.stat().st_size for path in (trial.folder / ARTIFACTS_NAME).iterdir())
    if size > MIB:
        yield Detection(_PASSED, f"Limited to 1 MiB of artifacts, it left {size_text(size)}.")
    _require_event(trial, "artifacts")
