"""A certificate's file: an in-toto statement in a DSSE envelope. Reading one needs no network.

DSSE leaves the envelope's spelling and its key id unsigned. Here only the spelling that `sign`
writes is accepted, so that a file's digest identifies what was signed and by whom.
"""

import base64
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import read_start
from tightbox.evidence.keys import fingerprint, load_public_key, own_public_key
from tightbox.evidence.text import printable

FORMAT_VERSION = 1
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:tightbox:containment-audit:v1"
MAX_FILE = 64 * 1024 * 1024

_ENVELOPE_KEYS = (b'"payloadType"', b'"payload"', b'"signatures"')
_CLOCK_SKEW = timedelta(minutes=10)


class UnreadableCertificate(EvidenceError):
    """There is no certificate at the path, or no key at the key's."""


class BadCertificate(EvidenceError):
    """The file is a certificate, but the trusted key does not vouch for it."""


@dataclass(frozen=True, slots=True)
class Certificate:
    path: Path
    digest: str
    """The SHA-256 of the file."""
    predicate: Mapping[str, Any] = field(repr=False)
    replaced: Path | None = None
    """Once issued: where another task's certificate, which was at `path`, is kept."""

    @property
    def is_family(self) -> bool:
        return bool(self.predicate["family"])

    @property
    def properties(self) -> list[str]:
        return list(self.predicate["properties"])

    def shortfalls(self, required: Collection[str]) -> Iterator[str]:
        """Why it will not do today, whatever the task."""
        issued, expires, now = self.predicate["issued"], self.predicate["expires"], _now()
        if now > datetime.fromisoformat(expires):
            yield f"It expired at {expires}. Audit the task again."
        if now + _CLOCK_SKEW < datetime.fromisoformat(issued):
            yield f"It was issued at {issued}, in the future. Check both machines' clocks."
        if lacking := [name for name in required if name not in self.properties]:
            yield (
                f"It does not cover {', '.join(lacking)}. Audit those too, or, to accept less, "
                f"pass --require {','.join(self.properties)}."
            )

    def as_dict(self) -> dict[str, Any]:
        facts = {key: self.predicate[key] for key in ("task", "family", "issued", "expires")}
        file = {"path": str(self.path), "digest": self.digest}
        return {**file, "properties": self.properties, **facts}


def read_certificate(
    path: str | os.PathLike[str], key: str | os.PathLike[str] | None
) -> Certificate:
    """Trusts `key`, or with None this user's own."""
    path = Path(path)
    try:
        trusted = own_public_key() if key is None else load_public_key(Path(key))
        data = read_start(path, MAX_FILE + 1, "certificate")
    except EvidenceError as error:
        raise UnreadableCertificate(str(error)) from error
    if not looks_like_envelope(data):
        raise UnreadableCertificate(
            f"{path} is not a certificate. Make one with audit --certificate."
        )
    return certificate_of(path, data, payload_of(data, PAYLOAD_TYPE, trusted))


def certificate_of(path: Path, data: bytes, payload: bytes) -> Certificate:
    """From a file's bytes and their payload, whose signature is already trusted."""
    try:
        statement = json.loads(payload)
        predicate = statement["predicate"]
        kinds = (statement["_type"], statement["predicateType"], predicate["v"])
        is_ours = kinds == (STATEMENT_TYPE, PREDICATE_TYPE, FORMAT_VERSION)
    except (ValueError, LookupError, TypeError, RecursionError):
        is_ours = False
    if not (is_ours and _is_well_formed(predicate)):
        raise BadCertificate(
            f"It is not a tightbox certificate in format {FORMAT_VERSION}. It attests something "
            "else, or needs a newer tightbox."
        )
    verdicts = (predicate.get("verdict"), *predicate["properties"].values())
    if any(each != "held" for each in verdicts):
        raise BadCertificate("It does not say that the audit held.")
    return Certificate(path, hashlib.sha256(data).hexdigest(), predicate)


