"""Lists an image's files, and fetches a container's changes for the file helper to work on.

They go into a scratch folder, as a listing and files by digest. The engine says which paths differ,
by their sizes and times. A workload can forge those, so the workspace is always read whole. So is
any folder for which one request is cheaper than many.

In the engine's tar streams, the names, sizes and links are the workload's own, and so are hostile.
"""

import functools
import io
import posixpath
import stat
import tarfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from docker.errors import NotFound

from tightbox.netpolicy.artifacts import ArtifactPatterns
from tightbox.sandboxes.cache import FILES
from tightbox.sandboxes.docker.client import DockerClient, failing_as
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.diff import Inventory, LayerContext
from tightbox.sandboxes.layers.helper import OBJECTS, FileJob
from tightbox.sandboxes.layers.layer import (
    FILE,
    FOLDER,
    GONE,
    LINK,
    LISTING,
    PIPE,
    Item,
    Layer,
    open_to_owner,
    parent_of,
    read_listing,
    with_parents,
    write_file,
    write_layer,
    write_listing,
)
from tightbox.sandboxes.layers.overlay import is_out_of_reach
from tightbox.sandboxes.manifest import read_manifest
from tightbox.sandboxes.spec import MIB, size_text
from tightbox.sandboxes.userns import Identity
from tightbox.system.paths import is_within

# What the engine spends on an entry of an archive, as if it were so many bytes.
_WEIGHT_OF_AN_ENTRY = 16 * 1024
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_CHUNK = 1024 * 1024
_SECOND = 10**9

_DELETED = 2
_WEIGHT_OF_A_REQUEST = 4 * MIB
# What the engine's list has in place of bytes that are not UTF-8.
_UNSPELT = "\ufffd"

FETCHED = "fetched"
"""The handle of the folder that `fetch` filled."""


class Listed:
    """Several layers' listings, merged."""

    def __init__(self, layers: list[Layer]) -> None:
        """Lowest first."""
        merged = {path: item for layer in layers for path, item in layer.items()}
        self._items: Layer = {"": Item(FOLDER)}
        self._names: defaultdict[str, list[str]] = defaultdict(list)
        for path, item in sorted(merged.items()):
            parent, _, name = path.rpartition("/")
            if item.kind != GONE and self._items.get(parent, Item(GONE)).kind == FOLDER:
                self._items[path] = item
                self._names[parent].append(name)

    def item(self, path: str) -> Item | None:
        return self._items.get(path)

    def names(self, path: str) -> list[str]:
        return self._names.get(path, [])

    def digest(self, path: str, item: Item) -> str:
        return item.content

    @functools.cached_property
    def weights(self) -> Mapping[str, int]:
        """For each path, the cost of an archive of all beneath it."""
        weights: Counter[str] = Counter()
        for path, item in reversed(self._items.items()):
            weights[path] += item.size + _WEIGHT_OF_AN_ENTRY
            if path:
                weights[parent_of(path)] += weights[path]
        return weights


@functools.lru_cache(maxsize=2)
def listed(
    system: Path,
    fixture: Path | None,
    setup: Path | None,
    identity: Identity,
    workspace: str,
    image: str,
) -> Listed:
    """From entries of the cache. `image` tells apart two runs of the same `setup`."""
    layers = [
        _image_listing(system),
        own_additions(system, identity, workspace, has_fixture=bool(fixture)),
    ]
    if fixture:
        files: Layer = {}
        for name, each in read_manifest(fixture).items():
            if name != FILES:
                kind, mode = _KINDS[stat.S_IFMT(each.mode)], stat.S_IMODE(each.mode)
                item = Item(kind, mode, *identity.owner, each.size, each.content)
                files[workspace + name.removeprefix(FILES)] = item
        layers.append(files)
    return Listed([*layers, *([read_listing(setup / LISTING)] if setup else [])])


def own_additions(system: Path, identity: Identity, workspace: str, *, has_fixture: bool) -> Layer:
    """The folders that an image is given. One that it has stays as it is, but under a fixture."""
    own, users = _image_listing(system), Item(FOLDER, 0o755, *identity.owner)
    added = {
        path: users if path in (workspace, identity.home) else Item(FOLDER, 0o755)
        for path in sorted(with_parents([workspace]) - own.keys())
    }
    if has_fixture and workspace in own:
        added[workspace] = users._replace(mode=own[workspace].mode)
    if own.get("/tmp", Item(FOLDER)).kind == FOLDER:
        # gVisor would cover an empty /tmp with a file system that the engine cannot see.
        added |= dict.fromkeys(("/tmp", "/tmp/.X11-unix"), Item(FOLDER, 0o1777))
    return added


@functools.lru_cache(maxsize=2)
def _image_listing(system: Path) -> Layer:
    return read_listing(system / LISTING)


