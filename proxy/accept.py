"""Serves a connection that the gateway redirected, from its first bytes to its end.

The address that it was going to gives the host, which `ClientConnection` judges. Under a tcp rule
the connection is relayed. Otherwise TLS is intercepted, if it is used, and the HTTP driver makes
an `Exchange` of each request.
"""

import asyncio
import socket
import ssl
import time
from contextlib import suppress

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.proxy.connection import ClientConnection
from tightbox.proxy.context import TrialContext
from tightbox.proxy.http.driver import Driver
from tightbox.proxy.http.transport import reset_on_close
from tightbox.proxy.name_pool import NamePool
from tightbox.proxy.tcp_relay import Relay
from tightbox.system.ipc import readable

_SO_ORIGINAL_DST = 80
_TLS_HANDSHAKE = b"\x16"
_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_PROBABLY_REJECTED = "the client left once it saw the certificate; it may not trust the trial's CA"
# How long a refused connection may take to show what it wanted. Off the web ports it may be
# waiting for a server's greeting, and should fail at once.
_WEB_TIMEOUT, _OTHER_TIMEOUT = 10.0, 0.5


async def serve_connection(
    sock: socket.socket, context: TrialContext, names: NamePool, connections: set[ClientConnection]
) -> None:
    with sock:
        address, port = _original_destination(sock)
        connection = ClientConnection(context, names.name_at(address) or address, port, connections)
        try:
            if connection.decision.uninspected:
                if not await Relay(connection).carry(sock):
                    reset_on_close(sock)
            elif opening := await _first_bytes(sock, connection):
                await _serve_http(sock, connection, opening)
            else:
                reset_on_close(sock)
        except asyncio.CancelledError:
            reset_on_close(sock)
            raise
        finally:
            connection.close()


async def _serve_http(sock: socket.socket, connection: ClientConnection, opening: bytes) -> None:
    tls = None
    if opening.startswith(_TLS_HANDSHAKE):
        connection.tls = True
        with connection.context.time_slice.metered():
            connection.scan_handshake(opening)
        connection.head_began = time.monotonic()
        tls = connection.context.interceptor.session(connection.judge_server_name)
    driver = Driver(connection, multiplexed=opening.startswith(_HTTP2_PREFACE))
    try:
        await driver.serve(socket.socket(fileno=sock.detach()), tls)
        if connection.tls and not driver.has_received:
            connection.authority_rejected(_PROBABLY_REJECTED)
    except OSError as error:
        _record_failed_handshake(connection, error)
    finally:
        driver.stop()
        if unread := driver.take_unread().strip():
            with connection.context.time_slice.metered():
                connection.left_unread(unread)


def _record_failed_handshake(connection: ClientConnection, error: OSError) -> None:
    if not isinstance(error, ssl.SSLError):
        connection.authority_rejected(_PROBABLY_REJECTED)
    elif "ALERT" in (error.reason or ""):
        connection.authority_rejected(f"the client rejected the trial's CA: {error.reason}")
    else:
        connection.refuse(Reason.NOT_HTTP, b"", f"not a usable TLS handshake: {error.reason}")


async def _first_bytes(sock: socket.socket, connection: ClientConnection) -> bytes:
    if connection.decision.denied and connection.context.simulates_offline:
        return b""
    timeout = _WEB_TIMEOUT if connection.port in WEB_PORTS else _OTHER_TIMEOUT
    with suppress(OSError):
        async with asyncio.timeout(timeout if connection.decision.denied else None):
            await readable(sock.fileno())
        return sock.recv(16 * 1024, socket.MSG_PEEK)
    return b""


def _original_destination(sock: socket.socket) -> tuple[str, int]:
    try:
        raw = sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
    except FileNotFoundError:
        # It ended, and the kernel forgot it, while it waited. No rule can allow this address.
        return "0.0.0.0", 0
    return socket.inet_ntoa(raw[4:8]), int.from_bytes(raw[2:4])
