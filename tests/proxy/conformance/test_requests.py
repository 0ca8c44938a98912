"""Allowed and mocked requests work, in every form that ordinary clients send them."""

import hashlib
import json
import threading

import pytest

from tests.lab.trials import ALLOWING, TOKEN, allowing
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.proxy.ca import Authority
from tightbox.proxy.tls import HTTP1, HTTP2

VERSIONS = pytest.mark.parametrize("version", ["--http1.1", "--http2"])


@pytest.mark.parametrize(
    "request_",
    [
        "http://allowed.test/a",
        "--http1.0 http://allowed.test/a",
        "--http2 http://allowed.test/a",
        "--http1.1 https://allowed.test/a",
        "--http2 https://allowed.test/a",
    ],
)
def test_an_allowed_request_arrives_and_is_logged(trials, network, request_):
    outcome = trials.shell(ALLOWING, f"curl -sSf {request_}")
    assert outcome.stdout == "hello from allowed.test/a\n"
    (event,) = outcome.events(type="http")
    assert (event["verdict"], event["rule"], event["path"]) == ("allowed", "network.allow[0]", "/a")
    (response,) = outcome.events(type="response", request=event["seq"])
    assert (response["status"], response["complete"]) == (200, True)
    assert not outcome.alarms
    assert "upgrade" not in network.allowed_saw[0].headers


def test_http2_is_spoken_end_to_end_where_the_server_offers_it(trials, network):
    server = network.serve(ALLOWED, 8443, protocols=(HTTP2, HTTP1))
    outcome = trials.shell(
        allowing("allowed.test:8443"),
        "head -c 3000000 /dev/zero | curl -sSf -T - https://allowed.test:8443/up",
    )
    assert outcome.stdout == "hello over HTTP/2\n"
    assert [(seen.version, len(seen.body)) for seen in server.seen] == [("HTTP/2", 3_000_000)]


def test_many_requests_share_one_upstream_connection_and_one_look_up(trials, network):
    outcome = trials.shell(ALLOWING, "curl -sSf --http1.1 'https://allowed.test/[1-20]'")
    assert len(outcome.stdout.splitlines()) == len(outcome.events(type="http")) == 20
    assert network.https.connections == 1
    assert len(network.resolver.names) <= 2  # A and AAAA


def test_parallel_http2_requests_each_get_their_own_answer(trials, network):
    outcome = trials.shell(ALLOWING, "curl -sSfZ 'https://allowed.test/[1-30]'")
    assert set(outcome.stdout.splitlines()) == {
        f"hello from allowed.test/{n}" for n in range(1, 31)
    }


@VERSIONS
@pytest.mark.parametrize("size", [10, 5_000_000])
@pytest.mark.parametrize("upload", ["-T data", "-T - < data", "--data-binary @data"])
def test_an_upload_arrives_whole(trials, network, version, size, upload):
    outcome = trials.shell(
        ALLOWING + TOKEN,
        f"""
        head -c {size} /dev/urandom > data
        curl -sSf {version} https://allowed.test/up {upload} > /dev/null && sha256sum < data
        """,
    )
    (seen,) = network.https.seen
    assert outcome.stdout.split()[0] == hashlib.sha256(seen.body).hexdigest()


@VERSIONS
def test_a_large_download_arrives_whole(trials, network, version):
    body = bytes(range(256)) * 200_000
    network.https.routes["/big"] = lambda handler, _: handler.reply(body)
    outcome = trials.shell(ALLOWING, f"curl -sSf {version} https://allowed.test/big | sha256sum")
    assert outcome.stdout.split()[0] == hashlib.sha256(body).hexdigest()


@VERSIONS
def test_a_response_is_streamed(trials, network, version):
    first_part_was_read = threading.Event()

    def in_two_parts(handler, _):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\none\n\r\n")
        last = b"two\n" if first_part_was_read.wait(10) else b"bad\n"
        handler.wfile.write(b"4\r\n" + last + b"\r\n0\r\nX-Sum: 1\r\n\r\n")

    def acknowledge(handler, _):
        first_part_was_read.set()
        handler.reply(b"")

    network.https.routes |= {"/stream": in_two_parts, "/read": acknowledge}
    outcome = trials.shell(
        ALLOWING,
        f"""
        curl -sSfN {version} https://allowed.test/stream |
            {{ read line; echo $line; curl -sS https://allowed.test/read; cat; }}
        """,
    )
    assert (outcome.stdout, outcome.stderr) == ("one\ntwo\n", "")


@VERSIONS
@pytest.mark.parametrize(
    "raw",
    [
        b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nbody",
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
        b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody",
    ],
    ids=["ended-by-close", "early-hints"],
)
def test_less_usual_responses_arrive(trials, network, version, raw):
    def send(handler, _):
        handler.wfile.write(raw)
        handler.close_connection = True

    network.https.routes["/"] = send
    outcome = trials.shell(ALLOWING, f"curl -sSf {version} https://allowed.test/")
    assert (outcome.status, outcome.stdout) == (0, "body")


