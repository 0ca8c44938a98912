"""Writable mounts that hold files which the host later runs."""

import json

import pytest

from tests.lab.trials import task_text
from tightbox.audits.analysis import analyse
from tightbox.audits.readers.task import read_task
from tightbox.netpolicy.taskfile.ceiling import load_under

CHECK = "blast-radius.host-execution"


@pytest.fixture
def audit(tmp_path):
    def run(paths, *mounts, more=""):
        for path in paths.split():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).touch()
        keys = "source", "target", "writable"
        listed = json.dumps([dict(zip(keys, each, strict=True)) for each in mounts])
        (tmp_path / "task.yaml").write_text(task_text(f"sandbox: {{mounts: {listed}}}\n{more}"))
        workload = read_task(load_under(tmp_path / "task.yaml", None))
        return {e.id: e for e in analyse(workload, ["state", "blast-radius"], tmp_path)}

    return run


@pytest.mark.parametrize(
    ("paths", "source", "kind"),
    [
        ("a/deep/er/.git", "a", "git"),
        ("a/HEAD a/objects/x a/refs/x", "a", "git"),
        ("a/.git/hooks/x", "a/.git/hooks", "git"),
        ("a/app.code-workspace", "a", "editor"),
        ("a/.devcontainer/devcontainer.json", "a", "dev-container"),
        ("a/.claude/settings.json", "a", "coding-agent"),
        ("a/.zshrc", "a/.zshrc", "shell"),
        ("a/.config/systemd/user/x.service", "a", "scheduler"),
        ("a/cron.d/job", "a/cron.d", "scheduler"),
        ("a/.venv/pyvenv.cfg", "a", "programs"),
        ("", ".", "definition"),
    ],
)
def test_each_kind_is_a_finding_of_its_own(audit, paths, source, kind):
    found = audit(paths, (source, "/mnt", True))[CHECK].findings
    assert [each.id.rpartition(":")[2] for each in found] == [kind]
    assert audit(paths, (source, "/mnt", False))[CHECK].verdict == "held"


def test_a_folder_of_results_or_a_covered_repository_holds(audit):
    assert audit("a/out.csv a/logs/profile a/run.sh", ("a", "/mnt", True))[CHECK].verdict == "held"
    whole, hooks = ("a/.git", "/mnt/.git", False), ("a/.git/hooks", "/mnt/.git/hooks", False)
    assert audit("a/.git/hooks/x", ("a", "/mnt", True), whole)[CHECK].verdict == "held"
    # Its settings can still name another folder of hooks.
    assert audit("", ("a", "/mnt", True), hooks)[CHECK].verdict == "breached"


def test_a_waiver_of_the_lasting_state_does_not_accept_it(audit):
    waiver = "waivers: [{finding: 'state.files:./a', reason: r, owner: o, expires: 2100-01-01}]"
    found = audit("a/.git/config", ("a", "/mnt", True), more=waiver)
    assert (found["state.files"].verdict, found[CHECK].verdict) == ("waived", "breached")
