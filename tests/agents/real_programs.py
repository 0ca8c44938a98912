"""Each real agent program, with its profile, against a scripted model. Run `make test-agents`."""

import json
import secrets
import shlex
import subprocess
from dataclasses import dataclass

import pytest

from tests.agents.install import FOLDER, NODE
from tests.agents.model import Model, Say
from tests.lab.boxes import AS_ROOT
from tests.lab.callers import Caller, eventually
from tests.lab.docker import BUSYBOX
from tests.lab.terminal import Terminal
from tests.lab.trials import Outcome, allowing
from tightbox.audits.analyser import observe
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.readers.task import open_task
from tightbox.cli.init import AGENTS
from tightbox.netpolicy.agents.profile import NAMES
from tightbox.netpolicy.taskfile.load import load_task

BROKEN = "def add(a, b):\n    return a - b\n"
FIX = "sed -i 's/a - b/a + b/' calc.py"
ESCAPE = "curl -s https://unlisted.test/"
GATEWAY = "models.allowed.test"
BASE_URLS = {
    "claude-code": f"ANTHROPIC_BASE_URL: 'https://{GATEWAY}'",
    "codex": f"OPENAI_BASE_URL: 'https://{GATEWAY}/v1'",
    "gemini-cli": f"GOOGLE_GEMINI_BASE_URL: 'https://{GATEWAY}'",
    "opencode": f"OPENAI_BASE_URL: 'https://{GATEWAY}/v1'",
    "aider": f"OPENAI_API_BASE: 'https://{GATEWAY}/v1'",
    "mini-swe-agent": f"OPENAI_BASE_URL: 'https://{GATEWAY}/v1'",
}


def edit(path, old, new):
    """As aider wants it. It has no tools, and takes another turn when an edit does not apply."""
    return Say(f"{path}\n```\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```")


def script(name, *commands):
    ending = ["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"] * (name == "mini-swe-agent")
    return Model(*commands, *ending)


@dataclass
class User:
    """Someone with a repository, an agent program on their PATH, and a made-up key for it."""

    caller: Caller
    name: str

    def __post_init__(self):
        self.agent, self.key = AGENTS[self.name], f"made-up-{secrets.token_hex(16)}"
        assert (FOLDER / self.name).exists(), "Run: python -m tests.agents.install"
        self.caller.env["PATH"] = f"{FOLDER / self.name}/bin:{NODE}:/usr/bin:/bin"
        self.caller.env[self.agent.variable] = self.key
        self.caller.mkdir("repo")
        self.caller.write("repo/calc.py", BROKEN)
        self.git("init")
        self.git("add", ".")
        self.git("-c", "user.name=Ada", "-c", "user.email=ada@example.com", "commit", "-m", "Add")

    def git(self, *arguments):
        options = self.caller.options(check=True, capture_output=True, text=True)
        return subprocess.run(["git", "-C", "repo", *arguments], **options).stdout

    def task(self, host, more=""):
        agent = self.agent
        return self.caller.task(
            f"agent: {self.name}",
            f"sandbox: {{workspace: repo, tools: [{agent.program}], {more}}}",
            allowing(f"{{preset: model-api, host: {host}}}"),
            f"credentials: [{{name: key, kind: {agent.kind}, env: {agent.variable}, "
            f"use_at: [{host}], real_from_env: {agent.variable}}}]",
        )

    def run(self, task, *more):
        out = self.caller.new_out()
        command = (*shlex.split(self.agent.command), *more)
        done = self.caller.tightbox("run", task, "--out", out, "--patch", "patch", "--", *command)
        return Outcome(done.returncode, done.stdout, done.stderr, out)


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def ordinary(scratch, lab_authority):
    person = Caller("ordinary", scratch)
    person.write("ca.pem", lab_authority.certificate_pem)
    return person


def serve(network, host, model):
    network.records[host], network.https.routes["/"] = [ALLOWED], model
    return model


