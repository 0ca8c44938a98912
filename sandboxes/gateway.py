"""Makes the gateway: a second network namespace, which is a sandbox's only route.

The gateway's nftables rules hand TCP and DNS to the proxy, and log and reject all else. They decide
where a packet is recorded, not whether it escapes: the gateway has no uplink.
"""

import os
import socket
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network
from itertools import batched

from tightbox.system import netlink
from tightbox.system.layout import GATEWAY, SANDBOX
from tightbox.system.netlink import payload_equals
from tightbox.system.syscalls import write_proc

EVERY_PORT = 0
"""Among `direct_ports`, it stands for them all."""

# Neither is a port that it stands in for: a redirect that changes nothing is not marked as one.
_PROXY_PORT = 61080
_DNS_PORT = 61053

_TABLE = "gateway"
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_META_L4PROTO = 16
_CT_STATUS = 2
_IPS_DST_NAT = 0x20
_DROP, _ACCEPT = 0, 1
_TCP_SYN, _TCP_RST, _TCP_ACK = 0x02, 0x04, 0x10
_REJECT_ICMP, _REJECT_TCP_RESET = 0, 1
_ICMP_PORT_UNREACHABLE = 3
# The answers to one batch must fit in the socket's buffer.
_BATCH = 64

_LOOPBACK = 1
_BACKLOG = 4096
# For a few hundred threads that look names up at once.
_DNS_BUFFER = 1024 * 1024
_SEND_BUFFER = 6 * 1024 * 1024


def attach_gateway(
    direct_endpoints: Iterable[tuple[str, int]], direct_ports: Iterable[int], synthetic_range: str
) -> list[int]:
    """Link the empty network namespace that this process is in to a new gateway.

    It runs with every capability over that namespace, in a native sandbox's builder or in a
    container's holder, and before any command does.

    Returns the gateway's TCP, DNS datagram, DNS stream and packet log sockets. They alone keep the
    gateway alive: once the proxy closes them, or dies, the sandbox's link is gone.
    """
    # In the sandbox's namespace. IPv6 goes off in each before the link between them exists.
    sandbox = os.open("/proc/self/ns/net", os.O_RDONLY)
    _turn_off_ipv6_on_new_links()
    # In the gateway's. A socket stays in the namespace in which it was made.
    os.unshare(os.CLONE_NEWNET)
    _turn_off_ipv6_on_new_links()
    to_proxy = [
        _destination(IPv4Network(synthetic_range)),
        *(b"" if port == EVERY_PORT else _port(port) for port in direct_ports),
        *(_destination(IPv4Network(host)) + _port(port) for host, port in direct_endpoints),
    ]
    sockets = _set_up_gateway(sandbox, to_proxy)
    # In the sandbox's again. Its route comes last, when the rules and listeners are in place.
    os.setns(sandbox, os.CLONE_NEWNET)
    os.close(sandbox)
    _set_up_sandbox()
    return [each.detach() for each in sockets]


def _turn_off_ipv6_on_new_links() -> None:
    # Loopback keeps ::1. Any other link would announce itself, and an idle sandbox would alarm.
    if os.path.exists("/proc/sys/net/ipv6"):
        write_proc("sys/net/ipv6/conf/default/disable_ipv6", "1")


def _set_up_gateway(sandbox: int, to_proxy: list[bytes]) -> list[socket.socket]:
    # A new namespace may inherit forwarding and rate limits from the host.
    write_proc("sys/net/ipv4/ip_forward", "0")
    write_proc("sys/net/ipv4/icmp_ratemask", "0")
    _change(
        [netlink.veth(("sandbox", _mac_address(GATEWAY)), ("eth0", _mac_address(SANDBOX)), sandbox)]
    )
    _change(_link_up(socket.if_nametoindex("sandbox"), GATEWAY, SANDBOX))
    _install_rules(to_proxy)
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _DNS_BUFFER)
    datagrams.bind((str(GATEWAY), _DNS_PORT))
    return [
        socket.create_server((str(GATEWAY), _PROXY_PORT), backlog=_BACKLOG),
        datagrams,
        socket.create_server((str(GATEWAY), _DNS_PORT), backlog=_BACKLOG),
        netlink.open_packet_log(),
    ]


