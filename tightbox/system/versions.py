"""A tree's version changes with any edit, and costs one look at each entry. No file is read.

A program that asks again about a large tree looks only at the *suspect* folders: those in which the
kernel reported something, or could miss something. If one differs, or the watch is in any doubt,
the whole tree is scanned again. So an event never decides a version. It only ends a short cut.
"""

import hashlib
import os
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from tightbox.system import inotify, syscalls, writers
from tightbox.system.statx import StatusReader
from tightbox.system.trees import Listing

MANY = 2000
"""A tree of fewer entries is not worth watching."""

# An image can have many large layers, and each start asks about all of them in turn.
_MAX_WATCHED_TREES = 32
# Our own opening of folders is reported, and must not overflow the queue.
_FOLDERS_BETWEEN_READS = 256
# The cache's copy of a tree must leave most of the user's marks to the original.
_WEIGHT_OF_OURS = 4
_COPIED = frozenset((stat.S_IFREG, stat.S_IFLNK))
_NEW_OR_GONE = inotify.MOVED | inotify.CREATE | inotify.DELETE


class _Folder(NamedTuple):
    digest: bytes
    inodes: Sequence[int]
    """Of its files and links."""
    has_hard_links: bool
    subfolders: list[str]
    noted: list[str]
    """Its `.git`, and what was left out."""


type _Key = tuple[Path, frozenset[str], bool]
type _Scan = Callable[[], Version | None]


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
        tree = _keep(key, _WatchedTree(_Scanner(*key)))
    return tree.version()


def _keep(key: _Key, tree: "_WatchedTree") -> "_WatchedTree":
    """Returns another thread's, if that came first."""
    with _lock:
        tree = _trees.setdefault(key, tree)
        # What is gone, and what was asked about longest ago.
        unwanted = {e for e in _trees if not os.path.exists(e[0])}
        dropped = [_trees.pop(e) for e in {*unwanted, *list(_trees)[:-_MAX_WATCHED_TREES]}]
    for each in dropped:
        each.close()
    return tree


def scanned_version(root: Path) -> Version:
    """What `tree_version` gives for a tree of ours, without watching it."""
    version = _Scanner(root, frozenset(), True).scan()
    assert version
    return version


