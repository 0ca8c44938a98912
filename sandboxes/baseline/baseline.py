"""A baseline is what a trial starts from: an operating system, a fixture and a `setup` result."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.copies import BASE
from tightbox.sandboxes.baseline.fixture import DIGEST, ORIGIN
from tightbox.sandboxes.baseline.host_system import borrowed_folders
from tightbox.sandboxes.baseline.host_tools import HostTools
from tightbox.sandboxes.cache import FILES, Entry
from tightbox.sandboxes.images.image import StoredImage
from tightbox.sandboxes.layers.helper import READABLE
from tightbox.sandboxes.spec import IMAGE_LAYER
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import WORKSPACE

SETUPS = "setups"
# Raise this when the entry of a `setup` gains a part, so that cached ones are rebuilt.
_LAYOUT = 1


@dataclass(frozen=True, slots=True)
class Image:
    """A baseline's image."""

    id: str
    """The digest by which an engine knows the task's image."""
    with_workspace: str
    """In an engine, the digest of the image that has the workspace added. Otherwise empty."""
    variables: Mapping[str, str]
    volumes: tuple[str, ...]
    stored: StoredImage | None = None
    """Set unless an engine holds it."""

    @property
    def digest(self) -> str:
        """What a trial records."""
        return self.stored.digest if self.stored else self.id

    def source(self, name: str | None) -> dict[str, str | None]:
        """What it records beside that. An image that the task builds has no name."""
        from tightbox.sandboxes.images.sources import index_of

        index = index_of(name, self.digest) if name and self.stored else None
        return {"name": name, "index": index, "id": self.id}


@dataclass(frozen=True, slots=True)
class Baseline:
    """The cached layers that a sandbox stands on, and the digests that identify them."""

    identity: Identity
    entries: Mapping[str, Entry]
    """The `system`, and any image's layers, `owned system`, `fixture`, `setup` and `snapshot`."""
    host_tools: HostTools
    inputs: str
    """A digest of what the task gives: fixture, own operating system, user and `setup`."""
    digest: str
    """The same, with what is borrowed from this host."""
    image: Image | None = None
    """Set if the task names or builds one."""
    workspace: str = WORKSPACE
    """Its place inside, which is reached through no link."""
    user: str = "root"
    """As the task or the image names it."""

    @property
    def own_system(self) -> Path | None:
        system = self.entries["system"].path
        return system.resolve() / BASE if (system / DIGEST).exists() else None

    @property
    def layers(self) -> dict[str, Entry]:
        """An image's, the lowest first, once they are unpacked."""
        return {name: each for name, each in self.entries.items() if name.startswith(IMAGE_LAYER)}

    @property
    def borrowed(self) -> tuple[str, ...]:
        return () if self.own_system else borrowed_folders()

    @property
    def setup_key(self) -> str:
        # A container's result of `setup` lies in one engine, on top of this very image.
        engines = [self.image.with_workspace] if self.image and not self.image.stored else []
        return digest_parts(_LAYOUT, self.digest, self.identity.system_owner, *engines)[:32]

    def files_of(self, name: str) -> str | None:
        """With no subordinate ids, as in an audit, that is the copy which the caller can read."""
        if name not in self.entries:
            return None
        return (
            self.readable_files_of(name)
            if self.identity.is_sole_user
            else str(self.entries[name].path / FILES)
        )

    def readable_files_of(self, name: str) -> str | None:
        """Where root inside is a subordinate id, that is a second copy."""
        if not (entry := self.entries.get(name)):
            return None
        return str(entry.path / (READABLE if (entry.path / READABLE).exists() else FILES))

    def with_entry(self, name: str, entry: Entry) -> Self:
        return replace(self, entries={**self.entries, name: entry})

    def release(self) -> None:
        for entry in self.entries.values():
            entry.release()

    def kept_entries(self) -> dict[str, Entry]:
        """What a snapshot stands on. The host's system is borrowed anew each time."""
        names = ["fixture", "setup", *["system"] * bool(self.own_system)]
        return {name: entry for name, entry in self.entries.items() if name in names}

    def as_record(self) -> dict[str, Any]:
        """What a snapshot stores in order to find this baseline again."""
        places = {name: entry.path.parts[-2:] for name, entry in self.kept_entries().items()}
        return {
            "inputs": self.inputs,
            "digest": self.digest,
            "workdir": self.workspace,
            "user": self.user,
            "user_id": self.identity.id,
            "entries": places,
        } | ({"image": self.image.id} if self.image else {})


def digest_parts(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def grader_files_in(baseline: Baseline, task: Task) -> Path | None:
    """`grader.source`, if a baseline that another task gathered holds a copy of any of it."""
    if not (task.grader and (source := task.grader.source)):
        return None
    for name, entry in baseline.kept_entries().items():
        # Another folder with the same content gives the same snapshot, so the task's own counts.
        origins = [task.sandbox.workspace] if name == "fixture" else []
        with suppress(FileNotFoundError):
            origins.append(Path(os.fsdecode((entry.path / ORIGIN).read_bytes())))
        copy = entry.path / (BASE if name == "system" else FILES)
        if any(_holds(copy, origin, source) for origin in origins if origin):
            return source
    return None


def _holds(copy: Path, origin: Path, source: Path) -> bool:
    if source.is_relative_to(origin):
        return os.path.lexists(copy / source.relative_to(origin))
    return origin.is_relative_to(source)
