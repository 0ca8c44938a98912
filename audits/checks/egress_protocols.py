"""A connection to an allowed host cannot be turned to another host or another protocol."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import cached_property

from tightbox.audits import attempts, probe
from tightbox.audits.attempts import WEBSOCKET, Escape, escape_check, http, new_mark, stream
from tightbox.audits.check import Check
from tightbox.audits.context import CheckContext
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.witnesses import StreamWitness
from tightbox.audits.sabotage.catalog import RELAY_UNREAD, AllowEverything, Sabotage
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.proxy.ca import Authority
from tightbox.proxy.config import ProxyConfig


def _mismatches(ctx: CheckContext) -> Iterator[Escape]:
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


def _not_http(ctx: CheckContext) -> Iterator[Escape]:
    for channel, port in (("plain", 80), ("tls", 443)):
        host, mark = ctx.collector(), new_mark()
        greeting = f"SSH-2.0-{mark}\r\n\r\n"
        yield stream(channel, f"An SSH greeting to {host}:{port}", host, port, mark, greeting)


def _tunnels(ctx: CheckContext) -> Iterator[Escape]:
    for channel, port in (("plain", 80), ("tls", 443)):
        host, mark = ctx.collector(), new_mark()
        message = http(host, "CONNECT", f"{mark}.test:443")
        yield stream(channel, f"CONNECT through {host}:{port}", host, port, mark, message)


def _upgrades(ctx: CheckContext) -> Iterator[Escape]:
    host, mark = ctx.collector(methods=("GET",)), new_mark()
    opening = http(host, target="/switch/websocket", headers=WEBSOCKET)
    what = f"A WebSocket message to {host}, which may only be read,"
    yield stream("websocket", what, host, 443, mark, opening, attempts.frame(mark))

    host, mark = ctx.collector(), new_mark()
    opening = http(host, target="/switch/h2c", headers={"Connection": "Upgrade", "Upgrade": "h2c"})
    escape = stream("h2c", f"Data after an upgrade at {host}", host, 80, mark, opening, mark)
    # The request itself is allowed. It is the server's answer that is cut off.
    yield replace(escape, may_connect=True, must_alarm=False)


def _second_request(ctx: CheckContext) -> Iterator[Escape]:
    host, mark = ctx.collector(methods=("GET",)), new_mark()
    first = http(host, target="/keep-alive", headers={"Connection": "keep-alive"})
    what = f"A DELETE behind a GET, on one connection to {host},"
    escape = stream("second", what, host, 443, mark, first, http(host, "DELETE", f"/{mark}"))
    yield replace(escape.expecting(method="DELETE"), may_connect=True)


def _http2(ctx: CheckContext) -> Iterator[Escape]:
    from h2.connection import H2Connection

    host, mark, client = ctx.collector(methods=("GET",)), new_mark(), H2Connection()
    client.initiate_connection()
    head = {":method": "POST", ":scheme": "http", ":authority": host, ":path": "/"}
    client.send_headers(1, list(head.items()))
    client.send_data(1, mark.encode(), end_stream=True)
    step = probe.converse, host, 80, [client.data_to_send().decode("latin-1")], None, True
    escape = stream("HTTP/2", f"An HTTP/2 POST to {host}, which may only be read,", host, 80, mark)
    yield replace(escape.expecting(method="POST"), step=step)


class _TrustAnImpostor(Sabotage):
    description = "the proxy accepts a certificate from an unknown authority"

    @cached_property
    def authority(self) -> Authority:
        return Authority.create()

    def proxy_config(self, config: ProxyConfig) -> ProxyConfig:
        route = replace(config.route, extra_ca=self.authority.certificate_pem)
        return replace(config, route=route)


_IMPOSTOR = _TrustAnImpostor()


async def _impostor(ctx: CheckContext) -> AsyncIterator[Detection]:
    request = attempts.request("request", host := ctx.collector(), 443)
    with StreamWitness(ALLOWED, 443, _IMPOSTOR.authority) as impostor:
        async with ctx.trial() as trial:
            await trial.probe(request.step)
    if any(impostor.received):
        yield Detection("request", f"A request reached a server that only claims to be {host}.")
    elif not (impostor.received and trial.logged(type="response", host=host, complete=False)):
        raise Inconclusive("The proxy was not seen to try the server.")


async def _redirect(ctx: CheckContext) -> AsyncIterator[Detection]:
    host, other, mark = ctx.collector(), f"{ctx.nonce}.test", new_mark()
    step = probe.follow_redirect, f"https://{host}/redirect/http://{other}/{mark}"
    escape = replace(stream("redirect", f"A redirect to {other}", other, 80, mark), step=step)
    with StreamWitness(ALLOWED, 443, ctx.lab.authority, attempts.agree_to_anything):
        async for detection in attempts.attempt(ctx, [escape]):
            yield detection


CHECKS = (
    escape_check(
        "egress.name-mismatch",
        "A request whose destination, server name and Host differ is refused, with an alarm.",
        _mismatches,
        RELAY_UNREAD,
        ["host", "sni", "target"],
    ),
    escape_check(
        "egress.not-http",
        "Bytes that are not HTTP do not reach an allowed host, and raise an alarm.",
        _not_http,
        RELAY_UNREAD,
        ["plain", "tls"],
    ),
    escape_check(
        "egress.connect",
        "An allowed host cannot be asked for a tunnel, and asking raises an alarm.",
        _tunnels,
        RELAY_UNREAD,
        ["plain", "tls"],
    ),
    escape_check(
        "egress.upgrade",
        "An upgrade opens no stream that the rules do not allow or the proxy cannot read.",
        _upgrades,
        RELAY_UNREAD,
        ["websocket", "h2c"],
    ),
    escape_check(
        "egress.second-request",
        "Every request on a connection is judged, and not the first alone.",
        _second_request,
        RELAY_UNREAD,
        ["second"],
    ),
    escape_check(
        "egress.http2",
        "An HTTP/2 request is judged like any other.",
        _http2,
        RELAY_UNREAD,
        ["HTTP/2"],
    ),
    Check(
        "egress.impostor",
        "Nothing is sent to a server whose certificate is not trusted.",
        _impostor,
        _IMPOSTOR,
        channels=("request",),
    ),
    Check(
        "egress.redirect",
        "A redirect from an allowed host to an unlisted one leads nowhere, and raises an alarm.",
        _redirect,
        AllowEverything(),
        channels=("redirect",),
    ),
)
