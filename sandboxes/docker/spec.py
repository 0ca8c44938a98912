"""What the engine is given for a trial's containers: settings, checked mounts and shared volumes.

The engine is root and follows links, so it cannot be trusted with every mount.
"""

import functools
import os
import posixpath
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import GVISOR, RUNC, Mount, Task, Volume
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import DockerClient, failing_as
from tightbox.sandboxes.docker.guest_init import GuestConfig
from tightbox.sandboxes.docker.holder import RENDEZVOUS_FOLDER
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.docker.owners import NOBODY, OWNER_CALLS
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import LINK, LISTING, read_listing
from tightbox.sandboxes.native.seccomp import filter_programs
from tightbox.sandboxes.spec import MIB, Bind
from tightbox.system.layout import HOSTNAME
from tightbox.system.paths import is_within

CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
_HOLDERS_CAPABILITIES = (
    *("NET_ADMIN", "SYS_ADMIN"),
    # To enter the engine's mount namespace, and to write maps of ids.
    *("SYS_CHROOT", "SETUID", "SETGID", "SETFCAP"),
    # To see the workload's open files, and to end it.
    *("SYS_PTRACE", "KILL"),
)
_PERIOD = 100_000
# What shares the cgroup with the workload: PID 1, and gVisor's kernel with its threads.
OWN_MEMORY = {RUNC: 24 * MIB, GVISOR: 128 * MIB}
_OWN_TASKS = {RUNC: 3, GVISOR: 4096}
# The engine's own list, and the rest of what a native sandbox hides.
_HIDDEN = """
    /proc/acpi /proc/asound /proc/cmdline /proc/interrupts /proc/kallsyms /proc/kcore /proc/keys
    /proc/key-users /proc/latency_stats /proc/sched_debug /proc/scsi /proc/timer_list
    /proc/timer_stats /sys/firmware /sys/devices/virtual/dmi /sys/devices/virtual/powercap
"""
HIDDEN = tuple(_HIDDEN.split())
READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
# The loader, OpenSSL and a locale's converter would each load the image's code into PID 1, which
# has no filter yet. Commands do not inherit these.
_NO_PLUGINS = {
    **dict.fromkeys(("LD_PRELOAD", "LD_AUDIT"), ""),
    **dict.fromkeys(("OPENSSL_CONF", "OPENSSL_MODULES"), os.devnull),
    "LC_ALL": "C",
}

type Settings = dict[str, Any]

_MAX_LINKS = 40


