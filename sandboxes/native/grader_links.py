"""Sanitises links that would make a grader read its own files as the agent's work.

This runs in the grader's PID 1, once its root is complete, so a link is judged by what the grader
would find. Each is covered with a mount, which leaves the agent's own files as they are.
"""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.overlay import is_out_of_reach, unless_vanished
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system import paths, syscalls
from tightbox.system.layout import GRADER_FOLDER, WORKSPACE
from tightbox.system.paths import enclosing_mount, is_within, link_destination, resolution_steps

TRIAL_FOLDER = "/trial"
REPORT = f"{TRIAL_FOLDER}/cut-links.json"
GRADER_FILES, _OUTSIDE, _UNCHECKED = "grader-files", "outside", "unchecked"

BLANK_FILE = f"{TRIAL_FOLDER}/empty"
_BLANK_LINK, _BLANK_FOLDER = f"{TRIAL_FOLDER}/.link", f"{TRIAL_FOLDER}/.folder"
# What these hold depends on the grader, and on what it has written by then.
_CHANGING = ("/proc", "/dev", "/tmp", "/var/tmp", "/run")
_MAX_LISTED = 50
_MAX_SECONDS = 120


@dataclass(frozen=True)
class GraderSpec(SandboxSpec):
    """The spec of a grader's sandbox."""

    agents_mounts: tuple[str, ...] = ()
    """The targets that the agent could write to."""


class LinkSanitiser:
    def __init__(self, spec: GraderSpec, baseline: int) -> None:
        """`baseline` is the workspace as the task gave it."""
        self._mounts = {bind.target for bind in spec.binds}
        self._folders = ({WORKSPACE} - self._mounts).union(spec.agents_mounts)
        self._home = spec.identity.home
        self._baseline = baseline

    def check_way_to(self, target: str) -> None:
        """A mount that followed one out could land on the grader's files or programs."""
        *way, end = resolution_steps(target)
        if (link := next(filter(self._is_agents_link, way), None)) and not is_within(
            end, *self._folders
        ):
            raise SandboxError(f"the agent left a link at {link}, on the way to a mount")

    def sanitise(self) -> None:
        """Cover each harmful link, and list them in `REPORT`."""
        found = {path: reason for folder in self._folders for path, reason in self._find(folder)}
        worst_first = sorted(found, key=lambda path: (found[path] != GRADER_FILES, path))
        listed = [
            {"path": path, "destination": link_destination(path), "reason": found[path]}
            for path in worst_first[:_MAX_LISTED]
        ]
        with open(REPORT, "xb") as file:
            file.write(json.dumps({"count": len(found), "links": listed}).encode())
        if found:
            os.mkdir(_BLANK_FOLDER)
            os.close(os.open(BLANK_FILE, os.O_CREAT | os.O_EXCL, 0o444))
            os.symlink(BLANK_FILE, _BLANK_LINK)
        for path in found:
            self._cover(path)

    def _cover(self, path: str) -> None:
        # With its own kind: a folder's listing still calls it a link, and programs trust that.
        blank = _BLANK_LINK if os.path.islink(path) else _BLANK_FOLDER
        tree = syscalls.open_tree(blank, follow=False)
        syscalls.mount_setattr(tree, blank, syscalls.MOUNT_ATTR_RDONLY)
        syscalls.move_mount(tree, path, follow=False)
        os.close(tree)

    def _given_destination(self, path: str) -> str | None:
        return paths.link_destination_in(self._baseline, path.removeprefix(WORKSPACE))

    def _find(self, top: str) -> Iterator[tuple[str, str]]:
        deadline = time.monotonic() + _MAX_SECONDS
        waiting = [top] if os.path.isdir(top) else []
        while waiting:
            folder = waiting.pop()
            if is_out_of_reach(folder) or not os.access(
                folder, os.R_OK | os.X_OK, effective_ids=True
            ):
                yield folder, _UNCHECKED
                continue
            with unless_vanished(), os.scandir(folder) as entries:
                for entry in entries:
                    if time.monotonic() > deadline:
                        raise SandboxError(f"checking the links in {top} took too long")
                    if entry.is_dir(follow_symlinks=False):
                        waiting += [] if entry.path in self._mounts else [entry.path]
                    elif entry.is_symlink() and (reason := self._reason_to_cover(entry.path)):
                        yield entry.path, reason

    def _reason_to_cover(self, link: str) -> str | None:
        if not self._is_agents_link(link):
            return None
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
        holder = enclosing_mount(path, (WORKSPACE, *self._mounts))
        if holder not in self._folders or not (destination := link_destination(path)):
            return False
        given = holder == WORKSPACE and self._given_destination(path)
        return destination != given
