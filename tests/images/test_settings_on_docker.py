"""The same cases on the Docker backend."""

from dataclasses import asdict

import pytest

from tests.images import settings
from tests.images.settings import AT_APP, LAYERS, USERS, WORKDIRS
from tests.lab import machine
from tests.lab.boxes import AS_ROOT, output
from tests.lab.images import write_archive

# A private engine needs root.
__test__ = AS_ROOT


@pytest.fixture
def image(engine, tmp_path, monkeypatch):
    def load(**own):
        write_archive(tmp_path / "image.tar", LAYERS, **own)
        (loaded,) = engine.client.images.load((tmp_path / "image.tar").read_bytes())
        return f"backend: docker, image: '{loaded.id}'"

    monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
    return load


def test_work_in_the_images_folder_is_graded_and_exported(boxes, image):
    settings.check_work_in_app(boxes, image(**AT_APP))


@pytest.mark.parametrize("user", USERS)
def test_each_form_of_user(boxes, image, user):
    settings.check_user(boxes, image(User=user), USERS[user])


@pytest.mark.parametrize("workdir", WORKDIRS)
def test_each_kind_of_workdir(boxes, image, workdir):
    settings.check_workdir(boxes, image(WorkingDir=workdir), WORKDIRS[workdir])


def test_a_volume_may_be_the_workdir(boxes, image):
    settings.check_workdir(boxes, image(WorkingDir="/data", Volumes={"/data": {}}), "/data")


def test_a_stated_workdir_and_user_win(boxes, image):
    settings.check_fixture_over_the_image(boxes, image(**AT_APP))


def test_a_mount_may_be_the_workdir_or_hold_it(boxes, image):
    settings.check_mount_as_workdir(boxes, image(WorkingDir="/app/lib"))


def test_the_grader_sees_that_folder_as_the_agent_left_it(boxes, image):
    settings.check_the_graders_view(boxes, image(WorkingDir="/app/lib"))


def test_a_grader_may_see_the_machine(boxes, image):
    sandbox = f"sandbox: {{{image(WorkingDir='/app')}}}"
    boxes.write("grader/expected", "right\n")
    with boxes.new(sandbox, machine.TASK) as box:
        output(box, machine.WORK)
        machine.check_grade(asdict(box.grade()))
    machine.check_snapshot_and_leak(boxes, sandbox)


def test_so_may_one_under_gvisor(boxes, image):
    sandbox = f"sandbox: {{{image(**AT_APP)}, runtime: runsc}}"
    with boxes.new(sandbox, machine.grading("cat ~/note")) as box:
        output(box, "echo 1 > ~/note")
    assert box.summary["score"] == 1, box.summary["grader"]


def test_a_new_name_for_an_images_file_is_the_same_file_for_the_grader(boxes, image):
    grader = "grader: {run: test main.txt -ef second, score: exit-code}"
    with boxes.new(f"sandbox: {{{image(**AT_APP)}}}", grader) as box:
        output(box, "ln main.txt second")
    assert box.summary["score"] == 1
