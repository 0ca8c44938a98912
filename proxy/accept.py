"""Serves a connection that the gateway redirected, from its first bytes to its end.

The address that it was going to gives the host, which `ClientConnection` judges. Under a tcp rule
the connection is relayed. Otherwise TLS is intercepted, if it is used, and the HTTP driver makes
an `Exchange` of each request.
"""

import asyncio
import fcntl
import os
import re
import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress

from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.proxy import unsupported
from tightbox.proxy.approvals import Subject
from tightbox.proxy.context import NamePool, TrialContext
from tightbox.proxy.exchange import ClientConnection
from tightbox.proxy.http.driver import Driver, reset_on_close
from tightbox.proxy.tls import Session
from tightbox.proxy.upstream import UpstreamError
from tightbox.system.ipc import close_all, readable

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
_CHUNK = 32 * 1024
_PIPE_SIZE = 1024 * 1024


async def serve_connection(
    sock: socket.socket, context: TrialContext, names: NamePool, connections: set[ClientConnection]
) -> None:
    with sock:
        address, port = _original_destination(sock)
        connection = ClientConnection(context, names.name_at(address) or address, port, connections)
        try:
            if connection.decision.uninspected:
                if not await _Relay(connection).carry(sock):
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
    shown: list[float] = []
    trusting = connection.context.trusting_clients

    def show_certificate(server_name: str | None) -> str:
        # A client that waited in the listener's queue may be gone by now.
        if not _has_left(descriptor):
            shown.append(time.monotonic())
        return connection.judge_server_name(server_name)

    def probably_rejected() -> bool:
        # To drop a spare connection or a cancelled request, Node does just what it does to reject.
        is_trusting = trusting.get(connection.host) == unsupported.library_of(opening)
        return bool(shown) and time.monotonic() - shown[0] < _REJECTION_SECONDS and not is_trusting

    if opening.startswith(_TLS_HANDSHAKE):
        connection.tls = True
        with connection.context.time_slice.metered():
            connection.scan_handshake(opening)
        connection.head_began = time.monotonic()
        tls = connection.context.interceptor.session(show_certificate)
    driver = Driver(connection, multiplexed=opening.startswith(_HTTP2_PREFACE))
    descriptor = sock.detach()
    try:
        await driver.attach(socket.socket(fileno=descriptor), tls)
        verifies_later = tls and unsupported.verifies_after_handshake(opening)
        if tls and not (verifies_later or connection.decision.denied):
            trusting[connection.host] = unsupported.library_of(opening)
        await driver.wait()
        if tls and not connection.has_spoken:
            _note_alert(connection, tls)
            if verifies_later and not connection.is_recorded and probably_rejected():
                connection.authority_rejected(_PROBABLY_REJECTED)
    except ssl.SSLError as error:
        if tls and "ALERT" in (error.reason or ""):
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
    alert = (tls.error and tls.error.reason) or ""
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


class _Cut(Exception):
    """A budget ran out."""


class _Relay:
    """Carries a connection under a `protocol: tcp` rule. Its bytes are counted, but not read."""

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection
        self._context = connection.context
        self._sent = self._received = 0

    async def carry(self, sandbox: socket.socket) -> bool:
        """Returns whether both sides ended it in good order."""
        connection, context = self._connection, self._context
        host, port, decision = connection.host, connection.port, connection.decision
        if decision.asks:
            timeout = context.policy.ask_timeout
            decision = await context.approvals.settle(decision, Subject(host, port), timeout)
        if not decision.denied:
            decision = context.admit(decision, len(host))
        problem = None
        if not decision.denied:
            try:
                await connection.upstream.resolve()
                decision = connection.upstream.guard(connection.decision)
            except UpstreamError as error:
                problem = str(error)
        if decision.denied:
            connection.record(decision, None)
            return False
        connection.is_recorded = True
        outbound_event = context.recorder.outbound(
            "tcp", decision, host, port, inspected=False, **connection.upstream.caveats
        )
        try:
            problem = problem or await self._connect_and_copy(sandbox)
        except asyncio.CancelledError:
            problem = connection.ending
            raise
        finally:
            sizes = {"request_bytes": self._sent, "response_bytes": self._received}
            connection.record_end(outbound_event, problem, connection.upstream.address, **sizes)
        return problem is None

    async def _connect_and_copy(self, sandbox: socket.socket) -> str | None:
        problem = None
        try:
            with closing(await self._connection.upstream.connect()) as server:
                async with asyncio.TaskGroup() as copies:
                    sending = copies.create_task(self._copy(sandbox, server, outward=True))
                    copies.create_task(self._copy(server, sandbox, outward=False))
                    # The group would pass a cancellation on only after one more turn.
                    self._connection.hang_up = lambda _: sending.cancel()
        except* (UpstreamError, _Cut) as errors:
            problem = str(errors.exceptions[0])
        except* OSError:
            problem = "the connection was reset"
        return problem

    async def _copy(self, source: socket.socket, target: socket.socket, *, outward: bool) -> None:
        loop, time_slice = asyncio.get_running_loop(), self._context.time_slice
        count = self._count_sent if outward else self._count_received
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := await loop.sock_recv(source, _CHUNK):
            await time_slice.wait()
            with time_slice.metered():
                count(len(data))
                unsent = _send(target, data)
            is_bulk = len(data) == _CHUNK
            while is_bulk and not unsent:
                await time_slice.wait()
                with time_slice.metered():
                    is_bulk, unsent = _splice(source, target, count)
            if unsent:
                await loop.sock_sendall(target, unsent)
        target.shutdown(socket.SHUT_WR)

    def _count_sent(self, size: int) -> None:
        connection = self._connection
        connection.last_active = time.monotonic()
        if (outcome := self._context.spend(connection.decision, size)).denied:
            connection.record(outcome, None)
            raise _Cut(f"it was cut: {outcome.reason}")
        self._sent += size

    def _count_received(self, size: int) -> None:
        self._connection.last_active = time.monotonic()
        self._received += size


def _send(target: socket.socket, data: bytes) -> bytes:
    """Returns what there was no room for."""
    try:
        return data[target.send(data) :]
    except BlockingIOError:
        return data


def _splice(
    source: socket.socket, target: socket.socket, count: Callable[[int], None]
) -> tuple[bool, bytes]:
    """Move what is waiting without copying it. Returns whether any was, and what did not fit.

    The pipe lasts for one step, because all of a user's pipes share one quota.
    """
    reading, writing = os.pipe()
    size = left = 0
    try:
        with suppress(PermissionError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        with suppress(BlockingIOError):
            size = left = os.splice(
                source.fileno(), writing, _PIPE_SIZE, flags=os.SPLICE_F_NONBLOCK
            )
            count(size)
            while left:
                left -= os.splice(reading, target.fileno(), left, flags=os.SPLICE_F_NONBLOCK)
        return size > 0, os.read(reading, left) if left else b""
    finally:
        close_all([reading, writing])
