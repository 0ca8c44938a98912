"""The file job that packs what a RUN changed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tightbox.sandboxes.dockerfile.scrub import Scrubber
from tightbox.sandboxes.dockerfile.tar import member, packed
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.archive import Member
from tightbox.sandboxes.layers.diff import Inventory, LayerContext
from tightbox.sandboxes.layers.helper import FileJob, whole_inventory
from tightbox.sandboxes.layers.layer import FILE, GONE, Item, chunks_of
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

    def _members(self, inventory: Inventory) -> Iterator[Member]:
        first_names: dict[int, str] = {}
        for path, written in inventory.layer.items():
            item = written
            if self.owners is not None and item.kind != GONE and inventory.baseline.item(path):
                user, group = self.owners.get(path, (0, 0))
                item = item._replace(user=user, group=group)
            if item.kind != FILE:
                yield member(path, item)
                continue
            with inventory.open(path) as file:
                if (first := first_names.setdefault(os.fstat(file).st_ino, path)) != path:
                    yield member(path, item, original=first)
                else:
                    found = member(path, *self._content(path, item, file))
                    yield found._replace(attributes=_attributes(file))

    def _content(self, path: str, item: Item, file: int) -> tuple[Item, Iterable[bytes]]:
        if not (self.scrubber and self.scrubber.has_traces(chunks_of(file, item.size))):
            return item, chunks_of(file, item.size)
        if item.size <= _MAX_SCRUBBED:
            data = self.scrubber.scrubbed(b"".join(chunks_of(file, item.size)))
            if not self.scrubber.holds_authority(data):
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
