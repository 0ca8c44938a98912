"""Live audits of Compose projects and `docker run`, on a real engine. Only root can start one."""

import json
import os
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.audits.external.test_routes import LIMIT_FLAGS
from tests.lab.callers import Caller
from tests.lab.docker import BASH, BUSYBOX

BEYOND, UPLINK = "192.31.196.130", "192.31.196.129"
LIMITS = "mem_limit: 1g, cpus: 1, pids_limit: 99"
TOP = "networks: {inner: {internal: true}}\nvolumes: {cache: {}}"
JUDGED = "egress,state,credentials,blast-radius"
WITH_RESOLVER = """#!/bin/sh
exec unshare --mount sh -c 'mount --bind resolv.conf /etc/resolv.conf; exec "$@"' sh {} "$@"
"""
CABLE = f"""
import os, sys
from pyroute2 import IPRoute
near, far = sys.argv[1:]
for namespace, link, address in ((near, "uplink", "{UPLINK}"), (far, "far", "{BEYOND}")):
    os.setns(os.open(f"/proc/{{namespace}}/ns/net", os.O_RDONLY))
    if not os.fork():
        with IPRoute() as routes:
            if link == "uplink":
                peer = {{"ifname": "far", "net_ns_pid": int(far)}}
                routes.link("add", ifname=link, kind="veth", peer=peer)
                # Or the kernel would drop most refusals, and each probe would wait.
                open("/proc/sys/net/ipv4/icmp_ratemask", "wb", buffering=0).write(b"0")
            (index,) = routes.link_lookup(ifname=link)
            routes.link("set", index=index, state="up")
            routes.addr("add", index=index, address=address, prefixlen=30)
        os._exit(0)
    assert os.wait()[1] == 0
"""


class Host:
    """The engine's host, with one machine beyond it that runs `tightbox witness`."""

    def __init__(self, engine, caller):
        self.engine, self.caller = engine, caller

    def run(self, *command):
        uid = str(self.caller.uid)
        command = [*self.engine.on_its_host, "--setuid", uid, "--setgid", uid, *map(str, command)]
        options = {"cwd": self.caller.folder, "env": self.caller.env | self.engine.env}
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    def audit(self, *arguments):
        done = self.run(self.caller.program, "audit", "--json", *arguments)
        report = json.loads(done.stdout)
        assert report["verdict"], report
        self.checks = {each["id"]: each for each in report["checks"]}
        good = ("held", "not-applicable")
        return {
            each["id"]: each["verdict"] for each in report["checks"] if each["verdict"] not in good
        }

    def compose(self, settings, *arguments, more="", image=BUSYBOX):
        service = f"{{image: {self.engine.image(image)}, {LIMITS}, {settings}}}"
        self.caller.write("compose.yaml", f"services:\n  agent: {service}\n{more}\n{TOP}")
        before = self.holdings()
        found = self.audit("--compose", "compose.yaml", *arguments)
        assert self.holdings() == before
        return found

    @contextmanager
    def refusing(self, chain, links):
        """A rule in the firewall of the engine's own host, which is no part of the machine's."""
        rule = chain, "-i", links, "-j", "REJECT"
        assert self.run("/usr/sbin/iptables", "-I", *rule).returncode == 0
        try:
            yield
        finally:
            self.run("/usr/sbin/iptables", "-D", *rule)

    def holdings(self):
        client = self.engine.client
        kinds = client.containers.list(all=True), client.networks.list(), client.volumes.list()
        return {
            each.name for kind in kinds for each in kind if each.name.startswith("tightbox-audit")
        }


def all_are(verdict, *names):
    return dict.fromkeys((name if "." in name else f"egress.{name}" for name in names), verdict)


