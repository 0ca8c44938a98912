"""The supervisor owns a program's fork server, proxy worker and alarm dispatcher.

Each child holds one end of a channel and exits when ours closes, so they end with this process
however it ends, and the sandboxes end with them.
"""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Never, Self

from tightbox.evidence.alarms.dispatcher import Dispatcher
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.messages import ClientChannel, OpenSession
from tightbox.sandboxes.cgroups.root import CgroupHome
from tightbox.sandboxes.layers.helper import FileJob
from tightbox.sandboxes.messages import ChildChannel, Fork, ForkServerRequest
from tightbox.sandboxes.spawn import FORK_SERVER, WORKER, Child
from tightbox.system.ipc import Channel, ChannelClosed, pack_pickle
from tightbox.system.sealed import pack_without

_Child = Child[ForkServerRequest | OpenSession, Never]


class Supervisor:
    """Making one starts both children. One that dies is replaced when it is next needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._children = {module: _Child(module) for module in (FORK_SERVER, WORKER)}
        self._cgroups: CgroupHome | None = None
        self._dispatcher: Dispatcher | None = None
        self.has_subordinate_ids: bool | None = None
        """None until a sandbox has needed to know."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._give_up_cgroups()
            for child in self._children.values():
                child.stop()
        if self._dispatcher:
            self._dispatcher.close_at_exit()

    def disown(self) -> None:
        """In a forked copy of the caller, which must not keep the children alive."""
        for child in self._children.values():
            child.channel.close()
        if self._dispatcher:
            self._dispatcher.disown()

    def dispatcher(self) -> Dispatcher:
        """The one that sends the alarms of all its trials to their sinks."""
        with self._lock:
            self._dispatcher = self._dispatcher or Dispatcher()
            return self._dispatcher

    def cgroups(self) -> CgroupHome:
        """The place for its sandboxes' cgroups, which the first call claims."""
        with self._lock:
            fork_server = self._running_child(FORK_SERVER)
            if self._cgroups is None:
                watch = partial(_ask_to_watch, fork_server)
                self._cgroups = CgroupHome.claim(fork_server.process.pid, watch)
            return self._cgroups

    @property
    def worker_pid(self) -> int:
        return self._children[WORKER].process.pid

    def fork(self) -> ChildChannel:
        """A child of the fork server. It waits for one job, or for this channel to close."""
        return self._new_channel(FORK_SERVER, Fork(type="fork"), [])

    def build_sandbox(
        self, spec: object, handles: Mapping[str, int], builder: ChildChannel | None
    ) -> ChildChannel:
        return _send_job(builder or self.fork(), "build", spec, handles)

    async def run_file_job[T](self, job: FileJob[T], **handles: int) -> T:
        return await job.result_from(_send_job(self.fork(), "file_job", job, handles))

    def start_proxy(self, config: ProxyConfig, fds: Sequence[int]) -> ClientChannel:
        """Have the worker open a session for one trial."""
        payload = pack_without(config, config.lent)
        try:
            return self._new_channel(WORKER, OpenSession(type="open"), [payload, *fds])
        finally:
            os.close(payload)

    def _new_channel(
        self, module: str, request: Fork | OpenSession, fds: Sequence[int]
    ) -> Channel[Any, Any]:
        """Give a child a new channel, and return our end. The caller declares its types."""
        ours, theirs = Channel[Any, Any].pair()
        # If the child dies now, the channel closes, which its owner already handles.
        with self._lock, suppress(ChannelClosed):
            self._running_child(module).channel.send(request, [theirs, *fds])
        os.close(theirs)
        return ours

    def _running_child(self, module: str) -> _Child:
        if self._children[module].process.poll() is not None:
            self._children[module].stop()
            self._children[module] = _Child(module)
            if module == FORK_SERVER:
                self._give_up_cgroups()
        return self._children[module]

    def _give_up_cgroups(self) -> None:
        if self._cgroups:
            self._cgroups.close()
        self._cgroups = None


def _send_job(
    child: ChildChannel, work: Literal["build", "file_job"], job: object, handles: Mapping[str, int]
) -> ChildChannel:
    payload = pack_pickle(job)
    with suppress(ChannelClosed):
        child.send({"type": work, "handles": list(handles)}, [payload, *handles.values()])
    os.close(payload)
    return child


def _ask_to_watch(fork_server: _Child, cgroup: str) -> None:
    with suppress(ChannelClosed):
        fork_server.channel.send({"type": "watch", "cgroup": cgroup})
