"""The short-lived container that makes a trial's network, which the workload's then joins.

It has the rights that a member of the docker group lacks, and runs nothing of the task's.
"""

import socket
from contextlib import suppress
from typing import Any, Literal, TypedDict

from tightbox.sandboxes.messages import ChildEvent
from tightbox.system.ipc import Channel, ChannelClosed, close_all, unpack_pickle

RENDEZVOUS_FOLDER = "/meeting"
SOCKET = "socket"


class MakeNetwork(TypedDict):
    """Comes with a pickled function, and then the descriptors that it is to be called with."""

    type: Literal["make_network"]


def connect_to_supervisor() -> Channel[Any, Any]:
    """Connect to the rendezvous socket. The caller declares the channel's types."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"{RENDEZVOUS_FOLDER}/{SOCKET}")
    return Channel(connection.detach())


def main() -> None:
    supervisor: Channel[ChildEvent, MakeNetwork] = connect_to_supervisor()
    _, (pickled, *lent) = supervisor.receive()
    try:
        listeners = unpack_pickle(pickled)(*lent)
    except Exception as error:
        supervisor.send({"type": "failed", "step": "network", "problem": str(error) or repr(error)})
        return
    supervisor.send({"type": "network"}, listeners)
    close_all(listeners)
    with suppress(ChannelClosed):
        supervisor.receive()
