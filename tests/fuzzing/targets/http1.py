"""HTTP/1, against h11. An input is read as what a sandbox sends, and as what a server answers."""

import re
from itertools import takewhile

import h11

from tightbox.proxy.http import messages
from tightbox.proxy.http.events import HTTP_11, Data, End, OutboundRequest, Request, Response
from tightbox.proxy.http.http1 import SandboxHttp1, UpstreamHttp1

WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"\n", b"\r", b" ", b"\t", b"\0", b"\x0b", b"\xa0", b",", b";", b":"),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"0\r\n\r\n", b"1\r\na\r\n"),
    *(b"Connection: close\r\n", b"Connection: upgrade\r\nUpgrade: h2c\r\n", b"HTTP/1.0", b"+"),
    *(b"chunked", b"identity", b"gzip", b"CONNECT", b"HEAD", b"http://a.test", b"204", b"103"),
]
PLACE = "a.test", 80
_GET = b"GET /next HTTP/1.1\r\nHost: a.test\r\n\r\n"
_CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n4\r\n\r\n\r\n\r\n0\r\nSum: 1\r\n\r\n"
# h11 refuses these, which are allowed and have no part in framing.
_PLAIN = bytes.maketrans(bytes([11, 12, *range(128, 256)]), b"?" * 130)
_CODING = re.compile(rb"(?im)^(transfer-encoding: )(?:compress|deflate|gzip)[ \t]*,[ \t]*")


def seeds():
    return [
        _GET * 2,
        b"POST /a?b HTTP/1.1\r\nHost: a.test\r\nContent-Length: 3\r\n\r\nabc\r\n" + _GET,
        b"UNUSUAL http://a.test/ HTTP/1.1\r\nExpect: 100-continue\r\n" + _CHUNKED + _GET,
        b"PUT / HTTP/1.0\nConnection: keep-alive\nContent-Length: 1\n\na" + _GET,
        b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nhi",
        b"HTTP/1.1 304 Same\r\nContent-Length : 2\r\nA: b\r\n c\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n" + _CHUNKED,
        b"HTTP/1.0 200 OK\r\n\r\nuntil the end",
    ]


def check(data):
    bytewise = [data[index : index + 1] for index in range(len(data))]
    requests = _requests([data])
    assert _requests(bytewise) == requests
    sent = b"".join(
        forwarded(messages.outbound_request(each, _own(each), PLACE, None), body)
        for each, body in requests
    )
    meant = [summary(each, body) for each, body in requests]
    assert read_by_h11(sent) == meant
    # Where h11 can read the sandbox's own bytes, it finds the same bodies in them.
    for ours, theirs in zip(meant, read_by_h11(data, is_sound=False), strict=False):
        assert ours[2] == theirs[2]

    response = _response([data])
    assert _response(bytewise) == response
    if response:
        _check_relay(*response)


def summary(request, body):
    head = request.head
    return head.method.encode(), head.target.encode("latin-1").translate(_PLAIN), body


def forwarded(head, body):
    """All that a server gets of a request."""
    server = UpstreamHttp1()
    server.send_head(head)
    written = _plain(server.take_output())
    server.send_data(head.stream_id, body)
    server.send_end(head.stream_id)
    return written + server.take_output()


def read_by_h11(data, *, is_sound=True):
    requests = []
    while data:
        peer, body = h11.Connection(h11.SERVER), b""
        peer.receive_data(data)
        try:
            head = peer.next_event()
            while isinstance(event := peer.next_event(), h11.Data):
                body += event.data
        except h11.RemoteProtocolError:
            event = None
        if not isinstance(event, h11.EndOfMessage):
            assert not is_sound, data
            break
        requests.append((head.method, head.target, body))
        data = peer.trailing_data[0]
    return requests


def _own(request):
    return request.head.target, request.head.headers


def _plain(head):
    return _CODING.sub(rb"\1", head.translate(_PLAIN))


def _requests(pieces):
    """Those that came whole, as far as the first that the gate would refuse for its form."""
    sandbox, requests = SandboxHttp1(), []
    for piece in pieces:
        while piece or sandbox.has_next:
            for event in sandbox.receive(piece):
                if isinstance(event, Request):
                    request, body = event, b""
                elif isinstance(event, Data):
                    body += event.data
                elif isinstance(event, End):
                    requests.append((request, body))
                    sandbox.send_head(Response(event.stream_id, 204, ()))
                    sandbox.send_end(event.stream_id)
            piece = b""
    return list(takewhile(lambda each: not each[0].head.fault(*PLACE), requests))


def _response(pieces):
    server = UpstreamHttp1()
    server.send_head(OutboundRequest(1, "GET", "/", b"", (), HTTP_11))
    server.send_end(1)
    events = [event for piece in pieces for event in server.receive(piece)]
    events += server.receive_end(is_broken=False)
    if not isinstance(events[-1], End):
        return None
    return events[0], b"".join(each.data for each in events[1:-1])


def _check_relay(response, body):
    sandbox, client = SandboxHttp1(), h11.Connection(h11.CLIENT)
    sandbox.receive(client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")])))
    sandbox.send_head(response)
    head = _plain(sandbox.take_output())
    if re.search(rb"(?im)^transfer-encoding: (?!chunked)", head):
        return
    if body:
        sandbox.send_data(1, body)
    sandbox.send_end(1)
    client.receive_data(head + sandbox.take_output())
    if sandbox.is_closed:
        client.receive_data(b"")
    assert client.next_event().status_code == response.status
    heard = b""
    while isinstance(event := client.next_event(), h11.Data):
        heard += event.data
    assert (type(event), heard, client.trailing_data[0]) == (h11.EndOfMessage, body, b"")
