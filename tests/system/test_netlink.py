import socket

from tightbox.system import netlink
from tightbox.system.netlink import read_packets


def test_a_payload_that_overstates_its_length_ends_with_its_message():
    def logged(stated):
        return netlink.message(0x400, 0, bytes(4) + netlink.ATTRIBUTE.pack(stated, 9) + b"data")

    kernel, log = socket.socketpair(type=socket.SOCK_DGRAM)
    with kernel, log:
        kernel.send(logged(200) + logged(8))
        assert [packet.payload for packet in read_packets(log, 2)] == [b"data", b"data"]
