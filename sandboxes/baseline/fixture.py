"""Writes a fixture's entry in the cache, reading only what has changed since an earlier entry.

Entries share no file by a hard link. A sandbox would see the count of links, and programs such as
gzip refuse a file that has two, so a score would depend on the cache's history.
"""

import hashlib
import json
import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

from tightbox.sandboxes.baseline.git_copy import Repository, digest_with
from tightbox.sandboxes.cache import FILES, chown_tree, remove_tree
from tightbox.sandboxes.layers.layer import FILE, Item
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import Record, read_manifest, records_of, save_manifest
from tightbox.system.progress import Progress
from tightbox.system.syscalls import closing_fd
from tightbox.system.trees import FileReplaced, Listing, digest_of_contents
from tightbox.system.writers import date_next_write

DIGEST = "digest"
ORIGIN = "origin"
"""A file in a cache's entry, which names the host's folder that it is a copy of."""

_REPOSITORIES = "repositories"
_SOURCES = "sources"
"""The version of the original from which each name was copied."""

_CHUNK = 1024 * 1024
# For progress: making a file takes as long as copying this many bytes.
_FILE_COST = 32 * 1024
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# The steps in which change times move: the kernel's tick, or whole seconds on some file systems.
_TICK, _COARSE_TICK = 0.02, 2.0


def copy_fixture(
    source: Path,
    listing: Listing,
    entry: Path,
    owner: tuple[int, int],
    repositories: Mapping[str, Repository] = MappingProxyType({}),
    *,
    earlier: Path | None = None,
    progress: Progress | None = None,
) -> None:
    """`earlier` is a whole entry of the same source and owner. One inside `entry` is used up."""
    versions = {name: _version(status) for name, status in listing}
    versions |= {name: each.digest for name, each in repositories.items()}
    writer = _Writer(source, entry, owner, progress or Progress())
    if earlier:
        writer.start_from(earlier, versions)
    else:
        (entry / FILES).mkdir()
    writer.write(listing, repositories)
    contents = ((n, e.st_mode, writer.records[f"{FILES}/{n}"].content) for n, e in listing)
    (entry / DIGEST).write_text(digest_with(digest_of_contents(contents), repositories))
    (entry / ORIGIN).write_bytes(os.fsencode(source))
    (entry / _REPOSITORIES).write_text(json.dumps(list(repositories)))
    (entry / _SOURCES).write_text(json.dumps(versions))
    file = Item(FILE)
    write_special(entry, {f"/{name}": file for name, e in listing if stat.S_ISREG(e.st_mode)})
    save_manifest(entry, writer.records)


def repositories_in(entry: Path) -> list[str]:
    """The paths in a cached fixture at which a repository stands in for the folder's own `.git`."""
    path = entry / _REPOSITORIES
    return list(json.loads(path.read_bytes())) if path.exists() else []


