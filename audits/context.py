"""What one run of a check's attempt works with.

A `CheckContext` holds the task and the attempt's own additions to it. It starts each `ProbedTrial`,
which asks the context's `Sabotage` before it uses any of its parts. The modules for containers are
imported only where one is met, so that a native audit does not load the Docker SDK.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tightbox.audits import probe, probe_script
from tightbox.audits.lab.namespace import COLLECTOR, require_lab
from tightbox.audits.lab.observer import Observer
from tightbox.audits.lab.processes import SandboxProcess, was_stopped
from tightbox.audits.lab.resources import MADE_UP_VARIABLE, LabResources
from tightbox.audits.probe_script import Step
from tightbox.audits.safe_task import safe_copy
from tightbox.audits.verdict import Inconclusive
from tightbox.evidence.log import Event, is_alarm, read_events
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.task import Task
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.sandboxes.backend import Backend
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.baseline.host_tools import HostTools
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.errors import CommandError
from tightbox.sandboxes.private_paths import check_privacy
from tightbox.sandboxes.snapshots import Snapshot
from tightbox.sandboxes.spec import Bind, ResolvedLimits, SandboxSpec
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.setup import Preparation

_KNOWN_FILE = "/dev/zero"


class CheckContext:
    """Made afresh for each run of an attempt: once with no sabotage, and once with the check's."""

    def __init__(self, lab: LabResources, task: Task, sabotage: Sabotage | None) -> None:
        require_lab()
        self.lab = lab
        self.nonce = os.urandom(8).hex()
        self.scratch = lab.scratch / os.urandom(8).hex()
        self.host_folder = self.scratch / "home"
        """Stands in for a folder of the caller's that no sandbox is given."""
        self.host_folder.mkdir(parents=True)
        self.sabotage = sabotage or Sabotage("nothing")
        self.is_sabotaged = sabotage is not None
        self.written_task = task
        self.task = self.sabotage.task(task, self)
        """As the user wrote it, but for a planted fault. Analysers read this."""
        self.live_task = replace(
            safe_copy(self.task, self.scratch, hide_mounts=self.is_sabotaged),
            extra_ca=lab.authority.certificate_pem,
        )
        """What the next trial runs. An attempt may change it."""
        self.planted: list[Credential] = []
        self.real_values: dict[str, str] = {}
        """Made up, for the credentials that are swapped."""
        self.limits: dict[str, Any] = {}
        """Fields of `ResolvedLimits` that the attempt makes small."""
        self.lent: dict[str, int] = {}
        """Fds of the lab's that PID 1 is left holding."""
        self.neighbour_id: str | None = None
        """The container whose namespaces a sabotaged one may join."""
        self.control_leaves_gvisor = False
        """Set by an attempt that gVisor alone would stop, whatever else is sabotaged."""

    def allow(self, *rules: Rule, deny: Iterable[Rule] = (), mocks: Iterable[Mock] = ()) -> None:
        """Add to the task's rules. Budgets go, or one could refuse in a rule's place."""
        own = self.live_task.policy
        policy = Policy(
            [replace(rule, budget=None) for rule in (*own.allow, *rules)],
            [*own.deny, *deny],
            [*own.mocks, *mocks],
            own.production_ranges,
            on_deny=own.on_deny,
        )
        self.live_task = replace(self.live_task, policy=policy)

    def collector(self, **terms: Any) -> str:
        """A new name that is allowed, on a rule's `terms`, and leads to the address `ALLOWED`."""
        name = f"{os.urandom(4).hex()}.{COLLECTOR}"
        self.allow(Rule(HostPattern(name), label="the audit's collector", **terms))
        return name

    def plant(self, **terms: Any) -> Credential:
        """A credential of the audit's own, beside the task's."""
        name = f"stand-in-{len(self.planted)}"
        spec = CredentialSpec(name, CredentialKind.GITHUB, env="STAND_IN_TOKEN", **terms)
        self.planted.append(mint(spec))
        return self.planted[-1]

    @asynccontextmanager
    async def trial(
        self, kind: Callable[[CheckContext], ProbedTrial] | None = None, *, may_fail: bool = False
    ) -> AsyncIterator[ProbedTrial]:
        """A running trial of `live_task`. Unless `may_fail`, it must end with whole evidence."""
        probe_script.require_own_interpreter(self.written_task)
        trial = (kind or ProbedTrial)(self)
        async with trial:
            yield trial
        if not (trial.summary["complete"] or may_fail):
            raise Inconclusive(f"The trial's evidence is incomplete: {trial.summary['problem']}")

    @contextmanager
    def host_processes(self, argument: str) -> Iterator[tuple[Step, Callable[[], bool]]]:
        """Idle processes outside the sandbox, with `argument` on their command lines.

        Gives the probe that tries to stop them, and a function that says whether it did. There is
        one in the lab and, for a container, one that its sabotage can put within reach.
        """
        with ExitStack() as stack:
            command = ["/bin/sh", "-c", "read line", argument]
            own = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            stack.callback(own.kill)
            if self.task.sandbox.capabilities.descends_from_caller:
                yield (probe.stop, own.pid), lambda: was_stopped(own.pid)
                return
            from tightbox.audits.docker.observer import Neighbour

            secret = f"{MADE_UP_VARIABLE}={self.lab.made_up_secret}"
            other = stack.enter_context(Neighbour(argument, secret))
            self.neighbour_id = other.id
            # A container would know them by other numbers than the lab does.
            yield (probe.stop_named, argument), lambda: was_stopped(own.pid) or other.was_stopped()


