"""Audits and certificates of tasks that build their image."""

import shutil
from dataclasses import replace

import pytest

from tests.audits.test_certificates import project  # noqa: F401
from tests.lab.images import busybox, layer, write_layout
from tightbox import SandboxError, load_task
from tightbox.audits.certificates.issue import NotCertified
from tightbox.audits.preflight import prepare, run_setup
from tightbox.audits.statement import by_topic
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.netpolicy.task import Recipe
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.dockerfile.build import build_inputs, forget_steps

DOCKERFILE = "FROM oci:../base\nCOPY notes /app/\nRUN cat /app/notes > /app/copy\n"


@pytest.fixture
def builds(project):  # noqa: F811
    write_layout(project.root / "one/base")
    project.write("one/image/Dockerfile", DOCKERFILE)
    project.write("one/image/notes", "first")
    project.edit("one/task.yaml", "  env:", "  build: ./image\n  env:")
    project.write("ceiling.yaml", project.ceiling.read_text() + "sandbox: {build: true}\n")
    return project


def test_a_build_that_can_reach_a_host_is_run_only_if_asked(builds):
    ran, offline = [], load_task(builds.task)
    builds.edit("one/task.yaml", "network:", "setup: {allow: [docs.example.com]}\nnetwork:")
    by_default = replace(offline, sandbox=replace(offline.sandbox, recipe=Recipe()))
    for task, reach in ((load_task(builds.task), "docs.example.com"), (by_default, "any public")):
        assert f"its build can reach {reach}" in by_topic(task)["Setup"][0]
        assert not prepare(task, False, ran.append)
        assert prepare(task, True, ran.append)
    assert prepare(offline, False, ran.append)
    builds.edit("ceiling.yaml", "build: true", "build: false")
    assert not prepare(load_under(builds.task, builds.ceiling), True, ran.append)
    assert len(ran) == 3


def test_a_certificate_binds_a_builds_inputs_and_result_but_not_its_times(builds, tmp_path):
    with pytest.raises(NotCertified, match="not built"):
        builds.certify()
    run_setup(load_task(builds.task))
    builds.certify()

    other = type(builds)(shutil.copytree(builds.root, tmp_path / "other"), builds.supervisor)
    forget_steps(load_task(other.task))
    (other.root / "one/image/notes").chmod(0o664)
    assert not other.drift()
    with other.sandbox() as box:
        assert box.exec("cat /app/copy; stat -c %a /app/notes").stdout == "first664\n"
    assert box.summary["certified"]

    other.write("one/image/notes", "second")
    assert other.drift() == "The build changed: what it copies from its folder was changed."
    builds.write("one/image/Dockerfile", DOCKERFILE + "USER agent\n")
    assert "The build changed: the Dockerfile was changed." in builds.drift()
    assert "The built image changed: (its settings) was changed." in builds.drift()
    builds.write("one/image/Dockerfile", DOCKERFILE)
    write_layout(builds.root / "one/base", [busybox(), layer({"new": ""})])
    assert builds.drift() == "The build changed: the base oci:../base was changed."


def test_a_build_with_another_result_is_refused(builds):
    builds.write("one/image/Dockerfile", "FROM oci:../base\nRUN head -c9 /dev/urandom > /id\n")
    run_setup(task := load_task(builds.task))
    builds.certify()
    forget_steps(task)
    refusal = "The built image changed: id was changed"
    with pytest.raises(SandboxError, match=refusal), builds.sandbox():
        pass


@pytest.mark.parametrize(
    ("folder", "grants", "is_beyond"),
    [
        ("image", "", False),
        ("../data", "", True),
        ("link", "", True),
        ("../data", ", workspace: [./data]", False),
    ],
)
def test_a_ceiling_bounds_the_builds_folder(builds, folder, grants, is_beyond):
    builds.write("data/Dockerfile", "FROM scratch\nCOPY . /")
    (builds.root / "one/link").symlink_to("../data")
    builds.write("one/task.yaml", f"version: 1\nsandbox: {{build: {folder}}}")
    builds.write("ceiling.yaml", f"version: 1\nsandbox: {{build: true{grants}}}")
    task = load_under(builds.task, builds.ceiling)
    found = [each.id for each in unwaived_findings(task)]
    assert found == [f"blast-radius.ceiling:sandbox.build {builds.root}/data"] * is_beyond
    harbors = replace(task.sandbox, recipe=Recipe(task_folder=builds.root))
    assert not unwaived_findings(replace(task, sandbox=harbors))


@pytest.mark.parametrize("text", ["FROM oci:../../far", "FROM scratch\nCOPY --from=oci:link . /"])
def test_a_dockerfile_reaches_no_image_beyond_the_ceiling_or_in_production(builds, text):
    def inputs(ceiling):
        builds.write("ceiling.yaml", f"version: 1\n{ceiling}")
        return build_inputs(load_under(builds.task, builds.ceiling), [])

    write_layout(builds.root / "far", [layer({"a": ""})])
    (builds.root / "one/image/link").symlink_to("../../far")
    builds.write("one/image/Dockerfile", text)
    with pytest.raises(SandboxError, match="far is outside the task's folder"):
        inputs("sandbox: {build: true}")
    granting = "sandbox: {build: true, rootfs: [./far]}"
    assert inputs(granting)
    with pytest.raises(SandboxError, match="listed under production"):
        inputs(granting + "\nproduction: [./far]")


def test_a_dockerfile_is_no_link_to_a_file_beyond_the_ceiling(builds):
    (file := builds.root / "one/image/Dockerfile").unlink()
    file.symlink_to(builds.ceiling)
    with pytest.raises(SandboxError, match="outside the task's folder"):
        build_inputs(load_under(builds.task, builds.ceiling), [])
