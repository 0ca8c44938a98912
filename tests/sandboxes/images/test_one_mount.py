"""As in a container, an image's workspace and /tmp are ordinary folders of its root."""

import pytest

from tests.lab.boxes import output
from tests.lab.images import busybox, layer, write_layout
from tightbox import Sandbox

WORKDIR = "/usr/src/app"
FILES = {"usr/src/app/old": "old\n", "usr/src/app/lib/kept": "kept\n", "opt/secret/x": "x"}
LISTING = 'grader: {run: "find . -type f | sort | xargs; echo 1", sees: %s}'


@pytest.fixture
def image(tmp_path):
    name = write_layout(tmp_path / "image", [busybox(), layer(FILES)], WorkingDir=WORKDIR)
    return f"sandbox: {{image: '{name}'}}"


def patched(box):
    lines = box.patch().content.decode().splitlines()
    return [line.split()[-1].removeprefix("b/") for line in lines if line.startswith("diff ")]


@pytest.mark.parametrize("sees", ["workspace", "machine"])
@pytest.mark.parametrize(
    ("work", "left", "changed"),
    [
        ("echo a > /tmp/a; ln /tmp/a a; ln old /opt/b", "./a ./lib/kept ./old", ["a"]),
        ("rm -r $PWD; mkdir $PWD; echo a > $PWD/a", "./a", ["a", "lib/kept", "old"]),
        ("rm -r /usr/src; mkdir /usr/src", "", ["lib/kept", "old"]),
        ("cd /; rm -r $OLDPWD; ln -s /opt/secret $OLDPWD", "", ["lib/kept", "old"]),
        ("cd /; mv $OLDPWD/lib /tmp; rm -r $OLDPWD; mv /tmp/lib $OLDPWD", "./kept", None),
    ],
)
def test_the_patch_and_the_grader_get_what_is_there_at_the_end(
    boxes, image, sees, work, left, changed
):
    with boxes.new(image, LISTING % sees) as box:
        output(box, f"set -e; {work}")
        assert patched(box) == (changed or ["kept", "lib/kept", "old"])
    assert box.summary["grader"]["output"].split("\n")[0] == left, box.summary["grader"]


def test_a_fork_has_the_workspace_that_was_made_anew(boxes, image):
    with boxes.new(image) as box:
        output(box, "rm -r /usr/src; mkdir -p $PWD; echo a > $PWD/a")
        saved = box.snapshot()
    with Sandbox(box.task, snapshot=saved) as fork:
        assert output(fork, "pwd; ls") == f"{WORKDIR}\na\n"
        assert patched(fork) == ["a", "lib/kept", "old"]
