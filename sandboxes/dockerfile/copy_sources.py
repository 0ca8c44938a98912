"""Which files a COPY or an ADD takes, and the layer that puts them in their place."""

import posixpath
import re
import stat
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tightbox.sandboxes.dockerfile.context import Context, ImageFiles, Source, real_path
from tightbox.sandboxes.dockerfile.patterns import Patterns, has_wildcard, matches
from tightbox.sandboxes.dockerfile.steps import Copy
from tightbox.sandboxes.dockerfile.tar import member
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.images.archive import Member
from tightbox.sandboxes.layers.layer import (
    FILE,
    FOLDER,
    LINK,
    Item,
    inside_path,
    parent_of,
    with_parents,
)

_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


class Picked(NamedTuple):
    name: str
    """Its path beneath the destination, with a leading slash."""
    path: str
    item: Item


class Match(NamedTuple):
    """A file, or all that a folder holds."""

    source: Source
    picked: list[Picked]
    is_file: bool


def select(source: Source, written: str, step: Copy) -> Iterator[Match]:
    """A link that is named is followed. One that lies in a folder is copied as a link."""
    pattern, excluded = inside_path(written), Patterns(step.excluded)
    # With --parents, the folders before "/./" are left out.
    skipped = inside_path(written.partition("/./")[0]).count("/") if "/./" in written else 0
    is_literal = not has_wildcard(pattern) or source.item(real_path(source.item, pattern))
    names = pattern.split("/")[1:]
    for path in [pattern] if is_literal else dict.fromkeys(_glob(source, "", names, step)):
        real, name = real_path(source.item, path), f"/{posixpath.basename(path)}"
        if not (item := source.item(real)):
            if not is_literal:
                continue
            if isinstance(source, Context):
                raise Refused(f"{written} {source.why_missing(real)}.")
            raise Refused(f"{written} is not among that stage's files.")
        picked = []
        if step.keeps_parents:
            parts, name = path.split("/")[1:], ""
            for count in range(skipped + 1, len(parts) + 1):
                name, above = f"{name}/{parts[count - 1]}", "/".join(parts[:count])
                above = real_path(source.item, above)
                picked.append(Picked(name, above, source.item(above) or item))
        elif item.kind != FOLDER:
            picked.append(Picked(name, real, item))
        if item.kind == FOLDER:
            picked += _beneath(source, real, name * step.keeps_parents, "", excluded)
        elif excluded.excludes(posixpath.basename(path)):
            continue
        yield Match(source, picked, item.kind != FOLDER and not step.keeps_parents)


def _glob(source: Source, path: str, names: list[str], step: Copy) -> Iterator[str]:
    if not names:
        yield path
        return
    item = source.item(folder := real_path(source.item, path))
    is_deep = names[0] == "**" and step.keeps_parents and len(names) > 1
    if is_deep:
        yield from _glob(source, path, names[1:], step)
    for name in source.names(folder) if item and item.kind == FOLDER else ():
        if not is_deep and matches(name, names[0]):
            yield from _glob(source, f"{path}/{name}", names[1:], step)
        elif is_deep and (child := source.item(f"{folder}/{name}")) and child.kind == FOLDER:
            yield from _glob(source, f"{path}/{name}", names, step)


def _beneath(source: Source, top: str, name: str, below: str, excluded: Patterns) -> list[Picked]:
    picked: list[Picked] = []
    for path in (f"{below}/{each}" for each in source.names(top + below)):
        if item := source.item(top + path):
            inner = _beneath(source, top, name, path, excluded) if item.kind == FOLDER else []
            if inner or not excluded.excludes(path):
                picked += Picked(name + path, top + path, item), *inner
    return picked


