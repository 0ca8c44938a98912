"""Images that go into the engine, or come out of it."""

import pytest

from tests.lab.boxes import output
from tests.lab.docker import BUSYBOX
from tests.lab.images import PATH, busybox, layer, write_layout
from tests.sandboxes.docker.test_docker import on_docker
from tightbox import Sandbox, SandboxError, load_compose
from tightbox.sandboxes.docker.client import connect
from tightbox.sandboxes.docker.transfer import exported

pytestmark = pytest.mark.usefixtures("docker_host")


def test_a_layout_with_zstd_layers_is_loaded_once(boxes, monkeypatch):
    layers = [busybox(), *[layer({"app/a": "a"})] * 2]
    name = write_layout(
        boxes.folder / "image", layers, compression="zstd", Env=[PATH], WorkingDir="/app"
    )
    for _ in range(2):
        with boxes.new(on_docker(name)) as box:
            assert output(box, "cat a") == "a"
        monkeypatch.setattr(connect().api, "load_image", None)


def test_an_image_that_only_the_engine_has_serves_a_native_service_and_its_build(boxes, engine):
    boxes.write("image/Dockerfile", f"FROM {engine.image(BUSYBOX)}\nRUN echo built > /etc/group")
    for keys, text in (("build: image", "built"), (f"image: {BUSYBOX}, x-local: true", "root:x")):
        path = boxes.write("compose.yaml", f"services: {{default: {{{keys}}}}}")
        with Sandbox(load_compose(path)) as box:
            assert output(box, "cat /etc/group").startswith(text)
        assert box.summary["backend"] == "native"


def test_a_build_for_the_engine_meets_the_proxy_and_never_the_engines_builder(
    boxes, engine, network, monkeypatch
):
    monkeypatch.setattr(connect().api, "build", None)
    fetch = "RUN wget -qO /fetched allowed.test/a && ! wget -qO- other.test"
    boxes.write("image/Dockerfile", f"FROM {engine.image(BUSYBOX)}\n{fetch}")
    task = "sandbox: {backend: docker, build: image}"
    with pytest.raises(SandboxError, match="wget"):
        boxes.new(task).open()
    with boxes.new(task, "setup: {allow: [allowed.test]}") as box:
        assert output(box, "cat /fetched") == "hello from allowed.test/a\n"
    assert (len(network.allowed_saw), network.forbidden_saw) == (1, [])


def test_a_name_is_not_taken_for_the_start_of_an_id(engine):
    image = engine.client.images.get(engine.image(BUSYBOX))
    digits = image.id.removeprefix("sha256:")
    assert exported(digits[:12]).id == exported(image.id).id == image.id
    assert exported(digits[:3]) is None
    image.tag("decade")
    assert exported("decade").id == image.id
    engine.client.images.remove("decade")
