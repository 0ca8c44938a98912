"""Keeps a task's image in the cache of baselines, and adds the workspace to it.

The cache's entry for an image holds its listing, its settings, and in `BASE` its accounts and any
workspace of its own.
"""

import hashlib
import io
import json
import stat
import tarfile
import tempfile
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import SETUPS, Image
from tightbox.sandboxes.baseline.rootfs import BASE
from tightbox.sandboxes.baseline.trust_stores import TRUST_VARIABLES
from tightbox.sandboxes.baseline.workspace import DIGEST
from tightbox.sandboxes.cache import (
    FILES,
    Entry,
    cached,
    discard,
    find,
    write_manifest,
)
from tightbox.sandboxes.docker.build import image_for
from tightbox.sandboxes.docker.client import DockerClient, connect, failing_as
from tightbox.sandboxes.docker.listing import archive_of, own_additions
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import (
    FILE,
    FOLDER,
    GONE,
    LISTING,
    Layer,
    TreeWriter,
    open_to_owner,
    write_listing,
)
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import WORKSPACE
from tightbox.system.paths import is_within

SETUP_IMAGE = "image"
"""A file in the cached result of `setup`, with the id of the image that it made."""

REPOSITORY = "tightbox-baseline"

_LAYOUT = 1
_SETTINGS = "settings.json"
_EMPTY = "tightbox-empty:1"
_KEPT = ("/etc/passwd", "/etc/group", WORKSPACE)
# An image's curl and git may be built to look where the trial's CA is not.
_TRUST = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), TRUST_VARIABLES["SSL_CERT_FILE"])


def cached_image(task: Task, left_out: Collection[Path]) -> Entry:
    engine, found = connect(), image_for(task, left_out)
    name = task.sandbox.image or f"of {task.sandbox.build}"
    key = f"{_LAYOUT}-{found['Id'].partition(':')[2][:32]}"
    with failing_as(f"The image {name} could not be read"):
        return cached("images", key, partial(_fill, engine, found))


def with_workspace(task: Task, identity: Identity, entries: Mapping[str, Entry]) -> Image:
    """The task's image with the workspace and any fixture added, which is made once."""
    engine, system, fixture = connect(), entries["system"].path, entries.get("fixture")
    own, settings = (system / DIGEST).read_text(), json.loads((system / _SETTINGS).read_text())
    volumes = tuple(sorted(f"/{each.strip('/')}" for each in settings["volumes"]))
    _check_fit(task, system / BASE / WORKSPACE[1:], volumes, has_fixture=fixture is not None)
    content = fixture and (fixture.path / DIGEST).read_text()
    tag = hashlib.sha256(ascii((_LAYOUT, own, content, identity.id)).encode()).hexdigest()[:32]
    # Built under the cache's lock, so that parallel trials agree on one image.
    while not (found := engine.find_image(f"{REPOSITORY}:{tag}")):
        with failing_as("The workspace could not be added to the image"):
            add = partial(_add_workspace, engine, own, tag, identity, entries)
            cached("furnishings", f"{tag}-{engine.owner.name}", add).release()
        if not engine.find_image(f"{REPOSITORY}:{tag}"):
            _forget("furnishings", f"{tag}-{engine.owner.name}")
    variables = dict(each.partition("=")[::2] for each in settings["env"])
    return Image(own, found["Id"], variables | TRUST_VARIABLES | _TRUST, volumes)


def has_images(entries: Mapping[str, Entry]) -> bool:
    """Whether the engine still has those that a cached baseline stands on."""
    files = [entries["system"].path / DIGEST]
    files += [entries["setup"].path / SETUP_IMAGE] if "setup" in entries else []
    return all(connect().find_image(file.read_text()) for file in files)


def forget_lost_setup(key: str) -> None:
    """If the image that `setup` made has been removed from the engine, it must run again."""
    if entry := find(SETUPS, key):
        image = (entry.path / SETUP_IMAGE).read_text()
        entry.release()
        if not connect().find_image(image):
            _forget(SETUPS, key)


