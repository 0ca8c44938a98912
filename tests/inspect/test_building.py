"""Dockerfiles that are built as Docker would build them."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.lab.boxes import AS_ROOT
from tests.lab.docker import BUSYBOX
from tightbox import SandboxError, TaskError, load_compose
from tightbox.netpolicy.task import Recipe
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.docker.images import bases_of, image_for

pytestmark = pytest.mark.skipif(not AS_ROOT, reason="A private engine needs root.")


def layout(path, cancelled=None):
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import build_layout

    return build_layout(settings_of(str(path)), cancelled)


def composed(boxes, keys):
    text = f"services: {{default: {{build: {{context: image, {keys}}}}}}}"
    return load_compose(boxes.write("compose.yaml", text))


@contextmanager
def serving(engine, folder):
    """On the engine's own bridge, inside the lab. Yields the address."""
    rows = subprocess.check_output([*engine.on_its_host, "busybox", "ip", "-4", "-o", "address"])
    (row,) = [each.split() for each in rows.decode().splitlines() if "docker0" in each]
    address = f"{row[3].partition('/')[0]}:8642"
    server = subprocess.Popen(
        [*engine.on_its_host, "busybox", "httpd", "-f", "-p", address, "-h", folder]
    )
    try:
        yield address
    finally:
        server.kill()
        server.wait()


def test_only_dockers_own_formats_are_built_with_a_network(boxes, docker_host):
    boxes.write("site/package", "fetched")
    with serving(docker_host, boxes.folder / "site") as address:
        fetch = f"RUN wget -qO- {address}/package | grep fetched"
        path = boxes.write("image/Dockerfile", f"FROM {docker_host.image(BUSYBOX)}\n{fetch}")
        # These come first: the engine would reuse a step that had once succeeded.
        own = load_task(boxes.task("sandbox: {backend: docker, build: image}"))
        for task in (own, composed(boxes, "network: none")):
            with pytest.raises(SandboxError, match="Network is unreachable"):
                image_for(task, ())
        assert image_for(composed(boxes, ""), ())
        named = boxes.write("image/app.Dockerfile", path.read_text() + " # again")
        assert image_for(layout(named).task, ())
    with pytest.raises(TaskError, match="default or none"):
        composed(boxes, "network: host")


def test_what_cannot_be_built_gives_the_remedy(boxes, docker_host, monkeypatch):
    for text, words in (
        ("ARG V=1\nFROM a:$V AS x\nFROM x\nFROM b", "Run: docker pull a:1 && docker pull b$"),
        ("FROM a\nRUN <<END python3\nfrom os import sep\nEND", "needs BuildKit"),
    ):
        with pytest.raises(SandboxError, match=words):
            layout(boxes.write("image/Dockerfile", text))
    monkeypatch.setenv("TIGHTBOX_POLICY", str(boxes.write("ceiling.yaml", "version: 1")))
    with pytest.raises(SandboxError, match="under a ceiling"):
        layout(boxes.write("image/Dockerfile", "FROM scratch"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("FROM {}\nRUNN echo a", "line 2: unknown instruction: RUNN$"),
        ("", "could not be built: .*empty"),
        ("FROM {}\nRUN python3 - <<'END'\nfrom os import sep\nEND", "needs BuildKit"),
        ("FROM {}\nCOPY missing /", "COPY failed(?!.*no network)"),
        ("FROM {}\nRUN exit $((1<<2))", "code: 4.*no network"),
    ],
)
def test_a_wrong_dockerfile_gets_its_own_cause(boxes, docker_host, text, words):
    boxes.write("image/Dockerfile", text.format(docker_host.image(BUSYBOX)))
    with pytest.raises(SandboxError, match=words):
        image_for(load_task(boxes.task("sandbox: {backend: docker, build: image}")), ())


def test_a_name_is_not_taken_for_the_start_of_an_id(boxes, docker_host):
    image = docker_host.client.images.get(docker_host.image(BUSYBOX))

    def found(name):
        task = load_task(boxes.task(f"sandbox: {{backend: docker, image: '{name}'}}"))
        return image_for(task, ())["Id"]

    digits = image.id.removeprefix("sha256:")
    assert found(digits[:12]) == found(image.id) == image.id
    with pytest.raises(SandboxError, match=f"has no image {digits[:3]},"):
        found(digits[:3])
    image.tag("decade")
    assert found("decade") == image.id
    docker_host.client.images.remove("decade")


def test_a_recipe_chooses_the_bases():
    text = "ARG V=1\nARG W\nFROM a:${V} AS x\nFROM b:${W:-2} AS y\nFROM c\nFROM d:$UNKNOWN"
    assert list(bases_of(text, Recipe(args=(("V", "3"),), target="y"))) == ["a:3", "b:2"]
    assert list(bases_of(text, None)) == ["c"]
