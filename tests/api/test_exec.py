"""Commands, files and sessions in a long-lived sandbox."""

import os
import signal
import sys
import time

import pytest

from tests.lab.boxes import events, output
from tests.lab.callers import eventually, live_processes
from tests.lab.sizes import SHORT_LIMIT
from tests.lab.trials import TOKEN
from tightbox import SandboxError, TrialEnded
from tightbox.evidence.verify import verify_trial


def running(name):
    return [each for _, each in live_processes().values() if each.startswith(name)]


@pytest.fixture
def box(boxes):
    with boxes.new() as opened:
        yield opened
    assert verify_trial(opened.folder).intact


def test_a_command_gets_its_input_folder_and_variables(box):
    box.exec("mkdir sub")
    script = 'cat; pwd; echo "$MODE" >&2; exit 3'
    result = box.exec(["sh", "-c", script], input="é\n", cwd="sub", env={"MODE": "a b"})
    assert (result.exit_code, result.stdout, result.stderr) == (3, "é\n/workspace/sub\n", "a b\n")
    assert output(box, "echo ${MODE:-unset}; pwd") == "unset\n/workspace\n"


def test_large_and_binary_data_pass_whole(box):
    data = bytes(range(256)) * 20_000
    assert box.exec(["cat"], input=data).stdout_bytes == data
    assert box.exec(["true"], input=data).exit_code == 0
    assert box.exec(r"printf 'a\377'").stdout == "a\ufffd"


@pytest.mark.parametrize(
    ("command", "options", "code", "message"),
    [
        (["no-such-program"], {}, 127, "no-such-program: command not found"),
        (["/etc/passwd"], {}, 126, "Permission denied"),
        (["true"], {"cwd": "missing"}, 126, "cannot enter /workspace/missing"),
        ("kill -TERM $$", {}, 143, ""),
    ],
)
def test_a_command_that_fails_is_a_result(box, command, options, code, message):
    result = box.exec(command, **options)
    assert result.exit_code == code
    assert message in result.stderr


def test_mistakes_of_the_caller_are_named(box):
    for mistake, error, message in (
        (lambda: box.exec([]), ValueError, "empty"),
        (lambda: box.exec(["echo", 1]), TypeError, "must be text"),
        (lambda: box.exec("echo \0"), ValueError, "zero byte"),
        (lambda: box.exec("true", env={"A": 1}), TypeError, "variable A"),
        (lambda: box.exec("true", timeout=0), ValueError, "timeout"),
        (lambda: box.exec("true", user="stranger"), ValueError, "no user 'stranger'"),
        (lambda: box.summary, SandboxError, "once the sandbox is closed"),
        (box.open, SandboxError, "one trial"),
        (box.grade, SandboxError, "no grader"),
    ):
        with pytest.raises(error, match=message):
            mistake()
    assert output(box, "echo alive") == "alive\n"


def test_a_time_out_kills_the_whole_tree_and_nothing_else(box):
    bystander = box.spawn(["sleep", "7001"])
    output(box, "setsid sleep 7002 >/dev/null 2>&1 &")
    script = """
        trap '' TERM; echo started
        sleep 7003 &
        (env -i setsid sleep 7003 &)
        (ulimit -R 5; setsid sleep 7003 &)
        sleep 7003
    """
    result = box.exec(script, timeout=SHORT_LIMIT)
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, "started\n")
    assert not running("sleep 7003")
    assert running("sleep 7002")
    assert not bystander.done


def test_a_time_out_catches_a_process_that_keeps_changing_its_id(box):
    hopper = """
import os, time
end = time.time() + 20
if os.fork():
    time.sleep(20)
while time.time() < end:
    if os.fork():
        os._exit(0)
    os.setsid()
    with open("beat", "w") as file:
        file.write(str(os.getpid()))
"""
    assert box.exec(["python3", "-c", hopper], timeout=SHORT_LIMIT).timed_out
    last = box.read_file("beat")
    time.sleep(0.3)
    assert box.read_file("beat") == last


