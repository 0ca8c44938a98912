"""What a workload is given, whichever format asked for it.

A reader in `readers/` turns its format into a `Workload`, and the analysers in `static/` see only
that. So one fault has one verdict by every route.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from tightbox.netpolicy.ceiling import Ceiling, Waiver
from tightbox.netpolicy.credentials import Credential, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task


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

    The `source` of an image is its id in the Docker engine.
    """

    kind: str
    """Such as `fixture`, `mount`, `rootfs`, `image`, `tool` or `setup`."""
    source: Path
    target: str
    access: Access
    subject: str
    """Names it in a waiver, alike on every machine."""
    place: Place = Place()
    hidden: tuple[Path, ...] = ()
    """Paths beneath `source` that are left out, or covered by another mount."""


@dataclass(frozen=True, slots=True)
class Text:
    """A variable, a command or a mock's reply, which the workload can read."""

    kind: str
    """Such as `env`, `service` or `mock`."""
    name: str
    """A variable's name, or else the key that holds the text."""
    value: bytes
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

    def doubt_about(self, name: str) -> str | None:
        """What keeps a property or an analyser from holding, if anything does."""
        causes = (each.cause for each in self.unknowns if name in each.bears_on)
        return " ".join(dict.fromkeys(causes)) or None
