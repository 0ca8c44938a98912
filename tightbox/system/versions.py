"""A tree's version changes with any edit, and costs one look at each entry. No file is read.

A program that asks again about a large tree looks only at the *suspect* folders: those in which the
kernel reported something, or could miss something. If one differs, or the watch is in any doubt,
the whole tree is scanned again. So an event never decides a version. It only ends a short cut.
"""

import hashlib
import os
import stat
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from tightbox.system import inotify, syscalls, writers
from tightbox.system.statx import StatusReader
from tightbox.system.syscalls import closing_fd
from tightbox.system.trees import Listing

MANY = 2000
"""A tree of fewer entries is not worth watching."""

_MAX_WATCHED_TREES = 8
# The scan's own opening of folders is reported, and must not overflow the queue.
_FOLDERS_BETWEEN_READS = 256
_COPIED = (stat.S_IFREG, stat.S_IFLNK)
_NEW_OR_GONE = inotify.MOVED | inotify.CREATE | inotify.DELETE


class _Folder(NamedTuple):
    digest: bytes
    inodes: Sequence[int]
    """Of its files and links."""
    has_hard_links: bool
    subfolders: list[str]
    noted: list[str]
    """Its `.git`, and what was left out."""


class Version(NamedTuple):
    """Names are paths from the tree's root."""

    digest: str
    git_markers: list[str]
    """Each `.git`."""
    left_out: list[str]
    """What there was to leave out."""
    folders: dict[str, _Folder]

    def without(self, folders: Collection[str]) -> str:
        """The digest of all but the content of these."""
        return _digest(self.folders, folders) if folders else self.digest


def tree_version(root: Path, left_out: Collection[Path] = (), *, is_ours: bool = False) -> Version:
    """`is_ours` is for the cache, which is read all the time and written by nobody.

    There any change to a folder counts. Elsewhere only its mode and entries do, without sockets,
    pipes and devices, since its times move when something that is left out appears in it.
    """
    key = root, _beneath(root, left_out), is_ours
    with _lock:
        if tree := _trees.pop(key, None):
            _trees[key] = tree
    if not tree:
        if small := _Scanner(*key).scan(limit=MANY):
            return small
        with _lock:
            tree = _trees.setdefault(key, _WatchedTree(_Scanner(*key)))
            # What is gone, and what was asked about longest ago.
            unwanted = {e for e in _trees if not os.path.exists(e[0])}
            dropped = [_trees.pop(e) for e in {*unwanted, *list(_trees)[:-_MAX_WATCHED_TREES]}]
        for each in dropped:
            each.close()
    return tree.version()


def scanned_version(root: Path) -> str:
    """The digest that `tree_version` gives a tree of ours, for one that is not worth watching."""
    version = _Scanner(root, frozenset(), True).scan()
    assert version
    return version.digest


def listed_version(root: Path, left_out: Collection[Path]) -> tuple[Version, Listing]:
    """With what `list_files` gives, from the same look at each folder."""
    listing: Listing = []
    version = _Scanner(root, _beneath(root, left_out), False, listing).scan()
    assert version
    listing.sort(key=lambda each: each[0].replace("/", "\0"))
    return version, listing


def _beneath(root: Path, paths: Collection[Path]) -> frozenset[str]:
    top = os.path.join(root, "")
    return frozenset(each.removeprefix(top) for each in map(str, paths) if each.startswith(top))


def _digest(folders: dict[str, _Folder], without: Collection[str] = ()) -> str:
    skipped = tuple(f"{name}/" for name in without)
    kept = (each.digest for name, each in folders.items() if not name.startswith(skipped))
    return hashlib.sha256(b"".join(kept)).hexdigest()


