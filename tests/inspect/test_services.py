"""A Compose file as an eval's sandbox."""

import asyncio

import pytest

from tests.lab.docker import BUSYBOX
from tightbox import SandboxError, TaskError

SHOP = f"""
services:
  web:
    image: {BUSYBOX}
    command: sh -c 'echo $$FLAG > index.html; httpd -f'
    working_dir: /site
    environment: [FLAG=$SAMPLE_METADATA_FLAG]
    healthcheck: {{test: wget -qO- localhost}}
  default: {{image: {BUSYBOX}, command: tail -f /dev/null, init: true, x-local: true}}
"""


@pytest.fixture
def audited(monkeypatch):
    """The services of each pre-flight, which is not run."""
    calls = []

    async def note(task, _):
        calls.append(sorted(each.name for each in task.compose))

    monkeypatch.setattr("tightbox.inspect.compose.require_preflight", note)
    return calls


def test_each_sample_has_its_own_services_variables_and_rules(
    boxes, docker_host, network, evaluate, audited
):
    from inspect_ai.util import sandbox

    docker_host.image(BUSYBOX)
    seen = []

    async def act():
        web = sandbox("web")
        await web.write_file("note", await web.read_file("index.html"))
        page = await sandbox().exec(["wget", "-qO-", "web/note"])
        seen.append((page.stdout, (await web.exec(["wget", "-qO-", "allowed.test"])).success))

    samples = {
        "a": {"metadata": {"flag": "one", "tightbox": {"allow": ["allowed.test"]}}},
        "b": {"metadata": {"flag": "two"}},
    }
    config = ("tightbox", str(boxes.write("compose.yaml", SHOP)))
    log = evaluate(config, dict.fromkeys(samples, act), samples)
    assert [each.error for each in log.samples] == [None, None]
    assert sorted(seen) == [("one\n", True), ("two\n", False)]
    assert (len(network.allowed_saw), audited) == (1, [["default", "web"]])
    assert [each.store["tightbox"]["counts"]["requests"]["denied"] for each in log.samples] == [
        0,
        1,
    ]


def test_no_sample_gets_a_service_that_was_not_audited(audited):
    from inspect_ai.util import ComposeConfig

    from tightbox.inspect.compose import ComposeSamples
    from tightbox.inspect.config import settings_of

    web = {"image": "$SAMPLE_METADATA_IMAGE", "command": "serve $SAMPLE_METADATA_KEY"}
    services = {"default": {"image": "tools"}, "web": web}
    config = ComposeConfig(services=services, networks={"default": {"internal": True}})
    samples = ComposeSamples(settings_of(config))
    for image, key in (("a", "1"), ("a", "2"), ("b", "1")):
        samples.expect({"image": image, "key": key})
    asyncio.run(samples.admit_expected())
    assert audited == [["default", "web"], ["web"]]
    token = "ghp_" + "Zx81Kq04Lm72Rt95Vb36Nc48Hd20Jf57Wp13"
    with pytest.raises(SandboxError, match="In the service web"):
        asyncio.run(samples.task_for({"image": "a", "key": token}))
    with pytest.raises(TaskError, match="no way out"):
        samples.expect({"image": "a", "tightbox": {"allow": ["allowed.test"]}})
