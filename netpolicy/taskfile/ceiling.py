"""Loads a ceiling file. Its keys are spelt as a task's are, and read by the same readers."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path

from tightbox.netpolicy.ceiling import (
    TIERS,
    Ceiling,
    CertificateRules,
    Maximum,
    MountGrant,
    SecretGrant,
    stacked,
)
from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.images import ImagePattern
from tightbox.netpolicy.index.entries import indexed
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task, tier_of, under_ceiling
from tightbox.netpolicy.taskfile import keys, network, scalars
from tightbox.netpolicy.taskfile.alarms import read_sinks
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.imposed import FROM_VARIABLE, imposed_files
from tightbox.netpolicy.taskfile.load import load_task, with_workspace
from tightbox.netpolicy.taskfile.mocks import read_forward
from tightbox.netpolicy.taskfile.nodes import Node, Section
from tightbox.netpolicy.taskfile.sandbox import read_limits, read_tools
from tightbox.netpolicy.taskfile.waivers import read_scoped_waiver

_IMAGE = re.compile(
    r"sha256:[0-9a-f]{64}|(?!sha256:)[\w.*:/-]+(@sha256:([0-9a-f]{64}|\*))?", re.ASCII
)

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


def ceiling_in_force(*given: PathText | Ceiling | None) -> Ceiling | None:
    """The imposed ceilings, with these beneath them. Raises `TaskError` if one cannot be read."""
    imposed = [_load_imposed(path, origin) for path, origin in imposed_files()]
    own = [
        each if isinstance(each, Ceiling) else load_ceiling(each)
        for each in given
        if each is not None
    ]
    return stacked([*imposed, *own])


def load_under(
    task: PathText | Task, policy: PathText | Ceiling | None, workspace: PathText | None = None
) -> Task:
    """A task as the caller's options make it. Every route to a trial or an audit comes by here."""
    task = task if isinstance(task, Task) else load_task(task)
    if workspace is not None:
        task = with_workspace(task, Path(workspace))
    ceiling = ceiling_in_force(task.ceiling, policy)
    return under_ceiling(task, ceiling) if ceiling else task


def _load_imposed(path: Path, origin: str) -> Ceiling:
    try:
        if os.path.islink(path) and not os.path.exists(path):
            cause = f"It is a link to {os.readlink(path)}, which cannot be reached."
            raise TaskError(path, [Problem(None, cause)])
        if os.path.exists(path) and not os.path.isfile(path):
            raise TaskError(path, [Problem(None, "It is not a regular file.")])
        # A setting is often a link to the real ceiling, whose paths are relative to where it is.
        is_setting = origin != FROM_VARIABLE and os.path.islink(path)
        return replace(load_ceiling(os.path.realpath(path) if is_setting else path), origin=origin)
    except TaskError as error:
        why = Problem(None, f"This ceiling is {origin}, so nothing runs until it can be read.")
        raise TaskError(error.path, [*error.problems, why]) from None


def _read_ceiling(root: Node) -> Ceiling:
    top = root.section(keys.CEILING)
    scalars.check_version(top)
    rules, setup, sandbox, mocks = map(top.section, ("network", "setup", "sandbox", "mocks"))
    grader = top.section("grader")
    extra_ca, upstream_proxy = rules.read("upstream", network.read_upstream, (None, None))
    return Ceiling(
        path=Path(),
        digest="",
        production=top.read("production", network.read_production, Production()),
        shared=top.each("shared", lambda node: scalars.read_host(node, grants_access=False)[0]),
        waivers=top.each("waivers", read_scoped_waiver),
        allow=indexed(rules.each("allow", network.read_allow_rule)),
        deny=indexed(rules.each("deny", network.read_deny_rule)),
        budget=rules.read("budget", scalars.read_budget, None),
        setup_allow=setup.each("allow", network.read_allow_rule) if "allow" in setup else None,
        setup_deny=setup.each("deny", network.read_deny_rule),
        mounts=top.each("mounts", _read_mount) + sandbox.each("mounts", _read_mount),
        workspace=sandbox.each("workspace", _read_place),
        rootfs=sandbox.each("rootfs", _read_place),
        grader_source=grader.each("source", _read_place),
        tools=tuple(tool.name for tool in sandbox.read("tools", read_tools, ())),
        credentials=top.each("credentials", _read_secret),
        extra_ca=extra_ca,
        upstream_proxy=upstream_proxy,
        mock_files=mocks.each("files", _read_place),
        mock_handlers=mocks.each("handlers", _read_place),
        mock_forwards=mocks.each("forward", lambda node: str(read_forward(node))),
        tier=_read_tier(sandbox),
        images=sandbox.each("image", _read_image) if "image" in sandbox else None,
        may_build=sandbox.read("build", Node.flag, None),
        open=rules.flag("open"),
        setup_open=setup.read("open", Node.flag, None),
        may_sudo=sandbox.flag("sudo"),
        maxima=(*_maxima("sandbox", sandbox), *_maxima("setup", setup), *_maxima("grader", grader)),
        alarms=top.read("alarms", read_sinks, ()),
        certificates=top.read("certificates", _read_certificates, None),
    )


def _read_certificates(node: Node) -> CertificateRules:
    section = node.section(keys.CERTIFICATES)
    signers = section.each("keys", _read_place)
    # Elsewhere an empty list allows nothing, and here it would allow any key.
    if "keys" in section and not section["keys"].items():
        raise section["keys"].error("is empty. Name a file of public keys, or leave it out.")
    return CertificateRules(section.flag("required"), signers, section.each("revoked", _read_list))


def _read_list(node: Node) -> Path:
    if re.fullmatch(r"(sha256:)?[0-9a-fA-F]{64}", node.word()):
        raise node.bad_value("which is an id. Put it on a line of a file, and name that file here.")
    return _read_place(node)


def _read_tier(sandbox: Section) -> str | None:
    tiers = [sandbox.choice("tier")] if "tier" in sandbox else []
    tiers += [tier_of(sandbox.choice("runtime"))] if "runtime" in sandbox else []
    return max(filter(None, tiers), key=TIERS.index, default=None)


def _read_image(node: Node) -> ImagePattern:
    text = "**" if node.word() == "*" else node.word()
    parts = re.split(r"[/:@]", text)
    is_odd = any("**" in each != "**" for each in parts) or text.count("**") > 1
    if is_odd or not all(parts) or not _IMAGE.fullmatch(text):
        raise node.bad_value(
            'which is no pattern of an image. Write one like "images.example.com/team/*", '
            '"python:3.*" or a whole digest.'
        )
    return ImagePattern(text)


def _maxima(name: str, section: Section) -> Iterator[Maximum]:
    time, limits = read_limits(section, 0)
    stated = {"time": time} | {each.name: getattr(limits, each.name) for each in fields(limits)}
    line = stated.pop("line")
    return (Maximum(name, key, value, int(line)) for key, value in stated.items() if value)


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
