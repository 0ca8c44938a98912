"""The keys for limits, baselines, artifacts and grading."""

import os
import pickle
from pathlib import Path

import pytest

from tests.netpolicy.task_files import complaint, load
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Grader, Limits, Service, Tool
from tightbox.netpolicy.taskfile.load import with_workspace

MIB = 1024**2


@pytest.fixture
def folder(tmp_path):
    for name in ("fixture/hidden", "grader/cases", "grader-data", "system"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "system.tar").touch()
    (tmp_path / "alias").symlink_to("grader")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


def test_every_key_is_read(folder):
    task = load(
        folder,
        """
        sandbox:
          rootfs: system.tar
          tools: [node, npm, node]
          services:
            - redis-server
            - {run: postgres, ready: pg_isready, user: db, timeout: 2m}
          limits: {time: 1m, cpus: 2, memory: 1GiB, disk: 2MiB, processes: 9,
            output: 5, artifacts: 1KB}
        setup:
          run:
            - |
              cd src
              make
            - true
          allow: [packages.test]
          deny: [ads.test]
          user: root
          limits: {time: 2h, memory: 16MiB}
        artifacts: out/
        grader: {run: ./score, source: grader, score: exit-code, limits: {time: 5s, cpus: 1}}
        """,
    )
    assert task.sandbox.rootfs == folder / "system.tar"
    assert task.sandbox.tools == (Tool("node", 4), Tool("npm", 4))
    assert task.sandbox.services == (
        Service("redis-server", line=6),
        Service("postgres", "pg_isready", "db", 120, 7),
    )
    assert task.sandbox.time_limit == 60
    assert task.sandbox.limits == Limits(2, 1024 * MIB, 2 * MIB, 9, 5, 1000)
    assert task.sandbox.limits.line == 8
    setup = task.setup
    assert (setup.run, setup.user, setup.time_limit) == (("cd src\nmake", "true"), "root", 7200)
    assert setup.limits == Limits(memory=16 * MIB)
    assert [rule.label for rule in setup.allow + setup.deny] == ["setup.allow[0]", "setup.deny[0]"]
    assert task.policy.allow == ()
    assert task.artifacts == ("out",)
    assert task.grader == Grader("./score", folder / "grader", "exit-code", 5, Limits(cpus=1), 21)
    assert pickle.loads(pickle.dumps(task)).setup == setup


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("setup: make", "setup: {run: [make]}"),
        ("setup: [a, b]", "setup: {run: [a, b], limits: {time: 1h}}"),
        ("grader: make test", "grader: {run: make test, score: printed}"),
        ("sandbox: {services: a}", "sandbox: {services: [{run: a, timeout: 60}]}"),
        ("sandbox: {limits: {cpus: 500m}}", "sandbox: {limits: {cpus: .5}}"),
        ("sandbox: {limits: {cpus: 2}}", "sandbox: {limits: {cpus: 2.0 cores}}"),
        ("artifacts: [./x, /workspace/x, x/, .//x/.]", "artifacts: x"),
        ("artifacts: [., /workspace/]", "artifacts: '**'"),
        ("", "setup:\ngrader:\nartifacts: []\nsandbox: {tools: [], services: [], limits: {}}"),
    ],
)
def test_spellings_that_mean_the_same(folder, short, long):
    assert load(folder, short).digest == load(folder, long).digest


def test_a_task_with_none_of_these_keys_keeps_its_digest(folder):
    task = """
        name: pinned
        sandbox:
          workspace: .
          user: agent
          env: {LANG: C.UTF-8}
          mounts: [{source: ., target: /data}]
          limits: {time: 10m}
        network:
          allow: [{host: api.shop.test, methods: [GET], budget: {requests: 5}}]
          deny: [ads.shop.test]
        credentials: [{name: ci, kind: github, env: TOKEN}]
    """
    pinned = "ee94428e9f888c065824a2217b94598b0b035c36a05a80040b0802271af7df7a"
    assert load(folder, task).digest == pinned


def test_every_key_counts_in_the_digest(folder):
    limits = ["time: 1", "cpus: 1", "memory: 1GB", "disk: 1GB", "processes: 2", "output: 1GB"]
    limits = [f"limits: {{{limit}}}" for limit in limits]
    sandbox = [*limits, "limits: {artifacts: 1GB}", "rootfs: system", "tools: a", "services: a"]
    sandbox += [f"services: {{run: a, {key}}}" for key in ("ready: b", "user: b", "timeout: 1")]
    tasks = ["", "artifacts: a", "setup: a", "setup: [a, b]", "setup: [b, a]", "grader: a"]
    tasks += [f"sandbox: {{{key}}}" for key in sandbox]
    tasks += [f"setup: {{run: a, {key}}}" for key in (*limits, "allow: a", "deny: a", "user: a")]
    tasks += [f"grader: {{run: a, {key}}}" for key in (*limits, "source: .", "score: exit-code")]
    assert len({load(folder, task).digest for task in tasks}) == len(tasks)


def mounting(source, target="/data"):
    mounts = f"mounts: {{source: {source}, target: {target}}}"
    return f"sandbox: {{{mounts}}}\ngrader: {{run: a, source: grader}}"


