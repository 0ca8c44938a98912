"""What a trial starts from: an operating system, the fixture, and the result of `setup`.

Which of the host's folders a cached baseline holds a copy of.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.etc import account_number
from tightbox.sandboxes.baseline.host_system import borrowed_folders, cached_system_layer
from tightbox.sandboxes.baseline.host_tools import Toolbox, find_tools
from tightbox.sandboxes.baseline.rootfs import BASE, cached_own_system
from tightbox.sandboxes.baseline.workspace import (
    DIGEST,
    FILES,
    ORIGIN,
    cached_fixture,
    list_files,
    version_of,
)
from tightbox.sandboxes.cache import Entry, find
from tightbox.sandboxes.private_paths import check_tool_privacy, hidden_from_agent
from tightbox.sandboxes.userns import Identity, identity_for, unmapped_identity

SETUPS = "setups"


@dataclass(frozen=True, slots=True)
class Image:
    id: str
    """The engine's digest of the task's image."""
    furnished: str
    """The same of the image with the fixture in it."""
    variables: Mapping[str, str]
    volumes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Baseline:
    identity: Identity
    entries: Mapping[str, Entry]
    """The `system`, and any `fixture`, `setup` and `snapshot`. Release them after use."""
    toolbox: Toolbox
    inputs: str
    """A digest of what the task gives: fixture, own operating system, user and `setup`."""
    digest: str
    """The same, with what is borrowed from this host."""
    image: Image | None = None
    """On the Docker backend."""

    @property
    def own_system(self) -> Path | None:
        system = self.entries["system"].path
        return system.resolve() / BASE if (system / DIGEST).exists() else None

    @property
    def borrowed(self) -> tuple[str, ...]:
        return () if self.own_system else borrowed_folders()

    @property
    def setup_key(self) -> str:
        # A container's result of `setup` lies in one engine, on top of this very image.
        engines = [self.image.furnished] if self.image else []
        return _digest(self.digest, self.identity.system_owner, *engines)[:32]

    def files_of(self, name: str) -> str | None:
        return str(self.entries[name].path / FILES) if name in self.entries else None

    def with_entry(self, name: str, entry: Entry) -> Baseline:
        return replace(self, entries={**self.entries, name: entry})

    def release(self) -> None:
        for entry in self.entries.values():
            entry.release()

    def kept_entries(self) -> dict[str, Entry]:
        """What a snapshot stands on. The host's system is borrowed anew each time."""
        names = ["fixture", "setup", *["system"] * bool(self.own_system)]
        return {name: entry for name, entry in self.entries.items() if name in names}

    def as_record(self) -> dict[str, Any]:
        places = {name: entry.path.parts[-2:] for name, entry in self.kept_entries().items()}
        return {
            "inputs": self.inputs,
            "digest": self.digest,
            "user": self.identity.name,
            "user_id": self.identity.id,
            "entries": places,
        } | ({"image": self.image.id} if self.image else {})


def gather_baseline(task: Task, evidence: Path | None = None) -> Baseline:
    """All but `setup`. Builds what the cache lacks."""
    spec, toolbox = task.sandbox, _toolbox(task, evidence)
    left_out = list(hidden_from_agent(task, evidence).values())
    with ExitStack() as held:
        if spec.capabilities.runs_image:
            system = _containers().cached_image(task, left_out)
            held.callback(system.release)
            number = account_number(system.path.resolve() / BASE, spec.user)
            identity = unmapped_identity(spec.user, number)
        elif spec.rootfs:
            identity = identity_for(spec.user)
            system = cached_own_system(spec.rootfs, identity, left_out)
            held.callback(system.release)
            number = account_number(system.path.resolve() / BASE, spec.user)
            identity = identity_for(spec.user, number)
        else:
            identity = identity_for(spec.user)
            system = cached_system_layer(identity.system_owner)
            held.callback(system.release)
        entries = {"system": system}
        if spec.workspace:
            entries["fixture"] = cached_fixture(spec.workspace, identity.workload_owner, left_out)
            held.callback(entries["fixture"].release)
        contents = {
            name: file.read_text()
            for name, entry in entries.items()
            if (file := entry.path / DIGEST).exists()
        }
        inputs = _digest(contents, spec.user, _setup_inputs(task))
        host = system.path.name if spec.borrows_system else None
        digest = _digest(inputs, host, toolbox.fingerprint, _mount_versions(task))
        image = (
            _containers().furnish(task, identity, entries)
            if spec.capabilities.uses_engine
            else None
        )
        held.pop_all()
    return Baseline(identity, entries, toolbox, inputs, digest, image)


def recall_baseline(
    record: Mapping[str, Any], task: Task, evidence: Path | None
) -> Baseline | None:
    """The very baseline that a snapshot was made on, unless the cache has lost part of it."""
    can, toolbox = task.sandbox.capabilities, _toolbox(task, evidence)
    identify = identity_for if can.has_user_namespace else unmapped_identity
    identity = identify(record["user"], record["user_id"])
    entries = {}
    with ExitStack() as held:
        for name, (kind, key) in record["entries"].items():
            if not (entry := find(kind, key)):
                return None
            entries[name] = entry
            held.callback(entry.release)
        if "system" not in entries:
            entries["system"] = cached_system_layer(identity.system_owner)
        if can.uses_engine and not _containers().has_images(entries):
            return None
        image = _containers().furnish(task, identity, entries) if can.uses_engine else None
        held.pop_all()
    return Baseline(identity, entries, toolbox, record["inputs"], record["digest"], image)


def _containers() -> ModuleType:
    # Imported here so that native trials start without the engine's client.
    from tightbox.sandboxes.docker import images

    return images


def _toolbox(task: Task, evidence: Path | None) -> Toolbox:
    toolbox = find_tools(task, os.environ)
    check_tool_privacy(task, toolbox.shown, evidence)
    return toolbox


def _setup_inputs(task: Task) -> str | None:
    if task.setup is None:
        return None
    setup, spec = task.setup, task.sandbox
    content = {
        "run": setup.run,
        "user": setup.user,
        "allow": setup.allow,
        "deny": setup.deny,
        "env": dict(spec.env),
        "tools": [tool.name for tool in spec.tools],
        "mounts": [mount.target for mount in spec.mounts if not mount.writable],
    }
    return digest_of(content, task.path.parent)


def _mount_versions(task: Task) -> list[str]:
    """`setup` can read these, so a change in one builds the baseline again."""
    read = [mount.source for mount in task.sandbox.mounts if task.setup and not mount.writable]
    return [version_of(source, None, list_files(source)) for source in read]


def _digest(*parts: object) -> str:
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
