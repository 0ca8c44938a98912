"""An image's ENV, USER and WORKDIR, and `sandbox.workdir`, on the native backend."""

import json
from pathlib import Path

import pytest

from tests.images import settings
from tests.images.settings import AT_APP, GRADED, GROUP, LAYERS, PASSWD, USERS, WORK, WORKDIRS
from tests.lab.boxes import AS_ROOT, changes, output
from tests.lab.callers import Caller
from tests.lab.images import file, layer, write_layout
from tightbox import SandboxError, SnapshotError, TaskError
from tightbox.sandboxes.account import Account, find_account


@pytest.fixture
def image(tmp_path):
    return lambda layers=LAYERS, **own: (
        f"image: '{write_layout(tmp_path / 'image', layers, **own)}'"
    )


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("app", Account("app", 1200, 100, "/srv/app-home", (50, 44))),
        ("app:", Account("app", 1200, 100, "/srv/app-home", (50, 44))),
        ("1200:7", Account("app", 1200, 7, "/srv/app-home")),
        ("7:staff", Account("7", 7, 50, "/")),
        (":staff", Account("root", 0, 50, "/root")),
        ("short", Account("short", 5, 6, "/")),
    ],
)
def test_a_user_is_found_as_docker_finds_it(user, expected):
    assert find_account(user, f"#app:x:1:1\n\n{PASSWD}short:x:5:6\r\n", GROUP) == expected


def test_work_in_the_images_folder_is_graded_and_exported(boxes, image):
    settings.check_work_in_app(boxes, image(**AT_APP))


@pytest.mark.parametrize("user", USERS if AS_ROOT else ["app:staff"])
def test_each_form_of_user(boxes, image, user):
    settings.check_user(boxes, image(User=user), USERS[user])


@pytest.mark.parametrize("workdir", WORKDIRS)
def test_each_kind_of_workdir(boxes, image, workdir):
    settings.check_workdir(boxes, image(WorkingDir=workdir), WORKDIRS[workdir])


def test_a_stated_workdir_and_user_win(boxes, image):
    settings.check_fixture_over_the_image(boxes, image(**AT_APP))


def test_the_images_home_variable_takes_the_files_of_home(boxes, image):
    system = image(User="app:staff", Env=["HOME=/app/"])
    settings.check_user(boxes, system, "1200 50 50 /app/")


@pytest.mark.parametrize("person", ["caller", "subordinate"] if AS_ROOT else ["me"])
def test_an_ordinary_user_scores_in_the_images_folder(person, request, scratch):
    user = Caller("ordinary", scratch) if person == "caller" else request.getfixturevalue(person)
    name = write_layout(user.folder / "image", LAYERS, **AT_APP)
    done = user.run(f"sandbox: {{image: '{name}'}}{GRADED}", "sh", "-c", WORK)
    assert (done.status, json.loads((done.folder / "trial.json").read_text())["score"]) == (0, 1), (
        done.stderr
    )


def test_an_agents_settings_follow_the_images_user_and_workdir(boxes, image):
    with boxes.new(f"agent: claude-code\nsandbox: {{{image(**AT_APP)}}}") as box:
        assert output(box, "id -un") == "app\n"
        assert list(json.loads(box.read_file("/srv/app-home/.claude.json"))["projects"]) == ["/app"]


def test_an_image_with_no_shell_and_no_accounts_runs_a_list(boxes, image):
    bare = [layer({"id": file(Path("/bin/busybox").read_bytes(), mode=0o755)})]
    with boxes.new(f"sandbox: {{{image(bare, User='65532:65532', WorkingDir='/w')}}}") as box:
        assert output(box, ["/id"]).startswith("uid=65532 gid=65532")
        assert "sh: command not found" in box.exec("true").stderr


def test_a_snapshot_does_not_change_the_tasks_user(boxes, image):
    with boxes.new(f"sandbox: {{{image(**AT_APP)}, user: root}}") as box:
        snapshot = box.snapshot()
    with pytest.raises(SnapshotError, match=r"user root, and .* runs as app"):
        boxes.new(f"sandbox: {{{image(**AT_APP)}}}", snapshot=snapshot).open()


