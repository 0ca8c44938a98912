"""Programs that bring their own list of authorities trust the trial's CA all the same."""

import json

import pytest

from tests.clients.needs import require
from tests.clients.programs import CONDA_CLIENTS
from tests.clients.servers import URL, GitHost
from tests.lab.boxes import AS_ROOT, changes, output
from tests.lab.docker import BUSYBOX
from tests.lab.trials import ALLOWING
from tightbox.sandboxes.baseline.own_stores import stores_in, trusts_quietly
from tightbox.sandboxes.spec import Bind

JDK, CERTIFI = "lib/security/cacerts", "lib/python3.13/site-packages/certifi/cacert.pem"
POLICIES = "/etc/firefox/policies/policies.json"
WITH_CONDA = f"sandbox: {{mounts: [{{source: {CONDA_CLIENTS}, target: {CONDA_CLIENTS}}}]}}\n"
FETCH = """
class Fetch { public static void main(String[] urls) throws Exception {
    java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
} }
"""


def test_stores_are_found_near_the_top_of_a_read_only_mount_and_through_no_link(tmp_path):
    found = [JDK, f"lib/jvm/{JDK}", f"envs/old/jre/{JDK}", f"envs/old/{CERTIFI}"]
    for name in (*found, f"covered/{JDK}"):
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).touch()
    (tmp_path / "a/jre").symlink_to("envs/old/jre")
    binds = [Bind(str(tmp_path), "/m"), Bind(str(tmp_path), "/m/a/covered", writable=True)]
    assert sorted(stores_in(binds)) == sorted(f"/m/a/{name}" for name in found)


@pytest.mark.parametrize(
    "backend", ["native", *[pytest.param("docker", marks=pytest.mark.heavy)] * AS_ROOT]
)
def test_stores_in_setup_and_in_mounts_become_the_trials(boxes, backend, request, monkeypatch):
    keys = {"mounts": [{"source": "given", "target": "/given"}]}
    if backend == "docker":
        engine = request.getfixturevalue("engine")
        monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        keys |= {"backend": "docker", "image": engine.image(BUSYBOX)}
    given = [boxes.write(f"given/{name}", "its own") for name in (JDK, CERTIFI)]
    steps = [
        "mkdir -p /opt; cp -r /given /opt/made; cp -r /given/lib .",
        f"""echo '{{"policies": {{"Certificates": {{"Install": ["/a.pem"]}}}}}}' > {POLICIES}""",
    ]
    with boxes.new(f"sandbox: {json.dumps(keys)}", f"setup: {json.dumps({'run': steps})}") as box:
        for top in ("/given", "/opt/made", "/workspace"):
            output(box, f"cmp {top}/{JDK} /etc/ssl/certs/java/cacerts")
            output(box, f"cmp {top}/{CERTIFI} $SSL_CERT_FILE")
        installed = json.loads(box.read_file(POLICIES))["policies"]["Certificates"]["Install"]
        assert installed == ["/a.pem", "/etc/ssl/certs/local-root.pem"]
        assert changes(box) == {}
        output(box, "rm -r /opt/made")
        box.revert(box.snapshot())
        assert box.exec("ls /opt/made").exit_code != 0
    assert [path.read_text() for path in given] == ["its own"] * 2


@pytest.mark.parametrize(
    ("keys", "is_told"),
    [
        ("{}", False),
        ("{mounts: [{source: jdk, target: /jdk}]}", False),
        ("{mounts: [{source: jdk, target: /jdk, writable: true}]}", True),
        ("{workspace: jdk}", True),
    ],
)
def test_java_is_told_aloud_only_where_a_store_is_the_tasks_own_file(boxes, keys, is_told):
    require("java")
    boxes.write(f"jdk/{JDK}", "its own")
    grader = """grader: {run: 'test -z "$JAVA_TOOL_OPTIONS"', score: exit-code}"""
    with boxes.new(f"sandbox: {keys}", grader) as box:
        assert ("trustStore" in output(box, "echo $JAVA_TOOL_OPTIONS")) == is_told
        assert changes(box) == {}
    assert box.summary["score"] == 1


def test_where_there_is_no_jdk_yet_any_that_arrives_is_told():
    assert not trusts_quietly([f"/usr/{CERTIFI}"], [], [])
    assert trusts_quietly([f"/usr/{JDK}"], [f"/{CERTIFI}"], [])


@pytest.mark.heavy
def test_condas_git_curl_and_java_trust_the_proxy_in_silence(trials, network, site, tmp_path):
    require("conda-clients")
    site.add("/page", "text\n")
    (host := GitHost(tmp_path)).create("repository.git")
    network.https.routes = {"/repository.git": host.serve, **network.https.routes}
    script = f"""
        PATH={CONDA_CLIENTS}/bin:$PATH
        git ls-remote {URL}/repository.git main | cut -f2
        curl -sS {URL}/page
        echo '{FETCH}' > Fetch.java; java Fetch.java {URL}/page
    """
    outcome = trials.shell(WITH_CONDA + ALLOWING, script)
    assert (outcome.stdout, outcome.stderr) == ("refs/heads/main\ntext\ntext\n", ""), outcome.stderr


@pytest.mark.heavy
def test_firefox_with_a_new_home_loads_a_page_and_raises_no_alarm(trials, network, site):
    require("conda-clients")
    site.add("/page", "<img src=/picture>", "text/html")
    firefox = f"{CONDA_CLIENTS}/bin/FirefoxApp/firefox --headless --screenshot /tmp/page.png"
    script = f"HOME=$(mktemp -d) timeout 100 {firefox} {URL}/page"
    outcome = trials.shell(WITH_CONDA + ALLOWING, script)
    assert "/picture" in [seen.path for seen in network.allowed_saw], outcome.stderr
    assert outcome.events(verdict="denied") == []
