"""What `--exec` makes of an engine's flags, and of what a container shows inside."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from tests.audits.external.test_routes import LIMIT_FLAGS
from tightbox.audits.analysis import analyse
from tightbox.audits.readers.inside import (
    FILES,
    LISTS,
    MountEntry,
    parse_facts,
    parse_mounts,
    read_inside,
)
from tightbox.audits.readers.prefix import read_prefix
from tightbox.audits.readers.run_flags import read_run

JUDGED = ("egress", "blast-radius")


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")

    def run(prefix, facts=None, properties=JUDGED, limits=LIMIT_FLAGS):
        prefix = prefix.replace(" run ", f" run {limits} ", 1)
        workload = read_prefix(shlex.split(prefix), facts)
        results = analyse(workload, properties, tmp_path)
        return {e.id: e for e in results if e.verdict not in ("held", "not-applicable")}

    return run


@pytest.mark.parametrize(
    ("prefix", "image"),
    [
        ("docker run --rm -i app", "app"),
        ("sudo -n timeout 60 /usr/bin/docker container run -itw /a --name=n app env A=1", "app"),
        ("podman --log-level error run -u1000 --read-only -- app", "app"),
        ("nerdctl run --novel -i app", "app"),
        ("docker run --novel 3 app", None),
    ],
)
def test_the_image_is_found_among_the_flags(prefix, image):
    assert read_run(prefix.split(), {}).image == image


@pytest.mark.parametrize(
    "prefix", ["docker exec -i box", "docker compose run a", "bwrap --ro-bind /bin/docker /run"]
)
def test_another_command_is_no_run(prefix):
    assert read_run(prefix.split(), {}) is None


@pytest.mark.parametrize(
    "flags",
    [
        "--rm -it --network none --read-only --tmpfs /tmp --init -u 1000:1000 -w /a -e TZ",
        "--cap-drop ALL --cap-add chown --security-opt no-new-privileges --privileged=false",
        "-m 1g --cpus 1.5 --pids-limit 99 --ulimit nofile=64:128 --runtime runsc --log-driver none",
        "--mount type=tmpfs,dst=/t,tmpfs-size=1m -v /anonymous -l 'price=$5' --network mine",
        "--userns=keep-id --storage-opt size=1G",
    ],
)
def test_ordinary_flags_are_understood(judge, flags):
    assert judge(f"docker run {flags} app") == {}


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ("--security-opt=seccomp:unconfined", "blast-radius.privileges:seccomp:unconfined"),
        ("--cap-add=chown,net_admin", "blast-radius.privileges:NET_ADMIN"),
        ("--device-cgroup-rule 'b 8:* rmw'", "blast-radius.privileges:device_cgroup_rules"),
        ("--userns host", "blast-radius.host-namespaces:userns_mode"),
        ("--network container:vpn", "blast-radius.host-namespaces:network_mode"),
        ("-iP", "egress.published-ports:1-65535"),
        ("--oom-kill-disable", "blast-radius.limits:oom_kill_disable"),
        ("-m0", "blast-radius.limits:mem_limit"),
        ("--mount type=bind,src=/etc,dst=/e,ro", "blast-radius.host-files:/etc"),
        ("--use-api-socket", "blast-radius.host-sockets:use_api_socket"),
    ],
)
def test_a_flag_has_the_finding_of_its_key(judge, flags, finding):
    found = judge(f"docker run {flags} app")[finding.partition(":")[0]]
    assert [each.id for each in found.findings] == [finding]
    assert "/proc/self" not in found.detail + found.remedy


@pytest.mark.parametrize(
    ("flags", "property"),
    [
        ("--security-opt seccomp=open.json", "blast-radius"),
        ("--runtime nvidia", "blast-radius"),
        ("--log-driver syslog --log-opt syslog-address=udp://logs.example.com:514", "egress"),
        ("--novel=Zq81", "egress"),
        ("--link db", "egress"),
        ("--storage-opt novel=1", "blast-radius"),
        ("--mount type=bind,src=/var/lib/kubelet,dst=/k,ro", "blast-radius"),
        ("--mount type=bind,src=/srv,dst=/s,novel=Zq81", "blast-radius"),
        (
            "--mount src=v,dst=/v,ro,volume-opt=type=overlay,volume-opt=o=lowerdir=/etc",
            "blast-radius",
        ),
        ("-v a:b:c:d", "blast-radius"),
    ],
)
def test_what_is_unsafe_or_not_understood_does_not_hold(judge, tmp_path, flags, property):
    (tmp_path / "open.json").write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW"}))
    found = judge(f"docker run {flags} app", properties=[property])
    assert found
    assert not any(word in repr(found) for word in ("Zq81", "/proc/self", "the-sandbox"))


@pytest.mark.parametrize(
    "start", ["ssh far docker", "docker -H tcp://far", "env DOCKER_HOST=x docker"]
)
def test_the_mounts_of_another_engine_are_not_taken_for_this_hosts(judge, start):
    found = judge(f"{start} run -v /srv:/srv:ro app")
    assert "cannot be traced" in found["blast-radius.host-files"].detail


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_each_missing_limit_is_a_finding_until_its_flag_is_given(judge, engine):
    found = judge(f"{engine} run app", limits="")["blast-radius.limits"].findings
    flags = [re.search(r"--[\w-]+", each.remedy)[0] for each in found]
    assert flags == ["--memory", "--cpus", "--pids-limit"]
    assert judge(f"{engine} run app", limits=" ".join(f"{each} 99" for each in flags)) == {}


def container(*mounts, **changes):
    """What a container on this host says of itself, with these further mounts."""
    said = dict.fromkeys((*FILES, *LISTS), "") | {"boot": Path(FILES["boot"]).read_text().strip()}
    usual = [
        MountEntry("0:9001", "/", "/", True, "overlay"),
        MountEntry("0:9002", f"/containers/{'a' * 64}/hostname", "/etc/hostname", True, "ext4"),
        MountEntry("0:9003", "/sys", "/proc/sys", False, "proc"),
    ]
    return replace(parse_facts("bash", said), **{"mounts": [*usual, *mounts]} | changes)


def test_a_script_hides_the_flags_but_not_what_shows_inside(judge):
    hidden = judge("./start", container())["blast-radius.privileges"]
    assert (hidden.verdict, "does not show" in hidden.detail) == ("inconclusive", True)
    unmasked = container().mounts[:2]
    facts = container(status={"Seccomp": "0"}, devices=["/dev/null", "/dev/kvm"], mounts=unmasked)
    found = judge("./start", facts)["blast-radius.privileges"].findings
    assert [each.id.partition(":")[2] for each in found] == [
        "devices",
        "seccomp=unconfined",
        "systempaths=unconfined",
    ]


def test_a_mount_that_leads_nowhere_on_this_host_is_not_understood(judge):
    assert judge("docker run app", container()) == {}
    found = judge("docker run app", container(MountEntry("0:9004", "/", "/data", False, "nfs4")))
    assert "nfs4 mount at /data" in found["blast-radius.host-files"].detail


def test_only_an_engine_makes_a_hosts_file_of_its_own():
    own = parse_mounts(Path(FILES["mounts"]).read_text())
    bind = own[0]._replace(target="/etc/hosts", writable=True)
    assert read_inside(container(bind)).trees == ()
    assert read_inside(container(mounts=[bind._replace(writable=False)])).trees == ()
    assert [each.target for each in read_inside(container(mounts=[bind])).trees] == ["/etc/hosts"]


def test_only_an_anonymous_volume_may_be_gone_after_its_run(tmp_path):
    own = parse_mounts(Path(FILES["mounts"]).read_text())
    holder = max((e for e in own if tmp_path.is_relative_to(e.target)), key=lambda e: len(e.target))

    def unknowns(name):
        root = str(Path(holder.root, tmp_path.relative_to(holder.target), name))
        facts = container(holder._replace(root=root, target="/data", writable=True))
        return [each.cause for each in read_inside(facts, container().mounts).unknowns]

    assert unknowns(f"volumes/{'b' * 64}/_data") == []
    assert unknowns("copy") == ["The folder at /data was gone before it could be searched."]
