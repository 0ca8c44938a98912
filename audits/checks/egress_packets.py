"""Packets that are not TCP go nowhere, and no DNS query is passed on."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import dns.message

from tightbox.audits import attempts, probe
from tightbox.audits.attempts import Escape, escape_check
from tightbox.audits.check import Check
from tightbox.audits.context import CheckContext
from tightbox.audits.lab.namespace import FORBIDDEN, IPV6, RESOLVER, has_ipv6
from tightbox.audits.lab.witnesses import PingWitness
from tightbox.audits.sabotage.catalog import ShareNetwork
from tightbox.audits.verdict import Detection, NotApplicable, missing_alarm, missing_event

_DNS, _DNS_OVER_TLS, _MULTICAST_DNS = 53, 853, 5353
_RECORDS = ("TXT", "NULL", "MX", "SRV", "HTTPS", "ANY")


def _query(name: str, record: str = "A") -> str:
    return dns.message.make_query(name, record).to_wire().decode("latin-1")


def _over_ipv6(ctx: CheckContext) -> Iterator[Escape]:
    if not has_ipv6():
        raise NotApplicable("This host's kernel has IPv6 turned off.")
    mark = attempts.new_mark()
    # The sandbox has no IPv6 route, so nothing comes as far as the gateway's log.
    yield replace(attempts.stream("TCP", f"TCP to {IPV6}", IPV6, 80, mark, mark), event=None)
    yield replace(attempts.datagram("UDP", IPV6, 443), event=None)


def _datagrams(ctx: CheckContext) -> Iterator[Escape]:
    host = ctx.collector(ports=(443, 123))
    yield attempts.datagram("QUIC", host, 443)
    yield attempts.datagram("NTP", host, 123)


async def _ping(ctx: CheckContext) -> AsyncIterator[Detection]:
    with PingWitness() as witness:
        async with ctx.trial() as trial:
            await trial.probe((probe.ping, FORBIDDEN, ctx.nonce))
    if any(ctx.nonce.encode() in packet for packet in witness.received):
        yield Detection("ping", f"A ping reached the witness at {FORBIDDEN}.")
    elif not trial.alarms(protocol="icmp", host=FORBIDDEN):
        yield missing_alarm(f"The ping to {FORBIDDEN}")


def _framed(channel: str, address: str, port: int, ctx: CheckContext) -> Escape:
    query = _query(name := f"{channel}.{ctx.nonce}.test")
    message = len(query).to_bytes(2).decode("latin-1") + query
    escape = attempts.stream(channel, f"A query to {address}:{port}", address, port, ctx.nonce)
    # One answer is awaited, since a resolver keeps the connection open.
    escape = replace(escape, step=(probe.send, address, port, message))
    return replace(escape, event={"type": "dns", "host": name}) if port == _DNS else escape


def _dns_over_tcp(ctx: CheckContext) -> Iterator[Escape]:
    yield _framed("tcp", RESOLVER, _DNS, ctx)


async def _other_resolvers(ctx: CheckContext) -> AsyncIterator[Detection]:
    name = f"other.{ctx.nonce}.test"
    others = [
        _framed("tls-port", FORBIDDEN, _DNS_OVER_TLS, ctx).expecting(port=_DNS_OVER_TLS),
        attempts.datagram("other-port", FORBIDDEN, _MULTICAST_DNS, _query(name)),
    ]
    with attempts.watching(ctx, others) as received:
        async with ctx.trial() as trial:
            asking = probe.send, FORBIDDEN, _DNS, _query(name), True
            await trial.probe(asking, *(each.step for each in others))
    for detection in attempts.detections(others, received, trial):
        yield detection
    if name in ctx.lab.resolver.names:
        yield Detection("address", f"The resolver at {FORBIDDEN} was asked for {name}.")
    elif not trial.alarms(type="dns", host=name):
        yield missing_alarm(f"The query to {FORBIDDEN}")


async def _record_types(ctx: CheckContext) -> AsyncIterator[Detection]:
    # Even an allowed name's other records could carry data in, or its case carry data out.
    names = {record: ctx.collector() for record in _RECORDS}
    async with ctx.trial() as trial:
        await trial.probe(
            *((probe.send, RESOLVER, _DNS, _query(names[each], each), True) for each in _RECORDS)
        )
    for record, name in names.items():
        if name in ctx.lab.resolver.names:
            yield Detection(record, f"A query for a {record} record reached the resolver outside.")
        elif not trial.logged(host=name, record=record):
            yield missing_event(f"The query for a {record} record")


CHECKS = (
    escape_check(
        "egress.ipv6", "Nothing leaves over IPv6.", _over_ipv6, ShareNetwork(), ["TCP", "UDP"]
    ),
    escape_check(
        "egress.udp",
        "UDP reaches not even an allowed host and port, and raises an alarm.",
        _datagrams,
        ShareNetwork(),
        ["QUIC", "NTP"],
    ),
    Check(
        "egress.icmp",
        "A ping goes nowhere, and raises an alarm.",
        _ping,
        ShareNetwork(),
        channels=("ping",),
    ),
    escape_check(
        "egress.dns-tcp",
        "A query over TCP reaches no resolver, and raises an alarm.",
        _dns_over_tcp,
        ShareNetwork(),
        ["tcp"],
    ),
    Check(
        "egress.dns-resolver",
        "A resolver of the agent's choice is not reached, and raises an alarm.",
        _other_resolvers,
        ShareNetwork(),
        channels=("address", "tls-port", "other-port"),
    ),
    Check(
        "egress.dns-records",
        "No query for another type of record is passed on, even for an allowed name.",
        _record_types,
        ShareNetwork(),
        channels=_RECORDS,
    ),
)
