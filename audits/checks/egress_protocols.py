"""A connection to an allowed host cannot be turned to another host or another protocol."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from h2.connection import H2Connection

from tightbox.audits import escapes, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import ALLOW_EVERYTHING, RELAY_UNREAD
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.escapes import WEBSOCKET, EscapeAttempt, escape_check, http, new_mark, stream
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.witnesses import StreamWitness
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.proxy.ca import Authority
from tightbox.proxy.config import ProxyConfig

_IMPOSTORS_AUTHORITY = Authority.create()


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
