"""The jobs that a file helper runs on a sandbox's files, and on cached layers.

A sandbox's stage is the handle `stage`. The exports copy files out of a workspace into the memory
file that is the handle `bundle`, so that nothing reaches a disk before the caller has scanned it.
Each file there is named by its offset and size.
"""

import errno
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from tightbox.netpolicy.artifacts import ArtifactPatterns
from tightbox.sandboxes.cache import FILES, remove_tree, write_manifest
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers import layer, overlay
from tightbox.sandboxes.layers.diff import Inventory, LayerContext
from tightbox.sandboxes.layers.gitignore import IgnoreRules
from tightbox.sandboxes.layers.helper import FileJob, id_offset
from tightbox.sandboxes.layers.layer import FILE, FOLDER, LINK, LISTING, Item, chunks_of
from tightbox.sandboxes.layers.overlay import MAX_DEPTH, MAX_PATH, Underlay, is_out_of_reach
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import WORKSPACE
from tightbox.system.syscalls import open_beneath

OBJECTS = "objects"

TOO_LARGE = "over-limit"
_MAX_ARTIFACTS = 10_000


class ChangeList(TypedDict):
    changes: list[dict[str, Any]]
    skipped: int


class SnapshotMade(TypedDict):
    id: str
    size: int
    changes: list[dict[str, Any]]


class CheckIdMapping(FileJob[None]):
    """Does nothing, which shows that the identity's ids can be mapped."""

    def run(self, handles: Mapping[str, int]) -> None:
        pass


@dataclass(frozen=True)
class ListChanges(FileJob[ChangeList]):
    layers: LayerContext

    def run(self, handles: Mapping[str, int]) -> ChangeList:
        inventory = self.layers.inventory(handles)
        return {"changes": inventory.changes(), "skipped": len(inventory.skipped)}


@dataclass(frozen=True)
class KeepAsLayer(FileJob[None]):
    """Writes the sandbox's changes into a cache entry."""

    layers: LayerContext
    entry: Path

    def run(self, handles: Mapping[str, int]) -> None:
        inventory = _whole_inventory(self.layers, handles)
        _write(self.identity, self.entry, inventory.layer, inventory.open)


@dataclass(frozen=True)
class KeepAsSnapshot(FileJob[SnapshotMade]):
    """Fills `draft`, unless the store beside it already has a snapshot with this content."""

    layers: LayerContext
    baseline_digest: str
    draft: Path

    def run(self, handles: Mapping[str, int]) -> SnapshotMade:
        inventory = _whole_inventory(self.layers, handles)
        items = inventory.layer
        content = [(path, item.essence) for path, item in items.items() if item.change]
        name = hashlib.sha256(ascii((self.baseline_digest, content)).encode()).hexdigest()[:32]
        files = {item.content: (path, item) for path, item in items.items() if item.kind == FILE}
        if not self.draft.with_name(name).is_dir():
            layer.write_listing(self.draft / LISTING, items)
            (self.draft / OBJECTS).mkdir()
            for path, item in files.values():
                self._store(inventory, path, item)
        size = sum(item.size for _, item in files.values())
        return {"id": name, "size": size, "changes": inventory.changes()}

    def _store(self, inventory: Inventory, path: str, item: Item) -> None:
        """Snapshots share a file through hard links, whose count says when the last has gone."""
        shared = self.draft.with_name(OBJECTS) / item.content
        own = self.draft / OBJECTS / item.content
        try:
            os.link(shared, own)
        except OSError:
            with inventory.open(path) as file:
                digest = layer.write_file(None, str(own), chunks_of(file, item.size))
            if digest != item.content:
                raise OSError(errno.EBUSY, "a file changed while it was read", path) from None
            with suppress(OSError):
                os.link(own, shared)


@dataclass(frozen=True)
class UnpackSnapshot(FileJob[None]):
    """Writes a snapshot's layer into a cache entry."""

    snapshot: Path
    entry: Path

    def run(self, handles: Mapping[str, int]) -> None:
        items = layer.read_listing(self.snapshot / LISTING)

        @contextmanager
        def open_object(path: str) -> Iterator[int]:
            with open(self.snapshot / OBJECTS / items[path].content, "rb") as file:
                yield file.fileno()

        _write(self.identity, self.entry, items, open_object)
        layer.write_listing(self.entry / LISTING, items)


@dataclass(frozen=True)
class WriteManifest(FileJob[None]):
    """For an entry whose files only the file helper can read."""

    entry: Path
    folder: str

    def run(self, handles: Mapping[str, int]) -> None:
        identity = self.identity
        has_subordinates = not (
            identity.privileged or identity.is_sole_user or identity.caller_owns_files
        )
        write_manifest(self.entry, self.folder, has_subordinates=has_subordinates)


@dataclass(frozen=True)
class RemoveTrees(FileJob[None]):
    folders: list[Path]

    def run(self, handles: Mapping[str, int]) -> None:
        for folder in self.folders:
            # Another process may be at the same work. What is left is tried again later.
            with suppress(OSError):
                remove_tree(folder)