class _Scanner:
    """A folder's name ends in a slash, and the root's is empty."""

    def __init__(
        self, root: Path, hidden: frozenset[str], is_ours: bool, listing: Listing | None = None
    ) -> None:
        # With the slash, the root itself may be a link.
        self.root, self.is_ours = os.path.join(root, ""), is_ours
        self._listing, self._statuses = listing, StatusReader()
        self._hidden: dict[str, list[str]] = {}
        for folder, slash, name in (each.rpartition("/") for each in sorted(hidden)):
            self._hidden.setdefault(folder + slash, []).append(name)

    def path(self, name: str) -> bytes:
        return os.fsencode(self.root + name)

    def scan(self, watch: "_Watch | None" = None, limit: float = float("inf")) -> Version | None:
        """None if it has over `limit` entries."""
        folders, waiting = {}, [""]
        while waiting:
            name = waiting.pop()
            if watch:
                watch.add_folder(name)
            folder = folders[name] = self.read(name, limit)
            if (limit := limit - len(folder.inodes) - len(folder.subfolders)) < 0:
                return None
            waiting += folder.subfolders
        noted = [each for folder in folders.values() for each in folder.noted]
        left_out = [each[1:] for each in noted if each.startswith("/")]
        markers = [each for each in noted if not each.startswith("/")]
        return Version(_digest(folders), markers, left_out, folders)

    def read(self, name: str, limit: float = float("inf")) -> _Folder:
        # Without its slash, so that a folder which has just become a link is not followed.
        path = (self.root + name)[:-1] if name else self.root
        with closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)) as fd:
            try:
                return self._read(name, fd, os.listdir(fd), limit)
            except OSError as error:
                error.filename = self.root + name + os.fsdecode(error.filename or "")
                raise

    def _read(self, name: str, fd: int, names: list[str], limit: float) -> _Folder:
        if len(names) > limit:
            return _Folder(b"", range(len(names)), False, [], [])
        noted = []
        for hidden in self._hidden.get(name, ()):
            if hidden in names:
                names.remove(hidden)
                noted.append(f"/{name}{hidden}")
        names.sort()
        joined = os.fsencode("/".join(names))
        found = self._statuses.read(fd, joined.split(b"/") if names else [])
        files, subfolders = found, {}
        if any(stat.S_IFMT(mode) not in _COPIED for mode in set(found.modes)):
            is_file = [stat.S_IFMT(mode) in _COPIED for mode in found.modes]
            pairs = zip(names, found.modes, strict=True)
            subfolders = {each: mode for each, mode in pairs if stat.S_ISDIR(mode)}
            names, files = list(compress(names, is_file)), found.only(is_file)
            joined = joined if self.is_ours else os.fsencode("/".join(names))
        if ".git" in names or ".git" in subfolders:
            noted.append(f"{name}.git")
        if self._listing is not None:
            self._listing += ((name + e, os.lstat(e, dir_fd=fd)) for e in (*names, *subfolders))
        columns = found if self.is_ours else files
        facts = b"\0".join((ascii((name, subfolders)).encode(), joined, *columns))
        is_linked = files.links.count(1) < len(files.links)
        inner = [f"{name}{each}/" for each in subfolders]
        return _Folder(hashlib.sha256(facts).digest(), files.inodes, is_linked, inner, noted)