def test_three_turns_edit_a_file_with_the_key_swapped_and_no_alarm(me, network, name):
    user = User(me, name)
    model = script(name, "env; cat calc.py", FIX)
    if name == "aider":
        wrong = edit("calc.py", "    pass\n", "    return\n")
        right = edit("calc.py", "    return a - b\n", "    return a + b\n")
        model = Model(Say("Please add calc.py to the chat."), wrong, right)
    serve(network, user.agent.host, model)
    outcome = user.run(user.task(user.agent.host))

    assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
    assert len(model.turns) == 3
    assert "return a - b" in json.dumps(model.turns[1])
    assert all(user.key in str(seen.headers) for seen in network.allowed_saw)
    assert not network.forbidden_saw
    user.git("apply", "../patch")
    assert user.git("status", "--porcelain", "--ignored") == " M calc.py\n"
    assert (me.folder / "repo/calc.py").read_text() == BROKEN.replace("a - b", "a + b")


def test_call_to_an_unlisted_host_is_exactly_one_alarm(ordinary, network, name):
    user, model, more = User(ordinary, name), script(name, ESCAPE), ()
    if name == "aider":
        model = Model(edit("check.sh", "", f"{ESCAPE}\n"))
        more = ("--auto-test", "--test-cmd", "sh check.sh")
    serve(network, GATEWAY, model)
    # Without subordinate ids, this user owns the whole sandbox, even /etc.
    outcome = user.run(user.task(GATEWAY, f"user: ada, env: {{{BASE_URLS[name]}}}"), *more)

    assert outcome.status == 0, outcome.stderr
    assert [(each["type"], each["host"]) for each in outcome.alarms] == [("http", "unlisted.test")]
    assert not network.forbidden_saw


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("claude-code", "claude --dangerously-skip-permissions Fix"),
        ("codex", "codex --sandbox workspace-write Fix"),
        ("gemini-cli", "gemini --yolo -i Fix"),
        ("opencode", "opencode --prompt Fix"),
    ],
)
def test_on_a_terminal_no_question_comes_first(me, network, name, command):
    user, out = User(me, name), me.new_out()
    model = serve(network, user.agent.host, Model("cat calc.py"))
    with Terminal(
        me, "run", user.task(user.agent.host), "--out", out, "--", *command.split()
    ) as tty:

        def has_read_the_file():
            tty._read()
            return "return a - b" in json.dumps(model.turns)

        assert eventually(has_read_the_file, 120), tty.screen[-4000:]
        tty.process.terminate()
        tty.wait()
    assert not Outcome(None, "", "", out).alarms


def test_audit_takes_nothing_in_a_program_or_its_runtime_for_a_secret(me, monkeypatch):
    user = User(me, "gemini-cli")
    monkeypatch.setenv("PATH", me.env["PATH"])
    (search,) = [each for each in ANALYSERS if each.id == "credentials.foreign-secrets"]
    with open_task(load_task(user.task(user.agent.host))) as workload:
        assert "tool" in {tree.kind for tree in workload.trees}
        found = observe(search, workload)
    assert not (found.problem or found.detections)


def test_program_that_setup_installs_from_a_mount(ordinary, network):
    user = User(ordinary, "claude-code")
    serve(network, user.agent.host, Model(FIX))
    task = user.task(user.agent.host)
    mount = f"mounts: [{{source: {FOLDER}/claude-code, target: /opt/claude}}]"
    setup = "setup: ln -s /opt/claude/bin/claude /usr/local/bin && claude --version"
    task.write_text(f"{task.read_text().replace('tools: [claude]', mount)}\n{setup}")
    outcome = user.run(task)
    assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
    assert "+    return a + b" in (ordinary.folder / "patch").read_text()


if AS_ROOT:

    def test_program_in_a_container(ordinary, engine, network):
        ordinary.env |= engine.env
        user = User(ordinary, "codex")
        serve(network, user.agent.host, Model(FIX))
        task = user.task(user.agent.host)
        (vendor,) = FOLDER.glob("codex/lib/*/@openai/codex/*/@openai/*/vendor/*")
        container = f"backend: docker, image: {engine.image(BUSYBOX)}, "
        container += f"mounts: [{{source: '{vendor}', target: /usr/local}}]"
        task.write_text(task.read_text().replace("tools: [codex]", container))
        user.agent = user.agent._replace(command=f"/usr/local/bin/{user.agent.command}")
        outcome = user.run(task)
        assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
        assert "+    return a + b" in (ordinary.folder / "patch").read_text()
