"""Builds a task's image, step by step, as far as that takes no sandbox.

These functions block, and need no supervisor. At a RUN that is not in the cache they raise
`StepDue`. Whoever has a supervisor runs that step, and asks again.
"""

import hashlib
import os
import posixpath
import time
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.images import LocalImage
from tightbox.netpolicy.task import Recipe, Task
from tightbox.sandboxes.baseline.baseline import digest_parts
from tightbox.sandboxes.dockerfile import records
from tightbox.sandboxes.dockerfile.context import Context, ImageFiles
from tightbox.sandboxes.dockerfile.copy_sources import Match, Picked, Placing, select
from tightbox.sandboxes.dockerfile.parse import BuildError, at
from tightbox.sandboxes.dockerfile.patterns import Patterns
from tightbox.sandboxes.dockerfile.plan import Plan
from tightbox.sandboxes.dockerfile.records import Layers
from tightbox.sandboxes.dockerfile.rules import (
    build_setup,
    check_base,
    check_may_build,
    check_outside,
)
from tightbox.sandboxes.dockerfile.steps import Copy, Download, Inline, Mount, Run, Stage
from tightbox.sandboxes.dockerfile.tar import member, packed
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.errors import NotBuilt
from tightbox.sandboxes.images.image import StoredImage
from tightbox.sandboxes.images.sources import get_image
from tightbox.sandboxes.images.store import add_blob, add_image, check_room
from tightbox.sandboxes.layers.layer import FILE, Item, inside_path
from tightbox.sandboxes.spec import MIB
from tightbox.sandboxes.userns import identity_for, with_subordinate_ids

DOWNLOADED = "/download"
"""The one file in the layer of a step that fetches a URL."""

# Raise this when a step's layer changes, so that cached ones are built again.
_LAYOUT = 2
_MAX_TEXT = 4 * MIB

type FindBase = Callable[[str], StoredImage]


class View(NamedTuple):
    """What one mount of a RUN shows."""

    mount: Mount
    layers: Layers
    path: str = ""
    """Within those layers."""
    key: str = ""
    """Set for a cache, whose changes are kept."""
    is_file: bool = False


@dataclass(eq=False)
class StepDue(NotBuilt):
    task: Task
    run: Run
    lower: ImageFiles
    views: tuple[View, ...]
    key: str
    """For a result in which every owner is true."""

    def __str__(self) -> str:
        return (
            f"The image is not built: {self.run.place} has still to run. Run tightbox build first, "
            "or pass --build."
        )


def sole_user_keys(key: str) -> list[str]:
    """Where this caller may find a step that one user ran alone. It keeps its own in the first."""
    if not (identity := identity_for("root")).is_sole_user:
        return []
    # Once a host grants subordinate ids, what was built without them is built again.
    return [f"{key}-sole"] * (not with_subordinate_ids(identity)) + [f"{key}-refused"]


_begun: ContextVar[dict[str, "Builder"] | None] = ContextVar("begun", default=None)
_last_steps: dict[str, list[tuple[str, str]]] = {}


def resumable[T](work: Callable[[], T]) -> Callable[[], T]:
    """Each call takes up the last one's builds. Otherwise a folder that changes would loop."""
    (context := copy_context()).run(_begun.set, {})
    return partial(context.run, work)


def built_image(
    task: Task, left_out: Collection[Path], find_base: FindBase | None = None
) -> StoredImage:
    """No step can copy what is `left_out`."""
    if (begun := _begun.get()) is None:
        begun = {}
    if (scope := _scope(task)) not in begun:
        begun[scope] = Builder(task, left_out, find_base)
    image = (builder := begun[scope]).image()
    _last_steps[scope] = list(builder.ran)
    return image


def build_inputs(
    task: Task, left_out: Collection[Path], find_base: FindBase | None = None
) -> dict[str, str]:
    """A digest of the Dockerfile, of the files that it copies, and of each base. Nothing is run."""
    return Builder(task, left_out, find_base).inputs()


def build_evidence(task: Task) -> list[tuple[str, str]]:
    """Of the image that this process last got: each RUN's or download's place, and its trial."""
    steps = _last_steps.get(_scope(task), ())
    return [(place, folder) for place, key in steps for folder in records.evidence_of(key)]


def forget_steps(task: Task) -> None:
    """This task's RUNs and downloads are due again. Other tasks keep theirs."""
    records.replace_note(_scope(task), os.urandom(16).hex())


def _scope(task: Task) -> str:
    return _key(str(task.path.resolve()), str(task.sandbox.build), task.sandbox.recipe)


