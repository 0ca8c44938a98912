"""Sets up TLS on both sides: the trial's CA towards the sandbox, and verification upstream."""

import functools
import ssl
from collections.abc import Callable
from typing import Any, Protocol, cast

import certifi

from tightbox.system.syscalls import memfd_create

HTTP1, HTTP2 = "http/1.1", "h2"
_HANDSHAKE, _ENCRYPTED, _CERTIFICATE = 22, 23, 11

ChooseHost = Callable[[str | None], str]


class Issuer(Protocol):
    def issue(self, host: str) -> bytes:
        """A server certificate for `host` and its key, as PEM."""


def server_context(certificate_and_key: bytes, protocols: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(protocols)
    # The ssl module loads keys only by path, and this key must never touch a disk.
    with open(memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(certificate_and_key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class Session:
    """One end of a TLS connection, in memory. With a `server_name` it is the client."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.end = context.wrap_bio(self.incoming, self.outgoing, not server_name, server_name)
        self.error: ssl.SSLError | None = None
        """What ended it, such as the peer's alert."""

    def handshake(self) -> bool:
        """Go as far as what has come allows. Returns whether the handshake is over."""
        try:
            self.end.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True


def answers_certificate_request(flight: bytes) -> bool:
    """Whether these records of a client's handshake hold a Certificate, which is empty.

    The ssl module does not say that one was asked for. TLS 1.2 sends it first and in the clear. In
    TLS 1.3 it is an encrypted record before the only other one, which is Finished.
    """
    if flight[:1] + flight[5:6] == bytes([_HANDSHAKE, _CERTIFICATE]):
        return True
    encrypted = 0
    while flight:
        encrypted += flight[0] == _ENCRYPTED
        flight = flight[5 + int.from_bytes(flight[3:5]) :]
    return encrypted > 1


class _InterceptedSSLObject(ssl.SSLObject):
    choose_host: ChooseHost
    spare_context: Callable[[], None] | None = None

    def do_handshake(self) -> None:
        super().do_handshake()
        # TLS 1.2 leaves a session in its context. For a client that resumed it, OpenSSL would
        # report that session's server name, and not the one that the client sent.
        if self.spare_context and self.version() == "TLSv1.3":
            self.spare_context()
        self.spare_context = None


class Interceptor:
    """Terminates TLS for any host, with certificates from one authority."""

    def __init__(self, authority: Issuer, protocols: tuple[str, ...] = (HTTP2, HTTP1)) -> None:
        self._context_for = functools.lru_cache(maxsize=128)(
            lambda host: server_context(authority.issue(host), protocols)
        )
        self._spare: list[ssl.SSLContext] = []

    def context(self, choose_host: ChooseHost) -> ssl.SSLContext:
        """A context that asks `choose_host` which host to be, given the client's server name."""
        return self._switching(lambda _, name: choose_host(name))

    def session(self, choose_host: ChooseHost) -> Session:
        """The same for one connection, which mostly spares the cost of a new context."""
        if self._spare:
            context = self._spare.pop()
        else:
            context = self._switching(lambda end, name: end.choose_host(name))
            context.sslobject_class = _InterceptedSSLObject
        session = Session(context)
        end = cast(_InterceptedSSLObject, session.end)
        end.choose_host = choose_host
        end.spare_context = functools.partial(self._spare.append, context)
        return session

    def _switching(self, choose: Callable[[Any, str | None], str]) -> ssl.SSLContext:
        context_for = self._context_for

        def switch(end: ssl.SSLSocket | ssl.SSLObject, server_name: str | None, _: object) -> None:
            end.context = context_for(choose(end, server_name))

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        context.sni_callback = switch
        return context


@functools.lru_cache(maxsize=32)
def upstream_context(extra_ca: str | None, protocols: tuple[str, ...]) -> ssl.SSLContext:
    """Trusts certifi's authorities and the task's, and nothing that the host has added."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # A task may name a company's intermediate CA without its root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cafile=certifi.where(), cadata=extra_ca)
    context.set_alpn_protocols(protocols)
    return context
