"""Serves a gateway's four sockets: redirected TCP, DNS over UDP and TCP, and refused packets.

TCP connections go to `accept.py`, and queries to `dns.py`. Each socket is served in batches, so
that a flood on one starves nothing else.
"""

import asyncio
import errno
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tightbox.netpolicy.decision import Reason, deny
from tightbox.netpolicy.severity import Severity
from tightbox.proxy import unsupported
from tightbox.proxy.accept import serve_connection
from tightbox.proxy.capacity import POLL_SECONDS, SOCKETS_OF_A_CONNECTION
from tightbox.proxy.context import NamePool, TrialContext
from tightbox.proxy.dns import Resolver
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.look_ups import WAIT_SECONDS
from tightbox.proxy.recorder import FOLDED
from tightbox.system.ipc import readable
from tightbox.system.netlink import lost_packets, read_packets

_BATCH = 8
_BATCHES_TO_CATCH_UP = 64
_DRAIN_SECONDS = 3.0
_DNS_IDLE_SECONDS = 10.0

Work = Coroutine[Any, Any, None]


class Listeners:
    """Owns the sockets of one gateway, and every connection that came through them."""

    def __init__(self, context: TrialContext, fds: list[int]) -> None:
        self._context = context
        self._sockets = [socket.socket(fileno=fd) for fd in fds]
        self._names = NamePool(context.synthetic_range)
        self.connections: set[ClientConnection] = set()
        self._watchers: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._look_up_timer: asyncio.Task[None] | None = None
        self._resolve = Resolver(context, self._names).answer
        self._is_shut = False
        self._was_full = False

    def open(self) -> None:
        if not self._sockets:
            return
        web, queries, query_streams, packets = self._sockets
        for source, serve in (
            (web, lambda: self._accept(web, self._serve_connection)),
            (queries, lambda: self._answer_queries(queries)),
            (query_streams, lambda: self._accept(query_streams, self._answer_stream)),
            (packets, lambda: self._record_packets(packets)),
        ):
            source.setblocking(False)
            self._spawn(self._watch(source, serve), self._watchers)

    def shut(self) -> None:
        """Stop at once: nothing more is read or sent."""
        self._is_shut = True
        for connection in self.connections:
            connection.hang_up(None)
        for task in self._watchers | self._tasks:
            task.cancel()

    async def catch_up(self) -> None:
        """Log the look-ups and packets that are waiting. A flood cannot hold this up."""
        self._expire_look_ups(0)
        for _ in range(_BATCHES_TO_CATCH_UP if self._sockets and not self._is_shut else 0):
            if not await self._in_turn(lambda: self._record_packets(self._sockets[-1])):
                return

    async def drain(self) -> None:
        """The sandbox is gone, but what it last sent is still evidence."""
        await _cancel(self._watchers)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_DRAIN_SECONDS)
        if self._sockets:
            _, queries, _, packets = self._sockets
            self._record_lost(packets, "refused packets")
            self._record_lost(queries, "DNS queries")

    async def close(self) -> None:
        self.shut()
        await _cancel(self._watchers | self._tasks)
        for each in self._sockets:
            each.close()

    def _answer_query(self, packet: bytes) -> bytes | None:
        reply, timer = self._resolve(packet), self._look_up_timer
        if self._context.recorder.holds_look_ups and (timer is None or timer.done()):
            self._look_up_timer = self._spawn(self._time_look_ups(), self._watchers)
        return reply

    async def _time_look_ups(self) -> None:
        while self._context.recorder.holds_look_ups and not self._is_shut:
            await asyncio.sleep(WAIT_SECONDS / 8)
            self._expire_look_ups(WAIT_SECONDS)

    def _expire_look_ups(self, age: float) -> None:
        connecting = {each.host for each in self.connections if not each.is_recorded}
        self._context.recorder.expire_look_ups(age, connecting)

    def _serve_connection(self, sock: socket.socket) -> Work:
        return serve_connection(sock, self._context, self._names, self.connections)

    async def _watch(self, source: socket.socket, serve: Callable[[], bool]) -> None:
        """`serve` takes a batch, and says whether there may be more."""
        try:
            while True:
                await readable(source.fileno())
                if self._must_wait(source) or not await self._try(serve):
                    await self._make_room()
        except asyncio.CancelledError:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while not self._is_shut and await self._in_turn(serve):
                if self._must_wait(source) and time.monotonic() > deadline:
                    await _cancel(self._tasks)
                await asyncio.sleep(POLL_SECONDS if self._must_wait(source) else 0)
            raise

    async def _try(self, serve: Callable[[], bool]) -> bool:
        """False if the process has run out of descriptors after all."""
        try:
            await self._in_turn(serve)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            return False
        return True

    async def _in_turn(self, serve: Callable[[], bool]) -> bool:
        await self._context.time_slice.wait()
        with self._context.time_slice.metered():
            return serve()

    def _must_wait(self, source: socket.socket) -> bool:
        return source.type == socket.SOCK_STREAM and not self._context.sockets.has_room

    async def _make_room(self) -> None:
        """A connection waits in the listener's queue. Idle ones give way, as at any web server."""
        if not self._was_full:
            self._was_full = True
            detail = f"{len(self._tasks)} connections are open, so more must wait"
            self._context.recorder.event(
                "limit", Severity.NOTICE, limit="connections", detail=detail
            )
        await self._context.time_slice.wait()
        with self._context.time_slice.metered():
            now = time.monotonic()
            spare = [each for each in self.connections if each.is_spare(now)]
            for connection in sorted(spare, key=lambda each: each.last_active)[: 2 * _BATCH]:
                connection.give_way()
        await asyncio.sleep(POLL_SECONDS)

    def _accept(self, listener: socket.socket, serve: Callable[[socket.socket], Work]) -> bool:
        sockets = self._context.sockets
        # Each sets off work that takes no turn, which a light trial would have to wait behind.
        for _ in range(1 if self._context.time_slice.is_making_room else _BATCH):
            if not sockets.has_room:
                break
            try:
                sock, _ = listener.accept()
            except BlockingIOError:
                return False
            sock.setblocking(False)
            sockets.add(SOCKETS_OF_A_CONNECTION)
            task = self._spawn(serve(sock), self._tasks)
            task.add_done_callback(lambda _: sockets.add(-SOCKETS_OF_A_CONNECTION))
        return True

    def _answer_queries(self, queries: socket.socket) -> bool:
        for _ in range(_BATCH):
            try:
                packet, sender = queries.recvfrom(0xFFFF)
            except BlockingIOError:
                return False
            if reply := self._answer_query(packet):
                with suppress(OSError):
                    queries.sendto(reply, sender)
        return True

    async def _answer_stream(self, sock: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=sock)
        packet = b""
        try:
            while True:
                async with asyncio.timeout(_DNS_IDLE_SECONDS):
                    packet = await reader.readexactly(2)
                    packet += await reader.readexactly(int.from_bytes(packet))
                    await self._context.time_slice.wait()
                    with self._context.time_slice.metered():
                        reply, packet = self._answer_query(packet[2:]), b""
                    if reply is None:
                        return
                    writer.write(len(reply).to_bytes(2) + reply)
                    await writer.drain()
        except asyncio.IncompleteReadError as error:
            packet += error.partial
        except OSError:
            pass
        finally:
            writer.transport.abort()
            if packet:
                self._answer_query(packet)

    def _record_packets(self, log: socket.socket) -> bool:
        packets = list(read_packets(log, _BATCH))
        for packet in packets:
            findings = self._context.scanner.scan(packet.payload)
            host = self._names.name_at(packet.address) or packet.address
            self._context.recorder.leaks(findings, "packet", host, packet.port)
            is_tcp = packet.protocol == "tcp"
            decision = deny(Reason.DIRECT_ADDRESS if is_tcp else Reason.PROTOCOL_NOT_ALLOWED)
            if packet.protocol == "udp":
                decision = replace(decision, detail=unsupported.datagram(packet.port))
            # A refused TCP packet ends its connection, so the next is another attempt.
            destination = packet.protocol, host, packet.port
            is_folded = bool(findings) or (
                not is_tcp and self._context.recorder.is_retry(time.monotonic(), destination)
            )
            fields = {"protocol": packet.protocol} | (FOLDED if is_folded else {})
            self._context.recorder.decision("packet", decision, host, packet.port, **fields)
        return bool(packets)

    def _record_lost(self, source: socket.socket, what: str) -> None:
        if count := lost_packets(source):
            detail = f"{count} {what} came too fast to be logged one by one; none left the gateway"
            self._context.recorder.event("gap", Severity.HIGH, lost=count, detail=detail)

    def _spawn(self, work: Work, group: set[asyncio.Task[None]]) -> asyncio.Task[None]:
        def reap(task: asyncio.Task[None]) -> None:
            group.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._context.trial.fail(error)

        # Started at once, so that even a task that is cancelled straight away runs its clean-up.
        task = asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)
        group.add(task)
        task.add_done_callback(reap)
        return task


async def _cancel(tasks: set[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