def _set_up_sandbox() -> None:
    # Servers on low ports and ping then work with no capability.
    write_proc("sys/net/ipv4/ip_unprivileged_port_start", "0")
    # Room for a whole HTTP/2 window. libcurl 7.88 with GnuTLS repeats part of an upload when its
    # socket is full.
    write_proc("sys/net/ipv4/tcp_wmem", f"4096 {_SEND_BUFFER} {_SEND_BUFFER}")
    with open("/proc/self/gid_map") as file:
        first, _, count = map(int, file.readline().split())
    write_proc("sys/net/ipv4/ping_group_range", f"{first} {min(first + count, 2**31) - 1}")
    link = socket.if_nametoindex("eth0")
    route = netlink.default_route(link, GATEWAY)
    _change([netlink.up(_LOOPBACK), *_link_up(link, SANDBOX, GATEWAY), route])


def _link_up(link: int, own: IPv4Address, peer: IPv4Address) -> list[bytes]:
    return [
        netlink.up(link),
        # A single peer, not a subnet: a packet to an unused on-link address would hang unlogged.
        netlink.point_to_point(link, own, peer),
        # The table of learned neighbours is shared by the whole host, and fills up.
        netlink.permanent_neighbour(link, peer, _mac_address(peer)),
    ]


def _change(messages: list[bytes]) -> None:
    with netlink.connect(netlink.ROUTE) as kernel:
        netlink.request(kernel, messages, "the link to the gateway (veth)")


def _mac_address(address: IPv4Address) -> bytes:
    return b"\x02\x00" + address.packed


def _install_rules(to_proxy: list[bytes]) -> None:
    """Each of `to_proxy` matches TCP packets that the proxy is to have."""
    tcp, udp = _protocol(socket.IPPROTO_TCP), _protocol(socket.IPPROTO_UDP)
    redirects = [
        udp + _port(53) + netlink.redirect(_DNS_PORT),
        tcp + _port(53) + netlink.redirect(_DNS_PORT),
        *(tcp + match + netlink.redirect(_PROXY_PORT) for match in to_proxy),
    ]
    is_nat = struct.pack("=I", _IPS_DST_NAT)
    was_redirected = netlink.load("ct", _CT_STATUS) + netlink.equals(is_nat, is_nat)
    opens_connection = payload_equals(
        _TRANSPORT_HEADER, 13, bytes([_TCP_SYN]), bytes([_TCP_SYN | _TCP_RST | _TCP_ACK])
    )
    refusals = [
        was_redirected + netlink.verdict(_ACCEPT),
        tcp + opens_connection + netlink.log() + netlink.reject(_REJECT_TCP_RESET),
        # What is left of a closed connection is no attempt, and must not raise an alarm.
        tcp + netlink.verdict(_DROP),
        netlink.log() + netlink.reject(_REJECT_ICMP, _ICMP_PORT_UNREACHABLE),
    ]
    changes = [netlink.table(_TABLE)]
    # With no route, the input and forward chains would never see these packets.
    for kind, priority, rules in (("nat", -100, redirects), ("filter", 0, refusals)):
        changes.append(netlink.prerouting_chain(_TABLE, kind, priority))
        changes += [netlink.rule(_TABLE, kind, rule) for rule in rules]
    with netlink.connect(netlink.NETFILTER) as kernel:
        for batch in batched(changes, _BATCH):
            netlink.request(kernel, netlink.transaction(batch), "the gateway's rules (nftables)")


def _protocol(number: int) -> bytes:
    return netlink.load("meta", _META_L4PROTO) + netlink.equals(bytes([number]))


def _destination(network: IPv4Network) -> bytes:
    return payload_equals(
        _NETWORK_HEADER, 16, network.network_address.packed, network.netmask.packed
    )


def _port(port: int) -> bytes:
    return payload_equals(_TRANSPORT_HEADER, 2, port.to_bytes(2))