def _key(*parts: object) -> str:
    return digest_parts(_LAYOUT, *parts)[:32]


def _ids(layers: Layers) -> list[str]:
    return [each.diff_id for each in layers]


class Builder:
    def __init__(self, task: Task, left_out: Collection[Path], find_base: FindBase | None) -> None:
        assert task.sandbox.build
        check_may_build(task)
        self._task, self._folder = task, task.sandbox.build
        self._find_base = find_base or partial(get_image, task=task)
        self._hidden = [*left_out, *task.left_out]
        recipe = task.sandbox.recipe or Recipe()
        self._file = file = self._folder / recipe.dockerfile
        with at(str(file)):
            self._text = self._read(file)
            lists = (Path(f"{file}.dockerignore"), self._folder / ".dockerignore")
            self._ignored = Patterns.read(next((self._read(e) for e in lists if e.exists()), ""))
            self._plan = Plan(self._text, str(file), recipe, self._base)
        self._done: dict[tuple[Stage, int], Layers] = {}
        self._bound: dict[tuple[Run, Mount], View] = {}
        self._is_checked = False
        self.ran: dict[tuple[str, str], None] = {}
        """In order, the place and the record's key of each step that a trial ran."""

    def image(self) -> StoredImage:
        try:
            layers = self._layers(self._plan.result)
        except StepDue:
            if not self._is_checked:
                # A missing file is named before the first RUN, and not after it.
                self._is_checked = bool(self.inputs())
            raise
        config = {**self._plan.result.config, "history": [{} for _ in layers]}
        with at(str(self._file)):
            return add_image(config, layers)

    def inputs(self) -> dict[str, str]:
        copied = []
        for step in (step for stage in self._plan.stages for step in stage.steps):
            with at(step.place):
                copies = [step] if isinstance(step, Copy) else map(_binding, step.mounts)
                copied += [self._from_context(each)[1] for each in copies if each]
        bases = {f"base {name}": image.id for name, image in self._plan.bases.items()}
        return {"dockerfile": digest_parts(self._text), "context": digest_parts(copied), **bases}

    def _visible(self, path: Path) -> Path:
        if any(path.resolve().is_relative_to(each) for each in self._hidden):
            raise Refused(f"{path} is one of the files that no sandbox may see. Move it.")
        if not path.resolve().is_relative_to(self._folder.resolve()):
            check_outside(self._task, path.resolve())
        return path.resolve()

    def _read(self, file: Path) -> str:
        if not self._visible(file).is_file():
            raise BuildError(f"{file} is missing, or is not a plain file.")
        if file.stat().st_size > _MAX_TEXT:
            raise BuildError(f"{file} is over 4 MiB long.")
        data = file.read_bytes()
        is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16", "replace") if is_wide else os.fsdecode(data)

    def _base(self, name: str) -> StoredImage:
        check_base(self._task, name)
        if local := LocalImage.parse(name):
            name = str(replace(local, path=str(self._visible(self._folder / local.path))))
        return self._find_base(name)

    def _layers(self, stage: Stage) -> Layers:
        layers = self._layers(stage.base) if isinstance(stage.base, Stage) else stage.base
        for number, step in enumerate(stage.steps):
            if (stage, number) not in self._done:
                with at(step.place):
                    self._done[stage, number] = (
                        self._run(step, layers)
                        if isinstance(step, Run)
                        else self._copy(step, layers)
                    )
            layers += self._done[stage, number]
        return layers

    def _from_context(self, step: Copy) -> tuple[dict[str, list[Match]], str]:
        """What each source matches, and a digest of that without times or what a umask changes."""
        paths = [each for each in step.sources if isinstance(each, str) and not step.origin]
        if not paths:
            return {}, ""
        context = Context(self._folder, self._ignored, self._hidden)
        found = {each: list(select(context, each, step)) for each in paths}
        picked = [e for matches in found.values() for match in matches for e in match.picked]
        shape = [(match.is_file, len(match.picked)) for each in found.values() for match in each]
        files = {each.path: context.inode(each.path) for each in picked if each.item.kind == FILE}

        def read() -> str:
            digests = [_digest("sha256", content) for _, content in context.contents(files)]
            items = [(e.name, e.item._replace(mode=e.item.mode & ~0o077).essence) for e in picked]
            return digest_parts(shape, items, digests)

        return found, records.note(_key(shape, picked, files), read)

    def _copy(self, step: Copy, lower: Layers) -> Layers:
        origin = self._layers(step.origin) if step.origin else ()
        fetched = {e: self._fetch(step, e) for e in step.sources if isinstance(e, Download)}
        in_context, digest = self._from_context(step)

        def matches(source: str | Download | Inline) -> list[Match]:
            if isinstance(source, Inline):
                return [_written(source)]
            if isinstance(source, Download):
                match = _downloaded(source, ImageFiles(fetched[source]))
                return _unpacked(match, step) if step.unpacks else [match]
            found = list(select(files, source, step)) if step.origin else in_context[source]
            if step.unpacks is False:
                return found
            return [each for match in found for each in _unpacked(match, step)]

        def make() -> Layers:
            found = [match for each in step.sources for match in matches(each)]
            check_room(sum(each.item.size for match in found for each in match.picked))
            members = Placing(step, ImageFiles(lower), found).members()
            return records.layers_of(*add_blob(packed(members)))

        files = ImageFiles(origin)
        sources = bool(step.origin), _ids(origin), digest, list(map(_ids, fetched.values()))
        modes = [e.item.mode for each in in_context.values() for m in each for e in m.picked]
        return records.recall_or_make(_key(_ids(lower), step, sources, modes), make)

    def _fetch(self, step: Copy, source: Download) -> Layers:
        # With the checksum in the key, a new one fetches the file again.
        run = Run(step.place, f"ADD {source.url}", (source.checksum,), url=source.url)
        return self._run(run, ())

    @cached_property
    def _network(self) -> str:
        """All that decides what a step can reach, and who can answer it."""
        task, setup = self._task, build_setup(self._task)
        rules = {"allow": setup.allow, "deny": setup.deny, "open": setup.open}
        route = task.extra_ca, task.upstream_proxy, task.production.hosts, task.production.ranges
        return digest_parts(digest_of(rules, task.path.parent), route)

    @cached_property
    def _round(self) -> str:
        return records.note(_scope(self._task))

    def _run(self, run: Run, lower: Layers) -> Layers:
        views = [self._view(run, each) for each in run.mounts]
        # What a cache holds is no part of the key, so such a step is its task's alone.
        shown = [(_ids(each.layers), each.path, each.key) for each in views]
        key = _key(_ids(lower), run, shown, run.is_offline or self._network, self._round)
        needs_owners = self._task.sandbox.capabilities.uses_engine
        for each in [key] if needs_owners else [key, *sole_user_keys(key)]:
            if (found := records.recall(each)) is not None:
                self.ran[run.place, each] = None
                return found
        raise StepDue(self._task, run, ImageFiles(lower), tuple(views), key)

    def _view(self, run: Run, mount: Mount) -> View:
        if (run, mount) in self._bound:
            return self._bound[run, mount]
        copy = _binding(mount)
        layers = self._layers(mount.origin) if mount.origin else ()
        view = View(mount, self._copy(copy, ()) if copy else layers)
        if copy or mount.origin:
            view = view._replace(path="/source" if copy else inside_path(mount.source))
        if mount.kind == "cache":
            scope = str(self._task.path.resolve()), str(self._folder), self._network, self._round
            view = view._replace(key=_key(scope, mount.id, _ids(layers), view.path))
        return self._bound.setdefault((run, mount), view)


