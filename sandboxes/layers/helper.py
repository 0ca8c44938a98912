"""Clerks: short-lived children of the fork server that work on a sandbox's files.

An ordinary user can read and own those files only from a user namespace with the sandbox's ids.
A clerk also keeps hostile trees away from the caller's process, and can be killed.
"""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.userns import Identity, enter_user_namespace
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, Message, pack_json, unpack_json
from tightbox.system.syscalls import pidfd_open, pidfd_send_signal


@dataclass(frozen=True)
class FileJob:
    """Does nothing, which shows that the identity's ids can be mapped."""

    identity: Identity

    def run(self, handles: Mapping[str, int]) -> object:
        """Returns what JSON can hold."""
        return None


def id_offset(identity: Identity) -> int:
    """What a clerk sees of the sandbox's id 0. Root's clerk stays in root's own namespace."""
    return identity.users[0].outside if identity.privileged else 0


def carry_out(errand: FileJob, channel: Channel[Any, Any], handles: Mapping[str, int]) -> None:
    """Runs in a child of the fork server."""
    channel.send({"is": "working"}, [pidfd_open(os.getpid())])
    try:
        if not (errand.identity.privileged or errand.identity.caller_owns_files):
            enter_user_namespace(errand.identity)
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        result = errand.run(handles)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        raise SandboxError(f"{error.strerror}{where}") from error
    channel.send({"is": "done"}, [pack_json(result)])


async def result_of(clerk: Channel[Any, Any]) -> Any:
    """Cancelling this kills the clerk."""
    process = None
    try:
        _, (process,) = await clerk.get()
        return _result(*await clerk.get())
    except ChannelClosed:
        raise SandboxError("the process that was reading them died") from None
    finally:
        clerk.close()
        if process is not None:
            with suppress(ProcessLookupError):
                pidfd_send_signal(process, signal.SIGKILL)
            os.close(process)


def _result(message: Message, fds: list[int]) -> Any:
    if message["is"] != "done":
        raise SandboxError(message["problem"])
    return unpack_json(fds[0])
