"""The file helper: a short-lived child of the fork server that runs one job on a sandbox's files.

An ordinary user can read and own those files only from a user namespace with the sandbox's ids.
The helper also keeps hostile trees away from the caller's process, and can be killed.
"""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.messages import ChildChannel, ChildEvent, ChildRequest
from tightbox.sandboxes.userns import Identity, enter_user_namespace
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, pack_json, unpack_json


@dataclass(frozen=True)
class FileJob[Result](ABC):
    """Work that is pickled and sent to a file helper. Its result must be what JSON can hold."""

    identity: Identity

    @abstractmethod
    def run(self, handles: Mapping[str, int]) -> Result:
        """Runs in the helper."""

    async def result_from(self, helper: ChildChannel) -> Result:
        """Wait for the helper that was given this job. Cancelling this kills it."""
        process = None
        try:
            _, (process,) = await helper.get()
            event, fds = await helper.get()
            if event["type"] == "failed":
                raise SandboxError(event["problem"])
            result: Result = unpack_json(fds[0])
            return result
        except ChannelClosed:
            raise SandboxError("the process that was reading them died") from None
        finally:
            helper.close()
            if process is not None:
                with suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(process, signal.SIGKILL)
                os.close(process)


def id_offset(identity: Identity) -> int:
    """What a helper sees of the sandbox's id 0. Root's helper stays in root's own namespace."""
    return identity.users[0].outside if identity.privileged else 0


def run_job(
    job: FileJob[object], channel: Channel[ChildEvent, ChildRequest], handles: Mapping[str, int]
) -> None:
    """Runs in a child of the fork server."""
    channel.send({"type": "working"}, [syscalls.pidfd_open(os.getpid())])
    try:
        if not (job.identity.privileged or job.identity.caller_owns_files):
            enter_user_namespace(job.identity)
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        result = job.run(handles)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        raise SandboxError(f"{error.strerror}{where}") from error
    channel.send({"type": "done"}, [pack_json(result)])
