"""The file job that packs what a RUN changed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tightbox.sandboxes.dockerfile.scrub import Scrubber
from tightbox.sandboxes.dockerfile.tar import member, packed
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.archive import Member
from tightbox.sandboxes.layers.diff import Inventory, LayerContext
from tightbox.sandboxes.layers.helper import FileJob, whole_inventory
from tightbox.sandboxes.layers.layer import FILE, FOLDER, GONE, Item, Layer, chunks_of, with_parents
from tightbox.sandboxes.layers.special import is_set_id
from tightbox.sandboxes.spec import MIB

_MAX_SCRUBBED = 512 * MIB


@dataclass(frozen=True)
class PackChanges(FileJob[None]):
    """Writes a tar file to the handle `output`."""

    layers: LayerContext
    scrubber: Scrubber | None
    owners: Mapping[str, tuple[int, int]] | None = None
    """Set if the sandbox had one user: the true owners of the lower files that are not root's."""

    def run(self, handles: Mapping[str, int]) -> None:
        with open(handles["output"], "wb") as output:
            output.writelines(packed(self._members(whole_inventory(self.layers, handles))))

    def _with_set_id_names(self, inventory: Inventory) -> Layer:
        """A set-id file is on the stage from the start, so a new name alone would be a copy."""

        def inode(path: str) -> int:
            with suppress(OSError), inventory.stage.open(path) as file:
                return os.fstat(file).st_ino
            return 0

        layer = inventory.layer
        new = {inode(path) for path, item in layer.items() if is_set_id(item)}
        old = {k: e for k, e in self.layers.scaffold.items() if is_set_id(e) and k not in layer}
        named = old | layer
        return {
            path: named.get(path) or inventory.baseline.item(path) or Item(FOLDER, 0o755)
            for path in sorted({*layer, *with_parents(each for each in old if inode(each) in new)})
        }

    def _members(self, inventory: Inventory) -> Iterator[Member]:
        first_names: dict[int, str] = {}
        for path, written in self._with_set_id_names(inventory).items():
            item = written
            if self.owners is not None and item.kind != GONE and inventory.baseline.item(path):
                user, group = self.owners.get(path, (0, 0))
                item = item._replace(user=user, group=group)
            if item.kind != FILE:
                yield member(path, item)
                continue
            with inventory.stage.open(path) as file:
                if (first := first_names.setdefault(os.fstat(file).st_ino, path)) != path:
                    yield member(path, item, original=first)
                else:
                    found = member(path, *without_traces(path, item, file, self.scrubber))
                    yield found._replace(attributes=_attributes(file))


def without_traces(
    path: str, item: Item, file: int, scrubber: Scrubber | None
) -> tuple[Item, Iterable[bytes]]:
    """A file of a step, as it is to be kept."""
    content = partial(chunks_of, file, item.size)
    if not (scrubber and scrubber.holds_packed_authority(file, item.size)):
        if not (scrubber and scrubber.has_traces(content())):
            return item, content()
        if item.size <= _MAX_SCRUBBED:
            data = scrubber.scrubbed(b"".join(content()))
            if not scrubber.holds_authority(data):
                return item._replace(size=len(data)), [data]
    raise SandboxError(
        f"{path!r} holds the CA of the build's proxy, or names it, in a form that cannot be "
        "taken out. Make that file in a RUN --network=none."
    )


def _attributes(file: int) -> dict[str, bytes]:
    with suppress(OSError):
        names = (each for each in os.listxattr(file) if each.startswith("user."))
        return {e: os.getxattr(file, e) for e in names if not e.startswith("user.overlay.")}
    return {}
