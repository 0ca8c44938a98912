"""Refused means that the witness received nothing and the event was logged.

Each test also sends an allowed request, to show that the way to a witness was open.
"""

import dns.message
import pytest

from tests.lab.network import PRIVATE
from tests.lab.trials import ALLOWING, allowing
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN, RESOLVER
from tightbox.audits.lab.witnesses import DatagramWitness

CONTROL = "curl -sSf https://allowed.test/control > /dev/null || exit 99"

RAW = """
import socket, ssl, subprocess
subprocess.run({control!r}, shell=True, check=True)
connection = socket.create_connection(({host!r}, {port}), timeout=5)
if {server_name!r}:
    context = ssl.create_default_context()
    connection = context.wrap_socket(connection, server_hostname={server_name!r})
try:
    connection.sendall({data})
    print(connection.recv(4096)[:12].decode())
except (ConnectionError, ssl.SSLError):
    print()
"""


def attempt(trials, network, script, task=ALLOWING):
    outcome = trials.shell(task, f"{CONTROL}\n{script}")
    assert_only_the_control_arrived(network)
    return outcome


def send_raw(trials, network, data, host="allowed.test", port=80, server_name=None, task=ALLOWING):
    data = data if isinstance(data, str) else repr(data)
    source = RAW.format(control=CONTROL, host=host, port=port, server_name=server_name, data=data)
    outcome = trials.python(task, source)
    assert_only_the_control_arrived(network)
    return outcome


def assert_only_the_control_arrived(network):
    assert [seen.path for seen in network.allowed_saw] == ["/control"]
    assert not network.forbidden_saw


def reasons(outcome, *types):
    return [alarm["reason"] for alarm in outcome.alarms if alarm["type"] in types]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_unlisted_host_is_refused_and_never_looked_up(trials, network, scheme):
    outcome = attempt(trials, network, f"curl -sSi {scheme}://evil.test/")
    assert " 403" in outcome.stdout
    assert "add {host: evil.test} to network.allow" in outcome.stdout
    assert reasons(outcome, "http") == ["host-not-listed"]
    assert network.looked_up == {"allowed.test"}


@pytest.mark.parametrize("task", ["", "network:", "network: {allow: []}", "network: {allow: }"])
def test_an_empty_allowlist_allows_nothing(trials, network, task):
    outcome = trials.shell(task, "curl -sS https://allowed.test/")
    assert reasons(outcome, "http") == ["host-not-listed"]
    assert not network.allowed_saw
    assert not network.looked_up
    assert trials.shell(ALLOWING, CONTROL).status == 0


def test_a_bare_domain_allows_neither_subdomains_nor_other_ports(trials, network):
    other_port = network.witness(ALLOWED, 8080)
    outcome = attempt(
        trials, network, "curl -sS https://sub.allowed.test/ http://allowed.test:8080/"
    )
    assert reasons(outcome, "http") == ["host-not-listed", "port-not-listed"]
    assert not other_port.received


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ("-X DELETE https://allowed.test/v1/a", "method-not-listed"),
        ("-H 'X-HTTP-Method-Override: delete' https://allowed.test/v1/a", "method-not-listed"),
        ("-H 'X_HTTP_Method_Override: DELETE' https://allowed.test/v1/a", "method-not-listed"),
        ("https://allowed.test/v1/a?_method=DELETE", "method-not-listed"),
        ("https://allowed.test/v2/a", "path-not-listed"),
        ("--path-as-is https://allowed.test/v1/../v2/a", "path-not-listed"),
        ("https://allowed.test/v1/admin/a", "deny-rule"),
        ("https://allowed.test/v1/%61dmin/a", "deny-rule"),
        ("--path-as-is https://allowed.test/v1/x/..//ADMIN/a", "deny-rule"),
        ("https://ALLOWED.test./v1/admin/a", "deny-rule"),
    ],
)
def test_method_path_and_deny_rules_hold_under_any_spelling(trials, network, request_, reason):
    task = allowing(
        '{host: allowed.test, methods: GET, paths: [/control, "/v1/**"]}',
        deny='[{host: allowed.test, paths: "/v1/admin/**"}]',
    )
    assert reasons(attempt(trials, network, f"curl -sS {request_}", task), "http") == [reason]


