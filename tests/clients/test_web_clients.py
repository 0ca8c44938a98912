"""Programs that fetch a URL do so with no flag or setting, and raise no alarm."""

import shlex
import sys

import pytest

from tests.clients.needs import require
from tests.clients.servers import HOST, URL
from tests.lab.sizes import one_caller
from tests.lab.trials import ALLOWING, allowing, with_this_python
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.proxy.tls import HTTP1, HTTP2

PAGE = f"hello from {HOST}/page\n"

NODE = "fetch(process.argv[1]).then(reply => reply.text()).then(text => fs.writeSync(1, text))"
JAVA = """
import java.net.URI;
import java.net.http.*;
import javax.net.ssl.HttpsURLConnection;

class Fetch {
    public static void main(String[] arguments) throws Exception {
        var page = URI.create(arguments[0]);
        var request = HttpRequest.newBuilder(page).build();
        var asText = HttpResponse.BodyHandlers.ofString();
        System.out.print(HttpClient.newHttpClient().send(request, asText).body());
        var connection = (HttpsURLConnection) page.toURL().openConnection();
        connection.getInputStream().transferTo(System.out);
    }
}
"""


@pytest.mark.parametrize(
    ("program", "command"),
    [
        ("curl", "curl -sS --http1.1"),
        ("wget", "wget -qO-"),
        ("node", f"node -e '{NODE}'"),
    ],
    ids=["curl", "wget", "node"],
)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_command_fetches_a_page(trials, network, program, command, scheme):
    require(program)
    outcome = trials.shell(ALLOWING, f"{command} {scheme}://{HOST}/page")
    assert (outcome.stdout, outcome.alarms) == (PAGE, []), outcome.stderr
    assert [seen.path for seen in getattr(network, scheme).seen] == ["/page"]


def test_curl_speaks_http2_all_the_way(trials, network):
    require("curl")
    server = network.serve(ALLOWED, 8443, protocols=(HTTP2, HTTP1))
    task = allowing(f"{{host: {HOST}, ports: [8443]}}")
    outcome = trials.shell(task, f"curl -sS -w '%{{http_version}}' {URL}:8443/")
    assert (outcome.stdout, outcome.alarms) == ("hello over HTTP/2\n2", []), outcome.stderr
    assert [seen.version for seen in server.seen] == ["HTTP/2"]


@pytest.mark.parametrize(
    ("python", "module", "expression"),
    [
        ("python3", "urllib.request", "urlopen(url).read().decode()"),
        (sys.executable, "urllib.request", "urlopen(url).read().decode()"),
        (sys.executable, "requests", "get(url).text"),
        (sys.executable, "httpx", "get(url).text"),
    ],
    ids=["system-urllib", "urllib", "requests", "httpx"],
)
def test_python_fetches_a_page(trials, network, python, module, expression):
    source = f"import {module}; url = '{URL}/page'; print({module}.{expression}, end='')"
    outcome = trials.run(with_this_python() + ALLOWING, [python, "-c", source])
    assert (outcome.stdout, outcome.alarms) == (PAGE, []), outcome.stderr


def test_a_client_that_trusts_certifi_alone_trusts_the_ca(trials, network):
    source = f"import certifi, requests; requests.get('{URL}/page', verify=certifi.where())"
    outcome = trials.run(with_this_python() + ALLOWING, [sys.executable, "-c", source])
    assert (outcome.status, len(network.allowed_saw)) == (0, 1), outcome.stderr


def test_a_client_with_other_roots_is_logged_as_rejecting_the_ca(trials, network):
    source = f"""if True:
        import ssl, urllib.request
        trusting_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        urllib.request.urlopen("{URL}/page", context=trusting_nobody)
    """
    outcome = trials.run(ALLOWING, ["python3", "-c", source])
    assert "CERTIFICATE_VERIFY_FAILED" in outcome.stderr
    assert outcome.events(type="tls", reason="ca-rejected", host=HOST)
    assert network.allowed_saw == []


def test_java_fetches_a_page_with_both_of_its_clients(trials, network):
    require("java")
    script = f"echo {shlex.quote(JAVA)} > Fetch.java && java Fetch.java {URL}/page"
    outcome = trials.shell(ALLOWING, script)
    assert (outcome.stdout, outcome.stderr, outcome.alarms) == (PAGE * 2, "", [])


@pytest.mark.parametrize("user", ["root", "agent"])
@one_caller("ordinary")
def test_chromium_renders_a_page_and_runs_its_script(caller, site, user):
    require("chromium")
    script = """
        const request = new XMLHttpRequest();
        request.open("GET", "/data", false);
        request.send();
        document.body.textContent = request.responseText;
    """
    site.add("/page", f"<body><script>{script}</script></body>", "text/html")
    site.add("/data", "fetched by the page", "text/plain")
    task = f"sandbox: {{user: {user}}}\n{ALLOWING}"
    outcome = caller.shell(task, f"timeout 60 chromium --headless --dump-dom {URL}/page")
    assert "<body>fetched by the page</body>" in outcome.stdout, outcome.stderr
    assert [(alarm.get("host"), alarm.get("path")) for alarm in outcome.alarms] == []