def test_a_daemon_holds_up_no_call_and_may_go_on_printing(box):
    assert output(box, "(sleep 0.3; echo late; touch printed; sleep 7004) & echo now") == "now\n"
    assert eventually(lambda: box.exec("test -e printed").exit_code == 0)


def test_output_is_streamed_while_the_command_runs(box):
    seen = []

    def show(chunk):
        seen.append((chunk.stream, chunk.text))
        box.write_file("answer", "")

    script = r"printf 'a\303'; until [ -e answer ]; do sleep 0.01; done; printf '\251'; echo b >&2"
    assert box.exec(script, on_output=show, timeout=20).stdout == "aé"
    assert seen == [("stdout", "a"), ("stdout", "é"), ("stderr", "b\n")]


def test_a_background_job_can_be_read_signalled_and_killed(box):
    job = box.spawn("trap 'exit 9' USR1; echo ready; while :; do sleep 0.01; done")
    assert next(job.output()).text == "ready\n"
    with pytest.raises(TimeoutError):
        job.wait(0.05)
    job.signal(signal.SIGUSR1)
    assert (job.wait().exit_code, job.done) == (9, True)
    other = box.spawn("setsid sleep 7005 & sleep 7005")
    assert eventually(lambda: len(running("sleep 7005")) == 2)
    other.kill()
    assert other.wait().exit_code == 137
    assert not running("sleep 7005")


def test_files_are_read_and_written(box):
    data = bytes(range(256)) * 9000
    box.write_file("new/folder/data", data)
    box.write_file("/tmp/run.sh", "#!/bin/sh\necho é", mode=0o755)
    assert box.read_file("/workspace/new/folder/data") == data
    assert output(box, ["/tmp/run.sh"]) == "é\n"
    box.write_file("new/folder/data", b"")
    assert box.read_file("new/folder/data") == b""


def test_file_calls_fail_as_open_would(box):
    output(box, "mkfifo pipe; truncate -s 1T sparse")
    for call, error in (
        (lambda: box.read_file("missing"), FileNotFoundError),
        (lambda: box.read_file("/tmp"), IsADirectoryError),
        (lambda: box.write_file("/tmp", b""), IsADirectoryError),
        (lambda: box.write_file("/usr/bin/env", b""), PermissionError),
    ):
        with pytest.raises(error):
            call()
    for path, message in (
        ("pipe", "Not a regular"),
        ("/dev/zero", "Not a"),
        ("sparse", "over 256"),
    ):
        with pytest.raises(OSError, match=message):
            box.read_file(path)


def test_a_link_leads_a_file_call_nowhere_on_the_host(caller):
    secret = caller.write("secret", "host text")
    caller.task("sandbox: {user: agent}")
    printed = caller.python(
        f"""
        with Sandbox("task.yaml") as box:
            for target in ({str(secret)!r}, "/proc/self/exe", "/proc/self/maps", "/proc/1/root/etc",
                           "/proc/self/root/../..{secret}", "/proc/self/fd/3", "/root/any"):
                box.exec(["ln", "-sfn", target, "link"])
                for call in (lambda: box.read_file("link"), lambda: box.write_file("link", "x")):
                    try:
                        print(target, call())
                    except OSError:
                        pass
            box.exec("echo inside > real; ln -sfn real link; echo x > locked; chmod 0 locked")
            print(box.read_file("link"))
            try:
                box.read_file("locked")
            except PermissionError:
                print("refused")
        """
    )
    # Where the sandbox's one user owns its whole system, /root is its own.
    assert printed.replace("/root/any None\n", "") == "b'inside\\n'\nrefused\n"
    assert secret.read_text() == "host text"


