"""Copies a task's workspace, and its own operating system (`sandbox.rootfs`), into the cache.

A sandbox never stands on the user's own folder: edits there would show through mid-trial, and files
of another owner could not be changed.
"""

import hashlib
import lzma
import os
import tarfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.etc import add_client_settings
from tightbox.sandboxes.baseline.fixture import DIGEST, ORIGIN, copy_fixture
from tightbox.sandboxes.baseline.git_copy import Repository, digest_with, repositories_of, without
from tightbox.sandboxes.baseline.trust_stores import add_shared_stores, public_bundle
from tightbox.sandboxes.cache import FILES, Entry, cached, chown_tree, entries_like, find, take
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.helper import OWNERS, id_offset
from tightbox.sandboxes.layers.layer import (
    FILE,
    FOLDER,
    LINK,
    Item,
    Layer,
    TreeWriter,
    chunks_of,
    inside_path,
    item_of,
    write_listing,
)
from tightbox.sandboxes.layers.overlay import is_out_of_reach
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import write_manifest
from tightbox.sandboxes.stamps import folders_to_scan
from tightbox.sandboxes.userns import Identity
from tightbox.system.progress import showing
from tightbox.system.syscalls import closing_fd
from tightbox.system.trees import FileReplaced, list_files, version_of
from tightbox.system.versions import Version, listed_version, tree_version

BASE, UNDER = "base", "under"

_FIXTURES = "fixtures"
# Raise these when a fixture's or a system's entry gains a part, so that cached ones are rebuilt.
_FIXTURE_LAYOUT = 1
_LAYOUT = 1
_KERNEL_FOLDERS = ("/dev/", "/proc/", "/sys/")
_NOBODY = 65534
_RETRIES = 2
_CHUNK = 1024 * 1024


def cached_fixture(
    source: Path, owner: tuple[int, int], left_out: Collection[Path], task: Task | None = None
) -> Entry:
    """The copy is in the entry's `FILES` folder, and the digest of its content in `DIGEST`.

    Give the `task` whose workspace it is, so that its checkouts get their repositories.
    """

    def attempt() -> Entry:
        with _checking_last_copy(source, owner):
            version = tree_version(source, left_out)
            repositories = repositories_of(task, version.git_markers, left_out) if task else {}
            found = find(_FIXTURES, "".join(_key(source, owner, version, repositories)))
            return found or _build_fixture(source, owner, left_out, task)

    try:
        # An editor's files come and go as it saves.
        for _ in range(_RETRIES):
            with suppress(FileNotFoundError, FileReplaced):
                return attempt()
        return attempt()
    except OSError as error:
        raise SandboxError(
            f"The folder {source} could not be copied: {error.strerror}: {error.filename}"
        ) from error


def _checking_last_copy(source: Path, owner: tuple[int, int]) -> AbstractContextManager[None]:
    """Most likely it is the one to use, or the one to update."""
    for last in entries_like(_FIXTURES, _short(str(source), owner))[:1]:
        if folders := folders_to_scan(last):
            from tightbox.sandboxes.baseline.ahead import scanning_ahead

            return scanning_ahead(last / FILES, folders)
    return nullcontext()


