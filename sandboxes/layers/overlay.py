"""Reads both sides of a sandbox's overlays: what it wrote, and the layers beneath.

The stage is the folder that takes all of a sandbox's writes, with a folder for each mount.
Everything on it is hostile, and may change while it is read. No link is ever followed.

An overlay marks a folder that it has removed or made anew with a `user.*` attribute, which a tmpfs
can hold only since Linux 6.6. Without it, `rm -r` of a lower folder fails with EIO, so on such
kernels some areas are plain copies of their layers. So is a small workspace with folders in it.
"""

import errno
import os
import stat
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from tightbox.sandboxes.layers import layer
from tightbox.sandboxes.layers.layer import FILE, FOLDER, GONE, Item, Layer, item_of, parent_of
from tightbox.system.paths import is_within
from tightbox.system.syscalls import closing_fd, open_beneath, open_folder, suppress_errno

# Room is left for the folder that a layer is written to.
MAX_PATH = 3072
MAX_DEPTH = 256
# Holes cost a workload nothing, and take as long to hash as data.
_MAX_HOLES = 8 * 1024**3


class Area(NamedTuple):
    """One writable mount."""

    target: str
    upper: str
    """Its folder on the stage."""
    lowers: Sequence[str]
    """Top first: a folder beneath one of the spec's `lowers`, or the host's. None if plain."""
    is_copy: bool = False
    """Whether `upper` began as a whole copy of `lowers`, and no overlay joins them."""


class Stage:
    """Lists and opens what a sandbox has written."""

    def __init__(self, fd: int, areas: Sequence[Area], id_offset: int = 0) -> None:
        self._fd = fd
        self.areas = {area.target: area for area in areas}
        self._id_offset = id_offset
        self.opaque: set[str] = set()
        """Folders that were made anew, and so hide all that lay beneath."""
        self.skipped: list[str] = []
        self.unread: list[str] = []

    def read(self, max_bytes: int, beneath: str = "") -> Layer:
        found: Layer = {}
        for target, area in self.areas.items():
            if is_within(target, beneath) or target == _area_of(beneath, self.areas):
                found[target] = item_of(self._fd, area.upper, self._id_offset)
                self._walk(area, found, beneath)
        found.pop("", None)
        self._add_digests(found, max_bytes)
        return dict(sorted(found.items()))

    def open(self, path: str) -> AbstractContextManager[int]:
        area = self.areas[_area_of(path, self.areas)]
        return open_file(self._fd, area.upper + path.removeprefix(area.target))

    def _walk(self, area: Area, found: Layer, beneath: str) -> None:
        waiting = [area.target]
        while waiting:
            path = waiting.pop()
            with unless_vanished():
                children = self._list(area, path)
                if not is_within(path, beneath):
                    children = {p: item for p, item in children.items() if is_within(beneath, p)}
                found.update(children)
                waiting += (child for child, item in children.items() if item.kind == FOLDER)

    def _list(self, area: Area, path: str) -> Layer:
        relative = area.upper + path.removeprefix(area.target)
        children: Layer = {}
        with open_folder(self._fd, relative, os.O_RDONLY) as folder:
            if area.lowers and not area.is_copy and path != area.target and _is_opaque(folder):
                self.opaque.add(path)
            for name in os.listdir(folder):
                child = f"{path}/{name}"
                if is_out_of_reach(child):
                    self.skipped.append(child)
                elif child not in self.areas:
                    with unless_vanished():
                        children[child] = item_of(folder, name, self._id_offset)
        return children

    def _add_digests(self, found: Layer, max_bytes: int) -> None:
        known: dict[int, str] = {}
        max_holes = _MAX_HOLES
        files = [(item.size, path) for path, item in found.items() if item.kind == FILE]
        # Smallest first, so that one huge sparse file leaves only itself unread.
        for size, path in sorted(files):
            with unless_vanished(), self.open(path) as file:
                status = os.fstat(file)
                inode, holes = status.st_ino, max(size - status.st_blocks * 512, 0)
                if inode not in known and size <= max_bytes and holes <= max_holes:
                    max_bytes, max_holes = max_bytes - size, max_holes - holes
                    known[inode] = layer.digest_of(file, size)
                found[path] = found[path]._replace(content=known.get(inode, ""))
            if not found[path].content:
                self.unread.append(path)


