"""Builds the trust stores that make a sandbox's clients accept the trial's CA.

There is a PEM bundle, OpenSSL's folder of hashed names, a Java keystore and an NSS database. What
does not depend on the trial's CA goes into the cached system layer.
"""

import functools
import hashlib
import sqlite3
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from enum import IntEnum
from pathlib import Path

import certifi

from tightbox.netpolicy.pem import Certificate, read_certificates
from tightbox.sandboxes.baseline.firefox import FIREFOX_VARIABLES, firefox_files
from tightbox.sandboxes.layers.layer import LINK, Item, Layer
from tightbox.sandboxes.spec import File

_FOLDER = "/etc/ssl/certs"
BUNDLE = f"{_FOLDER}/ca-certificates.crt"
JAVA_KEYSTORE = f"{_FOLDER}/java/cacerts"
_AUTHORITY = f"{_FOLDER}/local-root.pem"
# From here it survives update-ca-certificates, which some packages run when they are installed.
_LOCAL_ADDITION = "/usr/local/share/ca-certificates/local-root.crt"
# Where programs built for other distributions look.
_OTHER_NAMES = {
    "etc/ssl/cert.pem": BUNDLE,
    "etc/ssl/ca-bundle.pem": BUNDLE,
    "etc/pki/tls/cert.pem": BUNDLE,
    "etc/pki/tls/certs/ca-bundle.crt": BUNDLE,
    "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem": BUNDLE,
    "etc/pki/ca-trust/extracted/java/cacerts": JAVA_KEYSTORE,
    "etc/pki/java/cacerts": JAVA_KEYSTORE,
}
_JDK_HOMES = ("usr/lib*/jvm/*", "usr/java/*", "usr/local/*", "usr/local/lib/jvm")
_CERTIFI = ("usr/lib*/python*/*-packages/certifi", "usr/local/lib*/python*/*-packages/certifi")

# For clients that bring their own list of authorities, and read another only when told to.
TRUST_VARIABLES = {
    "SSL_CERT_FILE": BUNDLE,
    "REQUESTS_CA_BUNDLE": BUNDLE,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": BUNDLE,
    "CURL_CA_BUNDLE": BUNDLE,
    "GIT_SSL_CAINFO": BUNDLE,
    "AWS_CA_BUNDLE": BUNDLE,
    "CARGO_HTTP_CAINFO": BUNDLE,
    "HTTPLIB2_CA_CERTS": BUNDLE,
    "NIX_SSL_CERT_FILE": BUNDLE,
    # Node, Bun and Deno add this to their own roots, and parse it at every start.
    "NODE_EXTRA_CA_CERTS": _AUTHORITY,
    "DENO_CERT": _AUTHORITY,
    **FIREFOX_VARIABLES,
}
# These would win over the ones above. They are set only where an image sets them.
_OVERRIDING = """
    PIP_CERT CONDA_SSL_VERIFY MAMBA_SSL_VERIFY NPM_CONFIG_CAFILE YARN_CAFILE YARN_CA_FILE_PATH
    YARN_HTTPS_CA_FILE_PATH BUNDLE_SSL_CA_CERT COMPOSER_CAFILE HEX_CACERTS_PATH PERL_LWP_SSL_CA_FILE
    HTTPS_CA_FILE CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE
"""
_JAVA_OPTION = f"-Djavax.net.ssl.trustStore={JAVA_KEYSTORE}"
# For a JDK that is installed while the sandbox runs. Java prints nothing about these.
JAVA_VARIABLES = dict.fromkeys(("MAVEN_OPTS", "GRADLE_OPTS"), _JAVA_OPTION)
# This reaches any JDK, but Java announces it on stderr at every start.
LOUD_JAVA_VARIABLE = {"JAVA_TOOL_OPTIONS": _JAVA_OPTION}

_DER_INTEGER = 0x02

_JKS_MAGIC, _JKS_VERSION, _JKS_TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# The closing digest covers the customary password of cacerts, then a phrase fixed by the format.
_JKS_DIGEST_PREFIX = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"

_NSS = 0xCE534350
_NSS_TRUST = _NSS + 0x2000


@functools.cache
def public_roots() -> tuple[Certificate, ...]:
    """certifi's list, not the host's, which would show whom its administrator trusts."""
    return read_certificates(Path(certifi.where()).read_text(encoding="utf-8"))