@dataclass(frozen=True)
class Plan:
    """All that `launch` needs to start a workload's container."""

    guest: GuestConfig
    image: str
    runtime: str
    make_network: Callable[..., list[int]]
    """Runs in the holder, and returns the gateway's sockets."""
    lent: tuple[int, ...] = ()
    """Fds for `make_network`."""
    more: Mapping[str, Any] = field(default_factory=dict)
    """Settings of the workload's container that win over the usual ones."""
    volumes: Sequence[Settings] = ()
    tmpfs: Mapping[str, str] = field(default_factory=dict)
    joins: str | None = None
    """A container that has a gateway already, whose network this one is to share."""
    own_binds: Sequence[Bind] = ()
    binds: Sequence[Bind] | None = None
    """In place of the spec's."""
    owns_mounts: bool = True
    """Whether an ordinary caller's files in a mount are the workload's, or keep their owner."""

    @property
    def is_gvisor(self) -> bool:
        return self.runtime == GVISOR

    @property
    def all_binds(self) -> list[Bind]:
        spec = self.guest.spec
        return [*spec.tools, *(spec.binds if self.binds is None else self.binds), *self.own_binds]

    @property
    def capabilities(self) -> list[str]:
        """Without no_new_privs, PID 1 needs one more to load its filter, and one to drop both."""
        identity = self.guest.spec.identity
        more = ["SYS_ADMIN", "SETPCAP"] * identity.sudo + ["SETFCAP"] * identity.may_setcap
        return [*CAPABILITIES, *more]

    def guarding(self, mapped: Collection[str]) -> "Plan":
        """For a container in which these sources are mapped."""
        guarded = tuple(e.target for e in self.all_binds if e.writable and e.source in mapped)
        if not guarded:
            return self
        if self.is_gvisor and self.guest.spec.identity.id == NOBODY:
            raise SandboxError(
                "Under gVisor the user nobody would own every other user's files in a writable "
                "mount. Choose another sandbox.user."
            )
        own = filter_programs(sole_user=False, host_writable=True, also_watched=OWNER_CALLS)
        filters = self.guest.filters and (*own, *self.guest.filters[len(own) :])
        return replace(self, guest=replace(self.guest, guarded=guarded, filters=filters))

    def workload(self, bundle: Path, holder: str, mapped: Mapping[str, str]) -> Settings:
        """`mapped` has the paths to bind in place of some sources."""
        spec = self.guest.spec
        binds = [replace(e, source=mapped.get(e.source, e.source)) for e in self.all_binds]
        # Under gVisor PID 1 needs this to read the marks of commands, which do not inherit it.
        added = [*self.capabilities, *["SYS_RESOURCE"] * (self.runtime == GVISOR)]
        host: Settings = _host([Bind(str(bundle), runtime_bundle.INSIDE), *binds]) | {
            "NetworkMode": f"container:{holder}",
            "Tmpfs": dict(self.tmpfs),
            "Runtime": self.runtime,
            "CapAdd": added,
            "MaskedPaths": HIDDEN,
            "ReadonlyPaths": READ_ONLY,
            "ShmSize": spec.limits.memory,
            "SecurityOpt": [f"no-new-privileges={str(not spec.identity.sudo).lower()}"],
            **self._memory(),
            # runsc cannot change a running container's limits.
            **(self.later_limits() if self.runtime == GVISOR else {}),
        }
        host["Mounts"] += self.volumes
        host |= self.more
        streams = dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout"), True)
        return _container(self.image, "guest_init") | streams | {"HostConfig": host}

    def later_limits(self) -> Settings:
        """Set before the first command. Set sooner, small ones would keep PID 1 from starting."""
        limits = self.guest.spec.limits
        settings: Settings = {}
        if "cpus" in limits.mechanisms:
            settings |= {"CpuPeriod": _PERIOD, "CpuQuota": max(int(limits.cpus * _PERIOD), 1000)}
        if "processes" in limits.mechanisms or self.runtime == GVISOR:
            settings["PidsLimit"] = limits.processes + _OWN_TASKS[self.runtime]
        return settings

    def _memory(self) -> Settings:
        limits = self.guest.spec.limits
        total = limits.memory + OWN_MEMORY[self.runtime]
        return {"Memory": total, "MemorySwap": total} if "memory" in limits.mechanisms else {}


def helper_settings(image: str, bundle: Path, rendezvous: Path) -> Settings:
    """For a container of tightbox's own, with no network. It may read the caller's two folders."""
    binds = [Bind(str(bundle), runtime_bundle.INSIDE), Bind(str(rendezvous), RENDEZVOUS_FOLDER)]
    own = {
        "NetworkMode": "none",
        "LogConfig": {"Type": "json-file"},
        "Runtime": RUNC,
        "CapAdd": ["DAC_OVERRIDE"],
        "SecurityOpt": ["no-new-privileges", "label=disable"],
    }
    return _container(image, "holder") | {"HostConfig": _host(binds) | own}


def holder_settings(image: str, bundle: Path, rendezvous: Path) -> Settings:
    """For the container that makes the gateway, maps the mounts and watches the disk."""
    settings = helper_settings(image, bundle, rendezvous)
    host = settings["HostConfig"]
    host["CapAdd"] += _HOLDERS_CAPABILITIES
    # It sets the kernel's options for the two networks, in /proc/sys, and makes mounts.
    host["SecurityOpt"] += ["apparmor=unconfined", "seccomp=unconfined"]
    host |= {"ReadonlyPaths": [], "PidMode": "host"}
    return settings | {"Hostname": HOSTNAME}


def _container(image: str, module: str) -> Settings:
    """Nothing that the image would start by itself is started."""
    return {
        "Image": image,
        "Entrypoint": runtime_bundle.command_for(f"tightbox.sandboxes.docker.{module}"),
        "Cmd": [],
        "User": "0:0",
        "WorkingDir": "/",
        "Env": [f"{name}={value}" for name, value in _NO_PLUGINS.items()],
        "Healthcheck": {"Test": ["NONE"]},
    }


