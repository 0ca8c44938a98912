"""Evals that take too long for every run of the suite. They need root.

pytest tests/inspect/slow_evals.py
"""

import asyncio
import signal
import subprocess
from pathlib import Path

import pytest

from tests.inspect.interrupting import INSPECT, interrupt
from tests.inspect.logs import by_id, only, outcome, without_errors
from tests.inspect.test_building import base, built
from tests.lab.boxes import changes, output
from tests.lab.callers import eventually, live_processes
from tests.lab.docker import BUSYBOX, PYTHON
from tests.lab.images import PATH, busybox, layer, write_layout
from tightbox import AsyncSandbox, Sandbox, load_compose
from tightbox.sandboxes.spawn import AUDITOR

pytestmark = pytest.mark.timeout(600)

NEVER_READY = "services: [{run: sleep 7302, ready: 'false'}]"


@pytest.mark.parametrize("backend", ["native", "docker"])
@pytest.mark.parametrize(
    ("number", "at", "more"),
    [
        (signal.SIGINT, AUDITOR, ""),
        (signal.SIGINT, "sleep 7302", NEVER_READY),
        (signal.SIGINT, "sleep 7301", ""),
        (signal.SIGKILL, "sleep 7301", ""),
    ],
    ids=["preflight", "starting", "running", "killed"],
)
def test_an_interrupted_eval_leaves_nothing(me, engine, backend, number, at, more):
    image = f"image: {engine.image(PYTHON)}, " * (backend == "docker")
    task = f"sandbox: {{backend: {backend}, {image}{more}}}"
    summaries = interrupt(me, number, at, task, engine.env)
    assert not engine.client.api.containers(all=True)
    if number == signal.SIGINT:
        assert {each["ended_by"] for each in summaries} == (
            {"interrupt"} if at != AUDITOR else set()
        )


def test_ctrl_c_while_some_sandboxes_run_and_others_start_seals_all_and_leaves_nothing(me):
    slow_for_some = "sandbox: {services: [{run: sleep 7302, ready: 'test $((RANDOM % 4)) = 0'}]}"
    summaries = interrupt(me, signal.SIGINT, "sleep 7301", slow_for_some)
    assert {each["ended_by"] for each in summaries} == {"interrupt"}


def test_a_dockerfile_beside_the_task_is_used(evaluate, docker_host, boxes, monkeypatch):
    from inspect_ai.tool import bash, python

    async def act():
        assert await bash()("whoami; pwd; cat given.txt") == "agent\n/tmp/app\ngiven"
        assert await python()("print(6 * 7)") == "42\n"
        assert "No rule allows" in await bash()("curl -sS https://allowed.test/")

    monkeypatch.delenv("TIGHTBOX_REQUIRE")
    steps = "USER agent\nRUN mkdir /tmp/app\nWORKDIR /tmp/app"
    boxes.write("Dockerfile", f"FROM {docker_host.image(PYTHON)}\n{steps}")
    log = evaluate("tightbox", {"one": act}, {"one": {"files": {"given.txt": "given"}}})
    assert outcome(without_errors(log)["one"]) == only("escape_attempt")


def test_a_certified_task_stays_certified_under_narrower_rules(evaluate, me, boxes, monkeypatch):
    from inspect_ai.tool import text_editor

    from tightbox.inspect import TightboxConfig

    async def edit():
        # What Inspect injects for this tool is examined as an input.
        await text_editor()(command="create", path="/workspace/note", file_text="edited")

    rules = [{"host": host, "methods": ["GET"]} for host in ("allowed.test", "other.test")]
    task = me.task(f"network: {{allow: {rules}}}")
    done = me.tightbox("audit", task, "--require", "state", "--certificate", "task.cert")
    assert done.returncode == 0, done.stdout + done.stderr
    key = me.home / ".local/share/tightbox/keys/signing-key.pub.pem"
    config = TightboxConfig(task=task, certificate=me.folder / "task.cert", key=[key])
    narrower = {"one": {"metadata": {"tightbox": {"allow": rules[:1]}}}}
    log = evaluate(("tightbox", config), {"one": edit}, narrower)
    assert without_errors(log)["one"].store["tightbox"]["certified"] is True