def empty_image(engine: DockerClient) -> str:
    """An image with no files, for tightbox's own containers."""
    if not engine.find_image(_EMPTY):
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w"):
            pass
        engine.api.import_image_from_data(archive.getvalue(), *_EMPTY.split(":"))
    return _EMPTY


def _forget(kind: str, key: str) -> None:
    if entry := find(kind, key):
        entry.release()
        if not discard(entry.path):
            raise SandboxError(
                f"An image of {REPOSITORY} was removed from the engine while a trial or a snapshot "
                "stands on it. Close the trial, or remove the snapshot."
            )


def _fill(engine: DockerClient, found: dict[str, Any], entry: Path) -> None:
    listing: Layer = {}
    with (
        engine.idle_container(found["Id"]) as container,
        archive_of(engine.api, container, "") as members,
        TreeWriter(entry / BASE, None) as writer,
    ):
        for member in members:
            path, item, is_kept = member.path, member.item, is_within(member.path, *_KEPT)
            if member.original:
                item = listing[member.original]
                if is_kept and is_within(member.original, *_KEPT):
                    writer.add_name(path, member.original)
            elif is_kept and item.kind != GONE:
                digest = writer.add(path, open_to_owner({path: item})[path], member.chunks())
                item = item._replace(content=digest or item.content)
            elif item.kind == FILE:
                hashed = hashlib.sha256()
                for chunk in member.chunks():
                    hashed.update(chunk)
                item = item._replace(content=hashed.hexdigest())
            if path and item.kind != GONE:
                listing[path] = item
    config = found.get("Config") or {}
    settings = {"env": config.get("Env") or [], "volumes": list(config.get("Volumes") or ())}
    write_listing(entry / LISTING, listing)
    (entry / _SETTINGS).write_text(json.dumps(settings))
    (entry / DIGEST).write_text(found["Id"])
    write_manifest(entry, BASE, LISTING, _SETTINGS, DIGEST)


def _check_fit(task: Task, workspace: Path, volumes: Collection[str], *, has_fixture: bool) -> None:
    if workspace.is_symlink() or workspace.is_file():
        raise SandboxError(f"The image's {WORKSPACE} is not a folder. Remove it from the image.")
    if has_fixture and workspace.is_dir() and any(workspace.iterdir()):
        raise SandboxError(
            f"The image has files in {WORKSPACE}, and so has sandbox.workspace. Keep only one."
        )
    for volume in volumes:
        if task.setup or is_within(volume, WORKSPACE):
            raise SandboxError(
                f"The image declares the volume {volume}, where the engine would drop what "
                f"{'setup' if task.setup else 'the workspace'} puts. Use an image without it."
            )


def _add_workspace(
    engine: DockerClient,
    image: str,
    tag: str,
    identity: Identity,
    entries: Mapping[str, Entry],
    _: Path,
) -> None:
    with tempfile.TemporaryFile(dir=engine.owner.folder) as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for path, item in own_additions(entries["system"].path, identity).items():
                assert item.kind == FOLDER
                info = tarfile.TarInfo(path[1:])
                info.type, info.mode = tarfile.DIRTYPE, item.mode
                info.uid, info.gid = item.user, item.group
                archive.addfile(info)
            for name in (entries["fixture"].path / FILES).iterdir() if "fixture" in entries else ():
                archive.add(
                    name, f"{WORKSPACE[1:]}/{name.name}", filter=partial(_owned_by, identity)
                )
        file.seek(0)
        with engine.idle_container(image) as container:
            engine.api.put_archive(container, "/", file)
            engine.commit(container, REPOSITORY, tag)


def _owned_by(identity: Identity, info: tarfile.TarInfo) -> tarfile.TarInfo:
    owner: dict[str, Any] = {"uid": identity.id, "gid": identity.id, "uname": "", "gname": ""}
    return info.replace(mode=stat.S_IMODE(info.mode), deep=False, **owner)