def trusting(variables: Mapping[str, str]) -> dict[str, str]:
    """An image's variables, with every list of authorities that they name replaced."""
    named = (name for name, text in variables.items() if text.startswith("/"))
    own = {name: BUNDLE for name in named if name.upper() in _OVERRIDING.split()}
    return {**variables, **own, **TRUST_VARIABLES}


def trial_stores(home: str, authority_pem: str) -> list[File]:
    """The files that hold the trial's CA."""
    (authority,) = read_certificates(authority_pem)
    (hashed_name,) = hashed_names([authority])
    return [
        File(_AUTHORITY, authority.pem),
        File(f"{_FOLDER}/{hashed_name}", authority.pem),
        File(_LOCAL_ADDITION, authority.pem),
        File(BUNDLE, authority.pem + public_bundle()),
        File(JAVA_KEYSTORE, _java_keystore(authority)),
        File(str(Path(home, ".pki/nssdb/cert9.db")), _nss_database(authority), private=True),
        *firefox_files(_AUTHORITY),
    ]


@functools.cache
def public_bundle() -> str:
    return "".join(root.pem for root in public_roots())


def add_shared_stores(base: Path) -> None:
    """Add what is alike in every trial to the system layer at `base`."""
    folder = base / _FOLDER[1:]
    folder.mkdir(parents=True, exist_ok=True)
    for name, root in hashed_names(public_roots()).items():
        (folder / name).write_text(root.pem)
        (folder / name).chmod(0o644)
    for name, store in _OTHER_NAMES.items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).symlink_to(store)


def redirect_own_stores(skeleton: Path) -> Layer:
    """A vendor's JDK reads a jssecacerts before its own cacerts. Returns the JDKs' stores."""
    patterns = (f"{home}/{jre}lib/security" for home in _JDK_HOMES for jre in ("", "jre/"))
    jdks = {each for pattern in patterns for each in skeleton.glob(pattern)}
    for folder in jdks:
        (folder / "jssecacerts").symlink_to(JAVA_KEYSTORE)
    for folder in (each for pattern in _CERTIFI for each in skeleton.glob(pattern)):
        (folder / "cacert.pem").symlink_to(BUNDLE)
    return {f"/{each.relative_to(skeleton)}/cacerts": Item(LINK) for each in jdks}


def hashed_names(certificates: Iterable[Certificate]) -> dict[str, Certificate]:
    """What `openssl rehash` would call each one."""
    taken: Counter[int] = Counter()
    named = {}
    for certificate in certificates:
        digest = certificate.parse().subject_name_hash()
        named[f"{digest:08x}.{taken[digest]}"] = certificate
        taken[digest] += 1
    return named


def _java_keystore(authority: Certificate) -> bytes:
    """The public roots and `authority` as JKS, the format that every Java version reads."""
    header = struct.pack(">III", _JKS_MAGIC, _JKS_VERSION, len(public_roots()) + 1)
    body = header + _public_jks_entries() + _jks_entry("local-root", authority)
    return body + hashlib.sha1(_JKS_DIGEST_PREFIX + body, usedforsecurity=False).digest()


@functools.cache
def _public_jks_entries() -> bytes:
    return b"".join(_jks_entry(f"root-{index}", root) for index, root in enumerate(public_roots()))


def _jks_entry(alias: str, certificate: Certificate) -> bytes:
    created = 0
    return b"".join(
        (
            struct.pack(">IH", _JKS_TRUSTED_CERTIFICATE, len(alias)) + alias.encode("ascii"),
            struct.pack(">QH", created, len("X.509")) + b"X.509",
            struct.pack(">I", len(certificate.der)) + certificate.der,
        )
    )


class _Attribute(IntEnum):
    CLASS = 0x0
    TOKEN = 0x1
    PRIVATE = 0x2
    LABEL = 0x3
    VALUE = 0x11
    CERTIFICATE_TYPE = 0x80
    ISSUER = 0x81
    SERIAL_NUMBER = 0x82
    SUBJECT = 0x101
    ID = 0x102
    MODIFIABLE = 0x170
    TRUST_SERVER_AUTH = _NSS_TRUST + 8
    TRUST_CLIENT_AUTH = _NSS_TRUST + 9
    TRUST_CODE_SIGNING = _NSS_TRUST + 10
    TRUST_EMAIL_PROTECTION = _NSS_TRUST + 11
    TRUST_STEP_UP_APPROVED = _NSS_TRUST + 16
    CERT_SHA1_HASH = _NSS_TRUST + 100
    CERT_MD5_HASH = _NSS_TRUST + 101


