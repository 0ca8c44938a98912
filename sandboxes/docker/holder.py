"""The holder is the container that makes a trial's network, which the workload's then joins.

It has the rights that a member of the docker group lacks, and runs nothing of the task's. So it
also maps the mounts, and stays to watch the disk, where the workload can neither see nor signal it.
Before it reads any of the workload's files, it gives up what that does not need.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, TypedDict

from tightbox.sandboxes.docker import mapped_mounts
from tightbox.sandboxes.docker.disk_limit import DiskWatch, Watched
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, close_all, unpack_pickle

RENDEZVOUS_FOLDER = "/meeting"
SOCKET = "socket"

# DAC_OVERRIDE and SYS_PTRACE to look, KILL, SETGID and SETUID to enforce, and SYS_ADMIN to follow
# a mapped file and to unmount. The filter leaves them few other uses.
_TO_WATCH = (1, 19, 5, 6, 7, 21)


class HolderRequest(TypedDict):
    """They come in this order, each with a pickle. Only `map_mounts` is never left out.

    `make_network` has a function, and then the descriptors that it is to be called with.
    """

    type: Literal["make_network", "map_mounts", "watch_disk"]


def connect_to_supervisor() -> Channel[Any, Any]:
    """Connect to the rendezvous socket. The caller declares the channel's types."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"{RENDEZVOUS_FOLDER}/{SOCKET}")
    return Channel(connection.detach())


def main() -> None:
    # From another network namespace, or the workload would find the socket listed in its own.
    with syscalls.closing_fd(os.open("/proc/self/ns/net", os.O_RDONLY)) as network:
        os.unshare(os.CLONE_NEWNET)
        supervisor: Channel[Any, HolderRequest] = connect_to_supervisor()
        os.setns(network, os.CLONE_NEWNET)
    with ExitStack() as held, suppress(ChannelClosed):
        while True:
            request, (pickled, *lent) = supervisor.receive()
            try:
                given = unpack_pickle(pickled)
                if request["type"] == "make_network":
                    supervisor.send({"type": "done"}, listeners := given(*lent))
                    close_all([*listeners, *lent])
                elif request["type"] == "map_mounts":
                    supervisor.send({"type": "done", "paths": _mapped(given, supervisor, held)})
                else:
                    _watch(*given, supervisor=supervisor)
            except ChannelClosed:
                return
            except Exception as error:
                supervisor.send({"type": "failed", "problem": str(error) or repr(error)})


def _mapped(
    sources: Sequence[mapped_mounts.Source], supervisor: Channel[Any, Any], held: ExitStack
) -> dict[str, str]:
    # Its parent is the engine's shim. From here on nothing can be imported.
    syscalls.look_up_calls()
    os.setns(os.open(f"/proc/{os.getppid()}/ns/mnt", os.O_RDONLY), os.CLONE_NEWNS)
    return mapped_mounts.stage(sources, mapped_mounts.Caller.at(supervisor.fileno()), held)


def _watch(container: Watched, calls: bytes, *, supervisor: Channel[Any, Any]) -> None:
    syscalls.capset(_TO_WATCH)
    syscalls.load_seccomp_filter(calls)
    watch = DiskWatch(container, supervisor)
    supervisor.send({"type": "done"})
    watch.run()
    # The engine may yet read the container's files, through the mounts.
    supervisor.send({"type": "ended"})
    while True:
        supervisor.receive()
