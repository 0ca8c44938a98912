"""Removes the stages that nobody holds any more. It runs in a child of the fork server.

A supervisor locks each of its stages, and the lock ends with it. So one sweep serves a trial that
has ended, a caller that was killed, and a host that lost its power.
"""

import fcntl
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.userns import enter_user_namespace, identity_for, with_subordinate_ids
from tightbox.system.descent import remove_beneath
from tightbox.system.ipc import close_all
from tightbox.system.syscalls import closing_fd

_NAME = re.compile(r"stage-[0-9a-f]{16}")
# A killed caller's sandbox may still be writing, and its locks may go a moment after its channel.
_PAUSES = (0.1, 0.5, 2.0)


def new_name() -> str:
    return f"stage-{os.urandom(8).hex()}"


def stages_in(place: str) -> list[str]:
    with suppress(OSError):
        return [f"{place}/{name}" for name in os.listdir(place) if _NAME.fullmatch(name)]
    return []


def reclaim(place: str, handles: Mapping[str, int], *, is_patient: bool = False) -> None:
    """`handles` are closed once the pipe `closed` among them ends. It may outlive the caller."""
    os.setsid()
    # Whoever reads the caller's output would otherwise wait for this process too.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if "closed" in handles:
        os.read(handles["closed"], 1)
    close_all(list(handles.values()))
    if not stages_in(place):
        return
    with suppress(OSError, SandboxError):
        if wide := with_subordinate_ids(identity_for("root")):
            enter_user_namespace(wide)
    for pause in (0, *_PAUSES * is_patient):
        time.sleep(pause)
        for stage in stages_in(place):
            with suppress(OSError):
                _remove(stage)
        if not stages_in(place):
            return


def _remove(stage: str) -> None:
    with closing_fd(os.open(stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)) as top:
        fcntl.flock(top, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_beneath(top)
        os.rmdir(stage)
