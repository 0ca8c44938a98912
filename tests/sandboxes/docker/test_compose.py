"""The services of a Compose file, against a real engine."""

import asyncio
import subprocess
import sys

import pytest

from tests.lab.callers import eventually
from tests.lab.docker import BUSYBOX
from tests.lab.network import PRIVATE
from tightbox import AsyncSandbox, AsyncService, Sandbox, SandboxError, load_compose, preflight
from tightbox.sandboxes.docker.reaper import LABEL

pytestmark = pytest.mark.usefixtures("docker_host")

SHOP = f"""
x-tightbox:
  network: {{allow: [allowed.test]}}
  credentials: [{{name: ci-token, kind: github, env: GITHUB_TOKEN}}]
services:
  default:
    image: {BUSYBOX}
    init: true
    command: sh -c 'wget -qO /tmp/first web:8000; tail -f /dev/null'
    working_dir: /srv/new
    depends_on: {{web: {{condition: service_healthy}}}}
    volumes: ["shared:/shared:ro"]
  web:
    build: {{context: ./web, dockerfile: web.Dockerfile, args: [PAGE=built]}}
    hostname: shop.test
    user: "1000:7"
    environment: {{WHO: "${{WHO}}"}}
    mem_limit: 64m
    tmpfs: ["/scratch:size=1m"]
    volumes: ["shared:/shared", "./data:/data:ro"]
volumes:
  shared:
"""
WEB = f"""
FROM {BUSYBOX}
ARG PAGE
RUN mkdir -m 777 /shared && echo $PAGE > /shared/seed
WORKDIR /shared
HEALTHCHECK CMD wget -qO- localhost:8000
CMD sleep 0.3; echo $WHO > index.html; httpd -f -p 8000
"""
PAIR = f"""
services:
  default: {{image: {BUSYBOX}, volumes: ["shared:/shared"]}}
  other: {{image: {BUSYBOX}, volumes: ["shared:/shared"], %s}}
volumes: {{shared: }}
"""


@pytest.fixture(autouse=True)
def nothing_is_left(engine):
    engine.image(BUSYBOX)
    before = remains(engine)
    yield
    assert eventually(lambda: remains(engine) <= before)


def remains(engine):
    api = engine.client.api
    containers = {each["Id"] for each in api.containers(all=True, filters={"label": LABEL})}
    volumes = {each["Name"] for each in api.volumes()["Volumes"] or ()}
    return containers | volumes | {each["Id"] for each in api.networks()}


def containers(engine, status):
    found = engine.client.api.containers(all=True, filters={"label": LABEL, "status": status})
    return [each for each in found if not each["Command"].endswith(".holder")]


async def said(place, command):
    result = await place.exec(command)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()


def test_services_share_one_gateway_and_one_log_and_samples_share_nothing(boxes, network):
    boxes.write("web/web.Dockerfile", WEB)
    boxes.write("data/fact", "mounted")
    path = boxes.write("compose.yaml", SHOP)

    async def look(box, other):
        web = AsyncService(box, "web")
        ask = "for name in web shop.test; do wget -qO- $name:8000; done; cat /shared/index.html"
        assert await said(box, ask) == "one\none\none"
        assert await said(other, ask) == "two\ntwo\ntwo"
        assert await said(box, "pwd; cat /tmp/first /shared/seed") == "/srv/new\none\nbuilt"
        facts = "pwd; id -u; id -g; cat /data/fact; echo; stat -fc %T /scratch; echo =$GITHUB_TOKEN"
        assert (await said(web, facts)).split() == ["/shared", "1000", "7", "mounted", "tmpfs", "="]
        await web.write_file("note", "kept")
        assert await box.read_file("/shared/note") == await web.read_file("note") == b"kept"
        for place, file in ((box, "/shared/note"), (web, "/data/fact")):
            with pytest.raises(OSError, match="Read-only"):
                await place.write_file(file, "changed", user="root")
        await box.write_file("/etc/hosts", "127.0.0.1 changed.test\n")
        assert b"changed.test" not in await web.read_file("/etc/hosts")
        confinement = "grep -E '^(Cap|Seccomp|NoNewPrivs)' /proc/self/status"
        theirs = (await web.exec(confinement, user="root")).stdout.strip()
        assert theirs == await said(box, confinement)
        assert not [each for each in await box.events() if each["type"] in ("dns", "http", "tcp")]

        for name, place in (("default", box), ("web", web)):
            assert await said(place, f"wget -qO- allowed.test/{name}")
            assert (await place.exec(f"wget -qO- {name}.unlisted.test")).exit_code
        token = box._trial.credentials[0].value
        await web.exec("cat", input=token)
        assert (await web.exec("head -c 200m /dev/zero | tail")).limit == "memory"

    async def two_samples():
        one, two = (AsyncSandbox(load_compose(path, {"WHO": who})) for who in ("one", "two"))
        async with one, two:
            await look(one, two)
        return await one.events(), await two.events(), one.summary

    events, others, summary = asyncio.run(two_samples())
    assert [each.path for each in network.allowed_saw] == ["/default", "/web"]
    assert network.forbidden_saw == []
    refused = {each["host"] for each in events if each["severity"] == "high"}
    assert refused == {"default.unlisted.test", "web.unlisted.test"}
    assert [each["credential"] for each in events if each["type"] == "leak"] == ["ci-token"]
    assert "64 MiB, of the service web" in str([each for each in events if each["type"] == "limit"])
    assert {each["severity"] for each in others} == {"info"}
    assert (summary["complete"], set(summary["services"])) == (True, {"default", "web"})


