"""Unmasks, scans and frames afresh what a sandbox sends on a WebSocket.

The proxy offers no extension to the server, so no frame is compressed. It picks new masks, which
would otherwise be four unscanned bytes in every frame.
"""

import math
import os
import time
from collections.abc import Iterator

from wsproto.frame_protocol import FrameDecoder, Opcode, ParseFailed, XorMaskerSimple

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.gate.exchange import RequestPermit

# A longer frame goes on in fragments of about this size.
_MAX_FRAGMENT = 256 * 1024
_FIN = _MASKED = 0x80


class FrameScanner:
    def __init__(self, permit: RequestPermit) -> None:
        self._permit = permit
        self._decoder = FrameDecoder(client=False)
        self._messages, self._controls = permit.messages(), permit.messages()
        self._opcode: Opcode | None = None
        """Of the next fragment to send. None between messages."""
        self._unsent = bytearray()
        self.is_behind = False
        """Whether the last `feed` ran out of time, and must be followed by another."""

    def feed(self, data: bytes, seconds: float = math.inf) -> bytes:
        """What may go to the server. Once the permit is revoked, that is nothing."""
        self._decoder.receive_bytes(data)
        try:
            frames = b"".join(self._frames(time.monotonic() + seconds))
        except ParseFailed:
            self._permit.refuse(Reason.BAD_REQUEST, "not a well-formed WebSocket frame")
            return b""
        return frames if self._permit.is_valid else b""

    def _frames(self, deadline: float) -> Iterator[bytes]:
        self.is_behind = False
        while self._permit.is_valid and not self.is_behind:
            if not (frame := self._decoder.process_buffer()):
                return
            assert not isinstance(frame.payload, str | tuple)
            payload = bytes(frame.payload)
            if frame.opcode.iscontrol():
                clean = self._controls.scan(payload, ends_message=True)
                self.is_behind = time.monotonic() >= deadline
                yield _frame(frame.opcode, clean, True)
                continue
            if (frame.opcode is Opcode.CONTINUATION) != (self._opcode is not None):
                raise ParseFailed("a fragment is out of place")
            self._opcode = frame.opcode if self._opcode is None else self._opcode
            ends_message = frame.frame_finished and frame.message_finished
            self._unsent += self._messages.scan(payload, ends_message=ends_message)
            self.is_behind = time.monotonic() >= deadline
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
