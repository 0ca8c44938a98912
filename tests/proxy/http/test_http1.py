"""The HTTP/1 endpoints, with no I/O."""

import pytest

from tightbox.netpolicy.decision import Reason
from tightbox.proxy.http.events import HTTP_11, Broken, Cause, Data, End, OutboundRequest, Response
from tightbox.proxy.http.http1 import SandboxHttp1, UpstreamHttp1
from tightbox.proxy.http.http1_parser import MAX_UNPARSED

PUT, CHUNKED = b"PUT / HTTP/1.1\r\n", b"Transfer-Encoding: chunked\r\n"
NEXT = b"GET /next HTTP/1.1\r\n\r\n"
FEEDING = pytest.mark.parametrize("step", [1, 2, 3, 999], ids="by {}".format)


def fed(endpoint, data, step):
    pieces = (data[start : start + step] for start in range(0, len(data), step))
    return [event for piece in pieces for event in endpoint.receive(piece)]


def asked(method="GET", headers=()):
    server = UpstreamHttp1()
    server.send_head(OutboundRequest(1, method, "/", b"", headers, HTTP_11))
    return server


@FEEDING
@pytest.mark.parametrize(
    ("data", "method", "target", "body"),
    [
        (b"VERSION-CONTROL /a HTTP/1.1\r\n\r\n", "VERSION-CONTROL", "/a", b""),
        (b"\r\nget /?q=\xc3\xa9 HTTP/1.1\r\n\r\n", "get", "/?q=\xc3\xa9", b""),
        (b"OPTIONS * HTTP/1.1\r\n\r\n", "OPTIONS", "*", b""),
        (b"GET HTTP://a.test:80 HTTP/1.1\r\n\r\n", "GET", "/", b""),
        (b"PUT / HTTP/1.1\nContent-Length: 2 \nCookie: a=\x01\n\nhi", "PUT", "/", b"hi"),
        (
            PUT + b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na",
            "PUT",
            "/",
            b"a",
        ),
        (
            PUT + CHUNKED + b"\r\n04 \r\n\r\n\r\n\r\n1;a=b\r\nc\r\n0\r\nA: 1\r\n\r\n",
            "PUT",
            "/",
            b"\r\n\r\nc",
        ),
    ],
)
def test_an_unusual_request_ends_where_it_should(data, method, target, body, step):
    sandbox = SandboxHttp1()
    request, *parts, end = fed(sandbox, data + NEXT, step)
    head = request.head
    assert (head.method, head.target, head.well_framed) == (method, target, True)
    assert (b"".join(each.data for each in parts), type(end)) == (body, End)
    sandbox.send_head(Response(1, 204, ()))
    sandbox.send_end(1)
    assert sandbox.has_next
    assert sandbox.receive(b"")[0].head.target == "/next"


@FEEDING
@pytest.mark.parametrize(
    "head",
    [
        PUT + b"Content-Length: 1\r\nContent-Length: 1\r\n",
        PUT + b"Content-Length: 1\r\n" + CHUNKED,
        PUT + CHUNKED * 2,
        PUT + b"Content-Length: 1\r\nConnection: Content-Length\r\n",
        PUT + CHUNKED + b"Connection: keep-alive, transfer-encoding\r\n",
        *(
            PUT + b"Content-Length: %b\r\n" % each
            for each in (b"01", b"+1", b"1, 1", b"", b"9" * 20)
        ),
        *(PUT + b"Transfer-Encoding: %b\r\n" % each for each in (b"gzip", b"\x0bchunked", b"")),
        PUT + b"Transfer-Encoding:\r\n chunked\r\n",
        PUT + b"Content-Length : 1\r\n",
        PUT + b"A: b\rContent-Length: 1\r\n",
        PUT + b"A: \0\r\n",
        b"PUT / HTTP/1.0\r\n" + CHUNKED,
        b"PUT /\x01 HTTP/1.1\r\n",
    ],
)
def test_nothing_is_parsed_behind_a_head_with_two_readings(head, step):
    sandbox = SandboxHttp1()
    (request,) = fed(sandbox, head + b"\r\n" + NEXT, step)
    assert (request.head.well_framed, sandbox.take_unread()) == (False, NEXT)


@pytest.mark.parametrize("start", [b"", b"\r\n1;", b"\r\n0\r\n", b"\r\n0\r\n\r\n"])
def test_heads_size_lines_trailers_and_pipelines_are_bounded(start):
    filler = b"a" * 9 if start.endswith(b";") else b"A: bcde\r\n"
    data = PUT + CHUNKED + start + filler * (MAX_UNPARSED // 8)
    assert fed(SandboxHttp1(), data, 4096)[-1].reason is Reason.OVER_LIMIT


@pytest.mark.parametrize(
    ("method", "answer", "is_reused"),
    [
        ("GET", b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na", True),
        ("HEAD", b"HTTP/1.1 200\r\nContent-Length: 1\r\n\r\n", True),
        ("GET", b"HTTP/1.0 204 OK\r\nConnection: Keep-Alive\r\n\r\n", True),
        ("GET", b"HTTP/1.0 204 OK\r\n\r\n", False),
        ("GET", b"HTTP/1.1 204 OK\r\nConnection: a, Close\r\n\r\n", False),
        ("GET", b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\naHTTP/1.1 200 OK\r\n\r\n", False),
    ],
)
def test_a_connection_is_reused_only_after_a_clean_end(method, answer, is_reused):
    server = asked(method)
    server.send_end(1)
    assert server.receive(answer)[-1] == End(1)
    server.release(1)
    assert server.has_room == is_reused


def test_a_connection_with_half_a_request_on_it_is_not_reused():
    server = asked("PUT", ((b"content-length", b"2"),))
    assert server.receive(b"HTTP/1.1 204 OK\r\n\r\n")[-1] == End(1)
    server.release(1)
    assert server.is_closed


@pytest.mark.parametrize("body", [b"a", b"abc"])
def test_a_body_that_belies_its_head_is_not_written(body):
    server = asked("PUT", ((b"content-length", b"2"),))

    def send():
        server.send_data(1, body)
        server.send_end(1)

    with pytest.raises(RuntimeError):
        send()
    assert (server.take_output(), server.is_closed) == (b"", True)


@pytest.mark.parametrize(("is_broken", "last"), [(False, End(1)), (True, Broken(1, Cause.FAILED))])
def test_only_an_orderly_close_ends_a_body_of_unstated_length(is_broken, last):
    server = asked()
    assert server.receive(b"HTTP/1.1 200 OK\r\n\r\nhi")[1:] == [Data(1, b"hi")]
    assert server.receive_end(is_broken=is_broken) == [last]
