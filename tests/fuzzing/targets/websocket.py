"""What a sandbox sends on a WebSocket. An input is a byte that seeds its pieces, and the frames."""

import random
from itertools import cycle

from tests.fuzzing.trial import CANARY, Trials
from tests.proxy.gate.conftest import NotedUpstream
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.machine import Wait
from tightbox.proxy.websocket import FrameScanner

_MORE, _TEXT, _BINARY, _CLOSE, _PING, _PONG, _FIN = 0, 1, 2, 8, 9, 10, 0x80
_TRIALS = Trials()


def _frame(first, payload, mask=bytes(4)):
    size = len(payload)
    length = bytes([0x80 | size]) if size < 126 else b"\xfe" + size.to_bytes(2)
    return bytes([first]) + length + mask + _masked(payload, mask)


def _masked(payload, mask):
    return bytes(byte ^ key for byte, key in zip(payload, cycle(mask)))


_KINDS = (_MORE, _TEXT, _FIN | _MORE, _FIN | _BINARY, _FIN | _PING, _FIN | _CLOSE)
WORDS = [*CANARY, *(_frame(kind, part) for kind in _KINDS for part in (b"", b"a b", *CANARY))]


def seeds():
    start, end = CANARY
    ping, words = _frame(_FIN | _PING, b"there?"), _frame(_FIN | _TEXT, b"some words", b"mask")
    streams = [
        words + ping + _frame(_FIN | _BINARY, b"a b " * 90, b"\1\2\3\4"),
        _frame(_TEXT, b"one ") + ping + _frame(_MORE, b"") + _frame(_FIN | _MORE, b"two"),
        words + _frame(_FIN | _PONG, b"") + _frame(_FIN | _CLOSE, b"\3\xe8bye"),
        words + _frame(_FIN | _TEXT, start + end) + words,
        _frame(_TEXT, start) + ping + _frame(_FIN | _MORE, end),
        _frame(_FIN | _TEXT, start) + _frame(_FIN | _BINARY, end),
        _frame(_FIN | _PING, start) + words + _frame(_FIN | _PING, end),
        _frame(_FIN | _CLOSE, b"\3\xe8" + start + end),
    ]
    return [bytes([seed]) + each for each in streams for seed in range(2)]


def check(data):
    _TRIALS.run(_check, data)


async def _check(trial, data):
    rng, data = random.Random(data[:1]), data[1:]
    connection = trial.connection = ClientConnection(trial.context, "a.test", 443, set())
    connection.tls, connection.task = True, None
    connection.upstream = NotedUpstream(trial.context, [])
    exchange = trial.request("GET", "/", (b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"))
    exchange.finish()
    while isinstance(permit := exchange.advance(), Wait):
        await permit.run()
    assert permit.head()

    scanner, forwarded, place = FrameScanner(permit), b"", 0
    longest = max(rng.choice([3, 40, 9000]), len(data) // 16)
    while place < len(data):
        piece = data[place : place + rng.randint(1, longest)]
        was_valid, clean = permit.is_valid, scanner.feed(piece)
        assert was_valid or not clean
        forwarded, place = forwarded + clean, place + len(piece)
    is_refused, reason = not permit.is_valid, exchange.decision.reason
    exchange.close()
    connection.close()

    (sent, is_legal), (arrived, stays_legal) = _messages(data), _messages(forwarded)
    assert stays_legal
    assert arrived == (sent[: len(arrived)] if is_refused else sent)
    assert not (is_legal and reason == "bad-request")
    for are_controls in (False, True):
        stream = b"".join(body for kind, body in arrived if (kind >= _CLOSE) == are_controls)
        assert trial.canary not in stream


def _messages(data):
    """The whole messages, and whether all of it is whole frames that RFC 6455 allows a client."""
    found, kind, body = [], None, b""
    while len(data) >= 2:
        is_last, opcode, size = data[0] & _FIN, data[0] & 0x7F, data[1] & 0x7F
        width, least = {126: (2, 126), 127: (8, 2**16)}.get(size, (0, 0))
        size, start = int.from_bytes(data[2 : 2 + width]) if width else size, 6 + width
        if not data[1] & 0x80 or size < least or len(data) < start + size:
            break
        payload = _masked(data[start : start + size], data[start - 4 : start])
        if opcode in (_CLOSE, _PING, _PONG) and is_last and not width:
            found.append((opcode, payload))
        elif opcode in ((_MORE,) if kind else (_TEXT, _BINARY)):
            kind, body = kind or opcode, body + payload
            if is_last:
                found.append((kind, body))
                kind, body = None, b""
        else:
            break
        data = data[start + size :]
    return found, not data
