"""Describes one sandbox as plain data: its layers, files, mounts and limits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import NAME_POOL, WORKSPACE

if TYPE_CHECKING:
    # The fork server uses this module, and must not load the policy.
    from tightbox.netpolicy.task import Limits, SandboxConfig

MIB = 1024 * 1024
GIB = 1024 * MIB
# For output that is passed on or dropped, and so never held in memory.
_STREAMED_OUTPUT = 4 * GIB

IMAGE_LAYER = "layer-"
"""With its number, the name of an image's layer in a baseline and on the stage."""

_NEED_CGROUPS = ("cpus", "memory", "processes")
_SIZES = ("memory", "disk", "output", "artifacts")
_NAMES = ("cpus", "memory", "disk", "processes", "output", "artifacts")
_BYTES_FOR_EACH_FILE = 8192
_MIN_FILES = 4096
# Each changed file is listed and hashed at the end, so beyond this many the number grows slower.
_MANY_FILES = 2**19
_KERNEL_BYTES_FOR_EACH_FILE = 3072
# For pages on their way to the disk, which the kernel cannot drop at once.
_ROOM_FOR_CACHE = 256 * MIB
_MOST_IN_MEMORY = 4 * GIB
_KEPT_FREE = GIB
_OWN_MECHANISMS = {"disk": "tmpfs", "output": "tightbox", "artifacts": "tightbox"}
_EFFECTS = {
    "cpus": "is slowing the workload",
    "memory": "was passed, and the largest process was killed",
    "disk": "was reached, so writes fail",
    "processes": "was reached, so no more could start",
    "output": "was passed, and the command was killed",
    "artifacts": "was reached, so some files were withheld",
}
# The kernel counts a user's processes for each user namespace, but tells nobody of a refusal.
RLIMIT = "rlimit"
# PID 1 adds up what /proc shows, which is not all that a hostile workload can hold.
SAMPLING = "sampling"
# The stage is a file system of its own on disk, whose size is the limit.
VOLUME = "volume"
# The stage is a folder of the host. PID 1 counts its files, which a hostile workload can hide.
MEASURING = "measuring"
DEFAULT_ON_DISK = 32 * GIB


