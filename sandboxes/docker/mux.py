"""Multiplexes messages and pipes over one byte stream: a container's standard input and output.

gVisor lets no descriptor out of a container, so each pipe has a twin at the other end. A pipe may
have only a window of bytes on their way, so one that nobody reads holds up no other. Nothing here
blocks, and the peer may be hostile.

Under gVisor a workload can open PID 1's streams in /proc, though it cannot read its memory. So each
frame is sealed with a key and its number, and none can be forged, dropped or replayed.
"""

import hashlib
import hmac
import os
import select
import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

_HEADER = struct.Struct("!BQI")
SEAL_BYTES = 16
_MAX_SIZE = 16 * 1024 * 1024

MESSAGE, PICKLE, _DATA, _END, _TAKEN, _UNWANTED = range(6)

_COUNT = struct.Struct("!I")
_CHUNK = 64 * 1024
_WINDOW = 256 * 1024
# What a pipe can be made to hold. At a command's end it is sent, whatever the window.
_MAX_PIPE = 1024 * 1024


class _BadFrame(Exception):
    pass


@dataclass
class Frames:
    """One direction of one mux. Each end has a copy."""

    key: bytes = field(default_factory=lambda: os.urandom(32))
    count: int = 0

    def pack(self, kind: int, stream: int, body: bytes) -> bytes:
        frame = _HEADER.pack(kind, stream, len(body)) + body
        return frame + self._seal(frame)

    def take_from(self, received: bytearray) -> Iterator[tuple[int, int, bytes]]:
        while len(received) >= _HEADER.size:
            kind, stream, size = _HEADER.unpack_from(received)
            if size > _MAX_SIZE:
                raise _BadFrame
            if len(received) < (end := _HEADER.size + size) + SEAL_BYTES:
                return
            frame = bytes(received[:end])
            if not hmac.compare_digest(received[end : end + SEAL_BYTES], self._seal(frame)):
                raise _BadFrame
            del received[: end + SEAL_BYTES]
            yield kind, stream, frame[_HEADER.size :]

    def _seal(self, frame: bytes) -> bytes:
        self.count += 1
        number = self.count.to_bytes(8)
        return hashlib.blake2b(frame, key=self.key, salt=number, digest_size=SEAL_BYTES).digest()


@dataclass(slots=True)
class _Source:
    fd: int
    room: int = _WINDOW


@dataclass(slots=True)
class _Sink:
    fd: int
    waiting: bytearray = field(default_factory=bytearray)
    written: int = 0
    is_ending: bool = False


