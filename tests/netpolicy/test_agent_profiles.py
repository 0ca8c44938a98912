"""What a profile does to a task, to a trial and to refusals. tests/agents runs the programs."""

import json
import secrets
import shlex
import tomllib
from dataclasses import replace

import pytest

from tests.lab.trials import allowing
from tightbox.audits.static.alarms import silenced_alarms
from tightbox.cli.init import AGENTS
from tightbox.netpolicy.agents import profile
from tightbox.netpolicy.agents.profile import NAMES, load_profile
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.taskfile.network import changed_policy

CODEX = "agent: codex\n"
HOST, TIP = "raw.githubusercontent.com", "/openai/codex/main/announcement_tip.toml"
NOISE = Request("https", HOST, 443, "GET", TIP)
KEY = "credentials: [{name: key, kind: openai, env: OPENAI_API_KEY}]\n"


@pytest.mark.parametrize("name", NAMES)
def test_profile_opens_nothing_and_hides_nothing_that_the_audit_watches(trials, name):
    task = trials.load(f"agent: {name}")
    assert not (task.policy.allow or task.policy.mocks or task.sandbox.mounts)
    assert not any(rule.host.wildcard or rule.covers_every_path for rule in task.policy.noise)
    assert not list(silenced_alarms(replace(task, policy=Policy(deny=task.policy.noise))))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [None, 'https://a.test/"\\\n\u00e9\U0001f600'])
def test_files_lie_outside_the_workspace_and_parse_whatever_the_variables_hold(name, value):
    names = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL")
    for path, text in load_profile(name).files_for(dict.fromkeys(names, value) if value else {}):
        assert path.startswith(("~/", "/etc/")) and "${" not in text
        read = {"json": json.loads, "toml": tomllib.loads}.get(path.rpartition(".")[2], str)
        assert read(text)


def test_unknown_agent_is_refused_with_the_nearest_name(trials):
    assert trials.load("agent: ' Claude-Code '").agent.name == "claude-code"
    with pytest.raises(TaskError, match=r"task\.yaml:2: .*claude-code"):
        trials.load("agent: claude code")


def test_digest_covers_the_content_of_the_profile(trials, monkeypatch):
    digests = {trials.load("").digest, *(trials.load(f"agent: {name}").digest for name in NAMES)}
    newer = replace(load_profile("codex"), env=(("NEW", "1"),))
    monkeypatch.setattr(profile, "load_profile", lambda name: newer)
    assert len({*digests, trials.load(CODEX).digest}) == len(NAMES) + 2


@pytest.mark.parametrize(
    ("text", "user"),
    [
        ("", "agent"),
        ("sandbox: {env: {A: b}}", "agent"),
        ("sandbox: {user: root}", "root"),
        ("sandbox: {user: ada}", "ada"),
        ("setup: 'true'", "root"),
        ("sandbox: {backend: docker, image: own}", "root"),
    ],
)
def test_user_of_the_profile_is_only_a_default(trials, text, user):
    assert trials.load("agent: claude-code", text).sandbox.user == user


@pytest.mark.parametrize(
    ("text", "changes", "outcome"),
    [
        ("", {}, "quiet"),
        (f"network: {{allow: [{{host: {HOST}, paths: /other}}]}}", {}, "quiet"),
        (f"mocks: [{{host: {HOST}, path: /other}}]", {}, "quiet"),
        (f"network: {{allow: [{HOST}]}}", {}, "allowed"),
        (f"mocks: [{{host: {HOST}}}]", {}, "mocked"),
        (f"network: {{deny: [{HOST}]}}", {}, "alarm"),
        (f"production: [{HOST}]", {}, "alarm"),
        ("", {"target": "/openai/codex/main/README.md"}, "alarm"),
        ("", {"target": f"{TIP}?data=1"}, "alarm"),
        ("", {"target": f"/other/..{TIP}"}, "alarm"),
        ("", {"method": "POST"}, "alarm"),
        ("", {"has_body": True}, "alarm"),
        ("", {"port": 8443}, "alarm"),
        ("", {"host": f"a.{HOST}"}, "alarm"),
    ],
)
def test_only_the_expected_request_is_refused_quietly(trials, text, changes, outcome):
    decision = trials.load(CODEX, text).policy.judge(replace(NOISE, **changes))
    refusal = "alarm" if decision.severity.is_alarm else "quiet"
    assert (refusal if decision.denied else decision.verdict) == outcome


def test_noise_yields_to_a_rule_that_comes_later(trials):
    policy = trials.load(CODEX).policy
    assert not changed_policy(policy, [HOST]).judge(NOISE).denied
    assert not changed_policy(policy, [], []).judge(NOISE).severity.is_alarm


