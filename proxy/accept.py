"""Serves a connection that the gateway redirected, from its first bytes to its end.

The address that it was going to gives the host, which `ClientConnection` judges. Under a tcp rule
the connection is relayed. Otherwise TLS is intercepted, if it is used, and the HTTP driver makes
an `Exchange` of each request.
"""

import asyncio
import re
import select
import socket
import time
from contextlib import suppress

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.proxy import unsupported
from tightbox.proxy.context import NamePool, TrialContext
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.http.driver import Driver
from tightbox.proxy.http.transport import reset_on_close
from tightbox.proxy.relay import Relay
from tightbox.proxy.tls import SandboxSession, Session, TlsError
from tightbox.system.ipc import readable

_SO_ORIGINAL_DST = 80
_TLS_HANDSHAKE = b"\x16"
_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_PROBABLY_REJECTED = "the client left once it saw the certificate; it may not trust the trial's CA"
_ALERT_ABOUT_CERTIFICATE = re.compile("ALERT_.*(UNKNOWN_CA|CERTIFICATE|DECRYPT_ERROR)")
# A client that takes longer to leave has given up for a reason of its own.
_REJECTION_SECONDS = 2.0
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
    tls: SandboxSession | None = None
    library = frozenset[int]()
    shown: list[float] = []
    trusting = connection.context.trusting_clients

    def show_certificate(server_name: str | None) -> str:
        # A client that waited in the listener's queue may be gone by now.
        shown[:] = [] if _has_left(descriptor) else [time.monotonic()]
        return connection.judge_server_name(server_name)

    def probably_rejected() -> bool:
        # To drop a spare connection or a cancelled request, Node does just what it does to reject.
        is_trusting = trusting.get(connection.host) == hash(library)
        if not (shown and tls and tls.has_shown_certificate):
            return False
        return time.monotonic() - shown[0] < _REJECTION_SECONDS and not is_trusting

    if opening.startswith(_TLS_HANDSHAKE):
        connection.tls = True
        # Or a whole batch of new connections would shake hands in one pass of the loop.
        await connection.context.time_slice.wait()
        with connection.context.time_slice.metered():
            connection.scan_handshake(opening)
            library = unsupported.library_of(opening)
        connection.head_began = time.monotonic()
        tls = connection.context.interceptor.session(show_certificate)
    driver = Driver(connection, multiplexed=opening.startswith(_HTTP2_PREFACE))
    descriptor = sock.detach()
    try:
        await driver.attach(socket.socket(fileno=descriptor), tls)
        verifies_later = tls and unsupported.verifies_after_handshake(library)
        if tls and not (verifies_later or connection.decision.denied):
            trusting[connection.host] = hash(library)
        await driver.wait()
        if tls and not connection.has_spoken:
            _note_alert(connection, tls)
            if verifies_later and not connection.is_recorded and probably_rejected():
                connection.authority_rejected(_PROBABLY_REJECTED)
    except TlsError as error:
        if tls and "ALERT" in error.reason:
            _note_alert(connection, tls)
        else:
            connection.refuse(Reason.NOT_HTTP, b"", unsupported.client_tls_failure(error))
    except OSError as error:
        connection.why_unused = "the client left during the TLS handshake"
        # Node and asyncio send no alert. A client that had not read the certificate would reset.
        if isinstance(error, ConnectionAbortedError) and probably_rejected():
            connection.authority_rejected(_PROBABLY_REJECTED)
    finally:
        driver.stop()
        if unread := driver.take_unread().strip():
            with connection.context.time_slice.metered():
                connection.left_unread(unread)


def _note_alert(connection: ClientConnection, tls: Session) -> None:
    """For a client that ended TLS before any request."""
    alert = tls.error.reason if tls.error else ""
    if _ALERT_ABOUT_CERTIFICATE.search(alert):
        connection.authority_rejected(f"the client rejected the trial's CA: {alert}")
    elif alert:
        connection.why_unused = f"the client ended TLS before any request: {alert}"
    else:
        connection.why_unused = "no request was sent after the TLS handshake"


def _has_left(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLRDHUP)
    return bool(poller.poll(0))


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
