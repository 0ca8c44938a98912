"""Encodes the few fixed netlink(7) messages that make a gateway, and reads its packet log.

pyroute2 takes longer to encode these than all the rest of a sandbox takes to start, and would add
its memory to every PID 1. The tests read the result back with it.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address

from tightbox.system.syscalls import suppress_errno

ROUTE, NETFILTER = 0, 12
HEADER = struct.Struct("=IHHII")
ATTRIBUTE = struct.Struct("=HH")

_NLM_F_REQUEST = 0x1
_NLM_F_ACK, _NLM_F_EXCL, _NLM_F_CREATE, _NLM_F_APPEND = 0x4, 0x200, 0x400, 0x800
_NLA_F_NESTED = 0x8000
_NLMSG_ERROR = 2

# Links, addresses, neighbours and routes, after rtnetlink(7).
_NEW = _NLM_F_ACK | _NLM_F_CREATE | _NLM_F_EXCL
_RTM_NEWLINK, _RTM_DELLINK, _RTM_NEWADDR, _RTM_NEWROUTE, _RTM_NEWNEIGH = 16, 17, 20, 24, 28
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_NET_NS_FD = 1, 3, 18, 28
_IFLA_INFO_KIND, _IFLA_INFO_DATA = 1, 2
_VETH_INFO_PEER = 1
_IFF_UP = 1
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_NDA_DST, _NDA_LLADDR = 1, 2
_NUD_PERMANENT = 0x80
_RTA_OIF, _RTA_GATEWAY = 4, 5
_RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST = 254, 4, 1

# nftables, after linux/netfilter/nf_tables.h.
_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEWTABLE, _NEWCHAIN, _NEWRULE = 0, 3, 6
_TABLE_NAME = 1
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_TYPE = 1, 3, 4, 7
_HOOK_HOOKNUM, _HOOK_PRIORITY = 1, 2
_RULE_TABLE, _RULE_CHAIN, _RULE_EXPRESSIONS = 1, 2, 4
_LIST_ELEM = 1
_EXPR_NAME, _EXPR_DATA = 1, 2
_DATA_VALUE, _DATA_VERDICT = 1, 2
_VERDICT_CODE = 1
_PREROUTING = 0
_VERDICT_REGISTER, _REGISTER = 0, 1
_EQUAL = 0

# The log of packets that the gateway rejected, after linux/netfilter/nfnetlink_log.h.
_LOG_GROUP = 0
_NFULNL_MSG_PACKET = 0x400
_NFULNL_MSG_CONFIG = 0x401
_NFULA_CFG_CMD, _NFULA_CFG_MODE, _NFULA_CFG_QTHRESH = 1, 2, 5
_NFULA_PAYLOAD = 9
_CMD_BIND, _COPY_PACKET = 1, 2
_SO_MEMINFO = 55
_SK_MEMINFO_DROPS = 8
_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp"}


def attribute(kind: int, value: bytes | str) -> bytes:
    data = value.encode() + b"\0" if isinstance(value, str) else value
    return ATTRIBUTE.pack(ATTRIBUTE.size + len(data), kind) + data + bytes(-len(data) % 4)


def _nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NLA_F_NESTED, b"".join(attributes))


def message(kind: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return HEADER.pack(HEADER.size + len(body), kind, flags | _NLM_F_REQUEST, 0, 0) + body


def connect(protocol: int) -> socket.socket:
    """To the kernel, in the network namespace that this process is in now."""
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    kernel.bind((0, 0))
    return kernel


def request(kernel: socket.socket, messages: Sequence[bytes], subject: str) -> None:
    """Raises `OSError`, naming `subject`, unless each that asks for an answer was carried out."""
    kernel.send(b"".join(messages))
    for _ in (each for each in messages if HEADER.unpack_from(each)[2] & _NLM_F_ACK):
        # The kernel has answered before `send` returns, so a missing answer is an error too.
        reply = kernel.recv(65536, socket.MSG_DONTWAIT)
        (code,) = struct.unpack_from("=i", reply, HEADER.size)
        if HEADER.unpack_from(reply)[1] != _NLMSG_ERROR or code:
            raise OSError(-code, f"the kernel refused {subject}: {os.strerror(-code)}")


def veth(own: tuple[str, bytes], peer: tuple[str, bytes], peer_namespace: int) -> bytes:
    """Each end is a name and a hardware address."""

    def end(name: str, hardware: bytes) -> bytes:
        return _link(0, 0) + attribute(_IFLA_IFNAME, name) + attribute(_IFLA_ADDRESS, hardware)

    far_end = end(*peer) + attribute(_IFLA_NET_NS_FD, struct.pack("=I", peer_namespace))
    data = _nested(_IFLA_INFO_DATA, attribute(_VETH_INFO_PEER, far_end))
    kind = _nested(_IFLA_LINKINFO, attribute(_IFLA_INFO_KIND, "veth"), data)
    return message(_RTM_NEWLINK, _NEW, end(*own), kind)


def up(link: int) -> bytes:
    return message(_RTM_NEWLINK, _NLM_F_ACK, _link(link, _IFF_UP))


def delete(link: int) -> bytes:
    return message(_RTM_DELLINK, _NLM_F_ACK, _link(link, 0))


def point_to_point(link: int, own: IPv4Address, peer: IPv4Address) -> bytes:
    head = struct.pack("=BBxxI", socket.AF_INET, 32, link)
    ends = attribute(_IFA_LOCAL, own.packed) + attribute(_IFA_ADDRESS, peer.packed)
    return message(_RTM_NEWADDR, _NEW, head, ends)


def permanent_neighbour(link: int, address: IPv4Address, hardware: bytes) -> bytes:
    head = struct.pack("=BxxxiHxx", socket.AF_INET, link, _NUD_PERMANENT)
    pair = attribute(_NDA_DST, address.packed) + attribute(_NDA_LLADDR, hardware)
    return message(_RTM_NEWNEIGH, _NEW, head, pair)


def default_route(link: int, gateway: IPv4Address) -> bytes:
    head = struct.pack("=BxxxBBxB4x", socket.AF_INET, _RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST)
    way = attribute(_RTA_GATEWAY, gateway.packed) + attribute(_RTA_OIF, struct.pack("=I", link))
    return message(_RTM_NEWROUTE, _NEW, head, way)


def _link(index: int, flags: int) -> bytes:
    """Changes only the flags that it sets."""
    return struct.pack("=4xiII", index, flags, flags)


def transaction(changes: Iterable[bytes]) -> list[bytes]:
    subject = struct.pack(">BBH", socket.AF_UNSPEC, 0, _SUBSYSTEM)
    return [message(_BATCH_BEGIN, 0, subject), *changes, message(_BATCH_END, 0, subject)]


def table(name: str) -> bytes:
    return _change(_NEWTABLE, attribute(_TABLE_NAME, name))


def prerouting_chain(table: str, kind: str, priority: int) -> bytes:
    """It is named after its kind."""
    return _change(
        _NEWCHAIN,
        attribute(_CHAIN_TABLE, table),
        attribute(_CHAIN_NAME, kind),
        _nested(
            _CHAIN_HOOK, _number(_HOOK_HOOKNUM, _PREROUTING), _number(_HOOK_PRIORITY, priority)
        ),
        attribute(_CHAIN_TYPE, kind),
    )


def rule(table: str, chain: str, expressions: bytes) -> bytes:
    place = attribute(_RULE_TABLE, table) + attribute(_RULE_CHAIN, chain)
    return _change(_NEWRULE, place, _nested(_RULE_EXPRESSIONS, expressions))


# Expressions join with `+`. Each loads into, or reads, the same one register.


def load(source: str, key: int) -> bytes:
    return _expression(source, _REGISTER, key)


def equals(value: bytes, mask: bytes | None = None) -> bytes:
    compare = _expression("cmp", _REGISTER, _EQUAL, _value(value))
    if mask is None:
        return compare
    operands = _value(mask), _value(bytes(len(mask)))
    return _expression("bitwise", _REGISTER, _REGISTER, len(mask), *operands) + compare


def payload_equals(base: int, offset: int, value: bytes, mask: bytes | None = None) -> bytes:
    return _expression("payload", _REGISTER, base, offset, len(value)) + equals(value, mask)


def redirect(port: int) -> bytes:
    load_port = _expression("immediate", _REGISTER, _value(port.to_bytes(2)))
    return load_port + _expression("redir", _REGISTER)


def verdict(code: int) -> bytes:
    data = [_nested(_DATA_VERDICT, _number(_VERDICT_CODE, code))]
    return _expression("immediate", _VERDICT_REGISTER, data)


def log() -> bytes:
    return _expression("log", _LOG_GROUP.to_bytes(2))


def reject(kind: int, icmp_code: int = 0) -> bytes:
    return _expression("reject", kind, bytes([icmp_code]))


def _change(kind: int, *attributes: bytes) -> bytes:
    family = struct.pack(">BBH", socket.AF_INET, 0, 0)
    flags = _NLM_F_ACK | _NLM_F_CREATE | _NLM_F_APPEND
    return message(_SUBSYSTEM << 8 | kind, flags, family, *attributes)


def _expression(name: str, *fields: int | bytes | list[bytes]) -> bytes:
    """`fields` are its attributes from number 1 on, in the header's order. A list is nested."""

    def encode(kind: int, field: int | bytes | list[bytes]) -> bytes:
        if isinstance(field, list):
            return _nested(kind, *field)
        return _number(kind, field) if isinstance(field, int) else attribute(kind, field)

    data = (encode(kind, field) for kind, field in enumerate(fields, 1))
    return _nested(_LIST_ELEM, attribute(_EXPR_NAME, name), _nested(_EXPR_DATA, *data))


