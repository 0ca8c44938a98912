"""One sandbox's room on disk, as the supervisor holds it: a volume, or a folder of the host."""

import asyncio
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.spec import GIB, MIB, VOLUME, File, ResolvedLimits
from tightbox.sandboxes.storage.place import Place
from tightbox.sandboxes.storage.reclaim import new_name
from tightbox.sandboxes.storage.volume import make_volume
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.userns import Identity
from tightbox.system.ipc import close_all, readable
from tightbox.system.syscalls import suppress_errno

# Bytes and files for what tightbox itself puts in a volume. PID 1 takes up what is left of it.
_OWN_SHARE = 32 * MIB, 1024
_GRADERS_SHARE = GIB, 16384
_SECONDS_TO_RECLAIM = 0.5

type Shape = tuple[int, int]
"""The bytes and files that a volume must hold."""


def shape_for(limits: ResolvedLimits, files: Iterable[File] = (), *, is_grader: bool) -> Shape:
    """tightbox's own `files` seldom change it, so a volume can be made before they are known."""
    size, count = _GRADERS_SHARE if is_grader else _OWN_SHARE
    size = max(size, 2 * sum(len(file.content) for file in files))
    return size + limits.disk, count + limits.files


@dataclass(frozen=True, slots=True)
class Room:
    place: Path
    handles: dict[str, int]
    """For the process that builds the sandbox."""
    folder: str | None = None
    _lock: int | None = None
    """While it is held, no sweep removes the folder."""

    @classmethod
    def take(cls, place: Place, shape: Shape) -> Self:
        with _explained(place.folder):
            if place.mechanism != VOLUME:
                return cls(place.folder, {}, *_locked_folder(place.folder))
            volume, image = make_volume(place.folder, *shape)
            return cls(place.folder, {"volume": volume, "image": image})

    def give_to(self, identity: Identity) -> None:
        owner = identity.system_owner if identity.privileged else (-1, os.getegid())
        with _explained(self.place):
            _make_plain(self.folder or f"/proc/self/fd/{self.handles['volume']}", owner)

    def close(self) -> None:
        close_all([*self.handles.values(), *([] if self._lock is None else [self._lock])])

    async def give_back(self, supervisor: Supervisor) -> None:
        """A child of the fork server does the work, and goes on alone if that takes long."""
        # Whoever closes a volume last waits for the disk, so the child waits for us to close it.
        closed, closing = os.pipe()
        try:
            child = supervisor.reclaim(str(self.place), {"closed": closed, **self.handles})
        finally:
            self.close()
            close_all([closed, closing])
        try:
            # A volume leaves nothing that anyone could find meanwhile.
            if self.folder:
                with suppress(TimeoutError):
                    await asyncio.wait_for(readable(child.fileno()), _SECONDS_TO_RECLAIM)
        finally:
            child.close()


@contextmanager
def _explained(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(
            f"No room for the sandbox could be made in {place}: {error.strerror}. "
            'Check that disk, or give the task "storage: memory".'
        ) from error


def _locked_folder(place: Path) -> tuple[str, int]:
    while True:
        os.mkdir(folder := str(place / new_name()))
        # Until it is locked, a sweep may take it for one that was left behind.
        with suppress(FileNotFoundError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.isdir(folder):
                return folder, lock
            os.close(lock)


def _make_plain(folder: str, owner: tuple[int, int]) -> None:
    """Files inside must not inherit the host's groups or rules of access."""
    for kind in ("default", "access"):
        with suppress_errno(errno.ENODATA, errno.EOPNOTSUPP):
            os.removexattr(folder, f"system.posix_acl_{kind}")
    os.chmod(folder, 0o755)
    os.chown(folder, *owner)
