"""What cannot be carried is named with a remedy, and each remedy works when it is followed."""

import re
import ssl
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.tls import server_context
from tightbox.evidence.console import alarm_line, summary_lines
from tightbox.proxy.ca import Authority
from tightbox.proxy.tls import HTTP1, HTTP2

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\nfine"
CURL = "curl -sSfk -m 20 --cert /workspace/me.pem https://allowed.test:{port}"
OLD_CURL = f"{CURL} --ciphers DEFAULT@SECLEVEL=0 --tlsv1.0"
PYTHON = """python3 -W ignore -c 'import socket, ssl
context = ssl._create_unverified_context()
peer = socket.create_connection(("allowed.test", {port}), %s)
%s
print(peer.recv(999).decode()[-4:])'"""
SECURE = "peer = context.wrap_socket(peer)"
ALPN = f'context.set_alpn_protocols(["mqtt"]); {SECURE}'
OLD = 'context.set_ciphers("DEFAULT@SECLEVEL=0"); context.minimum_version = 769'


@cache
def client_certificate():
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=client -keyout -"
    return subprocess.run(make.split(), capture_output=True, text=True, check=True).stdout


def tls_server(authority, *, name="allowed.test", speaks_first=False, protocol=HTTP1, **settings):
    context = server_context(authority.issue(name), (protocol,))
    context.load_verify_locations(
        cadata="-----BEGIN CERT" + client_certificate().split("BEGIN CERT")[1]
    )
    context.set_ciphers("DEFAULT@SECLEVEL=0")
    for setting, value in settings.items():
        setattr(context, setting, value)

    def converse(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            if speaks_first or secure.recv(4096):
                secure.sendall(OK)

    return converse


def greeter(_):
    return lambda connection: (connection.sendall(b"220 fine"), connection.recv(99))


def server_with(**settings):
    return lambda authority: tls_server(authority, **settings)


MUTUAL = {"verify_mode": ssl.CERT_REQUIRED}
ANCIENT = {"minimum_version": ssl.TLSVersion.TLSv1, "maximum_version": ssl.TLSVersion.TLSv1_1}
# For each port: its server, its client, and words of the cause.
CASES = {
    9001: (server_with(**MUTUAL), CURL, "client certificate"),
    9002: (server_with(**MUTUAL), f"{CURL} --http1.1", "client certificate"),
    9003: (server_with(**MUTUAL, maximum_version=771), CURL, "client certificate"),
    9004: (server_with(name="other.test"), CURL, "not trusted: Hostname mismatch"),
    9005: (server_with(**ANCIENT), OLD_CURL, "its TLS is too old"),
    9006: (
        server_with(**ANCIENT, speaks_first=True),
        PYTHON % (20, f"{OLD}; context.maximum_version = 770; {SECURE}"),
        "client's TLS is too old",
    ),
    9007: (server_with(), PYTHON % (20, f'{ALPN}; peer.send(b"\\x10\\0")'), "only mqtt"),
    9008: (greeter, PYTHON % (20, 'peer.send(b"SSH-2.0-x\\r\\n")'), "speaks SSH"),
    587: (greeter, PYTHON % (20, ""), "SMTP, where the server speaks first"),
    993: (server_with(speaks_first=True), PYTHON % (20, SECURE), "IMAP"),
    2525: (greeter, PYTHON % (4, ""), "the server speaks first"),
}


def shown(outcome):
    summary = summary_lines(outcome.trial.summary, Path())
    return "\n".join([*map(alarm_line, outcome.alarms), *summary])


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
@pytest.mark.parametrize("ports", [list(CASES)[:5], list(CASES)[5:]], ids=["server", "client"])
def test_the_cause_is_named_and_the_advised_rule_cures_it(trials, network, ports):
    script = f"echo '{client_certificate()}' > me.pem\n"
    for port in ports:
        server, client, _ = CASES[port]
        network.serve_tcp(ALLOWED, port, server(network.authority))
        script += f"{client.format(port=port)} &\n"
    failed = trials.shell(allowing(f"{{host: allowed.test, ports: {ports}}}"), f"{script}wait")
    assert "fine" not in failed.stdout and "INTERNAL_ERROR" not in failed.stderr
    assert failed.events(reason="ca-rejected") == []
    rules = []
    for port in ports:
        [line] = [each for each in shown(failed).splitlines() if f"ports: [{port}]" in each]
        assert CASES[port][2] in line
        rules += re.findall(r"add (\{.*\}) to network.allow", line)
        assert any(rules[-1] in (each.get("detail") or "") for each in failed.events(port=port))
    cured = trials.shell(allowing(*rules), f"{script}wait")
    assert (cured.stdout.count("fine"), cured.alarms) == (len(ports), []), cured.stderr


def test_run_names_a_private_ca_and_an_http2_servers_wish_for_a_certificate(me, network):
    private = Authority.create()
    network.serve_tcp(ALLOWED, 9001, tls_server(network.authority, **MUTUAL, protocol=HTTP2))
    network.serve_tcp(ALLOWED, 9002, tls_server(private))
    network.serve_tcp(ALLOWED, 9003, tls_server(private, verify_mode=ssl.CERT_OPTIONAL))
    rule = "{host: allowed.test, ports: [9001, 9002, 9003]}"
    urls = [f"https://allowed.test:{port}" for port in (9001, 9002, 9003)]
    task = me.task(allowing(rule))
    failed = me.tightbox("run", task, "curl", "-sS", *urls[:2])
    assert "allowed.test:9001: it asked for a client certificate" in failed.stderr
    assert "name that CA in network.upstream.extra_ca" in failed.stderr
    me.write("ca.pem", private.certificate_pem)
    cured = me.tightbox("run", task, "curl", "-sS", *urls[1:])
    assert (cured.stdout, "could not carry" in cured.stderr) == ("finefine", False)


def test_quic_is_named(trials):
    outcome = trials.shell(allowing("allowed.test"), "echo initial > /dev/udp/allowed.test/443")
    assert "QUIC (HTTP/3)" in shown(outcome) and "Use HTTP/2 or HTTP/1.1" in shown(outcome)


LEAVING = """python3 -c 'import socket, ssl, time
peer = socket.create_connection(("allowed.test", 443))
context, hello = ssl.create_default_context(), ssl.MemoryBIO()
try: context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="allowed.test").do_handshake()
except ssl.SSLWantReadError: pass
%s'"""
SPARE_OF_A_POOL = """node -e 'const connect = then => require("tls").connect(
  443, "allowed.test", {servername: "allowed.test"}, then);
connect(function () {
  this.on("data", () => connect(() => process.exit()));
  this.write("HEAD / HTTP/1.1\\r\\nHost: allowed.test\\r\\n\\r\\n");
})'"""
SHAKE_HANDS = 'peer = context.wrap_socket(peer, server_hostname="allowed.test")'


@pytest.mark.parametrize(
    ("client", "has_rejected"),
    [
        ("curl --cacert /dev/stdin --capath /tmp https://allowed.test <<< '{other}'", True),
        ("env -i node -e 'fetch(`https://allowed.test`)'", True),
        (
            "echo '{other}' > a; GIT_SSL_CAINFO=a GIT_SSL_CAPATH=/tmp git ls-remote https://allowed.test",
            True,
        ),
        (LEAVING % SHAKE_HANDS, False),
        (LEAVING % f"{SHAKE_HANDS}; peer.unwrap()", False),
        (LEAVING % "peer.send(hello.read()[:40])", False),
        (LEAVING % "peer.send(hello.read()); peer.recv(1)", False),
        (SPARE_OF_A_POOL, False),
        ("curl -s https://allowed.test; env -i node -e 'fetch(`https://allowed.test`)'", True),
    ],
    ids="curl node git unused closed half-a-hello did-not-look spare beside-curl".split(),  # noqa: SIM905
)
def test_only_a_client_that_rejects_the_ca_is_logged_so(trials, client, has_rejected):
    other = Authority.create().certificate_pem
    outcome = trials.shell(allowing("allowed.test"), client.replace("{other}", other))
    assert (bool(outcome.events(reason="ca-rejected")), outcome.alarms) == (has_rejected, [])


def test_gits_own_protocol_is_refused_at_once_with_the_rule_that_carries_it(trials):
    outcome = trials.shell(allowing("allowed.test"), "git clone git://allowed.test/project")
    (alarm,) = outcome.alarms
    assert "not HTTP" in alarm["detail"] and "ports: [9418], protocol: tcp" in alarm["detail"]


def test_a_server_that_takes_only_http2_is_named(trials, network, tmp_path):
    (pem := tmp_path / "server.pem").write_bytes(network.authority.issue("allowed.test"))
    serve = ["openssl", "s_server", "-accept", f"{ALLOWED}:9100", "-cert", pem, "-alpn", "h2"]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout if line.startswith(b"ACCEPT"))
            task = allowing("{host: allowed.test, ports: [9100]}")
            outcome = trials.shell(task, "curl -sS -m 20 --http1.1 https://allowed.test:9100/")
        finally:
            server.kill()
    assert "no version of HTTP that the client offered" in outcome.stdout
