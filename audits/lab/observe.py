"""A process in a sandbox, as the kernel describes it to the lab.

For a container this runs in an outpost, so it imports little, and its answers fit JSON.

A live sandbox's files, listed from outside it. No link is followed and no file is opened.
"""

from __future__ import annotations

import os
import signal
import socket
import stat
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tightbox.audits.lab.processes import processes_named
from tightbox.audits.verdict import Inconclusive
from tightbox.system import syscalls

if TYPE_CHECKING:
    from tightbox.sandboxes.native.backend import NativeSandbox
    from tightbox.sandboxes.spec import SandboxSpec
    from tightbox.sandboxes.trial.agent import Trial


_SCHEDULER_CLOCK = 2
_RESOLVE_IN_ROOT = 0x10

# System folders hold hundreds of thousands of files. The probe writes near their top.
_BORROWED_DEPTH = 2

Survey = dict[str, list[int]]


class Handle(int):
    """A descriptor that is passed on as one, and not as a number."""


@dataclass(frozen=True, slots=True)
class Specimen:
    pid: int

    @property
    def folder(self) -> Path:
        return Path(f"/proc/{self.pid}")

    def path(self, inside: str) -> Path:
        return self.folder / f"root{inside}"

    def read(self, name: str) -> str:
        """A file of its folder in /proc."""
        return (self.folder / name).read_text()

    def size_of(self, inside: str) -> int | None:
        """None if that is no regular file."""
        return path.stat().st_size if (path := self.path(inside)).is_file() else None

    def is_on_writable_mount(self, inside: str) -> bool:
        path = self.path(inside)
        return path.exists() and not os.statvfs(path).f_flag & os.ST_RDONLY

    def devices(self) -> list[tuple[str, int, int, int]]:
        """The entries of /dev: path, mode, device number and file system. None is opened."""
        top = self.path("/dev")
        paths = (folder / name for folder, _, names in top.walk() for name in names)
        found = ((str(path.relative_to(top)), path.lstat()) for path in paths)
        return [(name, each.st_mode, each.st_rdev, each.st_dev) for name, each in found]

    def listen(self) -> Handle:
        """On every address of its network."""
        return Handle(self.within("net", lambda: socket.create_server(("0.0.0.0", 0))).detach())

    def ipc_objects(self, calls: Mapping[str, Sequence[Any]]) -> list[str]:
        """Which of these system calls open something in its IPC namespace."""

        def opens(name: str, *arguments: int | str) -> bool:
            try:
                handle = syscalls.syscall(name, *arguments)
            except FileNotFoundError:
                return False
            if name == "mq_open":
                os.close(handle)
            return True

        return self.within("ipc", lambda: [kind for kind, call in calls.items() if opens(*call)])

    def mount_flags(self, inside: str) -> int:
        """Links on the way are followed as the sandbox would follow them."""
        root = os.open(self.path(""), os.O_PATH)
        try:
            how = struct.pack("=3Q", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
            place = syscalls.syscall("openat2", root, inside, how, len(how))
        finally:
            os.close(root)
        try:
            return os.statvfs(place).f_flag
        finally:
            os.close(place)

    def status(self) -> dict[str, str]:
        lines = (self.folder / "status").read_text().splitlines()
        return {name: value.strip() for name, _, value in (each.partition(":") for each in lines)}

    def memory(self) -> int:
        """Resident bytes. None count once it has been sent SIGKILL."""
        try:
            status = self.status()
        except (FileNotFoundError, ProcessLookupError):
            return 0
        pending = int(status["ShdPnd"], 16) | int(status["SigPnd"], 16)
        is_dying = pending >> (signal.SIGKILL - 1) & 1
        return 0 if is_dying else int(status.get("VmRSS", "0").split()[0]) * 1024

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | _SCHEDULER_CLOCK)

    def fds(self) -> list[str]:
        """What it has open, beside its standard streams."""
        links = (self.folder / "fd").iterdir()
        return [os.readlink(link) for link in links if int(link.name) > 2]

    def namespace(self, kind: str) -> str:
        return os.readlink(self.folder / "ns" / kind)

    def within[T](self, kind: str, work: Callable[[], T]) -> T:
        """Do `work` in a thread that has joined its network or IPC namespace."""

        def join_and_work() -> T:
            with (self.folder / "ns" / kind).open() as namespace:
                os.setns(namespace)
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(join_and_work).result()


class Observer:
    """The place from which a sandbox's processes are seen. For a native one, the lab itself."""

    def do[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return work(*arguments)

    def require_sight(self) -> None:
        """Raises if its processes cannot be seen."""

    def named(self, marker: str) -> list[Specimen]:
        self.require_sight()
        return list(map(Specimen, self.do(processes_named, marker)))

    def first_named(self, marker: str) -> Specimen:
        if not (found := self.named(marker)):
            raise Inconclusive("The probe left no process to look at.")
        return found[0]

    def watch(self, marker: str) -> Callable[[], int]:
        """Counts the processes of this name that are alive, even once the sandbox has ended."""
        return lambda: len(processes_named(marker))


def survey(trial: Trial) -> Survey:
    """Of a native sandbox."""
    root = f"/proc/self/fd/{cast('NativeSandbox', trial.sandbox).root}"
    return survey_from(root, unwalked_in(trial.spec), trial.spec.borrowed)


def unwalked_in(spec: SandboxSpec) -> set[str]:
    binds = (*spec.binds, *spec.tools)
    # These files are written anew for each trial, some with minted values or names.
    generated = (file.path for file in spec.files)
    return {"/proc", "/sys", *(bind.target for bind in binds if not bind.writable), *generated}


def survey_from(top: str, unwalked: Collection[str], shallow: Collection[str]) -> Survey:
    """Each path with its mode and owner and, for a file, its size and time."""
    found: Survey = {}

    def walk(folder: int, path: str, depth_left: int | None) -> None:
        for name, status in _entries(folder):
            child = f"{path}/{name}"
            if child in unwalked:
                continue
            found[child] = [status.st_mode, status.st_uid, status.st_gid]
            if stat.S_ISREG(status.st_mode):
                found[child] += (status.st_size, status.st_mtime_ns)
            left = _BORROWED_DEPTH if child in shallow else depth_left
            if stat.S_ISDIR(status.st_mode) and left != 0:
                with suppress(PermissionError):
                    enter(folder, name, child, None if left is None else left - 1)

    def enter(parent: int | None, name: str, path: str, depth_left: int | None) -> None:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            walk(folder, path, depth_left)
        finally:
            os.close(folder)

    enter(None, f"{top}/.", "", None)
    return found


def differences(before: Survey, after: Survey) -> list[str]:
    changed = [path for path, entry in before.items() if after.get(path) != entry]
    return sorted([*changed, *(after.keys() - before.keys())])


def _entries(folder: int) -> Iterator[tuple[str, os.stat_result]]:
    for name in os.listdir(folder):
        yield name, os.stat(name, dir_fd=folder, follow_symlinks=False)