def _area_of(path: str, targets: Mapping[str, Area]) -> str:
    while path and path not in targets:
        path = parent_of(path)
    return path


def is_out_of_reach(path: str) -> bool:
    """Whether a path is too long or too deep to be kept."""
    return len(os.fsencode(path)) > MAX_PATH or path.count("/") > MAX_DEPTH


@contextmanager
def open_file(folder: int, path: str) -> Iterator[int]:
    with closing_fd(open_beneath(folder, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as file:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "not a regular file", path)
        yield file


def unless_vanished() -> AbstractContextManager[None]:
    """A running workload may remove or replace what has just been listed."""
    return suppress_errno(errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)


def _is_opaque(folder: int) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


class Underlay:
    """A sandbox's lower layers, seen as its overlays see them.

    Our layers hide what is beneath by whiteouts alone, so no folder here is opaque. It is for a
    short-lived process: the descriptors that it opens stay open.
    """

    def __init__(self, areas: Sequence[Area], lowers: Mapping[str, str], id_offset: int) -> None:
        """A layer that `lowers` does not name is left out."""
        self._id_offset = id_offset
        self._areas = {area.target: area for area in areas}
        self._roots = {
            area.target: [
                os.open(folder, os.O_PATH | os.O_DIRECTORY)
                for lower in area.lowers
                if (folder := _on_host(lower, lowers))
            ]
            for area in areas
        }

    def item(self, path: str) -> Item | None:
        """A file's digest is left out: see `digest`."""
        top = self._top(path)
        return top[1] if top and top[1].kind != GONE else None

    def names(self, path: str) -> list[str]:
        names: set[str] = set()
        for root in self._merged(path):
            with open_folder(root, self._relative(path), os.O_RDONLY) as folder:
                names.update(os.listdir(folder))
        return [name for name in sorted(names) if self.item(f"{path}/{name}")]

    def digest(self, path: str, item: Item) -> str:
        with self.open(path) as file:
            return layer.digest_of(file, item.size)

    @contextmanager
    def open(self, path: str) -> Iterator[int]:
        top = self._top(path)
        if top is None or top[1].kind != FILE:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        with open_file(top[0], self._relative(path)) as file:
            yield file

    def _top(self, path: str) -> tuple[int, Item] | None:
        return None if path in self._areas else next(self._versions(path), None)

    def _versions(self, path: str) -> Iterator[tuple[int, Item]]:
        parent, _, name = path.rpartition("/")
        for root in self._merged(parent):
            try:
                with open_folder(root, self._relative(parent)) as folder:
                    item = item_of(folder, name, self._id_offset)
            except (FileNotFoundError, PermissionError):
                continue
            yield root, item

    def _merged(self, path: str) -> list[int]:
        """The layers that make up a folder, top first."""
        if path not in self._roots:
            roots = []
            for root, item in self._versions(path) if self._merged(parent_of(path)) else ():
                if item.kind != FOLDER:
                    break
                roots.append(root)
            self._roots[path] = roots
        return self._roots[path]

    def _relative(self, path: str) -> str:
        return path.removeprefix(_area_of(path, self._areas)).lstrip("/")


def _on_host(lower: str, lowers: Mapping[str, str]) -> str | None:
    if lower.startswith("/"):
        return lower
    name, slash, rest = lower.partition("/")
    return lowers[name] + slash + rest if name in lowers else None


class Copies:
    """Reduces listings of the stage to what overlays would hold there, and so to what changed."""

    def __init__(self, areas: Iterable[Area], first: Layer, start: Underlay) -> None:
        """`first` is the listing from before the first command."""
        self._areas = {area.target: area for area in areas}
        self._first = {path: item for path, item in first.items() if self._is_copied(path)}
        self.size = sum(item.size for item in self._first.values())
        # A file that tightbox wrote has a new time, so the lower one need not be read.
        self._own = {
            path
            for path, item in self._first.items()
            if _outline(item) != _outline(start.item(path) or Item(GONE))
        }
        self.scaffold = self._only(self._own, first)

    def written(self, listing: Layer) -> Layer:
        if not self._first:
            return listing
        whiteouts = {
            path: Item(GONE)
            for path in self._first
            if path not in listing and listing.get(parent_of(path), Item(GONE)).kind == FOLDER
        }
        listing = dict(sorted((listing | whiteouts).items()))
        touched = (path for path, item in listing.items() if self._first.get(path) != item)
        return self._only({*self._own, *touched}, listing)

    def _only(self, paths: Iterable[str], listing: Layer) -> Layer:
        """Of the copied areas, only these paths and the folders above them."""
        needed = layer.with_parents(paths)
        return {
            path: item
            for path, item in listing.items()
            if path in needed or not self._is_copied(path)
        }

    def _is_copied(self, path: str) -> bool:
        return self._areas[_area_of(path, self._areas)].is_copy


def _outline(item: Item) -> Item:
    return item._replace(content="" if item.kind == FILE else item.content, is_shared=False)


def holds_attributes(folder: str) -> bool:
    with suppress_errno(errno.EOPNOTSUPP):
        os.setxattr(folder, "user.probe", b"")
        return True
    return False


def subfolders(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [each.name for each in entries if each.is_dir(follow_symlinks=False)]
    return []


def is_small(top: str, most_files: int, most_bytes: int) -> bool:
    """Whether a copy of it would be whole and within these bounds, which also end the search."""
    waiting = [top]
    try:
        while waiting:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    most_files -= 1
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
                    else:
                        most_bytes -= entry.stat(follow_symlinks=False).st_size
                    if min(most_files, most_bytes) < 0 or is_out_of_reach(entry.path):
                        return False
    except OSError:
        return False
    return True


def copy_tree(
    source: str, copy: str, left_out: Container[str] = (), *, only_readable: bool = False
) -> None:
    """With owners, modes, times, extended attributes, holes and hard links.

    `left_out` holds paths in the copy. What is too deep for any layer is left out too.
    """
    first_names: dict[tuple[int, int], str] = {}
    folders: list[tuple[str, str, os.stat_result]] = []
    waiting = [(source, copy)]
    while waiting:
        old, new = waiting.pop()
        # Another trial may be at work in a mount.
        with suppress(FileNotFoundError, *[PermissionError] * only_readable):
            status = os.lstat(old)
            inode = status.st_dev, status.st_ino
            if stat.S_ISDIR(status.st_mode):
                os.makedirs(new, exist_ok=True)
                folders.append((old, new, status))
                names = () if is_out_of_reach(new.removeprefix(copy)) else os.listdir(old)
                paths = ((f"{old}/{name}", f"{new}/{name}") for name in names)
                waiting += (each for each in paths if each[1] not in left_out)
            elif status.st_nlink > 1 and first_names.setdefault(inode, new) != new:
                os.link(first_names[inode], new, follow_symlinks=False)
            else:
                if stat.S_ISLNK(status.st_mode):
                    os.symlink(os.readlink(old), new)
                elif stat.S_ISREG(status.st_mode):
                    _copy_file(old, new, status.st_size)
                else:
                    os.mknod(new, status.st_mode)
                copy_attributes(new, status)
                _copy_extended_attributes(old, new)
    # Last, since filling a folder moves its time.
    for old, new, status in folders:
        copy_attributes(new, status)
        _copy_extended_attributes(old, new)


def _copy_extended_attributes(old: str, new: str) -> None:
    """Users' own and ACLs, where both file systems have them."""
    with suppress(OSError):
        for name in os.listxattr(old, follow_symlinks=False):
            if name.startswith(("user.", "system.posix_acl_")):
                value = os.getxattr(old, name, follow_symlinks=False)
                os.setxattr(new, name, value, follow_symlinks=False)


def _copy_file(old: str, new: str, size: int) -> None:
    with open(old, "rb", buffering=0) as reader, open(new, "xb", buffering=0) as writer:
        source, copy, place = reader.fileno(), writer.fileno(), 0
        # Until no data is left. gVisor finds data at the very end, and so never says so.
        with suppress_errno(errno.ENXIO):
            while place < size:
                place = os.lseek(source, place, os.SEEK_DATA)
                end = os.lseek(source, place, os.SEEK_HOLE)
                os.lseek(copy, place, os.SEEK_SET)
                place += os.sendfile(copy, source, place, end - place) or size
        writer.truncate(size)


def copy_attributes(path: str, status: os.stat_result) -> None:
    # A host's file may have an owner or a group that cannot be given here.
    for owner in ((status.st_uid, -1), (-1, status.st_gid)):
        with suppress_errno(errno.EINVAL, errno.EPERM):
            os.chown(path, *owner, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(path, stat.S_IMODE(status.st_mode))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
