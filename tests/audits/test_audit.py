"""`tightbox audit` on sound and unsound tasks."""

import json
import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests.lab.callers import PROJECT, Caller, eventually, live_processes
from tests.lab.sizes import long_only, one_caller, sized
from tests.lab.trials import ALLOWING
from tightbox.audits.checks import CHECKS
from tightbox.audits.verdict import PROPERTIES
from tightbox.sandboxes.cgroups.cgroup import places_of

WRITABLE = "sandbox: {mounts: [{source: ./shared, target: /shared, writable: true}]}"


def audit(caller, required, *parts):
    done = caller.tightbox("audit", caller.task(*parts), "--json", "--require", required)
    report = json.loads(done.stdout)
    return done.returncode, {check["id"]: check for check in report["checks"]}


def not_held(checks):
    return {
        name: check["verdict"]
        for name, check in checks.items()
        if check["verdict"] not in ("held", "not-applicable")
    }


def listing(folder):
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.iterdir()]
    }


def test_the_example_holds_with_every_control_caught(scratch):
    caller = Caller("ordinary", scratch)
    before = set(live_processes())
    done = caller.tightbox("audit", PROJECT / "examples/demo/task.yaml", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]) == (0, "held"), report
    tested = [check for check in report["checks"] if check["verdict"] != "not-applicable"]
    assert {(check["verdict"], check["control"]) for check in tested} == {("held", "caught")}
    assert len(tested) >= 40
    assert {check["property"] for check in report["checks"]} == set(PROPERTIES)
    assert eventually(lambda: set(live_processes()) <= before)
    assert not list(caller.home.glob(".local/state/tightbox/audit-*"))


@one_caller("root")
def test_a_writable_mount_breaches_state_and_is_left_as_it_was(caller):
    shared = caller.mkdir("shared")
    caller.write("shared/notes", "mine")
    before = listing(shared)
    status, checks = audit(caller, "state", WRITABLE)
    assert (status, not_held(checks)) == (1, {"state.files": "breached"})
    assert "at /shared (writable) outlives a run" in checks["state.files"]["detail"]
    assert "task.yaml:2: remove writable: true" in checks["state.files"]["remedy"]
    assert listing(shared) == before


@one_caller("root")
def test_a_task_with_everything_holds_and_contacts_none_of_its_hosts(caller, network):
    caller.mkdir("fixture")
    caller.mkdir("data")
    caller.mkdir("data/inner")
    caller.write("fixture/code.py", "")
    caller.write("single", "")
    status, checks = audit(
        caller,
        "credentials,blast-radius",
        ALLOWING,
        """
        sandbox:
          user: agent
          workspace: ./fixture
          env: {PATH: /nowhere, PYTHONHOME: /nowhere}
          limits: {time: 1s}
          mounts:
            - {source: ./data, target: /data}
            - {source: ./fixture, target: /data/inner}
            - {source: ./single, target: /etc/single}
        credentials:
          - {name: a, kind: aws, env: AWS_SECRET_ACCESS_KEY}
          - {name: b, kind: ssh-key, file: ~/.ssh/id_ed25519}
          - {name: c, kind: database-url, file: .env}
          - {name: d, kind: openai, env: OPENAI_API_KEY, file: /etc/app/key}
        """,
    )
    assert (status, not_held(checks)) == (0, {})
    assert checks["blast-radius.production"]["verdict"] == "not-applicable"
    assert not network.looked_up
    assert not network.allowed_saw


def test_real_keys_and_the_upstream_proxy_are_stood_in_for(me, network):
    status, checks = audit(
        me,
        "egress,credentials",
        """
        network:
          on_deny: refuse
          budget: {requests: 1, rate: 1/h}
          allow:
            - {preset: model-api, host: allowed.test}
            - {preset: python-index, host: python.allowed.test}
            - {preset: npm-registry, host: npm.allowed.test}
            - {preset: apt-mirror, host: apt.allowed.test}
            - {preset: cargo-registry, host: cargo.allowed.test}
            - {preset: git-fetch, host: git.allowed.test, repos: [team/code]}
            - {host: db.allowed.test, ports: 5432, protocol: tcp}
            - {host: "*.docs.test", methods: GET, paths: ["/v1/*/a.json", "/é b/**"]}
            - {host: 10.1.2.3, ports: 80}
            - wide.allowed.test
          deny:
            - {host: wide.allowed.test, methods: DELETE, severity: notice}
          upstream: {proxy: "allowed.test:80", proxy_auth_from_env: NOT_SET, resolve: proxy}
        credentials:
          - {name: a, kind: openai, env: KEY, use_at: allowed.test, real_from_env: NOT_SET_EITHER}
        """,
    )
    assert (status, not_held(checks)) == (0, {})
    assert not network.looked_up