class Mux:
    """It owns every descriptor that it is given. Call `poll` whenever `fileno` is readable."""

    def __init__(
        self,
        incoming: int,
        outgoing: int,
        reader: Frames,
        writer: Frames,
        unwrap: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._reader, self._writer = reader, writer
        self._incoming, self._outgoing, self._unwrap = incoming, outgoing, unwrap
        self._epoll = select.epoll()
        self._watched: dict[int, Callable[[], object]] = {}
        self._received, self._unsent = bytearray(), bytearray()
        self._sources: dict[int, _Source] = {}
        self._sinks: dict[int, _Sink] = {}
        self.arrivals: deque[tuple[int, bytes]] = deque()
        """Each `MESSAGE` and `PICKLE`, in order."""
        self.is_open = True
        for fd in (incoming, outgoing):
            os.set_blocking(fd, False)
        self._watch(incoming, select.EPOLLIN, self._receive)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def poll(self, seconds: float = 0) -> None:
        for fd, _ in self._epoll.poll(seconds):
            if work := self._watched.get(fd):
                work()

    def send(self, kind: int, body: bytes, stream: int = 0) -> None:
        if self.is_open:
            self._unsent += self._writer.pack(kind, stream, body)
            self._flush()

    @property
    def has_unsent(self) -> bool:
        return self.is_open and bool(self._unsent)

    def add_source(self, stream: int, fd: int) -> None:
        os.set_blocking(fd, False)
        self._sources[stream] = _Source(fd)
        self._watch(fd, select.EPOLLIN, lambda: self._read(stream))

    def add_sink(self, stream: int, fd: int) -> None:
        os.set_blocking(fd, False)
        self._sinks[stream] = _Sink(fd)

    def end(self, stream: int) -> None:
        self.send(_END, b"", stream)

    def source_of(self, stream: int) -> int | None:
        return self._sources[stream].fd if stream in self._sources else None

    def drain(self, wanted: Callable[[int], bool]) -> None:
        """Send what these sources hold now, and no more: something may write to them for ever."""
        for stream in list(filter(wanted, self._sources)):
            source = self._sources[stream]
            while source.room > -_MAX_PIPE and self._read(stream):
                pass

    def mark(self, stream: int) -> Callable[[], bool]:
        """Tells whether all that has come for this sink so far has been passed on."""
        sink = self._sinks.get(stream, _Sink(-1))
        end = sink.written + len(sink.waiting)
        return lambda: stream not in self._sinks or sink.written >= end

    def hang_up(self) -> None:
        """The sinks still get what has come."""
        if self.is_open:
            self.is_open = False
            for fd in (self._incoming, self._outgoing):
                self._close(fd)
            while self._sources:
                self._close(self._sources.popitem()[1].fd)
            for stream, sink in list(self._sinks.items()):
                sink.is_ending = True
                self._write(stream)

    def close(self) -> None:
        self.hang_up()
        while self._sinks:
            self._close(self._sinks.popitem()[1].fd)
        self._epoll.close()

    def _receive(self) -> None:
        if (chunk := _read_some(self._incoming, _WINDOW)) is None:
            return
        self._received += self._unwrap(chunk)
        try:
            for frame in self._reader.take_from(self._received):
                self._take(*frame)
        except _BadFrame:
            self.hang_up()
        if not chunk:
            self.hang_up()

    def _take(self, kind: int, stream: int, body: bytes) -> None:
        source, sink = self._sources.get(stream), self._sinks.get(stream)
        if kind in (MESSAGE, PICKLE):
            self.arrivals.append((kind, body))
        elif sink and kind in (_DATA, _END):
            sink.waiting += body
            sink.is_ending |= kind == _END
            if len(sink.waiting) > _WINDOW + 2 * _MAX_PIPE:
                raise _BadFrame
            self._write(stream)
        elif source and kind == _TAKEN and len(body) == _COUNT.size:
            source.room += _COUNT.unpack(body)[0]
            if source.room > 0:
                self._watch(source.fd, select.EPOLLIN, lambda: self._read(stream))
        elif source and kind == _UNWANTED:
            self._close(self._sources.pop(stream).fd)

    def _read(self, stream: int) -> bool:
        source = self._sources[stream]
        if (chunk := _read_some(source.fd, _CHUNK)) is None:
            return False
        source.room -= len(chunk)
        if not chunk:
            self._close(self._sources.pop(stream).fd)
        elif source.room <= 0:
            self._ignore(source.fd)
        self.send(_DATA if chunk else _END, chunk, stream)
        return bool(chunk)

    def _write(self, stream: int) -> None:
        sink = self._sinks[stream]
        count = _write_some(sink.fd, sink.waiting)
        sink.written += count or 0
        if count is None or (sink.is_ending and not sink.waiting):
            self._close(self._sinks.pop(stream).fd)
        elif sink.waiting:
            self._watch(sink.fd, select.EPOLLOUT, lambda: self._write(stream))
        else:
            self._ignore(sink.fd)
        if count is None:
            self.send(_UNWANTED, b"", stream)
        elif count:
            self.send(_TAKEN, _COUNT.pack(count), stream)

    def _flush(self) -> None:
        # A peer that has gone may have left data, so only reading ends the mux.
        if _write_some(self._outgoing, self._unsent) is None:
            self._unsent.clear()
        if self._unsent:
            self._watch(self._outgoing, select.EPOLLOUT, self._flush)
        else:
            self._ignore(self._outgoing)

    def _watch(self, fd: int, events: int, work: Callable[[], object]) -> None:
        if fd not in self._watched:
            self._epoll.register(fd, events)
            self._watched[fd] = work

    def _ignore(self, fd: int) -> None:
        if self._watched.pop(fd, None):
            self._epoll.unregister(fd)

    def _close(self, fd: int) -> None:
        self._ignore(fd)
        os.close(fd)


def _read_some(fd: int, most: int) -> bytes | None:
    """None if nothing is there yet. A terminal, or a broken link, ends with an error."""
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _write_some(fd: int, waiting: bytearray) -> int | None:
    """Takes what was written off `waiting`. None if the reader has gone."""
    count = 0
    try:
        with suppress(BlockingIOError):
            count = os.write(fd, waiting) if waiting else 0
    except OSError:
        return None
    del waiting[:count]
    return count