def test_a_command_cannot_become_a_program_that_the_caller_owns(box):
    box.write_file("script", "#!/proc/self/exe --version\n", mode=0o755)
    result = box.exec(["./script"])
    assert result.stdout
    assert "Python" not in result.stdout or os.stat(sys.executable).st_uid != os.geteuid()


def test_named_shells_keep_their_own_state(box):
    assert box.shell("cd /tmp; x=1; export Y=2; f() { echo f$1; }").fresh
    result = box.shell("pwd; printf '%s' $x$Y; f 3 >&2; false")
    assert (result.exit_code, result.stdout, result.stderr) == (1, "/tmp\n12", "f3\n")
    assert not result.fresh
    assert box.shell("pwd; echo x$x", name="other").stdout == "/workspace\nx\n"


@pytest.mark.parametrize(
    "upset", ["if then", "echo 'open", "cat", "read line", "set -xv", "exec >/dev/null 2>&1", ""]
)
def test_a_shell_survives_what_would_upset_its_framing(box, upset):
    box.shell("x=kept")
    assert not box.shell(upset, timeout=20).timed_out
    assert box.shell("echo $x > answer", timeout=20).exit_code == 0
    assert box.read_file("answer") == b"kept\n"


def test_a_shell_that_exits_or_times_out_is_replaced(box):
    ended = box.shell("x=1; echo bye; exit 4")
    assert (ended.exit_code, ended.stdout) == (4, "bye\n")
    late = box.shell("x=2; echo so far; setsid sleep 7006 & sleep 7006", timeout=SHORT_LIMIT)
    assert (late.timed_out, late.exit_code, late.stdout, late.fresh) == (
        True,
        124,
        "so far\n",
        True,
    )
    assert not running("sleep 7006")
    assert box.shell("echo x$x").stdout == "x\n"


def test_the_python_session_keeps_its_state(box):
    box.python("import os, pickle\nclass Point: pass\ntotal = 40")
    assert box.python("os.system('echo child')\ntotal + 2").stdout == "child\n42\n"
    failed = box.python("total += 1\n1 / 0")
    assert failed.exit_code == 1
    assert "1 / 0" in failed.stderr
    assert "serve" not in failed.stderr
    assert box.python("raise SystemExit(3)").exit_code == 3
    assert "EOFError" in box.python("input()").stderr
    assert "SyntaxError" in box.python("def").stderr
    assert box.python("type(pickle.loads(pickle.dumps(Point()))), total").stdout.endswith("41)\n")
    assert box.python("while True: pass", timeout=0.3).timed_out
    assert "NameError" in box.python("total").stderr


def test_a_credential_in_output_is_an_event_at_once(boxes):
    alarms = []
    with boxes.new(TOKEN, on_alarm=alarms.append) as box:
        box.shell("echo $GITHUB_TOKEN | base64")
        assert events(box, type="leak", where="output", credential="ci-token")
    assert [alarm["type"] for alarm in alarms] == ["leak"]


def test_the_time_limit_ends_the_command_and_the_trial(boxes):
    with boxes.new(f"sandbox: {{limits: {{time: {SHORT_LIMIT}s}}}}") as box:
        result = box.exec("echo started; sleep 20")
        assert (result.timed_out, result.limit, result.stdout) == (True, "time", "started\n")
        with pytest.raises(TrialEnded, match="time limit"):
            box.exec("true")
    assert (box.summary["ended_by"], box.summary["complete"]) == ("time-limit", True)


def test_a_closed_sandbox_keeps_its_results_and_takes_no_work(boxes):
    with boxes.new() as box:
        job = box.spawn("touch made; sleep 20")
        assert eventually(box.diff)
    assert job.wait().exit_code == 137
    assert [change.path for change in box.diff()] == ["/workspace/made"]
    assert box.events()[-1]["state"] == "ended"
    assert box.close()["ended_by"] == "closed"
    for call in (lambda: box.exec("true"), box.snapshot, box.pause, lambda: box.read_file("made")):
        with pytest.raises(TrialEnded, match="it was closed"):
            call()
