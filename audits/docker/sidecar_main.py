"""The program of a sidecar container: it calls the functions that the lab sends, and answers."""

import os
import signal
from contextlib import suppress
from typing import Literal, TypedDict

from tightbox.audits.lab.processes import PassedFd
from tightbox.sandboxes.docker.holder import connect_to_supervisor
from tightbox.system.ipc import Channel, ChannelClosed, pack_json, unpack_pickle
from tightbox.system.syscalls import pidfd_open


class Call(TypedDict):
    """Comes with a pickle of the function to call."""

    type: Literal["call"]


class Returned(TypedDict):
    """Comes with the fd that was returned, or with the value as JSON."""

    type: Literal["fd", "value"]


class Failed(TypedDict):
    type: Literal["failed"]
    problem: str


type Reply = Returned | Failed


def main() -> None:
    lab: Channel[Reply, Call] = connect_to_supervisor()
    with suppress(ChannelClosed):
        while True:
            _, (pickled,) = lab.receive()
            try:
                result = unpack_pickle(pickled)()
            except OSError as error:
                lab.send({"type": "failed", "problem": str(error)})
                continue
            is_fd = isinstance(result, PassedFd)
            answer = result if is_fd else pack_json(result)
            lab.send({"type": "fd" if is_fd else "value"}, [answer])
            os.close(answer)


def start_idler() -> int:
    """A child, since a namespace's first process takes no signal from within."""
    if child := os.fork():
        return child
    while True:
        signal.pause()


def open_pidfd(pid: int) -> PassedFd:
    """It becomes readable once the process has ended, whatever becomes of the sidecar."""
    return PassedFd(pidfd_open(pid))
