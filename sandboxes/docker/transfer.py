"""Moves an image from the store into the engine, or from the engine into the store. Each once."""

import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from tightbox.evidence.text import printable
from tightbox.netpolicy.images import LocalImage, Reference
from tightbox.netpolicy.task import LOCAL, Task
from tightbox.sandboxes.cache import cached, discard
from tightbox.sandboxes.docker.client import DockerClient, answering_engine, failing_as
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.archive import MALFORMED, decompressed
from tightbox.sandboxes.images.files import reading, tree_of
from tightbox.sandboxes.images.image import ImageError, PackedLayer, StoredImage
from tightbox.sandboxes.images.local import import_image
from tightbox.sandboxes.images.sources import get_image
from tightbox.sandboxes.images.store import blob_path, locked, read_blob, stored_image
from tightbox.sandboxes.spec import MIB

LOADED = "tightbox-image"

_EXPORTS, _DIGEST = "image-exports", "digest"
_GZIP = b"\x1f\x8b"


def find_stored(task: Task, name: str) -> StoredImage:
    """For a task in which a name means the engine's image first. Blocks."""
    if image := (name.startswith("sha256:") and stored_image(name)) or exported(name):
        return image
    if task.sandbox.lookup == LOCAL and not task.sandbox.build and Reference.parse(name):
        raise ImageError(
            f"The image {name} is to be a local one, and no Docker engine here has it. Build it, "
            "or name an archive of it: docker-archive:./FILE.tar"
        )
    return get_image(name, task)


def loaded(engine: DockerClient, image: StoredImage) -> dict[str, Any]:
    """As the engine describes it. Blocks."""
    digits = image.id.partition(":")[2]
    if found := engine.find_image(name := f"{LOADED}:{digits}"):
        return found
    with locked(engine.owner.folder / f"loading-{digits}"):
        if found := engine.find_image(name):
            return found
        # The engine unpacks as root and without limits, so each layer is first held to ours.
        tree_of(image.layers)
        failure = "The engine could not load the image"
        with reading(*image.layers), failing_as(failure):
            for step in engine.api.load_image(_archive(image, name, engine.owner.folder)) or ():
                if "error" in step:
                    raise SandboxError(f"{failure}: {printable(step['error'])}")
    if not (found := engine.find_image(name)):
        raise ImageError(f"{failure}: it is for another platform, or was removed at once.")
    return found


def _archive(image: StoredImage, name: str, scratch: Path) -> Iterator[bytes]:
    """As `docker save` wrote it before Docker 25, which every engine reads."""
    if (config := read_blob(image.id)) is None:
        raise ImageError(f"{image.id} has left the cache. Run again.")
    paths = [f"{each.diff_id.partition(':')[2]}.tar" for each in image.layers]
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": paths}]
    for path, data in (("config.json", config), ("manifest.json", json.dumps(manifest).encode())):
        yield _header(path, len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE)
    for path, layer in dict(zip(paths, image.layers, strict=True)).items():
        with ExitStack() as held:
            file = _readable(layer, scratch, held)
            yield _header(path, size := os.fstat(file.fileno()).st_size)
            yield from iter(partial(file.read, MIB), b"")
            # An empty chunk would end the request.
            yield from filter(None, [bytes(-size % tarfile.BLOCKSIZE)])
    yield bytes(2 * tarfile.BLOCKSIZE)


def _readable(layer: PackedLayer, scratch: Path, held: ExitStack) -> IO[bytes]:
    """Older engines do not read zstd."""
    blob = held.enter_context(blob_path(layer.digest).open("rb"))
    if blob.peek(len(_GZIP)).startswith(_GZIP) or (plain := decompressed(blob)) is blob:
        return blob
    copy = held.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
    try:
        shutil.copyfileobj(plain, copy)
    except MALFORMED as error:
        raise ImageError(f"Its layer {layer.digest} could not be read: {error}") from error
    copy.seek(0)
    return copy


def _header(path: str, size: int) -> bytes:
    (info := tarfile.TarInfo(path)).size = size
    return info.tobuf()


def exported(name: str) -> StoredImage | None:
    """The engine's image of that name. None if it has none, or no engine answers. Blocks."""
    if LocalImage.parse(name) or not (engine := answering_engine()):
        return None
    if not (found := engine.find_image(name)):
        return None
    # A second time if its blobs have been pruned since.
    for _ in range(2):
        with failing_as(f"The engine's image {name} could not be copied"):
            entry = cached(_EXPORTS, found["Id"][-32:], partial(_export, engine, found["Id"]))
        digest = (entry.path / _DIGEST).read_text()
        entry.release()
        if image := stored_image(digest):
            return image
        discard(entry.path)
    raise ImageError(f"The copy of the engine's image {name} has left the cache. Run again.")


def _export(engine: DockerClient, image: str, entry: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=engine.owner.folder) as file:
        file.writelines(engine.api.get_image(image))
        file.flush()
        stored, _ = import_image(LocalImage("docker-archive", file.name))
    (entry / _DIGEST).write_text(stored.digest)
