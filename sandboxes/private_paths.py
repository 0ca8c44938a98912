"""Lists the host's paths that no agent may see, and refuses a task that would show one."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from tightbox.evidence import folders
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.alarms import load_sinks
from tightbox.sandboxes.baseline.host_system import borrowed_folders
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.snapshots import snapshot_folder
from tightbox.sandboxes.storage.place import stages_folder


def own_folders() -> dict[str, Path]:
    """What no sandbox may see, by what it holds."""
    return {
        "tightbox's signing key": folders.key_folder().resolve(),
        "the evidence of trials": folders.state_folder().resolve(),
        "tightbox's cached baselines": folders.cache_folder().resolve(),
        "the snapshots of other trials": snapshot_folder().resolve(),
        "tightbox's settings": Path(os.path.realpath(folders.config_folder())),
        "the files of running trials": stages_folder().resolve(),
    }


def hidden_from_agent(task: Task, evidence: Path | None) -> dict[str, Path]:
    """What this task's agent may not see, by what it holds."""
    hidden = {"this trial's log": evidence.resolve()} if evidence else {}
    if task.grader and task.grader.source:
        hidden["the grader's files"] = task.grader.source
    hidden |= {f"a file of its mocks, {path}": path for path in task.mock_files}
    if task.sandbox.has_image:
        from tightbox.sandboxes.images.registry.logins import login_files

        hidden |= {f"the registry logins in {path}": path.resolve() for path in login_files()}
    return hidden | own_folders() | _alarm_files(task)


def _alarm_files(task: Task) -> dict[str, Path]:
    files, sinks = {}, tuple(sink for sink, _ in task.sinks)
    for sink, path in task.ceiling.sinks if task.ceiling else ():
        if sink.url and sink.kind.has_secret_url:
            files[f"the sinks of the ceiling {path}"] = Path(os.path.realpath(path))
    if own := folders.user_alarms_file():
        # It may be a link to somewhere else, as dotfiles often are.
        files["the user's alarm sinks"] = Path(os.path.realpath(own))
        # If it is broken, no trial that would write to its files can start.
        with suppress(TaskError):
            sinks += load_sinks(own)
    paths = dict.fromkeys(sink.path for sink in sinks if sink.path)
    names = (f"file sink {number}" if len(paths) > 1 else "the file sink" for number in count(1))
    return files | dict(zip(names, paths, strict=False))


def exposures(task: Task, private: dict[str, Path]) -> list[str]:
    """The task's mounts that would show one of these folders."""
    return [
        f"{task.path}:{mount.line}: the mount of {mount.source} would show {what} ({folder})."
        for mount in task.sandbox.mounts
        for what, folder in private.items()
        if _overlap(folder, mount.source)
    ]


def check_privacy(task: Task, evidence: Path) -> None:
    """Raises if a mount, or the borrowed system, would show a private path."""
    hidden = hidden_from_agent(task, evidence)
    if found := exposures(task, hidden):
        raise SandboxError(f"{found[0]} Mount a narrower folder, or keep that one elsewhere.")
    alarm_files, evidence = _alarm_files(task), evidence.resolve()
    for folder in borrowed_folders():
        if evidence.is_relative_to(folder):
            raise SandboxError(f"Every sandbox sees {folder}. Keep the evidence somewhere else.")
        if task.grader and task.grader.source and task.grader.source.is_relative_to(folder):
            raise SandboxError(f"Every sandbox sees {folder}. Keep the grader somewhere else.")
        if any(path.is_relative_to(folder) for path in task.mock_files):
            raise SandboxError(f"Every sandbox sees {folder}. Keep the mocks' files elsewhere.")
        for what, path in alarm_files.items():
            if path.is_relative_to(folder):
                raise SandboxError(f"Every sandbox sees {folder}. Keep {what} ({path}) elsewhere.")


def check_tool_privacy(task: Task, shown: Iterable[Path], evidence: Path | None) -> None:
    for path in shown:
        for what, folder in hidden_from_agent(task, evidence).items():
            if _overlap(folder, path):
                raise SandboxError(
                    f"{task.path}: sandbox.tools needs {path}, which would show {what} "
                    f"({folder}). Keep the two apart."
                )


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)
