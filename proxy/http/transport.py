"""One socket on the event loop, with or without TLS. It knows nothing of HTTP."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import struct
import time
from contextlib import suppress
from functools import partial
from typing import Protocol, cast

from tightbox.proxy.capacity import MAX_READ
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.tls import Session, TlsError

# Shared, since what is read into it is copied out at once.
_READ_BUFFER = memoryview(bytearray(MAX_READ))


class TransportDriver(Protocol):
    """What a `Transport` reports to. Nothing is reported before `opened`."""

    @property
    def read_size(self) -> int:
        """The most to read from the socket at once."""

    def opened(self, transport: Transport) -> None:
        """It is connected, and its handshake is over."""

    def received(self, transport: Transport, data: bytes) -> None: ...

    def got_no_data(self, transport: Transport) -> None:
        """Bytes were read, but they completed no TLS record that carries data."""

    def ended(self, transport: Transport) -> None:
        """The peer will send no more. The driver must close the transport."""

    def lost(self, transport: Transport) -> None:
        """The socket is closed."""

    def drained(self) -> None:
        """A transport is no longer congested."""


class Transport(asyncio.BufferedProtocol):
    """Reads and writes one socket, with or without TLS.

    TLS is done here, in memory. The event loop's own drops what it has buffered if the peer closes
    while reading is paused, which would silently cut the end off a download.
    """

    _raw: asyncio.Transport

    def __init__(self, driver: TransportDriver, time_slice: TimeSlice) -> None:
        self._time_slice = time_slice
        self._driver = driver
        self._tls: Session | None = None
        self._handshake: asyncio.Future[Exception | None] = asyncio.Future()
        self._is_open = False
        self.is_reading = True
        self.alpn = b""
        """The protocol that the TLS handshake chose, if any."""
        self.congested = False

    async def attach(self, sock: socket.socket, tls: Session | None) -> None:
        """Own this socket from now on, and finish its handshake if that is still to do."""
        self._tls = tls
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, sock=sock)
        if not (self.is_reading or transport.is_closing()):
            # uvloop starts to read after `connection_made`, even if that paused it.
            transport.pause_reading()
        try:
            if error := await asyncio.shield(self._handshake):
                raise error
        except BaseException:
            transport.abort()
            raise

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._raw = cast(asyncio.Transport, transport)
        if self._tls:
            self._shake_hands(self._tls)
        else:
            self._open()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER[: self._driver.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        if not (tls := self._tls):
            self._driver.received(self, bytes(_READ_BUFFER[:nbytes]))
            return
        tls.feed(_READ_BUFFER[:nbytes])
        if self._is_open:
            self._decrypt(tls)
        elif self._time_slice.has_turn:
            self._shake_hands(tls)
        else:
            # Nothing, not even the peer's end, may overtake what has just been read.
            self.read(False)
            self._time_slice.run(partial(self._resume_handshake, tls))

    def eof_received(self) -> bool:
        # The event loop reports a reset that comes right behind data as an orderly end.
        sock = self._raw.get_extra_info("socket")
        error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # With EPIPE the peer had closed before our part of the handshake reached it.
        if error == errno.ECONNRESET or (error == errno.EPIPE and not self._is_open):
            return False
        self._end_handshake(ConnectionAbortedError())
        if self._is_open:
            self._driver.ended(self)
        # If it is open, the driver closes it, after what came before.
        return self._is_open

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_handshake(ConnectionResetError())
        if isinstance(exc, ConnectionError) and self._is_open:
            self._read_last_words()
        if self._tls:
            self._tls.release()
        if self._is_open:
            self._driver.lost(self)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._driver.drained()

    def write(self, data: bytes) -> None:
        if data and self._tls and not self._raw.is_closing():
            try:
                self._tls.encrypt(data)
            except TlsError:
                # If later bytes went, the peer would get a stream with a hole in it.
                if not self._tls.has_ended:
                    self.reset()
            data = self._tls.output()
        self._send(data)

    def read(self, wanted: bool) -> None:
        if wanted != self.is_reading and not self._raw.is_closing():
            self.is_reading = wanted
            (self._raw.resume_reading if wanted else self._raw.pause_reading)()

    def close(self) -> None:
        """Close once all that was written has gone."""
        if self._tls:
            self._tls.say_goodbye()
            self._send(self._tls.output())
        self._raw.close()

    def abort(self) -> None:
        # After an orderly close, a body of unstated length would pass for whole without its end.
        if self._raw.get_write_buffer_size():
            self.reset()
        else:
            self._raw.abort()

    def reset(self) -> None:
        """Abort so that the peer sees a TCP reset."""
        if sock := self._raw.get_extra_info("socket"):
            reset_on_close(sock)
        self._raw.abort()

    @property
    def unsent(self) -> int:
        return self._raw.get_write_buffer_size() if self.congested else 0

    @property
    def is_flushed(self) -> bool:
        return not self._raw.get_write_buffer_size()

    def _resume_handshake(self, tls: Session) -> None:
        if not self._raw.is_closing():
            self.read(True)
            self._shake_hands(tls)

    def _read_last_words(self) -> None:
        """A server that turns an upload down and closes makes a write fail before that is read."""
        try:
            size = os.readv(self._raw.get_extra_info("socket").fileno(), [self.get_buffer(-1)])
        except OSError:
            return
        if size:
            self.buffer_updated(size)

    def _shake_hands(self, tls: Session) -> None:
        try:
            with self._time_slice.metered():
                is_over = tls.handshake()
        except Exception as error:
            self._end_handshake(error)
            is_over = False
        if not (is_over and tls.has_only_tickets):
            self._send(tls.output())
        if is_over:
            self.alpn = tls.get_alpn_proto_negotiated()
            self._open()
            self._decrypt(tls)

    def _decrypt(self, tls: Session) -> None:
        began = time.monotonic()
        data = tls.decrypt()
        self._time_slice.charge(time.monotonic() - began)
        if tls.error or not tls.has_only_tickets:
            self._send(tls.output())
        if data:
            self._driver.received(self, data)
        elif not tls.has_ended:
            self._driver.got_no_data(self)
        if tls.has_ended:
            self._driver.ended(self)

    def _open(self) -> None:
        self._is_open = True
        self._end_handshake(None)
        self._driver.opened(self)

    def _end_handshake(self, error: Exception | None) -> None:
        if not self._handshake.done():
            self._handshake.set_result(error)

    def _send(self, data: bytes) -> None:
        if data and not self._raw.is_closing():
            self._raw.write(data)


def reset_on_close(sock: socket.socket) -> None:
    """Make closing it an error to the client, which could take a plain end for success."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
