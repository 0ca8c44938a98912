"""Finds the checkouts in a workspace whose repositories lie elsewhere, and where those are.

Such a checkout is a linked worktree, a submodule, one made with `--separate-git-dir`, or a clone
that borrows objects. Whoever wrote the workspace chose these paths, so no program is run here, and
each folder that would be read is listed for a ceiling to judge.
"""

import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.layout import WORKSPACE
from tightbox.system.versions import tree_version

GIT = ".git"
_MAX_BYTES = 1024**3
_MAX_STORES = 64
_BARE = re.compile(r"^\s*bare\s*=\s*true\s*$", re.MULTILINE | re.IGNORECASE)
_WORK_TREE = re.compile(r'^\s*worktree\s*=\s*"?(.*?)"?\s*$', re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Checkout:
    """Its paths hold no links, but for the last name of `marker`."""

    marker: Path
    """Its `.git`."""
    own: Path
    """The folder of its HEAD and index."""
    common: Path
    """The folder of its refs and settings, which worktrees share."""
    stores: tuple[Path, ...]
    """The folders of its objects."""

    @property
    def sources(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys((self.common, self.own, *self.stores)))


def find_checkouts(task: Task, names: Iterable[str]) -> dict[str, Checkout]:
    """By the path of each `.git` in the workspace, among the `names` of those that are copied."""
    top = Path(os.path.realpath(task.sandbox.workspace or ""))
    markers = [top / name for name in names if name.rpartition("/")[2] == GIT]
    found: list[Checkout] = []
    for marker in sorted(markers, key=lambda each: (len(each.parts), each)):
        if any(marker.is_relative_to(each.marker) for each in found):
            continue
        try:
            checkout = _checkout(marker)
        except (OSError, ValueError) as error:
            # Deeper down it may be a test's data. A mount may also bring what the host lacks.
            if marker.parent != top or not _leads_to_the_host(marker, task):
                continue
            raise SandboxError(
                f"{marker} leads to no git repository: {_cause(error)}. If this worktree was "
                "pruned, or its repository moved, add it again or run `git worktree repair` in "
                f"that repository. To do without git, remove {marker}."
            ) from error
        if _is_wanted(checkout, top, found):
            found.append(checkout)
    return {str(each.marker.relative_to(top)): each for each in found}


def markers_in(workspace: Path, left_out: Collection[Path]) -> Iterator[str]:
    """The `names` that matter, even if a part of the workspace is unreadable or changing."""
    with suppress(OSError):
        yield from tree_version(workspace, left_out).git_markers
        return
    for parent, folders, files in workspace.walk():
        if GIT in (*folders, *files) and not any(map((parent / GIT).is_relative_to, left_out)):
            yield str(parent.relative_to(workspace) / GIT)


def _is_wanted(checkout: Checkout, top: Path, outer: list[Checkout]) -> bool:
    def is_copied(path: Path) -> bool:
        return path.is_relative_to(top) and not any(path.is_relative_to(e.marker) for e in outer)

    # A whole path leads nowhere in the sandbox, even if it names a folder that is copied.
    is_lost = checkout.marker.parent == top and os.path.isabs(_destination(checkout.marker))
    if all(map(is_copied, checkout.sources)) and not is_lost:
        return False
    owner = _work_tree_of(checkout)
    if checkout.marker.parent != top:
        # Another worktree of the same repository may be further on.
        if any(each.common == checkout.common for each in outer):
            return False
        return owner == checkout.marker.parent and checkout.own != checkout.marker
    if owner not in (None, top):
        raise SandboxError(
            f"{checkout.marker} leads to {checkout.own}, which belongs to {owner}. "
            f"If that was moved here, run `git worktree repair` in {top}. Otherwise make this one "
            f"with `git worktree add`, or remove {checkout.marker}."
        )
    return True


def _work_tree_of(checkout: Checkout) -> Path | None:
    """The checkout that a repository says is its own. `--separate-git-dir` records none."""
    own = checkout.own
    if own == checkout.marker:
        return own.parent
    if own != checkout.common:
        return _resolve(own, os.path.dirname(read_line(own, "gitdir")))
    settings = os.fsdecode(read_file(own, "config") + b"\n" + read_file(own, "config.worktree"))
    if stated := _WORK_TREE.findall(settings):
        return _resolve(own, re.sub(r"\\(.)", r"\1", stated[-1]))
    if _BARE.search(settings):
        return own
    return own.parent if own.name == GIT else None


def _checkout(marker: Path) -> Checkout:
    own = _resolve(marker.parent, _destination(marker))
    if not read_line(own, "HEAD"):
        raise ValueError(f"{own} {'has no HEAD' if own.exists() else 'does not exist'}")
    common = _resolve(own, read_line(own, "commondir"))
    stores = [_resolve(common, "objects")]
    for store in stores:
        if not store.is_dir():
            raise ValueError(f"{store} does not exist")
        if len(stores) > _MAX_STORES:
            raise ValueError(f"it borrows objects from over {_MAX_STORES} others")
        lines = os.fsdecode(read_file(store, "info/alternates")).split("\n")
        others = (_resolve(store, line) for line in lines if line and not line.startswith("#"))
        stores += [each for each in dict.fromkeys(others) if each not in stores]
    return Checkout(marker, own, common, tuple(stores))


def _destination(marker: Path) -> str:
    if marker.is_symlink() or marker.is_dir():
        return GIT
    start, _, destination = read_line(marker.parent, GIT).partition("gitdir: ")
    if start or not destination:
        raise ValueError('it does not start with "gitdir: "')
    return destination


def _leads_to_the_host(marker: Path, task: Task) -> bool:
    try:
        written = os.readlink(marker) if marker.is_symlink() else _destination(marker)
    except (OSError, ValueError):
        return False
    workspace = task.sandbox.workdir or WORKSPACE
    inside = Path(os.path.normpath(os.path.join(workspace, written)))
    targets = (workspace, *(each.target for each in task.sandbox.mounts))
    return not any(map(inside.is_relative_to, targets))


def _resolve(base: Path, written: str) -> Path:
    return Path(os.path.realpath(base / written))


def _cause(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)


def read_file(folder: Path, name: str) -> bytes:
    """Empty if there is no such plain file. No link may lead out of the folder."""
    if not (path := _resolve(folder, name)).is_relative_to(folder):
        return b""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, _MAX_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return b""


def read_line(folder: Path, name: str) -> str:
    return os.fsdecode(read_file(folder, name)).rstrip("\r\n")