def _value(data: bytes) -> list[bytes]:
    return [attribute(_DATA_VALUE, data)]


def _number(kind: int, number: int) -> bytes:
    return attribute(kind, number.to_bytes(4, signed=True))


@dataclass(frozen=True, slots=True)
class Packet:
    protocol: str
    address: str
    port: int | None
    payload: bytes


def open_packet_log() -> socket.socket:
    """Subscribe to this network namespace's rejected packets."""
    kernel = connect(NETFILTER)
    kernel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024 * 1024)
    body = (
        struct.pack(">BBH", socket.AF_INET, 0, _LOG_GROUP)
        + attribute(_NFULA_CFG_CMD, bytes([_CMD_BIND]))
        + attribute(_NFULA_CFG_MODE, struct.pack(">IBx", 0xFFFF, _COPY_PACKET))
        # Deliver each packet at once. The default batches them for up to a second.
        + attribute(_NFULA_CFG_QTHRESH, struct.pack(">I", 1))
    )
    subscription = message(_NFULNL_MSG_CONFIG, _NLM_F_ACK, body)
    request(kernel, [subscription], "the packet log (nfnetlink_log)")
    return kernel


def read_packets(kernel: socket.socket, at_most: int) -> Iterator[Packet]:
    with suppress(BlockingIOError):
        for _ in range(at_most):
            # An overrun is announced once, and counted by `lost_packets`.
            with suppress_errno(errno.ENOBUFS):
                yield from map(parse_packet, _payloads(kernel.recv(0x20000, socket.MSG_DONTWAIT)))


