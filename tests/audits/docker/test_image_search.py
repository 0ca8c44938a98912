"""An image's files and variables are judged as a fixture's are."""

import os

import pytest

from tests.audits.static.conftest import built, detections, shell  # noqa: F401
from tests.audits.static.test_search import token
from tests.lab.docker import BUSYBOX, PYTHON
from tests.lab.images import layer, write_layout
from tightbox.audits.readers.image import SEARCHED, with_image
from tightbox.audits.static.search import trees
from tightbox.audits.workload import Place, Workload

pytestmark = pytest.mark.usefixtures("docker_host")
GRADER = "grader: {run: 'true', source: grader}\n"


def test_an_ordinary_image_holds_and_is_searched_once(trials, engine, shell, monkeypatch):  # noqa: F811
    shell("mkdir grader; echo 42 > grader/expected")
    task = trials.load(f"{GRADER}sandbox: {{backend: docker, image: {engine.image(PYTHON)}}}")
    assert not detections("credentials.foreign-secrets", task)
    assert not detections("observation.grader", task)
    monkeypatch.setattr(trees, "_image_notes", pytest.fail)
    assert not detections("observation.grader", task)
    assert not detections("state.other-trials", task)


def test_what_a_build_leaves_and_setup_changes(trials, engine, shell, built, tmp_path):  # noqa: F811
    shell(
        "mkdir -p grader image/root; echo 42 | tee grader/expected > image/root/hint",
        f"echo {token().decode()} | tee image/root/.netrc > image/root/deleted",
        "git init -q image/app; cd image/app; c 1; c 2; git gc -q",
        "cp .git/HEAD .git/ORIG; git checkout -q HEAD~",
    )
    (tmp_path / "image/Dockerfile").write_text(
        f"FROM {engine.image(BUSYBOX)}\nENV CI={token().decode()}\nCOPY . /\n"
        "RUN rm /root/deleted /Dockerfile"
    )

    def places(text):
        task = built(trials.load(f"{GRADER}sandbox: {{backend: docker, build: image}}\n{text}"))
        subjects = (each.subject for name in SEARCHED for each in detections(name, task))
        return [each.partition("@")[0].partition(":github")[0] for each in subjects]

    assert places("") == [
        "image:/app",
        "image.env.CI",
        "image:/root/.netrc",
        "expected=image:/root/hint",
    ]
    steps = "mv /root/.netrc /tmp/n; rm /root/hint; cp /app/.git/ORIG /app/.git/HEAD"
    assert places(f"setup: {{run: '{steps}'}}") == [
        "image.env.CI",
        "setup:/tmp/n",
    ]


def test_a_built_image_is_sought_in(trials, engine, shell, built, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("ACME_TOKEN", own := f"Own-{os.urandom(12).hex()}")
    shell("mkdir grader image; seq 100 140 > grader/expected")
    # Neither is in the build's folder as it is in the image.
    (tmp_path / "image/Dockerfile").write_text(
        f"FROM {engine.image(BUSYBOX)}\nRUN seq 90 150 > /log; echo {own[:9]}''{own[9:]} > /own"
    )
    task = built(trials.load(f"{GRADER}sandbox: {{backend: docker, build: image}}"))
    (copy,) = detections("observation.grader", task)
    (value,) = detections("credentials.callers-secrets", task)
    assert copy.subject == "expected=image:/log"
    assert value.subject.startswith("image:/own:ACME_TOKEN:")


@pytest.mark.parametrize(
    ("large", "workdir", "folders"),
    [(trees.LARGE, "/app", ["opt", "srv/app"]), (0, "/srv/app", ["srv/app"]), (0, "/new", [])],
)
def test_a_pulled_image_is_sought_in(trials, tmp_path, monkeypatch, large, workdir, folders):
    monkeypatch.setattr(trees, "LARGE", large)
    (tmp_path / "grader").mkdir()
    (tmp_path / "grader/expected").write_text(answer := os.urandom(40).hex())
    files = dict.fromkeys(["srv/app/notes", "opt/notes"], f"It prints:\n{answer}\n")
    name = write_layout(tmp_path / "image", [layer(files)], WorkingDir=workdir)
    task = trials.load(f"{GRADER}sandbox: {{backend: docker, image: '{name}'}}")
    found = sorted(each.subject for each in detections("observation.grader", task))
    assert found == [f"expected=image:/{each}/notes" for each in folders]


def test_a_missing_image_is_unknown():
    workload = with_image(Workload(), "absent.test/image", Place())
    assert all("was not searched" in workload.doubt_about(name) for name in SEARCHED)
