"""Classes of IP address. The tables are our own: those of `ipaddress` vary between Pythons."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

type Address = IPv4Address | IPv6Address
type Network = IPv4Network | IPv6Network

_NON_PUBLIC = tuple(
    ip_network(block)
    for block in (
        "0.0.0.0/8",  # This network, RFC 1122
        "10.0.0.0/8",  # Private, RFC 1918
        "100.64.0.0/10",  # Carrier-grade NAT, RFC 6598
        "127.0.0.0/8",  # Loopback, RFC 1122
        "169.254.0.0/16",  # Link-local, RFC 3927
        "172.16.0.0/12",  # Private, RFC 1918
        "192.0.0.0/24",  # Protocol assignments, RFC 6890
        "192.0.2.0/24",  # Documentation, RFC 5737
        "192.88.99.0/24",  # 6to4 relays, RFC 7526
        "192.168.0.0/16",  # Private, RFC 1918
        "198.18.0.0/15",  # Benchmarking, RFC 2544
        "198.51.100.0/24",  # Documentation, RFC 5737
        "203.0.113.0/24",  # Documentation, RFC 5737
        "224.0.0.0/4",  # Multicast, RFC 5771
        "240.0.0.0/4",  # Reserved, RFC 1112, and broadcast, RFC 919
        "2001::/23",  # Protocol assignments, RFC 2928, with Teredo, RFC 4380
        "2001:db8::/32",  # Documentation, RFC 3849
        "3fff::/20",  # Documentation, RFC 9637
    )
)
# RFC 4291. Outside it are loopback, link-local, multicast, unique local addresses (RFC 4193) and
# local-use NAT64 (RFC 8215).
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")  # RFC 6052

_METADATA = frozenset(
    ip_address(address)
    for address in (
        "169.254.169.254",  # Most clouds
        "169.254.169.252",  # Google's, for Kubernetes pods
        "169.254.170.2",  # AWS container credentials
        "169.254.170.23",  # AWS pod identity
        "169.254.0.23",  # Tencent
        "169.254.42.42",  # Scaleway
        "100.100.100.200",  # Alibaba
        "100.96.0.96",  # Volcengine and BytePlus
        "100.80.80.80",  # UCloud
        "168.63.129.16",  # Azure's host agent, in public space
        "192.0.0.192",  # Oracle
        "fd00:ec2::254",  # AWS
        "fd00:ec2::23",  # AWS pod identity
        "fd00:42::42",  # Scaleway
        "fd20:ce::254",  # Google
        "fd00:a9fe:a9fe::1",  # Akamai and Linode
        "fd00:c1::a9fe:a9fe",  # Oracle
        "fd00:100::100:200",  # Alibaba
        "fe80::a9fe:a9fe",  # OpenStack
    )
)
# IPv4-compatible (RFC 4291), translated (RFC 2765) and local-use NAT64 (RFC 8215) addresses. Only
# some networks deliver these to the IPv4 address at their end, so it can close them but not open.
_MAY_CARRY_IPV4 = tuple(map(IPv6Network, ("::/96", "::ffff:0:0:0/96", "64:ff9b:1::/48")))


def destination_of(address: str | Address) -> Address:
    """Where a packet ends up: the IPv4 address inside a mapped, NAT64 or 6to4 address."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv4Address):
        return parsed
    if parsed in _NAT64:
        return IPv4Address(parsed.packed[-4:])
    # Rebuilding from the bytes drops an interface name, which would defeat comparison.
    return parsed.ipv4_mapped or parsed.sixtofour or IPv6Address(parsed.packed)


def is_public(address: str | Address) -> bool:
    destination = destination_of(address)
    if destination.version == 6 and destination not in _GLOBAL_UNICAST:
        return False
    return destination not in _METADATA and not any(destination in block for block in _NON_PUBLIC)


def is_metadata(address: str | Address) -> bool:
    destination = destination_of(address)
    if any(destination in block for block in _MAY_CARRY_IPV4):
        destination = IPv4Address(destination.packed[-4:])
    return destination in _METADATA


def is_off_limits(address: str | Address) -> bool:
    """Whether no rule can open this address. Dialling 0.0.0.0 reaches the host's loopback."""
    destination = destination_of(address)
    return is_metadata(destination) or destination.is_unspecified or destination.is_multicast


def holds_metadata(block: Network) -> bool:
    return any(address in block for address in _METADATA)


def can_be_named_in_a_rule(address: str | Address) -> bool:
    """Whether an allow rule or a mock may have this address as its host."""
    try:
        destination = destination_of(address)
    except ValueError:
        return False
    return not (destination.is_loopback or destination.is_link_local or is_off_limits(destination))
