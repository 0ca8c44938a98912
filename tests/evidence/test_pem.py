import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tests.released.samples import V1
from tightbox.evidence.keys import parse_private_key, parse_public_key, private_pem, public_pem

KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))


def by_the_library(key):
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def test_keys_are_written_as_the_library_and_the_first_release_write_them():
    assert (private_pem(KEY), public_pem(KEY.public_key())) == by_the_library(KEY)
    stored = [(V1 / "keys" / f"signing-key{each}.pem").read_bytes() for each in ("", ".pub")]
    key = parse_private_key(stored[0])
    assert [private_pem(key), public_pem(key.public_key())] == stored


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_keys_are_read_however_their_lines_end(newline):
    private, public = (pem.replace(b"\n", newline) for pem in by_the_library(KEY))
    assert parse_private_key(private).private_bytes_raw() == KEY.private_bytes_raw()
    assert parse_public_key(public) == KEY.public_key()


def test_a_key_of_the_same_size_and_another_kind_is_refused():
    private, public = by_the_library(X25519PrivateKey.generate())
    assert parse_private_key(private) is None
    assert parse_public_key(public) is None
    assert parse_public_key(private_pem(KEY)) is None
