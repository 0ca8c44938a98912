"""Does TLS on both sides: with the trial's CA towards the sandbox, and verified upstream.

Everything comes from memory, since a parser can open no file. pyOpenSSL sets connections up. Their
bytes go straight through its binding, because its own methods allocate a buffer for each record
and raise an exception for each pause.
"""

import functools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, cast

import certifi
import cryptography.hazmat.backends.openssl  # noqa: F401 (signing would import it late)
from cryptography import x509
from cryptography.hazmat.bindings.openssl.binding import Binding
from OpenSSL import SSL, crypto

from tightbox.netpolicy.names import is_address
from tightbox.netpolicy.pem import read_certificates
from tightbox.proxy.ca import Authority

HTTP1, HTTP2 = "http/1.1", "h2"

ChooseHost = Callable[[str | None], str]

_lib, _ffi = Binding().lib, Binding.ffi
# Found now, since in a callback its absence would look like a client's fault.
_CONNECTIONS = SSL.Connection._reverse_mapping
# For TLS 1.2. Without finite-field key exchange, no peer can make a handshake take long.
_CIPHERS = b"@SECLEVEL=2:ECDH+AESGCM:ECDH+CHACHA20:ECDH+AES:!aNULL:!eNULL:!aDSS:!SHA1:!AESCCM"
_SUITES = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
# A client that opens with a group behind the slash is asked for one before it. Within one machine
# that round trip costs less than the arithmetic.
_SANDBOX_GROUPS = b"X25519:P-256:X25519MLKEM768/P-384:P-521:X448"
# The starred ones are sent at once, so that nearly no server has to ask.
_UPSTREAM_GROUPS = b"*X25519MLKEM768:*X25519:P-256:P-384:P-521:X448"
_GROUPS_BEFORE_OPENSSL_3_5 = b"X25519:P-256:P-384:P-521:X448"
_PROTOCOLS = {each: _ffi.new("unsigned char[]", each) for each in (HTTP2.encode(), HTTP1.encode())}
_PUBLIC_ROOTS = certifi.contents()
_TLS_1_3 = 0x0304
_HANDSHAKE, _ENCRYPTED, _CERTIFICATE = 22, 23, 11
_WRONG_NAME, _WRONG_ADDRESS = 62, 64
_MISMATCHES = {_WRONG_NAME: "Hostname", _WRONG_ADDRESS: "IP address"}
# As in OpenSSL, a wildcard stands for one label before two or more regular ones.
_BELOW_WILDCARD = re.compile(r"[a-z0-9-]+((?:\.(?!-)[a-z0-9-]+(?<!-)){2,})")
_MAX_HOSTS = 128
# How long one verification of a server's certificate stands for the sessions that resume it.
_RESUMPTION_SECONDS = 300
_MAX_RECORD = 16 * 1024
# Shared, since what is put in them is copied out at once. So all TLS runs on one thread.
_RECORD, _START = _ffi.new("char[]", _MAX_RECORD), _ffi.new("char **")
_SCRATCH = _ffi.new("char[]", 32 * _MAX_RECORD)


