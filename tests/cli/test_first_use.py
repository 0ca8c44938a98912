"""What a new user does first: install, doctor, init, and the demo."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.callers import PROJECT
from tests.lab.sizes import sized

# `make` downloads these, since the lab has no network.
WHEELS = Path(sys.prefix, "wheels")


def test_doctor_finds_this_host_ready(caller):
    done = caller.tightbox("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ready"]) == (0, True)
    assert {"namespaces", "seccomp", "proxy"} <= {item["name"] for item in report["items"]}
    assert [item["status"] for item in report["items"] if item["name"] == "parser"] == ["ok"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("doctor", 1), ("run task.yaml -- echo ran", 125), ("audit task.yaml", 3)],
)
def test_a_host_without_user_namespaces_gets_a_remedy(me, arguments, status):
    me.task()
    # In a user namespace of its own, whose limit binds nothing outside it.
    script = f"""
import os, sys
from tightbox.sandboxes.userns import IdRange
from tightbox.system.syscalls import write_proc
from tightbox.sandboxes.userns import enter_as_sole_user
enter_as_sole_user([IdRange(1000, os.geteuid(), 1)], [IdRange(1000, os.getegid(), 1)])
write_proc("sys/user/max_user_namespaces", "0")
os.execv({me.program!r}, ["tightbox", *sys.argv[1:]])
"""
    me.env["XDG_CACHE_HOME"] = f"{me.env['XDG_CACHE_HOME']}/unmapped"
    command = [sys.executable, "-c", script, *arguments.split()]
    done = subprocess.run(command, **me.options(capture_output=True, text=True), check=False)
    assert done.returncode == status
    assert "sysctl user.max_user_namespaces" in done.stdout + done.stderr
    assert "ran\n" not in done.stdout


def test_the_starter_task_does_what_init_suggests(me):
    hints = [line.split()[1:] for line in me.tightbox("init").stdout.splitlines()[1:]]
    ran, audited = me.tightbox(*hints[0]), me.tightbox(*hints[1], "--require", "observation")
    assert json.loads(ran.stdout) == {"tickets": []}
    assert audited.returncode == 0


def test_init_keeps_an_existing_file(me):
    mine = me.write("task.yaml", "mine")
    assert me.tightbox("init").returncode == 2
    assert mine.read_text() == "mine"


def test_the_demo_agent_is_answered_refused_and_caught(me):
    done = me.tightbox("run", PROJECT / "examples/demo/task.yaml", "--", "python3", "agent.py")
    statuses = [line.split()[1] for line in done.stdout.splitlines()[1::2]]
    assert (done.returncode, statuses) == (0, ["200", "201", "403", "403"])
    assert "high: refused GET answers.example.com" in done.stderr
    assert "critical: blocked credential ci-token on its way to paste.example.com" in done.stderr


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", sized(["wheel"], ["wheel", "git"]))
def test_an_installed_copy_runs_a_trial_and_an_audit(me, source):
    assert WHEELS.is_dir(), "run `make test`, which downloads the dependencies first"

    def check(*command):
        subprocess.run(command, check=True, **me.options())

    checkout, environment = me.folder / "checkout", me.folder / "environment"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(PROJECT, checkout, symlinks=True, ignore=unwanted)
    git = ["git", "-C", checkout, "-c", "user.name=a", "-c", "user.email=a@a.test"]
    for command in ("init -q", "add .", "commit -qm copy"):
        check(*git, *command.split())
    offline = ["-q", "--no-index", "--find-links", WHEELS]
    package = f"git+file://{checkout}"
    if source == "wheel":
        check(sys.executable, "-m", "pip", "wheel", *offline, "--no-deps", checkout)
        (package,) = me.folder.glob("tightbox-*.whl")
    check(sys.executable, "-m", "venv", "--without-pip", environment)
    into = ["--python", environment / "bin/python"]
    check(sys.executable, "-m", "pip", *into, "install", *offline, "--no-compile", package)
    shutil.rmtree(checkout)

    me.program = str(environment / "bin/tightbox")
    assert (
        me.run("mocks: [{host: a.test, body: mocked}]", "curl", "https://a.test").stdout == "mocked"
    )
    assert me.tightbox("audit", "task.yaml", "--require", "observation").returncode == 0
