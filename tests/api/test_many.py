"""Many sandboxes in one program: from threads and tasks, and one after another."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tightbox
from tests.lab.boxes import output
from tests.lab.callers import eventually, live_processes
from tests.lab.sizes import sized
from tightbox import AsyncSandbox, Sandbox
from tightbox.api.runtime import DEFAULT_MAX_SANDBOXES, get_runtime
from tightbox.evidence.verify import verify_trial
from tightbox.sandboxes.baseline.trust_stores import trial_stores


@pytest.fixture
def at_most_two():
    tightbox.configure(max_sandboxes=2)
    yield
    tightbox.configure(max_sandboxes=DEFAULT_MAX_SANDBOXES)


def test_both_classes_have_the_same_methods():
    sync, others = ({n for n in dir(kind) if n[0] != "_"} for kind in (Sandbox, AsyncSandbox))
    assert sync == others
    assert all(getattr(tightbox, name) for name in tightbox.__all__)


def test_threads_and_tasks_share_one_supervisor_under_the_cap(boxes, at_most_two):
    task, together = boxes.task(), threading.Barrier(2, timeout=30)
    open_now, most_open = set(), []

    def in_thread(number):
        with Sandbox(task) as box:
            open_now.add(box)
            together.wait()
            most_open.append(len(open_now))
            text = output(box, f"echo {number} >> file; sleep 0.2; cat file")
            open_now.remove(box)
        return text

    async def in_task(number):
        async with AsyncSandbox(task) as box:
            open_now.add(box)
            most_open.append(len(open_now))
            await box.write_file("file", f"{number}\n")
            text = (await box.exec("sleep 0.2; cat file")).stdout
            open_now.remove(box)
        return text

    async def all_tasks():
        return await asyncio.gather(*map(in_task, range(6)))

    # An earlier test may have killed the broker, which the next sandbox replaces.
    Sandbox(task).open().close()
    broker, expected = get_runtime().supervisor.broker_pid, [f"{number}\n" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(in_thread, range(6))) == expected
    assert asyncio.run(all_tasks()) == expected
    assert max(most_open) == 2
    assert get_runtime().supervisor.broker_pid == broker


def test_cancelling_kills_a_command_and_frees_a_slot(boxes, at_most_two):
    task = boxes.task()

    async def main():
        for delay in (0, 0.005, 0.02, 0.05, 0.1):
            box = AsyncSandbox(task)
            opening = asyncio.ensure_future(box.open())
            await asyncio.sleep(delay)
            if not opening.cancel():
                await box.close()
        async with asyncio.timeout(30), AsyncSandbox(task) as box, AsyncSandbox(task):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.exec("setsid sleep 7101 & sleep 7101"), 0.3)
            return (await box.exec("cat /proc/[0-9]*/comm")).stdout

    assert "sleep" not in asyncio.run(main())


def test_sandboxes_leave_no_descriptor_behind(boxes):
    def one_trial():
        with boxes.new("artifacts: [a]\ngrader: echo 1") as box:
            box.spawn("sleep 20")
            box.shell("echo a > a")
            box.revert(box.snapshot())
            box.read_file("a")
            box.patch()

    one_trial()
    before = len(os.listdir("/proc/self/fd"))
    one_trial()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_forgotten_sandbox_is_sealed_at_exit_and_a_fork_gets_its_own(me):
    me.task()
    printed = me.python(
        """
        import multiprocessing

        def in_child(_):
            with Sandbox("task.yaml") as own:
                return own.exec("echo child").stdout

        box = Sandbox("task.yaml", out="left-open").open()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(in_child, [0])[0], box.exec("echo parent").stdout, sep="", end="")
        """
    )
    assert printed == "child\nparent\n"
    assert me.tightbox("verify", "left-open").returncode == 0


def test_a_killed_program_leaves_no_process_or_cgroup_even_if_paused(me):
    me.task()
    program = """
import sys, tightbox, tightbox.api.runtime as own
box = tightbox.Sandbox("task.yaml").open()
box.spawn(["sleep", "7102"])
box.exec("sleep 0.1")
box.pause()
print(*own.get_runtime().supervisor.cgroups().paths, flush=True)
sys.stdin.read()
"""
    before = set(live_processes())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **me.options(**pipes)) as running:
        cgroups = running.stdout.readline().split()
        assert all(map(os.path.isdir, cgroups))
        assert any(name.startswith("sleep 7102") for _, name in live_processes().values())
        running.send_signal(signal.SIGKILL)
    assert eventually(lambda: set(live_processes()) <= before)
    assert not any(map(os.path.isdir, cgroups))


@pytest.mark.timeout(600)
def test_many_trials_that_dirty_everything_all_start_alike(boxes, lab_authority):
    boxes.write("fixture/src/main.py", "print(1)")
    task = boxes.task(
        """
        sandbox: {workspace: ./fixture}
        setup: echo built > /opt/built; echo built > built
        credentials:
          - {name: token, kind: github, env: GITHUB_TOKEN, file: ~/.netrc}
        """
    )
    script = Path(__file__).with_name("walk_and_dirty.py").read_text()
    stores = [file.path for file in trial_stores("/root", lab_authority.certificate_pem)]
    starts = set()
    for _ in range(sized(20, 200)):
        with Sandbox(task) as box:
            start, end, *places = output(
                box, ["python3", "-IS", "-", *stores], input=script
            ).split()
        starts.add(start)
        assert end != start
        assert {"/", "/dev", "/dev/shm", "/etc", "/root", "/tmp", "/usr", "/workspace"} <= {*places}
    assert len(starts) == 1
    assert verify_trial(box.folder).intact
