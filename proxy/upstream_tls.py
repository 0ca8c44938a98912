"""Makes verified TLS connections to a real server, and says why one failed."""

import asyncio
import socket
import ssl

from tightbox.proxy import unsupported
from tightbox.proxy.context import TrialContext
from tightbox.proxy.tls import Session, answers_certificate_request, upstream_context

_MAX_READ = 64 * 1024


class UpstreamTls:
    """The TLS of one `Upstream`."""

    def __init__(self, context: TrialContext, host: str, port: int) -> None:
        self._context = context
        self._host = host
        self._port = port
        self._was_asked_for_certificate = self._has_answered = False

    async def secure(self, sock: socket.socket, protocols: tuple[str, ...]) -> Session:
        """Closes the socket if it fails. In a thread, the arithmetic can use another processor."""
        loop, run_in_thread = asyncio.get_running_loop(), self._context.time_slice.run_in_thread

        def send_hello() -> Session:
            tls = Session(upstream_context(self._context.route.extra_ca, protocols), self._host)
            tls.handshake()
            return tls

        try:
            tls = await run_in_thread(send_hello)
            is_over = False
            while True:
                flight = tls.outgoing.read()
                self._was_asked_for_certificate |= answers_certificate_request(flight)
                await loop.sock_sendall(sock, flight)
                if is_over:
                    return tls
                if not (data := await loop.sock_recv(sock, _MAX_READ)):
                    raise ConnectionResetError
                tls.incoming.write(data)
                is_over = await run_in_thread(tls.handshake)
        except BaseException:
            sock.close()
            raise

    def diagnose(self, error: OSError) -> str | None:
        """Why the connection failed, if TLS is the cause."""
        problem = self.missing_certificate()
        if not problem and isinstance(error, ssl.SSLError):
            policy = self._context.policy
            problem = self._report(
                unsupported.upstream_tls_failure(error, policy, self._host, self._port)
            )
        return problem

    def note_answer(self, status: int) -> None:
        if status in unsupported.STATUSES_WITHOUT_CERTIFICATE:
            self.missing_certificate(f", and answered {status}")
        self._has_answered = True

    def missing_certificate(self, outcome: str = "") -> str | None:
        """Why the server has failed, if that may be it. Many ask for one, and do without."""
        if self._has_answered or not self._was_asked_for_certificate:
            return None
        cause = unsupported.CLIENT_CERTIFICATE + outcome
        policy = self._context.policy
        return self._report(unsupported.with_tcp_rule(cause, policy, self._host, self._port))

    def _report(self, detail: str) -> str:
        return self._context.report_unsupported(self._host, self._port, detail)
