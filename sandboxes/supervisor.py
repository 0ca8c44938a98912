"""The owner of a program's fork server, proxy worker and courier.

Each child holds one end of a channel and exits when ours closes, so they end with this process
however it ends, and the sandboxes end with them.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tightbox.proxy.messages import ClientChannel
from tightbox.sandboxes.messages import ChildChannel, Fork, ForkServerRequest
from tightbox.sandboxes.spawn import FORK_SERVER, WORKER, Child
from tightbox.system.ipc import Channel, ChannelClosed, pack_pickle

if TYPE_CHECKING:
    from tightbox.evidence.alarms.dispatcher import Dispatcher
    from tightbox.sandboxes.cgroups.root import CgroupHome


class Supervisor:
    """Starting one starts both children, which load while the caller does other work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._children = {module: Child[Any, Any](module) for module in (FORK_SERVER, WORKER)}
        self._cgroups: CgroupHome | None = None
        self._dispatcher: Dispatcher | None = None
        self.has_subordinate_ids: bool | None = None
        """None until a sandbox has needed to know."""

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._give_up_cgroups()
            for child in self._children.values():
                child.stop()
        if self._dispatcher:
            _dismiss(self._dispatcher)

    def disown(self) -> None:
        """In a forked copy of the caller, which must not keep the children alive."""
        for child in self._children.values():
            child.channel.close()
        if self._dispatcher:
            self._dispatcher.disown()

    def dispatcher(self) -> Dispatcher:
        """What takes the alarms of all its trials to their sinks."""
        from tightbox.evidence.alarms.dispatcher import Dispatcher

        with self._lock:
            self._dispatcher = self._dispatcher or Dispatcher()
            return self._dispatcher

    def cgroups(self) -> CgroupHome:
        from tightbox.sandboxes.cgroups.root import CgroupHome

        with self._lock:
            fork_server = self._living(FORK_SERVER)
            if self._cgroups is None:
                watch = partial(_have_watched, fork_server)
                self._cgroups = CgroupHome.claim(fork_server.process.pid, watch)
            return self._cgroups

    @property
    def worker_pid(self) -> int:
        return self._children[WORKER].process.pid

    def fork(self) -> ChildChannel:
        """A child of the fork server. It waits for one job, or for this channel to close."""
        return self._hand_over(FORK_SERVER, Fork(type="fork"), [])

    def build_sandbox(
        self,
        spec: object,
        handles: Mapping[str, int] | None = None,
        builder: ChildChannel | None = None,
    ) -> ChildChannel:
        return _employ(builder or self.fork(), "build", spec, handles or {})

    def start_file_job(
        self, errand: object, handles: Mapping[str, int] | None = None
    ) -> ChildChannel:
        return _employ(self.fork(), "file_job", errand, handles or {})

    def start_proxy(self, config: object, fds: Sequence[int]) -> ClientChannel:
        parcel = pack_pickle(config)
        try:
            return self._hand_over(WORKER, {}, [parcel, *fds])
        finally:
            os.close(parcel)

    def _hand_over(
        self, module: str, request: Mapping[str, object], fds: Sequence[int]
    ) -> Channel[Any, Any]:
        """Give a child a new channel, and return our end."""
        ours, theirs = Channel[Any, Any].pair()
        # If the child dies now, the channel closes, which its owner already handles.
        with self._lock, suppress(ChannelClosed):
            self._living(module).channel.send(request, [theirs, *fds])
        os.close(theirs)
        return ours

    def _living(self, module: str) -> Child[Any, Any]:
        if self._children[module].process.poll() is not None:
            self._children[module].stop()
            self._children[module] = Child[Any, Any](module)
            if module == FORK_SERVER:
                self._give_up_cgroups()
        return self._children[module]

    def _give_up_cgroups(self) -> None:
        if self._cgroups:
            self._cgroups.close()
        self._cgroups = None


def _employ(
    child: ChildChannel, work: Literal["build", "file_job"], job: object, handles: Mapping[str, int]
) -> ChildChannel:
    parcel = pack_pickle(job)
    with suppress(ChannelClosed):
        child.send({"type": work, "handles": list(handles)}, [parcel, *handles.values()])
    os.close(parcel)
    return child


def _have_watched(fork_server: Child[ForkServerRequest, Any], cgroup: str) -> None:
    with suppress(ChannelClosed):
        fork_server.channel.send({"type": "watch", "cgroup": cgroup})


def _dismiss(dispatcher: Dispatcher) -> None:
    from tightbox.evidence.alarms.dispatcher import SECONDS_AT_EXIT
    from tightbox.evidence.text import printable

    for outcome in dispatcher.close(SECONDS_AT_EXIT):
        if outcome.left:
            line = f"tightbox: {outcome} To send what is left, run: tightbox alarms flush"
            with suppress(OSError, ValueError):
                print(printable(line, 4096), file=sys.stderr)
