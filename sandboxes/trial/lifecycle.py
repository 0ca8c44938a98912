"""Every trial has a sandbox, a proxy session at its gateway, and evidence of what happened.

The agent's trial, the run of `setup` and the grader's run are each a `BaseTrial`.

The log has one writer at a time: the trial before the sandbox has a network, then the broker, then
the trial again, which seals it.
"""

import asyncio
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, Self

from tightbox.evidence.alarms.dispatcher import Feed
from tightbox.evidence.alarms.sinks import OpenSink, SinkError, open_sinks
from tightbox.evidence.console import Tally, describe_refused_namespace
from tightbox.evidence.errors import EvidenceError, LogError
from tightbox.evidence.folders import (
    create_trial_folder,
    default_trial_folder,
    new_trial_id,
    user_alarms_file,
)
from tightbox.evidence.keys import signing_key
from tightbox.evidence.log import Event, LogWriter, read_events
from tightbox.evidence.redact import Redactor
from tightbox.evidence.seal import seal
from tightbox.evidence.summary import BoundedList, Traffic
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Verdict
from tightbox.netpolicy.explain import caveat_for
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import DEFAULT_TIME_LIMIT, Task
from tightbox.proxy.ca import Authority
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.proxy.messages import OversightEvent
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.backend import Backend, Build, Clock
from tightbox.sandboxes.baseline import sudo
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.errors import CommandError, SandboxError, TrialEnded
from tightbox.sandboxes.init.command import Command
from tightbox.sandboxes.init_client import LOST, InitClient, Process
from tightbox.sandboxes.messages import SandboxEvent
from tightbox.sandboxes.native.backend import NativeBackend
from tightbox.sandboxes.private_paths import check_privacy
from tightbox.sandboxes.spec import SAMPLING, ResolvedLimits, SandboxSpec
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.output import OutputScan
from tightbox.sandboxes.trial.plan import environment, real_values, route, spec_for
from tightbox.sandboxes.trial.proxy_client import ProxyClient
from tightbox.sandboxes.trial.summary import Telemetry
from tightbox.version import __version__

_CAUSES = {
    "time-limit": "it reached its time limit",
    "policy": "a leak stopped it",
    "response": "it was killed in response to alarms",
    "interrupt": "it was interrupted",
}


class Delivery:
    """Registers a trial with the dispatcher, which sends its alarms to its sinks, if it has any."""

    def __init__(self, task: Task, supervisor: Supervisor) -> None:
        self.is_wanted = True
        """Turn it off, before the trial starts, if another program will deliver from the folder."""
        self.labels: Mapping[str, str] = {}
        self._task = task
        self._supervisor = supervisor
        self._sinks: list[OpenSink] = []
        self.feed: Feed | None = None

    async def prepare(self) -> list[str]:
        """Raises if a sink is set up wrongly. Returns the sinks' secrets."""
        if self.is_wanted and (self._task.sinks or user_alarms_file()):
            # This may import Apprise, and other trials share the loop.
            self._sinks = await in_thread(self._open_sinks)
        return [secret for sink in self._sinks for secret in sink.secrets]

    def begin(
        self, trial: str, folder: Path, labels: Mapping[str, str] | None, secrets: Iterable[str]
    ) -> None:
        self.labels = labels or self.labels
        if self._sinks:
            self.feed = self._supervisor.dispatcher().register(
                trial,
                folder,
                self._sinks,
                task=self._task.name,
                task_path=self._task.path,
                labels=self.labels,
                secrets=secrets,
            )

    def _open_sinks(self) -> list[OpenSink]:
        try:
            sinks = open_sinks(self._task.sinks)
        except SinkError as error:
            raise SandboxError(str(error)) from None
        if sinks:
            self._supervisor.dispatcher()
        return sinks


class State(Enum):
    """How far a trial has got. It only moves down this list, and ends in one of the last two."""

    NEW = auto()
    STARTING = auto()
    RUNNING = auto()
    """Until its owner leaves it. If it is stopped sooner, its files can still be read."""
    CLOSING = auto()
    """A trial that fails while starting comes here too, once it has a log."""
    SEALED = auto()
    UNSEALED = auto()
    """It is over and has no summary: it failed before it had a log, or could not seal that."""


