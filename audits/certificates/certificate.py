"""A certificate's file: an in-toto statement in a DSSE envelope. Reading one needs no network.

DSSE leaves the envelope's spelling and its key id unsigned. Here only the spelling that `sign`
writes is accepted, so that a file's digest identifies what was signed and by whom.
"""

import base64
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tightbox.audits.certificates import trust
from tightbox.audits.verdict import PROPERTIES
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import read_start
from tightbox.evidence.keys import KeyPaths, fingerprint
from tightbox.evidence.text import printable
from tightbox.netpolicy.ceiling import Ceiling

FORMAT_VERSION = 1
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:tightbox:containment-audit:v1"
MAX_FILE = 64 * 1024 * 1024

_ENVELOPE_KEYS = (b'"payloadType"', b'"payload"', b'"signatures"')
_CLOCK_SKEW = timedelta(minutes=10)
_PASS_THEIR_KEY = "If someone else signed it, pass their public key with --key."
_ONLY_THE_CEILINGS = "Only the ceiling's certificates.keys count, whatever --key says."


class UnreadableCertificate(EvidenceError):
    """There is no certificate at the path, or its keys or revocations cannot be read."""


class BadCertificate(EvidenceError):
    """The file is a certificate, but the trusted key does not vouch for it."""


@dataclass(frozen=True, slots=True)
class Certificate:
    path: Path
    digest: str
    """The SHA-256 of the file."""
    predicate: Mapping[str, Any] = field(repr=False)
    signer: Ed25519PublicKey = field(repr=False)
    data: bytes = field(repr=False)
    replaced: Path | None = None
    """Once issued: where another task's certificate, which was at `path`, is kept."""

    @property
    def is_family(self) -> bool:
        return bool(self.predicate["family"])

    @property
    def properties(self) -> list[str]:
        return list(self.predicate["properties"])

    def shortfalls(self, required: Collection[str], ceiling: Ceiling | None) -> Iterator[str]:
        """Why it will not do today, whatever the task."""
        issued, expires, now = self.predicate["issued"], self.predicate["expires"], _now()
        if now > datetime.fromisoformat(expires):
            yield f"It expired at {expires}. Audit the task again."
        if now + _CLOCK_SKEW < datetime.fromisoformat(issued):
            yield f"It was issued at {issued}, in the future. Check both machines' clocks."
        uncovered = [name for name in PROPERTIES if name not in self.properties]
        if uncovered and (demanding := trust.demanded_by(ceiling)):
            # Or a flag could reduce the demand to one property.
            yield (
                f"It does not cover {', '.join(uncovered)}, and the ceiling {demanding} requires "
                "a whole certificate. Audit the task without --require."
            )
        elif lacking := [name for name in required if name in uncovered]:
            yield (
                f"It does not cover {', '.join(lacking)}. Audit those too, or, to accept less, "
                f"pass --require {','.join(self.properties)}."
            )

    def check_trust(self, ceiling: Ceiling | None) -> None:
        """Raises unless the ceiling's keys and revocations, as they are now, accept it."""
        try:
            named = trust.keys_named_by(ceiling)
            revocation = trust.revocation(self.digest, self.signer, ceiling)
        except EvidenceError as error:
            raise UnreadableCertificate(str(error)) from error
        if revocation:
            raise BadCertificate(revocation)
        if named is not None and self.signer not in named:
            raise _untrusted(fingerprint(self.signer), _ONLY_THE_CEILINGS)

    def as_dict(self) -> dict[str, Any]:
        facts = {key: self.predicate[key] for key in ("task", "family", "issued", "expires")}
        file = {"path": str(self.path), "digest": self.digest, "key": fingerprint(self.signer)}
        return {**file, "properties": self.properties, **facts}


def read_certificate(
    path: str | os.PathLike[str], key: KeyPaths | None, ceiling: Ceiling | None = None
) -> Certificate:
    """Trusts the ceiling's keys, or else `key`, or else this user's own."""
    path = Path(path)
    try:
        trusted = trust.trusted_signers(key, ceiling)
        data = read_start(path, MAX_FILE + 1, "certificate")
    except EvidenceError as error:
        raise UnreadableCertificate(str(error)) from error
    if not looks_like_envelope(data):
        raise UnreadableCertificate(
            f"{path} is not a certificate. Make one with audit --certificate."
        )
    is_named = any(rules.keys for _, rules in trust.rules_of(ceiling))
    remedy = _ONLY_THE_CEILINGS if is_named else _PASS_THEIR_KEY
    found = certificate_of(path, data, *_opened(data, PAYLOAD_TYPE, trusted, remedy))
    found.check_trust(ceiling)
    return found


def certificate_of(
    path: Path, data: bytes, payload: bytes, signer: Ed25519PublicKey
) -> Certificate:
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
    return Certificate(path, hashlib.sha256(data).hexdigest(), predicate, signer, data)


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
            # The first release wrote neither of these.
            full = {"relies_on": {}, "bytecode": [], **bindings}
            tables = ("task", "host", "files", "baseline", "relies_on")
            return _has(full, dict, *tables) and _has(full, list, "bytecode")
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
    return _opened(data, payload_type, [trusted] if trusted else [], _PASS_THEIR_KEY)[0]


def _opened(
    data: bytes, payload_type: str, trusted: Sequence[Ed25519PublicKey], remedy: str
) -> tuple[bytes, Ed25519PublicKey]:
    """The payload, and which of the keys signed it."""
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
    signed = _signed_bytes(payload_type, payload)
    if not (signer := next((key for key in trusted if _has_signed(key, signature, signed)), None)):
        # The id only chooses the message.
        if key_id not in map(fingerprint, trusted):
            raise _untrusted(key_id, remedy)
        raise BadCertificate("It was edited: its signature does not match.")
    if key_id != fingerprint(signer):
        raise BadCertificate("It was edited: its key id is not that of the key that signed it.")
    if data != _envelope(payload_type, payload, key_id, signature):
        raise BadCertificate(
            "It was edited or reformatted: the signature is good, but the bytes around it "
            "changed. Copy the file as it was written."
        )
    return payload, signer


def _has_signed(key: Ed25519PublicKey, signature: bytes, signed: bytes) -> bool:
    try:
        key.verify(signature, signed)
    except InvalidSignature:
        return False
    return True


def _untrusted(key_id: str, remedy: str) -> BadCertificate:
    return BadCertificate(
        f"It is signed by a key that is not the trusted one ({printable(key_id[:16])}). {remedy}"
    )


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
