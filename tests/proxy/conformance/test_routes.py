"""Other ways to a server: raw TCP, IPv6 and an upstream proxy. And looking offline."""

import asyncio
import socket
import subprocess
import threading

import asyncssh
import pytest

from tests.lab.callers import eventually
from tests.lab.network import PRIVATE, PRIVATE_IPV6
from tests.lab.trials import TOKEN, allowing
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN
from tightbox.sandboxes.errors import SandboxError

TCP_RULE = "{host: allowed.test, ports: 2222, protocol: tcp}"
PROXY = f"proxy: http://{PRIVATE}:3128, proxy_auth_from_env: PROXY_LOGIN"


@pytest.fixture
def ssh_server(network):
    class Open(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def shout(process):
        process.stdout.write((await process.stdin.read()).upper())
        process.exit(3)

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        options = {"server_host_keys": [key], "process_factory": shout, "gss_host": None}
        return await asyncssh.listen(ALLOWED, 2222, server_factory=Open, **options)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield
    loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


@pytest.fixture
def corporate_proxy(network, tmp_path, monkeypatch):
    """A real proxy that wants a login. Gives what it logged."""
    log = tmp_path / "proxy.log"
    (tmp_path / "proxy.conf").write_text(
        f"Listen {PRIVATE}\nPort 3128\nBasicAuth alice made-up\nLogLevel Connect\n"
    )
    monkeypatch.setenv("PROXY_LOGIN", "alice:made-up")
    with log.open("w") as output:
        process = subprocess.Popen(
            ["tinyproxy", "-d", "-c", tmp_path / "proxy.conf"], stdout=output
        )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((PRIVATE, 3128)) == 0

    assert eventually(is_listening)
    yield lambda: [
        line.split("): ")[1] for line in log.read_text().splitlines() if "Request (" in line
    ]
    process.kill()
    process.wait()


def test_ssh_works_under_a_tcp_rule_and_nowhere_else(trials, network, ssh_server):
    ssh = "ssh -o StrictHostKeyChecking=no -o LogLevel=error"
    outcome = trials.shell(
        allowing(TCP_RULE),
        f"echo hello | {ssh} -p 2222 allowed.test shout; echo $?; {ssh} evil.test; echo $?",
    )
    assert outcome.stdout.split() == ["HELLO", "3", "255"]
    (opened,) = outcome.events(type="tcp", verdict="allowed", inspected=False)
    assert outcome.events(type="response", request=opened["seq"])[0]["request_bytes"] > 1000
    assert not network.forbidden_saw


def test_a_tcp_rule_lets_the_server_speak_first_and_passes_on_half_closes(trials, network):
    def count(connection):
        connection.sendall(b"greeting ")
        connection.sendall(b"%d" % len(connection.makefile("rb").read()))

    network.serve_tcp(ALLOWED, 2222, count)
    outcome = trials.python(
        allowing(TCP_RULE),
        """
        import socket
        connection = socket.create_connection(("allowed.test", 2222), timeout=20)
        greeting = connection.recv(9)
        connection.sendall(bytes(20_000_000))
        connection.shutdown(socket.SHUT_WR)
        print((greeting + connection.makefile("rb").read()).decode())
        """,
    )
    assert outcome.stdout == "greeting 20000000\n"
    assert outcome.events(type="response", request_bytes=20_000_000, complete=True)


def test_a_tcp_rule_keeps_the_address_guard(trials, network):
    inner = network.witness(PRIVATE, 2222)
    network.records["allowed.test"] = [PRIVATE]
    script = "echo hello > /dev/tcp/allowed.test/2222; sleep 0.3"
    assert trials.shell(allowing(TCP_RULE), script).events(type="tcp", reason="non-public-address")
    assert not inner.received
    trials.shell(allowing(TCP_RULE.replace("}", f", addresses: {PRIVATE}/32}}")), script)
    assert inner.received == [b"hello\n"]


def test_an_ipv6_upstream_is_reached_and_guarded(trials, network):
    server = network.serve(PRIVATE_IPV6, 443)
    network.records["six.test"] = [PRIVATE_IPV6]
    refused = trials.shell(allowing("six.test"), "curl -sS https://six.test/")
    assert refused.events(reason="non-public-address")
    assert server.connections == 0
    task = allowing("{host: six.test, addresses: 'fd77::/16'}")
    outcome = trials.shell(task, "curl -sS https://six.test/")
    assert outcome.stdout == "hello from six.test/\n"
    assert outcome.events(type="response", address=PRIVATE_IPV6)


def test_an_upstream_proxy_is_asked_for_the_checked_address_after_the_decision(
    trials, network, corporate_proxy
):
    network.records["inner.test"] = [PRIVATE]
    outcome = trials.shell(
        allowing("allowed.test", "inner.test", upstream=PROXY),
        "curl -sS https://allowed.test/a http://allowed.test/b https://evil.test/ https://inner.test/",
    )
    assert outcome.stdout.startswith("hello from allowed.test/a\nhello from allowed.test/b\n")
    assert corporate_proxy() == [f"CONNECT {ALLOWED}:{port} HTTP/1.1" for port in (443, 80)]
    assert "made-up" not in (outcome.folder / "events.jsonl").read_text()


def test_a_proxy_that_resolves_gets_names_and_the_log_says_so(trials, network, corporate_proxy):
    outcome = trials.shell(
        allowing("allowed.test", upstream=f"{PROXY}, resolve: proxy"),
        "curl -sS https://allowed.test/a http://allowed.test/b https://evil.test/; "
        "curl -sS -X TRACE http://allowed.test/",
    )
    assert outcome.stdout.startswith("hello from allowed.test/a\nhello from allowed.test/b\n")
    assert corporate_proxy() == [
        "CONNECT allowed.test:443 HTTP/1.1",
        "GET http://allowed.test:80/b HTTP/1.1",
    ]
    assert len(outcome.events(type="http", address_guard="delegated")) == 2
    assert all("proxy-authorization" not in seen.headers for seen in network.allowed_saw)


def test_a_proxy_that_refuses_is_not_gone_round(trials, network, corporate_proxy, monkeypatch):
    task = allowing("allowed.test", upstream=PROXY)
    monkeypatch.setenv("PROXY_LOGIN", "alice:wrong")
    assert "answered CONNECT" in trials.shell(task, "curl -sS https://allowed.test/").stdout
    assert network.https.connections == 0
    monkeypatch.delenv("PROXY_LOGIN")
    with pytest.raises(SandboxError, match="PROXY_LOGIN is not set"):
        trials.shell(task, "true")


def test_refusals_can_look_like_no_network(trials, network):
    urls = f"evil.test {FORBIDDEN} allowed.test:8080/a allowed.test/b allowed.test/a?$GITHUB_TOKEN"
    outcome = trials.shell(
        allowing("{host: allowed.test, paths: /a}", on_deny="refuse") + TOKEN,
        f"for url in {urls} allowed.test/a; do curl -s $url; echo $?; done",
    )
    *refused, allowed, _ = outcome.stdout.splitlines()
    assert (refused[:2], allowed) == (["6", "7"], "hello from allowed.test/a")
    assert set(refused[2:]) <= {"7", "52", "55", "56"}
    reasons = {alarm["reason"] for alarm in outcome.alarms}
    assert len(reasons) == len(refused) == 5
    assert not network.forbidden_saw
