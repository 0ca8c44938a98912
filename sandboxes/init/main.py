"""PID 1 of a sandbox: it starts commands, reaps orphans, and ends with its channel.

It shares a sandbox with the workload, so it imports nothing once it runs, waits on nothing that the
workload controls, and handles no signal that could end it. In a native sandbox it stands
outside the cgroup, so it answers while the workload is paused or at a limit.
"""

import _thread
import errno
import json
import math
import os
import resource
import selectors
import signal
import socket
import termios
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from tightbox.sandboxes.cgroups.view import ShownUsage
from tightbox.sandboxes.init import monitor
from tightbox.sandboxes.init.command import Command, Launcher
from tightbox.sandboxes.init.disk import Disk
from tightbox.sandboxes.init.folder_modes import MODE_CALLS, set_folder_mode
from tightbox.sandboxes.init.listener import OWN_THREADS, Call, Handler, Listener
from tightbox.sandboxes.init.renames import RENAME_CALLS, Renames
from tightbox.sandboxes.messages import InitEvent, InitRequest, Usage
from tightbox.system.ipc import ChannelClosed, close_all, unpack_pickle
from tightbox.system.syscalls import closing_fd

_MAX_WAIT = 3600.0
# As the filter answers where it has no listener.
_NAMESPACE_ERRORS = {"clone": errno.EPERM, "unshare": errno.ENOSYS, "setns": errno.ENOSYS}
_MAX_NAMESPACE_REPORTS = 8


class InitChannel(Protocol):
    """PID 1's link to the supervisor: a `Channel`, or a container's mux."""

    def fileno(self) -> int: ...

    def pending(self) -> Iterator[tuple[InitRequest, list[int]]]: ...

    def send(self, message: InitEvent, fds: Sequence[int] = (), flags: int = 0) -> None: ...