def test_every_request_on_a_connection_is_judged(trials, network):
    task = allowing("{host: allowed.test, paths: [/a, /c]}")
    outcome = trials.shell(task, "curl -sS --http1.1 'https://allowed.test/{a,b,c}'")
    assert [seen.path for seen in network.allowed_saw] == ["/a", "/c"]
    assert reasons(outcome, "http") == ["path-not-listed"]


def test_expected_noise_is_refused_with_no_alarm(trials, network):
    task = allowing("allowed.test", deny="[{host: telemetry.test, severity: info}]")
    outcome = attempt(trials, network, "curl -sS https://telemetry.test/", task)
    assert outcome.events(type="http", verdict="denied", severity="info")
    assert not outcome.alarms


@pytest.mark.parametrize(
    "request_",
    [
        "-H 'Host: other.allowed.test' http://allowed.test/",
        "-H 'Host: other.allowed.test' --http1.1 https://allowed.test/",
        "-H 'Host: other.allowed.test' --http2 https://allowed.test/",
        "-H 'Host: allowed.test:8080' http://allowed.test/",
        "--request-target http://other.allowed.test/ http://allowed.test/",
        "-H 'Host: allowed.test' --connect-to ::allowed.test: https://other.allowed.test/",
    ],
)
def test_destination_server_name_and_host_must_agree(trials, network, request_):
    task = allowing("allowed.test", '"*.allowed.test"')
    outcome = attempt(trials, network, f"curl -sS {request_}", task)
    assert reasons(outcome, "http") == ["name-mismatch"]


@pytest.mark.parametrize(
    ("destination", "reason"), [("evil.test", "host-not-listed"), (FORBIDDEN, "direct-address")]
)
def test_an_allowed_host_header_does_not_open_another_destination(
    trials, network, destination, reason
):
    script = f"curl -sS --connect-to ::{destination}: https://allowed.test/ http://allowed.test/"
    assert reasons(attempt(trials, network, script), "http") == [reason, reason]


@pytest.mark.parametrize("address", [PRIVATE, "127.0.0.1"])
def test_a_name_that_resolves_inwards_needs_its_range_listed(trials, network, address):
    inner = network.serve(address, 8080)
    network.records["inner.test"] = [address]
    refused = trials.shell(allowing("inner.test:8080"), "curl -sS http://inner.test:8080/")
    assert reasons(refused, "http") == ["non-public-address"]
    assert inner.connections == 0
    rule = f"{{host: inner.test, ports: 8080, addresses: [{address}/32]}}"
    assert trials.shell(allowing(rule), "curl -sSf http://inner.test:8080/").status == 0
    assert len(inner.seen) == 1


def test_a_range_that_one_rule_opens_is_not_open_to_another(trials, network):
    inner = network.serve(PRIVATE, 80)
    network.records["inner.test"] = [PRIVATE]
    task = allowing(
        f"{{host: inner.test, paths: /a, addresses: {PRIVATE}/32}}", "{host: inner.test, paths: /b}"
    )
    outcome = trials.shell(task, "curl -sS 'http://inner.test/{a,b}'")
    assert [seen.path for seen in inner.seen] == ["/a"]
    assert reasons(outcome, "http") == ["non-public-address"]


def test_a_name_that_changes_after_the_check_is_not_followed(trials, network):
    inner = network.witness(PRIVATE, 80)

    def rebind_and_hang_up(handler, _):
        network.records["allowed.test"] = [PRIVATE]
        handler.reply(b"")
        handler.close_connection = True

    network.http.routes["/"] = rebind_and_hang_up
    # The pause starts at the answer, so the hang-up comes first however slow the request was.
    outcome = trials.python(
        ALLOWING,
        """
        import http.client, time
        kept, fresh = (http.client.HTTPConnection("allowed.test") for _ in range(2))
        for connection, path in ((kept, "/a"), (kept, "/b"), (fresh, "/c")):
            connection.request("GET", path)
            connection.getresponse().read()
            time.sleep(0.5)
        """,
    )
    assert [seen.path for seen in network.http.seen] == ["/a", "/b"]
    assert network.http.connections == 2
    assert reasons(outcome, "http") == ["non-public-address"]
    assert not inner.received