def _short(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _key(
    source: Path, owner: tuple[int, int], version: Version, repositories: Mapping[str, Repository]
) -> tuple[str, str]:
    """Two halves. The first names a series of versions, and no edit changes it."""
    shown = _short(_FIXTURE_LAYOUT, sorted(version.left_out), sorted(repositories))
    state = digest_with(version.without(repositories), repositories)
    return _short(str(source), owner) + shown, state[:32]


def _build_fixture(
    source: Path, owner: tuple[int, int], left_out: Collection[Path], task: Task | None
) -> Entry:
    with showing(f"copying {source}") as progress:
        version, listing = listed_version(source, left_out)
        repositories = repositories_of(task, version.git_markers, left_out) if task else {}
        series, state = _key(source, owner, version, repositories)

        def fill(entry: Path) -> None:
            with _earlier(series, entry) as earlier:
                files = without(listing, repositories)
                copy_fixture(
                    source, files, entry, owner, repositories, earlier=earlier, progress=progress
                )

        return cached(_FIXTURES, series + state, fill)


@contextmanager
def _earlier(series: str, entry: Path) -> Iterator[Path | None]:
    """An earlier version. It is moved into `entry` unless a trial or a snapshot stands on it."""
    paths, taken = entries_like(_FIXTURES, series), entry / "earlier"
    if any(take(path, taken) for path in paths):
        yield taken
    elif lent := next(filter(None, (find(_FIXTURES, path.name) for path in paths)), None):
        try:
            yield lent.path
        finally:
            lent.release()
    else:
        yield None


def cached_own_system(source: Path, identity: Identity, left_out: Collection[Path]) -> Entry:
    """The files are in the entry's `BASE`. They keep their owners if the caller is root."""
    if source == Path("/"):
        raise SandboxError("sandbox.rootfs is /. To borrow the host's system, leave the key out.")
    try:
        listing = list_files(source, left_out)
        roots = hashlib.sha256(public_bundle().encode()).hexdigest()
        inputs = _LAYOUT, identity.system_owner, roots
        fill = partial(_copy_system, source, [name for name, _ in listing], identity)
        return cached("own-systems", version_of(source, inputs, listing), fill)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise SandboxError(
            f"sandbox.rootfs: {source} is not a whole tar file, plain or compressed with gzip, "
            "bzip2 or xz. Give such a file, or a folder."
        ) from error
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.strerror else str(error)
        raise SandboxError(f"sandbox.rootfs: {source} could not be copied: {cause}") from error


def _copy_system(source: Path, names: list[str], identity: Identity, entry: Path) -> None:
    with TreeWriter(entry / BASE, id_offset(identity) if identity.privileged else None) as writer:
        copy = _Copy(writer)
        if source.is_dir():
            _copy_folder(source, names, copy)
        else:
            _copy_tar(source, copy)
        _check_is_a_system(source, copy.items)
    listing = ascii(sorted((path, item.essence) for path, item in copy.items.items()))
    (entry / DIGEST).write_text(hashlib.sha256(listing.encode()).hexdigest())
    (entry / ORIGIN).write_bytes(os.fsencode(source))
    write_special(entry, copy.items)
    write_listing(entry / OWNERS, {p: e for p, e in copy.items.items() if e.user or e.group})
    add_defaults(entry, identity.system_owner)
    write_manifest(entry, BASE, UNDER)


def add_defaults(entry: Path, owner: tuple[int, int]) -> None:
    """They lie beneath the system's own files, so each applies only where it has none."""
    (under := entry / UNDER).mkdir()
    add_client_settings(entry / "no-host", under)
    (under / "etc/ca-certificates.conf").unlink()
    add_shared_stores(under)
    for parent, _, _ in os.walk(under):
        os.chmod(parent, 0o755)
    chown_tree(under, owner)
    entry.chmod(0o755)


class _Copy:
    def __init__(self, writer: TreeWriter) -> None:
        self._writer = writer
        self.items: Layer = {}

    def add(self, path: str, item: Item, content: Iterable[bytes] = ()) -> None:
        if self._make_room(path):
            item = item._replace(user=min(item.user, _NOBODY), group=min(item.group, _NOBODY))
            digest = self._writer.add(path, item, content)
            self.items[path] = item._replace(content=digest or item.content)

    def add_name(self, path: str, original: str) -> None:
        if original in self.items and path != original and self._make_room(path):
            self._writer.add_name(path, original)
            self.items[path] = self.items[original]

    def _make_room(self, path: str) -> bool:
        if not path or path.startswith(_KERNEL_FOLDERS):
            return False
        if is_out_of_reach(path):
            raise SandboxError(f"sandbox.rootfs holds a path that is too long: {path[:80]}...")
        # In a tar, the last of two entries with one name counts.
        if path in self.items and self.items[path].kind != FOLDER:
            self._writer.remove(path)
        return True


def _copy_folder(source: Path, names: list[str], copy: _Copy) -> None:
    with closing_fd(os.open(source, os.O_PATH)) as top:
        # A system that an ordinary user unpacked has that user in root's place.
        owner = os.fstat(top)
        for name in names:
            item = item_of(top, name, 0)
            item = item._replace(
                user=0 if item.user == owner.st_uid else item.user,
                group=0 if item.group == owner.st_gid else item.group,
            )
            if item.kind != FILE:
                copy.add(f"/{name}", item)
            elif not f"/{name}".startswith(_KERNEL_FOLDERS):
                with open(source / name, "rb") as file:
                    copy.add(f"/{name}", item, chunks_of(file.fileno(), item.size))


def _copy_tar(source: Path, copy: _Copy) -> None:
    with tarfile.open(source) as archive:
        for member in archive:
            path = inside_path(member.name)
            owner = max(member.uid, 0), max(member.gid, 0)
            item = Item(FOLDER, member.mode & 0o7777, *owner, time=int(member.mtime) * 10**9)
            if member.isdir():
                copy.add(path, item)
            elif member.issym():
                copy.add(path, item._replace(kind=LINK, mode=0o777, content=member.linkname))
            elif member.islnk():
                copy.add_name(path, inside_path(member.linkname))
            elif member.isfile() and (file := archive.extractfile(member)):
                chunks = iter(partial(file.read, _CHUNK), b"")
                copy.add(path, item._replace(kind=FILE, size=member.size), chunks)


def _check_is_a_system(source: Path, paths: Collection[str]) -> None:
    tops = {path.split("/")[1] for path in paths}
    if tops & {"bin", "usr"}:
        return
    remedy = "Its top level must be the system's /."
    if tops & {"manifest.json", "oci-layout"}:
        remedy = "It is an image in layers. Name it in sandbox.image, after docker-archive:."
    raise SandboxError(f"sandbox.rootfs: {source} has no bin or usr folder. {remedy}")
