"""Certificates and keys. An input is a letter that says what the rest stands in for."""

import json
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from tests.fuzzing.signing import JSON_WORDS, STRANGER, TRUSTED
from tightbox.audits.certificates import certificate
from tightbox.evidence.keys import parse_private_key, parse_public_key, private_pem, public_pem

WORDS = [*JSON_WORDS, b'"breached"', b"Z", b"+23:59", b'"0001-01-01T00:00:00Z"', b'"2030-01-01"']
FILE, KEY_FILE = Path("certificate.json"), Path("key.pem")
STATEMENT = json.dumps(
    {
        "_type": certificate.STATEMENT_TYPE,
        "subject": [],
        "predicateType": certificate.PREDICATE_TYPE,
        "predicate": {
            "v": 1,
            "task": "t",
            "family": False,
            "issued": "2020-01-01T00:00:00Z",
            "expires": "2999-01-01T00:00:00Z",
            "verdict": "held",
            "properties": {"egress": "held"},
            "waivers": [{"finding": "f", "owner": "o", "expires": "2999-01-01"}],
            "salt": "s",
            "bindings": {"task": {}, "ceiling": None, "host": {}, "files": {}, "baseline": {}},
        },
    }
).encode()
ISSUED = certificate.sign(certificate.PAYLOAD_TYPE, STATEMENT, TRUSTED)


def seeds():
    keys = (public_pem(TRUSTED.public_key()), private_pem(TRUSTED))
    return [b"E" + ISSUED, b"S" + STATEMENT, *(b"K" + key for key in keys)]


def check(data):
    match data[:1], data[1:]:
        case b"S", statement:
            _only_a_held_audit_by_the_trusted_key_is_accepted(statement)
        case b"K", pem:
            _keys_are_read_as_the_library_reads_them(pem)
        case _, envelope:
            assert (_read(envelope) is not None) == (envelope == ISSUED)


def _read(data):
    KEY_FILE.write_bytes(public_pem(TRUSTED.public_key()))
    FILE.write_bytes(data)
    try:
        return certificate.read_certificate(FILE, KEY_FILE)
    except (certificate.BadCertificate, certificate.UnreadableCertificate) as error:
        assert str(error).isprintable()
        return None


def _only_a_held_audit_by_the_trusted_key_is_accepted(statement):
    assert _read(certificate.sign(certificate.PAYLOAD_TYPE, statement, STRANGER)) is None
    assert _read(certificate.sign("application/json", statement, TRUSTED)) is None
    if found := _read(certificate.sign(certificate.PAYLOAD_TYPE, statement, TRUSTED)):
        stated = json.loads(statement)["predicate"]
        assert stated["verdict"] == "held"
        assert found.as_dict()["properties"] == list(stated["properties"])
        assert found.is_family is stated["family"]
        assert list(found.shortfalls(["egress"], None)) or stated["properties"]["egress"] == "held"


def _keys_are_read_as_the_library_reads_them(pem):
    if private := parse_private_key(pem):
        assert parse_private_key(private_pem(private)).public_key() == private.public_key()
    expected = None
    with suppress(ValueError, UnsupportedAlgorithm):
        expected = load_pem_public_key(pem)
    is_ed25519 = isinstance(expected, type(TRUSTED.public_key()))
    assert parse_public_key(pem) == (expected if is_ed25519 else None)
