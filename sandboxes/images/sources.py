"""Finds the image that a name stands for, and fetches it into the store if need be."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tightbox.evidence.folders import cache_folder
from tightbox.evidence.text import printable
from tightbox.netpolicy.images import LocalImage
from tightbox.sandboxes.images.image import ImageError, StoredImage, digest_of
from tightbox.sandboxes.images.store import full_disk, stored_image

NAMES = "image-names"


class _Known(NamedTuple):
    """What a name stood for when it was last looked up."""

    manifest: str
    top: str
    """The digest of its index, or again of its manifest."""
    version: str = ""
    """Of the archive that it was read from."""


def get_image(name: str, *, pull: bool = False) -> StoredImage:
    """Blocks. `sha256:...` alone names a manifest that is in the store.

    A tag that has been pulled is used as it is, unless `pull` has the registry asked again. A
    relative path starts at the working folder, but a task's have been made absolute.
    """
    try:
        return _find(name, pull)
    except ImageError as error:
        cause, reason = str(error), error.__cause__
    except OSError as error:
        cause, reason = f"{error.filename or 'It cannot be read'}: {error.strerror}.", error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = str(full_disk())
    raise ImageError(printable(f"The image {name} cannot be used. {cause}", 2000)) from reason


def _find(name: str, pull: bool) -> StoredImage:
    if name.startswith("sha256:"):
        if image := stored_image(name):
            return image
        raise ImageError("It is not in the cache. Name it with its repository, as NAME@DIGEST.")
    if not (local := LocalImage.parse(name)):
        raise ImageError("It is not in the cache.")
    # A layout's index is quick to read, and says whether anything has changed.
    version = "" if local.kind == "oci" else _version(local.path)
    known = _recall(name)
    if version and known and known.version == version and (image := stored_image(known.manifest)):
        return image
    from tightbox.sandboxes.images.local import import_image

    image, top = import_image(local)
    if (found := _Known(image.digest, top, version)) != known:
        _remember(name, found)
    return image


def _version(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _record(name: str) -> Path:
    return cache_folder() / NAMES / digest_of(ascii(name).encode())[-32:]


def _recall(name: str) -> _Known | None:
    with suppress(OSError, TypeError, ValueError):
        return _Known(*json.loads(_record(name).read_bytes()))
    return None


def _remember(name: str, known: _Known) -> None:
    (path := _record(name)).parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_text(json.dumps(known))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
