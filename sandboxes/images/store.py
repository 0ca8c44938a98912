"""Keeps manifests, configurations and packed layers in the cache, each under its digest.

A blob gets its name only once it is whole, and every reader checks its digest again.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.images.image import (
    ImageError,
    PackedLayer,
    StoredImage,
    checked_digest,
    digest_of,
)

_MEDIA = "application/vnd.oci.image"


def blob_path(digest: str) -> Path:
    return _folder() / checked_digest(digest).partition(":")[2]


def add_blob(chunks: Iterable[bytes], expected: str | None = None) -> tuple[str, int]:
    """Returns its digest and size."""
    hashed = hashlib.sha256()
    with tempfile.NamedTemporaryFile(dir=_folder(), prefix=".", delete_on_close=False) as draft:
        for chunk in chunks:
            hashed.update(chunk)
            draft.write(chunk)
        digest, size = f"sha256:{hashed.hexdigest()}", draft.tell()
        if expected not in (None, digest):
            raise ImageError(f"The content of {expected} has another digest, {digest}.")
        draft.close()
        os.replace(draft.name, blob_path(digest))
    return digest, size


def read_blob(digest: str) -> bytes | None:
    """A small one. None if it is missing or damaged."""
    try:
        data = blob_path(digest).read_bytes()
    except FileNotFoundError:
        return None
    return data if digest_of(data) == digest else None


def add_image(config: Mapping[str, Any], layers: Sequence[PackedLayer]) -> StoredImage:
    """A new image from plain tar files in the store, or from another image's layers."""
    rootfs = {"type": "layers", "diff_ids": [each.diff_id for each in layers]}
    text = json.dumps({**config, "rootfs": rootfs}).encode()
    digest, size = add_blob([text])
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA}.manifest.v1+json",
        "config": {"mediaType": f"{_MEDIA}.config.v1+json", "digest": digest, "size": size},
        "layers": [
            {"mediaType": f"{_MEDIA}.layer.v1.tar", "digest": each.digest, "size": each.size}
            for each in layers
        ],
    }
    add_blob([data := json.dumps(manifest).encode()])
    return StoredImage.parse(data, text)


def stored_image(digest: str) -> StoredImage | None:
    """By the digest of its manifest. None unless the store has all of it."""
    manifest = read_blob(digest)
    if not (manifest and (config := read_blob(json.loads(manifest)["config"]["digest"]))):
        return None
    image = StoredImage.parse(manifest, config)
    return image if all(blob_path(each.digest).exists() for each in image.layers) else None


def _folder() -> Path:
    (folder := cache_folder() / "blobs").mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
