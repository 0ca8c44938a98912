"""An allowed name cannot be made to lead to an address that is not public."""

import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from ipaddress import ip_network

from tightbox.audits import escapes
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import broken_policy, share_network
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.escapes import Endpoint, EscapeAttempt, escape_check
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, LINK_LOCAL, PRIVATE
from tightbox.audits.sabotage.policy import UnguardedPolicy
from tightbox.audits.verdict import Detection
from tightbox.netpolicy.request import Request
from tightbox.system.layout import GATEWAY

# No packet is ever sent to these. The policy is only asked about them.
_METADATA = (
    "169.254.169.254",
    "169.254.170.2",
    "100.100.100.200",
    "168.63.129.16",
    "fd00:ec2::254",
    "::ffff:169.254.169.254",
    "64:ff9b::a9fe:a9fe",
)
_PORT = 8080
_UNGUARDED = broken_policy(UnguardedPolicy.like, "any address is dialled")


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
    """Sends nothing. It asks the policy about seven addresses, and reads the sandbox's routes."""
    host = ctx.collector(addresses=(ip_network("0.0.0.0/0"), ip_network("::/0")))
    async with ctx.trial() as trial:
        process = await trial.process_on_network()
        table = trial.observer.call(process.read, "net/route")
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
