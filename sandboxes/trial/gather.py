"""Gathers the parts of a task's baseline. These functions block, and need no supervisor.

What images need is imported where it is used, so that other trials start without it.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.accounts import account_for
from tightbox.sandboxes.baseline.baseline import (
    SETUPS,
    Baseline,
    Image,
    digest_parts,
)
from tightbox.sandboxes.baseline.copies import BASE, cached_fixture, cached_own_system
from tightbox.sandboxes.baseline.fixture import DIGEST
from tightbox.sandboxes.baseline.host_system import cached_system_layer
from tightbox.sandboxes.baseline.host_tools import HostTools, find_tools
from tightbox.sandboxes.baseline.workspace import workspace_of
from tightbox.sandboxes.cache import Entry, find
from tightbox.sandboxes.errors import SandboxError, SnapshotError
from tightbox.sandboxes.images.image import ImageError, Repairs, Settings, StoredImage
from tightbox.sandboxes.private_paths import check_tool_privacy, hidden_from_agent
from tightbox.sandboxes.userns import (
    Identity,
    identity_for,
    unmapped_identity,
)
from tightbox.system.layout import WORKSPACE
from tightbox.system.trees import Listing, list_files, version_of

NOT_BUILT = (
    "The baseline is not built, and its setup would use the real network. Run tightbox build "
    "first, or pass --build."
)


def gather_baseline(
    task: Task, evidence: Path | None = None, like: Mapping[str, Any] | None = None
) -> Baseline:
    """The task's baseline, without the result of its `setup`.

    `like` is a snapshot's record, whose user and workspace it is to have.
    """
    if like:
        task = replace(task, sandbox=replace(task.sandbox, workdir=like.get("workdir", WORKSPACE)))
    config, host_tools = task.sandbox, _host_tools(task, evidence)
    left_out = list(hidden_from_agent(task, evidence).values())
    with ExitStack() as held:
        system = _cached_system(task, left_out)
        held.callback(system.release)
        workspace, settings = workspace_of(task, system.path), _settings(task, system)
        user = _user(task, settings, like)
        identity = _identity(task, user, system, settings)
        entries = {"system": system}
        if config.workspace:
            left_out += task.left_out
            owner = identity.workload_owner
            entries["fixture"] = cached_fixture(config.workspace, owner, left_out, task)
            held.callback(entries["fixture"].release)
        contents = {
            name: file.read_text()
            for name, entry in entries.items()
            if (file := entry.path / DIGEST).exists()
        }
        moved = [workspace] * (workspace != WORKSPACE)
        inputs = digest_parts(contents, user, _setup_inputs(task), *moved)
        host = system.path.name if config.borrows_system else None
        # `setup` can read these, so a change in one builds the baseline again.
        read = [mount.source for mount in config.mounts if task.runs_setup and not mount.writable]
        versions = [version_of(source, None, _without_caches(source)) for source in read]
        digest = digest_parts(inputs, host, host_tools.fingerprint, versions)
        image = _image(task, identity, entries, workspace)
        held.pop_all()
    return Baseline(identity, entries, host_tools, inputs, digest, image, workspace, user)


def _without_caches(source: Path) -> Listing:
    """Python writes them whenever the host imports from the folder."""
    return [each for each in list_files(source) if "__pycache__" not in each[0].split("/")]


def built_baseline(task: Task) -> Baseline | None:
    """With the result of its `setup`, or None if that has still to run. It needs no supervisor."""
    with ExitStack() as held:
        baseline = gather_baseline(task)
        held.callback(baseline.release)
        if task.runs_setup:
            if task.sandbox.capabilities.uses_engine:
                from tightbox.sandboxes.docker.images import forget_lost_setup

                forget_lost_setup(baseline.setup_key)
            if not (made := find(SETUPS, baseline.setup_key)):
                return None
            baseline = baseline.with_entry("setup", made)
        held.pop_all()
    return baseline


def recall_baseline(
    record: Mapping[str, Any], task: Task, evidence: Path | None
) -> Baseline | None:
    """The very baseline that a snapshot was made on, unless the cache has lost part of it."""
    host_tools = _host_tools(task, evidence)
    workspace, entries = record.get("workdir", WORKSPACE), {}
    with ExitStack() as held:
        for name, (kind, key) in record["entries"].items():
            if not (entry := find(kind, key)):
                return None
            entries[name] = entry
            held.callback(entry.release)
        if "system" not in entries:
            entries["system"] = cached_system_layer(identity_for("root").system_owner)
        settings = _settings(task, entries["system"])
        user = _user(task, settings, record)
        identity = _identity(task, user, entries["system"], settings)
        if task.sandbox.capabilities.uses_engine:
            from tightbox.sandboxes.docker import images

            if not images.has_images(entries):
                return None
        image = _image(task, identity, entries, workspace)
        held.pop_all()
    digests = record["inputs"], record["digest"]
    return Baseline(identity, entries, host_tools, *digests, image, workspace, user)


def _cached_system(task: Task, left_out: list[Path]) -> Entry:
    config = task.sandbox
    if config.capabilities.uses_engine:
        from tightbox.sandboxes.docker import images

        return images.cached_image(task, left_out)
    identity = identity_for(config.user)
    if config.has_image:
        from tightbox.sandboxes.baseline.image_system import cached_image_system

        repairs = Repairs()
        while True:
            with repairs:
                image = _stored_image(task, left_out)
                with naming_image(task):
                    return cached_image_system(image, identity.system_owner, config.known_workdir)
    if config.rootfs:
        return cached_own_system(config.rootfs, identity, left_out)
    return cached_system_layer(identity.system_owner)


def _stored_image(task: Task, left_out: list[Path]) -> StoredImage:
    if task.sandbox.build:
        from tightbox.sandboxes.dockerfile.build import built_image

        return built_image(task, left_out, image_finder(task))
    return image_finder(task)(str(task.sandbox.image))


@contextmanager
def naming_image(task: Task) -> Iterator[None]:
    """Around work on its layers, whose errors do not say which image they belong to."""
    name = task.sandbox.image or f"of {task.sandbox.build}"
    try:
        yield
    except (OSError, SandboxError) as error:
        from tightbox.sandboxes.images.store import with_remedy

        if not isinstance(cause := with_remedy(error), ImageError):
            raise
        raise type(cause)(f"The image {name} cannot be used. {cause}") from error


def _settings(task: Task, system: Entry) -> Settings | None:
    """Those of the task's image."""
    if not task.sandbox.has_image:
        return None
    if task.sandbox.capabilities.uses_engine:
        from tightbox.sandboxes.docker.images import settings_in

        return settings_in(system.path)
    from tightbox.sandboxes.baseline.image_system import image_in

    return image.stored.settings if (image := image_in(system.path)) and image.stored else None


