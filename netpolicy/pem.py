"""Reads bundles of X.509 certificates that others issued.

Several public roots have the serial number 0, which RFC 5280 forbids. cryptography warns when it
loads one, and no filter can hide that safely in a caller's threads. So it is not used here.
"""

import base64
import re
import ssl
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from OpenSSL import crypto

# An unclosed block matches too, so that the rest of the text is searched only once.
_BLOCK = re.compile(r"-----BEGIN ((?:X509 )?CERTIFICATE)-----(.*?)(-----END \1-----|\Z)", re.S)
_HEADER_OR_SPACE = re.compile(r"^[\w -]+:.*|\s", re.M)


@dataclass(frozen=True, slots=True)
class Certificate:
    der: bytes

    @property
    def pem(self) -> str:
        return ssl.DER_cert_to_PEM_cert(self.der)

    def parse(self) -> "crypto.X509":
        """Raise ValueError unless this is exactly one certificate."""
        from OpenSSL import crypto  # Slow to load, and most commands parse none.

        try:
            parsed = crypto.load_certificate(crypto.FILETYPE_ASN1, self.der)
        except crypto.Error as error:
            raise ValueError("not a certificate") from error
        # OpenSSL ignores what follows a certificate, which could be another one or a key.
        if crypto.dump_certificate(crypto.FILETYPE_ASN1, parsed) != self.der:
            raise ValueError("more than a certificate")
        return parsed


def read_certificates(pem: str) -> tuple[Certificate, ...]:
    """The certificate blocks, without other text or keys. Raise ValueError if one is not base64."""
    bodies = (_HEADER_OR_SPACE.sub("", body) for _, body, end in _BLOCK.findall(pem) if end)
    return tuple(Certificate(base64.b64decode(body, validate=True)) for body in bodies)