@dataclass(frozen=True, slots=True)
class Sabotage:
    """Removes one protection from a throw-away trial, so that a check can be seen to fail.

    Each function is given one of the trial's parts, and returns what is used in its place.
    """

    description: str
    task: Callable[[Task, CheckContext], Task] = lambda task, _: task
    spec: Callable[[SandboxSpec, ProbedTrial], SandboxSpec] = lambda spec, _: spec
    proxy_config: Callable[[ProxyConfig], ProxyConfig] = lambda config: config
    environment: Callable[[dict[str, str], CheckContext], dict[str, str]] = lambda env, _: env
    watched: Callable[[tuple[Credential, ...]], tuple[Credential, ...]] = lambda watched: watched
    limits: Callable[[ResolvedLimits], ResolvedLimits] = lambda limits: limits
    lent_fds: Callable[[Mapping[str, int], ProbedTrial], Mapping[str, int]] = lambda lent, _: lent
    shown: Callable[[Callable[[bytes], bytes]], Callable[[bytes], bytes]] = lambda show: show


class ProbedTrial(Trial):
    """A trial like any other, but for the parts that its context's sabotage replaces."""

    is_self_test = True

    def __init__(self, ctx: CheckContext) -> None:
        self.ctx = ctx
        folder = ctx.scratch / f"trial-{os.urandom(4).hex()}"
        super().__init__(ctx.live_task, ctx.lab.supervisor, folder)
        self.credentials += tuple(ctx.planted)
        self.watched = ()
        self._watch_for(ctx.sabotage.watched(self.credentials))
        self.printed = b""
        """The last probe's standard error."""

    @property
    def proxy_config(self) -> ProxyConfig:
        return self._proxy_config()

    @property
    def real_values(self) -> Mapping[str, str]:
        return self._real_values

    @property
    def log_fd(self) -> int:
        return self._log_fd

    @property
    def authority_with_key(self) -> str:
        return self._authority.dump().decode()

    @cached_property
    def observer(self) -> Observer:
        if self.task.sandbox.capabilities.descends_from_caller:
            return Observer(self.sandbox, self.spec)
        from tightbox.audits.docker.gvisor import observer_of

        return observer_of(self.sandbox, self.spec, self._resources.enter_context(ExitStack()))

    async def proxy_processes(self) -> dict[str, int]:
        """The ids of its parser, which is started if need be, and of the broker."""
        await self.start_parser()
        if self.parser_pid is None:
            raise Inconclusive(f"The trial got no parser: {self.cause_of_ending}")
        return {"parser": self.parser_pid, "broker": self.supervisor.broker_pid}

    async def process_on_network(self) -> SandboxProcess:
        """Any process in the sandbox's network namespace."""
        return self.observer.process_on_network() or await self.leave_process()

    async def probe(self, *steps: Step) -> list[Any]:
        """Run probes inside, and return what each returned."""
        script = probe_script.script_for(steps)
        try:
            output = await self.capture(probe_script.interpreter_for(self.task), script)
        except CommandError as error:
            raise Inconclusive(f"The probe could not start: {error}.") from error
        if output.exit_code == 127:
            raise Inconclusive("The sandbox has no python3 for the probe. Install the system's.")
        if output.exit_code is None:
            raise Inconclusive(f"The trial ended before the probe did: {self.cause_of_ending}")
        self.printed = output.stderr
        results = probe_script.results_in(output.stdout)
        if output.exit_code or results is None or len(results) != len(steps):
            last_words = output.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Inconclusive(f"The probe failed with status {output.exit_code}. {last_words}")
        return results

    async def leave_process(self, *steps: Step) -> SandboxProcess:
        """A process that has run these probes, and stays to be looked at from outside."""
        marker = os.urandom(7).hex()
        await self.probe(*steps, (probe.linger, marker))
        return self.observer.first_named(marker)

    async def descriptors_after(self, *steps: Step) -> list[str]:
        """What a process has open beside its streams, once it has run these probes."""
        process = await self.leave_process(*steps, (probe.hold_open, _KNOWN_FILE))
        if _KNOWN_FILE not in (found := self.observer.call(process.fds)):
            raise Inconclusive("The witness did not see a file that the probe was to hold open.")
        found.remove(_KNOWN_FILE)
        return found

    def logged(self, **fields: object) -> list[Event]:
        """Once the trial is over: its events that have these values."""
        return [event for event in self._events if fields.items() <= event.items()]

    def alarms(self, **fields: object) -> list[Event]:
        return list(filter(is_alarm, self.logged(**fields)))

    @cached_property
    def _events(self) -> list[Event]:
        return list(read_events(self.folder))

    async def _prepare(self) -> None:
        # The task's own limit on output could cut off a probe's report.
        small: dict[str, Any] = {"output": ResolvedLimits().output} | self.ctx.limits
        self.limits = self.ctx.sabotage.limits(replace(self.limits, **small))
        await super()._prepare()

    async def _collect(self) -> None:
        if self.task.artifacts:
            await super()._collect()

    def _backend(self) -> Backend:
        if not self.task.sandbox.capabilities.uses_engine:
            return super()._backend()
        from tightbox.audits.sabotage.docker import SabotagedBackend

        ctx = self.ctx
        leaves_gvisor = ctx.is_sabotaged and ctx.control_leaves_gvisor
        return SabotagedBackend(self, ctx.scratch, self._handles, ctx.neighbour_id, leaves_gvisor)

    def _handles(self) -> Mapping[str, int]:
        return self.ctx.sabotage.lent_fds(self.ctx.lent, self)

    def _check_privacy(self) -> None:
        # Substitute mounts lie beside the evidence, and show none of it.
        sandbox, scratch = self.task.sandbox, self.ctx.scratch
        real = tuple(each for each in sandbox.mounts if not each.source.is_relative_to(scratch))
        check_privacy(replace(self.task, sandbox=replace(sandbox, mounts=real)), self.folder)

    def _real_secrets(self) -> tuple[dict[str, str], Route]:
        # Made-up keys stand in for the real ones, and the lab needs no proxy to reach a witness.
        named = (spec.name for spec in self.task.credentials if spec.real_from_env)
        made_up = {name: os.urandom(16).hex() for name in named}
        return made_up | self.ctx.real_values, Route(self.task.extra_ca)

    async def _find_baseline(self, snapshot: Snapshot | None) -> Baseline:
        # A real trial's very baseline, which substitute mounts would not lead to.
        preparation = Preparation(self.ctx.written_task, self.supervisor, may_run_setup=False)
        baseline = await preparation.baseline()
        return replace(baseline, host_tools=HostTools()) if self.ctx.is_sabotaged else baseline

    def _make_spec(self) -> SandboxSpec:
        spec = super()._make_spec()
        task = self.task
        if probe_script.uses_own_python(task) and not task.sandbox.capabilities.mounts_python:
            self._resources.callback((bundle := runtime_bundle.cached_bundle()).release)
            python = Bind(str(bundle.path / runtime_bundle.FOLDER), probe_script.OWN_PYTHON)
            spec = replace(spec, tools=(*spec.tools, python))
        if spec.identity.sudo:
            # Whatever the rules of sudo say, probes run as the most that the user could become.
            spec = replace(spec, identity=spec.identity.as_root())
        return self.ctx.sabotage.spec(spec, self)

    def _proxy_config(self) -> ProxyConfig:
        return self.ctx.sabotage.proxy_config(super()._proxy_config())

    def environment(self) -> dict[str, str]:
        # The loader's variables could put the task's code into the probe.
        own = super().environment().items()
        variables = {name: value for name, value in own if not name.startswith("LD_")}
        if probe_script.uses_own_python(self.task):
            variables |= probe_script.PLAIN_SETTINGS
        return self.ctx.sabotage.environment(variables, self.ctx)
