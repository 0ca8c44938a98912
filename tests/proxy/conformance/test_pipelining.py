"""Requests that are sent without waiting for earlier answers, as apt sends them."""

import hashlib
import re

import pytest

from tests.lab.trials import ALLOWING, TOKEN, allowing

SEND_AT_ONCE = """
import socket, ssl
connection = socket.create_connection(("allowed.test", {port}), 20)
if {port} == 443:
    context = ssl.create_default_context()
    connection = context.wrap_socket(connection, server_hostname="allowed.test")
connection.sendall({requests!r})
while heard := connection.recv(65536):
    print(heard.decode(), end="")
"""


def request(line, *headers, body=""):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: allowed.test", *headers, "", body])


def pipeline(trials, task, port, *requests):
    text = "".join([*requests, request("GET /last", "Connection: close")])
    return trials.python(task, SEND_AT_ONCE.format(port=port, requests=text.encode()))


def test_apt_fetches_several_files_from_one_server(trials, network):
    paths = [f"/{number}.deb" for number in range(12)]
    files = ""
    for path in paths:
        digest = hashlib.sha256(f"hello from allowed.test{path}\n".encode()).hexdigest()
        files += f" http://allowed.test{path} /tmp{path} SHA256:{digest}"
    helper = "/usr/lib/apt/apt-helper -o APT::Sandbox::User=root"
    outcome = trials.shell(ALLOWING, f"{helper} download-file {files}")
    assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
    assert [seen.path for seen in network.http.seen] == paths
    assert network.http.connections == 1


@pytest.mark.parametrize("port", [80, 443])
def test_each_is_judged_and_answered_in_its_order(trials, network, port):
    def in_chunks(handler, _):
        handler.wfile.write(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n"
        )

    for server in (network.http, network.https):
        server.routes["/chunks"] = in_chunks
        server.routes["/empty"] = lambda handler, _: handler.reply(b"", 204)
    task = allowing("allowed.test", deny="[{host: allowed.test, paths: [/denied]}]")
    outcome = pipeline(
        trials,
        task + "mocks: [{host: allowed.test, path: /mocked, status: 202}]",
        port,
        *(request("GET /first"), request("HEAD /head"), request("GET /chunks")),
        *(request("GET /denied"), request("POST /post", "Content-Length: 4", body="body")),
        *(request("GET /empty"), request("GET /mocked")),
    )
    statuses = re.findall(r"HTTP/1.1 (\d+)", outcome.stdout)
    assert statuses == ["200", "200", "200", "403", "200", "204", "202", "200"]
    assert re.findall(r"hello from allowed.test/(\w+)", outcome.stdout) == ["first", "post", "last"]
    sent = ["/first", "/head", "/chunks", "/post", "/empty", "/last"]
    assert [seen.path for seen in network.allowed_saw] == sent
    assert [each["path"] for each in outcome.events(type="http", verdict="allowed")] == sent


def test_a_long_pipeline_is_answered_whole(trials, network):
    outcome = pipeline(trials, ALLOWING, 80, *(request(f"GET /{n}") for n in range(300)))
    assert re.findall(r"allowed.test/(\d+)", outcome.stdout) == [str(n) for n in range(300)]


def test_nothing_follows_an_answer_that_closes_the_connection(trials, network):
    network.http.routes["/bye"] = lambda handler, _: handler.reply(
        b"bye", 200, [("Connection", "close")]
    )
    outcome = pipeline(trials, ALLOWING, 80, request("GET /bye"))
    assert outcome.stdout.endswith("bye")
    assert [seen.path for seen in network.http.seen] == ["/bye"]


def test_a_304_has_no_body_whatever_its_head_says(trials, network):
    head = b"HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n"
    network.http.routes["/same"] = lambda handler, _: handler.wfile.write(head)
    outcome = pipeline(trials, ALLOWING, 80, request("GET /same"))
    assert outcome.stdout.startswith(head.decode() + "HTTP/1.1 200")


@pytest.mark.parametrize(
    ("port", "unreached", "leaks"),
    [
        (443, request("GET /", "Authorization: Bearer KEY") * 3, False),
        (80, request("GET /", "Authorization: Bearer KEY"), True),
        (443, request("GET /?KEY"), True),
        (443, request("POST /", "Content-Length: 200", body="X-Note: KEY"), True),
        (443, request("GET /", "Authorization: Bearer GITHUB_TOKEN"), True),
    ],
    ids=["its own use", "no TLS", "url", "body", "another host's"],
)
def test_a_request_that_is_never_reached_leaks_only_what_it_would_have(
    trials, network, port, unreached, leaks
):
    requests = (request("GET /", "Connection: close") + unreached).encode()
    source = SEND_AT_ONCE.format(port=port, requests=requests).replace(
        repr(requests), f"re.sub(b'KEY|GITHUB_TOKEN', lambda m: os.environb[m[0]], {requests!r})"
    )
    own = "  - {name: model, kind: openai, env: KEY, use_at: [allowed.test]}"
    outcome = trials.python(ALLOWING + TOKEN + own, "import os, re" + source)
    assert len(network.allowed_saw) == 1
    assert bool(outcome.alarms) == bool(outcome.events(type="leak")) == leaks