@dataclass(frozen=True, slots=True)
class ResolvedLimits:
    """A trial's limits with the defaults filled in, and what enforces each on this host."""

    cpus: float = 4.0
    memory: int = 4 * GIB
    disk: int = 4 * GIB
    processes: int = 2048
    output: int = 32 * MIB
    artifacts: int = 256 * MIB
    stated: frozenset[str] = frozenset()
    mechanisms: Mapping[str, str] = field(default_factory=dict)
    is_on_disk: bool = False
    """Whether the sandbox's files are. If not they are in a tmpfs."""

    @classmethod
    def of(cls, limits: "Limits", cgroups: Mapping[str, str], remedy: str, task: Path) -> Self:
        """Raises if the task states a limit that needs a cgroup, and `cgroups` has none for it."""
        stated = {name: value for name in _NAMES if (value := getattr(limits, name)) is not None}
        if lacking := [name for name in _NEED_CGROUPS if name in stated and name not in cgroups]:
            raise SandboxError(
                f"{task}:{limits.line}: this host cannot enforce the limit on "
                f"{' and '.join(lacking)}. {remedy}"
            )
        mechanisms = {"processes": RLIMIT, **_OWN_MECHANISMS, **cgroups}
        return cls(**stated, stated=frozenset(stated), mechanisms=mechanisms)

    def on_disk(self, mechanism: str) -> Self:
        disk = self.disk if "disk" in self.stated else DEFAULT_ON_DISK
        mechanisms = {**self.mechanisms, "disk": mechanism}
        return replace(self, disk=disk, mechanisms=mechanisms, is_on_disk=True)

    @property
    def files(self) -> int:
        files = max(self.disk // _BYTES_FOR_EACH_FILE, _MIN_FILES)
        return min(files, max(files // 4, _MANY_FILES)) if self.is_on_disk else files

    @property
    def charged_memory(self) -> int:
        """The cgroup's bound. The kernel charges a tmpfs as memory too."""
        if self.is_on_disk:
            return self.memory + _ROOM_FOR_CACHE
        return self.memory + self.disk + self.files * _KERNEL_BYTES_FOR_EACH_FILE

    @property
    def is_watched_through_proc(self) -> bool:
        return self.mechanisms.get("memory") == SAMPLING or self.mechanisms.get("disk") == MEASURING

    @property
    def streamed_output(self) -> int:
        return self.output if "output" in self.stated else _STREAMED_OUTPUT

    @property
    def apparent_disk(self) -> int:
        """The most that is read of a sandbox's files. A sparse file can claim any size."""
        return max(2 * self.disk, GIB)

    def describe(self, name: str) -> str:
        value = getattr(self, name)
        return size_text(value) if name in _SIZES else f"{value:g}"

    def describe_hit(self, name: str, value: str | None = None) -> str:
        effect = _EFFECTS[name]
        if name == "disk" and self.is_on_disk:
            result = "writers are killed" if self.mechanisms[name] == MEASURING else "writes fail"
            effect = f"was reached, or the host's disk is nearly full, so {result}"
        return f"the limit on {name} ({value or self.describe(name)}) {effect}"

    def as_dict(self) -> dict[str, Any]:
        limits: dict[str, Any] = {
            name: {
                "value": getattr(self, name),
                "stated": name in self.stated,
                "enforced_by": self.mechanisms.get(name),
            }
            for name in _NAMES
        }
        limits["output"]["streamed"] = self.streamed_output
        return limits


def shared_storage(config: "SandboxConfig") -> str | None:
    """The `storage` that its setup, builds and grader follow, whatever their own limits."""
    return config.storage or ("disk" if (config.limits.disk or 0) > _MOST_IN_MEMORY else None)


def wants_disk(config: "SandboxConfig") -> bool:
    return shared_storage(config) == "disk" or (config.has_image and not config.storage)


def default_disk(config: "SandboxConfig") -> int:
    """The most that it can be, on any host."""
    is_on_disk = wants_disk(config) or config.capabilities.uses_engine
    return DEFAULT_ON_DISK if is_on_disk else ResolvedLimits().disk


def spare_room(disk: os.statvfs_result) -> int:
    """What sandboxes may still take of a disk of the host. Its last part is kept for others."""
    return disk.f_bavail * disk.f_frsize - min(_KEPT_FREE, disk.f_blocks * disk.f_frsize // 10)


def size_text(size: int) -> str:
    for unit, length in (("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if size >= length:
            return f"{size / length:.4g} {unit}"
    return f"{size} bytes"


@dataclass(frozen=True, slots=True)
class Bind:
    """A host path that is mounted in the sandbox."""

    source: str
    target: str
    writable: bool = False


@dataclass(frozen=True, slots=True)
class File:
    """A file that tightbox writes into the sandbox."""

    path: str
    content: str | bytes = field(repr=False)
    private: bool = False
    """Whether it belongs to the workload's user alone."""
    supersedes: tuple[str, ...] = field(default=(), repr=False)
    """Texts of earlier trials. Where a snapshot's file holds one, only that part is replaced."""
    is_default: bool = False
    """Whether it yields to a file that an image, `setup` or a snapshot has there."""
    is_merged: bool = False
    """Whether it is JSON that adds to such a file."""
    mode: int = 0o644


@dataclass(frozen=True)
class SandboxSpec:
    """Everything that a backend needs to make one sandbox."""

    identity: Identity
    system_layer: str
    """A cached folder: the base of the root, and what lies over each borrowed folder."""
    borrowed: tuple[str, ...]
    """The host's system folders."""
    time_limit: float
    workspace: str = WORKSPACE
    """Where the agent works, and where any fixture appears."""
    artifacts: tuple[str, ...] = ()
    """The task's patterns, relative to the workspace."""
    image_layers: tuple[str, ...] = ()
    """Cached folders that lie over `system_layer`, the lowest first."""
    fixture: str | None = None
    binds: tuple[Bind, ...] = ()
    files: tuple[File, ...] = ()
    direct_endpoints: tuple[tuple[str, int], ...] = ()
    """Addresses and ports that rules name."""
    direct_ports: tuple[int, ...] = ()
    """Ports on which a request to any address is read, to see what it carries."""
    synthetic_range: str = str(NAME_POOL)
    setup_layer: str | None = None
    snapshot_layer: str | None = None
    tools: tuple[Bind, ...] = ()
    links: tuple[tuple[str, str], ...] = ()
    """Each link's path, and where it leads."""
    limits: ResolvedLimits = field(default_factory=ResolvedLimits)
    folders: tuple[str, ...] = ()
    """Made if the image lacks them."""
    set_id: tuple[tuple[str, str, int], ...] = ()
    """The set-id files of `lowers`, whose copies lack those bits: layer, path inside and mode."""
    own_stores: tuple[tuple[str, str], ...] = ()
    """Each list of authorities that a program in a layer brings, and the file that replaces it."""
    mounted_stores: tuple[tuple[str, str], ...] = ()
    """The same in a mount or tool, where it is covered instead."""
    lends_stage: bool = False
    """Whether a grader is to have all its files."""
    is_java_quiet: bool = True
    """If not, a JDK needs JAVA_TOOL_OPTIONS to trust the trial's CA."""
    stage_folder: str | None = None
    """The host's folder that takes its writes, if neither a tmpfs nor a volume does."""

    @property
    def lowers(self) -> dict[str, str]:
        """The cached folders that the sandbox stands on, by their names in its stage."""
        folders = {
            **{f"{IMAGE_LAYER}{number}": each for number, each in enumerate(self.image_layers)},
            "system": self.system_layer,
            "fixture": self.fixture,
            "setup": self.setup_layer,
            "snapshot": self.snapshot_layer,
        }
        return {name: folder for name, folder in folders.items() if folder}