class _Watch:
    """Starts before a scan, so that no change falls between the two. Raises OSError if in doubt."""

    def __init__(self, scanner: _Scanner) -> None:
        self._scanner = scanner
        # Whoever opens a file may map it, and then write with no event.
        self._mask = inotify.CHANGES | (0 if scanner.is_ours else inotify.OPEN)
        self._place = _place_of(scanner.root)
        self._folders: dict[int, tuple[str, ...]] = {}
        self._room = inotify.room() - sum(len(e.watch or ()) for e in list(_trees.values()))
        self._reported: set[str] = set()
        self._blind: set[str] | None = None
        self._fd = syscalls.inotify_init(os.O_NONBLOCK | os.O_CLOEXEC)
        self._links = writers.watch_links(scanner.path(""))
        self._is_lost = False

    def __len__(self) -> int:
        return len(self._folders)

    def __bool__(self) -> bool:
        return not self._is_lost

    def close(self) -> None:
        for fd in () if self._is_lost else (self._fd, self._links):
            if fd is not None:
                os.close(fd)
        self._is_lost = True

    def add_folder(self, name: str) -> None:
        try:
            self._add(self._scanner.path(name), name)
            if not len(self) % _FOLDERS_BETWEEN_READS:
                self._read_events()
        except OSError:
            self.close()

    def suspects(self, folders: dict[str, _Folder]) -> set[str]:
        if _place_of(self._scanner.root) != self._place:
            raise OSError("the path leads elsewhere")
        inodes, once = set(), set()
        if self._blind is None:
            # Only now, since most programs never ask again.
            once = {n for n, e in folders.items() if e.has_hard_links or self._links is None}
            self._blind = self._watch_files(once, folders)
            inodes = set() if self._scanner.is_ours else writers.writable_inodes()
        if self._links is not None:
            inodes |= writers.relinked_inodes(self._links, self._scanner.path(""))
        if inodes:
            self._reported.update(n for n, e in folders.items() if not inodes.isdisjoint(e.inodes))
        self._read_events()
        if _count(self._reported, folders) > _count(folders, folders) / 2:
            raise OSError("a new watch is cheaper")
        return self._reported | self._blind | once

    def _watch_files(self, names: set[str], folders: dict[str, _Folder]) -> set[str]:
        """A file's own watch sees its other links. Returns the folders that have to do without."""
        if len(self) + _count(names, folders) > self._room:
            # Nobody links to the cache by accident, and so that alone is no reason to look at it.
            return set() if self._scanner.is_ours else names
        for name in names:
            with os.scandir(self._scanner.path(name)) as entries:
                for each in entries:
                    if not each.is_dir(follow_symlinks=False):
                        self._add(each.path, name)
        return set()

    def _add(self, path: bytes, folder: str) -> None:
        if self._is_lost or len(self) >= self._room:
            raise OSError("there is no room")
        watch = syscalls.inotify_add_watch(self._fd, path, self._mask | inotify.DONT_FOLLOW)
        self._folders[watch] = (*self._folders.get(watch, ()), folder)

    def _read_events(self) -> None:
        for watch, mask in inotify.events(self._fd):
            if watch < 0 or (mask & inotify.IS_FOLDER and mask & _NEW_OR_GONE):
                raise OSError("the queue overflowed, or the folders are others")
            if mask != inotify.OPEN | inotify.IS_FOLDER:
                self._reported.update(self._folders.get(watch, ()))


def _count(names: Iterable[str], folders: dict[str, _Folder]) -> int:
    return sum(len(folders[name].inodes) for name in names)


def _place_of(root: str) -> tuple[int, int]:
    """Raises OSError unless the whole tree is on one file system, which only this host changes."""
    real = os.path.join(os.path.realpath(root), "")
    is_split = any(each.startswith(real) for each in syscalls.mount_points())
    if is_split or not inotify.is_local(os.fsencode(root)):
        raise OSError("it cannot be watched")
    status = os.stat(root)
    return status.st_dev, status.st_ino


class _WatchedTree:
    def __init__(self, scanner: _Scanner) -> None:
        self._scanner, self._lock = scanner, threading.Lock()
        self._version: Version | None = None
        self._is_closed = False
        self.watch: _Watch | None = None

    def version(self) -> Version:
        with self._lock:
            known, self._version = self._version, None
            self._version = known if known and self._is_current(known) else self._scan()
            return self._version

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.stop_watching()

    def stop_watching(self) -> None:
        if self.watch:
            self.watch.close()
        self.watch = None

    def _is_current(self, known: Version) -> bool:
        with suppress(OSError):
            if self.watch:
                suspects = self.watch.suspects(known.folders)
                return all(self._scanner.read(e) == known.folders[e] for e in suspects)
        return False

    def _scan(self) -> Version:
        self.stop_watching()
        with suppress(OSError):
            self.watch = None if self._is_closed else _Watch(self._scanner)
        version = self._scanner.scan(self.watch)
        assert version
        return version


_lock = threading.Lock()
_trees: dict[tuple[Path, frozenset[str], bool], _WatchedTree] = {}
"""The one that was asked about last is last."""


def _forget() -> None:
    """The events are the parent's to read, and the threads that held locks do not exist here."""
    global _lock
    _lock = threading.Lock()
    while _trees:
        _trees.popitem()[1].stop_watching()


os.register_at_fork(after_in_child=_forget)
