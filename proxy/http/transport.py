"""One transport of a visit, with or without TLS, as mitmproxy's layers know it.

TLS is done here, in memory. The event loop's own drops what it has buffered if the peer closes
while reading is paused, which would silently cut the end off a download.
"""

from __future__ import annotations

import asyncio
import errno
import socket
import ssl
from contextlib import suppress
from typing import Protocol, cast

from mitmproxy.connection import Connection, ConnectionState
from mitmproxy.proxy import events

from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.tls import Session
from tightbox.proxy.upstream import reset_on_close

_MAX_RECORD = 16 * 1024


class Listener(Protocol):
    def opened(self, link: Transport, opening: events.Event) -> None: ...

    def received(self, link: Transport, data: bytes) -> None: ...

    def got_no_data(self, link: Transport) -> None: ...

    def ended(self, link: Transport) -> None: ...

    def lost(self, link: Transport) -> None: ...

    def drained(self) -> None: ...


class Transport(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self, listener: Listener, turns: TimeSlice, connection: Connection, opening: events.Event
    ) -> None:
        self._turns = turns
        self._listener = listener
        self._opening = opening
        self._tls: Session | None = None
        self._handshake: asyncio.Future[OSError | None] = asyncio.Future()
        self._is_open = False
        self._is_reading = True
        self.connection = connection
        self.congested = False

    async def take(self, connected: socket.socket, tls: Session | None) -> None:
        """Own this socket from now on, and finish its handshake if that is still to do."""
        self._tls = tls
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: self, sock=connected
        )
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
        self._transport = cast(asyncio.Transport, transport)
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
        connected = self._transport.get_extra_info("socket")
        if connected.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET:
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
        if wanted != self._is_reading and not self._transport.is_closing():
            self._is_reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def close(self) -> None:
        """Close once all that was written has gone."""
        if self._tls:
            # Our own goodbye is written before this complains that the peer's has not come.
            with suppress(ssl.SSLError):
                self._tls.end.unwrap()
            self._send(self._tls.outgoing.read())
        self._transport.close()

    def abort(self) -> None:
        # After an orderly close, a body of unstated length would pass for whole without its end.
        if self._transport.get_write_buffer_size():
            self.reset()
        else:
            self._transport.abort()

    def reset(self) -> None:
        """Abort so that the peer sees a TCP reset."""
        if connected := self._transport.get_extra_info("socket"):
            reset_on_close(connected)
        self._transport.abort()

    @property
    def unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self.congested else 0

    def _decrypt(self, tls: Session) -> None:
        records, has_ended = [], True
        try:
            if not self._is_open:
                with self._turns.metered():
                    tls.end.do_handshake()
                self.connection.alpn = (tls.end.selected_alpn_protocol() or "").encode()
                self._open()
            with self._turns.metered():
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
        if data and not self._transport.is_closing():
            self._transport.write(data)
