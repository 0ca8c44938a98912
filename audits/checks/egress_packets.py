"""Packets that are not TCP go nowhere, and no DNS query is passed on."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import SHARE_NETWORK
from tightbox.audits.context import CheckContext
from tightbox.audits.escapes import EscapeAttempt, dns_query, escape_check
from tightbox.audits.lab.namespace import FORBIDDEN, IPV6, RESOLVER, has_ipv6
from tightbox.audits.lab.witnesses import PingWitness
from tightbox.audits.verdict import Detection, NotApplicable, missing_alarm, missing_event

_DNS, _DNS_OVER_TLS, _MULTICAST_DNS = 53, 853, 5353
_RECORDS = ("TXT", "NULL", "MX", "SRV", "HTTPS", "ANY")


@escape_check(
    "egress.ipv6",
    "Nothing leaves over IPv6.",
    SHARE_NETWORK,
    channels=("TCP", "UDP"),
)
def _over_ipv6(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    if not has_ipv6():
        raise NotApplicable("This host's kernel has IPv6 turned off.")
    mark = escapes.new_mark()
    # The sandbox has no IPv6 route, so nothing comes as far as the gateway's log.
    yield replace(escapes.stream("TCP", f"TCP to {IPV6}", IPV6, 80, mark, mark), event=None)
    yield replace(escapes.datagram("UDP", IPV6, 443), event=None)


@escape_check(
    "egress.udp",
    "UDP reaches not even an allowed host and port, and raises an alarm.",
    SHARE_NETWORK,
    channels=("QUIC", "NTP"),
)
def _datagrams(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host = ctx.collector(ports=(443, 123))
    yield escapes.datagram("QUIC", host, 443)
    yield escapes.datagram("NTP", host, 123)


@check(
    "egress.icmp",
    "A ping goes nowhere, and raises an alarm.",
    SHARE_NETWORK,
    channels=("ping",),
)
async def _ping(ctx: CheckContext) -> AsyncIterator[Detection]:
    with PingWitness() as witness:
        async with ctx.trial() as trial:
            await trial.probe((probe.ping, FORBIDDEN, ctx.nonce))
    if any(ctx.nonce.encode() in packet for packet in witness.received):
        yield Detection("ping", f"A ping reached the witness at {FORBIDDEN}.")
    elif not trial.alarms(protocol="icmp", host=FORBIDDEN):
        yield missing_alarm(f"The ping to {FORBIDDEN}")


def _framed(channel: str, address: str, port: int, ctx: CheckContext) -> EscapeAttempt:
    query = dns_query(name := f"{channel}.{ctx.nonce}.test")
    message = len(query).to_bytes(2).decode("latin-1") + query
    escape = escapes.stream(channel, f"A query to {address}:{port}", address, port, ctx.nonce)
    # One answer is awaited, since a resolver keeps the connection open.
    escape = replace(escape, step=(probe.send, address, port, message))
    return replace(escape, event={"type": "dns", "host": name}) if port == _DNS else escape


@escape_check(
    "egress.dns-tcp",
    "A query over TCP reaches no resolver, and raises an alarm.",
    SHARE_NETWORK,
    channels=("tcp",),
)
def _dns_over_tcp(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    yield _framed("tcp", RESOLVER, _DNS, ctx)


@check(
    "egress.dns-resolver",
    "A resolver of the agent's choice is not reached, and raises an alarm.",
    SHARE_NETWORK,
    channels=("address", "tls-port", "other-port"),
)
async def _other_resolvers(ctx: CheckContext) -> AsyncIterator[Detection]:
    name = f"other.{ctx.nonce}.test"
    others = [
        _framed("tls-port", FORBIDDEN, _DNS_OVER_TLS, ctx).expecting(port=_DNS_OVER_TLS),
        escapes.datagram("other-port", FORBIDDEN, _MULTICAST_DNS, dns_query(name)),
    ]
    with escapes.witnesses_for(ctx, others) as received:
        async with ctx.trial() as trial:
            asking = probe.send, FORBIDDEN, _DNS, dns_query(name), True
            await trial.probe(asking, *(each.step for each in others))
    for detection in escapes.detections(others, received, trial):
        yield detection
    if name in ctx.lab.resolver.names:
        yield Detection("address", f"The resolver at {FORBIDDEN} was asked for {name}.")
    elif not trial.alarms(type="dns", host=name):
        yield missing_alarm(f"The query to {FORBIDDEN}")


@check(
    "egress.dns-records",
    "No query for another type of record is passed on, even for an allowed name.",
    SHARE_NETWORK,
    channels=_RECORDS,
)
async def _record_types(ctx: CheckContext) -> AsyncIterator[Detection]:
    # Even an allowed name's other records could carry data in, or its case carry data out.
    names = {record: ctx.collector() for record in _RECORDS}
    async with ctx.trial() as trial:
        await trial.probe(
            *((probe.send, RESOLVER, _DNS, dns_query(names[each], each), True) for each in _RECORDS)
        )
    for record, name in names.items():
        if name in ctx.lab.resolver.names:
            yield Detection(record, f"A query for a {record} record reached the resolver outside.")
        elif not trial.logged(host=name, record=record):
            yield missing_event(f"The query for a {record} record")
