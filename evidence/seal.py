"""The seal: one signature over a trial's summary and the end of its log."""

import base64
import json
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.events import FORMAT_VERSION
from tightbox.evidence.files import open_regular, write_atomically
from tightbox.evidence.folders import SUMMARY_NAME
from tightbox.evidence.keys import fingerprint
from tightbox.evidence.log import Position
from tightbox.evidence.text import printable

_MAX_SUMMARY = 4 * 1024 * 1024

# Keeps anything else that the same key signs from passing as a seal.
_CONTEXT = b"tightbox trial seal 1\n"
_SEAL_FIELDS = {"count": int, "digest": str, "size": int, "key": str, "signature": str}


def seal(
    folder: Path, summary: dict[str, Any], position: Position, key: Ed25519PrivateKey
) -> dict[str, Any]:
    """Write the trial's summary file, and return what it holds."""
    if reserved := sorted(summary.keys() & {"v", "seal"}):
        raise ValueError(f"only the seal may set {', '.join(reserved)}")
    document = {
        "v": FORMAT_VERSION,
        # Sign what a reader will parse: JSON turns tuples into lists and number keys into text.
        **json.loads(json.dumps(summary, allow_nan=False)),
        "seal": {
            "algorithm": "ed25519",
            "key": fingerprint(key.public_key()),
            "count": position.count,
            "digest": position.digest,
            "size": position.size,
        },
    }
    document["seal"]["signature"] = base64.b64encode(key.sign(_sealed_bytes(document))).decode()
    data = json.dumps(document, indent=2).encode() + b"\n"
    if len(data) > _MAX_SUMMARY:
        raise EvidenceError(f"Cannot seal {folder}: the summary is over {_MAX_SUMMARY} bytes.")
    try:
        write_atomically(folder / SUMMARY_NAME, data)
    except OSError as error:
        raise EvidenceError(f"Cannot seal {folder}: {error.strerror}.") from error
    return document


def read_sealed(folder: Path, trusted: Ed25519PublicKey | None) -> tuple[dict[str, Any], Position]:
    """The summary and the log's sealed end. Raises unless `trusted` signed exactly these."""
    try:
        data = _read_summary(folder)
    except EvidenceError as error:
        raise EvidenceError(f"The trial has no seal: {error}") from error
    document = _parse(data)
    fields = document.get("seal")
    if not isinstance(fields, dict):
        raise EvidenceError(f"{SUMMARY_NAME} has no seal.")
    if document.get("v") != FORMAT_VERSION:
        raise EvidenceError(
            f"{SUMMARY_NAME} is not in format {FORMAT_VERSION}. It was edited, or needs a newer "
            "tightbox."
        )
    if any(type(fields.get(name)) is not kind for name, kind in _SEAL_FIELDS.items()):
        raise EvidenceError(f"The seal in {SUMMARY_NAME} is malformed.")
    if trusted is None or fields["key"] != fingerprint(trusted):
        raise EvidenceError(
            f"The seal is by a key that is not the trusted one ({printable(fields['key'][:16])}). "
            "If someone else ran the trial, pass their public key with --key."
        )
    try:
        signature = base64.b64decode(fields["signature"], validate=True)
        # Base64 has spare bits, so several texts decode to one signature. Only ours is unedited.
        if base64.b64encode(signature).decode() != fields["signature"]:
            raise InvalidSignature
        trusted.verify(signature, _sealed_bytes(document))
    except (InvalidSignature, ValueError, RecursionError):
        raise EvidenceError(f"{SUMMARY_NAME} was edited: its signature does not match.") from None
    return document, Position(fields["count"], fields["digest"], fields["size"])


def read_unverified(folder: Path) -> dict[str, Any]:
    """The summary as it stands, whoever wrote it."""
    return _parse(_read_summary(folder))


def _sealed_bytes(document: dict[str, Any]) -> bytes:
    unsigned = {name: value for name, value in document["seal"].items() if name != "signature"}
    text = json.dumps({**document, "seal": unsigned}, sort_keys=True, separators=(",", ":"))
    return _CONTEXT + text.encode()


def _read_summary(folder: Path) -> bytes:
    with open_regular(folder / SUMMARY_NAME) as file:
        return file.read(_MAX_SUMMARY + 1)


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_SUMMARY:
        raise EvidenceError(f"{SUMMARY_NAME} is larger than any summary.")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise EvidenceError(
            f"{SUMMARY_NAME} is not a JSON object that tightbox could have written."
        )
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Parsers disagree on which copy of a key counts, so an unsigned copy could mislead one.
    result = dict(pairs)
    if len(result) != len(pairs):
        raise EvidenceError(f"{SUMMARY_NAME} was edited: it repeats a key.")
    return result
