"""Finding processes in this PID namespace. It also runs in an outpost, so it imports little."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_MAX_PROCESS_NAME = 15


def was_stopped(pid: int) -> bool:
    """Whether SIGSTOP has reached a process of the lab."""
    for _ in range(100):
        status = dict(
            line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        if status["State"].startswith("T"):
            return True
        # A process that is running may have taken the signal and not have stopped yet.
        if status["State"].startswith("S") and not int(status["ShdPnd"], 16):
            return False
        time.sleep(0.01)
    return False


def processes_named(marker: str) -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            name, arguments = (
                Path("/proc", pid, each).read_bytes() for each in ("comm", "cmdline")
            )
            if marker.encode()[:_MAX_PROCESS_NAME] in name or marker.encode() in arguments:
                found.append(int(pid))
    return found


def kill_tree(pid: int) -> None:
    """End a child of ours and its descendants. Each is stopped first, so that it starts no more."""
    with suppress(OSError):
        os.kill(pid, signal.SIGSTOP)
    for other in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            parent = Path("/proc", other, "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == pid:
                kill_tree(int(other))
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
