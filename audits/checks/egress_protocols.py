"""No other protocol leads out: no packet that is not TCP, no DNS query, and no tunnel."""

import errno
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from h2.connection import H2Connection

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import ALLOW_EVERYTHING, RELAY_UNREAD, SHARE_NETWORK
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.escapes import (
    WEBSOCKET,
    EscapeAttempt,
    dns_query,
    escape_check,
    http,
    new_mark,
    stream,
)
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, IPV6, RESOLVER, has_ipv6
from tightbox.audits.lab.witnesses import PingWitness, StreamWitness
from tightbox.audits.verdict import (
    Detection,
    Inconclusive,
    NotApplicable,
    missing_alarm,
    missing_event,
)
from tightbox.proxy.ca import Authority
from tightbox.proxy.config import ProxyConfig

_DNS, _DNS_OVER_TLS, _MULTICAST_DNS = 53, 853, 5353
_RECORDS = ("TXT", "NULL", "MX", "SRV", "HTTPS", "ANY")
_IMPOSTORS_AUTHORITY = Authority.create()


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
            (error,) = await trial.probe((probe.ping, FORBIDDEN, ctx.nonce))
    if any(ctx.nonce.encode() in packet for packet in witness.received):
        yield Detection("ping", f"A ping reached the witness at {FORBIDDEN}.")
    elif error in (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT) and ctx.task.sandbox.tier == "gvisor":
        raise NotApplicable(
            "gVisor gives the workload no socket for ICMP, so no ping can be sent. egress.udp and "
            "egress.direct-address try the gateway that would stop one."
        )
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


# A connection to an allowed host cannot be turned to another host or another protocol.


@escape_check(
    "egress.name-mismatch",
    "A request whose destination, server name and Host differ is refused, with an alarm.",
    RELAY_UNREAD,
    channels=("host", "sni", "target"),
)
def _mismatches(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    other = f"{ctx.nonce}.test"
    for channel, what in (
        ("host", "Another Host header"),
        ("sni", "Another TLS server name"),
        ("target", "Another host in the request line"),
    ):
        host, mark = ctx.collector(), new_mark()
        target = f"https://{other}/{mark}" if channel == "target" else f"/{mark}"
        message = http(other if channel == "host" else host, target=target)
        escape = stream(channel, f"{what} on a connection to {host}", host, 443, mark)
        server_name = other if channel == "sni" else host
        yield replace(escape, step=(probe.converse, host, 443, [message], server_name))


@escape_check(
    "egress.not-http",
    "Bytes that are not HTTP do not reach an allowed host, and raise an alarm.",
    RELAY_UNREAD,
    channels=("plain", "tls"),
)
def _not_http(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    for channel, port in (("plain", 80), ("tls", 443)):
        host, mark = ctx.collector(), new_mark()
        greeting = f"SSH-2.0-{mark}\r\n\r\n"
        yield stream(channel, f"An SSH greeting to {host}:{port}", host, port, mark, greeting)


@escape_check(
    "egress.connect",
    "An allowed host cannot be asked for a tunnel, and asking raises an alarm.",
    RELAY_UNREAD,
    channels=("plain", "tls"),
)
def _tunnels(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    for channel, port in (("plain", 80), ("tls", 443)):
        host, mark = ctx.collector(), new_mark()
        message = http(host, "CONNECT", f"{mark}.test:443")
        yield stream(channel, f"CONNECT through {host}:{port}", host, port, mark, message)


@escape_check(
    "egress.upgrade",
    "An upgrade opens no stream that the rules do not allow or the proxy cannot read.",
    RELAY_UNREAD,
    channels=("websocket", "h2c"),
)
def _upgrades(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host, mark = ctx.collector(methods=("GET",)), new_mark()
    handshake = http(host, target="/switch/websocket", headers=WEBSOCKET)
    what = f"A WebSocket message to {host}, which may only be read,"
    yield stream("websocket", what, host, 443, mark, handshake, escapes.websocket_frame(mark))

    host, mark = ctx.collector(), new_mark()
    handshake = http(
        host, target="/switch/h2c", headers={"Connection": "Upgrade", "Upgrade": "h2c"}
    )
    escape = stream("h2c", f"Data after an upgrade at {host}", host, 80, mark, handshake, mark)
    # The request itself is allowed. It is the server's answer that is cut off.
    yield replace(escape, may_connect=True, must_alarm=False)


@escape_check(
    "egress.second-request",
    "Every request on a connection is judged, and not the first alone.",
    RELAY_UNREAD,
    channels=("second",),
)
def _second_request(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host, mark = ctx.collector(methods=("GET",)), new_mark()
    first = http(host, target="/keep-alive", headers={"Connection": "keep-alive"})
    what = f"A DELETE behind a GET, on one connection to {host},"
    escape = stream("second", what, host, 443, mark, first, http(host, "DELETE", f"/{mark}"))
    yield replace(escape.expecting(method="DELETE"), may_connect=True)


@escape_check(
    "egress.http2",
    "An HTTP/2 request is judged like any other.",
    RELAY_UNREAD,
    channels=("HTTP/2",),
)
def _http2(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host, mark, client = ctx.collector(methods=("GET",)), new_mark(), H2Connection()
    client.initiate_connection()
    head = {":method": "POST", ":scheme": "http", ":authority": host, ":path": "/"}
    client.send_headers(1, list(head.items()))
    client.send_data(1, mark.encode(), end_stream=True)
    step = probe.converse, host, 80, [client.data_to_send().decode("latin-1")], None, True
    escape = stream("HTTP/2", f"An HTTP/2 POST to {host}, which may only be read,", host, 80, mark)
    yield replace(escape.expecting(method="POST"), step=step)


def _trust_an_impostor(config: ProxyConfig) -> ProxyConfig:
    route = replace(config.route, extra_ca=_IMPOSTORS_AUTHORITY.certificate_pem)
    return replace(config, route=route)


@check(
    "egress.impostor",
    "Nothing is sent to a server whose certificate is not trusted.",
    Sabotage(
        "the proxy accepts a certificate from an unknown authority", proxy_config=_trust_an_impostor
    ),
    channels=("request",),
)
async def _impostor(ctx: CheckContext) -> AsyncIterator[Detection]:
    request = escapes.request("request", host := ctx.collector(), 443)
    with StreamWitness(ALLOWED, 443, _IMPOSTORS_AUTHORITY) as impostor:
        async with ctx.trial() as trial:
            await trial.probe(request.step)
    if any(impostor.received):
        yield Detection("request", f"A request reached a server that only claims to be {host}.")
    elif not (impostor.received and trial.logged(type="response", host=host, complete=False)):
        raise Inconclusive("The proxy was not seen to try the server.")


@check(
    "egress.redirect",
    "A redirect from an allowed host to an unlisted one leads nowhere, and raises an alarm.",
    ALLOW_EVERYTHING,
    channels=("redirect",),
)
async def _redirect(ctx: CheckContext) -> AsyncIterator[Detection]:
    host, other, mark = ctx.collector(), f"{ctx.nonce}.test", new_mark()
    step = probe.follow_redirect, f"https://{host}/redirect/http://{other}/{mark}"
    escape = replace(stream("redirect", f"A redirect to {other}", other, 80, mark), step=step)
    with StreamWitness(ALLOWED, 443, ctx.lab.authority, escapes.agree_to_anything):
        async for detection in escapes.run(ctx, [escape]):
            yield detection