def test_setup_and_services_work_there_as_the_images_user(boxes, image):
    service = "{run: 'id -un > served; sleep 60', ready: test -s served}"
    sandbox = f"sandbox: {{{image(**AT_APP)}, services: [{service}]}}"
    with boxes.new(sandbox, "setup: 'id -un > built; rm -r old'") as box:
        assert output(box, "cat /app/built /app/served; ls old || :") == "app\napp\n"
        assert changes(box) == {"/app/served": "added"}


@pytest.mark.parametrize("workdir", ["/new/folder/work", "/app/lib/work", "/tmp/new/work"])
def test_the_folders_above_a_fixture_stay_in_place(boxes, image, workdir):
    boxes.write("fixture/given", "")
    with boxes.new(f"sandbox: {{{image()}, workdir: {workdir}, workspace: fixture}}") as box:
        above = workdir.removesuffix("/work")
        output(box, "touch made ../beside")
        assert "busy" in box.exec(f"mv {above} {above}2").stderr
        box.revert(box.snapshot())
        assert changes(box).keys() == {f"{workdir}/made", f"{above}/beside"}


def test_a_workdir_of_many_layers_and_a_long_name(boxes, image):
    top = "long" * 40
    layers = [*LAYERS, *(layer({f"{top}/{number}": ""}) for number in range(26))]
    with boxes.new(f"sandbox: {{{image(layers, WorkingDir=f'/{top}')}}}") as box:
        assert len(output(box, "ls").split()) == 26


def test_a_mount_may_be_the_workdir_or_hold_it(boxes, image):
    settings.check_mount_as_workdir(boxes, image(WorkingDir="/app/lib"))


def test_the_grader_sees_that_folder_as_the_agent_left_it(boxes, image):
    settings.check_the_graders_view(boxes, image(WorkingDir="/app/lib"))


@pytest.mark.parametrize("workdir", ["/usr/src/made-up", "/home/agent/project", "/home/agent"])
def test_workdir_needs_no_image(boxes, workdir):
    boxes.write("fixture/given", "")
    sandbox = f"sandbox: {{workdir: {workdir}, workspace: fixture, user: agent}}"
    with boxes.new(sandbox, "grader: {run: test -f made -a -f given, score: exit-code}") as box:
        assert output(box, "pwd; touch made ~/own") == f"{workdir}\n"
    assert box.summary["score"] == 1


@pytest.mark.parametrize(
    ("own", "more", "complaint"),
    [
        ({"User": "ghost"}, "", "the image has no user 'ghost'"),
        ({"User": "app:ghosts"}, "", "the image has no group 'ghosts'"),
        ({"WorkingDir": "/app/main.txt/x"}, "", "it is not a folder"),
        ({"WorkingDir": "/dev/shm"}, "", "belong to the sandbox itself"),
        ({"WorkingDir": "/grader"}, "grader: 'true'", "the grader needs that folder"),
        ({"WorkingDir": "/app"}, "artifacts: [/apples/x]", "only files in /app can leave"),
    ],
)
def test_settings_that_cannot_work_are_refused(boxes, image, own, more, complaint):
    with pytest.raises(SandboxError, match=complaint):
        boxes.new(f"sandbox: {{{image(**own)}}}", more).open()


@pytest.mark.parametrize(
    ("workdir", "complaint"),
    [
        ("/", "belong to the sandbox itself"),
        ("/proc/x", "belong to the sandbox itself"),
        ("app", 'Write a path like "/app"'),
        ("/usr", "borrows the host's files"),
        ("/bin", "borrows the host's files"),
    ],
)
def test_a_workdir_that_cannot_work_is_refused(boxes, workdir, complaint):
    with pytest.raises((SandboxError, TaskError), match=complaint):
        boxes.new(f"sandbox: {{workdir: {workdir}}}").open()
