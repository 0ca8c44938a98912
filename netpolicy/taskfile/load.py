"""Loads a task file, by calling the reader of each section and checking them together."""

import os
import stat
import unicodedata
from copy import copy
from dataclasses import replace
from pathlib import Path

from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Thresholds
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import SandboxConfig, Task
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.alarms import read_response, read_sinks, read_thresholds
from tightbox.netpolicy.taskfile.credentials import CredentialReader
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.mocks import read_mocks, read_replay, unknown_credentials
from tightbox.netpolicy.taskfile.network import (
    NetworkSection,
    conflicts_with_tcp_rules,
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


def read_task(root: Node, path: Path, given: SandboxConfig | None = None) -> Task:
    """`given` stands in for the `sandbox` section."""
    section = root.section(keys.TASK)
    check_version(section)

    name = section.read("name", lambda node: unicodedata.normalize("NFC", node.word()), None)
    sandbox = given or section.read("sandbox", read_sandbox, SandboxConfig())
    network = section.read("network", read_network, NetworkSection())
    mocks = section.read("mocks", read_mocks, ())
    replay = section.read("replay", read_replay, None)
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
    root.source.problems += conflicts_with_tcp_rules(policy)
    credentials = section.each("credentials", CredentialReader(sandbox, policy).read)
    if not root.source.problems:
        root.source.problems += unknown_credentials(mocks, credentials)
    setup = section.read("setup", read_setup, None)
    artifacts = section.read("artifacts", read_artifacts, ())
    grader = section.read("grader", read_grader, None)
    root.source.problems += clashes_with_grader(sandbox, grader)
    root.source.problems += through_writable_links(root.source, sandbox)
    responses = section.each("responses", read_response)
    patterns = section.read("patterns", read_thresholds, None)
    alarms = section.read("alarms", read_sinks, ())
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
    with source.collect_errors():
        policy, own = copy(task.policy), task.policy.replay
        policy.replay = read_replay(node_of(str(file), source, "replay"), own)
        return replace(task, policy=policy)
    messages = (each.message.replace("task file.", "working folder.") for each in source.problems)
    raise TaskError(task.path, [Problem(None, message) for message in messages])
