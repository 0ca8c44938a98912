"""Works out an image's files from its layers' lists of members, without touching a disk.

Links, whiteouts and `..` are all resolved here, within the image's own root. What is later written
is a plain list of real paths, so no member can lead the writer anywhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tightbox.sandboxes.images.image import ImageError
from tightbox.sandboxes.layers.layer import FOLDER, GONE, LINK, Item
from tightbox.sandboxes.layers.overlay import MAX_DEPTH, MAX_PATH, is_out_of_reach
from tightbox.sandboxes.spec import GIB

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"

_MAX_LINKS = 40
_MAX_STEPS = 1024
_MAX_NAME = 255
_MAX_IMPLIED = 200_000
# A tree is in the caller's memory, where a node takes about so many bytes beside its texts.
_NODE, _MAX_MEMORY = 500, 2 * GIB
_IMPLIED = Item(FOLDER, 0o755)


class Listed(NamedTuple):
    """A member of a layer, without its content."""

    path: str
    item: Item
    original: str | None
    stored: int
    """The bytes that it takes on disk, where long runs of zeros take none."""
    text: str | None
    """The content of a file that may be a table of accounts."""


class Origin(NamedTuple):
    """Which member of which layer gave a node. All names of one file have the same."""

    layer: int
    member: int


@dataclass(frozen=True, slots=True)
class Node:
    item: Item
    layer: int
    """The last that named it, or something beneath it."""
    origin: Origin | None = None
    stored: int = 0
    text: str | None = None
    children: dict[str, Node] = field(default_factory=dict)


@dataclass(slots=True)
class Cost:
    """The bytes of all layers together, with what later ones have replaced."""

    memory: int = 0
    stored: int = 0
    apparent: int = 0


@dataclass(frozen=True, slots=True)
class Tree:
    """The files of some layers. A tree never changes, and shares its nodes with those below it."""

    root: Node = field(default_factory=lambda: Node(_IMPLIED, -1))
    cost: Cost = field(default_factory=Cost)

    def with_layer(self, members: Iterable[Listed]) -> Tree:
        growing = _Growing(self)
        for number, member in enumerate(members):
            growing.add(number, member)
        return Tree(growing.root, growing.cost)

    def resolve(self, path: str, *, follows: bool = True) -> tuple[str, Node | None]:
        """The real path, and what is there. `follows` is about the last name alone."""
        names, node = _resolve(self.root, path, follows=follows)
        return "".join(f"/{name}" for name in names), node

    def walk(self, path: str = "") -> Iterator[tuple[str, Node]]:
        """All that lies beneath a folder, parents first, by paths that start as `path` does."""
        node = self.resolve(path)[1]
        return _changes(None, node, path) if node else iter(())

    def changes_from(self, lower: Tree) -> Iterator[tuple[str, Node]]:
        """What an overlay's layer must hold to make this tree of `lower`, parents first."""
        return _changes(lower.root, self.root, "")


