"""Unmasks, scans and frames afresh what a sandbox sends on a WebSocket.

The proxy offers no extension to the server, so no frame is compressed. It picks new masks, which
would otherwise be four unscanned bytes in every frame.
"""

import os
from collections.abc import Iterator

from wsproto.frame_protocol import FrameDecoder, Opcode, ParseFailed, XorMaskerSimple

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.exchange import Exchange

# A longer frame goes on in fragments of about this size.
_MAX_FRAGMENT = 256 * 1024
_FRAME_HEADER = 6
_FIN = _MASKED = 0x80


class _MessageScanner:
    """Scans each message by itself, and all as one stream, so that nothing hides between two."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._whole, self._message = exchange.new_scan(), exchange.new_scan()

    def scan_outbound(self, payload: bytes, *, ends_message: bool) -> bytes:
        exchange = self._exchange
        exchange.search(self._whole, payload, "websocket", flush=ends_message)
        clean = exchange.scan_outbound(self._message, payload, "websocket", last=ends_message)
        if ends_message:
            self._message = exchange.new_scan()
            exchange.count_framing(_FRAME_HEADER)
        return clean


class FrameScanner:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._decoder = FrameDecoder(client=False)
        self._messages, self._controls = _MessageScanner(exchange), _MessageScanner(exchange)
        self._opcode: Opcode | None = None
        """Of the next fragment to send. None between messages."""
        self._unsent = bytearray()

    def feed(self, data: bytes) -> bytes:
        """What may go to the server. Once the exchange is refused, that is nothing."""
        self._decoder.receive_bytes(data)
        try:
            frames = b"".join(self._frames())
        except ParseFailed:
            self._exchange.refuse(Reason.BAD_REQUEST, "not a well-formed WebSocket frame")
            return b""
        return frames if self._exchange.allowed else b""

    def _frames(self) -> Iterator[bytes]:
        while self._exchange.allowed and (frame := self._decoder.process_buffer()):
            assert not isinstance(frame.payload, str | tuple)
            payload = bytes(frame.payload)
            if frame.opcode.iscontrol():
                clean = self._controls.scan_outbound(payload, ends_message=True)
                yield _frame(frame.opcode, clean, True)
                continue
            if (frame.opcode is Opcode.CONTINUATION) != (self._opcode is not None):
                raise ParseFailed("a fragment is out of place")
            self._opcode = frame.opcode if self._opcode is None else self._opcode
            ends_message = frame.frame_finished and frame.message_finished
            self._unsent += self._messages.scan_outbound(payload, ends_message=ends_message)
            if ends_message or len(self._unsent) >= _MAX_FRAGMENT:
                yield _frame(self._opcode, bytes(self._unsent), ends_message)
                self._opcode = None if ends_message else Opcode.CONTINUATION
                self._unsent.clear()


def _frame(opcode: Opcode, payload: bytes, ends_message: bool) -> bytes:
    size = len(payload)
    if size < 126:
        length = bytes([_MASKED | size])
    elif size < 0x10000:
        length = bytes([_MASKED | 126]) + size.to_bytes(2)
    else:
        length = bytes([_MASKED | 127]) + size.to_bytes(8)
    mask = os.urandom(4)
    masked = XorMaskerSimple(mask).process(bytearray(payload))
    return bytes([_FIN * ends_message | opcode]) + length + mask + masked
