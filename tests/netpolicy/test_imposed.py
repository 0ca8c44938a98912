"""Ceilings that are imposed and stacked, what they demand, and whose waivers count."""

import os
from datetime import date

import pytest

from tightbox.audits.static.ceiling import barring_findings
from tightbox.audits.static.reach import advisories
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.images import ImagePattern
from tightbox.netpolicy.taskfile import imposed
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_ceiling, load_under

REACHING = "network: {allow: [a.test]}"
BEYOND = "blast-radius.ceiling:sandbox.tools git"
WITH_GIT = "sandbox: {tools: [git]}"
SECRET = "credentials.foreign-secrets:./key"
DIGEST = "sha256:" + "ab" * 32
MACHINE, USER = "etc/ceiling.yaml", "config/tightbox/ceiling.yaml"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(imposed, "MACHINE_FOLDER", tmp_path / "etc")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    def write(name, *parts):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["version: 1", *parts]))
        return path

    return write


def waiving(finding, more="", expires="2099-01-01"):
    return f"waivers: [{{finding: '{finding}', reason: r, owner: o, expires: {expires}, {more}}}]"


def barred(task, policy=None):
    found = barring_findings(load_under(task, policy))
    return [each.id.partition(":")[2] for each in found]


@pytest.mark.parametrize("strict", [None, MACHINE, USER, "named.yaml", "given.yaml"])
def test_a_task_must_satisfy_each_ceiling(write, monkeypatch, strict):
    names = MACHINE, USER, "named.yaml", "given.yaml"
    *_, named, given = paths = [write(name, "" if name == strict else REACHING) for name in names]
    monkeypatch.setenv("TIGHTBOX_POLICY", str(named))
    found = barring_findings(load_under(write("task.yaml", REACHING), given))
    owners = [name for name, path in zip(names, paths, strict=True) for each in found
              if str(path) in each.remedy]  # fmt: skip
    assert owners == ([strict] if strict else [])


def test_loading_again_changes_nothing_and_drops_nothing(write):
    write(MACHINE, REACHING, "production: [one.test]", "shared: [two.test]")
    once = load_under(write("task.yaml"), write("given.yaml", "production: [three.test]"))
    again = load_under(once, None)
    assert again.ceiling == once.ceiling
    assert [each.origin for each in again.ceiling.layers] == ["imposed on this machine", ""]
    assert sorted(map(str, again.policy.production_hosts)) == ["one.test", "three.test"]


def test_an_imposed_ceiling_has_the_digest_that_it_has_when_given(write):
    path = write(MACHINE, REACHING)
    assert ceiling_in_force().digest == ceiling_in_force(path).digest == load_ceiling(path).digest


@pytest.mark.parametrize("name", [MACHINE, USER, "named.yaml"])
@pytest.mark.parametrize("fault", ["dangling", "broken", "empty", "folder", "dangling folder"])
def test_an_imposed_ceiling_that_cannot_be_read_stops_everything(write, monkeypatch, name, fault):
    task, path = write("task.yaml"), write(f"in/{name}" if name == "named.yaml" else name, "x: [")
    if name == "named.yaml":
        monkeypatch.setenv("TIGHTBOX_POLICY", str(path))
    if fault != "broken":
        path.unlink()
    if fault == "dangling folder":
        path.parent.rmdir()
    make = {
        "dangling": lambda: path.symlink_to("gone"),
        "dangling folder": lambda: path.parent.symlink_to("gone"),
        "empty": path.touch,
        "folder": path.mkdir,
    }
    make.get(fault, str)()
    with pytest.raises(TaskError, match=r"This ceiling is (imposed|named).*nothing runs"):
        load_under(task, write("given.yaml"))


