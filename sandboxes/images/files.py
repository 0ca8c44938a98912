"""Gives a stored image's files: as a tree, as their content, and as folders for an overlay.

A layer is listed once, and unpacked once for each way of mapping its owners. Every image that
starts with the same layers shares those folders.
"""

import hashlib
import json
import os
import shutil
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

from tightbox.sandboxes.cache import FILES, cached
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.archive import MAX_BYTES, Member, members_of
from tightbox.sandboxes.images.image import DamagedBlob, ImageError, PackedLayer
from tightbox.sandboxes.images.jobs import MAX_RATIO, ListLayer, UnpackLayer, room_for
from tightbox.sandboxes.images.store import blob_path, full_disk
from tightbox.sandboxes.images.tree import Listed, Origin, Tree
from tightbox.sandboxes.layers.layer import FILE, Item, with_parents
from tightbox.sandboxes.spec import GIB, size_text
from tightbox.sandboxes.supervisor import lone_file_helper
from tightbox.sandboxes.userns import Identity, identity_for

LAYERS, LISTS = "layers", "layer-lists"

# Raise this when what is listed or unpacked changes.
_LAYOUT = 2
_MEMBERS = "members.json"
_BLOCK = 4096
_REMEMBERED = 4

type Trees = dict[tuple[PackedLayer, ...], Tree]

# A build asks for each tree, and then for the one above it.
_trees: OrderedDict[tuple[PackedLayer, ...], Tree] = OrderedDict()


def tree_of(layers: Sequence[PackedLayer]) -> Tree:
    """Blocks. A layer that is new here is first checked against its digest and the limits."""
    return _trees.get(tuple(layers)) or _top_trees(tuple(layers), {})[1]


def contents_of(
    layers: Sequence[PackedLayer], wanted: Collection[Origin]
) -> Iterator[tuple[Origin, Member]]:
    """Those members of a tree's layers, in the order in which they are packed."""
    for layer in sorted({origin.layer for origin in wanted}):
        with reading(layers[layer]), blob_path(layers[layer].digest).open("rb") as blob:
            for number, member in enumerate(members_of(blob, layers[layer])):
                if (origin := Origin(layer, number)) in wanted:
                    yield origin, member


def unpacked_keys(layers: Sequence[PackedLayer], identity: Identity) -> list[str]:
    """For the cache. A folder depends on those below it, whose links its names may pass."""
    owners = identity.system_owner if identity.is_sole_user else (identity.users, identity.groups)
    chains = accumulate((each.diff_id for each in layers), _key, initial=_key(_LAYOUT, owners))
    return list(chains)[1:]


def unpacking(
    layers: Sequence[PackedLayer], identity: Identity, entry: Path, last: Trees
) -> UnpackLayer:
    """Blocks. The job that writes the last of `layers` into a cache entry.

    `last` carries the tree to the next layer's call, however many other images come between.
    """
    lower, tree = _top_trees(tuple(layers), last)
    last.clear()
    last[tuple(layers)] = tree
    nodes, own = dict(tree.changes_from(lower)), len(layers) - 1
    files = {node.origin: node for node in nodes.values() if node.item.kind == FILE}
    needed = {own} | {origin.layer for origin in files if origin}
    if len(needed) > 1:
        # An overlay has no hard link between two layers, so all names of such a file come up.
        names = with_parents(path for path, node in tree.walk() if node.origin in files)
        nodes |= {path: node for path, node in tree.walk() if path in names}
    _check_room(entry, sum(node.stored for node in files.values()), len(nodes))
    blobs = {each: (blob_path(layers[each].digest), layers[each]) for each in sorted(needed)}
    items = [(path, node.item, node.origin) for path, node in nodes.items()]
    return UnpackLayer(identity, blobs, items, entry / FILES)


@contextmanager
def reading(*layers: PackedLayer) -> Iterator[None]:
    """If that fails, a blob that was damaged in the cache is dropped, to be fetched again."""
    try:
        yield
    except SandboxError as error:
        if damaged := [each.digest for each in layers if not _is_intact(each.digest)]:
            for digest in damaged:
                blob_path(digest).unlink(missing_ok=True)
            raise DamagedBlob(
                f"The cache's copy of its layer {damaged[0]} is damaged or lost."
            ) from error
        raise ImageError(str(error)) from error


def _is_intact(digest: str) -> bool:
    try:
        with blob_path(digest).open("rb") as file:
            return digest.endswith(hashlib.file_digest(file, "sha256").hexdigest())
    except FileNotFoundError:
        return False


def _top_trees(layers: tuple[PackedLayer, ...], given: Trees) -> tuple[Tree, Tree]:
    """Without the last layer, and with it."""
    known = given | _trees.copy() | {(): Tree()}
    start = max(n for n in range(max(len(layers), 1)) if layers[:n] in known)
    lower = tree = known[layers[:start]]
    with lone_file_helper() as run:

        def fill(layer: PackedLayer, entry: Path) -> None:
            (empty := entry / "empty").mkdir()
            with reading(layer):
                listed = run(ListLayer(identity_for("root"), blob_path(layer.digest), layer, empty))
            empty.rmdir()
            (entry / _MEMBERS).write_text(json.dumps(listed))

        for count, layer in enumerate(layers[start:], start + 1):
            lower, tree = tree, known.get(layers[:count]) or Tree()
            if layers[:count] not in known:
                entry = cached(LISTS, _key(_LAYOUT, layer), partial(fill, layer))
                try:
                    listed = json.loads((entry.path / _MEMBERS).read_bytes())
                finally:
                    entry.release()
                tree = lower.with_layer(Listed(e[0], Item(*e[1]), *e[2:]) for e in listed)
                room = room_for(layers[:count])
                if tree.cost.stored > room or tree.cost.apparent > room + MAX_BYTES:
                    raise ImageError(f"Its layers expand to over {MAX_RATIO} times their size.")
    _trees.update({layers[:-1]: lower, layers: tree})
    while len(_trees) > _REMEMBERED:
        _trees.popitem(last=False)
    return lower, tree


def _key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _check_room(entry: Path, size: int, files: int) -> None:
    """Before a byte is written, and with some left for the host's other programs."""
    disk, status = shutil.disk_usage(entry), os.statvfs(entry)
    needed = size + files * _BLOCK + min(disk.total // 50, GIB)
    if needed > disk.free or (status.f_files and files > status.f_favail):
        lacking = f"{size_text(needed)} free, and has {size_text(disk.free)}"
        raise full_disk(f"needs {lacking if needed > disk.free else f'room for {files:,} files'}")
