"""Input in very many pieces does not make one step of the worker long."""

from tightbox.proxy.http.driver import MAX_SLICE, Slices
from tightbox.proxy.http.events import Broken, Cause, Data, End
from tightbox.proxy.http.http1 import SandboxHttp1

CHUNKED = b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def test_the_chunks_that_have_come_are_read_as_one():
    sandbox = SandboxHttp1()
    sandbox.receive(CHUNKED)
    assert sandbox.receive(b"1\r\na\r\n" * 100 + b"2\r\nb") == [Data(1, b"a" * 100 + b"b")]
    assert sandbox.receive(b"c\r\n0\r\n\r\nGET") == [Data(1, b"c"), End(1)]
    assert sandbox.take_unread() == b"GET"


def test_the_chunks_before_a_malformed_one_are_still_given():
    _, *events = SandboxHttp1().receive(CHUNKED + b"1\r\na\r\nnot a size\r\n")
    assert events == [Data(1, b"a"), Broken(1, Cause.MALFORMED)]


def test_slices_grow_while_frames_are_cheap_and_shrink_at_once_when_not():
    slices = Slices()
    first = slices.size
    for _ in range(10):
        slices.took(10, 0)
    assert slices.size == first < MAX_SLICE
    for _ in range(10):
        slices.took(slices.size, 0.001)
    assert slices.size == MAX_SLICE
    slices.took(slices.size, 1.0)
    assert slices.size < 512
