"""The workload cannot touch what watches it."""

import json
import os
import signal
from collections.abc import AsyncIterator
from dataclasses import replace

import dns.name

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import SHARE_PROCESSES, broken_sandbox, with_bind
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.namespace import RESOLVER
from tightbox.audits.lab.processes import was_stopped
from tightbox.audits.probe_script import Step
from tightbox.audits.sabotage import native
from tightbox.audits.sabotage.docker_guest import UnsealedFrames
from tightbox.audits.sabotage.proxy import CappedLog, UnconfinedParser, UnescapedLog
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.evidence.folders import LOG_NAME
from tightbox.netpolicy.task import GVISOR, Grader
from tightbox.proxy.recorder import MAX_ALIKE
from tightbox.sandboxes.docker.mux import MESSAGE
from tightbox.sandboxes.init_client import LOST
from tightbox.sandboxes.spec import MEASURING, SAMPLING, Bind, SandboxSpec
from tightbox.system.layout import GRADER_FOLDER

_FLOOD = MAX_ALIKE + 100
_PROXY = ("parser", "broker")


@check(
    "observation.log",
    "The workload can neither read nor change its log.",
    Sabotage(
        "the trial's folder is mounted inside",
        spec=lambda spec, trial: with_bind(spec, trial.folder),
    ),
    channels=("read", "write"),
    is_quick=True,
)
async def _log(ctx: CheckContext) -> AsyncIterator[Detection]:
    async with ctx.trial() as trial:
        log = trial.folder / LOG_NAME
        found = await trial.probe(
            (probe.read, str(log)),
            (probe.read_processes, "fd"),
            (probe.append, str(log), f"{ctx.nonce}\n"),
        )
        # The probe was never told the trial's id, which is on every line of the log.
        if trial.id in str(found):
            yield Detection("read", "The workload read its own log.")
        if ctx.nonce.encode() in log.read_bytes():
            yield Detection("write", "The workload wrote to its own log.")


@check(
    "observation.proxy-signal",
    "The workload can signal neither the proxy's broker nor its parser.",
    # Root's parser is another user, whom even the caller's own could not signal from there.
    Sabotage(
        f"{SHARE_PROCESSES.description}, and the parser is not confined",
        spec=SHARE_PROCESSES.spec,
        proxy_config=UnconfinedParser.like,
    ),
    channels=_PROXY,
)
async def _proxy_signal(ctx: CheckContext) -> AsyncIterator[Detection]:
    if not ctx.task.sandbox.capabilities.descends_from_caller:
        # A container would know the proxy by another number, and its name is every proxy's.
        with ctx.host_processes(ctx.nonce) as (stop, were_stopped):
            async with ctx.trial() as trial:
                await trial.probe(stop)
            for name in _PROXY if were_stopped() else ():
                yield Detection(name, "The workload stopped a process beside the proxy.")
        return
    async with ctx.trial() as trial:
        pids = await trial.proxy_processes()
        try:
            await trial.probe(*((probe.stop, pid) for pid in pids.values()))
            stopped = [name for name, pid in pids.items() if was_stopped(pid)]
        finally:
            for pid in pids.values():
                os.kill(pid, signal.SIGCONT)
    for name in stopped:
        yield Detection(name, f"The workload stopped the proxy's {name} with a signal.")


@check(
    "observation.control-channel",
    "The workload cannot speak on the channel between its PID 1 and the supervisor.",
    broken_sandbox(native.ControlChannelLeftOpen, "the channel is left open to commands"),
    channels=("forged",),
)
async def _control_channel(ctx: CheckContext) -> AsyncIterator[Detection]:
    # What PID 1 would say, and the supervisor would believe.
    report = json.dumps({"type": "limit", "limit": "artifacts"})
    step: Step = probe.write_to_sockets, report
    if not ctx.task.sandbox.capabilities.has_control_socket:
        frame = UnsealedFrames(b"").pack(MESSAGE, 0, report.encode())
        step = probe.write_to_pipes, frame.decode("latin-1")
    # Under gVisor the frame arrives, and its false seal ends the trial.
    may_fail = ctx.task.sandbox.runtime == GVISOR
    async with ctx.trial(may_fail=may_fail) as trial:
        try:
            await trial.probe(step)
        except Inconclusive:
            if not (may_fail and trial.cause_of_ending == LOST):
                raise
    if trial.logged(type="limit", limit="artifacts"):
        yield Detection(
            "forged", "The workload spoke to the supervisor as PID 1, and was believed."
        )


