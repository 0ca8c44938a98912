"""The process that sandboxes and file helpers are forked from.

It has one thread, and never holds a key. Its memory ends up in every sandbox's PID 1, so it does
not even read a spec: each child unpickles its own. If its caller dies, it removes the cgroups and
the stages on disk.
"""

import gc
import hashlib
import os
import signal
import sys
from contextlib import suppress
from typing import Never, NoReturn

from tightbox.sandboxes.cgroups.fs import sweep
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers import export  # noqa: F401  (imported once, for every child)
from tightbox.sandboxes.layers.helper import run_job
from tightbox.sandboxes.messages import ChildEvent, ChildRequest, ForkServerRequest
from tightbox.sandboxes.native.namespaces import StepFailed, build
from tightbox.sandboxes.native.seccomp import filter_programs
from tightbox.sandboxes.storage.reclaim import reclaim
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, close_all, unpack_pickle


def main() -> None:
    supervisor = Channel[Never, ForkServerRequest](os.dup(sys.stdin.fileno()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    # Each PID 1 becomes our child when its builder exits, and so dies when we do.
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # What is slow only the first time is done here, and not in every child.
    syscalls.look_up_calls()
    hashlib.sha256()
    filter_programs(sole_user=os.geteuid() != 0, host_writable=False, measured=False)
    # A collection in a child would touch, and so copy, every page that it shares with us.
    gc.freeze()
    itself = syscalls.pidfd_open(os.getpid())
    cgroups: list[str] = []
    places: set[str] = set()
    with suppress(ChannelClosed):
        while True:
            request, fds = supervisor.receive()
            if request["type"] == "watch":
                cgroups.append(request["path"])
            elif request["type"] == "watch_stages":
                places.add(request["path"])
                for is_sole in (True, False) if request["is_measured"] else ():
                    filter_programs(sole_user=is_sole, host_writable=False, measured=True)
            elif os.fork() == 0:
                supervisor.close()
                _work_and_exit(itself, Channel(*fds))
            close_all(fds)
    sweep(cgroups)
    # Children do it, since any sandbox that is still running ends only with this process.
    for place in places:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            reclaim(place, {}, is_patient=True)
            return


def _work_and_exit(server: int, channel: Channel[ChildEvent, ChildRequest]) -> NoReturn:
    """The job comes on its own channel, so the fork need not wait until the job is ready."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request, (pickled, *more) = channel.receive()
        handles = dict(zip(request["handles"], more, strict=True))
        if request["type"] == "file_job":
            run_job(unpack_pickle(pickled), channel, handles)
        elif request["type"] == "reclaim":
            reclaim(unpack_pickle(pickled), handles)
        else:
            build(unpack_pickle(pickled), channel, handles, server)
    except StepFailed as error:
        channel.send({"type": "failed", "step": error.step, "problem": str(error)})
    except SandboxError as error:
        channel.send({"type": "failed", "step": None, "problem": str(error)})
    except Exception as error:
        channel.send({"type": "failed", "step": "sandbox", "problem": repr(error)})
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
    os._exit(0)
