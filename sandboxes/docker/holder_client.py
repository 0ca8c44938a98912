"""The supervisor's end of the holder: it asks for the gateway and mounts, and follows the disk."""

import asyncio
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tightbox.sandboxes.docker.client import DockerClient
from tightbox.sandboxes.docker.disk_limit import Watched
from tightbox.sandboxes.docker.mapped_mounts import Source
from tightbox.sandboxes.docker.spec import Plan
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.native.seccomp import watchers_filter
from tightbox.sandboxes.spec import Bind
from tightbox.system.ipc import Channel, ChannelClosed, pack_pickle
from tightbox.system.syscalls import closing_fd

_SECONDS_TO_END = 5


class Holder:
    """Its methods block."""

    def __init__(self, engine: DockerClient, channel: Channel[Any, Any]) -> None:
        self._engine, self.channel = engine, channel

    def make_network(self, plan: Plan) -> list[int]:
        failure = "The container's gateway could not be made"
        return self._ask("make_network", plan.make_network, failure, plan.lent)[1]

    def map_mounts(self, plan: Plan) -> Mapping[str, str]:
        """For each source that needs it, the path to bind in its place."""
        binds = [each for each in plan.all_binds if not self._is_own(each)]
        writable = {each.source for each in binds if each.writable}
        sources = []
        for path in dict.fromkeys(each.source for each in binds):
            status = os.stat(path)
            is_safe = path not in writable and os.path.isfile(path) and os.access(path, os.R_OK)
            inode, owner = (status.st_dev, status.st_ino), plan.guest.spec.identity.owner
            sources.append(Source(path, inode, owner, plan.owns_mounts, is_safe))
        return dict(self._ask("map_mounts", sources, "A mount could not be made")[0]["paths"])

    def watch_disk(self, container: str, plan: Plan) -> None:
        found = self._engine.api.inspect_container(container)
        layer = ((found.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
        places = [
            *(
                each["Source"]
                for each in found["Mounts"]
                if each["Type"] == "volume" and each["RW"]
            ),
            *(each.source for each in plan.all_binds if each.writable and self._is_own(each)),
            *filter(None, map(found.get, ("HostnamePath", "HostsPath", "ResolvConfPath"))),
        ]
        name, limit = Path(layer).parent.name if layer else container, plan.guest.spec.limits.disk
        watched = Watched(container, found["State"]["Pid"], name, places, limit, plan.is_gvisor)
        self._ask("watch_disk", (watched, watchers_filter()), "The limit on disk could not be set")

    def close(self) -> None:
        """It is given time to take its mounts down."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.channel.fileno())) as connection:
            connection.shutdown(socket.SHUT_WR)
            (ending := select.poll()).register(connection, select.POLLHUP)
            ending.poll(_SECONDS_TO_END * 1000)
        self.channel.close()

    def _is_own(self, bind: Bind) -> bool:
        return Path(bind.source).is_relative_to(self._engine.owner.folder)

    def _ask(
        self, kind: str, given: object, failure: str, lent: Sequence[int] = ()
    ) -> tuple[Mapping[str, Any], list[int]]:
        try:
            with closing_fd(pack_pickle(given)) as pickled:
                self.channel.send({"type": kind}, [pickled, *lent])
            answer, fds = self.channel.receive()
        except ChannelClosed:
            raise SandboxError(f"{failure}: tightbox's own container ended early.") from None
        if answer["type"] == "failed":
            raise SandboxError(f"{failure}: {answer['problem']}.")
        return answer, fds


class DiskReports:
    """Follows a holder that watches the disk."""

    def __init__(
        self, holder: Holder, on_change: Callable[[int | None], None], on_loss: Callable[[], None]
    ) -> None:
        """`on_change` is given the size above which writes are to fail, if there is one."""
        self._channel, self._on_change, self._on_loss = holder.channel, on_change, on_loss
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._listening = asyncio.create_task(self._listen())

    async def check(self) -> None:
        """Returns once all that was written so far has been counted."""
        if not self._listening.done():
            self._waiting.append(answer := asyncio.get_running_loop().create_future())
            with suppress(ChannelClosed):
                await self._channel.put({"type": "check"})
            await asyncio.shield(answer)

    async def close(self) -> None:
        self._listening.cancel()
        await asyncio.wait([self._listening])

    async def _listen(self) -> None:
        try:
            while (report := (await self._channel.get())[0])["type"] in ("changed", "checked"):
                if report["type"] == "changed":
                    self._on_change(report["max_file_size"])
                else:
                    self._waiting.popleft().set_result(None)
        except ChannelClosed:
            self._on_loss()
        finally:
            while self._waiting:
                self._waiting.popleft().set_result(None)