@contextmanager
def watching_ahead(root: Path, folders: Sequence[str], scan: _Scan) -> Iterator[bool]:
    """Whether this tree of ours was new to the program, and so a scan of it should start now.

    If this thread asks about it within the block, `scan` then gives the result.
    """
    key = root, frozenset[str](), True
    tree = _WatchedTree(_Scanner(*key))
    try:
        yield _keep(key, tree) is tree and tree.expect(folders, scan)
    finally:
        tree.expected = None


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
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            return self._read(name, fd, os.listdir(fd), limit)
        except OSError as error:
            error.filename = self.root + name + os.fsdecode(error.filename or "")
            raise
        finally:
            os.close(fd)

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
        if not _COPIED.issuperset(map(stat.S_IFMT, set(found.modes))):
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
        self._reported: set[str] = set()
        self._blind: set[str] | None = None
        self._inotify = inotify.Instance()
        self._links = writers.watch_links(scanner.path(""))
        self._marks: int | None = None
        self._is_lost = self._is_in_doubt = False

    def __bool__(self) -> bool:
        return not self._is_lost

    def close(self) -> None:
        if not self._is_lost:
            self._is_lost = True
            self._inotify.close()
            for fd in (self._links, self._marks):
                if fd is not None:
                    os.close(fd)

    def add_folder(self, name: str) -> None:
        try:
            self._add(self._scanner.path(name), name)
            if not len(self._folders) % _FOLDERS_BETWEEN_READS:
                self._read_events()
        except OSError:
            self.close()

    def suspects(self, folders: dict[str, _Folder]) -> Iterator[str]:
        if _place_of(self._scanner.root) != self._place:
            raise OSError("the path leads elsewhere")
        self._read_events()
        if self._reported and _count(self._reported, folders) > _count(folders, folders) / 2:
            raise OSError("a new watch is cheaper")
        yield from self._paced(self._reported | (self._blind or set()))
        inodes, newly_watched = set(), set()
        if self._blind is None:
            # Only now, since most programs never ask again, and an edit would waste it.
            newly_watched = self._watch_files(folders)
            inodes = set() if self._scanner.is_ours else writers.writable_inodes()
        if self._marks is not None:
            with suppress(BlockingIOError):
                os.read(self._marks, 4096)
                raise OSError("a file has changed")
        if self._links is not None:
            inodes |= writers.relinked_inodes(self._links, self._scanner.path(""))
        touched = set()
        if inodes:
            touched = {n for n, e in folders.items() if not inodes.isdisjoint(e.inodes)}
        self._reported |= touched
        yield from self._paced(touched | newly_watched)

    def _watch_files(self, folders: dict[str, _Folder]) -> set[str]:
        """Only a file's own watch sees its other links. Returns the folders to look at again."""
        is_ours, self._blind = self._scanner.is_ours, set()
        needy = {name for name, each in folders.items() if each.has_hard_links}
        watched = set()
        if self._links is None:
            weight = _count(folders, folders) * (_WEIGHT_OF_OURS if is_ours else 1)
            self._marks = writers.mark_files(map(self._scanner.path, self._paced(folders)), weight)
            # An error in reading events would have been taken for one in marking.
            self._read_events()
            if self._marks is None:
                needy = set(folders)
            else:
                watched = set(folders)
        if self._inotify.reserve(len(self._folders) + _count(needy, folders)):
            for name in self._paced(needy):
                with os.scandir(self._scanner.path(name)) as entries:
                    for each in entries:
                        if not each.is_dir(follow_symlinks=False):
                            self._add(each.path, name)
        elif is_ours:
            # Nobody links to the cache by accident, and so that alone is no reason to look at it.
            return watched
        else:
            self._blind = needy
        return watched | needy

    def _paced(self, names: Iterable[str]) -> Iterator[str]:
        for count, name in enumerate(names, 1):
            yield name
            if not count % _FOLDERS_BETWEEN_READS:
                self._read_events()

    def _add(self, path: bytes, folder: str) -> None:
        if self._is_lost or not self._inotify.reserve(len(self._folders) + 1):
            raise OSError("there is no room")
        watch = self._inotify.add(path, self._mask)
        self._folders[watch] = (*self._folders.get(watch, ()), folder)

    def _read_events(self) -> None:
        for watch, mask in self._inotify.events():
            if watch < 0 or (mask & inotify.IS_FOLDER and mask & _NEW_OR_GONE):
                self._is_in_doubt = True
            elif mask != inotify.OPEN | inotify.IS_FOLDER:
                self._reported.update(self._folders.get(watch, ()))
        if self._is_in_doubt:
            raise OSError("the queue overflowed, or the folders are others")


def _count(names: Iterable[str], folders: dict[str, _Folder]) -> int:
    return sum(len(folders[name].inodes) for name in names)


def _place_of(root: str) -> tuple[int, int]:
    """Raises OSError unless the whole tree is on one file system, which only this host changes."""
    real = os.path.join(os.path.realpath(root), "")
    if syscalls.has_mount_beneath(real) or not inotify.is_local(os.fsencode(root)):
        raise OSError("it cannot be watched")
    status = os.stat(root)
    return status.st_dev, status.st_ino


class _WatchedTree:
    def __init__(self, scanner: _Scanner) -> None:
        self._scanner, self._lock = scanner, threading.Lock()
        self._version: Version | None = None
        self._is_closed = False
        self.watch: _Watch | None = None
        self.expected: tuple[int, Sequence[str], _Scan] | None = None

    def expect(self, folders: Sequence[str], scan: _Scan) -> bool:
        with self._lock:
            if self._version:
                return False
            self._start_watching()
            for name in folders:
                if self.watch:
                    self.watch.add_folder(name)
            self.expected = threading.get_ident(), folders, scan
            return True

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

    def _start_watching(self) -> None:
        self.stop_watching()
        with suppress(OSError):
            self.watch = None if self._is_closed else _Watch(self._scanner)

    def _scan(self) -> Version:
        expected, self.expected = self.expected, None
        # Another thread's question may be newer than that scan.
        if expected and expected[0] == threading.get_ident():
            _, folders, scan = expected
            if (version := scan()) and version.folders.keys() == set(folders):
                return version
        self._start_watching()
        version = self._scanner.scan(self.watch)
        assert version
        return version


_lock = threading.Lock()
_trees: dict[_Key, _WatchedTree] = {}
"""The one that was asked about last is last."""


def _forget() -> None:
    """The events are the parent's to read, and the threads that held locks do not exist here."""
    global _lock
    _lock = threading.Lock()
    while _trees:
        _trees.popitem()[1].stop_watching()


os.register_at_fork(after_in_child=_forget)
