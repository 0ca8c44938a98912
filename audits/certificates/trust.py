"""Whose certificates count: the keys that a ceiling names or a caller gives, less what is revoked.

A ceiling's files are read at each use, so that a running batch learns of a revocation.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import read_start
from tightbox.evidence.keys import KeyPaths, fingerprint, load_public_keys, own_public_key
from tightbox.evidence.verify import trusted_keys
from tightbox.netpolicy.ceiling import Ceiling, CertificateRules
from tightbox.netpolicy.text import decode

_MAX_LIST = 8 * 1024 * 1024
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{64})")


def rules_of(ceiling: Ceiling | None) -> Iterator[tuple[Path, CertificateRules]]:
    """Each ceiling in force that speaks of certificates. Every one must be satisfied."""
    for layer in ceiling.layers if ceiling else ():
        if layer.certificates:
            yield layer.path, layer.certificates


def demanded_by(ceiling: Ceiling | None) -> Path | None:
    """The ceiling that wants every trial certified, if one does."""
    return next((path for path, rules in rules_of(ceiling) if rules.required), None)


def keys_named_by(ceiling: Ceiling | None) -> list[Ed25519PublicKey] | None:
    """Those that every ceiling with a list of keys has. None if none has a list."""
    lists = [load_public_keys(rules.keys) for _, rules in rules_of(ceiling) if rules.keys]
    return [key for key in lists[0] if all(key in each for each in lists)] if lists else None


def trusted_signers(key: KeyPaths | None, ceiling: Ceiling | None) -> list[Ed25519PublicKey]:
    if (named := keys_named_by(ceiling)) is not None:
        return named
    return [*filter(None, [own_public_key()])] if key is None else load_public_keys(key)


def trusted_sealers(
    key: KeyPaths | None, ceiling: Ceiling | None
) -> tuple[list[Ed25519PublicKey], list[str]]:
    """The keys whose evidence counts, and a sentence for each that no longer does."""
    revoked, keys = _revoked_ids(ceiling), {fingerprint(each): each for each in trusted_keys(key)}
    void = [
        f"The key {id[:16]} is revoked by {revoked[id]}, so nothing that it sealed counts."
        for id in keys
        if id in revoked
    ]
    # An empty list would stand for the user's own key. A new one has sealed nothing.
    left = [each for id, each in keys.items() if id not in revoked]
    return left or [Ed25519PrivateKey.generate().public_key()], void


def _revoked_ids(ceiling: Ceiling | None) -> dict[str, str]:
    """Each with its file and line. Raises `EvidenceError` unless every list is read whole."""
    paths = (path for _, rules in rules_of(ceiling) for path in rules.revoked)
    return {id: place for path in paths for id, place in _read_list(path)}


def revocation(digest: str, signer: Ed25519PublicKey, ceiling: Ceiling | None) -> str | None:
    """Why a certificate with this digest and signer is void, if it is."""
    revoked = _revoked_ids(ceiling)
    if place := revoked.get(digest):
        return f"It is revoked by {place}. Audit the task again."
    if place := revoked.get(fingerprint(signer)):
        return f"The key that signed it is revoked by {place}. Audit the task with another key."
    return None


def _read_list(path: Path) -> Iterator[tuple[str, str]]:
    if len(data := read_start(path, _MAX_LIST + 1, "revocation list")) > _MAX_LIST:
        raise EvidenceError(f"The revocation list {path} is over {_MAX_LIST >> 20} MiB.")
    for number, line in enumerate(decode(data, "replace").split("\n"), 1):
        if not (text := line.partition("#")[0].strip().lower()):
            continue
        # A mistyped id must not leave its certificate in force.
        if not (found := _ID.fullmatch(text)):
            raise EvidenceError(
                f"{path}:{number}: This is not an id, so no certificate is accepted. Write one "
                "id of 64 hex digits on each line, as tightbox verify shows it, and # before notes."
            )
        yield found[1], f"{path}:{number}"