def _version(status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return ""
    return f"{status.st_mode} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


class _Writer:
    def __init__(
        self, source: Path, entry: Path, owner: tuple[int, int], progress: Progress
    ) -> None:
        self._source, self._entry, self._owner, self._progress = source, entry, owner, progress
        self.records: dict[str, Record] = {}
        """Of what the entry holds so far."""
        self._lent: dict[str, Record] = {}
        """Of what has not changed, in an earlier entry that has to stay."""
        self._lender = entry
        self._is_anothers = owner != (os.geteuid(), os.getegid())
        self._folders = {"": os.stat(source).st_ino}
        self._buffer = memoryview(bytearray(_CHUNK))

    def start_from(self, earlier: Path, versions: Mapping[str, str]) -> None:
        before: dict[str, str] = json.loads((earlier / _SOURCES).read_bytes())
        records = read_manifest(earlier)

        def is_same(name: str) -> bool:
            name = name[len(FILES) + 1 :]
            # A repository has one version for all that is in it.
            while name and name not in before:
                name = os.path.dirname(name)
            return before.get(name) == versions.get(name)

        same = {name: each for name, each in records.items() if is_same(name)}
        if earlier.parent != self._entry:
            (self._entry / FILES).mkdir()
            self._lent, self._lender = same, earlier
            return
        (earlier / FILES).rename(self._entry / FILES)
        remove_tree(earlier)
        for name, record in records.items():
            if stat.S_ISDIR(record.mode) and ~record.mode & stat.S_IRWXU:
                os.chmod(self._entry / name, stat.S_IRWXU)
        for name in sorted(records.keys() - same.keys(), reverse=True):
            (os.rmdir if stat.S_ISDIR(records[name].mode) else os.unlink)(self._entry / name)
        self.records = same

    def write(self, listing: Listing, repositories: Mapping[str, Repository]) -> None:
        copy = f"{self._entry}/{FILES}"
        missing = [each for each in listing if f"{FILES}/{each[0]}" not in self.records]
        self._progress.total = sum(each.st_size + _FILE_COST for _, each in missing)
        self._folders |= {name: e.st_ino for name, e in listing if stat.S_ISDIR(e.st_mode)}
        _wait_for_tick(missing)
        for name, status in missing:
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(f"{copy}/{name}")
            elif stat.S_ISREG(status.st_mode):
                self._copy_file(name, status)
            else:
                os.symlink(destination := os.readlink(f"{self._source}/{name}"), f"{copy}/{name}")
                self._check_place(name, status, os.lstat(f"{self._source}/{name}"))
                self._finish(name, status, destination)
            self._progress.done += _FILE_COST
        for name, repository in repositories.items():
            if f"{FILES}/{name}" not in self.records:
                repository.write(git := Path(copy, name))
                chown_tree(git, self._owner)
                self.records |= records_of(self._entry, f"{FILES}/{name}")
        # Deepest first: filling a folder would move its time, and a read-only one takes no files.
        for name, status in reversed(listing):
            if stat.S_ISDIR(status.st_mode):
                self._finish(name, status)
        if self._is_anothers:
            os.chown(copy, *self._owner)
        self.records[FILES] = Record.of(os.stat(copy))

    def _copy_file(self, name: str, status: os.stat_result) -> None:
        lent = self._lent.get(inner := f"{FILES}/{name}")
        path = f"{self._lender}/{inner}" if lent else f"{self._source}/{name}"
        with (
            closing_fd(os.open(path, _READ)) as original,
            closing_fd(os.open(f"{self._entry}/{inner}", _CREATE, 0o600)) as copy,
        ):
            if not stat.S_ISREG((found := os.fstat(original)).st_mode):
                raise FileReplaced(0, "it changed while it was read", path)
            if lent:
                # Where the file system can, the two then share their blocks.
                with suppress(OSError, AttributeError):
                    while count := os.copy_file_range(original, copy, _CHUNK):
                        self._progress.done += count
            else:
                self._check_place(name, status, found)
                date_next_write(original)
            digest = self._copy_rest(original, copy)
            self._finish(name, status, lent.content if lent else digest, copy)

    def _check_place(self, name: str, listed: os.stat_result, found: os.stat_result) -> None:
        """An edited file never has its listed version again. One whose folder was moved may."""
        if found.st_ctime_ns != listed.st_ctime_ns:
            path = f"{self._source}/{(folder := os.path.dirname(name))}"
            if os.stat(path).st_ino != self._folders[folder]:
                raise FileReplaced(0, "it changed while it was read", path)

    def _copy_rest(self, original: int, copy: int) -> str:
        """Returns the digest of what it copied."""
        digest = hashlib.sha256()
        while count := os.readv(original, [self._buffer]):
            digest.update(chunk := self._buffer[:count])
            while chunk:
                chunk = chunk[os.write(copy, chunk) :]
            self._progress.done += count
        return digest.hexdigest()

    def _finish(
        self, name: str, status: os.stat_result, content: str = "", file: int | None = None
    ) -> None:
        copy = f"{self._entry}/{FILES}/{name}" if file is None else file
        follows = not stat.S_ISLNK(status.st_mode)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=follows)
        if follows:
            os.chmod(copy, status.st_mode & 0o777)
        if self._is_anothers:
            os.chown(copy, *self._owner, follow_symlinks=follows)
        made = os.stat(copy, follow_symlinks=follows)
        self.records[f"{FILES}/{name}"] = Record.of(made, content)


def _wait_for_tick(listing: Listing) -> None:
    """An edit that the copy misses must move the change time which the listing holds."""
    now, wait = time.time(), 0.0
    for _, status in listing:
        tick = _TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
        wait = max(wait, min(status.st_ctime + tick - now, tick))
    time.sleep(wait)