class Member:
    """One entry of a tar stream. Read its content before the next entry."""

    def __init__(self, archive: tarfile.TarFile, info: tarfile.TarInfo, folder: str) -> None:
        self._archive, self._info = archive, info
        self.path = _path_of(folder, info.name)
        self.original = _path_of(folder, info.linkname) if info.islnk() else None
        """If set, this is another name of that earlier file."""
        kind = {
            tarfile.REGTYPE: FILE,
            tarfile.DIRTYPE: FOLDER,
            tarfile.SYMTYPE: LINK,
            tarfile.FIFOTYPE: PIPE,
        }.get(info.type, GONE)
        self.item = Item(
            kind,
            info.mode & 0o7777,
            info.uid,
            info.gid,
            info.size if kind == FILE else 0,
            info.linkname if kind == LINK else "",
            int(info.mtime) * _SECOND,
        )

    def chunks(self) -> Iterator[bytes]:
        file = self._archive.extractfile(self._info) if self.item.kind == FILE else None
        return iter(partial(file.read, _CHUNK), b"") if file else iter(())


@contextmanager
def archive_of(api: Any, container: str, path: str) -> Iterator[Iterator[Member]]:
    """`path` and all beneath it, or with "" the whole image. Leaving early stops the engine too."""
    # The client's own methods cannot close a stream that is not read to its end.
    url = api._url("/containers/{0}/archive" if path else "/containers/{0}/export", container)
    headers = {"Accept-Encoding": "identity"}
    with api._get(url, params={"path": path}, stream=True, headers=headers) as response:
        api._raise_for_status(response)
        response.raw.auto_close = False
        try:
            with tarfile.open(fileobj=io.BufferedReader(response.raw), mode="r|") as archive:
                yield (Member(archive, info, posixpath.dirname(path)) for info in archive)
        except (tarfile.TarError, OverflowError) as error:
            raise SandboxError(f"the engine's archive of {path or '/'} is damaged") from error


def _path_of(folder: str, name: str) -> str:
    """`..` stops at `folder`."""
    return (folder.rstrip("/") + posixpath.normpath("/" + name.lstrip("/"))).rstrip("/")


@dataclass(frozen=True, slots=True, kw_only=True)
class ContainerLayerContext(LayerContext):
    identity: Identity
    workspace: str
    artifacts: tuple[str, ...]
    image: str
    mounts: tuple[str, ...]
    volumes: tuple[str, ...]
    """Those that the image declares."""
    max_files: int

    @property
    def baseline(self) -> Listed:
        fixture, setup = (
            Path(self.lowers[name]).parent if name in self.lowers else None
            for name in ("fixture", "setup")
        )
        system = Path(self.lowers["system"])
        return listed(system, fixture, setup, self.identity, self.workspace, self.image)

    def inventory(self, handles: Mapping[str, int], beneath: str = "") -> Inventory:
        return FetchedInventory(self, folder_of(handles[FETCHED]), beneath)


class Fetch:
    """Copies a container's changes into a folder, within the context's limits. `run` blocks."""

    def __init__(
        self,
        engine: DockerClient,
        container: str,
        context: ContainerLayerContext,
        folder: Path,
    ) -> None:
        self._api, self._container, self._context = engine.api, container, context
        self._artifacts, self._folder = ArtifactPatterns(context.artifacts), folder
        volumes = (each for each in context.volumes if not is_within(each, *context.mounts))
        self._always_whole = context.workspace, *volumes
        self._found: Layer = {}
        self._changed: defaultdict[str, set[str]] = defaultdict(set)
        self._deleted: set[str] = set()
        self._bytes_left, self._files_left = context.max_bytes, context.max_files

    def run(self, exact_times: Mapping[str, int]) -> None:
        self._baseline = self._context.baseline
        (self._folder / OBJECTS).mkdir()
        with failing_as("the engine could not read them"):
            self._visit_all()
        for path, time in exact_times.items():
            # A file may have been written again since its time was listed.
            if (item := self._found.get(path)) and item.time == time - time % _SECOND:
                self._found[path] = item._replace(time=time)
        write_listing(self._folder / LISTING, dict(sorted(self._found.items())))

    def _visit_all(self) -> None:
        changes = self._api.diff(self._container) or ()
        self._deleted = {each["Path"] for each in changes if each["Kind"] == _DELETED}
        for path in (*(each["Path"] for each in changes), *self._always_whole):
            while path not in ("", "/") and path not in self._changed[parent_of(path)]:
                self._changed[parent_of(path)].add(path)
                path = parent_of(path)
        waiting = list(self._changed[""])
        while waiting:
            waiting += self._visit(waiting.pop())

    def _visit(self, path: str) -> Collection[str]:
        """Returns the paths in it that are still to be visited."""
        if _UNSPELT in path:
            raise SandboxError(f"the engine cannot name {path!r}, which is not UTF-8")
        if path not in self._always_whole and is_within(path, *self._context.mounts):
            return self._changed[path] if is_within(self._context.workspace, path) else ()
        is_whole = path in self._always_whole or self._is_best_read_whole(path)
        self._found[path] = Item(GONE)
        if path not in self._deleted:
            # A running workload may have removed it since.
            with suppress(NotFound), archive_of(self._api, self._container, path) as members:
                for member in members:
                    self._take(member)
                    if not is_whole:
                        break
        if self._found[path].kind != FOLDER:
            return ()
        if is_whole:
            self._note_removals(path)
        return () if is_whole else self._changed[path]

    def _is_best_read_whole(self, path: str) -> bool:
        children = self._changed[path]
        if any(_UNSPELT in child for child in children):
            return True
        if any(is_within(mount, path) for mount in self._context.mounts if mount != path):
            return False
        return self._baseline.weights.get(path, 0) <= len(children) * _WEIGHT_OF_A_REQUEST

    def _take(self, member: Member) -> None:
        path, item, context = member.path, member.item, self._context
        if is_within(path, *context.mounts) and item.kind != FOLDER and not self._is_artifact(path):
            return
        before = self._baseline.item(path)
        self._files_left -= before is None
        self._bytes_left -= max(item.size - (before.size if before else 0), 0)
        if self._bytes_left < 0 or self._files_left < 0:
            raise SandboxError(
                f"they are over {size_text(context.max_bytes)} or {context.max_files:,} files, "
                f"counting {path[:80]}"
            )
        if member.original:
            item = self._found.get(member.original, Item(GONE))._replace(is_shared=True)
            if item.kind == FILE:
                self._found[member.original] = item
        elif item.kind == FILE:
            new = self._folder / OBJECTS / "new"
            item = item._replace(content=write_file(None, str(new), member.chunks()))
            new.replace(new.with_name(item.content))
        self._found[path] = item

    def _is_artifact(self, path: str) -> bool:
        top = self._context.workspace
        return is_within(path, top) and self._artifacts.matches(path[len(top) + 1 :])

    def _note_removals(self, top: str) -> None:
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            for name in self._baseline.names(folder):
                if self._found.setdefault(path := f"{folder}/{name}", Item(GONE)).kind == FOLDER:
                    waiting.append(path)


