"""What a sandbox can make the shared worker spend on its mocks and its recording."""

import gzip
import json
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from tests.lab.boxes import output
from tests.lab.memory import growth_of
from tests.proxy.mocks.calling import get, make
from tightbox.netpolicy.mocks.har import Recorded
from tightbox.netpolicy.mocks.match import Conditions
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.mocks.spec import FixedReply
from tightbox.netpolicy.urls import request_for

MIB = 1024 * 1024
# Each client asks 90 times in one write, and reads only until the first response begins.
DEAF_CLIENTS = r"""
import socket
def frame(kind, flags, stream, payload):
    return (len(payload) << 48 | kind << 40 | flags << 32 | stream).to_bytes(9, "big") + payload
for path in (b"/file", b"/items"):
    head = b"\x82\x86\x04" + bytes([len(path)]) + path + b"\x01\x09shop.test"
    streams = b"".join(frame(1, 5, 2 * n + 1, head) for n in range(90))
    for message in (
        b"GET %s HTTP/1.1\r\nHost: shop.test\r\n\r\n" % path * 90,
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"") + streams,
    ):
        with socket.create_connection(("shop.test", 80), 60) as connection:
            connection.sendall(message)
            seen = 0
            while seen < 4096:
                try:
                    seen += len(connection.recv(4096)) or 4096
                except ConnectionResetError:
                    break
"""


def large_mocks(folder):
    (folder / "large.bin").write_bytes(bytes(range(256)) * (2 * MIB // 256))
    (folder / "items.json").write_text(json.dumps([{"text": "x" * MIB}] * 3))
    return f"""
    mocks:
      - {{host: shop.test, path: /mocked}}
      - {{host: shop.test, path: /file, file: {folder}/large.bin}}
      - {{host: shop.test, path: /items, collection: {{file: {folder}/items.json}}}}
    """


def test_replies_that_are_not_read_do_not_pile_up_in_the_worker(trials, tmp_path):
    with growth_of(trials) as growth:
        outcome = trials.python(large_mocks(tmp_path), DEAF_CLIENTS)
    assert outcome.status == 0, outcome.stderr
    assert len(outcome.events(path="/items")) > 90
    assert growth.bytes < 200 * MIB


def test_a_demanding_client_gets_whole_replies_and_its_trial_stays_valid(boxes, tmp_path):
    pipeline = r"""
        import socket
        for path in (b"/mocked", b"/refused"):
            with socket.create_connection(("shop.test", 80), 60) as connection:
                connection.sendall(b"GET %s HTTP/1.1\r\nHost: shop.test\r\n\r\n" % path * 300)
                connection.shutdown(socket.SHUT_WR)
                print(connection.makefile("rb").read().count(b"HTTP/1.1 "))
    """
    with boxes.new(large_mocks(tmp_path)) as box:
        # Together these are more than a trial may have waiting in the proxy.
        parallel = "curl -sSf --parallel --parallel-max 70 'https://shop.test/file?[1-70]' | wc -c"
        assert int(output(box, parallel)) == 140 * MIB
        assert int(output(box, "curl -sSf 'http://shop.test/file?[1-2]' | wc -c")) == 4 * MIB
        assert output(box, ["python3", "-c", textwrap.dedent(pipeline)]) == "300\n300\n"
        # Each method that overrides a request's own is judged with the whole body.
        queries = ("&".join(f"_method={m}" for m in each) for each in (["PUT"] * 99, "ABC"))
        answers = make(box, *(get(f"http://shop.test/mocked?{each}") for each in queries))
        assert [each.status for each in answers] == [200, 400]


def test_json_of_too_many_values_is_not_parsed_for_a_match():
    wanted = Conditions(json='{"a": 1}')
    assert wanted.fit_body(b'{"a": 1, "b": "%s"}' % (b"x" * 8 * MIB), {}) is True
    assert wanted.fit_body(b'{"a": 1, "b": [%s0]}' % (b"[]," * 150_000), {}) is None


@pytest.mark.parametrize("coding", [b"identity", b"gzip"])
def test_a_body_far_longer_than_the_recorded_one_is_not_compared(coding):
    sent = replace(request_for("POST", "https://shop.test/"), has_body=True, body=b"[1]")
    recording = Recording(Path(), "one list", lambda: [Recorded(sent, FixedReply())])

    def find(spaces):
        body = b"[1]" + b" " * spaces
        body = gzip.compress(body) if coding == b"gzip" else body
        return recording.find(replace(sent, body=body, headers=((b"content-encoding", coding),)))

    assert (find(1000), find(MIB)) == (0, "it was recorded with another body")
