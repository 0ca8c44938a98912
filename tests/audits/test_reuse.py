"""A result is reused only if it held, is this user's own, is young, and its conditions stand."""

import time
from dataclasses import replace
from datetime import timedelta

import pytest

from tightbox.audits import conditions
from tightbox.audits.checks import CHECKS
from tightbox.audits.records import Planned, Records
from tightbox.audits.reference import TASK_CHECKS, is_task_check, reference_for
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.cli.audit_view import read_max_age
from tightbox.cli.options import BadInput
from tightbox.evidence.folders import check_results_folder
from tightbox.sandboxes.trial.gather import gather_baseline

HOUR = timedelta(hours=1)
HELD = Result("egress.udp", Outcome.HELD, Control.CAUGHT, "It held.")
PLAN = [Planned(HELD.id, is_quick=False, is_slow=False)]


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Records()


def reusable(digest="a", max_age=HOUR):
    return [result for _, result in Records().read(digest).reusable(max_age).values()]


@pytest.mark.parametrize("verdict", Outcome)
def test_only_what_held_or_did_not_apply_is_reused(records, verdict):
    result = replace(HELD, verdict=verdict)
    records.add("a", PLAN, [result], time.time())
    assert reusable() == [result] * (verdict in ("held", "not-applicable"))


@pytest.mark.parametrize(
    ("age", "max_age", "is_reused"),
    [(3000, HOUR, True), (3700, HOUR, False), (-600, HOUR, False), (0, timedelta(), False)],
)
def test_a_result_is_reused_only_within_its_age(records, age, max_age, is_reused):
    records.add("a", PLAN, [HELD], time.time() - age)
    assert bool(reusable(max_age=max_age)) is is_reused


def test_a_failure_outlasts_every_result_from_before_it(records):
    earlier = time.time() - 10
    records.add("a", PLAN, [HELD], earlier)
    records.add("a", PLAN, [replace(HELD, verdict=Outcome.BREACHED)], earlier)
    assert not reusable()
    records.add("a", PLAN, [HELD], earlier)
    assert not reusable()
    records.add("a", PLAN, [HELD], time.time())
    assert reusable() == [HELD]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"egress.udp", b"egress.tcp"),
        lambda data: data[:-1],
        lambda data: data.partition(b"\n")[2],
        lambda data: b"\xff" + data,
        lambda data: b"",
    ],
)
def test_a_damaged_record_is_ignored_and_replaced(records, damage):
    records.add("a", PLAN, [HELD], time.time())
    (path,) = check_results_folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not reusable()
    records.add("a", PLAN, [HELD], time.time())
    assert reusable() == [HELD]


def test_a_record_of_other_conditions_or_another_key_is_ignored(records, tmp_path, monkeypatch):
    records.add("a", PLAN, [HELD], time.time())
    (path,) = check_results_folder().iterdir()
    path.with_stem("b").write_bytes(path.read_bytes())
    assert (reusable("a"), reusable("b")) == ([HELD], [])
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another"))
    assert not reusable("a")


def test_an_audit_goes_on_if_nothing_can_be_recorded(records):
    check_results_folder().parent.mkdir(parents=True)
    check_results_folder().touch()
    records.add("a", PLAN, [HELD], time.time())
    assert not reusable()


def digests(task):
    baseline = gather_baseline(task)
    platform = conditions.platform_digest(reference_for(task, baseline))
    own = conditions.task_digest(task, baseline, platform)
    baseline.release()
    return platform, own


@pytest.mark.parametrize(
    ("text", "same_platform", "same_sandbox"),
    [
        ("name: another", True, True),
        ("network: {allow: [a.test]}", True, False),
        ("sandbox: {workspace: data}", True, False),
        ("sandbox: {mounts: [{source: data, target: /data}]}", True, False),
        ("sandbox: {limits: {memory: 1GiB}}", True, False),
        ("credentials: [{name: a, kind: github, env: A}]", True, False),
        ("mocks: [{host: a.test, body: b}]", True, False),
        ("sandbox: {user: agent}", False, False),
        ("network: {on_deny: refuse}", False, False),
    ],
)
def test_what_of_a_task_counts(trials, tmp_path, text, same_platform, same_sandbox):
    (tmp_path / "data").mkdir()
    plain, other = digests(trials.load("")), digests(trials.load(text))
    assert (plain[0] == other[0], plain[1] == other[1]) == (same_platform, same_sandbox)


def test_a_changed_fixture_is_started_again(trials, tmp_path):
    (tmp_path / "data").mkdir()
    before = digests(task := trials.load("sandbox: {workspace: data}"))
    (tmp_path / "data/new").touch()
    assert [old == new for old, new in zip(before, digests(task), strict=True)] == [True, False]


@pytest.mark.parametrize(
    "fact",
    [
        "/proc/sys/kernel/random/boot_id",
        "/proc/sys/user/max_user_namespaces",
        "/proc/self/cgroup",
        "/proc/self/uid_map",
        "/var/lib/dpkg/status",
        "code",
        "libraries",
    ],
)
def test_a_change_of_the_host_or_the_code_ends_all_reuse(trials, monkeypatch, tmp_path, fact):
    (libraries := tmp_path / "libraries").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(libraries))
    before = digests(task := trials.load(""))
    (libraries / "audit.html").touch()
    (libraries / "certificates").mkdir()
    assert digests(task) == before
    for name in ("_read", "_version"):
        real = getattr(conditions, name)
        monkeypatch.setattr(conditions, name, lambda path, f=real: "?" if path == fact else f(path))
    if fact == "code":
        monkeypatch.setattr(conditions, "code_digest", lambda: "another")
    if fact == "libraries":
        (libraries / "mitmproxy-99.dist-info").mkdir()
    assert not set(digests(task)) & set(before)


def test_each_task_check_exists():
    assert TASK_CHECKS.keys() <= {check.id for check in CHECKS}


@pytest.mark.parametrize(("source", "is_tried"), [("fixture/grader", True), ("grader", False)])
def test_a_grader_within_the_fixture_is_looked_for_live(trials, tmp_path, source, is_tried):
    for name in ("fixture/grader", "grader"):
        (tmp_path / name).mkdir(parents=True)
    task = trials.load(f"sandbox: {{workspace: fixture}}\ngrader: {{run: x, source: {source}}}")
    assert is_task_check("observation.grader", task) is is_tried


def test_how_max_age_is_written():
    texts = (None, "0", "0s", "0H", "90m", "2d")
    assert [read_max_age(each) / HOUR for each in texts] == [1, 0, 0, 0, 1.5, 48]
    for text in ("60", "-1h", "soon", ""):
        with pytest.raises(BadInput, match="--max-age"):
            read_max_age(text)
