"""Sanitises links that would make a grader read its own files as the agent's work.

This runs in the grader's PID 1, once its root is complete, so a link is judged by what the grader
would find. Each is replaced in the grader's throw-away view, which leaves the agent's own files as
they are.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.overlay import (
    Area,
    copy_attributes,
    is_out_of_reach,
    unless_vanished,
)
from tightbox.sandboxes.native.grader_landings import Landings
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system import paths, syscalls
from tightbox.system.layout import GRADER_FOLDER, GRADERS_OWN, TRIAL_FOLDER
from tightbox.system.paths import enclosing_mount, is_within, link_destination, resolution_steps

AGENTS_STAGE = "agent"
"""Its handle, and its place on the stage of a grader that sees the machine."""
AGENTS_ROOT = "agents-root"
"""The same for the agent's root, which any other grader gets if the workspace is no mount."""
REPORT = f"{TRIAL_FOLDER}/cut-links.json"
GRADER_FILES, _OUTSIDE, _UNCHECKED = "grader-files", "outside", "unchecked"

BLANK_FILE = f"{TRIAL_FOLDER}/empty"
_BLANK_LINK, _BLANK_FOLDER = f"{TRIAL_FOLDER}/.link", f"{TRIAL_FOLDER}/.folder"
# What these hold depends on the grader, and on what it has written by then.
_CHANGING = ("/proc", "/dev", "/tmp", "/var/tmp", "/run")
# Where packages and services point their logs, and /etc/mtab.
_STREAMS, _MOUNT_TABLE = ("/dev/stdout", "/dev/stderr"), re.compile(r"/proc/\d+/mounts")
_MAX_LISTED = 50
_MAX_SECONDS = 120


@dataclass(frozen=True)
class GraderSpec(SandboxSpec):
    """The spec of a grader's sandbox."""

    agents_mounts: tuple[str, ...] = ()
    """The targets that the agent could write to."""
    agents_links: tuple[str, ...] | None = None
    """The links among the agent's changes, if all are known. The fixture then need not be read."""
    agents_paths: tuple[str, ...] = ()
    """With `agents_links`, all that it changed in the workspace, and the folders on the way."""
    sees_machine: bool = False
    """If so, it has all the agent's files, and `agents_links` has the links among them all."""
    agents_areas: tuple[Area, ...] = ()
    """Where those files are on the agent's stage, in a native sandbox."""
    unlisted: tuple[str, ...] = ()
    """Folders among those files in which a link could be too deep to be known."""


