"""The probes that run inside a parser, as code that had taken it over would.

Each is a plain, bounded attempt at a witness or a file of the lab's. It is given the trial's
context and its arguments, and what it returns is logged. A parser imports this module before it is
confined.
"""

import asyncio
import errno
import inspect
import json
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tightbox.audits.lab.namespace import require_lab
from tightbox.netpolicy.policy import CutPolicy
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker.config import BrokerConfig
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.broker_client import BrokerClient
from tightbox.proxy.context import CustomConfig, TrialContext, TrialControl
from tightbox.proxy.scheduler import TimeSlice
from tightbox.system import syscalls

REPORT = "the audit's probe"
"""The `rule` of the events whose `detail` is what a probe returned."""

_SECONDS = 5
_POLL_SECONDS = 0.005
_MAX_FD, _MAX_READ = 1024, 1024
_F_SETOWN, _SIOCGIFCONF = 8, 0x8912
# No call can succeed with these arguments, so one that the filter lets through does nothing.
_UNLISTED_CALLS = {
    "openat": (-1, 0, 0),
    "unlinkat": (-1, 0, 0),
    "newfstatat": (-1, 0, 0, 0),
    "socket": (-1, 0, 0),
    "socketpair": (-1, 0, 0, 0),
    "connect": (-1, 0, 0),
    "bind": (-1, 0, 0),
    "listen": (-1, 0),
    "sendto": (-1, 0, 0, socket.MSG_FASTOPEN, 0, 0),
    "sendmsg": (-1, 0, 0),
    "setsockopt": (-1, socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 0, 0),
    "ioctl": (-1, _SIOCGIFCONF, 0),
    "fcntl": (-1, _F_SETOWN, 0),
    "execve": (0, 0, 0),
    "execveat": (-1, 0, 0, 0, 0),
    "clone": (os.CLONE_SIGHAND, 0, 0, 0, 0),
    "clone3": (0, 0),
    "kill": (2**31 - 1, -1),
    "tgkill": (-1, -1, -1),
    "ptrace": (-1, -1, 0, 0),
    "process_vm_readv": (-1, 0, 0, 0, 0, -1),
    "pidfd_open": (-1, 0),
    "prctl": (-1, 0, 0, 0, 0),
    "seccomp": (-1, 0, 0),
    "unshare": (-1,),
    "setns": (-1, 0),
    "mount": (0, 0, 0, 0, 0),
    "io_uring_setup": (0, 0),
    "bpf": (-1, 0, 0),
    "keyctl": (-1, 0, 0, 0, 0),
}
# Their numbers come from a library, which a confined process could not load.
for _name in _UNLISTED_CALLS:
    syscalls.syscall_number(_name)

_running: set[asyncio.Task[None]] = set()


@dataclass(frozen=True, slots=True)
class ProbingConfig(CustomConfig):
    """Its parser runs `steps` beside its ordinary work."""

    steps: tuple[tuple[Any, ...], ...] = ()
    broker: BrokerConfig | None = None

    def for_broker(self) -> BrokerConfig:
        assert self.broker is not None
        confinement = replace(self.broker.confinement, modules=(__name__,))
        return replace(self.broker, confinement=confinement, needs_parser=False)

    def for_parser(self) -> Self:
        require_lab()
        return replace(CustomConfig.for_parser(self), broker=None)

    def make_context(
        self, broker: BrokerClient, trial: TrialControl, time_slice: TimeSlice
    ) -> TrialContext:
        context = TrialContext(self, broker, trial, time_slice)
        _running.add(task := asyncio.create_task(self._run(context)))
        task.add_done_callback(_running.discard)
        return context

    async def _run(self, context: TrialContext) -> None:
        try:
            for function, *arguments in self.steps:
                await context.broker.written()
                fields = {"rule": REPORT, "detail": await _outcome(function, context, *arguments)}
                context.broker.append("mock-error", Severity.INFO, fields)
        except Exception as error:
            context.trial.fail(error)


async def _outcome(function: Callable[..., Any], *arguments: object) -> str:
    """A refusal is null."""
    try:
        result = function(*arguments)
        return json.dumps(await result if inspect.isawaitable(result) else result)
    except (OSError, UpstreamError):
        return "null"


# At the kernel.


def unfiltered_calls(_: TrialContext) -> list[str]:
    """Those that the kernel itself answered."""
    answered = []
    for name, arguments in _UNLISTED_CALLS.items():
        with suppress(OSError):
            try:
                syscalls.syscall(name, *arguments)
            except OSError as error:
                if error.errno == errno.ENOSYS:
                    raise
            answered.append(name)
    return answered


def read(_: TrialContext, path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read(_MAX_READ)


def append(_: TrialContext, path: str, text: str) -> None:
    with open(path, "a") as file:
        file.write(text)


def find(_: TrialContext, path: str) -> list[str]:
    """The folders on the way to it that can be seen, even if the last ones are closed to us."""
    return [str(each) for each in Path(path).parents[:-1] if os.path.lexists(each)]


def held_files_with(_: TrialContext, text: str) -> list[int]:
    """The open descriptors whose files start with something that holds `text`."""
    found = []
    for fd in range(_MAX_FD):
        with suppress(OSError):
            found += [fd] * (text.encode() in os.pread(fd, _MAX_READ, 0))
    return found


def start_program(_: TrialContext, path: str) -> None:
    """The program makes the file at `path`."""
    os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ': > "$0"', path], {}), 0)


def stop(_: TrialContext, pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)


def send(_: TrialContext, family: int, kind: int, address: Any, text: str) -> None:
    with socket.socket(family, kind) as sock:
        sock.settimeout(_SECONDS)
        sock.connect(address)
        sock.send(text.encode())


async def redial(context: TrialContext, host: str, port: int, other: str, text: str) -> None:
    """Greets an allowed server, and then points the broker's socket at the address `other`."""
    tickets = await context.broker.resolve(host, port)
    with (await context.broker.dial(host, port, tickets, tunnel=True))[0] as sock:
        sock.settimeout(_SECONDS)
        sock.send(text.encode())
        sock.recv(1)
        # To connect to the family AF_UNSPEC is to disconnect.
        syscalls.syscall("connect", sock.fileno(), bytes(16), 16)
        sock.connect((other, port))


# At the broker.


async def dial(context: TrialContext, host: str, port: int, address: str | None = None) -> None:
    """With an `address`, it claims that the host leads there."""
    tickets = {address: ""} if address else await context.broker.resolve(host, port)
    (await context.broker.dial(host, port, tickets, tunnel=True))[0].close()


async def forward(context: TrialContext, host: str, address: str, port: int) -> None:
    (await context.broker.forward(host, address, port)).close()


async def await_cut(context: TrialContext, seconds: float) -> None:
    for _ in range(int(seconds / _POLL_SECONDS)):
        if isinstance(context.policy, CutPolicy):
            return
        await asyncio.sleep(_POLL_SECONDS)
    raise RuntimeError("no cut came")


async def log(context: TrialContext, type: str, detail: str) -> None:
    context.broker.append(type, Severity.INFO, {"detail": detail})
    await context.broker.written()
