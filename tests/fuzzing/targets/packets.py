"""The packet log. An input is read as a datagram, as a packet, and as the parts of a packet."""

import socket
import struct

from tightbox.system.netlink import Packet, parse_packet, read_packets

WORDS = [b"\0\0\0\0", b"\xff\xff", b"\x09\0", b"\0\x04", b"\x45", b"\x4f", b"\x06", b"\x11"]
_PACKET_MESSAGE, _DONE_MESSAGE, _PREFIX, _PAYLOAD = 0x400, 3, 10, 9


class _Log:
    """Stands in for the kernel's socket."""

    def __init__(self, datagram):
        self._waiting = [datagram]

    def recv(self, size, flags):
        if not self._waiting:
            raise BlockingIOError
        return self._waiting.pop()[:size]


def seeds():
    parts = [bytes([kind, 1, 192, 0, 2, 7, 0, 53]) + b"some data" for kind in (1, 6, 17, 47)]
    packets = [_built(each)[0] for each in parts]
    return [*parts, *packets, _message(packets[1]), b"".join(map(_message, packets))]


def check(data):
    for packet in [*read_packets(_Log(data), 2), parse_packet(data)]:
        assert packet.payload in data
        assert socket.inet_ntoa(socket.inet_aton(packet.address)) == packet.address
        assert packet.port is None or packet.protocol in ("tcp", "udp")
    assert sum(len(packet.payload) for packet in read_packets(_Log(data), 2)) <= len(data)

    # No packet's contents can hide, alter or forge another in the same datagram.
    built, meant = _built(data.ljust(8, b"\0"))
    datagram = _message(data, data[:9]) + _message(data, kind=_DONE_MESSAGE) + _message(built)
    assert list(read_packets(_Log(datagram), 2)) == [parse_packet(data), meant]


def _built(parts):
    """An IPv4 packet (RFC 791), and what it says."""
    protocol, options, address, port = struct.unpack_from(">BB4sH", parts)
    options %= 11
    rest = b"\1" * 4 * options + struct.pack(">HH", 40000, port) + parts[8:]
    header = struct.pack(">BxH5xB6x4s", 0x45 + options, 20 + len(rest), protocol, address)
    name = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp"}.get(protocol, f"ip-{protocol}")
    meant = Packet(name, socket.inet_ntoa(address), port if protocol in (6, 17) else None, rest)
    return header + rest, meant


def _message(packet, prefix=b"", kind=_PACKET_MESSAGE):
    body = bytes(4) + b"".join(
        struct.pack("=HH", 4 + len(value), field) + value + bytes(-len(value) % 4)
        for field, value in ((_PREFIX, prefix), (_PAYLOAD, packet))
    )
    return struct.pack("=IHHII", 16 + len(body), kind, 0, 0, 0) + body