def lost_packets(kernel: socket.socket) -> int:
    """How many rejected packets found the socket full."""
    counters = kernel.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 4 * (_SK_MEMINFO_DROPS + 1))
    return memoryview(counters).cast("I")[_SK_MEMINFO_DROPS]


def parse_packet(data: bytes) -> Packet:
    if len(data) < 20:
        return Packet("unknown", "0.0.0.0", None, data)
    protocol = _PROTOCOLS.get(data[9], f"ip-{data[9]}")
    transport = data[4 * (data[0] & 0xF) :]
    has_port = protocol in ("tcp", "udp") and len(transport) >= 4
    port = int.from_bytes(transport[2:4]) if has_port else None
    return Packet(protocol, str(IPv4Address(data[16:20])), port, data[20:])


def _payloads(data: bytes) -> Iterator[bytes]:
    start = 0
    while start + HEADER.size <= len(data):
        size, kind, *_ = HEADER.unpack_from(data, start)
        at, end = start + HEADER.size + 4, min(start + size, len(data))
        while kind == _NFULNL_MSG_PACKET and at + ATTRIBUTE.size <= end:
            length, field = ATTRIBUTE.unpack_from(data, at)
            if field == _NFULA_PAYLOAD:
                yield data[at + ATTRIBUTE.size : min(at + length, end)]
            at += max(length + -length % 4, ATTRIBUTE.size)
        start += max(size + -size % 4, HEADER.size)
