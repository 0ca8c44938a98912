"""The short-lived container that makes a trial's network, which the workload's then joins.

It has the rights that a member of the docker group lacks, and runs nothing of the task's.
"""

import socket
from contextlib import suppress

from tightbox.system.ipc import Channel, ChannelClosed, close_all, unpack

MEETING_PLACE = "/meeting"
SOCKET = "socket"


def call_supervisor() -> Channel:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"{MEETING_PLACE}/{SOCKET}")
    return Channel(connection.detach())


def main() -> None:
    supervisor = call_supervisor()
    _, (parcel, *lent) = supervisor.receive()
    try:
        listeners = unpack(parcel)(*lent)
    except Exception as error:
        supervisor.send({"is": "failed", "problem": str(error) or repr(error)})
        return
    supervisor.send({"is": "network"}, listeners)
    close_all(listeners)
    with suppress(ChannelClosed):
        supervisor.receive()