@pytest.mark.parametrize(
    ("task", "advice"),
    [
        ("sandbox: {limits: {cpus: 0.009}}", "from 0.01"),
        ("sandbox: {limits: {cpus: 9000}}", "to 8192"),
        ("sandbox: {limits: {cpus: '0,5'}}", "0.5 or 500m"),
        ("sandbox: {limits: {cpus: nan}}", "0.5 or 500m"),
        ("sandbox: {limits: {cpu: 1}}", 'Did you mean "cpus"'),
        ("sandbox: {limits: {memory: 512}}", "counts bytes"),
        ("sandbox: {limits: {memory: 16MB}}", "16MiB or more"),
        ("sandbox: {limits: {memory: 512m}}", "512MiB"),
        ("sandbox: {limits: {disk: 1KiB}}", "1MiB or more"),
        ("sandbox: {limits: {disk: 99999999TiB}}", "1024TiB or less"),
        ("sandbox: {limits: {processes: 1}}", "from 2"),
        ("sandbox: {limits: {processes: 4194305}}", "to 4000000"),
        ("sandbox: {rootfs: absent}", "No such file"),
        ("sandbox: {rootfs: pipe}", "a folder or a tar file"),
        ("sandbox: {rootfs: /}", "host's own root"),
        ("sandbox: {rootfs: 'debian:12'}", "Export it"),
        ("sandbox: {tools: /opt/bin/deno}", '"deno"'),
        ("sandbox: {tools: node npm}", "[node, npm]"),
        ("sandbox: {services: [{run: [a, b]}]}", "several commands or the words of one"),
        ("sandbox: {services: [redis-server, --save]}", "an option"),
        ("sandbox: {services: [{ready: a}]}", 'no "run"'),
        ("setup: {allow: a.test}", 'no "run"'),
        ("setup: []", "no command"),
        ("setup: [a, ' ']", "blank"),
        ('setup: "a\\0"', "zero byte"),
        ("setup: [echo a: b]", "in quotes"),
        pytest.param(f"setup: {'a' * 140_000}", "into a script", id="long"),
        ("setup: {run: a, limits: {artifacts: 1MB}}", "not a known key"),
        ("setup: {run: a, allow: [a.test, {host: a.test:80, protocol: tcp}]}", "setup.allow[0]"),
        ("artifacts: out/../../x", '".."'),
        ("artifacts: /etc/passwd", "only files in /workspace"),
        ("artifacts: /workspace2/x", "only files in /workspace"),
        ("artifacts: ~/x", "only files in /workspace"),
        ("artifacts: '**.log'", "whole segment"),
        ("artifacts: '*.{a,b}'", "braces"),
        ("artifacts: 'run[0-9]'", "character classes"),
        ("artifacts: '!x'", "cannot exclude"),
        ("artifacts: out\\x", "backslash"),
        ("artifacts: a, b", "several patterns"),
        ("grader: [a, b]", "several commands or the words of one"),
        ("grader: {run: a, source: system.tar}", "not a folder"),
        ("grader: {run: a, score: exit}", "exit-code"),
        ("grader: {run: a, source: .}\nsandbox: {workspace: fixture}", "folder of its own"),
        ("grader: {run: a, source: alias}\nsandbox: {workspace: grader}", "folder of its own"),
        ("grader: {run: a, source: fixture/hidden}\nsandbox: {rootfs: fixture}", "would show"),
        *((mounting(source), "would show the agent") for source in (".", "alias", "grader/cases")),
        *((mounting("system", target), "in the way") for target in ("/grader", "/trial/x")),
    ],
)
def test_a_mistake_names_its_line_and_the_way_out(folder, task, advice):
    message = complaint(folder, task)
    assert message.startswith("task.yaml:2: ")
    assert advice in message
    assert "\n" not in message


@pytest.mark.parametrize(
    "task",
    [
        mounting("grader-data", "/grader-data"),
        "sandbox: {mounts: {source: grader, target: /grader}}",
        "sandbox: {workspace: fixture}\ngrader: {run: a, source: fixture/hidden}",
        "network: {allow: a.test}\nsetup: {run: a, allow: {host: a.test:80, protocol: tcp}}",
    ],
)
def test_near_misses_are_accepted(folder, task):
    load(folder, task)


def test_another_workspace_is_relative_to_the_caller(folder, monkeypatch):
    task = load(folder, "sandbox: {workspace: system}")
    monkeypatch.chdir(folder / "fixture")
    changed = with_workspace(task, Path("hidden"))
    assert (changed.sandbox.workspace, changed.digest) == (folder / "fixture/hidden", task.digest)


@pytest.mark.parametrize(
    ("task", "workspace", "cause"),
    [
        ("", "absent", "No such file"),
        ("", "system.tar", "not a folder"),
        ("grader: {run: a, source: grader}", "alias/cases", "would show the agent"),
        ("sandbox: {mounts: {source: system, target: /workspace}}", "fixture", "already fills"),
    ],
)
def test_another_workspace_is_checked_too(folder, task, workspace, cause):
    with pytest.raises(TaskError, match=cause):
        with_workspace(load(folder, task), folder / workspace)
