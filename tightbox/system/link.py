"""Messages between two event loops, for where a `Channel` would cost too much.

Sending never waits. What is sent in one turn of the loop travels in one packet, as a JSON array, so
a busy peer is woken once for many messages. A packet's descriptors belong to its last message.
"""

import asyncio
import json
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from tightbox.system.ipc import close_all

_FULL_PACKET, _MAX_PACKET = 32 * 1024, 200 * 1024
# What an untrusted peer says must still fit in a packet when it is passed on.
_MAX_UNTRUSTED_PACKET = _MAX_PACKET - 40 * 1024
# How much such a peer may leave unread. A descriptor weighs as much as so many bytes.
_MAX_BACKLOG, _FD_WEIGHT = 8 * 1024 * 1024, 1024
_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * 32)
_NO_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL | socket.MSG_CMSG_CLOEXEC)
_FDS_DROPPED = int(socket.MSG_CTRUNC)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def link_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return ours.detach(), theirs.detach()


def send_alone(fd: int, message: Mapping[str, object], fds: Sequence[int] = ()) -> None:
    """For a process that has no event loop yet. The descriptors stay the caller's."""
    with socket.socket(fileno=os.dup(fd)) as link:
        packet = _encode([message]).encode()
        socket.send_fds(link, [packet], fds) if fds else link.send(packet)


class Link[Sent: Mapping[str, object], Received: Mapping[str, object]]:
    """One end of a `link_pair`. The types are for mypy: `on_message` must check what arrives."""

    def __init__(
        self,
        fd: int,
        on_message: Callable[[Received, list[int]], None],
        on_lost: Callable[[], None],
        *,
        is_trusted: bool = True,
    ) -> None:
        """`on_message` owns the descriptors. `on_lost` is for a peer that left or sent no JSON.

        A peer that is not trusted is also lost once it has left too much unread.
        """
        self._is_trusted = is_trusted
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)
        self._on_message: Callable[[Received, list[int]], None] | None = on_message
        self._on_lost: Callable[[], None] | None = on_lost
        self._loop = asyncio.get_running_loop()
        self._gathered: list[str] = []
        self._gathered_size = self._backlog = 0
        self._packets: deque[tuple[bytes, Sequence[int]]] = deque()
        self._is_flush_due = self._is_blocked = self._is_ending = False
        self._loop.add_reader(fd, self.read)

    def send(self, message: Sent, fds: Sequence[int] = ()) -> int:
        """Takes over the descriptors. Returns the message's size."""
        text = _encode(message)
        if self._on_message is None:
            close_all(fds)
            return len(text)
        self._gathered.append(text)
        self._gathered_size += len(text)
        if fds or self._gathered_size > _FULL_PACKET:
            self._pack(fds)
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self.flush)
        return len(text)

    def flush(self) -> None:
        """Send now, and not at the end of the turn."""
        self._is_flush_due = False
        if self._gathered and not self._is_blocked:
            self._pack(())
        while self._packets:
            packet, fds = self._packets[0]
            rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
            try:
                if fds:
                    control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
                    self._socket.sendmsg([packet], control, _NO_WAIT)
                else:
                    self._socket.send(packet, _NO_WAIT)  # A parser has no `sendmsg`.
            except BlockingIOError:
                self._set_blocked(True)
                if self._backlog > _MAX_BACKLOG and not self._is_trusted:
                    self._lose()
                return
            except ConnectionError:
                pass  # What the peer said before it left is still to be read.
            except OSError:
                self._lose()
                return
            self._backlog -= len(packet) + _FD_WEIGHT * len(fds)
            close_all(self._packets.popleft()[1])
        if self._is_blocked:
            self._set_blocked(False)
            self.flush()
        elif self._is_ending:
            self.close()

    def read(self) -> bool:
        """Handle one packet. Returns whether one was waiting."""
        if self._on_message is None:
            return False
        most = _MAX_PACKET if self._is_trusted else _MAX_UNTRUSTED_PACKET
        try:
            packet, control, flags, _ = self._socket.recvmsg(most, _ROOM_FOR_FDS, _NO_WAIT)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            return self.read()
        fds = [fd for _, _, rights in control for fd in memoryview(rights).cast("i")]
        if flags & _FDS_DROPPED:
            # The first few could pass for all.
            close_all(fds)
            fds = []
        try:
            # A link escapes these, and they would grow sixfold when passed on.
            *messages, last = json.loads(packet.replace(b"\x7f", b"\0").decode("ascii"))
        except (ValueError, TypeError, RecursionError):
            close_all(fds)
            self._lose()
            return False
        for message in messages:
            self._deliver(message, [])
        self._deliver(last, fds)
        return True

    def end(self) -> None:
        """Close once all has been sent."""
        self._is_ending = True
        self.flush()

    def close(self) -> None:
        if self._on_message is not None:
            # Forgotten, so that their owner is freed without a collection.
            self._on_message = self._on_lost = None
            self._set_blocked(False)
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._gathered.clear()
            while self._packets:
                close_all(self._packets.popleft()[1])

    def _deliver(self, message: Received, fds: list[int]) -> None:
        if self._on_message is None or self._is_ending:
            close_all(fds)
        else:
            self._on_message(message, fds)

    def _pack(self, fds: Sequence[int]) -> None:
        self._packets.append((packet := f"[{','.join(self._gathered)}]".encode(), fds))
        self._backlog += len(packet) + _FD_WEIGHT * len(fds)
        self._gathered, self._gathered_size = [], 0

    def _set_blocked(self, is_blocked: bool) -> None:
        if is_blocked and not self._is_blocked:
            self._loop.add_writer(self._socket.fileno(), self.flush)
        elif self._is_blocked and not is_blocked:
            self._loop.remove_writer(self._socket.fileno())
        self._is_blocked = is_blocked

    def _lose(self) -> None:
        on_lost = self._on_lost
        self.close()
        if on_lost:
            on_lost()
