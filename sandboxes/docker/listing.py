"""Lists an image's or a container's files, from the cache or from the engine's tar streams.

In a stream, the names, sizes and links are the workload's own, and so are hostile.
"""

import functools
import io
import posixpath
import stat
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.sandboxes.cache import (
    FILES,
    read_manifest,
)
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import (
    FILE,
    FOLDER,
    GONE,
    LINK,
    LISTING,
    PIPE,
    Item,
    Layer,
    parent_of,
    read_listing,
)
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import WORKSPACE

# What the engine spends on an entry of an archive, as if it were so many bytes.
_WEIGHT_OF_AN_ENTRY = 16 * 1024
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_CHUNK = 1024 * 1024


class Listed:
    """Several layers' listings, merged."""

    def __init__(self, layers: list[Layer]) -> None:
        """Lowest first."""
        merged: Layer = {}
        for layer in layers:
            merged |= layer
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
    system: Path, fixture: Path | None, setup: Path | None, identity: Identity, image: str
) -> Listed:
    """From entries of the cache. `image` tells apart two runs of the same `setup`."""
    layers = [_image_listing(system), own_additions(system, identity)]
    if fixture:
        layers.append(
            {
                WORKSPACE + name.removeprefix(FILES): Item(
                    _KINDS[stat.S_IFMT(each.mode)],
                    stat.S_IMODE(each.mode),
                    identity.id,
                    identity.id,
                    each.size,
                    each.content,
                )
                for name, each in read_manifest(fixture).items()
                if name != FILES
            }
        )
    return Listed([*layers, *([read_listing(setup / LISTING)] if setup else [])])


def own_additions(system: Path, identity: Identity) -> Layer:
    """The folders that every image is given."""
    own = _image_listing(system)
    added = {WORKSPACE: Item(FOLDER, 0o755, identity.id, identity.id)}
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
            int(info.mtime) * 10**9,
        )

    def chunks(self) -> Iterator[bytes]:
        file = self._archive.extractfile(self._info)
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
