"""Large, slow and endless transfers."""

import random
import time

import pytest

from tests.lab.memory import growth_of
from tests.lab.sizes import SHORT_LIMIT, sized
from tests.lab.trials import ALLOWING, TOKEN, allowing

MEBIBYTE = 2**20
HUGE = sized(128, 1024) * MEBIBYTE


@pytest.mark.timeout(400)
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_huge_body_passes_each_way_in_bounded_memory(trials, network, version):
    block = random.Random(1).randbytes(MEBIBYTE)

    def download(handler, _):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % HUGE)
        for _ in range(HUGE // MEBIBYTE):
            handler.wfile.write(block)

    network.https.routes["/download"] = download
    # One pipeline, whose reader starts late: the download must wait for the upload.
    script = f"""
        set -o pipefail
        curl -sSf {version} https://allowed.test/download |
            {{ sleep 2; curl -sSf {version} -T - https://allowed.test/discard; }}
    """
    with growth_of(trials) as growth:
        outcome = trials.shell(ALLOWING + TOKEN, script)
    assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
    assert [(seen.size, seen.complete) for seen in network.https.seen][-1] == (HUGE, True)
    assert outcome.events(type="response", response_bytes=HUGE, complete=True)
    assert growth.bytes < 64 * MEBIBYTE


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_slow_reader_gets_all_of_a_response_that_ends_by_closing(trials, network, version):
    def send(handler, _):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + bytes(9_000_000))
        handler.close_connection = True

    network.https.routes["/"] = send
    script = f"curl -sSf {version} https://allowed.test/ | {{ sleep 1; wc -c; }}"
    assert trials.shell(ALLOWING, script).stdout == "9000000\n"


def test_expect_continue_is_answered_at_once(trials, network):
    outcome = trials.shell(
        ALLOWING,
        "curl -sSv -m 10 --http1.1 --expect100-timeout 60 -H 'Expect: 100-continue' -d data "
        "https://allowed.test/",
    )
    assert "HTTP/1.1 100" in outcome.stderr
    assert [bytes(seen.body) for seen in network.https.seen] == [b"data"]


def test_the_idle_limit_spares_a_slow_stream_and_logs_a_silent_one(trials, network):
    def events(handler, seen):
        handler.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 45\r\n\r\n"
        )
        for number in range(5):
            time.sleep(SHORT_LIMIT * (2 if seen.path == "/silent" else 0.25))
            handler.wfile.write(b"data: %d\n\n" % number)

    network.https.routes["/"] = events
    outcome = trials.shell(
        allowing("allowed.test", idle_timeout=f"{SHORT_LIMIT}s"),
        "curl -sSN https://allowed.test/slow; curl -sSN https://allowed.test/silent",
    )
    assert (outcome.stdout.count("data:"), outcome.status != 0) == (5, True)
    assert len(outcome.events(type="limit", limit="idle", severity="notice")) == 1
    assert [event["complete"] for event in outcome.events(type="response")] == [True, False]
