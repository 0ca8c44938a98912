import asyncio
from unittest.mock import Mock

from tests.lab.docker import BUSYBOX
from tightbox import AsyncSandbox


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
