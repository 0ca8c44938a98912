"""Makes a stored image the operating system of a native sandbox.

The entry holds what a start must know of the image, and tightbox's defaults. The image's own files
are in its layers' entries, which lie above it.
"""

import hashlib
from functools import partial
from pathlib import Path

from tightbox.sandboxes.baseline.baseline import Image, digest_parts
from tightbox.sandboxes.baseline.copies import BASE, UNDER, add_defaults
from tightbox.sandboxes.baseline.fixture import DIGEST
from tightbox.sandboxes.baseline.trust_stores import public_bundle, trusting
from tightbox.sandboxes.baseline.workspace import PLACE, find_place, write_place
from tightbox.sandboxes.cache import Entry, cached, chown_tree
from tightbox.sandboxes.images.files import tree_of
from tightbox.sandboxes.images.image import ImageError, StoredImage
from tightbox.sandboxes.images.store import IMAGE_SYSTEMS, MANIFEST_COPY, read_blob
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import write_manifest

# Raise this when the entry gains a part, so that cached ones are rebuilt.
_LAYOUT = 1
_MANIFEST, _CONFIG = MANIFEST_COPY, "image-config.json"


def cached_image_system(
    image: StoredImage, owner: tuple[int, int], workdir: str | None = None
) -> Entry:
    """`workdir` is where the workspace is, unless the image is to say."""
    roots = hashlib.sha256(public_bundle().encode()).hexdigest()
    key = digest_parts(_LAYOUT, image.digest, owner, roots, workdir)[:32]
    return cached(IMAGE_SYSTEMS, key, partial(_fill, image, owner, workdir))


def image_in(system: Path) -> Image | None:
    """None for a system of another kind."""
    if not (system / _MANIFEST).exists():
        return None
    stored = StoredImage.parse(*((system / name).read_bytes() for name in (_MANIFEST, _CONFIG)))
    return Image(stored.id, "", trusting(stored.settings.env), (), stored)


def _fill(image: StoredImage, owner: tuple[int, int], workdir: str | None, entry: Path) -> None:
    tree = tree_of(image.layers)
    (etc := entry / BASE / "etc").mkdir(parents=True)
    for name in ("passwd", "group"):
        if (node := tree.resolve(f"/etc/{name}")[1]) and node.text:
            (etc / name).write_text(node.text)
    # Whatever the caller's umask: an image with no /etc of its own shows this one.
    for path in (etc.parent, etc, *etc.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
    for name, digest in ((_MANIFEST, image.digest), (_CONFIG, image.id)):
        if (data := read_blob(digest)) is None:
            raise ImageError(f"{digest} has left the cache. Run again.")
        (entry / name).write_bytes(data)
    (entry / DIGEST).write_text(image.id)
    place = find_place(
        workdir,
        image.settings.workdir,
        lambda path: found.item if (found := tree.resolve(path, follows=False)[1]) else None,
        lambda path: any(tree.walk(path)),
    )
    write_place(entry, place)
    write_special(entry, {path: node.item for path, node in tree.walk()})
    chown_tree(entry / BASE, owner)
    add_defaults(entry, owner)
    write_manifest(entry, BASE, UNDER, _MANIFEST, _CONFIG, DIGEST, PLACE)
