"""Starts one container, in one straight line. The order of the steps matters.

A holder with no network is given the gateway. The workload's container then joins the holder's
namespace, so it is never on a Docker network, and takes no address from the engine's pools.
"""

import os
import pickle
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import DockerClient, failing_as
from tightbox.sandboxes.docker.guest_init import LENGTH_BYTES
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.docker.netns_holder import SOCKET, MakeNetwork
from tightbox.sandboxes.docker.spec import Plan, Settings, holder_settings
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FILE, Layer, chunks_of
from tightbox.sandboxes.messages import ChildEvent
from tightbox.system.ipc import Channel, ChannelClosed, close_all, pack_pickle

SECONDS_TO_START = 120


class RendezvousSocket:
    """Starts a container of tightbox's own, which calls back on a socket in a scratch folder.

    Unlike the workload's, it runs under runc, so fds can be passed to it and back. Leaving the
    `with` block removes it.
    """

    def __init__(self, engine: DockerClient) -> None:
        self._engine = engine
        self.image = empty_image(engine)
        with ExitStack() as held:
            entry = runtime_bundle.cached_bundle()
            held.callback(entry.release)
            self.bundle, self.folder = (
                entry.path / runtime_bundle.FOLDER,
                engine.owner.new_scratch(),
            )
            held.callback(remove_tree, self.folder)
            self.server = held.enter_context(_listen(self.folder))
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def start(self, settings: Settings) -> str:
        self._container = self._engine.create(settings)
        self._held.callback(self._engine.remove, self._container)
        self._engine.api.start(self._container)
        return self._container

    def accept(self) -> Channel[Any, Any]:
        api, deadline = self._engine.api, time.monotonic() + SECONDS_TO_START
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                return Channel(self.server.accept()[0].detach())
            if not api.inspect_container(self._container)["State"]["Running"]:
                break
        words = api.logs(self._container, tail=1).decode(errors="replace").strip()
        raise SandboxError(
            f"tightbox's own container never called back ({words or 'it said nothing'}). The "
            "engine must run on this machine's own kernel, and see tightbox's cache folder."
        )


def _listen(folder: Path) -> socket.socket:
    # By fd, since a socket's whole path may be too long.
    place = os.open(folder, os.O_PATH)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        server.bind(f"/proc/self/fd/{place}/{SOCKET}")
    finally:
        os.close(place)
    server.listen(1)
    server.settimeout(1)
    return server


@dataclass
class Launched:
    """A container that has been started, and is not yet ready."""

    container: str
    attached: int
    """The engine's socket for its standard streams. The caller takes it and the listeners over."""
    listeners: list[int]
    remains: ExitStack
    """Closing this removes both containers."""

    def abandon(self) -> None:
        close_all([self.attached, *self.listeners])
        self.remains.close()


def launch(engine: DockerClient, plan: Plan, contents: Iterable[bytes]) -> Launched:
    """Blocks. `contents` are those of the files in the plan's layer."""
    with failing_as("The container could not be started"), ExitStack() as undo:
        remains = undo.enter_context(ExitStack())
        rendezvous = remains.enter_context(RendezvousSocket(engine))
        settings = holder_settings(rendezvous.image, rendezvous.bundle, rendezvous.folder)
        holder = plan.joins or rendezvous.start(settings)
        container = engine.create(plan.workload(rendezvous.bundle, holder))
        remains.callback(engine.remove, container)
        listeners = []
        # The holder ends when this closes. Its namespace then lives on with the workload.
        with ExitStack() as holding:
            if not plan.joins:
                holding.callback((channel := rendezvous.accept()).close)
                listeners = _make_network(channel, plan)
                undo.callback(close_all, listeners)
            stream = undo.enter_context(_attach(engine, container))
            engine.api.start(container)
        _send_config(stream, plan, contents)
        launched = Launched(container, stream.detach(), listeners, remains.pop_all())
        undo.pop_all()
        return launched


def contents_of(layer: Layer, place_of: Callable[[str], Path]) -> Iterator[bytes]:
    """The bytes of a layer's files, in the order in which the guest expects them."""
    for path, item in layer.items():
        if item.kind == FILE:
            with place_of(path).open("rb") as file:
                if os.fstat(file.fileno()).st_size != item.size:
                    raise SandboxError(f"The kept copy of {path} is damaged.")
                yield from chunks_of(file.fileno(), item.size)


def _make_network(holder: Channel[MakeNetwork, ChildEvent], plan: Plan) -> list[int]:
    payload = pack_pickle(plan.make_network)
    try:
        holder.send({"type": "make_network"}, [payload, *plan.lent])
        answer, listeners = holder.receive()
    except ChannelClosed:
        raise SandboxError("The container that makes the gateway ended early.") from None
    finally:
        os.close(payload)
    if answer["type"] == "failed":
        raise SandboxError(f"The container's gateway could not be made: {answer['problem']}")
    return listeners


def _attach(engine: DockerClient, container: str) -> socket.socket:
    streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
    reply = engine.api.attach_socket(container, streams)
    own = socket.socket(fileno=os.dup(reply.fileno()))
    # The client keeps its connection, and so the container's input, open until this is closed.
    reply._response.close()
    own.settimeout(SECONDS_TO_START)
    return own


def _send_config(stream: socket.socket, plan: Plan, contents: Iterable[bytes]) -> None:
    config = pickle.dumps(plan.guest)
    # If PID 1 has failed, it has said why.
    with suppress(ConnectionError):
        stream.sendall(len(config).to_bytes(LENGTH_BYTES) + config)
        for chunk in contents:
            stream.sendall(chunk)
