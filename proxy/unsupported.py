"""Recognises what the proxy cannot carry, and words the cause and the remedy."""

import re
from contextlib import suppress

from tightbox.netpolicy.advice import tcp_remedy
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.proxy.tls import TlsError, UntrustedCertificate

CLIENT_CERTIFICATE = "it asked for a client certificate, which the proxy cannot present"
# What servers answer when they let the handshake end without one. The last two are nginx's.
STATUSES_WITHOUT_CERTIFICATE = (400, 403, 495, 496)

_SERVER_SPEAKS_FIRST = {
    21: "FTP",
    22: "SSH",
    23: "Telnet",
    **dict.fromkeys((25, 465, 587), "SMTP"),
    **dict.fromkeys((110, 995), "POP3"),
    **dict.fromkeys((143, 993), "IMAP"),
    3306: "MySQL",
    5900: "VNC",
}
# Elsewhere a silent client may be keeping a connection ready, which web servers allow for a minute.
_PATIENCE_AT_THOSE, _PATIENCE_ELSEWHERE = 3.0, 60.0
_START_OF_HTTP = re.compile(rb"[A-Z]+ /")
_ALPN, _PADDING, _ENCRYPT_THEN_MAC, _RECORD_SIZE_LIMIT, _PRE_SHARED_KEY = 16, 21, 22, 28, 41
_MAX_EXTENSIONS, _MAX_ALPN = 64, 256
# OpenSSL's codes for a chain that leads to no known authority.
_UNKNOWN_AUTHORITY = (2, 18, 19, 20, 21)
_OLD_TLS = re.compile("PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|LEGACY|TOO_SMALL|NO_SHARED_CIPHER")


def with_tcp_rule(cause: str, policy: Policy, host: str, port: int) -> str:
    return f"{cause}. {tcp_remedy(policy, host, port)}"


def upstream_tls_failure(error: TlsError, policy: Policy, host: str, port: int) -> str:
    if isinstance(error, UntrustedCertificate):
        cause = f"its certificate is not trusted: {error.cause}"
        if error.code in _UNKNOWN_AUTHORITY:
            remedy = "If it comes from a private CA, name that CA in network.upstream.extra_ca"
            return f"{cause}. {remedy}"
    elif error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS on this port. If it speaks plain HTTP, use http://"
    elif _OLD_TLS.search(error.reason):
        cause = f"its TLS is too old for the proxy, which needs 1.2 or later ({error.reason})"
    elif "NO_APPLICATION_PROTOCOL" in error.reason:
        cause = "it takes no version of HTTP that the client offered, so try one that speaks HTTP/2"
    else:
        cause = f"TLS failed: {error.reason or 'the server ended the handshake'}"
    return with_tcp_rule(cause, policy, host, port)


def client_tls_failure(error: TlsError) -> str:
    if _OLD_TLS.search(error.reason):
        return (
            f"the client's TLS is too old for the proxy, which needs 1.2 or later ({error.reason})"
        )
    return f"not a usable TLS handshake: {error.reason or 'the client ended it'}"


def other_protocol(data: bytes, hello: bytes) -> str | None:
    """What a client spoke in place of HTTP. None if it only broke off a request."""
    if _START_OF_HTTP.match(data):
        return None
    name = "SSH" if data.startswith(b"SSH-") else "a protocol that is not HTTP"
    return other_application(hello) or f"the client speaks {name}"


def other_application(hello: bytes) -> str | None:
    if not (offered := _offered(hello)) or offers_http(hello):
        return None
    names = b", ".join(offered)[:40].decode("ascii", "replace")
    return f"the client's TLS offers only {names} (ALPN), which is not HTTP"


def offers_http(hello: bytes) -> bool:
    return any(each == b"h2" or each.startswith(b"http/1.") for each in _offered(hello))


def verifies_after_handshake(library: frozenset[int]) -> bool:
    """As git and wget do on GnuTLS, which alone of the common libraries offers both of these."""
    return {_ENCRYPT_THEN_MAC, _RECORD_SIZE_LIMIT} <= library


def library_of(hello: bytes) -> frozenset[int]:
    """Much the same for all of one program's handshakes, whether or not they resume a session."""
    return frozenset(_extensions(hello).keys() - {_PADDING, _PRE_SHARED_KEY})


def patience_at(port: int) -> float:
    """How long a client may wait for a greeting, which no server will be dialled for."""
    return _PATIENCE_AT_THOSE if port in _SERVER_SPEAKS_FIRST else _PATIENCE_ELSEWHERE


def awaited_greeting(port: int) -> str:
    name = _SERVER_SPEAKS_FIRST.get(port, "SMTP or MySQL")
    return f"the client sent nothing, as in {name}, where the server speaks first"


def datagram(port: int | None) -> str:
    if port in WEB_PORTS:
        return "QUIC (HTTP/3) runs on UDP, which cannot be carried. Use HTTP/2 or HTTP/1.1, on TCP"
    return "UDP cannot be carried. Use the service over TCP, under a rule with protocol: tcp"


def _offered(hello: bytes) -> list[bytes]:
    names, rest = [], _extensions(hello).get(_ALPN, b"")[2:_MAX_ALPN]
    with suppress(IndexError):
        while rest:
            name, rest = _vector(rest, 1)
            names.append(name)
    return names


def _extensions(hello: bytes) -> dict[int, bytes]:
    """Those of a ClientHello (RFC 8446, section 4.1.2), as far as it has arrived."""
    found = {}
    with suppress(IndexError):
        # The record's and the message's headers, the version and the random bytes.
        rest = hello[43:]
        for width in (1, 2, 1):
            _, rest = _vector(rest, width)
        rest = rest[2:]
        for _ in range(_MAX_EXTENSIONS):
            kind = int.from_bytes(rest[:2])
            found[kind], rest = _vector(rest[2:], 2)
    return found


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """The item that starts `data` with a length of `width` bytes, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise IndexError
    return data[width:end], data[end:]
