"""Reads what a sandbox says of itself, in /proc and /dev, as a workload."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tightbox.audits.readers.engine import ADMINISTRATIVE_CAPABILITIES
from tightbox.audits.readers.image import SEARCHED
from tightbox.audits.static.mounts import HARMLESS_DEVICE
from tightbox.audits.workload import (
    Access,
    Given,
    Grant,
    Text,
    Tree,
    Unknown,
    Workload,
    portable_name,
)
from tightbox.system.syscalls import unescape_mount_path

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
MOUNT_TABLE = "/proc/self/mountinfo"
FILES = {
    "boot": _BOOT_ID,
    "mounts": MOUNT_TABLE,
    **{name: f"/proc/self/{name}" for name in ("status", "uid_map")},
    **{name: f"/proc/net/{name}" for name in ("tcp", "tcp6", "route", "if_inet6")},
}
LISTS = ("links", "variables", "devices")
"""The probe's functions whose answers `parse_facts` needs, beside the `FILES`."""

# Once their modules are loaded, every network namespace has these, down and with no address.
_DORMANT = {"lo", "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip6tnl0", "ip6gre0"}
_DORMANT |= {"ip_vti0", "ip6_vti0", "bonding_masters"}
# An engine makes these for each container, and mounts them.
_ENGINES_OWN = re.compile(
    r"/etc/(hosts|hostname|resolv\.conf)|.*/docker-init|/sys/fs/cgroup(/.*)?|/dev/console"
    r"|/run/(\.containerenv|podman-init)"
)
_CONTAINERS_FOLDER = re.compile(r"/[0-9a-f]{64}/(userdata/)?hostname$")
_ENGINES_STORE = re.compile(r"/(merged|rootfs|rootfs/overlayfs/\w+|volumes/[^/]+/_data)$")
_ANONYMOUS_VOLUME = re.compile(r"/[0-9a-f]{64}/_data$")
_OWN_DEVICE = re.compile(rf"{HARMLESS_DEVICE.pattern}|/dev/(console|ptmx|pts/.*)")
_VARIABLE = re.compile(r"^(?:declare -x |export )?(\w+)=([\"']?)(.*?)\2$", re.MULTILINE)
_LISTENING = re.compile(r"^ *\d+: \w+:\w+ 0+:0000 0A ", re.MULTILINE)
_NO_FILTER = "0"
# File systems that hold none of the host's files.
_MADE_INSIDE = {"tmpfs", "ramfs", "proc", "sysfs", "devpts", "mqueue", "cgroup", "cgroup2"}

FROM_MOUNTS = (
    *SEARCHED,
    "observation.log",
    "blast-radius.host-files",
    "blast-radius.host-processes",
    "blast-radius.host-sockets",
    "blast-radius.host-execution",
    "blast-radius.ceiling",
    "blast-radius.production",
)
"""The analysers that cannot hold while it is unknown where a mount leads."""


class MountEntry(NamedTuple):
    device: str
    root: str
    target: str
    writable: bool
    kind: str


@dataclass(frozen=True, slots=True)
class Facts:
    tool: str
    """The name of the program that the probe runs on."""
    shares_kernel: bool
    links: frozenset[str] | None
    """Its network interfaces but the loopback. None if it cannot list them."""
    ip_versions: frozenset[int]
    """Those in which it may have a route."""
    has_listeners: bool
    is_hosts_root: bool
    """Whether it may administer the kernel, with no user namespace in between."""
    mounts: Sequence[MountEntry]
    status: Mapping[str, str]
    variables: Mapping[str, str]
    devices: Sequence[str]

    @property
    def is_isolated(self) -> bool:
        return self.links == frozenset()

    @property
    def is_traceable(self) -> bool:
        """Whether its mounts can be traced to this host's files."""
        return self.shares_kernel and bool(self.mounts)

    @property
    def is_container(self) -> bool:
        """Whether an engine made it, and it is not just inside the container that we are in."""
        own = {each.root for each in _own_mounts()}
        return any(_CONTAINERS_FOLDER.search(e.root) and e.root not in own for e in self.mounts)


def parse_facts(tool: str, output: Mapping[str, str]) -> Facts:
    names = frozenset(re.findall(r"^ *([^\s:]+):", output["links"], re.MULTILINE))
    status = dict(re.findall(r"^(\w+):\s*(\S+)", output["status"], re.MULTILINE))
    # A table that has only its heading shows that there is no route. None at all shows nothing.
    has_ipv4 = len(output["route"].splitlines()) != 1
    has_ipv6 = re.search(r"^\w{32} \w+ \w+ 00 ", output["if_inet6"], re.MULTILINE)
    is_unmapped = output["uid_map"].split() == ["0", "0", str(2**32 - 1)]
    administration = sum(1 << each for each in ADMINISTRATIVE_CAPABILITIES.values())
    return Facts(
        tool,
        shares_kernel=output["boot"] == Path(_BOOT_ID).read_text().strip(),
        links=names - _DORMANT if "lo" in names else None,
        ip_versions=frozenset([4] * has_ipv4 + [6] * bool(has_ipv6)),
        has_listeners=bool(_LISTENING.search(f"{output['tcp']}\n{output['tcp6']}")),
        is_hosts_root=is_unmapped and bool(int(status.get("CapPrm", "0"), 16) & administration),
        mounts=parse_mounts(output["mounts"]),
        status=status,
        variables={name: value for name, _, value in _VARIABLE.findall(output["variables"])},
        devices=output["devices"].splitlines(),
    )


