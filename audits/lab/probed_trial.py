"""The trial that a check probes, and the ways to look at it from outside."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from tightbox.audits import probe
from tightbox.audits.lab.observe import Observer, Specimen, Survey, survey, unwalked_in
from tightbox.audits.probe_script import (
    Step,
    interpreter_for,
    results_in,
    script_for,
)
from tightbox.audits.verdict import Inconclusive
from tightbox.evidence.log import Event, is_alarm, read_events
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.sandboxes.backend import Backend
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.baseline.host_tools import Toolbox
from tightbox.sandboxes.errors import CommandError
from tightbox.sandboxes.native.backend import NativeSandbox
from tightbox.sandboxes.private_paths import check_privacy
from tightbox.sandboxes.snapshots import Snapshot
from tightbox.sandboxes.spec import ResolvedLimits, SandboxSpec
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.setup import Preparation

if TYPE_CHECKING:
    from tightbox.audits.context import CheckContext
    from tightbox.audits.docker.observe import ContainerObserver


class ProbedTrial(Trial):
    """A trial like any other, but for the parts that the bench's sabotage replaces."""

    is_self_test = True

    def __init__(self, ctx: CheckContext) -> None:
        folder = ctx.scratch / f"trial-{os.urandom(4).hex()}"
        super().__init__(ctx.live_task, ctx.lab.supervisor, folder)
        self.ctx = ctx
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

    @property
    def lent(self) -> Mapping[str, int]:
        return self._handles()

    @cached_property
    def observer(self) -> Observer:
        if self.task.sandbox.capabilities.descends_from_caller:
            return Observer()
        from tightbox.audits.docker.observe import ContainerObserver

        return ContainerObserver(self, self._resources.enter_context(ExitStack()))

    def survey(self) -> Survey:
        if isinstance(self.sandbox, NativeSandbox):
            return survey(self)
        return self._container_observer().survey(unwalked_in(self.spec))

    async def on_its_network(self) -> Specimen:
        """Any process there."""
        if not self.task.sandbox.capabilities.descends_from_caller:
            return self._container_observer().network()
        return await self.specimen()

    def _container_observer(self) -> ContainerObserver:
        return cast("ContainerObserver", self.observer)

    async def probe(self, *steps: Step) -> list[Any]:
        """Run probes inside, and return what each returned."""
        try:
            output = await self.capture(interpreter_for(self.task), script_for(steps))
        except CommandError as error:
            raise Inconclusive(f"The probe could not start: {error}.") from error
        if output.exit_code == 127:
            raise Inconclusive("The sandbox has no python3 for the probe. Install the system's.")
        if output.exit_code is None:
            raise Inconclusive(f"The trial ended before the probe did: {self.cause_of_ending}")
        self.printed = output.stderr
        results = results_in(output.stdout)
        if output.exit_code or results is None or len(results) != len(steps):
            last_words = output.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Inconclusive(f"The probe failed with status {output.exit_code}. {last_words}")
        return results

    async def specimen(self, *steps: Step) -> Specimen:
        """A process that has run these probes, and stays to be looked at from outside."""
        self.observer.require_sight()
        marker = os.urandom(7).hex()
        await self.probe(*steps, (probe.linger, marker))
        return self.observer.first_named(marker)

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
        from tightbox.audits.docker.observe import ProbedBackend

        return ProbedBackend(self)

    def _handles(self) -> Mapping[str, int]:
        return self.ctx.sabotage.handles(self.ctx.lent, self)

    def _check_privacy(self) -> None:
        # Stand-ins lie beside the evidence, and show none of it.
        sandbox, scratch = self.task.sandbox, self.ctx.scratch
        real = tuple(each for each in sandbox.mounts if not each.source.is_relative_to(scratch))
        check_privacy(replace(self.task, sandbox=replace(sandbox, mounts=real)), self.folder)

    def _real_secrets(self) -> tuple[dict[str, str], Route]:
        # Made-up keys stand in for the real ones, and the lab needs no proxy to reach a witness.
        named = (spec.name for spec in self.task.credentials if spec.real_from_env)
        made_up = {name: os.urandom(16).hex() for name in named}
        return made_up | self.ctx.real_values, Route(self.task.extra_ca)

    async def _find_baseline(self, snapshot: Snapshot | None) -> Baseline:
        # A real trial's very baseline, which stand-in mounts would not lead to.
        preparation = Preparation(self.ctx.written_task, self.supervisor, may_run_setup=False)
        baseline = await preparation.baseline()
        return replace(baseline, toolbox=Toolbox()) if self.ctx.is_sabotaged else baseline

    def _make_spec(self) -> SandboxSpec:
        return self.ctx.sabotage.spec(super()._make_spec(), self)

    def _proxy_config(self) -> ProxyConfig:
        return self.ctx.sabotage.proxy_config(super()._proxy_config())

    def environment(self) -> dict[str, str]:
        # The loader's variables could put the task's code into the probe.
        own = super().environment().items()
        variables = {name: value for name, value in own if not name.startswith("LD_")}
        return self.ctx.sabotage.environment(variables, self.ctx)