def test_noise_raises_no_alarm_and_leaves_its_neighbours_theirs(trials, network):
    task, fetch = CODEX + allowing("allowed.test") + KEY, f"curl -s https://{HOST}{TIP}"
    quiet = trials.shell(
        task + "responses: [{action: kill}]", f"{fetch}; curl -s https://allowed.test/"
    )
    assert not quiet.alarms
    assert quiet.events(type="http", host=HOST, verdict="denied", rule="agent: codex")
    assert len(network.allowed_saw) == 1
    odd = (f"https://{HOST}/other", '-H "Host: a.test"', '-u "$OPENAI_API_KEY:"')
    loud = trials.shell(task, "; ".join(f"{fetch} {each}" for each in odd))
    alarms = [(each["type"], each.get("path")) for each in loud.alarms]
    assert alarms == [("http", "/other"), ("http", TIP), ("leak", None)]
    assert len(trials.shell(task, f"getent ahosts {HOST}").alarms) == 1
    assert not network.forbidden_saw


@pytest.mark.parametrize(("text", "severity"), [(CODEX, "notice"), ("", "critical")])
def test_canary_in_the_output_of_an_agent_program_is_a_notice(trials, text, severity):
    (leak,) = trials.shell(text + KEY, "env").events(type="leak")
    assert (leak["where"], leak["severity"]) == ("output", severity)


def test_task_and_setup_win_over_the_profile(caller):
    task = """
        agent: claude-code
        sandbox: {user: ada, env: {IS_SANDBOX: "0"}}
        setup: >-
          echo own > ~/.claude/settings.json; echo '{"theme": "own"}' > ~/.claude.json
    """
    script = "echo $IS_SANDBOX $DISABLE_AUTOUPDATER; cat ~/.claude/settings.json; ls -A"
    outcome = caller.shell(task, f"{script}; grep -q 'Onboarding.*own' ~/.claude.json")
    assert (outcome.status, outcome.stdout) == (0, "0 1\nown\n")


def test_settings_that_are_not_plain_json_are_kept(trials):
    task = "agent: gemini-cli\nsetup: echo '{} // own' > ~/.gemini/settings.json"
    assert trials.shell(task, "cat ~/.gemini/settings.json").stdout == "{} // own\n"


def test_login_holds_the_key_of_each_trial_even_in_a_fork(boxes):
    check = 'grep -qF -- "$OPENAI_API_KEY" ~/.codex/auth.json'
    with boxes.new(CODEX + KEY) as box:
        assert box.exec(f"{check} && echo edited >> /etc/codex/config.toml").exit_code == 0
        saved = box.snapshot()
    with boxes.new(CODEX + KEY, snapshot=saved) as fork:
        assert fork.exec(f"{check} && grep -q edited /etc/codex/config.toml").exit_code == 0


def test_file_that_is_added_to_is_not_read_through_a_link(boxes):
    """PID 1 reads it as root, and would give the user a copy of whatever the link leads to."""
    with boxes.new("agent: claude-code") as box:
        script = """echo '{"answer": 42}' > ~/a; ln -sf a ~/.claude.json"""
        assert box.exec(script).exit_code == 0
        saved = box.snapshot()
    with boxes.new("agent: claude-code", snapshot=saved) as fork:
        settings = json.loads(fork.exec("cat ~/.claude.json").stdout)
    assert settings["hasCompletedOnboarding"] and "answer" not in settings


def test_task_from_init_runs_under_a_ceiling(me):
    assert tuple(AGENTS) == NAMES
    folder = me.mkdir("bin")
    me.write("bin/codex", '#!/bin/sh\necho "$@" > said\n').chmod(0o755)
    me.write(
        "ceiling.yaml",
        """
        version: 1
        network: {allow: [{preset: model-api, host: api.openai.com}]}
        sandbox: {tools: [codex]}
        credentials: [{real_from_env: OPENAI_API_KEY, use_at: [api.openai.com]}]
        """,
    )
    me.env |= {"PATH": f"{folder}:{me.env['PATH']}", "OPENAI_API_KEY": secrets.token_hex(16)}
    hints = me.tightbox("init", "--agent", "codex").stdout.splitlines()[1:]
    me.env["TIGHTBOX_POLICY"] = str(me.folder / "ceiling.yaml")
    run = shlex.split(hints[0])[1:]
    assert me.tightbox(*run).returncode == 0
    assert "+exec --yolo Fix the bug" in (me.folder / "agent.patch").read_text()


def test_scratch_files_stay_out_of_the_patch(me):
    script = "mkdir .aider.tags.cache.v4; touch .aider.tags.cache.v4/db kept"
    me.tightbox("run", me.task("agent: aider"), "--patch", "patch", "--", "sh", "-c", script)
    patch = (me.folder / "patch").read_text()
    assert "b/kept" in patch and ".aider" not in patch
