"""The files that a step can copy: those of the build's folder, or those of an image.

Both are read as if they were the root of a file system, so no link and no `..` leads out.
"""

import os
import stat
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from tightbox.sandboxes.account import Account, find_account
from tightbox.sandboxes.dockerfile.patterns import Patterns
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.images.files import contents_of, tree_of
from tightbox.sandboxes.images.image import PackedLayer
from tightbox.sandboxes.images.tree import Node, Tree
from tightbox.sandboxes.layers.layer import FILE, FOLDER, LINK, Item, chunks_of
from tightbox.sandboxes.layers.overlay import open_file
from tightbox.system.syscalls import closing_fd

_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_MAX_LINKS = 40


class Source(Protocol):
    """Its paths are absolute and pass no link. The root is the empty text."""

    def item(self, path: str) -> Item | None: ...

    def names(self, folder: str) -> list[str]: ...

    def inode(self, path: str) -> Hashable:
        """The same for all names of one file."""

    def contents(self, paths: Collection[str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Of these distinct files, in the order that is quickest."""


def real_path(item_at: Callable[[str], Item | None], path: str) -> str:
    waiting, real, links = path.split("/")[::-1], "", 0
    while waiting:
        if (name := waiting.pop()) == "..":
            real = real.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif (item := item_at(f"{real}/{name}")) and item.kind == LINK:
            if (links := links + 1) > _MAX_LINKS:
                raise Refused(f"{path} passes too many links.")
            real = "" if item.content.startswith("/") else real
            waiting += item.content.split("/")[::-1]
        else:
            real = f"{real}/{name}"
    return real


class Context:
    """A build's folder, without what is ignored or hidden. Root owns all of it."""

    def __init__(self, folder: Path, ignored: Patterns, hidden: Collection[Path] = ()) -> None:
        self.folder, self._ignored = folder.resolve(), ignored
        self._top = str(self.folder).rstrip("/")
        self._hidden = tuple(f"{os.path.realpath(each)}/" for each in hidden)
        self._seen: dict[str, os.stat_result | None] = {}

    def item(self, path: str) -> Item | None:
        if not (status := self._status(path)):
            return None
        kind = _KINDS[stat.S_IFMT(status.st_mode)]
        link = os.readlink(self._top + path) if kind == LINK else ""
        size = status.st_size if kind == FILE else 0
        return Item(kind, stat.S_IMODE(status.st_mode), 0, 0, size, link, status.st_mtime_ns)

    def names(self, folder: str) -> list[str]:
        names = sorted(os.listdir(f"{self._top}{folder}/"))
        return [name for name in names if self._status(f"{folder}/{name}")]

    def inode(self, path: str) -> Hashable:
        """It also changes with any edit."""
        status = self._status(path)
        return status and (status.st_dev, status.st_ino, status.st_ctime_ns)

    def contents(self, paths: Collection[str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        with closing_fd(os.open(self.folder, os.O_PATH)) as top:
            for path in paths:
                with open_file(top, path[1:]) as file:
                    yield path, self._read(path, file)

    def why_missing(self, path: str) -> str:
        if self._is_hidden(path):
            return "is one of the files that no sandbox may see"
        if self._ignored.excludes(path) and os.path.lexists(self._top + path):
            return "is left out by .dockerignore"
        return f"is not in the context, {self.folder}"

    def _read(self, path: str, file: int) -> Iterator[bytes]:
        yield from chunks_of(file, os.fstat(file).st_size)
        now = os.fstat(file)
        if (now.st_dev, now.st_ino, now.st_ctime_ns) != self.inode(path):
            raise Refused(f"{path[1:]} changed while it was copied. Build again.")

    def _is_hidden(self, path: str) -> bool:
        return f"{self._top}{path}/".startswith(self._hidden)

    def _status(self, path: str) -> os.stat_result | None:
        if path not in self._seen:
            self._seen[path] = None if self._is_hidden(path) else self._look(path)
        return self._seen[path]

    def _look(self, path: str) -> os.stat_result | None:
        try:
            status = os.lstat(self._top + path or "/")
        except (FileNotFoundError, NotADirectoryError):
            return None
        if path and self._ignored.excludes(path):
            is_open = stat.S_ISDIR(status.st_mode) and self._ignored.may_keep_beneath(path)
            return status if is_open and self.names(path) else None
        # Sockets, devices and pipes lead to the host.
        return status if stat.S_IFMT(status.st_mode) in _KINDS else None


class ImageFiles:
    """The files of some layers, with their owners."""

    def __init__(self, layers: Sequence[PackedLayer]) -> None:
        self.layers = tuple(layers)

    @cached_property
    def tree(self) -> Tree:
        return tree_of(self.layers) if self.layers else Tree()

    def node(self, path: str) -> Node | None:
        return self.tree.resolve(path, follows=False)[1]

    def item(self, path: str) -> Item | None:
        return node.item if (node := self.node(path)) else None

    def names(self, folder: str) -> list[str]:
        return sorted(node.children) if (node := self.node(folder)) else []

    def inode(self, path: str) -> Hashable:
        return node.origin if (node := self.node(path)) else None

    def contents(self, paths: Collection[str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        wanted = {node.origin: e for e in paths if (node := self.node(e)) and node.origin}
        for origin, member in contents_of(self.layers, wanted):
            yield wanted[origin], member.content

    def account(self, user: str) -> Account:
        """`user` is as in USER, and is looked up in the image's own tables."""
        nodes = (self.tree.resolve(f"/etc/{name}")[1] for name in ("passwd", "group"))
        passwd, group = ((node and node.text) or "" for node in nodes)
        try:
            return find_account(user, passwd, group)
        except FileNotFoundError as error:
            raise Refused(f"The image has {error.strerror}.") from None
