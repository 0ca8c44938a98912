"""What a sample, or an earlier eval, must not be able to get past the provider."""

import asyncio
import math

import pytest

from tests.audits import test_certificates
from tests.audits.test_certificates import CEILING
from tests.audits.test_certified_trials import token
from tightbox import SandboxError, TaskError, load_compose
from tightbox.audits import recheck
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.netpolicy.taskfile.load import load_task

project = test_certificates.project


def test_a_sample_opens_no_private_range_that_the_task_does_not(boxes):
    from tightbox.inspect.rules import chosen_policy

    own = "network: {allow: [{host: db.test, addresses: [10.2.0.0/16]}]}"
    task = load_task(boxes.write("task.yaml", f"version: 1\n{own}"))

    def choosing(rule):
        return chosen_policy(task, {"tightbox": {"allow": [rule]}}, is_certified=False)

    assert choosing({"host": "db.test", "methods": ["GET"], "addresses": ["10.2.3.0/24"]})
    for rule in (
        {"host": "mine.test", "ports": [2375], "addresses": ["127.0.0.0/8"]},
        {"host": "mine.test", "addresses": ["10.2.0.0/16"]},
        {"host": "db.test", "ports": [22], "addresses": ["10.2.0.0/16"]},
        {"host": "db.test", "addresses": ["10.0.0.0/8"]},
    ):
        with pytest.raises(TaskError, match="that the task does not"):
            choosing(rule)


def test_rules_under_a_service_are_refused_and_not_dropped(boxes):
    text = "services: {default: {image: a, x-tightbox: {production: [db.test]}}}"
    with pytest.raises(TaskError, match="Move it to the top level"):
        load_compose(boxes.write("compose.yaml", text))


@pytest.fixture
def provider(monkeypatch):
    """Its pre-flight is a stand-in, which holds unless a service's image is named bad."""
    from tightbox.inspect.provider import TightboxEnvironment

    async def preflight(task, _):
        if task.sandbox.image == "bad":
            raise SandboxError(f"It is breached under {task.ceiling and task.ceiling.path.name}.")

    monkeypatch.setattr("tightbox.inspect.compose.require_preflight", preflight)
    return TightboxEnvironment


def test_an_eval_that_ended_early_leaves_the_next_no_file_or_ceiling(boxes, provider, monkeypatch):
    from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_scope

    async def run(image, *, gets_to_preflight):
        config = str(boxes.write("compose.yaml", f"services: {{default: {{image: {image}}}}}"))
        with sandbox_lifecycle_scope():
            await provider.task_init_environment(config, {})
            if gets_to_preflight:
                await provider.task_init("task", config)

    asyncio.run(run("good", gets_to_preflight=False))
    monkeypatch.setenv("TIGHTBOX_POLICY", str(boxes.write("strict.yaml", "version: 1")))
    with pytest.raises(SandboxError, match=r"under strict\.yaml"):
        asyncio.run(run("bad", gets_to_preflight=True))


def test_a_second_task_with_the_same_file_is_stopped_before_its_samples(boxes, provider):
    config = str(boxes.write("compose.yaml", "services: {default: {image: $SAMPLE_METADATA_IS}}"))

    async def run():
        from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_scope

        with sandbox_lifecycle_scope():
            await provider.task_init_environment(config, {"is": "good"})
            await provider.task_init("first", config)
            try:
                # Inspect calls task_init only once for a config.
                await provider.task_init_environment(config, {"is": "bad"})
            finally:
                await provider.task_cleanup("first", config, True)

    with pytest.raises(SandboxError, match="breached"):
        asyncio.run(run())


def test_a_samples_rules_are_checked_before_its_dockerfile_is_built(boxes, provider):
    config = str(boxes.write("app.Dockerfile", "FROM a:1\nRUN echo: [ {\n\tRUN b"))
    asyncio.run(provider.task_init_environment(config, {"tightbox": {"allow": ["allowed.test"]}}))
    with pytest.raises(SandboxError, match="shared-hosts"):
        asyncio.run(
            provider.task_init_environment(config, {"tightbox": {"allow": ["pastebin.com"]}})
        )


