"""What a workload is given, whichever format asked for it.

A reader in `readers/` turns its format into a `Workload`, and the analysers in `static/` see only
that. So one fault has one verdict by every route.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from tightbox.netpolicy.ceiling import Ceiling, Waiver
from tightbox.netpolicy.credentials import Credential, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.images.image import PackedLayer
from tightbox.system.layout import WORKSPACE

FOR_A_BUILD = "build"
"""The kind of a tree or text that stands in for an image which has not been built."""
_BUILT = ("rootfs", "image", "setup", FOR_A_BUILD)


def portable_name(path: Path, folder: Path | None = None) -> str:
    """For a waiver: from `folder` or the home, if it can be, so that it is alike on any machine."""
    for prefix, base in ((".", folder), ("~", Path.home()), ("~", Path.home().resolve())):
        if base and path.is_relative_to(base):
            return f"{prefix}/{path.relative_to(base)}".removesuffix("/.")
    return str(path)


@dataclass(frozen=True, slots=True)
class Place:
    """Where something is asked for. A command prefix has no file."""

    file: Path | None = None
    line: int | None = None

    def __str__(self) -> str:
        return ":".join(str(each) for each in (self.file, self.line) if each)


class Access(StrEnum):
    COPY = "a copy"
    READ_ONLY = "read-only"
    WRITABLE = "writable"
    """What is written reaches the host, and outlives the run."""


@dataclass(frozen=True, slots=True)
class Tree:
    """A folder or file of the host, which the workload finds at `target`.

    The `source` of an image is its id, which is the same in the store and in a Docker engine.
    """

    kind: str
    """Such as `fixture`, `mount`, `rootfs`, `image`, `tool` or `setup`.

    A `source` is the folder that a rootfs or an image is made from.
    """
    source: Path
    """With no link in it."""
    target: str
    access: Access
    subject: str
    """Names it in a waiver, alike on every machine."""
    place: Place = Place()
    hidden: tuple[Path, ...] = ()
    """Paths beneath `source` that are left out, or covered by another mount."""
    replaced: tuple[tuple[Path, Path], ...] = ()
    """Paths beneath `source`, each with the folder that the workload finds in its place."""
    layers: tuple[PackedLayer, ...] | None = None
    """Those of an image that is read from the store, and not from an engine."""
    workspace: str = WORKSPACE
    """Where the workload works. What a built tree holds there is the task's, wherever that is."""

    @property
    def is_writable(self) -> bool:
        return self.access is Access.WRITABLE

    @property
    def subject_with_access(self) -> str:
        """So that a waiver for reading does not accept writing."""
        return self.subject + ":writable" * self.is_writable

    def describe(self) -> str:
        return f"{self.source} at {self.target} ({self.access})"

    def holds(self, path: Path | str) -> bool:
        """Whether the workload finds that path of the host in it."""
        real = Path(os.path.realpath(path))
        return real.is_relative_to(self.source) and not any(map(real.is_relative_to, self.hidden))

    def overlaps(self, path: Path | str) -> bool:
        return self.holds(path) or self.source.is_relative_to(os.path.realpath(path))


@dataclass(frozen=True, slots=True)
class Text:
    """A variable, a command or a mock's reply, which the workload can read."""

    kind: str
    """Such as `env`, `service` or `mock`."""
    name: str
    """A variable's name, or else the key that holds the text."""
    value: bytes = field(repr=False)
    subject: str
    place: Place = Place()
    taken_from: tuple[str, ...] = ()
    """The caller's variables that fill it in, whether or not they are set here."""


class Given(StrEnum):
    """The kinds of `Grant`. Each is the fault of one analyser in `static/grants.py`."""

    ROUTE = "route"
    """A network that leads beyond the host, unless a witness shows that it is filtered."""
    RELAY = "relay"
    """Something outside that sends on what the workload writes, such as a log driver."""
    PORT = "port"
    VOLUME = "volume"
    """Storage that outlives a run, other than a writable `Tree`."""
    SECRET = "secret"
    NAMESPACE = "namespace"
    SOCKET = "socket"
    """A daemon's, other than in a `Tree`."""
    PRIVILEGE = "privilege"
    ADMINISTRATION = "administration"
    """A privilege over the host's kernel, which may also be a way out."""
    NO_LIMIT = "no limit"


@dataclass(frozen=True, slots=True)
class Grant:
    """Something other than files and text that the workload is given."""

    kind: Given
    effect: str
    """What follows the workload's name in a sentence, such as `publishes the port 80`."""
    remedy: str
    """A clause, such as `remove it from ports`."""
    subject: str
    place: Place = Place()


@dataclass(frozen=True, slots=True)
class Unknown:
    """Something that a reader met and cannot judge."""

    bears_on: tuple[str, ...]
    """The properties, or the ids of the analysers, that it keeps from holding."""
    cause: str
    """Whole sentences, which name the place and the way out."""


@dataclass(frozen=True, slots=True)
class Workload:
    """Everything that analysers may know of one sandbox."""

    trees: tuple[Tree, ...] = ()
    texts: tuple[Text, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    name: str = ""
    """A service's name, where the format has several."""
    unsearched: tuple[Tree, ...] = ()
    """Trees that are judged by where they are, and whose files are not read."""
    grants: tuple[Grant, ...] = ()
    listed: frozenset[Given] = frozenset()
    """The kinds of which the reader lists every grant. Nothing is claimed of the others."""
    files: tuple[Path, ...] = ()
    """Those that define it."""
    tier: str | None = None
    """What stands between it and the host's kernel. None, here and below, if that is not shown."""
    image: str | None = None
    is_built: bool = False
    """Whether its image is built from a Dockerfile."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """Under the names of `sandbox.limits`, with sizes in bytes. A task's own are in `task`."""
    neighbours: tuple["Workload", ...] = ()
    """Those that it can reach, by a network, a namespace or files, directly or not."""
    home: Path = field(default_factory=Path.home)
    """The caller's."""
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    """The caller's."""
    production: Production = field(default_factory=Production)
    ceiling: Ceiling | None = None
    waivers: tuple[Waiver, ...] = ()
    task: Task | None = None
    """For what only a task can express: the proxy's rules, mocks and planted credentials."""
    mint: Callable[[CredentialSpec], Credential] = mint
    """What makes the values of planted credentials."""
    memo: dict[object, object] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Work that analysers share, such as the search of `trees`. Read anew to see later edits."""
    cached: tuple[tuple[str, Path], ...] = ()
    """The cache's entries that a task's trials stand on, by name."""
    workspace: str = WORKSPACE
    is_root: bool = True
    """Whether it runs as root, or may become root."""

    @property
    def host_trees(self) -> list[Tree]:
        """Those that the user names on the host, and not those that are built for the workload."""
        return [each for each in (*self.trees, *self.unsearched) if each.kind not in _BUILT]

    def subject(self, name: str) -> str:
        """What names one of its faults in a waiver."""
        return f"{self.name}:{name}" if self.name else name

    def doubt_about(self, name: str) -> str | None:
        """What keeps a property or an analyser from holding, if anything does."""
        causes = (each.cause for each in self.unknowns if name in each.bears_on)
        return " ".join(dict.fromkeys(causes)) or None