@dataclass
class _Ending:
    """Why a trial ended: in words for its caller, and as the last events of its log."""

    ended_by: str = "exit"
    exit_code: int | None = None
    problem: str | None = None
    """What makes the trial invalid."""

    def record(self, log: LogWriter, time_limit: float, on_alarm: Callable[[Event], None]) -> None:
        if self.ended_by == "time-limit":
            detail = f"the time limit of {time_limit:g} s ended the trial"
            log.append("limit", Severity.NOTICE, limit="time", seconds=time_limit, detail=detail)
        if self.ended_by == "policy":
            detail = "a leak ended the trial, as its rule's on_leak: kill asks"
            log.append("lifecycle", Severity.NOTICE, state="killed", detail=detail)
        if problem := self.problem:
            on_alarm(log.append("lifecycle", Severity.CRITICAL, state="invalid", detail=problem))
        log.append(
            "lifecycle",
            Severity.INFO,
            state="ended",
            ended_by=self.ended_by,
            exit_code=self.exit_code,
            detail=self.problem,
        )


class BaseTrial:
    """Use with `async with`. Leaving discards the sandbox and seals the evidence."""

    baseline: Baseline
    spec: SandboxSpec
    limits: ResolvedLimits
    summary: dict[str, Any]
    """What `trial.json` holds, once the state is `SEALED`."""
    is_grader = False
    is_self_test = False
    """True for tightbox's own tests of a sandbox, whose alarms are for nobody."""

    def __init__(
        self,
        task: Task,
        supervisor: Supervisor,
        folder: Path | None = None,
        on_alarm: Callable[[Event], None] = lambda _: None,
    ) -> None:
        self.task = task
        self.state = State.NEW
        self.id = new_trial_id()
        self.folder = folder or default_trial_folder(self.id)
        self.credentials = tuple(mint(spec) for spec in task.credentials)
        self.watched = self.credentials
        """Its own credentials, and those of its ancestors."""
        self.supervisor = supervisor
        self.on_alarm = on_alarm
        self.delivery = Delivery(task, supervisor)
        self.clock = Clock()
        self.backend = self._backend()
        self.stopped = asyncio.Event()
        self.readers: set[asyncio.Task[Any]] = set()
        """Work on a command's output, which ends soon after the sandbox does."""
        self._authority = Authority.create()
        self._resources = AsyncExitStack()
        self._proxy: ProxyClient | None = None
        self._ending = _Ending()
        self.secrets = secret_values(os.environ) | secret_values(task.sandbox.env)
        self._scanner = Scanner(self.watched)
        self.telemetry = Telemetry(Redactor(self._scanner, self.secrets))
        self._lists: dict[str, BoundedList] = {}
        self._facts: dict[str, Any] = {"open_network": task.policy.open}
        self.sudo_advice: str | None = None
        """Set once `sudo` has failed for a cause that the task can mend."""

    async def __aenter__(self) -> Self:
        self.state = State.STARTING
        try:
            await self._open_log()
        except BaseException:
            self.state = State.UNSEALED
            raise
        self._began = time.monotonic()
        try:
            name, digest = self.task.name, self.task.digest
            self._log.append("lifecycle", Severity.INFO, state="started", task=name, digest=digest)
            self.delivery.begin(self.id, self.folder, self._facts.get("labels"), self.secrets)
            self.backend.prefork(is_grader=self.is_grader)
            await self._prepare()
            await self._build()
            await self._after_build()
        except BaseException as error:
            await self.__aexit__(type(error), error)
            raise
        self.state, self._began = State.RUNNING, time.monotonic()
        await self.backend.start_clock(lambda: self.stop("time-limit"))
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self.state = State.CLOSING
        if isinstance(error, TrialEnded) and self.was_killed:
            pass  # A service set it off while it started, which is no fault of the sandbox.
        elif isinstance(error, SandboxError | EvidenceError):
            self._fail(str(error))
        elif error is not None and not isinstance(error, CommandError):
            self.stop("interrupt")
        async with self._resources:
            self._resources.push_async_callback(self.backend.release)
            await self.discard()
            seconds = time.monotonic() - self._began
            try:
                if self.backend.is_built:
                    await self._collect()
            except (SandboxError, OSError) as failure:
                self._fail(f"The trial's files could not be examined: {failure}")
            finally:
                self._log = await self._take_back_log()
            try:
                await self._conclude()
            finally:
                self._seal(seconds)

    @property
    def sandbox(self) -> InitClient:
        return self.backend.sandbox

    @property
    def parser_pid(self) -> int | None:
        """Once the sandbox has sent something, and `events` has been awaited."""
        return self._proxy.parser_pid if self._proxy else None

    async def start_parser(self) -> None:
        """For those who examine it. Otherwise a trial gets one when its sandbox first sends."""
        if self._proxy:
            await self._proxy.attach()

    @property
    def cause_of_ending(self) -> str:
        return self._ending.problem or self._ending.ended_by

    @property
    def has_failed(self) -> bool:
        return self._ending.problem is not None

    @property
    def was_killed(self) -> bool:
        """By a leak or a response."""
        return self.cause_of_ending in ("policy", "response")

    @property
    def certified_by(self) -> str | None:
        """The digest of the certificate that has covered it so far, if one has."""
        return self._facts["certificate"] if self._facts.get("certified") else None

    def require_running(self) -> None:
        if self.stopped.is_set():
            cause = self._ending.problem or _CAUSES.get(self._ending.ended_by, "it was closed")
            raise TrialEnded(f"The trial is over: {cause.rstrip('.')}.")

    def environment(self) -> dict[str, str]:
        """The variables that a command starts with."""
        identity, tools = self.spec.identity, self.baseline.host_tools.path
        system = self.baseline.image.variables if self.baseline.image else {}
        return environment(self.task, identity, self.credentials, tools, system)

    async def launch(self, command: Command) -> Process:
        """Log a command, and start it."""
        if command.transfer is None:
            # Its arguments are left out: a caller may have put a real secret in them.
            program = self.telemetry.redactor.text(command.argv[0] or "sh", 256)
            place = {"service": command.service} if command.service else {}
            self.record("exec", Severity.INFO, program=program, **place)
            if self._proxy:
                await self._proxy.keep_order()
        command = replace(command, starts_in_workspace=command.cwd == self.spec.workspace)
        return await self.backend.exec_target(command.service).sandbox.start(command)

    def record(self, type: str, severity: Severity, **fields: object) -> None:
        """Have the broker, which holds the log, write an event."""
        if self._proxy:
            self._proxy.recorder.event(type, severity, **fields)

    async def events(self) -> list[Event]:
        """Every event of the log so far."""
        if self._proxy:
            # A scan may have left a report for the loop's next turn.
            await asyncio.sleep(0)
            await self._proxy.flush()
        return await in_thread(lambda: list(read_events(self.folder)))

    def report_withheld_leaks(self, findings: list[Finding], where: str) -> None:
        if self._proxy:
            self._proxy.recorder.leaks(findings, where, None, None)

    def hit_limit(self, name: str, value: str | None = None) -> None:
        self.telemetry.limits_hit.append(name)
        detail = self.limits.describe_hit(name, value)
        self.record("limit", Severity.NOTICE, limit=name, detail=detail)

    def keep_secret(self, value: str) -> None:
        """Keep a value of the caller's out of the summary."""
        self.secrets.add(value)
        self.telemetry.redactor.add(value)

    async def keep_out_of_log(self, value: str) -> None:
        """For a secret that a command is about to be given, and might put in a URL."""
        if self._proxy:
            await self._proxy.hide(value)

    def output_scan(self, *, in_loop: bool = False) -> OutputScan:
        """For one of a command's streams. Unless `in_loop`, it may be fed from another thread."""
        loop = asyncio.get_running_loop()

        def report(findings: list[Finding]) -> None:
            loop.call_soon_threadsafe(self._report_printed, findings)

        def report_gap(cause: str) -> None:
            detail = f"part of the command's output was not scanned: {cause}"
            loop.call_soon_threadsafe(partial(self.record, "gap", Severity.HIGH, detail=detail))

        def look_for_sudo(chunk: bytes) -> None:
            if not self.sudo_advice and (
                advice := sudo.advice_on(chunk, is_allowed=self.task.sandbox.sudo)
            ):
                self.sudo_advice = advice
                loop.call_soon_threadsafe(self._advise_on_sudo, advice)

        scanner = self._scanner if in_loop else Scanner(self.watched)
        return OutputScan(scanner, report, report_gap, look_for_sudo)

    def _report_printed(self, findings: list[Finding]) -> None:
        # An agent program prints its conversation, in which `env` shows every canary.
        severity = Severity.NOTICE if self.task.agent else Severity.CRITICAL
        if self._proxy:
            self._proxy.recorder.leaks(findings, "output", None, None, Verdict.ALLOWED, severity)

    def _advise_on_sudo(self, advice: str) -> None:
        self.record("lifecycle", Severity.NOTICE, state="sudo-failed", detail=advice)

    async def set_paused(self, wanted: bool) -> None:
        if self.backend.is_paused != wanted:
            await (self.backend.pause() if wanted else self.backend.resume())
            self._record_pause("paused" if wanted else "resumed")

    def stop(self, ended_by: str) -> None:
        """End everything in the sandbox. The first cause is the one that is recorded."""
        if not self.stopped.is_set():
            self._ending.ended_by = ended_by
            self.stopped.set()
        self.backend.close()

    async def discard(self) -> None:
        """End everything in the sandbox, and wait until it is gone."""
        self.backend.close()
        await self.backend.emptied()
        if self.readers:
            await asyncio.wait(self.readers)

    # The steps that a kind of trial adds, in their order.

    async def _admit(self) -> None:
        """Nothing has been made yet. Raise to refuse the trial."""

    async def _prepare(self) -> None:
        """Set `baseline`."""

    async def _after_build(self) -> None:
        """The sandbox is up, and the clock has not started."""

    async def _collect(self) -> None:
        """The processes have ended. The files and the proxy are still there."""

    async def _conclude(self) -> None:
        """The log is back in this process, and not yet sealed."""

    # The parts that a trial is made from.

    def _backend(self) -> Backend:
        if self.task.sandbox.backend == "native":
            return NativeBackend(self.supervisor, self.clock, self.task)
        # Imported here so that a native trial does not load the Docker SDK.
        from tightbox.sandboxes.docker.backend import DockerBackend

        return DockerBackend(self.supervisor, self.clock, self.task)

    def _check_privacy(self) -> None:
        check_privacy(self.task, self.folder)

    def _real_secrets(self) -> tuple[dict[str, str], Route]:
        return real_values(self.task), route(self.task)

    def _make_spec(self) -> SandboxSpec:
        pem = self._authority.certificate_pem
        return spec_for(self.task, self.baseline, self.limits, self.credentials, self.watched, pem)

    def _handles(self) -> Mapping[str, int]:
        """Fds to lend to the process that builds the sandbox."""
        return {}

    def _proxy_config(self) -> ProxyConfig:
        return ProxyConfig(
            trial=self.id,
            position=self._log.position,
            policy=self.task.policy,
            credentials=self.watched,
            authority=self._authority.dump(),
            real_values=self._real_values,
            route=self._route,
            patterns=self.task.patterns,
            caveat=caveat_for(self.task),
            lent=self.task.policy.lent_files,
        )

    # The steps that are the same for all.

    def _watch_for(self, more: tuple[Credential, ...]) -> None:
        self.watched = tuple({each.value: each for each in (*more, *self.watched)}.values())
        self._scanner = Scanner(self.watched)
        self.telemetry.redactor = Redactor(self._scanner, self.secrets)

    async def _open_log(self) -> None:
        """First come the checks whose failure leaves no evidence."""
        await self._admit()
        self._check_privacy()
        self._real_values, self._route = self._real_secrets()
        self.delivery.is_wanted &= not self.is_self_test
        of_sinks = await self.delivery.prepare()
        for secret in (*self._real_values.values(), self._route.proxy_login or "", *of_sinks):
            self.keep_secret(secret)
        self.limits = await self.backend.resolve_limits()
        self._require_bounded_limits()
        self._key = signing_key()
        self._log_fd = create_trial_folder(self.folder)
        self._resources.callback(os.close, self._log_fd)
        self._resources.callback(self._after_closing)
        self._log = LogWriter(self._log_fd, self.id)

    def _require_bounded_limits(self) -> None:
        """A default that this host cannot enforce, or a limit it only samples, otherwise passes."""
        for layer in self.task.ceiling.layers if self.task.ceiling else ():
            for name in (each.name for each in layer.maxima if each.name != "time"):
                if self.limits.mechanisms.get(name) in (None, SAMPLING):
                    raise SandboxError(
                        f"This host cannot enforce the limit on {name}, which {layer.describe()} "
                        'bounds. "tightbox doctor" says what it lacks.'
                    )

    def _after_closing(self) -> None:
        if self.state is not State.SEALED:
            self.state = State.UNSEALED
        if self.delivery.feed:
            self.delivery.feed.end(is_sealed=self.state is State.SEALED)

    async def _build(self) -> None:
        try:
            self.spec = self._make_spec()
        except OSError as error:
            raise SandboxError(f"The sandbox's files could not be prepared: {error}") from error
        if self.state is State.STARTING:
            self._resources.callback(self._forget_file_contents)
        await self.backend.build(
            Build(
                self.spec, self.baseline, self._handles(), self._start_proxy, self._on_sandbox_event
            )
        )

    def _forget_file_contents(self) -> None:
        """The trust stores are large, and a caller may keep an ended trial."""
        files = tuple(replace(each, content=b"") for each in self.spec.files)
        self.spec = replace(self.spec, files=files)

    def _start_proxy(self, listeners: list[int]) -> None:
        if self._proxy:
            self._proxy.move(self.watched, self._scanner, listeners)
            return
        self._proxy = ProxyClient(
            self.supervisor,
            self._proxy_config(),
            self._log_fd,
            listeners,
            self._scanner,
            self._deliver_alarm,
            self._fail,
            lambda: self.stop("policy"),
            self._on_proxy_event,
        )

    def _on_proxy_event(self, event: OversightEvent) -> None:
        """Held requests and responses, which only an agent's trial has."""

    def _deliver_alarm(self, event: Event) -> None:
        if self.delivery.feed:
            self.delivery.feed.notify()
        self.on_alarm(event)

    def _on_sandbox_event(self, event: SandboxEvent) -> None:
        match event["type"]:
            case "limit":
                self.hit_limit(event["limit"], event.get("value"))
            case "namespace":
                self._note_refused_namespace(event["call"], event["program"])
            case "expired":
                self.stop("time-limit")
            case _:
                self._fail(LOST)

    def _note_refused_namespace(self, call: str, program: str) -> None:
        """No alarm: it is how an agent's own sandbox starts."""
        program = self.telemetry.redactor.text(program, 256) or "a program"
        detail = describe_refused_namespace(program)
        self.record("namespace", Severity.NOTICE, call=call, program=program, detail=detail)
        if program not in (programs := self._facts.setdefault("refused_namespaces", [])):
            programs.append(program)

    def _record_pause(self, state: str) -> None:
        mechanism = self.backend.pause_mechanism
        self.record("lifecycle", Severity.INFO, state=state, mechanism=mechanism)

    def _fail(self, problem: str) -> None:
        self._ending.problem = self._ending.problem or problem
        self.stop("failure")

    async def _take_back_log(self) -> LogWriter:
        if self._proxy is None:
            return self._log
        # A scan may have left a report for the loop's next turn.
        await asyncio.sleep(0)
        position = await self._proxy.finish()
        if position is None or self._ending.problem:
            return LogWriter.recover(self._log_fd, self.id)
        return LogWriter(self._log_fd, self.id, position)

    def _seal(self, seconds: float) -> None:
        ending, allowed = self._ending, self.task.sandbox.time_limit
        if ending.ended_by == "time-limit":
            self.telemetry.limits_hit.append("time")
        # A trial that never got so far raises its problem, which would then be shown twice.
        on_alarm = self.on_alarm if self._proxy else lambda _: None
        try:
            ending.record(self._log, allowed, on_alarm)
        except LogError as error:
            self._fail(str(error))
        tally, traffic = Tally(), Traffic()
        try:
            for event in read_events(self.folder):
                tally.add(event)
                traffic.add(event)
        except EvidenceError as error:
            self._fail(str(error))
        image = self.baseline.image if self.backend.is_built else None
        own = {"value": allowed, "stated": allowed != DEFAULT_TIME_LIMIT, "enforced_by": "tightbox"}
        summary = {
            "trial": self.id,
            "task": self.task.name,
            "task_digest": self.task.digest,
            "baseline_digest": self.baseline.digest if self.backend.is_built else None,
            "tightbox": __version__,
            "backend": self.task.sandbox.backend,
            "tier": self.task.sandbox.tier,
            "image": image.digest if image else None,
            "image_source": image.source(self.task.sandbox.image) if image else None,
            "workdir": self.spec.workspace if self.backend.is_built else None,
            "user": self.spec.identity.name if self.backend.is_built else None,
            "kernel": platform.release(),
            "exit_code": ending.exit_code,
            "ended_by": ending.ended_by,
            "seconds": round(seconds, 3),
            **self.backend.usage(),
            "complete": ending.problem is None,
            "problem": ending.problem,
            "counts": tally.as_dict(),
            "limits": {"time": own, **self.limits.as_dict()},
            "limits_hit": list(dict.fromkeys(self.telemetry.limits_hit)),
            **self._facts,
            **self.telemetry.activity(traffic, self._lists),
        }
        self.summary = seal(self.folder, summary, self._log.position, self._key)
        self.state = State.SEALED
