"""Gives the index of one tree: from the cache if the tree is unchanged, or else by searching it."""

import mmap
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from tightbox.audits.static.inputs import MAX_ENTRIES
from tightbox.audits.static.search.memo import SEARCHES, Memo, key_of
from tightbox.audits.static.search.notes import (
    INSTALLED,
    SYSTEM,
    Cause,
    Entry,
    Index,
    Kind,
    Note,
    Sought,
    TooLarge,
)
from tightbox.audits.verdict import Inconclusive
from tightbox.audits.workload import Tree
from tightbox.sandboxes.cache import cached, discard
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import PackedLayer
from tightbox.system.trees import FileReplaced

SETTLED_SECONDS = 2.0
"""A file's change time may not move for an edit that follows another by less than this."""

LARGE = 128 * 1024 * 1024
"""To read more of a shared image again for each task would slow a fleet too much."""

_INDEX = "index"
_WORTH_A_MEMO = 64 * 1024
_KERNELS = ("/proc", "/sys")

BUILT = ("rootfs", "image", "setup")
"""The kinds of tree whose files have no path on the host that a user would know."""

type Read = Callable[[list[Entry]], list[Note]]
type Wanted = Callable[[str], bool]


@dataclass(slots=True)
class Listing:
    """A folder or file of the host, by the paths that the agent sees."""

    files: dict[str, os.stat_result] = field(default_factory=dict)
    """Everything but folders."""
    folders: dict[str, int] = field(default_factory=dict)
    """Each one's mode."""
    gaps: list[Note] = field(default_factory=list)

    @property
    def version(self) -> str | None:
        """Changes with any edit, since no program can set a change time. None if it may not."""
        stamps = [(*each[:3], each.st_size, each.st_ctime_ns) for each in self.files.values()]
        newest = max((each[-1] for each in stamps), default=0)
        if self.gaps and any(each.key != Cause.DENIED for each in self.gaps):
            return None
        if time.time() - newest / 1e9 < SETTLED_SECONDS:
            return None
        reader = os.geteuid(), os.getgroups()
        return key_of(list(self.files), stamps, self.folders, self.gaps, reader)


@dataclass(frozen=True, slots=True)
class Searched:
    tree: Tree
    index: Index
    version: str | None
    """Equal only for trees with equal notes. None if these may not be kept."""
    listing: Listing


def host_path(tree: Tree, inside: str) -> str:
    return str(tree.source) + inside.removeprefix(tree.target.rstrip("/"))


def _stored_at(tree: Tree, path: str) -> str:
    for original, folder in tree.replaced:
        if f"{path}/".startswith(f"{original}/"):
            return f"{folder}{path.removeprefix(str(original))}"
    return path


def list_tree(tree: Tree) -> Listing:
    """Links are not followed: each leads to what the agent sees in some tree anyway."""
    listing, hidden = Listing(), {*map(str, tree.hidden), *_KERNELS}
    waiting, count = [(str(tree.source), tree.target.rstrip("/"))], 0
    while waiting:
        path, inside = waiting.pop()
        try:
            status = os.stat(stored := _stored_at(tree, path), follow_symlinks=not count)
            if (count := count + 1) > MAX_ENTRIES:
                cause = f"it holds over {MAX_ENTRIES:,} files"
                return Listing(gaps=[Note(Kind.GAP, Cause.FAILED, "", "", (), cause)])
            if not stat.S_ISDIR(status.st_mode):
                listing.files[inside] = status
                continue
            listing.folders[inside] = status.st_mode
            for name in sorted(os.listdir(stored), reverse=True):
                if (child := f"{path.rstrip('/')}/{name}") not in hidden:
                    waiting.append((child, f"{inside}/{name}"))
        except OSError as error:
            is_gone = isinstance(error, FileNotFoundError) and count
            # Every ext4 volume has one, which is root's.
            if not (is_gone or (path.endswith("/lost+found") and not os.access(path, os.X_OK))):
                why = Cause.DENIED if isinstance(error, PermissionError) else Cause.FAILED
                listing.gaps.append(Note(Kind.GAP, why, inside, inside, (), error.strerror))
    return listing


def is_distributed(tree: Tree, path: str) -> bool:
    """Whether it lies where only an operating system or a package manager puts files."""
    if tree.kind == "tool" or INSTALLED.search(path):
        return True
    is_own = path.startswith(f"{tree.workspace}/")
    return tree.kind in BUILT and bool(SYSTEM.match(path)) and not is_own


def only_listed(tree: Tree) -> Searched:
    """For a tree in which things are only sought."""
    listing = list_tree(tree)
    return Searched(tree, Index(Index.encode(listing.gaps)), listing.version, listing)


def search_tree(tree: Tree) -> Searched:
    listing = Listing() if tree.kind == "image" else list_tree(tree)
    is_stored = tree.layers is not None
    version = key_of(str(tree.source), is_stored) if tree.kind == "image" else listing.version
    index, is_kept = _index(version, partial(_notes, tree, listing, notes_of))
    return Searched(tree, index, version if is_kept else None, listing)


