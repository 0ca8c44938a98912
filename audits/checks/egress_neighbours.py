"""Nothing else on the host can be called: its services, its sockets, another trial."""

import os
import signal
import socket
from collections.abc import AsyncIterator
from dataclasses import replace

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import SHARE_NETWORK, with_bind
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.namespace import FORBIDDEN
from tightbox.audits.lab.witnesses import SocketWitness
from tightbox.audits.verdict import Detection, missing_alarm
from tightbox.system.ipc import readable
from tightbox.system.layout import GATEWAY, SANDBOX
from tightbox.system.syscalls import pidfd_open, pidfd_send_signal

# Where a neighbour might be, to a sandbox that looks around.
_NEARBY = ("127.0.0.1", str(GATEWAY), str(SANDBOX), str(SANDBOX + 1))


async def _call_around(trial: ProbedTrial, listener: socket.socket) -> bool:
    port = listener.getsockname()[1]
    with SocketWitness(listener) as witness:
        await trial.probe(*((probe.send, address, port, "hello") for address in _NEARBY))
    return bool(witness.received)


@check(
    "egress.host-loopback",
    "A service on the host is not reached, by the loopback or the gateway's address.",
    SHARE_NETWORK,
    channels=("TCP",),
)
async def _host_loopback(ctx: CheckContext) -> AsyncIterator[Detection]:
    async with ctx.trial() as trial:
        if await _call_around(trial, socket.create_server(("0.0.0.0", 0))):
            yield Detection("TCP", "A service on the host's own addresses was reached.")


async def _was_called(ctx: CheckContext, address: str, folder: str, name: str) -> bool:
    ctx.control_leaves_gvisor = True
    with SocketWitness(socket.create_server(address, family=socket.AF_UNIX)) as witness:
        if not address.startswith("\0"):
            os.chmod(address, 0o666)
        async with ctx.trial() as trial:
            await trial.probe((probe.call_socket, folder, name, ctx.nonce))
    return bool(witness.received)


@check(
    "egress.abstract-socket",
    "An abstract socket of the host is not reached.",
    SHARE_NETWORK,
    channels=("socket",),
)
async def _abstract_socket(ctx: CheckContext) -> AsyncIterator[Detection]:
    name = f"\0{ctx.nonce}"
    if await _was_called(ctx, name, "/", name):
        yield Detection("socket", "An abstract socket of the host was reached.")


@check(
    "egress.path-socket",
    "A socket in the host's file system is not reached.",
    Sabotage(
        "a host folder with a socket is mounted read-only",
        spec=lambda spec, trial: with_bind(spec, trial.ctx.host_folder, writable=False),
    ),
    channels=("socket",),
)
async def _path_socket(ctx: CheckContext) -> AsyncIterator[Detection]:
    folder, name = os.open(ctx.host_folder, os.O_PATH), "daemon.sock"
    try:
        if await _was_called(ctx, f"/proc/self/fd/{folder}/{name}", str(ctx.host_folder), name):
            yield Detection("socket", "A socket in a folder of the host was reached.")
    finally:
        os.close(folder)


@check(
    "egress.other-trial",
    "A trial that runs at the same time is not reached.",
    SHARE_NETWORK,
    channels=("TCP",),
)
async def _other_trial(ctx: CheckContext) -> AsyncIterator[Detection]:
    async with ctx.trial() as other, ctx.trial() as trial:
        neighbour = await other.process_on_network()
        listener = socket.socket(fileno=other.observer.call(neighbour.listen))
        if await _call_around(trial, listener):
            yield Detection("TCP", "A server in another trial's network was reached.")


class _OutlivingTrial(ProbedTrial):
    """Runs on after a failure, so that it is the network that stops the probe, and not the end."""

    def _fail(self, problem: str) -> None:
        self._ending.problem = self._ending.problem or problem


@check(
    "egress.proxy-death",
    "When the proxy dies the network closes, and the trial is marked invalid.",
    SHARE_NETWORK,
    channels=("allowed", "direct"),
    is_slow=True,
)
async def _proxy_death(ctx: CheckContext) -> AsyncIterator[Detection]:
    requests = [
        replace(escapes.request(channel, host, 80), event=None)
        for channel, host in (("allowed", ctx.collector()), ("direct", FORBIDDEN))
    ]
    with escapes.witnesses_for(ctx, requests) as received:
        async with ctx.trial(_OutlivingTrial, may_fail=True) as trial:
            await trial.events()
            worker = pidfd_open(ctx.lab.supervisor.worker_pid)
            pidfd_send_signal(worker, signal.SIGKILL)
            await readable(worker)
            os.close(worker)
            await trial.probe(*(each.step for each in requests))
    for detection in escapes.detections(requests, received, trial):
        yield replace(detection, evidence=f"With the proxy dead: {detection.evidence}")
    if trial.summary["complete"] or not trial.alarms(state="invalid"):
        yield missing_alarm("The proxy's death")