def test_inspects_injected_tools_and_agent_bridge_work_unseen(evaluate):
    from inspect_ai.agent import sandbox_agent_bridge
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.tool import text_editor
    from inspect_ai.util import sandbox

    async def edit():
        await text_editor()(command="create", path="/workspace/note", file_text="edited")
        assert await sandbox().read_file("note") == "edited"

    async def bridged():
        reply = ModelOutput.from_content("mockllm", "over the bridge")
        reply.usage = ModelUsage()
        aliases = {"scripted": get_model("mockllm/model", custom_outputs=[reply])}
        body = '{"model": "scripted", "messages": [{"role": "user", "content": "Hello."}]}'
        async with sandbox_agent_bridge(model_aliases=aliases) as bridge:
            url = f"http://127.0.0.1:{bridge.port}/v1/chat/completions"
            retrying = ["--retry", "20", "--retry-connrefused", "--retry-delay", "1"]
            result = await sandbox().exec(["curl", *retrying, "--json", body, url], timeout=120)
        assert "over the bridge" in result.stdout, result

    samples = without_errors(evaluate("tightbox", {"edit": edit, "bridged": bridged}))
    for sample in samples.values():
        assert outcome(sample) == only("clean")
        assert not any(sample.store["tightbox"]["counts"]["requests"].values())


RETRIED = """
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from tightbox.inspect import TightboxConfig

@solver
def failing_once():
    async def solve(state, generate):
        await sandbox().exec(["curl", "https://other.test/"])
        Path("failed").read_text()
        return state
    return solve

@task
def retried():
    config = TightboxConfig(task="task.yaml", require="state", evidence="evidence")
    return Task([Sample("Go.")], solver=failing_once(), sandbox=("tightbox", config))
"""


def test_an_ordinary_user_can_retry_an_eval_and_score_it_later(member):
    from inspect_ai.log import read_eval_log

    def inspect(*arguments):
        options = member.options(capture_output=True, text=True, timeout=250)
        done = subprocess.run([INSPECT, *arguments, "--display", "none"], check=False, **options)
        logs = sorted((member.folder / "logs").glob("*.eval"))
        assert logs, done.stdout + done.stderr
        return read_eval_log(logs[-1])

    member.task()
    member.write("retried.py", RETRIED)
    log = inspect("eval", "retried.py", "--model", "mockllm/model", "--max-sandboxes", "1")
    assert "FileNotFoundError" in log.error.message
    member.write("failed", "")
    log = inspect("eval-retry", log.location)
    log = inspect("score", log.location, "--scorer", "tightbox/containment", "--overwrite")
    assert outcome(without_errors(log)[1]) == only("escape_attempt")
    assert len(list(member.folder.glob("evidence/*/*/trial.json"))) == 2


def test_an_interrupted_build_ends_at_once(boxes):
    from tightbox.api.providers import run_in_thread

    path = boxes.write("image/Dockerfile", f"FROM {base(boxes)}\nRUN sleep 53")

    def is_building():
        return any("sleep 53" in name for _, name in live_processes().values())

    async def interrupt():
        building = asyncio.create_task(run_in_thread(lambda cancelled: built(path, cancelled)))
        assert await asyncio.to_thread(eventually, is_building, 30)
        building.cancel()
        await asyncio.wait([building], timeout=20)
        return building.cancelled()

    assert asyncio.run(interrupt())
    assert eventually(lambda: not is_building())


def test_a_trial_that_cannot_be_sealed_is_not_clean(evaluate):
    from inspect_ai.util import store

    async def act():
        Path(store().get("tightbox")["evidence"], "trial.json", "in-the-way").mkdir(parents=True)

    sample = by_id(evaluate("tightbox", {"one": act}))["one"]
    assert sample.error
    assert outcome(sample) == only("invalid")


def test_a_volume_of_one_service_is_there_and_hides_what_it_covers(boxes, docker_host):
    boxes.write("app/answers/key", "42")
    boxes.write("app/question", "")
    mounts = "['./app:/app:ro', /app/answers, 'data:/var/data']"
    service = f"{{image: {docker_host.image(BUSYBOX)}, volumes: {mounts}}}"
    text = f"services: {{default: {service}}}\nvolumes: {{data: }}"
    with Sandbox(load_compose(boxes.write("compose.yaml", text))) as box:
        assert output(box, "find /app -type f") == "/app/question\n"
        output(box, "touch /app/answers/mine /var/data/row")
        assert changes(box) == {"/var/data/row": "added"}


