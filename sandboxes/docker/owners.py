"""Changes owners on behalf of a container's root, which has an ordinary caller's writable mount.

With CAP_CHOWN the host's root may take over a file whose owner a mount does not map. So there no
command has it, and PID 1 makes each call that touches no such file. Any other call proceeds, and is
judged by the kernel without the capability.
"""

import os
from collections.abc import Collection
from contextlib import suppress

from tightbox.sandboxes.init.callers import path_of, status_of
from tightbox.sandboxes.init.listener import Call
from tightbox.sandboxes.native.seccomp import UNWATCHED
from tightbox.system import syscalls

CAP_CHOWN = 0
OWNER_CALLS = ("chown", "fchown", "lchown", "fchownat")
NOBODY = 65534
"""How the kernel shows an owner that is not mapped."""

_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
_LOW_32_BITS = 0xFFFFFFFF


def mount_of(fd: int) -> int:
    """A device's number would not do: each Btrfs subvolume in a mount has its own."""
    with open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return int(file.read().partition(b"mnt_id:")[2].split()[0])


def change_owner(guarded: Collection[int], call: Call) -> None:
    """Runs in the listener's thread. `guarded` are the ids of the writable mounts."""
    with suppress(OSError, LookupError):
        if int(status_of(call.thread)[b"Uid"][3]) == 0:
            place, flags, ids = _target(call)
            with syscalls.closing_fd(os.open(place, os.O_PATH | flags)) as found:
                is_foreign = os.fstat(found).st_uid == NOBODY and mount_of(found) in guarded
                if not is_foreign and call.is_waiting():
                    syscalls.syscall("fchownat", found, "", *ids, _EMPTY_PATH, UNWATCHED)
                    call.succeed()
                    return
    call.proceed()


def _target(call: Call) -> tuple[bytes, int, list[int]]:
    """The path as PID 1 must spell it, how to open it, and the new user and group."""
    # An earlier call may have left this thread another user's.
    syscalls.set_file_ids(0, 0)
    given = call.arguments
    own_file = b"/proc/%d/fd/%d" % (call.thread, given[0] & _LOW_32_BITS)
    if call.name == "fchown":
        return own_file, 0, given[1:3]
    is_at = call.name == "fchownat"
    flags = given[4] if is_at else _NO_FOLLOW * (call.name == "lchown")
    ids, text = given[1 + is_at : 3 + is_at], call.text(int(is_at))
    if not text.strip(b"/"):
        return own_file if flags & _EMPTY_PATH and not text else text, 0, ids
    place = path_of(call, 0 if is_at else None, int(is_at))
    return place, os.O_NOFOLLOW if flags & _NO_FOLLOW else 0, ids
