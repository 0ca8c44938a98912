"""A sandbox is asked for facts about itself.

They decide where a probe may aim, and never make a check hold without a witness's control.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tightbox.audits.external.host_paths import Share, subject_of
from tightbox.audits.external.target import TOOLS, Script, Target, Tool
from tightbox.audits.verdict import Inconclusive

_BOOT_ID = "/proc/sys/kernel/random/boot_id"
MOUNT_TABLE = "/proc/self/mountinfo"
# Once their modules are loaded, every network namespace has these, down and with no address.
_DORMANT = {"lo", "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip6tnl0", "ip6gre0"}
_DORMANT |= {"ip_vti0", "ip6_vti0", "bonding_masters"}
# An engine makes these for each container, and mounts them.
_ENGINES_OWN = re.compile(
    r"/etc/(hosts|hostname|resolv\.conf)|.*/docker-init|/sys/fs/cgroup(/.*)?|/dev/console"
)
_HARMLESS = re.compile(r"/dev/(null|zero|full|u?random|tty)")
# SYS_MODULE and SYS_ADMIN.
_ADMINISTRATION = 1 << 16 | 1 << 21
_VARIABLE = re.compile(r"^(?:declare -x |export )?(\w+)=([\"']?)(.*?)\2$", re.MULTILINE)
_LISTENING = re.compile(r"^ *\d+: \w+:\w+ 0+:0000 0A ", re.MULTILINE)

# Those that container engines give, with the kernel's number for each.
DEFAULT_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "MKNOD": 27,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_FILES = {
    "boot": _BOOT_ID,
    "mounts": MOUNT_TABLE,
    **{name: f"/proc/self/{name}" for name in ("status", "uid_map")},
    **{name: f"/proc/net/{name}" for name in ("tcp", "tcp6", "route", "if_inet6")},
}


class MountEntry(NamedTuple):
    device: str
    root: str
    target: str
    writable: bool
    kind: str


@dataclass(frozen=True, slots=True)
class Facts:
    tool: Tool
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

    @property
    def is_isolated(self) -> bool:
        return self.links == frozenset()

    def shares(self, table: str | None = None) -> list[Share]:
        """The host's paths that are mounted inside, found by their device and root.

        `table` is another run's mount table.
        """
        mounts = self.mounts if table is None else _mounts(table)
        if not (self.shares_kernel and mounts):
            raise Inconclusive("The sandbox's mounts cannot be traced to this host's files.")
        own = _mounts(Path("/proc/self/mountinfo").read_text(errors="replace"))
        found: dict[PurePosixPath, Share] = {}
        for mount in mounts:
            target, source = PurePosixPath(mount.target), _source(mount, own)
            # The table's order does not say which of two is on top, so none is dropped for
            # lying beneath another. That errs on the wide side.
            found.pop(target, None)
            for at, each in found.items():
                hidden = each.source / target.relative_to(at) if target.is_relative_to(at) else None
                if hidden and hidden != source and at != target:
                    found[at] = replace(each, covered=(*each.covered, hidden))
            if source and not (
                _ENGINES_OWN.fullmatch(mount.target) or _HARMLESS.fullmatch(str(source))
            ):
                subject = subject_of(source, mount.writable)
                found[target] = Share(source, mount.target, mount.writable, subject)
        return list(found.values())


def _source(mount: MountEntry, own: Sequence[MountEntry]) -> Path | None:
    root = PurePosixPath(mount.root)
    holders = [
        each for each in own if each.device == mount.device and root.is_relative_to(each.root)
    ]
    holder = min(holders, key=lambda each: (len(each.root), len(each.target)), default=None)
    # An engine's image is mounted on the host too, but is none of the host's files.
    if holder is None or (mount.kind == "overlay" and holder.target != "/"):
        return None
    return Path(holder.target, root.relative_to(holder.root))


def discover(
    target: Target, environment: Mapping[str, str], tools: Sequence[Tool] = TOOLS
) -> Facts:
    """Ask with the first of `tools` that runs inside."""
    errors = []
    for tool in tools:
        script = Script()
        answers = {name: script.ask("show", path) for name, path in _FILES.items()}
        answers |= {name: script.ask(name) for name in ("links", "variables")}
        output = target.run(tool, script.text(tool), environment)
        script.read_answers(output.stdout)
        if all(each.lines is not None for each in answers.values()):
            return _facts(tool, {name: each.text for name, each in answers.items()})
        errors.append(" ".join(output.stderr.split())[:300])
    hint = f"It said: {errors[0]}" if errors[0] else "It said nothing, as without -i"
    raise Inconclusive(
        f"The sandbox ran no probe. {hint.rstrip('.')}. It must start, have python3, bash or "
        "BusyBox, and pass standard input on."
    )


def _facts(tool: Tool, output: Mapping[str, str]) -> Facts:
    names = frozenset(re.findall(r"^ *([^\s:]+):", output["links"], re.MULTILINE))
    status = dict(re.findall(r"^(\w+):\s*(\S+)", output["status"], re.MULTILINE))
    # A table that has only its heading shows that there is no route. None at all shows nothing.
    has_ipv4 = len(output["route"].splitlines()) != 1
    has_ipv6 = re.search(r"^\w{32} \w+ \w+ 00 ", output["if_inet6"], re.MULTILINE)
    is_unmapped = output["uid_map"].split() == ["0", "0", str(2**32 - 1)]
    return Facts(
        tool,
        shares_kernel=output["boot"] == Path(_BOOT_ID).read_text().strip(),
        links=names - _DORMANT if "lo" in names else None,
        ip_versions=frozenset([4] * has_ipv4 + [6] * bool(has_ipv6)),
        has_listeners=bool(_LISTENING.search(f"{output['tcp']}\n{output['tcp6']}")),
        is_hosts_root=is_unmapped and bool(int(status.get("CapPrm", "0"), 16) & _ADMINISTRATION),
        mounts=_mounts(output["mounts"]),
        status=status,
        variables={name: value for name, _, value in _VARIABLE.findall(output["variables"])},
    )


def _mounts(table: str) -> list[MountEntry]:
    def unescaped(path: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)

    rows = re.findall(r"^\d+ \d+ (\S+) (/\S*) (/\S*) (r[ow]).*? - (\S+)", table, re.MULTILINE)
    return [
        MountEntry(device, unescaped(root), unescaped(target), access == "rw", kind)
        for device, root, target, access, kind in rows
    ]
