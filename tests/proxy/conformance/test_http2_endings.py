"""HTTP/2 servers and clients that leave, or turn requests away, while others are under way."""

import json
import os
import subprocess
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.lab.parsers import parsers_of
from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED, require_lab
from tightbox.audits.lab.tls import server_context
from tightbox.proxy.tls import HTTP1

TASK = allowing("allowed.test:8443", "allowed.test")
URL = "https://allowed.test:8443"
SIZE = 50_000
SERVER = """
const [pem, address, size, terms] = JSON.parse(process.argv[1]);
const settings = {maxConcurrentStreams: terms.streams ?? 100};
const options = {key: pem, cert: pem, settings, maxSendHeaderBlockLength: 2 ** 18};
const server = require("http2").createSecureServer(options);
const refused = new Set();
server.on("session", session => {
  let count = 0;
  session.on("error", () => {}).on("stream", (stream, head) => {
    const path = head[":path"];
    stream.on("error", () => {});
    if (terms.refuses && !refused.has(path)) return refused.add(path), stream.close(7);
    if (++count == terms.requests) session.goaway(0, stream.id);
    if (count == terms.dies) setTimeout(() => process.exit(), 300);
    stream.respond({"content-length": size, ...terms.headers});
    stream.write("x");
    const end = () => stream.destroyed || stream.end("x".repeat(size - 1));
    if (!terms.dies) setTimeout(end, terms.wait ?? 20);
  });
});
server.listen(8443, address, () => console.log());
"""


@pytest.fixture
def serve(network):
    def start(**terms):
        require_lab()
        given = json.dumps([network.authority.issue("allowed.test").decode(), ALLOWED, SIZE, terms])
        server = subprocess.Popen(["node", "-e", SERVER, given], stdout=subprocess.PIPE)
        network.running.enter_context(server)
        network.running.callback(server.kill)
        assert server.stdout.readline()

    return start


def fetch(trials, count, options=""):
    report = "'%{exitcode} %{size_download}\\n'"
    script = f"curl -sf -m 60 {options} -w {report} -o /dev/null '{URL}/[1-{count}]'"
    outcome = trials.shell(TASK, script)
    assert not outcome.alarms
    return Counter(outcome.stdout.splitlines())


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ({"requests": 1}, ""),
        ({"requests": 25}, "-Z"),
        ({"requests": 25, "streams": 12}, "-Z"),
        ({"refuses": True}, ""),
    ],
    ids=["each its last", "in parallel", "with some queued", "refused once"],
)
def test_every_download_arrives(trials, serve, terms, options):
    serve(**terms)
    count = 40 if options else 4
    assert fetch(trials, count, options) == {f"0 {SIZE}": count}


def test_connections_that_a_server_has_left_do_not_pile_up(trials, network, serve):
    held = []

    def count(handler, _):
        broker = trials.supervisor.broker_pid
        held.append(
            sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in (broker, *parsers_of(broker)))
        )
        handler.reply(b"")

    network.https.routes["/"] = count
    serve(requests=1)
    counting = "https://allowed.test/"
    trials.shell(TASK, f"curl -sS {URL}/ {counting} '{URL}/[1-12]' {counting}")
    assert held[1] - held[0] < 6


def test_a_server_that_dies_with_requests_queued_fails_only_those(trials, serve):
    serve(streams=12, dies=12)
    endings = fetch(trials, 30, "-Z")
    assert endings.total() == 30
    assert not any(ending.startswith(("0 ", "28 ")) for ending in endings), endings


def test_a_client_that_says_goodbye_still_gets_its_response(trials, serve):
    serve(wait=300)
    script = f"""
        const session = require("http2").connect("{URL}");
        let size = 0;
        session.request().on("response", () => session.close())
          .on("data", data => size += data.length).on("close", () => console.log(size));
    """
    assert trials.run(TASK, ["node", "-e", script]).stdout == f"{SIZE}\n"


def test_spaces_around_a_value_and_a_long_head_pass(trials, serve):
    serve(headers={"x-spaced": "a ", "x-long": "a" * 70_000})
    assert fetch(trials, 1, "-H 'Authorization: Bearer '") == {f"0 {SIZE}": 1}


@pytest.mark.parametrize("pause", [0, 0.3])
def test_an_upload_that_is_answered_early_raises_no_alarm(trials, network, pause):
    context = server_context(network.authority.issue("allowed.test"), (HTTP1,))

    def refuse(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            secure.recv(4096)
            secure.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\n")
            secure.settimeout(0.01)
            deadline = time.monotonic() + pause
            while time.monotonic() < deadline:
                with suppress(TimeoutError):
                    secure.recv(65536)
            secure.settimeout(30)
            secure.sendall(b"no")
            while secure.recv(65536):
                pass

    network.serve_tcp(ALLOWED, 8443, refuse)
    upload = f"curl -s --http2 -m 30 -w '%{{http_code}} ' -o /dev/null -T up {URL}/"
    outcome = trials.shell(TASK, f"head -c 20M /dev/zero > up; {upload}; {upload}")
    assert (outcome.stdout, outcome.alarms) == ("413 413 ", [])
