"""The log of packets that the gateway rejected, read from the kernel's NFLOG socket."""

import errno
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address

from tightbox.system import netlink
from tightbox.system.netlink import ATTRIBUTE, HEADER, attribute

LOG_GROUP = 0

_NFULNL_MSG_PACKET = 0x400
_NFULNL_MSG_CONFIG = 0x401
_NFULA_CFG_CMD, _NFULA_CFG_MODE, _NFULA_CFG_QTHRESH = 1, 2, 5
_NFULA_PAYLOAD = 9
_CMD_BIND, _COPY_PACKET = 1, 2
_SO_MEMINFO = 55
_SK_MEMINFO_DROPS = 8
_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp"}


@dataclass(frozen=True, slots=True)
class Packet:
    protocol: str
    address: str
    port: int | None
    payload: bytes


def open_packet_log() -> socket.socket:
    """Subscribe to this network namespace's rejected packets."""
    log = netlink.connect(netlink.NETFILTER)
    log.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024 * 1024)
    body = (
        struct.pack(">BBH", socket.AF_INET, 0, LOG_GROUP)
        + attribute(_NFULA_CFG_CMD, bytes([_CMD_BIND]))
        + attribute(_NFULA_CFG_MODE, struct.pack(">IBx", 0xFFFF, _COPY_PACKET))
        # Deliver each packet at once. The default batches them for up to a second.
        + attribute(_NFULA_CFG_QTHRESH, struct.pack(">I", 1))
    )
    subscription = netlink.message(_NFULNL_MSG_CONFIG, netlink.NLM_F_ACK, body)
    netlink.request(log, [subscription], "the packet log (nfnetlink_log)")
    return log


def read_packets(log: socket.socket, at_most: int) -> Iterator[Packet]:
    for _ in range(at_most):
        try:
            message = log.recv(0x20000, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError as error:
            # An overrun is announced once, and counted by `lost_packets`.
            if error.errno != errno.ENOBUFS:
                raise
        else:
            yield from map(parse_packet, _payloads(message))


def lost_packets(log: socket.socket) -> int:
    """How many rejected packets found the socket full."""
    counters = log.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 4 * (_SK_MEMINFO_DROPS + 1))
    return memoryview(counters).cast("I")[_SK_MEMINFO_DROPS]


def parse_packet(data: bytes) -> Packet:
    if len(data) < 20:
        return Packet("unknown", "0.0.0.0", None, data)
    protocol = _PROTOCOLS.get(data[9], f"ip-{data[9]}")
    transport = data[4 * (data[0] & 0xF) :]
    has_port = protocol in ("tcp", "udp") and len(transport) >= 4
    port = int.from_bytes(transport[2:4]) if has_port else None
    return Packet(protocol, str(IPv4Address(data[16:20])), port, data[20:])


def _payloads(message: bytes) -> Iterator[bytes]:
    start = 0
    while start + HEADER.size <= len(message):
        size, kind, *_ = HEADER.unpack_from(message, start)
        at, end = start + HEADER.size + 4, min(start + size, len(message))
        while kind == _NFULNL_MSG_PACKET and at + ATTRIBUTE.size <= end:
            length, field = ATTRIBUTE.unpack_from(message, at)
            if field == _NFULA_PAYLOAD:
                yield message[at + ATTRIBUTE.size : min(at + length, end)]
            at += max(length + -length % 4, ATTRIBUTE.size)
        start += max(size + -size % 4, HEADER.size)