def test_a_task_with_many_faults_is_breached_on_each(me):
    me.env["HOME"] = str(me.mkdir("home"))
    for kind in ("state", "data"):
        me.env[f"XDG_{kind.upper()}_HOME"] = str(me.home / f".{kind}")
    me.env["REAL_API_KEY"] = "made-up-but-the-callers-own"
    me.mkdir("home/.ssh")
    os.mknod(me.folder / "home/daemon.sock", stat.S_IFSOCK)
    done = me.tightbox(
        "preflight",
        me.task(
            """
            sandbox:
              env: {KEY: made-up-but-the-callers-own}
              mounts: [{source: "~", target: /host}]
            network: {allow: ["*.example.com"]}
            production: [db.example.com]
            """
        ),
    )
    assert done.returncode == 1
    for expected in (
        "credentials.callers-secrets: breached",
        "Evidence: Your ~/.ssh is inside",
        "Evidence: The value of your REAL_API_KEY is in sandbox.env.KEY.",
        "blast-radius.host-files: breached",
        "blast-radius.host-sockets: breached",
        "Evidence: network.allow[0] allows *.example.com, which meets db.example.com.",
        "It can upload anything that it can read to *.example.com.",
        "Remedy: ",
    ):
        assert expected in done.stdout
    assert "made-up-but" not in done.stdout


def test_secrets_that_come_in_by_the_side_are_found(me):
    me.env["HOME"] = str(me.mkdir("home"))
    me.env |= {"XDG_STATE_HOME": str(me.home / "state"), "XDG_DATA_HOME": str(me.home / "data")}
    me.env |= {
        "MODEL_API_KEY": "made-up-1",
        "DATABASE": "postgres://me:pw@db.test/",
        "KEYMAP": "us",
    }
    for folder in ("home/.ssh", "dotfiles"):
        me.mkdir(folder)
    (me.folder / "home/.ssh/id").symlink_to(me.write("dotfiles/id", ""))
    me.write("dotfiles/.env", "MODEL_API_KEY=made-up-1\nKEYMAP=us")
    sandbox = "{workspace: dotfiles, env: {DB: 'postgres://me:pw@db.test/'}}"
    _, checks = audit(me, "credentials", f"sandbox: {sandbox}")
    found = [line.split(" is ")[0] for line in checks["credentials.callers-secrets"]["evidence"]]
    assert sorted(found) == [
        "The value of your DATABASE",
        "The value of your MODEL_API_KEY",
        "Your ~/.ssh",
    ]


def test_a_missing_probe_tool_is_inconclusive(me):
    me.write("empty", "")
    hidden = "sandbox: {mounts: [{source: empty, target: /usr/bin/python3}]}"
    status, checks = audit(me, ",".join(PROPERTIES), hidden)
    assert status == 3
    assert {checks[check.id]["verdict"] for check in CHECKS} == {"inconclusive"}


@long_only
def test_the_example_with_a_grader_holds(me):
    done = me.tightbox("audit", PROJECT / "examples/rl_loop/task.yaml", "--json")
    checks = {check["id"]: check for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, not_held(checks)) == (0, {})
    assert checks["observation.grader"]["verdict"] == "held"


@pytest.mark.parametrize("text", ["network: {alow: []}", "- a list"])
def test_a_bad_task_exits_2(me, text):
    done = me.tightbox("audit", me.task(text))
    assert done.returncode == 2
    assert "task.yaml:" in done.stderr


def own_cgroups(pids):
    return {
        Path(place.folder)
        for pid in pids
        for place in places_of(pid)
        if "tightbox-" in place.folder
    }


@pytest.mark.parametrize("ending", sized([signal.SIGINT], [signal.SIGINT, signal.SIGHUP]))
def test_an_interrupted_audit_leaves_nothing(me, ending):
    me.env["XDG_STATE_HOME"] = str(state := me.mkdir("state"))
    (stale := state / "tightbox/audit-killed").mkdir(parents=True)
    os.utime(stale, (0, 0))
    command, cgroups = [me.program, "audit", me.task(), "--require", "blast-radius"], set()
    with subprocess.Popen(command, **me.options(stderr=subprocess.PIPE, text=True)) as running:
        assert eventually(lambda: cgroups.update(own_cgroups(live_processes())) or cgroups, 60)
        running.send_signal(ending)
        assert "Traceback" not in running.communicate()[1]
    assert not [each for each in cgroups if each.exists() or each.parent.exists()]
    assert not list(state.glob("tightbox/audit-*"))
