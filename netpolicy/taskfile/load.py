"""Load a task file. To add a key, list it in its section's reader."""

from __future__ import annotations

import os
import stat
import unicodedata
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Thresholds
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import SandboxConfig, Task
from tightbox.netpolicy.taskfile.alarms import read_response, read_thresholds
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.network import (
    NetworkSection,
    blinded_by_tcp_rules,
    read_network,
    read_production,
)
from tightbox.netpolicy.taskfile.nodes import ConfigError, Entry, Node, Source, node_of
from tightbox.netpolicy.taskfile.phases import (
    clashes_with_grader,
    read_artifacts,
    read_grader,
    read_setup,
)
from tightbox.netpolicy.taskfile.sandbox import read_sandbox, through_writable_links
from tightbox.netpolicy.taskfile.scalars import check_version
from tightbox.system.layout import WORKSPACE

if TYPE_CHECKING:
    from tightbox.netpolicy.credentials import CredentialSpec
    from tightbox.netpolicy.mocks.replay import Recording
    from tightbox.netpolicy.rules import Mock
    from tightbox.netpolicy.sinks import Sink

_KEYS = (
    "version",
    "name",
    "sandbox",
    "network",
    "credentials",
    "mocks",
    "replay",
    "production",
    "setup",
    "artifacts",
    "grader",
    "responses",
    "patterns",
    "alarms",
)


def load_task(path: str | os.PathLike[str]) -> Task:
    """Return the task, or raise `TaskError` with every problem that was found."""
    file = Path(path)

    def read(root: Node) -> Task:
        _refuse_compose(root)
        return read_task(root, root.source.folder / file.name)

    return load_file(file, read)


def _refuse_compose(root: Node) -> None:
    entries = {each.key: each.node for each in root.value if isinstance(each, Entry)}
    services, version = entries.get("services"), entries.get("version")
    if services and services.is_mapping and not (version and version.value == "1"):
        raise ConfigError(
            services.line,
            "This is a Compose file, not a task. Run it through Inspect or load_compose, or audit "
            "it with --compose.",
        )


def with_workspace(task: Task, folder: Path) -> Task:
    """The task with another workspace, relative to the working folder. Its digest stays."""
    try:
        folder = Path(os.path.realpath(os.path.expanduser(folder)))
        cause = None if stat.S_ISDIR(os.stat(folder).st_mode) else "It is not a folder"
    except OSError as error:
        cause = error.strerror
    sandbox = replace(task.sandbox, workspace=folder)
    problems = [
        Problem(mount.line, f"A mount already fills {WORKSPACE}. Remove it to use {folder} there.")
        for mount in sandbox.mounts
        if mount.target == WORKSPACE
    ]
    problems += clashes_with_grader(sandbox, task.grader)
    if cause:
        problems.append(Problem(None, f"{folder} cannot be the workspace: {cause}. Name a folder."))
    if problems:
        raise TaskError(task.path, problems)
    return replace(task, sandbox=sandbox)


def with_replay(task: Task, file: Path) -> Task:
    """The task answered from this HAR file, relative to the working folder. Its digest stays."""
    source = Source(folder=Path.cwd())
    with source.noting_mistakes():
        policy, own = copy(task.policy), task.policy.replay
        policy.replay = _read_replay(node_of(str(file), source, "replay"), own)
        return replace(task, policy=policy)
    messages = (each.message.replace("task file.", "working folder.") for each in source.problems)
    raise TaskError(task.path, [Problem(None, message) for message in messages])


# The readers of these keys are imported only for a task that has them.


def _read_mocks(node: Node) -> tuple[Mock, ...]:
    from tightbox.netpolicy.taskfile.mocks import read_mocks

    return read_mocks(node)


def _read_replay(node: Node, like: Recording | None = None) -> Recording:
    from tightbox.netpolicy.taskfile.mocks import read_replay

    return read_replay(node, like)


def _read_credentials(
    node: Node, sandbox: SandboxConfig, policy: Policy
) -> tuple[CredentialSpec, ...]:
    from tightbox.netpolicy.taskfile.credentials import CredentialReader

    return node.each(CredentialReader(sandbox, policy).read)


def _read_sinks(node: Node) -> tuple[Sink, ...]:
    from tightbox.netpolicy.taskfile.alarms import read_sinks

    return read_sinks(node)


def read_task(root: Node, path: Path, given: SandboxConfig | None = None) -> Task:
    """`given` stands in for the `sandbox` section."""
    section = root.section(_KEYS)
    check_version(section)

    name = section.read("name", lambda node: unicodedata.normalize("NFC", node.word()), None)
    sandbox = given or section.read("sandbox", read_sandbox, SandboxConfig())
    network = section.read("network", read_network, NetworkSection())
    mocks = section.read("mocks", _read_mocks, ())
    replay = section.read("replay", _read_replay, None)
    production = section.read("production", read_production, Production())
    policy = Policy(
        network.allow,
        network.deny,
        mocks,
        production.ranges,
        network.budget,
        network.on_deny,
        network.idle_timeout,
        network.ask_timeout,
        replay=replay,
    )
    root.source.problems += blinded_by_tcp_rules(policy)
    credentials = section.read("credentials", lambda n: _read_credentials(n, sandbox, policy), ())
    if any(mock.require_credential for mock in mocks) and not root.source.problems:
        from tightbox.netpolicy.taskfile.mocks import unknown_credentials

        root.source.problems += unknown_credentials(mocks, credentials)
    setup = section.read("setup", read_setup, None)
    artifacts = section.read("artifacts", read_artifacts, ())
    grader = section.read("grader", read_grader, None)
    root.source.problems += clashes_with_grader(sandbox, grader)
    root.source.problems += through_writable_links(root.source, sandbox)
    responses = section.each("responses", read_response)
    patterns = section.read("patterns", read_thresholds, None)
    alarms = section.read("alarms", _read_sinks, ())
    counted_if_set = {
        "setup": setup,
        "artifacts": artifacts,
        "grader": grader,
        "replay": replay,
        "responses": responses,
        "patterns": patterns,
        "alarms": alarms,
    }
    content = {
        "name": name,
        "sandbox": sandbox,
        "network": network,
        "mocks": mocks,
        "credentials": credentials,
        "production": production,
        **{key: value for key, value in counted_if_set.items() if value},
    }
    return Task(
        path=path,
        name=name or path.stem,
        digest=digest_of(content, root.source.folder),
        sandbox=sandbox,
        policy=policy,
        extra_ca=network.extra_ca,
        credentials=credentials,
        production=production,
        upstream_proxy=network.upstream_proxy,
        setup=setup,
        artifacts=artifacts,
        grader=grader,
        responses=responses,
        patterns=patterns or Thresholds(),
        alarms=alarms,
    )
