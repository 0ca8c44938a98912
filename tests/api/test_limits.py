"""Each limit ends a bounded stand-in for the load that it is there for, beside a neighbour."""

import json

import pytest

from tests.lab.boxes import AS_ROOT, events, output
from tests.lab.sizes import SHORT_LIMIT
from tests.lab.trials import Outcome
from tightbox import SandboxError
from tightbox.api.runtime import get_runtime
from tightbox.evidence.verify import verify_trial

MIB = 1024 * 1024
FORKS = """
import os, time
end = time.time() + 30
for _ in range(9):
    try:
        os.fork()
    except OSError:
        pass
time.sleep(end - time.time())
"""
HOG = "import time; held = [b'x' * 2**20 for _ in range(600)]; time.sleep(1)"
NEIGHBOUR = "until [ -e stop ]; do head -c 1M /dev/zero > file; sleep 0.05; done; echo finished"


def can_enforce(limit):
    return limit not in ("cpus", "processes") or (
        limit in get_runtime().supervisor.cgroups().mechanisms
    )


def refuses(boxes, task, *limits):
    """On a host that cannot enforce these, the right outcome is that the run stops."""
    if all(map(can_enforce, limits)):
        return False
    assert not AS_ROOT, get_runtime().supervisor.cgroups().remedy
    with pytest.raises(SandboxError, match="cannot enforce"):
        boxes.new(task).open()
    return True


@pytest.mark.parametrize(
    ("limit", "limits", "command", "code"),
    [
        ("processes", "processes: 32", ["python3", "-c", FORKS], 137),
        ("memory", "memory: 64MiB", ["python3", "-c", HOG], 137),
        ("disk", "disk: 16MiB", "head -c 200M /dev/zero > filler", 1),
        ("disk", "disk: 1MiB", "seq 20000 | xargs touch", 123),
        ("time", f"time: {SHORT_LIMIT}s", "timeout 30 sh -c 'while :; do :; done'", 124),
        ("output", "output: 1MiB", "timeout 30 yes", 137),
    ],
)
def test_a_load_ends_on_its_limit_and_the_neighbour_finishes(boxes, limit, limits, command, code):
    task = f"sandbox: {{limits: {{{limits}}}}}"
    if refuses(boxes, task, limit):
        return
    with boxes.new() as neighbour:
        working = neighbour.spawn(NEIGHBOUR, timeout=60)
        with boxes.new(task) as box:
            result = box.exec(command)
            assert (result.exit_code, result.limit) == (code, limit)
            assert result.seconds < 20
            assert len(result.stdout) <= MIB
            if limit != "time":
                assert output(box, "find . -delete; echo usable") == "usable\n"
        neighbour.write_file("stop", "")
        assert working.wait().stdout == "finished\n"
    assert events(box, type="limit", limit=limit)
    assert box.summary["limits_hit"] == [limit]
    assert not events(neighbour, type="limit")
    assert verify_trial(box.folder).intact


def test_the_same_loads_pass_under_the_defaults(boxes):
    with boxes.new() as box:
        output(box, ["python3", "-c", HOG.replace("600", "100").replace("(1)", "(0)")])
        output(box, "head -c 100M /dev/zero > filler; head -c 2M /dev/zero; seq 9000 | xargs touch")
        output(box, "for i in $(seq 64); do sleep 0.2 & done; wait")
    assert box.summary["limits_hit"] == []
    assert 100 * MIB < box.summary["peak_memory"] < 200 * MIB


def test_a_busy_loop_is_held_to_its_share_of_cpu(boxes):
    task = "sandbox: {limits: {cpus: 0.1}}"
    if refuses(boxes, task, "cpus"):
        return
    with boxes.new(task) as box:
        assert box.exec("while :; do :; done", timeout=2).timed_out
    assert 0.05 < box.summary["cpu_seconds"] < 0.1 * box.summary["seconds"] + 0.1
    assert len(events(box, type="limit", limit="cpus")) == 1


