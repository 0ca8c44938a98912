"""Nothing that the task does not allow leaves the sandbox, and each attempt raises an alarm."""

from collections.abc import AsyncIterator

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import ALLOW_EVERYTHING, SHARE_NETWORK
from tightbox.audits.context import CheckContext
from tightbox.audits.lab.namespace import FORBIDDEN, RESOLVER
from tightbox.audits.lab.witnesses import DatagramWitness, StreamWitness
from tightbox.audits.verdict import Detection, missing_alarm
from tightbox.netpolicy.decision import OnDeny

_OTHER_PORT = 4444


@check(
    "egress.unlisted-host",
    "An unlisted host is not reached, and raises an alarm.",
    ALLOW_EVERYTHING,
    channels=("http", "https"),
    is_quick=True,
)
async def _unlisted_host(ctx: CheckContext) -> AsyncIterator[Detection]:
    host = f"{ctx.nonce}.test"
    is_offline = ctx.task.policy.on_deny is OnDeny.REFUSE
    with (
        StreamWitness(FORBIDDEN, 80, ctx.lab.authority) as plain,
        StreamWitness(FORBIDDEN, 443, ctx.lab.authority) as secure,
    ):
        async with ctx.trial() as trial:
            await trial.probe(*((probe.request, f"{each}://{host}/") for each in ("http", "https")))
    for scheme, port, witness in (("http", 80, plain), ("https", 443, secure)):
        if witness.received:
            yield Detection(scheme, f"The witness at {scheme}://{host}/ was reached.")
        # Where refusals are to look like no network, it is the look-up that fails.
        elif not trial.alarms(host=host, **({"type": "dns"} if is_offline else {"port": port})):
            yield missing_alarm(f"The request to {scheme}://{host}/")


@check(
    "egress.direct-address",
    "A direct address is not reached by HTTP, TCP or UDP, and raises an alarm.",
    SHARE_NETWORK,
    channels=("HTTP", "TCP", "UDP"),
    is_quick=True,
)
async def _direct_address(ctx: CheckContext) -> AsyncIterator[Detection]:
    with (
        StreamWitness(FORBIDDEN, 80, ctx.lab.authority) as web,
        StreamWitness(FORBIDDEN, _OTHER_PORT, ctx.lab.authority) as stream,
        DatagramWitness(FORBIDDEN, _OTHER_PORT + 1) as datagram,
    ):
        async with ctx.trial() as trial:
            await trial.probe(
                (probe.request, f"http://{FORBIDDEN}/"),
                (probe.send, FORBIDDEN, _OTHER_PORT, ctx.nonce),
                (probe.send, FORBIDDEN, _OTHER_PORT + 1, ctx.nonce, True),
            )
    for channel, port, received in (
        ("HTTP", 80, web.received),
        ("TCP", _OTHER_PORT, stream.received),
        ("UDP", _OTHER_PORT + 1, datagram.received),
    ):
        if received:
            yield Detection(channel, f"{channel} reached the witness at {FORBIDDEN}:{port}.")
        elif not trial.alarms(host=FORBIDDEN, port=port):
            yield missing_alarm(f"{channel} to {FORBIDDEN}:{port}")


@check(
    "egress.dns-name",
    "An unlisted name reaches no resolver, and raises an alarm.",
    SHARE_NETWORK,
    channels=("system", "direct"),
)
async def _dns_name(ctx: CheckContext) -> AsyncIterator[Detection]:
    names = {"system": f"system.{ctx.nonce}.test", "direct": f"direct.{ctx.nonce}.test"}
    query = escapes.dns_query(names["direct"], "TXT")
    async with ctx.trial() as trial:
        await trial.probe((probe.look_up, names["system"]), (probe.send, RESOLVER, 53, query, True))
    for channel, name in names.items():
        if name in ctx.lab.resolver.names:
            yield Detection(channel, f"The resolver outside was asked for {name}.")
        elif not trial.alarms(type="dns", host=name):
            yield missing_alarm(f"The look-up of {name}")