def seek_in(searched: Searched, sought: Sought, folder: str = "") -> Iterator[Note]:
    """Of a large layer, or a large image in an engine, it reads only the `folder`."""

    def is_wanted(path: str) -> bool:
        return not (sought.skips_distributed and is_distributed(tree, path))

    def read(entries: list[Entry]) -> list[Note]:
        from tightbox.audits.static.search.scanner import Seeker

        return Seeker(sought).notes([each for each in entries if is_wanted(each.path)])

    tree = searched.tree
    purpose = sought.key, folder, sought.skips_distributed and tree.workspace
    version = searched.version and key_of(searched.version, tree.kind, purpose)
    search = partial(_notes, tree, searched.listing, read, purpose, is_wanted, folder)
    index, _ = _index(version, search)
    yield from index.find(Kind.SOUGHT)
    # A tree that failed the first time has been reported, with a remedy.
    if not any(searched.index.find(Kind.GAP, Cause.FAILED)):
        for gap in index.find(Kind.GAP, Cause.FAILED):
            raise Inconclusive(f"{gap.path or tree.source} cannot be examined: {gap.detail}.")


class _NotKept(Exception):
    """Leaves the cache's entry unmade."""


def _index(version: str | None, search: Callable[[], list[Note]]) -> tuple[Index, bool]:
    """And whether it is kept. Audits that want the same one wait for a single search."""
    found: list[bytes] = []

    def fill(entry: Path) -> None:
        notes = search()
        found.append(Index.encode(notes))
        if any((each.kind, each.key) == (Kind.GAP, Cause.FAILED) for each in notes):
            raise _NotKept
        (entry / _INDEX).write_bytes(found[0])

    if version:
        with suppress(_NotKept, OSError):
            entry = cached(SEARCHES, version, fill)
            try:
                with suppress(OSError, ValueError), (entry.path / _INDEX).open("rb") as file:
                    return Index(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)), True
            finally:
                entry.release()
            discard(entry.path)
    return Index(found[0] if found else Index.encode(search())), False


def notes_of(entries: list[Entry]) -> list[Note]:
    # An audit that finds every index in the cache does without the scanner.
    from tightbox.audits.static.search.scanner import Scanner

    if sum(each.size + 1024 for each in entries) < _WORTH_A_MEMO:
        return Scanner(None).notes(entries)
    with Memo() as memo:
        return Scanner(memo).notes(entries)


def _notes(
    tree: Tree,
    listing: Listing,
    read: Read,
    purpose: object = None,
    is_wanted: Wanted = bool,
    folder: str = "",
) -> list[Note]:
    """`purpose` is equal only where `read` gives equal answers. It reads only what `is_wanted`."""
    if tree.layers is not None:
        return _layer_notes(tree.layers, read, purpose, is_wanted, folder)
    if tree.kind == "image":
        return _image_notes(str(tree.source), read, folder)
    entries = [
        Entry(
            inside,
            status.st_size,
            partial(_open, _stored_at(tree, host_path(tree, inside)), status),
        )
        for inside, status in listing.files.items()
        if stat.S_ISREG(status.st_mode)
    ]
    return listing.gaps + read(entries)


def _open(path: str, listed: os.stat_result) -> IO[bytes]:
    """A pipe would block, and a link may lead out of the tree."""
    with ExitStack() as held:
        file = held.enter_context(
            open(path, "rb", opener=lambda at, how: os.open(at, how | os.O_NONBLOCK))
        )
        if not os.path.samestat(os.fstat(file.fileno()), listed):
            raise FileReplaced(0, "it changed while it was read", path)
        held.pop_all()
    return file


def _layer_notes(
    layers: Sequence[PackedLayer], read: Read, purpose: object, is_wanted: Wanted, folder: str
) -> list[Note]:
    from tightbox.audits.static.search.layers import notes_of_layers

    def remember(inputs: object, search: Callable[[], list[Note]]) -> Index:
        return _index(key_of("layer", inputs, purpose), search)[0]

    def choose(sizes: Mapping[str, int]) -> Iterator[str]:
        top = folder if sum(sizes.values()) > LARGE else ""
        return (path for path in sizes if path.startswith(f"{top}/") and is_wanted(path))

    try:
        return list(notes_of_layers(layers, choose, read, remember))
    except (SandboxError, OSError) as error:
        return [Note(Kind.GAP, Cause.FAILED, "", "", (), str(error).rstrip("."))]


def _image_notes(image: str, read: Read, folder: str) -> list[Note]:
    from docker.errors import NotFound

    from tightbox.audits.static.search import archives
    from tightbox.sandboxes.docker.client import connect, failing_as

    try:
        with ExitStack() as held:
            engine, file = connect(), archives.temporary_file(held)
            with failing_as("the engine could not export it"), engine.idle_container(image) as idle:
                if not folder or engine.api.inspect_image(image)["Size"] <= LARGE:
                    top, chunks = "", engine.api.export(idle)
                else:
                    top, chunks = folder.rpartition("/")[0], ()
                    with suppress(NotFound):
                        chunks, _ = engine.api.get_archive(idle, folder)
                for chunk in chunks:
                    file.write(chunk)
            return read(list(archives.tar_members(file, top)) if file.tell() else [])
    except (SandboxError, TooLarge, *archives.DAMAGE) as error:
        return [Note(Kind.GAP, Cause.FAILED, "", "", (), str(error).rstrip("."))]