def _write(identity: Identity, entry: Path, items: layer.Layer, open_file: layer.Opener) -> None:
    if identity.caller_owns_files:
        layer.write_layer(entry / FILES, layer.open_to_owner(items), None, open_file)
    else:
        layer.write_layer(entry / FILES, items, id_offset(identity), open_file)


def _whole_inventory(layers: LayerContext, handles: Mapping[str, int]) -> Inventory:
    inventory = layers.inventory(handles)
    if skipped := inventory.skipped:
        raise SandboxError(
            f"{skipped[0][:80]}... is over {MAX_DEPTH} folders deep or {MAX_PATH} bytes long"
        )
    if unread := inventory.unread:
        raise SandboxError(
            f"{unread[0]} was not read: it has gone, or the files' apparent size is over "
            f"{size_text(layers.max_bytes)}"
        )
    return inventory


class _Bundle:
    def __init__(self, fd: int, room: int) -> None:
        self._file = open(fd, "wb", buffering=0)  # noqa: SIM115  (ends with the helper)
        self.room = room

    def add(self, chunks: Iterator[bytes] | list[bytes]) -> tuple[int, int]:
        start = self._file.tell()
        self._file.writelines(chunks)
        self.room -= (size := self._file.tell() - start)
        return start, size


@dataclass(frozen=True)
class ExportArtifacts(FileJob[list[dict[str, Any]]]):
    """Each workspace file that the task's `artifacts` name, or why it is left out."""

    patterns: tuple[str, ...]
    max_bytes: int

    def run(self, handles: Mapping[str, int]) -> list[dict[str, Any]]:
        workspace = open_beneath(handles["root"], WORKSPACE[1:], os.O_PATH | os.O_DIRECTORY)
        bundle = _Bundle(handles["bundle"], self.max_bytes)
        listed = _listed(workspace, ArtifactPatterns(self.patterns))
        # Smallest first, so that one huge file does not keep the others in.
        by_size = sorted(listed, key=lambda found: (found[1].size, found[0]))
        exported: list[dict[str, Any]] = []
        for number, (path, item) in enumerate(by_size):
            if is_out_of_reach(path):
                exported.append({"path": path, "reason": "path-too-long"})
            elif item.kind != FILE:
                exported.append({"path": path, "reason": "not-a-file"})
            elif item.size > bundle.room or number >= _MAX_ARTIFACTS:
                exported.append({"path": path, "reason": TOO_LARGE})
            else:
                with overlay.open_file(workspace, path) as file:
                    exported.append({"path": path, "at": bundle.add(chunks_of(file, item.size))})
        return sorted(exported, key=lambda each: each["path"])


def _listed(workspace: int, patterns: ArtifactPatterns) -> Iterator[tuple[str, Item]]:
    waiting = [""]
    while waiting:
        parent = waiting.pop()
        folder = open_beneath(workspace, parent, os.O_RDONLY | os.O_DIRECTORY)
        for name in os.listdir(folder):
            path, item = parent + name, layer.item_of(folder, name, 0)
            if item.kind != FOLDER:
                if patterns.matches(path):
                    yield path, item
            elif patterns.may_hold(path):
                if is_out_of_reach(path):
                    yield path, item
                else:
                    waiting.append(f"{path}/")
        os.close(folder)


@dataclass(frozen=True)
class ExportEdits(FileJob[list[dict[str, Any]]]):
    """Each workspace file that the agent changed: as the fixture has it, and as it is now."""

    layers: LayerContext
    max_bytes: int

    def run(self, handles: Mapping[str, int]) -> list[dict[str, Any]]:
        inventory = self.layers.inventory(handles, WORKSPACE)
        fixture = inventory.underlay("system", "fixture")
        bundle = _Bundle(handles["bundle"], self.max_bytes)
        paths = {change["path"] for change in inventory.changes()} - {WORKSPACE}
        asked = [path.removeprefix(f"{WORKSPACE}/") for path in paths]
        rules = IgnoreRules(handles["workspace"], fixture, asked)
        exported: list[dict[str, Any]] = []
        for path in sorted(paths | set(inventory.skipped)):
            relative = path.removeprefix(f"{WORKSPACE}/")
            before, after = map(_if_git_holds, (fixture.item(path), inventory.layer.get(path)))
            if rules.leave_out(relative, is_in_fixture=before is not None):
                continue
            if is_out_of_reach(path):
                exported.append({"path": relative, "reason": "path-too-long"})
            elif sum(item.size for item in (before, after) if item) > bundle.room:
                exported.append({"path": relative, "reason": TOO_LARGE})
            elif before or after:
                with overlay.unless_vanished():
                    old = before and _version(bundle, fixture, path, before)
                    new = after and _version(bundle, inventory, path, after)
                    exported.append({"path": relative, "before": old, "after": new})
        return exported


def _if_git_holds(item: Item | None) -> Item | None:
    return item if item and item.kind in (FILE, LINK) else None


def _version(bundle: _Bundle, source: Underlay | Inventory, path: str, item: Item) -> object:
    if item.kind == LINK:
        return {"mode": 0o120000, "at": bundle.add([os.fsencode(item.content)])}
    with source.open(path) as file:
        mode = 0o100755 if item.mode & 0o100 else 0o100644
        return {"mode": mode, "at": bundle.add(chunks_of(file, item.size))}
