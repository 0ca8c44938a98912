"""Reads and writes one socket, with or without TLS, for mitmproxy's layers.

TLS is done here, in memory. The event loop's own drops what it has buffered if the peer closes
while reading is paused, which would silently cut the end off a download.
"""

from __future__ import annotations

import asyncio
import errno
import socket
import ssl
import struct
from contextlib import suppress
from typing import Protocol, cast

from mitmproxy.connection import Connection, ConnectionState
from mitmproxy.proxy import events

from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.tls import Session

_MAX_RECORD = 16 * 1024


class TransportListener(Protocol):
    def opened(self, transport: Transport, opening: events.Event) -> None: ...

    def received(self, transport: Transport, data: bytes) -> None: ...

    def got_no_data(self, transport: Transport) -> None: ...

    def ended(self, transport: Transport) -> None: ...

    def lost(self, transport: Transport) -> None: ...

    def drained(self) -> None: ...


class Transport(asyncio.Protocol):
    _raw: asyncio.Transport

    def __init__(
        self,
        listener: TransportListener,
        time_slice: TimeSlice,
        connection: Connection,
        opening: events.Event,
    ) -> None:
        self._time_slice = time_slice
        self._listener = listener
        self._opening = opening
        self._tls: Session | None = None
        self._handshake: asyncio.Future[OSError | None] = asyncio.Future()
        self._is_open = False
        self._is_reading = True
        self.connection = connection
        self.congested = False

    async def attach(self, sock: socket.socket, tls: Session | None) -> None:
        """Own this socket from now on, and finish its handshake if that is still to do."""
        self._tls = tls
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, sock=sock)
        if not (self._is_reading or transport.is_closing()):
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
            self._decrypt(self._tls)
        else:
            self._open()

    def data_received(self, data: bytes) -> None:
        if self._tls:
            self._tls.incoming.write(data)
            self._decrypt(self._tls)
        else:
            self._listener.received(self, data)

    def eof_received(self) -> bool:
        # The event loop reports a reset that comes right behind data as an orderly end.
        sock = self._raw.get_extra_info("socket")
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET:
            return False
        if self._is_open:
            self._listener.ended(self)
        # If it is open, the listener closes it, after what came before.
        return self._is_open

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_handshake(ConnectionResetError())
        if self._is_open:
            self._listener.lost(self)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._listener.drained()

    def write(self, data: bytes) -> None:
        if data and self._tls:
            with suppress(ssl.SSLError):
                self._tls.end.write(data)
            data = self._tls.outgoing.read()
        self._send(data)

    def read(self, wanted: bool) -> None:
        if wanted != self._is_reading and not self._raw.is_closing():
            self._is_reading = wanted
            (self._raw.resume_reading if wanted else self._raw.pause_reading)()

    def close(self) -> None:
        """Close once all that was written has gone."""
        if self._tls:
            # Our own goodbye is written before this complains that the peer's has not come.
            with suppress(ssl.SSLError):
                self._tls.end.unwrap()
            self._send(self._tls.outgoing.read())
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

    def _decrypt(self, tls: Session) -> None:
        records, has_ended = [], True
        try:
            if not self._is_open:
                with self._time_slice.metered():
                    tls.end.do_handshake()
                self.connection.alpn = (tls.end.selected_alpn_protocol() or "").encode()
                self._open()
            with self._time_slice.metered():
                while record := tls.end.read(_MAX_RECORD):
                    records.append(record)
        except ssl.SSLWantReadError:
            has_ended = False
        except ssl.SSLError as error:
            self._end_handshake(error)
        self._send(tls.outgoing.read())
        if records:
            self._listener.received(self, b"".join(records))
        elif self._is_open and not has_ended:
            self._listener.got_no_data(self)
        if has_ended and self._is_open:
            self._listener.ended(self)

    def _open(self) -> None:
        self._is_open = True
        self._end_handshake(None)
        self.connection.state = ConnectionState.OPEN
        self._listener.opened(self, self._opening)

    def _end_handshake(self, error: OSError | None) -> None:
        if not self._handshake.done():
            self._handshake.set_result(error)

    def _send(self, data: bytes) -> None:
        if data and not self._raw.is_closing():
            self._raw.write(data)


def reset_on_close(sock: socket.socket) -> None:
    """Make closing it an error to the client, which could take a plain end for success."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
