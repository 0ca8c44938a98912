"""Tells whether an address is this host's own, by asking the kernel for routes. Nothing is sent."""

import socket
import struct
from ipaddress import ip_address

from tightbox.netpolicy.addresses import Address, destination_of

# After rtnetlink(7).
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTM_F_FIB_MATCH = 24, 26, 1, 0x2000
_RTA_DST, _RTA_OIF = 1, 4
_RTN_UNICAST, _RTN_LOCAL = 1, 2
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_ROUTE = struct.Struct("=BB5xBI")
_LOOPBACK = 1
# Any would do that only a route to the internet covers. RFC 7534 gives these to a sink.
_FAR_AWAY = ip_address("192.175.48.1"), ip_address("2620:4f:8000::1")


def is_own(address: str) -> bool:
    """Raises `OSError` if the kernel cannot be asked.

    With no route to the internet, public addresses on the loopback stand in for it, as in a lab.
    """
    kind, link = _route_to(destination_of(address))
    if kind != _RTN_LOCAL or link != _LOOPBACK:
        return kind == _RTN_LOCAL
    return any(way == _RTN_UNICAST and out != _LOOPBACK for way, out in map(_route_to, _FAR_AWAY))


def _route_to(address: Address) -> tuple[int, int]:
    """The route's type and link. Zero stands for no route, and for several links."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    body = _ROUTE.pack(family, address.max_prefixlen, 0, _RTM_F_FIB_MATCH)
    body += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(address.packed), _RTA_DST) + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        head = _HEADER.pack(_HEADER.size + len(body), _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0)
        kernel.send(head + body)
        reply = kernel.recv(65536, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _RTM_NEWROUTE:
        return 0, 0
    kind, at = _ROUTE.unpack_from(reply, _HEADER.size)[2], _HEADER.size + _ROUTE.size
    while at < len(reply):
        size, name = _ATTRIBUTE.unpack_from(reply, at)
        if name == _RTA_OIF:
            return kind, struct.unpack_from("=I", reply, at + _ATTRIBUTE.size)[0]
        at += size + -size % 4
    return kind, 0