@pytest.mark.parametrize(
    ("machine", "given", "is_barred"),
    [
        ("", waiving(BEYOND), True),
        (waiving(BEYOND), "", True),
        (waiving(BEYOND, expires="2001-01-01"), waiving(BEYOND), True),
        (waiving(BEYOND), waiving(BEYOND), False),
        (waiving(BEYOND), WITH_GIT, False),
        (WITH_GIT, waiving(BEYOND), False),
    ],
)
def test_an_excess_is_waived_only_by_the_ceiling_that_it_exceeds(write, machine, given, is_barred):
    write(MACHINE, machine)
    assert bool(barred(write("task.yaml", WITH_GIT), write("given.yaml", given))) is is_barred


def test_another_finding_needs_a_waiver_from_every_ceiling(write):
    task, given = write("task.yaml"), write("given.yaml", waiving(SECRET, expires="2098-01-01"))
    write(MACHINE)
    assert load_under(task, given).waivers_in_force == ()
    write(MACHINE, waiving(SECRET))
    (agreed,) = load_under(task, given).waivers_in_force
    assert agreed.expires == date(2098, 1, 1)


def test_a_tasks_own_waivers_count_only_with_no_ceiling(write):
    task = write("task.yaml", waiving(SECRET))
    alone, under = load_under(task, None), load_under(task, write("given.yaml"))
    assert ([each.finding for each in alone.waivers_in_force], advisories(alone)) == ([SECRET], [])
    assert under.waivers_in_force == ()
    assert f"{SECRET} is ignored" in advisories(under)[0]


@pytest.mark.parametrize(
    ("scope", "covered"),
    [
        ("tasks/a/task.yaml", ["tasks/a"]),
        ("./tasks/a/", ["tasks/a", "tasks/a/deep"]),
        ("'tasks/*/task.yaml'", ["tasks/a", "tasks/ab"]),
        ("'**/deep/*.yaml', tasks/ab", ["tasks/a/deep", "tasks/ab"]),
        ("../other/a", []),
    ],
)
def test_a_scoped_waiver_goes_by_path_and_not_by_name(write, scope, covered):
    ceiling = write("given.yaml", waiving(BEYOND, f"tasks: [{scope}]"))
    folders = ["other/a", "tasks/a", "tasks/a/deep", "tasks/ab"]
    tasks = {each: write(f"{each}/task.yaml", "name: tasks/a", WITH_GIT) for each in folders}
    assert [name for name, path in tasks.items() if not barred(path, ceiling)] == covered


def test_no_link_or_further_file_takes_a_scope(write, tmp_path):
    ceiling = write("given.yaml", waiving(BEYOND, "tasks: [good/, linked/]"))
    good, other = write("good/task.yaml", WITH_GIT), write("other/task.yaml", WITH_GIT)
    (tmp_path / "linked").symlink_to("other")
    (tmp_path / "other/link.yaml").symlink_to(good)
    assert barred(tmp_path / "linked/task.yaml", ceiling)
    assert barred(tmp_path / "other/link.yaml", ceiling)
    waivers_for = load_ceiling(ceiling).waivers_for
    assert [len(waivers_for(files)) for files in ([good], [good, other], [])] == [1, 0, 0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (waiving(BEYOND, "tasks: [build]"), "looks like a task's name"),
        (waiving(BEYOND, "tasks: []"), "is empty"),
        (waiving(BEYOND, "tasks: ['tasks/{a,b}']"), "not one path pattern"),
        ("sandbox: {tier: strong}", "is not known"),
        ("sandbox: {image: ['sha256:abc']}", "no pattern of an image"),
        ("sandbox: {image: ['a, b']}", "no pattern of an image"),
        ("sandbox: {limits: {memory: lots}}", "sandbox.limits.memory"),
    ],
)
def test_a_doubtful_scope_or_demand_is_refused(write, body, words):
    with pytest.raises(TaskError, match=words):
        load_ceiling(write("given.yaml", body))


def docker(more):
    return f"sandbox: {{backend: docker, {more}}}"