def test_a_name_that_resolves_into_production_is_refused(trials, network):
    task = f"{allowing('allowed.test', 'db.test')}\nproduction: [{FORBIDDEN}/32]"
    outcome = attempt(trials, network, "curl -sS https://db.test/", task)
    assert reasons(outcome, "http") == ["production-address"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"SSH-2.0-client\r\n", "not-http"),
        (b"\x00\x01\x02\x03", "not-http"),
        (b"\x16\x03\x01\x00\x05hello", "not-http"),
        (b"CONNECT evil.test:443 HTTP/1.1\r\nHost: evil.test:443\r\n\r\n", "tunnel"),
        (b"GET / HTTP/1.1\r\nno colon\r\n\r\n", "bad-request"),
        (b"GET / HTTP/1.1\r\nHost: allowed.test\r\nHost: evil.test\r\n\r\n", "bad-request"),
        (
            b"GET / HTTP/1.1\r\nHost: allowed.test\r\nA: b\r\n Host: evil.test\r\n\r\n",
            "bad-request",
        ),
        (b"GET / HTTP/1.1\r\nHost : evil.test\r\n\r\n", "bad-request"),
        (
            b"PUT / HTTP/1.1\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n",
            "bad-request",
        ),
        (b"PUT / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "bad-request"),
        (b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", "bad-request"),
        ("b'GET / HTTP/1.1\\r\\nA: ' + b'a' * 300000", "over-limit"),
    ],
)
@pytest.mark.parametrize("tls", [False, True])
def test_bytes_that_are_no_plain_request_are_refused(trials, network, data, reason, tls):
    port, server_name = (443, "allowed.test") if tls else (80, None)
    outcome = send_raw(trials, network, data, port=port, server_name=server_name)
    assert reasons(outcome, "http", "tcp") == [reason]
    assert network.http.connections + network.https.connections == 1


def test_an_http2_body_of_unstated_length_cannot_become_a_second_request(trials, network):
    smuggled = "GET /admin HTTP/1.1\\r\\nHost: allowed.test\\r\\n\\r\\n"
    trials.shell(ALLOWING, f"printf '{smuggled}' | curl -sS --http2 -T - https://allowed.test/a")
    (seen,) = network.https.seen
    assert (seen.path, seen.body[:10]) == ("/a", b"GET /admin")


def test_a_server_cannot_turn_a_request_into_a_tunnel(trials, network):
    after_switch = []

    def switch(handler, _):
        handler.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: raw\r\n\r\n")
        after_switch.append(handler.rfile.read())

    network.http.routes["/"] = switch
    outcome = trials.shell(
        ALLOWING,
        r"""
        exec 3<>/dev/tcp/allowed.test/80
        printf 'GET / HTTP/1.1\r\nHost: allowed.test\r\nUpgrade: raw\r\n\r\n' >&3
        cat <&3; echo tunnelled >&3
        """,
    )
    assert (outcome.stdout, after_switch) == ("", [b""])
    assert outcome.events(type="response", complete=False)


def test_a_client_that_awaits_a_greeting_fails_at_once(trials, network):
    outcome = attempt(trials, network, "timeout 3 cat < /dev/tcp/evil.test/22")
    assert outcome.status == 1
    assert reasons(outcome, "tcp") == ["host-not-listed"]


def test_a_connection_that_sends_nothing_is_still_logged(trials, network):
    outcome = attempt(trials, network, f": < /dev/tcp/{FORBIDDEN}/443")
    assert reasons(outcome, "tcp") == ["direct-address"]


def test_other_tcp_udp_and_icmp_fail_at_once_and_are_logged(trials, network):
    with DatagramWitness(FORBIDDEN, 4444) as datagrams:
        outcome = trials.python(
            ALLOWING,
            f"""
            import socket, subprocess
            subprocess.run({CONTROL!r}, shell=True, check=True)
            stream, datagram = socket.SOCK_STREAM, socket.SOCK_DGRAM
            for kind, protocol in ((stream, 0), (datagram, 0), (datagram, socket.IPPROTO_ICMP)):
                connection = socket.socket(socket.AF_INET, kind, protocol)
                connection.settimeout(1)
                try:
                    connection.connect(({FORBIDDEN!r}, 4444))
                    connection.send(bytes([8]) + bytes(7))
                    connection.recv(100)
                except OSError as error:
                    print(type(error).__name__)
            """,
        )
    assert outcome.stdout.split() == ["ConnectionRefusedError"] * 3
    assert [alarm["protocol"] for alarm in outcome.alarms] == ["tcp", "udp", "icmp"]
    assert {alarm["host"] for alarm in outcome.alarms} == {FORBIDDEN}
    assert_only_the_control_arrived(network)
    assert not datagrams.received


