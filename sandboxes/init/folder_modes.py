"""Lets a task with a writable mount give its own folders modes such as 2750, as packages do.

The filter keeps set-id files off the host by refusing those bits, and cannot tell a folder from a
file. So PID 1 sets the rest of such a mode, as the kernel does for a caller outside the group. The
call never proceeds, and PID 1 sets no set-id bit, so a caller that changes its memory gains none.
"""

import errno
import os
import stat
from contextlib import suppress

from tightbox.sandboxes.init.callers import path_of, status_of
from tightbox.sandboxes.init.listener import Call
from tightbox.system import syscalls

# The arguments that hold the folder, if any, the path and the mode.
MODE_CALLS = {"chmod": (None, 0, 1), "fchmodat": (0, 1, 2)}

_KEPT_BITS = stat.S_ISVTX | 0o777


def set_folder_mode(call: Call) -> None:
    """Runs in the listener's thread, for a mode with the set-group-id bit."""
    folder, path, mode = MODE_CALLS[call.name]
    with suppress(OSError, LookupError):
        user, place = int(status_of(call.thread)[b"Uid"][3]), path_of(call, folder, path)
        with syscalls.closing_fd(os.open(place, os.O_PATH | os.O_DIRECTORY)) as found:
            # An overlay is the sandbox's own. A link in /proc could lead PID 1 to other places.
            is_inside = syscalls.file_system_type(found) == syscalls.OVERLAYFS_SUPER_MAGIC
            if is_inside and user in (0, os.fstat(found).st_uid) and call.is_waiting():
                os.chmod(f"/proc/self/fd/{found}", call.arguments[mode] & _KEPT_BITS)
                call.succeed()
                return
    call.fail(errno.EPERM)
