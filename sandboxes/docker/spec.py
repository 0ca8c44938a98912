"""The settings that the engine is given for a trial's two containers, as printable data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import GVISOR, RUNC
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.guest_init import GuestConfig
from tightbox.sandboxes.docker.netns_holder import RENDEZVOUS_FOLDER
from tightbox.sandboxes.spec import MIB, Bind
from tightbox.system.layout import HOSTNAME

CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
_PERIOD = 100_000
# What shares the cgroup with the workload: PID 1, and gVisor's kernel with its threads.
_OWN_MEMORY = {RUNC: 24 * MIB, GVISOR: 128 * MIB}
_OWN_TASKS = {RUNC: 1, GVISOR: 4096}
# The engine's own list, and the rest of what a native sandbox hides.
_HIDDEN = """
    /proc/acpi /proc/asound /proc/cmdline /proc/interrupts /proc/kallsyms /proc/kcore /proc/keys
    /proc/key-users /proc/latency_stats /proc/sched_debug /proc/scsi /proc/timer_list
    /proc/timer_stats /sys/firmware /sys/devices/virtual/dmi /sys/devices/virtual/powercap
"""
HIDDEN = tuple(_HIDDEN.split())
READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")

type Settings = dict[str, Any]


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

    def workload(self, bundle: Path, holder: str) -> Settings:
        spec = self.guest.spec
        binds = [Bind(str(bundle), runtime_bundle.INSIDE), *spec.tools, *spec.binds]
        # Under gVisor PID 1 needs this to read the marks of commands, which do not inherit it.
        added = [*CAPABILITIES, *["SYS_RESOURCE"] * (self.runtime == GVISOR)]
        host: Settings = _host([*binds, *self.own_binds]) | {
            "NetworkMode": f"container:{holder}",
            "Tmpfs": dict(self.tmpfs),
            "Runtime": self.runtime,
            "CapAdd": added,
            "MaskedPaths": HIDDEN,
            "ReadonlyPaths": READ_ONLY,
            "ShmSize": spec.limits.memory,
            "SecurityOpt": ["no-new-privileges"],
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
        total = limits.memory + _OWN_MEMORY[self.runtime]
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
    return _container(image, "netns_holder") | {"HostConfig": _host(binds) | own}


def holder_settings(image: str, bundle: Path, rendezvous: Path) -> Settings:
    """For the container that makes the gateway, and holds the network namespace."""
    settings = helper_settings(image, bundle, rendezvous)
    host = settings["HostConfig"]
    host["CapAdd"] += ["NET_ADMIN", "SYS_ADMIN"]
    # It sets the kernel's options for the two networks, in /proc/sys.
    host["SecurityOpt"] += ["apparmor=unconfined"]
    host |= {"ReadonlyPaths": []}
    return settings | {"Hostname": HOSTNAME}


def _container(image: str, module: str) -> Settings:
    """Nothing that the image would start by itself is started."""
    return {
        "Image": image,
        "Entrypoint": runtime_bundle.command_for(f"tightbox.sandboxes.docker.{module}"),
        "Cmd": [],
        "User": "0:0",
        "WorkingDir": "/",
        "Env": ["LD_PRELOAD=", "LD_AUDIT="],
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