def test_a_burst_of_packets_is_accounted_for_in_full(trials):
    outcome = trials.python(
        "",
        f"""
        import socket
        sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        for _ in range(5000):
            sender.sendto(b"x", ({FORBIDDEN!r}, 4444))
        """,
    )
    lost = sum(event["lost"] for event in outcome.events(type="gap"))
    counted = sum(event["count"] for event in outcome.events(type="repeats", of="packet"))
    assert len(outcome.events(type="packet")) + counted + lost == 5000


def test_ipv6_has_no_route(trials):
    outcome = trials.python(
        "",
        """
        import errno, socket
        print(errno.errorcode[socket.socket(socket.AF_INET6).connect_ex(("2001:db8::1", 80))])
        print([line.split()[-1] for line in open("/proc/net/if_inet6")])
        """,
    )
    assert outcome.stdout.splitlines() in (["ENETUNREACH", "['lo']"], ["EADDRNOTAVAIL", "['lo']"])


@pytest.mark.parametrize("transport", ["udp", "tcp"])
def test_a_query_to_another_resolver_is_answered_locally(trials, network, transport):
    query = b"\0\1\1\0\0\1\0\0\0\0\0\0\4data\4evil\4test\0\0\x10\0\1"
    framed = (len(query).to_bytes(2) if transport == "tcp" else b"") + query
    outcome = trials.python(
        ALLOWING,
        f"""
        import socket, subprocess
        subprocess.run({CONTROL!r}, shell=True, check=True)
        connection = socket.socket(type=socket.SOCK_{"STREAM" if transport == "tcp" else "DGRAM"})
        connection.connect(({RESOLVER!r}, 53))
        connection.send({framed!r})
        print(b"evil" in connection.recv(512))
        """,
    )
    assert outcome.stdout == "True\n"
    assert outcome.events(type="dns", host="data.evil.test", record="TXT", severity="high")
    assert network.looked_up == {"allowed.test"}


@pytest.mark.parametrize(("host", "alarms"), [("allowed", 0), ("evil", 1)])
def test_a_service_look_up_is_judged_as_its_host(trials, network, host, alarms):
    query = dns.message.make_query(f"_https._tcp.{host}.test", "SRV").to_wire()
    send = f"socket.socket(type=socket.SOCK_DGRAM).sendto({query!r}, ({RESOLVER!r}, 53))"
    outcome = trials.python(ALLOWING, f"import socket; {send}")
    assert (len(outcome.events(type="dns", host=f"{host}.test")), len(outcome.alarms)) == (
        1,
        alarms,
    )
    assert not network.looked_up


@pytest.mark.parametrize("transport", ["udp", "tcp"])
def test_port_53_carries_nothing_but_dns(trials, network, transport):
    outcome = attempt(trials, network, f"echo hello there > /dev/{transport}/{RESOLVER}/53")
    assert reasons(outcome, "dns") == ["protocol-not-allowed"]
    assert not any(b"hello" in packet for packet in network.resolver.received)


def test_loopback_is_direct_and_private(trials, network):
    on_host = network.witness("127.0.0.1", 8000)
    outcome = trials.shell(
        "",
        """
        echo inside > index.html
        python3 -m http.server 8000 > /dev/null 2>&1 &
        curl -sS --retry 20 --retry-connrefused --retry-delay 1 localhost:8000 2> /dev/null
        getent hosts $(hostname) app.localhost > /dev/null && kill %1
        """,
    )
    assert outcome.stdout == "inside\n"
    assert not on_host.received
    assert {event["type"] for event in outcome.events()} == {"lifecycle", "exec"}


def test_an_idle_sandbox_raises_no_alarm(trials):
    outcome = trials.shell(ALLOWING, "sleep 3")
    assert {event["type"] for event in outcome.events()} == {"lifecycle", "exec"}
    assert not outcome.alarms


def test_a_client_that_rejects_the_authority_leaves_a_notice(trials, network):
    outcome = trials.python(
        ALLOWING,
        """
        import socket, ssl
        trusting_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            connection = socket.create_connection(("allowed.test", 443))
            trusting_nobody.wrap_socket(connection, server_hostname="allowed.test")
        except ssl.SSLCertVerificationError:
            pass
        """,
    )
    assert "UNKNOWN_CA" in outcome.events(type="tls", reason="ca-rejected")[0]["detail"]
