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
from tightbox.netpolicy.task import Recipe
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.dockerfile.build import forget_steps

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
    assert not other.drift()
    with other.sandbox() as box:
        assert box.exec("cat /app/copy").stdout == "first"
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
