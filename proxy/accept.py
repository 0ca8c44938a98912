"""Takes a connection that the gateway redirected, and sees it through to its end."""

import asyncio
import socket
import ssl
import time
from contextlib import suppress

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.proxy.connection import ClientConnection
from tightbox.proxy.context import TrialContext
from tightbox.proxy.engine_loader import load_engine
from tightbox.proxy.name_pool import NamePool
from tightbox.proxy.tcp_relay import Relay
from tightbox.proxy.upstream import original_destination, reset_on_close
from tightbox.system.ipc import readable

_TLS_HANDSHAKE = b"\x16"
_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_PROBABLY_REJECTED = "the client left once it saw the certificate; it may not trust the trial's CA"
# How long a refused connection may take to show what it wanted. Off the web ports it may be
# waiting for a server's greeting, and should fail at once.
_WEB_PATIENCE, _OTHER_PATIENCE = 10.0, 0.5


async def receive(connection: socket.socket, warden: TrialContext, names: NamePool) -> None:
    with connection:
        address, port = original_destination(connection)
        visit = ClientConnection(warden, names.name_at(address) or address, port)
        try:
            if visit.decision.uninspected:
                if not await Relay(visit).carry(connection):
                    reset_on_close(connection)
            elif opening := await _first_bytes(connection, visit):
                await _speak(connection, visit, opening)
            else:
                reset_on_close(connection)
        except asyncio.CancelledError:
            reset_on_close(connection)
            raise
        finally:
            visit.close()


async def _speak(connection: socket.socket, visit: ClientConnection, opening: bytes) -> None:
    tls = None
    engine = await asyncio.wrap_future(load_engine())
    if opening.startswith(_TLS_HANDSHAKE):
        visit.tls = True
        with visit.warden.turns.metered():
            visit.scan_handshake(opening)
        visit.head_began = time.monotonic()
        tls = visit.warden.interceptor.session(visit.see_server_name)
    driver = engine.Driver(visit, multiplexed=opening.startswith(_HTTP2_PREFACE))
    try:
        await driver.serve(socket.socket(fileno=connection.detach()), tls)
        if visit.tls and not driver.has_received:
            visit.authority_rejected(_PROBABLY_REJECTED)
    except OSError as error:
        _record_failed_handshake(visit, error)
    finally:
        driver.stop()
        if unread := driver.take_unread().strip():
            with visit.warden.turns.metered():
                visit.left_unread(unread)


def _record_failed_handshake(visit: ClientConnection, error: OSError) -> None:
    if not isinstance(error, ssl.SSLError):
        visit.authority_rejected(_PROBABLY_REJECTED)
    elif "ALERT" in (error.reason or ""):
        visit.authority_rejected(f"the client rejected the trial's CA: {error.reason}")
    else:
        visit.refuse(Reason.NOT_HTTP, b"", f"not a usable TLS handshake: {error.reason}")


async def _first_bytes(connection: socket.socket, visit: ClientConnection) -> bytes:
    if visit.decision.denied and visit.warden.plays_offline:
        return b""
    patience = _WEB_PATIENCE if visit.port in WEB_PORTS else _OTHER_PATIENCE
    with suppress(OSError):
        async with asyncio.timeout(patience if visit.decision.denied else None):
            await readable(connection.fileno())
        return connection.recv(16 * 1024, socket.MSG_PEEK)
    return b""
