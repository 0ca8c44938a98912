"""Reads a task, and the baseline that its trials stand on, as a workload."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from tightbox.audits.readers.image import SEARCHED, with_image, with_stored_image
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.static.reach import mounts_of, portable, served_texts, shown_paths
from tightbox.audits.workload import Access, Place, Text, Tree, Unknown, Workload
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.document import line_of_key
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.baseline.fixture import repositories_in
from tightbox.sandboxes.cache import FILES, Entry, find
from tightbox.sandboxes.errors import SandboxError, SetupError
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gather import NOT_BUILT, built_baseline
from tightbox.sandboxes.userns import with_subordinate_ids
from tightbox.system.layout import WORKSPACE

_READ_FROM_FILES = (*SEARCHED, "state.baseline-drift")


def read_task(task: Task) -> Workload:
    """What the task's file says. Nothing is built, started or searched."""
    return Workload(
        trees=tuple(_trees(task)),
        unsearched=tuple(each for each in shown_paths(task) if each.kind == "source"),
        texts=tuple(_texts(task)),
        files=(task.path,),
        production=task.production,
        ceiling=task.ceiling,
        waivers=task.waivers_in_force,
        task=task,
        workspace=task.sandbox.known_workdir or WORKSPACE,
    )


@contextmanager
def open_task(task: Task) -> Iterator[Workload]:
    """As `read_task`, with what its baseline holds. That stays in the cache meanwhile."""
    workload = read_task(task)
    with ExitStack() as held:
        try:
            baseline = _baseline(task)
        except (SandboxError, OSError) as error:
            workload = replace(workload, unknowns=(Unknown(_READ_FROM_FILES, str(error)),))
        else:
            held.callback(baseline.release)
            entries = (*baseline.entries.items(), *_unpacked_layers(baseline, held))
            cached = tuple((name, entry.path) for name, entry in entries)
            trees = (
                *_built_trees(task, baseline),
                *(_as_given(e, baseline) for e in workload.trees),
            )
            workload = replace(workload, trees=trees, cached=cached)
            if baseline.image:
                key = "build" if task.sandbox.build else "image"
                place = Place(task.path, line_of_key(task.path, "sandbox", key))
                if stored := baseline.image.stored:
                    workload = with_stored_image(workload, stored, place, task.sandbox.env)
                else:
                    workload = with_image(workload, baseline.image.id, place, task.sandbox.env)
            workload = _as_run(workload, task, baseline)
        yield workload


def _as_run(workload: Workload, task: Task, baseline: Baseline) -> Workload:
    """Only the baseline knows an image's user, and where its links put the workspace."""
    place = baseline.workspace
    trees = (
        replace(each, workspace=place, target=place if each.kind == "fixture" else each.target)
        for each in workload.trees
    )
    is_root = task.sandbox.sudo or not baseline.identity.id
    return replace(workload, trees=tuple(trees), workspace=place, is_root=is_root)


def _unpacked_layers(baseline: Baseline, held: ExitStack) -> Iterator[tuple[str, Entry]]:
    """With subordinate ids, trials stand on other copies than probes do."""
    if not (image := baseline.image and baseline.image.stored):
        return
    from tightbox.sandboxes.images.files import LAYERS, unpacked_keys

    for identity in filter(None, (baseline.identity, with_subordinate_ids(baseline.identity))):
        for number, key in enumerate(unpacked_keys(image.layers, identity), 1):
            if entry := find(LAYERS, key):
                held.callback(entry.release)
                yield f"layer {number} of the image", entry


def _baseline(task: Task) -> Baseline:
    if task.ceiling and unwaived_findings(task):
        raise SandboxError(
            "The task exceeds its ceiling, so its baseline was not prepared, and any image, "
            "rootfs, tools or result of setup was not searched."
        )
    if not (baseline := built_baseline(task)):
        raise SetupError(NOT_BUILT)
    return baseline


def _trees(task: Task) -> Iterator[Tree]:
    if source := task.sandbox.workspace:
        # As in copying the fixture, only what lies beneath it can be left out.
        hidden = (each for each in hidden_from_agent(task, None).values() if source in each.parents)
        place = Place(task.path, line_of_key(task.path, "sandbox", "workspace"))
        subject = portable(source, task)
        target = task.sandbox.known_workdir or WORKSPACE
        yield Tree("fixture", source, target, Access.COPY, subject, place, tuple(hidden))
    yield from mounts_of(task)


def _as_given(tree: Tree, baseline: Baseline) -> Tree:
    """A worktree's `.git` is judged as the sandbox gets it, which is a whole repository."""
    if tree.kind != "fixture":
        return tree
    entry = baseline.entries["fixture"].path
    names = repositories_in(entry)
    return replace(tree, replaced=tuple((tree.source / e, entry / FILES / e) for e in names))


def _built_trees(task: Task, baseline: Baseline) -> Iterator[Tree]:
    def place(key: str) -> Place:
        return Place(task.path, line_of_key(task.path, "sandbox", key))

    if task.sandbox.rootfs and (system := baseline.own_system):
        yield Tree("rootfs", system, "/", Access.COPY, "rootfs:", place("rootfs"))
    for path in baseline.host_tools.shown:
        yield Tree("tool", path, str(path), Access.READ_ONLY, portable(path, task), place("tools"))
    if task.setup and (made := baseline.files_of("setup")):
        line = task.setup.line
        yield Tree("setup", Path(made), "/", Access.COPY, "setup:", Place(task.path, line))


def _texts(task: Task) -> Iterator[Text]:
    for name, value in task.sandbox.env.items():
        place = Place(task.path, line_of_key(task.path, "sandbox", "env", name))
        yield Text("env", name, os.fsencode(value), f"sandbox.env.{name}", place)
    for key, line, text in served_texts(task):
        yield Text("mock", key, text, key, Place(task.path, line or None))
    for service in task.sandbox.services:
        key, commands = "sandbox.services", f"{service.run}\n{service.ready or ''}"
        yield Text("service", key, os.fsencode(commands), key, Place(task.path, service.line))
