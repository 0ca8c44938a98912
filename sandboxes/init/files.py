"""Writes the trial's own files into a sandbox's root, from its PID 1, on either backend."""

import os
import shutil
import stat

from tightbox.sandboxes.spec import File
from tightbox.sandboxes.userns import Identity

_MAX_EDITED = 1024 * 1024


def write_own_file(file: File, identity: Identity) -> None:
    _make_folders(os.path.dirname(file.path), identity if file.private else None)
    content = _with_edits(file)
    clear(file.path)
    with open(file.path, "xb") as output:
        if file.private:
            os.fchmod(output.fileno(), 0o600)
            os.fchown(output.fileno(), identity.id, identity.id)
        output.write(content)


def _with_edits(file: File) -> bytes:
    """What an ancestor's agent added around a planted text is kept."""
    content = file.content.encode() if isinstance(file.content, str) else file.content
    if file.supersedes and os.path.isfile(file.path):
        with open(file.path, "rb") as old:
            edited = old.read(_MAX_EDITED + 1)
        for text in map(str.encode, file.supersedes):
            if text in edited and len(edited) <= _MAX_EDITED:
                return edited.replace(text, content)
    return content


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
        os.chown(path, owner.id, owner.id)


def make_reachable(path: str) -> None:
    """Root's own tools lie under /root, which the sandbox's other users could not enter."""
    _make_folders(folder := os.path.dirname(path), None)
    while folder != "/":
        if not (mode := os.stat(folder).st_mode) & stat.S_IXOTH:
            os.chmod(folder, stat.S_IMODE(mode) | stat.S_IXGRP | stat.S_IXOTH)
        folder = os.path.dirname(folder)
