"""Loads a ceiling file. Its keys are spelt as a task's are, and read by the same readers."""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path

from tightbox.netpolicy.ceiling import Ceiling, MountGrant, SecretGrant
from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task, under_ceiling
from tightbox.netpolicy.taskfile import keys, network, scalars
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.load import load_task, with_workspace
from tightbox.netpolicy.taskfile.mocks import read_forward
from tightbox.netpolicy.taskfile.nodes import Node
from tightbox.netpolicy.taskfile.sandbox import read_tools
from tightbox.netpolicy.taskfile.waivers import read_scoped_waiver

# The readers that tasks share call the file a task.
_REWORDED = {
    r"^The task\b": "The ceiling",
    r"(?<=[Ss]ave the )task\b": "ceiling",
    r"a task file": "a file",
    r', or make one with "tightbox init"': "",
}


type PathText = str | os.PathLike[str]


def load_ceiling(path: PathText) -> Ceiling:
    """Return the ceiling, or raise `TaskError` with every problem that was found."""
    file = Path(path)
    ceiling = load_file(file, _read_ceiling, _reworded)
    folder = Path(os.path.realpath(file.parent))
    return replace(ceiling, path=folder / file.name, digest=digest_of({"ceiling": ceiling}, folder))


def load_under(
    task: PathText | Task, policy: PathText | Ceiling | None, workspace: PathText | None = None
) -> Task:
    """A task as the caller's `policy` and `workspace` options make it."""
    task = task if isinstance(task, Task) else load_task(task)
    if workspace is not None:
        task = with_workspace(task, Path(workspace))
    if policy is None:
        return task
    return under_ceiling(task, policy if isinstance(policy, Ceiling) else load_ceiling(policy))


def _read_ceiling(root: Node) -> Ceiling:
    top = root.section(keys.CEILING)
    scalars.check_version(top)
    rules, setup, sandbox, mocks = map(top.section, ("network", "setup", "sandbox", "mocks"))
    extra_ca, upstream_proxy = rules.read("upstream", network.read_upstream, (None, None))
    return Ceiling(
        path=Path(),
        digest="",
        production=top.read("production", network.read_production, Production()),
        shared=top.each("shared", lambda node: scalars.read_host(node, grants_access=False)[0]),
        waivers=top.each("waivers", read_scoped_waiver),
        allow=rules.each("allow", network.read_allow_rule),
        deny=rules.each("deny", network.read_deny_rule),
        budget=rules.read("budget", scalars.read_budget, None),
        setup_allow=setup.each("allow", network.read_allow_rule) if "allow" in setup else None,
        setup_deny=setup.each("deny", network.read_deny_rule),
        mounts=top.each("mounts", _read_mount) + sandbox.each("mounts", _read_mount),
        workspace=sandbox.each("workspace", _read_place),
        rootfs=sandbox.each("rootfs", _read_place),
        grader_source=top.section("grader").each("source", _read_place),
        tools=tuple(tool.name for tool in sandbox.read("tools", read_tools, ())),
        credentials=top.each("credentials", _read_secret),
        extra_ca=extra_ca,
        upstream_proxy=upstream_proxy,
        mock_files=mocks.each("files", _read_place),
        mock_handlers=mocks.each("handlers", _read_place),
        mock_forwards=mocks.each("forward", lambda node: str(read_forward(node))),
    )


def _read_place(node: Node) -> Path:
    """It need not exist: one ceiling serves many machines."""
    if "*" in node.word():
        raise node.bad_value("but a path here has no wildcards. A folder covers all beneath it.")
    path, written = node.host_path(), node.word()
    # Beside the tasks, a link may be a task author's, who could point it at anything.
    if written[0] not in "/~" and str(path) != os.path.normpath(node.source.folder / written):
        raise node.bad_value(f"which leads through a link to {path}. If that is meant, write it.")
    return path


def _read_mount(node: Node) -> MountGrant:
    if not node.is_mapping and ":" in node.word():
        host, inside, *_ = node.word().split(":")
        raise node.bad_value(f"which is not a mount. Write {{source: {host}, target: {inside}}}.")
    section = node.section(keys.MOUNT_GRANT)
    writable = section.flag("writable")
    target = section.read("target", _read_target, None)
    return MountGrant(_read_place(section["source"]), target, writable, node.line)


def _read_target(node: Node) -> str:
    if not node.word().startswith("/") or "*" in node.word():
        raise node.bad_value('which is not one absolute path. Write one like "/data".')
    return posixpath.normpath("/" + node.word().lstrip("/"))


def _read_secret(node: Node) -> SecretGrant:
    section = node.section(keys.SECRET_GRANT)
    variable = scalars.read_caller_variable(section["real_from_env"])
    return SecretGrant(variable, section["use_at"].each(scalars.read_place_of_use), node.line)


def _reworded(message: str) -> str:
    for pattern, words in _REWORDED.items():
        message = re.sub(pattern, words, message)
    return message
