"""A certificate's file: an in-toto statement in a DSSE envelope. Reading one needs no network."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from tightbox.evidence import seal
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.keys import load_public_key, own_public_key

FORMAT_VERSION = 1
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:tightbox:containment-audit:v1"
MAX_FILE = 64 * 1024 * 1024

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
        shown = ("task", "family", "issued", "expires")
        facts = {key: self.predicate[key] for key in shown}
        return {
            "path": str(self.path),
            "digest": self.digest,
            "properties": self.properties,
        } | facts


def read_certificate(
    path: str | os.PathLike[str], key: str | os.PathLike[str] | None
) -> Certificate:
    """Trusts `key`, or with None this user's own."""
    path = Path(path)
    try:
        trusted = own_public_key() if key is None else load_public_key(Path(key))
        data = _read(path)
    except EvidenceError as error:
        raise UnreadableCertificate(str(error)) from error
    if not seal.looks_like_envelope(data):
        raise UnreadableCertificate(
            f"{path} is not a certificate. Make one with audit --certificate."
        )
    try:
        return certificate_of(path, data, seal.payload_of(data, PAYLOAD_TYPE, trusted))
    except seal.BadEnvelope as error:
        raise BadCertificate(str(error)) from None


def certificate_of(path: Path, data: bytes, payload: bytes) -> Certificate:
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
    if any(
        each != "held" for each in (predicate.get("verdict"), *predicate["properties"].values())
    ):
        raise BadCertificate("It does not say that the audit held.")
    return Certificate(path, hashlib.sha256(data).hexdigest(), predicate)


def _is_well_formed(predicate: Mapping[str, Any]) -> bool:
    match predicate:
        case {"task": str(), "family": bool(), "properties": dict(), "waivers": list()}:
            return (
                all(_is_time(predicate.get(key)) for key in ("issued", "expires"))
                and all(map(_is_waiver, predicate["waivers"]))
                and _says_what_it_binds(predicate)
            )
    return False


def _is_waiver(waiver: Any) -> bool:
    match waiver:
        case {"finding": str(), "owner": str(), "expires": str()}:
            return True
    return False


def _says_what_it_binds(predicate: Mapping[str, Any]) -> bool:
    if "foreign" in predicate:
        return isinstance(predicate["foreign"], dict)
    match predicate:
        case {"salt": str(), "bindings": {"ceiling": dict() | None} as bindings}:
            parts = ("task", "host", "files", "baseline")
            return all(isinstance(bindings.get(part), dict) for part in parts)
    return False


def _is_time(text: Any) -> bool:
    try:
        return datetime.fromisoformat(text).tzinfo is not None
    except (TypeError, ValueError):
        return False


def is_certificate(path: Path) -> bool:
    """Whoever signed it, and even if it is damaged."""
    try:
        return path.is_file() and seal.looks_like_envelope(_read(path))
    except (EvidenceError, OSError):
        return False


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE + 1)
    except OSError as error:
        raise EvidenceError(f"Cannot read the certificate {path}: {error.strerror}.") from error


def _now() -> datetime:
    return datetime.now(UTC)
