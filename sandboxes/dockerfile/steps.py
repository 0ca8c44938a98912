"""The steps that change an image's files, with every variable filled in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tightbox.sandboxes.images.image import PackedLayer


@dataclass(eq=False)
class Stage:
    base: Stage | tuple[PackedLayer, ...]
    config: dict[str, Any]
    """The image's whole configuration, as it is after the last instruction."""
    arguments: dict[str, str] = field(default_factory=dict)
    steps: list[Copy | Run] = field(default_factory=list)


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str = ""


@dataclass(frozen=True)
class Inline:
    """A heredoc."""

    name: str
    text: str


@dataclass(frozen=True)
class Copy:
    """COPY or ADD. With no source it only makes the folder, as WORKDIR does."""

    place: str = field(repr=False)
    sources: tuple[str | Download | Inline, ...]
    target: str
    """Absolute. A closing slash says that it is a folder."""
    origin: Stage | None = field(default=None, repr=False)
    """None is the context."""
    owner: str = ""
    mode: str = ""
    excluded: tuple[str, ...] = ()
    keeps_parents: bool = False
    unpacks: bool | None = False
    """None unpacks archives unless they were downloaded."""


@dataclass(frozen=True)
class Mount:
    kind: str
    """`bind`, `cache` or `tmpfs`."""
    target: str
    source: str = "/"
    origin: Stage | None = field(default=None, repr=False)
    is_writable: bool = True
    id: str = ""
    mode: int = 0o755
    owner: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Run:
    place: str = field(repr=False)
    shown: str = field(repr=False)
    argv: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    user: str = ""
    folder: str = "/"
    mounts: tuple[Mount, ...] = ()
    is_offline: bool = False
    script: str = ""
    """A heredoc that names its own interpreter, and is run in place of `argv`."""
    url: str = ""
    """Fetched in place of running a program."""
