import asyncio
from unittest.mock import Mock

import pytest

from tests.lab.docker import BUSYBOX
from tightbox import AsyncSandbox, Sandbox, SandboxError, preflight
from tightbox.sandboxes.docker.client import connect


def test_a_dockerfile_gives_its_folder_and_user_and_is_built_once(boxes, docker_host):
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import build_layout
    from tightbox.inspect.provider import TightboxEnvironment

    steps = "COPY . /app\nWORKDIR /app\nUSER agent:0"
    path = boxes.write("image/Dockerfile", f"FROM {docker_host.image(BUSYBOX)}\n{steps}")
    layout = build_layout(settings_of(str(path)))
    boxes.write("image/later.log", "")

    async def look():
        async with AsyncSandbox(layout.task) as box:
            environment = TightboxEnvironment(layout.contexts(box)["default"], trial=Mock())
            await environment.write_file("given", "", user="root")
            return await environment.exec(["sh", "-c", "whoami; id -g; pwd; ls"])

    assert asyncio.run(look()).stdout.split() == ["agent", "0", "/app", "Dockerfile", "given"]


def test_no_audit_holds_under_a_limit_that_the_engine_cannot_enforce(
    boxes, docker_host, monkeypatch
):
    task = boxes.task(f"sandbox: {{backend: docker, image: '{docker_host.image(BUSYBOX)}'}}")
    ceiling = boxes.write("ceiling.yaml", "version: 1\nsandbox: {limits: {disk: 8GiB}}")
    # Its results are there to be reused.
    assert preflight(task, require="state", policy=ceiling)
    monkeypatch.setitem(connect().info, "Driver", "vfs")
    problems = preflight(task, require="state", policy=ceiling).problems
    assert "cannot enforce the limit on disk" in problems[0]


def test_a_ceiling_that_lists_images_admits_those_and_the_builds_that_it_allows(
    boxes, docker_host, monkeypatch
):
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import build_layout

    image = docker_host.image(BUSYBOX)

    def run(config, demands):
        ceiling = boxes.write("ceiling.yaml", f"version: 1\nsandbox: {{{demands}}}")
        monkeypatch.setenv("TIGHTBOX_POLICY", str(ceiling))
        with Sandbox(build_layout(settings_of(str(config))).task) as box:
            return box.exec("true").exit_code

    named = boxes.task(f"sandbox: {{backend: docker, image: '{image}'}}")
    built = boxes.write("image/Dockerfile", f"FROM {image}")
    assert run(named, f"image: ['{image}']") == 0
    assert run(built, "image: [other], build: true") == 0
    with pytest.raises(SandboxError, match="not among the ceiling's"):
        run(named, "image: [other], build: true")
    with pytest.raises(SandboxError, match=r"sandbox\.build is refused"):
        run(built, f"image: ['{image}']")
