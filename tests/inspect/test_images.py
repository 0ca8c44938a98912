import asyncio

from tests.lab.docker import BUSYBOX
from tightbox import AsyncSandbox


def test_a_dockerfile_gives_its_folder_and_user_and_is_built_once(boxes, docker_host):
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.environment import BoxEnvironment
    from tightbox.inspect.layout import build_layout

    steps = "COPY . /app\nWORKDIR /app\nUSER agent:0"
    path = boxes.write("image/Dockerfile", f"FROM {docker_host.image(BUSYBOX)}\n{steps}")
    layout = build_layout(settings_of(str(path)))
    boxes.write("image/later.log", "")

    async def look():
        async with AsyncSandbox(layout.task) as box:
            environment = BoxEnvironment(layout.contexts(box)["default"])
            await environment.write_file("given", "", user="root")
            return await environment.exec(["sh", "-c", "whoami; id -g; pwd; ls"])

    assert asyncio.run(look()).stdout.split() == ["agent", "0", "/app", "Dockerfile", "given"]