# NSS fails a query that names a missing column, so every attribute it may ask for needs one.
_COLUMN_RANGES = (
    (0x0, 0x3),
    (0x10, 0x12),
    (0x80, 0x90),
    (0x100, 0x111),
    (0x120, 0x134),
    (0x160, 0x166),
    (0x170, 0x172),
    (0x180, 0x181),
    (0x200, 0x202),
    (0x210, 0x210),
    (_NSS + 1, _NSS + 40),
    (_NSS_TRUST + 1, _NSS_TRUST + 16),
    (_NSS_TRUST + 100, _NSS_TRUST + 101),
)
_CERTIFICATE_CLASS, _TRUST_CLASS = (1).to_bytes(4), (_NSS + 3).to_bytes(4)
_X509 = (0).to_bytes(4)
_TRUSTED_ISSUER, _MUST_VERIFY = (_NSS + 2).to_bytes(4), (_NSS + 3).to_bytes(4)
_TRUE, _FALSE = b"\1", b"\0"


def _nss_database(authority: Certificate) -> bytes:
    """A cert9.db, for Chromium, that trusts `authority` to vouch for servers and nothing else.

    It is an SQLite table of PKCS #11 objects, with a column for each attribute. NSS adds the key
    database beside it on first use. The public roots are built into Chromium and NSS.
    """
    columns = (f"a{kind:x}" for first, last in _COLUMN_RANGES for kind in range(first, last + 1))
    with closing(sqlite3.connect(":memory:", autocommit=True)) as database:
        database.execute(
            f"CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {','.join(columns)})"
        )
        for number, attributes in enumerate(_nss_objects(authority), start=1):
            names = ",".join(f"a{kind:x}" for kind in attributes)
            database.execute(
                f"INSERT INTO nssPublic (id,{names}) VALUES (?{',?' * len(attributes)})",
                (number, *attributes.values()),
            )
        return database.serialize()


def _nss_objects(authority: Certificate) -> tuple[dict[_Attribute, bytes], ...]:
    sha1 = hashlib.sha1(authority.der, usedforsecurity=False).digest()
    from cryptography import x509  # Slow to load, and a pre-flight may start no trial.

    parsed = x509.load_der_x509_certificate(authority.der)
    number = parsed.serial_number
    serial = number.to_bytes(number.bit_length() // 8 + 1)
    shared = {
        _Attribute.TOKEN: _TRUE,
        _Attribute.PRIVATE: _FALSE,
        _Attribute.MODIFIABLE: _TRUE,
        _Attribute.LABEL: b"local-root",
        _Attribute.ISSUER: parsed.issuer.public_bytes(),
        _Attribute.SERIAL_NUMBER: bytes((_DER_INTEGER, len(serial))) + serial,
    }
    certificate = {
        _Attribute.CLASS: _CERTIFICATE_CLASS,
        _Attribute.CERTIFICATE_TYPE: _X509,
        _Attribute.ID: sha1,
        _Attribute.SUBJECT: parsed.subject.public_bytes(),
        _Attribute.VALUE: authority.der,
    }
    trust = {
        _Attribute.CLASS: _TRUST_CLASS,
        _Attribute.CERT_SHA1_HASH: sha1,
        _Attribute.CERT_MD5_HASH: hashlib.md5(authority.der, usedforsecurity=False).digest(),
        _Attribute.TRUST_SERVER_AUTH: _TRUSTED_ISSUER,
        _Attribute.TRUST_CLIENT_AUTH: _MUST_VERIFY,
        _Attribute.TRUST_CODE_SIGNING: _MUST_VERIFY,
        _Attribute.TRUST_EMAIL_PROTECTION: _MUST_VERIFY,
        _Attribute.TRUST_STEP_UP_APPROVED: _FALSE,
    }
    return shared | certificate, shared | trust
