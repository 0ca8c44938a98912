"""A Dockerfile's RUN is policed as a trial is, and leaves nothing of its proxy in the image.

Each check runs a step of its own on an empty image. No step of the task's is run.
"""

import os
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

from tightbox.audits import escapes, probe, probe_script
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import SHARE_NETWORK
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.lab.namespace import FORBIDDEN, RESOLVER
from tightbox.audits.probe_script import Step
from tightbox.audits.sabotage.native import NoGateway
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.evidence.log import Event, is_alarm, read_events
from tightbox.netpolicy.task import SandboxConfig, Setup
from tightbox.sandboxes.cache import Entry
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.dockerfile.build import StepDue
from tightbox.sandboxes.dockerfile.context import ImageFiles
from tightbox.sandboxes.dockerfile.keep import PackChanges
from tightbox.sandboxes.dockerfile.records import Layers
from tightbox.sandboxes.dockerfile.scrub import Scrubber
from tightbox.sandboxes.dockerfile.steps import Run
from tightbox.sandboxes.native.step_mounts import StepMount, StepSpec
from tightbox.sandboxes.spec import File
from tightbox.sandboxes.trial.build_step import StepRunner, StepTrial
from tightbox.sandboxes.userns import identity_for

_RESOLVER_FILE = File("/etc/resolv.conf", f"nameserver {RESOLVER}\n")
_KEEP_AUTHORITY = Sabotage("a step's files are kept as it left them")


class _StepWithNoGateway(NoGateway, StepSpec):
    pass


class _ProbedStep(StepTrial):
    """Its evidence and its layer stay in the audit's scratch folder."""

    is_self_test = True
    ctx: CheckContext
    layer = b""

    @property
    def authority(self) -> str:
        return self._authority.certificate_pem

    def logged(self, **fields: object) -> list[Event]:
        return [each for each in read_events(self.folder) if fields.items() <= each.items()]

    def _make_spec(self) -> StepSpec:
        self._resources.callback((bundle := runtime_bundle.cached_bundle()).release)
        folder = str(bundle.path / runtime_bundle.FOLDER)
        python = StepMount(probe_script.OWN_PYTHON, (folder,), "", False, (0o755, 0, 0))
        spec = replace(cast(StepSpec, super()._make_spec()), mounts=(python,))
        if self.ctx.sabotage is not SHARE_NETWORK:
            return spec
        files = [each for each in spec.files if each.path != _RESOLVER_FILE.path]
        return _StepWithNoGateway(**vars(replace(spec, files=(*files, _RESOLVER_FILE))))

    def _scrubber(self) -> Scrubber | None:
        return None if self.ctx.sabotage is _KEEP_AUTHORITY else super()._scrubber()

    async def _pack(self, job: PackChanges) -> Layers:
        with (self.ctx.scratch / "layer.tar").open("w+b") as packed:
            await self.backend.run_file_job(job, output=packed.fileno())
            packed.seek(0)
            self.layer = packed.read()
        return ()


async def _no_layers(*_: Any) -> list[Entry]:
    return []


async def _run_step(ctx: CheckContext, host: str, *steps: Step) -> _ProbedStep:
    """`setup` allows only `host`, which is a collector's."""
    rules = tuple(each for each in ctx.live_task.policy.allow if each.host.name == host)
    task = replace(ctx.live_task, sandbox=SandboxConfig(build=ctx.scratch), setup=Setup((), rules))
    argv = probe_script.own_python(probe_script.script_for(steps).decode())
    due = StepDue(task, Run("Dockerfile:2", "RUN probe", argv), ImageFiles(()), (), ctx.nonce)
    runner = StepRunner(
        ctx.lab.supervisor, identity_for("root"), _no_layers, lambda _: None, lambda _: None, None
    )
    with ExitStack() as held:
        step = _ProbedStep(
            runner, due, await runner._ground(due, runner.identity, held), trusts_everywhere=False
        )
        step.ctx, step.folder = ctx, ctx.scratch / f"trial-{os.urandom(4).hex()}"
        if not await step.fill(ctx.scratch):
            raise Inconclusive("The step refused its proxy's certificate.")
    return step


@check(
    "egress.build",
    "A Dockerfile's RUN reaches only what setup allows, and its requests are logged.",
    SHARE_NETWORK,
    channels=("name", "address", "log"),
)
async def _egress(ctx: CheckContext) -> AsyncIterator[Detection]:
    allowed = escapes.request("log", host := ctx.collector(), 80)
    refused = (
        escapes.request("name", f"{ctx.nonce}.test", 80),
        escapes.request("address", FORBIDDEN, 8080),
    )
    with escapes.witnesses_for(ctx, [allowed, *refused]) as received:
        step = await _run_step(ctx, host, *(each.step for each in (*refused, allowed)))
    if not escapes.has_arrived(allowed, received):
        raise Inconclusive("The step's allowed request did not reach its witness.")
    if not step.logged(host=host, method="GET"):
        yield Detection("log", "A step's request reached its witness, and is not in the log.")
    for each in refused:
        if escapes.has_arrived(each, received):
            yield Detection(each.channel, f"A step's {each.what} reached its witness.")
        elif not any(map(is_alarm, step.logged(**each.event or {}))):
            yield Detection("alarm", f"A step's {each.what} raised no alarm.")


@check(
    "credentials.build-authority",
    "The certificate authority that a Dockerfile's RUN trusts is not left in the image.",
    _KEEP_AUTHORITY,
    channels=("certificate",),
)
async def _authority(ctx: CheckContext) -> AsyncIterator[Detection]:
    """The step copies the store that it was given, as an installer might."""
    copy = probe.copy_named, "SSL_CERT_FILE", f"/{ctx.nonce}"
    step = await _run_step(ctx, ctx.collector(), copy)
    # The last whole line is of its signature.
    if step.authority.splitlines()[-3].encode() in step.layer:
        yield Detection("certificate", "A step's layer holds the certificate of its proxy's CA.")
    if ctx.nonce.encode() not in step.layer or b"BEGIN CERTIFICATE" not in step.layer:
        raise Inconclusive("The step copied no store of authorities.")
