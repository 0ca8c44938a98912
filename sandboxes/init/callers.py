"""What a handler can learn of the thread whose call waits for PID 1."""

import os
import re

from tightbox.sandboxes.init.listener import Call
from tightbox.system import syscalls

_OWN_PROCESS = re.compile(rb"/+(?:proc/+(?:self|thread-self)|dev(?=/+fd/))(?=/)")


def status_of(thread: int) -> dict[bytes, list[bytes]]:
    with open(f"/proc/{thread}/status", "rb") as file:
        return {name: rest.split() for name, _, rest in (line.partition(b":") for line in file)}


def path_of(call: Call, folder: int | None, path: int) -> bytes:
    """As PID 1 must spell it."""
    own = b"/proc/%d" % call.thread
    try:
        text = call.text(path)
    except PermissionError:
        _read_as(os.stat(own))
        text = call.text(path)
    text = text.rstrip(b"/")
    if text.startswith(b"/"):
        return own + text[found.end() :] if (found := _OWN_PROCESS.match(text)) else text
    fd = -1 if folder is None else call.arguments[folder] & 0xFFFFFFFF
    return b"%s/fd/%d/%s" % (own, fd, text) if 0 <= fd < 2**31 else b"%s/cwd/%s" % (own, text)


def _read_as(owner: os.stat_result) -> None:
    """A process's memory is open to its own user, so PID 1 needs no right to trace others."""
    # A change of ids sets PID 1's own openness to this, where 1 would let the workload in.
    with open("/proc/sys/fs/suid_dumpable", "rb") as file:
        if int(file.read()) != 1:
            syscalls.set_file_ids(owner.st_uid, owner.st_gid)