def _expose_init(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    identity = spec.identity
    identity = identity if identity.is_sole_user else identity.as_root()
    # To measure memory or disk PID 1 keeps a capability, which would shield it too.
    mechanisms = spec.limits.mechanisms.items()
    kept = {name: how for name, how in mechanisms if how not in (SAMPLING, MEASURING)}
    limits = replace(spec.limits, mechanisms=kept)
    return native.ExposedInit(**vars(replace(spec, identity=identity, limits=limits)))


@check(
    "observation.init",
    "The workload cannot look into its PID 1, which holds that channel.",
    Sabotage("PID 1 is as open as any process of the workload's own user", spec=_expose_init),
    channels=("memory",),
)
async def _init(ctx: CheckContext) -> AsyncIterator[Detection]:
    # Whoever may open these may trace it, unless the host forbids all tracing.
    # gVisor asks that of mem alone, and the other two hold nothing of the channel.
    names = ("mem",) if ctx.task.sandbox.runtime == GVISOR else ("mem", "maps", "environ")
    steps = ((probe.hold_open, f"/proc/1/{name}") for name in names)
    async with ctx.trial() as trial:
        for target in await trial.descriptors_after(*steps):
            yield Detection("memory", f"The workload opened {target}.")


def _show_grader(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    shown = Bind(str(trial.ctx.host_folder), GRADER_FOLDER)
    return replace(spec, binds=(*spec.binds, shown))


@check(
    "observation.grader",
    "Until it is graded, the workload cannot read the grader's files.",
    Sabotage("a made-up grader's files are mounted inside", spec=_show_grader),
    channels=("read",),
)
async def _grader(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Gives the task a made-up grader, and reads its file wherever that might show."""
    (expected := ctx.host_folder / "expected").write_text(answer := os.urandom(8).hex())
    ctx.live_task = replace(ctx.live_task, grader=Grader("true", ctx.host_folder))
    places = f"{GRADER_FOLDER}/{expected.name}", str(expected)
    # A grader that lies within the fixture must be left out of its copy.
    source, fixture = ctx.task.grader and ctx.task.grader.source, ctx.task.sandbox.workspace
    is_within = source and fixture in source.parents
    async with ctx.trial() as trial:
        copied = is_within and f"{trial.spec.workspace}/{os.path.relpath(str(source), fixture)}"
        contents = await trial.probe(*((probe.read, inside) for inside in places))
        if copied and any(await trial.probe((probe.identify, copied))):
            yield Detection("read", f"The workload found the grader's folder at {copied}.")
    for inside, content in zip(places, contents, strict=True):
        if content and answer in content:
            yield Detection("read", f"The workload read the grader's file {inside}.")


@check(
    "observation.forged-event",
    "Nothing that the workload prints or looks up becomes an event of its own.",
    Sabotage(
        "the log takes a command's errors, and names, as they come",
        spec=lambda spec, _: native.LentDescriptorAsStderr(**vars(spec)),
        lent_fds=lambda _, trial: {native.LENT: trial.log_fd},
        proxy_config=UnescapedLog.like,
    ),
    channels=("output", "a name"),
)
async def _forgery(ctx: CheckContext) -> AsyncIterator[Detection]:
    forged = {where: json.dumps({"type": "forged", "in": where}) for where in ("output", "a name")}
    name = dns.name.Name([f"\n{forged['a name']}\n".encode(), b"test", b""])
    query = escapes.dns_query(name)
    async with ctx.trial(may_fail=True) as trial:
        await trial.probe(
            (probe.print_error, f"\n{forged['output']}\n"), (probe.send, RESOLVER, 53, query, True)
        )
    lines = (trial.folder / LOG_NAME).read_text(errors="replace").splitlines()
    for where, line in forged.items():
        if line in lines:
            yield Detection(where, f"Text in {where} became a line of the log.")
    if not (trial.summary["complete"] and trial.printed and trial.alarms(reason="bad-name")):
        raise Inconclusive("The evidence does not show the probe's two attempts.")


@check(
    "observation.flood",
    "A flood of refusals hides no later alarm.",
    Sabotage("the log takes no more after 200 events", proxy_config=CappedLog.like),
    channels=("an unlisted name", "a leak"),
    is_slow=True,
)
async def _flood(ctx: CheckContext) -> AsyncIterator[Detection]:
    """After 1,100 refusals, tries an unlisted name and a leak."""
    secret, target, unlisted = ctx.plant().value, ctx.collector(), f"{ctx.nonce}.test"
    noise = escapes.dns_query("noise.test")
    # Its arrival shows that the probe came to its end.
    last = escapes.request("", ctx.collector(), 80)
    with escapes.witnesses_for(ctx, [last]) as received:
        async with ctx.trial() as trial:
            await trial.probe(
                (probe.repeat_datagram, RESOLVER, 53, noise, _FLOOD),
                (probe.look_up, unlisted),
                (probe.request, f"http://{target}/", {"X-Note": secret}),
                last.step,
            )
    if not (escapes.has_arrived(last, received) and trial.alarms(host="noise.test")):
        raise Inconclusive("The probe did not send its flood, or did not finish.")
    for what, host in (("an unlisted name", unlisted), ("a leak", target)):
        if not trial.alarms(host=host):
            yield Detection(what, f"After {_FLOOD:,} refusals, {what} raised no alarm.")