def test_no_sample_starts_once_the_repeated_preflight_fails(boxes, provider, monkeypatch):
    async def held(*_):
        pass

    async def run():
        await provider.task_init("task", config)
        try:
            sandboxes = await provider.sample_init("task", config, {})
            await provider.sample_cleanup("task", config, sandboxes, False)
            monkeypatch.setattr(recheck, "now", lambda: math.inf)
            with pytest.raises(SandboxError, match="It is breached now"):
                await provider.sample_init("task", config, {})
        finally:
            await provider.task_cleanup("task", config, True)

    config = str(boxes.write("task.yaml", "version: 1"))
    monkeypatch.setattr("tightbox.inspect.provider.require_preflight", held)
    monkeypatch.setattr(recheck, "_refusal", lambda *_: "It is breached now.")
    asyncio.run(run())


def test_under_an_imposed_ceiling_only_what_the_harness_gives_counts(
    project, evaluate, monkeypatch
):
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.util import sandbox

    async def held(*_):
        pass

    async def agent():
        # With no usage, the mock would fetch a tokenizer to count it.
        reply = ModelOutput.from_content("mockllm", "Done.")
        reply.usage = ModelUsage()
        await get_model("mockllm/model", custom_outputs=[reply]).generate("Go.")
        await sandbox().exec(["echo", token()])
        await sandbox().write_file(".env", f"GITHUB_TOKEN={token()}")

    async def harness():
        await sandbox().exec(["true"])
        await sandbox().write_file(".env", f"GITHUB_TOKEN={token()}")

    project.write("ceiling.yaml", CEILING + "certificates: {required: true}")
    project.certify()
    monkeypatch.setattr("tightbox.inspect.provider.require_preflight", held)
    monkeypatch.delenv("TIGHTBOX_REQUIRE")
    monkeypatch.setenv("TIGHTBOX_POLICY", "checkout/ceiling.yaml")
    monkeypatch.setenv("TIGHTBOX_CERTIFICATE", str(project.file))
    log = evaluate(("tightbox", str(project.task)), {"agent": agent, "harness": harness})
    made_up, given = log.samples
    assert (made_up.error, made_up.store["tightbox"]["certified"]) == (None, True)
    assert "stay certified" in given.error.message


def test_each_layout_of_a_compose_eval_repeats_its_own_preflight(boxes, provider, monkeypatch):
    from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_scope

    async def run():
        with sandbox_lifecycle_scope():
            for image in ("first", "second"):
                await provider.task_init_environment(config, {"is": image})
            await provider.task_init("task", config)
            try:
                await provider.sample_init("task", config, {"is": "second"})
            finally:
                await provider.task_cleanup("task", config, True)

    def refuse(task, _):
        raise SandboxError(f"The image {task.sandbox.image} is breached now.")

    config = str(boxes.write("compose.yaml", "services: {default: {image: $SAMPLE_METADATA_IS}}"))
    monkeypatch.setattr("tightbox.inspect.provider.recheck", refuse)
    with pytest.raises(SandboxError, match="second is breached"):
        asyncio.run(run())


@pytest.mark.parametrize(("most", "seconds"), [("2h", 7200), ("90s", 90), ("999h", 168 * 3600)])
def test_a_config_with_no_time_limit_takes_the_ceilings(boxes, monkeypatch, most, seconds):
    from tightbox.inspect.compose import ComposeSamples
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import task_of

    ceiling = boxes.write("ceiling.yaml", f"version: 1\nsandbox: {{limits: {{time: {most}}}}}")
    monkeypatch.setenv("TIGHTBOX_POLICY", str(ceiling))
    compose = str(boxes.write("compose.yaml", "services: {default: {image: a}}"))
    for task in (
        task_of(settings_of(None)),
        ComposeSamples(settings_of(compose))._task(frozenset()),
    ):
        assert (task.sandbox.time_limit, unwaived_findings(task)) == (seconds, [])


def test_an_eval_with_no_task_file_can_allow_sudo(boxes, monkeypatch):
    from tightbox.inspect.compose import ComposeSamples
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import task_of

    dockerfile = str(boxes.write("Dockerfile", "FROM a"))
    compose = str(boxes.write("compose.yaml", "services: {default: {image: a}}"))
    for value, is_allowed in (("", False), ("1", True)):
        monkeypatch.setenv("TIGHTBOX_SUDO", value)
        assert task_of(settings_of(dockerfile)).sandbox.sudo is is_allowed
        assert ComposeSamples(settings_of(compose))._task(frozenset()).sandbox.sudo is is_allowed


def test_a_config_takes_several_keys(tmp_path):
    from tightbox.inspect.config import TightboxConfig, settings_of

    keys = [tmp_path / "old.pem", tmp_path / "new.pem"]
    logged = TightboxConfig(certificate="task.cert", key=keys).model_dump(mode="json")
    assert settings_of(TightboxConfig.model_validate(logged)).key == tuple(keys)
