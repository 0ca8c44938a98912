"""Lets the workload rename the folders that it started with.

An overlay answers EXDEV for a folder of a lower layer, unless it may redirect folders, which it may
not in a user namespace. So every rename waits for PID 1, which rebuilds such a folder in the upper
layer. The call itself is then made by the kernel, with the caller's own rights.

The work is done in a thread of PID 1, which the workload cannot kill or stop half-way.
"""

import _thread
import errno
import functools
import os
import signal
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

from tightbox.sandboxes.init.callers import path_of, status_of
from tightbox.sandboxes.init.listener import Call
from tightbox.sandboxes.init.rebuild import Rebuild, is_lower
from tightbox.system import syscalls
from tightbox.system.syscalls import closing_fd

# For the old name and the new: the arguments that hold the folder, if any, and the path.
RENAME_CALLS = {
    "rename": ((None, 0), (None, 1)),
    "renameat": ((0, 1), (2, 3)),
    "renameat2": ((0, 1), (2, 3)),
}

# Each holds two descriptors, and PID 1 needs some left to start commands and watch the limits.
_MAX_WAITING = 128
_SECONDS_TO_STOP = 1.0
_SECONDS_BETWEEN_CHECKS = 0.01

type _Place = tuple[int, str]
"""A folder's descriptor, and a name in it."""


class Renames:
    def __init__(self) -> None:
        self._began = time.time_ns()
        self._waiting: SimpleQueue[tuple[Call, ExitStack, list[_Place]]] = SimpleQueue()
        self._working = _thread.allocate_lock()
        self._worker = 0
        self._is_awaited = False
        self.is_paused = False
        """Set while signals hold the workload still, since a move ends by waking it."""

    def start(self) -> None:
        _thread.start_new_thread(self._work, ())

    @contextmanager
    def settled(self, meanwhile: Callable[[], object]) -> Iterator[None]:
        """No file is on its way while the block runs. It waits for one rename at most."""
        self._is_awaited = True
        while not self._working.acquire(timeout=_SECONDS_BETWEEN_CHECKS):
            meanwhile()
        self._is_awaited = False
        try:
            yield
        finally:
            self._working.release()

    def handle(self, call: Call) -> None:
        """Runs in the listener's thread, for every rename."""
        # The worker is under the same filter, and must never wait for itself.
        if call.thread == self._worker:
            call.proceed()
            return
        # The caller may end meanwhile, and its status be cut short.
        with suppress(OSError, LookupError):
            flags = call.arguments[4] if call.name == "renameat2" else 0
            old, new = RENAME_CALLS[call.name]
            source = path_of(call, *old)
            if flags & syscalls.RENAME_EXCHANGE or stat.S_ISDIR(os.lstat(source).st_mode):
                with ExitStack() as held:
                    places = [_open_place(each, held) for each in (source, path_of(call, *new))]
                    lower = _lower_folders(call, places, flags)
                    if lower and self._waiting.qsize() < _MAX_WAITING:
                        self._waiting.put((call, held.pop_all(), lower))
                        return
        call.proceed()

    def _work(self) -> None:
        self._worker = _thread.get_native_id()
        while True:
            call, held, folders = self._waiting.get()
            try:
                with held, self._turn():
                    for parent, name in folders:
                        self._rebuild(call, parent, name)
            except (OSError, RecursionError, MemoryError) as error:
                # For any other cause the kernel's EXDEV stands, on which programs copy instead.
                if (code := getattr(error, "errno", 0)) in (errno.ENOSPC, errno.EDQUOT):
                    call.fail(code)
                    continue
            call.proceed()

    def _rebuild(self, call: Call, parent: int, name: str) -> None:
        @functools.cache
        def stop_others() -> None:
            stopped.enter_context(_others_stopped(call.thread))

        def check() -> None:
            if not call.is_waiting():
                raise InterruptedError
            # A pause may be waiting, which a long rename must not put off for the rest.
            if self._is_awaited:
                stop_others()

        with ExitStack() as stopped:
            rebuild = Rebuild(parent, name, check)
            rebuild.prepare(self._began)
            stop_others()
            rebuild.move()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        while True:
            with self._working:
                if not (self._is_awaited or self.is_paused):
                    yield
                    return
            time.sleep(_SECONDS_BETWEEN_CHECKS)


def _open_place(path: bytes, held: ExitStack) -> _Place:
    folder, name = os.path.split(path)
    parent = held.enter_context(closing_fd(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)))
    return parent, os.fsdecode(name)


def _lower_folders(call: Call, places: list[_Place], flags: int) -> list[_Place]:
    """Those that stand in the way of a rename which could otherwise succeed."""
    is_overlay = syscalls.file_system_type(places[0][0]) == syscalls.OVERLAYFS_SUPER_MAGIC
    if not is_overlay or any(name in ("", ".", "..") for _, name in places):
        return []
    parents = [os.fstat(parent) for parent, _ in places]
    old, new = entries = [_status(*place) for place in places]
    if (
        parents[0].st_dev != parents[1].st_dev
        or (new and flags & syscalls.RENAME_NOREPLACE)
        or (new and old and os.path.samestat(old, new))
        or not all(map(_permission_of(call.thread), parents, entries))
    ):
        return []
    moved = list(zip(places, entries, strict=True))[: 2 if flags & syscalls.RENAME_EXCHANGE else 1]
    return [
        place
        for place, entry in moved
        if entry and stat.S_ISDIR(entry.st_mode) and entry.st_dev == parents[0].st_dev
        if is_lower(*place)
    ]


def _status(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    return None


def _permission_of(thread: int) -> Callable[[os.stat_result, os.stat_result | None], bool]:
    """Whether it may change an entry of a folder. This only spares work: the kernel decides."""
    fields = status_of(thread)
    user, groups = int(fields[b"Uid"][3]), set(map(int, fields[b"Gid"][3:] + fields[b"Groups"]))

    def may_change(folder: os.stat_result, entry: os.stat_result | None) -> bool:
        if user in (0, folder.st_uid):
            return not user or folder.st_mode & 0o300 == 0o300
        if entry and folder.st_mode & stat.S_ISVTX and entry.st_uid != user:
            return False
        return folder.st_mode >> (3 if folder.st_gid in groups else 0) & 0o3 == 0o3

    return may_change


@contextmanager
def _others_stopped(caller: int) -> Iterator[None]:
    """A writer that missed its file would make another of that name.

    Parents stop first and go on last, so that no shell sees its job stopped.
    """
    stopped: list[int] = []
    seen = {caller}
    deadline = time.monotonic() + _SECONDS_TO_STOP
    try:
        while time.monotonic() < deadline and (new := [e for e in _threads() if e[1] not in seen]):
            for process, thread in new:
                seen.add(thread)
                with suppress(OSError):
                    if _state(thread) not in b"TtZ":
                        syscalls.syscall("tgkill", process, thread, signal.SIGSTOP)
                        stopped.append(process)
                        # One that waits in the kernel, as for a rename, stops when that ends.
                        while _state(thread) in b"RS" and time.monotonic() < deadline:
                            time.sleep(0.0001)
        yield
    finally:
        for process in reversed(stopped):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGCONT)


def _threads() -> Iterator[tuple[int, int]]:
    """Each with its process, oldest first."""
    for process in sorted(int(name) for name in os.listdir("/proc") if name.isdigit())[1:]:
        with suppress(OSError):
            yield from [(process, int(each)) for each in os.listdir(f"/proc/{process}/task")]


def _state(thread: int) -> bytes:
    with open(f"/proc/{thread}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1] or b"Z"
