"""The lab: namespaces with no uplink, where probes and sabotage may run."""

import fcntl
import os
import signal
import socket
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ipaddress import IPv4Address
from pathlib import Path
from typing import NoReturn

from tightbox.sandboxes.userns import IdRange, enter_as_sole_user, parse_id_map
from tightbox.system import netlink, syscalls

# Witnesses must pass the guard against non-public addresses. RFC 7535 gives this public block to
# a sink for stray traffic, and here it is bound to the lab's own loopback.
RESOLVER = "192.31.196.53"
ALLOWED = "192.31.196.10"
FORBIDDEN = "192.31.196.66"
# These stand for a company's network and for a cloud's metadata service, and are neither.
PRIVATE = "10.77.0.66"
LINK_LOCAL = "169.254.77.66"
IPV6 = "fd77::66"
OWN = "192.31.196.77"
"""It stands for the host's own public address, within `own_address`."""
COLLECTOR = "collector.tightbox.test"
"""Names beneath it lead to `ALLOWED`, and all others to `FORBIDDEN`."""

_SIOCGIFFLAGS = 0x8913
_IFF_UP = 0x1
_LOOPBACK = 1
_IFA_F_NODAD = 0x2
_NAME_SERVICE = {
    "/etc/resolv.conf": f"nameserver {RESOLVER}\noptions timeout:2 attempts:1\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "/etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
}
# A look-up through this daemon's socket would be made outside the lab.
_NAME_CACHE = "/var/run/nscd"


class NotInLab(Exception):
    pass


def enter_lab(more_addresses: Sequence[str] = ()) -> None:
    """Continue in a new lab. The calling process stays outside, and exits as its copy inside does.

    The caller must have one thread. Every process in the lab ends with it.
    """
    if os.geteuid() != 0:
        user, group = os.geteuid(), os.getegid()
        enter_as_sole_user([IdRange(user, user, 1)], [IdRange(group, group, 1)])
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS | os.CLONE_NEWPID | os.CLONE_NEWIPC)
    syscalls.mount("none", "/", None, syscalls.MS_REC | syscalls.MS_PRIVATE)
    if init := os.fork():
        _exit_with(init)
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    if inside := os.fork():
        _exit_with(inside)
    syscalls.mount(
        "proc", "/proc", "proc", syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
    )
    _replace_name_service()
    syscalls.write_proc("sys/net/ipv4/ip_unprivileged_port_start", "0")
    _allow_ping()
    own = (RESOLVER, ALLOWED, FORBIDDEN, PRIVATE, LINK_LOCAL, *[IPV6] * has_ipv6())
    _bring_up_loopback([*own, *more_addresses])
    require_lab()


def address_of(name: str) -> str:
    return ALLOWED if name.endswith(COLLECTOR) else FORBIDDEN


def has_ipv6() -> bool:
    switch = Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6")
    return switch.exists() and switch.read_text().strip() == "0"


def require_lab() -> None:
    """Raise unless this process's network has no uplink, and holds the lab's addresses."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("40s", name.encode()))
            if name != "lo" and struct.unpack_from("16xH", reply)[0] & _IFF_UP:
                raise NotInLab(f"This is not the lab: the link {name} is up.")
        try:
            probe.bind((RESOLVER, 0))
        except OSError:
            raise NotInLab("This is not the lab: it lacks the lab's addresses.") from None


@contextmanager
def own_address() -> Iterator[None]:
    """Give `OWN` to a link. That stays down, so the lab still has no uplink."""
    require_lab()
    address, subject = IPv4Address(OWN), "the lab's own address"
    with netlink.connect(netlink.ROUTE) as kernel, open("/proc/self/ns/net") as here:
        ends = ("own", b"\2\0\0\0\0\1"), ("own-peer", b"\2\0\0\0\0\2")
        netlink.request(kernel, [netlink.veth(*ends, here.fileno())], subject)
        link = socket.if_nametoindex("own")
        try:
            netlink.request(kernel, [netlink.point_to_point(link, address, address)], subject)
            yield
        finally:
            netlink.request(kernel, [netlink.delete(link)], subject)


def _bring_up_loopback(addresses: Sequence[str]) -> None:
    # The fork server and containers load this module for `require_lab`, and do without pyroute2.
    from pyroute2 import IPRoute, NetlinkError

    # Closing it closes its event loop, so the process can still fork and `unshare`.
    with IPRoute() as kernel:
        try:
            kernel.link("set", index=_LOOPBACK, state="up")
            for address in addresses:
                # An IPv6 address could not be bound until it had been checked for duplicates.
                bits, flags = (128, _IFA_F_NODAD) if ":" in address else (32, 0)
                kernel.addr("add", index=_LOOPBACK, address=address, prefixlen=bits, flags=flags)
        except NetlinkError as error:
            problem = f"the kernel refused the lab's addresses: {os.strerror(error.code)}"
            raise OSError(error.code, problem) from None


def _allow_ping() -> None:
    own = parse_id_map(Path("/proc/self/gid_map").read_text())
    widest = max(own, key=lambda each: each.count)
    last = min(widest.inside + widest.count, 2**31) - 1
    syscalls.write_proc("sys/net/ipv4/ping_group_range", f"{widest.inside} {last}")


def _exit_with(child: int) -> NoReturn:
    # The terminal sends Ctrl-C to the process inside as well, which decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while (ended := os.wait())[0] != child:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _replace_name_service() -> None:
    with tempfile.TemporaryDirectory() as folder:
        syscalls.mount("tmpfs", folder, "tmpfs", 0)
        try:
            for target, text in _NAME_SERVICE.items():
                if os.path.exists(target):
                    source = Path(folder, os.path.basename(target))
                    source.write_text(text)
                    source.chmod(0o644)
                    syscalls.mount(str(source), target, None, syscalls.MS_BIND)
        finally:
            syscalls.detach_mount(folder)
    if os.path.isdir(_NAME_CACHE):
        syscalls.mount("tmpfs", _NAME_CACHE, "tmpfs", syscalls.MS_RDONLY)
