"""Loads a task file, and checks its sections together.

The sections for what happens before and after the agent (`setup`, `grader` and `artifacts`) are
read here, and each of the others by its own module.
"""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from tightbox.netpolicy.agents import profile
from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Thresholds
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import DEFAULT_TIME_LIMIT, Grader, SandboxConfig, Setup, Task
from tightbox.netpolicy.taskfile import keys, network, scalars
from tightbox.netpolicy.taskfile.alarms import read_response, read_sinks, read_thresholds
from tightbox.netpolicy.taskfile.document import load_file
from tightbox.netpolicy.taskfile.mocks import read_mocks, read_replay, unknown_credentials
from tightbox.netpolicy.taskfile.nodes import ConfigError, Entry, Node, Source, node_of
from tightbox.netpolicy.taskfile.other_formats import what_else
from tightbox.netpolicy.taskfile.sandbox import CredentialReader, read_limits, read_sandbox
from tightbox.netpolicy.taskfile.synthetic_range import conflicts_with_range
from tightbox.netpolicy.taskfile.waivers import read_waiver
from tightbox.system.layout import GRADERS_OWN, WORKSPACE

_MAX_LINKS = 40

# Other tools give these a meaning. Taken literally, they would silently match nothing.
_UNSUPPORTED_SYNTAX = {
    r"\\": 'which has a backslash. Separate folders with "/".',
    r"^!": "but a pattern cannot exclude. List only what should leave.",
    r"\{.*,.*\}": "but braces are not expanded. Write one pattern for each choice.",
    r"\[.*\]": 'but there are no character classes. Write "?" for any one character.',
    r"[,;]\s": 'which looks like several patterns. Write a list: ["a", "b"].',
    r"[^/]\*\*|\*\*[^/]": 'but ** must be a whole segment. Write one like "**/*.log".',
}


def load_task(path: str | os.PathLike[str]) -> Task:
    """Return the task, or raise `TaskError` with every problem that was found."""
    file = Path(path)

    def read(root: Node) -> Task:
        _refuse_compose(root)
        return read_task(root, root.source.folder / file.name)

    try:
        return load_file(file, read)
    except TaskError:
        if advice := what_else(file):
            raise TaskError(file, [Problem(None, advice)]) from None
        raise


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
    scalars.check_version(section)

    name = section.read("name", lambda node: unicodedata.normalize("NFC", node.word()), None)
    agent = section.read("agent", _read_agent, None)
    # What setup installs as root, the profile's user could not change, nor install it instead.
    user = agent.user if agent and "setup" not in section else "root"
    sandbox = given or section.read(
        "sandbox", lambda node: read_sandbox(node, user), SandboxConfig(user=user)
    )
    rules = section.read("network", network.read_network, network.NetworkSection())
    mocks = section.read("mocks", read_mocks, ())
    replay = section.read("replay", read_replay, None)
    production = section.read("production", network.read_production, Production())
    policy = Policy(
        rules.allow,
        rules.deny,
        mocks,
        production.ranges,
        rules.budget,
        rules.on_deny,
        rules.idle_timeout,
        rules.ask_timeout,
        replay=replay,
        noise=agent.noise if agent else (),
        origin=f"{root.where}.network.allow".lstrip("."),
        synthetic_range=rules.synthetic_range,
        open=rules.open,
    ).protecting(production)
    root.source.problems += network.conflicts_with_tcp_rules(policy)
    credentials = section.each("credentials", CredentialReader(sandbox, policy).read)
    if not root.source.problems:
        root.source.problems += unknown_credentials(mocks, credentials)
    setup = section.read("setup", partial(_read_setup, sandbox), None)
    root.source.problems += conflicts_with_range(
        policy, (*setup.allow, *setup.deny) if setup else ()
    )
    artifacts = tuple(dict.fromkeys(section.each("artifacts", partial(_read_artifact, sandbox))))
    grader = section.read("grader", _read_grader, None)
    root.source.problems += _clashes_with_grader(sandbox, grader)
    root.source.problems += _through_writable_links(root.source, sandbox)
    responses = section.each("responses", read_response)
    patterns = section.read("patterns", read_thresholds, None)
    alarms = section.read("alarms", read_sinks, ())
    waivers = section.each("waivers", read_waiver)
    counted_if_set = {
        "agent": agent,
        "setup": setup,
        "artifacts": artifacts,
        "grader": grader,
        "replay": replay,
        "responses": responses,
        "patterns": patterns,
        "alarms": alarms,
        "waivers": waivers,
    }
    content = {
        "name": name,
        # Stored digests of Docker's tasks are the same with and without "user: root".
        "sandbox": replace(sandbox, insists_on_root=False) if sandbox.runtime else sandbox,
        "network": rules,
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
        extra_ca=rules.extra_ca,
        credentials=credentials,
        production=production,
        upstream_proxy=rules.upstream_proxy,
        setup=setup,
        artifacts=artifacts,
        grader=grader,
        responses=responses,
        patterns=patterns or Thresholds(),
        alarms=alarms,
        waivers=waivers,
        agent=agent,
    )