def _binding(mount: Mount) -> Copy | None:
    """The copy that a mount of the context stands on."""
    is_bound = mount.kind == "bind" and not mount.origin
    return Copy("", (mount.source,), "/source") if is_bound else None


def _digest(algorithm: str, content: Iterator[bytes]) -> str:
    hashed = hashlib.new(algorithm)
    for chunk in content:
        hashed.update(chunk)
    return f"{algorithm}:{hashed.hexdigest()}"


def _written(source: Inline) -> Match:
    data = os.fsencode(source.text)
    item = Item(FILE, 0o644, size=len(data), time=time.time_ns())
    files = ImageFiles(records.layers_of(*add_blob(packed([member("/text", item, [data])]))))
    return Match(files, [Picked(f"/{posixpath.basename(source.name)}", "/text", item)], True)


def _downloaded(source: Download, files: ImageFiles) -> Match:
    name = posixpath.basename(inside_path(unquote(urlsplit(source.url).path))) or "__unnamed__"
    item = files.item(DOWNLOADED)
    assert item
    return Match(files, [Picked(f"/{name}", DOWNLOADED, item)], True)


def _unpacked(match: Match, step: Copy) -> list[Match]:
    if not match.is_file:
        return [match]
    from tightbox.sandboxes.dockerfile.archives import as_layer

    name, path, _ = match.picked[0]
    for _, content in match.source.contents([path]):
        if (layers := as_layer(name[1:], content)) is not None:
            return list(select(ImageFiles(layers), "/", replace(step, excluded=())))
    return [match]
