"""Reads from a task's configuration what a fully hostile agent could reach."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tightbox.audits.static.inputs import MAX_ENTRIES
from tightbox.audits.verdict import Inconclusive
from tightbox.audits.workload import Access, Place, Tree, portable_name
from tightbox.netpolicy.mocks.spec import FixedReply, Handler, as_text, contents
from tightbox.netpolicy.policy import ANY_PUBLIC_HOST
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import GVISOR, Setup, Task
from tightbox.netpolicy.taskfile.document import line_of_key
from tightbox.sandboxes.baseline.host_tools import find_tools
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.layout import WORKSPACE


def handlers(task: Task) -> list[tuple[Mock, Handler]]:
    return [(each, each.answer) for each in task.policy.mocks if isinstance(each.answer, Handler)]


def forwards(task: Task) -> list[Mock]:
    return [mock for mock in task.policy.mocks if mock.forward]


def served_files(task: Task) -> Iterator[tuple[str, Path, int]]:
    """The host's files whose content an agent can fetch, each with its key and line."""
    for mock in task.policy.mocks:
        if not isinstance(mock.answer, Handler):
            yield from ((mock.label, path, mock.line) for path in mock.host_files)
    if recording := task.policy.replay:
        yield "replay", recording.path, recording.line


def served_texts(task: Task) -> Iterator[tuple[str, int, bytes]]:
    for mock in task.policy.mocks:
        own = as_text(FixedReply(mock.status, mock.headers, mock.body))
        yield from ((f"mocks.{mock.host}", mock.line, t) for t in (own, *contents(mock.answer)))
    if recording := task.policy.replay:
        for each in recording.exchanges:
            yield f"replay.{each.request.host}", recording.line, as_text(each.reply)


def rules_before(task: Task) -> Setup | None:
    """What its build and its `setup` can reach, if anything. A build may have rules by default."""
    phases = [task.setup]
    if task.sandbox.build:
        from tightbox.sandboxes.dockerfile.rules import build_setup

        phases.insert(0, build_setup(task))
    return next((each for each in phases if each and (each.allow or each.open)), None)


def portable(path: Path | str, task: Task) -> str:
    return portable_name(Path(path), task.path.parent)


def shown_paths(task: Task) -> list[Tree]:
    """The host's paths that the task names. Nothing is built."""
    shown = mounts_of(task)

    def add(kind: str, key: str, source: Path | None, target: str) -> None:
        if source:
            access = Access.READ_ONLY if kind == "tool" else Access.COPY
            where = Place(task.path, line_of_key(task.path, "sandbox", key))
            shown.append(Tree(kind, source, target, access, portable(source, task), where))

    add("fixture", "workspace", task.sandbox.workspace, task.sandbox.known_workdir or WORKSPACE)
    add("source", "rootfs", task.sandbox.rootfs, "/")
    add("source", "build", task.sandbox.build, "/")
    add("image's file", "image", task.sandbox.image_path, "/")
    # A tool that cannot be found stops every trial, which is reported there.
    with suppress(SandboxError):
        for path in find_tools(task, os.environ).shown:
            add("tool", "tools", path, str(path))
    return shown


def mounts_of(task: Task) -> list[Tree]:
    return [
        Tree(
            "mount",
            each.source,
            each.target,
            Access.WRITABLE if each.writable else Access.READ_ONLY,
            portable(each.source, task),
            Place(task.path, each.line or None),
        )
        for each in task.sandbox.mounts
    ]


def folders_beneath(
    source: Path, *, is_for_root: bool = False
) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, within a bound. With `is_for_root`, the sandbox enters what we cannot."""

    def give_up(error: OSError) -> None:
        # A folder that can be entered but not listed still serves names that are known.
        is_closed = isinstance(error, PermissionError) and "lost+found" not in error.filename
        if os.access(error.filename, os.X_OK) or (is_for_root and is_closed):
            raise Inconclusive(f"{error.filename} cannot be listed: {error.strerror}.")

    alone: list[tuple[str, list[str], list[str]]] = [(str(source.parent), [], [source.name])]
    entries = 0
    is_alone = os.path.lexists(source) and not os.path.isdir(source)
    for parent, folders, names in alone if is_alone else os.walk(source, onerror=give_up):
        if (entries := entries + len(names)) > MAX_ENTRIES:
            raise Inconclusive(f"{source} holds over {MAX_ENTRIES} files, too many to search.")
        yield parent, folders, names


def entries_beneath(
    source: Path, *, is_for_root: bool = False
) -> Iterator[tuple[str, os.stat_result]]:
    """Everything but folders that a sandbox would find at `source`."""
    for parent, _, names in folders_beneath(source, is_for_root=is_for_root):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(FileNotFoundError, PermissionError):
                yield path, os.lstat(path)


def worst_case(task: Task) -> dict[str, list[str]]:
    shown = shown_paths(task)
    return {
        "hosts": [ANY_PUBLIC_HOST] * task.policy.open
        + [rule.describe() for rule in task.policy.allow]
        + [mock.describe() for mock in forwards(task)],
        "denied": [rule.describe() for rule in task.policy.deny],
        "writable_paths": [str(each.source) for each in shown if each.access == "writable"],
        "readable_paths": [str(each.source) for each in shown if each.access != "writable"]
        + list(dict.fromkeys(str(path) for _, path, _ in served_files(task))),
    }


def advisories(task: Task) -> list[str]:
    """Risks that the task takes openly. They change no verdict."""
    notes = task.ignored_waivers
    if task.alarms and not any(Severity.HIGH in sink.severities for sink in task.alarms):
        notes.append(
            "The task's sinks take only critical alarms. A refused request reaches only the log, "
            "stderr and the sinks of the caller's alarms.yaml."
        )
    return notes


def blind_spots(task: Task) -> list[str]:
    """What no check of the task covers."""
    gaps = []
    if task.sandbox.services or task.grader:
        gaps.append("The task's own services and grader: their commands were not run.")
    if handlers(task) or forwards(task):
        gaps.append("The mocks' handlers and local servers: fixed replies stood in for them.")
    if task.policy.replay:
        gaps.append("The recording's content: the rules were tried live, as if the task had none.")
    if task.compose:
        gaps.append(
            "The Compose services together: each was probed alone, behind a gateway of its own, "
            "and without its command. The worst case describes the primary service only."
        )
    if task.runs_setup and task.sandbox.borrows_system:
        gaps.append("The python3 that ran the probes: the task's setup could alter it.")
    if task.sandbox.has_image:
        gaps.append("The image's programs: none was run, and the probes ran on tightbox's Python.")
    if shown_paths(task):
        gaps.append(
            "Copies of the grader's files whose code was edited, and what is encrypted or lies in "
            "a large binary file: the search of the agent's files cannot tell them."
        )
    kernel = "runs on gVisor's" if task.sandbox.runtime == GVISOR else "shares the host's"
    return [
        *gaps,
        f"The kernel: the sandbox {kernel}, and no probe tries to exploit it.",
        "The live endpoints: witnesses stood in for them, so nothing is known of what they do.",
        "The sizes of the task's limits and budgets: each kind was tried at a small size.",
        "Side channels such as timing, and secrets that an agent encrypts or splits up.",
    ]
