"""Calls that are cancelled, or that meet `close()` or Ctrl-C half way."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tightbox
from tests.lab.callers import eventually, live_processes
from tightbox import AsyncSandbox, TrialEnded
from tightbox.api.runtime import DEFAULT_MAX_SANDBOXES, get_runtime
from tightbox.evidence.verify import verify_trial

SLOW_OPENINGS = {
    "setup": "setup: sleep 7201",
    "service": "sandbox: {services: [{run: sleep 7201, ready: 'false'}]}",
}
CALLS = {
    "read_file": lambda box: box.read_file("large"),
    "write_file": lambda box: box.write_file("written", bytes(1_000_000)),
    "shell": lambda box: box.shell("sleep 60"),
    "python": lambda box: box.python("import time; time.sleep(60)"),
    "exec": lambda box: box.exec("sleep 60"),
}


def is_running(name):
    return any(each.startswith(name) for _, each in live_processes().values())


def fds():
    return len(os.listdir("/proc/self/fd"))


def on_the_runtime(work):
    """There, a number of turns of the loop is an exact place in a call."""
    return asyncio.run_coroutine_threadsafe(work, get_runtime().loop).result(60)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture
def one_slot():
    tightbox.configure(max_sandboxes=1)
    yield
    tightbox.configure(max_sandboxes=DEFAULT_MAX_SANDBOXES)


@pytest.mark.parametrize("call", CALLS)
def test_a_cancelled_call_leaves_no_descriptor_or_process(boxes, call):
    async def cancel_everywhere(box):
        for count in range(1, 12):
            calling = asyncio.ensure_future(CALLS[call](box))
            await (turns(count) if count < 10 else asyncio.sleep(0.005))
            calling.cancel()
            await asyncio.wait([calling])

    with boxes.new() as box:
        box.write_file("large", bytes(4_000_000))
        before = fds()
        on_the_runtime(cancel_everywhere(box._box))
        # PID 1, and the shell that counts.
        assert eventually(lambda: box.exec("set -- /proc/[0-9]*; echo $#").stdout == "2\n")
        assert eventually(lambda: fds() <= before)
    assert all(each["exit_code"] is not None for each in box.summary["commands"])


def test_a_command_is_killed_if_its_caller_gives_up_just_as_it_has_started(boxes):
    async def main():
        async with AsyncSandbox(boxes.task()) as box:
            calling = asyncio.ensure_future(box.exec(["sleep", "7202"]))
            await turns(1)
            # This loop stands still, so the job cannot reach its caller.
            assert eventually(lambda: is_running("sleep 7202"))
            calling.cancel()
            await asyncio.wait([calling])
            assert eventually(lambda: not is_running("sleep 7202"))

    asyncio.run(main())


@pytest.mark.parametrize("step", SLOW_OPENINGS)
def test_closing_interrupts_an_opening_and_grades_nothing(boxes, one_slot, step):
    box = boxes.new(SLOW_OPENINGS[step], "grader: echo 1")
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(box.open)
        assert eventually(lambda: is_running("sleep 7201"))
        summary = box.close()
        with pytest.raises(TrialEnded, match="closed before it had opened"):
            opening.result(10)
    assert (summary["ended_by"], summary["score"]) == ("interrupt", None)
    assert verify_trial(box.folder).intact
    assert not is_running("sleep 7201")
    with boxes.new() as following:
        assert following.exec("true").exit_code == 0


def test_closing_ends_the_wait_for_a_slot(boxes, one_slot):
    async def main():
        task = boxes.task()
        async with asyncio.timeout(20):
            async with AsyncSandbox(task):
                box = AsyncSandbox(task, out=boxes.folder / "out")
                calls = asyncio.gather(box.open(), box.exec("true"), return_exceptions=True)
                await asyncio.sleep(0.05)
                assert await box.close() == {}
                assert [type(each) for each in await calls] == [TrialEnded, TrialEnded]
            async with AsyncSandbox(task):
                assert not (boxes.folder / "out").exists()

    asyncio.run(main())


def test_an_opening_is_sealed_wherever_it_is_closed(boxes, one_slot):
    task = boxes.task("sandbox: {services: [{run: 'true'}]}")

    async def close_after(seconds):
        box = AsyncSandbox(task, out=boxes.folder / f"out-{seconds}")
        opening = asyncio.gather(box.open(), return_exceptions=True)
        await asyncio.sleep(seconds)
        await asyncio.gather(box.close(), box.close())
        assert isinstance((await opening)[0], TrialEnded | AsyncSandbox)

    with boxes.new():
        closers = len(get_runtime().closers) - 1
    before = fds()
    for seconds in (0, 0.001, 0.003, 0.01, 0.02, 0.04, 0.08, 0.2):
        on_the_runtime(close_after(seconds))
    folders = list(boxes.folder.glob("out-*"))
    assert folders
    assert all(verify_trial(folder).intact for folder in folders)
    assert len(get_runtime().closers) == closers
    assert eventually(lambda: fds() <= before)


def test_ctrl_c_during_an_opening_seals_the_trial(me):
    me.task(SLOW_OPENINGS["setup"])
    program = "import tightbox; tightbox.Sandbox('task.yaml', out='out').open()"
    options = me.options(stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", program], **options) as running:
        try:
            assert eventually(lambda: is_running("sleep 7201"))
            running.send_signal(signal.SIGINT)
            assert running.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
        finally:
            running.kill()
    assert me.tightbox("verify", "out").returncode == 0
    assert json.loads((me.folder / "out/trial.json").read_text())["ended_by"] == "interrupt"


RACERS = {
    **{name: CALLS[name] for name in ("write_file", "shell", "exec")},
    "widen": lambda box: box.set_network(["a.test"]),
    "revert": lambda box: box.revert(),
    "pause": lambda box: box.pause(),
}


@pytest.mark.parametrize("call", RACERS)
def test_a_call_that_races_closing_is_done_or_raises_trial_ended(boxes, call):
    task = boxes.task("sandbox: {services: [{run: sleep 60, ready: 'true'}]}")

    async def race(count):
        box = await AsyncSandbox(task).open()
        calling = asyncio.gather(RACERS[call](box), return_exceptions=True)
        await turns(count)
        summary = await box.close()
        assert (summary["ended_by"], summary["complete"]) == ("closed", True)
        return (await calling)[0]

    outcomes = [on_the_runtime(race(count)) for count in (0, 1, 3)]
    assert {type(each) for each in outcomes if isinstance(each, BaseException)} == {TrialEnded}


def test_ctrl_c_while_a_command_is_handed_over_leaves_nothing_running(boxes, monkeypatch):
    hand_over = asyncio.run_coroutine_threadsafe

    def interrupted(work, loop):
        monkeypatch.undo()
        hand_over(work, loop).result()
        raise KeyboardInterrupt

    def interrupted_at_once(work, loop):
        monkeypatch.undo()
        hand_over(work, loop)
        raise KeyboardInterrupt

    with boxes.new() as box:
        for interruption in (interrupted, interrupted_at_once):
            monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", interruption)
            with pytest.raises(KeyboardInterrupt):
                box.exec(["sleep", "77"])
            assert eventually(lambda: "77" not in box.exec("cat /proc/[0-9]*/cmdline").stdout)
