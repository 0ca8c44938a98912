"""Takes a child of PID 1 from its fork to the program, or the file copy, that was asked for."""

import errno
import fcntl
import json
import os
import resource
import signal
import stat
import termios
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

from tightbox.sandboxes.account import Account, find_account
from tightbox.sandboxes.cgroups.fs import Gauges
from tightbox.sandboxes.init import tree_copy
from tightbox.sandboxes.init.monitor import mark_tree
from tightbox.sandboxes.spec import RLIMIT, ResolvedLimits
from tightbox.sandboxes.userns import Identity, is_mapped
from tightbox.system import syscalls

_MAX_TABLE = 1024 * 1024
_CHUNK = 1024 * 1024

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID: what package tools need of root.
# They count only towards ids that the sandbox's user namespace maps.
KEPT_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7)
_CAP_SETFCAP = 31

NOT_A_PLAIN_FILE = errno.ENXIO
SHELL = ""
"""As a command's program: bash where the sandbox has it, and otherwise sh."""

# Those that Python changed or the caller ignored. Exec resets the one that PID 1 handles.
_UNUSUAL_SIGNALS = {
    each
    for each in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    if signal.getsignal(each) != signal.SIG_DFL
}


def kept_capabilities(identity: Identity) -> tuple[int, ...]:
    return *KEPT_CAPABILITIES, *[_CAP_SETFCAP] * identity.may_setcap