class Placing:
    """The layer of one step, over the image's files so far."""

    def __init__(self, step: Copy, lower: ImageFiles, found: list[Match]) -> None:
        self._step, self._lower = step, lower
        self._items: dict[str, Item] = {}
        self._files: dict[str, tuple[Match, str]] = {}
        self._owner = self._owner_of(step.owner) if step.owner else None
        target = real_path(self._item, step.target)
        there = self._item(target)
        if step.target.endswith("/") or len(found) > 1 or (there and there.kind == FOLDER):
            self._make_folder(target)
        elif found and found[0].is_file:
            self._make_folder(parent_of(target))
            self._put(target, found[0], found[0].picked[0])
            return
        for match in found:
            self._make_folder(target)
            folders = {"": target}
            for each in match.picked:
                parent, _, name = each.name.rpartition("/")
                folders[each.name] = self._put(f"{folders[parent]}/{name}", match, each)

    def members(self) -> Iterator[Member]:
        # An engine would give a folder that the layer leaves out a mode and an owner of its own.
        for path in sorted(with_parents(self._items) - self._files.keys()):
            yield member(path, self._item(path) or Item(FOLDER, 0o755))
        # Names share a file only if they came with one match: a link that was followed is a copy.
        names: dict[tuple[int, Hashable], list[str]] = {}
        for path, (match, origin) in self._files.items():
            names.setdefault((id(match), match.source.inode(origin)), []).append(path)
        # A source reads each file once in a pass, so a second copy of one takes another.
        passes: dict[tuple[Source, int], dict[str, list[str]]] = {}
        copies: Counter[tuple[Source, Hashable]] = Counter()
        for (_, inode), paths in names.items():
            match, origin = self._files[paths[0]]
            copies[match.source, inode] += 1
            passes.setdefault((match.source, copies[match.source, inode]), {})[origin] = paths
        for (source, _), wanted in passes.items():
            for origin, content in source.contents(wanted):
                first, *others = wanted[origin]
                yield member(first, self._items[first], content)
                yield from (member(each, self._items[first], original=first) for each in others)

    def _owner_of(self, text: str) -> tuple[int, int]:
        account = self._lower.account(text)
        # Unlike USER, --chown takes a number for the group too.
        return account.id, account.id if text.isdecimal() and self._step.sources else account.group

    def _item(self, path: str) -> Item | None:
        return self._items.get(path) or self._lower.item(path)

    def _make_folder(self, path: str) -> None:
        if not (there := self._item(path)):
            self._make_folder(parent_of(path))
            self._items[path] = Item(FOLDER, 0o755, *self._owner or (0, 0), time=time.time_ns())
        elif there.kind != FOLDER:
            raise Refused(f"{path} is not a folder in the image.")

    def _put(self, path: str, match: Match, picked: Picked) -> str:
        item, there = picked.item, self._item(path)
        if self._owner:
            item = item._replace(user=self._owner[0], group=self._owner[1])
        if self._step.mode and item.kind != LINK:
            item = item._replace(mode=_changed_mode(item, self._step.mode))
        if there and there.kind == FOLDER != item.kind:
            raise Refused(f"{path} is a folder in the image, which a file cannot replace.")
        if there and item.kind == FOLDER:
            # As /bin is on most systems, or a folder that an archive only implies.
            if there.kind == LINK or match.source.inode(picked.path) is None:
                self._make_folder(path := real_path(self._item, path))
                return path
            self._make_folder(path)
        self._items[path] = item
        self._files.pop(path, None)
        if item.kind == FILE:
            self._files[path] = match, picked.path
        return path


def _changed_mode(item: Item, text: str) -> int:
    if text.isdecimal():
        return int(text, 8)
    mode = item.mode
    for who, operator, letters in re.findall(r"([ugoa]*)([-+=])(\w*)", text):
        runs = item.kind == FOLDER or mode & (stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH)
        mask = _WHO["a"] if "a" in who or not who else sum(map(_WHO.__getitem__, set(who)))
        bits = mask & sum(map(_BITS.__getitem__, set(letters.replace("X", "x" * bool(runs)))))
        mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~mask | bits}[operator]
    return mode