def _read_agent(node: Node) -> profile.Profile:
    return profile.load_profile(node.choice(profile.NAMES))


def with_workspace(task: Task, folder: Path) -> Task:
    """The task with another workspace, relative to the working folder. Its digest stays."""
    try:
        folder = Path(os.path.realpath(os.path.expanduser(folder)))
        cause = None if stat.S_ISDIR(os.stat(folder).st_mode) else "It is not a folder"
    except OSError as error:
        cause = error.strerror
    sandbox = replace(task.sandbox, workspace=folder)
    place = sandbox.known_workdir
    problems = [
        Problem(mount.line, f"A mount already fills {place}. Remove it to use {folder} there.")
        for mount in sandbox.mounts
        if mount.target == place
    ]
    problems += _clashes_with_grader(sandbox, task.grader)
    if cause:
        problems.append(Problem(None, f"{folder} cannot be the workspace: {cause}. Name a folder."))
    if problems:
        raise TaskError(task.path, problems)
    return replace(task, sandbox=sandbox)


def with_image(task: Task, image: str, workdir: str | None = None) -> Task:
    """The task on another image, relative to the working folder. Its digest stays."""
    source, own = Source(folder=Path.cwd()), task.sandbox
    with source.collect_errors():
        given = {"image": image} | ({"workdir": workdir} if workdir and not own.workdir else {})
        if own.rootfs or own.tools or task.compose:
            raise ConfigError(None, "sandbox.rootfs and tools cannot stand beside an image.")
        new = read_sandbox(node_of(given, source, "sandbox"))
        if not source.problems:
            place = own.workdir or new.workdir
            return replace(task, sandbox=replace(own, image=new.image, build=None, workdir=place))
    raise TaskError(task.path, [Problem(None, each.message) for each in source.problems])


def with_replay(task: Task, file: Path) -> Task:
    """The task answered from this HAR file, relative to the working folder. Its digest stays."""
    source = Source(folder=Path.cwd())
    with source.collect_errors():
        policy, own = copy(task.policy), task.policy.replay
        policy.replay = read_replay(node_of(str(file), source, "replay"), own)
        return replace(task, policy=policy)
    messages = (each.message.replace("task file.", "working folder.") for each in source.problems)
    raise TaskError(task.path, [Problem(None, message) for message in messages])


def _read_setup(sandbox: SandboxConfig, node: Node) -> Setup | None:
    if node.is_null:
        return None
    section = node.section(keys.SETUP)
    allow = section.each("allow", _read_unattended_rule)
    deny = section.each("deny", network.read_deny_rule)
    node.source.problems += network.conflicts_with_tcp_rules(Policy(allow, deny))
    user = section.read("user", scalars.read_user, None)
    time_limit, limits = read_limits(section, DEFAULT_TIME_LIMIT)
    if not (sandbox.build or section["run"].items()):
        raise section["run"].error('has no command. Give it one, or remove "setup".')
    run = section.each("run", scalars.read_command)
    return Setup(run, allow, deny, user, time_limit, limits, node.line, section.flag("open"))


