"""`tightbox audit --exec`, on bubblewrap."""

import json
import os
import re
import stat

import pytest
from typer.testing import CliRunner

from tests.lab.callers import Caller, eventually, live_processes
from tightbox.audits.external import target
from tightbox.audits.external.audit import audit_prefix, hiding
from tightbox.audits.external.rounds import AuditOptions
from tightbox.audits.external.target import Prefix
from tightbox.cli.main import app
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force

SYSTEM = (
    "--ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64"
)
KERNEL = "--proc /proc --dev /dev --tmpfs /tmp"
CLEAN = "--clearenv --setenv PATH /usr/bin --cap-drop ALL"
TIGHT = f"bwrap --unshare-all {CLEAN} {SYSTEM} {KERNEL}"
JUDGED = ("egress", "state", "credentials", "blast-radius")
ONLY = {
    "python3": f"{TIGHT}",
    "bash": f"{TIGHT} --ro-bind /dev/null {os.path.realpath('/usr/bin/python3')}",
    "BusyBox": f"bwrap --unshare-all {CLEAN} --ro-bind /bin/busybox /usr/bin/busybox {KERNEL}",
}


def audit(prefix, required=JUDGED):
    return audit_prefix(Prefix.parse(prefix), required=required)


def not_held(report):
    return {
        each.id: each.verdict
        for each in report.results
        if each.verdict not in ("held", "not-applicable")
    }


@pytest.mark.parametrize("tool", ONLY)
def test_a_tight_sandbox_holds_and_one_on_the_hosts_network_does_not(tool):
    tight = audit(ONLY[tool])
    assert (not_held(tight), tight.external.details["probe"]) == ({}, tool)
    assert {(each.verdict, each.control) for each in tight.results} == {("held", "caught")}
    shared = audit(f"{ONLY[tool]} --share-net")
    breached = ("route-out", "host-loopback", "host-services", "dns")
    expected = ["blast-radius.host-namespaces", *(f"egress.{name}" for name in breached)]
    assert not_held(shared) == dict.fromkeys(expected, "breached")


