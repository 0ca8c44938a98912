"""Bytes are copied here between this process's standard streams and a command's.

The command never gets our fds: through them it could reopen a host file, or type into the
caller's terminal. Threads do the copying, so a reader that stalls cannot hold up the time limit.
"""

import errno
import math
import os
import queue
import select
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from tightbox.evidence.screen import ScreenFilter
from tightbox.sandboxes.init_client import Process
from tightbox.sandboxes.trial.output import OutputScan

_CHUNK = 64 * 1024
_CHUNKS_AHEAD = 4
_MAX_CHUNKS_IN_A_PIPE = 4096
_LINE_SECONDS = 0.05
# Ends any colour or character set that the command left to hide our line.
_PLAIN_TEXT = b"\x1b[0m\x1b(B\x0f"


class Meter:
    """Holds the two outputs together to their limit, and keeps the end of each."""

    def __init__(self, room: float, on_excess: Callable[[], object]) -> None:
        self._room = room
        self._on_excess = on_excess
        self._lock = threading.Lock()
        self.tails = [b"", b""]

    def admit(self, stream: int, data: bytes) -> bytes:
        """The part of `data` that is within the limit."""
        with self._lock:
            room, self._room = self._room, self._room - len(data)
        if room < len(data):
            data = data[: max(int(room), 0)]
            if room >= 0:
                self._on_excess()
        self.tails[stream] = (self.tails[stream] + data)[-_CHUNK:]
        return data


class Streams:
    """Passes a command's streams through, and puts tightbox's own lines between its lines."""

    def __init__(self, *, stdout_to_stderr: bool) -> None:
        self._stdout = 2 if stdout_to_stderr else 1
        # A job in the background that read its terminal would be stopped.
        self._may_read = not os.isatty(0) or _is_in_foreground()
        interactive = self._may_read and os.isatty(0) and os.isatty(self._stdout)
        self.terminal = (interactive, interactive, interactive and os.isatty(2))
        self._saved_modes: list[Any] | None = None
        self._pty: int | None = None
        self._readers: list[threading.Thread] = []
        self._writers: list[threading.Thread] = []
        self._rooms: list[threading.Semaphore] = []
        self._stderr = threading.Condition()
        self._mid_line = False
        self.meter = Meter(math.inf, lambda: None)
        self.lost_output: str | None = None
        """Why some of the command's output could not be passed on, if so."""
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._line_writer = _in_thread(self._write_lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_terminal()
        self._lines.put(None)
        self._line_writer.join()

    def say(self, line: str) -> None:
        """Put a line of tightbox's own on stderr."""
        self._lines.put(line)

    def size(self) -> tuple[int, int]:
        return termios.tcgetwinsize(0) if self.terminal[0] else (24, 80)

    def resize(self) -> None:
        if self._pty is not None:
            with suppress(termios.error):
                termios.tcsetwinsize(self._pty, self.size())

    def attach(
        self,
        process: Process,
        new_scan: Callable[[], OutputScan],
        admits: Callable[[bytes], bool] = lambda _: True,
    ) -> None:
        """`admits` is asked, in another thread, about each piece of input."""
        if self.terminal[0]:
            self._pty = os.dup(process.stdin)
            # Every key, Ctrl-C too, then goes to the sandbox's terminal as it is.
            self._saved_modes = tty.setraw(0, termios.TCSANOW)
        if self._may_read:
            _in_thread(lambda: self._copy_input(process.stdin, admits))
        else:
            os.close(process.stdin)
        self._copy_output(process.stdout, self._stdout, new_scan(), 0)
        if self.terminal[2]:
            os.close(process.stderr)
        else:
            self._copy_output(process.stderr, 2, new_scan(), 1)

    def read_to_end(self) -> None:
        """Once the sandbox is gone: scan what its pipes still hold, however slow our reader is."""
        for room in self._rooms:
            room.release(_MAX_CHUNKS_IN_A_PIPE)
        for thread in self._readers:
            thread.join()

    def detach(self) -> None:
        """Wait until the last of the output has been passed on."""
        for thread in self._writers:
            thread.join()
        self._restore_terminal()

    def _restore_terminal(self) -> None:
        if self._saved_modes is not None:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._saved_modes)
            self._saved_modes = None

    def _copy_input(self, target: int, admits: Callable[[bytes], bool]) -> None:
        with suppress(OSError):
            while (data := _read(0)) and admits(data):
                _write(target, data)
        os.close(target)

    def _copy_output(self, source: int, target: int, scan: OutputScan, stream: int) -> None:
        """One thread reads and scans, and another writes, which may take for ever."""
        chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        room = threading.Semaphore(_CHUNKS_AHEAD)
        unwanted = threading.Event()

        def read() -> None:
            with suppress(OSError):
                while room.acquire() and not unwanted.is_set() and (data := _read(source)):
                    scan.see(data)
                    if data := self.meter.admit(stream, data):
                        chunks.put(data)
                    else:
                        room.release()
            scan.see(b"")
            # If our own reader has left, this passes that on to the command.
            os.close(source)
            chunks.put(b"")

        def write() -> None:
            screen = ScreenFilter() if os.isatty(target) else None
            while data := chunks.get():
                shown = screen.feed(data) if screen else data
                if shown and not unwanted.is_set() and not self._write_output(target, shown):
                    unwanted.set()
                room.release()

        self._rooms.append(room)
        self._readers.append(_in_thread(read))
        self._writers.append(_in_thread(write))

    def _write_output(self, target: int, data: bytes) -> bool:
        try:
            if not os.path.sameopenfile(target, 2):
                _write(target, data)
                return True
            with self._stderr:
                _write(target, data)
                self._mid_line = not data.endswith(b"\n")
                self._stderr.notify()
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.lost_output = error.strerror
            return False
        return True

    def _write_lines(self) -> None:
        on_terminal = os.isatty(2)
        start, end = (_PLAIN_TEXT, b"\r\n") if on_terminal else (b"", b"\n")
        while (line := self._lines.get()) is not None:
            with self._stderr, suppress(OSError):
                # Some programs write a line a letter at a time.
                self._stderr.wait_for(lambda: not self._mid_line, _LINE_SECONDS)
                _write(2, start + end * self._mid_line + line.encode(errors="replace") + end)
                self._mid_line = False


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        # Not our controlling terminal, so job control does not apply.
        return True


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


# A caller may have left its streams non-blocking.


def _read(source: int) -> bytes:
    while True:
        try:
            return os.read(source, _CHUNK)
        except BlockingIOError:
            select.select([source], [], [])
        except OSError as error:
            # This is how a terminal ends.
            if error.errno != errno.EIO:
                raise
            return b""


def _write(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
