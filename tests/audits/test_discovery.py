"""Which files of a folder are tasks."""

import os

import pytest

from tests.lab.callers import Caller
from tightbox.audits.discovery import find_tasks
from tightbox.netpolicy.errors import TaskError

SOUND = "version: 1\n"


def found_in(folder, files, *paths, ceilings=()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    discovery = find_tasks([folder / each for each in paths or ["."]], ceilings)
    kinds = {
        str(each.path.relative_to(folder)): "broken" if isinstance(each.task, TaskError) else "task"
        for each in discovery.tasks
    }
    return kinds | {str(path.relative_to(folder)): kind for path, kind in discovery.skipped.items()}


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a/b/c/one.yaml", SOUND, "task"),
        (".hidden/ONE.YML", SOUND, "task"),
        ("one.yaml", "version: 1\r\nname: a\r\n".encode("utf-16"), "task"),
        ("one.json", '{"version": 1, "network": {"allow": []}}', "task"),
        ("rules.yaml", SOUND + "network: {allow: [a.test]}", "task"),
        ("ceiling/task.yaml", SOUND, "task"),
        ("ceiling-height.yaml", SOUND + "name: measure", "task"),
        ("one.yaml", SOUND + "network: {alow: []}", "broken"),
        ("one.yaml", SOUND + "sandbox: {workspace: missing}", "broken"),
        ("one.yaml", SOUND + "services: {db: {run: x}}", "broken"),
        ("one.yaml", "version: 2\nsandbox: {}", "broken"),
        ("one.yaml", "name: no version\nnetwork: {}", "broken"),
        ("one.yaml", "Version: 1\nsandbx: {}", "broken"),
        ("one.yaml", "version: 1\n\tname: [", "broken"),
        ("one.yaml", "{{{", "broken"),
        ("one.yaml", "", "broken"),
        ("task.yaml", "- a list", "broken"),
        ("one.json", '{"version": 1, "sandbox": 5}', "broken"),
        ("one.json", '{"version": 1 "sandbox": {}}', "broken"),
        ("one.json", '{"version": 1, "network": {"allow": [}', "broken"),
        ("task.json", "", "broken"),
        ("data.json", '{"version": 1, "rows": [', None),
        ("ceiling.yaml", SOUND + "network: {allow: [a.test]}", "a ceiling"),
        ("policies/prod.yaml", SOUND, "a ceiling"),
        ("limits.yaml", SOUND + "shared: [a.test]", "a ceiling"),
        ("security.yaml", SOUND + "sandbox: {tier: gvisor}", "a ceiling"),
        ("alarms.yaml", SOUND + "alarms: []", "a file of alarm sinks"),
        ("compose.yaml", "version: '3'\nservices: {a: {image: b}}\nnetworks: {}", "a Compose file"),
        ("compose.override.yaml", "services:\n  a:\n    ports: !reset []", "a Compose file"),
        ("task.schema.yaml", "$schema: https://example.com/s\ntype: object", "a schema"),
        ("pods.yaml", "apiVersion: v1\n---\napiVersion: v1", "another tool's file"),
        ("mkdocs.yml", "site_name: a", "another tool's file"),
        ("task.schema.json", '{"$schema": "x", "properties": {"version": 1}}', None),
        ("node_modules/a/task.yaml", SOUND, None),
        ("._task.yaml", b"\0\5", None),
    ],
)
def test_what_a_file_is_taken_for(tmp_path, name, text, kind):
    assert found_in(tmp_path, {name: text}) == ({name: kind} if kind else {})


def test_no_file_that_a_task_gives_its_sandbox_is_a_task(tmp_path):
    files = {
        "a/task.yaml": SOUND + "sandbox: {workspace: fixture}\ngrader: {run: x, source: ../checks}",
        "a/fixture/deep/task.yaml": SOUND + "sandbox: {workspace: ../../../c}",
        "b/task.yaml": SOUND + "sandbox:\n  workspace: fixture\nnetwork: {alow: []}",
        "b/fixture/config.yaml": "{{{",
        "c/one.yaml": SOUND + "sandbox: {workspace: .}",
        "c/two.yaml": SOUND,
        "checks/task.yaml": SOUND,
    }
    assert found_in(tmp_path, files) == {
        "a/task.yaml": "task",
        "a/fixture/deep/task.yaml": f"a file of the task {tmp_path}/a/task.yaml",
        "b/task.yaml": "broken",
        "c/one.yaml": "task",
        "c/two.yaml": "task",
        "checks/task.yaml": f"a file of the task {tmp_path}/a/task.yaml",
    }


def test_tasks_that_mount_each_other_are_both_found(tmp_path):
    files = {
        f"{own}/task.yaml": SOUND + f"sandbox: {{mounts: [{{source: ../{other}, target: /m}}]}}"
        for own, other in ("ab", "ba")
    }
    assert found_in(tmp_path, files) == dict.fromkeys(files, "task")


def test_a_task_counts_once_however_it_is_reached(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "a/z.yaml").symlink_to("task.yaml")
    paths = ("a", "a/task.yaml", "a/../a/task.yaml", ".")
    assert found_in(tmp_path, {"a/task.yaml": SOUND}, *paths) == {"a/task.yaml": "task"}


def test_what_is_named_is_a_task_unless_it_is_the_ceiling_in_force(tmp_path):
    files = {"ceiling.yaml": SOUND, "rules.yaml": SOUND, "notes.txt": "a: b"}
    assert found_in(tmp_path, files, *files, "missing", ceilings=[tmp_path / "rules.yaml"]) == {
        "ceiling.yaml": "task",
        "notes.txt": "broken",
        "missing": "broken",
        "rules.yaml": "the ceiling in force",
    }


def test_what_cannot_be_read_is_reported(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    (tmp_path / "gone.yaml").symlink_to("nowhere")
    (tmp_path / "more").symlink_to("more")
    assert found_in(tmp_path, {}) == {
        "gone.yaml": "broken",
        "pipe.yaml": "broken",
        "more": "a link that cannot be followed",
    }


@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_a_folder_that_cannot_be_entered_is_reported(scratch, mode):
    ordinary = Caller("ordinary", scratch)
    ordinary.mkdir("tasks")
    closed = ordinary.mkdir("tasks/closed")
    ordinary.mkdir("tasks/closed/one")
    closed.chmod(mode)
    done = ordinary.tightbox("audit", "tasks")
    closed.chmod(0o755)
    assert (done.returncode, "tasks/closed: It cannot be searched" in done.stdout) == (2, True)
