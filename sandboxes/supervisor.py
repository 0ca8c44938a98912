"""The supervisor owns a program's fork server, broker and alarm dispatcher.

Each child holds one end of a channel and exits when ours closes, so they end with this process
however it ends, and the sandboxes end with them.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, Never, Self

from tightbox.evidence.alarms.dispatcher import Dispatcher
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.messages import Beat, OpenSession
from tightbox.sandboxes.cgroups.root import CgroupHome
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.helper import FileJob
from tightbox.sandboxes.messages import ChildChannel, ChildEvent, ChildRequest, ForkServerRequest
from tightbox.sandboxes.spawn import (
    BROKER,
    FORK_SERVER,
    PARSER_SERVER,
    Child,
    WatchedChild,
    command_for,
)
from tightbox.sandboxes.storage.place import is_private, stages_folder
from tightbox.sandboxes.storage.reclaim import stages_in
from tightbox.system.ipc import Channel, ChannelClosed, close_all, pack_pickle
from tightbox.system.link import link_pair
from tightbox.system.sealed import pack_without

_ForkServer = Child[ForkServerRequest, Never]
Broker = WatchedChild[OpenSession, Beat]


class Supervisor:
    """Making one starts both children. One that dies is replaced when it is next needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._broker_arguments = _most_parsers(), *command_for(PARSER_SERVER)
        self._fork_server = _ForkServer(FORK_SERVER)
        self._broker = Broker(BROKER, *self._broker_arguments)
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
            self._fork_server.stop()
            self._broker.stop()
        if self._dispatcher:
            self._dispatcher.close_at_exit()

    def disown(self) -> None:
        """In a forked copy of the caller, which must not keep the children alive."""
        self._fork_server.channel.close()
        self._broker.channel.close()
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
            fork_server = self._running_fork_server()
            if self._cgroups is None:
                watch = partial(_ask_to_watch, fork_server)
                self._cgroups = CgroupHome.claim(fork_server.process.pid, watch)
                # Whatever a power cut left on disk goes now too.
                if is_private(place := stages_folder()) and stages_in(str(place)):
                    _send_job(_fork(fork_server), "reclaim", str(place), {}).close()
            return self._cgroups

    @property
    def broker_pid(self) -> int:
        return self._broker.process.pid

    def fork(self) -> ChildChannel:
        """A child of the fork server. It waits for one job, or for this channel to close."""
        with self._lock:
            return _fork(self._running_fork_server())

    def build_sandbox(
        self, spec: object, handles: Mapping[str, int], builder: ChildChannel | None
    ) -> ChildChannel:
        return _send_job(builder or self.fork(), "build", spec, handles)

    def watch_stages(self, place: str, *, is_measured: bool) -> None:
        with self._lock, suppress(ChannelClosed):
            channel = self._running_fork_server().channel
            channel.send({"type": "watch_stages", "path": place, "is_measured": is_measured})

    def reclaim(self, place: str, handles: Mapping[str, int]) -> ChildChannel:
        """The channel closes when the work is done."""
        return _send_job(self.fork(), "reclaim", place, handles)

    async def run_file_job[T](self, job: FileJob[T], **handles: int) -> T:
        return await job.result_from(_send_job(self.fork(), "file_job", job, handles))

    def start_proxy(self, config: ProxyConfig, log: int, fds: Sequence[int]) -> tuple[int, Broker]:
        """Have the broker open a session for one trial. Returns our end of its link."""
        pickles = pack_pickle(config.for_broker()), pack_without(config.for_parser(), config.lent)
        fds = [*(each.fileno() for each in config.lent), *fds]
        request = OpenSession(type="open", files=1 + config.file_count)
        ours, theirs = link_pair()
        with self._lock, suppress(ChannelClosed):
            if self._broker.has_stalled or self._broker.process.poll() is not None:
                self._broker.stop()
                self._broker = Broker(BROKER, *self._broker_arguments)
            self._broker.channel.send(request, [theirs, pickles[0], log, pickles[1], *fds])
        close_all([theirs, *pickles])
        return ours, self._broker

    def _running_fork_server(self) -> _ForkServer:
        if self._fork_server.process.poll() is not None:
            self._fork_server.stop()
            self._fork_server = _ForkServer(FORK_SERVER)
            self._give_up_cgroups()
        return self._fork_server

    def _give_up_cgroups(self) -> None:
        if self._cgroups:
            self._cgroups.close()
        self._cgroups = None


@contextmanager
def lone_file_helper() -> Iterator[Callable[[FileJob[Any]], Any]]:
    """Runs file jobs for a thread that has no supervisor. The first job starts a fork server."""
    servers: list[_ForkServer] = []

    def run(job: FileJob[Any]) -> Any:
        servers[:] = servers or [_ForkServer(FORK_SERVER)]
        return asyncio.run(job.result_from(_send_job(_fork(servers[0]), "file_job", job, {})))

    # The caller's own thread may have a running loop.
    with ThreadPoolExecutor(1) as pool:
        try:
            yield lambda job: pool.submit(run, job).result()
        finally:
            for server in servers:
                server.stop()


def _fork(server: _ForkServer) -> ChildChannel:
    ours, theirs = Channel[ChildRequest, ChildEvent].pair()
    # If the server dies now, the channel closes, which its owner already handles.
    with suppress(ChannelClosed):
        server.channel.send({"type": "fork"}, [theirs])
    os.close(theirs)
    return ours


def _most_parsers() -> str:
    most = os.environ.get("TIGHTBOX_PARSERS", "").strip() or str(len(os.sched_getaffinity(0)))
    if not (most.isascii() and most.isdecimal() and len(most) < 6 and int(most)):
        raise SandboxError(f"TIGHTBOX_PARSERS is {most!r}. Set it to a number, such as 4.")
    return most


def _send_job(
    child: ChildChannel,
    work: Literal["build", "file_job", "reclaim"],
    job: object,
    handles: Mapping[str, int],
) -> ChildChannel:
    payload = pack_pickle(job)
    with suppress(ChannelClosed):
        child.send({"type": work, "handles": list(handles)}, [payload, *handles.values()])
    os.close(payload)
    return child


def _ask_to_watch(fork_server: _ForkServer, cgroup: str) -> None:
    with suppress(ChannelClosed):
        fork_server.channel.send({"type": "watch", "path": cgroup})
