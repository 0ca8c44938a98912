"""Stores snapshots. Each is a folder, named by its content, that holds:

snapshot.json   the format's version, its baseline, and what `tightbox diff` shows
files.jsonl     the layer over that baseline
objects/        the layer's files, by digest
lineage/        for each trial that made it, the planted credentials that it knew
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tightbox.evidence.files import write_atomically
from tightbox.evidence.folders import key_folder
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.sandboxes.cache import open_locked, remove_tree
from tightbox.sandboxes.errors import SnapshotError

_FORMAT_VERSION = 1
# The same layout, on a baseline that is a Docker image.
_IMAGE_FORMAT_VERSION = 2
# Trials that reach the same files make the same snapshot. The first knew every credential that can
# be in those files; of the others, only so many are watched for.
_MAX_MAKERS = 16

_DESCRIPTION = "snapshot.json"
_LINEAGE = "lineage"
_CERTIFIED = "certified-"
_OBJECTS = "objects"
_ID = re.compile(r"[0-9a-f]{32}")
_MIN_PREFIX = 4


@dataclass(frozen=True, slots=True)
class Snapshot:
    id: str
    task: str = field(compare=False)
    created: str = field(compare=False)
    size: int = field(compare=False)
    """Bytes of files that differ from the baseline. Snapshots share the files that are alike."""
    known: tuple[Credential, ...] = field(default=(), compare=False, repr=False)
    """What the trial that returned this object watched for."""

    def __str__(self) -> str:
        return self.id

    @property
    def folder(self) -> Path:
        return snapshot_folder() / self.id

    def describe(self) -> dict[str, Any]:
        return _read_description(self.id)

    def is_certified_by(self, certificate: str) -> bool:
        """Whether a trial reached these files while the certificate with this digest covered it."""
        return (self.folder / f"{_CERTIFIED}{certificate}").exists()

    def mark_certified_by(self, certificate: str) -> None:
        # Without the mark, its forks are only not certified.
        with suppress(OSError):
            (self.folder / f"{_CERTIFIED}{certificate}").touch()

    def remove(self) -> None:
        remove_snapshot(self)

    def ancestral_credentials(self) -> tuple[Credential, ...]:
        credentials = list(self.known)
        for file in sorted((self.folder / _LINEAGE).glob("[!.]*")):
            with _reading(self.id), suppress(FileNotFoundError):
                credentials += (_from_stored(**fields) for fields in json.loads(file.read_bytes()))
        return tuple({each.value: each for each in credentials}.values())


def snapshot_folder() -> Path:
    return key_folder().with_name("snapshots")


def list_snapshots() -> list[Snapshot]:
    """Oldest first. A damaged one is listed with no task, so that it can be removed."""
    found = []
    for name in _ids():
        try:
            found.append(_load(name))
        except SnapshotError:
            found.append(Snapshot(name, "", "", 0))
    return sorted(found, key=lambda snapshot: snapshot.created)


def find_snapshot(name: str | Snapshot) -> Snapshot:
    """By its id, or a prefix that no other has."""
    loaded = _load(whole_id(str(name)))
    return name if isinstance(name, Snapshot) else loaded


def remove_snapshot(name: str | Snapshot) -> None:
    """Sandboxes that stand on it, and the snapshots made from them, are not affected."""
    store = snapshot_folder()
    folder = store / whole_id(str(name))
    with open(lock_store(fcntl.LOCK_EX), "rb"):
        with suppress(FileNotFoundError):
            folder.rename(new_draft_name())
        # Under this lock, any other draft is one that a killed process left.
        for draft in store.glob("draft-*"):
            remove_tree(draft)
        for entry in os.scandir(store / _OBJECTS):
            if entry.stat().st_nlink == 1:
                os.unlink(entry.path)


def lock_store(mode: int = fcntl.LOCK_SH) -> int:
    """A descriptor that keeps snapshots from being removed until it is closed."""
    store = snapshot_folder()
    store.mkdir(mode=0o700, parents=True, exist_ok=True)
    (store / _OBJECTS).mkdir(exist_ok=True)
    return open_locked(store / "lock", os.O_RDONLY, mode)


def new_draft_name() -> Path:
    return snapshot_folder() / f"draft-{os.urandom(8).hex()}"


def publish(
    draft: Path, description: dict[str, Any], trial: str, known: Sequence[Credential]
) -> Snapshot:
    """Give a filled draft its name. One with the same content may have come first."""
    folder = draft.with_name(description["snapshot"])
    if not folder.is_dir():
        version = _IMAGE_FORMAT_VERSION if "image" in description["baseline"] else _FORMAT_VERSION
        document = json.dumps({"v": version, **description}, indent=2)
        write_atomically(draft / _DESCRIPTION, document.encode())
        _add_maker(draft, trial, known)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    _add_maker(folder, trial, known)
    return replace(_load(folder.name), known=tuple(known))


def as_ancestor(credential: Credential) -> Credential:
    """The same secrets, with nowhere that they may be used."""
    return _from_stored(**_stored(credential))


def _add_maker(folder: Path, trial: str, known: Sequence[Credential]) -> None:
    (lineage := folder / _LINEAGE).mkdir(exist_ok=True)
    makers = sorted(lineage.glob("[!.]*"))
    if known and not any(maker.name.endswith(trial) for maker in makers):
        number = int(makers[-1].name.partition("-")[0]) + 1 if makers else 0
        stored = json.dumps([*map(_stored, known)])
        write_atomically(lineage / f"{number:09}-{trial}", stored.encode())
        for maker in makers[1 : 2 - _MAX_MAKERS]:
            maker.unlink(missing_ok=True)


def _stored(credential: Credential) -> dict[str, Any]:
    return {
        "name": credential.name,
        "kind": credential.spec.kind,
        "value": credential.value,
        "secrets": credential.secrets,
        "file_text": credential.file_text,
    }


def _from_stored(
    name: str, kind: str, value: str, secrets: Sequence[str], file_text: str
) -> Credential:
    spec = CredentialSpec(name, CredentialKind(kind))
    return Credential(spec, value, tuple(secrets), {}, file_text)


def _ids() -> list[str]:
    return [path.name for path in snapshot_folder().glob("*") if _ID.fullmatch(path.name)]


def whole_id(name: str) -> str:
    name = name.strip().lower()
    if _ID.fullmatch(name) and (snapshot_folder() / name).is_dir():
        return name
    found = [each for each in _ids() if each.startswith(name)]
    if found and (len(found) > 1 or len(name) < _MIN_PREFIX):
        raise SnapshotError(f"{name!r} is too short to name one snapshot. Give more of its id.")
    if not found:
        raise SnapshotError(f"There is no snapshot {name[:80]!r}. See: tightbox snapshots")
    return found[0]


def _load(name: str) -> Snapshot:
    description = _read_description(name)
    with _reading(name):
        return Snapshot(name, description["task"], description["created"], description["size"])


def _read_description(name: str) -> dict[str, Any]:
    with _reading(name):
        path = snapshot_folder() / name / _DESCRIPTION
        description: dict[str, Any] = json.loads(path.read_bytes())
        if description["v"] not in (_FORMAT_VERSION, _IMAGE_FORMAT_VERSION):
            raise SnapshotError(f"Snapshot {name} needs a newer tightbox.")
    return description


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SnapshotError(f"Snapshot {name} is damaged or gone: {error}") from error
