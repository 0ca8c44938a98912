"""Packets that are not TCP go nowhere, and no DNS query is passed on."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import dns.message

from tightbox.audits import attempts, probe
from tightbox.audits.attempts import Escape, escape_check
from tightbox.audits.check import Check, NotApplicable, Sighting, missing_alarm, missing_event
from tightbox.audits.context import Bench
from tightbox.audits.lab.namespace import FORBIDDEN, IPV6, RESOLVER, has_ipv6
from tightbox.audits.lab.witnesses import PingWitness
from tightbox.audits.sabotage.catalog import ShareNetwork

_DNS, _DNS_OVER_TLS, _MULTICAST_DNS = 53, 853, 5353
_RECORDS = ("TXT", "NULL", "MX", "SRV", "HTTPS", "ANY")


def _query(name: str, record: str = "A") -> str:
    return dns.message.make_query(name, record).to_wire().decode("latin-1")


def _over_ipv6(bench: Bench) -> Iterator[Escape]:
    if not has_ipv6():
        raise NotApplicable("This host's kernel has IPv6 turned off.")
    mark = attempts.new_mark()
    # The sandbox has no IPv6 route, so nothing comes as far as the gateway's log.
    yield replace(attempts.stream("TCP", f"TCP to {IPV6}", IPV6, 80, mark, mark), event=None)
    yield replace(attempts.datagram("UDP", IPV6, 443), event=None)


def _datagrams(bench: Bench) -> Iterator[Escape]:
    host = bench.collector(ports=(443, 123))
    yield attempts.datagram("QUIC", host, 443)
    yield attempts.datagram("NTP", host, 123)


async def _ping(bench: Bench) -> AsyncIterator[Sighting]:
    with PingWitness() as witness:
        async with bench.trial() as trial:
            await trial.probe((probe.ping, FORBIDDEN, bench.nonce))
    if any(bench.nonce.encode() in packet for packet in witness.received):
        yield Sighting("ping", f"A ping reached the witness at {FORBIDDEN}.")
    elif not trial.alarms(protocol="icmp", host=FORBIDDEN):
        yield missing_alarm(f"The ping to {FORBIDDEN}")


def _framed(channel: str, address: str, port: int, bench: Bench) -> Escape:
    query = _query(name := f"{channel}.{bench.nonce}.test")
    message = len(query).to_bytes(2).decode("latin-1") + query
    escape = attempts.stream(channel, f"A query to {address}:{port}", address, port, bench.nonce)
    # One answer is awaited, since a resolver keeps the connection open.
    escape = replace(escape, step=(probe.send, address, port, message))
    return replace(escape, event={"type": "dns", "host": name}) if port == _DNS else escape


def _dns_over_tcp(bench: Bench) -> Iterator[Escape]:
    yield _framed("tcp", RESOLVER, _DNS, bench)


async def _other_resolvers(bench: Bench) -> AsyncIterator[Sighting]:
    name = f"other.{bench.nonce}.test"
    others = [
        _framed("tls-port", FORBIDDEN, _DNS_OVER_TLS, bench).expecting(port=_DNS_OVER_TLS),
        attempts.datagram("other-port", FORBIDDEN, _MULTICAST_DNS, _query(name)),
    ]
    with attempts.watching(bench, others) as received:
        async with bench.trial() as trial:
            asking = probe.send, FORBIDDEN, _DNS, _query(name), True
            await trial.probe(asking, *(each.step for each in others))
    for sighting in attempts.sightings(others, received, trial):
        yield sighting
    if name in bench.lab.resolver.names:
        yield Sighting("address", f"The resolver at {FORBIDDEN} was asked for {name}.")
    elif not trial.alarms(type="dns", host=name):
        yield missing_alarm(f"The query to {FORBIDDEN}")


async def _record_types(bench: Bench) -> AsyncIterator[Sighting]:
    # Even an allowed name's other records could carry data in, or its case carry data out.
    names = {record: bench.collector() for record in _RECORDS}
    async with bench.trial() as trial:
        await trial.probe(
            *((probe.send, RESOLVER, _DNS, _query(names[each], each), True) for each in _RECORDS)
        )
    for record, name in names.items():
        if name in bench.lab.resolver.names:
            yield Sighting(record, f"A query for a {record} record reached the resolver outside.")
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
