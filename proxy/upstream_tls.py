"""Makes verified TLS connections to a real server, and says why one failed."""

import socket

from tightbox.proxy import unsupported
from tightbox.proxy.context import TrialContext
from tightbox.proxy.tls import Session, TlsError, UpstreamSession


class UpstreamTls:
    """The TLS of one `Upstream`."""

    def __init__(self, context: TrialContext, host: str, port: int) -> None:
        self._context = context
        self._host = host
        self._port = port
        self._latest: UpstreamSession | None = None
        self._was_asked_for_certificate = self._has_answered = False

    async def secure(self, sock: socket.socket, protocols: tuple[str, ...]) -> Session:
        """A session whose handshake the transport is to do. Closes the socket if it fails."""
        try:
            await self._context.time_slice.wait()
            with self._context.time_slice.metered():
                self._was_asked_for_certificate = self._was_asked()
                self._latest = self._context.verifier.session(self._host, self._port, protocols)
        except BaseException:
            sock.close()
            raise
        return self._latest

    def diagnose(self, error: OSError) -> str | None:
        """Why the connection failed, if TLS is the cause."""
        if self._latest and self._latest.offered:
            self._context.verifier.forget(self._host, self._port)
        problem = self.missing_certificate()
        if not problem and isinstance(error, TlsError):
            policy = self._context.policy
            problem = self._report(
                unsupported.upstream_tls_failure(error, policy, self._host, self._port)
            )
        return problem

    def note_answer(self, status: int) -> None:
        if status in unsupported.STATUSES_WITHOUT_CERTIFICATE:
            self.missing_certificate(f", and answered {status}")
        self._has_answered = True
        if self._latest:
            self._context.verifier.remember(self._latest)
            self._latest = None

    def missing_certificate(self, outcome: str = "") -> str | None:
        """Why the server has failed, if that may be it. Many ask for one, and do without."""
        if self._has_answered or not self._was_asked():
            return None
        cause = unsupported.CLIENT_CERTIFICATE + outcome
        policy = self._context.policy
        return self._report(unsupported.with_tcp_rule(cause, policy, self._host, self._port))

    def _was_asked(self) -> bool:
        is_latest_asked = self._latest is not None and self._latest.was_asked_for_certificate
        return self._was_asked_for_certificate or is_latest_asked

    def _report(self, detail: str) -> str:
        return self._context.report_unsupported(self._host, self._port, detail)
