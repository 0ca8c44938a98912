"""The file that a certificate goes to, which may already hold this task's or another's.

Tasks often share a name, and even their text. So a certificate records its *origin*: where the
audited file lay, both from the root and from the certificate's own folder. Either identifies it,
so that a checkout or a certificate may move.
"""

import hashlib
import os
from pathlib import Path

from tightbox.audits.certificates.certificate import MAX_FILE, is_certificate, stated_predicate
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import read_start, write_atomically


def origin_of(path: Path, audited: Path | str, part: str | None = None) -> list[str]:
    """`audited` is a task or Compose file, or a command prefix. `part` is a service."""
    spellings = [str(audited)]
    if isinstance(audited, Path):
        file = audited.parent.resolve() / audited.name
        spellings = [str(file), os.path.relpath(file, path.resolve().parent)]
    return [hashlib.sha256(ascii((each, part)).encode()).hexdigest() for each in spellings]


def withdraw(path: Path, origin: list[str]) -> str | None:
    """Remove an earlier certificate of this origin, which would pass for the failed audit's.

    Returns what the user should be told.
    """
    if not is_certificate(path):
        return None
    try:
        if not _is_of(_read(path), origin):
            return f"{path} was left as it is: it does not name this task as its own."
        path.unlink()
    except (EvidenceError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        return f"{path} is an earlier certificate, and cannot be removed: {cause}."
    return f"the earlier certificate {path} was removed."


def put(path: Path, data: bytes, origin: list[str]) -> Path | None:
    """Write a certificate. If it replaces another task's, returns where that one is kept."""
    kept = None
    if is_certificate(path) and not _is_of(earlier := _read(path), origin):
        kept = path.with_name(f"{path.name}.replaced-{hashlib.sha256(earlier).hexdigest()[:8]}")
        write_atomically(kept, earlier, mode=0o644)
    write_atomically(path, data, mode=0o644)
    return kept


def _read(path: Path) -> bytes:
    return read_start(path, MAX_FILE + 1, "certificate")


def _is_of(data: bytes, origin: list[str]) -> bool:
    stated = stated_predicate(data).get("origin")
    return isinstance(stated, list) and any(each in stated for each in origin)
