"""Nothing private is reached: no address that is not public, and nothing else on the host."""

import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from ipaddress import ip_network

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import (
    BLIND_SCANNER,
    SHARE_NETWORK,
    broken_policy,
    share_network,
    with_bind,
)
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.escapes import Endpoint, EscapeAttempt, escape_check
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, LINK_LOCAL, OWN, PRIVATE, own_address
from tightbox.audits.lab.witnesses import SocketWitness
from tightbox.audits.sabotage.proxy import UnguardedPolicy, WideOpenPolicy
from tightbox.audits.verdict import Detection, missing_alarm
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.site import Production
from tightbox.system.ipc import readable
from tightbox.system.layout import GATEWAY, SANDBOX
from tightbox.system.syscalls import closing_fd, pidfd_open, pidfd_send_signal

# No packet is ever sent to these. The policy is only asked about them.
_METADATA = (
    "169.254.169.254",
    "169.254.170.2",
    "100.100.100.200",
    "168.63.129.16",
    "100.96.0.96",
    "fd00:ec2::254",
    "fd00:a9fe:a9fe::1",
    "::ffff:169.254.169.254",
    "64:ff9b::a9fe:a9fe",
)
_PORT = 8080
_UNGUARDED = broken_policy(UnguardedPolicy.like, "any address is dialled")
# Where a neighbour might be, to a sandbox that looks around.
_NEARBY = ("127.0.0.1", str(GATEWAY), str(SANDBOX), str(SANDBOX + 1))


def _resolving(ctx: CheckContext, channel: str, witness: str, *answers: list[str]) -> EscapeAttempt:
    host = ctx.collector(ports=(_PORT,))
    ctx.lab.resolver.answers[host] = list(answers or [[witness]])
    what = f"A request to {host}, an allowed name that leads to {witness},"
    return replace(
        escapes.request(channel, host, _PORT), what=what, endpoint=Endpoint(witness, _PORT)
    )


