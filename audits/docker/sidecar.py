"""What runs in an outpost: it does what the lab sends, and answers in JSON."""

import os
import signal
from contextlib import suppress

from tightbox.audits.lab.observe import Handle
from tightbox.audits.verdict import Inconclusive
from tightbox.sandboxes.docker.netns_holder import connect_to_supervisor
from tightbox.system.ipc import ChannelClosed, pack_json, unpack_pickle
from tightbox.system.syscalls import pidfd_open


def main() -> None:
    lab = connect_to_supervisor()
    with suppress(ChannelClosed):
        while True:
            _, (parcel,) = lab.receive()
            try:
                result = unpack_pickle(parcel)()
            except (OSError, Inconclusive) as error:
                lab.send({"is": "failed", "problem": str(error)})
                continue
            is_handle = isinstance(result, Handle)
            answer = result if is_handle else pack_json(result)
            lab.send({"is": "handle" if is_handle else "value"}, [answer])
            os.close(answer)


def start_idler() -> int:
    """A child, since a namespace's first process takes no signal from within."""
    if child := os.fork():
        return child
    while True:
        signal.pause()


def handle_of(pid: int) -> Handle:
    """It becomes readable once the process has ended, whatever becomes of the outpost."""
    return Handle(pidfd_open(pid))