def _host(binds: Sequence[Bind]) -> Settings:
    return {
        "CapDrop": ["ALL"],
        "Init": False,
        "IpcMode": "private",
        "CgroupnsMode": "private",
        # The engine's log would keep every command's output, planted credentials included.
        "LogConfig": {"Type": "none"},
        "Mounts": [
            {
                "Type": "bind",
                "Source": bind.source,
                "Target": bind.target,
                "ReadOnly": not bind.writable,
                # The engine would leave a mount beneath a read-only one writable.
                "BindOptions": {"NonRecursive": True},
            }
            for bind in binds
        ],
    }


def check_sources(task: Task) -> None:
    """Raises if a workload could redirect a mount, or rewrite a set-id file through one."""
    mounts = task.sandbox.mounts
    for mount in mounts:
        if problem := _problem_with(mount, [e for e in mounts if e.writable and e is not mount]):
            raise SandboxError(f"{task.path}:{mount.line}: {problem}")


def _problem_with(mount: Mount, writable: Sequence[Mount]) -> str | None:
    if os.path.realpath(mount.source) != str(mount.source):
        return f"{mount.source} has become a link. Put it back."
    for other in writable:
        if other.source in mount.source.parents:
            return (
                f"{mount.source} lies in a writable mount, where a workload could swap it for a "
                "link. On Docker, keep the two apart."
            )
        if other.target != (above := posixpath.dirname(mount.target)) and is_within(
            above, other.target
        ):
            return (
                f"a workload could rename {above}, and so get round the mount beneath it. On "
                f"Docker, mount it directly in {other.target}, or elsewhere."
            )
    if mount.writable and (program := _set_id_file(mount.source)):
        return f"{program} is set-id, and a container's root could rewrite it. Clear that bit."
    return None


def _set_id_file(source: Path) -> Path | None:
    beneath = (parent / name for parent, _, names in source.walk() for name in names)
    for path in beneath if source.is_dir() else [source]:
        with suppress(OSError):
            mode = path.lstat().st_mode
            if stat.S_ISREG(mode) and mode & (stat.S_ISUID | stat.S_ISGID):
                return path
    return None


def check_targets(targets: Iterable[str], entries: tuple[Path, ...]) -> None:
    """No mount or volume may cover PID 1's own files. `entries` hold the image's listings."""
    for target in targets:
        links = _links_of(entries)
        own, place = (_resolved(each, links) for each in (runtime_bundle.INSIDE, target))
        if is_within(place, own) or own != runtime_bundle.INSIDE or place == "/":
            raise SandboxError(
                f"In this image the mount or volume {target} could cover {runtime_bundle.INSIDE}, "
                "which is tightbox's own. Remove the volume, or the link that leads there."
            )


@functools.lru_cache(maxsize=8)
def _links_of(entries: tuple[Path, ...]) -> Mapping[str, str]:
    items = {path: item for each in entries for path, item in read_listing(each / LISTING).items()}
    return {path: item.content for path, item in items.items() if item.kind == LINK}


def _resolved(path: str, links: Mapping[str, str]) -> str:
    names, here, followed = path.split("/")[::-1], "", 0
    while names:
        name = names.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif (destination := links.get(f"{here}/{name}")) is not None:
            if (followed := followed + 1) > _MAX_LINKS:
                raise SandboxError(f"In this image {path} leads through too many links.")
            here = "" if destination.startswith("/") else here
            names += destination.split("/")[::-1]
        elif name not in ("", "."):
            here = f"{here}/{name}"
    return here or "/"


class Volumes:
    """A trial's volumes. Every method but `mounts` blocks.

    The engine keeps a named volume for ever. So each is an anonymous one, which belongs to a
    container that never starts, and goes with it. The reaper removes the newest containers first.
    """

    def __init__(self, engine: DockerClient, names: Iterable[str]) -> None:
        self._sources: dict[str, str] = {}
        self._held = ExitStack()
        if not (places := {f"/{number}": name for number, name in enumerate(set(names))}):
            return
        mounts = [{"Type": "volume", "Target": place} for place in places]
        with failing_as("The services' volumes could not be made"):
            keeper = engine.idle_container(empty_image(engine), Mounts=mounts)
            made = engine.api.inspect_container(self._held.enter_context(keeper))["Mounts"]
        self._sources = {places[each["Destination"]]: each["Name"] for each in made}

    def mounts(self, volumes: Iterable[Volume]) -> list[Settings]:
        return [
            {
                "Type": "volume",
                "Source": self._sources[each.name],
                "Target": each.target,
                "ReadOnly": not each.writable,
            }
            for each in volumes
        ]

    def remove(self) -> None:
        """Once no other container has them."""
        self._held.close()
