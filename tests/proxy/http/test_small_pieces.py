"""Input in very many pieces does not make one step of the worker long."""

import h11
import pytest
from h11._readers import ChunkedReader
from h11._receivebuffer import ReceiveBuffer

from tightbox.proxy.http.driver import MAX_SLICE, Slices
from tightbox.proxy.http.http1 import JoinedChunks


def test_the_chunks_that_have_come_are_read_as_one():
    read, buffer = JoinedChunks(ChunkedReader()), ReceiveBuffer()
    buffer += b"1\r\na\r\n" * 100 + b"2\r\nb"
    assert (read(buffer).data, read(buffer)) == (b"a" * 100 + b"b", None)
    buffer += b"c\r\n0\r\n\r\nGET"
    assert (read(buffer).data, read(buffer), bytes(buffer)) == (b"c", h11.EndOfMessage(), b"GET")


def test_the_chunks_before_a_malformed_one_are_still_given():
    read, buffer = JoinedChunks(ChunkedReader()), ReceiveBuffer()
    buffer += b"1\r\na\r\nnot a size\r\n"
    assert read(buffer).data == b"a"
    with pytest.raises(h11.ProtocolError):
        read(buffer)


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
