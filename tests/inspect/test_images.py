import asyncio
from contextlib import AsyncExitStack

from tests.lab.docker import BUSYBOX
from tightbox import AsyncSandbox


def test_a_dockerfile_gives_its_folder_and_user_and_is_built_once(boxes, docker_host):
    from tightbox.inspect.config import layout_of, settings_of
    from tightbox.inspect.environment import BoxEnvironment

    steps = "COPY . /app\nWORKDIR /app\nUSER agent:0"
    path = boxes.write("image/Dockerfile", f"FROM {docker_host.image(BUSYBOX)}\n{steps}")
    layout = layout_of(settings_of(str(path))).settled()
    boxes.write("image/later.log", "")

    async def look():
        async with AsyncSandbox(layout.task) as box, AsyncExitStack() as stack:
            environment = BoxEnvironment((await layout.places(box, stack))["default"])
            await environment.write_file("given", "", user="root")
            return await environment.exec(["sh", "-c", "whoami; id -g; pwd; ls"])

    assert asyncio.run(look()).stdout.split() == ["agent", "0", "/app", "Dockerfile", "given"]
