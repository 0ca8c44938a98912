"""Finds a task's image in the engine, keeps it in the baselines' cache, and adds the workspace.

The cache's entry for an image holds its listing, its settings, and in `BASE` its accounts and any
workspace of its own.
"""

import hashlib
import io
import json
import stat
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.baseline import SETUPS, Image, digest_parts
from tightbox.sandboxes.baseline.copies import BASE
from tightbox.sandboxes.baseline.fixture import DIGEST
from tightbox.sandboxes.baseline.trust_stores import trusting
from tightbox.sandboxes.baseline.workspace import PLACE, find_place, real_path, write_place
from tightbox.sandboxes.cache import FILES, Entry, cached, discard, find
from tightbox.sandboxes.docker.client import DockerClient, connect, failing_as
from tightbox.sandboxes.docker.diff import Member, archive_of, own_additions
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import Repairs, Settings
from tightbox.sandboxes.layers import layer
from tightbox.sandboxes.layers.layer import FILE, FOLDER, GONE, LISTING, Item, Layer, TreeWriter
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import write_manifest
from tightbox.sandboxes.userns import Identity
from tightbox.system.paths import is_within

SETUP_IMAGE = "image"
"""A file in the cached result of `setup`, with the id of the image that it made."""

REPOSITORY = "tightbox-baseline"

_LAYOUT = 3
_SETTINGS = "settings.json"
_EMPTY = "tightbox-empty:1"
_TABLES = ("/etc/passwd", "/etc/group")


def cached_image(task: Task, left_out: Collection[Path]) -> Entry:
    engine, found = connect(), image_for(task, left_out)
    name = task.sandbox.image or f"of {task.sandbox.build}"
    workdir = task.sandbox.known_workdir
    key = digest_parts(_LAYOUT, found["Id"], workdir)[:32]
    with failing_as(f"The image {name} could not be read"):
        return cached("images", key, partial(_fill, engine, found, workdir))


def with_workspace(
    task: Task, identity: Identity, entries: Mapping[str, Entry], workspace: str
) -> Image:
    """The task's image with the workspace and any fixture added, which is made once."""
    engine, system, fixture = connect(), entries["system"].path, entries.get("fixture")
    own, settings = (system / DIGEST).read_text(), settings_in(system)
    added = own_additions(system, identity, workspace, has_fixture=fixture is not None)
    _check_volumes(task, settings.volumes, workspace, added)
    content = fixture and (fixture.path / DIGEST).read_text()
    tag = digest_parts(_LAYOUT, own, content, identity.owner, workspace, added)[:32]
    add = partial(_add_workspace, engine, own, tag, added, workspace, fixture, identity)
    # Built under the cache's lock, so that parallel trials agree on one image.
    while not (found := engine.find_image(f"{REPOSITORY}:{tag}")):
        place = "furnishings", f"{tag}-{engine.owner.name}"
        with failing_as("The workspace could not be added to the image"):
            cached(*place, lambda _: add()).release()
        if not engine.find_image(f"{REPOSITORY}:{tag}"):
            _forget(*place)
    return Image(own, found["Id"], trusting(settings.env), settings.volumes)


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


def _fill(engine: DockerClient, found: dict[str, Any], workdir: str | None, entry: Path) -> None:
    settings = Settings.of(found.get("Config"))
    with engine.idle_container(found["Id"]) as container, TreeWriter(entry / BASE, None) as writer:
        archive = partial(archive_of, engine.api, container)
        with archive("") as members:
            listing = _listing_of(members)
        folders = set(map(layer.parent_of, listing))
        place = find_place(workdir, settings.workdir, listing.get, folders.__contains__)
        for table in (each for each in _TABLES if not is_within(each, place.path)):
            if (real := real_path(table, listing.get)) and real in listing and real not in folders:
                with archive(real) as members:
                    writer.add(table, Item(FILE, 0o644), next(members).chunks())
        if place.has_files:
            with archive(place.path) as members:
                _keep(members, writer)
    layer.write_listing(entry / LISTING, listing)
    write_special(entry, listing)
    write_place(entry, place)
    (entry / _SETTINGS).write_text(json.dumps(found.get("Config")))
    (entry / DIGEST).write_text(found["Id"])
    write_manifest(entry, BASE, LISTING, _SETTINGS, DIGEST, PLACE)


def _listing_of(members: Iterable[Member]) -> Layer:
    listing: Layer = {}
    for member in members:
        item = listing[member.original] if member.original else member.item
        if member.item.kind == FILE:
            hashed = hashlib.sha256()
            for chunk in member.chunks():
                hashed.update(chunk)
            item = item._replace(content=hashed.hexdigest())
        if member.path and item.kind != GONE:
            listing[member.path] = item
    return listing


def _keep(members: Iterable[Member], writer: TreeWriter) -> None:
    for member in members:
        if member.original:
            writer.add_name(member.path, member.original)
        elif member.item.kind != GONE:
            (readable,) = layer.open_to_owner({member.path: member.item}).values()
            writer.add(member.path, readable, member.chunks())


def settings_in(system: Path) -> Settings:
    config = json.loads((system / _SETTINGS).read_text()) or {}
    # An entry that an older snapshot stands on has only "env" and "volumes".
    return Settings.of({name[0].upper() + name[1:]: each for name, each in config.items()})


def _check_volumes(task: Task, volumes: Collection[str], workspace: str, added: Layer) -> None:
    for volume in volumes:
        loses_fixture = task.sandbox.workspace and is_within(volume, workspace)
        if task.setup or loses_fixture or (workspace in added and is_within(workspace, volume)):
            raise SandboxError(
                f"The image declares the volume {volume}, where the engine would drop what "
                f"{'setup' if task.setup else 'the workspace'} puts. Use an image without it."
            )


def _add_workspace(
    engine: DockerClient,
    image: str,
    tag: str,
    added: Layer,
    workspace: str,
    fixture: Entry | None,
    identity: Identity,
) -> None:
    def owned(info: tarfile.TarInfo) -> tarfile.TarInfo:
        user, group = identity.owner
        owner: dict[str, Any] = {"uid": user, "gid": group, "uname": "", "gname": ""}
        return info.replace(mode=stat.S_IMODE(info.mode), deep=False, **owner)

    with tempfile.TemporaryFile(dir=engine.owner.folder) as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for path, item in added.items():
                assert item.kind == FOLDER
                info = tarfile.TarInfo(path[1:])
                info.type, info.mode = tarfile.DIRTYPE, item.mode
                info.uid, info.gid = item.user, item.group
                archive.addfile(info)
            for name in (fixture.path / FILES).iterdir() if fixture else ():
                archive.add(name, f"{workspace[1:]}/{name.name}", filter=owned)
        file.seek(0)
        with engine.idle_container(image) as container:
            engine.api.put_archive(container, "/", file)
            engine.commit(container, REPOSITORY, tag)


def image_for(task: Task, left_out: Collection[Path]) -> dict[str, Any]:
    """As the engine describes it. Blocks. A name that the engine has means the engine's image."""
    engine, config = connect(), task.sandbox
    if not (config.build or config.image_path) and (found := engine.find_image(str(config.image))):
        return found
    from tightbox.sandboxes.docker.transfer import find_stored, loaded
    from tightbox.sandboxes.dockerfile.build import built_image

    find, repairs = partial(find_stored, task), Repairs()
    while True:
        image = built_image(task, left_out, find) if config.build else find(str(config.image))
        with repairs:
            return loaded(engine, image)