def _is_well_formed(predicate: Mapping[str, Any]) -> bool:
    match predicate:
        case {"task": str(), "family": bool(), "properties": dict(), "waivers": list(waivers)}:
            return (
                all(_is_time(predicate.get(key)) for key in ("issued", "expires"))
                and all(_has(each, str, "finding", "owner", "expires") for each in waivers)
                and _says_what_it_binds(predicate)
            )
    return False


def _says_what_it_binds(predicate: Mapping[str, Any]) -> bool:
    if "foreign" in predicate:
        return isinstance(predicate["foreign"], dict)
    match predicate:
        case {"salt": str(), "bindings": {"ceiling": dict() | None} as bindings}:
            return _has(bindings, dict, "task", "host", "files", "baseline")
    return False


def _has(table: object, kind: type, *keys: str) -> bool:
    return isinstance(table, dict) and all(isinstance(table.get(key), kind) for key in keys)


def _is_time(text: Any) -> bool:
    try:
        return datetime.fromisoformat(text).tzinfo is not None
    except (TypeError, ValueError):
        return False


def is_certificate(path: Path) -> bool:
    """Whoever signed it, and even if it is damaged."""
    try:
        return path.is_file() and looks_like_envelope(read_start(path, MAX_FILE + 1, "certificate"))
    except (EvidenceError, OSError):
        return False


def stated_predicate(data: bytes) -> Mapping[str, Any]:
    """What a file says, whoever signed it. It is empty if the file is damaged."""
    try:
        return dict(json.loads(base64.b64decode(json.loads(data)["payload"]))["predicate"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


def _now() -> datetime:
    return datetime.now(UTC)


def sign(payload_type: str, payload: bytes, key: Ed25519PrivateKey) -> bytes:
    """A DSSE envelope with one Ed25519 signature."""
    signature = key.sign(_signed_bytes(payload_type, payload))
    return _envelope(payload_type, payload, fingerprint(key.public_key()), signature)


def looks_like_envelope(data: bytes) -> bool:
    """True of a damaged one too."""
    return any(key in data for key in _ENVELOPE_KEYS)


def payload_of(data: bytes, payload_type: str, trusted: Ed25519PublicKey | None) -> bytes:
    """Raises `BadCertificate` unless the trusted key signed exactly these bytes."""
    try:
        document = json.loads(data)
        (entry,) = document["signatures"]
        stated_type, key_id = document["payloadType"], str(entry["keyid"])
        payload = base64.b64decode(document["payload"], validate=True)
        signature = base64.b64decode(entry["sig"], validate=True)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BadCertificate(
            "It was edited or cut short: it is not a whole DSSE envelope."
        ) from None
    if stated_type != payload_type:
        raise BadCertificate(
            f"It was edited, or is something else: its payload is not {payload_type}."
        )
    untrusted = BadCertificate(
        f"It is signed by a key that is not the trusted one ({printable(key_id[:16])}). "
        "If someone else signed it, pass their public key with --key."
    )
    if trusted is None:
        raise untrusted
    try:
        trusted.verify(signature, _signed_bytes(payload_type, payload))
    except InvalidSignature:
        # The id only chooses the message.
        if key_id != fingerprint(trusted):
            raise untrusted from None
        raise BadCertificate("It was edited: its signature does not match.") from None
    if key_id != fingerprint(trusted):
        raise BadCertificate("It was edited: its key id is not that of the key that signed it.")
    if data != _envelope(payload_type, payload, key_id, signature):
        raise BadCertificate(
            "It was edited or reformatted: the signature is good, but the bytes around it "
            "changed. Copy the file as it was written."
        )
    return payload


def _signed_bytes(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    parts = (payload_type.encode(), payload)
    return b" ".join([b"DSSEv1", *(b"%d %b" % (len(part), part) for part in parts)])


def _envelope(payload_type: str, payload: bytes, key_id: str, signature: bytes) -> bytes:
    document = {
        "payloadType": payload_type,
        "payload": base64.b64encode(payload).decode(),
        "signatures": [{"keyid": key_id, "sig": base64.b64encode(signature).decode()}],
    }
    return json.dumps(document).encode() + b"\n"