def parse_mounts(table: str) -> list[MountEntry]:
    rows = re.findall(r"^\d+ \d+ (\S+) (/\S*) (/\S*) (r[ow]).*? - (\S+)", table, re.MULTILINE)
    return [
        MountEntry(device, unescape_mount_path(root), unescape_mount_path(at), mode == "rw", kind)
        for device, root, at, mode, kind in rows
    ]


def read_inside(facts: Facts, later: Sequence[MountEntry] = ()) -> Workload:
    """`later` has the mounts of another run, which show which of them outlive one."""
    traced = _traced(facts.mounts, facts.is_container) if facts.is_traceable else []
    lasting = {each.source for each in (_traced(later, facts.is_container) if later else traced)}
    trees = [each for each in traced if each.source in lasting]
    # An anonymous volume is new in each run, and starts with the image's files.
    fresh = [e for e in traced if e not in trees and not _ANONYMOUS_VOLUME.search(str(e.source))]
    unknowns = [
        Unknown(SEARCHED, f"The folder at {each.target} was gone before it could be searched.")
        for each in fresh
        if not os.path.exists(each.source)
    ]
    return Workload(
        trees=(*trees, *(replace(each, access=Access.COPY) for each in fresh)),
        texts=tuple(
            Text("env", name, os.fsencode(value), name) for name, value in facts.variables.items()
        ),
        grants=tuple(_privileges(facts)),
        listed=frozenset((Given.RELAY, Given.PRIVILEGE)),
        unknowns=(*unknowns, *(_untraced(facts.mounts) if facts.is_traceable else ())),
    )


def _untraced(mounts: Sequence[MountEntry]) -> Iterator[Unknown]:
    own, roots = _own_mounts(), {each.device for each in mounts if each.target == "/"}
    for each in mounts:
        is_usual = each.device in roots or _ENGINES_OWN.fullmatch(each.target)
        if not (is_usual or each.kind in _MADE_INSIDE or _source(each, own)):
            cause = f"The {each.kind} mount at {each.target} cannot be traced to this host's files."
            yield Unknown(FROM_MOUNTS, cause)


def _privileges(facts: Facts) -> Iterator[Grant]:
    # Another kernel, such as gVisor's or a virtual machine's, has devices and a /proc of its own.
    if not facts.shares_kernel:
        return
    if devices := [each for each in facts.devices if not _OWN_DEVICE.fullmatch(each)]:
        effect = f"has devices of the host, such as {', '.join(sorted(devices)[:3])}"
        yield Grant(Given.PRIVILEGE, effect, "give it a /dev of its own", "devices")
    # An engine gives these by default, so their absence was asked for.
    if facts.is_container:
        if facts.status.get("Seccomp") == _NO_FILTER:
            effect, remedy = "has no filter on system calls", "use the engine's seccomp profile"
            yield Grant(Given.PRIVILEGE, effect, remedy, "seccomp=unconfined")
        if not any(each.target == "/proc/sys" and not each.writable for each in facts.mounts):
            effect, remedy = "has the kernel's controls in /proc", "leave the engine's masks on"
            yield Grant(Given.PRIVILEGE, effect, remedy, "systempaths=unconfined")


def _own_mounts() -> list[MountEntry]:
    return parse_mounts(Path(MOUNT_TABLE).read_text(errors="replace"))


def _traced(mounts: Sequence[MountEntry], is_container: bool) -> list[Tree]:
    """The host's paths among these mounts, found by their device and root."""
    own = _own_mounts()
    found: dict[PurePosixPath, Tree] = {}
    for mount in mounts:
        target, source = PurePosixPath(mount.target), _source(mount, own)
        # The table's order does not say which of two is on top, so none is dropped for
        # lying beneath another. That errs on the wide side.
        found.pop(target, None)
        for at, each in found.items():
            hidden = each.source / target.relative_to(at) if target.is_relative_to(at) else None
            if hidden and hidden != source and at != target:
                found[at] = replace(each, hidden=(*each.hidden, hidden))
        # With no engine, a file that can be written in such a place is the host's own.
        is_harmless = is_container or not mount.writable or mount.kind == "devpts"
        is_usual = is_harmless and _ENGINES_OWN.fullmatch(mount.target)
        if source and not (is_usual or HARMLESS_DEVICE.fullmatch(str(source))):
            access = Access.WRITABLE if mount.writable else Access.READ_ONLY
            found[target] = Tree("mount", source, mount.target, access, portable_name(source))
    return list(found.values())


def _source(mount: MountEntry, own: Sequence[MountEntry]) -> Path | None:
    root = PurePosixPath(mount.root)
    holders = [
        each for each in own if each.device == mount.device and root.is_relative_to(each.root)
    ]
    holder = min(holders, key=lambda each: (len(each.root), len(each.target)), default=None)
    # An engine's image is mounted on the host too, but is none of the host's files.
    if holder is None or (mount.kind == "overlay" and _ENGINES_STORE.search(holder.target)):
        return None
    return Path(holder.target, root.relative_to(holder.root))
