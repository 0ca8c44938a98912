"""HTTP/2. An input is read as frames, and as a script for making them, from either side.

In a script, paragraphs are frames. The first line gives a frame's type, flags and stream in hex,
and the rest is its payload or, for HEADERS, its fields.
"""

import re

import hpack

from tests.fuzzing.targets.http1 import PLACE, forwarded, read_by_h11, summary
from tightbox.proxy.http import messages
from tightbox.proxy.http.events import (
    HTTP_2,
    Broken,
    Data,
    End,
    OutboundRequest,
    Rejected,
    Request,
    Response,
)
from tightbox.proxy.http.http2 import SandboxHttp2, UpstreamHttp2

WORDS = [
    *(b"\n\n0 1 1\nabc", b"\n\n0 0 3\n", b"\n\n1 5 1\nsum 1", b"\n\n3 0 1\n\0\0\0\x07"),
    *(b"\n\n4 0 0\n\0\x04\0\0\0\x01", b"\n\n7 0 0\n\0\0\0\x01\0\0\0\0", b"\n\n8 0 1\n\0\0\xff\xff"),
    *(b"\ncontent-length 3", b"\ntransfer-encoding chunked", b"\nhost a.test", b"\ncookie a"),
    *(b" HTTP/1.1", b"\r", b" ", b"\0", b"\t", b"CONNECT", b"HEAD", b"*", b"103", b"304"),
]
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS = b"\0\0\0\x04\0\0\0\0\0"
_HEADERS = 1
_FRAME = re.compile(rb"([0-9a-f]) ([0-9a-f]{1,2}) ([0-9a-f])\n(.*)", re.S)
# Over the first window, so that some of it waits.
_LARGE = bytes(70_000)


def seeds():
    head = b":scheme http\n:authority a.test\n:path /a\n:method "
    scripts = [
        b"1 5 1\n%bGET\n\n1 5 3\n%bHEAD" % (head, head),
        b"1 4 1\n%bPUT\ncontent-length 3\n\n0 0 1\nab\n\n0 1 1\nc" % head,
        b"1 4 1\n%bPOST\ncookie a\ncookie b\n\n0 0 1\nab\n\n1 5 1\nsum 1" % head,
        b"1 4 1\n%bPUT\n\n4 0 0\n\0\x04\0\0\0\0\n\n0 1 1\nab\n\n8 0 1\n\0\0\0\x09" % head,
        b"1 4 1\n%bPUT\ncontent-length 6\n\n1 5 1\nsum 1\n\n0 1 1\nlate" % head,
        b"1 4 1\n:status 200\ncontent-length 2\n\n0 1 1\nhi\n\n7 0 0\n\0\0\0\x01\0\0\0\0",
        b"1 4 3\n:status 103\n\n1 4 3\n:status 200\n\n1 5 3\nsum 1\n\n3 0 1\n\0\0\0\x08",
    ]
    return [*scripts, *(b"".join(_frames(each)) for each in scripts)]


def check(data):
    frames = _frames(data) or [data]
    for pieces in (frames, [b"".join(frames)]):
        _as_sandbox(pieces)
        _as_server(pieces)


def _frames(script):
    frames = []
    for found in filter(None, map(_FRAME.fullmatch, script.split(b"\n\n"))):
        (kind, flags, stream), payload = (int(each, 16) for each in found.groups()[:3]), found[4]
        if kind == _HEADERS:
            fields = [line.partition(b" ")[::2] for line in payload.split(b"\n")]
            payload = hpack.Encoder().encode([(*each, True) for each in fields], huffman=False)
        frames.append(
            len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload
        )
    return frames


def _as_sandbox(pieces):
    sandbox, unended = SandboxHttp2(), {}
    sandbox.receive(_PREFACE + _SETTINGS)
    for piece in pieces:
        for event in sandbox.receive(piece):
            match event:
                case Request():
                    unended[event.stream_id] = event, bytearray()
                    if event.length is None:
                        sandbox.send_head(Response(event.stream_id, 200, ()))
                        sandbox.send_data(event.stream_id, _LARGE)
                case Data():
                    request, body = unended[event.stream_id]
                    body += event.data
                    assert request.length is None or len(body) <= request.length
                case End():
                    request, body = unended.pop(event.stream_id)
                    _check_translation(request, bytes(body))
                    if request.length is not None:
                        sandbox.send_head(Response(event.stream_id, 200, ()))
                    sandbox.send_end(event.stream_id)
                case Broken():
                    unended.pop(event.stream_id, None)
                case Rejected():
                    assert sandbox.is_closed
        sandbox.reopen_windows(lambda _: False, is_wide=False)
    for event in sandbox.receive_end(is_broken=False):
        unended.pop(event.stream_id, None)
    assert not unended, pieces


def _check_translation(request, body):
    """An HTTP/1 server reads it as one request, and the same one."""
    if not request.head.fault(*PLACE):
        permitted = request.head.target, request.head.headers
        head = messages.outbound_request(request, permitted, PLACE, None)
        head.is_whole = not body
        assert read_by_h11(forwarded(messages.as_http1(head), body)) == [summary(request, body)]


def _as_server(pieces):
    server, has_head = UpstreamHttp2(is_secure=True), {21: False, 23: False}
    for stream_id in has_head:
        server.send_head(OutboundRequest(stream_id, "PUT", "/", b"a.test", (), HTTP_2))
        server.send_data(stream_id, _LARGE)
    for piece in [_SETTINGS, *pieces, None]:
        for event in server.receive(piece) if piece else server.receive_end(is_broken=False):
            assert event.stream_id in (21, 23)
            if event.stream_id not in has_head:
                continue
            if not isinstance(event, Broken):
                assert has_head[event.stream_id] != isinstance(event, Response)
            has_head[event.stream_id] = True
            if isinstance(event, End | Broken):
                del has_head[event.stream_id]
                server.release(event.stream_id)
            else:
                server.send_end(event.stream_id)
        server.reopen_windows(lambda _: False, may_grow=True)
    assert not has_head
