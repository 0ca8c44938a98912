"""Keeps manifests, configurations and packed layers in the cache, each under its digest.

A blob gets its name only once it is whole, and every reader checks its digest again. A process
leases each blob whose path it asks for, until it exits, and no leased blob is pruned.
"""

import errno
import fcntl
import functools
import hashlib
import json
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.cache import KEPT_IMAGE_SECONDS
from tightbox.sandboxes.images.image import (
    ImageError,
    PackedLayer,
    StoredImage,
    checked_digest,
    digest_of,
)
from tightbox.sandboxes.spec import GIB, MIB, size_text

# Registries refuse a manifest of over 4 MiB, but a configuration holds a whole build's history.
MAX_DOCUMENT = 16 * MIB

_MEDIA = "application/vnd.oci.image"
DRAFT = ".draft"
IMAGE_SYSTEMS, MANIFEST_COPY = "image-systems", "image-manifest.json"

_REMEDY = "Free some with tightbox prune --cache, or set XDG_CACHE_HOME to a larger disk."
_LEASES = "leases"
_KEPT_DRAFT_SECONDS = 24 * 3600

_leased: set[Path] = set()


def folder() -> Path:
    (blobs := cache_folder() / "blobs").mkdir(mode=0o700, parents=True, exist_ok=True)
    return blobs


def blob_path(digest: str) -> Path:
    path = folder() / checked_digest(digest).partition(":")[2]
    if path not in _leased:
        _lock_byte(_lease_file(path.parent), path, fcntl.F_RDLCK, fcntl.F_OFD_SETLKW)
        _leased.add(path)
    # When it was last used.
    with suppress(OSError):
        os.utime(path)
    return path


@functools.cache
def _lease_file(blobs: Path) -> int:
    return os.open(blobs / _LEASES, os.O_RDWR | os.O_CREAT, 0o600)


def _lock_byte(file: int, blob: Path, kind: int, command: int) -> None:
    """Each blob has one byte of the file, so that any number of leases take one descriptor."""
    fcntl.fcntl(
        file, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, int(blob.name[:15], 16), 1, 0)
    )


def remove_if_idle(path: Path, *, dry_run: bool = False) -> bool:
    """A blob that no process has leased, or a draft that none is writing."""
    is_draft = path.suffix == DRAFT
    with suppress(BlockingIOError, FileNotFoundError):
        with open(
            path if is_draft else path.with_name(_LEASES), "r+b" if is_draft else "ab"
        ) as lock:
            if is_draft:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            else:
                _lock_byte(lock.fileno(), path, fcntl.F_WRLCK, fcntl.F_OFD_SETLK)
            if not dry_run:
                path.unlink()
        return True
    return False


def stored_files() -> dict[Path, os.stat_result]:
    """Blobs and drafts."""
    found = {}
    for path in folder().glob("[0-9a-f]" * 15 + "*"):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def needed_by_entries() -> dict[Path, set[Path]]:
    """The cache's entries that stand on each blob, such as one that a snapshot has pinned."""
    needed: dict[Path, set[Path]] = {}
    for copy in cache_folder().glob(f"{IMAGE_SYSTEMS}/*/{MANIFEST_COPY}"):
        with suppress(OSError, LookupError, TypeError, ValueError):
            manifest = json.loads(data := copy.read_bytes())
            parts = [each["digest"] for each in (manifest["config"], *(manifest["layers"] or ()))]
            for digest in (digest_of(data), *parts):
                needed.setdefault(folder() / digest.partition(":")[2], set()).add(copy.parent)
    return needed


def remove_unused() -> None:
    """Blobs that nothing has used for long, and drafts that no pull will go on from."""
    now, due = time.time(), []
    for path, status in stored_files().items():
        kept = KEPT_IMAGE_SECONDS
        if path.suffix == DRAFT:
            kept = _KEPT_DRAFT_SECONDS if len(path.stem) == 64 else 0
        if status.st_mtime < now - kept:
            due.append(path)
    for path in due and set(due) - needed_by_entries().keys():
        remove_if_idle(path)


def drafted(digest: str) -> int:
    """How many of its bytes an interrupted pull has left."""
    with suppress(FileNotFoundError):
        return blob_path(digest).with_suffix(DRAFT).stat().st_size
    return 0


def has_blob(digest: str) -> bool:
    return blob_path(digest).exists()


