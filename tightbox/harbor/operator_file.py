"""Reads the task file of whoever runs Harbor, which holds for each of Harbor's tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.load import read_task
from tightbox.netpolicy.taskfile.nodes import Entry, Node, Section, Source, node_of

_FROM_THE_TASK = ("image", "build", "rootfs", "tools", "workspace", "workdir", "user")
_HARBORS_WORK = {
    "grader": "would not run, since Harbor verifies",
    "artifacts": "are for Harbor to collect, with --artifact",
}


@dataclass(frozen=True, slots=True)
class OperatorFile:
    task: Task
    """With a stand-in for the image."""
    stated: frozenset[str]
    """The keys that it has under `sandbox` and `setup`, such as `sandbox.limits.time`."""


def load_operator_file(path: Path) -> OperatorFile:
    """Raises `TaskError`, also for a key that cannot apply."""
    return load_file(path, lambda root: _read(root, root.source.folder / path.name))


def no_operator_file(stand_in: Path) -> OperatorFile:
    """Messages and a ceiling's waivers know the task by `stand_in`."""
    return _read(node_of({"version": 1}, Source(stand_in.parent), ""), stand_in)


def _read(root: Node, path: Path) -> OperatorFile:
    top = root.section(keys.TASK)
    sandbox, setup = top.section("sandbox"), top.section("setup")
    problems = root.source.problems
    for key in (key for key in _FROM_THE_TASK if key in sandbox):
        cause = "is for each of Harbor's tasks to say. Remove it."
        problems.append(sandbox.values.pop(key).error(cause).problem)
    for key in (key for key in _HARBORS_WORK if key in top):
        problems.append(top.values.pop(key).error(f"{_HARBORS_WORK[key]}. Remove it.").problem)
    # The reader wants an image, and a command in `setup`, which here may only hold a build's rules.
    top.values["sandbox"] = _mapping(sandbox, {"image": "unnamed"})
    if "setup" in top and setup.node.is_mapping:
        top.values["setup"] = _mapping(setup, {"run": "true"})
    task = read_task(_mapping(top, {}), path)
    if task.setup and "run" not in setup:
        task = replace(task, setup=replace(task.setup, run=()))
    stated = _keys("sandbox", sandbox) | _keys("sandbox.limits", sandbox.section("limits"))
    return OperatorFile(task, frozenset(stated | _keys("setup", setup)))


def _keys(name: str, section: Section) -> set[str]:
    return {f"{name}.{key}" for key in section.values}


def _mapping(section: Section, defaults: Mapping[str, str]) -> Node:
    added = {key: node_of(value, section.node.source, key) for key, value in defaults.items()}
    entries = [Entry(key, node.line, node) for key, node in (added | section.values).items()]
    return replace(section.node, value=entries, is_mapping=True, is_plain=False)
