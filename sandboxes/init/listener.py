"""Serves the system calls that the seccomp filter passes to PID 1.

A chain of filters can have one listener, so every feature that watches calls adds a handler here.
A handler may prepare for a call, refuse it, or do a harmless part of it. Nothing that it reads
decides whether the call proceeds: the caller can change its memory at any time.

Until a call has been received, a signal can interrupt it. So the listener has a thread of its own,
which asks to run soon, and a handler that needs long hands its call on.
"""

import _thread
import errno
import fcntl
import os
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tightbox.system import syscalls

OWN_THREADS = (1, 2, 3)
"""The ids of a native PID 1's threads: its loop, the one that rebuilds folders, and this one."""

_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_RECEIVE, _SEND, _ID_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_MAX_PATH = 4096
_MAX_NAME = 512


@dataclass(slots=True)
class Call:
    """A system call whose thread waits for an answer."""

    name: str
    arguments: list[int]
    thread: int
    _listener: int
    _id: int

    def proceed(self) -> None:
        """The kernel then judges and makes the call, as if nobody had looked."""
        self._answer(0, _CONTINUE)

    def fail(self, code: int) -> None:
        self._answer(-code, 0)

    def succeed(self) -> None:
        self._answer(0, 0)

    def is_waiting(self) -> bool:
        with suppress(OSError):
            fcntl.ioctl(self._listener, _ID_VALID, struct.pack("=Q", self._id))
            return True
        return False

    def text(self, argument: int) -> bytes:
        """The path that an argument points to."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            # Some processors keep a tag in a pointer's top byte.
            found = os.pread(memory, _MAX_PATH, self.arguments[argument] & (2**56 - 1))
        finally:
            os.close(memory)
        return found.partition(b"\0")[0]

    def program(self) -> str:
        """The name that the caller was started by, which it can forge."""
        with suppress(OSError), open(f"/proc/{self.thread}/cmdline", "rb") as file:
            return file.read(_MAX_NAME).partition(b"\0")[0].decode(errors="replace")
        return ""

    def _answer(self, error: int, flags: int) -> None:
        # The caller may have been killed.
        with suppress(OSError):
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, 0, error, flags))


type Handler = Callable[[Call], None]
"""Sees to it that the call is answered, and raises nothing."""


class Listener:
    """Gives each call to the handler of its name."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = {
            syscalls.syscall_number(name): (name, handler) for name, handler in handlers.items()
        }

    def start(self, fd: int) -> None:
        # From Linux 6.6 the two threads then hand one processor to each other.
        with suppress(OSError):
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)
        # It blocks no signal: the kernel spares PID 1 only from those that are not blocked.
        _thread.start_new_thread(self._serve, (fd,))

    def _serve(self, fd: int) -> None:
        with suppress(OSError):
            syscalls.ask_for_short_slices()
        while True:
            received = bytearray(_NOTIFICATION.size)
            try:
                fcntl.ioctl(fd, _RECEIVE, received)
            except OSError as error:
                if error.errno in (errno.EINTR, errno.ENOENT):
                    continue
                raise
            key, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
            name, handler = self._handlers[number]
            handler(Call(name, arguments, thread, fd, key))
