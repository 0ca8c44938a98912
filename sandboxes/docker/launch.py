"""Starts one container, in one straight line, and talks to its PID 1. The order of steps matters.

A holder with no network is given the gateway. The workload's container then joins the holder's
namespace, so it is never on a Docker network, and takes no address from the engine's pools.
"""

import asyncio
import json
import os
import pickle
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import DockerClient, failing_as
from tightbox.sandboxes.docker.guest_init import LENGTH_BYTES, GuestConfig
from tightbox.sandboxes.docker.holder import SOCKET
from tightbox.sandboxes.docker.holder_client import Holder
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.docker.mux import MESSAGE, PICKLE, Mux
from tightbox.sandboxes.docker.spec import Plan, Settings, holder_settings
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FILE, Layer, chunks_of
from tightbox.sandboxes.messages import ContainerReady, InitEvent, InitRequest
from tightbox.system.ipc import Channel, ChannelClosed, close_all

SECONDS_TO_START = 120

_ENGINE_HEADER = struct.Struct("!B3xI")
_STDOUT = 1
_KEPT_ERRORS = 2000
_NO_HOLDER = (
    "The engine did not start tightbox's own container, which needs SYS_ADMIN, no AppArmor or "
    "seccomp profile, and the host's PID namespace. Allow those, or use the native backend"
)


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
            self.bundle = entry.path / runtime_bundle.FOLDER
            self.folder = engine.owner.new_scratch()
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
    holder: Holder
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
        with failing_as(_NO_HOLDER):
            own = rendezvous.start(settings)
        remains.callback((holder := Holder(engine, rendezvous.accept())).close)
        undo.callback(close_all, listeners := [] if plan.joins else holder.make_network(plan))
        mapped = holder.map_mounts(plan)
        container = engine.create(plan.workload(rendezvous.bundle, plan.joins or own, mapped))
        remains.callback(engine.remove, container)
        stream = undo.enter_context(_attach(engine, container))
        engine.api.start(container)
        _send_config(stream, plan.guarding(mapped), contents)
        launched = Launched(container, stream.detach(), listeners, holder, remains.pop_all())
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


def _attach(engine: DockerClient, container: str) -> socket.socket:
    streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
    return own_socket(engine.api.attach_socket(container, streams))


def own_socket(reply: Any) -> socket.socket:
    """Takes over the connection of a reply that the client gave as a socket."""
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


class MuxClient:
    """The supervisor's end of the mux, in the shape of a native sandbox's channel."""

    def __init__(self, attached: int, config: GuestConfig) -> None:
        """Takes over the engine's socket for a container's standard streams."""
        self._mux = Mux(
            attached, os.dup(attached), copy(config.reports), copy(config.requests), self._unwrap
        )
        self._wrapped = bytearray()
        self.before_exit: Callable[[int], Awaitable[None]] | None = None
        """Is given a command's status, before its exit is passed on."""
        self.errors = b""
        """The end of PID 1's standard error."""
        self._streams: dict[int, list[int]] = {}
        self._events: asyncio.Queue[InitEvent | None] = asyncio.Queue()
        self._held: list[tuple[InitEvent, list[Callable[[], bool]]]] = []
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._mux.fileno(), self._poll)

    async def put(self, message: InitRequest, fds: Sequence[int] = ()) -> None:
        if not self._mux.is_open:
            raise ChannelClosed
        for pickled in fds:
            self._mux.send(PICKLE, os.pread(pickled, os.fstat(pickled).st_size, 0))
        if message["type"] == "start":
            self._open_streams(message["key"])
        self._mux.send(MESSAGE, json.dumps(message).encode())

    async def get(self) -> tuple[InitEvent, list[int]]:
        if (message := await self._events.get()) is None:
            raise ChannelClosed
        if message["type"] == "started":
            return message, self._streams.pop(message["key"])
        if message["type"] == "exited" and self.before_exit:
            await self.before_exit(message["code"])
        if message["type"] == "refused":
            close_all(self._streams.pop(message["key"]))
        return message, []

    async def ready(self) -> ContainerReady:
        """Wait for the first event."""
        event, _ = await self.get()
        if event["type"] != "ready":
            raise ChannelClosed
        return event

    def hang_up(self) -> None:
        self._mux.hang_up()
        self._queue_arrivals()

    def close(self) -> None:
        self.hang_up()
        self._loop.remove_reader(self._mux.fileno())
        self._mux.close()
        while self._streams:
            close_all(self._streams.popitem()[1])

    def _open_streams(self, key: int) -> None:
        (source, stdin), (stdout, out), (stderr, err) = os.pipe(), os.pipe(), os.pipe()
        self._streams[key] = [stdin, stdout, stderr]
        self._mux.add_source(3 * key, source)
        self._mux.add_sink(3 * key + 1, out)
        self._mux.add_sink(3 * key + 2, err)

    def _poll(self) -> None:
        self._mux.poll()
        self._queue_arrivals()

    def _queue_arrivals(self) -> None:
        mux = self._mux
        while mux.arrivals:
            try:
                message = json.loads(mux.arrivals.popleft()[1])
                # A command's exit must not overtake what it printed.
                outputs = (1, 2) if message["type"] == "exited" else ()
                marks = [mux.mark(3 * message["key"] + number) for number in outputs]
            except (ValueError, KeyError, TypeError, RecursionError):
                mux.arrivals.clear()
                mux.hang_up()
            else:
                self._held.append((message, marks))
        held, self._held = self._held, []
        for message, marks in held:
            if not mux.is_open or all(is_passed() for is_passed in marks):
                self._events.put_nowait(message)
            else:
                self._held.append((message, marks))
        if not mux.is_open:
            self._events.put_nowait(None)

    def _unwrap(self, chunk: bytes) -> bytes:
        """The engine puts a header before each piece of output or error."""
        self._wrapped += chunk
        output = bytearray()
        while len(self._wrapped) >= _ENGINE_HEADER.size:
            stream, size = _ENGINE_HEADER.unpack_from(self._wrapped)
            if len(self._wrapped) < (end := _ENGINE_HEADER.size + size):
                break
            piece = self._wrapped[_ENGINE_HEADER.size : end]
            del self._wrapped[:end]
            if stream == _STDOUT:
                output += piece
            else:
                self.errors = (self.errors + piece)[-_KEPT_ERRORS:]
        return bytes(output)
