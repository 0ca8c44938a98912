"""Works out one layer over the baseline for all that a sandbox holds.

That takes in its snapshot's layer and its own writes, so a chain of snapshots never gets deeper
than one layer.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tightbox.sandboxes.layers import layer
from tightbox.sandboxes.layers.layer import FILE, FOLDER, GONE, LINK, Item, Layer, parent_of
from tightbox.sandboxes.layers.overlay import Area, Copies, Stage, Underlay
from tightbox.sandboxes.layers.special import is_set_id

ADDED, CHANGED, REMOVED = "added", "changed", "removed"


@dataclass(frozen=True, slots=True)
class LayerContext:
    """What must be known of a sandbox to tell what it has changed."""

    areas: tuple[Area, ...]
    scaffold: Layer
    """What the stage held before the first command: tightbox's own files, and any copies."""
    lowers: Mapping[str, str]
    id_offset: int
    max_bytes: int
    generated: frozenset[str] = frozenset()
    """Files that every sandbox starts with, though no baseline holds them."""

    def inventory(self, handles: Mapping[str, int], beneath: str = "") -> Inventory:
        return Inventory(self, handles["stage"], beneath)


class Lower(Protocol):
    """The files that a sandbox started from."""

    def item(self, path: str) -> Item | None: ...

    def names(self, path: str) -> list[str]: ...

    def digest(self, path: str, item: Item) -> str: ...


class Inventory:
    """A sandbox's `layer`, and the changes that it stands for."""

    def __init__(self, context: LayerContext, stage: int, beneath: str = "") -> None:
        self._context = context
        self.stage = Stage(stage, context.areas, context.id_offset)
        self.skipped, self.unread = self.stage.skipped, self.stage.unread
        self.baseline: Lower = self.underlay(*context.lowers.keys() - {"snapshot"})
        self._start = self.underlay(*context.lowers)
        snapshot = context.lowers.get("snapshot")
        self._inherited = (
            layer.read_listing(Path(snapshot).with_name(layer.LISTING)) if snapshot else {}
        )
        copies = Copies(context.areas, context.scaffold, self._start)
        self._scaffold = copies.scaffold
        self._written = copies.written(self.stage.read(context.max_bytes + copies.size, beneath))
        self._beneath = f"{beneath}/"
        self.layer = self._pruned(self._merge())

    def underlay(self, *names: str) -> Underlay:
        lowers = {name: folder for name, folder in self._context.lowers.items() if name in names}
        return Underlay(self._context.areas, lowers, self._context.id_offset)

    def open(self, path: str) -> AbstractContextManager[int]:
        """A file of the layer."""
        is_own = path in self._written and self._written[path].content == self.layer[path].content
        return (self.stage if is_own else self._start).open(path)

    def changes(self) -> list[dict[str, Any]]:
        """Folders stand for themselves only if they are empty, or their mode or owner changed."""
        parents = set(map(parent_of, self.layer))
        found: list[dict[str, Any]] = []
        for path, item in self.layer.items():
            if not item.change:
                continue
            before = self.baseline.item(path)
            if before and before.kind == FOLDER != item.kind:
                below = list(self._removed_beneath(path))
                found += below
                if below and item.kind == GONE:
                    continue
            if item.kind == GONE:
                gone = before or self._scaffold.get(path) or Item(FILE)
                found.append(_describe(path, REMOVED, gone))
            elif not (item.kind == FOLDER and item.change == ADDED and path in parents):
                found.append(_describe(path, item.change, item))
        return sorted(found, key=lambda change: change["path"])

    def _removed_beneath(self, folder: str) -> Iterator[dict[str, Any]]:
        for name in self.baseline.names(folder):
            path = f"{folder}/{name}"
            item = self.baseline.item(path) or Item(FILE)
            below = list(self._removed_beneath(path)) if item.kind == FOLDER else []
            yield from below or [_describe(path, REMOVED, item)]

    def _merge(self) -> Layer:
        replaced = self._replaced()
        merged: Layer = {}
        lost: set[str] = set()
        for path, item in self._inherited.items():
            parent = parent_of(path)
            if path not in self.stage.areas and (parent in replaced or parent in lost):
                lost.add(path)
            elif self._meets(path):
                merged[path] = item
        for path, item in {**self._vanished(replaced), **self._written}.items():
            if changed := self._judge(path, item):
                merged[path] = changed
            else:
                merged.pop(path, None)
        return merged

    def _replaced(self) -> set[str]:
        """Paths beneath which nothing of the lower layers shows any more."""
        replaced: set[str] = set()
        for path, item in self._written.items():
            inherited = self._inherited.get(path)
            if path not in self.stage.areas and (
                item.kind != FOLDER
                or path in self.stage.opaque
                or parent_of(path) in replaced
                or (inherited and inherited.kind != FOLDER)
            ):
                replaced.add(path)
        return replaced

    def _vanished(self, replaced: set[str]) -> Layer:
        """What is gone, though the stage has no whiteout for it."""
        folders = {"", *(path for path, item in self._written.items() if item.kind == FOLDER)}
        paths = [
            f"{path}/{name}" for path in replaced & folders for name in self.baseline.names(path)
        ]
        own = (path for path in self._scaffold if path.startswith(self._beneath))
        paths += (path for path in own if parent_of(path) in folders)
        return {path: Item(GONE) for path in paths if self._meets(path)}

    def _meets(self, path: str) -> bool:
        """Whether it lies in the folder that was asked for, or on the way there."""
        return f"{path}/".startswith(self._beneath) or self._beneath.startswith(f"{path}/")

    def _judge(self, path: str, item: Item) -> Item | None:
        """The item with its change named, or None if the layer has no need of it."""
        inherited, scaffold = self._inherited.get(path), self._scaffold.get(path)
        if inherited and inherited.essence == item.essence:
            return item._replace(change=inherited.change)
        if scaffold and scaffold.essence == item.essence:
            if item.kind == FOLDER:
                return item
            # A planted file that an ancestor edited stays as it was then.
            return inherited if inherited and inherited.kind == item.kind else None
        before = self.baseline.item(path)
        existed = before or scaffold or path in self._context.generated
        if item.kind == GONE:
            return item._replace(change=REMOVED) if existed else None
        if before and before.kind == item.kind == FILE and before.size == item.size:
            before = before._replace(content=self.baseline.digest(path, before))
        # The baseline's copy lacks the set-id bits that were cleared here.
        if before and before.essence == item.essence and not (scaffold and is_set_id(scaffold)):
            return item
        return item._replace(change=CHANGED if existed else ADDED)

    def _pruned(self, merged: Layer) -> Layer:
        """Without the folders that neither changed nor hold anything that did."""
        needed = (path for path, item in merged.items() if item.change or item.kind != FOLDER)
        # The way to a mount's own folder may lie wholly in the lower layers.
        return {
            path: merged.get(path) or self.baseline.item(path) or Item(FOLDER, 0o755)
            for path in sorted(layer.with_parents(needed))
        }


def _describe(path: str, kind: str, item: Item) -> dict[str, Any]:
    if kind == REMOVED:
        item = Item(item.kind)
    # A link's destination is the sandbox's own text, and could spell a credential.
    is_link = item.kind == LINK
    digest = hashlib.sha256(os.fsencode(item.content)).hexdigest() if is_link else item.content
    return {
        "path": path,
        "kind": kind,
        "type": item.kind,
        "mode": item.mode,
        "size": item.size,
        "sha256": digest or None,
    }