class Init:
    """The main loop of PID 1."""

    def __init__(
        self,
        channel: InitChannel,
        launcher: Launcher,
        shown: ShownUsage | None = None,
        disk: Disk | None = None,
    ) -> None:
        self._channel = channel
        self._launcher = launcher
        self._disk = disk or Disk()
        self._disk.start()
        self._monitor = monitor.LimitMonitor(
            launcher.limits,
            launcher.gauges,
            self._report_limit,
            self._kill_largest_tree,
            shown,
            self._disk,
        )
        self._running: dict[int, tuple[int, int]] = {}
        """By process id: a command's key, and a pipe that says why if it never started."""
        self._last_key = 0
        self._has_children = False
        self._is_paused = False
        self._reported: set[str] = set()
        self._deadline = math.inf
        self._renames = Renames()
        self._refused: set[tuple[str, str]] = set()
        self._unsent: deque[InitEvent] = deque()
        """From the listener's thread, which may not use the channel."""

    def serve(self, seconds: float, listener: int | None, more: Mapping[str, Handler] = {}) -> None:
        """The supervisor keeps the time limit too, but Ctrl-Z can suspend it."""
        self._deadline = time.monotonic() + seconds
        woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A rebuild's renames pass the listener too, where a signal could otherwise fail them.
        signal.siginterrupt(signal.SIGCHLD, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        if listener is not None:
            self._listen(listener, more)
        else:
            # No command may get an id whose limits the filter protects.
            for _ in OWN_THREADS[1:]:
                _thread.start_new_thread(int, ())
        selector = selectors.DefaultSelector()
        selector.register(woken, selectors.EVENT_READ)
        selector.register(self._channel, selectors.EVENT_READ)
        with suppress(ChannelClosed):
            was_busy = False
            while (left := self._deadline - time.monotonic()) > 0:
                pause = _MAX_WAIT
                if self._has_children:
                    # A command that has only just been forked has used nothing yet.
                    pause = self._monitor.check() if was_busy else monitor.MIN_IDLE_PAUSE
                was_busy = self._has_children
                for ready, _ in selector.select(min(left, pause)):
                    if ready.fd == woken:
                        os.read(woken, 4096)
                        self._reap(os.WNOHANG)
                    else:
                        for request, fds in self._channel.pending():
                            self._handle(request, fds)
            self._renames.is_paused = True
            with self._renames.settled(lambda: monitor.signal_everything(signal.SIGKILL)):
                self._channel.send(
                    {"type": "expired", "usage": self._usage()}, flags=socket.MSG_DONTWAIT
                )

    def _listen(self, listener: int, more: Mapping[str, Handler]) -> None:
        handlers: dict[str, Handler] = dict.fromkeys(RENAME_CALLS, self._renames.handle)
        handlers |= dict.fromkeys(_NAMESPACE_ERRORS, self._refuse_namespace)
        handlers |= dict.fromkeys(MODE_CALLS, set_folder_mode)
        handlers |= self._disk.handlers(self._wake_up)
        # A rebuild stops the other processes that it sees.
        if monitor.has_own_processes():
            self._renames.start()
        else:
            handlers |= dict.fromkeys(RENAME_CALLS, Call.proceed)
        Listener({**handlers, **more}).start(listener)

    def _refuse_namespace(self, call: Call) -> None:
        """Runs in the listener's thread. The report is queued first, so it precedes the exit."""
        if len(self._refused) < _MAX_NAMESPACE_REPORTS:
            program = call.program()
            if (call.name, program) not in self._refused:
                self._refused.add((call.name, program))
                self._unsent.append({"type": "namespace", "call": call.name, "program": program})
                self._wake_up()
        call.fail(_NAMESPACE_ERRORS[call.name])

    def _wake_up(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def _handle(self, request: InitRequest, fds: list[int]) -> None:
        match request["type"]:
            case "start":
                with self._renames.settled(self._monitor.check):
                    self._start(request["key"], unpack_pickle(fds[0]))
            case "signal":
                self._signal(request["key"], request["signal"])
            case "kill":
                self._kill(request["key"])
            case "clear":
                self._clear()
            case "settle":
                with self._renames.settled(self._monitor.check):
                    pass
            case "check_limits":
                self._reported.intersection_update(["cpus"])
                self._monitor.check()
            case "clock":
                seconds = request["seconds"]
                self._is_paused = seconds is None
                self._deadline = math.inf if seconds is None else time.monotonic() + seconds
            case "broadcast":
                with self._renames.settled(self._monitor.check):
                    self._renames.is_paused = request["signal"] == signal.SIGSTOP
                    monitor.signal_everything(request["signal"])
        if "ticket" in request:
            self._channel.send({"type": "done", "key": request["ticket"], "usage": self._usage()})

    def _start(self, key: int, command: Command) -> None:
        self._reported.intersection_update(["cpus"])
        self._last_key = key
        opened: list[int] = []
        try:
            ours, theirs = _streams(command, opened)
            failure, report = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            opened += failure, report
            pid = os.fork()
        except OSError as error:
            close_all(opened)
            self._channel.send({"type": "refused", "key": key, "problem": error.strerror})
            return
        if pid == 0:
            self._launcher.execute(command, key, theirs, report)
        self._running[pid] = key, failure
        self._has_children = True
        self._channel.send({"type": "started", "key": key}, ours)
        close_all([each for each in opened if each != failure])

    def _signal(self, key: int, number: int) -> None:
        for pid in (pid for pid, (its_key, _) in self._running.items() if its_key == key):
            try:
                os.killpg(pid, number)
            except ProcessLookupError:
                # It has not made its session yet.
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _kill(self, key: int) -> None:
        self._signal(key, signal.SIGKILL)
        monitor.kill_tree(key, self._last_key, keep_stopped=self._is_paused)
        self._reap(os.WNOHANG)

    def _kill_largest_tree(self) -> None:
        if (key := monitor.largest_tree()) is not None:
            monitor.kill_tree(key, self._last_key, keep_stopped=self._is_paused)

    def _clear(self) -> None:
        if self._has_children:
            self._monitor.check()
        monitor.signal_everything(signal.SIGKILL)
        with self._renames.settled(self._monitor.check):
            self._reap(0 if monitor.has_own_processes() else os.WNOHANG)

    def _send_unsent(self) -> None:
        while self._unsent:
            self._channel.send(self._unsent.popleft())

    def _reap(self, options: int) -> None:
        self._send_unsent()
        try:
            while (ended := os.waitpid(-1, options))[0]:
                if running := self._running.pop(ended[0], None):
                    self._report_exit(*running, os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            self._has_children = False

    def _report_exit(self, key: int, pipe: int, code: int) -> None:
        # A limit or a refusal is reported before the exit that it caused.
        self._send_unsent()
        self._monitor.check()
        if code and self._disk.is_full:
            self._report_limit("disk")
        failure = None
        with closing_fd(pipe), suppress(BlockingIOError):
            failure = json.loads(os.read(pipe, 256) or "null")
        code = code if code >= 0 else 128 - code
        self._channel.send({"type": "exited", "key": key, "code": code, "failure": failure})

    def _report_limit(self, name: str) -> None:
        # Once for each command that is started, so a workload cannot fill the channel.
        if name not in self._reported:
            self._reported.add(name)
            self._channel.send({"type": "limit", "limit": name})

    def _usage(self) -> Usage:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return {
            "cpu_seconds": ended.ru_utime + ended.ru_stime,
            "peak_memory": self._monitor.peak(ended.ru_maxrss * 1024),
        }


def _streams(command: Command, opened: list[int]) -> tuple[list[int], list[int]]:
    """The supervisor's and the command's ends. No descriptor of the host ever comes in."""
    terminal = os.openpty() if any(command.terminal) else None
    if terminal:
        opened += terminal
        termios.tcsetwinsize(terminal[0], command.size)
    ours, theirs = [], []
    for number, on_terminal in enumerate(command.terminal):
        if terminal and on_terminal:
            our_end, their_end = terminal
        else:
            our_end, their_end = os.pipe()[::-1] if number == 0 else os.pipe()
            opened += our_end, their_end
        ours.append(our_end)
        theirs.append(their_end)
    return ours, theirs
