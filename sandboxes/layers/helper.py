"""The file helper: a short-lived child of the fork server that runs one job on a sandbox's files.

An ordinary user can read and own those files only from a user namespace with the sandbox's ids.
The helper also keeps hostile trees away from the caller's process, and can be killed. A job finds
the sandbox's stage as the handle `stage`.
"""

import errno
import hashlib
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from tightbox.sandboxes.cache import FILES, remove_tree
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers import layer
from tightbox.sandboxes.layers.diff import Inventory, LayerContext
from tightbox.sandboxes.layers.layer import FILE, LISTING, Item, chunks_of
from tightbox.sandboxes.layers.overlay import MAX_DEPTH, MAX_PATH, copy_tree
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import write_manifest
from tightbox.sandboxes.messages import ChildChannel, ChildEvent, ChildRequest
from tightbox.sandboxes.spec import size_text
from tightbox.sandboxes.userns import Identity, enter_user_namespace
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, pack_json, unpack_json

OBJECTS = "objects"
OWNERS = "owners.jsonl"
"""In a system's entry, the files that are not root's."""
READABLE = "readable"
"""Beside `FILES`, the caller's own copy of a layer in which root is a subordinate id."""


@dataclass(frozen=True)
class FileJob[Result](ABC):
    """Work that is pickled and sent to a file helper. Its result must be what JSON can hold."""

    identity: Identity

    @abstractmethod
    def run(self, handles: Mapping[str, int]) -> Result:
        """Runs in the helper."""

    async def result_from(self, helper: ChildChannel) -> Result:
        """Wait for the helper that was given this job. Cancelling this kills it."""
        process = None
        try:
            _, (process,) = await helper.get()
            event, fds = await helper.get()
            if event["type"] == "failed":
                raise SandboxError(event["problem"])
            result: Result = unpack_json(fds[0])
            return result
        except ChannelClosed:
            raise SandboxError("the process that was reading them died") from None
        finally:
            helper.close()
            if process is not None:
                with suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(process, signal.SIGKILL)
                os.close(process)


def id_offset(identity: Identity) -> int:
    """What a helper sees of the sandbox's id 0. Root's helper stays in root's own namespace."""
    return identity.users[0].outside if identity.privileged else 0


def run_job(
    job: FileJob[object], channel: Channel[ChildEvent, ChildRequest], handles: Mapping[str, int]
) -> None:
    """Runs in a child of the fork server."""
    channel.send({"type": "working"}, [syscalls.pidfd_open(os.getpid())])
    try:
        if not (job.identity.privileged or job.identity.caller_owns_files):
            enter_user_namespace(job.identity)
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        result = job.run(handles)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        raise SandboxError(f"{error.strerror}{where}") from error
    channel.send({"type": "done"}, [pack_json(result)])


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
        inventory = whole_inventory(self.layers, handles)
        _write(self.identity, self.entry, inventory.layer, inventory.open)
        if self.identity.needs_owned_system:
            readable = layer.open_to_owner(inventory.layer)
            layer.write_layer(self.entry / READABLE, readable, None, inventory.open)


@dataclass(frozen=True)
class CopyWithOwners(FileJob[None]):
    """Copies a system whose files are all the caller's, and gives each to its owner inside."""

    system: Path
    entry: Path

    def run(self, handles: Mapping[str, int]) -> None:
        listed = self.system / OWNERS
        owners = layer.read_listing(listed) if listed.exists() else {}
        parts = [each.name for each in self.system.iterdir() if each.is_dir()]
        for part in parts:
            copy_tree(str(self.system / part), top := str(self.entry / part))
            os.lchown(top, 0, 0)
            for parent, folders, files in os.walk(top):
                for path in (f"{parent}/{name}" for name in folders + files):
                    item = owners.get(path.removeprefix(top), Item(FILE))
                    os.lchown(path, item.user, item.group)
        self.entry.chmod(0o755)
        write_manifest(self.entry, *(e for e in parts if e != "over"), has_subordinates=True)


@dataclass(frozen=True)
class KeepAsSnapshot(FileJob[SnapshotMade]):
    """Fills `draft`, unless the store beside it already has a snapshot with this content."""

    layers: LayerContext
    baseline_digest: str
    draft: Path

    def run(self, handles: Mapping[str, int]) -> SnapshotMade:
        inventory = whole_inventory(self.layers, handles)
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
        folders = [self.folder, *[READABLE] * (self.entry / READABLE).exists()]
        write_manifest(self.entry, *folders, has_subordinates=has_subordinates)


@dataclass(frozen=True)
class RemoveTrees(FileJob[None]):
    folders: list[Path]

    def run(self, handles: Mapping[str, int]) -> None:
        for folder in self.folders:
            # Another process may be at the same work. What is left is tried again later.
            with suppress(OSError):
                remove_tree(folder)


def _write(identity: Identity, entry: Path, items: layer.Layer, open_file: layer.Opener) -> None:
    write_special(entry, items)
    if identity.caller_owns_files:
        layer.write_layer(entry / FILES, layer.open_to_owner(items), None, open_file)
    else:
        layer.write_layer(entry / FILES, items, id_offset(identity), open_file)


def whole_inventory(layers: LayerContext, handles: Mapping[str, int]) -> Inventory:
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