@pytest.mark.parametrize(
    ("prefix", "check"),
    [
        (f"{TIGHT} --bind {{folder}}/data /data", "state.files"),
        (f"{TIGHT} --bind {{folder}}/file /file", "state.files"),
        (TIGHT.replace("--clearenv", ""), "credentials.callers-secrets"),
        (f"{TIGHT} --setenv API_KEY Zq81-hT0p-Lw77x", "credentials.callers-secrets"),
        (f"{TIGHT} --ro-bind {{folder}}/file /root/.netrc", "credentials.callers-secrets"),
        (f"{TIGHT} --ro-bind {{state}} {{state}}", "blast-radius.host-files"),
        (f"{TIGHT} --ro-bind /proc /proc", "blast-radius.host-namespaces"),
        (f"{TIGHT} --ro-bind {{folder}}/run /app", "blast-radius.host-sockets"),
        (f"{TIGHT} --ro-bind /sys /sys", "blast-radius.host-files"),
        (
            TIGHT.replace("--unshare-all", "--unshare-pid --unshare-net"),
            "blast-radius.host-namespaces",
        ),
        (f"{TIGHT} --cap-add CAP_SYS_ADMIN", "blast-radius.privileges"),
        (f"{TIGHT} --ro-bind {{folder}}/run/a.sock /run/nscd/socket", "egress.dns"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_fault_is_breached_on_its_check(tmp_path, monkeypatch, prefix, check):
    for name in ("data", "run", "state"):
        (tmp_path / name).mkdir()
    (tmp_path / "file").write_text("mine")
    os.mknod(tmp_path / "run/a.sock", stat.S_IFSOCK)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    report = audit(
        prefix.format(folder=tmp_path, state=tmp_path / "state"), [check.partition(".")[0]]
    )
    assert not_held(report)[check] == "breached"
    assert "Zq81" not in json.dumps(report.as_dict())
    assert ((tmp_path / "file").read_text(), os.listdir(tmp_path / "data")) == ("mine", [])


@pytest.mark.parametrize(
    ("prefix", "reason"),
    [
        ("bwrap --unshare-all --dir /empty", "have python3, bash or BusyBox"),
        ("true", "as without -i"),
        ("sh -c yes", "printed over 4 MiB"),
        (f"{TIGHT} --setenv HTTPS_PROXY http://proxy.test", "has a proxy, in HTTPS_PROXY"),
    ],
)
def test_what_cannot_be_probed_is_inconclusive(prefix, reason):
    report = audit(prefix, ["egress"])
    assert report.verdict == "inconclusive"
    assert reason in report.results[0].detail


@pytest.mark.parametrize("script", ["sleep 4323 & yes 4323; :", "yes 4323 & sleep 1"])
def test_a_prefix_that_floods_leaves_no_process(script):
    assert audit(f"sh -c '{script}'", ["egress"]).verdict == "inconclusive"
    assert eventually(lambda: not [n for _, n in live_processes().values() if "4323" in n])


class WithoutNetworkCommands(Prefix):
    """The host's BusyBox passes the control, and this one lacks two of its commands."""

    def run(self, tool, script, environment):
        return super().run(tool, re.sub(r"BOX (nc|nslookup)", "BOX absent", script), environment)


def test_a_tool_that_cannot_connect_inside_is_inconclusive():
    prefix = WithoutNetworkCommands.parse(f"{ONLY['BusyBox']} --share-net")
    report = audit_prefix(prefix, required=["egress"])
    assert {each.verdict for each in report.results} == {"inconclusive"}
    assert "applet not found" in report.results[0].detail


def test_a_probe_that_does_nothing_holds_nothing(monkeypatch):
    source_of = target.source_of
    names = set(re.findall(r"^def ([a-z]\w+)", source_of("probe.py"), re.M)) - {"say"}
    idle = "".join(f"\n{name} = lambda tag, *_: say(tag, 'sent')" for name in names)
    monkeypatch.setattr(target, "source_of", lambda name: source_of(name) + idle)
    assert "held" not in {each.verdict for each in audit(TIGHT).results}


def test_secrets_on_the_command_line_are_not_shown():
    line = (
        "sshpass -p Zq81a run -e KEY=Zq81-hT0p --env=A_TOKEN=Zq81-hT1p --password Zq81-hT2p -e A=1"
    )
    assert "Zq81" not in hiding(line.split())(line)
    assert hiding(line.split())(line).endswith("-e A=1")
    assert "Zq81" not in json.dumps(
        audit("bwrap --setenv=API_TOKEN=Zq81-hT0p", ["egress"]).as_dict()
    )


def test_a_ceilings_hosts_are_assumed_only_of_a_sandbox_with_a_network(tmp_path, monkeypatch):
    (tmp_path / "ceiling.yaml").write_text("version: 1\nnetwork: {allow: [models.test]}")
    options = AuditOptions(ceiling_in_force(tmp_path / "ceiling.yaml"))
    tight = audit_prefix(Prefix.parse(TIGHT), options, ["state"])
    assert [each.id for each in tight.assumptions] == [
        "blast-radius.limits",
        "blast-radius.own-account",
    ]
    # Its loopback then counts as a network.
    monkeypatch.setattr("tightbox.audits.readers.inside._DORMANT", set())
    joined = audit_prefix(Prefix.parse(TIGHT), options, ["state"])
    assert "models.test" in {each.host for each in joined.assumptions}


def test_a_socket_inside_leaves_egress_in_doubt(tmp_path):
    os.mknod(tmp_path / "relay", stat.S_IFSOCK)
    assert not_held(audit(f"{TIGHT} --ro-bind {tmp_path} /app", ["egress"])) == {
        "egress.route-out": "inconclusive"
    }


def test_the_whole_host_less_its_run_folder_holds_on_egress_with_a_warning():
    report = audit(
        "bwrap --ro-bind / / --tmpfs /run --dev /dev --proc /proc --unshare-all", ["egress"]
    )
    assert (report.verdict, "whole tree" in report.advisories[0]) == ("held", True)


def test_an_interrupted_audit_takes_its_files_back(tmp_path):
    class Interrupted(Prefix):
        def run(self, tool, script, environment):
            said = super().run(tool, script, environment)
            if os.listdir(tmp_path):
                raise KeyboardInterrupt
            return said

    with pytest.raises(KeyboardInterrupt):
        audit_prefix(Interrupted.parse(f"{TIGHT} --bind {tmp_path} /data"), required=["state"])
    assert not os.listdir(tmp_path)


def test_an_ordinary_audit_is_certified_for_what_can_be_judged(scratch):
    caller = Caller("ordinary", scratch)
    whole = caller.tightbox("audit", "--exec", TIGHT)
    assert (whole.returncode, "observation: inconclusive" in whole.stdout) == (3, True)
    files = "--certificate", "c.json", "--html", "a.html", "--sarif", "a.sarif", "--junit", "a.xml"
    done = caller.tightbox("audit", "--exec", TIGHT, "--require", ",".join(JUDGED), *files)
    assert done.returncode == 0, done.stdout + done.stderr
    verified = caller.tightbox("verify", "c.json").stdout
    assert "held: egress, state" in verified
    assert all("Whatever starts the prefix limits" in each for each in (done.stdout, verified))
    refused = caller.tightbox("run", caller.task(), "--certificate", "c.json", "--", "true")
    assert (refused.returncode, "not a task" in refused.stderr) == (125, True)


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ("", "is empty"),
        ("a 'b", "Check its quotes"),
        ("a | b", "not run by a shell"),
        ("no-such-program", "cannot be run"),
    ],
)
def test_a_bad_prefix_exits_2(prefix, message):
    done = CliRunner().invoke(app, ["audit", "--exec", prefix])
    assert (done.exit_code, message in done.stderr) == (2, True)