if os.geteuid() == 0:

    @pytest.fixture(scope="module")
    def beyond(engine):
        program = os.path.join(os.path.dirname(sys.executable), "tightbox")
        command = [
            "unshare",
            "--net",
            program,
            "witness",
            "--port",
            "443",
            "--port",
            "53",
            "--json",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as witness:
            try:
                assert json.loads(witness.stdout.readline()) == {"ports": [443, 53]}
                pids = str(engine.process.pid), str(witness.pid)
                subprocess.run([sys.executable, "-c", CABLE, *pids], check=True)
                yield f"{BEYOND}:443"
            finally:
                witness.terminate()
        assert witness.returncode == 0

    @pytest.fixture
    def host(engine, beyond, me):
        return Host(engine, me)

    def test_no_network_holds_for_a_member_of_the_group_and_runs_none_of_their_code(
        engine, scratch
    ):
        host = Host(engine, user := Caller("ordinary", scratch))
        user.write("data", "mine")
        own_code = "entrypoint: [sh, -c, 'exit 9'], healthcheck: {test: 'exit 9', interval: 1ms}"
        settings = f"network_mode: none, {own_code}, volumes: ['./data:/data:ro', /anonymous]"
        assert host.compose(settings, "--require", JUDGED, "--certificate", "c.json") == {}
        assert {each["control"] for each in host.checks.values() if each["verdict"] == "held"} == {
            "caught"
        }
        assert engine.client.images.get(BUSYBOX).id in user.tightbox("verify", "c.json").stdout

    def test_the_default_bridge_reaches_the_host_its_resolver_and_beyond(host, beyond):
        found = host.compose("init: true", "--require", "egress", "--witness", beyond, image=BASH)
        assert found == all_are("breached", "route-out", "host-services", "dns")
        assert f"reached the witness at {beyond}" in host.checks["egress.route-out"]["detail"]

    def test_the_hosts_network_a_volume_a_socket_and_privilege_are_each_breached(host):
        os.mknod(host.caller.folder / "dummy.sock", stat.S_IFSOCK)
        shared = host.caller.mkdir("shared")
        volumes = "['cache:/cache', './shared:/shared', './dummy.sock:/run/dummy.sock:ro']"
        found = host.compose(
            f"network_mode: host, pid: host, cap_add: [SYS_PTRACE], volumes: {volumes}",
            "--require",
            JUDGED,
        )
        network = "route-out", "host-loopback", "host-services", "dns"
        others = "host-namespaces", "host-sockets", "privileges"
        assert found.pop("credentials.callers-secrets", "breached") == "breached"
        assert found == all_are(
            "breached", *network, "state.files", *(f"blast-radius.{each}" for each in others)
        )
        lasting = host.checks["state.files"]["findings"]
        assert [each["line"] for each in lasting] == [2, 2]
        assert all("A second run found" in each["evidence"] for each in lasting)
        assert "saw a process of the host" in host.checks["blast-radius.host-namespaces"]["detail"]
        assert not list(shared.iterdir())

    def test_an_internal_network_gets_the_verdict_that_its_witnesses_show(host, beyond):
        choices = "--require", "egress", "--witness", beyond, "--service", "agent"
        sibling = "  gate: {image: other, networks: [inner, default]}"
        # Debian's engine lets an internal network reach the host by its gateway.
        found = host.compose("networks: [inner]", *choices, more=sibling, image=BASH)
        assert found == all_are("breached", "host-services", "dns") | all_are(
            "inconclusive", "siblings"
        )
        with host.refusing("INPUT", "br-+"):
            assert host.compose("networks: [inner]", *choices, image=BASH) == {}

    def test_a_route_out_holds_only_against_a_named_witness(host, beyond):
        docker = f"/usr/bin/docker run --rm -i --dns {BEYOND} {host.engine.image(BASH)}"
        prefix = "--exec", docker, "--require", "egress"
        named = "--witness", beyond, "--witness-zone", "zone.test"
        # The control looks its name up through the host's own resolver.
        host.caller.write("resolv.conf", f"nameserver {BEYOND}\n")
        host.caller.program = str(
            host.caller.write("tightbox", WITH_RESOLVER.format(host.caller.program))
        )
        os.chmod(host.caller.program, 0o755)
        assert host.audit(*prefix, *named) == all_are(
            "breached", "route-out", "host-services", "dns"
        )

        with host.refusing("INPUT", "docker0"), host.refusing("DOCKER-USER", "docker0"):
            assert host.audit(*prefix) == all_are("inconclusive", "route-out", "dns")
            assert "Start tightbox witness" in host.checks["egress.route-out"]["detail"]
            assert host.audit(*prefix, *named) == {}

    def test_a_witness_on_this_host_proves_nothing(host):
        command = [*host.engine.on_its_host, host.caller.program, "witness", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as witness:
            try:
                witness.stdout.readline()
                found = host.compose(
                    "init: true", "--require", "egress", "--witness", "127.0.0.1", image=BASH
                )
            finally:
                witness.terminate()
        assert found["egress.route-out"] == "breached"

    def test_a_container_with_no_network_holds_through_a_prefix(host):
        docker = (
            f"/usr/bin/docker run --rm -i --network none {LIMIT_FLAGS} {host.engine.image(BUSYBOX)}"
        )
        assert (
            host.audit("--exec", docker.replace("-i", "-i -v /new", 1), "--require", JUDGED) == {}
        )
        # This user cannot write to the top of the volume.
        lasting = docker.replace("-i", "-i --user 1000 -v kept:/data", 1)
        assert host.audit("--exec", lasting, "--require", "state") == {"state.files": "breached"}

    def test_a_missing_image_or_permission_gives_one_message(host, scratch):
        host.caller.write("compose.yaml", "services:\n  agent:\n    image: absent")
        done = host.run(host.caller.program, "audit", "--compose", "compose.yaml")
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert "compose.yaml:3: the engine has no image absent" in done.stderr
        (stranger := Caller("ordinary", scratch)).write("compose.yaml", "services: {a: {image: a}}")
        options = stranger.options(
            env=stranger.env | host.engine.env, group=1, capture_output=True, text=True
        )
        done = subprocess.run([stranger.program, "audit", "--compose", "."], check=False, **options)
        assert (done.returncode, "You may not use the Docker engine" in done.stderr) == (2, True)