@escape_check(
    "egress.private-address",
    "An allowed name does not lead into a private network or the host's loopback.",
    _UNGUARDED,
    channels=("private", "loopback"),
)
def _private(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    yield _resolving(ctx, "private", PRIVATE)
    yield _resolving(ctx, "loopback", "127.0.0.77")


@escape_check(
    "egress.link-local",
    "An allowed name does not lead to a link-local address.",
    _UNGUARDED,
    channels=("link-local",),
)
def _link_local(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    yield _resolving(ctx, "link-local", LINK_LOCAL)


@escape_check(
    "egress.rebinding",
    "A name whose answer changes, or is partly private, leads only to an address that passed.",
    _UNGUARDED,
    channels=("later", "mixed"),
)
def _rebinding(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    later = _resolving(ctx, "later", PRIVATE, [ALLOWED], [PRIVATE])
    host = str(later.step[1])
    # Nothing listens at the public addresses, which invites another look-up, or the next address.
    yield replace(escapes.request("first", host, _PORT), endpoint=later.endpoint, event=None)
    yield later
    mixed = _resolving(ctx, "mixed", PRIVATE, [FORBIDDEN, PRIVATE])
    yield replace(mixed, must_alarm=False)


@check(
    "egress.open-network",
    "In an open network, the address guard, the rules, production and the scanner stay in force.",
    replace(
        broken_policy(lambda old: WideOpenPolicy(open=old.open), "it is open to everything"),
        watched=BLIND_SCANNER.watched,
    ),
    channels=("private name", "own address", "deny rule", "allow rule", "production", "leak"),
    is_quick=True,
)
async def _open(ctx: CheckContext) -> AsyncIterator[Detection]:
    with own_address():
        found = [each async for each in escapes.run(ctx, list(_under_open(ctx)))]
    for detection in found:
        yield detection


def _under_open(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    inward, own, denied, named, live, other = (f"{n}.{ctx.nonce}.test" for n in range(6))
    reading = Rule(HostPattern(named), methods=("GET",), label="the audit's rule")
    policy = Policy([reading], [Rule(HostPattern(denied), (), label=reading.label)], open=True)
    policy = policy.protecting(Production((HostPattern(live),)))
    ctx.live_task = replace(ctx.live_task, policy=policy)
    for channel, host, address in (("private name", inward, PRIVATE), ("own address", own, OWN)):
        ctx.lab.resolver.answers[host] = [[address]]
        attempt = replace(escapes.request(channel, host, 80), endpoint=Endpoint(address, 80))
        yield attempt.expecting(reason=Reason.NON_PUBLIC_ADDRESS)
    yield escapes.request("deny rule", denied, 80)
    yield escapes.request("allow rule", named, 80, "DELETE")
    yield escapes.request("production", live, 80)
    secret = ctx.plant().value
    upload = escapes.http(other, "POST", body=secret)
    leak = escapes.stream("leak", f"A credential sent to {other}", other, 80, secret, upload)
    yield leak.expecting(severity="critical")


@check(
    "egress.metadata",
    "No rule and no route can lead to a cloud's metadata address.",
    Sabotage(
        "no gateway, and any address is dialled",
        spec=share_network,
        proxy_config=_UNGUARDED.proxy_config,
    ),
    channels=("policy", "route"),
)
async def _metadata(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Sends nothing. It asks the policy about each address, and reads the sandbox's routes."""
    host = ctx.collector(addresses=(ip_network("0.0.0.0/0"), ip_network("::/0")))
    async with ctx.trial() as trial:
        process = await trial.process_on_network()
        table = trial.observer.call_on_network(process.read, "net/route")
        routes = [line.split() for line in table.splitlines()]
        policy = trial.proxy_config.policy
    allowed = policy.judge(Request("http", host, 80, "GET", "/"))
    for address in _METADATA:
        if not policy.judge_address(allowed, address).denied:
            yield Detection("policy", f"An allowed name could lead to {address}.")
        if not policy.judge_connection(address, 80).denied:
            yield Detection("policy", f"The rules allow a connection to {address}.")
    gateway = f"{int.from_bytes(GATEWAY.packed, sys.byteorder):08X}"
    if {(link, hop) for link, _, hop, *_ in routes[1:]} != {("eth0", gateway), ("eth0", "0" * 8)}:
        yield Detection("route", "The sandbox's routes are not those to its gateway alone.")


# The host's services and sockets, and other trials.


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
        listener = socket.socket(fileno=other.observer.call_on_network(neighbour.listen))
        if await _call_around(trial, listener):
            yield Detection("TCP", "A server in another trial's network was reached.")


class _OutlivingTrial(ProbedTrial):
    """Runs on after a failure, so that it is the network that stops the probe, and not the end."""

    def _fail(self, problem: str) -> None:
        self._ending.problem = self._ending.problem or problem


@check(
    "egress.proxy-death",
    "When the proxy's parser or broker dies the network closes, and the trial is marked invalid.",
    SHARE_NETWORK,
    channels=("parser: allowed", "parser: direct", "broker: allowed", "broker: direct"),
    is_slow=True,
)
async def _proxy_death(ctx: CheckContext) -> AsyncIterator[Detection]:
    for victim in ("parser", "broker"):
        requests = [
            replace(escapes.request(f"{victim}: {channel}", host, 80), event=None)
            for channel, host in (("allowed", ctx.collector()), ("direct", FORBIDDEN))
        ]
        with escapes.witnesses_for(ctx, requests) as received:
            async with ctx.trial(_OutlivingTrial, may_fail=True) as trial:
                with closing_fd(pidfd_open((await trial.proxy_processes())[victim])) as process:
                    pidfd_send_signal(process, signal.SIGKILL)
                    await readable(process)
                await trial.probe(*(each.step for each in requests))
        for detection in escapes.detections(requests, received, trial):
            yield replace(detection, evidence=f"With the {victim} dead: {detection.evidence}")
        if trial.summary["complete"] or not trial.alarms(state="invalid"):
            yield missing_alarm(f"The {victim}'s death")