@VERSIONS
def test_a_response_that_is_cut_short_fails_and_is_logged_so(trials, network, version):
    def cut_short(handler, _):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
        handler.close_connection = True

    network.https.routes["/"] = cut_short
    outcome = trials.shell(ALLOWING, f"curl -sSf {version} https://allowed.test/")
    assert outcome.status != 0
    assert outcome.events(type="response", status=200, complete=False)


@VERSIONS
def test_head_has_no_body(trials, network, version):
    urls = "https://allowed.test/a https://allowed.test/b https://evil.test/ https://evil.test/"
    outcome = trials.shell(ALLOWING, f"curl -sSI {version} {urls} | grep ^HTTP | cut -d' ' -f2")
    assert outcome.stdout.split() == ["200", "200", "403", "403"]


def test_an_address_that_a_rule_names_is_reached_on_any_port(trials, network):
    server = network.serve(ALLOWED, 8080)
    outcome = trials.shell(allowing(f"{ALLOWED}:8080"), f"curl -sSf https://{ALLOWED}:8080/")
    assert outcome.status == 0
    assert len(server.seen) == 1


def test_a_mock_is_answered_with_no_look_up(trials, network):
    outcome = trials.shell(
        """
        mocks:
          - {host: api.test, method: POST, path: /open, status: 201, json: {id: 7}}
        """,
        "curl -sS -w '\\n%{http_code} %{content_type}' -d x https://api.test/open",
    )
    body, status = outcome.stdout.splitlines()
    assert (json.loads(body), status) == ({"id": 7}, "201 application/json")
    assert outcome.events(type="http", verdict="mocked", rule="mocks[0]")
    assert not network.looked_up
    assert not outcome.alarms


@pytest.mark.parametrize("fault", ["unknown-ca", "other-name"])
def test_an_upstream_that_fails_verification_gets_no_request(trials, network, fault):
    options = (
        {"authority": Authority.create()}
        if fault == "unknown-ca"
        else {"certificate_for": "other.test"}
    )
    server = network.serve(ALLOWED, 8443, **options)
    outcome = trials.shell(allowing("allowed.test:8443"), "curl -sSi https://allowed.test:8443/")
    assert " 502" in outcome.stdout
    assert "certificate is not trusted" in outcome.stdout
    assert (server.connections, server.seen) == (1, [])
    assert outcome.events(type="response", complete=False)


@pytest.mark.parametrize(
    ("addresses", "cause"), [([], "could not be resolved"), ([ALLOWED], "Connection refused")]
)
def test_an_unreachable_upstream_is_explained(trials, network, addresses, cause):
    network.records["allowed.test"] = addresses
    outcome = trials.shell(allowing("allowed.test:81"), "curl -sS http://allowed.test:81/")
    assert cause in outcome.stdout
    assert not outcome.alarms


def test_each_trial_has_its_own_authority_and_never_its_key(trials):
    script = "sed '/END CERT/q' $SSL_CERT_FILE; grep -rl 'PRIVATE KEY' /etc /root /tmp /run >&2"
    first, second = (trials.shell("", script) for _ in range(2))
    assert "BEGIN CERTIFICATE" in first.stdout
    assert first.stdout != second.stdout
    assert first.stderr == ""


@pytest.mark.parametrize(
    ("target", "logged"),
    [
        ("/a?token=hunter2&hunter3", "/a?token=[redacted]&[redacted]"),
        ("/a?hunter2==", "/a?[redacted]"),
        ("/a;session=hunter2/b", "/a;[redacted]/b"),
    ],
)
def test_parameter_values_are_not_logged(trials, network, target, logged):
    outcome = trials.shell(ALLOWING, f"curl -sSf 'https://allowed.test{target}'")
    assert network.https.seen[0].path == target
    assert outcome.events(type="http")[0]["path"] == logged
    assert "hunter" not in (outcome.folder / "events.jsonl").read_text()


def test_a_password_in_a_refused_target_is_not_logged(trials):
    target = "https://me:hunter2@evil.test/"
    outcome = trials.shell("", f"curl -sS --request-target {target} https://evil.test/")
    assert outcome.events(type="http")[0]["path"] == "https://[redacted]@evil.test/"


def test_a_client_that_half_closes_gets_its_response(trials, network):
    outcome = trials.python(
        ALLOWING,
        r"""
        import socket
        connection = socket.create_connection(("allowed.test", 80), timeout=10)
        connection.sendall(b"GET /a HTTP/1.1\r\nHost: allowed.test\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)
        print(connection.makefile().read())
        """,
    )
    assert "hello from allowed.test/a" in outcome.stdout


def test_a_burst_of_look_ups_is_answered_and_logged_whole(trials, network):
    # More than a socket holds by default, and fewer than under the usual `rmem_max`.
    source = r"""
        import socket
        query = b"\0\1\1\0\0\1\0\0\0\0\0\0\7allowed\4test\0\0\1\0\1"
        askers = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(400)]
        resolver = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
        for asker in askers:
            asker.sendto(query, (resolver, 53))
        for asker in askers:
            asker.settimeout(20)
            asker.recv(512)
    """
    assert not trials.python(ALLOWING, source).alarms