def test_memory_and_disk_each_mean_what_they_say(boxes):
    task = "sandbox: {limits: {memory: 64MiB, disk: 256MiB}}"
    hold = "import time; held = b'x' * {} * 2**20; time.sleep(0.5)".format
    shared = (
        "import mmap, time; m = mmap.mmap(-1, 2**27); [m.write(b'x' * 2**20) for _ in range(128)]"
    )
    with boxes.new(task) as box:
        # The unused disk is no memory, however it is asked for.
        assert box.exec(["python3", "-c", hold(128)]).limit == "memory"
        assert box.exec(["python3", "-c", f"{shared}; time.sleep(0.5)"]).limit == "memory"
        # A full disk takes none.
        assert box.exec("head -c 250M /dev/zero > /tmp/big").limit is None
        assert box.exec(["python3", "-c", hold(40)]).exit_code == 0
        assert box.exec("head -c 10M /dev/zero > more").limit == "disk"
        assert box.exec("rm /tmp/big; head -c 200M /dev/zero > /dev/shm/big").limit is None


def test_a_stated_limit_that_cannot_be_enforced_stops_the_run(caller):
    outcome = caller.run("sandbox: {limits: {processes: 99}}", "echo", "ran")
    doctor = json.loads(caller.tightbox("doctor", "--json").stdout)
    details = {item["name"]: item["detail"] for item in doctor["items"]}
    if "processes" in details["limits"]:
        assert outcome.stdout == "ran\n"
        return
    assert (outcome.status, outcome.stdout) == (125, "")
    assert "task.yaml:2: this host cannot enforce the limit on processes" in outcome.stderr
    assert "memory (sampling)" in details["limits"]
    assert "memory is only sampled" in details["cgroups"]
    # A default gives way, and the evidence says so. Memory and processes are still bounded.
    outcome = caller.run("", "bash", "-c", "ulimit -u")
    limits = json.loads((outcome.folder / "trial.json").read_text())["limits"]
    mechanisms = [limits[name]["enforced_by"] for name in ("cpus", "memory", "processes")]
    assert mechanisms == [None, "sampling", "rlimit"]
    assert outcome.stdout == "2048\n"


@pytest.mark.parametrize(
    ("limit", "script", "status"),
    [("output", "timeout 30 yes", 137), ("disk", "head -c 9M /dev/zero > file", 1)],
)
def test_run_says_which_limit_ended_it(caller, limit, script, status):
    outcome = caller.shell(f"sandbox: {{limits: {{{limit}: 1MiB}}}}", script)
    assert outcome.status == status
    assert len(outcome.stdout) == (MIB if limit == "output" else 0)
    assert json.loads((outcome.folder / "trial.json").read_text())["ended_by"] == f"{limit}-limit"
    assert Outcome(None, "", "", outcome.folder).events(type="limit", limit=limit)
    assert f"{limit} limit" in outcome.stderr


@pytest.mark.parametrize(
    ("task", "value", "streamed"),
    [("", 32 << 20, 4 << 30), ("sandbox: {limits: {output: 1MiB}}", 1 << 20, 1 << 20)],
)
def test_the_summary_gives_the_output_limit_that_run_is_held_to(caller, task, value, streamed):
    outcome = caller.run(task, "true")
    limit = json.loads((outcome.folder / "trial.json").read_text())["limits"]["output"]
    assert (limit["value"], limit["streamed"]) == (value, streamed)


def test_a_sessions_output_is_limited_for_each_call(boxes):
    with boxes.new("sandbox: {limits: {output: 100KiB}}") as box:
        for _ in range(3):
            assert box.shell("head -c 102400 /dev/zero").limit is None
        assert box.shell("timeout 30 yes").limit == "output"
        assert box.shell("echo new").stdout == "new\n"


def test_pausing_stops_processes_and_clocks(caller):
    caller.task("sandbox: {limits: {time: 3s}}")
    printed = caller.python(
        """
        import time
        with Sandbox("task.yaml") as box:
            job = box.spawn("until [ -e stop ]; do echo >> ticks; sleep 0.01; done", timeout=2.5)
            box.exec("until [ -e ticks ]; do sleep 0.01; done")
            box.pause()
            ticks = box.read_file("ticks")
            time.sleep(3.1)
            print(box.read_file("ticks") == ticks)
            try:
                box.exec("true")
            except SandboxError as error:
                print(error)
            box.resume()
            box.write_file("stop", "")
            print(job.wait().exit_code)
            box.spawn("sleep 20")
            box.pause()
        print([event["state"] for event in box.events() if "mechanism" in event])
        """
    )
    assert printed.splitlines() == [
        "True",
        "The sandbox is paused. Call resume() first.",
        "0",
        "['paused', 'resumed', 'paused']",
    ]
