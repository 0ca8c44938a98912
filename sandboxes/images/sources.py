"""Finds the image that a name stands for, and fetches it into the store if need be."""

import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from tightbox.evidence.folders import cache_folder
from tightbox.evidence.text import printable
from tightbox.netpolicy.images import LocalImage, Reference
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.images.image import ImageError, StoredImage, checked_digest, digest_of
from tightbox.sandboxes.images.store import (
    has_blob,
    locked,
    remove_unused,
    stored_image,
    with_remedy,
)
from tightbox.system.progress import showing

_NAMES = "image-names"


class _Known(NamedTuple):
    """What a name stood for when it was last looked up."""

    manifest: str
    top: str
    """The digest of its index, or again of its manifest."""
    version: str = ""
    """Of the layout or the archive that it was read from."""


def get_image(name: str, task: Task | None = None, *, pull: bool = False) -> StoredImage:
    """Blocks. `sha256:...` alone names a manifest that is in the store.

    A tag that has been pulled is used as it is, unless `pull` has the registry asked again. A
    relative path starts at the working folder, but a task's have been made absolute. A pull
    follows the task's `network.upstream`, and keeps out of its `production`.
    """
    try:
        return _find(name, pull, task)
    except ImageError as error:
        cause, reason = str(error), error.__cause__
    except OSError as error:
        cause, reason = f"{error.filename or 'It cannot be read'}: {error.strerror}.", error
        if (full := with_remedy(error)) is not error:
            cause = str(full)
    raise ImageError(printable(f"The image {name} cannot be used. {cause}", 2000)) from reason


def index_of(name: str, manifest: str) -> str | None:
    """The digest of the index through which the name led to that manifest, if there was one."""
    known = _recall(LocalImage.parse(name) or Reference.parse(name))
    return known.top if known and known.manifest == manifest != known.top else None


def _find(text: str, pull: bool, task: Task | None) -> StoredImage:
    if text.startswith("sha256:"):
        if image := stored_image(text):
            return image
        raise ImageError("It is not in the cache. Name it with its repository, as NAME@DIGEST.")
    if not (name := LocalImage.parse(text) or Reference.parse(text)):
        raise ImageError("That is not an image's name. Write one like python:3.13-slim.")
    version = _version(name)

    def in_store() -> StoredImage | None:
        known = None if pull else _recall(name)
        return stored_image(known.manifest) if known and known.version == version else None

    if image := in_store():
        return image
    # Of trials that start together, one asks the registry and the others find its result.
    with ExitStack() as held:
        with showing(f"waiting for another pull of {name}"):
            held.enter_context(locked(lock := _record(name).with_suffix(".busy")))
        held.callback(lock.unlink, missing_ok=True)
        if image := in_store():
            return image
        remove_unused()
        if isinstance(name, LocalImage):
            from tightbox.sandboxes.images.local import import_image

            image, top = import_image(name)
        else:
            image, top = _pull(name, None if pull else _recall(name), task)
            _remember(name.at(top), _Known(image.digest, top))
            _remember(name.at(image.digest), _Known(image.digest, image.digest))
        _remember(name, _Known(image.digest, top, version))
    return image


def _pull(name: Reference, known: _Known | None, task: Task | None) -> tuple[StoredImage, str]:
    from tightbox.sandboxes.images.registry.client import NotFound, pull_image

    # A blob that was lost is no reason for a tag to move in the middle of a batch.
    if known and name.tag and has_blob(known.manifest):
        with suppress(NotFound):
            return pull_image(name.at(known.top), task)
    return pull_image(name, task)


def _version(name: LocalImage | Reference) -> str:
    """Changes whenever a local image may have. A layout's index names all the rest by digest."""
    if isinstance(name, Reference):
        return ""
    if name.kind == "oci":
        from tightbox.sandboxes.images.local import index_digest

        return index_digest(name)
    status = os.stat(name.path)
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _record(name: object) -> Path:
    (folder := cache_folder() / _NAMES).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / digest_of(ascii(str(name)).encode())[-32:]


def _recall(name: object) -> _Known | None:
    with suppress(ImageError, OSError, TypeError, ValueError):
        manifest, top, version = json.loads(_record(name).read_bytes())
        return _Known(checked_digest(manifest), checked_digest(top), version)
    return None


def _remember(name: object, known: _Known) -> None:
    draft = (path := _record(name)).with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_text(json.dumps(known))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
