"""Tells whether an address is this host's own, by asking the kernel for routes. Nothing is sent."""

import socket
import struct
from collections.abc import Iterator
from ipaddress import ip_address
from typing import NamedTuple

from tightbox.netpolicy.addresses import Address, destination_of

# After rtnetlink(7).
_RTM_NEWROUTE, _RTM_GETROUTE, _RTM_F_FIB_MATCH = 24, 26, 0x2000
_NLM_F_REQUEST, _NLM_F_DUMP = 1, 0x300
_RTA_DST, _RTA_OIF = 1, 4
_RTA_NEXT_HOPS = frozenset((5, 9, 18, 30))  # GATEWAY, MULTIPATH, VIA and NH_ID.
_RTN_UNICAST, _RTN_LOCAL = 1, 2
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_ROUTE = struct.Struct("=BB5xBI")
_LOOPBACK = struct.pack("=I", 1)


class _Route(NamedTuple):
    prefix: int
    kind: int
    attributes: dict[int, bytes]

    @property
    def is_on_loopback(self) -> bool:
        return self.attributes.get(_RTA_OIF) == _LOOPBACK

    @property
    def is_uplink(self) -> bool:
        # A tunnel needs no router, and may take the default route in two halves.
        leads_on = self.prefix <= 1 or not _RTA_NEXT_HOPS.isdisjoint(self.attributes)
        return leads_on and self.kind == _RTN_UNICAST and not self.is_on_loopback


def is_own(address: str) -> bool:
    """Raises `OSError` if the kernel cannot be asked.

    With no uplink, public addresses on the loopback stand in for the internet, as in a lab.
    """
    routes = [next(_routes(each), None) for each in {ip_address(address), destination_of(address)}]
    local = [each for each in routes if each and each.kind == _RTN_LOCAL]
    if local and all(each.is_on_loopback for each in local):
        return any(each.is_uplink for each in _routes(None))
    return bool(local)


def _routes(address: Address | None) -> Iterator[_Route]:
    """Take one for the route to an address. With None, they are all those of every table."""
    flags, body = _NLM_F_REQUEST | _NLM_F_DUMP, _ROUTE.pack(socket.AF_UNSPEC, 0, 0, 0)
    if address:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        flags = _NLM_F_REQUEST
        body = _ROUTE.pack(family, address.max_prefixlen, 0, _RTM_F_FIB_MATCH)
        body += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(address.packed), _RTA_DST) + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(body), _RTM_GETROUTE, flags, 0, 0) + body)
        while True:
            for message, route in _records(kernel.recv(65536, socket.MSG_DONTWAIT), _HEADER):
                if message != _RTM_NEWROUTE:
                    return
                attributes = dict(_records(route[_ROUTE.size :], _ATTRIBUTE))
                _, prefix, kind, _ = _ROUTE.unpack_from(route)
                yield _Route(prefix, kind, attributes)


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and payload of each message or attribute."""
    at = 0
    while at < len(data):
        size, kind = header.unpack_from(data, at)[:2]
        yield kind, data[at + header.size : at + size]
        at += size + -size % 4
