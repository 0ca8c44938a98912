"""Clears the places where a grader may copy its own files, in its throw-away view.

A *landing* is a path in the agent's work that is named like one of the grader's files or folders.
A link there would send a hidden test astray, a link to there would show the expected output as the
agent's, and a read-only file would keep the agent's version. Each becomes a plain, writable copy of
what the agent left, so that an honest project reads what it read before.

This runs in the grader's PID 1, after the links that lead to the grader's files have been cut.
"""

import filecmp
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

from tightbox.sandboxes.init.files import clear
from tightbox.sandboxes.layers.overlay import copy_attributes, copy_tree
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import GRADER_FOLDER
from tightbox.system.paths import enclosing_mount, is_within, resolution_steps

# These have links that must stay links, and names such as index.js in every package.
_PACKAGES = frozenset(("node_modules", "site-packages", ".git"))


class Landings:
    def __init__(self, tops: Collection[str], identity: Identity) -> None:
        """`tops` are the folders that the agent could write to."""
        self._tops, self._obeys_modes = tops, identity.id != 0
        # With sudo, the agent can also lock a path by giving it to another user.
        self._owner = identity.id if identity.sudo and self._obeys_modes else None
        self._files: defaultdict[str, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for parent, folders, files in os.walk(GRADER_FOLDER):
            folders[:] = (name for name in folders if name not in _PACKAGES)
            # /grader/hidden/tests may land at hidden/tests or at tests, but not at venv/tests.
            names = parent.split("/")[2:]
            self._folders.update("/".join(names[start:]) for start in range(len(names)))
            for name in files:
                if not os.path.islink(path := f"{parent}/{name}"):
                    self._files[name].append(path)

    def __bool__(self) -> bool:
        return bool(self._files)

    def obstacles(self, paths: Iterable[str], links: Collection[str]) -> dict[str, str | None]:
        """Among the agent's `paths`, each with what is to be copied there. `links` are its own."""
        found: dict[str, str | None] = {}
        for path in paths:
            with suppress(OSError):
                if path in links:
                    found |= self._judge_link(path)
                elif (path in self._tops or self._is_landing(path)) and _is_direct(path):
                    found |= self._judge(path)
        return found

    def clear(self, path: str, source: str | None) -> None:
        """What was judged may lie in a folder that has been cleared since."""
        if not (os.path.lexists(path) and _is_direct(path)):
            return
        if source == path and os.path.isdir(path):
            self._unlock(path)
            return
        folder = os.path.dirname(path)
        before = os.lstat(folder)
        spare = f"{folder}/.{os.urandom(8).hex()}"
        if source and _is_direct(source) and not os.path.islink(source):
            copy_tree(source, spare)
            # Moved, they could lead anywhere.
            for parent, folders, files in os.walk(spare):
                for each in filter(os.path.islink, (f"{parent}/{e}" for e in (*folders, *files))):
                    os.unlink(each)
        owner = os.lstat(path)
        clear(path)
        if os.path.lexists(spare):
            with suppress(OSError):
                os.chown(spare, owner.st_uid, -1)
            os.rename(spare, path)
            self._unlock(path)
        copy_attributes(folder, before)
        if self._obeys_modes:
            self._unlock(folder)

    def _is_locked(self, path: str) -> bool:
        return self._obeys_modes and (self._is_given_away(path) or not _is_writable(path))

    def _is_given_away(self, path: str) -> bool:
        return self._owner not in (None, os.lstat(path).st_uid)

    def _unlock(self, path: str) -> None:
        if self._owner is not None and self._is_given_away(path):
            with suppress(OSError):
                os.chown(path, self._owner, -1, follow_symlinks=False)
        _make_writable(path)

    def _is_landing(self, path: str) -> bool:
        if os.path.basename(path) not in self._files and not self._is_folders_place(path):
            return False
        return is_within(path, *self._tops) and _PACKAGES.isdisjoint(path.split("/"))

    def _is_folders_place(self, path: str) -> bool:
        return path.removeprefix(f"{enclosing_mount(path, self._tops)}/") in self._folders

    def _judge(self, path: str) -> dict[str, str | None]:
        status, name = os.lstat(path), os.path.basename(path)
        is_locked = self._is_locked(path)
        if stat.S_ISREG(status.st_mode):
            in_locked = self._is_locked(os.path.dirname(path))
            return {path: path} if is_locked or in_locked or status.st_nlink > 1 else {}
        if not stat.S_ISDIR(status.st_mode):
            return {}
        # cp would copy into it, and diff would compare with the agent's own file in there.
        if name in self._files and os.path.splitext(name)[1] and path not in self._tops:
            return {path: None}
        return {path: path} if is_locked else {}

    def _judge_link(self, link: str) -> dict[str, str | None]:
        if not (_PACKAGES.isdisjoint(link.split("/")) and _is_direct(link)):
            return {}
        *way, end = resolution_steps(link)
        if not any(map(self._is_landing, filter(os.path.islink, way))):
            if not self._is_landing(end):
                return {}
            # A copy would change nothing there.
            own = self._files.get(os.path.basename(end), ())
            if own and os.path.isfile(end) and all(filecmp.cmp(e, end, False) for e in own):
                return {}
        # No file in a read-only mount or in the system can be the agent's.
        if os.path.isdir(end) and not is_within(end, *self._tops):
            return {}
        is_plain = (os.path.isfile(end) or os.path.isdir(end)) and not is_within(link, end)
        return {link: end if is_plain and self._could_read(end, os.lstat(link).st_uid) else None}

    def _could_read(self, path: str, user: int) -> bool:
        """PID 1 can read more than the agent could."""
        way = map(os.stat, resolution_steps(path))
        return not self._obeys_modes or all(
            each.st_uid == user
            or each.st_mode & (stat.S_IXOTH if stat.S_ISDIR(each.st_mode) else stat.S_IROTH)
            for each in way
        )


def _is_direct(path: str) -> bool:
    return os.path.realpath(folder := os.path.dirname(path)) == folder


def _is_writable(path: str) -> bool:
    return bool(os.lstat(path).st_mode & stat.S_IWUSR)


def _make_writable(path: str) -> None:
    if not _is_writable(path):
        os.chmod(path, stat.S_IMODE(os.lstat(path).st_mode) | stat.S_IWUSR)