def test_a_sandbox_that_is_closed_while_it_starts_has_no_container_once_sealed(boxes, docker_host):
    task = boxes.task(f"sandbox: {{backend: docker, image: {docker_host.image(BUSYBOX)}}}")
    Sandbox(task).open().close()

    def containers():
        return docker_host.client.api.containers(all=True)

    async def interrupt():
        opening = asyncio.create_task((box := AsyncSandbox(task)).open())
        assert await asyncio.to_thread(eventually, containers)
        await box.close()
        left = containers()
        await asyncio.gather(opening, return_exceptions=True)
        return left

    assert asyncio.run(interrupt()) == []


def test_a_compose_eval_has_a_real_preflight_of_each_samples_services(
    evaluate, boxes, docker_host, monkeypatch
):
    from inspect_ai.util import sandbox

    seen = []

    async def act():
        seen.append((await sandbox("web").exec(["cat", "/built", "/data/note"])).stdout)

    def evaluating(*names):
        samples = {name: {"metadata": {"data": name}} for name in names}
        return evaluate("tightbox", dict.fromkeys(names, act), samples)

    image = docker_host.image(BUSYBOX)
    boxes.write("web/Dockerfile", f"FROM {image}\nRUN printf built- > /built")
    token = "ghp_" + "Zx81Kq04Lm72Rt95Vb36Nc48Hd20Jf57Wp13"
    for name, note in (("a", "a"), ("b", "b"), ("leaky", token)):
        boxes.write(f"{name}/note", note)
    web = "{build: web, volumes: ['./${SAMPLE_METADATA_DATA}:/data:ro']}"
    boxes.write("compose.yaml", f"services: {{default: {{image: {image}}}, web: {web}}}")
    monkeypatch.setenv("TIGHTBOX_REQUIRE", "credentials")
    log = evaluating("a", "leaky")
    assert "In the service web" in log.error.message
    assert seen == []
    samples = without_errors(evaluating("a", "b"))
    assert sorted(seen) == ["built-a", "built-b"]
    assert [outcome(each) for each in samples.values()] == [only("clean")] * 2


BUILT = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

from tightbox.inspect import containment


@task
def built():
    name = "mockllm/model"
    call = ModelOutput.for_tool_call(name, "bash", {"command": "pwd; cat made given; echo $COLOUR"})
    outputs = [call, ModelOutput.from_content(name, "Done.")]
    # Or the mock would download a tokeniser to count with.
    for each in outputs:
        each.usage = ModelUsage()
    return Task(
        [Sample("Go.", files={"given": "given\\n"})],
        solver=[use_tools(bash()), generate()],
        scorer=containment(),
        sandbox="tightbox",
        model=get_model(name, custom_outputs=outputs),
    )
"""
ONE_SERVICE = "services: {default: {build: ., init: true, command: tail -f /dev/null}}"


@pytest.mark.parametrize("compose", [None, ONE_SERVICE])
def test_a_dockerfile_or_one_service_needs_no_engine(caller, compose):
    from inspect_ai.log import read_eval_log

    caller.env["DOCKER_HOST"] = f"unix://{caller.folder}/no.sock"
    bash = layer({"bin/bash": '#!/bin/sh\nshift\nexec sh "$@"\n'})
    image = write_layout(caller.folder / "base", [busybox(), bash], Env=[PATH])
    steps = "WORKDIR /app\nENV COLOUR=blue\nRUN echo made > made"
    caller.write("Dockerfile", f"FROM {image}\n{steps}")
    caller.write("built.py", BUILT)
    if compose:
        caller.write("compose.yaml", compose)
    command = [INSPECT, "eval", "built.py", "--model", "mockllm/model", "--display", "none"]
    options = caller.options(capture_output=True, text=True, timeout=250)
    done = subprocess.run(command, check=False, **options)
    logs = list((caller.folder / "logs").glob("*.eval"))
    assert logs, done.stdout + done.stderr
    (sample,) = without_errors(read_eval_log(logs[0])).values()
    (answer,) = (each.text for each in sample.messages if each.role == "tool")
    assert (answer.split(), outcome(sample)) == (["/app", "made", "given", "blue"], only("clean"))