class Draft:
    """A blob that is being written. It starts with what an interrupted writer left."""

    def __init__(self, file: IO[bytes], limit: int | None = None) -> None:
        self._file, self._limit = file, limit
        self._hash = hashlib.sha256()
        self.size = 0
        while chunk := file.read(MIB):
            self._hash.update(chunk)
            self.size += len(chunk)

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def write(self, chunk: bytes) -> None:
        if self._limit is not None and self.size + len(chunk) > self._limit:
            raise ImageError(
                f"A layer has more than the {self._limit} bytes that its manifest states, so it "
                "cannot match its digest."
            )
        self._file.write(chunk)
        self._file.flush()
        self._hash.update(chunk)
        self.size += len(chunk)

    def restart(self) -> None:
        self._file.truncate(self._file.seek(0))
        self._hash, self.size = hashlib.sha256(), 0


def add_blob(chunks: Iterable[bytes], expected: str | None = None) -> tuple[str, int]:
    """Returns its digest and size."""
    with locked(path := folder() / f"{os.urandom(8).hex()}{DRAFT}") as file:
        try:
            draft = Draft(file)
            for chunk in chunks:
                draft.write(chunk)
            check_digest(draft.digest, expected)
            path.replace(blob_path(draft.digest))
        finally:
            path.unlink(missing_ok=True)
    return draft.digest, draft.size


@contextmanager
def draft_of(digest: str, size: int) -> Iterator[Draft | None]:
    """Waits for any other writer of this blob, and gives None if that one finished it."""
    blob = blob_path(digest)
    with locked(path := blob.with_suffix(DRAFT)) as file:
        if blob.exists():
            path.unlink()
            yield None
            return
        try:
            yield (draft := Draft(file, size))
            check_digest(draft.digest, digest)
            if draft.size != size:
                raise ImageError(f"{digest} has {draft.size} bytes, and not {size} as stated.")
        except Interrupted:
            if not file.tell():
                path.unlink()
            raise
        except Exception:
            path.unlink(missing_ok=True)
            raise
        path.replace(blob)


class Interrupted(ImageError):
    """What has been written so far is worth going on from."""


@contextmanager
def locked(path: Path) -> Iterator[IO[bytes]]:
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # Whoever held it before may have renamed or removed it.
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                continue
            if is_current:
                yield file
                return


def check_digest(found: str, expected: str | None) -> None:
    if expected not in (None, found):
        raise ImageError(
            f"What should have the digest {expected} has the digest {found}. It was damaged or "
            "altered at its source, and nothing of it is kept."
        )


def check_room(size: int) -> None:
    """Before a byte is written, and with some left for the host's other programs."""
    disk = shutil.disk_usage(folder())
    if (needed := size + min(disk.total // 50, GIB)) > disk.free:
        raise full_disk(f"needs {size_text(needed)} free, and has {size_text(disk.free)}")


def full_disk(state: str = "is full") -> ImageError:
    return ImageError(
        f"{os.strerror(errno.ENOSPC)}: the disk of {cache_folder()} {state}. {_REMEDY}"
    )


def with_remedy(error: Exception) -> Exception:
    """A full disk gets one message, wherever it shows. A helper's error arrives as text alone."""
    is_full = any(os.strerror(each) in str(error) for each in (errno.ENOSPC, errno.EDQUOT))
    return full_disk() if is_full and _REMEDY not in str(error) else error


def read_blob(digest: str) -> bytes | None:
    """None if it is missing, damaged, or too large for a document."""
    try:
        with blob_path(digest).open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_DOCUMENT))
    except FileNotFoundError:
        return None
    return data if digest_of(data) == digest else None


def add_image(config: Mapping[str, Any], layers: Sequence[PackedLayer]) -> StoredImage:
    """A new image from plain tar files in the store, or from another image's layers."""
    rootfs = {"type": "layers", "diff_ids": [each.diff_id for each in layers]}
    text = json.dumps({**config, "rootfs": rootfs}).encode()
    manifest = manifest_of(text, [(each.digest, each.size) for each in layers])
    for data in (text, manifest):
        add_blob([data])
    return StoredImage.parse(manifest, text)


def manifest_of(config: bytes, layers: Sequence[tuple[str, int]]) -> bytes:
    """Each layer is a digest and a size."""

    def described(kind: str, digest: str, size: int) -> dict[str, Any]:
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": digest, "size": size}

    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA}.manifest.v1+json",
        "config": described("config.v1+json", digest_of(config), len(config)),
        "layers": [described("layer.v1.tar", *each) for each in layers],
    }
    return json.dumps(manifest).encode()


def stored_image(digest: str) -> StoredImage | None:
    """By the digest of its manifest. None unless the store has all of it."""
    manifest, config = read_blob(digest), None
    # A user may have given the digest of another kind of blob, such as an engine's id.
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        config = manifest and read_blob(json.loads(manifest)["config"]["digest"])
    if not (manifest and config):
        return None
    image = StoredImage.parse(manifest, config)
    return image if all(has_blob(each.digest) for each in image.layers) else None
