"""This user's Ed25519 key, which seals trials and signs certificates, and keys that are given."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import read_start, write_atomically
from tightbox.evidence.folders import key_folder
from tightbox.netpolicy.text import decode

PRIVATE_KEY_NAME = "signing-key.pem"
PUBLIC_KEY_NAME = "signing-key.pub.pem"

_MAX_KEY_FILE = 16 * 1024
_MAX_KEY_LIST = 1024 * 1024

type KeyPaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""One or several. Each is a file of public keys, or a folder of such `.pem` files."""


def private_pem(key: Ed25519PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, NoEncryption())


def public_pem(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def parse_private_key(data: bytes) -> Ed25519PrivateKey | None:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(data, None), Ed25519PrivateKey):
            return key
    return None


def parse_public_key(data: bytes) -> Ed25519PublicKey | None:
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(data), Ed25519PublicKey):
            return key
    return None


def signing_key() -> Ed25519PrivateKey:
    """Made on first use, with its public half beside it."""
    folder = key_folder()
    path = folder / PRIVATE_KEY_NAME
    try:
        if not path.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # When first uses race, one key lands and everyone loads that one.
            with suppress(FileExistsError):
                write_atomically(path, private_pem(Ed25519PrivateKey.generate()), replace=False)
        key = _load_private_key(path)
        public, public_path = public_pem(key.public_key()), folder / PUBLIC_KEY_NAME
        if not public_path.exists() or public_path.read_bytes() != public:
            write_atomically(public_path, public, mode=0o644)
    except OSError as error:
        raise EvidenceError(
            f"Cannot keep the signing key in {folder}: {error.strerror}. "
            "Set XDG_DATA_HOME to a folder that you can write to."
        ) from error
    return key


def own_public_key() -> Ed25519PublicKey | None:
    """None if this user has no key yet. Checking a seal never makes one."""
    path = key_folder() / PUBLIC_KEY_NAME
    return load_public_key(path) if path.exists() else None


def load_public_key(path: Path) -> Ed25519PublicKey:
    if key := parse_public_key(read_start(path, _MAX_KEY_FILE, "key")):
        return key
    raise _not_a_public_key(path)


def paths_of(keys: KeyPaths) -> list[Path]:
    return [Path(keys)] if isinstance(keys, str | os.PathLike) else [*map(Path, keys)]


def load_public_keys(keys: KeyPaths) -> list[Ed25519PublicKey]:
    found = []
    for path in paths_of(keys):
        if not (files := sorted(path.glob("*.pem")) if path.is_dir() else [path]):
            raise EvidenceError(
                f"{path} holds no .pem file. Name a public key, or a folder of them."
            )
        found += [key for file in files for key in _keys_in(file)]
    return found


def _keys_in(path: Path) -> list[Ed25519PublicKey]:
    if len(data := read_start(path, _MAX_KEY_LIST + 1, "key")) > _MAX_KEY_LIST:
        raise EvidenceError(f"{path} is over 1 MiB, which is too large for a file of keys.")
    # A key that is commented out is no longer trusted.
    text = re.sub(r"(?m)^[ \t]*(?:#.*)?", "", decode(data, "replace"))
    blocks = re.split(r"(?=-----BEGIN )", text)[1:]
    keys = [key for each in blocks if (key := parse_public_key(each.encode(errors="replace")))]
    if not 0 < len(keys) == len(blocks):
        raise _not_a_public_key(path)
    return keys


def _not_a_public_key(path: Path) -> EvidenceError:
    return EvidenceError(
        f"{path} is not an Ed25519 public key in PEM form. Use the signer's {PUBLIC_KEY_NAME}."
    )


def load_signing_key(path: Path) -> Ed25519PrivateKey:
    """A key that the caller names. It may be a pipe, and CI decides its file's mode."""
    if key := parse_private_key(read_start(path, _MAX_KEY_FILE, "key")):
        return key
    raise EvidenceError(
        f"{path} is not an unencrypted Ed25519 private key in PEM form. Make one with: "
        "openssl genpkey -algorithm ed25519"
    )


def fingerprint(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()


def _load_private_key(path: Path) -> Ed25519PrivateKey:
    if path.stat().st_mode & 0o077:
        raise EvidenceError(f"The signing key is open to other users. Run: chmod 600 {path}")
    if key := parse_private_key(path.read_bytes()):
        return key
    raise EvidenceError(
        f"{path} is not an Ed25519 private key. Restore it, or move its folder away to start "
        "with a new key."
    )