class FetchedInventory(Inventory):
    """A container's changes already include its snapshot's, so there is nothing to merge.

    Its `underlay` is of the workspace alone: the rest of an image is in the engine.
    """

    def __init__(self, context: ContainerLayerContext, fetched: Path, beneath: str = "") -> None:
        self._context, self._fetched = context, fetched
        self.baseline, self._scaffold = context.baseline, context.scaffold
        snapshot = context.lowers.get("snapshot")
        self._inherited = read_listing(Path(snapshot).with_name(LISTING)) if snapshot else {}
        self._written = {
            path: item
            for path, item in read_listing(fetched / LISTING).items()
            if is_within(path, beneath) and not is_within(path, *context.mounts)
        }
        is_mounted = is_within(beneath, *context.mounts)
        if beneath and not is_mounted and self._written.get(beneath, Item(GONE)).kind != FOLDER:
            # To a patch or a grader, a workspace that was removed or replaced is an empty one.
            gone = {f"{beneath}/{name}": Item(GONE) for name in self.baseline.names(beneath)}
            self._written = gone
        self.skipped, self.unread = list(filter(is_out_of_reach, self._written)), []
        for path in self._scaffold:
            is_in_sight = self._written.get(parent_of(path), Item(GONE)).kind == FOLDER
            if is_in_sight and self.baseline.item(path) is None:
                self._written.setdefault(path, Item(GONE))
        judged = {
            path: found
            for path, item in self._written.items()
            if not is_out_of_reach(path) and (found := self._judge(path, item))
        }
        linked = {e._replace(change="") for e in judged.values() if e.change and e.is_shared}
        # A file that was read with its folder, and has not changed, is no part of the layer, unless
        # it has gained a name. Only one that was touched has an exact time.
        self.layer = self._pruned(
            {
                path: item
                for path, item in judged.items()
                if item.change or item.kind == FOLDER or item.time % _SECOND or item in linked
            }
        )

    def open(self, path: str) -> AbstractContextManager[int]:
        content = self.layer[path].content
        if path in self._written and self._written[path].content == content:
            return _opened(self._fetched / OBJECTS / content)
        return _opened(Path(self._context.lowers["snapshot"] + path))


@dataclass(frozen=True)
class UnpackWorkspace(FileJob[None]):
    """Lays the fetched workspace out beneath `root`, for the jobs that walk one."""

    workspace: str
    fetched: Path
    root: Path

    def run(self, handles: Mapping[str, int]) -> None:
        layer: Layer = {
            path: item._replace(is_shared=False)
            for path, item in read_listing(self.fetched / LISTING).items()
            if is_within(path, self.workspace) and item.kind != GONE and not is_out_of_reach(path)
        }
        write_layer(
            self.root,
            # Even if the workload has put a link in its place.
            open_to_owner(layer | {self.workspace: Item(FOLDER)}),
            None,
            lambda path: _opened(self.fetched / OBJECTS / layer[path].content),
        )


def folder_of(fd: int) -> Path:
    return Path(f"/proc/self/fd/{fd}")


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    with path.open("rb") as file:
        yield file.fileno()