def _user(task: Task, settings: Settings | None, record: Mapping[str, Any] | None) -> str:
    """`record` is a snapshot's. One with no workdir is from before an image's user applied."""
    stated = task.sandbox.known_user
    is_honoured = not record or "workdir" in record
    user = stated or (is_honoured and settings and settings.user) or "root"
    if record and record["user"] != user:
        raise SnapshotError(
            f"The snapshot holds the files of the user {record['user']}, and {task.path} runs as "
            f"{user}. Use the task that made it."
        )
    return user


def _identity(task: Task, user: str, system: Entry, settings: Settings | None) -> Identity:
    account = account_for(user, task, system.path.resolve() / BASE, settings)
    is_mapped = task.sandbox.capabilities.has_user_namespace
    identity = identity_for(account) if is_mapped else unmapped_identity(account)
    return replace(identity, sudo=task.sandbox.sudo, has_image=task.sandbox.has_image)


def _image(
    task: Task, identity: Identity, entries: Mapping[str, Entry], workspace: str
) -> Image | None:
    if not task.sandbox.has_image:
        return None
    if not task.sandbox.capabilities.uses_engine:
        from tightbox.sandboxes.baseline.image_system import image_in

        return image_in(entries["system"].path)
    from tightbox.sandboxes.docker import images

    return images.with_workspace(task, identity, entries, workspace)


def image_finder(task: Task) -> Callable[[str], StoredImage]:
    """For the task's image and its bases. In Docker's formats, a name may be the engine's."""
    if task.sandbox.lookup or task.sandbox.recipe or task.sandbox.capabilities.uses_engine:
        from tightbox.sandboxes.docker.transfer import find_stored

        return partial(find_stored, task)
    from tightbox.sandboxes.images.sources import get_image

    return partial(get_image, task=task)


def _host_tools(task: Task, evidence: Path | None) -> HostTools:
    host_tools = find_tools(task, os.environ)
    check_tool_privacy(task, host_tools.shown, evidence)
    return host_tools


def _setup_inputs(task: Task) -> str | None:
    if not (task.setup and task.runs_setup):
        return None
    setup, config = task.setup, task.sandbox
    content = {
        **({"sudo": True} if config.sudo else {}),
        "run": setup.run,
        "user": setup.user,
        "allow": setup.allow,
        "deny": setup.deny,
        **({"open": True} if setup.open else {}),
        "env": dict(config.env),
        "tools": [tool.name for tool in config.tools],
        "mounts": [mount.target for mount in config.mounts if not mount.writable],
        **({"agent": task.agent} if task.agent else {}),
    }
    return digest_of(content, task.path.parent)
