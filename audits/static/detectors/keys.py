"""Finds private keys in the forms that `find_secrets` leaves, and the certificates of a key."""

import base64
import ipaddress
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tightbox.audits.static.detectors.encoded import decode_base64
from tightbox.audits.static.detectors.values import is_random
from tightbox.netpolicy.pem import Certificate
from tightbox.netpolicy.secret_patterns import PRIVATE_KEY, Secret

# An encrypted PKCS #8 key, PuTTY's third format, and the private part of a JSON web key.
ANCHOR = rb'BEGIN ENCRYPTED PRIVATE KEY-----|PuTTY-User-Key-File-3|"d": ?"'
_BODY = re.compile(rb"(?:(?:\s|\\n){1,40}+[A-Za-z0-9+/=]{16,100}+){2,200}")
_PUTTY_BODY = re.compile(rb"(?s).{0,2000}?Private-Lines: \d+(" + _BODY.pattern[:-7] + rb"{1,200})")
_WEB_KEY_BODY = re.compile(rb'([\w-]{43,1400})"')
# PKCS #8, then PKCS #1, then SEC 1.
_DER = re.compile(
    rb"(?s)\x30(?:\x82..|\x81.|.)\x02\x01"
    rb"(?:\0\x30.\x06.(?:\x2a\x86\x48|\x2b\x65)|\0\x02[\x81\x82]|\x01\x04[\x20\x30\x42])"
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]{200,20000}+)")
_NOT_BASE64 = re.compile(rb"\\[rn]|[^A-Za-z0-9+/]")
_COMMON_NAME = re.compile(r"(?m)^ +Subject:.*?\bCN ?= ?([^,/\n]+)")
_OTHER_NAME = re.compile(r"(?:DNS|IP Address):([^,\s]+)")
_TEST_HOST = re.compile(
    r"(?:^|\.)(?:example(?:\.(?:com|net|org))?|tests?|invalid|localhost6?(?:\.localdomain6?)?)\.?$"
)


class _Certified(NamedTuple):
    public_part: bytes
    subject: str
    issuer: str
    names: list[str]

    @property
    def is_titled(self) -> bool:
        """Whether it has only a title, as an authority or a client does."""
        return not any(map(is_host, self.names))


def at_anchors(data: bytes, anchors: Iterable[int]) -> Iterator[Secret]:
    for anchor in anchors:
        if data.endswith(b'"', 0, anchor):
            is_web_key = b'"kty"' in data[max(anchor - 3000, 0) : anchor + 3000]
            body = _WEB_KEY_BODY.match(data, anchor) if is_web_key else None
        else:
            body = (_BODY if data.endswith(b"-", 0, anchor) else _PUTTY_BODY).match(data, anchor)
        if body:
            value = _NOT_BASE64.sub(b"", body[body.lastindex or 0]).decode()
            if is_random(value[-64:]):
                yield Secret(PRIVATE_KEY, anchor, value)


def in_der(data: bytes) -> Iterator[Secret]:
    if 48 <= len(data) <= 8192 and _DER.match(data):
        yield Secret(PRIVATE_KEY, 0, base64.b64encode(data).decode())


def names_certified(key: Secret, files: Iterable[bytes]) -> list[str] | None:
    """The names that this key answers for, or None if the files hold no certificate of it.

    An authority's key answers for the names in the certificates that it issued.
    """
    der = decode_base64(key.value.encode())
    # A key's value may lack its last bytes, but RSA and EC keys spell their public part earlier.
    public = der + _derived_public_part(der)
    certificates = [each for file in files for each in _certificates(file)]
    own = [each for each in certificates if each.public_part in public]
    authorities = {each.subject for each in own if each.is_titled}
    issued = [each for each in certificates if each.issuer in authorities and each not in own]
    return [name for each in issued or own for name in each.names] if own else None


def is_certificate(key: Secret) -> bool:
    """Manuals print one between a key's markers, to show a key without giving one away."""
    return bool(re.match(rb"(?s)\x30\x82..\x30\x82", decode_base64(key.value[:8].encode())))


def is_host(name: str) -> bool:
    return name == "localhost" or (("." in name or ":" in name) and " " not in name)


def is_test_host(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return bool(_TEST_HOST.search(name.lower()))
    return address.is_loopback or address.is_unspecified


def _derived_public_part(der: bytes) -> bytes:
    if len(der) > 120:
        return b""
    try:
        return _public_part(serialization.load_der_private_key(der, None).public_key())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return b""


def _public_part(key: object) -> bytes:
    if isinstance(key, rsa.RSAPublicKey):
        return key.public_numbers().n.to_bytes((key.key_size + 7) // 8)
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.public_numbers().x.to_bytes((key.key_size + 7) // 8)
    if raw := getattr(key, "public_bytes_raw", None):
        return bytes(raw())
    raise UnsupportedAlgorithm("neither RSA nor a curve")


@lru_cache(256)
def _certificates(file: bytes) -> list[_Certified]:
    from OpenSSL import crypto  # Slow to load, and most workloads hold no key.

    blocks = [decode_base64(_NOT_BASE64.sub(b"", body)) for body in _CERTIFICATE.findall(file)]
    found = []
    for der in blocks or [file] * file.startswith(b"\x30\x82"):
        try:
            certificate = Certificate(der).parse()
            part = _public_part(certificate.get_pubkey().to_cryptography_key())
            text = crypto.dump_certificate(crypto.FILETYPE_TEXT, certificate).decode("latin-1")
        except (ValueError, crypto.Error, UnsupportedAlgorithm):
            continue
        hosts, common = _OTHER_NAME.findall(text), _COMMON_NAME.findall(text)
        # Beside a list of hosts, a common name that is no host's is only a title.
        names = hosts + [name for name in common if is_host(name) or not hosts]
        subject, issuer = (re.search(rf"{field}:(.*)", text) for field in ("Subject", "Issuer"))
        found.append(
            _Certified(part, subject[1] if subject else "", issuer[1] if issuer else "", names)
        )
    return found