@dataclass(frozen=True, slots=True)
class Transfer:
    """A copy of one file to standard output or from standard input, as a user of the sandbox.

    It needs no program there, so it works on any operating system, whatever the workload replaced.
    """

    path: str
    writes: bool
    max_bytes: int = 0
    mode: int | None = None

    def run(self) -> None:
        (self._write if self.writes else self._read)()

    def _read(self) -> None:
        file = self._open(os.O_RDONLY)
        if os.fstat(file).st_size > self.max_bytes:
            raise OSError(errno.EFBIG, self.path)
        left = self.max_bytes
        with open(1, "wb", closefd=False) as output:
            while chunk := os.read(file, _CHUNK):
                if (left := left - len(chunk)) < 0:
                    raise OSError(errno.EFBIG, self.path)
                output.write(chunk)

    def _write(self) -> None:
        folder = os.path.dirname(self.path)
        if folder and not os.path.lexists(folder):
            os.makedirs(folder, exist_ok=True)
        file = self._open(os.O_WRONLY | os.O_CREAT)
        if self.mode is not None:
            os.fchmod(file, self.mode)
        os.ftruncate(file, 0)
        with open(file, "wb") as output:
            while chunk := os.read(0, _CHUNK):
                output.write(chunk)

    def _open(self, flags: int) -> int:
        file = os.open(self.path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
        status = os.fstat(file)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, self.path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(NOT_A_PLAIN_FILE, self.path)
        self._refuse_own(status)
        return file

    def _refuse_own(self, status: os.stat_result) -> None:
        # This process is tightbox's own, so its /proc/self describes the host, and leads there.
        is_in_proc = status.st_dev == os.stat("/proc").st_dev
        if is_in_proc or os.path.samestat(status, os.stat("/proc/self/exe")):
            raise OSError(errno.EACCES, self.path)


@dataclass(frozen=True, slots=True)
class TreeTransfer(Transfer):
    """A copy of a file or a whole folder, with modes and links, as `tree_copy` streams it."""

    def _read(self) -> None:
        with open(1, "wb", closefd=False) as output:
            tree_copy.pack(self.path, output, self._refuse_own)

    def _write(self) -> None:
        with open(0, "rb", closefd=False) as stream:
            for entry, content in tree_copy.entries(stream):
                tree_copy.place(self.path, entry, content)


@dataclass(frozen=True, slots=True)
class Removal(Transfer):
    """Leaves nothing at the path."""

    def run(self) -> None:
        tree_copy.remove(self.path)


@dataclass(frozen=True, slots=True)
class Command:
    """What PID 1 is asked to start."""

    argv: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    cwd: str
    terminal: tuple[bool, bool, bool] = (False, False, False)
    """Which of stdin, stdout and stderr are on a pty of the sandbox's own. The rest are pipes."""
    size: tuple[int, int] = (24, 80)
    user: str | None = None
    """A name or a number, in place of the task's user."""
    overrides: dict[str, str] = field(default_factory=dict, repr=False)
    """Variables that win over `env`, and over those that describe `user`."""
    transfer: Transfer | None = None
    """Done in place of running a program."""
    service: str | None = None
    """The Compose service in which it runs, if not the primary one."""
    starts_in_workspace: bool = False
    describes_user: bool = True
    """Whether `user` also sets HOME, USER and LOGNAME."""
    filter: bytes = field(default=b"", repr=False)
    """A seccomp program that it gets as well as the sandbox's."""


@dataclass(frozen=True, slots=True)
class Launcher:
    """Starts a sandbox's commands, under its limits and as the right user."""

    identity: Identity
    limits: ResolvedLimits
    gauges: Gauges

    def execute(self, command: Command, key: int, streams: list[int], report: int) -> NoReturn:
        """Runs in a child of PID 1. A step that fails is named on `report`."""
        step = "prepare"
        try:
            _reset_process(command, streams)
            self._apply_limits(command, key)
            syscalls.close_all_but([report])
            step = "folder"
            # With PID 1's rights, or an agent that closed its workspace would keep the grader out.
            os.chdir(command.cwd if command.starts_in_workspace else "/")
            step = "user"
            account = self._switch_user(command)
            # A link in the workspace's place is followed only with the user's rights.
            if not command.starts_in_workspace or os.getcwd() != command.cwd:
                step = "folder"
                os.chdir(command.cwd)
            if command.transfer:
                step = "transfer"
                command.transfer.run()
                os._exit(0)
            if command.filter:
                step = "prepare"
                syscalls.load_seccomp_filter(command.filter)
            step = "execute"
            program = command.argv[0] or next(filter(os.path.exists, ["/bin/bash"]), "/bin/sh")
            is_described = command.describes_user and self._is_for_another(command)
            described = account.variables if is_described else {}
            variables = command.env | described | command.overrides
            _execute((program, *command.argv[1:]), variables)
        except BaseException as error:
            os.write(report, json.dumps([step, getattr(error, "errno", None) or 0]).encode())
        finally:
            os._exit(1)

    def _apply_limits(self, command: Command, key: int) -> None:
        mark_tree(key)
        if self.limits.is_watched_through_proc:
            # PID 1 has one more, to measure other users' processes.
            syscalls.capset(kept_capabilities(self.identity))
        # A reader takes nothing, and so works while the sandbox is paused.
        if command.transfer is None or command.transfer.writes:
            self.gauges.join()
        if self.limits.mechanisms.get("processes") == RLIMIT:
            _, most = resource.getrlimit(resource.RLIMIT_NPROC)
            most = min(most, self.limits.processes) if most >= 0 else self.limits.processes
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))

    def _is_for_another(self, command: Command) -> bool:
        return command.user not in (None, self.identity.name)

    def _switch_user(self, command: Command) -> Account:
        account = self.identity.account
        if self._is_for_another(command):
            account = _find_account(str(command.user))
            if command.user == account.name == str(account.id) and not self.identity.has_image:
                # A number with no account gets root's group only where Docker would give it that.
                account = replace(account, group=account.id)
        elif self.identity.sudo:
            # The rule that allows it often names one of its groups.
            with suppress(OSError):
                own = _find_account(self.identity.name)
                account = replace(account, groups=(account.group, *own.groups))
        for stream in range(3):
            # Opening /dev/stdout checks the owner. gVisor lets nobody change a pipe's.
            with suppress(PermissionError):
                os.fchown(stream, account.id, account.group)
        if not self.identity.is_sole_user:
            os.setgroups([each for each in account.groups if is_mapped(each, self.identity.groups)])
        os.setresgid(account.group, account.group, account.group)
        os.setresuid(account.id, account.id, account.id)
        # A change of user resets this to the host's setting.
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
        if account.id:
            syscalls.capset(())
        return account


def _execute(argv: tuple[str, ...], variables: dict[str, str]) -> NoReturn:
    # `execvpe` converts every variable for each folder that it tries, so it is only the fallback.
    for folder in () if "/" in argv[0] else variables.get("PATH", os.defpath).split(":"):
        if os.access(path := f"{folder or '.'}/{argv[0]}", os.F_OK):
            with suppress(OSError):
                os.execve(path, argv, variables)
    os.execvpe(argv[0], argv, variables)


def _reset_process(command: Command, streams: list[int]) -> None:
    signal.set_wakeup_fd(-1)
    for each in _UNUSUAL_SIGNALS:
        signal.signal(each, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    if any(command.terminal):
        fcntl.ioctl(command.terminal.index(True), termios.TIOCSCTTY, 0)


def _find_account(user: str) -> Account:
    return find_account(user, _read_table("/etc/passwd"), _read_table("/etc/group"))


def _read_table(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(_MAX_TABLE))