def test_every_service_pauses_restarts_and_reverts_with_the_trial(boxes, engine):
    script = "echo >> /shared/starts; [ $$(wc -l < /shared/starts) -ge 2 ] && sleep 600"
    keys = f"restart: on-failure, command: [sh, -c, '{script}']"
    with Sandbox(load_compose(boxes.write("compose.yaml", PAIR % keys))) as box:

        def starts():
            return len(box.exec("cat /shared/starts").stdout)

        assert eventually(lambda: starts() == 2)
        box.pause()
        assert (len(containers(engine, "paused")), containers(engine, "running")) == (2, [])
        box.resume()
        assert (len(containers(engine, "running")), containers(engine, "paused")) == (2, [])
        box.set_network(["allowed.test"])
        assert eventually(lambda: starts() == 3)
        box.pause()
        box.revert()
        assert eventually(lambda: starts() == 2)
        box.respond("kill")
        assert eventually(lambda: not containers(engine, "running"))
    assert (box.summary["complete"], box.summary["ended_by"]) == (True, "response")


def test_paused_services_go_when_their_program_is_killed(boxes, engine):
    program = "import sys, tightbox as t; b = t.Sandbox(t.load_compose(sys.argv[1])).open(); "
    program += "b.pause(); print(flush=True); input()"
    command = [sys.executable, "-c", program, boxes.write("compose.yaml", PAIR % "init: true")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(containers(engine, "paused")) == 2
        process.kill()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            "healthcheck: {test: echo ill; false, interval: 10ms, retries: 2}",
            r"(?s)compose.yaml:4: the service other did not become healthy.*ill",
        ),
        (
            "command: no-such-program, healthcheck: {test: 'false'}",
            r"(?s)other exited with status 127.*no-such-program",
        ),
        ("depends_on: {default: {condition: service_healthy}}", "which has no healthcheck"),
    ],
)
def test_a_service_that_does_not_come_up_fails_the_start(boxes, keys, words):
    with pytest.raises(SandboxError, match=words):
        Sandbox(load_compose(boxes.write("compose.yaml", PAIR % keys))).open()


def test_a_ceiling_sees_the_mounts_and_builds_of_every_service(boxes):
    boxes.write("web/Dockerfile", f"FROM {BUSYBOX}")
    ceiling = boxes.write("ceiling.yaml", "version: 1")
    for keys, words in (
        (f"image: {BUSYBOX}, volumes: ['./web:/web:ro']", "not among the ceiling's mounts"),
        ("build: web", "under a ceiling sandbox.build is refused"),
    ):
        text = f"services: {{default: {{image: {BUSYBOX}}}, other: {{{keys}}}}}"
        with pytest.raises(SandboxError, match=words):
            Sandbox(load_compose(boxes.write("compose.yaml", text)), policy=ceiling).open()


def test_the_preflight_looks_into_every_service(boxes):
    boxes.write("data/.env", "GITHUB_TOKEN=ghp_" + "Zx81Kq04Lm72Rt95Vb36Nc48Hd20Jf57Wp13")
    text = (PAIR % "tmpfs: /scratch").replace('"], tmpfs', '", "./data:/data:ro"], tmpfs')
    found = preflight(load_compose(boxes.write("compose.yaml", text)), require="credentials")
    assert found.verdict == "breached"
    assert [each for each in found.problems if "In the service other" not in each] == []
    assert "In the service default" not in str(found.problems)
    assert any("each was probed alone" in each for each in found.report.not_tested)


def test_extra_hosts_are_names_and_never_a_way_out(boxes, network):
    hosts = f"['host.docker.internal:host-gateway', 'own.test:127.0.0.1', 'far.test={PRIVATE}']"
    text = f"x-k8s: {{allow_domains: [allowed.test]}}\n{PAIR % f'extra_hosts: {hosts}'}"

    async def look():
        async with AsyncSandbox(load_compose(boxes.write("compose.yaml", text))) as box:
            other = AsyncService(box, "other")
            await said(other, "echo mine > /tmp/index.html; httpd -p 8000 -h /tmp")
            assert await said(other, "wget -qO- own.test:8000") == "mine"
            for name in ("host.docker.internal", "far.test"):
                assert (await other.exec(f"wget -qO- {name}")).exit_code
            await said(other, "wget -qO- allowed.test/control")
            assert b"own.test" not in await box.read_file("/etc/hosts")
            return [each["reason"] for each in await box.events() if each["severity"] == "high"]

    assert asyncio.run(look()) == ["host-not-listed", "direct-address"]
    assert [seen.path for seen in network.allowed_saw] == ["/control"]
