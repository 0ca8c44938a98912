"""`tightbox audit` of several tasks. One property keeps the audits short."""

import json
import signal
import tarfile
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.lab.docker import PYTHON, add_system
from tests.lab.sizes import sized
from tightbox.audits import analyser, dispatch, live, probe_script
from tightbox.audits.audit import audit_task, audit_with
from tightbox.audits.live import LiveChecks
from tightbox.audits.preflight import preflight
from tightbox.audits.verdict import Observation
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint

WRITABLE = "sandbox: {mounts: [{source: ../data, target: /data, writable: true}]}"
UNSTARTABLE = "sandbox: {tools: [no-such-program]}"
NO_PROBE = "sandbox: {mounts: [{source: ../data, target: /usr/lib/python3}]}"
EVERYTHING = """
sandbox: {workspace: ../fixture, mounts: [{source: ../data, target: /data}]}
network: {allow: [{host: docs.test, methods: GET}]}
mocks: [{host: api.test, body: hello}]
credentials: [{name: token, kind: github, file: ~/.token}]
"""


def write_tasks(folder, **tasks):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for name, text in tasks.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "task.yaml").write_text(f"version: 1\n{text}")
    return [folder / name / "task.yaml" for name in tasks]


def test_a_fleet_gets_one_summary_its_reports_and_a_certificate_for_each_that_holds(me):
    me.env["XDG_STATE_HOME"] = str(me.mkdir("state"))
    tasks = {"a": "", "b<i>": "network: {alow: []}", "c": WRITABLE, "d": UNSTARTABLE, "e": ""}
    write_tasks(me.mkdir("tasks"), **tasks)
    audit = ("audit", "tasks", "tasks/a/task.yaml", "--require", "state", "--certificate", "out")
    done = me.tightbox(*audit, "--json", "--html", "r.html", "--sarif", "r.sarif", "--junit", "r.x")
    fleet = json.loads(done.stdout)
    assert (done.returncode, fleet["verdict"]) == (1, "breached"), fleet
    verdicts = [each["verdict"] for each in fleet["tasks"]]
    assert verdicts == ["held", None, "breached", "inconclusive", "held"]
    assert "task.yaml:2" in fleet["tasks"][1]["error"]
    assert done.stderr.count("] state.ports") == 1
    assert not fleet["tasks"][0]["reused"]
    first, last = (Path(fleet["tasks"][n]["certificate"]["path"]) for n in (0, 4))
    assert set((me.folder / "out").iterdir()) == {first, last} != {first}

    page = (me.folder / "r.html").read_text()
    assert ("b&lt;i&gt;" in page, "<i>" in page) == (True, False)
    pages = [each.name for each in (me.folder / "r-tasks").iterdir()]
    assert [name in page for name in pages] == [True] * 4
    (run,) = json.loads((me.folder / "r.sarif").read_text())["runs"]
    rules = [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert all(rules[each["ruleIndex"]] == each["ruleId"] for each in run["results"])
    assert {"task.audited", "state.files"} <= {each["ruleId"] for each in run["results"]}
    suites = ElementTree.parse(me.folder / "r.x").getroot()
    failed = {each.get("name") for each in suites if each.get("failures") != "0"}
    assert failed == {"tasks/c/task.yaml: state"}

    write_tasks(me.folder / "tasks", c="", d="", e="name: [")
    done = me.tightbox(*audit, "--html", "r.html")
    assert (done.returncode, "] state." in done.stderr) == (2, False), done.stderr
    assert done.stdout.endswith("5 tasks: inconclusive (2 not audited, 3 held)\n")
    assert "Reused: " in done.stdout
    assert all("so not tested: egress, credentials" in each for each in (done.stdout, page))
    assert "reused from 20" in (me.folder / "r-tasks" / f"{first.stem}.html").read_text()
    assert (first.exists(), last.exists()) == (True, False)
    assert not (me.folder / "r-tasks" / f"{last.stem}.html").exists()
    certified = json.loads(me.tightbox("verify", first, "--json").stdout)["certificate"]
    assert "state.ports" in certified["reused"]

    # Each of these needs a start of its own, so the audit is still at work when it is stopped.
    write_tasks(
        me.folder / "tasks", **{f"f{n}": f"sandbox: {{env: {{N: {n}}}}}" for n in range(99)}
    )
    first.unlink()
    with me.spawn(*audit, "--json") as running:
        assert any("f0/task.yaml: held" in line for line in running.stderr)
        running.send_signal(signal.SIGINT)
        output, errors = running.communicate()
    fleet = json.loads(output)
    assert (running.returncode, "Traceback" in errors, first.exists()) == (130, False, True)
    assert fleet["tasks"][-1]["error"] == "The audit was interrupted."
    assert not list(me.folder.glob("state/tightbox/audit-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tasks/data"], "No task was found"),
        (["tasks", "--certificate", "tasks/a/task.yaml"], "must be a folder"),
        (["tasks", "--junit", "tasks/b/task.yaml"], "would overwrite the task"),
    ],
)
def test_a_mistake_that_concerns_every_task_stops_the_audit_at_once(me, arguments, message):
    write_tasks(me.mkdir("tasks"), a="", b="name: [")
    done = me.tightbox("audit", *arguments)
    assert (done.returncode, message in done.stderr, done.stdout) == (2, True, "")