class LinkSanitiser:
    def __init__(self, spec: GraderSpec, baseline: int) -> None:
        """`baseline` is the workspace as the task gave it."""
        self._mounts = {bind.target for bind in spec.binds}
        self._own = () if is_within(spec.workspace, *self._mounts) else (spec.workspace,)
        self._folders = {*self._own, *spec.agents_mounts}
        self._home = spec.identity.home
        self._baseline = baseline
        self._spec = spec
        self._known = frozenset(spec.agents_links or ())

    def check_way_to(self, target: str) -> None:
        """A mount that followed one out could land on the grader's files or programs."""
        *way, end = resolution_steps(target)
        if (link := next(filter(self._is_agents_link, way), None)) and not is_within(
            end, *self._folders
        ):
            raise SandboxError(f"the agent left a link at {link}, on the way to a mount")

    def sanitise(self) -> None:
        """Cut each harmful link, and list them in `REPORT`."""
        found = {path: reason for folder in self._folders for path, reason in self._find(folder)}
        if self._spec.sees_machine:
            found |= self._find_elsewhere()
        read_only = [top for top in self._folders if os.statvfs(top).f_flag & os.ST_RDONLY]
        worst_first = sorted(found, key=lambda path: (found[path] != GRADER_FILES, path))
        listed = [
            {"path": path, "destination": link_destination(path), "reason": found[path]}
            for path in worst_first[:_MAX_LISTED]
        ]
        if found:
            self._make_blanks()
        for path in found:
            if not (os.path.islink(path) and _redirect(path)):
                self._cover(path)
        cleared = self._clear_landings(set(filter(os.path.isdir, self._folders)) - {*read_only})
        report = {"count": len(found), "links": listed, "read_only": sorted(read_only)}
        with open(REPORT, "xb") as file:
            file.write(json.dumps(report | {"cleared": cleared[:_MAX_LISTED]}).encode())

    def _clear_landings(self, tops: set[str]) -> list[str]:
        if not (landings := Landings(tops, self._spec.identity)):
            return []
        found: dict[str, str | None] = {}
        for top in tops:
            paths = _in_time(self._agents_paths(top), top)
            links = {
                path for path in _in_time(self._candidates(top), top) if self._is_agents_link(path)
            }
            found |= landings.obstacles(paths, links)
        for path in _in_time(sorted(found), "the grader's way"):
            landings.clear(path, found[path])
        return sorted(found)

    def _agents_paths(self, top: str) -> Iterator[str]:
        if top not in self._mounts and self._spec.agents_links is not None:
            paths = self._spec.agents_paths
            yield from (each for each in paths if not is_within(each, *self._mounts))
            return
        yield top
        for parent, folders, files in os.walk(top):
            names = {name for name in (*folders, *files) if f"{parent}/{name}" not in self._mounts}
            folders[:] = names.intersection(folders)
            yield from (f"{parent}/{name}" for name in names)

    def _make_blanks(self) -> None:
        os.mkdir(_BLANK_FOLDER)
        os.close(os.open(BLANK_FILE, os.O_CREAT | os.O_EXCL, 0o444))
        os.symlink(BLANK_FILE, _BLANK_LINK)
        # Otherwise what the grader wrote through one cut link could be read through another.
        _mount_read_only(BLANK_FILE, BLANK_FILE)

    def _cover(self, path: str) -> None:
        # With its own kind: a folder's listing still calls it a link, and programs trust that.
        _mount_read_only(_BLANK_LINK if os.path.islink(path) else _BLANK_FOLDER, path)

    def _given_destination(self, path: str) -> str | None:
        return paths.link_destination_in(self._baseline, path.removeprefix(self._spec.workspace))

    def _find(self, top: str) -> Iterator[tuple[str, str]]:
        for path in _in_time(self._candidates(top), top):
            if _is_closed(path):
                yield path, _UNCHECKED
            elif reason := self._reason_to_cover(path):
                yield path, reason

    def _find_elsewhere(self) -> Iterator[tuple[str, str]]:
        for path in self._spec.unlisted:
            if os.path.isdir(path) and not os.path.islink(path):
                yield path, _UNCHECKED
        for link in _in_time(self._known, "the agent's files"):
            if not is_within(link, *self._folders) and (reason := self._reason_to_cover(link)):
                yield link, reason

    def _candidates(self, top: str) -> Iterator[str]:
        """Links, and folders that cannot be searched for them."""
        if top not in self._mounts and self._spec.agents_links is not None:
            yield from (link for link in self._spec.agents_links if is_within(link, top))
            return
        waiting = [top] if os.path.isdir(top) else []
        while waiting:
            folder = waiting.pop()
            if _is_closed(folder):
                yield folder
                continue
            with unless_vanished(), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        waiting += [] if entry.path in self._mounts else [entry.path]
                    elif entry.is_symlink():
                        yield entry.path

    def _reason_to_cover(self, link: str) -> str | None:
        if not self._is_agents_link(link):
            return None
        if self._spec.sees_machine:
            return _reason_on_machine(link)
        reason, end = None, link
        try:
            for end in resolution_steps(link):
                if is_within(end, GRADER_FOLDER, TRIAL_FOLDER):
                    return GRADER_FILES
                if is_within(end, "/proc"):
                    reason = _OUTSIDE
        except OSError:
            return reason or _UNCHECKED
        return reason or (None if self._is_harmless(end) else _OUTSIDE)

    def _is_harmless(self, place: str) -> bool:
        """Whether it holds only what the agent could see too."""
        if place == "/dev/null" or is_within(place, *self._folders, *self._mounts):
            return True
        if not os.path.isdir(place):
            return os.path.isfile(place)
        leads_on = any(is_within(each, place.rstrip("/")) for each in (*_CHANGING, self._home))
        return not (leads_on or is_within(place, *_CHANGING))

    def _is_agents_link(self, path: str) -> bool:
        holder = enclosing_mount(path, (*self._own, *self._mounts))
        if self._spec.sees_machine and holder not in self._mounts:
            return path in self._known and os.path.islink(path)
        if holder not in self._folders or not (destination := link_destination(path)):
            return False
        given = holder not in self._mounts and self._given_destination(path)
        return destination != given


def _reason_on_machine(link: str) -> str | None:
    """Links to nothing and to any folder are what packages install, and what tasks ask for."""
    try:
        steps = list(resolution_steps(link))
    except OSError:
        return _UNCHECKED
    if any(is_within(each, *GRADERS_OWN) for each in steps):
        return GRADER_FILES
    return _OUTSIDE if steps[-1] == "/" or _reaches_a_process(steps) else None


def _reaches_a_process(steps: list[str]) -> bool:
    """Whose root, working folder and open files may be the grader's own."""
    way = takewhile(lambda each: each not in _STREAMS, steps)
    return any(is_within(each, "/proc") for each in way) and not _MOUNT_TABLE.fullmatch(steps[-1])


def _in_time(paths: Iterable[str], place: str) -> Iterator[str]:
    deadline = time.monotonic() + _MAX_SECONDS
    for path in paths:
        if time.monotonic() > deadline:
            raise SandboxError(f"checking the links in {place} took too long")
        yield path


def _is_closed(path: str) -> bool:
    if os.path.islink(path) or not os.path.isdir(path):
        return False
    return is_out_of_reach(path) or not os.access(path, os.R_OK | os.X_OK, effective_ids=True)


def _redirect(link: str) -> bool:
    """Unlike a link under a mount, the new one can be removed, as by a build that cleans up."""
    folder = os.path.dirname(link)
    with suppress(OSError):
        before = {link: os.lstat(link), folder: os.lstat(folder)}
        os.unlink(link)
        os.symlink(BLANK_FILE, link)
        for path, status in before.items():
            copy_attributes(path, status)
        return True
    return not os.path.lexists(link)


def _mount_read_only(source: str, target: str) -> None:
    tree = syscalls.open_tree(source, follow=False)
    syscalls.mount_setattr(tree, source, syscalls.MOUNT_ATTR_RDONLY)
    syscalls.move_mount(tree, target, follow=False)
    os.close(tree)
