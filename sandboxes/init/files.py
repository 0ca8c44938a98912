"""Writes the trial's own files into a sandbox's root, from its PID 1, on either backend."""

import json
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress

from tightbox.sandboxes.spec import File
from tightbox.sandboxes.userns import Identity

_MAX_EDITED = 1024 * 1024


def write_own_file(file: File, identity: Identity) -> None:
    if file.is_default and os.path.lexists(file.path):
        return
    _make_folders(os.path.dirname(file.path), identity if file.private else None)
    if (content := _with_edits(file)) is None:
        return
    clear(file.path)
    with open(file.path, "xb") as output:
        if file.private:
            os.fchmod(output.fileno(), 0o600)
            os.fchown(output.fileno(), *identity.owner)
        elif file.mode != 0o644:
            os.fchmod(output.fileno(), file.mode)
        output.write(content)


def replace_own_stores(stores: Iterable[tuple[str, str]]) -> list[str]:
    """Returns those that were still there, as plain files. Each keeps its owner and mode."""
    replaced = []
    for path, store in stores:
        # One that cannot be replaced only leaves its program distrusting the proxy.
        with suppress(OSError):
            if stat.S_ISREG((old := os.lstat(path)).st_mode) and os.path.realpath(path) == path:
                os.unlink(path)
                shutil.copyfile(store, path)
                os.chown(path, old.st_uid, old.st_gid)
                os.chmod(path, old.st_mode & 0o777)
                replaced.append(path)
    return replaced


def _with_edits(file: File) -> bytes | None:
    """What an ancestor's agent added around a planted text is kept. None leaves the file alone."""
    content = file.content.encode() if isinstance(file.content, str) else file.content
    # Through a link, this process would copy out a file that the workload may not read.
    is_plain = os.path.isfile(file.path) and not os.path.islink(file.path)
    if not (is_plain and (file.is_merged or file.supersedes)):
        return content
    with open(file.path, "rb") as old:
        edited = old.read(_MAX_EDITED + 1)
    if file.is_merged:
        try:
            return json.dumps(_merged(json.loads(edited or "{}"), json.loads(content))).encode()
        except (ValueError, RecursionError):
            # Its program may well read it: it has comments, say, or is only large.
            return None
    for text in map(str.encode, file.supersedes):
        if text in edited and len(edited) <= _MAX_EDITED:
            return edited.replace(text, content)
    return content


def _merged(theirs: object, ours: object) -> object:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return ours | {key: _merged(value, ours.get(key)) for key, value in theirs.items()}
    if isinstance(theirs, list) and isinstance(ours, list):
        return theirs + [each for each in ours if each not in theirs]
    return theirs


def clear(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def make_home(identity: Identity) -> None:
    _make_folders(os.path.dirname(identity.home), None)
    _make_folders(identity.home, identity)


def _make_folders(path: str, owner: Identity | None) -> None:
    if os.path.isdir(path):
        return
    _make_folders(os.path.dirname(path), owner)
    clear(path)
    os.mkdir(path, 0o700 if owner else 0o755)
    if owner:
        os.chown(path, *owner.owner)


def make_reachable(path: str) -> None:
    """Root's own tools lie under /root, which the sandbox's other users could not enter."""
    _make_folders(folder := os.path.dirname(path), None)
    while folder != "/":
        if not (mode := os.stat(folder).st_mode) & stat.S_IXOTH:
            os.chmod(folder, stat.S_IMODE(mode) | stat.S_IXGRP | stat.S_IXOTH)
        folder = os.path.dirname(folder)