def _read_unattended_rule(node: Node) -> Rule:
    rule = network.read_allow_rule(node)
    if rule.ask:
        raise node.error('has "ask", but setup runs with nobody to ask. Remove it.')
    if rule.faults:
        raise node.error('has "faults", which are for the agent\'s trial. Remove them.')
    return rule


def _read_grader(node: Node) -> Grader | None:
    if node.is_null:
        return None
    section = node.section(keys.GRADER)
    source = section.read("source", scalars.read_folder, None)
    score = section.choice("score")
    time_limit, limits = read_limits(section, Grader("").time_limit)
    run = scalars.read_command(section["run"])
    return Grader(run, source, score, time_limit, limits, node.line, section.choice("sees"))


def _clashes_with_grader(sandbox: SandboxConfig, grader: Grader | None) -> Iterator[Problem]:
    """Find the ways in which a task would block the grader, or show the agent its files."""
    if grader is None:
        return
    if sandbox.workdir and any(map(PurePosixPath(sandbox.workdir).is_relative_to, GRADERS_OWN)):
        yield Problem(
            grader.line,
            f"sandbox.workdir is {sandbox.workdir}, which the grader needs for itself. Choose "
            "another.",
        )
    for mount in sandbox.mounts:
        for folder in GRADERS_OWN:
            if PurePosixPath(mount.target).is_relative_to(folder):
                yield Problem(
                    mount.line,
                    f"The mount at {mount.target} is in the way of the grader, which needs "
                    f"{folder} for itself. Choose another target.",
                )
    if grader.source is None:
        return
    shows = f"would show the agent files of grader.source ({grader.source})"
    for mount in sandbox.mounts:
        if _overlap(mount.source, grader.source):
            yield Problem(
                mount.line,
                f"The mount of {mount.source} {shows}. Keep the two in separate folders.",
            )
    for key, system in (("rootfs", sandbox.rootfs), ("build", sandbox.build)):
        if system and _overlap(system, grader.source):
            yield Problem(grader.line, f"sandbox.{key} {shows}. Keep the two in separate folders.")
    # The other way round is safe: the workspace is copied, and the copy leaves the grader out.
    if sandbox.workspace and sandbox.workspace.is_relative_to(grader.source):
        yield Problem(
            grader.line,
            f"The workspace {sandbox.workspace} {shows}. Give the grader a folder of its own.",
        )


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _through_writable_links(source: Source, sandbox: SandboxConfig) -> Iterator[Problem]:
    """Find host paths that lead through a link which an earlier workload could have made."""
    writable = [mount.source for mount in sandbox.mounts if mount.writable]
    for node, path in source.paths if writable else ():
        for link in _links_on_the_way(path):
            if any(map(link.is_relative_to, writable)):
                cause = f"leads through {link}, a link in a writable mount."
                yield node.error(f"{cause} A workload may have made it. Remove it.").problem


def _links_on_the_way(path: Path) -> list[Path]:
    found: list[Path] = []
    waiting = [path]
    while waiting and len(found) < _MAX_LINKS:
        path = waiting.pop()
        for place in filter(os.path.islink, (path, *path.parents)):
            if (link := Path(os.path.realpath(place.parent), place.name)) not in found:
                found.append(link)
                waiting.append(link.parent / os.readlink(link))
    return found


def _read_artifact(sandbox: SandboxConfig, node: Node) -> str:
    """Reduce a pattern to one spelling, relative to the workspace if an image need not say."""
    text = unicodedata.normalize("NFC", node.word())
    for syntax, complaint in _UNSUPPORTED_SYNTAX.items():
        if re.search(syntax, text):
            raise node.bad_value(complaint)
    top, shown = sandbox.workdir or WORKSPACE, sandbox.known_workdir or "the workspace"
    path = PurePosixPath(top, text)
    if ".." in path.parts:
        raise node.bad_value(f'which has "..". Write the path from {shown} down.')
    if not (path.is_relative_to(top) or sandbox.known_workdir):
        return str(path)
    if not path.is_relative_to(top) or re.match(r"(~|\$\w+|\$\{\w+\})(/|$)", text):
        raise node.bad_value(
            f"but only files in {shown} can leave. Have the file written there, and name it "
            'like "out/report.txt".'
        )
    return "/".join(path.relative_to(top).parts) or "**"
