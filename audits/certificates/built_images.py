"""Reads what a certificate binds of a build: its inputs, and its result without the times."""

import hashlib
import json
import stat
from contextlib import suppress
from pathlib import Path

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import Image, digest_parts
from tightbox.sandboxes.baseline.fixture import DIGEST
from tightbox.sandboxes.cache import cached
from tightbox.sandboxes.dockerfile.build import build_inputs, built_image
from tightbox.sandboxes.errors import NotBuilt
from tightbox.sandboxes.images.files import contents_of, tree_of
from tightbox.sandboxes.images.image import StoredImage
from tightbox.sandboxes.images.tree import Origin
from tightbox.sandboxes.layers.layer import FILE
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gather import image_finder

# Raise this when an entry's digest is worked out differently.
_LAYOUT = 1
_RUNNING_BITS = stat.S_IXUSR | stat.S_ISUID | stat.S_ISGID
_NAMES = {"dockerfile": "the Dockerfile", "context": "what it copies from its folder"}


def inputs_of(task: Task) -> dict[str, str]:
    """Its bases are fetched, but no step is run."""
    found = build_inputs(task, _hidden(task), image_finder(task))
    return {_NAMES.get(name, f"the {name}"): digest for name, digest in found.items()}


def stored_form(task: Task, image: Image) -> StoredImage | None:
    """None if an engine's image is not the one that the task builds now, as a snapshot's may be."""
    if image.stored:
        return image.stored
    from tightbox.sandboxes.docker.images import image_for

    with suppress(NotBuilt):
        if image_for(task, _hidden(task))["Id"] == image.id:
            return built_image(task, _hidden(task), image_finder(task))
    return None


def _hidden(task: Task) -> list[Path]:
    return list(hidden_from_agent(task, None).values())


def result_of(image: StoredImage) -> dict[str, str]:
    """A digest for each path, and one for the image's settings."""

    def fill(entry: Path) -> None:
        (entry / DIGEST).write_text(json.dumps(_read(image)))

    entry = cached("image-digests", digest_parts(_LAYOUT, image.digest)[:32], fill)
    try:
        return dict(json.loads((entry.path / DIGEST).read_bytes()))
    finally:
        entry.release()


def _read(image: StoredImage) -> dict[str, str]:
    nodes = dict(tree_of(image.layers).walk())
    wanted = {each.origin for each in nodes.values() if each.origin and each.item.kind == FILE}
    contents: dict[Origin | None, str] = {}
    for origin, member in contents_of(image.layers, wanted):
        hashed = hashlib.sha256()
        for chunk in member.content:
            hashed.update(chunk)
        contents[origin] = hashed.hexdigest()
    files = {
        path[1:]: digest_parts(
            each.item.kind,
            each.item.mode & _RUNNING_BITS,
            contents.get(each.origin, each.item.content),
        )
        for path, each in nodes.items()
    }
    return files | {"(its settings)": digest_parts(image.config.get("config"))}