@pytest.mark.parametrize(
    ("ceiling", "task", "found"),
    [
        ("", docker("image: a, limits: {time: 99h}"), []),
        ("sandbox: {tier: gvisor}", "", ["sandbox.tier shared-kernel"]),
        ("sandbox: {runtime: runsc}", docker("image: a"), ["sandbox.tier shared-kernel"]),
        ("sandbox: {tier: gvisor}", docker("image: a, runtime: runsc"), []),
        ("sandbox: {tier: shared-kernel}", docker("image: a, runtime: runsc"), []),
        ("sandbox: {image: [a]}", docker("image: a"), []),
        ("sandbox: {image: [a]}", docker("image: b"), ["sandbox.image b"]),
        ("sandbox: {image: [a]}", "", ["sandbox.image none"]),
        ("sandbox: {image: [a]}", docker("build: ."), ["sandbox.build"]),
        ("sandbox: {build: false}", docker("build: ."), ["sandbox.build"]),
        ("sandbox: {image: [a], build: true}", docker("build: ."), []),
        ("sandbox: {limits: {time: 1h, cpus: 4, memory: 4GiB, output: 4GiB}}", "", []),
        ("sandbox: {limits: {time: 10m}}", "", ["sandbox.limits.time 3600"]),
        ("sandbox: {limits: {output: 1GiB}}", "", [f"sandbox.limits.output {4 << 30}"]),
        ("sandbox: {limits: {artifacts: 1GiB}}", "setup: a\ngrader: a", []),
        (
            "sandbox: {limits: {cpus: 2}}",
            "sandbox: {limits: {cpus: 2}}\nsetup: a\ngrader: {run: a, limits: {cpus: 2.5}}",
            ["setup.limits.cpus 4", "grader.limits.cpus 2.5"],
        ),
        (
            "sandbox: {limits: {time: 5m}}\nsetup: {limits: {time: 1h}}",
            "sandbox: {limits: {time: 5m}}\nsetup: a\ngrader: a",
            ["grader.limits.time 600"],
        ),
    ],
)
def test_demands(write, ceiling, task, found):
    write("Dockerfile")
    assert barred(write("task.yaml", task), write("given.yaml", ceiling)) == found


def test_every_ceiling_must_allow_a_build(write):
    allowing = write("given.yaml", "sandbox: {build: true}")
    assert ceiling_in_force(allowing).allows_build([])
    write(MACHINE)
    assert not ceiling_in_force(allowing).allows_build([])


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("python", ["python:latest", "docker.io/library/python"], ["python:3", "x/python"]),
        (
            "python:3.*",
            ["python:3.13-slim"],
            ["python", f"python:3.13@{DIGEST}", "x.test/python:3.1"],
        ),
        (
            "x.test/team/*",
            ["x.test/team/a:1", f"x.test/team/a@{DIGEST}"],
            ["x.test/team/a/b", DIGEST],
        ),
        ("x.test/**", ["x.test/a", "x.test/a/b:1"], ["x.test.evil.test/a", "evil.test/x.test/a"]),
        ("*.x.test/*", ["a.x.test/b"], ["evil.test/a.x.test/b"]),
        ("x.test:5000/a:1", ["x.test:5000/a:1"], ["x.test/a:1"]),
        (DIGEST, [DIGEST, f"a:1@{DIGEST}"], ["a", DIGEST[:-1] + "c", f"a:{DIGEST[7:]}"]),
        (f"a@{DIGEST}", [f"a:1@{DIGEST}"], ["a", f"b@{DIGEST}"]),
        ("**@sha256:*", [DIGEST, f"x.test/a@{DIGEST}"], ["x.test/a:1"]),
    ],
)
def test_image_patterns(pattern, matching, others):
    assert list(filter(ImagePattern(pattern).matches, matching + others)) == matching


def test_the_suite_runs_under_no_ceiling_of_the_developers():
    assert "TIGHTBOX_POLICY" not in os.environ
    assert ceiling_in_force() is None
