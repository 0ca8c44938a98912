"""Finds or builds a task's image, keeps it in the baselines' cache, and adds the workspace to it.

A build is its author's code, and no proxy sees it. A task file's has no network. One with a recipe
comes from Docker's own formats, and has the network that `docker build` would give it.

The cache's entry for an image holds its listing, its settings, and in `BASE` its accounts and any
workspace of its own.
"""

import hashlib
import io
import json
import re
import stat
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from docker.types import CancellableStream
from urllib3.exceptions import ProtocolError

from tightbox.evidence.text import printable
from tightbox.netpolicy.task import Recipe, Task
from tightbox.sandboxes.baseline.baseline import SETUPS, Image, digest_parts
from tightbox.sandboxes.baseline.copies import BASE
from tightbox.sandboxes.baseline.fixture import DIGEST
from tightbox.sandboxes.baseline.trust_stores import trusting
from tightbox.sandboxes.baseline.workspace import PLACE, find_place, real_path, write_place
from tightbox.sandboxes.cache import FILES, Entry, cached, discard, find
from tightbox.sandboxes.docker.client import DockerClient, connect, failing_as
from tightbox.sandboxes.docker.diff import Member, archive_of, own_additions
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import Settings
from tightbox.sandboxes.layers import layer
from tightbox.sandboxes.layers.layer import FILE, FOLDER, GONE, LISTING, Item, Layer, TreeWriter
from tightbox.sandboxes.layers.special import write_special
from tightbox.sandboxes.manifest import write_manifest
from tightbox.sandboxes.userns import Identity
from tightbox.system.paths import is_within
from tightbox.system.trees import list_files, version_of

SETUP_IMAGE = "image"
"""A file in the cached result of `setup`, with the id of the image that it made."""

REPOSITORY = "tightbox-baseline"

_LAYOUT = 3
_SETTINGS = "settings.json"
_EMPTY = "tightbox-empty:1"
_TABLES = ("/etc/passwd", "/etc/group")

_FLAGS = re.IGNORECASE | re.MULTILINE
_FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)(?:\s+AS\s+(\S+))?", _FLAGS)
_ARG = re.compile(r"^\s*ARG\s+(\w+)(?:=(\S*))?", _FLAGS)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^${}]*))?\})")
_BUILDKIT = re.compile(
    r"^\s*(?:RUN\s+--|(?:RUN|COPY)\s+<<|(?:COPY|ADD)(?:\s+--\S+)*?\s+--(?:chmod|link)"
    # Further along a line, << is a heredoc only if a later line ends it.
    r"|RUN\s.*?<<-?[\"']?(\w+)[\"']?(?=(?s:.*)^\s*\1$))",
    _FLAGS,
)
_ELSEWHERE = "run docker build yourself and name the image."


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


def image_for(
    task: Task, left_out: Collection[Path], given_up: Future[None] | None = None
) -> dict[str, Any]:
    """As the engine describes it. Blocks. A build is broken off once `given_up` is done."""
    engine, config = connect(), task.sandbox
    if not config.build:
        return _require(engine, str(config.image))[0]
    if task.ceiling and not task.ceiling.allows_build([task.path]):
        raise SandboxError(
            f"{task.path}: a Dockerfile can make the engine fetch from anywhere, so under a "
            "ceiling sandbox.build is refused. Build the image, and name it in sandbox.image, or "
            f"have {task.ceiling.describe()} say sandbox.build: true."
        )
    if shown := next((each for each in left_out if each.is_relative_to(config.build)), None):
        raise SandboxError(f"sandbox.build holds {shown}, which no sandbox may see. Move one.")
    return _require(engine, _built(engine, config.build, config.recipe, given_up or Future()))[0]


def bases_of(instructions: str, recipe: Recipe | None) -> Iterator[str]:
    """The images that `FROM` names. With no recipe, not those that depend on a variable."""
    first, given = _FROM.search(instructions), dict(recipe.args if recipe else ())
    values: dict[str, str] = {}

    def filled(text: str) -> str:
        return _VARIABLE.sub(lambda use: values.get(use[1] or use[2]) or use[3] or use[0], text)

    for name, default in _ARG.findall(instructions[: first.start() if first else 0]):
        values[name] = given.get(name, filled(default.strip("\"'")))
    stages = {"scratch"}
    for written, stage in _FROM.findall(instructions):
        base = filled(written).strip("\"'") if recipe else written
        if base.lower() not in stages and "$" not in base:
            yield base
        stages.add(stage.lower())
        if recipe and recipe.target and recipe.target.lower() in stages:
            return


def _require(engine: DockerClient, *names: str) -> list[dict[str, Any]]:
    found = {name: engine.find_image(name) or {} for name in names}
    if missing := [name for name, image in found.items() if not image]:
        raise SandboxError(
            f"The Docker engine has no image {', '.join(missing)}, and tightbox pulls none. Run: "
            + " && ".join(f"docker pull {name}" for name in missing)
        )
    return [found[name] for name in names]


def _built(engine: DockerClient, folder: Path, own: Recipe | None, given_up: Future[None]) -> str:
    recipe = own or Recipe(is_offline=True)
    text = (folder / recipe.dockerfile).read_text("utf-8-sig", errors="replace")
    instructions = re.sub(r"\\[ \t]*\n\s*", " ", re.sub(r"(?m)^\s*#.*\n", "", text))
    failure = f"{folder / recipe.dockerfile} could not be built"
    # Before the bases are read: a heredoc may hold Python's "from".
    if found := _BUILDKIT.search(instructions):
        words = printable(found[0].strip())
        raise SandboxError(f'{failure}: "{words}" needs BuildKit. Rewrite it, or {_ELSEWHERE}')
    bases = [each["Id"] for each in _require(engine, *bases_of(instructions, own))]
    bases += [repr(own)] * bool(own)
    name = f"tightbox-build:{version_of(folder, bases, list_files(folder))}"
    if engine.find_image(name):
        return name
    with failing_as(failure):
        steps = _steps(engine, folder, recipe, name, given_up)
    if given_up.done():
        raise CancelledError
    if errors := [step["error"] for step in steps if "error" in step]:
        printed = " ".join("".join(step.get("stream", "") for step in steps).split())
        may_be_offline = not own and "non-zero code" in errors[0]
        hint = f" Its steps have no network: fetch in setup, or {_ELSEWHERE}" * may_be_offline
        ending = printable(printed[-400:], 800)
        raise SandboxError(f"{failure}: {errors[0].strip()}. It ended with: {ending}.{hint}")
    return name


def _steps(
    engine: DockerClient, folder: Path, recipe: Recipe, name: str, given_up: Future[None]
) -> list[dict[str, Any]]:
    # The engine ends a build, and removes its container, when the client hangs up. The client
    # shows the connection only to a hook, so the build has a client of its own.
    with closing(engine.new_client()) as api:
        responses: list[object] = []
        api.hooks["response"].append(lambda response, **_: responses.append(response))
        steps = api.build(
            str(folder),
            name,
            forcerm=True,
            rm=True,
            decode=True,
            network_mode="none" if recipe.is_offline else None,
            dockerfile=recipe.dockerfile,
            buildargs=dict(recipe.args),
            target=recipe.target,
        )
        stream = CancellableStream(steps, responses[-1])

        def hang_up(_: object) -> None:
            # The build may be ending by itself.
            with suppress(OSError, AttributeError):
                stream.close()

        given_up.add_done_callback(hang_up)
        try:
            # Not through `stream`, which would take the engine's refusal for the end.
            return list(steps)
        except (OSError, ProtocolError):
            if given_up.done():
                return []
            raise
