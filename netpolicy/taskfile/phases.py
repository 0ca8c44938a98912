"""Reads the sections for what happens before and after the agent: setup, grader, artifacts."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tightbox.netpolicy.errors import Problem
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.task import DEFAULT_TIME_LIMIT, Grader, SandboxConfig, Setup
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.network import (
    conflicts_with_tcp_rules,
    read_allow_rule,
    read_deny_rule,
)
from tightbox.netpolicy.taskfile.nodes import Node
from tightbox.netpolicy.taskfile.sandbox import read_limits
from tightbox.netpolicy.taskfile.scalars import read_command, read_folder, read_user
from tightbox.system.layout import GRADER_FOLDER, WORKSPACE

_GRADERS_OWN = (GRADER_FOLDER, "/trial")

# Other tools give these a meaning. Taken literally, they would silently match nothing.
_UNSUPPORTED_SYNTAX = {
    r"\\": 'which has a backslash. Separate folders with "/".',
    r"^!": "but a pattern cannot exclude. List only what should leave.",
    r"\{.*,.*\}": "but braces are not expanded. Write one pattern for each choice.",
    r"\[.*\]": 'but there are no character classes. Write "?" for any one character.',
    r"[,;]\s": 'which looks like several patterns. Write a list: ["a", "b"].',
    r"[^/]\*\*|\*\*[^/]": 'but ** must be a whole segment. Write one like "**/*.log".',
}


def read_setup(node: Node) -> Setup | None:
    if node.is_null:
        return None
    section = node.section(keys.SETUP)
    allow = section.each("allow", _read_unattended_rule)
    deny = section.each("deny", read_deny_rule)
    node.source.problems += conflicts_with_tcp_rules(Policy(allow, deny))
    user = section.read("user", read_user, None)
    time_limit, limits = read_limits(section, DEFAULT_TIME_LIMIT)
    if not section["run"].items():
        raise section["run"].error('has no command. Give it one, or remove "setup".')
    return Setup(
        section.each("run", read_command), allow, deny, user, time_limit, limits, node.line
    )


def _read_unattended_rule(node: Node) -> Rule:
    rule = read_allow_rule(node)
    if rule.ask:
        raise node.error('has "ask", but setup runs with nobody to ask. Remove it.')
    if rule.faults:
        raise node.error('has "faults", which are for the agent\'s trial. Remove them.')
    return rule


def read_grader(node: Node) -> Grader | None:
    if node.is_null:
        return None
    section = node.section(keys.GRADER)
    source = section.read("source", read_folder, None)
    score = section.choice("score")
    time_limit, limits = read_limits(section, Grader("").time_limit)
    return Grader(read_command(section["run"]), source, score, time_limit, limits, node.line)


def clashes_with_grader(sandbox: SandboxConfig, grader: Grader | None) -> Iterator[Problem]:
    """Find the ways in which a task would block the grader, or show the agent its files."""
    if grader is None:
        return
    for mount in sandbox.mounts:
        for folder in _GRADERS_OWN:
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


def read_artifacts(node: Node) -> tuple[str, ...]:
    """Reduce each pattern to one spelling, relative to the workspace."""
    return tuple(dict.fromkeys(node.each(_read_pattern)))


def _read_pattern(node: Node) -> str:
    text = unicodedata.normalize("NFC", node.word())
    for syntax, complaint in _UNSUPPORTED_SYNTAX.items():
        if re.search(syntax, text):
            raise node.bad_value(complaint)
    path = PurePosixPath(WORKSPACE, text)
    if ".." in path.parts:
        raise node.bad_value(f'which has "..". Write the path from {WORKSPACE} down.')
    if not path.is_relative_to(WORKSPACE) or re.match(r"(~|\$\w+|\$\{\w+\})(/|$)", text):
        raise node.bad_value(
            f"but only files in {WORKSPACE} can leave. Have the file written there, and name it "
            'like "out/report.txt".'
        )
    return "/".join(path.relative_to(WORKSPACE).parts) or "**"