class TlsError(OSError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        """OpenSSL's name for it, such as TLSV1_ALERT_UNKNOWN_CA."""


class UntrustedCertificate(TlsError):
    def __init__(self, code: int, host: str) -> None:
        super().__init__("CERTIFICATE_VERIFY_FAILED")
        self.code = code
        self.cause = (
            f"{_MISMATCHES[code]} mismatch, certificate is not valid for '{host}'"
            if code in _MISMATCHES
            else _ffi.string(_lib.X509_verify_cert_error_string(code)).decode()
        )


class Session(SSL.Connection):
    """One end of a TLS connection, with no socket: `feed` it, and send on its `output`."""

    def __init__(self, context: SSL.Context) -> None:
        super().__init__(context)
        self.has_ended = False
        """Whether the peer will send no more."""
        self.error: TlsError | None = None
        """What ended it, such as the peer's alert."""
        self.has_only_tickets = False
        """Whether the `output` should wait for data to go with.

        A client that closes with tickets unread resets the connection, and what it sent is lost.
        """

    @property
    def is_resumed(self) -> bool:
        return bool(_lib.SSL_session_reused(self._ssl))

    def feed(self, data: bytes | memoryview) -> None:
        if _lib.BIO_write(self._into_ssl, _ffi.from_buffer(data), len(data)) != len(data):
            raise MemoryError

    def output(self) -> bytes:
        """Take what is to be sent to the peer."""
        parts = []
        while (size := _lib.BIO_read(self._from_ssl, _SCRATCH, len(_SCRATCH))) > 0:
            parts.append(_ffi.unpack(_SCRATCH, size))
            if size < len(_SCRATCH):
                break
        return b"".join(parts)

    def handshake(self) -> bool:
        """Go as far as what has come allows. Returns whether it is over, or raises `TlsError`."""
        if not self.has_ended:
            if (result := _lib.SSL_do_handshake(self._ssl)) == 1:
                return True
            self._note_pause(result)
        if self.has_ended:
            raise self.error or TlsError("")
        return False

    def decrypt(self) -> bytes:
        """The data of all the whole records that have come. It may set `has_ended`."""
        # The queue is the thread's, and what others left in it would pass for this one's failure.
        _lib.ERR_clear_error()
        records = []
        while (size := _lib.SSL_read(self._ssl, _RECORD, _MAX_RECORD)) > 0:
            records.append(_ffi.unpack(_RECORD, size))
            if size < _MAX_RECORD and not _lib.BIO_get_mem_data(self._into_ssl, _START):
                break
        else:
            self._note_pause(size)
        return b"".join(records)

    def encrypt(self, data: bytes) -> None:
        """Add it to the `output`, or raise `TlsError`."""
        self.has_only_tickets = False
        if _lib.SSL_write(self._ssl, _ffi.from_buffer(data), len(data)) != len(data):
            raise self._failure()

    def say_goodbye(self) -> None:
        """Add to the `output` that nothing was cut off, unless the session has failed."""
        if not self.error:
            _lib.SSL_shutdown(self._ssl)
            _lib.ERR_clear_error()

    def release(self) -> None:
        """For when its socket has closed. With no goodbye, OpenSSL would forbid resuming it."""
        _lib.SSL_set_shutdown(self._ssl, SSL.SENT_SHUTDOWN)

    def _note_pause(self, result: int) -> None:
        cause = _lib.SSL_get_error(self._ssl, result)
        if cause != _lib.SSL_ERROR_WANT_READ:
            self.has_ended = True
            if cause != _lib.SSL_ERROR_ZERO_RETURN:
                self.error = self.error or self._failure()

    def _failure(self) -> TlsError:
        reason = b""
        while code := _lib.ERR_get_error():
            if text := _lib.ERR_reason_error_string(code):
                reason = _ffi.string(text)
        return TlsError(re.sub(r"\W", "_", reason.decode().upper()))


def _new_context(groups: bytes) -> SSL.Context:
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_cipher_list(_CIPHERS)
    _lib.SSL_CTX_set_ciphersuites(context._context, _SUITES)
    if not _lib.SSL_CTX_set1_curves_list(context._context, groups):
        _lib.ERR_clear_error()
        _lib.SSL_CTX_set1_curves_list(context._context, _GROUPS_BEFORE_OPENSSL_3_5)
    context.set_options(SSL.OP_ALL | SSL.OP_NO_COMPRESSION | SSL.OP_CIPHER_SERVER_PREFERENCE)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    _lib.SSL_CTX_clear_mode(context._context, _lib.SSL_MODE_ENABLE_PARTIAL_WRITE)
    return context


class Interceptor:
    """Terminates one trial's TLS for any host, with certificates from its authority."""

    def __init__(self, authority: Authority) -> None:
        # It holds the keys of the tickets, so no other trial can resume this one's sessions.
        self._context = _new_context(_SANDBOX_GROUPS)
        _lib.SSL_CTX_set_tlsext_servername_callback(self._context._context, _ON_SERVER_NAME)
        self._context_for = functools.lru_cache(_MAX_HOSTS)(
            functools.partial(_host_context, authority)
        )

    def session(self, choose_host: ChooseHost) -> "SandboxSession":
        """It asks `choose_host` which host to be, given the client's server name."""
        context_for = self._context_for
        return SandboxSession(self._context, lambda name: context_for(choose_host(name)))


def _host_context(authority: Authority, host: str) -> SSL.Context:
    certificate, key = authority.certify(host)
    context = _new_context(_SANDBOX_GROUPS)
    context.use_certificate(certificate)
    context.use_privatekey(key)
    _lib.SSL_CTX_set_alpn_select_cb(context._context, _ON_PROTOCOLS, _ffi.NULL)
    return context


class SandboxSession(Session):
    def __init__(self, context: SSL.Context, choose: Callable[[str | None], SSL.Context]) -> None:
        super().__init__(context)
        self.set_accept_state()
        self._choose: Callable[[str | None], SSL.Context] | None = choose
        self._raised: BaseException | None = None

    @property
    def has_shown_certificate(self) -> bool:
        """Once a host was chosen. It has not if it resumed, or only asked for another hello."""
        is_old = _lib.SSL_version(self._ssl) < _TLS_1_3
        return not self.is_resumed and (is_old or self.get_finished() is not None)

    @staticmethod
    def become_host(end: Any, *_: object) -> Any:
        """OpenSSL calls this for each ClientHello, with or without a name or a ticket."""
        self = cast(SandboxSession, _CONNECTIONS[end])
        try:
            # If a client resumed TLS 1.2, OpenSSL would report that session's server name, and
            # not the one that the client sent.
            if _lib.SSL_version(end) < _TLS_1_3:
                _lib.SSL_set_options(end, SSL.OP_NO_TICKET)
            name = self.get_servername()
            if self._choose is None or (name and not name.isascii()):
                raise TlsError("BAD_SERVER_NAME")
            self.set_context(self._choose(None if name is None else name.decode()))
        except BaseException as error:
            # It cannot pass through OpenSSL, so `handshake` raises it.
            self._raised = error
            return _lib.SSL_TLSEXT_ERR_ALERT_FATAL
        return _lib.SSL_TLSEXT_ERR_OK

    def handshake(self) -> bool:
        try:
            is_over = super().handshake()
        finally:
            if self._raised:
                raise self._raised
        self.has_only_tickets = is_over and _lib.SSL_version(self._ssl) >= _TLS_1_3
        return is_over

    def release(self) -> None:
        super().release()
        # It refers to the connection, which would then wait for the cycle collector.
        self._choose = None


def _choose_protocol(_: object, choice: Any, size: Any, offer: Any, length: int, __: object) -> Any:
    offered, start, names = _ffi.buffer(offer, length)[:], 0, set()
    while start < length:
        end = start + 1 + offered[start]
        names.add(offered[start + 1 : end])
        start = end
    for name, constant in _PROTOCOLS.items():
        if name in names:
            choice[0], size[0] = constant, len(name)
            return _lib.SSL_TLSEXT_ERR_OK
    return _lib.SSL_TLSEXT_ERR_NOACK


# pyOpenSSL would make these anew for each context, which reads /proc and maps executable memory.
_ON_SERVER_NAME = _ffi.callback(
    "int(SSL *, int *, void *)", SandboxSession.become_host, _lib.SSL_TLSEXT_ERR_ALERT_FATAL
)
_ON_PROTOCOLS = _ffi.callback(
    "int(SSL *, unsigned char **, unsigned char *, const unsigned char *, unsigned int, void *)",
    _choose_protocol,
    _lib.SSL_TLSEXT_ERR_ALERT_FATAL,
)


@dataclass(frozen=True, slots=True)
class _Ticket:
    session: SSL.Session
    expires: float


class Verifier:
    """Starts one trial's TLS to real servers, and resumes their sessions for that trial alone."""

    def __init__(self, extra_ca: str | None) -> None:
        self._context = _upstream_context(extra_ca)
        self._tickets: dict[tuple[str, int], _Ticket] = {}

    def session(self, host: str, port: int, protocols: tuple[str, ...]) -> "UpstreamSession":
        session = UpstreamSession(self._context, host, port, protocols)
        ticket = self._tickets.get((host, port))
        if ticket and time.monotonic() < ticket.expires:
            session.set_session(ticket.session)
            session.offered = ticket
        return session

    def forget(self, host: str, port: int) -> None:
        """After a failure, since some servers hang up on a ticket that they cannot use."""
        self._tickets.pop((host, port), None)

    def remember(self, session: "UpstreamSession") -> None:
        """Call it once the server has answered, since its tickets follow the handshake."""
        # A server that is resumed does not ask again, and its refusal could not be explained.
        if session.is_verified and not session.was_asked_for_certificate:
            resumed = session.offered if session.is_resumed else None
            expires = resumed.expires if resumed else session.began + _RESUMPTION_SECONDS
            if state := session.get_session():
                self._tickets.pop(session.server, None)
                self._tickets[session.server] = _Ticket(state, expires)
            if len(self._tickets) > _MAX_HOSTS:
                del self._tickets[next(iter(self._tickets))]


class UpstreamSession(Session):
    def __init__(
        self, context: SSL.Context, host: str, port: int, protocols: tuple[str, ...]
    ) -> None:
        super().__init__(context)
        self.server, self.began = (host, port), time.monotonic()
        self.offered: _Ticket | None = None
        self.is_verified = self.was_asked_for_certificate = False
        self.set_connect_state()
        self.set_alpn_protos([each.encode() for each in protocols])
        expected = _lib.SSL_get0_param(self._ssl)
        _lib.X509_VERIFY_PARAM_set_hostflags(expected, _lib.X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS)
        if is_address(host):
            address = ip_address(host).packed
            is_set = _lib.X509_VERIFY_PARAM_set1_ip(expected, address, len(address))
        else:
            self.set_tlsext_host_name(name := host.encode())
            is_set = name and _lib.X509_VERIFY_PARAM_set1_host(expected, name, len(name))
        # OpenSSL 4 will not look for a name of one letter, or one with a hyphen at a label's end,
        # which some sites give their users. It still checks the chain.
        self._must_match_name = not is_set
        if self._must_match_name:
            _lib.ERR_clear_error()
            # That could bring another certificate, whose name nothing would check.
            _lib.SSL_set_options(self._ssl, SSL.OP_NO_RENEGOTIATION)

    def handshake(self) -> bool:
        is_over, host = super().handshake(), self.server[0]
        if is_over and self._must_match_name and not _names(self.get_peer_certificate(), host):
            self.has_ended, self.error = True, UntrustedCertificate(_WRONG_NAME, host)
            raise self.error
        self.is_verified = is_over
        if size := _lib.BIO_get_mem_data(self._from_ssl, _START):
            self.was_asked_for_certificate |= _holds_certificate(_ffi.unpack(_START[0], size))
        return self.is_verified

    def _failure(self) -> TlsError:
        error = super()._failure()
        code = _lib.SSL_get_verify_result(self._ssl)
        return UntrustedCertificate(code, self.server[0]) if code else error


def _names(certificate: crypto.X509 | None, host: str) -> bool:
    """Whether it is for this host, by the rules that OpenSSL has for other names."""
    try:
        assert certificate is not None
        parsed = certificate.to_cryptography()
        names: list[str | bytes] = [
            name
            for each in parsed.extensions
            if isinstance(each.value, x509.SubjectAlternativeName)
            for name in each.value.get_values_for_type(x509.DNSName)
        ] or [each.value for each in parsed.subject.get_attributes_for_oid(x509.OID_COMMON_NAME)]
    except Exception:  # Its parser's errors have no common base.
        return False
    wanted = {host, "*" + below[1]} if (below := _BELOW_WILDCARD.fullmatch(host)) else {host}
    return any(each.isascii() and each.lower() in wanted for each in names)


def _holds_certificate(flight: bytes) -> bool:
    """Whether these records of a client's handshake hold a Certificate, which is empty.

    pyOpenSSL does not say that one was asked for. TLS 1.2 sends it first and in the clear. In
    TLS 1.3 it is an encrypted record before the only other one, which is Finished.
    """
    if flight[:1] + flight[5:6] == bytes([_HANDSHAKE, _CERTIFICATE]):
        return True
    encrypted = 0
    while flight:
        encrypted += flight[0] == _ENCRYPTED
        flight = flight[5 + int.from_bytes(flight[3:5]) :]
    return encrypted > 1


@functools.lru_cache(maxsize=32)
def _upstream_context(extra_ca: str | None) -> SSL.Context:
    """Trusts certifi's authorities and the task's, and nothing that the host has added."""
    context = _new_context(_UPSTREAM_GROUPS)
    context.set_verify(SSL.VERIFY_PEER)
    store = context.get_cert_store()
    assert store is not None
    # A task may name a company's intermediate CA without its root.
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
    for certificate in (*_public_roots(), *_parse(extra_ca or "")):
        store.add_cert(certificate)
    return context


@functools.cache
def _public_roots() -> list[crypto.X509]:
    return _parse(_PUBLIC_ROOTS)


def _parse(pem: str) -> list[crypto.X509]:
    return [each.parse() for each in read_certificates(pem)]