def verdicts(report):
    return {each.id: (each.verdict, each.control, each.findings) for each in report.results}


def test_a_task_has_the_same_verdicts_alone_in_a_fleet_and_reused(trials, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "tasks/data").mkdir(parents=True)
    (tmp_path / "tasks/fixture").mkdir()
    (notes := tmp_path / "tasks/data/notes").touch()
    more = [WRITABLE, UNSTARTABLE, "sandbox: {user: agent}", "network: {on_deny: refuse}"]
    texts = ["", *sized([], more), NO_PROBE, EVERYTHING]
    tasks = [trials.load(each.replace("../", "tasks/")) for each in texts]
    quick = sized(True, False)
    with LiveChecks(timedelta()) as shared:
        together = [audit_with(shared, task, quick=quick) for task in tasks]
    assert [each.verdict for each in together[-2:]] == ["inconclusive", "held"]
    for task, report in zip(tasks[1:], together[1:], strict=True):
        alone = audit_task(task, quick=quick, max_age=timedelta())
        assert (verdicts(alone), alone.reused) == (verdicts(report), {})

    monkeypatch.delattr(dispatch, "Child")
    for _ in range(2):
        again = preflight(tasks[-1]).report
        assert (again.verdict, "credentials.planted-leak" in again.reused) == ("held", True)
    assert verdicts(again) == verdicts(alone) or not quick

    # This changes none of the conditions, and what an analyser finds is never reused.
    notes.write_text(mint(CredentialSpec("", CredentialKind.GITHUB)).value)
    later = preflight(tasks[-1]).report
    assert later.verdict == "breached"
    assert "credentials.foreign-secrets" in later.reused_controls


def test_a_control_is_shared_among_tasks_only_once_it_was_caught(trials, monkeypatch):
    task, planted = trials.load(""), []

    def verdict(checks):
        report = audit_with(checks, task, required=["state"])
        return next(each.verdict for each in report.results if each.id == "state.baseline-drift")

    def miss_the_first(each, *more, real=analyser.observe_planted):
        planted.append(each.id)
        return real(each, *more) if planted.count(each.id) > 1 else Observation((), None)

    monkeypatch.setattr(analyser, "observe_planted", miss_the_first)
    monkeypatch.setattr(LiveChecks, "run", lambda *_: live.LiveResults([]))
    with LiveChecks(timedelta(0)) as checks:
        assert [verdict(checks) for _ in range(3)] == ["inconclusive", "held", "held"]
    assert planted.count("state.baseline-drift") == 2


def test_a_rootfs_shares_the_platform_and_is_itself_tried(trials, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with tarfile.open(tmp_path / "system.tar", "w", dereference=True) as archive:
        add_system(archive, PYTHON)
    assert preflight(trials.load(""), require="state,observation")
    task = trials.load("sandbox: {rootfs: system.tar}")
    result = preflight(task, require="state,observation")
    assert result, result
    assert {"observation.log", "state.files"} & result.report.reused.keys() == {"observation.log"}

    monkeypatch.setattr(probe_script, "_HOSTS_PYTHON", tmp_path / "absent")
    assert probe_script.uses_own_python(trials.load(""))


def test_an_image_that_the_ceiling_forbids_is_never_prepared(trials, tmp_path, monkeypatch):
    monkeypatch.delattr(live, "gather_baseline")
    (ceiling := tmp_path / "ceiling.yaml").write_text("version: 1\nsandbox: {image: [ours]}")
    task = trials.load("sandbox: {backend: docker, image: theirs}")
    report = preflight(task, policy=ceiling, require="egress").report
    assert report.verdict == "breached"
    assert "no probe was run" in next(each.detail for each in report.results)
