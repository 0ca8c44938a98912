"""The two jobs that read a packed layer: one lists it, and the other writes its files.

Each runs in a file helper that has first confined itself to one folder, with no network, no rights
on the host and bounded memory.
"""

import errno
import os
import resource
import signal
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyseccomp import ALLOW, ERRNO, SyscallFilter

from tightbox.sandboxes.images.archive import NOBODY, Member, members_of
from tightbox.sandboxes.images.image import ImageError, PackedLayer
from tightbox.sandboxes.images.tree import Listed, Origin
from tightbox.sandboxes.init.command import KEPT_CAPABILITIES
from tightbox.sandboxes.layers.helper import FileJob
from tightbox.sandboxes.layers.layer import FILE, FOLDER, ZEROS, Item, TreeWriter
from tightbox.sandboxes.spec import GIB, MIB, size_text
from tightbox.sandboxes.userns import Identity, enter_user_namespace, is_mapped
from tightbox.system import syscalls

_MAX_MEMORY = 4 * GIB
_MAX_LIST = 256 * MIB
_TABLES, _MAX_TABLE = ("/passwd", "/group"), MIB
# Beyond the first figure, no real layer takes so many times its packed size. Zeros do not count.
_FREE_GROWTH, MAX_RATIO = 2 * GIB, 200
# ext4 keeps a file's attributes in one block, and calls the disk full if they need more.
_SURE_ATTRIBUTES = 512
# Files, memory and the answer to the supervisor. No program, socket, process or signal.
_CALLS = """
    read pread64 write lseek close dup fcntl ioctl fstat newfstatat statx openat openat2 ftruncate
    mkdirat mknodat symlinkat linkat fchownat fchmodat utimensat lsetxattr
    brk mmap mremap munmap mprotect madvise futex getpid getrandom clock_gettime
    rt_sigreturn rt_sigprocmask memfd_create sendmsg poll ppoll exit exit_group
"""


@dataclass(frozen=True)
class ListLayer(FileJob[list[Any]]):
    """Returns the fields of each member's `Listed`."""

    blob: Path
    layer: PackedLayer
    folder: Path
    """An empty one, to be confined to."""

    def run(self, handles: Mapping[str, int]) -> list[Any]:
        listed, names, stored = [], 0, 0
        with self.blob.open("rb") as blob:
            if os.fstat(blob.fileno()).st_size != self.layer.size:
                raise ImageError(f"Its layer {self.layer.digest} has another size than is stated.")
            room = room_for([self.layer])
            confine(self.identity, self.folder)
            for member in members_of(blob, self.layer):
                listed.append(each := _listed(member, room - stored))
                stored += each.stored
                names += len(f"{each.path}{each.item.content}{each.original}{each.text}")
                if stored > room or names > _MAX_LIST:
                    cause = f"its names come to over {size_text(_MAX_LIST)}"
                    if stored > room:
                        cause = f"it expands to over {MAX_RATIO} times its size"
                    raise ImageError(f"Its layer {self.layer.digest} is refused: {cause}.")
        return listed


def room_for(layers: Iterable[PackedLayer]) -> int:
    """How many bytes they may take unpacked. A layer that is repeated earns nothing more."""
    return _FREE_GROWTH + MAX_RATIO * sum({each.digest: each.size for each in layers}.values())


def _listed(member: Member, room: int) -> Listed:
    is_table = member.path.endswith(_TABLES) and 0 < member.item.size <= _MAX_TABLE
    stored, text = sum(map(len, member.attributes.values())), None
    for chunk in member.content:
        if is_table and b"\0" not in chunk:
            text = chunk.decode(errors="replace")
        if (stored := stored + len(chunk) * (chunk != ZEROS)) > room:
            break
    return Listed(member.path, member.item, member.original, stored, text)


@dataclass(frozen=True)
class UnpackLayer(FileJob[None]):
    """Writes one layer of an overlay, with its owners and whiteouts."""

    blobs: Mapping[int, tuple[Path, PackedLayer]]
    """By layer: its own, and any that holds a file to which it gives a new name."""
    items: list[tuple[str, Item, Origin | None]]
    top: Path

    def run(self, handles: Mapping[str, int]) -> None:
        with ExitStack() as held:
            blobs = {n: held.enter_context(path.open("rb")) for n, (path, _) in self.blobs.items()}
            writer = held.enter_context(TreeWriter(self.top, 0))
            confine(self.identity, self.top)
            waiting: dict[Origin | None, list[tuple[str, Item]]] = {}
            for path, listed, origin in self.items:
                item = self._with_mapped_owner(listed)
                if item.kind != FILE:
                    writer.add(path, item)
                waiting.setdefault(origin, []).append((path, item))
            for layer, blob in blobs.items():
                for number, member in enumerate(members_of(blob, self.blobs[layer][1])):
                    _write(writer, member, waiting.get(Origin(layer, number), ()))

    def _with_mapped_owner(self, item: Item) -> Item:
        if max(item.user, item.group) <= NOBODY:
            return item
        return item._replace(
            user=item.user if is_mapped(item.user, self.identity.users) else NOBODY,
            group=item.group if is_mapped(item.group, self.identity.groups) else NOBODY,
        )


def _write(writer: TreeWriter, member: Member, names: Iterable[tuple[str, Item]]) -> None:
    first = None
    for path, item in names:
        if first:
            writer.add_name(path, first)
        elif item.kind in (FILE, FOLDER):
            if item.kind == FILE:
                writer.add(first := path, item, _at_most(member, item.size))
            _set_attributes(path, member.attributes)


def _set_attributes(path: str, attributes: Mapping[str, bytes]) -> None:
    """Those that the cache's file system can hold."""
    is_large = len(str(attributes)) > _SURE_ATTRIBUTES
    unfit = errno.EOPNOTSUPP, errno.E2BIG, errno.ERANGE, *[errno.ENOSPC] * is_large
    for name, value in attributes.items():
        with syscalls.suppress_errno(*unfit):
            os.setxattr(path, name, value, follow_symlinks=False)


def _at_most(member: Member, size: int) -> Iterable[bytes]:
    """A blob that has changed since it was listed fails its digest, but only at its end."""
    return member.content if member.item.size == size else ()


def confine(identity: Identity, folder: Path) -> None:
    """From now this process is root of a user namespace, and `folder` is all that it can name."""
    calls = _allowed_calls()
    os.chdir(folder)
    if identity.privileged:
        os.chown(".", *identity.system_owner)
        enter_user_namespace(identity)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        # A change of user clears it.
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWIPC | os.CLONE_NEWNS)
    os.chroot(".")
    # Python must never load code from the layer.
    sys.meta_path.clear()
    sys.path.clear()
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (min(_MAX_MEMORY, hard % 2**63),) * 2)
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    syscalls.capset(KEPT_CAPABILITIES)
    calls.load()


def _allowed_calls() -> SyscallFilter:
    calls = SyscallFilter(ERRNO(errno.ENOSYS))
    for name in _CALLS.split():
        # Each architecture lacks some.
        with suppress(OSError):
            calls.add_rule(ALLOW, name)
    return calls
