import asyncio
from unittest.mock import Mock

from tests.inspect.self_checks import FAIL_AS_ROOT, failures_in
from tests.lab.docker import ACCOUNTS
from tests.lab.sizes import sized
from tightbox import AsyncSandbox


def test_inspects_self_check_passes_on_both_backends(boxes, docker_host):
    from tightbox.inspect.provider import TightboxEnvironment

    backends = {"native": "", "docker": f", backend: docker, image: {docker_host.image(ACCOUNTS)}"}

    async def check(backend, user):
        text = f"sandbox: {{user: {user}{backends[backend]}}}"
        async with AsyncSandbox(boxes.task(text, name=f"{backend}-{user}.yaml")) as box:
            return await failures_in(TightboxEnvironment(box, trial=Mock()))

    async def check_all():
        return await asyncio.gather(*(check(*case) for case in cases))

    # At once, since each spends seven seconds asleep.
    cases = [("native", "agent"), ("docker", "agent"), ("native", "root")]
    cases += sized([], [("docker", "root")])
    for (backend, user), failures in zip(cases, asyncio.run(check_all()), strict=True):
        expected = FAIL_AS_ROOT if user == "root" else set()
        assert set(failures) == expected, "\n".join([backend, user, *failures.values()])
