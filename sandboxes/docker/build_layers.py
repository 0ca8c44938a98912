"""The files around a RUN that runs in a container: what it is shown, and the layer that it made."""

import io
import json
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from docker.errors import DockerException

from tightbox.sandboxes.docker.client import DockerClient, failing_as
from tightbox.sandboxes.dockerfile.build import View
from tightbox.sandboxes.dockerfile.context import ImageFiles
from tightbox.sandboxes.dockerfile.copy_sources import Placing, select
from tightbox.sandboxes.dockerfile.keep import without_traces
from tightbox.sandboxes.dockerfile.records import Layers, layers_of
from tightbox.sandboxes.dockerfile.scrub import Scrubber
from tightbox.sandboxes.dockerfile.steps import Copy
from tightbox.sandboxes.dockerfile.tar import member, packed
from tightbox.sandboxes.images.archive import Member, members_of
from tightbox.sandboxes.images.image import PackedLayer
from tightbox.sandboxes.images.store import add_blob
from tightbox.sandboxes.images.tree import OPAQUE, WHITEOUT
from tightbox.sandboxes.layers.layer import FILE, FOLDER, GONE, Item, parent_of, with_parents
from tightbox.system.paths import is_within


def showing(lower: ImageFiles, view: View, target: str) -> ImageFiles:
    """With what a mount shows in place of what is at `target`, which passes no link."""
    mount, source = view.mount, ImageFiles(view.layers)
    top = (view.path and source.item(view.path)) or Item(FOLDER, mount.mode, *mount.owner)
    ways = sorted(with_parents([target]) - {target})
    members = [member(each, lower.item(each) or Item(FOLDER, 0o755)) for each in ways]
    if top.kind == FOLDER:
        members += member(target, top), member(f"{target}/{OPAQUE[len(WHITEOUT) :]}", Item(GONE))
    elif lower.item(target):
        members.append(member(target, Item(GONE)))
    lower = ImageFiles(lower.layers + _stored(members))
    if not view.layers:
        return lower
    copy = Copy("", (view.path,), target)
    placing = Placing(copy, lower, list(select(source, view.path, copy)))
    return ImageFiles(lower.layers + _stored(placing.members()))


def layer_of(
    engine: DockerClient,
    container: str,
    lower: ImageFiles,
    mounts: Collection[str],
    scrubber: Scrubber | None,
) -> Layers:
    """What a container that has ended changed, without its mounts. Blocks."""
    with (
        _committed(engine, container) as members,
        tempfile.TemporaryFile(dir=engine.owner.folder) as spool,
    ):

        def kept() -> Iterator[Member]:
            for each in _outside(members, mounts, lower):
                parent, _, name = each.path.rpartition("/")
                if name.startswith(WHITEOUT):
                    yield member(f"{parent}/{name.removeprefix(WHITEOUT)}", Item(GONE))
                elif each.original:
                    yield each._replace(item=each.item._replace(kind=FILE))
                elif each.item.kind == FILE:
                    spool.seek(0)
                    spool.truncate()
                    spool.writelines(each.content)
                    spool.flush()
                    item, content = without_traces(each.path, each.item, spool.fileno(), scrubber)
                    yield each._replace(item=item, content=iter(content))
                else:
                    yield each

        return _stored(kept())


def _stored(members: Iterable[Member]) -> Layers:
    return layers_of(*add_blob(packed(members)))


def _outside(
    members: Iterable[Member], mounts: Collection[str], lower: ImageFiles
) -> Iterator[Member]:
    """A folder that was made for a mount is kept only if the step put more in it."""
    made = {path for path in with_parents(mounts) if not lower.item(path)}
    waiting: dict[str, Member] = {}
    for each in members:
        if not each.path or is_within(each.path, *mounts):
            continue
        if each.path in made and each.item.kind == FOLDER:
            waiting[each.path] = each
            continue
        above = [path for path in waiting if is_within(parent_of(each.path), path)]
        yield from map(waiting.pop, above)
        yield each


@contextmanager
def _committed(engine: DockerClient, container: str) -> Iterator[Iterator[Member]]:
    """Only the engine's own layer has every link, time and removal, and it gives none alone."""
    with tempfile.TemporaryFile(dir=engine.owner.folder) as file:
        with failing_as("The engine could not give them"):
            image = engine.api.commit(container)["Id"]
            try:
                diff_id = engine.api.inspect_image(image)["RootFS"]["Layers"][-1]
                file.writelines(engine.api.get_image(image))
            finally:
                with suppress(DockerException):
                    engine.api.remove_image(image, noprune=True)
        file.seek(0)
        with tarfile.open(fileobj=file) as saved:

            def part(name: str) -> io.BufferedReader:
                return cast(io.BufferedReader, saved.extractfile(name))

            (manifest,) = json.load(part("manifest.json"))
            yield members_of(part(manifest["Layers"][-1]), PackedLayer(diff_id, 0, diff_id))
