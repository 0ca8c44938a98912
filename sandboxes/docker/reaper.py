"""The reaper is a process that removes a program's containers once the program has gone.

A container's PID 1 ends by itself when its caller does, but not while it is paused.

A program labels its containers with the name of a folder that it keeps locked. A container is an
orphan only if this user has that folder and nobody holds its lock, so no other is ever touched.
"""

import fcntl
import hashlib
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Never, TypedDict

from docker import APIClient
from docker.errors import APIError, DockerException

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.spawn import Child
from tightbox.system.ipc import Channel, ChannelClosed

LABEL = "tightbox.owner"

# The engine may still be making a container that was asked for just before the end.
_SECONDS_TO_SETTLE = 1


class _Watch(TypedDict):
    """The reaper's only request. It acts when the channel closes, and sends no event."""

    type: Literal["watch"]
    engine: str
    folder: str


class Owner:
    """This program's locked folder, whose name labels its containers, and its reaper."""

    def __init__(self, address: str) -> None:
        owners = _owners_folder(address)
        owners.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.name = os.urandom(16).hex()
        self.folder = owners / self.name
        # Locked before it has a name that would be reclaimed.
        (unnamed := owners / f".{self.name}").mkdir(mode=0o700)
        self._lock = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unnamed.rename(self.folder)
        self._reaper = Child[_Watch, Never](__name__)
        self._reaper.channel.send({"type": "watch", "engine": address, "folder": str(self.folder)})

    def new_scratch(self) -> Path:
        """A private folder, which goes with the containers at the latest."""
        return Path(tempfile.mkdtemp(dir=self.folder))

    def disown(self) -> None:
        """In a forked copy of the caller, which must not keep the containers alive."""
        self._reaper.channel.close()
        os.close(self._lock)


def reclaim_orphans(api: Any, address: str) -> None:
    """Remove the containers of programs that died together with their reapers."""
    _reclaim_unlocked(api, _owners_folder(address))


def _reclaim_unlocked(api: Any, owners: Path) -> None:
    for folder in owners.glob("[!.]*"):
        with suppress(BlockingIOError, FileNotFoundError):
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _reclaim(api, folder)
            finally:
                os.close(lock)


def _reclaim(api: Any, folder: Path) -> None:
    """The folder stays for as long as any of its containers does."""
    own = {"label": f"{LABEL}={folder.name}"}
    for container in api.containers(all=True, filters=own):
        remove_container(api, container["Id"])
    if not api.containers(all=True, filters=own):
        with suppress(OSError):
            remove_tree(folder)


def remove_container(api: Any, container: str) -> None:
    """With its anonymous volumes. One that resists is left for the reaper."""
    with suppress(APIError, DockerException, OSError):
        api.remove_container(container, v=True, force=True)


def _owners_folder(address: str) -> Path:
    # A home folder may be shared between machines.
    engine = hashlib.sha256(os.fsencode(f"{socket.gethostname()} {address}")).hexdigest()[:16]
    return cache_folder() / "container-owners-1" / engine


def main() -> None:
    # Whoever reads the caller's errors must not have to wait for this process.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    caller = Channel[Never, _Watch](os.dup(sys.stdin.fileno()))
    request, _ = caller.receive()
    with suppress(ChannelClosed):
        caller.receive()
    time.sleep(_SECONDS_TO_SETTLE)
    _reclaim(api := APIClient(request["engine"], "auto"), folder := Path(request["folder"]))
    # An audit's lab that had to be killed took its own reaper with it.
    _reclaim_unlocked(api, folder.parent)


if __name__ == "__main__":
    main()