class _Growing:
    """Copies each folder when the new layer first enters it."""

    def __init__(self, lower: Tree) -> None:
        self._layer = lower.root.layer + 1
        self.root, self.cost = self._own(lower.root), replace(lower.cost)
        self._implied = 0
        self._devices: set[str] = set()
        self._brought_up: set[Origin] = set()
        # By the id of their children, the folders with nothing of lower layers left beneath them.
        self._cleared: dict[int, Node] = {}

    def add(self, number: int, member: Listed) -> None:
        parent, _, name = member.path.rpartition("/")
        if not name:
            return
        names, found = _resolve(self.root, parent, follows=True)
        self._count("/".join(names), name, member.item.content, member.text or "")
        if name.startswith(WHITEOUT):
            if found and found.item.kind == FOLDER:
                if name == OPAQUE:
                    self._clear(self._enter(names))
                else:
                    self._hide(self._enter(names), name.removeprefix(WHITEOUT))
            return
        _check_length([*names, name])
        node = Node(
            member.item, self._layer, Origin(self._layer, number), member.stored, member.text
        )
        if member.original is None:
            self._count_content(node)
            if node.item.kind == GONE:
                self._devices.add(member.path)
            else:
                self._devices.discard(member.path)
        elif member.original not in self._devices:
            node = self._other_name(member.path, member.original)
        children = self._enter(names).children
        old = children.pop(name, None)
        if old and old.item.kind == node.item.kind == FOLDER:
            node = replace(node, children=self._own(old).children)
        if node.item.kind != GONE:
            children[name] = node

    def _count(self, *texts: str) -> None:
        self.cost.memory += _NODE + sum(map(len, texts))
        if self.cost.memory > _MAX_MEMORY:
            raise ImageError(
                f"Its layers have too many files: about {_MAX_MEMORY // _NODE // 10**6} million "
                "can be run, or fewer with long paths."
            )

    def _count_content(self, node: Node) -> None:
        self.cost.stored += node.stored
        self.cost.apparent += node.item.size

    def _own(self, node: Node) -> Node:
        if node.layer == self._layer:
            return node
        return replace(node, layer=self._layer, children=dict(node.children))

    def _enter(self, names: list[str]) -> Node:
        folder = self.root
        for name in names:
            if name not in folder.children:
                # One member can imply hundreds of folders.
                if (count := self._implied + 1) > _MAX_IMPLIED:
                    raise ImageError(f"A layer leaves out over {_MAX_IMPLIED:,} of its folders.")
                self._count(*names)
                self._implied, folder.children[name] = count, Node(_IMPLIED, self._layer)
            if folder.children[name].item.kind != FOLDER:
                raise ImageError(f"A layer has files beneath {name!r}, which is not a folder.")
            child = folder.children[name] = self._own(folder.children[name])
            folder = child
        return folder

    def _hide(self, folder: Node, name: str) -> None:
        """A whiteout removes only what lower layers gave, wherever it stands in its own."""
        if (child := folder.children.get(name)) and child.layer != self._layer:
            del folder.children[name]
        elif child and child.children:
            self._clear(child)

    def _clear(self, folder: Node) -> None:
        if id(folder.children) not in self._cleared:
            self._cleared[id(folder.children)] = folder
            for name in list(folder.children):
                self._hide(folder, name)

    def _other_name(self, path: str, original: str) -> Node:
        node = _resolve(self.root, original, follows=False)[1]
        if node is None or node.item.kind == FOLDER:
            raise ImageError(
                f"A layer's hard link {path[:200]!r} leads to {original[:200]!r}, which is no file "
                "of the image."
            )
        if node.origin and node.origin.layer < self._layer and node.origin not in self._brought_up:
            # This layer gets a copy of the file.
            self._brought_up.add(node.origin)
            self._count_content(node)
        return replace(node, layer=self._layer)


def _check_length(names: list[str]) -> None:
    path = "/" + "/".join(names)
    longest = max(len(name.encode(errors="surrogateescape")) for name in names)
    if is_out_of_reach(path) or longest > _MAX_NAME:
        raise ImageError(
            f"A layer's path {path[:80]!r}... is too long. The limits are {MAX_DEPTH} folders, "
            f"{MAX_PATH} bytes, and {_MAX_NAME} bytes for one name."
        )


def _resolve(root: Node, path: str, *, follows: bool) -> tuple[list[str], Node | None]:
    waiting, links = path.split("/")[::-1], 0
    names: list[str] = []
    nodes: list[Node | None] = [root]
    for _ in range(_MAX_STEPS):
        if not waiting:
            return names, nodes[-1]
        name, here = waiting.pop(), nodes[-1]
        if name == ".." and names:
            del names[-1], nodes[-1]
        elif name not in ("", ".", ".."):
            node = here.children.get(name) if here else None
            if not (node and node.item.kind == LINK and (waiting or follows)):
                names.append(name)
                nodes.append(node)
                continue
            if (links := links + 1) > _MAX_LINKS:
                break
            if node.item.content.startswith("/"):
                del names[:], nodes[1:]
            waiting += node.item.content.split("/")[::-1]
    raise ImageError(f"The image's path {path[:200]!r} passes too many links or folders.")


def _changes(old: Node | None, new: Node, path: str) -> Iterator[tuple[str, Node]]:
    before = old.children if old else {}
    for name in sorted(before.keys() - new.children.keys()):
        yield f"{path}/{name}", Node(Item(GONE), new.layer)
    for name, node in new.children.items():
        if node is not before.get(name):
            yield f"{path}/{name}", node
            if node.item.kind == FOLDER:
                yield from _changes(before.get(name), node, f"{path}/{name}")
